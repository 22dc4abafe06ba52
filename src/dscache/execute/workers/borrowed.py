"""Running tasks on an executor that the user brings. It stays theirs: we cancel our tasks, and leave it running."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from dscache.errors import DscacheError
from dscache.execute.interrupts import WAITING, Interrupts
from dscache.execute.job import Receipt
from dscache.execute.workers.crowd import _ThreadStateCheck
from dscache.execute.workers.schedule import POLL_SECONDS, Pool
from dscache.execute.workers.task import Reply, TaskRunner

GRACE_SECONDS = 2.0  # For tasks that are running when the step stops.


class ExecutorPool(Pool):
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
        """After cancelling the tasks that have not started."""
        return [future for future in self._futures if not future.cancel() and not future.done()]


class ThreadPool(ExecutorPool):
    """They share the live function. `ranks` has the rank of each thread, and is added to."""

    def __init__(
        self,
        executor: ThreadPoolExecutor,
        runner: TaskRunner,
        ranks: dict[int, int],
        receive: Callable[[Receipt], None],
    ) -> None:
        super().__init__(executor)
        self._state_check = _ThreadStateCheck(runner.state_check)
        self._runner, self._receive, self._is_wanted = replace(runner, state_check=self._state_check), receive, True
        self._ranks, self._lock = ranks, threading.Lock()
        if _is_on_thread_of(executor):
            raise DscacheError(
                "The step runs on a thread of its own executor, so it could wait for itself for ever. Give it another."
            )

    def submit(self, calls: np.ndarray) -> Future[Any]:
        with Interrupts().deferred():  # Otherwise a thread could start on a task that nobody then waits for.
            return self._submit(self._perform, calls)

    def _perform(self, calls: np.ndarray) -> Reply:
        with self._lock:
            rank = self._ranks.setdefault(threading.get_ident(), len(self._ranks))
        with self._state_check.taking_part():
            return self._runner.perform(calls, rank, lambda: self._is_wanted)

    def __exit__(self, kind: object, *_: object) -> None:
        """After an interrupt, calls in flight may finish and be kept. A second interrupt ends that wait."""
        self._is_wanted = False
        self._state_check.end()
        if kind is not KeyboardInterrupt:
            wait(self._still_running(), GRACE_SECONDS)
        elif wait(self._still_running(), POLL_SECONDS).not_done:
            self._receive(Receipt(notes=[WAITING]))
            while wait(self._still_running(), POLL_SECONDS).not_done:
                pass


def _is_on_thread_of(executor: ThreadPoolExecutor) -> bool:
    """`submit` lists a new thread only after starting it, and holds this lock until then."""
    with getattr(executor, "_shutdown_lock", nullcontext()):
        return threading.current_thread() in getattr(executor, "_threads", ())
