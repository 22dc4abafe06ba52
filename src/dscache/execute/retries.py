"""Implements `retries`: whether a failed call is tried again, and how long it and the other calls wait."""

from __future__ import annotations

import math
import mmap
import os
import random
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from dscache.display.report import duration
from dscache.errors import DscacheError
from dscache.muting import unobserved

LONGEST_PAUSE = 600.0  # Seconds. A server that holds back all calls for longer stops the step.
MOST_FREE_TRIES = 20  # For one call, so that a row that is always limited does not hold up the others for ever.
HEAD_START = 0.2  # Seconds. After a pause, the calls that were turned away most often go first.
_TRANSIENT = (408, 409, 425, 429)  # The statuses from 400 to 499 that a further try can get past.
_TRANSIENT_CODES = ("Throttl", "LimitExceeded", "ThroughputExceeded", "RequestTimeout")  # AWS sends these with a 400.
_NO_QUOTA = "insufficient_quota"  # OpenAI and servers like it send this with a 429.
_MOST_CAUSES = 8
_UNTIL, _SINCE, _SUCCESS = range(3)
_jitter = random.Random()


class PausedTooLong(DscacheError):
    """Raised when a server has held back all calls for too long. No row is at fault, so it is never skipped."""


class Pause:
    """The pause that a server has asked of all the calls of a step. Its times are those of `time.monotonic`."""

    def __init__(self, path: str = "", host: str = "") -> None:
        """Start with no pause, or join the one that the processes of `host` share through the file at `path`."""
        self._path, self._host, self._announced = path, host, 0.0
        self._times: Any = [-math.inf, math.inf, -math.inf]
        if path and host == socket.gethostname():
            with suppress(OSError, ValueError), open(path, "r+b") as file:
                self._times = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def __reduce__(self) -> tuple[Any, ...]:
        return Pause, (self._path, self._host)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Share this pause, inside the block, with the copies that worker processes on this machine get."""
        own = self._times
        with suppress(OSError):
            descriptor, self._path = tempfile.mkstemp(prefix="dscache-")
            with open(descriptor, "wb") as file:
                file.write(bytes(8 * len(own)))
            self._host = socket.gethostname()
            self._times = Pause(self._path, self._host)._times
            for place, value in enumerate(own):
                self._times[place] = value
        try:
            yield
        finally:
            self._times = list(self._times)  # Windows keeps a file that is still mapped.
            with suppress(OSError):
                os.unlink(self._path)

    def extend(self, seconds: float) -> None:
        times, now = self._times, time.monotonic()
        times[_UNTIL], times[_SINCE] = max(times[_UNTIL], now + seconds), min(times[_SINCE], now)

    def note_answer(self, *, is_success: bool) -> None:
        """Note that a call has ended without the server asking for a wait."""
        self._times[_SINCE] = math.inf
        if is_success:
            self._times[_SUCCESS] = time.monotonic()

    @property
    def end(self) -> float:
        return float(self._times[_UNTIL])

    @property
    def last_success(self) -> float:
        return float(self._times[_SUCCESS])

    def refuse_if_too_long(self) -> None:
        if (seconds := self.end - min(self._times[_SINCE], time.monotonic())) > LONGEST_PAUSE:
            raise PausedTooLong(
                f"The server has asked calls to wait for {duration(seconds)} in all, and `retries` waits for "
                f"{duration(LONGEST_PAUSE)} at most. Finished calls are kept, so run the step again later."
            )

    def news(self) -> list[str]:
        """The note to show when the first wait begins, or one that is much longer than those before."""
        if not 2 * self._announced < (seconds := self.end - time.monotonic()) <= LONGEST_PAUSE:
            return []
        self._announced = math.ceil(seconds)
        return [f"The server limits the rate of calls, so all of them wait for {self._announced} s."]


class Tries:
    """The tries of one call. Before each, the caller waits until `wait_left` is 0."""

    def __init__(self, retries: int, pause: Pause) -> None:
        self._retries, self._pause = retries, pause
        self._used = self._limited = 0
        self._not_before, self._last_failure = -math.inf, time.monotonic()

    def wait_left(self) -> float:
        """The seconds to wait before the next try. Another call may make the wait longer meanwhile."""
        left = max(self._not_before, self._pause.end + HEAD_START / (1 + self._limited)) - time.monotonic()
        if left <= 0:
            return 0.0
        self._pause.refuse_if_too_long()
        return left

    def succeeded(self) -> None:
        self._pause.note_answer(is_success=True)

    def go_on_after(self, error: Exception) -> bool:
        """Whether the call gets another try after an error. A rate limit costs none while others get through."""
        with unobserved():
            answer = _response_behind(error)
        others_succeed, self._last_failure = self._pause.last_success > self._last_failure, time.monotonic()
        if answer.is_final or not answer.is_limit:
            self._pause.note_answer(is_success=False)
        if answer.is_final:
            return False
        if answer.is_limit:
            self._limited += 1
            self._pause.extend(self._back_off(1.0) if answer.retry_after is None else answer.retry_after)
            self._pause.refuse_if_too_long()
        self._not_before = time.monotonic() + self._back_off(0.1)
        self._used += not (answer.is_limit and others_succeed and self._limited <= MOST_FREE_TRIES)
        return self._used <= self._retries

    def _back_off(self, first: float) -> float:
        return min(first * 2.0 ** min(self._used, 10), 30) * _jitter.uniform(0.75, 1.25)


@dataclass(frozen=True)
class _ServerResponse:
    """What a server said to a failed request."""

    is_limit: bool = False
    is_final: bool = False
    retry_after: float | None = None


def _response_behind(error: BaseException) -> _ServerResponse:
    """The server's response, taken from the first error in a chain of causes that has an HTTP status."""
    is_cause = True  # An error that was only being handled may be about another request.
    for _ in range(_MOST_CAUSES):
        if answer := _response_in(error):
            return answer if is_cause or not answer.is_final else _ServerResponse()
        if (earlier := error.__cause__ or error.__context__) is None:
            break
        is_cause, error = is_cause and earlier is error.__cause__, earlier
    return _ServerResponse()


def _response_in(error: BaseException) -> _ServerResponse | None:
    """The server's response in one error, read from the error itself or its `response` (a dict in botocore)."""
    response = _field(error, "response")
    holders = (response, error, _field(response, "ResponseMetadata"))
    statuses = (_field(holder, name) for holder in holders for name in ("status_code", "status", "HTTPStatusCode"))
    status = next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)
    if status is None:
        return None
    headers = {}
    for found in (_field(holder, name) for holder in holders for name in ("headers", "HTTPHeaders")):
        with suppress(AttributeError, TypeError):
            headers.update({str(name).lower(): str(value) for name, value in found.items()})
    if status == 429 and any(_NO_QUOTA in str(text) for text in (error, _field(response, "text"))):
        return _ServerResponse(is_final=True)
    seconds, code = _retry_after(headers), str(_field(_field(response, "Error"), "Code"))
    passes = status >= 500 or status in _TRANSIENT or any(part in code for part in _TRANSIENT_CODES)
    if status == 429 or (seconds is not None and (passes or status == 403)):  # GitHub limits with a 403.
        return _ServerResponse(is_limit=True, retry_after=seconds)
    return _ServerResponse(is_final=not passes)


def _field(holder: Any, name: str) -> Any:
    with suppress(Exception):  # Also a property that raises, as the text of a response that was not read.
        return holder[name] if isinstance(holder, dict) else getattr(holder, name)
    return None


def _retry_after(headers: dict[str, str]) -> float | None:
    """The seconds that the headers ask a client to wait, if any. A date counts from the server's own clock."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    if (end := _time_in(headers.get("retry-after", ""))) is None:
        return None
    return max(end - (_time_in(headers.get("date", "")) or time.time()), 0.0)


def _time_in(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return None
