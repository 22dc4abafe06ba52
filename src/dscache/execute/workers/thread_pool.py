"""The back end for a `ThreadPoolExecutor`, whose threads all call the same live function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from dscache.errors import DscacheError
from dscache.execute.interrupts import WAITING, Interrupts
from dscache.execute.job import Receipt
from dscache.execute.state_check import PausePolicy, StateCheck
from dscache.execute.workers.schedule import GRACE_SECONDS, POLL_SECONDS, ExecutorPool
from dscache.execute.workers.task import Reply, TaskRunner


class ThreadPool(ExecutorPool):
    """Runs tasks on the user's thread pool. It adds the rank of each new thread to `ranks`."""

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
        """Stop the tasks. After an interrupt, wait for the calls in flight, until a second interrupt."""
        self._is_wanted = False
        self._state_check.end()
        if kind is not KeyboardInterrupt:
            wait(self._still_running(), GRACE_SECONDS)
        elif wait(self._still_running(), POLL_SECONDS).not_done:
            self._receive(Receipt(notes=[WAITING]))
            while wait(self._still_running(), POLL_SECONDS).not_done:
                pass


def _is_on_thread_of(executor: ThreadPoolExecutor) -> bool:
    """Whether this thread belongs to an executor. The lock waits until `submit` has listed a new thread."""
    with getattr(executor, "_shutdown_lock", nullcontext()):
        return threading.current_thread() in getattr(executor, "_threads", ())


class _ThreadStateCheck(StateCheck):
    """The check for state that a pool's threads share. In a pause, they all wait while one of them checks."""

    def __init__(self, state_check: StateCheck) -> None:
        """Wrap `state_check`, which does the checking and keeps what it finds."""
        self.names, self.in_flight, self.cost = [], False, state_check.cost
        self._state_check, self._changed = state_check, threading.Condition()
        self._calling = self._pausing = 0
        self._policy, self._checks, self._is_over = PausePolicy(state_check), 0, False

    @property
    def affordable(self) -> bool:
        return True

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """Count this thread as making calls inside the block. It first waits for a pause that is under way."""
        with self._changed:
            self._changed.wait_for(lambda: not self._pausing)
            self._calling += 1
        try:
            yield
        finally:
            with self._changed:
                self._calling -= 1
                self._changed.notify_all()

    def end(self) -> None:
        """End all pauses because the step is stopping, so that every thread commits what it has finished."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def sees_nothing_new(self) -> bool:
        with self._changed:  # Every task ends with a commit, which is too often for a slow look.
            return self._is_over or not self._state_check.affordable or not self._policy.is_needed()

    def check(self, *, is_paused: bool = False) -> None:
        with self._changed:
            if not self._policy.is_pausing and self.sees_nothing_new():
                return
            self._policy.begin()
            checks, self._pausing = self._checks, self._pausing + 1
            self._changed.wait_for(
                lambda: self._checks > checks or self._is_over or self._all_pause(), self._policy.seconds_left
            )
            if self._checks == checks:  # Otherwise another thread has checked for all.
                self._check_for_all()

    def _all_pause(self) -> bool:
        return self._pausing == self._calling

    def _check_for_all(self) -> None:
        try:
            self._policy.end(is_idle=self._all_pause() and not self._is_over)
        finally:
            self._checks, self._pausing = self._checks + 1, 0
            self._changed.notify_all()
