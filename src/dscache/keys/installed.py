"""Which installed packages a step reaches, as reads that are checked before its calls are reused."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dscache.code import origin
from dscache.keys.walk import Walk
from dscache.observe import packages, plugins, reads
from dscache.observe.reads import Read

# Code that uses one of these may find or run a module that it does not name.
_FINDS_FILES = {
    "glob",
    "iglob",
    "iterdir",
    "listdir",
    "rglob",
    "run_path",
    "scandir",
    "spec_from_file_location",
    "walk",
}


def users_packages(modules: Iterable[str]) -> list[str]:
    """The packages of these modules that were installed from a folder, and count as the user's code."""
    return sorted(filter(packages.is_users, set(map(origin.library_of, modules)))) if origin.own_roots() else []


def reads_of(walk: Walk, modules: Iterable[str], ignore: tuple[str, ...]) -> Iterator[Read]:
    for library in sorted(walk.libraries):
        yield from plugins.reads_of(library, ignore)
    kind = packages.PACKAGE if walk.names & _FINDS_FILES else packages.DATA
    yield from (reads.probe(kind, name) for name in users_packages(modules) if name not in ignore)
