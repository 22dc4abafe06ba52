"""Keeps what dscache itself reads out of what a user's function is seen to read."""

from __future__ import annotations

import threading


class _Thread(threading.local):
    is_muted = False


_thread = _Thread()


class unobserved:
    """A context in which this thread's reads are not recorded.

    It is a class for speed, since it is entered for every read. It must not set a context variable, because the garbage
    collector may enter it while another is being set.
    """

    def __enter__(self) -> None:
        self._before, _thread.is_muted = _thread.is_muted, True

    def __exit__(self, *_: object) -> None:
        _thread.is_muted = self._before


def is_muted() -> bool:
    return _thread.is_muted
