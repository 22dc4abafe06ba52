"""One pass over a cached stream, from taking its key to giving its verdict."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.util import Finalize

from dscache import progress, scope
from dscache.display.report import STOPPED, Failure, Report
from dscache.display.secrets import error_text
from dscache.errors import CacheMiss, DryRunStop, DscacheError, UnhashableError
from dscache.execute.interrupts import Interrupts
from dscache.failures import FailureLimit
from dscache.muting import unobserved
from dscache.progress import Run
from dscache.run import modes, verdicts
from dscache.run.context import describe, new_progress
from dscache.store import cleanup, leases
from dscache.store.cache import Cache
from dscache.stream import locking, verdict
from dscache.stream.calls import Caller
from dscache.stream.step import StreamStep
from dscache.stream.windows import Windows

_open: list[Pass] = []


class Pass:
    """One iteration of a stream's step. `shuffle` reads several shards at once, and their readers share one pass."""

    windows: Windows

    @classmethod
    def joined(cls, step: StreamStep, shard: tuple[int, ...], interrupts: Interrupts, *, on_tables: bool) -> Pass:
        """The pass for a new reader: that of the other shards which a pool of threads is reading, or a new one."""
        pool = threading.current_thread().name.rpartition("_")[0] if shard else ""
        for other in _open:
            if pool and other._origin == (id(step), pool, os.getpid()) and shard not in other._shards:
                break
        else:
            other = cls(step, pool, interrupts, on_tables=on_tables)
        other._shards.add(shard)
        other._readers += 1
        return other

    def __init__(self, step: StreamStep, pool: str, interrupts: Interrupts, *, on_tables: bool) -> None:
        self._origin, self._pid = (id(step), pool, os.getpid()), os.getpid()
        cell_mode = scope.cell and not scope.inside_step.get() and scope.cell.flags.get("mode")
        if cell_mode and not modes.MODES[cell_mode].calls:  # That promise also covers streams from earlier cells.
            step = step.with_options(mode=cell_mode)
        self.caller, self.rows, self._split = Caller(step, on_tables=on_tables), 0, step.split
        self._shards: set[tuple[int, ...]] = set()
        self._readers, self._is_abandoned, self._has_ended = 0, False, False
        self._error: BaseException | None = None
        self._failures: list[Failure] = []
        self._limit = FailureLimit(step.options.max_failures, None)
        _prepare_process()
        for other in _open:  # This pass can reuse the calls of those that are waiting for their consumers.
            if other._pid == self._pid and other.windows.recording:
                other.windows.recording.commit()
        with unobserved(), ExitStack() as stack:
            cache, mode, context, refusal = Cache.open(step.options.cache_dir), modes.MODES[step.options.mode], None, ""
            self.progress = stack.enter_context(new_progress(step))
            self.progress.total, self.progress.is_lazy = None, True
            stack.enter_context(leases.during_step(cache))
            with cache.keeping_digests(), interrupts.allowed():
                try:
                    context = describe(step, mode, cache, self.progress)
                except UnhashableError as error:
                    refusal = f"The function cannot be keyed, so it is not cached. {error}"
                self.windows = Windows(step, mode, context, self.caller, self.progress, stack)
            if refusal:
                self.windows.stop_caching(refusal)
            self._stack = stack.pop_all()
        _open.append(self)

    @property
    def is_open_here(self) -> bool:
        """Whether the pass is still running, and in this process. A forked child only holds a copy of its parent's."""
        return not self._has_ended and self._pid == os.getpid()

    def fail(self, error: Exception, row: int) -> None:
        """Count a row that is skipped. Raises if that is one more than `max_failures` allows."""
        self._failures.append(Failure(row, error_text(error), self._split))
        self.progress.advance(failed=1)
        self._limit.check(self._failures)

    def leave(self, error: BaseException | None, *, for_all: bool = False) -> None:
        """End a reader's part: its stream has ended, failed or was abandoned. The last reader ends the pass."""
        if not self.is_open_here:
            return
        with locking.lock:
            self._readers -= 1
            if isinstance(error, GeneratorExit):
                self._is_abandoned = True
            else:
                self._error = self._error or error
            if (for_all or not self._readers) and not self._has_ended:
                self._has_ended = True
                _open.remove(self)
                self._end()

    def _end(self) -> None:
        """Commit the calls and give the verdict."""
        windows, context, error, problem = self.windows, self.windows.context, self._error, None
        if self._failures and not (error or self._is_abandoned):
            try:
                replace(self._limit, total=self.rows).check(self._failures)
                self._limit.refuse_all_failed(self._failures if len(self._failures) == self.rows else ())
            except DscacheError as found:
                error = problem = found
        with unobserved(), self._stack:
            windows.finish(self.rows)
            if isinstance(error, DryRunStop | CacheMiss) and not self.progress.done:
                return
            report = self._report(error)
            if context is None:
                self.progress.finish(Run(report))
            elif self.rows or windows.why:
                with suppress(OSError):
                    context.create_version()
                    verdicts.record(context, report, None if error else [], rows=self.rows)
                context.sync.send_record(context.history.name)
                verdicts.announce(context, report, size=windows.recording.size if windows.recording else 0)
        if context and self.progress.done and (cap := cleanup.configured_cap()) is not None:
            cleanup.apply_cap(context.version.cache, cap)
        if problem:
            raise problem

    def _report(self, error: BaseException | None) -> Report:
        windows, shown = self.windows, self.progress
        if self.caller.refusal:
            shown.note(self.caller.refusal)
        if error:
            shown.note(f"Stopped by {type(error).__name__}.{' Finished calls are kept.' * windows.is_caching}")
        if windows.why is None:
            return verdicts.hit_report(shown, shown.reused, windows.seconds_saved)
        report = verdicts.work_report(shown, windows.why, shown.reused, shown.done, windows.seconds_saved)
        if not windows.is_caching:
            report = replace(report, reason=verdict.NOT_CACHED)
        report = replace(report, failures=tuple(self._failures), seconds=windows.seconds or report.seconds)
        return replace(report, action=STOPPED) if error else report


_prepared: set[int] = set()


def _prepare_process() -> None:
    """Have open passes end with the process. A DataLoader's worker also leaves the notebook's displays alone."""
    if os.getpid() in _prepared:
        return
    _prepared.add(os.getpid())
    atexit.register(_end_open_passes)
    Finalize(None, _end_open_passes, exitpriority=0)  # A worker process exits without `atexit`.
    if (data := sys.modules.get("torch.utils.data")) and data.get_worker_info():
        progress.new_display = progress.VerdictOnly
        progress.watchers.clear()


def _end_open_passes() -> None:
    for open_pass in list(_open):
        with suppress(RuntimeError):  # No thread can start to upload once the interpreter is shutting down.
            open_pass.leave(GeneratorExit(), for_all=True)
