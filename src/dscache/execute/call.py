"""Calls a plain function in a tight loop. Outputs are encoded only every few milliseconds, many at once."""

from __future__ import annotations

import gc
import inspect
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from dscache.execute.arguments import (
    BY_COLUMN,
    Inputs,
    Tracked,
    filled,
    is_about_placeholder,
    plain_rows,
    subscripts_of,
    tracked_rows,
)
from dscache.execute.chunker import Chunker
from dscache.execute.read_ahead import ReadAhead
from dscache.execute.retries import Tries
from dscache.muting import unobserved
from dscache.observe.hooks import observe
from dscache.observe.reads import Read
from dscache.options import Options
from dscache.step import MapStep
from dscache.step.sources.block import Block
from dscache.tables import arrays
from dscache.tables.encode import convert_texts

LOOP_SECONDS = 0.02  # Between encodings. This also bounds the outputs that wait as Python objects.
EARLY_CONVERSION_LOOP_SECONDS = 0.06  # Longer, since `_convert_early` leaves few Python objects waiting.
QUICK_SECONDS = 0.25  # A loop that ends within this leaves too little garbage to be worth collecting.

Call = Callable[[Any], Any]
EARLY_CONVERSION_ROWS = 100  # Smaller batches are quicker to convert together.


@dataclass
class Finished:
    """Calls of one block that have returned or raised, with their outputs, errors and reads."""

    inputs: Inputs
    calls: Sequence[int] | np.ndarray = ()  # Those that returned, one for each output.
    outputs: list[Any] = field(default_factory=list)
    errors: dict[int, BaseException] = field(default_factory=dict)
    reads: dict[int, list[Read]] = field(default_factory=dict)
    seconds: float = 0.0


Encode = Callable[[Finished], int]  # Takes finished calls to the chunker, and returns the bytes of their outputs.


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def known_input_columns(step: MapStep) -> Collection[str] | None:
    """The only columns that calls can read, or None if neither the options nor the function's code show that."""
    if any(view.format["_format_type"] not in BY_COLUMN for view in step.source.views):
        return None
    return step.options.input_columns or subscripts_of(step.function) or None


def bind(step: MapStep, inputs: Inputs, rank: int | None) -> Call:
    """Build the callable for a row: `function(row or *input_columns, indices, rank, split, **fn_kwargs)`."""
    function, options, block = step.function, step.options, inputs.block
    names, kwargs, by_column = options.input_columns, options.fn_kwargs, inputs.format in BY_COLUMN
    last = [value for value, given in ((rank, options.with_rank), (block.view.split, options.with_split)) if given]
    if by_column and names is None and not (options.with_indices or last or kwargs):
        return function  # type: ignore[no-any-return]
    indices, bounds = step.indices(block.rows).tolist(), block.bounds.tolist()

    def call(row: Tracked) -> Any:
        given = row if by_column else inputs.whole(names, row.call)
        arguments = [given] if names is None else [given[name] for name in names]
        if options.with_indices:
            arguments.append(indices[bounds[row.call] : bounds[row.call + 1]] if block.batched else indices[row.call])
        return function(*arguments, *last, **kwargs)

    return call


def reset(row: Tracked) -> None:
    """Undo what a failed try did to its row."""
    row.edits = None
    row.inputs.release([row.call])


def _retrying(call: Call, count: int, chunker: Chunker) -> Call:
    def with_retries(row: Tracked) -> Any:
        tries = Tries(count, chunker.pause)
        while True:
            while seconds := tries.wait_left():
                chunker.sleep(seconds)
            try:
                output = call(row)
            except Exception as error:
                if not tries.go_on_after(error):
                    raise
                reset(row)
            else:
                tries.succeeded()
                return output

    return with_retries


class SyncRunner:
    """Runs the calls of a plain `def` in order, and encodes their outputs at short intervals and at an error."""

    def __init__(self, step: MapStep, chunker: Chunker, encode: Encode, rank: int | None, halves: list[Block]) -> None:
        # `encode` adds the halves of a failed batch to `halves`. They are called next, so failures count at once.
        self._step, self._chunker, self._encode, self._rank, self._halves = step, chunker, encode, rank, halves
        self._most = 1  # Calls before the next encoding. After just one, a wrong return type or state shows at once.
        self._is_quick = self._fills_rows = False

    def run(self, blocks: Iterable[Block], ahead: ReadAhead) -> None:
        for block in blocks:
            inputs, start = Inputs(block, ahead, for_filter=self._step.is_filter), 0
            call = bind(self._step, inputs, self._rank)
            if count := self._step.options.retries:
                call = _retrying(call, count, self._chunker)
            rows = self._rows(inputs, call, start)
            while start < len(block):
                with rare_collections() if self._is_quick else nullcontext():
                    stop, needs_values = self._call_some(call, inputs, start, islice(rows, self._most))
                if needs_values:
                    self._fills_rows = True
                    rows = self._rows(inputs, call, stop)
                start = stop
                self._chunker.between_calls()
                while self._halves:
                    self.run([self._halves.pop()], ahead)

    def _rows(self, inputs: Inputs, call: Call, start: int) -> Iterator[Any]:
        if self._fills_rows:
            return map(filled, tracked_rows(inputs, start))
        return (plain_rows(call, inputs) if call is self._step.function else None) or tracked_rows(inputs)

    def _call_some(self, call: Call, inputs: Inputs, start: int, rows: Iterable[Any]) -> tuple[int, bool]:
        """Make calls until it is time to encode their outputs.

        Returns the number of the next call, and whether that call failed on a placeholder and must be made again with
        all its values loaded.
        """
        buffer, clock = _OutputBuffer(inputs, start, self._encode), time.perf_counter
        outputs, error, converts_early = buffer.outputs, None, _converts_early(inputs, self._step.options)
        deadline = buffer.started + (EARLY_CONVERSION_LOOP_SECONDS if converts_early else LOOP_SECONDS)
        with observe(self._step.options.ignore) as reads:
            try:
                with self._chunker.calling(buffer.flush):
                    for row in rows:
                        output = call(row)
                        if reads:  # Other threads may be appending to them.
                            buffer.reads[start + len(outputs)] = own = reads.copy()
                            del reads[: len(own)]
                        if type(output) is dict:
                            output = output.copy()  # The function may reuse one.
                        try:
                            if converts_early:
                                _convert_early(row, output)
                        finally:  # The call has finished, even if an interrupt comes now.
                            outputs.append(output)
                        if clock() > deadline:
                            break
            except BaseException as caught:
                error = caught
        stop, self._is_quick = start + len(outputs), clock() - buffer.started < QUICK_SECONDS
        needs_values = error is not None and not self._fills_rows and is_about_placeholder(error)
        if error is None or needs_values:
            buffer.flush()
        else:
            failed, stop = min(stop, len(inputs.block) - 1), stop + 1
            buffer.reads.setdefault(failed, []).extend(reads)
            buffer.flush({failed: error})
        self._most = max(arrays.BLOCK_BYTES * (stop - start) // max(buffer.bytes, 1), 1)
        return stop, needs_values


class _OutputBuffer:
    """The outputs that are not yet encoded. The timer thread may flush them while the loop appends more."""

    def __init__(self, inputs: Inputs, first: int, encode: Encode) -> None:
        self.outputs: list[Any] = []
        self.reads: dict[int, list[Read]] = {}
        self.started, self.bytes = time.perf_counter(), 0
        self._inputs, self._first, self._encode = inputs, first, encode
        self._flushed, self._since = 0, self.started

    def flush(self, errors: dict[int, BaseException] | None = None) -> None:
        outputs, first = self.outputs[self._flushed :], self._first + self._flushed
        if outputs or errors:
            self._flushed += len(outputs)
            seconds, self._since = time.perf_counter() - self._since, time.perf_counter()
            calls = np.arange(first, first + len(outputs))
            self.bytes += self._encode(Finished(self._inputs, calls, outputs, errors or {}, self.reads.copy(), seconds))
            self.outputs[self._flushed - len(outputs) : self._flushed] = [None] * len(outputs)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Make garbage collection rare in the block. Waiting outputs would trigger it often, and it would free nothing."""
    before = gc.get_threshold()
    ours = before[0] and threading.current_thread() is threading.main_thread()
    try:
        if ours:
            gc.set_threshold(max(before[0], 50_000))
        yield
    finally:
        if ours:
            gc.set_threshold(*before)


def _converts_early(inputs: Inputs, options: Options) -> bool:
    """Whether the batches are large and plain enough for `_convert_early` to pay off."""
    is_plain_map = inputs.batched and not (inputs.for_filter or inputs.format or options.features)
    return is_plain_map and int(inputs.block.lengths[0]) >= EARLY_CONVERSION_ROWS


def _convert_early(row: Any, output: Any) -> None:
    """Convert a batch's output texts to Arrow as soon as its call returns, and free the inputs that it left alone.

    Waiting for the next encoding would cost a light function a quarter of its time, in fresh memory and processor cache
    misses.
    """
    if type(output) is not dict and output is not row:
        return
    given = {id(values[row.call]): values for values in row.inputs.on_demand().values() if row.call in values}
    unused = given.copy()
    for columns in (row.edits or {}, {} if output is row else output):
        for name, values in list(columns.items()):
            if id(values) in given:
                unused.pop(id(values), None)
            elif type(values) is list:
                with unobserved():  # Arrow looks at an environment variable.
                    columns[name] = convert_texts(values) or values
    for column in unused.values():
        if column.is_flat and not column.changed(row.call):
            column.forget(row.call)
