"""The latest run of each step under each recipe: what a miss is compared with, and what `ls` and `why` show."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dscache.files import digest_json, listed, modified, read_sealed, write_sealed
from dscache.report import Report
from dscache.store.cache import KEY, Cache

KEPT_FAILURES = 1000


@dataclass(frozen=True)
class StepName:
    id: str
    project: str
    label: str
    function: str

    @classmethod
    def here(cls, label: str, function: str) -> StepName:
        project = os.getcwd()
        return cls(digest_json([project, label, function]), os.path.basename(project), label, function)

    @property
    def is_here(self) -> bool:
        return self == self.here(self.label, self.function)


@dataclass(frozen=True)
class Record:
    step: StepName
    key: str
    time: float
    finished: bool
    rows: int
    fingerprints: list[str]  # Of the result's splits.
    traits: list[str]  # Digests of the function's own code, the input, and the input's column names.
    report: Report
    last_work: Report  # The latest report that was not a hit, which has the reasons.

    def path(self, store: Cache) -> Path:
        return store.root / "steps" / self.step.id / f"{self.key}.json"


def save(store: Cache, record: Record) -> None:
    """History only explains results, so a folder that cannot take it still serves them."""
    reports = {name: getattr(record, name) for name in ("report", "last_work")}
    short = {name: replace(report, failures=report.failures[:KEPT_FAILURES]) for name, report in reports.items()}
    with suppress(OSError):
        write_sealed(record.path(store), asdict(replace(record, **short)), sync=False)


def _read(path: Path) -> Record | None:
    body = read_sealed(path) if path.suffix == ".json" else None
    if not body or not KEY.fullmatch(path.stem) or (body["key"], body["step"]["id"]) != (path.stem, path.parent.name):
        return None
    reports = {name: Report.from_json(body[name]) for name in ("report", "last_work")}
    return Record(**{**body, **reports, "step": StepName(**body["step"])})


def find(store: Cache, step: StepName, key: str) -> Record | None:
    return _read(store.root / "steps" / step.id / f"{key}.json")


def records(store: Cache, step: StepName | None = None, most: int | None = None) -> list[Record]:
    """Newest first. `most` picks by the times of the files, and so saves reading a long history."""
    folders = [store.root / "steps" / step.id] if step else listed(store.root / "steps")
    paths = [path for folder in folders for path in listed(folder)]
    chosen = sorted(paths, key=modified)[-most:] if most and len(paths) > most else paths
    return sorted(filter(None, map(_read, chosen)), key=lambda record: -record.time)
