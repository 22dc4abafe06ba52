"""Calling an `async def`, on a loop in another thread, since a kernel's own loop is busy running the cell."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from dscache.engine.calls import BURST_SECONDS, Burst, back_off, bind, reset
from dscache.engine.job import Desk
from dscache.engine.rows import Tracked, tracked_rows
from dscache.engine.slabs import Slab
from dscache.observe.hooks import observe
from dscache.options import Options

GRACE_SECONDS = 5.0  # After an error, calls in flight get this long to finish and be kept.


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of a process, because clients and semaphores stay bound to the first that they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="dscache-async", daemon=True).start()
    return loop


class _Flight:
    def __init__(self, function: Any, options: Options, slabs: Iterable[Slab], desk: Desk) -> None:
        self.options, self.desk = options, desk
        self.waiting = self._calls(function, slabs)
        self.flying: dict[int, Future[None]] = {}
        self.landed: queue.SimpleQueue[Burst] = queue.SimpleQueue()
        self.error: Burst | None = None
        self.deadline = float("inf")

    def _calls(self, function: Any, slabs: Iterable[Slab]) -> Iterator[tuple[Callable[[Tracked], Any], Tracked]]:
        for slab in slabs:
            call = bind(function, self.options, slab, self.desk.rank)
            yield from ((call, row) for row in tracked_rows(slab))

    async def _run(self, call: Callable[[Tracked], Any], row: Tracked) -> None:
        burst, started = Burst(row.slab), time.perf_counter()
        with observe(self.options.ignore) as reads:
            try:
                burst.outputs.append(await self._patiently(call, row))
                burst.calls = [row.call]
            except BaseException as error:
                burst.errors[row.call] = error
        burst.reads = {row.call: list(reads)} if reads else {}
        burst.seconds = (time.perf_counter() - started) / max(len(self.flying), 1)
        self.landed.put(burst)

    async def _patiently(self, call: Callable[[Tracked], Any], row: Tracked) -> Any:
        for attempt in range(self.options.retries):
            with suppress(Exception):
                return await call(row)
            reset(row)
            await asyncio.sleep(back_off(attempt))
        return await call(row)

    def launch(self) -> None:
        while not self.error and len(self.flying) < self.options.max_concurrency and (item := next(self.waiting, None)):
            position = int(item[1].slab.spans[item[1].call, 0])
            self.flying[position] = asyncio.run_coroutine_threadsafe(self._run(*item), _loop(os.getpid()))

    def collect(self) -> list[Burst]:
        """The calls that finish within one burst's time, by slab. The first fatal error is held back."""
        found: dict[int, Burst] = {}
        until = time.perf_counter() + BURST_SECONDS
        while self.flying and (time.perf_counter() < until or not self.landed.empty()):
            try:
                one = self.landed.get(timeout=BURST_SECONDS)
            except queue.Empty:
                break
            self.flying.pop(int(one.slab.spans[[*one.calls, *one.errors][0], 0]))
            if any(self.options.on_error == "raise" or not isinstance(e, Exception) for e in one.errors.values()):
                self.error, self.deadline = self.error or one, min(self.deadline, time.perf_counter() + GRACE_SECONDS)
            else:
                _merge(found.setdefault(id(one.slab), Burst(one.slab)), one)
            if time.perf_counter() < until:
                self.launch()
        return list(found.values())

    def cancel(self) -> None:
        for future in self.flying.values():
            future.cancel()


def _merge(burst: Burst, one: Burst) -> None:
    burst.calls = [*burst.calls, *one.calls]
    burst.outputs += one.outputs
    burst.errors.update(one.errors)
    burst.reads.update(one.reads)
    burst.seconds += one.seconds


def bursts(function: Any, options: Options, slabs: Iterable[Slab], desk: Desk) -> Iterator[Burst | None]:
    """Calls in the order in which they finish. None comes now and then, even if none does."""
    flight = _Flight(function, options, slabs, desk)
    paused, desk.watch.paused = desk.watch.paused, True
    try:
        flight.launch()
        while flight.flying and time.perf_counter() < flight.deadline:
            yield from flight.collect()
            yield None
            try:
                with desk.interrupts.allowed():
                    flight.launch()
            except KeyboardInterrupt:
                flight.waiting = iter(())
                yield from flight.collect()
                raise
        if flight.error:
            yield flight.error
    finally:
        flight.cancel()
        desk.watch.paused = paused or bool(flight.flying)
