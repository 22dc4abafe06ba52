"""Having the missing calls run, and keeping the user told."""

from __future__ import annotations

from dataclasses import dataclass

from dscache.errors import DscacheError
from dscache.execute import Execution, Job
from dscache.execute.job import Receipt
from dscache.execute.refusals import place_of
from dscache.failures import EARLY_FAILURES, FailureLimit
from dscache.plan import Plan
from dscache.report import Failure
from dscache.run import verdicts
from dscache.run.context import Context
from dscache.run.planning import Explained, state_note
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


def compute(context: Context, plan: Explained, writer: Writer | None = None) -> Outcome:
    if not len(plan.missing):
        return Outcome(plan, plan.rows, plan.seconds)
    context.create_version()
    context.progress.reused = plan.rows
    verdicts.record(context, verdicts.stopped_report(context, plan.why))  # What is found if this process is killed.
    monitor = Monitor(context)
    try:
        finished, reused = monitor.execute(plan, writer or Writer(context.version))
        if finished.is_empty:
            monitor.limit.refuse_all_failed(monitor.failures())
    except BaseException as error:
        context.note(_crash_note(context, error))
        report = verdicts.stopped_report(context, plan.why, monitor.failures())
        verdicts.record(context, report)
        verdicts.announce(context, report)
        raise
    return Outcome(finished, reused.rows, reused.seconds, plan.why, monitor.failures())


class Monitor:
    """Follows running calls: it shows their progress, stores their state, and stops them if too many fail."""

    def __init__(self, context: Context) -> None:
        step = context.step
        unit, total = ("part", len(step.calls)) if step.rows is None else ("row", step.rows)
        self.limit = FailureLimit(step.options.max_failures, total, unit)
        self._context, self._progress, self._failures = context, context.progress, list[Failure]()

    def execute(self, plan: Plan, writer: Writer) -> tuple[Plan, Plan]:
        """The finished plan, and the calls in it that were reused."""
        context, done = self._context, self._progress.done
        job = Job(context.step, context.capture.recipe, writer)
        execution = Execution(job, context.capture, plan, self, context.version.state())
        try:
            return execution.run(suspect_state=context.past.had_state()), execution.reused
        except BaseException:
            self._progress.done = done + execution.rows_kept()
            raise

    def failures(self) -> tuple[Failure, ...]:
        splits = [view.split for view in getattr(self._context.step.source, "views", ())] or [None]
        return tuple(sorted(self._failures, key=lambda failure: (splits.index(failure.split), failure.row)))

    def received(self, receipt: Receipt) -> None:
        before = len(self._failures)
        self._failures += receipt.failures
        self._progress.advance(receipt.rows, len(receipt.failures))
        for note in receipt.notes:
            self._context.note(note, urgent=True)
        if before < EARLY_FAILURES <= len(self._failures) and not self._progress.done:
            self._context.note(self.limit.early_warning(self._failures), urgent=True)
        if receipt.failures:
            self.limit.check(self._failures)

    def found_state(self, names: list[str]) -> None:
        self._context.version.mark_stateful(names)
        self._context.note(state_note(names), urgent=True)

    def starts_over(self, reused: Plan) -> None:
        self._progress.reused = reused.rows
        if reused.missing.rows == self._context.step.calls.rows:
            self._progress.done, self._progress.failed, self._failures = 0, 0, []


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
