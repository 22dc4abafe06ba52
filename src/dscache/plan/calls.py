"""Reads the table of calls that each chunk holds, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dscache.plan.done import Done, count_calls
from dscache.store.chunks import Chunk
from dscache.store.format import AS_ROWS, CALLS
from dscache.tables import arrays, spool

_AS_STORED = ("low", "high", "start", "length", "outputs")
STORED = np.dtype(
    [(name, CALLS.field(name).type.to_pandas_dtype()) for name in _AS_STORED]
    + [("chunk", "i4"), ("call", "i4"), ("first", "i4")]
)
_FEW_CALLS = 128
_MOST_SUMMARIES = 20_000  # About 6 MB, and up to 6 kB more for each chunk with few calls.


class Summary(NamedTuple):
    calls: int
    earliest: int  # The lowest position of a call.
    has_own_reads: bool
    few_calls: bytes | None  # The calls as records of `STORED`, if they are few and in order of position.


_summaries: dict[tuple[str, bool], Summary] = {}


def summary(chunk: Chunk) -> Summary:
    """A few facts about a chunk's calls. They are kept by checksum, since most chunks are asked several times."""
    key = chunk.checksum, AS_ROWS in chunk.facts
    if (found := _summaries.get(key)) is None:
        if len(_summaries) >= _MOST_SUMMARIES:
            _summaries.clear()
        starts, reads = column(chunk, "start"), chunk.calls("reads")
        earliest = int(starts.min()) if len(starts) else 0
        few = stored_calls(chunk, 0).tobytes() if len(starts) <= _FEW_CALLS and (np.diff(starts) > 0).all() else None
        found = _summaries[key] = Summary(len(starts), earliest, reads.null_count < len(reads), few)
    return found


def column(chunk: Chunk, name: str) -> np.ndarray:
    return columns_of(chunk, name)[0]


def columns_of(chunk: Chunk, *names: str) -> list[np.ndarray]:
    return [np.asarray(array.to_numpy()) for array in chunk.columns_of_calls(*names)]


def first_outputs(outputs: np.ndarray) -> np.ndarray:
    """Where each call's output rows start, given the count of each. A failed batch has a negative count."""
    return arrays.running(np.maximum(outputs, 0))[:-1]


def stored_calls(chunk: Chunk, number: int, chosen: np.ndarray | None = None) -> np.ndarray:
    """The `chosen` calls of a chunk, or all, as records of `STORED`. `number` is the chunk's place in its plan."""
    columns = dict(zip(_AS_STORED, columns_of(chunk, *_AS_STORED)))
    columns["first"], columns["call"] = first_outputs(columns["outputs"]), np.arange(len(columns["outputs"]))
    calls = np.empty(len(columns["call"] if chosen is None else chosen), STORED)
    calls["chunk"] = number
    for name, values in columns.items():
        calls[name] = values if chosen is None else values[chosen]
    return calls


def scratch_for(chunks: list[Chunk]) -> Path | None:
    return chunks[0].folder if chunks else None


class CallFlags:
    """A flag for each call of some chunks."""

    def __init__(self, chunks: list[Chunk], numbers: Iterable[int]) -> None:
        """Start with no flag set. Only the chunks with these numbers can be asked about."""
        self._counts = np.zeros(len(chunks), np.int64)
        for number in numbers:
            self._counts[number] = summary(chunks[number]).calls
        self._edges = arrays.running(self._counts)
        self._flags = spool.zeros(int(self._edges[-1]), bool, scratch_for(chunks))

    def __getitem__(self, calls: np.ndarray) -> np.ndarray:
        return np.asarray(self._flags[self._edges[calls["chunk"]] + calls["call"]])

    def set(self, calls: np.ndarray) -> None:
        self._flags[self._edges[calls["chunk"]] + calls["call"]] = True

    def set_ranges(self, done: Done) -> None:
        for some in spool.windows(done):
            some = some[self._counts[some["chunk"]] > 0]
            starts, counts = self._edges[some["chunk"]] + some["call"], count_calls(some)
            for cut in arrays.cuts(counts, arrays.WINDOW, arrays.WINDOW):
                self._flags[arrays.ranges(starts[cut], counts[cut])] = True

    def of_chunk(self, number: int) -> np.ndarray:
        """The flags of one chunk's calls, as a view through which they can be changed."""
        return self._flags[self._edges[number] : self._edges[number + 1]]

    def flagged(self) -> Iterator[tuple[int, np.ndarray]]:
        """The number of each chunk that has flagged calls, with the numbers of those calls."""
        for number in np.flatnonzero(self._counts).tolist():
            if len(calls := np.flatnonzero(self.of_chunk(number))):
                yield number, calls


def calls_taken(done: Done, chunks: list[Chunk]) -> np.ndarray:
    """How many of the finished calls lie in each chunk."""
    taken = np.zeros(len(chunks), np.int64)
    for some in spool.windows(done):
        taken += np.bincount(some["chunk"], count_calls(some), len(chunks)).astype(np.int64)
    return taken
