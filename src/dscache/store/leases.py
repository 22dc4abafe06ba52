"""Which versions live processes use, so that clean-up leaves their files alone.

Each process keeps a lease: a file with the keys that it has used. While one of its steps works with a version, all of
that version is in use. After that, only the files that its datasets have mapped are. Linux shows those to other
processes. Elsewhere a key counts until the process looks itself, at the end of a later step.
"""

from __future__ import annotations

import atexit
import gc
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dscache.files import listed, modified, read_json, write_json
from dscache.store import locks
from dscache.store.cache import KEY, Cache, Version

PROCESSES = Path("/proc")
REVIEW_SECONDS = 60.0  # Finding a process's own datasets takes a pass over all its objects, so it is rare.
UNCHECKED_SECONDS = 7 * 86400  # How long a lease counts if there is no way to tell whether its process lives.


@dataclass
class InUse:
    whole: set[str] = field(default_factory=set)  # The keys of versions of which any file may be needed.
    files: set[Path] = field(default_factory=set)  # What is mapped of the others.
    keys: set[str] = field(default_factory=set)  # Of both kinds.

    def add_whole(self, keys: Iterable[str]) -> None:
        self.whole.update(keys)
        self.keys |= self.whole

    def add_mapped(self, cache: Cache, paths: Iterable[str]) -> None:
        real = cache.root.resolve()
        for path in map(Path, paths):
            if path.is_relative_to(real / "recipes"):
                self.files.add(cache.root / path.relative_to(real))
                self.keys.update(path.relative_to(real).parts[1:2])


class _Lease:
    def __init__(self, cache: Cache) -> None:
        self.path = cache.root / "live" / f"{uuid.uuid4().hex}.json"
        self.keys, self.working = set[str](), set[str]()
        self.reviewed = time.monotonic()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = None
        with suppress(OSError):  # Without locks, others go by the number of this process.
            self._lock = locks.take(self.path.with_suffix(".lock"))
        atexit.register(self._end, os.getpid())

    def write(self, keys: set[str], working: set[str]) -> None:
        owner = {**locks.holder(), "descriptor": self._lock.fileno() if self._lock else None}
        write_json(self.path, {"keys": sorted(keys), "working": sorted(working), **owner}, sync=False)
        self.keys, self.working = keys, working

    def _end(self, owner: int) -> None:
        if owner == os.getpid():
            if self._lock:
                self._lock.close()
            _remove(self.path)


_leases: dict[tuple[int, Cache], _Lease] = {}
_steps: set[object] = set()  # One token for each step that is running in this process.


def _own(cache: Cache) -> _Lease | None:
    own = _leases.get((os.getpid(), cache))
    return own if own and own.path.exists() else None


def lease(version: Version) -> None:
    """Keep clean-up away from a version for the rest of this step, and then while a dataset has its files mapped."""
    cache, own = version.cache, _own(version.cache)
    if own and version.key in own.working:
        return
    with suppress(OSError), locks.exclusive(locks.cache_lock(cache)):
        own = _leases[os.getpid(), cache] = _own(cache) or _Lease(cache)
        own.write(own.keys | {version.key}, own.working | {version.key})


@contextmanager
def during_step(cache: Cache) -> Iterator[None]:
    token = object()
    try:
        _steps.add(token)
        yield
    finally:
        _steps.discard(token)
        if not _steps and (own := _own(cache)):
            _rest(cache, own)


def _rest(cache: Cache, own: _Lease) -> None:
    keys = own.keys
    if keys - own.working and time.monotonic() - own.reviewed > REVIEW_SECONDS:
        here = InUse()
        here.add_mapped(cache, _mapped_here())
        keys, own.reviewed = own.working | (keys & here.keys), time.monotonic()
    with suppress(OSError), locks.exclusive(locks.cache_lock(cache)):
        if not _steps:  # Another thread may have begun one.
            own.write(keys, set())


def in_use(cache: Cache, *, tidy: bool = False) -> InUse:
    """What any live process uses, this one included. `tidy` removes the leases of dead ones."""
    use = of_others(cache, tidy=tidy)
    use.add_whole(locks.running(cache))
    if _steps and (own := _own(cache)):
        use.add_whole(own.working)
    use.add_mapped(cache, _mapped_here())
    return use


def of_others(cache: Cache, *, tidy: bool = False) -> InUse:
    own, use = _own(cache), InUse()
    for path in listed(cache.root / "live"):
        if path.suffix != ".json" or not KEY.fullmatch(path.stem) or (own and path == own.path):
            continue
        body = read_json(path) or {}
        if not _is_alive(path, body):
            if tidy:
                _remove(path)
        elif (mapped := _mapped_by(path, body)) is None:
            use.add_whole(body.get("keys", ()))
        else:
            use.add_whole(body.get("working", ()))
            use.add_mapped(cache, mapped)
    return use


def _is_alive(path: Path, body: dict[str, Any]) -> bool:
    if (is_held := locks.is_held(path.with_suffix(".lock"))) is not None:
        return is_held
    if os.name != "posix" or body.get("host") != socket.gethostname() or not isinstance(body.get("pid"), int):
        return time.time() - modified(path) < UNCHECKED_SECONDS
    try:
        os.kill(body["pid"], 0)  # Signal 0 only asks whether the process exists.
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _mapped_by(path: Path, body: dict[str, Any]) -> list[str] | None:
    """The files that a lease's process has mapped, if this system shows them."""
    process = PROCESSES / str(body.get("pid"))
    try:
        # The same number may be another process's, if the lease is from another machine or container.
        if not os.path.samefile(process / "fd" / str(body.get("descriptor")), path.with_suffix(".lock")):
            return None
        regions = [line.split(None, 5) for line in (process / "maps").read_bytes().splitlines()]
    except OSError:
        return None
    return [os.fsdecode(fields[5]) for fields in regions if len(fields) == 6 and fields[5].endswith(b".arrow")]


def _mapped_here() -> set[str]:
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
