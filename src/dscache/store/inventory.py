"""What a cache holds, for the commands that list, check and clean it.

`Inventory` is what those commands need of the local cache and of a remote, and `LocalInventory` is the local one.
`cleanup.py` decides what is removed. Only files with the names that dscache gives are ever counted or deleted.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from dscache.errors import StorageError
from dscache.fs.contents import checksum
from dscache.fs.files import TEMPORARY, is_writable, listed, modified, read_sealed
from dscache.store import chunks, finished, format, history, leases, locks, marks, plans, refreshes
from dscache.store.cache import KEY, Cache, Version
from dscache.store.chunks import Chunk
from dscache.store.finished import FinishedRun
from dscache.store.format import CHUNK_NAME
from dscache.store.history import Record
from dscache.store.run_order import RunOrder
from dscache.store.streams import is_intact

FACT_FILES = ("recipe.json", "state.json", "refresh.json", "rows.json")
STALE_SECONDS = 3600  # A temporary file whose writer cannot be asked counts as abandoned after this long.
KEPT_LAYOUTS = 8  # For each version. A layout that is removed can be assembled again without any call.
SMALL_COPY_BYTES = 64 << 10  # A layout with more bytes of its own stays only while it is a step's latest result.
MOST_COUNTED = 1 << 20  # The rows of a larger version are told by its manifests alone.
_STOCK = re.compile(r"cache-[\w.-]+\.arrow|tmp[a-z0-9_]{8}")


@dataclass(frozen=True)
class Entry:
    """A version in an inventory, with the latest run of each step that used it, newest first."""

    version: Version
    records: list[Record]
    size: int
    used: float  # The time of its last use.
    is_removed: bool = False  # Only files are left that a process was using when it was removed.

    @property
    def key(self) -> str:
        return self.version.key

    @property
    def label(self) -> str:
        return self.records[0].step.label if self.records else "(removed)" if self.is_removed else "(unnamed)"


class Inventory(ABC):
    """The versions in the local cache or in a remote. Files are named from their version's folder, with `/`.

    The defaults suit a remote, which has no locks and cannot tell who is using it.
    """

    location: str  # Safe to show.

    @property
    @abstractmethod
    def entries(self) -> list[Entry]:
        """All versions, the most recently used first."""

    @abstractmethod
    def damage(self, entry: Entry) -> Iterable[tuple[str, str]]:
        """Read all of a version, and give each damaged file's path from the root with what is wrong with it."""

    @abstractmethod
    def unused_files(self, entry: Entry) -> dict[str, int]:
        """The size of each file of a version that no process is using."""

    @abstractmethod
    def sound_chunks(self, entry: Entry) -> tuple[list[Chunk], RunOrder]:
        """A version's undamaged chunks, and the order of its runs. No chunks if it keeps state."""

    @abstractmethod
    def also_needed(self, entry: Entry, usable: Collection[str]) -> set[str]:
        """The files that must stay besides a version's facts and the chunks with the `usable` stems."""

    @abstractmethod
    def remove_leftovers(self, entry: Entry, names: Collection[str], replaced: set[str]) -> None:
        """Delete some files of a version. `replaced` has the stems of the chunks that a refresh has replaced."""

    @abstractmethod
    def remove_version(self, entry: Entry) -> None:
        """Delete a version and its history. If it is in use, its Arrow files stay behind as leftovers."""

    def is_in_use(self, entry: Entry) -> bool:
        return False

    def is_running(self, entry: Entry) -> bool:
        """Whether a step is computing rows of this version right now."""
        return False

    def locked(self) -> AbstractContextManager[Inventory]:
        """Keep steps from starting to use versions during a `with` block, which gets an up-to-date inventory."""
        return nullcontext(self)

    def tidy(self) -> None:  # noqa: B027
        """Delete what dead processes have left outside any version."""


def deletion_order(names: Iterable[str]) -> list[list[str]]:
    """Sort a version's files into groups, to be deleted in turn, so that a crash in between leaves only leftovers.

    Manifests and the records of results go first, so that readers lose whole chunks. The files that forbid the use of
    some chunks go last: `state.json`, and a remote's marks of refreshes.
    """
    first: list[str] = []
    middle: list[str] = []
    last: list[str] = []
    for name in sorted(names):
        if name == "state.json" or name.startswith("refreshes/"):
            last.append(name)
        else:
            (first if "/" in name and name.endswith(".json") else middle).append(name)
    return [first, middle, last]


class LocalInventory(Inventory):
    """The versions in a cache folder. The versions, and who uses them, are each looked up once, when first needed."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.location = cache, str(cache.root)

    @cached_property
    def entries(self) -> list[Entry]:
        records = defaultdict(list)
        for record in history.records(self.cache):
            records[record.key].append(record)
        found = []
        for version in self.cache.versions():
            with suppress(OSError):
                if files := _own_files(version):
                    own = records[version.key]
                    used = own[0].time if own else version.folder.stat().st_mtime
                    is_removed = not own and not any(path.suffix == ".json" for path in files)
                    found.append(Entry(version, own, sum(map(_size_of, files)), used, is_removed))
        return sorted(found, key=lambda entry: -entry.used)

    @cached_property
    def _in_use(self) -> leases.InUse:
        return leases.in_use(self.cache)

    def is_in_use(self, entry: Entry) -> bool:
        return entry.key in self._in_use.keys

    def is_running(self, entry: Entry) -> bool:
        return entry.key in locks.running(self.cache)

    def damage(self, entry: Entry) -> Iterator[tuple[str, str]]:
        return ((_name_in(self.cache.root, path), problem) for path, problem in _damage(entry.version))

    def unused_files(self, entry: Entry) -> dict[str, int]:
        paths = [] if entry.key in self._in_use.whole else _own_files(entry.version)
        if self.is_in_use(entry):
            # A process that holds a result may be running a stock step on it, which writes its files beside it.
            paths = [it for it in paths if not (it in self._in_use.files or _is_stock(it) or _is_temporary(it))]
        return {_name_in(entry.version.folder, path): _size_of(path) for path in paths}

    def sound_chunks(self, entry: Entry) -> tuple[list[Chunk], RunOrder]:
        version = entry.version
        return [] if version.state() else chunks.load_chunks(version)[0], refreshes.order_of(version)

    def also_needed(self, entry: Entry, usable: Collection[str]) -> set[str]:
        """The files of the layouts that are worth keeping, if all the chunks that they point into stay."""
        version, needed = entry.version, set[str]()
        for files in () if version.state() else _wanted_layouts(entry):
            if all(path.stem in usable for path in files if path.parent == version.chunks):
                needed.update(_name_in(version.folder, path) for path in files)
        return needed

    @contextmanager
    def locked(self) -> Iterator[Inventory]:
        if not is_writable(self.cache.root / "recipes"):
            raise StorageError(
                f"Nothing can be removed from {self.location}, which is read-only. Check its permissions."
            )
        with locks.exclusive(locks.cache_lock(self.cache)):
            yield LocalInventory(self.cache)

    def remove_leftovers(self, entry: Entry, names: Collection[str], replaced: set[str]) -> None:
        _delete_in_order(entry.version, names)

    def remove_version(self, entry: Entry) -> None:
        version = entry.version
        paths = (path for path in _own_files(version) if path.suffix == ".json" or not self.is_in_use(entry))
        _delete_in_order(version, [_name_in(version.folder, path) for path in paths])
        for mark in marks.of(version):
            _delete(mark)
        for record in entry.records:
            finished.forget(self.cache, record)
        for folder in (version.chunks, version.results, version.folder):
            with suppress(OSError):
                folder.rmdir()

    def tidy(self) -> None:
        """Delete the leases of dead processes, locks that nobody holds, and abandoned temporary files."""
        root = self.cache.root
        leases.remove_dead(self.cache)
        for path in listed(root / "locks"):
            if all(map(KEY.fullmatch, path.stem.split("-"))) and path.suffix in (".lock", ".json"):
                locks.clear(path.with_suffix(".lock"))
        own_folders = [root / name for name in ("digests", "listings", "locks", "live")]
        for folder in (root, *own_folders, *listed(root / "steps"), *listed(root / finished.FOLDER)):
            for path in filter(_is_temporary, listed(folder)):
                with suppress(OSError):
                    if time.time() - path.stat().st_mtime > STALE_SECONDS:
                        _delete(path)


def size_of_versions(cache: Cache) -> int:
    """The bytes of all versions in a cache. Quicker than listing its entries, since no history is read."""
    return sum(_size_of(path) for version in cache.versions() for path in _own_files(version))


def stored_rows(version: Version) -> int:
    """How many rows a version has calls for. A row counts once, however often it was computed."""
    return _count_rows(version, tuple(chunks.stems(version)))


@lru_cache(maxsize=1024)
def _count_rows(version: Version, stems: tuple[str, ...]) -> int:
    found = chunks.read_chunks(version)
    if (outputs := sum(chunk.rows for chunk in found)) > MOST_COUNTED:
        return outputs
    calls = [np.empty((3, 0), np.int64)]
    for chunk in found:
        with suppress(OSError, *format.MALFORMED):
            names = "low", "start", "outputs", "length"
            low, start, outputs_of, lengths = (it.to_numpy().astype(np.int64) for it in chunk.columns_of_calls(*names))
            is_of_generator = not any(chunk.legend["signatures"].values())
            calls.append(np.stack([low, start, outputs_of if is_of_generator else lengths])[:, outputs_of >= 0])
    low, start, rows = np.concatenate(calls, axis=1)
    return int(rows[np.unique(low + start, return_index=True)[1]].sum())


def last_changes(cache: Cache) -> list[tuple[Path, float]]:
    """When versions and steps were last added or removed. It differs once any process has done either."""
    folders = [cache.root / "recipes", *listed(cache.root / "recipes"), *listed(cache.root / "steps")]
    return [(folder, modified(folder)) for folder in folders]


def has_result(version: Version) -> bool:
    """Whether a version has the record of a finished run."""
    return any(path.suffix == ".json" for path in listed(version.results))


def _size_of(path: Path) -> int:
    try:
        status = path.lstat()
        return sum(map(_size_of, listed(path))) if stat.S_ISDIR(status.st_mode) else status.st_size
    except OSError:
        return 0


def _is_temporary(path: Path) -> bool:
    return path.suffix == TEMPORARY and bool(KEY.fullmatch(path.stem))


def _is_stock(path: Path) -> bool:
    """Whether `datasets` wrote this file, for a stock step that ran on one of our results."""
    return bool(_STOCK.fullmatch(path.name))


def _own_files(version: Version) -> list[Path]:
    """The files of a version that have the names which dscache, or a stock step on its result, gives."""
    if any(folder.is_symlink() for folder in (version.folder, version.chunks, version.results)):
        return []
    files = [path for path in listed(version.folder) if path.name in FACT_FILES or _is_temporary(path)]
    for folder, name in ((version.chunks, CHUNK_NAME), (version.results, KEY)):
        for path in listed(folder):
            ours = path.suffix in (".arrow", ".json") and name.fullmatch(path.stem)
            if ours or _is_temporary(path) or _is_stock(path):
                files.append(path)
    return files


def _damage(version: Version) -> Iterator[tuple[Path, str]]:
    """Yield each damaged file of a version with what is wrong. Reads every file, and trusts no cached digest."""
    for path in _own_files(version):
        if path.suffix == ".json" and path.name != "state.json" and read_sealed(path) is None and path.exists():
            yield path, "does not match its seal"
        elif path.suffix == ".json" and path.parent == version.chunks and not path.with_suffix(".arrow").exists():
            yield path.with_suffix(".arrow"), "is missing"
        elif path.suffix == ".arrow" and not _is_stock(path) and _checksum(path) not in (path.stem[-32:], None):
            with suppress(OSError):
                os.utime(path)  # Damage from the disk itself leaves the stamp as it was, and the stamp is trusted.
            yield path, "does not match its checksum"


def _checksum(path: Path) -> str | None:
    try:
        return checksum(path)
    except FileNotFoundError:
        return None
    except OSError:
        return "unreadable"


def _name_in(folder: Path, path: Path) -> str:
    return path.relative_to(folder).as_posix()


def _wanted_layouts(entry: Entry) -> Iterator[list[Path]]:
    """Yield the files of each layout that is worth keeping: a step's latest result, and a few recent small ones."""
    version, latest = entry.version, [record.fingerprints for record in entry.records if record.finished]
    latest_plans = _plans_for_diffs(entry)
    paths = sorted((path for path in listed(version.results) if path.suffix == ".json"), key=modified, reverse=True)
    for age, path in enumerate(paths):
        if not (body := read_sealed(path)):
            continue
        files, fingerprints = format.load_files_and_fingerprints(body)
        own_bytes = sum(size for name, size, _ in files if name.startswith("results/"))
        if format.is_plan_for_diffs(body):  # That of a shuffle lists every row.
            own_bytes += _size_of(path)
        is_latest = fingerprints in latest or path in latest_plans
        is_wanted = is_latest or (age < KEPT_LAYOUTS and own_bytes < SMALL_COPY_BYTES)
        if is_wanted and all(is_intact(version.folder / name, size, checksum) for name, size, checksum in files):
            yield [path, *(version.folder / name for name, _, _ in files)]


def _plans_for_diffs(entry: Entry) -> set[Path]:
    """The paths of a version's plans for the last two finished runs of each step, and for its own latest."""
    version = entry.version
    runs = [FinishedRun.of(it.key, it.traits.input, it.fingerprints) for it in entry.records]
    for record in entry.records:
        for found in filter(
            None, [finished.load(version.cache, record.step), *finished.of_same_label(version.cache, record.step)]
        ):
            runs += [run for run in (found.last, found.before) if run and run.key == version.key]
    return {
        path for run in runs for path in (finished.plan_path(version, run), plans.path_for_input(version, run.input))
    }


def _delete_in_order(version: Version, names: Iterable[str]) -> None:
    for group in deletion_order(names):
        for name in group:
            _delete(version.folder / name)


def _delete(path: Path) -> None:
    if _is_temporary(path) and path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
