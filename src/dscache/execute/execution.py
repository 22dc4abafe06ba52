"""Gets a plan's missing calls made, here or on workers. A function that keeps state runs in order, in one process."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Protocol

from dscache.errors import DscacheError
from dscache.execute.call import is_async
from dscache.execute.caller import Perform, performing
from dscache.execute.job import Job, Receipt
from dscache.execute.state_check import StateCheck, StateFound
from dscache.execute.workers.cluster import ClusterPool
from dscache.execute.workers.process_pool import ProcessPool
from dscache.execute.workers.schedule import schedule
from dscache.execute.workers.task import TaskRunner
from dscache.execute.workers.thread_pool import ThreadPool
from dscache.keys import Capture
from dscache.observe.attribution import ReadAttribution
from dscache.plan import Plan, adopt
from dscache.step.sources.spans import WINDOW, Spans

STRETCH_SECONDS = 0.004  # What it costs at most to start and encode a few calls on their own.


class Listener(Protocol):
    """What an `Execution` tells its caller while it runs."""

    def received(self, receipt: Receipt) -> None:
        """Take a receipt of finished calls. This is called often, and may raise to stop the step."""

    def found_state(self, names: list[str]) -> None:
        """Note that the function changes these captured names. No further chunk is committed before this returns."""

    def starts_over(self, reused: Plan) -> None:
        """Note that state was found midway, so only the earlier calls in `reused` are still reused."""


class Execution:
    """One attempt at a plan's missing calls. `reused` has the calls not made, and `total` the others' receipt."""

    def __init__(
        self, job: Job, capture: Capture, attribution: ReadAttribution, plan: Plan, listener: Listener, state: list[str]
    ) -> None:
        """Prepare the attempt. `state` has the captured names that the function is already known to change."""
        self.reused, self.total = plan, Receipt()
        self._job, self._step, self._capture, self._listener = job, job.step, capture, listener
        self._attribution = attribution
        self._state_check = StateCheck(capture, self._attribution, self._on_state)
        self._state_check.names = state
        # Whether calls have so far run in the order of a plain loop. The batches of `per_row` never do.
        self._in_order = not job.step.per_row

    def run(self, *, suspect_state: bool = False, in_order: bool = True) -> Plan:
        """Make the missing calls, and return the plan with them finished, except for rows that were skipped.

        Pass `in_order=False` if these are only some of the calls that a plain loop would make.
        """
        options, self._in_order = self._step.options, self._in_order and in_order
        self._capture.clear_caches()
        on_threads = isinstance(options.executor, ThreadPoolExecutor)
        if self._state_check.names or (on_threads and suspect_state) or not options.has_workers:
            self._here(self.reused.missing)
        elif on_threads:
            self._on_threads(options.executor)
        else:
            self._on_processes()
        modes = {shape[0] for chunk in self.total.chunks for shape in chunk.legend["shapes"].values()}
        if not self._state_check.names and (files := self._capture.state_in_files(returned_nothing=modes == {"none"})):
            self._listener.found_state(files)
        return adopt(self._step, self.reused, self.total.chunks)

    def rows_kept(self) -> int:
        """Count the rows committed before a stop, including those of workers that sent no last receipt."""
        if self._step.options.has_workers:
            with suppress(OSError):
                return adopt(self._step, self.reused, self._job.writer.written()).rows - self.reused.rows
        return self.total.rows

    def _on_state(self, names: list[str]) -> None:
        self._listener.found_state(names)
        if not self._in_order:
            raise DscacheError(
                f"The function changed {', '.join(names)} while its calls were not running in order, so their results "
                f"cannot be trusted. Create {', '.join(names)} anew and run the step again: it will then run whole and "
                f"in order. If that is only a memo, pass ignore={names!r}."
            )

    def _receive(self, receipt: Receipt) -> None:
        self.total.add(receipt)
        receipt.notes += self._job.pause.news()
        if receipt.chunks:
            self.total.chunks = self._job.writer.tidy(self.total.chunks)
        self._listener.received(receipt)

    def _here(self, missing: Spans) -> None:
        """Make calls in this process. Once one has changed state, no later call is reused."""
        options, first = self._step.options, 0
        rank = 0 if options.num_proc > 1 or options.executor is not None else None
        with performing(self._job, self._attribution, self._state_check, rank, self._receive) as perform:
            while first < len(missing):
                stop = self._end_of_stretch(missing, first)
                self._perform(perform, missing, first, stop)
                first, position = stop, int(missing.listed(stop - 1, stop)[0, 1])
                if self.reused.next_finished(position) is not None:
                    self._state_check.check()
                    if self._state_check.names:
                        missing, first = self._all_from(position), 0

    def _perform(self, perform: Perform, missing: Spans, first: int, stop: int) -> None:
        unit = self._step.calls_together(len(missing))
        for calls in missing.windows(first, stop, max(WINDOW // unit, 1) * unit):
            perform(calls)

    def _end_of_stretch(self, missing: Spans, first: int) -> int:
        """The missing call at which to check for state: the next after a reused one, while checks are cheap."""
        self._state_check.charge(STRETCH_SECONDS)
        reused = self.reused.next_finished(int(missing.listed(first, first + 1)[0, 0]))
        stop = len(missing) if reused is None else missing.count_before(reused)
        can_look = self._in_order and self._state_check.affordable and not is_async(self._step.function)
        if stop < len(missing) and not can_look:
            self._in_order = False
            return len(missing)
        return stop

    def _all_from(self, position: int) -> Spans:
        self.reused = self.reused.forget_from(position)
        self._listener.starts_over(self.reused)
        return self.reused.missing

    def _on_threads(self, executor: ThreadPoolExecutor) -> None:
        """Make calls on a thread pool, after one call alone has shown whether the function changes state."""
        missing, ranks = self.reused.missing, dict[int, int]()
        ahead = min(self._step.calls_together(len(missing)), len(missing))
        position = int(missing.listed(ahead - 1, ahead)[0, 1])
        runner = TaskRunner(self._job, self._attribution, self._state_check)
        for calls in (Spans.of(missing.listed(0, ahead)), missing.from_position(position)):
            try:
                with ThreadPool(executor, runner, ranks, self._listener.received) as pool:
                    schedule(pool, self._step, calls, self._receive)
            finally:
                self._state_check.check()
            if self._state_check.names:
                return self._here(self._all_from(position))
            self._in_order = False
        return None

    def _on_processes(self) -> None:
        """Make calls on other processes. Raises `StateFound` if one changes its copy of a captured value."""
        job, options, missing = self._job, self._step.options, self.reused.missing
        try:
            with (
                job.pause.shared() if options.retries else nullcontext(),
                ProcessPool(job, self._capture, len(missing))
                if options.executor is None
                else ClusterPool(job, self._receive) as pool,
            ):
                schedule(pool, self._step, missing, self._receive)
        except StateFound as found:
            self._on_state(list(found.args))
            raise
