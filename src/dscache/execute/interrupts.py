"""Lets Ctrl-C and SIGTERM stop the user's function at once, but never break into a commit or a clean-up."""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from types import FrameType
from typing import Any

WAITING = "Waiting for the calls in flight, to keep them. Interrupt again to stop at once."
PAUSE_SECONDS, MOST_PAUSES = 0.002, 50  # A `with` block that takes longer to enter or leave is waiting for something.
_FRAGILE = ("__enter__", "__exit__", "__del__")


class Terminated(BaseException):
    """Raised on SIGTERM, so that clean-up runs before the signal ends the process."""


def signal_main_thread(number: int) -> None:
    if hasattr(signal, "pthread_kill"):  # Only a real signal ends a sleep.
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        _thread.interrupt_main(signal.Signals(number))


@contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    """Install a signal handler for the block. If the user's function replaces it meanwhile, that handler stays."""
    before = signal.getsignal(number)
    try:
        signal.signal(number, handler)
        yield
    finally:
        if signal.getsignal(number) == handler:
            signal.signal(number, before)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


_sigterm_is_ours = False


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Inside this block, Ctrl-C and SIGTERM let every `with` block clean up. SIGTERM then ends the process."""
    handler = signal.getsignal(signal.SIGINT)
    takes_sigint = _is_main_thread() and callable(handler)
    takes_sigterm = _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with (
        _DelayingHandler(signal.SIGINT, handler).installed() if takes_sigint else nullcontext(),
        _unwinding_on_sigterm() if takes_sigterm else nullcontext(),
    ):
        yield


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `Terminated` in the block, and then end the process whatever became of that exception."""
    global _sigterm_is_ours
    was_sent = False

    def terminate(*_: object) -> None:
        nonlocal was_sent
        was_sent = True
        raise Terminated

    try:
        _sigterm_is_ours = True
        with _DelayingHandler(signal.SIGTERM, terminate).installed():
            yield
    finally:
        _sigterm_is_ours = False
        if was_sent:
            signal.raise_signal(signal.SIGTERM)


def _release_sigterm() -> None:
    """Restore the default handling of SIGTERM in a child that was forked during a step, as a process pool expects."""
    if _sigterm_is_ours and getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_sigterm)


class _DelayingHandler:
    """A signal handler that waits while a `with` block is entered or left, so that its clean-up is not skipped."""

    def __init__(self, number: int, handler: Any) -> None:
        self._number, self._handler = number, handler
        self._outside = set(_stack(sys._getframe(1)))
        self._owed: list[int] = []  # Whoever pops an entry delivers it.
        self._pauses = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with handling(self._number, self._handle):
                yield
        finally:
            self._outside, self._pauses = set(), MOST_PAUSES
            if self._claim():
                self._handler(self._number, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        inside = takewhile(lambda caller: caller not in self._outside, _stack(frame))
        if self._pauses < MOST_PAUSES and any(map(_is_fragile, inside)):
            self._pauses += 1
            self._owed.append(number)
            _thread.start_new_thread(self._send_again, ())  # `threading` takes locks, which this thread may hold.
        else:
            self._pauses = 0
            self._handler(number, frame)

    def _send_again(self) -> None:
        time.sleep(PAUSE_SECONDS)
        if self._claim():
            signal_main_thread(self._number)

    def _claim(self) -> bool:
        with suppress(IndexError):
            return bool(self._owed.pop())
        return False


def _is_fragile(frame: FrameType) -> bool:
    """Whether an exception in a frame would skip a `with` block's clean-up, or be swallowed by a finalizer."""
    return frame.f_code.co_name in _FRAGILE or frame.f_globals.get("__name__") in ("weakref", "_weakrefset")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


class Interrupts:
    """Defers Ctrl-C and SIGTERM. Inside `deferred`, they wait for the next `allowed` block, or for the end."""

    def __init__(self) -> None:
        self._open = False
        self._pending: list[tuple[Any, int]] = []
        self._holds: dict[int, Any] = {}

    @contextmanager
    def deferred(self) -> Iterator[None]:
        try:
            with self._holding(signal.SIGINT), self._holding(signal.SIGTERM):
                yield
        finally:
            self._deliver()

    @contextmanager
    def _holding(self, number: int) -> Iterator[None]:
        handler: Any = signal.getsignal(number)
        is_holding = True

        def hold(_: int, frame: FrameType | None) -> None:
            if self._open or not is_holding:  # A handler of the user's may go on passing signals to this one.
                handler(number, frame)
            else:
                self._pending.append((handler, number))

        if not (_is_main_thread() and callable(handler)):
            yield
            return
        try:
            self._holds[number] = hold
            with handling(number, hold):
                yield
        finally:
            is_holding = False

    @property
    def are_deferred(self) -> bool:
        """Whether signals are still deferred. False if the user's function has installed its own handler."""
        return all(signal.getsignal(number) is hold for number, hold in self._holds.items())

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
