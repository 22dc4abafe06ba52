"""`mode="verify"`: makes a result's stored calls again, and raises if they come out differently."""

from __future__ import annotations

from dataclasses import replace
from itertools import repeat

from dscache.assemble import assemble, load
from dscache.diffs.changes import contrast
from dscache.display.report import plural
from dscache.errors import CheckFailed
from dscache.run.checks.recompute import first_difference_in
from dscache.run.compute import Computation, Outcome
from dscache.run.context import Context
from dscache.run.loop import complete
from dscache.run.verdicts import Why
from dscache.store.results import Result
from dscache.tables.view import DatasetView


def verify(context: Context, outcome: Outcome, result: Result) -> Outcome:
    """Compare a result with a new run of its calls. Those go into a scratch version, so the cache stays as it is."""
    if not outcome.reused:
        return outcome
    step = context.step
    context.progress.reused = context.progress.done = 0
    with context.version.scratch() as scratch:
        again = complete(context, repeat(Computation(context, scratch).run), outcome.plan.finished(), scratch=scratch)
        fresh = load(step, assemble(step, again, scratch).layout)
        splits = [view.split for view in step.source.views] or [None]
        for cached, new, split in zip(load(step, result.layout), fresh, splits):
            # Under `per_row` a row has other company each time, and so its floats are rounded differently.
            if difference := _difference(DatasetView(cached), DatasetView(new), step.per_row):
                raise CheckFailed(
                    f"The cache differs from a new run{f' of {split}' if split else ''}: {difference}. The function "
                    "draws random numbers, or depends on something that dscache cannot see: add that with depends_on=, "
                    'or replace the result with --refresh (mode="refresh").'
                )
    context.note(f"Verified: {plural(outcome.reused, 'stored row')} came out the same.")
    return replace(outcome, reused=0, seconds_saved=0.0, why=outcome.why or Why(reason=context.mode.reason))


def _difference(cached: DatasetView, fresh: DatasetView, may_round: bool) -> str:
    """Say how two results differ, or return "" if they do not."""
    if list(cached.features) != list(fresh.features):
        return f"it has the columns {list(cached.features)}, and the new run {list(fresh.features)}"
    if found := first_difference_in(cached, fresh, cached.features, may_round=may_round):
        if found.column is None:
            return f"it has {cached.rows} rows, and the new run {fresh.rows}, so they part at row {found.row}"
        old, new = contrast(found.first, found.second)
        return f"row {found.row}, column {found.column!r} was {old} and is now {new}"
    changed = [name for name in cached.features if cached.features[name] != fresh.features[name]]
    return f"column {changed[0]!r} has another type from row 0 on" if changed else ""
