"""Tells apart the builds of an installed package that have one version, and finds edits that were made by hand.

The installer's RECORD has a hash of each file, so a file is read only if it may have changed since.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import sys
import sysconfig
import time
import uuid
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from dscache.code import origin
from dscache.code.distributions import COMPILED, Distribution
from dscache.fs import contents
from dscache.fs.contents import Status, status_of
from dscache.fs.files import digest_json
from dscache.muting import unobserved

SMALL = 64  # In modules. A package up to this size may well be the user's, and is cheap to read whole.
_SMALL_BYTES = 1 << 20
_REST = 50  # A large package is looked at again after this many times as long as the look took.
_HASH = slice(len("sha256="), len("sha256=") + 20)  # The first 15 bytes, in base 64.
_MADE_BY_A_BUILD = re.compile(r"(^|/)(_(?!_init__)[^/]*|version)\.py$")
_WINDOWS_PATCH = re.compile(rb"(?s)(\A\"{6} )?# start delvewheel patch.*?# end delvewheel patch")
_PROCESS = uuid.uuid4().hex

Stamp = tuple[int, int, int]
_loaded: dict[str, Stamp | None] = {}  # Of each library's module, at the time when it ran.
_ran: dict[tuple[str, Stamp | None], str] = {}  # The hashes of those, where they are known.


class Build(NamedTuple):
    """Digests of a package's files. `portable` is equal for wheels that differ only in their platform."""

    version: str
    platform: str
    files: str
    portable: str
    data: str  # Of the files that are no modules. Empty if there are none.
    is_small: bool


class _Look(NamedTuple):
    """A build, which stands for as long as these files and folders have their stamps."""

    build: Build
    paths: list[str]
    stamp: int | None


_looks: dict[Distribution, _Look] = {}
_resting: dict[object, tuple[float, Build]] = {}  # Large packages, with the time of the next look at each.


def note_loaded(path: str) -> None:
    """A library's module is about to run, or has run."""
    if origin.is_in_python(path):
        return
    with unobserved():
        stamp = _stamp(status_of(path))
    if _loaded.get(path, stamp) != stamp:
        _looks.clear()
    _resting.clear()
    _loaded[path] = stamp


def build_of(library: str) -> Build | None:
    """None if the library is not installed."""
    distribution, started = origin.distribution_of(library), time.perf_counter()
    until, known = _resting.get(distribution or library, (0.0, None))
    if started < until:
        return known
    build = _current(distribution) if distribution else _unrecorded(library)
    if build and not build.is_small:
        _resting[distribution or library] = started + _REST * (time.perf_counter() - started), build
    return build


def _current(distribution: Distribution) -> Build:
    look = _looks.get(distribution)
    if not (look and look.stamp and look.stamp == _joint_stamp(list(map(status_of, look.paths)))):
        look = _looks[distribution] = _recorded(distribution)
    return look.build


def sources_of(distribution: Distribution) -> dict[str, bytes]:
    """The modules of a small package, and nothing for a large one."""
    found = {}
    for name in distribution.modules if len(distribution.modules) <= SMALL else ():
        with suppress(OSError), open(os.path.join(distribution.folder, name), "rb") as file:
            found[name] = file.read()
    return found


def _recorded(distribution: Distribution) -> _Look:
    folder, recorded = distribution.folder, distribution.files
    is_small = len(distribution.modules) <= SMALL
    packages = [it.removesuffix("/__init__.py") for it in distribution.modules if is_small and "/__init__.py" in it]
    recorded = dict.fromkeys(_modules_in(folder, packages), ("", "")) | recorded
    paths = _paths(folder, [*recorded, *packages])
    statuses = list(map(status_of, paths))
    hashes = _hashes(paths, statuses, recorded, distribution.record_stamp[0], _SMALL_BYTES if is_small else 0)
    portable = files = dict(zip(recorded, hashes))
    if not distribution.platform.endswith("-any"):
        portable = {at: it for at, it in files.items() if it != recorded[at][0][_HASH] and not _is_compiled(at)}
        for name, text in sources_of(distribution).items():
            if not _MADE_BY_A_BUILD.search(name):
                portable[name] = hashlib.sha256(b" ".join(_WINDOWS_PATCH.sub(b"", text).split())).hexdigest()
    build = _build(distribution.version, distribution.platform, files, portable, _outdated(paths, statuses, hashes))
    return _Look(build, paths, _joint_stamp(statuses))


def _modules_in(folder: str, packages: list[str]) -> list[str]:
    """Among these may be some that were put there by hand."""
    found = []
    for package in packages:
        with suppress(OSError):
            found += [f"{package}/{it}" for it in os.listdir(os.path.join(folder, package)) if it.endswith(".py")]
    return found


def _unrecorded(library: str) -> Build | None:
    """A package that was copied into place, or that a system's package manager has installed."""
    place = origin.locate(library.partition(".")[0])
    if place is None or not os.path.exists(place):
        return None
    place = os.path.dirname(place) if os.path.basename(place).startswith("__init__.") else place
    folder, inner = os.path.dirname(place), os.path.join(place, *library.split(".")[1:])
    paths = [os.path.join(at, name) for at, _, names in os.walk(inner) for name in names if not name.endswith(".pyc")]
    paths = paths or [place]
    names = [os.path.relpath(path, folder).replace(os.sep, "/") for path in paths]
    statuses = list(map(status_of, paths))
    hashes = _hashes(paths, statuses, dict.fromkeys(names, ("", "")), 0, 0)
    platform = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}" if any(map(_is_compiled, names)) else "any"
    return _build("", platform, dict(zip(names, hashes)), {}, _outdated(paths, statuses, hashes))


def _build(
    version: str, platform: str, files: dict[str, str], portable: dict[str, str], outdated: list[object]
) -> Build:
    """A module that ran before its file changed is in no build, so what it computes serves only this process."""
    in_memory = [_PROCESS, outdated] if outdated else []
    data = {name: digest for name, digest in files.items() if not name.endswith(".py")}
    whole = digest_json([_digest(files), in_memory])
    rest = whole if portable is files else digest_json([_digest(portable), in_memory])
    return Build(version, platform, whole, rest, _digest(data) if data else "", len(files) - len(data) <= SMALL)


def _digest(files: dict[str, str]) -> str:
    return digest_json("\n".join(sorted(map(" ".join, files.items()))))


def _outdated(paths: list[str], statuses: list[Status | None], hashes: list[str]) -> list[object]:
    """The loaded modules whose files hold something else now."""
    found: list[object] = []
    for path, status, digest in zip(paths, statuses, hashes):
        if path in _loaded:
            _ran[path, _stamp(status)] = digest
            if _ran.get((path, _loaded[path])) != digest:
                found.append((path, _loaded[path]))
    return found


def _hashes(
    paths: list[str],
    statuses: list[Status | None],
    recorded: dict[str, tuple[str, str]],
    installed: int,
    read_below: int,
) -> list[str]:
    """The recorded hash stands for a file that has the recorded size and is no newer than the record."""
    found, doubtful = [], {}
    for at, (status, (digest, size)) in enumerate(zip(statuses, recorded.values())):
        found.append(digest[_HASH] if status else "missing")
        if status and (size != str(status.st_size) or status.st_mtime_ns > installed or status.st_size < read_below):
            doubtful[at] = status
    for at, digest in zip(doubtful, _read([paths[at] for at in doubtful], list(doubtful.values()))):
        found[at] = digest
    return found


def _read(paths: list[str], statuses: list[Status]) -> list[str]:
    """Hashes in the form that RECORD has. The table of digests keeps them, under names that no file has."""
    names = [f"{path}{os.sep}sha256" for path in paths]
    found = []
    for path, name, status, digest in zip(paths, names, statuses, contents.known_digests(names, statuses)):
        if digest is None:
            is_settled, digest = contents.settled(status), _sha256(path)
            if is_settled and digest:
                contents.remember(name, status, digest)
        found.append(base64.urlsafe_b64encode(bytes.fromhex(digest)[:15]).decode())
    return found


def _sha256(path: str) -> str:
    hasher = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:
        while block := file.read(_SMALL_BYTES):
            hasher.update(block)
        return hasher.hexdigest()[:32]
    return ""


def _paths(folder: str, names: list[str]) -> list[str]:
    return [folder + os.sep + name.replace("/", os.sep) for name in names]


def _stamp(status: Status | None) -> Stamp | None:
    return status and (status.st_size, status.st_mtime_ns, status.st_ino)


def _joint_stamp(statuses: list[Status | None]) -> int | None:
    """None if a file is so new that it could change again unseen."""
    newest = max(filter(None, statuses), key=attrgetter("st_ctime_ns"), default=None)
    stamps = tuple(it and (it.st_size, it.st_mtime_ns, it.st_ctime_ns, it.st_ino) for it in statuses)
    return hash(stamps) if newest and contents.settled(newest) else None


def _is_compiled(name: str) -> bool:
    return name.endswith(COMPILED) or ".so." in name
