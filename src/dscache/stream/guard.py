"""Checks during a pass that its key still describes the function: what it captures, what it read, and the date."""

from __future__ import annotations

import time
from collections.abc import Iterable

from dscache.observe.reads import Read, holds, read_change
from dscache.run.context import Context

TIME_SHARE = 0.015  # Of a pass, for checks between rows.
ALLOWANCE_SECONDS = 0.03  # On top of that, so that a short pass is checked before every row.
CHEAP_SECONDS = 0.001  # A check that takes no longer is made before and after every window.
GROWTH = 4  # However costly checks are, one is made each time that the rows have grown this many times.


class Guard:
    """Makes the checks, as often as their cost allows."""

    def __init__(self, context: Context) -> None:
        self._context, self._capture = context, context.capture
        self._started, self._spent, self._cost = time.perf_counter(), 0.0, 0.0
        self.next_time, self.next_row = 0.0, 1  # The next check is due at either.
        self.state: list[str] = []
        self.shared: list[Read] = []

    @property
    def is_cheap(self) -> bool:
        return self._cost < CHEAP_SECONDS

    def find_change(self, row: int, others: Iterable[Read]) -> str:
        """Name what has changed since the pass began, or return "". `others` are the reads of reused calls."""
        started, capture = time.perf_counter(), self._capture
        capture.activate()
        self.shared = self._context.attribution.shared()
        self.state = capture.changed(self.shared)
        found = ", ".join(self.state)
        if not found and (read := next((it for it in {*self.shared, *others} if not holds(it)), None)):
            found = read_change(read).name
        if not found and capture.is_outdated():
            found = "the date"
        self._cost = time.perf_counter() - started
        self._spent += self._cost
        earned = self._started + (self._spent - ALLOWANCE_SECONDS) / TIME_SHARE
        self.next_time = min(earned, started + self._cost / TIME_SHARE)
        if row >= self.next_row:
            self.next_row = row * GROWTH
        return found
