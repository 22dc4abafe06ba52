"""One call of a stream's function: what it is given, how it is made, and the record in which its result is stored."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import xxhash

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

WINDOW_SECONDS = 0.125  # How far the function runs ahead of the consumer. Watching a window takes some 7 ms.
WINDOW_BYTES = 16 << 20


class Result:
    """What a call did. A stored record lists the same fields, and leaves out the last three if they are empty."""

    __slots__ = ("edits", "is_row", "kept", "output")

    def __init__(
        self, output: Any, kept: dict[str, str] | None = None, is_row: bool = False, edits: dict[str, Any] | None = None
    ) -> None:
        self.output = output
        self.kept = kept  # For each output column that is an input's own object, that input's name.
        self.is_row = is_row  # The function returned the very dict that it was given.
        self.edits = edits  # The input's values, if the function changed one in place.


class Call:
    """The input of one call, and what is known of its result. Under `per_row`, a batch has a call for each row."""

    __slots__ = (
        "digest",
        "error",
        "expected",
        "given",
        "indices",
        "is_mutable",
        "parts",
        "reads",
        "record",
        "result",
        "rows",
    )

    def __init__(self, given: dict[str, Any], indices: Any, rows: int) -> None:
        self.given, self.indices, self.rows = given, indices, rows
        self.digest: bytes | None = None
        self.record: bytes | None = None  # From the cache, or else made from `result`.
        self.result: Result | None = None
        self.error: Exception | None = None
        self.expected: bytes | None = None  # A stored record that this call is made to check.
        self.reads: Sequence[Read] = ()
        self.parts: Sequence[Call] = ()
        self.is_mutable = False

    def outcome(self) -> Result:
        """The result that the call gave, or else the stored one, joined with today's input."""
        if self.result is not None:
            return self.result
        result = Result(*values.load(self.record))
        if result.kept:
            result.output.update({name: self.given[source] for name, source in result.kept.items()})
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

    def digest_all(self, calls: Iterable[Call]) -> None:
        """Give each call the digest of what the function can see of its input, or None if that cannot be told."""
        pack, hashed, names, is_plain = (
            self._encoder.pack_input,
            xxhash.xxh3_128_digest,
            self._read,
            IMMUTABLE.issuperset,
        )
        only = names[0] if names and len(names) == 1 else None
        for call in calls:
            seen: Any = call.given
            if only in seen:  # The usual case, which is worth a short cut.
                call.is_mutable, seen = type(seen[only]) not in IMMUTABLE, {only: seen[only]}
            else:
                seen = self.visible(call)
                call.is_mutable = not is_plain(map(type, seen.values()))
            try:
                call.digest = hashed(
                    pack(seen if self._is_bare else [seen, self._with_indices and call.indices, self._last])
                )
            except values.ERRORS as error:
                self.refusal = f"An input cannot be hashed, so such calls are not cached: {error}"
                call.digest = None

    def _has_changed(self, call: Call) -> bool:
        """Whether a call has changed one of its input's values in place."""
        self.digest_all([after := Call(call.given, call.indices, call.rows)])
        return after.digest != call.digest

    def dump(self, result: Result) -> bytes | None:
        """The record of a result, or None if it would not come back the same."""
        output, kept = result.output, result.kept
        try:
            if kept or result.is_row or result.edits:
                output = {**output, **dict.fromkeys(kept)} if kept else output
                return self._encoder.dump([output, kept, result.is_row, result.edits])
            return self._encoder.dump([output])
        except Unstorable as error:
            self.refusal = f"The function returns {error}, which would not come back the same, so it is not cached."
            return None

    def directly(self, *arguments: Any) -> Any:
        """Call the function with the arguments that `datasets` has for it."""
        was_inside = scope.inside_step.get()
        try:
            scope.inside_step.set(True)
            return self._function(*arguments, *self._last, **self._kwargs)
        finally:
            scope.inside_step.set(was_inside)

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
        if call.is_mutable and call.digest and not self._on_tables and self._has_changed(call):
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
