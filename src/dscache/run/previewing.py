"""A few of a step's calls, made ahead of the rest. They are kept, but the step's history does not know of them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from datasets import DatasetDict

from dscache import diffs
from dscache.assemble import assemble, load
from dscache.diffs import Preview, Side, versions
from dscache.diffs.samples import samples
from dscache.display.report import PREVIEWED
from dscache.errors import DscacheError
from dscache.plan import Plan, match
from dscache.progress import Run
from dscache.run.carrying import carry_over
from dscache.run.context import Context
from dscache.run.monitor import Monitor
from dscache.run.planning import explain_plan, make_plan
from dscache.run.reasons import Why
from dscache.run.remote import chunks_for
from dscache.run.trials import produced
from dscache.run.verdicts import work_report
from dscache.step import MapStep
from dscache.step.sources.spans import Spans
from dscache.store.writer import Writer
from dscache.tables import arrays

MOST_SHOWN = 100  # Rows.
CALL_BYTES = 18  # What a chunk stores about a call, beside its outputs.


def try_some_rows(context: Context) -> Preview:
    step = context.step
    assert isinstance(step, MapStep) and step.options.preview
    _refuse_state(context)
    whole = carry_over(context, make_plan(context))
    why = explain_plan(context, whole) if len(whole.missing) else Why()
    calls = _spread(step, step.options.preview)
    stored = match(step, chunks_for(context, whole, Spans.of(calls)), Spans.of(calls))
    monitor = Monitor(context)
    plan, timed = _compute(context, monitor, stored)
    computed, failures = plan.rows - stored.rows, monitor.failures()
    rows_left = max(whole.missing.rows - computed, 0)
    side, rows = Side.of_plan(step, plan, context.version), arrays.ranges(calls[:, 0], calls[:, 1] - calls[:, 0])
    datasets = load(step, assemble(step, plan, context.version).layout)
    splits = [view.split for view in step.source.views]
    found = Preview(
        rows=rows.tolist(),
        result=datasets[0] if splits == [None] else DatasetDict(zip(splits, datasets)),
        seconds_estimate=rows_left * timed.seconds / max(timed.rows, 1) / max(step.options.num_proc, 1),
        bytes_estimate=round(rows_left * (_bytes_of(plan) / max(plan.rows, 1) + _copied_bytes(step, plan))),
        diff=_against_the_last(context, side),
        name=context.progress.name,
        rows_left=rows_left,
        samples=samples(side, step.source, _to_show(plan, step.options.preview)),
    )
    report = work_report(context, why, step.rows - whole.missing.rows, computed, 0.0)
    left = max(rows_left - len(failures), 0)
    report = replace(report, action=PREVIEWED, failures=failures, rows_left=left)
    context.progress.finish(Run(report if len(whole.missing) else replace(report, status="hit")), keep=False)
    return found


def _refuse_state(context: Context) -> None:
    if names := context.version.state():
        raise DscacheError(
            f"The function changes {', '.join(names)}, so a row's result depends on all rows before it, and a preview "
            f"would mislead. Try it on dataset.select(range(20)). If that is only a memo, pass ignore={names!r}."
        )


def _spread(step: MapStep, rows: int) -> np.ndarray:
    """Enough whole calls to cover so many rows."""
    longest = int(step.calls.runs[:, 2].max(initial=1))
    return step.calls.spread(math.ceil(rows / longest))


def _compute(context: Context, monitor: Monitor, plan: Plan) -> tuple[Plan, Plan]:
    """The plan with its missing calls made, and the calls that show best how long one takes.

    The first call may load a model, which the rest of the step will not do for every row. So it goes ahead.
    """
    if not len(missing := plan.missing):
        return plan, plan
    context.create_version()
    context.progress.total = plan.rows + missing.rows
    step, writer = context.step, Writer(context.version)
    if len(missing) > 1 and not step.options.has_workers:
        first = monitor.execute(replace(plan, missing=Spans.of(missing.listed(0, 1))), writer, in_order=False)
        plan = replace(first, missing=Spans.of(missing.listed(1)))
    finished = monitor.execute(plan, writer, in_order=False)
    later = finished.done[finished.done["chunk"] >= len(plan.chunks)]
    return finished, replace(finished, done=later) if len(later) else finished


def _bytes_of(plan: Plan) -> float:
    """Without the headers of the files, which weigh far more in a small chunk than in those of a full run."""
    outputs = np.bincount(plan.done["chunk"], plan.done["outputs"], len(plan.chunks))
    shares = (chunk.outputs().nbytes * count / chunk.rows for chunk, count in zip(plan.chunks, outputs) if count)
    return float(sum(shares)) + CALL_BYTES * len(plan.finished())


def _copied_bytes(step: MapStep, plan: Plan) -> float:
    """For each row. Columns that are passed on get a file if the input has them only in memory."""
    gone = produced(plan.chunks).union(step.options.remove_columns)
    loose = ((view, name) for view in step.source.views for name in view.features if name not in view.segments)
    sizes = (
        view.dataset.data[name].nbytes * view.rows / len(view.dataset.data)
        for view, name in loose
        if view.rows and name not in gone
    )
    return float(sum(sizes)) / max(step.rows, 1)


def _to_show(plan: Plan, count: int) -> list[int]:
    rows = arrays.ranges(plan.done["start"], plan.done["stop"] - plan.done["start"])
    chosen = np.linspace(0, len(rows) - 1, min(count, len(rows), MOST_SHOWN)).round().astype(np.int64)
    return list(rows[chosen].tolist())


def _against_the_last(context: Context, side: Side) -> diffs.Diff | None:
    assert isinstance(context.step, MapStep)
    finished = (record for record in context.past.local if record.finished)
    before = next(filter(None, (versions.side_of(context.version.cache, record) for record in finished)), None)
    return diffs.compare(before, side, context.step.source, limit=20) if before else None
