"""Works out what an edit did to a step's rows, for the last line of its verdict."""

from __future__ import annotations

import math
import shlex
import time
from dataclasses import replace

from dscache import diffs, progress, scope
from dscache.diffs import Side, inputs, pairing, sides, versions
from dscache.display.report import Report
from dscache.plan import Plan
from dscache.run.context import Context
from dscache.run.naming import LAMBDA
from dscache.step.sources.dataset import DatasetSource
from dscache.store.names import function_word

SHARE = 0.08  # Of the step's time, which leaves room for noticing that it is up.
SMALL_ROWS, SMALL_BYTES = 20_000, 16 << 20  # Up to both, comparing takes too little time to notice.
# What comparing takes on a slow machine, so that one that would be cut short is not begun.
BYTES_A_SECOND = 1e9
ROWS_A_SECOND = 10e6
LOOK_UPS_A_SECOND = 1e6


def note_input(context: Context) -> None:
    if isinstance(source := context.step.source, DatasetSource):
        inputs.note(source)


def with_effect(context: Context, plan: Plan, report: Report) -> Report:
    """Add to a finished run's report what an edit has changed, and store the run's plan for later diffs."""
    step, source = context.step, context.step.source
    sides.remember(step, plan, context.version, reused=report.rows_reused)
    if not _follows_an_edit(context, plan, report):
        return report
    at_hand = source if isinstance(source, DatasetSource) else None
    if at_hand:
        inputs.keep_copy(at_hand)
    after, command = Side.of_plan(step, plan, context.version), _command(context, report)
    try:
        found = _compare(context, after, at_hand)
    except Exception:  # Too slow, or the earlier version is being removed. Nothing here may cost a step its result.
        return replace(report, effect=f"To see what that changed: {command}")
    if found is None or not found.rows_compared:
        return report
    has_more = found.rows_changed or found.notes
    effect = f"{found.summary}: {command}" if has_more else f"{found.summary}."
    return replace(report, rows_changed=found.rows_changed, effect=effect)


def _follows_an_edit(context: Context, plan: Plan, report: Report) -> bool:
    """Whether the code, or a file that it reads, was edited since the last finished run."""
    last = next((record for record in context.history.local if record.finished), None)
    if last is None:
        return False
    if last.key == context.version.key:
        return bool(plan.broken) and report.status != "hit"
    return report.status != "hit" or (context.history.own is None and not context.step.options.accept)


def _compare(context: Context, after: Side, source: DatasetSource | None) -> diffs.Diff | None:
    size, rows = sum(chunk.size for chunk in after.plan.used_chunks()), after.plan.rows
    is_small = rows <= SMALL_ROWS and size <= SMALL_BYTES
    allowed = math.inf if is_small else SHARE * context.progress.seconds
    deadline = time.perf_counter() + allowed
    if size / BYTES_A_SECOND + rows / ROWS_A_SECOND > allowed:
        raise diffs.TooSlow
    before = versions.side_before(after, context.step.source.identity, context.history.local)
    if before is None:
        return None
    if source and not pairing.is_lined_up(before, after) and rows / LOOK_UPS_A_SECOND > allowed:
        raise diffs.TooSlow
    return diffs.compare(before, after, source, 0, deadline)


def _command(context: Context, report: Report) -> str:
    in_ipython = scope.namespace is not None or progress.new_display is not progress.TextDisplay
    name = context.history.name
    words = ["diff", function_word(name) if name.label == LAMBDA else report.name]
    if context.step.options.cache_dir:
        words += ["--cache-dir", str(context.version.cache.root)]
    return f"{'%dscache' if in_ipython else 'dscache'} {shlex.join(words)}"
