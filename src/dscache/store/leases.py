"""Tracks which versions live processes use, so that a clean-up leaves their files alone.

Each process keeps a *lease* in the cache: a JSON file that lists the keys which it has used, and a lock file that shows
that it is alive. While a step runs, the whole of its version is in use. Afterwards, only the files that the process has
memory-mapped are. Linux lets other processes see those. On other systems, every listed key counts as in use until its
process drops it from the list, at the end of a later step.

The keys of running steps are lines in the lock file, which is open anyway. They change twice in every step, and
replacing the JSON file would take a tenth of a hit's time.
"""

from __future__ import annotations

import atexit
import gc
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dscache.fs.files import listed, make_folder, modified, read_json, write_json
from dscache.store import locks
from dscache.store.cache import KEY, Cache, Version

PROCESSES = Path("/proc")
REVIEW_SECONDS = 60.0  # The least time between searches for this process's datasets, which visit every object.
UNCHECKED_SECONDS = 7 * 86400  # How long a lease counts if there is no way to tell whether its process lives.


@dataclass
class InUse:
    """The versions and files that processes use."""

    whole: set[str] = field(default_factory=set)  # The keys of versions of which any file may be needed.
    files: set[Path] = field(default_factory=set)  # The memory-mapped files of other versions.
    keys: set[str] = field(default_factory=set)  # The keys of all versions in either of those.

    def add_whole(self, keys: Iterable[str]) -> None:
        self.whole.update(keys)
        self.keys |= self.whole

    def add_mapped(self, cache: Cache, paths: Iterable[str]) -> None:
        """Add those of some memory-mapped files that lie in the cache."""
        real = cache.root.resolve()
        for path in map(Path, paths):
            if path.is_relative_to(real / "recipes"):
                self.files.add(cache.root / path.relative_to(real))
                self.keys.update(path.relative_to(real).parts[1:2])


class _Lease:
    """This process's lease in one cache."""

    def __init__(self, cache: Cache) -> None:
        self.path = cache.root / "live" / f"{uuid.uuid4().hex}.json"
        self.keys, self.working = set[str](), set[str]()
        self.reviewed = time.monotonic()
        self.turn = threading.RLock()  # One thread's step may begin just as another's ends.
        make_folder(self.path.parent)
        self._lock = None
        with suppress(OSError):  # Without locks, others check this process's id instead.
            self._lock = locks.take(self.path.with_suffix(".lock"))
        atexit.register(self._end, os.getpid())

    def list_keys(self, keys: set[str]) -> None:
        """Make the lease's JSON file list exactly these keys."""
        if keys == self.keys:
            with suppress(OSError):
                os.utime(self.path)  # A sign of life, for machines that cannot see the lock.
        else:
            owner = {**locks.holder(), "lock_descriptor": self._lock.fileno() if self._lock else None}
            self.keys = self.keys & keys  # After an interrupt, the file must not lack a key that seems to be listed.
            write_json(self.path, {"keys": sorted(keys), **owner}, sync=False)
            self.keys = keys

    def work_with(self, key: str) -> None:
        """Record that a running step uses this key."""
        self.list_keys(self.keys | {key})
        if self._lock:
            self._lock.write(f"{key}\n".encode())
        self.working = self.working | {key}

    def stop_working(self) -> None:
        self.working = set()
        if self._lock:
            self._lock.truncate(0)

    def _end(self, owner: int) -> None:
        if owner == os.getpid():
            if self._lock:
                self._lock.close()
            _remove(self.path)


_leases: dict[tuple[int, Cache], _Lease] = {}
_steps: set[object] = set()  # One token for each step that is running in this process.


def _own(cache: Cache) -> _Lease | None:
    """This process's lease in a cache, unless it has none or its file was removed."""
    own = _leases.get((os.getpid(), cache))
    return own if own and own.path.exists() else None


def lease(version: Version) -> None:
    """Protect a version from clean-up during this step, and then for as long as its files are memory-mapped."""
    cache, own = version.cache, _own(version.cache)
    if own:
        with own.turn:
            if version.key in own.working:
                return
    with suppress(OSError), locks.exclusive(locks.cache_lock(cache)):
        own = _leases[os.getpid(), cache] = _own(cache) or _Lease(cache)
        with own.turn:
            own.work_with(version.key)


@contextmanager
def during_step(cache: Cache) -> Iterator[None]:
    """Mark a step as running during a `with` block. When the last step ends, their leased versions are released."""
    token = object()
    try:
        _steps.add(token)
        yield
    finally:
        _steps.discard(token)
        if own := _own(cache):
            with suppress(OSError), own.turn:
                if not _steps:
                    _rest(cache, own)


def _rest(cache: Cache, own: _Lease) -> None:
    """Record that no step is running. Now and then, also drop the keys whose files this process no longer maps."""
    earlier = own.keys - own.working
    own.stop_working()
    if earlier and time.monotonic() - own.reviewed > REVIEW_SECONDS:
        here = InUse()
        here.add_mapped(cache, _mapped_here())
        own.reviewed = time.monotonic()
        own.list_keys(own.keys - (earlier - here.keys))


def in_use(cache: Cache) -> InUse:
    """What any live process uses, this one included."""
    use = of_others(cache)
    use.add_whole(locks.running(cache))
    if _steps and (own := _own(cache)):
        use.add_whole(own.working)
    use.add_mapped(cache, _mapped_here())
    return use


def of_others(cache: Cache) -> InUse:
    """What the other live processes use."""
    use = InUse()
    for path, body in _other_leases(cache):
        if not _is_alive(path, body):
            continue
        if seen := _seen_in_use(path, body):
            working, mapped = seen
            use.add_whole(working)
            use.add_mapped(cache, mapped)
        else:
            use.add_whole(body.get("keys", ()))
    return use


def remove_dead(cache: Cache) -> None:
    """Delete the leases of processes that have ended."""
    for path, body in _other_leases(cache):
        if not _is_alive(path, body):
            _remove(path)


def _other_leases(cache: Cache) -> Iterator[tuple[Path, dict[str, Any]]]:
    own = _own(cache)
    for path in listed(cache.root / "live"):
        if path.suffix == ".json" and KEY.fullmatch(path.stem) and not (own and path == own.path):
            yield path, read_json(path) or {}


def _is_alive(path: Path, body: dict[str, Any]) -> bool:
    """Whether a lease's process still runs: by its lock, or else by its process id, or else by the lease's age."""
    if (is_held := locks.is_held(path.with_suffix(".lock"))) is not None:
        return is_held
    if os.name != "posix" or body.get("host") != socket.gethostname() or not isinstance(body.get("pid"), int):
        return time.time() - modified(path) < UNCHECKED_SECONDS
    try:
        os.kill(body["pid"], 0)  # Signal 0 only asks whether the process exists.
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _seen_in_use(path: Path, body: dict[str, Any]) -> tuple[list[str], list[str]] | None:
    """The keys of another process's running steps and the files that it maps. None if the system does not show them."""
    process, lock = PROCESSES / str(body.get("pid")), path.with_suffix(".lock")
    try:
        # The same process id may be another process's, if the lease is from another machine or container.
        if not os.path.samefile(process / "fd" / str(body.get("lock_descriptor")), lock):
            return None
        working = KEY.findall(lock.read_text("latin-1"))  # Read first: a step maps its result before it ends.
        regions = [line.split(None, 5) for line in (process / "maps").read_bytes().splitlines()]
    except OSError:
        return None
    return working, [os.fsdecode(fields[5]) for fields in regions if len(fields) == 6 and fields[5].endswith(b".arrow")]


def _mapped_here() -> set[str]:
    """The paths of the files behind this process's memory-mapped datasets."""
    tables = sys.modules.get("datasets.table")
    if tables is None:
        return set()
    gc.collect()
    paths = {found.path for found in gc.get_objects() if type(found) is tables.MemoryMappedTable and vars(found)}
    return set(map(os.path.realpath, paths))


def _remove(path: Path) -> None:
    for file in (path, path.with_suffix(".lock")):
        with suppress(OSError):
            file.unlink()
