"""One call of a stream's function: what it is given, how it is made, and the record in which its result is stored."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dscache import scope
from dscache.execute.arguments import subscripts_of
from dscache.execute.call import is_async
from dscache.execute.call_async import shared_loop
from dscache.execute.retries import Pause, Tries
from dscache.keys import ThreadSettings
from dscache.observe.hooks import observe
from dscache.observe.reads import Read
from dscache.stream import values
from dscache.stream.step import StreamStep
from dscache.stream.values import IMMUTABLE, Unstorable
from dscache.tables import hf

WINDOW_SECONDS = 0.08  # How far the function runs ahead of the consumer.
WINDOW_BYTES = 16 << 20


class Result(NamedTuple):
    """What a call did. A stored record has the same fields, and leaves out the last three if they are empty."""

    output: Any
    kept: dict[str, str] | None = None  # For each output column that is an input's own object, that input's name.
    is_row: bool = False  # The function returned the very dict that it was given.
    edits: dict[str, Any] | None = None  # The input's values, if the function changed one in place.


class Call:
    """The input of one call, and what is known of its result. Under `per_row`, a batch has a call for each row."""

    digest: bytes | None = None
    record: bytes | None = None  # From the cache, or else made from `result`.
    result: Result | None = None
    error: Exception | None = None
    expected: bytes | None = None  # A stored record that this call is made to check.
    reads: Sequence[Read] = ()
    parts: Sequence[Call] = ()
    is_mutable = False

    def __init__(self, given: dict[str, Any], indices: Any, rows: int) -> None:
        self.given, self.indices, self.rows = given, indices, rows

    def outcome(self) -> Result:
        """The result that the call gave, or else the stored one, joined with today's input."""
        if self.result is not None:
            return self.result
        result = Result(*values.load(self.record))  # type: ignore[arg-type]
        for name, source in (result.kept or {}).items():
            result.output[name] = self.given[source]
        return result


class Caller:
    """Digests the inputs of a step's calls, and makes them."""

    def __init__(self, step: StreamStep, *, on_tables: bool) -> None:
        options, self._step, self._on_tables = step.options, step, on_tables
        self.is_async, self.pause, self._encoder = is_async(step.function), Pause(), values.Encoder()
        self.refusal = ""  # Why some call could not be stored.
        self._function, self._columns, self._kwargs = step.function, options.input_columns, options.fn_kwargs
        self._read = None if on_tables else options.input_columns or subscripts_of(step.function) or None
        self._last = [step.split] if options.with_split else []
        self._with_indices, self._is_filter = options.with_indices, step.is_filter
        self._is_bare = not (self._columns or self._kwargs or self._last or self._with_indices or on_tables)

    def visible(self, call: Call) -> dict[str, Any]:
        """The columns of a call's input that the function can read."""
        given = call.given
        return given if self._read is None else {name: given[name] for name in self._read if name in given}

    def digest(self, call: Call) -> bytes | None:
        seen = self.visible(call)
        call.is_mutable = not IMMUTABLE.issuperset(map(type, seen.values()))
        try:
            if self._is_bare:
                return self._encoder.digest(seen)
            return self._encoder.digest([seen, self._with_indices and call.indices, self._last])
        except Unstorable as error:
            self.refusal = f"The function is given {error}, so such calls are not cached."
            return None

    def dump(self, result: Result) -> bytes | None:
        """The record of a result, or None if it would not come back the same."""
        output, kept, is_row, edits = result
        try:
            if kept or is_row or edits:
                return self._encoder.dump([{**output, **dict.fromkeys(kept)} if kept else output, kept, is_row, edits])
            return self._encoder.dump([output])
        except Unstorable as error:
            self.refusal = (
                f"The function returns {error}, which would not come back the same, so such calls are not cached."
            )
            return None

    def directly(self, *arguments: Any) -> Any:
        """Call the function with the arguments that `datasets` has for it."""
        token = scope.inside_step.set(True)
        try:
            return self._function(*arguments, *self._last, **self._kwargs)
        finally:
            scope.inside_step.reset(token)

    def _start(self, call: Call, row: dict[str, Any]) -> Any:
        if self._is_bare:
            return self._function(row)
        if self._on_tables:
            arguments = list(row.values())
        else:
            arguments = [row] if self._columns is None else [row[name] for name in self._columns]
        indices = [list(call.indices) if type(call.indices) is list else call.indices] if self._with_indices else []
        return self._function(*arguments, *indices, *self._last, **self._kwargs)

    def _finish(self, call: Call, row: dict[str, Any], output: Any) -> int:
        """Keep a call's output, and encode it before another call can change it. Returns the size of its record."""
        is_row, kept, edits = output is row, None, None
        if self._on_tables:
            output = hf.table_output(output, is_mask=self._is_filter)
        elif self._is_filter:
            output = output if self._step.options.batched else bool(output)
        elif type(output) is dict or isinstance(output, Mapping):
            output = dict(output)
        if call.is_mutable and call.digest and not self._on_tables and self.digest(call) != call.digest:
            edits = dict(self.visible(call))
        elif (call.is_mutable or is_row) and type(output) is dict:
            names = {id(value): name for name, value in self.visible(call).items()}
            kept = {name: names[id(value)] for name, value in output.items() if id(value) in names}
        call.result = result = Result(output, kept, is_row, edits)
        call.record = record = self.dump(result) if call.digest and not call.parts else None
        return len(record) if record else 0

    def make(self, calls: Sequence[Call], *, is_watched: bool) -> int:
        """Make the first of some calls, and the next ones for as long as a window lasts. Returns how many."""
        if self.is_async:
            return self._make_together(calls, is_watched)
        if not is_watched:
            return self._make_in_order(calls[:1], [])
        with observe(self._step.options.ignore) as reads:
            return self._make_in_order(calls, reads)

    def _make_in_order(self, calls: Sequence[Call], reads: list[Read]) -> int:
        clock, retries = time.perf_counter, self._step.options.retries
        deadline, size, count = clock() + WINDOW_SECONDS, 0, 0
        for call in calls:
            count += 1
            try:
                if retries:
                    size += self._finish(call, *self._retrying(call))
                else:
                    row = call.given.copy()
                    size += self._finish(call, row, self._start(call, row))
            except Exception as error:
                call.error = error
            if reads:  # Other threads may be appending to them.
                call.reads = reads.copy()
                del reads[: len(call.reads)]
            if call.error or size > WINDOW_BYTES or clock() > deadline:
                break
        return count

    def _retrying(self, call: Call) -> tuple[dict[str, Any], Any]:
        tries = Tries(self._step.options.retries, self.pause)
        while True:
            while seconds := tries.wait_left():
                time.sleep(seconds)
            try:
                output = self._start(call, row := call.given.copy())
            except Exception as error:
                if not tries.go_on_after(error):
                    raise
            else:
                tries.succeeded()
                return row, output

    def _make_together(self, calls: Sequence[Call], is_watched: bool) -> int:
        """Make calls of an `async def`, `max_concurrency` at a time. All have ended when this returns."""
        waiting, started = iter(calls), list[Call]()
        deadline, width = time.perf_counter() + WINDOW_SECONDS, self._step.options.max_concurrency

        async def lane(own: Iterator[Call]) -> None:
            for call in own:
                started.append(call)
                if is_watched:
                    with observe(self._step.options.ignore) as call.reads:
                        await self._awaiting(call)
                else:
                    await self._awaiting(call)
                if call.error or time.perf_counter() > deadline:
                    break

        async def lanes(settings: ThreadSettings) -> None:
            settings.apply()
            await asyncio.gather(*(lane(waiting) for _ in range(min(width, len(calls)))))

        future = asyncio.run_coroutine_threadsafe(lanes(ThreadSettings.here()), shared_loop(os.getpid()))
        try:
            future.result()
        finally:
            future.cancel()
        return len(started)

    async def _awaiting(self, call: Call) -> None:
        tries = Tries(self._step.options.retries, self.pause)
        try:
            while call.result is None:
                while seconds := tries.wait_left():
                    await asyncio.sleep(seconds)
                try:
                    output = await self._start(call, row := call.given.copy())
                except Exception as error:
                    if not (self._step.options.retries and tries.go_on_after(error)):
                        raise
                else:
                    tries.succeeded()
                    self._finish(call, row, output)
        except Exception as error:
            call.error = error
