"""Serves one iterator of a cached stream: it reads a window of input ahead, and hands on each call's result.

`datasets` still runs the stream. It asks `Reader.serve` for each result in place of the user's function.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from dscache.errors import with_place
from dscache.execute.call import rare_collections
from dscache.execute.interrupts import signal_main_thread, unwinding_on_signals
from dscache.execute.retries import PausedTooLong
from dscache.stream import batches, locking, randomness
from dscache.stream.calls import Call, Result
from dscache.stream.passes import Pass
from dscache.stream.step import StreamStep
from dscache.stream.windows import Queue
from dscache.tables import hf

READ_SECONDS = 0.06  # The longest that a window waits for its input.
COMPARED_WINDOWS = 8  # Around this many, the global random generators are compared.
RESEND_SECONDS = 0.05
MOST_ROWS = 4096  # In a window, unless one batch has more.


class Reader:
    """One iterator of a stream's step. From `start` to `close`, it is part of a pass."""

    def __init__(self, step: StreamStep, on_tables: bool, shard: tuple[int, ...]) -> None:
        self._step, self._options, self._on_tables, self._shard = step, step.options, on_tables, shard
        self._queue, self._rows, self._lock = Queue(), 0, locking.lock
        self._is_open, self._calls_read = False, 0
        self.drops_rows = step.options.on_error == "skip" and not step.is_filter

    def start(self) -> None:
        """Join or begin a pass. `close` must follow, even if this raises."""
        with self._lock, locking.undisturbed() as interrupts:
            self._pass = Pass.joined(self._step, self._shard, interrupts, on_tables=self._on_tables)
            self._is_open = True
        self._windows, self._caller = self._pass.windows, self._pass.caller
        self._is_plain = not (self._caller.is_async or self._options.retries or self._options.on_error == "skip")

    def close(self, error: BaseException | None) -> None:
        """Leave the pass, after the `error` that has stopped this iterator if any. A second call does nothing."""
        if self._is_open and self._pass.is_open_here:
            with self._lock, locking.undisturbed():
                self._is_open = False
                self._pass.leave(error)

    def interrupt_again(self) -> None:
        """Repeat a Ctrl-C that came while a dropped iterator was being closed, where Python ignores exceptions."""
        threading.Timer(RESEND_SECONDS, signal_main_thread, [signal.SIGINT]).start()

    # Reading ahead.

    def read_ahead(self, inputs: Iterator[tuple[Any, dict[str, Any], Any, int]]) -> Iterator[Any]:
        """Yield the first item of each input, after queueing the calls of a window of them for `serve`.

        Windows start with one call and double. They stay at one if the stream and its consumer both draw random
        numbers, since reading ahead would change who gets which.
        """
        windows, clock = self._windows, time.perf_counter
        least = self._options.max_concurrency if self._caller.is_async else 1
        count, windows_read, after, shares_generator = least, 0, None, False
        while windows.is_caching or not self._is_plain:
            items, calls, error = [], [], None
            before = randomness.generator_states() if windows_read < COMPARED_WINDOWS else None
            # The rows of a window would set off collections that free nothing.
            with unwinding_on_signals(), rare_collections():
                deadline = clock() + READ_SECONDS
                try:
                    for item, given, indices, rows in inputs:
                        items.append(item)
                        calls.append(Call(given, indices, rows))
                        if len(calls) >= count or (clock() > deadline and len(calls) >= least):
                            break
                except Exception as caught:  # It is raised when the consumer gets there.
                    error = caught
                with self._lock:
                    windows.look_up(calls)
                    self._queue.extend(calls)
            if before:
                consumer_drew, after = after and randomness.has_drawn(after, before), randomness.generator_states()
                shares_generator = shares_generator or bool(consumer_drew and randomness.has_drawn(before, after))
            windows_read += 1
            yield from items
            if error:
                raise error
            if not calls:
                return
            count = least if shares_generator or not windows.is_caching else max(self._next_count(calls), least)
        yield from (item[0] for item in inputs)

    def _next_count(self, calls: list[Call]) -> int:
        """How many calls the window after these may have.

        A window ends with the last stored call, so that repeating a pass asks earlier steps for no further row.
        """
        rows = calls[0].rows
        stored_each = rows if self._step.per_row else 1
        count = min(2 * len(calls), MOST_ROWS // rows, self._windows.most_calls // stored_each)
        self._calls_read += len(calls)
        left = self._windows.stored_calls // stored_each - self._calls_read
        return min(count, left) if left >= 0 else count

    # Serving.

    def serve(self, *arguments: Any) -> Any:
        """Return what the function would for these arguments. A filter's mask comes as a column."""
        __tracebackhide__ = True
        windows, queue, whole = self._windows, self._queue, self._pass
        if not queue and not (self._on_tables and (windows.is_caching or not self._is_plain)):
            return self._serve_uncached(arguments)
        with self._lock:
            if not queue:
                tables, indices = (arguments[:-1], arguments[-1]) if self._options.with_indices else (arguments, None)
                queue.append(Call(dict(zip(map(str, range(len(tables))), tables)), indices, len(tables[0])))
                windows.look_up(list(queue))
            call = queue[0]
            windows.complete(queue, whole.rows)
            queue.popleft()
            result = self._after_error(call) if call.error else call.outcome()
            self._rows += call.rows
            whole.rows += call.rows
        output, edits = result.output, result.edits
        if self._on_tables:
            return output
        if self._step.is_filter:
            return {**edits, hf.MASK: output} if edits else {hf.MASK: output}
        if edits and type(output) is dict:
            output = {**{name: it for name, it in edits.items() if name not in self._options.remove_columns}, **output}
        if not result.is_row:
            return output
        arguments[0].clear()  # `remove_columns` applies to a returned row too, if it is the very one that was given.
        arguments[0].update(output)
        return arguments[0]

    def _serve_uncached(self, arguments: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        with self._lock:
            self._windows.before_calls(self._pass.rows)
        rows, first = 1, arguments[0]
        if self._options.batched:
            rows = len(
                next(iter(first.values()), ()) if type(first) is dict and not self._options.input_columns else first
            )
        output = self._caller.directly(*arguments)
        self._rows += rows
        with self._lock:
            self._pass.rows += rows
            self._pass.progress.advance(rows)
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
        self._pass.fail(call.error, self._rows)
        return Result(False if self._step.is_filter else {hf.DROPPED: True})

    def _without_failures(self, call: Call, first: int) -> Iterator[Call]:
        """Halve a failed batch until each part has a result or is one failing row, and yield those parts."""
        if call.error and call.rows > 1:
            for places in (range(call.rows // 2), range(call.rows // 2, call.rows)):
                half = batches.select(call, places)
                self._windows.look_up([half])
                self._windows.complete(Queue([half]), self._pass.rows)
                yield from self._without_failures(half, first + places[0])
        else:
            if call.error:
                self._pass.fail(call.error, first)
            yield call
