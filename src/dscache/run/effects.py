"""Adds a finished run to its step's last two, and works out what an edit did to the rows for its verdict."""

from __future__ import annotations

import math
import shlex
import time
from dataclasses import replace

from dscache import diffs, progress, scope
from dscache.diffs import Side, inputs, pairing, probes, versions
from dscache.display.report import Report
from dscache.plan import Plan
from dscache.run.context import Context
from dscache.run.naming import LAMBDA
from dscache.step.sources.dataset import DatasetSource
from dscache.store import finished
from dscache.store.finished import FinishedRun, LastRuns
from dscache.store.names import function_word

SHARE = 0.08  # Of the step's time, which leaves room for noticing that it is up.
SMALL_ROWS, SMALL_BYTES = 20_000, 16 << 20  # Up to both, comparing takes too little time to notice.
# What comparing takes on a slow machine, so that one that would be cut short is not begun.
BYTES_A_SECOND = 1e9
ROWS_A_SECOND = 10e6
LOOK_UPS_A_SECOND = 1e6


def note_run(context: Context, run: FinishedRun) -> LastRuns:
    """Store a finished run as its step's last, unless it only repeats the last result. Returns the last two."""
    past, cache, source = context.history, context.version.cache, context.step.source
    previous, own = past.previous, past.own_runs
    if isinstance(source, DatasetSource):
        inputs.note(source)
    if own and own is previous and own.last == run and not context.mode.replaces:
        finished.keep_from_records(cache, own)
        return own
    others = {*(own.replaces if own else ()), *((previous.step.id, *previous.replaces) if previous else ())}
    replaces = sorted(others - {past.name.id})
    runs = LastRuns(past.name, time.time(), past.traits.columns, run, previous and previous.last, replaces=replaces)
    if previous and previous.probes and previous.last.input == run.input:
        runs = runs._replace(probes=previous.probes)
    elif isinstance(source, DatasetSource):
        runs = runs._replace(
            probes=probes.take(source), agreement=probes.agreement(previous and previous.probes, source)
        )
    finished.save(cache, runs)
    return runs


def with_effect(context: Context, plan: Plan, report: Report, runs: LastRuns) -> Report:
    """Add to a finished run's report what an edit has changed."""
    if not _follows_an_edit(context, report):
        return report
    source = context.step.source
    at_hand = source if isinstance(source, DatasetSource) else None
    if at_hand:
        inputs.keep_copy(at_hand)
    after = Side.of_plan(context.step, plan, context.version, has_failures=bool(report.failures))
    command = _command(context, report)
    try:
        found = _compare(context, runs, after, at_hand)
    except Exception:  # Too slow, or the earlier version is being removed. Nothing here may cost a step its result.
        return replace(report, effect=f"To see what that changed: {command}")
    if found is None or not found.rows_compared:
        return report
    has_more = found.rows_changed or found.notes
    effect = f"{found.summary}: {command}" if has_more else f"{found.summary}."
    return replace(report, rows_changed=found.rows_changed, effect=effect)


def _follows_an_edit(context: Context, report: Report) -> bool:
    """Whether the code, or a file or variable that it reads, was edited since the last finished run."""
    if (previous := context.history.previous) is None:
        return False
    if previous.last.key == context.version.key:
        return any(change.kind != "input" for change in report.changes)
    return report.status != "hit" or (context.history.own is None and not context.step.options.accept)


def _compare(context: Context, runs: LastRuns, after: Side, source: DatasetSource | None) -> diffs.Diff | None:
    size, rows = sum(chunk.size for chunk in after.plan.used_chunks()), after.plan.rows
    is_small = rows <= SMALL_ROWS and size <= SMALL_BYTES
    allowed = math.inf if is_small else SHARE * context.progress.seconds
    deadline = time.perf_counter() + allowed
    if size / BYTES_A_SECOND + rows / ROWS_A_SECOND > allowed:
        raise diffs.TooSlow
    before = runs.before and versions.side_of(context.version.cache, runs.step, runs.before)
    if before is None:
        return None
    if source and not pairing.is_in_place(before, after, runs.agreement) and rows / LOOK_UPS_A_SECOND > allowed:
        raise diffs.TooSlow
    return diffs.compare(before, after, source, runs.agreement, limit=0, deadline=deadline)


def _command(context: Context, report: Report) -> str:
    in_ipython = scope.namespace is not None or progress.new_display is not progress.TextDisplay
    name = context.history.name
    words = ["diff", function_word(name) if name.label == LAMBDA else report.name]
    if context.step.options.cache_dir:
        words += ["--cache-dir", str(context.version.cache.root)]
    return f"{'%dscache' if in_ipython else 'dscache'} {shlex.join(words)}"
