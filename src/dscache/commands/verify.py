"""`verify`: every file against its checksum."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from dscache.commands.answers import Answer
from dscache.display.report import plural, size
from dscache.store import inventory
from dscache.store.cache import Cache
from dscache.store.inventory import Entry

REPAIR = "Steps compute such calls again, and `dscache gc` removes the files"


def verify(cache: Cache, _: argparse.Namespace) -> Answer:
    entries = inventory.entries(cache)
    found = [
        (entry, path.relative_to(cache.root).as_posix(), problem)
        for entry in entries
        for path, problem in inventory.damage(entry.version)
    ]
    return describe_damage(entries, found, REPAIR)


def describe_damage(entries: Sequence[Entry], problems: Sequence[tuple[Entry, str, str]], repair: str) -> Answer:
    damage = [{"name": entry.label, "file": file, "problem": problem} for entry, file, problem in problems]
    lines = [f"{found['name']}: {found['file']} {found['problem']}" for found in damage]
    checked = f"Checked {plural(len(entries), 'version')}, {size(sum(entry.size for entry in entries))}"
    verdict = f"{plural(len(damage), 'damaged file')}. {repair}" if damage else "all is sound"
    lines.append(f"{checked}: {verdict}.")
    return Answer("\n".join(lines), {"ok": not damage, "versions": len(entries), "damaged": damage}, not damage)
