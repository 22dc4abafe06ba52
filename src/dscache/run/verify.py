"""Computing a result's stored calls again, and comparing."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.assemble import assemble, load
from dscache.code.secrets import redact
from dscache.errors import DscacheError
from dscache.plan import match
from dscache.report import plural
from dscache.run.compute import Outcome
from dscache.run.context import Context
from dscache.run.monitor import Monitor
from dscache.run.rounding import same, typical_size
from dscache.step import MapStep
from dscache.store.results import Result
from dscache.store.writer import Writer
from dscache.tables import arrays
from dscache.tables.digests import row_digests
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


def _differing_rows(old: pa.Array, new: pa.Array, may_round: bool) -> Iterable[int]:
    rows: list[int] = np.flatnonzero((row_digests(old) != row_digests(new)).any(axis=0)).tolist()
    if not (may_round and rows):
        return rows
    typical = typical_size(value.as_py() for value in old)
    return (row for row in rows if not same(old[row].as_py(), new[row].as_py(), typical))


def _difference(cached: DatasetView, fresh: DatasetView, may_round: bool) -> str:
    if list(cached.features) != list(fresh.features):
        return f"it has the columns {list(cached.features)}, and the new run {list(fresh.features)}"
    rows = np.arange(min(cached.rows, fresh.rows))
    for cut in arrays.cuts(cached.sizes(cached.features, rows) + fresh.sizes(fresh.features, rows)):
        for name in cached.features:
            old, new = cached.take(name, rows[cut]), fresh.take(name, rows[cut])
            for row in islice(_differing_rows(old, new, may_round), 1):
                was, now = (redact(reprlib.repr(side[row].as_py())) for side in (old, new))
                return f"row {cut.start + row}, column {name!r} was {was} and is now {now}"
    if cached.rows != fresh.rows:
        return f"it has {cached.rows} rows, and the new run {fresh.rows}, so they part at row {len(rows)}"
    changed = [name for name in cached.features if cached.features[name] != fresh.features[name]]
    return f"column {changed[0]!r} has another type from row 0 on" if changed else ""
