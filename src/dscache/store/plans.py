"""Stores plans: which calls served the rows of an input. They only save time, so losing one costs no call.

A plan is found again in one of two ways: a diff knows the input's identity, and the next run only how it begins.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from dscache.fs.files import digest_json, read_sealed, write_sealed
from dscache.store import format
from dscache.store.cache import Version
from dscache.store.format import StoredPlan


def path_for_input(version: Version, identity: str) -> Path:
    """Where the plan of the last result for exactly this input lies."""
    return version.results / f"{digest_json(['trace', identity])}.json"


def path_for_start(version: Version, start: list[object]) -> Path:
    """Where the plan of the last large input lies that began in this way."""
    return version.results / f"{digest_json(['plan', *start])}.json"


def save(path: Path, plan: StoredPlan) -> None:
    with suppress(OSError):
        write_sealed(path, format.dump_plan(plan), sync=False)


def load(path: Path) -> StoredPlan | None:
    body = read_sealed(path)
    return format.load_plan(body) if body else None
