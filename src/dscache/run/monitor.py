"""Having calls run, and following them."""

from __future__ import annotations

from dataclasses import replace

from dscache.display.report import Failure
from dscache.execute.execution import Execution
from dscache.execute.job import Job, Receipt
from dscache.execute.per_row import CannotPair
from dscache.execute.state_check import StateFound
from dscache.failures import EARLY_FAILURES, FailureLimit
from dscache.plan import Plan, match
from dscache.run import single_rows
from dscache.run.context import Context
from dscache.run.distinct import in_rounds
from dscache.run.planning import state_note
from dscache.run.stored import serving
from dscache.step import MapStep, Step
from dscache.step.sources.spans import Spans
from dscache.store.writer import Writer


class Monitor:
    """Follows running calls: it shows their progress, stores their state, and stops them if too many fail."""

    def __init__(self, context: Context) -> None:
        step = context.step
        unit, total = ("part", len(step.calls)) if step.rows is None else ("row", step.rows)
        self.limit = FailureLimit(step.options.max_failures, total, unit)
        self._context, self._progress, self._failures = context, context.progress, list[Failure]()

    def execute(self, plan: Plan, writer: Writer, *, in_order: bool = True) -> Plan:
        """The plan with every call finished, but for those that were skipped.

        Without `in_order`, the plan has only some of the step's calls.
        """
        step, version = self._context.step, self._context.version
        wanted = None if in_order else Spans.joined([plan.finished(), plan.missing])
        if not (isinstance(step, MapStep) and step.per_row):
            return self._execute_all(step, plan, writer, wanted)
        try:
            return self._execute_all(single_rows.as_known(self._context, step, plan.chunks), plan, writer, wanted)
        except CannotPair as batch:
            single_rows.fall_back(self._context, step, batch, writer)
        written = [chunk for chunk in writer.written() if chunk not in plan.chunks]
        usable = serving(self._context, plan.chunks + written, 0, version.row_check())
        if len(usable) < len(plan.chunks + written):
            self._context.note("The rows that had been paired with outputs by position are dropped.")
        plan = match(step, usable, wanted)
        self._progress.done, self._progress.failed, self._failures = plan.rows_from(written), 0, []
        self._reuses(plan)
        return self._execute_all(replace(step, alone=True), plan, writer, wanted)

    def _execute_all(self, step: Step, plan: Plan, writer: Writer, wanted: Spans | None) -> Plan:
        if isinstance(step, MapStep) and step.alone:
            self._context.note(single_rows.ONE_AT_A_TIME, urgent=True)
        if not len(plan.missing):
            return plan
        if isinstance(step, MapStep) and step.options.distinct and not self._context.version.state():
            return in_rounds(step, plan, wanted, lambda some: self._execute(step, some, writer, in_order=False))
        return self._execute(step, plan, writer, in_order=wanted is None)

    def _execute(self, step: Step, plan: Plan, writer: Writer, *, in_order: bool) -> Plan:
        context, done = self._context, self._progress.done
        job = Job(step, context.capture.recipe, writer, self.limit)
        execution = Execution(job, context.capture, context.credit, plan, self, context.version.state())
        self._reuses(plan)
        try:
            return execution.run(suspect_state=context.past.had_state(), in_order=in_order)
        except StateFound:
            self.starts_over(plan := match(step, []))
            return self._execute(step, plan, writer, in_order=in_order)
        except BaseException:
            self._progress.done = done + execution.rows_kept()
            raise

    def _reuses(self, plan: Plan) -> None:
        self._progress.reused = plan.rows - self._progress.done

    def failures(self) -> tuple[Failure, ...]:
        splits = [view.split for view in getattr(self._context.step.source, "views", ())] or [None]
        return tuple(sorted(self._failures, key=lambda failure: (splits.index(failure.split), failure.row)))

    def refuse_total_failure(self, finished: Plan) -> None:
        """Raise if skipping has left nothing of the step, or nothing of a split with more than a few rows."""
        failures = self.failures()
        if finished.is_empty:
            self.limit.refuse_all_failed(failures)
        if isinstance(step := self._context.step, MapStep):
            for view in step.source.views:
                own = [failure for failure in failures if failure.split == view.split]
                if len(own) == step.called_rows(view) and len(own) >= EARLY_FAILURES:
                    replace(self.limit, unit=f"row of {view.split}").refuse_all_failed(own)

    def computed(self, finished: Plan) -> int:
        """How many of the finished rows this run has paid for."""
        if self._context.step.rows is None:  # A part that failed has yielded rows too.
            return finished.rows - self._progress.reused
        return self._progress.done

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
        self._context.note(state_note(self._context, names), urgent=True)

    def starts_over(self, reused: Plan) -> None:
        self._progress.reused = reused.rows
        if reused.missing.rows == self._context.step.calls.rows:
            self._progress.done, self._progress.failed, self._failures = 0, 0, []
