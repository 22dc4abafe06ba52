"""A refresh writes chunks like any run. They replace the earlier ones only once it has finished."""

from __future__ import annotations

import time

from dscache.store import chunks
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import Acceptance, RunId, load_acceptance


def begin(version: Version) -> RunId:
    """Start a refresh, or go on with an unfinished one."""
    latest = max((run.started for run in chunks.runs(version) if run.is_refresh), default=0)
    started = max(time.time_ns(), latest + 1)
    if (since := version.refreshing_since()) is None or since > started:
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
    return since is not None and any(run.started < since for run in chunks.runs(version))


def done_so_far(version: Version, stored: list[Chunk]) -> list[Chunk]:
    """The chunks of an unfinished refresh."""
    since = version.refreshing_since()
    return [chunk for chunk in stored if since is not None and chunk.run.is_refresh and chunk.run.started >= since]


def without_undone(version: Version, stored: list[Chunk]) -> list[Chunk]:
    """A finished refresh undoes every change that was accepted before it."""
    refreshed = last_finished(version)
    return [chunk for chunk in stored if not (found := load_acceptance(chunk.facts)) or found.time > refreshed]


def acceptances(version: Version) -> list[Acceptance]:
    """The accepted changes that stand, oldest first."""
    stored = without_undone(version, list(filter(None, map(chunks.read_chunk, chunks.manifests(version)))))
    return sorted({found for chunk in stored if (found := load_acceptance(chunk.facts))}, key=lambda found: found.time)
