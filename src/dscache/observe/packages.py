"""Checks an installed package's files before a call is reused, since a version number does not identify code."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache

from dscache.code import builds, distributions, origin
from dscache.code.distributions import Distribution
from dscache.display.report import Change
from dscache.observe import reads
from dscache.observe.reads import MISSING, Read

PACKAGE = "package"  # It must have the same version and the same files.
DEPENDENCY = "dependency"  # If it has the same version, it must have the same files.
DATA = "package data"  # The files of the user's own package that are no modules. Its code is in the key.
# These move, show, lock or install things, and compute no part of a row. They count only where code names them.
PLUMBING = {
    *("aiohttp", "anyio", "botocore", "certifi", "click", "colorama", "dscache", "filelock", "fsspec", "hf_xet"),
    *("httpcore", "httpx", "httpx2", "idna", "importlib_metadata", "packaging", "pip", "platformdirs", "psutil"),
    *("pytest", "requests", "rich", "setuptools", "sniffio", "tqdm", "typer", "typing_extensions", "urllib3", "wheel"),
}
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)


def forget() -> None:
    """Clear what is known about packages, so that the next step looks at each one again."""
    for cached in (_build, _needs):
        cached.cache_clear()


def behind(library: str, is_ignored: Callable[[str], bool], kind: str = PACKAGE) -> dict[str, str]:
    """Map a library, and each package that it depends on in turn, to the kind of read that checks it."""
    found: dict[str, str] = {}
    pending = [(library, kind)]
    for name, wanted in pending:
        if found.get(name) not in (wanted, PACKAGE) and not is_ignored(name):
            found[name] = wanted
            pending += _needs(name, wanted)
    return found


def is_library(name: str) -> bool:
    """Whether a name is that of an installed package, outside Python and dscache."""
    return name != "dscache" and not origin.is_standard(name) and _build(name) is not None


def is_users(library: str) -> bool:
    """Whether a package was installed from a folder, and counts as the user's code."""
    distribution = origin.distribution_of(library)
    return distribution is not None and distribution.is_users


def is_small(library: str) -> bool:
    """Whether a package has so few modules that it may be the user's own, however it was installed."""
    if library in PLUMBING:
        return False
    if distribution := origin.distribution_of(library):
        return len(distribution.modules) <= builds.SMALL
    return bool((build := _build(library)) and build.is_small)


@cache
def _needs(library: str, kind: str) -> list[tuple[str, str]]:
    """The packages that a library depends on, each with the kind of read that checks it.

    A large library was tested with every version that it allows, so its dependencies may change theirs.
    """
    distribution = origin.distribution_of(library)
    if distribution is None or library in PLUMBING or library == "torch":  # What torch requires serves its compiler.
        return []
    is_exact = kind == PACKAGE and is_small(library)
    found = dict.fromkeys(_imported_by(distribution) if is_exact else (), PACKAGE)
    for name, is_always_needed in distribution.requirements.items():
        for needed in _libraries_in(name):
            found[needed] = PACKAGE if is_exact and is_always_needed else DEPENDENCY
    return [it for it in found.items() if it[0] not in PLUMBING]


def _imported_by(distribution: Distribution) -> Iterator[str]:
    """The small packages that a package imports, whether or not it declares them."""
    statements = (found for text in builds.sources_of(distribution).values() for found in _IMPORT.findall(text))
    parts = (part for source, listed in statements for part in (source or listed).decode().split(","))
    for name in sorted({word.partition(".")[0] for part in parts for word in part.split()[:1]} - {""}):
        place = None if origin.is_standard(name) else origin.locate(name)
        is_installed = place and os.path.isfile(place) and (origin.is_installed(place) or origin.distribution_of(name))
        if is_installed and is_small(name):
            yield name


def _libraries_in(name: str) -> list[str]:
    """The names under which a distribution is imported."""
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    places = ((folder, entry) for folder in folders if (entry := distributions.entries(folder).get(name)))
    if name in PLUMBING or (place := next(places, None)) is None or (found := distributions.at(*place)) is None:
        return []
    if found.source == "editable":
        return found.text("top_level.txt").split() or [name]
    names = (".".join(root.removesuffix(".py").split("/")[:2]) for root in found.roots)
    return sorted({it for it in names if it.replace(".", "_").isidentifier()}, key=lambda it: it != name)[:1]


@cache
def _build(library: str) -> builds.Build | None:
    return builds.build_of(library)


def _digest(library: str) -> str:
    build = _build(library)
    return "|".join(build[:4]) if build else MISSING


def _digest_of_data(library: str) -> str:
    build = _build(library)
    return (build and build.data) or MISSING


def _is_same_package(stored: str, now: str) -> bool:
    """Whether two digests are of the same code. Wheels for two platforms are compared by the files that they share."""
    before, after = stored.split("|"), now.split("|")
    if len(before) != 4 or len(after) != 4:
        return stored == now
    compared = 2 if before[1] == after[1] else 3
    return before[0] == after[0] and before[compared] == after[compared]


def _is_same_dependency(stored: str, now: str) -> bool:
    """Whether a dependency still holds: it has the same files, or another version."""
    is_another_version = stored.partition("|")[0] != now.partition("|")[0]
    return stored != reads.IN_DOUBT and (is_another_version or _is_same_package(stored, now))


def _explain(read: Read) -> Change:
    before, after = (digest.partition("|")[0] for digest in (read.digest, _digest(read.name)))
    if after == MISSING:
        return Change("library", read.name, "", verb="is no longer installed")
    if before != after and read.kind != DATA:
        return Change("library", read.name, f"{before} -> {after}")
    which = "data files" if read.kind == DATA else "files"
    return Change("library", read.name, f"it has other {which}: it was installed again, or edited in place")


reads.register(PACKAGE, _digest, _explain, _is_same_package)
reads.register(DEPENDENCY, _digest, _explain, _is_same_dependency)
reads.register(DATA, _digest_of_data, _explain)
