"""Calls an `async def` on an event loop in another thread, since a kernel's own loop is busy running the cell."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import cache
from typing import Any

from dscache.execute.arguments import Inputs, Tracked, tracked_rows
from dscache.execute.call import LOOP_SECONDS, Call, Encode, Finished, bind, reset
from dscache.execute.chunker import Chunker
from dscache.execute.interrupts import WAITING, Terminated
from dscache.execute.read_ahead import ReadAhead
from dscache.execute.retries import PausedTooLong, Tries
from dscache.execute.state_check import PausePolicy
from dscache.keys import ThreadSettings
from dscache.observe.hooks import observe
from dscache.step import MapStep
from dscache.step.sources.block import Block

GRACE_SECONDS = 5.0  # After an error or SIGTERM, calls in flight get at least this long to finish and be kept.
WAKE_SECONDS = 0.1  # How often a waiting call looks whether the step has stopped.


@cache
def shared_loop(pid: int) -> asyncio.AbstractEventLoop:
    """This process's one event loop for async calls, since clients stay bound to the first loop that they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="dscache-async", daemon=True).start()
    return loop


class AsyncRunner:
    """Keeps `max_concurrency` calls in flight, and encodes them in the order in which they finish."""

    def __init__(self, step: MapStep, chunker: Chunker, encode: Encode, rank: int | None, halves: list[Block]) -> None:
        # `encode` adds the halves of a failed batch to `halves`. They are called next, so failures count at once.
        self._step, self._chunker, self._encode, self._rank, self._halves = step, chunker, encode, rank, halves
        self._waiting: Iterator[tuple[Call, Tracked]] = iter(())
        self._urgent: list[tuple[Call, Tracked]] = []  # Calls on halves, the next one last.
        self._stopping = False  # Once set, no request is tried again.
        self._longest = 0.0  # The seconds of the slowest call that has returned.
        self._in_flight: dict[tuple[int, int], Future[None]] = {}
        # Not a SimpleQueue, whose wait never ends if a signal's handler runs past the time-out.
        self._finished: queue.Queue[Finished] = queue.Queue()
        self._fatal: Finished | None = None
        self._pausing = PausePolicy(chunker.state_check)  # While it pauses, no call is launched.

    def run(self, blocks: Iterable[Block], ahead: ReadAhead) -> None:
        self._ahead = ahead
        self._waiting, self._chunker.state_check.in_flight = self._calls(blocks), True
        shared_loop(os.getpid()).call_soon_threadsafe(ThreadSettings.here().apply)
        try:
            while self._fatal is None and self._launch():
                self._collect()
                self._checkpoint()
        except KeyboardInterrupt:
            self._chunker.note(WAITING)
            self._stop_and_wait(float("inf"))
            raise
        except Terminated:
            self._stop_and_wait(GRACE_SECONDS)
            raise
        except BaseException:
            self._stop_and_wait(self._grace())
            raise
        else:
            if self._fatal:
                self._stop_and_wait(self._grace())
        finally:
            for future in self._in_flight.values():
                future.cancel()
            self._chunker.state_check.in_flight = bool(self._in_flight)
        if self._fatal:
            self._encode(self._fatal)

    def _grace(self) -> float:
        """The seconds to wait after an error for the calls in flight, which have already been paid for."""
        return max(GRACE_SECONDS, 2 * self._longest)

    def _calls(self, blocks: Iterable[Block]) -> Iterator[tuple[Call, Tracked]]:
        for block in blocks:
            inputs = Inputs(block, self._ahead, for_filter=self._step.is_filter)
            call = bind(self._step, inputs, self._rank)
            yield from ((call, row) for row in tracked_rows(inputs))

    def _launch(self) -> bool:
        """Start calls until `max_concurrency` are in flight, and return whether any is in flight."""
        while self._has_room() and (item := self._next()):
            future = asyncio.run_coroutine_threadsafe(self._run_call(*item), shared_loop(os.getpid()))
            self._in_flight[id(item[1].inputs), item[1].call] = future
        return bool(self._in_flight)

    def _next(self) -> tuple[Call, Tracked] | None:
        while self._halves:
            self._urgent += reversed(list(self._calls([self._halves.pop(0)])))
        return self._urgent.pop() if self._urgent else next(self._waiting, None)

    def _has_room(self) -> bool:
        is_open = self._fatal is None and not (self._stopping or self._pausing.is_pausing)
        return is_open and len(self._in_flight) < self._step.options.max_concurrency

    async def _run_call(self, call: Call, row: Tracked) -> None:
        finished, started = Finished(row.inputs), time.perf_counter()
        with observe(self._step.options.ignore) as reads:
            try:
                finished.outputs.append(await self._with_retries(call, row))
                finished.calls = [row.call]
                self._longest = max(self._longest, time.perf_counter() - started)
            except BaseException as error:
                finished.errors[row.call] = error
        finished.reads = {row.call: list(reads)} if reads else {}
        finished.seconds = (time.perf_counter() - started) / max(len(self._in_flight), 1)
        self._finished.put(finished)

    async def _with_retries(self, call: Call, row: Tracked) -> Any:
        if not self._step.options.retries:
            return await call(row)
        tries = Tries(self._step.options.retries, self._chunker.pause)
        while True:
            while not self._stopping and (seconds := tries.wait_left()):
                await asyncio.sleep(min(seconds, WAKE_SECONDS))
            if self._stopping:
                raise asyncio.CancelledError  # It has tries left, so it is no failure of the row.
            try:
                output = await call(row)
            except Exception as error:
                if not tries.go_on_after(error):
                    raise
                reset(row)
            else:
                tries.succeeded()
                return output

    def _collect(self) -> None:
        """Encode the calls that finish within a few milliseconds. The first fatal error is held back."""
        by_block: dict[int, Finished] = {}
        until = time.perf_counter() + LOOP_SECONDS
        while self._in_flight and (time.perf_counter() < until or not self._finished.empty()):
            try:
                one = self._finished.get(timeout=LOOP_SECONDS)
            except queue.Empty:
                break
            self._in_flight.pop((id(one.inputs), [*one.calls, *one.errors][0]))
            if any(map(self._is_fatal, one.errors.values())):
                self._fatal = self._fatal or one
            else:
                _merge(by_block.setdefault(id(one.inputs), Finished(one.inputs)), one)
            if time.perf_counter() < until and not one.errors:
                self._launch()
        for finished in by_block.values():
            self._encode(finished)
        with self._chunker.interrupts.allowed():
            pass

    def _is_fatal(self, error: BaseException) -> bool:
        can_be_skipped = isinstance(error, Exception) and not isinstance(error, PausedTooLong)
        return self._step.options.on_error == "raise" or not can_be_skipped

    def _stop_and_wait(self, seconds: float) -> None:
        """Start no more calls, and keep those that finish within `seconds`."""
        self._stopping, deadline = True, time.perf_counter() + seconds
        if self._in_flight and not self._pausing.is_needed():
            self._chunker.commit()  # Whoever is stopping the step may not wait.
        while self._in_flight and time.perf_counter() < deadline:
            self._collect()
            if self._chunker.is_due and not self._pausing.is_needed():
                self._chunker.commit()

    def _checkpoint(self) -> None:
        """Commit the finished calls if that is due, after a pause to check for state if one is needed."""
        chunker, pausing = self._chunker, self._pausing
        if chunker.is_due and not pausing.is_pausing:
            if pausing.is_needed():
                pausing.begin()
            else:
                chunker.commit()
        if pausing.is_pausing and not (self._in_flight and pausing.seconds_left):
            pausing.end(is_idle=not self._in_flight)
            chunker.commit()
        chunker.between_calls()


def _merge(finished: Finished, one: Finished) -> None:
    finished.calls = [*finished.calls, *one.calls]
    finished.outputs += one.outputs
    finished.errors.update(one.errors)
    finished.reads.update(one.reads)
    finished.seconds += one.seconds
