"""Reads a dataset's columns by position, in the order that the user sees, and tells whether two datasets are equal."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset

from dscache.fs.files import digest_json
from dscache.tables import arrays, hf
from dscache.tables.column import Column
from dscache.tables.digests import digest_chunks
from dscache.tables.mapped import Maps, location_of


def _column(table: Any, name: str | int) -> Column:
    batches, starts = hf.batches_of(table)
    index = name if isinstance(name, int) else table.schema.get_field_index(name)
    return Column(lambda number: batches[number].column(index), starts, table.schema.field(index).type)


class DatasetView:
    """One split of an input, read without its format or decoding."""

    def __init__(self, dataset: Dataset, split: str | None = None) -> None:
        self.dataset, self.split = dataset, split
        self.features: dict[str, hf.Feature] = hf.features_of(dataset)
        self.format = hf.format_of(dataset)
        self.rows = len(dataset)
        self.sent_files: dict[str, Any] = {}  # On a worker, by path: the media files that came with its task.
        self._columns: dict[str, Column] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the dataset by the paths of its files, or by value if those no longer hold its rows."""
        if len(self.segments) == len(self.features):
            return DatasetView, (self.dataset, self.split)
        copy = Dataset(self.dataset.data.table, info=self.dataset.info, fingerprint="copy")
        copy = copy if self.indices is None else copy.select(self.indices, new_fingerprint="copy")
        return DatasetView, (hf.carry_over(self.dataset, copy), self.split)

    @cached_property
    def _mapping(self) -> Column | None:
        indices = hf.indices_of(self.dataset)
        return None if indices is None else _column(indices, 0)

    @property
    def is_mapped(self) -> bool:
        """Whether a shuffle or a filter stands between the rows and the table."""
        return hf.indices_of(self.dataset) is not None

    @cached_property
    def indices(self) -> np.ndarray | None:
        """The dataset's whole indices mapping, if it has one, loaded into memory at 8 bytes a row."""
        indices = hf.indices_of(self.dataset)
        return None if indices is None else np.asarray(indices.column(0).to_numpy()).astype(np.int64)

    @cached_property
    def feature_texts(self) -> dict[str, str]:
        return {name: hf.dump_feature(feature) for name, feature in self.features.items()}

    def underlying(self, rows: np.ndarray) -> np.ndarray:
        """Where rows lie in the table behind a shuffle or a filter."""
        if self._mapping is None:
            return rows
        return np.asarray(self._mapping.take(rows).to_numpy()).astype(np.int64)

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = _column(self.dataset.data, name)
        return self._columns[name]

    def take(self, name: str, rows: np.ndarray) -> pa.Array:
        return self.column(name).take(self.underlying(rows))

    def sizes(self, names: Iterable[str], rows: np.ndarray) -> np.ndarray:
        positions, total = self.underlying(rows), np.zeros(len(rows), np.int64)
        for name in names:
            total += self.column(name).measure(positions)
        return total

    def weigh(self, name: str, spans: np.ndarray) -> np.ndarray:
        """About the bytes that a column has in each run of rows."""
        column, lengths = self.column(name), spans[:, 1] - spans[:, 0]
        if fixed := arrays.width(column.type):
            return np.asarray(lengths * fixed)
        if not self.is_mapped and (found := column.estimate(spans)) is not None:
            return found
        sizes = self.sizes([name], arrays.ranges(spans[:, 0], lengths))
        return sizes if len(sizes) == len(spans) else np.add.reduceat(sizes, arrays.running(lengths)[:-1])

    @cached_property
    def _blocks(self) -> list[list[tuple[Any, str | None]]]:
        maps = Maps()
        return [[(block, maps.identify(block)) for block in band] for band in hf.blocks_of(self.dataset)]

    @cached_property
    def segments(self) -> dict[str, list[hf.Segment]]:
        """The columns that lie whole in files, which a result can share without a copy."""
        types = {field.name: field.type for field in self.dataset.data.schema}
        found: dict[str, list[hf.Segment]] = {name: [] for name in self.features}
        for band in self._blocks:
            for block, identity in band:
                for field in block.schema if identity else ():
                    if field.name in found and field.type == types[field.name]:
                        found[field.name].append(hf.Segment(block, field.name, 0, block.num_rows))
        return {name: parts for name, parts in found.items() if parts and len(parts) == len(self._blocks)}

    @cached_property
    def _band_starts(self) -> np.ndarray:
        return arrays.running([band[0][0].num_rows for band in self._blocks])

    def places(self, name: str, first: int, stop: int) -> list[object]:
        """Where some rows of a column with `segments` lie in their files. An append does not change the answer."""
        starts, found = self._band_starts.tolist(), list[object]()
        for band in range(bisect_right(starts, first) - 1, bisect_left(starts, stop)):
            block = self.segments[name][band].block
            identity = next(identity for other, identity in self._blocks[band] if other is block)
            skipped, rows = max(first - starts[band], 0), min(stop, starts[band + 1]) - max(first, starts[band])
            found.append([*location_of(block, str(identity), name, skipped), rows])
        return found

    @cached_property
    def identity(self) -> str:
        """A digest that is equal only for equal rows. It is just a shortcut, as equal rows may differ in it."""
        files = [[identity for _, identity in band] for band in self._blocks]
        data = self.dataset.data
        loose = {name: digest_chunks(data.column(name).chunks) for name in self.features if name not in self.segments}
        held = [self.split, self.rows, self.feature_texts, files if self.segments else None, loose, self._order()]
        return digest_json(held)

    def _order(self) -> str | None:
        if self._mapping is None:
            return None
        hasher = xxhash.xxh3_128()
        for start in range(0, self.rows, arrays.WINDOW):
            hasher.update(self.underlying(np.arange(start, min(start + arrays.WINDOW, self.rows))).data)
        return hasher.hexdigest()
