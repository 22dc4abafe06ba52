"""Settings inside a library that are in no key, as a read that is checked before a call is reused."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from dscache.code import origin
from dscache.display.report import Change
from dscache.errors import UnhashableError
from dscache.fs.files import digest_json
from dscache.keys import process, registries
from dscache.keys.survey import Surveyor
from dscache.keys.walk import Walk
from dscache.observe import packages, reads
from dscache.observe.reads import Read

_KIND, _WITHOUT = "library settings", " without "


def reads_of(walk: Walk, ignore: tuple[str, ...]) -> Iterator[Read]:
    """What the function sets itself is left out, as is what `ignore` names."""
    assigned = {_last_word(name) for name in registries.SETTINGS.added()}
    left_out = sorted(walk.stored & (assigned | _torch_words()) | set(map(_last_word, ignore)))
    libraries = {*walk.libraries, *(() if walk.libraries.keys().isdisjoint(process.TORCH) else ["torch"])}
    for library in sorted(libraries.difference(ignore)):
        if packages.is_library(library):
            yield reads.probe(_KIND, _WITHOUT.join([library, *left_out]))


@cache  # Emptied for each step.
def digest(name: str) -> str:
    library, *left_out = name.split(_WITHOUT)
    settings = {
        at: it for at, it in registries.SETTINGS.added().items() if at.replace(":", ".").startswith(f"{library}.")
    }
    if library == "torch":
        settings |= {at: it for at, it in process.TORCH_BACKENDS.changed().items() if not _is_as_default(at, it)}
    return digest_json(sorted((at, _digest_of(it)) for at, it in settings.items() if _last_word(at) not in left_out))


def _is_as_default(path: str, value: Any) -> bool:
    """Full precision has two names."""
    return bool(value == "ieee" and process.TORCH_BACKENDS.defaults(None)[path] == "none")


def _torch_words() -> set[str]:
    return set(map(_last_word, process.TORCH_BACKENDS.defaults(None)))


def _digest_of(value: Any) -> str:
    try:
        return Surveyor([("value", "it", "the setting", value)], origin.project_root()).plain_key()
    except UnhashableError:
        return ""


def _last_word(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def _explain(read: Read) -> Change:
    return Change("value", f"a setting of {read.name.partition(_WITHOUT)[0]}", "your code sets it inside the library")


reads.register(_KIND, digest, _explain)
