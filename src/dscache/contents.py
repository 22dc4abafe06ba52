"""Is this the same file? One table of content digests answers that, for keys, reads, chunks and saves alike."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from dscache.files import digest_json, read_json, write_json

_WORTH_KEEPING = 1 << 20  # Smaller files are quicker to hash again than to look up.
_digests: dict[str, tuple[str, str]] = {}
_folders: list[tuple[Path, bool]] = []  # The last one is in use.


@contextmanager
def kept_in(folder: Path, *, read_only: bool = False) -> Iterator[None]:
    """Inside the block, digests are also looked up in a folder, and kept there for later processes."""
    _folders.append(entry := (folder, read_only))
    try:
        yield
    finally:
        _folders.remove(entry)


def stamp(status: os.stat_result) -> str:
    """Size, times and inode: while they stay the same, so does the content."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def settled(status: os.stat_result) -> bool:
    """Whether another write would change the stamp. It might not within one tick of the file system's clock."""
    tick = 20_000_000 if status.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    return abs(time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)) > tick


def digest_file(path: str | Path) -> str:
    """The digest of a file's content, which is read only if its stamp is new."""
    path = os.path.abspath(path)
    status = os.stat(path)
    known = _digests.get(path)
    if known is None and _folders and status.st_size >= _WORTH_KEEPING:
        noted = read_json(_entry(path))
        known = (noted.get("stamp", ""), noted.get("digest", "")) if noted else None
    if known and known[0] == stamp(status):
        return known[1]
    trusted, digest = settled(status), checksum(path)
    if trusted:
        remember(path, status, digest)
    return digest


def checksum(path: str | Path) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def remember(path: str | Path, status: os.stat_result, digest: str) -> None:
    path = os.path.abspath(path)
    if len(_digests) > 100_000:
        _digests.clear()
    _digests[path] = stamp(status), digest
    if _folders and not _folders[-1][1] and status.st_size >= _WORTH_KEEPING:
        with suppress(OSError):  # A read-only cache only loses the shortcut.
            write_json(_entry(path), {"stamp": stamp(status), "digest": digest}, sync=False)


def _entry(path: str) -> Path:
    return _folders[-1][0] / f"{digest_json(path)}.json"
