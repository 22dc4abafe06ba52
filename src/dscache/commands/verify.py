"""`verify`: every file against its checksum."""

from __future__ import annotations

import argparse

from dscache.commands.answers import Answer
from dscache.report import plural, size
from dscache.store import inventory
from dscache.store.cache import Cache

REPAIR = "Steps compute such calls again, and `dscache gc` removes the files"


def verify(cache: Cache, _: argparse.Namespace) -> Answer:
    entries = inventory.entries(cache)
    damage = [
        {"name": entry.label, "file": path.relative_to(cache.root).as_posix(), "problem": problem}
        for entry in entries
        for path, problem in inventory.damage(entry.version)
    ]
    lines = [f"{found['name']}: {found['file']} {found['problem']}" for found in damage]
    checked = f"Checked {plural(len(entries), 'version')}, {size(sum(entry.size for entry in entries))}"
    verdict = f"{plural(len(damage), 'damaged file')}. {REPAIR}" if damage else "all is sound"
    lines.append(f"{checked}: {verdict}.")
    return Answer("\n".join(lines), {"ok": not damage, "versions": len(entries), "damaged": damage}, not damage)
