"""Getting the missing calls done, here or on workers, without ever mixing them up with changes of state."""

from __future__ import annotations

from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dscache.engine import workers
from dscache.engine.calls import is_async
from dscache.engine.job import Desk, Job, Receipt, StateFound, Watch
from dscache.engine.merge import merge_small
from dscache.engine.plan import Plan
from dscache.errors import DscacheError
from dscache.keys import Capture
from dscache.progress import Progress

STRETCH_SECONDS = 0.004  # What it costs at most to start and settle a few calls on their own.


def state_note(names: list[str]) -> str:
    return (
        f"The function changes {', '.join(names)}, so its calls depend on each other: this step always runs whole, in "
        f"order and in one process. If that is only a memo, ignore={names!r} restores caching."
    )


class Computation:
    def __init__(self, job: Job, capture: Capture, plan: Plan, progress: Progress) -> None:
        self.job, self.plan, self.finished, self.total = job, plan, plan, Receipt()
        self._capture, self._progress = capture, progress
        self._ledger = job.work.ledger(capture)
        self.watch = Watch(capture, self._ledger, self._on_state)
        self.watch.names = job.version.state()
        self._in_order = True  # No call has run ahead of one that is missing or reused.

    def run(self, *, had_state: bool) -> None:
        """Afterwards `finished` has every call but those that were skipped, and `plan` the reused ones."""
        options = self.job.work.options
        self._capture.clear_caches()
        on_threads = isinstance(options.executor, ThreadPoolExecutor)
        if self.watch.names or (on_threads and had_state) or not (options.num_proc or options.executor is not None):
            self._here(self.plan.missing)
        elif on_threads:
            self._on_threads(options.executor)
        else:
            self._on_processes()
        self.finished = self.job.work.adopt(self.plan, self.total.chunks)
        returned = (shape[0] for chunk in self.total.chunks for shape in chunk.legend["shapes"].values())
        if self._capture.writes_to_open_file and not self.watch.names and set(returned) == {"none"}:
            self.job.version.mark_stateful(["the file that it holds open"])  # Writing it is all that the step is for.

    def _on_state(self, names: list[str]) -> None:
        self.job.version.mark_stateful(names)
        self._progress.note(state_note(names), urgent=True)
        if not self._in_order:
            raise DscacheError(
                f"The function changed {', '.join(names)} while its calls were not running in order, so their results "
                f"cannot be trusted. Create {', '.join(names)} anew and run the step again: it will then run whole and "
                f"in order. If that is only a memo, pass ignore={names!r}."
            )

    def _receive(self, receipt: Receipt) -> None:
        self.total.rows += receipt.rows
        self.total.failures += receipt.failures
        if receipt.chunks:
            self.total.chunks = merge_small(self.job.version, self.total.chunks + receipt.chunks)
        self._progress.advance(receipt.rows, len(receipt.failures))

    def _here(self, missing: np.ndarray) -> None:
        """Reused calls changed nothing, so those before the first change are exact. All after it must run again."""
        work = self.job.work
        rank = 0 if work.options.num_proc > 1 or work.options.executor is not None else None
        desk = Desk(self.job, self._ledger, self.watch, rank, lambda desk: self._receive(desk.take_receipt()))
        try:
            with desk:
                while len(missing):
                    count = self._next_stretch(missing)
                    work.perform(missing[:count], desk)
                    stop, missing = int(missing[count - 1, 1]), missing[count:]
                    if len(self.plan.done) and self.plan.done["start"][-1] >= stop:
                        self.watch.check(always=True)
                        missing = self._after(stop, missing)
        finally:
            self._receive(desk.take_receipt())

    def _next_stretch(self, missing: np.ndarray) -> int:
        """How many calls to run before looking for state: up to the next reused one, while looking is cheap."""
        self.watch.charge(STRETCH_SECONDS)
        starts = self.plan.done["start"]
        following = bisect_left(starts, missing[0, 0])
        count = len(missing) if following == len(starts) else bisect_left(missing[:, 0], starts[following])
        if count < len(missing) and (not self.watch.affordable or is_async(self.job.work.function)):
            self._in_order = False
            return len(missing)
        return count

    def _after(self, position: int, missing: np.ndarray) -> np.ndarray:
        if not self.watch.names:
            return missing
        self.plan = self.plan.forget_from(position)
        self._progress.reused = self.job.work.count(self.plan.done)
        return self.plan.missing

    def _on_threads(self, executor: ThreadPoolExecutor) -> None:
        """Threads share the live function, so one call goes ahead to see whether it changes anything."""
        missing, idle = self.plan.missing, Watch(self._capture, self._ledger, self._on_state)
        idle.paused, ranks = True, dict[int, int]()
        for spans in (missing[:1], missing[1:]):
            try:
                with workers.Threads(executor, self.job, self._ledger, idle, ranks) as pool:
                    workers.schedule(pool, self.job, spans, self._receive)
            finally:
                self.watch.check(always=True)
            if self.watch.names:
                return self._here(self._after(int(missing[0, 1]), missing[1:]))
            self._in_order = False
        return None

    def _on_processes(self) -> None:
        """Workers change only their own copies, so after that the step can start over here."""
        try:
            with workers.start(self.job, self._capture, len(self.plan.missing)) as pool:
                workers.schedule(pool, self.job, self.plan.missing, self._receive)
        except StateFound as found:
            self.watch.names = list(found.args)
            self._on_state(self.watch.names)
            self.plan, self.total = self.job.work.plan([]), Receipt()
            self._progress.reused = self._progress.done = self._progress.failed = 0
            self._here(self.plan.missing)
