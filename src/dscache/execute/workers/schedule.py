"""Hands calls to the workers of a pool as they become free, in tasks of a few seconds."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dscache.errors import DscacheError
from dscache.execute.call import is_async
from dscache.execute.job import Receipt
from dscache.execute.workers.task import Reply
from dscache.step import Step
from dscache.step.sources.spans import WINDOW, Spans

TASK_SECONDS = 2.0
POLL_SECONDS = 0.1
MOST_GROWTH = 32  # The factor by which a task may outgrow the last, since a few quick calls prove little.
MOST_SHRINKING = 8  # The last tasks shrink so that workers end together, but each costs a commit.
CHECK_SHARE, START_SHARE = 0.05, 0.2  # Of a task's time: for hashing the function again, and for starting a process.
GRACE_SECONDS = 2.0  # For tasks that are running when the step stops.


class WorkerDied(Exception):
    """Raised when a worker is lost. The message completes the words "A worker", as in "was killed by signal 9"."""


class Pool(AbstractContextManager[Any]):
    """A back end that runs up to `width` tasks at a time."""

    width: int

    def submit(self, calls: np.ndarray) -> Future[Any]:
        raise NotImplementedError

    def room_for(self, calls: np.ndarray) -> int:
        """How many of these calls one task can carry."""
        return len(calls)

    def follow_up(self, future: Future[Any]) -> Reply | Future[Any]:
        """The reply of a finished task, or the task that takes its place."""
        return future.result()  # type: ignore[no-any-return]

    def work_meanwhile(self, tick: Callable[[], None]) -> None:
        """Use the time for which the scheduler is about to wait. Calling `tick` keeps the progress display alive."""

    def poll(self) -> None:
        """Check on the workers. The scheduler calls this regularly while tasks run."""


def schedule(pool: Pool, step: Step, calls: Spans, receive: Callable[[Receipt], None]) -> None:
    """Run all the calls on a pool, passing each receipt to `receive`. Raises the first error of a task."""
    tasks, running = _TaskQueue(pool, step, calls), dict[Future[Any], np.ndarray]()
    while tasks or running:
        while tasks and len(running) < pool.width:
            task = tasks.next()
            running[pool.submit(task)] = task
        pool.work_meanwhile(lambda: receive(Receipt()))
        wait(running, POLL_SECONDS, FIRST_COMPLETED)
        for future in [future for future in running if future.done()]:  # `wait` overlooks one that was cancelled.
            task = running.pop(future)
            reply = _reply(pool, step, future, task)
            if not isinstance(reply, Reply):
                running[reply] = task
                continue
            receive(reply.receipt)
            if error := reply.crash.error() if reply.crash else reply.error:
                raise error
            tasks.answered(task, reply)
        pool.poll()
        receive(Receipt())


class _TaskQueue:
    """Cuts the remaining calls into tasks, sized by how long earlier ones took. It is false when none are left."""

    def __init__(self, pool: Pool, step: Step, calls: Spans) -> None:
        self._pool, self._calls, self._unit = pool, calls, step.calls_together(len(calls))
        self._least = self._unit * step.options.max_concurrency if is_async(step.function) else self._unit
        self._size, self._given = self._least, 0
        self._returned: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._returned) or self._given < len(self._calls)

    def next(self) -> np.ndarray:
        if self._returned:
            calls = self._returned.pop()
            task = self._fitting(calls)
            if len(task) < len(calls):
                self._returned.append(calls[len(task) :])
            return task
        fair_share = math.ceil((len(self._calls) - self._given) / self._pool.width)
        count = (
            math.ceil(min(self._size, max(fair_share, self._size // MOST_SHRINKING), WINDOW) / self._unit) * self._unit
        )
        task = self._fitting(self._calls.listed(self._given, self._given + count))
        self._given += len(task)
        return task

    def _fitting(self, calls: np.ndarray) -> np.ndarray:
        count = self._pool.room_for(calls)
        return calls if count >= len(calls) else calls[: max(count // self._unit, 1) * self._unit]

    def answered(self, task: np.ndarray, reply: Reply) -> None:
        if reply.is_declined:
            self._returned.append(task)
        else:
            self._size = max(_next_size(len(task), reply), self._least)


def _reply(pool: Pool, step: Step, future: Future[Any], task: np.ndarray) -> Reply | Future[Any]:
    def lost(how: str) -> str:
        rows = step.source.place(int(task[0, 0]), int(task[-1, 1]))
        return f"{how} {rows}. Finished calls are kept, so run the step again."

    if future.cancelled():
        raise DscacheError(lost("The executor cancelled the task that had"))
    try:
        return pool.follow_up(future)
    except WorkerDied as death:
        advice = "If memory ran out, use fewer workers or a smaller batch_size."
        raise DscacheError(f"{lost(f'A worker {death} while it had')} {advice}") from death.__cause__


def _next_size(calls: int, reply: Reply) -> int:
    seconds = max(TASK_SECONDS, reply.check_seconds / CHECK_SHARE, reply.start_seconds / START_SHARE)
    return min(int(calls * seconds / max(reply.seconds - reply.check_seconds, 1e-6)), MOST_GROWTH * calls)


class ExecutorPool(Pool):
    """A pool on the user's executor. Only our own tasks are ever cancelled, and the executor is left running."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._futures: list[Future[Any]] = []
        self.width = getattr(executor, "_max_workers", None) or os.cpu_count() or 1

    def _submit(self, *call: Any, executor: Any = None) -> Future[Any]:
        try:
            task: Future[Any] = (executor or self._executor).submit(*call)
        except RuntimeError as error:
            raise DscacheError(
                f"The executor takes no tasks: {error}. Start a new one and run the step again."
            ) from error
        self._futures = [*(future for future in self._futures if not future.done()), task]
        return task

    def _still_running(self) -> list[Future[Any]]:
        """Cancel the tasks that have not started, and return those that are running."""
        return [future for future in self._futures if not future.cancel() and not future.done()]
