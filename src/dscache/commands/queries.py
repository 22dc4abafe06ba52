"""The commands that report on a cache: `ls`, `verify`, `why` and `diff`."""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dscache.commands.answers import Answer, table
from dscache.display.report import ago, plural, printable, size
from dscache.store import history, names, refreshes
from dscache.store.cache import Cache
from dscache.store.format import dump_acceptance
from dscache.store.history import Record, StepName
from dscache.store.inventory import Entry, Inventory, LocalInventory, stored_rows
from dscache.store.remote import connection
from dscache.store.remote.catalog import RemoteInventory

SHORT_KEY = 8  # The characters of a key by which a version is shown.
HEADER = ("step", "function", "project", "version", "rows", "size", "last used")
REPAIR = "Steps compute such calls again, and `dscache gc` removes the files"
REPAIR_REMOTE = "`dscache push` replaces those that this machine has, and `dscache gc --remote` removes the others"


@dataclass(frozen=True)
class StepVersion:
    """A version together with one step's last run of it. Steps with the same recipe share a version."""

    entry: Entry
    record: Record | None  # None if the version's history is lost.

    @classmethod
    def latest(cls, entry: Entry) -> StepVersion:
        """A version with the step that used it last."""
        return cls(entry, entry.records[0] if entry.records else None)

    @property
    def step(self) -> StepName:
        return self.record.step if self.record else StepName("", "", self.entry.label, "")

    @property
    def short_key(self) -> str:
        return self.entry.key[:SHORT_KEY]

    @cached_property
    def rows(self) -> int:
        """The rows that the version holds, from all its runs. One row may have served several of the last run."""
        served = self.record.report.rows_reused + self.record.report.rows_computed if self.record else 0
        return max(served, stored_rows(self.entry.version))

    @property
    def finished(self) -> bool:
        return self.record is not None and self.record.finished

    @property
    def time(self) -> float:
        return self.record.time if self.record else self.entry.used

    def to_json(self) -> dict[str, Any]:
        key = self.entry.key
        return {"key": key, "size": self.entry.size, "rows": self.rows, "used": self.time, "finished": self.finished}


def by_step(entries: Sequence[Entry]) -> dict[StepName, list[StepVersion]]:
    """Group versions by the steps that used them, newest first."""
    uses = [StepVersion(entry, record) for entry in entries for record in entry.records]
    uses += [StepVersion(entry, None) for entry in entries if not entry.records and not entry.is_removed]
    steps = defaultdict(list)
    for use in sorted(uses, key=lambda use: -use.time):
        steps[use.step].append(use)
    return dict(steps)


def inventory_for(cache: Cache, arguments: argparse.Namespace, *, to_write: bool = False) -> Inventory:
    """What a command works on: the remote under `--remote`, and otherwise the local cache."""
    return RemoteInventory(connection.required(to_write=to_write)) if arguments.remote else LocalInventory(cache)


def ls(cache: Cache, arguments: argparse.Namespace) -> Answer:
    """List the steps in the cache, each with its versions."""
    inventory = inventory_for(cache, arguments)
    entries, location = inventory.entries, inventory.location
    if not entries:
        return Answer(f"The cache in {location} is empty.", [])
    steps = by_step(entries)
    rows = [row for step, uses in steps.items() for row in _rows(step, uses)]
    total = f"{size(sum(entry.size for entry in entries))} in {location}"
    text = "\n".join(filter(None, [table([HEADER, *rows]), total, about_removed(entries)]))
    return Answer(text, [_step_json(step, uses) for step, uses in steps.items()])


def about_removed(entries: Sequence[Entry]) -> str:
    """A sentence about the files of removed versions that were in use, if there are any."""
    left = sum(entry.size for entry in entries if entry.is_removed)
    return f"{size(left)} are files of removed steps. `gc` frees them once no process uses them." if left else ""


def _rows(step: StepName, uses: Sequence[StepVersion]) -> Iterator[tuple[str, ...]]:
    for use in uses:
        names = (step.label, step.function, step.project) if use is uses[0] else ("", "", "")
        rows = f"{use.rows:,}" if use.finished else f"{use.rows:,} (unfinished)"
        yield (*names, use.short_key, rows, size(use.entry.size), ago(time.time() - use.time))


def _step_json(step: StepName, uses: Sequence[StepVersion]) -> dict[str, Any]:
    return {
        "name": step.label,
        "function": step.function,
        "project": step.project,
        "size": sum(use.entry.size for use in uses),
        "versions": [use.to_json() for use in uses],
    }


def verify(cache: Cache, arguments: argparse.Namespace) -> Answer:
    """Check every stored file against its checksum."""
    inventory, repair = inventory_for(cache, arguments), REPAIR_REMOTE if arguments.remote else REPAIR
    entries = inventory.entries
    damage = [
        {"name": entry.label, "file": file, "problem": problem}
        for entry in entries
        for file, problem in inventory.damage(entry)
    ]
    lines = [f"{found['name']}: {found['file']} {found['problem']}" for found in damage]
    checked = f"Checked {plural(len(entries), 'version')}, {size(sum(entry.size for entry in entries))}"
    verdict = f"{plural(len(damage), 'damaged file')}. {repair}" if damage else "all is sound"
    lines.append(f"{checked}: {verdict}.")
    return Answer("\n".join(lines), {"ok": not damage, "versions": len(entries), "damaged": damage}, not damage)


def why(cache: Cache, arguments: argparse.Namespace) -> Answer:
    """Show a step's last verdict, and its reasons from when it last computed."""
    records = history.records(cache)
    found = _latest_of_each(records, arguments.step) if arguments.step else _latest(records)
    if not found:
        return Answer("No step has run yet.", None)
    latest = found[-1]
    data = {**latest.report.to_json(), "key": latest.key, "last_work": latest.last_work.to_json()}
    data["accepted"] = [dump_acceptance(it) for it in refreshes.acceptances(cache.version(latest.key))]
    return Answer("\n\n".join(_reasons(record) + _accepted(cache, record) for record in found), data)


def _latest(records: list[Record]) -> list[Record]:
    """The latest run of any step, preferring this project's steps."""
    own = [record for record in records if record.step.is_here]
    return (own or records)[:1]


def _latest_of_each(records: list[Record], name: str) -> list[Record]:
    """The latest run of each step that a name refers to, oldest first."""
    latest = {record.step: record for record in reversed(names.named(records, name))}
    if not latest:
        raise names.unknown(name, records)
    return sorted(latest.values(), key=lambda record: record.time)


def _reasons(record: Record) -> str:
    if record.report.status == "hit" and record.last_work.status != "hit":
        return f"{record.report}\n\nWhen it last computed:\n{record.last_work}"
    return str(record.report)


def _accepted(cache: Cache, record: Record) -> str:
    lines = [""]
    for accepted in refreshes.acceptances(cache.version(record.key)):
        when = time.strftime("%Y-%m-%d at %H:%M", time.localtime(accepted.time / 1e9))
        lines.append(printable(f"Accepted on {when} with --accept {accepted.token}: {accepted.change}"))
    return "\n".join(lines)


def diff(cache: Cache, arguments: argparse.Namespace) -> Answer:
    """Compare a step's last two finished runs."""
    from dscache.api import diff as api  # It imports `datasets`, which the other commands need not wait for.

    columns = arguments.columns and [name for word in arguments.columns for name in word.split(",") if name]
    found = api.diff(arguments.step, arguments.limit, columns, cache_dir=cache.root)
    if arguments.json:
        return Answer("", found.to_json())
    return Answer(str(found), None, html=found._repr_html_())
