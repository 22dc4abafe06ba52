"""Who is computing what, and which recipes live processes use. The system frees a lock when its holder dies."""

from __future__ import annotations

import atexit
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dscache.files import listed, read_json, write_json
from dscache.store.cache import KEY, Cache, Version

_UNAVAILABLE = (OSError, NotImplementedError)  # A read-only folder, or a file system without locks.


@contextmanager
def exclusive(path: Path, on_wait: Callable[[str], None] | None = None) -> Iterator[None]:
    """Hold a lock, and tell `on_wait` who has it meanwhile. Where there are no locks, work is at worst done twice."""
    lock, holder = FileLock(path, thread_local=False), path.with_suffix(".json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while not _acquire_in_place(lock):
            if on_wait and (found := read_json(holder)):
                on_wait(f"process {found.get('pid')} on {found.get('host')}")
        if on_wait:
            write_json(holder, {"pid": os.getpid(), "host": socket.gethostname()}, sync=False)
    except _UNAVAILABLE:
        pass
    try:
        yield
    finally:
        if lock.is_locked:
            if on_wait:
                _remove(holder)
            _remove(path)
            lock.release()


def _acquire_in_place(lock: FileLock) -> bool:
    """A lock on a file that its last holder has removed would exclude nobody."""
    with open(lock.lock_file, "a") as witness:
        if not _acquire(lock, 0.25):
            return False
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(witness.fileno()), os.stat(lock.lock_file)):
                return True
    lock.release()
    return False


def _acquire(lock: FileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds, poll_interval=0.02)
    except Timeout:
        return False
    return True


def is_held(path: Path) -> bool:
    lock = FileLock(path, thread_local=False)
    try:
        if not _acquire(lock, 0):
            return True
    except _UNAVAILABLE:
        return True
    lock.release()
    return False


def step_lock(version: Version, identity: str) -> Path:
    """One lock for a recipe and an input, so that ranks with a shard each do not wait for each other."""
    return version.cache.root / "locks" / f"{version.key}-{identity}.lock"


def running(cache: Cache) -> set[str]:
    """The keys that are being computed now."""
    holders = (path for path in listed(cache.root / "locks") if path.suffix == ".json")
    return {path.name[:32] for path in holders if is_held(path.with_suffix(".lock"))}


def cache_lock(cache: Cache) -> Path:
    """Held while a lease grows and while files are removed, so that neither overtakes the other."""
    return cache.root / "locks" / "store.lock"


class _Lease:
    def __init__(self, cache: Cache) -> None:
        self.path = cache.root / "live" / f"{uuid.uuid4().hex}.json"
        self.keys: set[str] = set()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(self.path.with_suffix(".lock"), thread_local=False)
        self.lock.acquire(timeout=5)
        atexit.register(self._end, os.getpid())

    def write(self, keys: set[str]) -> None:
        write_json(self.path, {"keys": sorted(keys)}, sync=False)
        self.keys = keys

    def _end(self, owner: int) -> None:
        if owner == os.getpid():
            _remove(self.path)
            self.lock.release()
            _remove(self.path.with_suffix(".lock"))


_leases: dict[tuple[int, Cache], _Lease] = {}
_guard = threading.Lock()


def _own(cache: Cache) -> _Lease | None:
    lease = _leases.get((os.getpid(), cache))
    return lease if lease and lease.path.exists() else None


def lease(version: Version) -> None:
    """Keep clean-up in other processes away from a recipe's files for as long as this process lives."""
    own = _own(version.cache)
    if own and version.key in own.keys:
        return
    with _guard, suppress(*_UNAVAILABLE), exclusive(cache_lock(version.cache)):
        own = _leases[os.getpid(), version.cache] = _own(version.cache) or _Lease(version.cache)
        own.write(own.keys | {version.key})


def leased_by_others(cache: Cache, *, tidy: bool = False) -> set[str]:
    """The keys that other live processes use. `tidy` removes the leases of dead ones."""
    own, keys = _own(cache), set()
    for path in listed(cache.root / "live"):
        if path.suffix != ".json" or not KEY.fullmatch(path.stem) or (own and path == own.path):
            continue
        if is_held(path.with_suffix(".lock")):
            keys.update((read_json(path) or {}).get("keys", ()))
        elif tidy:
            _remove(path)
            _remove(path.with_suffix(".lock"))
    return keys


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
