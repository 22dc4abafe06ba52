"""A refresh writes chunks like any run. They replace the earlier ones only once it has finished."""

from __future__ import annotations

import time
from collections import defaultdict

import numpy as np

from dscache.store import chunks, results
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import HALVED, Acceptance, RunId, load_acceptance


def begin(version: Version) -> RunId:
    """Start a refresh, or go on with an unfinished one."""
    latest = max((run.started for run in chunks.runs(version) if run.is_refresh), default=0)
    since = version.refreshing_since()
    started = max(time.time_ns(), latest + 1, since or 0)
    if since is None:
        version.mark_refreshing(started)
    return RunId(started, is_refresh=True)


def last_finished(version: Version) -> int:
    """When the latest finished refresh began, or 0."""
    since = version.refreshing_since()
    starts = (run.started for run in chunks.runs(version) if run.is_refresh)
    return max((started for started in starts if since is None or started < since), default=0)


def is_half_done(version: Version) -> bool:
    """Whether an unfinished refresh has earlier calls to replace."""
    since = version.refreshing_since()
    if since is None:
        return False
    return version.is_refreshing_remote_rows() or any(run.started < since for run in chunks.runs(version))


def replaced(stored: list[Chunk], finished: int) -> list[Chunk]:
    """The chunks whose every call a later refresh has made again. `finished` is when the last finished one began.

    Equal calls each keep a result of their own, so it takes a refresh of all of them to replace any.
    """
    by_run = defaultdict(list)
    for chunk in stored:
        if chunk.run.started <= finished:
            by_run[chunk.run].append(chunk)
    found: list[Chunk] = []
    older: list[tuple[Chunk, np.ndarray]] = []  # Each with the digests of its calls that are still needed.
    known = np.empty(0, np.uint64)  # In order, and each as often as there are equal calls.
    for run in sorted(by_run):
        own = np.sort(np.concatenate([_finished_calls(chunk) for chunk in by_run[run]]))
        if run.is_refresh:
            renewed = own[count_in(own, own) >= count_in(known, own)]
            older = [(chunk, needed[count_in(renewed, needed) == 0]) for chunk, needed in older]
            found += [chunk for chunk, needed in older if not len(needed)]
            older = [(chunk, needed) for chunk, needed in older if len(needed)]
            known, own = known[count_in(renewed, known) == 0], renewed
        known = np.sort(np.concatenate([known, own]))
        older += [(chunk, needed) for chunk in by_run[run] if len(needed := _digests(chunk))]
    return found


def _digests(chunk: Chunk) -> np.ndarray:
    return np.asarray(chunk.calls("low").to_numpy()[chunk.calls("outputs").to_numpy() != HALVED])


def count_in(ordered: np.ndarray, digests: np.ndarray) -> np.ndarray:
    return np.asarray(np.searchsorted(ordered, digests, "right") - np.searchsorted(ordered, digests))


def _finished_calls(chunk: Chunk) -> np.ndarray:
    """Half the digest of each finished call. Of a generator's part, only the last buffer counts."""
    is_finished = (chunk.calls("length").to_numpy() > 0) & (chunk.calls("outputs").to_numpy() != HALVED)
    return np.asarray(chunk.calls("low").to_numpy()[is_finished])


def done_so_far(version: Version, stored: list[Chunk]) -> list[Chunk]:
    """The chunks of an unfinished refresh."""
    since = version.refreshing_since()
    return [chunk for chunk in stored if since is not None and chunk.run.is_refresh and chunk.run.started >= since]


def without_undone(stored: list[Chunk], refreshed: int) -> list[Chunk]:
    """A finished refresh undoes every change that was accepted before it."""
    return [chunk for chunk in stored if not (found := load_acceptance(chunk.facts)) or found.time > refreshed]


def withdraw_acceptances(version: Version, since: int) -> None:
    """Remove the chunks that were accepted from some time on, and the results that may use them."""
    for chunk in filter(None, map(chunks.read_chunk, chunks.manifests(version))):
        if (found := load_acceptance(chunk.facts)) and found.time >= since:
            chunk.manifest.unlink(missing_ok=True)
            results.forget_all(version)


def acceptances(version: Version) -> list[Acceptance]:
    """The accepted changes that stand, oldest first."""
    stored = without_undone(
        list(filter(None, map(chunks.read_chunk, chunks.manifests(version)))), last_finished(version)
    )
    return sorted({found for chunk in stored if (found := load_acceptance(chunk.facts))}, key=lambda found: found.time)
