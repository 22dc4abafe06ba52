"""Keeps what dscache itself reads out of what a user's function is seen to read."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


@contextmanager
def unobserved() -> Iterator[None]:
    """The garbage collector may bring us here while a context variable is being set, so this must not set one."""
    before, _thread.muted = is_muted(), True
    try:
        yield
    finally:
        _thread.muted = before


def is_muted() -> bool:
    return getattr(_thread, "muted", False)
