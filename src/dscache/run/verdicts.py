"""Reports: making them, storing them in the step's history, and showing them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from datasets import Dataset

from dscache.display.report import STOPPED, Failure, Report
from dscache.progress import Run
from dscache.run.context import Context
from dscache.run.ends import with_ends
from dscache.run.reasons import Why
from dscache.step.sources.dataset import DatasetSource
from dscache.store import history
from dscache.store.format import Record


def hit_report(context: Context, rows: int, seconds_saved: float) -> Report:
    progress = context.progress
    return Report(
        progress.name, "hit", rows, seconds=progress.seconds, seconds_saved=seconds_saved, notes=tuple(progress.notes)
    )


def work_report(context: Context, why: Why, reused: int, computed: int, seconds_saved: float) -> Report:
    return replace(
        hit_report(context, reused, seconds_saved),
        status="partial" if reused else "miss",
        rows_computed=computed,
        changes=why.changes,
        reason=why.reason,
        accept_token=why.accept_token,
    )


def stopped_report(context: Context, why: Why, failures: tuple[Failure, ...] = ()) -> Report:
    progress = context.progress
    left = max((progress.total or 0) - progress.reused - progress.done - len(failures), 0)
    report = work_report(context, why, progress.reused, progress.done, 0.0)
    return replace(report, failures=failures, rows_left=left, action=STOPPED)


def record(context: Context, report: Report, fingerprints: list[str] | None = None) -> None:
    """Without `fingerprints` of a result, the run counts as unfinished."""
    past, step = context.past, context.step
    entry = Record(
        step=past.name,
        key=context.version.key,
        time=time.time(),
        finished=fingerprints is not None,
        rows=step.rows or 0,
        fingerprints=fingerprints or [],
        traits=past.traits,
        report=report,
        last_work=past.own.last_work if past.own and report.status == "hit" else report,
    )
    history.save(context.version.cache, entry)


def announce(context: Context, report: Report, datasets: Sequence[Dataset] = (), size: int = 0) -> None:
    source = context.step.source
    read = [view.dataset for view in source.views] if isinstance(source, DatasetSource) else []
    run = Run(report, context.capture.recipe, context.version.cache, context.past.name, size)
    context.progress.finish(with_ends(run, read, datasets))
