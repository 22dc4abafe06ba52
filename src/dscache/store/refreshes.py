"""A refresh writes chunks like any run. They replace the earlier ones only once it has finished."""

from __future__ import annotations

import time
from collections import defaultdict

import numpy as np

from dscache.store import chunks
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
    """The chunks whose every call a later refresh has made again. `finished` is when the last finished one began."""
    by_run = defaultdict(list)
    for chunk in stored if finished else ():
        by_run[chunk.run].append(chunk)
    found, renewed = [], np.empty(0, np.uint64)
    for run in sorted(by_run, key=lambda run: (not run.is_refresh, -run.started)):
        if run.started > finished and run.is_refresh:
            continue
        own = np.concatenate([_finished_calls(chunk) for chunk in by_run[run]])
        digests, counts = np.unique(own, return_counts=True)
        # Equal calls each keep a result of their own, so it takes as many new ones to replace them.
        left = digests[counts > count_in(renewed, digests)]
        found += [chunk for chunk in by_run[run] if _is_within(chunk, renewed, left)]
        if run.is_refresh:
            renewed = np.sort(np.concatenate([renewed, own[np.isin(own, left)]]))
    return found


def _is_within(chunk: Chunk, renewed: np.ndarray, left: np.ndarray) -> bool:
    digests = chunk.calls("low").to_numpy()[chunk.calls("outputs").to_numpy() != HALVED]
    return len(digests) > 0 and bool(count_in(renewed, digests).all() and not count_in(left, digests).any())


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


def acceptances(version: Version) -> list[Acceptance]:
    """The accepted changes that stand, oldest first."""
    stored = without_undone(
        list(filter(None, map(chunks.read_chunk, chunks.manifests(version)))), last_finished(version)
    )
    return sorted({found for chunk in stored if (found := load_acceptance(chunk.facts))}, key=lambda found: found.time)
