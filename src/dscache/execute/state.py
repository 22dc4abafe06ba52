"""Finding out whether calls change what the function captured, which makes them depend on each other."""

from __future__ import annotations

import time
from collections.abc import Callable

from dscache.keys import Capture
from dscache.observe.attribution import ReadCredit

SHARE = 0.05  # Of a step's time, for hashing the captured values again.
ALLOWANCE_SECONDS = 0.2  # On top of that, so that a short step is checked often.


class StateFound(Exception):
    """A worker's calls changed these names. It has only its own copies, so its results are worthless."""


class Watch:
    def __init__(self, capture: Capture, credit: ReadCredit, on_state: Callable[[list[str]], None]) -> None:
        self.names: list[str] = []
        self.in_flight = False  # What unfinished calls hold open would look like state.
        self.cost = self._spent = 0.0
        self._capture, self._credit, self._on_state = capture, credit, on_state
        self._started = time.perf_counter()

    @property
    def affordable(self) -> bool:
        return self._spent <= SHARE * (time.perf_counter() - self._started) + ALLOWANCE_SECONDS

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    def check(self) -> None:
        """Only between calls."""
        if self.names or self.in_flight:
            return
        started = time.perf_counter()
        self.names = self._capture.changed(self._credit.shared())
        self._paid(started)
        if self.names:
            self._on_state(self.names)

    def sees_nothing_new(self) -> bool:
        """May be asked during a call, from any thread. False does not prove state."""
        if self.names:
            return True
        started = time.perf_counter()
        unchanged = self._capture.looks_unchanged()
        self._paid(started)
        return unchanged

    def _paid(self, started: float) -> None:
        self.cost = time.perf_counter() - started
        self._spent += self.cost
