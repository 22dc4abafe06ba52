"""Computing a result's stored calls again, and comparing."""

from __future__ import annotations

import reprlib
from dataclasses import replace
from typing import Any

from dscache.assemble import assemble, load
from dscache.code.secrets import redact
from dscache.display.report import plural
from dscache.errors import DscacheError
from dscache.plan import match
from dscache.run.compute import Outcome
from dscache.run.context import Context
from dscache.run.monitor import Monitor
from dscache.run.trials import first_differing
from dscache.step import MapStep
from dscache.store.results import Result
from dscache.store.writer import Writer
from dscache.tables.view import DatasetView


def verify(context: Context, outcome: Outcome, result: Result) -> Outcome:
    """The calls go into a cache of their own, so that a difference changes nothing."""
    if not outcome.reused:
        return outcome
    step, calls = context.step, outcome.plan.finished()
    context.progress.reused = context.progress.done = 0
    with context.version.scratch() as scratch:
        again = Monitor(context).execute(match(step, [], calls), Writer(scratch))
        splits = [view.split for view in step.source.views] if isinstance(step, MapStep) else [None]
        fresh = load(step, assemble(step, again, scratch).layout)
        for cached, new, split in zip(load(step, result.layout), fresh, splits):
            _refuse_difference(cached, new, split, may_round=isinstance(step, MapStep) and step.per_row)
    context.note(f"Verified: {plural(outcome.reused, 'stored row')} came out the same.")
    return replace(outcome, reused=0, seconds_saved=0.0, why=outcome.why or context.past.explain(outcome.plan))


def _refuse_difference(cached: Any, fresh: Any, split: str | None, *, may_round: bool) -> None:
    """Under `per_row` a row has other company each time, and so its floats are rounded differently."""
    if difference := _difference(DatasetView(cached), DatasetView(fresh), may_round):
        raise DscacheError(
            f"The cache differs from a new run{f' of {split}' if split else ''}: {difference}. The function draws "
            "random numbers, or depends on something that dscache cannot see: add that with depends_on=, or replace "
            'the result with --refresh (mode="refresh").'
        )


def _difference(cached: DatasetView, fresh: DatasetView, may_round: bool) -> str:
    if list(cached.features) != list(fresh.features):
        return f"it has the columns {list(cached.features)}, and the new run {list(fresh.features)}"
    if found := first_differing(cached, fresh, cached.features, may_round):
        if found.column is None:
            return f"it has {cached.rows} rows, and the new run {fresh.rows}, so they part at row {found.row}"
        was, now = (redact(reprlib.repr(value)) for value in (found.first, found.second))
        return f"row {found.row}, column {found.column!r} was {was} and is now {now}"
    changed = [name for name in cached.features if cached.features[name] != fresh.features[name]]
    return f"column {changed[0]!r} has another type from row 0 on" if changed else ""
