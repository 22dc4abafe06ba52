"""The stage in which missing calls are made, and the verdict if it stops early."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dscache.code.secrets import error_text
from dscache.display.report import Failure
from dscache.errors import DscacheError, place_of
from dscache.execute import loops
from dscache.execute.call import is_async
from dscache.observe import clock
from dscache.plan import Plan
from dscache.run import verdicts
from dscache.run.context import Context
from dscache.run.monitor import Monitor
from dscache.run.planning import explain_plan
from dscache.run.reasons import Why
from dscache.store import chunks
from dscache.store.writer import Writer


@dataclass(frozen=True)
class Outcome:
    """`plan` has every call but those that were skipped. There is a `why` if any had to be made."""

    plan: Plan
    reused: int
    seconds_saved: float
    why: Why | None = None
    failures: tuple[Failure, ...] = ()


def compute(context: Context, plan: Plan, writer: Writer | None = None) -> Outcome:
    if not len(plan.missing):
        return Outcome(plan, plan.rows, plan.seconds)
    why = explain_plan(context, plan)
    context.create_version()
    context.progress.reused = plan.rows
    verdicts.record(context, verdicts.stopped_report(context, why))  # What is found if this process is killed.
    monitor = Monitor(context)
    try:
        with context.exchange.uploading(context.past.name), _blaming_the_loop(context):
            finished = monitor.execute(plan, writer or Writer(context.version))
        monitor.refuse_total_failure(finished)
    except BaseException as error:
        context.note(_crash_note(context, error))
        report = verdicts.stopped_report(context, why, monitor.failures())
        verdicts.record(context, report)
        verdicts.announce(context, report)
        raise
    if context.capture.clock.zones or any(read.kind == clock.CLOCK for read in context.credit.shared()):
        context.note(clock.NOTE)
    reused = finished.rows - monitor.computed(finished)
    saved = plan.seconds if reused == plan.rows else finished.seconds * reused / max(finished.rows, 1)
    return Outcome(finished, reused, saved, why, monitor.failures())


@contextmanager
def _blaming_the_loop(context: Context) -> Iterator[None]:
    """A client that a cell has awaited may work or not. If a call fails, that is the likely cause."""
    step = context.step
    name = loops.tied_to_running_loop(step.function, step.options.fn_kwargs) if is_async(step.function) else None
    if name:
        context.note(loops.advice(name), urgent=True)
    try:
        yield
    except Exception as error:
        if name and place_of(error) and not isinstance(error, DscacheError):
            raise DscacheError(f"The function raised {error_text(error)}. {loops.advice(name)}") from error
        raise


def _crash_note(context: Context, error: BaseException) -> str:
    place, version = place_of(error), context.version
    sentences = [f"Stopped by {type(error).__name__} at {place}." if place else f"Stopped by {type(error).__name__}."]
    if chunks.manifests(version) and not version.state():
        sentences.append("Finished calls are kept, so running it again resumes.")
        if isinstance(error, Exception):
            sentences.append("After a fix to the function, --reuse-previous (reuse_previous=True) keeps them too.")
    if place and context.step.options.on_error == "raise" and not isinstance(error, DscacheError):
        sentences.append('If the row is at fault, --on-error skip (on_error="skip") sets it aside.')
    return " ".join(sentences)
