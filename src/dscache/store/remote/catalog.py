"""The inventory of a remote: all the versions that it holds, for the commands that list, check and clean it."""

from __future__ import annotations

import posixpath
import tempfile
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path

from dscache.errors import StorageError
from dscache.fs import contents
from dscache.fs.files import TEMPORARY
from dscache.store import format
from dscache.store.chunks import Chunk
from dscache.store.format import BEGUN, FINISHED, KEY
from dscache.store.inventory import STALE_SECONDS, Entry, Inventory, deletion_order
from dscache.store.remote import outline, records
from dscache.store.remote.connection import Remote
from dscache.store.remote.version import RECIPE, ROW_CHECK, STATE, RemoteVersion, chunk_names
from dscache.store.run_order import RunOrder

UNLISTED_BYTES = 64 << 20  # What is assumed, for its time limit, of a chunk that the listing lacks.


class RemoteInventory(Inventory):
    """The versions in a remote, as they were listed when this was made. An entry's `version` is an outline."""

    def __init__(self, remote: Remote) -> None:
        self.remote, self.location = remote, str(remote)
        keys = list(filter(KEY.fullmatch, remote.ask(lambda: remote.folders("recipes"))))
        if not keys and not remote.ask(remote.is_there):
            raise StorageError(f"There is no cache at {remote}. Check its URL, or push to it first.")
        listed = remote.map(partial(RemoteVersion.listed, remote), keys)
        self.versions = {there.key: there for there in listed if _own_objects(there)}

    @cached_property
    def entries(self) -> list[Entry]:
        by_key, entries = defaultdict(list), []
        for record in records.fetch(self.remote):
            by_key[record.key].append(record)
        for key, there in self.versions.items():
            used = by_key[key][0].time if by_key[key] else max((run.started for run in there.runs), default=0) / 1e9
            size = sum(there.sizes[name] for name in _own_objects(there))
            entries.append(Entry(outline.outline_of(self.remote, key), by_key[key], size, used))
        return sorted(entries, key=lambda entry: -entry.used)

    def damage(self, entry: Entry) -> list[tuple[str, str]]:
        """Download and check a version's objects. Damaged chunks are flagged, for `push` to replace or `gc` to drop."""
        there = self.versions[entry.key]
        names = [name for name in _own_objects(there) if name in (RECIPE, ROW_CHECK) or name.startswith("chunks/")]
        checked = self.remote.each(partial(_problem, there), names, largest=max(there.sizes.values()))
        found = sorted((name, problem) for name, problem in checked if problem)
        if not self.remote.read_only:
            self.remote.map(partial(_flag, there), [name for name, _ in found])
        return [(there.at(name), problem) for name, problem in found]

    def unused_files(self, entry: Entry) -> dict[str, int]:
        """The size of each object of a version, except for those that an upload may be writing just now."""
        there = self.versions[entry.key]
        without_manifest = [stem for stem in there.named_stems if chunk_names(stem)[0] not in there.sizes]
        unfinished = [*_temporary(there), *_chunk_objects(there, without_manifest)]
        ages = self.remote.map(lambda name: self.remote.age(there.at(name)), unfinished)
        recent = {name for name, age in zip(unfinished, ages) if age <= STALE_SECONDS}
        return {name: there.sizes[name] for name in _own_objects(there) if name not in recent}

    def sound_chunks(self, entry: Entry) -> tuple[list[Chunk], RunOrder]:
        there = self.versions[entry.key]
        sound = [] if there.is_stateful else outline.fetch_chunks(there, there.stems, discard=False)[0]
        return sound, there.order

    def also_needed(self, entry: Entry, usable: Collection[str]) -> set[str]:
        """The marks of refreshes, and the manifests of chunks that are there but missing from the listing."""
        there = self.versions[entry.key]
        checked = self.remote.each(partial(_is_unlisted, there), there.named_stems, largest=UNLISTED_BYTES)
        unlisted = [stem for stem, is_unlisted in checked if is_unlisted]
        return {*there.refresh_marks, *_chunk_objects(there, unlisted)}

    def remove_leftovers(self, entry: Entry, names: Collection[str], replaced: set[str]) -> None:
        """Delete objects, after taking replaced chunks off the marks of refreshes, where they would count as lost."""
        there, remote = self.versions[entry.key], self.remote
        for started, stems in there.refreshed_chunks().items() if replaced else ():
            begun, finished = (there.at(format.refresh_mark(started, kind)) for kind in (BEGUN, FINISHED))
            if stems and stems <= replaced and started < there.order.last_refresh:
                remote.ask(partial(remote.remove, begun, finished))
            elif stems and stems & replaced:
                remote.ask(partial(remote.write, finished, format.dump_finished(stems - replaced)))
        _delete_in_order(there, names)

    def remove_version(self, entry: Entry) -> None:
        there, remote = self.versions[entry.key], self.remote
        remote.receipts.clear()
        _delete_in_order(there, _own_objects(there))
        remote.map(remote.remove, [records.name_of(record) for record in entry.records])
        folders = [there.at("chunks"), there.at("refreshes"), there.at("")]
        folders += [posixpath.dirname(records.name_of(record)) for record in entry.records]
        remote.ask(lambda: remote.remove_empty_folders(*folders))


def _own_objects(there: RemoteVersion) -> list[str]:
    """The objects of a version that have the names which dscache gives."""
    facts = [name for name in (RECIPE, STATE, ROW_CHECK) if name in there.sizes]
    return [*facts, *_chunk_objects(there, there.named_stems), *there.refresh_marks, *_temporary(there)]


def _chunk_objects(there: RemoteVersion, stems: list[str]) -> list[str]:
    return [name for stem in stems for name in chunk_names(stem) if name in there.sizes]


def _temporary(there: RemoteVersion) -> list[str]:
    return [name for name in there.sizes if name.endswith(TEMPORARY) and KEY.fullmatch(Path(name).stem)]


def _delete_in_order(there: RemoteVersion, names: Collection[str]) -> None:
    for group in deletion_order(names):
        there.remote.map(there.remote.remove, list(map(there.at, group)))


def _is_unlisted(there: RemoteVersion, stem: str) -> bool:
    """Whether a chunk is there although the listing lacks it, as it may for a while after a write."""
    manifest, name, _ = chunk_names(stem)
    if name in there.sizes or manifest not in there.sizes:
        return False
    with tempfile.TemporaryDirectory(prefix="dscache-") as folder:
        return there.remote.download(there.at(name), Path(folder, "chunk"))


def _problem(there: RemoteVersion, name: str) -> str | None:
    """Download one object and say what is wrong with it, or return None if it is sound."""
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
    """Flag a damaged chunk. A damaged fact file is removed instead, so that the next `push` writes it again."""
    try:
        if name.startswith("chunks/"):
            there.remote.write(there.at(chunk_names(Path(name).stem)[2]), {})
        else:
            there.remote.remove(there.at(name))
    except PermissionError:
        return  # A reader can still check.
