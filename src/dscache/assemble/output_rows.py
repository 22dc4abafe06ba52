"""Reads the output rows of a split's finished calls from their chunks, a window at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from dscache.plan.done import Done, collapse, expand, spool_done
from dscache.store.chunks import Chunk
from dscache.store.format import SHAPE, Shape
from dscache.tables import arrays, spool
from dscache.tables.column import Column


@dataclass(frozen=True)
class Window:
    """Consecutive output rows, as runs that each lie together in a chunk."""

    place: int  # The count of output rows before it.
    chunks: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray
    starts: np.ndarray  # The position of the input row behind each run's first output.
    is_even: np.ndarray  # Whether a run's outputs come from one input row after another.

    def __len__(self) -> int:
        return int(self.counts.sum())

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of each row's chunk, and the row's place there."""
        return np.repeat(self.chunks, self.counts), arrays.ranges(self.firsts, self.counts)

    def positions(self) -> np.ndarray:
        """The position of the input row behind each output row. The outputs must have been `traced`."""
        one_by_one = arrays.ranges(self.starts, self.counts)
        if self.is_even.all():
            return one_by_one
        return np.where(np.repeat(self.is_even, self.counts), one_by_one, np.repeat(self.starts, self.counts))


class OutputRows:
    """The output rows of some finished calls, in the order of the result."""

    def __init__(self, chunks: list[Chunk], done: Done) -> None:
        self.chunks, self.done = chunks, done
        self.used = np.zeros(len(chunks), np.int64)  # How many rows come from each chunk.
        for some in spool.windows(done):
            self.used += np.bincount(some["chunk"], some["outputs"], len(chunks)).astype(np.int64)
        self.tables: dict[int, pa.Table] = {n: chunks[n].outputs() for n in np.flatnonzero(self.used).tolist()}
        self._stored = {int(name): shape for n in self.tables for name, shape in chunks[n].legend["shapes"].items()}
        self._only_shape = np.full(len(chunks), -1)
        self._shape_columns: dict[int, Column] = {}
        for number, table in self.tables.items():
            if _has(table, SHAPE):
                self._shape_columns[number] = Column.of(table[SHAPE].chunks, table[SHAPE].type)
            else:
                self._only_shape[number] = int(next(iter(chunks[number].legend["shapes"])))

    def __len__(self) -> int:
        return int(self.used.sum())

    def windows(self) -> Iterator[Window]:
        place = 0
        for done in spool.windows(self.done):
            done = done.compress(done["outputs"] > 0)
            edges = arrays.running(done["outputs"])
            for start in range(0, edges[-1], arrays.WINDOW):
                stop = min(start + arrays.WINDOW, int(edges[-1]))
                low, high = np.searchsorted(edges, start, side="right") - 1, np.searchsorted(edges, stop)
                runs, bounds = done[low:high], np.clip(edges[low : high + 1], start, stop)
                skipped = bounds[:-1] - edges[low:high]
                starts = runs["start"] + np.where(runs["is_even"], skipped, 0)
                yield Window(place, runs["chunk"], runs["first"] + skipped, np.diff(bounds), starts, runs["is_even"])
                place += stop - start

    @cached_property
    def shapes(self) -> dict[int, Shape]:
        """The shapes that these rows use, by id, in the order in which they first occur."""
        found: dict[int, None] = {}
        for window in self.windows():
            ids = self._only_shape[window.chunks]
            ids, firsts = np.unique(ids if ids.min() >= 0 else self.shape_ids(*window.rows()), return_index=True)
            found.update(dict.fromkeys(ids[np.argsort(firsts)].tolist()))
            if len(found) == len(self._stored):
                break
        return {number: Shape.from_json(self._stored[number]) for number in found}

    def shape_ids(self, chunks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        ids = self._only_shape[chunks]
        mixed = np.flatnonzero(ids < 0)
        for number, members in arrays.groups(chunks[mixed]):
            ids[mixed[members]] = self._shape_columns[number].take(rows[mixed[members]]).to_numpy()
        return np.asarray(ids)

    def take(self, variant: str, window: Window) -> pa.Array:
        """Read one variant for a window of rows. Every row must have it, and its values must be small."""
        if len(window.chunks) <= len(self.tables):
            runs = zip(window.chunks.tolist(), window.firsts.tolist(), window.counts.tolist())
            return arrays.join(
                [piece for n, first, count in runs for piece in self.tables[n][variant].slice(first, count).chunks]
            )
        chunks, rows = window.rows()
        pieces = [
            (places, self.tables[n][variant].take(rows[places]).combine_chunks()) for n, places in arrays.groups(chunks)
        ]
        return arrays.interleave(pieces, len(rows), pieces[0][1].type)

    def open_variant(self, variant: str) -> tuple[Column, np.ndarray, list[int]]:
        """Open a variant across chunks: its column, where each chunk starts in it, and the chunks that hold it."""
        found = {n: table[variant] for n, table in self.tables.items() if _has(table, variant)}
        starts = np.zeros(len(self.chunks), np.int64)
        starts[list(found)] = arrays.running(list(map(len, found.values())))[:-1]
        pieces = [piece for column in found.values() for piece in column.chunks]
        return Column.of(pieces, next(iter(found.values())).type), starts, list(found)

    def variants(self, inputs: Collection[str], removed: Collection[str]) -> dict[str, list[str | None]]:
        """The columns of the result in order, each with its variant under each shape."""
        shapes = self.shapes.values()
        columns = [shape.columns(inputs, removed) for shape in shapes]
        names = dict.fromkeys(name for found in columns for name in found)
        first = [name for name in inputs if name in names] if any(shape.mode != "table" for shape in shapes) else []
        return {name: [found.get(name) for found in columns] for name in dict.fromkeys([*first, *names])}

    def first_batch(self) -> int:
        """The count of outputs of the first call that has any."""
        done = next(
            some[found[:1]] for some in spool.windows(self.done) if len(found := np.flatnonzero(some["outputs"]))
        )
        if done["is_even"][0]:
            return int(done["size"][0])
        counts = next(expand(done, self.chunks))["outputs"]
        return int(counts[counts > 0][0])

    def traced(self) -> OutputRows:
        """The same rows, cut so that each call that changed its count of rows is a run of its own."""
        if all(some["is_even"].all() for some in spool.windows(self.done)):
            return self
        pieces = (collapse(calls, only_even=True) for calls in expand(self.done, self.chunks))
        return OutputRows(self.chunks, spool_done(pieces, self.chunks))

    def without_shapes(self, ids: list[int]) -> OutputRows:
        def others(calls: Done) -> Done:
            calls = calls[calls["outputs"] > 0]
            return collapse(calls[~np.isin(self.shape_ids(calls["chunk"], calls["first"]), ids)])

        return OutputRows(self.chunks, spool_done(map(others, expand(self.done, self.chunks)), self.chunks))

    def uneven_calls(self) -> Iterator[tuple[Shape, int, int]]:
        """Yield the shape, rows in and rows out of a few `traced` calls whose counts differ, of every shape."""
        for done in spool.windows(self.done):
            calls = done[~done["is_even"] & (done["outputs"] > 0)]
            ids = self.shape_ids(calls["chunk"], calls["first"])
            for call in np.sort(np.unique(ids, return_index=True)[1]):
                yield self.shapes[int(ids[call])], int(calls["size"][call]), int(calls["outputs"][call])


def _has(table: pa.Table, name: str) -> bool:
    """Whether a table has a column. Listing its columns for each of them would be quadratic."""
    return bool(table.schema.get_field_index(name) >= 0)
