"""Helpers for local files: atomic writes, listings that do not raise, and sealed JSON.

*Sealed* JSON has a field `seal` with the digest of the rest, by which a reader notices damage.
"""

from __future__ import annotations

import atexit
import errno
import io
import json
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import xxhash

from dscache.errors import DscacheError, StorageError
from dscache.fs import permissions

TEMPORARY = ".dscache-tmp"
_PAUSES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
Result = TypeVar("Result")


def digest_json(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def make_folder(folder: Path) -> None:
    if os.path.isdir(folder):  # It nearly always is, and asking is much quicker than failing to make it.
        return
    if not (root := permissions.shared_root(folder.parent)):
        folder.mkdir(parents=True, exist_ok=True)
        return
    (temporary := temporary_name(folder.parent)).mkdir()  # Other users must not meet it before it is open to them.
    try:
        permissions.follow(temporary, root)
        if not os.path.isdir(folder):
            os.rename(temporary, folder)
    except OSError:
        folder.mkdir(exist_ok=True)  # Another process was first, or folders cannot be renamed here.
    finally:
        with suppress(OSError):
            temporary.rmdir()


def temporary_name(folder: Path) -> Path:
    """A new path for something temporary in a folder. Makes the folder, but nothing at that path."""
    make_folder(folder)
    return folder / f"{os.urandom(16).hex()}{TEMPORARY}"


def temporary_in(folder: Path) -> Path:
    """A new path to write a temporary file to. In a shared cache it is an empty file already, with its permissions."""
    path = temporary_name(folder)
    if root := permissions.shared_root(folder):
        path.touch()
        permissions.follow(path, root)
    return path


def link_or_copy(source: Path, temporary: Path) -> None:
    """Give a path from `temporary_in` the content of a file. Where files can be linked, that takes no space."""
    with removed_after(temporary_name(temporary.parent)) as link:
        try:
            os.link(source, link)
            os.replace(link, temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def is_writable(path: str | Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def takes_stock_files(folder: str | Path) -> bool:
    """Whether `datasets` may keep its own cache files in a folder.

    It follows the umask. In a shared cache, a file that others may not read would make their same step fail.
    """
    if permissions.shared_root(folder):
        with suppress(OSError), removed_after(temporary_name(Path(folder))) as probe:
            probe.touch()
            return bool(probe.stat().st_mode & stat.S_IRGRP)
    return is_writable(folder)


@cache
def scratch_folder() -> Path:
    """A temporary folder that lasts as long as this process, for files that cannot go into the cache."""
    folder = tempfile.mkdtemp(prefix="dscache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def removed_after(path: Path) -> Iterator[Path]:
    """Remove a file, if it is still there, at the end of a `with` block."""
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


def write_json(path: Path, value: object, *, sync: bool = True) -> None:
    write_bytes(path, json.dumps(value).encode(), sync=sync)


def write_bytes(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Write a file atomically, through a temporary name. Pass `sync=False` if losing it to a power cut is harmless."""
    with removed_after(temporary_in(path.parent)) as temporary:
        with open(temporary, "wb") as file:
            file.write(data)
            if sync:
                flush(file)
        patiently(os.replace, temporary, path)


def patiently(action: Callable[..., Result], *arguments: object) -> Result:
    """Call a function that opens or replaces a file, and on Windows try again for a moment if it is refused.

    Windows refuses while another process reads the file that is to be replaced, or has just removed it.
    """
    for pause in _PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return action(*arguments)
        time.sleep(pause)
    return action(*arguments)


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a JSON file, or None if the file is missing or holds anything else."""
    try:
        with patiently(io.FileIO, path) as file:
            return parse_json(file.read())
    except OSError:
        return None


def parse_json(data: bytes) -> dict[str, Any] | None:
    """The JSON object in some bytes, or None if they hold anything else."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def listed(folder: Path) -> list[Path]:
    """The sorted paths in a folder, or none if it cannot be listed."""
    return [folder / name for name in names_in(folder)]


def names_in(folder: Path) -> list[str]:
    """The sorted names in a folder, or none if it cannot be listed. Much quicker than `listed` for a large folder."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def modified(path: str | Path) -> float:
    """A file's modification time, or 0 if it is missing."""
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0


def write_sealed(path: Path, body: dict[str, Any], *, sync: bool = True) -> None:
    write_json(path, seal(body), sync=sync)


def read_sealed(path: Path) -> dict[str, Any] | None:
    """The object in a sealed JSON file, or None if the file is missing or does not match its seal."""
    return unseal(read_json(path))


def seal(body: dict[str, Any]) -> dict[str, Any]:
    return {"seal": digest_json(body), **body}


def unseal(body: dict[str, Any] | None) -> dict[str, Any] | None:
    """Take the seal off a JSON object and return the object, or None if the seal does not match."""
    return body if body and body.pop("seal", None) == digest_json(body) else None


@contextmanager
def writing(folder: Path, elsewhere: str = "set DSCACHE_DIR or cache_dir= to another folder") -> Iterator[None]:
    """Turn an `OSError` in a `with` block into a `StorageError` that names the folder and a fix."""
    try:
        yield
    except DscacheError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            fix = f"The disk is full. Free some space (see `dscache gc`) or {elsewhere}"
        else:
            fix = f"Check the path and its permissions, or {elsewhere}"
        message = f"Cannot write to {folder}: {error.strerror or error}. {fix}. Finished work is kept."
        failure = StorageError(message)
        failure.errno = error.errno
        raise failure from error
