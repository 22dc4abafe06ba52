"""Keeps what dscache itself reads out of what a user's function is seen to read."""

from __future__ import annotations

import threading


class _Thread(threading.local):
    is_muted = False


_thread = _Thread()


class unobserved:
    """A context in which this thread's reads are not seen. It is a class because it is entered for every read.

    The garbage collector may bring us here while a context variable is being set, so this must not set one.
    """

    def __enter__(self) -> None:
        self._before, _thread.is_muted = _thread.is_muted, True

    def __exit__(self, *_: object) -> None:
        _thread.is_muted = self._before


def is_muted() -> bool:
    return _thread.is_muted
