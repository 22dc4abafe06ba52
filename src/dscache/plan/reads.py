"""Checks whether the files and variables that stored calls have read are still as they were."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from dscache.observe.reads import IN_DOUBT, Read
from dscache.plan.calls import CallFlags, calls_taken, summary
from dscache.plan.done import Done
from dscache.store.chunks import Chunk
from dscache.store.format import load_reads
from dscache.store.reads import AT_A_TIME, broken_among
from dscache.tables import arrays


def reads_of(done: Done, chunks: list[Chunk]) -> Iterator[Read]:
    """All that some finished calls have read. A read that calls far apart share may come more than once."""
    used = np.flatnonzero(calls_taken(done, chunks)).tolist()
    yield from dict.fromkeys(read for number in used for read in chunks[number].reads)
    if owners := [number for number in used if summary(chunks[number]).has_own_reads]:
        flags = CallFlags(chunks, owners)
        flags.set_ranges(done)
        for number, calls in flags.flagged():
            for _, own in _own_reads(chunks[number], calls):
                yield from dict.fromkeys(chain.from_iterable(own))


def _own_reads(chunk: Chunk, calls: np.ndarray) -> Iterator[tuple[slice, list[list[Read]]]]:
    texts = chunk.calls("reads")
    for start in range(0, len(calls), AT_A_TIME):
        cut = slice(start, start + AT_A_TIME)
        yield cut, [load_reads(text) if text else [] for text in texts.take(calls[cut]).to_pylist()]


def may_be_in_doubt(chunk: Chunk) -> bool:
    """Whether any read of a chunk's calls may have changed while it was in use. This parses none of their own."""
    if any(read.digest == IN_DOUBT for read in chunk.reads):
        return True
    return summary(chunk).has_own_reads and bool(pc.any(pc.match_substring(chunk.calls("reads"), IN_DOUBT)).as_py())


def has_reads(chunk: Chunk) -> bool:
    return bool(chunk.reads) or summary(chunk).has_own_reads


class ReadCheck:
    """Checks the reads of calls, and notes those that no longer hold."""

    def __init__(self) -> None:
        self._shared: dict[Read, bool] = {}  # Most chunks of a run have the same.
        self._broken: dict[tuple[str, str], Read] = {}  # The newest of each kind and name.

    def holding(self, chunk: Chunk, calls: np.ndarray) -> np.ndarray:
        """A mask of the chunk's `calls` whose reads are all still as they were."""
        new = [read for read in chunk.reads if read not in self._shared]
        broken = self._check(new)
        self._shared.update((read, read not in broken) for read in new)
        holds = np.full(len(calls), all(self._shared[read] for read in chunk.reads))
        for cut, own in _own_reads(chunk, calls) if summary(chunk).has_own_reads else ():
            if broken := self._check(chain.from_iterable(own)):
                holds[cut] &= np.array([broken.isdisjoint(reads) for reads in own])
        return holds

    def holding_each(self, chunks: list[Chunk], calls: np.ndarray) -> np.ndarray:
        """A mask of the calls whose reads are all still as they were, for records with a `chunk` and a `call`."""
        holds = np.ones(len(calls), bool)
        for number, members in arrays.groups(calls["chunk"]):
            holds[members] = self.holding(chunks[number], calls["call"][members])
        return holds

    def _check(self, reads: Iterable[Read]) -> set[Read]:
        broken = broken_among(list(dict.fromkeys(reads)))
        self._broken.update(((read.kind, read.name), read) for read in broken)
        return set(broken)

    def lost(self, used: Iterable[Read]) -> list[Read]:
        """The reads that no longer hold, apart from those of a file or variable that a call in use has read anew."""
        for read in used if self._broken else ():
            self._broken.pop((read.kind, read.name), None)
        return list(self._broken.values())
