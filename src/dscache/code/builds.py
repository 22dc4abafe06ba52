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
from typing import NamedTuple

from dscache import contents
from dscache.code import origin
from dscache.code.distributions import COMPILED, Distribution
from dscache.contents import Status, status_of
from dscache.files import digest_json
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
_hashes: dict[str, dict[Stamp | None, str]] = {}  # What each file has held.


class Build(NamedTuple):
    """Digests of a package's files. `portable` is equal for wheels that differ only in their platform."""

    version: str
    platform: str
    files: str
    portable: str
    data: str  # Of the files that are no modules. Empty if there are none.


_recent: dict[Distribution, tuple[float, Build]] = {}  # With the time until which each serves.


def note_loaded(path: str) -> None:
    """A library's module is about to run, or has run."""
    if origin.is_in_python(path):
        return
    with unobserved():
        stamp = _stamp(status_of(path))
    if path in _hashes and (stamp not in _hashes[path] or _loaded.get(path, stamp) != stamp):
        _recent.clear()
    _loaded[path] = stamp


def build_of(library: str) -> Build | None:
    """None if the library is not installed."""
    if (distribution := origin.distribution_of(library)) is None:
        return _unrecorded(library)
    until, build = _recent.get(distribution, (0.0, None))
    if build is None or time.perf_counter() > until:
        started = time.perf_counter()
        build = _recorded(distribution)
        if len(distribution.modules) > SMALL:
            _recent[distribution] = started + _REST * (time.perf_counter() - started), build
    return build


def sources_of(distribution: Distribution) -> dict[str, bytes]:
    """The modules of a small package, and nothing for a large one."""
    found = {}
    for name in distribution.modules if len(distribution.modules) <= SMALL else ():
        with suppress(OSError), open(os.path.join(distribution.folder, name), "rb") as file:
            found[name] = file.read()
    return found


def _recorded(distribution: Distribution) -> Build:
    folder, recorded = distribution.folder, distribution.files
    is_small = len(distribution.modules) <= SMALL
    if is_small:
        recorded = dict.fromkeys(_modules_beside(distribution), ("", "")) | recorded
    files = _look_at(folder, recorded, distribution.record_stamp[0], _SMALL_BYTES if is_small else 0)
    portable = {name: it for name, it in files.items() if it != recorded[name][0][_HASH] and not _is_compiled(name)}
    if not distribution.platform.endswith("-any"):
        public = (it for it in sources_of(distribution).items() if not _MADE_BY_A_BUILD.search(it[0]))
        for name, text in public:
            portable[name] = hashlib.sha256(b" ".join(_WINDOWS_PATCH.sub(b"", text).split())).hexdigest()
    else:
        portable = files
    return _build(distribution.version, distribution.platform, folder, files, portable)


def _modules_beside(distribution: Distribution) -> list[str]:
    """The modules in its packages' folders, among which may be some that were put there by hand."""
    found = []
    for package in (os.path.dirname(name) for name in distribution.modules if name.endswith("/__init__.py")):
        with suppress(OSError):
            names = os.listdir(os.path.join(distribution.folder, package))
            found += [f"{package}/{name}" for name in names if name.endswith(".py")]
    return found


def _unrecorded(library: str) -> Build | None:
    """A package that was copied into place, or that a system's package manager has installed."""
    place = origin.locate(library.partition(".")[0])
    if place is None or not os.path.exists(place):
        return None
    place = os.path.dirname(place) if os.path.basename(place).startswith("__init__.") else place
    folder, inner = os.path.dirname(place), os.path.join(place, *library.split(".")[1:])
    paths = [os.path.join(at, name) for at, _, names in os.walk(inner) for name in names if not name.endswith(".pyc")]
    names = [os.path.relpath(path, folder).replace(os.sep, "/") for path in paths or [place]]
    files = _look_at(folder, dict.fromkeys(names, ("", "")), 0, 0)
    platform = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}" if any(map(_is_compiled, names)) else "any"
    return _build("", platform, folder, files, {})


def _build(version: str, platform: str, folder: str, files: dict[str, str], portable: dict[str, str]) -> Build:
    """A module that ran before its file changed is in no build. What it computes serves only this process."""
    paths = ((_path(folder, name), digest) for name, digest in files.items())
    outdated = [(it, _loaded[it]) for it, digest in paths if it in _loaded and _hashes[it].get(_loaded[it]) != digest]
    in_memory = [_PROCESS, outdated] if outdated else []
    data = sorted(it for it in files.items() if not it[0].endswith(".py"))
    digests = (digest_json([sorted(some.items()), in_memory]) for some in (files, portable))
    return Build(version, platform, next(digests), next(digests), digest_json(data) if data else "")


def _look_at(folder: str, recorded: dict[str, tuple[str, str]], installed: int, read_below: int) -> dict[str, str]:
    """The hash of each file. The recorded one stands for a file of the recorded size that is older than the record."""
    statuses = {name: status_of(_path(folder, name)) for name in recorded}
    found, doubtful = dict.fromkeys(recorded, "missing"), {}
    for name, status in statuses.items():
        digest, size = recorded[name]
        if status and size == str(status.st_size) and status.st_mtime_ns <= installed and status.st_size >= read_below:
            found[name] = digest[_HASH]
        elif status:
            doubtful[name] = status
    found.update(zip(doubtful, _hashes_of([_path(folder, name) for name in doubtful], list(doubtful.values()))))
    for name, status in statuses.items():
        _hashes.setdefault(_path(folder, name), {})[_stamp(status)] = found[name]
    return found


def _hashes_of(paths: list[str], statuses: list[Status]) -> list[str]:
    """In the form that RECORD has. The table of digests keeps them, under names that no file has."""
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


def _path(folder: str, name: str) -> str:
    return folder + os.sep + name.replace("/", os.sep)


def _stamp(status: Status | None) -> Stamp | None:
    return status and (status.st_size, status.st_mtime_ns, status.st_ino)


def _is_compiled(name: str) -> bool:
    return name.endswith(COMPILED) or ".so." in name
