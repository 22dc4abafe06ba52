"""Carrying rows over from other versions. They become chunks of today's, so they last, and travel with the cache."""

from __future__ import annotations

import time

from dscache.plan import Plan, match
from dscache.report import plural
from dscache.run.accept import accepted_versions, check_acceptance
from dscache.run.batch_rows import from_batches
from dscache.run.context import Context
from dscache.run.planning import make_plan
from dscache.run.row_check import check_rows
from dscache.run.stored import goes_alone
from dscache.step import MapStep
from dscache.store import chunks, refreshes
from dscache.store.chunks import Chunk
from dscache.store.format import AS_ROWS, RunId


def carry_over(context: Context, plan: Plan) -> Plan:
    """The plan after `per_row` has been checked, and after that flag and `accept` have brought what they can."""
    if not len(plan.missing) or context.version.state():
        return plan
    batches = _from_batches(context, plan)
    may_pair = check_rows(context) and not goes_alone(context.version, plan.chunks)
    if may_pair and (rows := match(context.step, batches, plan.missing).rows):
        context.note(f"{plural(rows, 'row')} came from batches that were computed without --per-row.")
        plan = _copied(context, batches)
    for earlier in accepted_versions(context) if len(plan.missing) else ():
        new = [chunk for chunk in _new(earlier.stamped(), plan) if may_pair or AS_ROWS not in chunk.facts]
        if not (found := match(context.step, new, plan.missing)).is_empty:
            context.create_version()
            check_acceptance(context, earlier, found)
            plan = _copied(context, new)
    return plan


def as_if_carried_over(context: Context, plan: Plan) -> Plan:
    """What `carry_over` would give if its checks passed. This makes no call and writes nothing."""
    if not len(plan.missing) or context.version.state():
        return plan
    accepted = [chunk for earlier in accepted_versions(context) for chunk in earlier.chunks]
    if not (more := _from_batches(context, plan) + _new(accepted, plan)):
        return plan
    carried = match(context.step, plan.chunks + more)
    if carried.rows > plan.rows:
        rows = plural(carried.rows - plan.rows, "row")
        context.note(f"{rows} would come from an earlier version, once a few have been computed to check that.")
    return carried


def _from_batches(context: Context, plan: Plan) -> list[Chunk]:
    """After a refresh, rows from before it do not come back."""
    if not isinstance(context.step, MapStep) or refreshes.last_finished(context.version):
        return []
    return _new(from_batches(context), plan)


def _new(offered: list[Chunk], plan: Plan) -> list[Chunk]:
    known = {chunk.checksum for chunk in plan.chunks}
    return [chunk for chunk in offered if chunk.checksum not in known]


def _copied(context: Context, carried: list[Chunk]) -> Plan:
    """Their runs keep their order, after all that the version has."""
    now, runs = time.time_ns(), dict[tuple[object, ...], RunId]()
    for chunk in carried:
        run = runs.setdefault((chunk.folder, chunk.run), RunId(now + len(runs)))
        chunks.copy_chunk(chunk, context.version, run)
    return make_plan(context)
