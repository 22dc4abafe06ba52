"""Lets saves to one URL take turns, on any store that can write, read and remove an object by its name.

The lock is an object with its holder's token. Few stores can write an object only if it is missing, and listings may
lag, so it is taken as in Lamport's fast mutual exclusion:

1. Write your token to a second object, the *turn*. See that the lock is still free, and write your claim to it.
2. If the turn is still yours, nobody else can have passed this way, and the lock is yours at once.
3. Otherwise wait until any holder would have put its own claim back. The lock is yours if your claim is still in it.

The holder writes a heartbeat every few seconds, and without one for `EXPIRY_SECONDS` it counts as dead. That goes to
the turn, since some mounts must remove a file to write it again, and a lock that is gone for a moment would look free.
"""

from __future__ import annotations

import io
import json
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

from dscache.fs import waiting
from dscache.fs.client import Client, RemoteError
from dscache.fs.files import digest_json, parse_json, patiently
from dscache.store import locks

Result = TypeVar("Result")

EXPIRY_SECONDS = 30.0
FIRST_BEAT_SECONDS, BEAT_SECONDS = 0.25, 5.0  # A holder writes again after as long as it has held, within these limits.
POLL_SECONDS = 2.0  # The longest pause between two looks at another's lock.
_FREE = b"free"  # What a lock is left with where objects cannot be removed.


class UrlLock:
    def __init__(self, client: Client, name: str) -> None:
        self._client, self._lock, self._turn = client, f"{name}.lock", f"{name}.turn"
        self._token = uuid.uuid4().hex
        self._sign_of_life: io.FileIO | None = None
        self._ended, self._is_claimed, self._is_lost = threading.Event(), False, False
        self._heartbeat: threading.Thread | None = None
        self._renewed, self._has_read = 0.0, False

    def acquire(self, on_wait: Callable[[str], None]) -> None:
        """Wait for the lock and take it. Call `release` afterwards, even if this raises."""
        with suppress(OSError):
            self._sign_of_life = locks.take(_sign_of_life(self._token))
        for tries in count(1):  # If nothing can be read back, the store shows new objects late, and no lock can work.
            if self._try(on_wait) or (tries == 2 and not self._has_read):
                break
        self._renewed = time.monotonic()
        self._heartbeat = waiting.start(self._keep_renewing)

    def is_held(self) -> bool:
        """Whether the lock is still this save's. Another takes it over if this one is suspended or cut off for long."""
        if time.monotonic() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()
        return not self._is_lost

    def release(self) -> None:
        self._ended.set()
        with self._sign_of_life or io.BytesIO(), suppress(RemoteError):
            if self._heartbeat:
                self._heartbeat.join(BEAT_SECONDS)
            if self._is_claimed and _holder(self._read(self._lock)) in (self._token, None):
                try:
                    self._ask(self._client.remove, self._turn, self._lock)
                except RemoteError:
                    self._write(self._lock, _FREE)
            self._is_claimed = False
        if not self._is_claimed:
            locks.clear(_sign_of_life(self._token))

    def _try(self, on_wait: Callable[[str], None]) -> bool:
        """Make one attempt, and return whether it took the lock."""
        free, started = self._wait_until_free(on_wait), time.monotonic()
        self._write(self._turn, self._claim(0))
        if self._read(self._lock) != free:
            return False
        self._is_claimed = True
        if free is not None:
            self._write(self._lock, self._claim(0))
        elif not self._ask(self._client.create, self._lock, self._claim(0)):
            self._is_claimed = False
            return False
        if self._read(self._turn) == self._claim(0):
            return True
        time.sleep(3 * FIRST_BEAT_SECONDS + 2 * (time.monotonic() - started))
        return self._read(self._lock) == self._claim(0)

    def _wait_until_free(self, on_wait: Callable[[str], None]) -> bytes | None:
        """Wait until there is no lock or only a dead save's, and return what it holds."""
        seen, started = None, time.monotonic()
        changed = started
        while (found := self._read(self._lock)) not in (None, _FREE, self._claim(0)):
            now, other = time.monotonic(), _sign_of_life(_holder(found))
            if (state := (found, self._read(self._turn))) != seen:
                seen, changed = state, now
            if now - changed > EXPIRY_SECONDS or (other.exists() and locks.is_held(other) is False):
                locks.clear(other)
                break
            if now - started > locks.NOTICE_SECONDS:
                on_wait("another process")
            time.sleep(min(locks.POLL_SECONDS + (now - started) / 4, POLL_SECONDS))
        return found

    def _keep_renewing(self) -> None:
        started = time.monotonic()
        while not self._ended.wait(min(max(time.monotonic() - started, FIRST_BEAT_SECONDS), BEAT_SECONDS)):
            with suppress(BaseException):  # The save's own requests will meet the trouble, and report it.
                self._renew()

    def _renew(self) -> None:
        if is_overwritten := _holder(self._read(self._lock)) != self._token:
            turn = parse_json(self._read(self._turn) or b"") or {}
            is_overdue = time.monotonic() - self._renewed > EXPIRY_SECONDS
            self._is_lost |= is_overdue or bool(turn.get("beat") and turn.get("token") != self._token)
        if not self._is_lost and not self._ended.is_set():
            if is_overwritten:
                self._write(self._lock, self._claim(0))
            self._write(self._turn, self._claim(time.time_ns()))
            self._renewed = time.monotonic()

    def _claim(self, beat: int) -> bytes:
        return json.dumps({"token": self._token, "beat": beat}).encode()

    def _read(self, name: str) -> bytes | None:
        found = self._ask(self._client.read_if_there, name)
        self._has_read |= found is not None
        return found

    def _write(self, name: str, content: bytes) -> None:
        self._ask(self._client.write_bytes, name, content)

    def _ask(self, request: Callable[..., Result], *arguments: object) -> Result:
        return self._client.ask(lambda: patiently(request, *arguments))


def _holder(claim: bytes | None) -> object:
    return (parse_json(claim or b"") or {}).get("token")


def _sign_of_life(token: object) -> Path:
    """A local file that a save keeps locked. So a later save on this machine sees at once if that one has died."""
    return Path(tempfile.gettempdir(), f"dscache-{digest_json(token)}.lock")
