"""Lets an interrupt stop the user's function at once, but never the saving of what it has finished."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    """Inside the `with` block, Ctrl-C waits for the next `allowed` block, or for the end."""

    def __init__(self) -> None:
        self._open = self._pending = False
        self._previous: Any = None

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._previous = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)
        if self._pending and kind is None:
            self._deliver()

    def _handle(self, *_: object) -> None:
        self._pending = True
        if self._open:
            self._deliver()

    def _deliver(self) -> None:
        self._pending = False
        self._previous(signal.SIGINT, None)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        if self._pending:
            self._deliver()
        self._open = True
        try:
            yield
        finally:
            self._open = False
