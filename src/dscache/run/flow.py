"""The way of a step through the stages, in each mode. `serve` is an ordinary step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, repeat
from types import TracebackType
from typing import TypeVar

from datasets import Dataset

from dscache import scope
from dscache.diffs import Preview
from dscache.display.report import Report
from dscache.errors import CacheMiss, DryRunStop, DscacheError, place_of
from dscache.execute.interrupts import unwinding_on_signals
from dscache.options import DRY_RUN
from dscache.plan import Plan
from dscache.progress import Run
from dscache.run import modes
from dscache.run.borrow import equivalent
from dscache.run.borrow.accept import undone_on_error
from dscache.run.compute import Computation, Outcome
from dscache.run.context import Context, describe, new_progress
from dscache.run.explain import forecast
from dscache.run.loop import complete
from dscache.run.modes import MODES, Mode
from dscache.run.preview import try_some_rows
from dscache.run.results import finish, keep, recall, step_lock, stored_result
from dscache.run.reuse import ways_to_reuse
from dscache.run.sync import STOPPED_SECONDS
from dscache.run.verdicts import hit_report
from dscache.run.verify import verify
from dscache.step import MapStep, Step
from dscache.store import cleanup, leases
from dscache.store.cache import Cache

T = TypeVar("T")


def run_step(step: Step) -> list[Dataset]:
    """Run a step in the mode that its options name. The result has one dataset for each split."""
    __tracebackhide__ = True
    mode = MODES[step.options.mode]
    story = serve if mode.calls else dry_run if step.options.mode == DRY_RUN else cached_only
    return _running(step, mode, story)


def preview_step(step: MapStep) -> Preview:
    """Compute a few rows of a step, and show them."""
    __tracebackhide__ = True
    return _running(step, modes.PREVIEW, lambda context: try_some_rows(context, step))


def explain_step(step: Step) -> Report:
    """Say what a step would compute, and why."""
    cache, mode = Cache.open(step.options.cache_dir), modes.explaining(MODES[step.options.mode])
    with cache.keeping_digests(read_only=True):
        context = describe(step, mode, cache, new_progress(step))
        if mode.recalls and (result := stored_result(context)):
            return hit_report(context.progress, result.rows, result.seconds)
        return forecast(context, complete(context, ways_to_reuse(context)))


def serve(context: Context) -> list[Dataset]:
    """Reuse what can be reused, compute the rest, and deliver the result."""
    if datasets := recall(context):
        equivalent.mark_if_unmarked(context)
        return datasets
    with step_lock(context), undone_on_error(context), equivalent.keeping_rows_for_ignore(context):
        if datasets := recall(context):  # Another process may have finished it while this one waited.
            return datasets
        computation = Computation(context)
        plan = complete(context, chain(ways_to_reuse(context), repeat(computation.run_and_report)))
        outcome = computation.outcome(plan)
        result = keep(context, outcome)
        return finish(context, result, verify(context, outcome, result) if context.mode.verifies else outcome)


def cached_only(context: Context) -> list[Dataset]:
    """Deliver the result if that takes no call, and raise `CacheMiss` otherwise."""
    if isinstance(found := _without_calls(context), list):
        return found
    has_function = context.step.function is not None
    fix = (
        'Run it without --cached-only (mode="cached-only") to compute'
        if has_function
        else "Pass the function that computes"
    )
    raise CacheMiss(f"The result is not in the cache.\n{forecast(context, found)}\n{fix} it.")


def dry_run(context: Context) -> list[Dataset]:
    """Stop the cell with a forecast or a preview. A step that has all its rows goes through, to reach a later one."""
    step = context.step
    if step.options.preview and isinstance(step, MapStep):
        is_only_step = scope.cell and scope.cell.single_step
        stored = None if is_only_step else _without_calls(replace(context, mode=replace(context.mode, borrows=False)))
        if isinstance(stored, list):
            return stored
        raise DryRunStop(try_some_rows(replace(context, mode=modes.PREVIEW), step))
    if isinstance(found := _without_calls(context), list):
        return found
    if step.options.preview:
        context.note("A generator has no rows to choose from, so it has no preview. Try it on fewer parts.")
    context.progress.finish(Run(forecast(context, found)), keep=False)
    raise DryRunStop


def _without_calls(context: Context) -> list[Dataset] | Plan:
    """The result if all its calls are stored, and otherwise the plan that says what is missing."""
    if datasets := recall(context):
        return datasets
    plan = complete(context, ways_to_reuse(context))
    if len(plan.missing) or plan.is_forecast:
        return plan
    outcome = Outcome(plan, plan.rows, plan.seconds)
    return finish(context, keep(context, outcome), outcome)


def _running(step: Step, mode: Mode, story: Callable[[Context], T]) -> T:
    """Set up what every run needs around its stages: signals, progress, leases, the remote and the cap on size."""
    __tracebackhide__ = True
    cache, cap = Cache.open(step.options.cache_dir), cleanup.configured_cap()
    try:
        with unwinding_on_signals(), cache.keeping_digests(), new_progress(step) as progress:
            context = describe(step, mode, cache, progress)
            with scope.in_step(), leases.during_step(cache), _sending_what_is_left(context):
                outcome = story(context)
    except (Exception, KeyboardInterrupt) as error:
        if place_of(error) is not None or isinstance(error, KeyboardInterrupt | DscacheError):
            raise error.with_traceback(_without_our_frames(error.__traceback__))  # noqa: B904
        raise
    if cap is not None and progress.done:
        cleanup.apply_cap(cache, cap)
    return outcome


@contextmanager
def _sending_what_is_left(context: Context) -> Iterator[None]:
    """Upload the step's history when the block ends, and after an error also the chunks that are not yet up."""
    try:
        yield
    except Exception:
        context.sync.send_the_rest(STOPPED_SECONDS)
        raise
    finally:
        context.sync.send_record(context.history.name)


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    """Cut from a traceback the way from here to the user's function, which is long and the same every time."""
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(("dscache.", "contextlib")):
        trace = trace.tb_next
    return trace
