"""Columns of a result as lists of where each value lies, and the features that they end up with."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dscache.plan import Done
from dscache.store.chunks import Chunk
from dscache.store.format import KEPT, Shape
from dscache.tables import arrays, hf, widen
from dscache.tables.view import DatasetView


@dataclass(frozen=True)
class Origin:
    """The input's column, or one variant across the chunks that hold it."""

    column: arrays.Column
    feature: hf.Feature
    variant: str = KEPT
    typed: bool = True
    chunks: tuple[Chunk, ...] = ()


@dataclass(frozen=True)
class Gathered:
    """For each row, the number of its origin (or -1, for null) and its position there."""

    origins: list[Origin]
    which: np.ndarray
    positions: np.ndarray

    @classmethod
    def of_input(cls, source: DatasetView, name: str, positions: np.ndarray) -> Gathered:
        which = np.broadcast_to(np.int32(0), len(positions))
        return cls([Origin(source.column(name), source.features[name])], which, positions)

    @classmethod
    def of_values(cls, values: pa.Array, feature: hf.Feature) -> Gathered:
        origin = Origin(arrays.Column([values], values.type), feature)
        return cls([origin], np.zeros(len(values), np.int32), np.arange(len(values)))

    def reordered(self, rows: np.ndarray) -> Gathered:
        return replace(self, which=np.where(rows < 0, -1, self.which[rows]), positions=self.positions[rows])

    def without_gaps(self) -> Gathered:
        """pandas marks a missing value with NaN. Among values that are no numbers, that is a null."""
        floats = [number for number, origin in enumerate(self.origins) if pa.types.is_floating(origin.column.type)]
        if not floats or all(arrays.width(origin.column.type) for origin in self.origins):
            return self
        which = self.which.copy()
        for number in floats:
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
                array = origin.column.take(positions[places])
                if forced and origin.feature != target:
                    pieces.append((places, widen.cast(array, origin.feature, target)))
                else:
                    pieces.append((places, widen.convert(array, origin.feature, target)))
        return arrays.interleave(pieces, len(positions), hf.arrow_type(target))

    def widest(self, early: int, *, use_json: bool) -> hf.Feature:
        """As in `datasets`, dicts with different keys within the first `early` rows make a column JSON."""
        feature = widen.NULL
        for number, places in sorted(arrays.groups(self.which), key=lambda group: group[1][0]):
            if number >= 0:
                own, late = self._narrowed(self.origins[number], self.positions[places]), places[0] >= early
                own = own if self.origins[number].typed else widen.widen(own, own, use_json=use_json, join_keys=late)
                feature = widen.widen(feature, own, use_json=use_json, join_keys=late)
        return feature

    @staticmethod
    def _narrowed(origin: Origin, positions: np.ndarray) -> hf.Feature:
        """A chunk's column may owe its type to calls that are not in this result."""
        if origin.typed or len(positions) == origin.column.starts[-1]:
            return origin.feature
        feature = widen.NULL
        for cut in arrays.cuts(origin.column.measure(positions), most=4096):
            feature = widen.widen(
                feature, widen.narrow(origin.column.take(positions[cut]), origin.feature), use_json=False
            )
            if feature == origin.feature:
                break
        return feature


class Outputs:
    """The output rows of some finished calls, in order."""

    def __init__(self, chunks: list[Chunk], done: Done) -> None:
        counts = done["outputs"].astype(np.int64)
        self._chunk, self._row = np.repeat(done["chunk"], counts), arrays.ranges(done["first"], counts)
        used = np.flatnonzero(np.bincount(self._chunk, minlength=len(chunks))).tolist()
        self._chunks, self._tables = chunks, {index: chunks[index].outputs() for index in used}
        stored = {int(number): shape for index in used for number, shape in chunks[index].legend["shapes"].items()}
        self.codes: np.ndarray = np.zeros(len(self._row), np.int32)
        self.shapes = [Shape.from_json(shape) for shape in stored.values()]
        if len(stored) > 1:
            numbers = np.empty(len(self._row), np.int64)
            for index, places in arrays.groups(self._chunk):
                numbers[places] = chunks[index].shapes(self._tables[index])[self._row[places]]
            found, firsts, codes = np.unique(numbers, return_index=True, return_inverse=True)
            order = np.argsort(firsts)
            self.shapes = [Shape.from_json(stored[number]) for number in found[order].tolist()]
            self.codes = np.argsort(order)[codes]

    def __len__(self) -> int:
        return len(self._row)

    def has_columns(self, inputs: Collection[str], removed: Collection[str]) -> np.ndarray:
        """For each row, whether its call left any column at all."""
        return np.asarray(np.array([bool(shape.columns(inputs, removed)) for shape in self.shapes])[self.codes])

    def variants(self, inputs: Collection[str], removed: Collection[str]) -> dict[str, list[str | None]]:
        """For each column of the result, in order, its variant under each shape."""
        columns = [shape.columns(inputs, removed) for shape in self.shapes]
        names = dict.fromkeys(name for found in columns for name in found)
        first = [name for name in inputs if name in names] if any(s.mode != "table" for s in self.shapes) else []
        return {name: [found.get(name) for found in columns] for name in [*first, *names]}

    def gather(self, variants: list[str | None], kept: Gathered | None) -> Gathered:
        distinct = [variant for variant in dict.fromkeys(variants) if variant is not None]
        by_shape = [-1 if variant is None else distinct.index(variant) for variant in variants]
        which = np.array(by_shape, np.int32)[self.codes]
        origins, positions = [], np.zeros(len(self), np.int64)
        for number, variant in enumerate(distinct):
            if kept and variant == KEPT:
                origin, found = kept.origins[0], kept.positions
            else:
                origin, starts = self._origin(variant)
                found = starts[self._chunk] + self._row
            origins.append(origin)
            np.copyto(positions, found, where=which == number)
        return Gathered(origins, which, positions)

    def _origin(self, variant: str) -> tuple[Origin, np.ndarray]:
        holders = [index for index, table in self._tables.items() if variant in table.column_names]
        chunks = [self._chunks[index] for index in holders]
        columns = [self._tables[index][variant] for index in holders]
        starts = np.zeros(len(self._chunks), np.int64)
        starts[holders] = arrays.running([chunk.rows for chunk in chunks])[:-1]
        _, feature, typed = chunks[0].legend["variants"][variant]
        column = arrays.Column([piece for found in columns for piece in found.chunks], columns[0].type)
        return Origin(column, hf.load_feature(feature), variant, typed, tuple(chunks)), starts
