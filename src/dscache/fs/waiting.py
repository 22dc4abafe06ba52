"""Runs requests on background threads, so that the caller can give up on a driver or a mounted drive that hangs."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from queue import Empty, Queue
from typing import Any, TypeVar

from dscache.muting import unobserved

Item = TypeVar("Item")
Result = TypeVar("Result")
TICK_SECONDS = 0.1
_on_tick: ContextVar[Callable[[], None]] = ContextVar("dscache tick", default=lambda: None)


@contextmanager
def ticking(on_tick: Callable[[], None]) -> Iterator[None]:
    """During a `with` block, call `on_tick` often while this thread waits for requests, as to redraw a progress bar."""
    token = _on_tick.set(on_tick)
    try:
        yield
    finally:
        _on_tick.reset(token)


def results(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int, on_silence: Callable[[float], None]
) -> Iterator[tuple[Item, Result]]:
    """Run `work` on the items in threads, and yield each item with its result as it finishes.

    The first error is raised, and items that were not begun are dropped. While nothing finishes, `on_silence` is called
    often with the seconds since the last result, and may raise to give up. Those seconds are counted in ticks, so a
    laptop's sleep does not add to them.
    """
    waiting, finished = deque(items), Queue[Any]()
    try:
        for _ in range(min(threads, len(items))):
            start(_serve, work, waiting, finished)
        for _ in items:
            item, result, error = _next(finished, on_silence)
            if error:
                raise error
            yield item, result
    finally:
        waiting.clear()


def start(target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Run a function on a new daemon thread, whose reads of files count for no step.

    A thread pool would not do, since Python waits for its threads at exit even if they are stuck.
    """

    def run() -> None:
        with unobserved():
            target(*arguments)

    thread = threading.Thread(target=Context().run, args=(run,), name="dscache-remote", daemon=True)
    thread.start()
    return thread


def _serve(work: Callable[[Item], object], waiting: deque[Item], finished: Queue[Any]) -> None:
    with suppress(IndexError):
        while True:
            item = waiting.popleft()
            try:
                finished.put((item, work(item), None))
            except BaseException as error:  # The waiting thread raises it.
                finished.put((item, None, error))


def _next(finished: Queue[Any], on_silence: Callable[[float], None]) -> Any:
    ticks = 0
    while True:
        _on_tick.get()()
        with suppress(Empty):
            return finished.get(timeout=TICK_SECONDS)
        ticks += 1
        on_silence(ticks * TICK_SECONDS)
