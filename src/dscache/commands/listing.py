"""`ls`: the steps in the cache, each with its versions."""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dscache.commands.answers import Answer, table
from dscache.display.report import ago, size
from dscache.store import inventory
from dscache.store.cache import Cache
from dscache.store.history import Record, StepName
from dscache.store.inventory import Entry

SHORT_KEY = 8  # The characters of a key by which a version is shown.
HEADER = ("step", "function", "project", "version", "rows", "size", "last used")


@dataclass(frozen=True)
class Use:
    """A version as one step last used it. Steps with the same recipe share a version."""

    entry: Entry
    record: Record | None  # None if the version's history is lost.

    @classmethod
    def latest(cls, entry: Entry) -> Use:
        return cls(entry, entry.records[0] if entry.records else None)

    @property
    def step(self) -> StepName:
        return self.record.step if self.record else StepName("", "", self.entry.label, "")

    @property
    def short_key(self) -> str:
        return self.entry.version.key[:SHORT_KEY]

    @property
    def rows(self) -> int:
        return self.record.report.rows_reused + self.record.report.rows_computed if self.record else 0

    @property
    def finished(self) -> bool:
        return self.record is not None and self.record.finished

    @property
    def time(self) -> float:
        return self.record.time if self.record else self.entry.used

    def to_json(self) -> dict[str, Any]:
        key = self.entry.version.key
        return {"key": key, "size": self.entry.size, "rows": self.rows, "used": self.time, "finished": self.finished}


def by_step(entries: Sequence[Entry]) -> dict[StepName, list[Use]]:
    """Each step's versions, newest first."""
    uses = [Use(entry, record) for entry in entries for record in entry.records]
    uses += [Use(entry, None) for entry in entries if not entry.records]
    steps = defaultdict(list)
    for use in sorted(uses, key=lambda use: -use.time):
        steps[use.step].append(use)
    return dict(steps)


def ls(cache: Cache, _: argparse.Namespace) -> Answer:
    return describe(inventory.entries(cache), str(cache.root))


def describe(entries: Sequence[Entry], place: str) -> Answer:
    if not entries:
        return Answer(f"The cache in {place} is empty.", [])
    steps = by_step(entries)
    rows = [row for step, uses in steps.items() for row in _rows(step, uses)]
    total = f"{size(sum(entry.size for entry in entries))} in {place}"
    return Answer(f"{table([HEADER, *rows])}\n{total}", [_step_json(step, uses) for step, uses in steps.items()])


def _rows(step: StepName, uses: Sequence[Use]) -> Iterator[tuple[str, ...]]:
    for use in uses:
        names = (step.label, step.function, step.project) if use is uses[0] else ("", "", "")
        rows = f"{use.rows:,}" if use.finished else f"{use.rows:,} (unfinished)"
        yield (*names, use.short_key, rows, size(use.entry.size), ago(time.time() - use.time))


def _step_json(step: StepName, uses: Sequence[Use]) -> dict[str, Any]:
    return {
        "name": step.label,
        "function": step.function,
        "project": step.project,
        "size": sum(use.entry.size for use in uses),
        "versions": [use.to_json() for use in uses],
    }
