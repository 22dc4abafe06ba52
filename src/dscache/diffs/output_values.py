"""Reads the values of a version's output rows. They lie in its chunks, or in the input if a call passed them on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.assemble.output_rows import OutputRows
from dscache.diffs.sides import Side
from dscache.diffs.values import AS_IN_THE_INPUT, MOST_BYTES, to_python
from dscache.diffs.windows import RowLocations
from dscache.execute.outputs import KEEP
from dscache.step.sources.dataset import DatasetSource
from dscache.store.format import KEPT, InputSummary, Shape
from dscache.tables import arrays, hf
from dscache.tables.column import Column

FILTER_COLUMN = "kept"
Variants = dict[str, str]  # For each column of an output row.
EXAMPLE_BYTES = 32 << 20  # Examples hold whole values, so there are fewer of them if those are huge.


@dataclass(frozen=True)
class ColumnSlice:
    """Some rows of one stored column, which are read only on demand."""

    column: Column
    places: np.ndarray
    feature: hf.Feature

    def sizes(self) -> np.ndarray:
        return self.column.measure(self.places)

    def take(self, cut: slice = slice(None)) -> pa.Array:
        return self.column.take(self.places[cut])


class OutputReader:
    """Reads the output rows of one side of a comparison."""

    def __init__(self, side: Side, summary: InputSummary, source: DatasetSource | None) -> None:
        self._side, self._outline, self._source = side, summary, source
        self._outputs = OutputRows(side.chunks, side.done)
        legends = [side.chunks[number].legend for number in self._outputs.tables]
        shapes = {int(number): data for legend in legends for number, data in legend["shapes"].items()}
        self._variants = {number: self._columns_of(Shape.from_json(data)) for number, data in shapes.items()}
        self._stored: dict[str, tuple[Column, np.ndarray, hf.Feature]] = {}

    def _columns_of(self, shape: Shape) -> Variants:
        if self._side.kind == "filter":
            return {FILTER_COLUMN: shape.columns((), ())[KEEP]}
        if shape.mode == "none":
            return dict.fromkeys(self._outline.columns, KEPT)
        columns = shape.columns(self._outline.columns, self._outline.removed)
        columns.pop(self._side.settings.get("row_index", ""), None)  # It only says how the rows were batched.
        return columns

    @property
    def columns(self) -> set[str]:
        return {name for variants in self._variants.values() for name in variants}

    def shapes(self, rows: RowLocations) -> tuple[np.ndarray, list[Variants]]:
        """The distinct sets of columns among some rows, as each row's number in a list of them, and that list."""
        if len(self._variants) < 2:
            return np.zeros(len(rows), np.int64), list(self._variants.values())
        ids, numbers = np.unique(self._outputs.shape_ids(rows.chunks, rows.places), return_inverse=True)
        return numbers, [self._variants[number] for number in ids.tolist()]

    def own_columns(self, rows: RowLocations) -> list[str]:
        """The columns that the calls behind some rows have set, rather than passed on."""
        numbers, kinds = self.shapes(rows)
        used = (kinds[number] for number in np.unique(numbers).tolist())
        return list(dict.fromkeys(name for kind in used for name, variant in kind.items() if variant != KEPT))

    def values(self, name: str, variant: str | None, rows: RowLocations) -> ColumnSlice | None:
        """Locate a column for rows of one split and variant. None if it is the input's, and that is gone."""
        if variant == KEPT:
            return input_values(self._source, name, rows.positions) if self._source else None
        if variant is None:
            return _nulls(len(rows))
        if variant not in self._stored:
            column, starts, holders = self._outputs.open_variant(variant)
            text = self._side.chunks[holders[0]].legend["variants"][variant][1]
            self._stored[variant] = column, starts, hf.load_feature(text)
        column, starts, feature = self._stored[variant]
        return ColumnSlice(column, starts[rows.chunks] + rows.places, feature)

    def answers(self, rows: RowLocations) -> np.ndarray:
        """Mask the rows that a filter keeps."""
        (numbers, kinds), found = self.shapes(rows), np.zeros(len(rows), bool)
        for number, places in arrays.groups(numbers):
            if values := self.values(FILTER_COLUMN, kinds[number][FILTER_COLUMN], rows[places]):
                found[places] = values.take().to_numpy(zero_copy_only=False)
        return found

    def each(self, name: str, rows: RowLocations) -> Iterator[tuple[Any, int]]:
        """Yield a column's Python value in each of a few rows, with its approximate bytes."""
        numbers, kinds = self.shapes(rows)
        for index, number in enumerate(numbers.tolist()):
            values = self.values(name, kinds[number].get(name), rows[index : index + 1])
            yield read_one(values, MOST_BYTES // len(rows)) if values else (AS_IN_THE_INPUT, 0)


def _nulls(count: int) -> ColumnSlice:
    return ColumnSlice(Column.of([pa.nulls(count)], pa.null()), np.arange(count), hf.feature_of(pa.null()))


def input_values(source: DatasetSource, name: str, positions: np.ndarray) -> ColumnSlice:
    """Locate an input column at some positions, which must lie in one split."""
    view, row = source.locate(int(positions[0]))
    if name not in view.features:
        return _nulls(len(positions))
    return ColumnSlice(view.column(name), view.underlying(positions - positions[0] + row), view.features[name])


def read_one(values: ColumnSlice, most_bytes: int = MOST_BYTES) -> tuple[Any, int]:
    array = values.take()
    return to_python(array, values.feature, most_bytes), int(arrays.sizes(array)[0])


def read_inputs(source: DatasetSource | None, names: list[str], position: int) -> tuple[dict[str, Any], int]:
    """Read some columns of an input row, and return them with their approximate bytes."""
    if source is None:
        return {}, 0
    present = [name for name in names if name in source.locate(position)[0].features]
    found = {name: read_one(input_values(source, name, np.array([position]))) for name in present}
    return {name: value for name, (value, _) in found.items()}, sum(size for _, size in found.values())


def locate(summary: InputSummary, position: int) -> tuple[str | None, int]:
    """The split and the row at a position."""
    for split, rows in summary.splits:
        if position < rows:
            return split, position
        position -= rows
    return None, position
