"""The stored plan of a version's last large input. It lies among the results, and like them it only saves time."""

from __future__ import annotations

from contextlib import suppress

from dscache.fs.files import read_sealed, write_sealed
from dscache.store import format
from dscache.store.cache import Version
from dscache.store.format import PlanRecord


def remember(version: Version, name: str, record: PlanRecord) -> None:
    with suppress(OSError):
        write_sealed(version.results / f"{name}.json", format.dump_plan(record), sync=False)


def recall(version: Version, name: str) -> PlanRecord | None:
    body = read_sealed(version.results / f"{name}.json")
    return format.load_plan(body) if body else None
