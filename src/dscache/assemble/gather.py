"""Describes a result's columns by where each value is stored, so that values are copied only if they have to be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from dscache.assemble.output_rows import OutputRows, Window
from dscache.store.format import KEPT
from dscache.tables import arrays, hf, widen
from dscache.tables.column import Column
from dscache.tables.view import DatasetView

RowNumbers = Callable[[], Iterator[np.ndarray]]  # Gives the numbers of rows, a window at a time, as often as asked.


@dataclass(frozen=True)
class ValueSource:
    """A column from which a result's values are copied.

    It is a column of the input, or all the values of one type (a variant) that chunks hold for an output column.
    """

    column: Column
    feature: hf.Feature
    variant: str = KEPT
    is_typed: bool = True  # Its feature was given, and not inferred from values.
    is_whole: bool = True  # All its rows are in this result.

    @property
    def is_exact(self) -> bool:
        """Whether the feature is surely that of this result's rows, and not owed to other calls in the same chunks."""
        return self.is_typed or self.is_whole

    @classmethod
    def of_input(cls, view: DatasetView, name: str) -> ValueSource:
        return cls(view.column(name), view.features[name])


@dataclass(frozen=True)
class Gathered:
    """Where the values of some rows lie: for each, the number of its source (-1 for null) and its position there."""

    sources: list[ValueSource]
    which: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, source: ValueSource, positions: np.ndarray) -> Gathered:
        return cls([source], np.broadcast_to(np.int32(0), len(positions)), positions)

    def without_gaps(self) -> Gathered:
        """The same rows, with a null in place of each NaN that stands for a missing value."""
        which = self.which.copy()
        for number in _may_be_gaps(self.sources):
            places = np.flatnonzero(which == number)
            values = self.sources[number].column.take(self.positions[places]).to_numpy(zero_copy_only=False)
            which[places[np.isnan(values)]] = -1
        return replace(self, which=which)

    def sizes(self) -> np.ndarray:
        total = np.zeros(len(self.which), np.int64)
        for number, places in arrays.groups(self.which):
            total[places] = self.sources[number].column.measure(self.positions[places]) if number >= 0 else 0
        return total

    def take(self, cut: slice, target: hf.Feature, *, forced: bool) -> pa.Array:
        """Read some rows as the feature `target`. Values may change only if `forced`, as for `features=`."""
        pieces, positions = [], self.positions[cut]
        for number, places in arrays.groups(self.which[cut]):
            if number >= 0:
                source = self.sources[number]
                convert = widen.cast if forced and source.feature != target else widen.convert
                pieces.append((places, convert(source.column.take(positions[places]), source.feature, target)))
        return arrays.interleave(pieces, len(positions), hf.arrow_type(target))


def _may_be_gaps(sources: list[ValueSource]) -> list[int]:
    """The float sources whose NaNs mean "missing", as in pandas. That is so if other sources hold no numbers."""
    if all(arrays.width(source.column.type) for source in sources):
        return []
    return [number for number, source in enumerate(sources) if pa.types.is_floating(source.column.type)]


@dataclass(frozen=True)
class ColumnWindow:
    """Consecutive rows of a result's column.

    `window` and `which` are set if each run of those rows lies whole in one source, and so can be used without a copy.
    """

    gather: Callable[[], Gathered]
    window: Window | None = None
    which: np.ndarray | None = None


@dataclass(frozen=True)
class ResultColumn:
    """A whole column of a result: its sources, and a function that yields its rows a window at a time."""

    sources: list[ValueSource]
    parts: Callable[[], Iterator[ColumnWindow]]

    @classmethod
    def of_rows(cls, source: ValueSource, rows: RowNumbers) -> ResultColumn:
        return cls([source], lambda: (ColumnWindow(partial(Gathered.of, source, some)) for some in rows()))


class OutputColumn:
    """Builds the `ResultColumn` for a column that some or all calls returned."""

    def __init__(
        self,
        outputs: OutputRows,
        variants: list[str | None],
        kept: ValueSource | None,
        rows: Callable[[Window], np.ndarray],
    ) -> None:
        """Find the sources. `variants` has one for each shape, where `KEPT` means the value in the input's `rows`."""
        self._outputs, self._rows = outputs, rows
        distinct = [variant for variant in dict.fromkeys(variants) if variant is not None]
        by_shape = {n: -1 if name is None else distinct.index(name) for n, name in zip(outputs.shapes, variants)}
        self._shape_ids = np.array(sorted(by_shape), np.int64)
        self._by_shape = np.array([by_shape[number] for number in sorted(by_shape)], np.int32)
        self._by_chunk = np.full(len(outputs.chunks), -1)  # The source of all of a chunk's rows, if they have one.
        for number in outputs.tables:
            found = {by_shape.get(int(name), -1) for name in outputs.chunks[number].legend["shapes"]}
            self._by_chunk[number] = found.pop() if len(found) == 1 else -1
        self._starts = np.zeros((len(distinct), len(outputs.chunks)), np.int64)  # Of each chunk in each source.
        self._sources = [kept if kept and name == KEPT else self._source(n, name) for n, name in enumerate(distinct)]
        self._has_gaps = bool(_may_be_gaps(self._sources))

    def values(self) -> ResultColumn:
        return ResultColumn(self._sources, lambda: map(self._part, self._outputs.windows()))

    def _source(self, number: int, variant: str) -> ValueSource:
        outputs = self._outputs
        column, self._starts[number], holders = outputs.open_variant(variant)
        _, feature, is_typed = outputs.chunks[holders[0]].legend["variants"][variant]
        rows = [len(outputs.tables[holder]) for holder in holders]
        is_whole = (outputs.used[holders] == rows).all() and (self._by_chunk[holders] == number).all()
        return ValueSource(column, hf.load_feature(feature), variant, is_typed, bool(is_whole))

    def _part(self, window: Window) -> ColumnWindow:
        gather, which = partial(self._gather, window), self._by_chunk[window.chunks]
        if self._has_gaps or which.min() < 0 or any(self._sources[n].variant == KEPT for n in np.unique(which)):
            return ColumnWindow(gather)
        return ColumnWindow(gather, window, which)

    def _gather(self, window: Window) -> Gathered:
        chunks, rows = window.rows()
        which = self._by_chunk[chunks]
        if which.min() < 0:
            which = self._by_shape[np.searchsorted(self._shape_ids, self._outputs.shape_ids(chunks, rows))]
        positions = np.zeros(len(rows), np.int64)
        for number, source in enumerate(self._sources):
            found = self._rows(window) if source.variant == KEPT else self._starts[number][chunks] + rows
            np.copyto(positions, found, where=which == number)
        gathered = Gathered(self._sources, which, positions)
        return gathered.without_gaps() if self._has_gaps else gathered
