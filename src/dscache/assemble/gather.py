"""Columns of a result, as lists of where each value lies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from dscache.assemble.outputs import Outputs, Window
from dscache.store.format import KEPT
from dscache.tables import arrays, hf, widen
from dscache.tables.column import Column
from dscache.tables.view import DatasetView

Rows = Callable[[], Iterator[np.ndarray]]  # Gives the numbers of rows, a window at a time, as often as asked.


@dataclass(frozen=True)
class Origin:
    """The input's column, or one variant across the chunks that hold it."""

    column: Column
    feature: hf.Feature
    variant: str = KEPT
    is_typed: bool = True  # Its feature was given, and not inferred from values.
    is_whole: bool = True  # All its rows are in this result.

    @property
    def is_exact(self) -> bool:
        """Otherwise it may owe its feature to calls that are not in this result."""
        return self.is_typed or self.is_whole

    @classmethod
    def of_input(cls, view: DatasetView, name: str) -> Origin:
        return cls(view.column(name), view.features[name])


@dataclass(frozen=True)
class Gathered:
    """For each of some rows, the number of its origin (or -1, for null) and its position there."""

    origins: list[Origin]
    which: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, origin: Origin, positions: np.ndarray) -> Gathered:
        return cls([origin], np.broadcast_to(np.int32(0), len(positions)), positions)

    def without_gaps(self) -> Gathered:
        which = self.which.copy()
        for number in _may_be_gaps(self.origins):
            places = np.flatnonzero(which == number)
            values = self.origins[number].column.take(self.positions[places]).to_numpy(zero_copy_only=False)
            which[places[np.isnan(values)]] = -1
        return replace(self, which=which)

    def sizes(self) -> np.ndarray:
        total = np.zeros(len(self.which), np.int64)
        for number, places in arrays.groups(self.which):
            total[places] = self.origins[number].column.measure(self.positions[places]) if number >= 0 else 0
        return total

    def take(self, cut: slice, target: hf.Feature, *, forced: bool) -> pa.Array:
        """`forced` converts as `datasets` does for `features=`. Otherwise no value may change."""
        pieces, positions = [], self.positions[cut]
        for number, places in arrays.groups(self.which[cut]):
            if number >= 0:
                origin = self.origins[number]
                convert = widen.cast if forced and origin.feature != target else widen.convert
                pieces.append((places, convert(origin.column.take(positions[places]), origin.feature, target)))
        return arrays.interleave(pieces, len(positions), hf.arrow_type(target))


def _may_be_gaps(origins: list[Origin]) -> list[int]:
    """pandas marks a missing value with NaN. Among values that are no numbers, that is a null."""
    if all(arrays.width(origin.column.type) for origin in origins):
        return []
    return [number for number, origin in enumerate(origins) if pa.types.is_floating(origin.column.type)]


@dataclass(frozen=True)
class Piece:
    """A window of a column. It has `window` and `which` if each run of that window is all of one stored origin."""

    gather: Callable[[], Gathered]
    window: Window | None = None
    which: np.ndarray | None = None


@dataclass(frozen=True)
class Values:
    """A whole column."""

    origins: list[Origin]
    pieces: Callable[[], Iterator[Piece]]

    @classmethod
    def of_rows(cls, origin: Origin, rows: Rows) -> Values:
        return cls([origin], lambda: (Piece(partial(Gathered.of, origin, some)) for some in rows()))


class OutputColumn:
    """A column that calls returned, under all shapes or only under some."""

    def __init__(
        self, outputs: Outputs, variants: list[str | None], kept: Origin | None, rows: Callable[[Window], np.ndarray]
    ) -> None:
        """`variants` has one for each shape. Where that is `KEPT`, the value is that of the input's `rows`."""
        self._outputs, self._rows = outputs, rows
        distinct = [variant for variant in dict.fromkeys(variants) if variant is not None]
        by_shape = {n: -1 if name is None else distinct.index(name) for n, name in zip(outputs.shapes, variants)}
        self._shape_ids = np.array(sorted(by_shape), np.int64)
        self._by_shape = np.array([by_shape[number] for number in sorted(by_shape)], np.int32)
        self._by_chunk = np.full(len(outputs.chunks), -1)  # The origin of all of a chunk's rows, if they have one.
        for number in outputs.tables:
            found = {by_shape.get(int(name), -1) for name in outputs.chunks[number].legend["shapes"]}
            self._by_chunk[number] = found.pop() if len(found) == 1 else -1
        self._starts = np.zeros((len(distinct), len(outputs.chunks)), np.int64)  # Of each chunk in each origin.
        self._origins = [kept if kept and name == KEPT else self._origin(n, name) for n, name in enumerate(distinct)]
        self._has_gaps = bool(_may_be_gaps(self._origins))

    def values(self) -> Values:
        return Values(self._origins, lambda: map(self._piece, self._outputs.windows()))

    def _origin(self, number: int, variant: str) -> Origin:
        chunks = self._outputs.chunks
        holders = [index for index in self._outputs.tables if variant in self._outputs.tables[index].column_names]
        columns = [self._outputs.tables[index][variant] for index in holders]
        rows = [len(column) for column in columns]
        self._starts[number, holders] = arrays.running(rows)[:-1]
        _, feature, is_typed = chunks[holders[0]].legend["variants"][variant]
        is_whole = (self._outputs.used[holders] == rows).all() and (self._by_chunk[holders] == number).all()
        column = Column.of([piece for found in columns for piece in found.chunks], columns[0].type)
        return Origin(column, hf.load_feature(feature), variant, is_typed, bool(is_whole))

    def _piece(self, window: Window) -> Piece:
        gather, which = partial(self._gather, window), self._by_chunk[window.chunks]
        if self._has_gaps or which.min() < 0 or any(self._origins[n].variant == KEPT for n in np.unique(which)):
            return Piece(gather)
        return Piece(gather, window, which)

    def _gather(self, window: Window) -> Gathered:
        chunks, rows = window.rows()
        which = self._by_chunk[chunks]
        if which.min() < 0:
            which = self._by_shape[np.searchsorted(self._shape_ids, self._outputs.shape_ids(chunks, rows))]
        positions = np.zeros(len(rows), np.int64)
        for number, origin in enumerate(self._origins):
            found = self._rows(window) if origin.variant == KEPT else self._starts[number][chunks] + rows
            np.copyto(positions, found, where=which == number)
        gathered = Gathered(self._origins, which, positions)
        return gathered.without_gaps() if self._has_gaps else gathered
