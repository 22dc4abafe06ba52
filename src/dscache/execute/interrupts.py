"""Lets a signal stop the user's function at once, but never the saving of what it has finished."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Terminated(BaseException):
    """SIGTERM, on its way out to where the process ends as it would have."""


def _terminate(*_: object) -> None:
    raise Terminated


@contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    """A handler that the user's function has put in place of ours stays."""
    before = signal.getsignal(number)
    try:
        signal.signal(number, handler)
        yield
    finally:
        if signal.getsignal(number) == handler:
            signal.signal(number, before)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM would end the process on the spot. Inside this block, it first lets `finally` blocks run."""
    if not _is_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    try:
        with handling(signal.SIGTERM, _terminate):
            yield
    except Terminated:
        signal.raise_signal(signal.SIGTERM)
        raise


class Interrupts:
    """Inside `deferred`, Ctrl-C and SIGTERM wait for the next `allowed` block, or for the end."""

    def __init__(self) -> None:
        self._open = False
        self._pending: list[tuple[Any, int]] = []

    @contextmanager
    def deferred(self) -> Iterator[None]:
        try:
            with self._holding(signal.SIGINT), self._holding(signal.SIGTERM):
                yield
        finally:
            self._deliver()

    @contextmanager
    def _holding(self, number: int) -> Iterator[None]:
        handler, is_holding = signal.getsignal(number), True

        def hold(*_: object) -> None:
            self._pending.append((handler, number))
            if self._open or not is_holding:  # A handler of the user's may go on passing signals to this one.
                self._deliver()

        if not (_is_main_thread() and callable(handler)):
            yield
            return
        try:
            with handling(number, hold):
                yield
        finally:
            is_holding = False

    def _deliver(self) -> None:
        while self._pending:
            handler, number = self._pending.pop(0)
            handler(number, None)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._open = True
            self._deliver()
            yield
        finally:
            self._open = False
