"""Digests of file contents, cached so that an unchanged file is not read twice. Keys, chunks and saves all use them.

A file's *stamp* is its size, times and inode. A digest is reused while the stamp is the same. Digests are cached in
memory and, inside `kept_in`, also in the cache folder.
"""

from __future__ import annotations

import marshal
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

if TYPE_CHECKING:
    from dscache.fs.stamps import StampTable

Status = os.stat_result
_BLOCK_BYTES = 1 << 20
_FILES_IN_MEMORY = 50_000  # About 20 MB. The stored table serves the rest.
_FINE_TICK_NS = 20_000_000  # Linux and Windows advance file times every 1 to 16 ms.
COARSE_TICK_NS = 2_000_000_000  # FAT, and some network file systems, count whole seconds or pairs of them.
_STATUSES_AT_A_TIME = 256  # So few that they do not set off Python's garbage collector.
_STAMP_FIELDS = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
_TIMES = attrgetter("st_mtime_ns"), attrgetter("st_ctime_ns")
# By path: the stamp, the digest, the folder of the table that stores them, and whether the file is synced.
_recent: dict[str, tuple[str, str, Path | None, bool]] = {}
_tables: list[StampTable] = []  # The last one is in use.


@contextmanager
def kept_in(folder: Path, *, read_only: bool = False) -> Iterator[None]:
    """During a `with` block, also look digests up in a folder, and store new ones there for later processes."""
    from dscache.fs.stamps import StampTable  # It needs numpy and pyarrow, for which `import dscache` does not wait.

    _tables.append(table := StampTable(folder, read_only=read_only))
    try:
        yield
    finally:
        _tables.remove(table)
        table.flush()


def stamp(status: Status) -> str:
    """A file's size, times and inode as text. While that stays the same, the content is taken to be the same."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def settled(status: Status) -> bool:
    """Whether a file is old enough that a further write would change its stamp.

    Two writes within one tick of the file system's clock can leave the same stamp.
    """
    tick = _FINE_TICK_NS if status.st_ctime_ns % 1_000_000_000 else COARSE_TICK_NS
    now = time.time_ns()
    return abs(now - status.st_mtime_ns) > tick and abs(now - status.st_ctime_ns) > tick


def status_of(path: str | bytes | Path) -> Status | None:
    """The `os.stat` of a path, or None if there is no such file."""
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def joint_stamp(paths: Sequence[str | bytes]) -> str | None:
    """One digest of the stamps of many files, or None if one of the files is not `settled`. Opens no file."""
    hasher = xxhash.xxh3_128()
    for start in range(0, len(paths), _STATUSES_AT_A_TIME):
        some = paths[start : start + _STATUSES_AT_A_TIME]
        try:
            statuses, missing = list(map(os.stat, some)), []
        except (OSError, ValueError):
            found = list(map(status_of, some))
            statuses, missing = list(filter(None, found)), [status is None for status in found]
        if statuses and not all(settled(max(statuses, key=time_of)) for time_of in _TIMES):
            return None
        hasher.update(_packed(list(map(_STAMP_FIELDS, statuses)), missing))
    return hasher.hexdigest()


def joint_stamp_of(stamps: Sequence[str]) -> str:
    """What `joint_stamp` gives for files that have these stamps."""
    hasher, fields = xxhash.xxh3_128(), [tuple(map(int, stamp.split(":"))) for stamp in stamps]
    for start in range(0, len(fields), _STATUSES_AT_A_TIME):
        hasher.update(_packed(fields[start : start + _STATUSES_AT_A_TIME], []))
    return hasher.hexdigest()


def _packed(fields: list[tuple[int, ...]], missing: list[bool]) -> bytes:
    return marshal.dumps([fields, missing], 2)  # Version 2 ignores identity.


def digest_file(path: str | Path, status: Status | None = None) -> str:
    """The digest of a file's content. Raises OSError if it cannot be read."""
    path, status = os.fspath(path), status or os.stat(path)
    return known_digests([path], [status])[0] or _read(path, status)


def digest_files(paths: Sequence[str], statuses: Sequence[Status | None] | None = None) -> list[str | None]:
    """The digests of many files, with None for what is missing, unreadable or not a regular file."""
    digests: list[str | None] = []
    for start in range(0, len(paths), _FILES_IN_MEMORY):
        window = slice(start, start + _FILES_IN_MEMORY)
        some = paths[window]
        found = [status_of(path) for path in some] if statuses is None else statuses[window]
        for path, status, digest in zip(some, found, known_digests(some, found)):
            if digest is None and status and stat.S_ISREG(status.st_mode):
                with suppress(OSError):
                    digest = _read(path, status)
            digests.append(digest)
    return digests


def known_digests(paths: Sequence[str], statuses: Sequence[Status | None]) -> list[str | None]:
    """The cached digest of each file, or None for a file that would have to be read. Opens none of them."""
    table = _tables[-1] if _tables else None
    digests: list[str | None] = [None] * len(paths)
    unknown: dict[int, tuple[str, str]] = {}
    for index, (path, status) in enumerate(zip(paths, statuses)):
        if status is None:
            continue
        path, current = _absolute(path), stamp(status)
        noted, digest, folder, is_synced = _recent.get(path, ("", "", None, False))
        if noted != current:
            unknown[index] = path, current
            continue
        digests[index] = digest
        if table and folder != table.folder:
            remember(path, status, digest, is_synced=is_synced)
    if table and unknown:
        for index, stored in zip(unknown, table.find(list(unknown.values()))):
            digests[index] = stored
    return digests


def remember(path: str | Path, status: Status, digest: str, *, is_synced: bool = True) -> None:
    """Cache a file's digest that the caller has computed. Unless the caller wrote the file, it must be `settled`.

    The digest of a file that is not synced is kept only in memory, since a power cut can leave such a file with the
    same stamp and other content.
    """
    path, current = _absolute(os.fspath(path)), stamp(status)
    table = _tables[-1] if _tables and not _tables[-1].read_only else None
    if len(_recent) >= _FILES_IN_MEMORY:
        _recent.clear()
    _recent[path] = current, digest, table.folder if table else None, is_synced
    if table and is_synced:
        table.add(path, current, digest)


def checksum(path: str | Path) -> str:
    """Read a whole file and return the digest of its content, ignoring any cached digest."""
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def _read(path: str, status: Status) -> str:
    """Compute a file's digest, and cache it if the file's stamp can be trusted."""
    is_trusted, digest = settled(status), checksum(path)
    if is_trusted:
        if path.endswith(".arrow"):
            _sync(path)
        remember(path, status, digest)
    return digest


def _sync(path: str) -> None:
    """Flush a file to the disk.

    Downloaded chunks and small results are written unsynced, and need this before their digest is stored.
    """
    with suppress(OSError), open(path, "r+b" if os.name == "nt" else "rb") as file:  # Windows needs write access.
        os.fsync(file.fileno())


def _absolute(path: str) -> str:
    return path if os.path.isabs(path) else os.path.abspath(path)
