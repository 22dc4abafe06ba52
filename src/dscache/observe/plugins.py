"""Records the plug-ins that a call looks up: entry points, installed modules, and whether a package is there."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from dscache.code import builds, origin
from dscache.display.report import Change
from dscache.fs.files import digest_json
from dscache.observe import packages, reads, wrappers
from dscache.observe.callers import Callers, package_of
from dscache.observe.events import before
from dscache.observe.reads import MISSING, Read
from dscache.observe.recorder import Recorder

ENTRY_POINTS, PLUGINS_OF, MODULES = "entry points", "plug-ins", "installed modules"
IMPORTABLE, VERSION = "importable", "installed version"
_ALL = "*"
# These look things up for whoever calls them.
_FINDERS = {"importlib", "importlib_metadata", "pkgutil", "pkg_resources", "pluggy", "stevedore", "pydoc", "runpy"}


def forget() -> None:
    """Clear the remembered look-ups, so that the next step makes each one again."""
    packages.forget()
    for cached in (_entry_points, _entry_points_of, _modules_in, _version, _importable, may_be_users, reads_of):
        cached.cache_clear()


@cache
def reads_of(library: str, ignore: tuple[str, ...], kind: str = packages.PACKAGE) -> list[Read]:
    """The reads of a library, of what it depends on, and of the plug-ins that it may have loaded on import."""
    if not packages.is_library(library):
        return []
    found = packages.behind(library, ignore.__contains__, kind)
    hosts = [name for name, its_kind in found.items() if its_kind == packages.PACKAGE and _finds_plugins(name)]
    for _, _, target in (point for host in hosts for point in _entry_points_of(host)):
        found |= packages.behind(origin.library_of(target.partition(":")[0].strip()), ignore.__contains__)
    return [reads.probe(found[name], name) for name in found] + [reads.probe(PLUGINS_OF, name) for name in hosts]


def is_asked_by_user(callers: Callers) -> bool:
    """Whether a look-up comes from the user's code, or from a small package that may be theirs."""
    frame = next((frame for frame in callers.frames if package_of(frame) not in _FINDERS), None)
    return frame is not None and (origin.is_user_code(frame) or may_be_users(package_of(frame)))


@cache
def may_be_users(library: str) -> bool:
    return not origin.is_standard(library) and packages.is_small(library) and packages.is_library(library)


def _sources(library: str) -> bytes:
    distribution = origin.distribution_of(library)
    return b"".join(builds.sources_of(distribution).values()) if distribution and packages.is_small(library) else b""


def _finds_plugins(library: str) -> bool:
    return any(word in _sources(library) for word in (b"entry_points", b"load_setuptools_entrypoints"))


@cache
def _entry_points() -> list[tuple[str, str, str]]:
    """The group, name and target of each installed entry point."""
    from importlib import metadata  # It is slow to import, and few steps need it.

    return sorted({(it.group, it.name, it.value) for found in metadata.distributions() for it in found.entry_points})


@cache
def _entry_points_of(library: str) -> list[tuple[str, str, str]]:
    """The installed entry points whose group is named in a package's source."""
    text = _sources(library).replace(b"'", b'"')
    return [point for point in _entry_points() if f'"{point[0]}"'.encode() in text]


def _digest_of_group(group: str) -> str:
    return digest_json([point for point in _entry_points() if group in (_ALL, point[0])])


def _digest_of_plugins(library: str) -> str:
    return digest_json(_entry_points_of(library))


def _installed_folders() -> Iterator[str]:
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return (it for it in folders if origin.is_installed(it + os.sep) and not origin.is_in_python(it + os.sep))


@cache
def _modules_in(package: str) -> str:
    inner = [] if package == _ALL else package.split(".")
    found = pkgutil.iter_modules([os.path.join(folder, *inner) for folder in _installed_folders()])
    return digest_json(sorted(module.name for module in found))


@cache
def _version(name: str) -> str:
    from importlib import metadata

    if name == _ALL:
        return digest_json(sorted({f"{it.name} {it.version}" for it in metadata.distributions()}))
    return next((str(found.version) for found in metadata.distributions(name=name)), MISSING)


@cache
def _importable(name: str) -> str:
    top, *inner = name.split(".")
    if (place := origin.locate(top)) is None:
        return MISSING
    folder = place if os.path.isdir(place) else os.path.dirname(place)
    beside = pkgutil.iter_modules([os.path.join(folder, *inner[:-1])])
    return "found" if not inner or any(module.name == inner[-1] for module in beside) else MISSING


def _note(kind: str, name_in: Callable[..., Any]) -> wrappers.Wrap:
    """Make a wrapper that records a look-up as a read. `name_in` gives the read's name from the look-up's arguments."""

    def handler(recorder: Recorder, callers: Callers, *args: Any, **kwargs: Any) -> None:
        name = name_in(*args, **kwargs)
        is_one_group = kind == ENTRY_POINTS and name != _ALL  # That is a look-up of plug-ins, whoever makes it.
        is_inner = kind == VERSION and name == _ALL and package_of(callers.frames[0]) in _FINDERS
        if isinstance(name, str) and name[0] != "." and not is_inner and (is_one_group or is_asked_by_user(callers)):
            recorder.read(kind, name)

    return before(handler)


def _modules_listed(recorder: Recorder, callers: Callers, path: Any = None, prefix: str = "") -> None:
    """Record a `pkgutil.iter_modules` over installed folders. The user's own folders count as any listing does."""
    if not is_asked_by_user(callers):
        return
    if path is None:
        recorder.read(MODULES, _ALL)
    for place in map(os.path.abspath, () if path is None or iter(path) is path else path):
        for folder in _installed_folders():
            if (place + os.sep).startswith(folder + os.sep):
                recorder.read(MODULES, place[len(folder) + 1 :].replace(os.sep, ".") or _ALL)


def _wrap_metadata(module: ModuleType) -> None:
    wrappers.wrap(module, "entry_points", _note(ENTRY_POINTS, lambda group=_ALL, **_: group))
    wrappers.wrap(module, "distributions", _note(VERSION, lambda name=_ALL, **_: name))
    wrappers.wrap(module, "Distribution.from_name", _note(VERSION, lambda _, name: name))


def _explaining(subject: str, detail: str) -> Callable[[Read], Change]:
    return lambda read: Change("library", "what is installed" if read.name == _ALL else subject % read.name, detail)


_CAME_OR_WENT = "a plug-in was installed, changed or removed"
reads.register(ENTRY_POINTS, _digest_of_group, _explaining("the entry points of %s", _CAME_OR_WENT))
reads.register(PLUGINS_OF, _digest_of_plugins, _explaining("the plug-ins of %s", _CAME_OR_WENT))
reads.register(MODULES, _modules_in, _explaining("the modules of %s", _CAME_OR_WENT))
reads.register(IMPORTABLE, _importable, _explaining("%s", "the function tests whether it is installed"))
reads.register(VERSION, _version, _explaining("%s", "the function asks what is installed"))

_BY_GROUP = _note(ENTRY_POINTS, lambda _, group, *__, **___: group)
WRAPPERS: dict[str, Callable[[ModuleType], None]] = {
    "importlib.metadata": _wrap_metadata,
    "importlib_metadata": _wrap_metadata,
    "importlib.util": lambda it: wrappers.wrap(it, "find_spec", _note(IMPORTABLE, lambda name, *_, **__: name)),
    "pkgutil": lambda it: wrappers.wrap(it, "iter_modules", before(_modules_listed)),
    "pluggy": lambda it: wrappers.wrap(it, "PluginManager.load_setuptools_entrypoints", _BY_GROUP),
    "pkg_resources": lambda it: wrappers.wrap(it, "iter_entry_points", _note(ENTRY_POINTS, lambda group, *_: group)),
}
