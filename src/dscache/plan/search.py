"""Finds stored calls by their digests, in memory that does not grow with the count of either.

The wanted digests and the stored ones are sorted into buckets on disk, and then paired one bucket at a time.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from dscache.plan import row_tags
from dscache.plan.calls import STORED, CallFlags, calls_taken, column, scratch_for, stored_calls, summary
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
    """Pairs wanted calls with stored ones. The n-th of equal calls takes the n-th, or with `share` the first."""

    def __init__(self, chunks: list[Chunk], taken: Done, *, share: bool, with_halved: bool) -> None:
        self.check = ReadCheck()
        self._chunks, self._share, self._with_halved = chunks, share, with_halved
        taken = taken[:0] if share else taken
        self._free = np.array([summary(chunk).calls for chunk in chunks], np.int64) - calls_taken(taken, chunks)
        self._runs = [run for run in _by_run(chunks) if self._free[run].any()]
        self._taken = CallFlags(chunks, self._numbers)
        self._taken.set_ranges(taken)
        self._tag_fields: tuple[str, ...] = ()

    def signatures(self) -> list[int]:
        """The ids of the signatures that calls which are not yet taken may have, the earliest first."""
        chunks = (self._chunks[number] for number in self._numbers if self._free[number])
        return list(dict.fromkeys(int(name) for chunk in chunks for name in chunk.legend["signatures"]))

    def in_turn(self) -> list[Search]:
        """Split the search into one for each refresh, so that its calls win even over those that read other columns."""
        if len(self.signatures()) < 2:
            return [self]
        refreshes = groupby(self._runs, lambda run: _refresh_of(self._chunks[run[0]]))
        return [self.among({self._chunks[run[0]].run for run in runs}, self._tag_fields) for _, runs in refreshes]

    def among(self, runs: Collection[RunId], tag_fields: tuple[str, ...] = ()) -> Search:
        """The search in some runs alone, for digests that include these fields of the calls' tags.

        All such searches have in common which calls are taken.
        """
        part = copy.copy(self)
        part._runs, part._tag_fields = [run for run in self._runs if self._chunks[run[0]].run in runs], tag_fields
        return part

    @property
    def _numbers(self) -> list[int]:
        return [number for run in self._runs for number in run]

    def nothing_found(self, wanted: Spans) -> np.ndarray:
        return spool.zeros(len(wanted), FOUND, scratch_for(self._chunks))

    def find(self, wanted: Spans, signature: int, digest: Digester, found: np.ndarray) -> None:
        """Look up the wanted calls under one signature, and write what is found into `found`, a record for each."""
        unfound = sum(len(some) - int(np.count_nonzero(some["is_found"])) for some in spool.windows(found))
        if unfound == len(found) > arrays.WINDOW and not self._share:
            unfound -= self._find_in_order(wanted, signature, digest, found)
        free = int(self._free[self._numbers].sum())
        if not unfound or not free:
            return
        # The side with fewer digests goes first, and then keeps most of the other from being written at all.
        digest_filter, count = DigestFilter(min(unfound, free)), -(-min(unfound, free) // arrays.WINDOW)
        if unfound <= free:
            asked = self._buckets(_noted(_digested(wanted, digest, found), digest_filter), _WANTED, count)
            stored = self._buckets(self._stored(signature, digest_filter), STORED, count)
        else:
            stored = self._buckets(_noted(self._stored(signature, None), digest_filter), STORED, count)
            asked = self._buckets(_filtered(_digested(wanted, digest, found), digest_filter), _WANTED, count)
        holding = self._holding(asked, stored, count)
        for bucket in range(count):
            for calls in _read(stored, bucket):
                self._pair(_read(asked, bucket), calls if holding is None else calls[holding[calls]], found)

    def _find_in_order(self, wanted: Spans, signature: int, digest: Digester, found: np.ndarray) -> int:
        """Take the first calls for as long as they are stored in the same order, and return their count."""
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

    def _stored(self, signature: int, digest_filter: DigestFilter | None) -> Iterator[np.ndarray]:
        """Stream the calls that are not yet taken: by run, then by position, and batches that failed last."""
        halved = []
        for are_few, runs in groupby(self._runs, lambda run: self._few_calls(run, signature) is not None):
            if are_few:
                pieces = self._side_by_side([number for (number,) in runs], digest_filter)
            else:
                pieces = (calls for run in runs for calls in self._of_run(run, signature, digest_filter))
            for calls in pieces:
                if (failed := calls["outputs"] == HALVED).any():
                    halved.append(calls[failed])
                    calls = calls[~failed]
                yield from spool.windows(calls)
        if self._with_halved:
            yield from halved

    def _of_run(self, run: list[int], signature: int, digest_filter: DigestFilter | None) -> Iterator[np.ndarray]:
        pieces = ((summary(self._chunks[n]).earliest, self._candidates(n, signature, digest_filter)) for n in run)
        return map(self._free_once, by_position(pieces))

    def _few_calls(self, run: list[int], signature: int) -> bytes | None:
        """The calls of a run like a small append: few, in order, in one chunk, and all with this signature."""
        chunk = self._chunks[run[0]]
        is_plain = len(run) == 1 and not self._tag_fields and list(chunk.legend["signatures"]) == [str(signature)]
        return summary(chunk).few_calls if is_plain else None

    def _side_by_side(self, numbers: list[int], digest_filter: DigestFilter | None) -> Iterator[np.ndarray]:
        """The free calls of many small runs at once, which costs about as much as those of one."""
        found = [summary(self._chunks[number]) for number in numbers]
        calls = np.frombuffer(bytearray().join(it.few_calls or b"" for it in found), STORED)
        calls["chunk"] = np.repeat(numbers, [it.calls for it in found])
        is_free = ~self._taken[calls]
        yield calls.compress(is_free if digest_filter is None else is_free & digest_filter.may_have(calls["low"]))

    def _candidates(self, number: int, signature: int, digest_filter: DigestFilter | None) -> np.ndarray:
        chunk = self._chunks[number]
        if str(signature) not in chunk.legend["signatures"]:
            return np.empty(0, STORED)
        digest_filter = None if self._tag_fields else digest_filter
        fits = (
            np.ones(summary(chunk).calls, bool)
            if digest_filter is None
            else digest_filter.may_have(column(chunk, "low"))
        )
        if len(chunk.legend["signatures"]) > 1:
            fits &= column(chunk, "signature") == signature
        if not fits.any():
            return np.empty(0, STORED)
        calls = stored_calls(chunk, number, None if fits.all() else np.flatnonzero(fits))
        if self._tag_fields:
            calls["low"] ^= row_tags.of_chunk(chunk, self._tag_fields)[calls["call"]]
        return calls

    def _free_once(self, calls: np.ndarray) -> np.ndarray:
        """Drop the calls that are taken, and second copies, which a task that ran twice leaves in one run."""
        is_free = ~self._taken[calls]
        if (calls["start"][1:] == calls["start"][:-1]).any():
            order = np.lexsort([is_free, calls["length"], calls["start"]])
            calls, is_free = calls.take(order), is_free[order]
            is_free[1:] &= (np.diff(calls["start"]) != 0) | (np.diff(calls["length"]) != 0)
        return calls if is_free.all() else calls.compress(is_free)

    def _holding(self, asked: Buckets, stored: Buckets, count: int) -> CallFlags | None:
        """Flag the stored calls that are wanted and whose reads are as they were. None if no call read anything."""
        if not any(has_reads(self._chunks[number]) for number in self._numbers):
            return None
        flags = CallFlags(self._chunks, self._numbers)
        for bucket in range(count):
            for calls in _read(stored, bucket):
                for some in _read(asked, bucket):
                    flags.set(calls[digests.match(_digests(calls), _digests(some), share=True) >= 0])
        for number, calls in flags.flagged():
            flags.of_chunk(number)[calls] = self.check.holding(self._chunks[number], calls)
        return flags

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


def _noted(pieces: Iterable[np.ndarray], digest_filter: DigestFilter) -> Iterator[np.ndarray]:
    for piece in pieces:
        digest_filter.add(piece["low"])
        yield piece


def _filtered(pieces: Iterable[np.ndarray], digest_filter: DigestFilter) -> Iterator[np.ndarray]:
    return (piece.compress(digest_filter.may_have(piece["low"])) for piece in pieces)


def _read(buckets: Buckets, bucket: int) -> Iterator[np.ndarray]:
    """The records of one bucket, in pieces. Nearly every bucket is a single piece."""
    return buckets.read(bucket, 2 * arrays.WINDOW)


def _digests(records: np.ndarray) -> Digests:
    return np.stack([records["low"], records["high"]])
