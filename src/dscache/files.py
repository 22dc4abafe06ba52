"""Files on disk: digests that are remembered, and writes that are whole or absent."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

TEMPORARY = ".dscache-tmp"
_WORTH_A_MEMO = 1 << 20  # Smaller files are quicker to hash again than to look up.
_digests: dict[str, tuple[str, str]] = {}


def digest_json(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def stamp(status: os.stat_result) -> str:
    """Size, times and inode: while they stay the same, so does the content."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def settled(status: os.stat_result) -> bool:
    """Whether another write would change the stamp. It might not within one tick of the file system's clock."""
    tick = 20_000_000 if status.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    return abs(time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)) > tick


def digest_file(path: str | Path, memo: Path | None = None) -> str:
    """The digest of a file's content, remembered in this process and, for large files, in the folder `memo`."""
    path = os.path.abspath(path)
    status = os.stat(path)
    known = _digests.get(path)
    if known is None and memo and status.st_size >= _WORTH_A_MEMO:
        noted = read_json(_memo_file(memo, path))
        known = (noted.get("stamp", ""), noted.get("digest", "")) if noted else None
    if known and known[0] == stamp(status):
        return known[1]
    trusted, digest = settled(status), checksum(path)
    if trusted:
        remember(path, status, digest, memo)
    return digest


def checksum(path: str | Path) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def remember(path: str | Path, status: os.stat_result, digest: str, memo: Path | None) -> None:
    path = os.path.abspath(path)
    if len(_digests) > 100_000:
        _digests.clear()
    _digests[path] = stamp(status), digest
    if memo and status.st_size >= _WORTH_A_MEMO:
        with suppress(OSError):  # A read-only cache only loses the shortcut.
            write_json(_memo_file(memo, path), {"stamp": stamp(status), "digest": digest}, sync=False)


def _memo_file(memo: Path, path: str) -> Path:
    return memo / f"{digest_json(path)}.json"


def temporary_in(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{uuid.uuid4().hex}{TEMPORARY}"


def is_writable(path: str | Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


@cache
def scratch_folder() -> Path:
    """For what a read-only cache cannot take. It lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="dscache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def removed_after(path: Path) -> Iterator[Path]:
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


def write_json(path: Path, value: object, *, sync: bool = True) -> None:
    """Write to a temporary name, sync, rename. Pass `sync=False` for what can be worked out again."""
    with removed_after(temporary_in(path.parent)) as temporary:
        with open(temporary, "wb") as file:
            file.write(json.dumps(value).encode())
            if sync:
                flush(file)
        os.replace(temporary, path)


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a JSON file, or None if the file is missing or holds anything else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None
