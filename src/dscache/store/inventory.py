"""What a cache folder holds: versions with their steps and sizes, and damage."""

from __future__ import annotations

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dscache.fs.contents import checksum
from dscache.fs.files import TEMPORARY, listed, read_sealed
from dscache.store import history
from dscache.store.cache import KEY, Cache, Version
from dscache.store.format import CHUNK_NAME
from dscache.store.history import Record

FACT_FILES = ("recipe.json", "state.json", "refresh.json", "rows.json")
_STOCK = re.compile(r"cache-[\w.-]+\.arrow|tmp[a-z0-9_]{8}")


@dataclass(frozen=True)
class Entry:
    """A version, with the latest run of each step that used it, newest first."""

    version: Version
    records: list[Record]
    size: int
    used: float

    @property
    def label(self) -> str:
        return self.records[0].step.label if self.records else "(unnamed)"


def entries(cache: Cache) -> list[Entry]:
    """Most recently used first."""
    records = defaultdict(list)
    for record in history.records(cache):
        records[record.key].append(record)
    found = []
    for version in cache.versions():
        with suppress(OSError):
            if files := own_files(version):
                own = records[version.key]
                used = own[0].time if own else version.folder.stat().st_mtime
                found.append(Entry(version, own, sum(map(size_of, files)), used))
    return sorted(found, key=lambda entry: -entry.used)


def has_result(version: Version) -> bool:
    return any(path.suffix == ".json" for path in listed(version.results))


def size_of(path: Path) -> int:
    try:
        status = path.lstat()
        return sum(map(size_of, listed(path))) if stat.S_ISDIR(status.st_mode) else status.st_size
    except OSError:
        return 0


def is_temporary(path: Path) -> bool:
    return path.suffix == TEMPORARY and bool(KEY.fullmatch(path.stem))


def is_stock(path: Path) -> bool:
    """Written by `datasets` for a step that followed one of ours."""
    return bool(_STOCK.fullmatch(path.name))


def own_files(version: Version) -> list[Path]:
    """Only files with the names that we give. Nothing else is ever counted or removed."""
    if any(folder.is_symlink() for folder in (version.folder, version.chunks, version.results)):
        return []
    files = [path for path in listed(version.folder) if path.name in FACT_FILES or is_temporary(path)]
    for folder, name in ((version.chunks, CHUNK_NAME), (version.results, KEY)):
        for path in listed(folder):
            ours = path.suffix in (".arrow", ".json") and name.fullmatch(path.stem)
            if ours or is_temporary(path) or is_stock(path):
                files.append(path)
    return files


def damage(version: Version) -> Iterator[tuple[Path, str]]:
    """Reads every file, trusting no remembered digest."""
    for path in own_files(version):
        if path.suffix == ".json" and path.name != "state.json" and read_sealed(path) is None and path.exists():
            yield path, "does not match its seal"
        elif path.suffix == ".json" and path.parent == version.chunks and not path.with_suffix(".arrow").exists():
            yield path.with_suffix(".arrow"), "is missing"
        elif path.suffix == ".arrow" and not is_stock(path) and _checksum(path) not in (path.stem[-32:], None):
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
