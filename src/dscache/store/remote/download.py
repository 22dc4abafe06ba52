"""Brings chunks from the remote into the local cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from dscache.fs import contents
from dscache.fs.files import flush, removed_after, temporary_in, write_sealed, writing
from dscache.store import chunks, format, refreshes, results
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import RunId
from dscache.store.remote.outline import TRIES, as_stored, outline_of
from dscache.store.remote.version import RemoteVersion, chunk_names
from dscache.store.run_order import RunOrder
from dscache.store.streams import is_intact


def adopt_facts(there: RemoteVersion, version: Version) -> None:
    """Make a local version know what the remote knows about its function."""
    outline = outline_of(there.remote, there.key)
    if recipe := outline.recipe():
        version.create(recipe)
    if outline.state() and not version.state():
        version.mark_stateful(outline.state())
    if (check := outline.row_check()) and not version.row_check():
        version.mark_rows_checked(check)


def download(
    there: RemoteVersion, version: Version, outlines: list[Chunk], on_arrival: Callable[[Chunk], object]
) -> list[str]:
    """Download some chunks, and return the stems of those that were damaged or gone. Others may then be left out."""
    wanted, runs = [as_stored(outline, version) for outline in outlines], chunks.runs(version)
    # Refreshes come first. Whenever this stops, no replaced row is here without the one that replaces it.
    arrivals = dict(_arrivals(there, [chunk for chunk in wanted if chunk.run.is_refresh], on_arrival))
    lost = [stem for stem, chunk in arrivals.items() if chunk is None]
    newest_lost = max((chunks.run_of(stem).started for stem in lost), default=0)
    renewing = [chunk for chunk in arrivals.values() if chunk and chunk.run.started >= newest_lost]
    _enter_refreshes(version, renewing, there.order)
    ordinary = [] if lost else [chunk for chunk in wanted if not chunk.run.is_refresh]
    latest = max((run.started for run in runs if not run.is_refresh), default=0)
    if any(chunk.run.started < latest for chunk in ordinary):
        results.forget_all(version)  # The earlier run comes first, here as on every other machine.
    for stem, chunk in _arrivals(there, ordinary, on_arrival):
        if chunk:
            _enter(version, chunk)
        else:
            lost.append(stem)
    return lost


def _arrivals(
    there: RemoteVersion, wanted: list[Chunk], on_arrival: Callable[[Chunk], object]
) -> Iterator[tuple[str, Chunk | None]]:
    """Download the files of chunks, without their manifests. Yields each stem, with its chunk if that arrived sound."""
    present = {chunk.stem for chunk in wanted if is_intact(chunk.path, chunk.size, chunk.checksum)}
    largest = max((chunk.size for chunk in wanted), default=0)
    downloads = there.remote.each(lambda it: it.stem in present or _download(there, it), wanted, largest=largest)
    for chunk, is_sound in downloads:
        if is_sound and chunk.stem not in present:
            contents.remember(chunk.path, os.stat(chunk.path), chunk.checksum, is_synced=chunk.run.is_refresh)
        if is_sound:
            on_arrival(chunk)
        yield chunk.stem, chunk if is_sound else None


def _download(there: RemoteVersion, chunk: Chunk) -> bool:
    """Download one chunk's file. Only that of a refresh is synced: if it were lost, replaced rows would return."""
    with writing(chunk.folder):
        temporary = temporary_in(chunk.folder)
    with removed_after(temporary):
        for _ in range(TRIES):
            if not there.remote.download(there.at(chunk_names(chunk.stem)[1]), temporary):
                return False
            if contents.checksum(temporary) == chunk.checksum:
                with writing(chunk.folder):
                    if chunk.run.is_refresh:
                        with open(temporary, "r+b") as file:
                            flush(file)
                    os.replace(temporary, chunk.path)
                return True
    there.discard(chunk.stem)
    return False


def _enter(version: Version, chunk: Chunk) -> None:
    """Make a downloaded chunk count, by writing its manifest. That is not synced, as it can be fetched again."""
    with writing(version.cache.root):
        write_sealed(chunk.manifest, format.dump_manifest(chunk), sync=False)


def _enter_refreshes(version: Version, arrived: list[Chunk], order_there: RunOrder) -> None:
    """Make the downloaded chunks of refreshes count, all at once, so that a kill leaves no mix of old and new rows."""
    order_here, since = refreshes.order_of(version), version.refreshing_since()
    if newer := [chunk.run.started for chunk in order_here.to_resume(arrived)]:
        version.mark_refreshing(min(*newer, since or newer[0]))
    for chunk in arrived:
        _enter(version, chunk)
    if arrived:
        results.forget_all(version)
    runs = filter(max(order_here, order_there).is_unfinished_refresh, [RunId(since or 0, True), *chunks.runs(version)])
    unfinished = min((run.started for run in runs), default=None)
    if unfinished is None:
        version.mark_refreshed()
    elif unfinished != version.refreshing_since():
        version.mark_refreshing(unfinished)
