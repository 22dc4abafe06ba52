"""Stores the last two finished runs of each step, and which calls made each result. A diff compares those two.

A preview or a run that stopped leaves nothing here, and neither does a run that only repeats the last result.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dscache.fs.files import digest_json, names_in, read_sealed, write_sealed
from dscache.observe.reads import Read
from dscache.store import history, plans
from dscache.store.cache import Cache, Version
from dscache.store.format import InputSummary, Record, StepName, StoredPlan

FOLDER = "finished"
_REPLACED = "replaced"  # In place of a result's digest: the plan that 0.1.0 kept inside that of the next result.


class FinishedRun(NamedTuple):
    """Names the result of a run."""

    key: str
    input: str  # The input's identity.
    result: str  # A digest of the fingerprints of the result's splits.

    @classmethod
    def of(cls, key: str, identity: str, fingerprints: list[str]) -> FinishedRun:
        return cls(key, identity, digest_json(fingerprints))


class Probes(NamedTuple):
    """Short digests of a few evenly spread input rows, in the columns whose values tell rows apart."""

    splits: list[int]  # The count of rows in each.
    digests: dict[str, str]  # Those of each column, joined.


class LastRuns(NamedTuple):
    """A step's last finished run, and the one before it."""

    step: StepName
    time: float
    columns: str  # A digest of the names of the last input's columns.
    last: FinishedRun
    before: FinishedRun | None = None
    probes: Probes | None = None  # Of the last input.
    agreement: dict[str, float] | None = None  # For each column, the share of probes that both inputs have in place.
    replaces: Sequence[str] = ()  # The ids of the steps of this label whose function this one's was swapped for.


class ResultPlan(NamedTuple):
    """Which calls made a result, with the facts about its input that diffs and reasons need once that is gone."""

    chunks: list[str]  # Their stems.
    ranges: list[Any] | None  # As in `plan/done.py`. None if they lie in `files`, or else where each call was made.
    input: InputSummary | None
    files: Sequence[tuple[str, int, str]] = ()  # The table of ranges if they are many: its path, size and checksum.
    lenders: Sequence[str] = ()  # The keys of other versions that hold some of the chunks.
    has_failures: bool = True
    failed_digests: dict[str, list[list[int]]] | None = None  # Of the first rows that failed, under each signature.
    features: dict[str, str] | None = None  # Of the columns that calls read.
    reads: Sequence[Read] = ()  # The first files and variables that all calls depend on.


def _folder(cache: Cache, step: StepName) -> Path:
    return _path(cache, step).parent


@lru_cache(maxsize=256)  # Every hit asks.
def _path(cache: Cache, step: StepName) -> Path:
    return cache.root.joinpath(FOLDER, digest_json([step.project, step.label]), f"{step.id}.json")


def save(cache: Cache, runs: LastRuns) -> None:
    with suppress(OSError):
        write_sealed(_path(cache, runs.step), {**runs._asdict(), "step": vars(runs.step)}, sync=False)


def _read(path: Path) -> LastRuns | None:
    if not (body := read_sealed(path)):
        return None
    nested = {"step": StepName(**body["step"]), "probes": body["probes"] and Probes(*body["probes"])}
    runs = {name: body[name] and FinishedRun(*body[name]) for name in ("last", "before")}
    return LastRuns(**{**body, **nested, **runs})


def load(cache: Cache, step: StepName) -> LastRuns | None:
    return _read(_path(cache, step)) or _from_records(cache, history.records(cache, step))


def keep_from_records(cache: Cache, runs: LastRuns) -> None:
    """Store runs that only the step's records tell of, before a new run writes over one of those."""
    if runs.probes is None and not _path(cache, runs.step).exists():
        save(cache, runs)


def of_same_label(cache: Cache, step: StepName) -> list[LastRuns]:
    """The runs of this project's other steps that have a step's label."""
    folder = _folder(cache, step)
    paths = (folder / name for name in names_in(folder) if name.endswith(".json") and not name.startswith(step.id))
    return [runs for runs in map(_read, paths) if runs and runs.step.is_here]


def forget(cache: Cache, record: Record) -> None:
    """Remove a record from a step's history, and with its last record all that is known of the step."""
    history.forget(cache, record)
    if not history.has(cache, record.step):
        for remove in (_path(cache, record.step).unlink, _folder(cache, record.step).rmdir):
            with suppress(OSError):
                remove()


def plan_path(version: Version, run: FinishedRun) -> Path:
    return version.results / f"{digest_json(['calls', run.input, run.result])}.json"


def save_plan(version: Version, run: FinishedRun, plan: ResultPlan) -> None:
    with suppress(OSError):
        body = {**plan._asdict(), "input": plan.input and plan.input._asdict()}
        write_sealed(plan_path(version, run), body, sync=False)


def load_plan(version: Version, run: FinishedRun) -> ResultPlan | None:
    if body := read_sealed(plan_path(version, run)):
        reads = [Read(*read) for read in body["reads"]]
        return ResultPlan(**{**body, "input": InputSummary(**body["input"]), "reads": reads})
    old = _plan_by_input(version, run.input)
    old = old.replaced if old and run.result == _REPLACED else old
    return ResultPlan(old.chunks, old.ranges, old.input) if old else None


# A step that has run only under 0.1.0, or only on other machines, has just its latest record under each key.


def _from_records(cache: Cache, records: list[Record]) -> LastRuns | None:
    if not (finished := [record for record in records if record.fingerprints]):
        return None
    last, *earlier = (FinishedRun.of(it.key, it.traits.input, it.fingerprints) for it in finished)
    plan = _plan_by_input(cache.version(last.key), last.input)
    if plan and plan.replaced and (not earlier or finished[1].time < plan.time):
        earlier.insert(0, last._replace(result=_REPLACED))
    return LastRuns(finished[0].step, finished[0].time, finished[0].traits.columns, last, next(iter(earlier), None))


def _plan_by_input(version: Version, identity: str) -> StoredPlan | None:
    return plans.load(plans.path_for_input(version, identity))
