"""The step of a map or a filter: each of its calls is one row or one batch of a dataset."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from datasets import Image

from dscache import keys
from dscache.display.report import Failure
from dscache.options import Options
from dscache.step.recipe import describe, feature_texts
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.spans import Spans
from dscache.tables import media
from dscache.tables.view import DatasetView

Self = TypeVar("Self", bound="MapStep")


@dataclass(frozen=True)
class MapStep:
    function: Any
    options: Options
    source: DatasetSource
    is_filter: bool = False
    alone: bool = False  # Under `per_row`: the function gets one row at a time.
    may_pair: bool = True  # Under `per_row`: as many outputs as rows means one for each row.
    whole_batches: bool = False  # Under `per_row`: batches are stored whole after all, though the key stays.
    numbers: np.ndarray | None = None  # If the source is a selection of one split: the numbers of its rows there.

    unit = "row"

    @property
    def keywords(self) -> Mapping[str, Any]:
        return self.options.fn_kwargs

    def calls_together(self, total: int) -> int:
        return (self.batch_size or total) if self.per_row and not self.alone else 1

    def with_source(self: Self, source: DatasetSource) -> Self:
        return replace(self, source=source)

    def with_options(self: Self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))

    def as_plain_loop(self: Self) -> Self:
        return replace(self.with_options(row_index=None), whole_batches=True) if self.per_row else self

    @property
    def batch_size(self) -> int:
        """The rows that the function gets at once, or 0 for a whole split."""
        return max(int(self.options.batch_size or 0), 0) if self.options.batched else 1

    @property
    def per_row(self) -> bool:
        return self.options.per_row and self.options.batched and not self.whole_batches

    @property
    def stores_batches(self) -> bool:
        return self.options.batched and not self.per_row

    def called_rows(self, view: DatasetView) -> int:
        drops = self.options.batched and self.options.drop_last_batch and self.batch_size
        return view.rows - view.rows % self.batch_size if drops else view.rows

    @property
    def rows(self) -> int:
        return sum(map(self.called_rows, self.source.views))

    @cached_property
    def calls(self) -> Spans:
        size = self.batch_size if self.stores_batches else 1
        splits = zip(self.source.views, self.source.offsets.tolist())
        return Spans.of_runs((start, start + self.called_rows(view), size or view.rows) for view, start in splits)

    @property
    def arrangement(self) -> list[object]:
        options = self.options
        formats = [view.format["_format_columns"] for view in self.source.views]
        shaping = [options.drop_last_batch, options.try_original_type, int(options.writer_batch_size), options.use_json]
        found: list[object] = [options.remove_columns, formats, shaping, options.batched and options.on_error]
        if self.per_row and (options.row_index or options.drop_last_batch):
            found.append(self.batch_size)
        if options.distinct:
            found.append("distinct")
        if any(map(self.stands_alone, self.source.views)):
            found.append(list(map(self.stands_alone, self.source.views)))
        return found

    def stands_alone(self, view: DatasetView) -> bool:
        """Whether a split's result must share no file with its input, as after `keep_in_memory`."""
        return self.options.keep_in_memory and not self.is_filter and bool(view.dataset.cache_files)

    @cached_property
    def _formats(self) -> dict[str | None, Any]:
        """The format of each split, or one entry under None if all splits agree."""
        formats = {v.split: (v.format["_format_type"], v.format["_format_kwargs"]) for v in self.source.views}
        first: object = next(iter(formats.values()), (None, {}))
        return {None: first} if all(found == first for found in formats.values()) else formats

    def split_seen(self, view: DatasetView) -> str | None:
        """The name of a split, if it can make a difference to a call."""
        return view.split if self.options.with_split or None not in self._formats else None

    def indices(self, rows: np.ndarray) -> np.ndarray:
        """The numbers that `with_indices` gives the function for some rows of a split."""
        return rows if self.numbers is None else self.numbers[rows]

    def describe(self) -> keys.Capture:
        options, formats = self.options, self._formats
        switches = ("batched", "with_indices", "with_rank", "with_split")
        settings: dict[str, Any] = {name: bool(getattr(options, name)) for name in switches} | {
            "filter": self.is_filter,
            "batch_size": options.batched and not options.per_row and (self.batch_size or "all rows"),
            "per_row": options.batched and options.per_row,
            "row_index": options.batched and options.row_index,
            "input_columns": options.input_columns and list(options.input_columns),
            "fn_kwargs": dict(options.fn_kwargs),
            "features": feature_texts(options),
            "format": formats if None not in formats else formats[None][0] and formats[None],
        }
        features = (feature for view in self.source.views for feature in view.features.values())
        has_images = any(media.holds(feature, lambda it: isinstance(it, Image)) for feature in features)
        return describe(self.function, settings, options, ["PIL"] if has_images else [])

    def failure(self, position: int, error: str, path: str | None = None) -> Failure:
        view, row = self.source.locate(position)
        return Failure(row, error, view.split, path)
