"""Makes a run's report, stores it in the step's history, and shows it as a verdict."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from datasets import Dataset, DatasetDict

from dscache.display.report import STOPPED, Change, Failure, Report
from dscache.progress import Progress, Run
from dscache.run import file_texts
from dscache.run.context import Context
from dscache.store import finished, history
from dscache.store.finished import LastRuns
from dscache.store.format import Record
from dscache.tables import hf


@dataclass(frozen=True)
class Why:
    """Why a step had to compute."""

    changes: tuple[Change, ...] = ()
    reason: str = ""  # For work that no change explains.
    accept_token: str | None = None


def hit_report(progress: Progress, rows: int, seconds_saved: float) -> Report:
    return Report(
        progress.name, "hit", rows, seconds=progress.seconds, seconds_saved=seconds_saved, notes=tuple(progress.notes)
    )


def work_report(progress: Progress, why: Why, reused: int, computed: int, seconds_saved: float) -> Report:
    return replace(
        hit_report(progress, reused, seconds_saved),
        status="partial" if reused else "miss",
        rows_computed=computed,
        changes=why.changes,
        reason=why.reason,
        accept_token=why.accept_token,
    )


def stopped_report(progress: Progress, why: Why, failures: tuple[Failure, ...] = ()) -> Report:
    left = max((progress.total or 0) - progress.reused - progress.done - len(failures), 0)
    report = work_report(progress, why, progress.reused, progress.done, 0.0)
    return replace(report, failures=failures, rows_left=left, action=STOPPED)


def record(context: Context, report: Report, fingerprints: list[str] | None = None, *, rows: int = 0) -> None:
    """Store a report in the step's history. Without the `fingerprints` of a result, the run counts as unfinished."""
    past, step = context.history, context.step
    entry = Record(
        step=past.name,
        key=context.version.key,
        time=time.time(),
        finished=fingerprints is not None,
        rows=step.rows or rows,
        fingerprints=fingerprints or [],
        traits=past.traits,
        report=report,
        last_work=past.own.last_work if past.own and report.status == "hit" else report,
    )
    if past.own and past.own.fingerprints and not fingerprints and past.own_runs:
        finished.keep_from_records(context.version.cache, past.own_runs)
    history.save(context.version.cache, entry)


def announce(
    context: Context, report: Report, datasets: Sequence[Dataset] = (), size: int = 0, last_runs: LastRuns | None = None
) -> None:
    """Show a verdict, and add the run to those of this process."""
    read = [view.dataset for view in context.step.source.views]
    run = Run(report, context.capture.recipe, context.version.cache, context.history.name, size, last_runs)
    file_texts.remember(context.attribution.shared() if report.rows_computed else (), context.capture.recipe)
    context.progress.finish(with_datasets(run, read, datasets))


def with_datasets(run: Run, read: Sequence[object], made: Sequence[object]) -> Run:
    """Add to a run the facts about its input and its result by which the panel links it to other runs.

    The run holds no dataset itself, so that their files can still be removed.
    """
    inputs, outputs = _splits(read), _splits(made)
    return replace(
        run,
        inputs=tuple(map(hf.fingerprint_of, inputs)),
        outputs=tuple(map(hf.fingerprint_of, outputs)),
        rows_in=sum(map(len, inputs)) if inputs else None,
        rows_out=sum(map(len, outputs)) if outputs else None,
        input_files=_files(inputs),
        output_files=_files(outputs),
        input_columns=_columns(inputs),
        new_columns=_columns(outputs) - _columns(inputs),
    )


def _splits(values: Sequence[object]) -> list[Dataset]:
    splits = (split for value in values for split in (value.values() if isinstance(value, DatasetDict) else [value]))
    return [split for split in splits if isinstance(split, Dataset)]


def _columns(splits: Sequence[Dataset]) -> frozenset[str]:
    return frozenset(name for split in splits for name in split.info.features)


def _files(splits: Sequence[Dataset]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path for split in splits for path in hf.files_of(split)))
