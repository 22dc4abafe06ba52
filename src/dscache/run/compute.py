"""The stage that makes the missing calls. It shows their progress, and gives a verdict if they stop early."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from dscache.display.report import Failure
from dscache.display.secrets import error_text
from dscache.errors import DscacheError, is_dscaches_limit, place_of
from dscache.execute import loops
from dscache.execute.call import is_async
from dscache.execute.execution import Execution
from dscache.execute.job import Job, Receipt
from dscache.execute.per_row import CannotPair
from dscache.execute.state_check import StateFound
from dscache.failures import EARLY_FAILURES, FailureLimit
from dscache.observe import clock
from dscache.plan import Plan
from dscache.run import verdicts
from dscache.run.candidates import PLAN_AGAIN, Extra, paired_safely
from dscache.run.checks import single_rows
from dscache.run.context import Context
from dscache.run.distinct import in_rounds
from dscache.run.explain import explain_plan
from dscache.run.verdicts import Why
from dscache.step import MapStep, Step
from dscache.step.sources.spans import Spans
from dscache.store import chunks, refreshes
from dscache.store.cache import Version
from dscache.store.writer import Writer


@dataclass(frozen=True)
class Outcome:
    """How a step came by its rows. `plan` has every call but the skipped ones, and `why` is set if any were made."""

    plan: Plan
    reused: int
    seconds_saved: float
    why: Why | None = None
    failures: tuple[Failure, ...] = ()


class Computation:
    """Makes the calls that a plan lacks, and stores them in the step's version or in `scratch`.

    Without `in_order`, the plans that it gets have only some of the calls that a plain loop would make.
    """

    def __init__(self, context: Context, scratch: Version | None = None, *, in_order: bool = True) -> None:
        step = context.step
        total = len(step.calls) if step.rows is None else step.rows
        self._limit = FailureLimit(step.options.max_failures, total, step.unit)
        self._context, self._progress, self._scratch, self._in_order = context, context.progress, scratch, in_order
        self._failures: list[Failure] = []
        self._goes_alone = False
        self._start: tuple[Plan, Why] | None = None  # The first plan that lacked calls, and why it did.

    @cached_property
    def _writer(self) -> Writer:
        context, version = self._context, self._scratch or self._context.version
        if not context.mode.replaces:
            return Writer(version)
        there = context.sync.look(version.key)
        return Writer(version, refreshes.begin(version, there.runs if there else ()))

    def run_and_report(self, plan: Plan) -> Plan | Extra:
        """`run`, with chunks uploaded meanwhile, and with a verdict if an error or an interrupt stops it."""
        context = self._context
        if self._start is None:
            self._start = plan, explain_plan(context, plan)
            context.create_version()
            self._progress.reused = plan.rows
            verdicts.record(context, verdicts.stopped_report(self._progress, self._start[1]))  # For after a kill.
        try:
            with context.sync.uploading(context.history.name), _blaming_the_loop(context):
                found = self.run(plan)
            if isinstance(found, Plan):
                self._refuse_total_failure(found)
        except BaseException as error:
            context.note(_crash_note(context, error))
            report = verdicts.stopped_report(self._progress, self._start[1], self.failures())
            verdicts.record(context, report)
            if not (context.step.options.library and is_dscaches_limit(error)):  # That is computed without dscache.
                verdicts.announce(context, report)
            raise
        return found

    def run(self, plan: Plan) -> Plan | Extra:
        """The plan with every call finished or skipped. If calls show it to be unsound, ask for a new one instead."""
        context, step = self._context, self._context.step
        try:
            if not isinstance(step, MapStep):
                return self._execute(step, plan, in_order=self._in_order)
            return self._run_rows(step, plan)
        except StateFound:
            self._start_over(0)
        except CannotPair as batch:
            assert isinstance(step, MapStep)
            single_rows.fall_back(context, step, batch, self._writer)
            known = plan.chunks + (written := self._writer.written())
            kept = paired_safely(known, context.version.row_check())
            if len(kept) < len(known):
                context.note("The rows that had been paired with outputs by position are dropped.")
            context.note(single_rows.ONE_AT_A_TIME, urgent=True)
            self._goes_alone = True
            self._start_over(sum(len(chunk.calls("length")) for chunk in written if chunk in kept))
        return PLAN_AGAIN

    def _run_rows(self, step: MapStep, plan: Plan) -> Plan:
        context = self._context
        if step.per_row:
            step = replace(step, alone=True) if self._goes_alone else single_rows.as_known(context, step, plan.chunks)
            context.note(single_rows.ONE_AT_A_TIME if step.alone else "", urgent=True)
        if not step.options.distinct or context.version.state():
            return self._execute(step, plan, in_order=self._in_order)
        wanted = None if self._in_order else Spans.joined([plan.finished(), plan.missing])
        return in_rounds(step, plan, wanted, lambda some: self._execute(step, some, in_order=False))

    def _execute(self, step: Step, plan: Plan, *, in_order: bool) -> Plan:
        context, done = self._context, self._progress.done
        job = Job(step, context.capture.recipe, self._writer, self._limit)
        execution = Execution(job, context.capture, context.attribution, plan, self, context.version.state())
        self._progress.reused = plan.rows - done
        try:
            return execution.run(suspect_state=context.history.had_state(), in_order=in_order)
        except BaseException:
            self._progress.done = done + execution.rows_kept()
            raise

    def _start_over(self, rows_kept: int) -> None:
        self._progress.done, self._progress.failed, self._failures = rows_kept, 0, []

    def outcome(self, finished: Plan) -> Outcome:
        """What was reused and what was paid for, given the final plan."""
        if self._start is None:
            return Outcome(finished, finished.rows, finished.seconds)
        context, (first, why) = self._context, self._start
        if context.capture.clock.zones or any(read.kind == clock.CLOCK for read in context.attribution.shared()):
            context.note(clock.NOTE)
        # A part of a generator that failed has yielded rows too, which `done` counts.
        reused = self._progress.reused if context.step.rows is None else finished.rows - self._progress.done
        saved = first.seconds if reused == first.rows else finished.seconds * reused / max(finished.rows, 1)
        return Outcome(finished, reused, saved, why, self.failures())

    def failures(self) -> tuple[Failure, ...]:
        """The skipped rows, in the order of the input."""
        splits = [view.split for view in self._context.step.source.views] or [None]
        return tuple(sorted(self._failures, key=lambda failure: (splits.index(failure.split), failure.row)))

    def _refuse_total_failure(self, finished: Plan) -> None:
        """Raise if skipping has left nothing of the step, or nothing of a split with more than a few rows."""
        failures, step = self.failures(), self._context.step
        if finished.is_empty:
            self._limit.refuse_all_failed(failures)
        for view in step.source.views:
            own = [failure for failure in failures if failure.split == view.split]
            if len(own) == step.called_rows(view) and len(own) >= EARLY_FAILURES:
                replace(self._limit, unit=f"row of {view.split}").refuse_all_failed(own)

    # What an `Execution` tells its listener.

    def received(self, receipt: Receipt) -> None:
        before = len(self._failures)
        self._failures += receipt.failures
        self._progress.advance(receipt.rows, len(receipt.failures))
        for note in receipt.notes:
            self._context.note(note, urgent=True)
        if before < EARLY_FAILURES <= len(self._failures) and not self._progress.done:
            self._context.note(self._limit.early_warning(self._failures), urgent=True)
        if receipt.failures:
            self._limit.check(self._failures)

    def found_state(self, names: list[str]) -> None:
        self._context.version.mark_stateful(names)
        self._context.note_state(names)

    def starts_over(self, reused: Plan) -> None:
        self._progress.reused = reused.rows


@contextmanager
def _blaming_the_loop(context: Context) -> Iterator[None]:
    """Warn of a client that a cell has awaited, and name it as the likely cause if a call then fails."""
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
    """Say where a step stopped, and how to go on."""
    place, version = place_of(error), context.version
    sentences = [f"Stopped by {type(error).__name__} at {place}." if place else f"Stopped by {type(error).__name__}."]
    if chunks.manifests(version) and not version.state():
        sentences.append("Finished calls are kept, so running it again resumes.")
        if isinstance(error, Exception):
            sentences.append("After a fix to the function, --reuse-previous (reuse_previous=True) keeps them too.")
    options = context.step.options
    if place and options.on_error == "raise" and not options.library and not isinstance(error, DscacheError):
        sentences.append('If the row is at fault, --on-error skip (on_error="skip") sets it aside.')
    return " ".join(sentences)
