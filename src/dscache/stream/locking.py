"""Keeps other threads and Ctrl-C from breaking into the bookkeeping of a pass.

`datasets` reads shards and interleaved streams on threads, so all passes share one lock. It is held for all their work
except reading the input and running the function.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dscache.execute.interrupts import Interrupts, unwinding_on_signals

lock = threading.RLock()
window_ended = threading.Condition(lock)


@contextmanager
def undisturbed() -> Iterator[Interrupts]:
    """Have Ctrl-C and SIGTERM wait until the block ends, or until `allowed` of the yielded object lets them in."""
    interrupts = Interrupts()
    with unwinding_on_signals(), interrupts.deferred():
        yield interrupts


def _renew() -> None:
    global lock, window_ended
    lock = threading.RLock()
    window_ended = threading.Condition(lock)


if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
    os.register_at_fork(after_in_child=_renew)
