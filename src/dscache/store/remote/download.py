"""Bringing chunks from the remote into the local cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import numpy as np

from dscache.fs import contents
from dscache.fs.files import flush, removed_after, temporary_in, write_sealed, writing
from dscache.store import chunks, format, refreshes, results
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.remote.outline import TRIES, as_stored, outline_of
from dscache.store.remote.version import RemoteVersion, chunk_names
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


def with_replacements(wanted: list[Chunk], offered: list[Chunk], stored: list[Chunk], finished: int) -> list[Chunk]:
    """Add the chunks of finished refreshes that replace any call that the local cache has, or is about to have.

    A later hit asks the remote nothing, so without them it would serve rows that are known to be replaced.
    """
    chosen = {chunk.stem: chunk for chunk in wanted}
    renewing = sorted((it for it in offered if it.run.is_refresh and it.run.started <= finished), key=lambda it: it.run)
    for run, members in groupby(renewing, lambda chunk: chunk.run):
        older = [it for it in (*stored, *chosen.values()) if not it.run.is_refresh or it.run.started < run.started]
        chosen.update((chunk.stem, chunk) for chunk in _overlapping(members, older))
    latest = [chunk for chunk in renewing if chunk.run.started == finished]
    if stored and latest and not any(chunk.run == latest[0].run for chunk in (*stored, *chosen.values())):
        sign = min(latest, key=lambda chunk: chunk.size)  # A local cache knows of a refresh only by its chunks.
        chosen[sign.stem] = sign
    return list(chosen.values())


def _overlapping(newer: Iterable[Chunk], older: list[Chunk]) -> list[Chunk]:
    """Calls that read different columns have different digests for the same row, so such chunks may overlap too."""
    if not older:
        return []
    digests = np.sort(np.concatenate([chunk.calls("low").to_numpy() for chunk in older]))
    signatures = {number for chunk in older for number in chunk.legend["signatures"]}
    return [
        chunk
        for chunk in newer
        if len(signatures.union(chunk.legend["signatures"])) > 1
        or refreshes.count_in(digests, chunk.calls("low").to_numpy()).any()
    ]


def download(
    there: RemoteVersion, version: Version, outlines: list[Chunk], on_arrival: Callable[[Chunk], object]
) -> list[str]:
    """Returns the stems of the chunks that were damaged or gone. After such a loss, others may have been left out."""
    wanted, runs = [as_stored(outline, version) for outline in outlines], chunks.runs(version)
    # Refreshes come first. Whenever this stops, no replaced row is here without the one that replaces it.
    arrivals = dict(_arrivals(there, [chunk for chunk in wanted if chunk.run.is_refresh], on_arrival))
    lost = [stem for stem, chunk in arrivals.items() if chunk is None]
    newest_lost = max((chunks.run_of(stem).started for stem in lost), default=0)
    renewing = [chunk for chunk in arrivals.values() if chunk and chunk.run.started >= newest_lost]
    _enter_refreshes(version, renewing, there.last_finished)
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
    """Each stem, with its chunk if the file is now here. It has no manifest yet."""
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
    """A chunk that a power cut spoils is fetched again. Only a refresh is synced, or replaced rows could return."""
    with removed_after(temporary_in(chunk.folder)) as temporary:
        for _ in range(TRIES):
            if not there.remote.download(there.at(chunk_names(chunk.stem)[1]), temporary):
                return False
            if contents.checksum(temporary) == chunk.checksum:
                if chunk.run.is_refresh:
                    with open(temporary, "r+b") as file:
                        flush(file)
                os.replace(temporary, chunk.path)
                return True
    there.discard(chunk.stem)
    return False


def _enter(version: Version, chunk: Chunk) -> None:
    """A manifest that a power cut loses only costs its download again, so it is not synced."""
    with writing(version.cache.root):
        write_sealed(chunk.manifest, format.dump_manifest(chunk), sync=False)


def _enter_refreshes(version: Version, arrived: list[Chunk], finished_there: int) -> None:
    """They count as an unfinished refresh until all are entered, so that a kill leaves no mix of old and new rows."""
    finished_here, since = refreshes.last_finished(version), version.refreshing_since()
    if newer := [chunk.run.started for chunk in arrived if chunk.run.started > finished_here]:
        version.mark_refreshing(min(*newer, since or newer[0]))
    for chunk in arrived:
        _enter(version, chunk)
    if arrived:
        results.forget_all(version)
    starts = [since or 0, *(run.started for run in chunks.runs(version) if run.is_refresh)]
    unfinished = min((started for started in starts if started > max(finished_here, finished_there)), default=None)
    if unfinished is None:
        version.mark_refreshed()
    elif unfinished != version.refreshing_since():
        version.mark_refreshing(unfinished)
