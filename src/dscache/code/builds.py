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
_RECHECK_FACTOR = 50  # A large package is looked at again after this many times as long as the look took.
_HASH = slice(len("sha256="), len("sha256=") + 20)  # The first 15 bytes, in base 64.
_MADE_BY_A_BUILD = re.compile(r"(^|/)(_(?!_init__)[^/]*|version)\.py$")
_WINDOWS_PATCH = re.compile(rb"(?s)(\A\"{6} )?# start delvewheel patch.*?# end delvewheel patch")
_PROCESS = uuid.uuid4().hex

Stamp = tuple[int, int, int]
_loaded: dict[str, Stamp | None] = {}  # The stamp that each library's module had when it was imported.
_ran: dict[tuple[str, Stamp | None], str] = {}  # The hashes of files, by path and stamp.


class Build(NamedTuple):
    """Digests of an installed package's files. `portable` is equal for wheels that differ only in their platform."""

    version: str
    platform: str
    files: str
    portable: str
    data: str  # Of the files that are no modules. Empty if there are none.
    is_small: bool


class _CheckedBuild(NamedTuple):
    """A build that is known to be current while these files and folders have this joint stamp."""

    build: Build
    paths: list[str]
    stamp: int | None


_checked: dict[Distribution, _CheckedBuild] = {}
_recently_checked: dict[object, tuple[float, Build]] = {}  # Large packages, with the time of the next look at each.


def note_loaded(path: str) -> None:
    """Record the stamp of a library's module as it is imported, to tell later whether its file has changed since."""
    if origin.is_in_python(path):
        return
    with unobserved():
        stamp = _stamp(status_of(path))
    if _loaded.get(path, stamp) != stamp:
        _checked.clear()
    _recently_checked.clear()
    _loaded[path] = stamp


def build_of(library: str) -> Build | None:
    """The build of a library as it is installed now, or None if it is not installed."""
    distribution, started = origin.distribution_of(library), time.perf_counter()
    until, known = _recently_checked.get(distribution or library, (0.0, None))
    if started < until:
        return known
    build = _current(distribution) if distribution else _unrecorded(library)
    if build and not build.is_small:
        _recently_checked[distribution or library] = started + _RECHECK_FACTOR * (time.perf_counter() - started), build
    return build


def _current(distribution: Distribution) -> Build:
    checked = _checked.get(distribution)
    if not (checked and checked.stamp and checked.stamp == _joint_stamp(list(map(status_of, checked.paths)))):
        checked = _checked[distribution] = _recorded(distribution)
    return checked.build


def sources_of(distribution: Distribution) -> dict[str, bytes]:
    """The source of each module of a small package, by path. Empty for a large package."""
    found = {}
    for name in distribution.modules if len(distribution.modules) <= SMALL else ():
        with suppress(OSError), open(os.path.join(distribution.folder, name), "rb") as file:
            found[name] = file.read()
    return found


def _recorded(distribution: Distribution) -> _CheckedBuild:
    """Work out the build of a package from its installer's list of files."""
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
    return _CheckedBuild(build, paths, _joint_stamp(statuses))


def _modules_in(folder: str, packages: list[str]) -> list[str]:
    """The `.py` files in these packages' folders, including any that were added by hand."""
    found = []
    for package in packages:
        with suppress(OSError):
            found += [f"{package}/{it}" for it in os.listdir(os.path.join(folder, package)) if it.endswith(".py")]
    return found


def _unrecorded(library: str) -> Build | None:
    """Work out the build of a package that has no list of files, as when it was copied into place."""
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
    """Make a build from the hashes of a package's files.

    If a loaded module is `outdated`, the build is unique to this process, so that no other reuses what it computes.
    """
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
    """The hash of each file.

    The recorded one is trusted if the file has the recorded size and is no newer than RECORD.
    """
    found, doubtful = [], {}
    for at, (status, (digest, size)) in enumerate(zip(statuses, recorded.values())):
        found.append(digest[_HASH] if status else "missing")
        if status and (size != str(status.st_size) or status.st_mtime_ns > installed or status.st_size < read_below):
            doubtful[at] = status
    for at, digest in zip(doubtful, _read([paths[at] for at in doubtful], list(doubtful.values()))):
        found[at] = digest
    return found


def _read(paths: list[str], statuses: list[Status]) -> list[str]:
    """Hash files in the form that RECORD has. The table of file digests remembers them, under `PATH/sha256`."""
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
    """One stamp for several files, or None if one is so new that it could change again unseen."""
    newest = max(filter(None, statuses), key=attrgetter("st_ctime_ns"), default=None)
    stamps = tuple(it and (it.st_size, it.st_mtime_ns, it.st_ctime_ns, it.st_ino) for it in statuses)
    return hash(stamps) if newest and contents.settled(newest) else None


def _is_compiled(name: str) -> bool:
    return name.endswith(COMPILED) or ".so." in name
