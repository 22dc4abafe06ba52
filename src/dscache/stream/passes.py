"""One pass over a cached stream: it reads a window of input ahead, looks its calls up, and makes the missing ones.

`datasets` still runs the stream. It asks `Pass.serve` for each result in place of the user's function.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

from datasets import IterableDataset

from dscache import progress, scope
from dscache.code.secrets import error_text
from dscache.display.report import STOPPED, Failure, Report
from dscache.errors import CacheMiss, DryRunStop, DscacheError, UnhashableError, with_place
from dscache.execute.retries import PausedTooLong
from dscache.failures import FailureLimit
from dscache.muting import unobserved
from dscache.options import DRY_RUN
from dscache.progress import Progress, Run
from dscache.run import modes, verdicts
from dscache.run.context import describe, new_progress
from dscache.store import cleanup, leases
from dscache.store.cache import Cache
from dscache.stream import batches, randomness, verdict
from dscache.stream.calls import Call, Caller, Result
from dscache.stream.step import StreamStep
from dscache.stream.stored import StoredCalls
from dscache.stream.windows import Windows
from dscache.tables import hf

READ_SECONDS = 0.03  # The longest that a window waits for its input.
MOST_ROWS = 4096  # In a window, unless one batch has more.
_open: weakref.WeakSet[Pass] = weakref.WeakSet()


def cached_stream(stream: IterableDataset, step: StreamStep) -> IterableDataset:
    """The stream that `map` or `filter` would give, with each pass served from the cache."""
    options = step.options
    if options.mode == DRY_RUN:
        _dry_run(step)
    names = ["with_indices", "input_columns", "batched", "batch_size"]
    names += [] if step.is_filter else ["drop_last_batch", "remove_columns", "features"]
    given = {name: list(it) if type(it := getattr(options, name)) is tuple else it for name in names}
    with scope.in_step():  # So that this call is not rerouted.
        result = (stream.filter if step.is_filter else stream.map)(
            step.function, **given, fn_kwargs=dict(options.fn_kwargs)
        )
    return hf.served_by(result, partial(Pass, step))


def explain_stream(step: StreamStep) -> Report:
    """Say what the cache has for a stream's step, and why its key has changed. No row is read."""
    cache, mode = Cache.open(step.options.cache_dir), modes.explaining(modes.MODES[step.options.mode])
    with cache.keeping_digests(read_only=True):
        context = describe(step, mode, cache, new_progress(step))
        return verdict.forecast(context, None if context.state() else StoredCalls(context, step))


def _dry_run(step: StreamStep) -> None:
    """Show a step's forecast, and stop the cell if the cache has nothing for it."""
    report = explain_stream(step)
    with Progress(report.name) as shown:
        shown.finish(Run(report), keep=False)
    if report.status == "miss":
        raise DryRunStop


class Pass:
    """Serves one iteration of a stream's step. Entering it takes the key, and leaving it gives the verdict."""

    def __init__(self, step: StreamStep, on_tables: bool) -> None:
        cell_mode = scope.cell and not scope.inside_step.get() and scope.cell.flags.get("mode")
        if cell_mode and not modes.MODES[cell_mode].calls:  # That promise also covers streams from earlier cells.
            step = step.with_options(mode=cell_mode)  # type: ignore[assignment]
        self._step, self._options, self._on_tables = step, step.options, on_tables
        self._caller, self._queue = Caller(step, on_tables=on_tables), deque[Call]()
        self._failures: list[Failure] = []
        self._limit = FailureLimit(step.options.max_failures, None)
        self._stack, self._pid, self._rows = ExitStack(), os.getpid(), 0
        self._is_plain = not (self._caller.is_async or step.options.retries or step.options.on_error == "skip")
        self.drops_rows = step.options.on_error == "skip" and not step.is_filter

    def __enter__(self) -> Pass:
        with unobserved(), ExitStack() as stack:
            step, cache = self._step, Cache.open(self._options.cache_dir)
            _prepare_process()
            for other in list(_open):
                other.commit()
            self._progress = stack.enter_context(new_progress(step))
            self._progress.total = None
            stack.enter_context(leases.during_step(cache))
            mode, context, refusal = modes.MODES[self._options.mode], None, ""
            with cache.keeping_digests():
                try:
                    context = describe(step, mode, cache, self._progress)
                except UnhashableError as error:
                    refusal = f"The function cannot be keyed, so it is not cached. {error}"
                self._windows = Windows(step, mode, context, self._caller, self._progress, stack)
            if refusal:
                self._windows.stop_caching(refusal)
            self._stack = stack.pop_all()
        _open.add(self)
        return self

    def commit(self) -> None:
        """Store the calls made so far, so that a pass that starts while this one waits can reuse them."""
        if self._pid == os.getpid() and self._windows.recording:
            self._windows.recording.commit()

    # Reading ahead.

    def read_ahead(self, inputs: Iterator[tuple[Any, dict[str, Any], Any, int]]) -> Iterator[Any]:
        """Yield the first item of each input, after queueing the calls of a window of them for `serve`.

        Windows start with one call and double. They stay at one if the stream and its consumer both draw random
        numbers, since reading ahead would change who gets which.
        """
        windows, clock = self._windows, time.perf_counter
        least = self._options.max_concurrency if self._caller.is_async else 1
        count, after, shares_generator = least, None, False
        while windows.is_caching or not self._is_plain:
            items, calls, error = [], [], None
            before, deadline = randomness.generator_states(), clock() + READ_SECONDS
            try:
                for item, given, indices, rows in inputs:
                    items.append(item)
                    calls.append(Call(given, indices, rows))
                    if len(calls) >= count or (clock() > deadline and len(calls) >= least):
                        break
            except Exception as caught:  # It is raised when the consumer gets there.
                error = caught
            consumer_drew, after = after and randomness.has_drawn(after, before), randomness.generator_states()
            shares_generator = shares_generator or bool(consumer_drew and randomness.has_drawn(before, after))
            windows.look_up(calls)
            self._queue.extend(calls)
            yield from items
            if error:
                raise error
            if not calls:
                return
            most = min(MOST_ROWS, windows.most_calls * (1 if self._step.per_row else calls[0].rows)) // calls[0].rows
            count = least if shares_generator or not windows.is_caching else max(min(2 * len(calls), most), least)
        yield from (item[0] for item in inputs)

    # Serving.

    def serve(self, *arguments: Any) -> Any:
        """Return what the function would for these arguments. A filter's mask comes as a column."""
        __tracebackhide__ = True
        windows = self._windows
        if self._queue:
            call = self._queue[0]
        elif self._on_tables and (windows.is_caching or not self._is_plain):
            tables, indices = (arguments[:-1], arguments[-1]) if self._options.with_indices else (arguments, None)
            self._queue.append(call := Call(dict(zip(map(str, range(len(tables))), tables)), indices, len(tables[0])))
            windows.look_up([call])
        else:
            return self._serve_uncached(arguments)
        if windows.is_caching and (
            time.perf_counter() > windows.guard.next_time or self._rows >= windows.guard.next_row
        ):
            windows.check_between_rows(self._queue, self._rows)
        if call.result is None and call.error is None:
            if call.record is None:
                windows.complete(self._queue, self._rows)
            else:
                windows.count_reused(call)
        self._queue.popleft()
        output, _, is_row, edits = self._after_error(call) if call.error else call.outcome()
        self._rows += call.rows
        if self._on_tables:
            return output
        if self._step.is_filter:
            return {**edits, hf.MASK: output} if edits else {hf.MASK: output}
        if edits and type(output) is dict:
            output = {**{name: it for name, it in edits.items() if name not in self._options.remove_columns}, **output}
        if not is_row:
            return output
        arguments[0].clear()  # `remove_columns` applies to a returned row too, if it is the very one that was given.
        arguments[0].update(output)
        return arguments[0]

    def _serve_uncached(self, arguments: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        self._windows.before_calls(self._rows)
        rows, first = 1, arguments[0]
        if self._options.batched:
            rows = len(
                next(iter(first.values()), ()) if type(first) is dict and not self._options.input_columns else first
            )
        output = self._caller.directly(*arguments)
        self._rows += rows
        self._progress.advance(rows)
        return {hf.MASK: output} if self._step.is_filter and not self._on_tables else output

    def _after_error(self, call: Call) -> Result:
        """Raise the error of a call, or under `on_error="skip"` give a result without the rows that fail."""
        __tracebackhide__ = True
        assert call.error
        if self._options.on_error == "raise" or isinstance(call.error, PausedTooLong):
            last = self._rows + call.rows - 1
            raise with_place(call.error, f"row {self._rows} to row {last}" if call.rows > 1 else f"row {last}")
        if self._options.batched:
            pieces = list(self._without_failures(call, self._rows))
            return batches.join(pieces, self._options.row_index, is_filter=self._step.is_filter)
        self._fail(call.error, self._rows)
        return Result(False if self._step.is_filter else {hf.DROPPED: True})

    def _without_failures(self, call: Call, first: int) -> Iterator[Call]:
        """Halve a failed batch until each part has a result or is one failing row, and yield those parts."""
        if call.error and call.rows > 1:
            for places in (range(call.rows // 2), range(call.rows // 2, call.rows)):
                half = batches.select(call, places)
                self._windows.look_up([half])
                self._windows.complete(deque([half]), self._rows)
                yield from self._without_failures(half, first + places[0])
        else:
            if call.error:
                self._fail(call.error, first)
            yield call

    def _fail(self, error: Exception, row: int) -> None:
        self._failures.append(Failure(row, error_text(error), self._step.split))
        self._progress.advance(failed=1)
        self._limit.check(self._failures)

    # Ending.

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        """Commit the calls and give the verdict, whether the stream ended, failed or was abandoned."""
        if self not in _open or self._pid != os.getpid():  # A forked child only holds a copy of its parent's pass.
            return
        _open.discard(self)
        windows, context, problem = self._windows, self._windows.context, None
        if kind is None and self._failures:
            try:
                replace(self._limit, total=self._rows).check(self._failures)
                self._limit.refuse_all_failed(self._failures if len(self._failures) == self._rows else ())
            except DscacheError as found:
                error = problem = found
        is_stopped = error is not None and not isinstance(error, GeneratorExit)
        with unobserved(), self._stack:
            windows.finish(self._rows)
            if isinstance(error, DryRunStop | CacheMiss) and not self._progress.done:
                return
            report = self._report(error if is_stopped else None)
            if context is None:
                self._progress.finish(Run(report))
            elif self._rows or windows.why:
                with suppress(OSError):
                    context.create_version()
                    verdicts.record(context, report, None if is_stopped else [], rows=self._rows)
                context.sync.send_record(context.history.name)
                verdicts.announce(context, report)
        if context and self._progress.done and (cap := cleanup.configured_cap()) is not None:
            cleanup.apply_cap(context.version.cache, cap)
        if problem:
            raise problem

    def _report(self, error: BaseException | None) -> Report:
        windows, shown = self._windows, self._progress
        if self._caller.refusal:
            shown.note(self._caller.refusal)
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
            open_pass.__exit__(GeneratorExit, GeneratorExit())
