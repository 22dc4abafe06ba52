"""Hands calls to workers as they become free, in tasks of a few seconds."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dscache.errors import DscacheError
from dscache.execute.call import is_async
from dscache.execute.job import Receipt
from dscache.execute.workers.task import Reply
from dscache.sources.spans import WINDOW, Spans
from dscache.step import MapStep, Step

TASK_SECONDS = 2.0


class WorkerDied(Exception):
    """Its text says how."""


class Pool(AbstractContextManager[Any]):
    width: int

    def submit(self, calls: np.ndarray) -> Future[Any]:
        raise NotImplementedError

    def follow_up(self, future: Future[Any], calls: np.ndarray) -> Reply | Future[Any]:
        """The reply of a finished task, or the task that takes its place."""
        return future.result()  # type: ignore[no-any-return]

    def poll(self) -> None:
        """Called now and then while tasks run."""


def calls_together(step: Step, total: int) -> int:
    """How many stored calls make one call of the function. A task takes a multiple of this."""
    if isinstance(step, MapStep) and step.per_row and not step.alone:
        return step.batch_size or total
    return 1


def schedule(pool: Pool, step: Step, calls: Spans, receive: Callable[[Receipt], None]) -> None:
    unit = calls_together(step, len(calls))
    least = unit * step.options.max_concurrency if is_async(step.function) else unit
    running: dict[Future[Any], np.ndarray] = {}
    size, given = least, 0
    while given < len(calls) or running:
        while given < len(calls) and len(running) < pool.width:
            fair_share = math.ceil((len(calls) - given) / pool.width)
            task = calls.listed(given, given + math.ceil(min(size, fair_share, WINDOW) / unit) * unit)
            running[pool.submit(task)], given = task, given + len(task)
        for future in wait(running, 0.1, FIRST_COMPLETED).done:
            task = running.pop(future)
            reply = _reply(pool, step, future, task)
            if not isinstance(reply, Reply):
                running[reply] = task
                continue
            receive(reply.receipt)
            if error := reply.crash.error() if reply.crash else reply.error:
                raise error
            size = max(_next_size(len(task), reply), least)
        pool.poll()
        receive(Receipt())


def _reply(pool: Pool, step: Step, future: Future[Any], task: np.ndarray) -> Reply | Future[Any]:
    try:
        return pool.follow_up(future, task)
    except WorkerDied as death:
        raise DscacheError(
            f"A worker {death} while it had {step.source.place(int(task[0, 0]), int(task[-1, 1]))}. Finished calls are "
            "kept, so run the step again. If memory ran out, use fewer workers or a smaller batch_size."
        ) from death.__cause__


def _next_size(calls: int, reply: Reply) -> int:
    """Every task ends by hashing the function again, which should stay a small share of it."""
    seconds = max(TASK_SECONDS, 20 * reply.check_seconds)
    return min(int(calls * seconds / max(reply.seconds - reply.check_seconds, 1e-6)), 32 * calls)
