"""The reads that stand for the installed packages that a step reaches, and for the settings inside them.

They are in no key. They are checked before a stored call is reused.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from dscache.code import origin
from dscache.display.report import Change
from dscache.errors import UnhashableError
from dscache.fs.files import digest_json
from dscache.keys.builder import KeyBuilder
from dscache.keys.implicit import process_settings, registries
from dscache.keys.walk.graph import KeyOptions
from dscache.keys.walk.walker import Walk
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

_KIND, _WITHOUT = "library settings", " without "


def _users_packages(modules: Iterable[str]) -> list[str]:
    """The packages of these modules that were installed from a folder, and so count as the user's code."""
    return sorted(filter(packages.is_users, set(map(origin.library_of, modules)))) if origin.own_roots() else []


def of_packages(walk: Walk, modules: Iterable[str], ignore: tuple[str, ...]) -> Iterator[Read]:
    """Yield the reads of the reached libraries, and of the data files of the user's installed packages."""
    for library in sorted(walk.found.libraries):
        yield from plugins.reads_of(library, ignore)
    kind = packages.PACKAGE if walk.found.names & _FINDS_FILES else packages.DATA
    yield from (reads.probe(kind, name) for name in _users_packages(modules) if name not in ignore)


def of_settings(walk: Walk, ignore: tuple[str, ...]) -> Iterator[Read]:
    """Yield a read for each reached library's settings, but not those that are ignored or set by the function."""
    assigned = {_last_word(name) for name in registries.SETTINGS.added()}
    left_out = sorted(walk.found.stored & (assigned | _torch_words()) | set(map(_last_word, ignore)))
    libraries = {
        *walk.found.libraries,
        *(() if walk.found.libraries.keys().isdisjoint(process_settings.TORCH) else ["torch"]),
    }
    for library in sorted(libraries.difference(ignore)):
        if packages.is_library(library):
            yield reads.probe(_KIND, _WITHOUT.join([library, *left_out]))


@cache  # Emptied for each step.
def digest(name: str) -> str:
    """The digest of a library's changed settings. `name` is the library, followed by the settings to leave out."""
    library, *left_out = name.split(_WITHOUT)
    settings = {
        at: it for at, it in registries.SETTINGS.added().items() if at.replace(":", ".").startswith(f"{library}.")
    }
    if library == "torch":
        settings |= {
            at: it for at, it in process_settings.TORCH_BACKENDS.changed().items() if not _is_as_default(at, it)
        }
    return digest_json(sorted((at, _digest_of(it)) for at, it in settings.items() if _last_word(at) not in left_out))


def _is_as_default(path: str, value: Any) -> bool:
    """Whether a setting of torch means its default. Full precision is called both "none" and "ieee"."""
    return bool(value == "ieee" and process_settings.TORCH_BACKENDS.defaults(None)[path] == "none")


def _torch_words() -> set[str]:
    return set(map(_last_word, process_settings.TORCH_BACKENDS.defaults(None)))


def _digest_of(value: Any) -> str:
    try:
        return (
            KeyBuilder([("value", "it", "the setting", value)], KeyOptions(root=origin.project_root()))
            .plain_walk()
            .key()
        )
    except UnhashableError:
        return ""


def _last_word(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def _explain(read: Read) -> Change:
    return Change("value", f"a setting of {read.name.partition(_WITHOUT)[0]}", "your code sets it inside the library")


reads.register(_KIND, digest, _explain)
