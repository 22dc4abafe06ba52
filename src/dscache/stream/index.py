"""Finds a stream's stored calls by their digests, in memory that does not grow with their number."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from dscache.store.chunks import Chunk
from dscache.tables import arrays

PART_CALLS = 1 << 17  # A larger index lies in a temporary file, of which one part at a time is in memory.
_CALL_BITS = 32


class CallIndex:
    """The calls of some chunks, sorted by digest. Each is handed out once, so equal rows each get their own."""

    def __init__(self, chunks: Sequence[Chunk], *, shares_calls: bool) -> None:
        self._step = 0 if shares_calls else 1
        total = sum(chunk.rows for chunk in chunks)
        self._bits = (total // PART_CALLS).bit_length()
        self._memory = _scratch(20 * total) if self._bits else bytearray(20 * total)
        self._digests = np.frombuffer(self._memory, np.uint64, total)
        self._places = np.frombuffer(self._memory, np.int64, total, 8 * total)
        self._taken = np.frombuffer(self._memory, np.int32, total, 16 * total)  # Counted at the first of equal calls.
        counts = np.zeros(1 << self._bits, np.int64)
        for _, digests in _digests_of(chunks):
            counts += np.bincount(self._part_of(digests), minlength=len(counts))
        self._bounds = arrays.running(counts)
        self._fill(chunks)

    def _part_of(self, digests: np.ndarray) -> np.ndarray:
        return np.asarray(digests >> np.uint64(1) >> np.uint64(63 - self._bits), np.int64)

    def _fill(self, chunks: Sequence[Chunk]) -> None:
        ends = self._bounds[:-1].copy()
        for number, digests in _digests_of(chunks):
            for part, calls in arrays.groups(self._part_of(digests)):
                cut = slice(ends[part], ends[part] + len(calls))
                self._digests[cut], self._places[cut] = digests[calls], np.int64(number << _CALL_BITS) | calls
                ends[part] = cut.stop
                self._release()
        for start, stop in zip(self._bounds, ends):
            order = np.lexsort([self._places[start:stop], self._digests[start:stop]])
            for column in (self._digests, self._places):
                column[start:stop] = column[start:stop][order]
            self._release()

    def _release(self) -> None:
        """Give the file's pages back to the system, which keeps their content."""
        if isinstance(self._memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._memory.madvise(mmap.MADV_DONTNEED)

    def take(self, digests: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each chunk's number, which of the `digests` it has a call for, and the numbers of those calls in it."""
        places = np.full(len(digests), -1, np.int64)
        order = np.argsort(digests, kind="stable")
        ordered = digests[order]
        edges = np.searchsorted(self._part_of(ordered), np.arange(len(self._bounds)))
        for part in np.flatnonzero(np.diff(edges)):
            asked, (start, stop) = ordered[edges[part] : edges[part + 1]], self._bounds[part : part + 2]
            first = start + np.searchsorted(self._digests[start:stop], asked)
            known = np.flatnonzero(first < stop)
            known = known[self._digests[first[known]] == asked[known]]
            asked, first = asked[known], first[known]
            chosen = first + self._taken[first] + self._step * (np.arange(len(asked)) - np.searchsorted(asked, asked))
            found = np.flatnonzero(chosen < stop)
            found = found[self._digests[chosen[found]] == asked[found]]
            places[order[edges[part] + known[found]]] = self._places[chosen[found]]
            np.add.at(self._taken, first[found], self._step)
            self._release()
        hits = np.flatnonzero(places >= 0)
        for number, members in arrays.groups(places[hits] >> _CALL_BITS) if len(hits) else ():
            yield int(number), hits[members], places[hits[members]] & ((1 << _CALL_BITS) - 1)

    def pass_over(self, digests: np.ndarray) -> None:
        """Note that the calls just taken for these digests are of no use, so that the next equal ones are taken."""
        step, self._step = self._step, 1
        if not step:
            list(self.take(np.unique(digests)))
        self._step = step


def _digests_of(chunks: Sequence[Chunk]) -> Iterator[tuple[int, np.ndarray]]:
    return ((number, chunk.calls("low").to_numpy()) for number, chunk in enumerate(chunks))


def _scratch(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile(prefix="dscache-") as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)
