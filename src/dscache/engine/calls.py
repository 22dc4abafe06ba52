"""Calling the user's function. Calls run in bursts of some milliseconds, and all else is done once per burst."""

from __future__ import annotations

import gc
import inspect
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from dscache.engine.job import Desk
from dscache.engine.rows import Tracked, plain_rows, tracked_rows
from dscache.engine.slabs import BY_COLUMN, Slab
from dscache.observe.hooks import observe
from dscache.observe.reads import Read
from dscache.options import Options
from dscache.tables import arrays

BURST_SECONDS = 0.02  # Outputs take time to make, so this also bounds the bytes that wait as Python objects.
_jitter = random.Random()


@dataclass
class Burst:
    """Finished calls of one slab."""

    slab: Slab
    calls: Sequence[int] | np.ndarray = ()
    outputs: list[Any] = field(default_factory=list)
    errors: dict[int, BaseException] = field(default_factory=dict)
    reads: dict[int, list[Read]] = field(default_factory=dict)
    seconds: float = 0.0
    weight: int = 0  # Of the outputs, once they are settled.


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def bind(function: Any, options: Options, slab: Slab, rank: int | None) -> Callable[[Tracked], Any]:
    """The call for a row: `function(row or *input_columns, indices, rank, split, **fn_kwargs)`."""
    names, kwargs, by_column = options.input_columns, options.fn_kwargs, slab.format in BY_COLUMN
    last = [rank] * options.with_rank + [slab.source.split] * options.with_split
    if by_column and names is None and not (options.with_indices or last or kwargs):
        return function  # type: ignore[no-any-return]
    starts, stops = slab.starts.tolist(), (slab.starts + slab.lengths).tolist()

    def call(row: Tracked) -> Any:
        given = row if by_column else slab.whole(names, row.call)
        arguments = [given] if names is None else [given[name] for name in names]
        if options.with_indices:
            arguments.append(list(range(starts[row.call], stops[row.call])) if slab.batched else starts[row.call])
        return function(*arguments, *last, **kwargs)

    return call


def back_off(attempt: int) -> float:
    return float(min(0.1 * 2**attempt, 30) * _jitter.uniform(0.75, 1.25))


def bursts(function: Any, options: Options, slabs: Iterable[Slab], desk: Desk) -> Iterator[Burst]:
    """A burst ends on time, on the bytes to expect, and at the first error, so that the calls before it are kept."""
    most, quick = 1, False  # The first call stands alone: a wrong return type and changed state show at once.
    for slab in slabs:
        call, start = bind(function, options, slab, desk.rank), 0
        call = _retrying(call, options.retries) if options.retries else call
        rows = (plain_rows(function, slab) if call is function else None) or tracked_rows(slab)
        while start < len(slab.spans):
            with _rare_collections() if quick else nullcontext():
                burst = _burst(call, slab, start, islice(rows, most), options, desk)
                count, quick = len(burst.calls) + len(burst.errors), burst.seconds < 0.25
                yield burst
            start, most = start + count, max(arrays.SLAB_BYTES * count // max(burst.weight, 1), 1)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Outputs live until their burst is settled. Collecting among them finds nothing, and soon walks the whole heap."""
    before = gc.get_threshold()
    ours = before[0] and threading.current_thread() is threading.main_thread()
    try:
        if ours:
            gc.set_threshold(max(before[0], 50_000))
        yield
    finally:
        if ours:
            gc.set_threshold(*before)


def _burst(
    call: Callable[[Any], Any], slab: Slab, start: int, rows: Iterable[Any], options: Options, desk: Desk
) -> Burst:
    burst, clock = Burst(slab), time.perf_counter
    outputs, started = burst.outputs, clock()
    deadline = started + BURST_SECONDS
    with observe(options.ignore) as reads:
        try:
            with desk.interrupts.allowed():
                for row in rows:
                    output = call(row)
                    if reads:
                        burst.reads[start + len(outputs)] = reads.copy()
                        reads.clear()
                    outputs.append(output.copy() if type(output) is dict else output)  # It may reuse one dict.
                    if clock() > deadline:
                        break
        except BaseException as error:
            index = min(start + len(outputs), len(slab.spans) - 1)
            burst.errors[index] = error
            burst.reads.setdefault(index, []).extend(reads)
    burst.calls, burst.seconds = np.arange(start, start + len(outputs)), clock() - started
    return burst


def _retrying(call: Callable[[Tracked], Any], retries: int) -> Callable[[Tracked], Any]:
    def patient(row: Tracked) -> Any:
        for attempt in range(retries):
            try:
                return call(row)
            except Exception:
                reset(row)
                time.sleep(back_off(attempt))
        return call(row)

    return patient


def reset(row: Tracked) -> None:
    """Undo what a failed try did to its row."""
    row.edits = None
    row.slab.release([row.call])
