"""All that a remote holds, for the commands that list, check and clean it."""

from __future__ import annotations

import posixpath
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dscache.fs import contents
from dscache.fs.files import TEMPORARY
from dscache.store import format, refreshes
from dscache.store.chunks import Chunk
from dscache.store.cleanup import STALE_SECONDS
from dscache.store.format import BEGUN, FINISHED, KEY
from dscache.store.inventory import FACT_FILES, Entry
from dscache.store.remote import outline, records
from dscache.store.remote.connection import Remote
from dscache.store.remote.version import RECIPE, ROW_CHECK, STATE, RemoteVersion, chunk_names


@dataclass(frozen=True)
class Catalog:
    remote: Remote
    versions: dict[str, RemoteVersion]
    entries: list[Entry]  # Most recently used first. Their versions are outlines.

    @classmethod
    def of(cls, remote: Remote) -> Catalog:
        keys = list(filter(KEY.fullmatch, remote.ask(lambda: remote.folders("recipes"))))
        versions = {it.key: it for it in remote.map(partial(RemoteVersion.listed, remote), keys) if own_objects(it)}
        by_key = defaultdict(list)
        for record in records.fetch(remote):
            by_key[record.key].append(record)
        entries = []
        for key, there in versions.items():
            used = by_key[key][0].time if by_key[key] else max((run.started for run in there.runs), default=0) / 1e9
            size = sum(there.sizes[name] for name in own_objects(there))
            entries.append(Entry(outline.outline_of(remote, key), by_key[key], size, used))
        return cls(remote, versions, sorted(entries, key=lambda entry: -entry.used))

    def remove_version(self, entry: Entry) -> None:
        there, remote = self.versions[entry.version.key], self.remote
        remote.receipts.clear()
        _remove_objects(there, own_objects(there))
        remote.map(remote.remove, [records.name_of(record) for record in entry.records])
        folders = [there.at("chunks"), there.at("refreshes"), there.at("")]
        folders += [posixpath.dirname(records.name_of(record)) for record in entry.records]
        remote.ask(lambda: remote.remove_empty_folders(*folders))


def own_objects(there: RemoteVersion) -> list[str]:
    """Only objects with the names that we give. Nothing else is ever counted or removed."""
    of_chunks = [name for stem in there.named_stems for name in chunk_names(stem)]
    named = [name for name in (*FACT_FILES, *of_chunks, *there.refresh_marks) if name in there.sizes]
    return named + _temporary(there)


def _temporary(there: RemoteVersion) -> list[str]:
    return [name for name in there.sizes if name.endswith(TEMPORARY) and KEY.fullmatch(Path(name).stem)]


def _sound(there: RemoteVersion) -> list[Chunk]:
    return [] if there.is_stateful else outline.fetch_chunks(there, there.stems, discard=False)[0]


def _replaced(there: RemoteVersion, sound: list[Chunk]) -> set[str]:
    return {chunk.stem for chunk in refreshes.replaced(sound, there.last_finished)}


def remove_debris(there: RemoteVersion, names: list[str]) -> None:
    """The marks of refreshes must stop listing replaced chunks first, or those would count as lost."""
    remote, replaced = there.remote, _replaced(there, _sound(there)) if names and there.last_finished else set()
    for started, stems in there.refreshed_chunks().items() if replaced else ():
        begun, finished = (there.at(format.refresh_mark(started, kind)) for kind in (BEGUN, FINISHED))
        if stems and stems <= replaced and started < there.last_finished:
            remote.ask(partial(remote.remove, begun, finished))
        elif stems and stems & replaced:
            remote.ask(partial(remote.write, finished, format.dump_finished(stems - replaced)))
    _remove_objects(there, names)


def _remove_objects(there: RemoteVersion, names: list[str]) -> None:
    """Manifests go first, so that readers lose whole chunks. The marks and the state guard chunks, so they go last."""
    manifests = {name for name in names if name.startswith("chunks/") and name.endswith(".json")}
    guards = {STATE, *there.refresh_marks}.intersection(names)
    for group in (manifests, set(names) - manifests - guards, guards):
        there.remote.map(there.remote.remove, list(map(there.at, group)))


def debris(there: RemoteVersion) -> list[str]:
    """The objects of damaged and replaced chunks, and what uploads of long ago left unfinished."""
    sound = _sound(there)
    kept = {chunk.stem for chunk in sound} - _replaced(there, sound)
    kept |= {stem for stem in there.named_stems if _is_unlisted(there, stem)}
    # A chunk without a manifest may be on its way up.
    begun = [stem for stem in there.named_stems if chunk_names(stem)[0] not in there.sizes]
    recent = [*_temporary(there), *(name for stem in begun for name in chunk_names(stem) if name in there.sizes)]
    ages = there.remote.map(lambda name: there.remote.age(there.at(name)), recent)
    return [
        *(name for stem in {*there.named_stems} - kept - {*begun} for name in chunk_names(stem) if name in there.sizes),
        *(name for name, age in zip(recent, ages) if age > STALE_SECONDS),
    ]


def _is_unlisted(there: RemoteVersion, stem: str) -> bool:
    """Whether a chunk is there although the listing lacks it, as it may for a while after a write."""
    manifest, name, _ = chunk_names(stem)
    if name in there.sizes or manifest not in there.sizes:
        return False
    with tempfile.TemporaryDirectory(prefix="dscache-") as folder:
        return there.remote.download(there.at(name), Path(folder, "chunk"))


def damage(there: RemoteVersion) -> list[tuple[str, str]]:
    """Downloads every object. A damaged chunk is flagged, so that `push` replaces it and `gc` removes it."""
    names = [name for name in own_objects(there) if name in (RECIPE, ROW_CHECK) or name.startswith("chunks/")]
    checked = there.remote.each(partial(_problem, there), names, largest=max(there.sizes.values()))
    found = sorted((name, problem) for name, problem in checked if problem)
    if not there.remote.read_only:
        there.remote.map(partial(_flag, there), [name for name, _ in found])
    return [(there.at(name), problem) for name, problem in found]


def _problem(there: RemoteVersion, name: str) -> str | None:
    if name.endswith(".json"):
        if there.remote.read_sealed(there.at(name), there.sizes[name]) is None:
            return "does not match its seal"
        is_alone = name.startswith("chunks/") and chunk_names(Path(name).stem)[1] not in there.sizes
        return "has lost its chunk" if is_alone and not _is_unlisted(there, Path(name).stem) else None
    if name.endswith(".arrow"):
        with tempfile.TemporaryDirectory(prefix="dscache-") as folder:
            copy = Path(folder, "chunk")
            if there.remote.download(there.at(name), copy) and not name.endswith(f"{contents.checksum(copy)}.arrow"):
                return "does not match its checksum"
    return None


def _flag(there: RemoteVersion, name: str) -> None:
    """A damaged fact is of no use to anyone, and `push` writes those that are missing."""
    try:
        if name.startswith("chunks/"):
            there.remote.write(there.at(chunk_names(Path(name).stem)[2]), {})
        else:
            there.remote.remove(there.at(name))
    except PermissionError:
        return  # A reader can still check.
