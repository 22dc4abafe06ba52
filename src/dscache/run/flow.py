"""The way of a step, and of each mode, through the stages."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import TypeVar

from datasets import Dataset

from dscache import scope
from dscache.diffs import Preview
from dscache.errors import CacheMiss, DryRunStop, DscacheError, place_of
from dscache.execute.interrupts import unwinding_on_signals
from dscache.options import DRY_RUN
from dscache.progress import Run
from dscache.run.accept import undone_on_error
from dscache.run.carrying import as_if_carried_over, carry_over
from dscache.run.compute import compute
from dscache.run.context import Context, allowing_for_state, describe, new_progress
from dscache.run.exchange import STOPPED_SECONDS
from dscache.run.forecast import forecast
from dscache.run.planning import make_plan, plan_refresh
from dscache.run.previewing import try_some_rows
from dscache.run.remote import StateLearnt, begin_refresh
from dscache.run.results import alone_on, finish, keep, recall
from dscache.run.row_check import check_rows
from dscache.run.verify import verify
from dscache.step import MapStep, Step
from dscache.store import cleanup, leases, refreshes
from dscache.store.cache import Cache
from dscache.store.writer import Writer

Outcome = TypeVar("Outcome")


def run(step: Step) -> list[Dataset]:
    """The result, as one dataset for each split."""
    __tracebackhide__ = True
    return _running(step, MODES[step.options.mode])


def preview(step: MapStep) -> Preview:
    __tracebackhide__ = True
    return _running(step, try_some_rows)


def _running(step: Step, mode: Callable[[Context], Outcome]) -> Outcome:
    __tracebackhide__ = True
    cache, cap = Cache.open(step.options.cache_dir), cleanup.configured_cap()
    try:
        with unwinding_on_signals(), cache.keeping_digests(), new_progress(step) as progress:
            context = describe(step, cache, progress)
            with scope.in_step(), leases.during_step(cache):
                outcome = _in_mode(context, mode)
    except (Exception, KeyboardInterrupt) as error:
        if place_of(error) is not None or isinstance(error, KeyboardInterrupt | DscacheError):
            raise error.with_traceback(_without_our_frames(error.__traceback__))  # noqa: B904
        raise
    if cap is not None and progress.done:
        cleanup.apply_cap(cache, cap)
    return outcome


def _in_mode(context: Context, mode: Callable[[Context], Outcome]) -> Outcome:
    try:
        with suppress(StateLearnt):
            return mode(context)
        return mode(replace(context, step=allowing_for_state(context.step, context.version)))
    except Exception:
        context.exchange.send_the_rest(STOPPED_SECONDS)
        raise
    finally:
        context.exchange.send_record(context.past.name)


def serve(context: Context) -> list[Dataset]:
    """An ordinary step."""
    if datasets := recall(context):
        return datasets
    with alone_on(context):
        if datasets := recall(context):  # Another process may have finished it while this one waited.
            return datasets
        plan = carry_over(context, make_plan(context))
        outcome = compute(context, plan)
        return finish(context, keep(context, outcome), outcome)


def refresh(context: Context) -> list[Dataset]:
    with alone_on(context):
        plan = plan_refresh(context)
        check_rows(context)
        context.create_version()
        begin_refresh(context)
        outcome = compute(context, plan, Writer(context.version, refreshes.begin(context.version)))
        context.version.mark_refreshed()
        return finish(context, keep(context, outcome), outcome)


def serve_and_verify(context: Context) -> list[Dataset]:
    with alone_on(context), undone_on_error(context):
        outcome = compute(context, carry_over(context, make_plan(context)))
        result = keep(context, outcome)
        return finish(context, result, verify(context, outcome, result))


def cached_only(context: Context) -> list[Dataset]:
    if datasets := recall(context):
        return datasets
    if len((plan := make_plan(context)).missing):
        has_function = context.step.function is not None
        fix = (
            'Run it without --cached-only (mode="cached-only") to compute'
            if has_function
            else "Pass the function that computes"
        )
        report = forecast(context, as_if_carried_over(context, plan))
        raise CacheMiss(f"The result is not in the cache.\n{report}\n{fix} it.")
    outcome = compute(context, plan)
    return finish(context, keep(context, outcome), outcome)


def dry_run(context: Context) -> list[Dataset]:
    """Also for `--preview`. Steps that have all their rows go through, so that a later one in the cell is reached."""
    can_preview = bool(context.step.options.preview) and isinstance(context.step, MapStep)
    if can_preview and scope.cell and scope.cell.single_step:
        raise DryRunStop(try_some_rows(context))
    if datasets := recall(context):
        return datasets
    if len((plan := make_plan(context)).missing):
        if can_preview:
            raise DryRunStop(try_some_rows(context))
        if context.step.options.preview:
            context.note("A generator has no rows to choose from, so it has no preview. Try it on fewer parts.")
        context.progress.finish(Run(forecast(context, as_if_carried_over(context, plan))), keep=False)
        raise DryRunStop
    outcome = compute(context, plan)
    return finish(context, keep(context, outcome), outcome)


MODES: dict[str, Callable[[Context], list[Dataset]]] = {
    "auto": serve,
    "refresh": refresh,
    "verify": serve_and_verify,
    "cached-only": cached_only,
    DRY_RUN: dry_run,
}


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    """The way from here to the user's function is the same every time, and long."""
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(("dscache.", "contextlib")):
        trace = trace.tb_next
    return trace
