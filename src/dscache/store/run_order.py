"""Decides which run wins when several have stored the same call. The local cache and the remote both ask here.

1. The calls of a finished refresh replace those of every earlier run, and undo the changes accepted before it.
2. Among ordinary runs the earliest wins, so that machines with the same chunks agree.
3. An unfinished refresh replaces nothing. Its calls serve only where no other run has them.

Nothing here reads a folder. An order is made from the marks that refreshes leave: see `refreshes.order_of` for a local
version, and `RemoteVersion.order` for the remote.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from dscache.store.chunks import Chunk, run_of
from dscache.store.format import HALVED, RunId, load_acceptance

_PLACED = np.dtype([("low", "u8"), ("start", "i8")])


@dataclass(frozen=True, order=True)
class RunOrder:
    """The order of a version's runs. Of two orders for one version, `max` gives the better informed."""

    last_refresh: int = 0  # When the latest finished refresh began. It also finishes those that began before it.

    @classmethod
    def of(cls, runs: Iterable[RunId], unfinished_since: int | None) -> RunOrder:
        """The order of some runs, among which the refreshes from a point in time on are unfinished."""
        starts = (run.started for run in runs if run.is_refresh)
        return cls(max((it for it in starts if unfinished_since is None or it < unfinished_since), default=0))

    def is_finished_refresh(self, run: RunId) -> bool:
        return run.is_refresh and run.started <= self.last_refresh

    def is_unfinished_refresh(self, run: RunId) -> bool:
        return run.is_refresh and run.started > self.last_refresh

    def winners_first(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """The chunks that may serve, in the order in which their calls are taken.

        Among ordinary runs, a chunk that is on this machine goes before one that would have to be downloaded.
        """

        def rank(chunk: Chunk) -> tuple[int, bool, int]:
            if not chunk.run.is_refresh:
                return 1, not chunk.has_outputs, chunk.run.started
            return 0 if self.is_finished_refresh(chunk.run) else 2, False, -chunk.run.started

        return sorted(filter(self.stands, chunks), key=rank)

    def stands(self, chunk: Chunk) -> bool:
        """False for a chunk that was accepted from another version before the last refresh."""
        acceptance = load_acceptance(chunk.facts)
        return acceptance is None or acceptance.time > self.last_refresh

    def to_resume(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """The chunks that a refresh may use: those of an unfinished one."""
        return [chunk for chunk in chunks if self.is_unfinished_refresh(chunk.run)]

    def safe_to_download(self, offered: list[Chunk], runs_there: Collection[RunId]) -> list[Chunk]:
        """The remote's chunks for a step that is no refresh. It must not take half of a refresh for the whole."""
        unfinished = [run for run in runs_there if self.is_unfinished_refresh(run)]
        if not unfinished or min(runs_there).started >= min(unfinished).started:
            return offered
        return [chunk for chunk in offered if not self.is_unfinished_refresh(chunk.run)]

    def replaced(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """The chunks whose every call a finished refresh has made again, so that they can be removed.

        Equal calls each keep a result of their own, so it takes a refresh of all of them to replace any.
        """
        by_run = defaultdict(list)
        for chunk in chunks:
            if chunk.run.started <= self.last_refresh:
                by_run[chunk.run].append(chunk)
        found: list[Chunk] = []
        older: list[tuple[Chunk, np.ndarray]] = []  # Each with the digests of its calls that are still needed.
        known = np.empty(0, _PLACED)  # Two runs that made a call for the same position made the same call.
        for run in sorted(by_run):
            own = _sorted(np.concatenate([_placed_calls(chunk) for chunk in by_run[run]]))
            if run.is_refresh:
                own = own[count_in(own["low"], own["low"]) >= count_in(known["low"], own["low"])]
                older = [(chunk, needed[count_in(own["low"], needed) == 0]) for chunk, needed in older]
                found += [chunk for chunk, needed in older if not len(needed)]
                older = [(chunk, needed) for chunk, needed in older if len(needed)]
                known = known[count_in(own["low"], known["low"]) == 0]
            known = _sorted(np.concatenate([known, own]))
            known = known[np.append(True, known[1:] != known[:-1])[: len(known)]]
            older += [(chunk, needed) for chunk in by_run[run] if len(needed := _digests(chunk))]
        return found

    def with_replacements(self, wanted: list[Chunk], offered: list[Chunk], stored: list[Chunk]) -> list[Chunk]:
        """The `wanted` chunks of the remote, and those of its refreshes that replace a wanted or a `stored` call.

        A later hit asks the remote nothing, so without them it would serve rows that are known to be replaced.
        """
        chosen = {chunk.stem: chunk for chunk in wanted}
        renewing = sorted((chunk for chunk in offered if self.is_finished_refresh(chunk.run)), key=lambda it: it.run)
        for run, members in groupby(renewing, lambda chunk: chunk.run):
            older = [it for it in (*stored, *chosen.values()) if not it.run.is_refresh or it.run.started < run.started]
            chosen.update((chunk.stem, chunk) for chunk in _overlapping(members, older))
        latest = [chunk for chunk in renewing if chunk.run.started == self.last_refresh]
        if stored and latest and not any(chunk.run == latest[0].run for chunk in (*stored, *chosen.values())):
            smallest = min(latest, key=lambda chunk: chunk.size)  # A local cache knows of a refresh only by its chunks.
            chosen[smallest.stem] = smallest
        return list(chosen.values())


def since_last_loss(
    offered: list[Chunk], sound: Collection[str], refreshed: Mapping[int, Collection[str] | None]
) -> list[Chunk]:
    """The `offered` chunks that are no older than the last finished refresh to have lost a chunk.

    Nobody can tell which calls the lost chunk had replaced. `refreshed` has the stems that each refresh wrote.
    """
    losses = [started for started, stems in refreshed.items() if stems is None]
    losses += [run_of(stem).started for stems in refreshed.values() for stem in stems or () if stem not in sound]
    return [chunk for chunk in offered if chunk.run.started >= max(losses, default=0)]


def order_behind(chunks: list[Chunk]) -> RunOrder:
    """The order by which `winners_first` has sorted some chunks."""
    return RunOrder(chunks[0].run.started if chunks and chunks[0].run.is_refresh else 0)


def in_time_order(chunks: list[Chunk]) -> Iterator[tuple[set[RunId], bool]]:
    """The runs of sorted chunks as they happened: each finished refresh (True), and the runs between them (False)."""
    order = order_behind(chunks)
    for refresh, runs in groupby(sorted({it.run for it in chunks}), lambda it: order.is_finished_refresh(it) and it):
        yield set(runs), bool(refresh)


def count_in(ordered: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """How often each of `digests` occurs in a sorted array."""
    return np.asarray(np.searchsorted(ordered, digests, "right") - np.searchsorted(ordered, digests))


def _digests(chunk: Chunk) -> np.ndarray:
    """The low word of each finished call's digest."""
    low, outputs = (column.to_numpy() for column in chunk.columns_of_calls("low", "outputs"))
    return np.asarray(low[outputs != HALVED])


def _placed_calls(chunk: Chunk) -> np.ndarray:
    """The low word and the position of each finished call. A generator's part counts once, by its last buffer."""
    columns = chunk.columns_of_calls("low", "start", "outputs", "length")
    low, start, outputs, lengths = (column.to_numpy() for column in columns)
    return np.asarray(np.rec.fromarrays([low, start], dtype=_PLACED)[(outputs != HALVED) & (lengths > 0)], _PLACED)


def _sorted(calls: np.ndarray) -> np.ndarray:
    return np.asarray(calls[np.lexsort([calls["start"], calls["low"]])])


def _overlapping(newer: Iterable[Chunk], older: list[Chunk]) -> list[Chunk]:
    """The `newer` chunks that may hold a call for the same row as an `older` one.

    Calls that read different columns have different digests for one row, so such chunks may always overlap.
    """
    if not older:
        return []
    digests = np.sort(np.concatenate([chunk.calls("low").to_numpy() for chunk in older]))
    signatures = {number for chunk in older for number in chunk.legend["signatures"]}
    return [
        chunk
        for chunk in newer
        if len(signatures.union(chunk.legend["signatures"])) > 1
        or count_in(digests, chunk.calls("low").to_numpy()).any()
    ]
