"""Carrying rows over from other versions. They become chunks of today's, so they last, and travel with the cache."""

from __future__ import annotations

import time

import numpy as np

from dscache.display.report import plural
from dscache.execute.per_row import keeps_input
from dscache.plan import Plan, match
from dscache.run import single_rows
from dscache.run.accept import Earlier, accepted_versions, check_acceptance
from dscache.run.batch_rows import from_batches
from dscache.run.context import Context
from dscache.run.late_rows import WithLateRows
from dscache.run.planning import make_plan
from dscache.run.recheck import recheck
from dscache.run.row_check import check_rows, false_statement
from dscache.run.stored import is_uneven
from dscache.step import MapStep
from dscache.store import chunks, refreshes
from dscache.store.chunks import Chunk
from dscache.store.format import ALONE, DIGESTED_FROM, RunId, Shape
from dscache.tables import arrays


def carry_over(context: Context, plan: Plan) -> Plan:
    """The plan after `per_row` has been checked, and after that flag and `accept` have brought what they can."""
    if not len(plan.missing) or context.version.state():
        return plan
    batches = _batches(context)  # This hashes the function again, so it comes before any call.
    is_checked = check_rows(context)
    plan = _with_batches(context, plan, batches, is_checked=is_checked)
    is_preview = bool(context.step.options.preview)  # It shows what the new code gives, and commits to nothing.
    for earlier in accepted_versions(context) if len(plan.missing) and not is_preview else ():
        plan = _with_accepted(context, plan, earlier)
    return plan


def as_if_carried_over(context: Context, plan: Plan) -> Plan:
    """What `carry_over` would give if its checks passed. This makes no call and writes nothing."""
    if not len(plan.missing) or context.version.state():
        return plan
    accepted = [chunk for earlier in accepted_versions(context) for chunk in earlier.chunks]
    if not (more := _of_use(context, plan, _batches(context) + accepted)):
        return plan
    carried = match(context.step, plan.chunks + more)
    if carried.rows > plan.rows:
        rows = plural(carried.rows - plan.rows, "row")
        context.note(f"{rows} would come from an earlier version, once a few have been computed to check that.")
    return carried


def _with_batches(context: Context, plan: Plan, batches: list[Chunk], *, is_checked: bool) -> Plan:
    """Where `per_row` could not be checked, as with batches of one row, the stored rows themselves are."""
    found = match(context.step, _of_use(context, plan, batches), plan.missing)
    if found.is_empty:
        return plan
    context.create_version()
    had_company = any(map(_has_larger_batches, found.chunks))
    if had_company and not is_checked and (problem := recheck(context, found).problem):
        raise false_statement(f"{problem}, in another batch")
    context.note(f"{plural(found.rows, 'row')} came from batches that were computed without --per-row.")
    return _copied(context, found.chunks)


def _has_larger_batches(chunk: Chunk) -> bool:
    rows = chunk.batch_rows()
    return rows is not None and bool((np.diff(arrays.offsets_of(rows)) > 1).any())


def _with_accepted(context: Context, plan: Plan, earlier: Earlier) -> Plan:
    found = match(context.step, _of_use(context, plan, earlier.chunks), plan.missing)
    if found.is_empty:
        return plan
    context.create_version()
    with context.version.scratch() as scratch:
        return _copied(context, check_acceptance(context, earlier, plan, found, scratch))


def _batches(context: Context) -> list[Chunk]:
    """After a refresh, rows from before it do not come back. Nor do those that cannot be paired by position."""
    if not isinstance(context.step, MapStep) or refreshes.last_finished(context.version):
        return []
    step, found = context.step, from_batches(context)
    if not found or single_rows.may_pair(context, step, []):
        return found
    shapes = {chunk.stem: map(Shape.from_json, chunk.legend["shapes"].values()) for chunk in found}
    views = step.source.views
    return [it for it in found if all(keeps_input(step, view, shape) for shape in shapes[it.stem] for view in views)]


def _of_use(context: Context, plan: Plan, offered: list[Chunk]) -> list[Chunk]:
    """Without those that the version has, and those that pair rows by position where that is known to be wrong."""
    known = {checksum for chunk in plan.chunks for checksum in (chunk.checksum, chunk.facts.get(DIGESTED_FROM))}
    is_even = not is_uneven(context.version.row_check(), plan.chunks)
    return [chunk for chunk in offered if chunk.checksum not in known and (is_even or ALONE in chunk.facts)]


def _copied(context: Context, carried: list[Chunk]) -> Plan:
    """Their runs keep their order, after all that the version has."""
    now, runs = time.time_ns(), dict[tuple[object, ...], RunId]()
    for chunk in carried:
        run = runs.setdefault((chunk.folder, chunk.run), RunId(now + len(runs)))
        if isinstance(chunk, WithLateRows):
            chunks.write_chunk(context.version, run, [chunk.content()], chunk.reads)
        else:
            chunks.copy_chunk(chunk, context.version, run)
    return make_plan(context)
