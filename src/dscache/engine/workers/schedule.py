"""Hands calls to workers as they become free, in tasks of a few seconds."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dscache.engine.calls import is_async
from dscache.engine.job import Job, Receipt
from dscache.engine.workers.task import Reply
from dscache.errors import DscacheError

TASK_SECONDS = 2.0


class WorkerDied(Exception):
    """Its text says how."""


class Pool(AbstractContextManager[Any]):
    width: int

    def submit(self, spans: np.ndarray) -> Future[Any]:
        raise NotImplementedError

    def follow_up(self, future: Future[Any], spans: np.ndarray) -> Reply | Future[Any]:
        """The reply of a finished task, or the task that takes its place."""
        return future.result()  # type: ignore[no-any-return]

    def poll(self) -> None:
        """Called now and then while tasks run."""


def schedule(pool: Pool, job: Job, spans: np.ndarray, receive: Callable[[Receipt], None]) -> None:
    least = job.work.options.max_concurrency if is_async(job.work.function) else 1
    running: dict[Future[Any], np.ndarray] = {}
    size = least
    while len(spans) or running:
        while len(spans) and len(running) < pool.width:
            count = max(min(size, -(-len(spans) // pool.width)), 1)
            running[pool.submit(spans[:count])], spans = spans[:count], spans[count:]
        for future in wait(running, 0.1, FIRST_COMPLETED).done:
            task = running.pop(future)
            reply = _reply(pool, job, future, task)
            if not isinstance(reply, Reply):
                running[reply] = task
                continue
            receive(reply.receipt)
            if error := reply.crash.error() if reply.crash else reply.error:
                raise error
            size = max(_next_size(len(task), reply), least)
        pool.poll()
        receive(Receipt())


def _reply(pool: Pool, job: Job, future: Future[Any], task: np.ndarray) -> Reply | Future[Any]:
    try:
        return pool.follow_up(future, task)
    except WorkerDied as death:
        raise DscacheError(
            f"A worker {death} while it had {job.work.place(int(task[0, 0]), int(task[-1, 1]))}. Finished calls are "
            "kept, so run the step again. If memory ran out, use fewer workers or a smaller batch_size."
        ) from death.__cause__


def _next_size(calls: int, reply: Reply) -> int:
    """Every task ends by hashing the function again, which should stay a small share of it."""
    seconds = max(TASK_SECONDS, 20 * reply.check_seconds)
    return min(int(calls * seconds / max(reply.seconds - reply.check_seconds, 1e-6)), 32 * calls)
