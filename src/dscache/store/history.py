"""Stores the latest run of each step under each key: what a miss is compared with, and what `ls` and `why` show."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dscache import format1
from dscache.display.report import Report
from dscache.fs.files import listed, modified, names_in, read_sealed, write_sealed
from dscache.store import format
from dscache.store.cache import Cache
from dscache.store.format import KEY, Record, StepName

__all__ = ["Record", "StepName", "find", "forget", "has", "records", "save"]

KEPT_FAILURES = 1000


def _path(cache: Cache, step: StepName, key: str) -> Path:
    return cache.root.joinpath("steps", step.id, f"{key}.json")


def save(cache: Cache, record: Record) -> None:
    """Store a step's latest run. History only explains results, so a folder that cannot take it still serves them."""
    body = format.dump_record(replace(record, report=_short(record.report), last_work=_short(record.last_work)))
    with suppress(OSError):
        write_sealed(_path(cache, record.step, record.key), body, sync=False)


def _short(report: Report) -> Report:
    """A report as it is stored: with its first failures, and without the words of any file."""
    changes = tuple(replace(it, detail="") if it.is_private else it for it in report.changes)
    return replace(report, failures=report.failures[:KEPT_FAILURES], changes=changes)


def forget(cache: Cache, record: Record) -> None:
    path = _path(cache, record.step, record.key)
    for remove in (path.unlink, format1.facts_file(path).unlink, path.parent.rmdir):
        with suppress(OSError):
            remove()


def _read(path: Path) -> Record | None:
    body = read_sealed(path)
    if not body or not KEY.fullmatch(path.stem) or (body["key"], body["step"]["id"]) != (path.stem, path.parent.name):
        return None
    return format.load_record(format1.with_facts(body, read_sealed(format1.facts_file(path))))


def has(cache: Cache, step: StepName, key: str | None = None) -> bool:
    """Whether a step has a record, under any key or under this one."""
    return os.path.exists(_path(cache, step, key) if key else os.path.join(cache.root, "steps", step.id))


def find(cache: Cache, step: StepName, key: str) -> Record | None:
    return _read(_path(cache, step, key))


def records(cache: Cache, step: StepName | None = None, most: int | None = None) -> list[Record]:
    """The runs of one step or of all, newest first. `most` saves reading a long history."""
    folders = [cache.root / "steps" / step.id] if step else listed(cache.root / "steps")
    paths = [f"{folder}{os.sep}{name}" for folder in folders for name in names_in(folder) if name.endswith(".json")]
    chosen = sorted(paths, key=modified)[-most:] if most and len(paths) > most else paths
    return sorted(filter(None, map(_read, map(Path, chosen))), key=lambda record: -record.time)
