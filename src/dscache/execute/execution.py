"""Getting the missing calls done, here or on workers, without ever mixing them up with changes of state."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

from dscache.errors import DscacheError
from dscache.execute import workers
from dscache.execute.call import is_async
from dscache.execute.caller import Perform, performing
from dscache.execute.job import Job, Receipt
from dscache.execute.state import StateFound, Watch
from dscache.keys import Capture
from dscache.observe.attribution import ReadCredit
from dscache.plan import Plan, adopt
from dscache.step.sources.spans import WINDOW, Spans

STRETCH_SECONDS = 0.004  # What it costs at most to start and encode a few calls on their own.


class Listener(Protocol):
    def received(self, receipt: Receipt) -> None:
        """Called often. It may raise to stop the step."""

    def found_state(self, names: list[str]) -> None:
        """Called before any more chunks are committed."""

    def starts_over(self, reused: Plan) -> None:
        """Called when state is found midway: only these calls, which lie before it, are still reused."""


class Execution:
    """After `run`, `reused` has the calls that were not made, and `total` what came of the others."""

    def __init__(
        self, job: Job, capture: Capture, credit: ReadCredit, plan: Plan, listener: Listener, state: list[str]
    ) -> None:
        """`state` has the names that the function is known to change."""
        self.reused, self.total = plan, Receipt()
        self._job, self._step, self._capture, self._listener = job, job.step, capture, listener
        self._credit = credit
        self._watch = Watch(capture, self._credit, self._on_state)
        self._watch.names = state
        # Gathered batches are never in order. Otherwise: no call has run ahead of one that is missing or reused.
        self._in_order = not job.step.per_row

    def run(self, *, suspect_state: bool = False, in_order: bool = True) -> Plan:
        """The plan with its missing calls finished, but for those that were skipped.

        Without `in_order`, these calls are only some of those that a plain loop would make.
        """
        options, self._in_order = self._step.options, self._in_order and in_order
        self._capture.clear_caches()
        on_threads = isinstance(options.executor, ThreadPoolExecutor)
        if self._watch.names or (on_threads and suspect_state) or not options.has_workers:
            self._here(self.reused.missing)
        elif on_threads:
            self._on_threads(options.executor)
        else:
            self._on_processes()
        modes = {shape[0] for chunk in self.total.chunks for shape in chunk.legend["shapes"].values()}
        if self._capture.writes_to_open_file and not self._watch.names and modes == {"none"}:
            self._listener.found_state(["the file that it holds open"])  # Writing it is all that the step is for.
        return adopt(self._step, self.reused, self.total.chunks)

    def rows_kept(self) -> int:
        """After a stop. Workers commit on their way out, with nobody left to take their receipts."""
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
        """Reused calls changed nothing, so those before the first change are exact. All after it must run again."""
        options, first = self._step.options, 0
        rank = 0 if options.num_proc > 1 or options.executor is not None else None
        with performing(self._job, self._credit, self._watch, rank, self._receive) as perform:
            while first < len(missing):
                stop = self._end_of_stretch(missing, first)
                self._perform(perform, missing, first, stop)
                first, position = stop, int(missing.listed(stop - 1, stop)[0, 1])
                if self.reused.next_finished(position) is not None:
                    self._watch.check()
                    if self._watch.names:
                        missing, first = self._all_from(position), 0

    def _perform(self, perform: Perform, missing: Spans, first: int, stop: int) -> None:
        unit = workers.calls_together(self._step, len(missing))
        for calls in missing.windows(first, stop, max(WINDOW // unit, 1) * unit):
            perform(calls)

    def _end_of_stretch(self, missing: Spans, first: int) -> int:
        """Where to stop and look for state: before the next reused call, for as long as looking is cheap."""
        self._watch.charge(STRETCH_SECONDS)
        reused = self.reused.next_finished(int(missing.listed(first, first + 1)[0, 0]))
        stop = len(missing) if reused is None else missing.count_before(reused)
        can_look = self._in_order and self._watch.affordable and not is_async(self._step.function)
        if stop < len(missing) and not can_look:
            self._in_order = False
            return len(missing)
        return stop

    def _all_from(self, position: int) -> Spans:
        self.reused = self.reused.forget_from(position)
        self._listener.starts_over(self.reused)
        return self.reused.missing

    def _on_threads(self, executor: ThreadPoolExecutor) -> None:
        """Threads share the live function, so one call goes ahead to see whether it changes anything."""
        missing, ranks = self.reused.missing, dict[int, int]()
        ahead = min(workers.calls_together(self._step, len(missing)), len(missing))
        position = int(missing.listed(ahead - 1, ahead)[0, 1])
        runner = workers.Runner(self._job, self._credit, self._watch)
        for calls in (Spans.of(missing.listed(0, ahead)), missing.from_position(position)):
            try:
                with workers.Threads(executor, runner, ranks, self._listener.received) as pool:
                    workers.schedule(pool, self._step, calls, self._receive)
            finally:
                self._watch.check()
            if self._watch.names:
                return self._here(self._all_from(position))
            self._in_order = False
        return None

    def _on_processes(self) -> None:
        """Raises `StateFound` if a worker's calls change their copy of the function's values. Ours are untouched."""
        try:
            with workers.start(self._job, self._capture, len(self.reused.missing), self._receive) as pool:
                workers.schedule(pool, self._step, self.reused.missing, self._receive)
        except StateFound as found:
            self._on_state(list(found.args))
            raise
