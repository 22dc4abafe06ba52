"""Looking for state while several threads call the same live function."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dscache.execute.state import StateCheck

DRAIN_SECONDS = 8.0  # A stuck call holds up the others for no longer than this.


class _ThreadStateCheck(StateCheck):
    """What a call in flight holds open looks like state. So in doubt, the threads pause while one of them checks.

    All of that is skipped while it would take too large a share of the time. The step checks once more as it ends.
    """

    def __init__(self, state_check: StateCheck) -> None:
        """It stands in for `state_check`, which does the checking and keeps what it finds."""
        self.names, self.in_flight, self.cost = [], False, state_check.cost
        self._state_check, self._changed = state_check, threading.Condition()
        self._calling = self._pausing = 0
        self._checks, self._paused_at, self._is_over = 0, 0.0, False

    @property
    def affordable(self) -> bool:
        return True

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """Around a thread's task."""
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
        """The step is stopping, so no thread may hold back what it has finished."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def sees_nothing_new(self) -> bool:
        with self._changed:
            return self._is_over or not self._state_check.affordable or self._state_check.sees_nothing_new()

    def check(self) -> None:
        with self._changed:
            if not self._pausing and self.sees_nothing_new():
                return
            if not self._pausing:
                self._paused_at = time.perf_counter()
            checks, self._pausing = self._checks, self._pausing + 1
            self._changed.wait_for(lambda: self._checks > checks or self._is_over or self._all_pause(), DRAIN_SECONDS)
            if self._checks == checks:  # Otherwise another thread has checked for all.
                self._check_for_all()

    def _all_pause(self) -> bool:
        return self._pausing == self._calling

    def _check_for_all(self) -> None:
        try:
            if self._all_pause() and not self._is_over:
                self._state_check.check()
        finally:
            self._state_check.charge(time.perf_counter() - self._paused_at)
            self._checks, self._pausing = self._checks + 1, 0
            self._changed.notify_all()
