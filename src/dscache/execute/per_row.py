"""Implements `per_row`: gathers missing rows into batches, and tells which outputs belong to which row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.errors import BadValue, suggest
from dscache.execute.outputs import Group
from dscache.step import MapStep
from dscache.step.sources.block import Block
from dscache.step.sources.dataset import cut_by_size
from dscache.store.format import KEPT, Shape
from dscache.tables import arrays
from dscache.tables.encode import Values
from dscache.tables.view import DatasetView

WINDOW_BATCHES = 256  # Rows are sorted by size among this many batches.
WINDOW_ROWS = 1 << 16
FEW_ROWS = 1 << 13  # Sorting or digesting this many takes a few milliseconds, so it is done however quick the function.
WORTH_KEEPING_SECONDS = 10e-6  # Rows of a plain batch that each take longer than this get their digests stored.
WORTH_SORTING_SECONDS = 100e-6  # For each row. A quicker function gains less than putting its rows back in order costs.


def are_worth_keeping(step: MapStep, rows: int, seconds: float) -> bool:
    """Whether to store a digest for each row of batches that took this long, for a later `per_row` to reuse."""
    return step.rows <= FEW_ROWS or seconds > WORTH_KEEPING_SECONDS * rows


class CannotPair(Exception):
    """Raised when nothing says which row of a batch gave which of its outputs."""

    def __init__(self, positions: list[int], outputs: int) -> None:
        super().__init__(positions, outputs)
        self.positions, self.outputs = positions, outputs


class Batcher:
    """Gathers missing rows into batches, by their size in the columns that the first batch was seen to read."""

    def __init__(self, step: MapStep, *, may_sort: bool) -> None:
        self._step, self._may_sort = step, may_sort and not step.alone
        self._read: set[str] = set()  # The columns that calls have read so far.
        self._rows, self._seconds = 0, 0.0

    def ran(self, rows: int, seconds: float, read: list[str]) -> None:
        self._rows, self._seconds = self._rows + rows, self._seconds + seconds
        self._read.update(read)

    def blocks(self, calls: np.ndarray) -> Iterator[Block]:
        for view, offset, own in self._step.source.by_split(calls):
            rows = own[:, 0]
            size = 1 if self._step.alone else self._step.batch_size or len(rows)
            batches_in_window = max(min(WINDOW_BATCHES, WINDOW_ROWS // size), 1)
            while len(rows):
                count = size * batches_in_window if self._rows else size
                yield from self._window(view, offset, rows[:count], size)
                rows = rows[count:]

    def _window(self, view: DatasetView, offset: int, rows: np.ndarray, size: int) -> Iterator[Block]:
        is_slow = self._seconds > WORTH_SORTING_SECONDS * self._rows
        if self._may_sort and (is_slow or self._step.rows <= FEW_ROWS):
            weights = view.sizes(self._read & view.features.keys(), rows)
            rows = rows[np.argsort(-weights, kind="stable")]  # The largest first, so a lack of memory shows early.
        starts = np.arange(0, len(rows), size)
        bounds = np.r_[starts, len(rows)]
        sizes = {name: np.add.reduceat(view.sizes([name], rows), starts) for name in view.features}
        for cut, heavy in cut_by_size(sizes, lengths := np.diff(bounds)):
            yield Block(view, offset, rows[bounds[cut.start] : bounds[cut.stop]], lengths[cut], True, heavy)


def by_row(step: MapStep, block: Block, batches: Group) -> Group:
    """Split the outputs of some batches by input row, so that each row of `block.by_row` is a call of its own."""
    rows, lengths = block.places_of(batches.calls), block.lengths[batches.calls]
    name = step.options.row_index
    if name and _must_have_index(step, block, batches):
        places = row_places(batches, name, lengths)
        owners = places + np.repeat(arrays.running(lengths)[:-1], batches.counts)
        columns = batches.columns
        if (np.diff(owners) < 0).any():
            order = np.argsort(owners, kind="stable")
            columns = {name: _reordered(values, order) for name, values in columns.items()}
        return Group(batches.shape, rows, np.bincount(owners, minlength=len(rows)), columns)
    if step.alone:
        return Group(batches.shape, rows, batches.counts, batches.columns)
    in_doubt = batches.counts != lengths
    if not (step.may_pair or keeps_input(step, block.view, batches.shape)):
        in_doubt |= lengths > 1
    if not in_doubt.any():
        return Group(batches.shape, rows, np.ones(len(rows), np.int64), batches.columns)
    if name:
        return Group(batches.shape, rows, np.zeros(len(rows), np.int64), batches.columns)
    first = int(in_doubt.argmax())
    outputs = int(batches.counts[first]) if batches.columns else 0  # A batch that returns {} gives no row.
    raise CannotPair((block.rows_of(batches.calls[first]) + block.offset).tolist(), outputs)


def keeps_input(step: MapStep, view: DatasetView, shape: Shape) -> bool:
    """Whether an input column stays beside the outputs, so that `Dataset.map` too pairs them by position."""
    return shape.mode == "none" or KEPT in shape.columns(view.features, step.options.remove_columns).values()


def _must_have_index(step: MapStep, block: Block, batches: Group) -> bool:
    """Whether batches must return the `row_index` column. A later step in the cell that passes it on need not."""
    name, is_one_each = step.options.row_index, (batches.counts == block.lengths[batches.calls]).all()
    passes_it_on = name in block.view.features and name not in batches.columns and is_one_each
    has_rows = bool(batches.columns) and batches.counts.any()
    return bool(has_rows and not step.is_filter and not passes_it_on)


def row_places(batches: Group, name: str, lengths: np.ndarray) -> np.ndarray:
    """For each output row, the place of its input row in the batch."""
    if name not in batches.columns:
        raise BadValue(
            f"row_index names {name!r}, but the function returned the columns {list(batches.columns)}."
            f"{suggest(name, batches.columns)} It must return that column too, and not pop it. If the flag of a cell "
            "is meant for another step, give that step a cell of its own."
        )
    places = _numbers(batches.columns[name])
    if places is None or (places < 0).any() or (places >= np.repeat(lengths, batches.counts)).any():
        raise BadValue(
            f"The column {name!r}, which row_index names, must give for each output row the place of its input row in "
            f"the batch: a whole number from 0 to {int(lengths.max()) - 1}."
        )
    return places


def _numbers(values: Any) -> np.ndarray | None:
    try:
        numbers = np.asarray(values)
    except ValueError:
        return None
    return numbers.astype(np.int64) if numbers.ndim == 1 and numbers.dtype.kind in "iu" else None


def _reordered(values: Values, order: np.ndarray) -> Values:
    if isinstance(values, np.ndarray | pa.ChunkedArray):
        return values.take(order, 0) if isinstance(values, np.ndarray) else values.take(order)
    return [values[place] for place in order.tolist()]
