"""Previews a step: makes a few of its calls ahead of the rest. They are kept, but are no run in its history."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np
from datasets import DatasetDict

from dscache import diffs
from dscache.assemble import assemble, load
from dscache.diffs import Preview, Side, probes, versions
from dscache.diffs.samples import samples
from dscache.display.report import PREVIEWED
from dscache.errors import DscacheError
from dscache.plan import Plan
from dscache.progress import Run
from dscache.run import file_texts
from dscache.run.candidates import Extra
from dscache.run.checks.recompute import produced
from dscache.run.compute import Computation
from dscache.run.context import Context
from dscache.run.download import download_missing
from dscache.run.explain import explain_plan
from dscache.run.loop import complete
from dscache.run.reuse import ways_to_reuse
from dscache.run.verdicts import Why, work_report
from dscache.step import MapStep
from dscache.step.sources.spans import Spans
from dscache.tables import arrays

MOST_SHOWN = 100  # Rows.
CALL_BYTES = 18  # What a chunk stores about a call, beside its outputs.


def try_some_rows(context: Context, step: MapStep) -> Preview:
    """Compute `options.preview` rows that are spread over the input, and estimate what the rest would take."""
    whole = complete(context, ways_to_reuse(context))
    _refuse_state(context)
    why = explain_plan(context, whole) if len(whole.missing) else Why()
    calls = _spread(step, step.options.preview)
    lent = Extra(lent=tuple(it for it in whole.chunks if it.has_outputs and it.folder != context.version.chunks))
    download = partial(download_missing, context, wanted=Spans.of(calls))
    stored = complete(context, [download], Spans.of(calls), lent)
    computation = Computation(context, in_order=False)
    plan, timed = _compute(context, computation, stored, lent)
    computed, failures = plan.rows - stored.rows, computation.failures()
    rows_left = max(whole.missing.rows - computed, 0)
    rows = arrays.ranges(calls[:, 0], calls[:, 1] - calls[:, 0])
    failed = np.setdiff1d(rows, arrays.ranges(plan.done["start"], plan.done["stop"] - plan.done["start"]))
    side = replace(Side.of_plan(step, plan, context.version, has_failures=False), failed=failed, is_whole=False)
    side = side.with_failed_digests(step)
    file_texts.remember(plan.reads, context.capture.recipe)
    datasets = load(step, assemble(step, plan, context.version).layout)
    splits = [view.split for view in step.source.views]
    found = Preview(
        rows=rows.tolist(),
        result=datasets[0] if splits == [None] else DatasetDict(zip(splits, datasets)),
        seconds_estimate=rows_left * timed.seconds / max(timed.rows, 1) / max(step.options.num_proc, 1),
        bytes_estimate=round(rows_left * (_bytes_of(plan) / max(plan.rows, 1) + _copied_bytes(step, plan))),
        diff=_against_the_last(context, step, side),
        name=context.progress.name,
        rows_left=rows_left,
        samples=samples(side, step.source, _to_show(plan, step.options.preview)),
    )
    report = work_report(context.progress, why, step.rows - whole.missing.rows, computed, 0.0)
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
    """Whole calls from all over the input, enough to cover so many rows."""
    longest = int(step.calls.runs[:, 2].max(initial=1))
    return step.calls.spread(math.ceil(rows / longest))


def _compute(context: Context, computation: Computation, plan: Plan, lent: Extra) -> tuple[Plan, Plan]:
    """The plan with its missing calls made, and the calls that show best how long one takes.

    The first call may load a model, which the rest of the step will not do for every row. So it goes ahead.
    """
    if not len(missing := plan.missing):
        return plan, plan
    context.create_version()
    context.progress.total = plan.rows + missing.rows
    rest = missing
    if len(missing) > 1 and not context.step.options.has_workers:
        first, rest = Spans.of(missing.listed(0, 1)), Spans.of(missing.listed(1))
        plan = complete(context, repeat(computation.run), Spans.joined([plan.finished(), first]), lent)
    finished = complete(context, repeat(computation.run), Spans.joined([plan.finished(), rest]), lent)
    is_new = np.array([chunk not in plan.chunks for chunk in finished.chunks], bool)
    later = finished.done[is_new[finished.done["chunk"]]]
    return finished, replace(finished, done=later) if len(later) else finished


def _bytes_of(plan: Plan) -> float:
    """The bytes that a plan's calls take. Headers are left out, as they weigh far more here than in a full run."""
    outputs = np.bincount(plan.done["chunk"], plan.done["outputs"], len(plan.chunks))
    shares = (chunk.outputs().nbytes * count / chunk.rows for chunk, count in zip(plan.chunks, outputs) if count)
    return float(sum(shares)) + CALL_BYTES * len(plan.finished())


def _copied_bytes(step: MapStep, plan: Plan) -> float:
    """The bytes a row takes in the columns that are passed on, which need a file if the input is in memory."""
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


def _against_the_last(context: Context, step: MapStep, side: Side) -> diffs.Diff | None:
    """Compare the previewed rows with the step's last finished run."""
    previous = context.history.previous
    if not (previous and (before := versions.side_of(context.version.cache, previous.step, previous.last))):
        return None
    return diffs.compare(before, side, step.source, probes.agreement(previous.probes, step.source), limit=20)
