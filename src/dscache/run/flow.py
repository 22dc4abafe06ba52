"""The way of a step, and of each mode, through the stages."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import TracebackType

from datasets import Dataset

from dscache import scope
from dscache.errors import CacheMiss, DryRunStop, DscacheError
from dscache.execute.interrupts import unwinding_on_signals
from dscache.execute.refusals import place_of
from dscache.options import DRY_RUN
from dscache.progress import Run
from dscache.run.carrying import as_if_carried_over, carry_over
from dscache.run.compute import compute
from dscache.run.context import Context, allowing_for_state, describe, new_progress
from dscache.run.forecast import forecast
from dscache.run.planning import make_plan, plan_refresh
from dscache.run.remote import StateLearnt, begin_refresh
from dscache.run.results import alone_on, finish, keep, recall
from dscache.run.row_check import check_rows
from dscache.run.verify import verify
from dscache.step import Step
from dscache.store import cleanup, leases, refreshes
from dscache.store.cache import Cache
from dscache.store.writer import Writer


def run(step: Step) -> list[Dataset]:
    """The result, as one dataset for each split."""
    __tracebackhide__ = True
    cache, cap = Cache.open(step.options.cache_dir), cleanup.configured_cap()
    try:
        with unwinding_on_signals(), cache.keeping_digests(), new_progress(step) as progress:
            context = describe(step, cache, progress)
            with scope.in_step(), leases.during_step(cache):
                datasets = _in_its_mode(context)
    except (Exception, KeyboardInterrupt) as error:
        if place_of(error) is not None or isinstance(error, KeyboardInterrupt | DscacheError):
            raise error.with_traceback(_without_our_frames(error.__traceback__))  # noqa: B904
        raise
    if cap is not None and progress.done:
        cleanup.apply_cap(cache, cap)
    return datasets


def _in_its_mode(context: Context) -> list[Dataset]:
    mode = MODES[context.step.options.mode]
    try:
        with suppress(StateLearnt):
            return mode(context)
        return mode(replace(context, step=allowing_for_state(context.step, context.version)))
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
    with alone_on(context):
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
    if datasets := recall(context):
        return datasets
    if len((plan := make_plan(context)).missing):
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
