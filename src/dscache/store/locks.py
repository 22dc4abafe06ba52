"""File locks between processes, which keep two of them from computing or removing the same thing at once.

A lock is an open file, so the system frees it when its holder closes it or dies. This module hands out plain files, and
not the objects of a lock library, because Python code that releases a lock can be interrupted before its first line.
Closing a file at the end of a `with` block runs no Python code.
"""

from __future__ import annotations

import io
import os
import socket
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from dscache.errors import StorageError
from dscache.fs import permissions
from dscache.fs.files import listed, make_folder, patiently, read_json, removed_after, temporary_in, write_json
from dscache.store.cache import Cache, Version

POLL_SECONDS = 0.02
NOTICE_SECONDS = 0.25  # A shorter wait is not worth a message.
BRIEF_SECONDS = 30.0  # For locks that are held for moments. After this long, the holder is suspended or stuck.
_held: weakref.WeakSet[io.FileIO] = weakref.WeakSet()

if sys.platform == "win32":
    import msvcrt

    def _lock(file: io.FileIO, *, shared: bool) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(file: io.FileIO, *, shared: bool) -> None:
        fcntl.flock(file.fileno(), (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def _close_inherited() -> None:
        """Close the lock files in a forked child, which would keep them locked even after the parent has died."""
        for file in list(_held):
            file.close()

    os.register_at_fork(after_in_child=_close_inherited)


def exclusive(path: Path, on_wait: Callable[[str], None] | None = None) -> AbstractContextManager[object]:
    """Take a lock for a `with` block. On a file system without locks the block runs anyway, and work may be done twice.

    With `on_wait`, this waits for as long as the holder lives, and calls `on_wait` with who that is. Without it, this
    raises after `BRIEF_SECONDS`.
    """
    file, started = None, time.monotonic()
    try:
        make_folder(path.parent)
        while not (file := take(path)):
            _wait(path, time.monotonic() - started, on_wait)
        weakref.finalize(file, _clear_in, os.getpid(), path)
        if on_wait:
            with suppress(OSError):
                write_json(path.with_suffix(".json"), holder(), sync=False)
        return file
    except BaseException as error:
        if file:
            file.close()
        if isinstance(error, StorageError) or not isinstance(error, OSError):
            raise
    _remove(path)
    return nullcontext()


def _wait(path: Path, waited: float, on_wait: Callable[[str], None] | None) -> None:
    if on_wait is None and waited > BRIEF_SECONDS:
        raise StorageError(f"Another process holds {path} and does not let go. Resume or end it, and try again.")
    if on_wait and waited > NOTICE_SECONDS and (found := read_json(path.with_suffix(".json"))):
        on_wait(f"process {found.get('pid')} on {found.get('host')}")
    time.sleep(POLL_SECONDS)


def holder() -> dict[str, object]:
    """This process, as a lock's or a lease's JSON file names it."""
    return {"pid": os.getpid(), "host": socket.gethostname()}


def take(path: Path) -> io.FileIO | None:
    """Lock a file without waiting and return it, or None if someone else holds it.

    Raises OSError where locks do not work.
    """
    file = None
    try:
        _make_for_all_users(path)
        file = patiently(io.FileIO, path, "a")
        _held.add(file)
        if _try_lock(file, shared=False) and _is_at(file, path):
            return file
        file.close()
        return None
    except BaseException:
        if file:
            file.close()
        raise


def _make_for_all_users(path: Path) -> None:
    """In a shared cache, make a lock's file appear with its permissions, so that no other user finds it closed."""
    if (root := permissions.shared_root(path.parent)) and not path.exists():
        with removed_after(temporary_in(path.parent)) as temporary:
            try:
                os.link(temporary, path)
            except FileExistsError:
                pass
            except OSError:  # The file system has no links.
                path.touch()
                permissions.follow(path, root)


def _try_lock(file: io.FileIO, *, shared: bool) -> bool:
    try:
        _lock(file, shared=shared)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_at(file: io.FileIO, path: Path) -> bool:
    """Whether an open file is still the one at its path. A lock on a file that has been removed excludes nobody."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def is_held(path: Path) -> bool | None:
    """Whether some process holds a lock. None if that cannot be told, as on a file system without locks."""
    try:
        with io.FileIO(path) as file:
            return not _try_lock(file, shared=True)
    except FileNotFoundError:
        return False
    except OSError:
        return None


def clear(path: Path) -> None:
    """Remove a lock's files, unless someone holds it."""
    with suppress(OSError), take(path) or nullcontext() as file:
        if file:
            _remove(path.with_suffix(".json"))
            if sys.platform == "win32":
                file.close()  # Windows removes only a file that nobody has open, which is just as safe.
            _remove(path)


def _clear_in(process: int, path: Path) -> None:
    if process == os.getpid() and path.exists():
        clear(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def step_lock(version: Version, identity: str) -> Path:
    """The path of the lock for one version and one input. Ranks that each have their own shard get different locks."""
    return version.cache.root / "locks" / f"{version.key}-{identity}.lock"


def running(cache: Cache) -> set[str]:
    """The keys of the versions that some process is computing now."""
    holders = (path for path in listed(cache.root / "locks") if path.suffix == ".json")
    return {path.name[:32] for path in holders if is_held(path.with_suffix(".lock"))}


def cache_lock(cache: Cache) -> Path:
    """The path of the lock that keeps the leasing of a version and the removal of files from overlapping."""
    return cache.root / "locks" / "store.lock"
