"""Starts a refresh of a local version, and reads back the marks that say how far refreshes have got.

A refresh writes chunks like any run. `run_order` decides what they replace.
"""

from __future__ import annotations

import time
from collections.abc import Collection

from dscache.store import chunks, results
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import Acceptance, RunId, load_acceptance
from dscache.store.run_order import RunOrder


def begin(version: Version, runs_elsewhere: Collection[RunId] = ()) -> RunId:
    """Start a refresh, or go on with an unfinished one.

    It counts as later than every known run, also those that only the remote has, whatever other clocks said.
    """
    since = version.refreshing_since()
    started = max(time.time_ns(), since or 0, *(run.started + 1 for run in (*chunks.runs(version), *runs_elsewhere)))
    if since is None or runs_elsewhere:
        since = since or started
        version.mark_refreshing(since, replaces_remote=any(run.started < since for run in runs_elsewhere))
    return RunId(started, is_refresh=True)


def order_of(version: Version) -> RunOrder:
    since = version.refreshing_since()
    return RunOrder.of(chunks.runs(version), since)


def is_half_done(version: Version) -> bool:
    """Whether an unfinished refresh has earlier calls to replace."""
    since = version.refreshing_since()
    if since is None:
        return False
    return version.is_refreshing_remote_rows() or any(run.started < since for run in chunks.runs(version))


def replaced_in(version: Version) -> list[Chunk]:
    """The version's chunks that finished refreshes have made needless."""
    order = order_of(version)
    return order.replaced(chunks.load_chunks(version)[0]) if order.last_refresh else []


def acceptances(version: Version) -> list[Acceptance]:
    """The accepted changes that no refresh has undone, oldest first."""
    standing = filter(order_of(version).stands, chunks.read_chunks(version))
    return sorted({found for chunk in standing if (found := load_acceptance(chunk.facts))}, key=lambda it: it.time)


def withdraw_acceptances(version: Version, since: int) -> None:
    """Remove the chunks that were accepted from some time on, and the results that may use them."""
    for chunk in chunks.read_chunks(version):
        if (found := load_acceptance(chunk.facts)) and found.time >= since:
            chunk.manifest.unlink(missing_ok=True)
            results.forget_all(version)
