"""Checks whether calls change the values that the function captured, which makes each depend on those before it."""

from __future__ import annotations

import time
from collections.abc import Callable

from dscache.keys import Capture
from dscache.observe.attribution import ReadAttribution

TIME_SHARE = 0.05  # The share of a step's time that checks for state may take.
ALLOWANCE_SECONDS = 0.2  # On top of that, so that a short step is checked often.
LONGEST_PAUSE_SECONDS = 8.0  # A stuck call holds up the others for no longer than this.


class StateFound(Exception):
    """Raised when a worker's calls changed its own copies of these captured names, so its results are unusable."""


class StateCheck:
    """Hashes the function's captured values again to find state, and keeps count of the time that this takes."""

    def __init__(self, capture: Capture, attribution: ReadAttribution, on_state: Callable[[list[str]], None]) -> None:
        self.names: list[str] = []
        self.in_flight = False  # Whether async calls are running. What they hold open would look like state.
        self.cost = self._spent = 0.0
        self._capture, self._attribution, self._on_state = capture, attribution, on_state
        self._started = time.perf_counter()

    @property
    def affordable(self) -> bool:
        """Whether checks have so far taken no more than their share of the step's time."""
        return self._spent <= TIME_SHARE * (time.perf_counter() - self._started) + ALLOWANCE_SECONDS

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    def check(self, *, is_paused: bool = False) -> None:
        """Look for state, and report the names that changed. Calls in flight prevent that unless paused."""
        if self.names or (self.in_flight and not is_paused):
            return
        started = time.perf_counter()
        self.names = self._capture.changed(self._attribution.shared())
        self._paid(started)
        if self.names:
            self._on_state(self.names)

    def sees_nothing_new(self) -> bool:
        """Whether no further state shows. Any thread may ask during a call, but then False does not prove state."""
        if self.names:
            return True
        started = time.perf_counter()
        unchanged = self._capture.looks_unchanged()
        self._paid(started)
        return unchanged

    def _paid(self, started: float) -> None:
        self.cost = time.perf_counter() - started
        self._spent += self.cost


class PausePolicy:
    """Decides when overlapping calls, async or on threads, must pause so that a check for state can be trusted.

    What a running call holds open looks like state. So a commit goes ahead if nothing looks changed, and otherwise no
    new call starts until the running ones have ended and the check is made. Pauses count towards the time that checks
    may take. Once they have used it up, commits go unchecked until it recovers. The step checks once more as it ends.
    """

    def __init__(self, state_check: StateCheck) -> None:
        self._state_check = state_check
        self._since: float | None = None
        self._has_paused = False

    def is_needed(self) -> bool:
        """Whether calls must pause before the finished ones may be committed."""
        if self._has_paused and not self._state_check.affordable:
            return False
        return not self._state_check.sees_nothing_new()

    @property
    def is_pausing(self) -> bool:
        return self._since is not None

    def begin(self) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    @property
    def seconds_left(self) -> float:
        """How much longer the pause may wait for running calls."""
        return 0.0 if self._since is None else max(self._since + LONGEST_PAUSE_SECONDS - time.perf_counter(), 0.0)

    def end(self, *, is_idle: bool) -> None:
        """End the pause. State is checked only if no call is still running, which `is_idle` says."""
        assert self._since is not None
        try:
            if is_idle:
                self._state_check.check(is_paused=True)
        finally:
            self._state_check.charge(time.perf_counter() - self._since)
            self._since, self._has_paused = None, True
