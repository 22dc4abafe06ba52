"""Blocks: the input of some calls, as Arrow columns that are loaded on demand."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from dscache.step.sources.spans import halves
from dscache.tables import arrays
from dscache.tables.view import DatasetView


@dataclass(frozen=True, eq=False)
class Block:
    """Some calls on one split, small enough to hold in memory. Inside a block, calls are numbered from 0."""

    view: DatasetView
    offset: int  # The position of the split's first row.
    rows: np.ndarray  # In the split: those of the first call, then those of the second, and so on.
    lengths: np.ndarray  # Of each call.
    batched: bool
    heavy: Collection[str]  # Columns that are too large to hold for the whole block.
    _held: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each call starts in `rows`."""
        return arrays.running(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """Each call's first row."""
        return self.rows if len(self.rows) == len(self) else self.rows[self.bounds[:-1]]

    @cached_property
    def by_row(self) -> Block:
        """The same rows, each as a call of its own."""
        return replace(self, lengths=np.ones(len(self.rows), np.int64), batched=False)

    def rows_of(self, call: int) -> np.ndarray:
        return self.rows[self.bounds[call] : self.bounds[call + 1]]

    def places_of(self, calls: np.ndarray) -> np.ndarray:
        """Where the rows of some calls are in `rows`. These are their numbers in `by_row`."""
        return arrays.ranges(self.bounds[calls], self.lengths[calls])

    def halved(self, calls: list[int]) -> Block:
        """A block in which each of these calls is split into two halves."""
        chosen = np.array(sorted(calls))
        lengths = np.diff(halves(np.stack([self.bounds[chosen], self.bounds[chosen + 1]], 1)))[:, 0]
        return replace(self, rows=self.rows[self.places_of(chosen)], lengths=lengths, _held={})

    def column(self, name: str) -> pa.Array:
        """All the block's rows of a column, which must not be `heavy`."""
        if name not in self._held:
            self._held[name] = self.view.take(name, self.rows)
        return self._held[name]

    def arrow(self, name: str, call: int) -> pa.Array | pa.ChunkedArray:
        """One call's rows of a column. Only a very large batch comes as a chunked array."""
        if name not in self.heavy:
            return self.column(name)[self.bounds[call] : self.bounds[call + 1]]
        rows = self.rows_of(call)
        if not self.batched:
            return self.view.take(name, rows)
        cuts = arrays.cuts(self.view.sizes([name], rows), arrays.JOIN_BYTES, len(rows))
        pieces = [self.view.take(name, rows[cut]) for cut in cuts]
        return pieces[0] if len(pieces) == 1 else pa.chunked_array(pieces)

    def in_place(self, name: str, call: int) -> pa.Array | pa.ChunkedArray:
        """One call's rows of a column, as from `arrow`, but not copied if they lie together in the table."""
        rows = self.view.underlying(self.rows_of(call))
        if name in self.heavy and arrays.is_run(rows):
            return self.view.dataset.data.column(name).slice(int(rows[0]), len(rows))
        return self.arrow(name, call)

    def pieces(self, name: str, calls: np.ndarray) -> Iterator[tuple[slice, pa.Array | pa.ChunkedArray]]:
        """Yield a column for some calls in parts of bounded size, each with the slice of `calls` that it covers."""
        if name not in self.heavy:
            column, first, stop = self.column(name), self.bounds[calls[0]], self.bounds[calls[-1] + 1]
            yield (
                slice(None),
                column[first:stop] if arrays.is_run(calls) else arrays.take(column, self.places_of(calls)),
            )
            return
        rows, bounds = self.rows[self.places_of(calls)], arrays.running(self.lengths[calls])
        for cut in arrays.cuts(np.add.reduceat(self.view.sizes([name], rows), bounds[:-1])):
            if cut.stop - cut.start == 1:
                yield cut, self.arrow(name, calls[cut.start])
            else:
                yield cut, self.view.take(name, rows[bounds[cut.start] : bounds[cut.stop]])
