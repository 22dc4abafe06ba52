"""Finding stored calls by their digests, in memory that does not grow with the count of either.

The wanted digests and the stored ones are sorted into buckets on disk, and then paired one bucket at a time.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from dscache.plan import marks
from dscache.plan.calls import STORED, Marks, calls_taken, column, scratch_for, stored_calls, summary
from dscache.plan.done import Done, by_position
from dscache.plan.reads import ReadCheck, has_reads
from dscache.step.sources.spans import Spans
from dscache.store.chunks import Chunk
from dscache.store.format import HALVED, RunId
from dscache.tables import arrays, digests, spool
from dscache.tables.digests import DigestFilter, Digests
from dscache.tables.spool import Buckets

Digester = Callable[[np.ndarray], Digests]  # From calls that are listed one by one.
FOUND = np.dtype([("is_found", "?"), ("chunk", "i4"), ("call", "i4"), ("first", "i4"), ("outputs", "i4")])
_WANTED = np.dtype([("low", "u8"), ("high", "u8"), ("number", "i8")])


class Search:
    """The n-th of equal wanted calls takes the n-th stored one that is free. With `share`, they all take the first."""

    def __init__(self, chunks: list[Chunk], taken: Done, *, share: bool, with_halved: bool) -> None:
        self.check = ReadCheck()
        self._chunks, self._share, self._with_halved = chunks, share, with_halved
        taken = taken[:0] if share else taken
        self._free = np.array([summary(chunk).calls for chunk in chunks], np.int64) - calls_taken(taken, chunks)
        self._runs = [run for run in _by_run(chunks) if self._free[run].any()]
        self._taken = Marks(chunks, self._numbers)
        self._taken.set_ranges(taken)
        self._mark_fields: tuple[str, ...] = ()

    def signatures(self) -> list[int]:
        """The ids of those that free calls may have, the earliest first."""
        chunks = (self._chunks[number] for number in self._numbers if self._free[number])
        return list(dict.fromkeys(int(name) for chunk in chunks for name in chunk.legend["signatures"]))

    def in_turn(self) -> list[Search]:
        """Searches to make one after another. A refresh replaces earlier calls even if those read other columns."""
        if len(self.signatures()) < 2:
            return [self]
        refreshes = groupby(self._runs, lambda run: _refresh_of(self._chunks[run[0]]))
        return [self.among({self._chunks[run[0]].run for run in runs}, self._mark_fields) for _, runs in refreshes]

    def among(self, runs: Collection[RunId], mark_fields: tuple[str, ...] = ()) -> Search:
        """The search in some runs alone, for digests that include these fields of the calls' marks.

        All such searches have in common which calls are taken.
        """
        part = copy.copy(self)
        part._runs, part._mark_fields = [run for run in self._runs if self._chunks[run[0]].run in runs], mark_fields
        return part

    @property
    def _numbers(self) -> list[int]:
        return [number for run in self._runs for number in run]

    def nothing_found(self, wanted: Spans) -> np.ndarray:
        return spool.zeros(len(wanted), FOUND, scratch_for(self._chunks))

    def find(self, wanted: Spans, signature: int, digest: Digester, found: np.ndarray) -> None:
        """Fill in `found`, which has a record for each wanted call."""
        unfound = sum(len(some) - int(np.count_nonzero(some["is_found"])) for some in spool.windows(found))
        if unfound == len(found) > arrays.WINDOW and not self._share:
            unfound -= self._find_in_order(wanted, signature, digest, found)
        free = int(self._free[self._numbers].sum())
        if not unfound or not free:
            return
        # The side with fewer digests goes first, and then keeps most of the other from being written at all.
        sieve, count = DigestFilter(min(unfound, free)), -(-min(unfound, free) // arrays.WINDOW)
        if unfound <= free:
            asked = self._buckets(_noted(_digested(wanted, digest, found), sieve), _WANTED, count)
            stored = self._buckets(self._stored(signature, sieve), STORED, count)
        else:
            stored = self._buckets(_noted(self._stored(signature, None), sieve), STORED, count)
            asked = self._buckets(_sifted(_digested(wanted, digest, found), sieve), _WANTED, count)
        holding = self._holding(asked, stored, count)
        for bucket in range(count):
            for calls in _read(stored, bucket):
                self._pair(_read(asked, bucket), calls if holding is None else calls[holding[calls]], found)

    def _find_in_order(self, wanted: Spans, signature: int, digest: Digester, found: np.ndarray) -> int:
        """How many of the first calls are stored in the same order, as after a stop. Those need no sorting."""
        count = 0
        for calls in self._stored(signature, None):
            if count == len(found):
                break
            asked = digest(wanted.listed(count, count + len(calls)))
            calls = calls[: asked.shape[1]]
            same = _count_leading((asked == _digests(calls)).all(axis=0))
            same = _count_leading(self.check.holding_each(self._chunks, calls[:same]))
            self._take(np.arange(count, count + same), calls[:same], found)
            count += same
            if same < len(calls):
                break
        return count

    def _buckets(self, pieces: Iterable[np.ndarray], dtype: Any, count: int) -> Buckets:
        return Buckets(pieces, dtype, "high", count, scratch_for(self._chunks))

    def _stored(self, signature: int, sieve: DigestFilter | None) -> Iterator[np.ndarray]:
        """The free calls in the order of their use: by run, then by position, and batches that failed last."""
        halved = []
        for run in self._runs:
            pieces = ((summary(self._chunks[n]).earliest, self._candidates(n, signature, sieve)) for n in run)
            for calls in by_position(pieces):
                calls = self._free_once(calls)
                if (failed := calls["outputs"] == HALVED).any():
                    halved.append(calls[failed])
                    calls = calls[~failed]
                yield from spool.windows(calls)
        if self._with_halved:
            yield from halved

    def _candidates(self, number: int, signature: int, sieve: DigestFilter | None) -> np.ndarray:
        chunk = self._chunks[number]
        if str(signature) not in chunk.legend["signatures"]:
            return np.empty(0, STORED)
        sieve = None if self._mark_fields else sieve
        fits = np.ones(summary(chunk).calls, bool) if sieve is None else sieve.may_have(column(chunk, "low"))
        if len(chunk.legend["signatures"]) > 1:
            fits &= column(chunk, "signature") == signature
        if not fits.any():
            return np.empty(0, STORED)
        calls = stored_calls(chunk, number, None if fits.all() else np.flatnonzero(fits))
        if self._mark_fields:
            calls["low"] ^= marks.of_chunk(chunk, self._mark_fields)[calls["call"]]
        return calls

    def _free_once(self, calls: np.ndarray) -> np.ndarray:
        """A task that ran twice, or a merge that was cut short, leaves two copies of a call in one run."""
        is_free = ~self._taken[calls]
        if (calls["start"][1:] == calls["start"][:-1]).any():
            order = np.lexsort([is_free, calls["length"], calls["start"]])
            calls, is_free = calls.take(order), is_free[order]
            is_free[1:] &= (np.diff(calls["start"]) != 0) | (np.diff(calls["length"]) != 0)
        return calls if is_free.all() else calls.compress(is_free)

    def _holding(self, asked: Buckets, stored: Buckets, count: int) -> Marks | None:
        """The calls that are wanted, and whose reads are as they were. None if no call read anything."""
        if not any(has_reads(self._chunks[number]) for number in self._numbers):
            return None
        marks = Marks(self._chunks, self._numbers)
        for bucket in range(count):
            for calls in _read(stored, bucket):
                for some in _read(asked, bucket):
                    marks.set(calls[digests.match(_digests(calls), _digests(some), share=True) >= 0])
        for number, calls in marks.marked():
            marks.of_chunk(number)[calls] = self.check.holding(self._chunks[number], calls)
        return marks

    def _pair(self, asked: Iterable[np.ndarray], calls: np.ndarray, found: np.ndarray) -> None:
        for some in asked:
            if not len(calls):
                break
            some = some.compress(DigestFilter.of(calls["low"]).may_have(some["low"]))
            some = some.compress(~found["is_found"][some["number"]])
            places = digests.match(_digests(some), _digests(calls), share=self._share)
            self._take(some["number"][places >= 0], calls.take(places[places >= 0]), found)
            calls = calls.compress(~self._taken[calls])

    def _take(self, numbers: np.ndarray, calls: np.ndarray, found: np.ndarray) -> None:
        records = np.ones(len(calls), FOUND)
        for name in ("chunk", "call", "first", "outputs"):
            records[name] = calls[name]
        found.put(numbers, records)
        if not self._share:
            self._taken.set(calls)
            self._free -= np.bincount(calls["chunk"], minlength=len(self._chunks))


def _refresh_of(chunk: Chunk) -> RunId | None:
    return chunk.run if chunk.run.is_refresh else None


def _count_leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(np.argmin(flags))


def _by_run(chunks: list[Chunk]) -> list[list[int]]:
    """The numbers of each run's chunks, by their earliest calls. Runs keep their order."""
    runs: dict[RunId, list[int]] = {}
    for number, chunk in enumerate(chunks):
        runs.setdefault(chunk.run, []).append(number)
    return [sorted(run, key=lambda number: summary(chunks[number]).earliest) for run in runs.values()]


def _digested(wanted: Spans, digest: Digester, found: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(found), arrays.WINDOW):
        if len(numbers := start + np.flatnonzero(~found["is_found"][start : start + arrays.WINDOW])):
            records = np.empty(len(numbers), _WANTED)
            records["number"], (records["low"], records["high"]) = numbers, digest(wanted.pick(numbers))
            yield records


def _noted(pieces: Iterable[np.ndarray], sieve: DigestFilter) -> Iterator[np.ndarray]:
    for piece in pieces:
        sieve.add(piece["low"])
        yield piece


def _sifted(pieces: Iterable[np.ndarray], sieve: DigestFilter) -> Iterator[np.ndarray]:
    return (piece.compress(sieve.may_have(piece["low"])) for piece in pieces)


def _read(buckets: Buckets, bucket: int) -> Iterator[np.ndarray]:
    """A bucket holds up to a window of records on average, so this is the whole of nearly every one."""
    return buckets.read(bucket, 2 * arrays.WINDOW)


def _digests(records: np.ndarray) -> Digests:
    return np.stack([records["low"], records["high"]])
