"""The one lock of all passes. `datasets` reads shards and interleaved streams on threads, so they must take turns.

It is held for all the work of a pass except reading the input and running the function.
"""

from __future__ import annotations

import os
import threading

turn = threading.Condition()


def _renew() -> None:
    global turn
    turn = threading.Condition()


if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
    os.register_at_fork(after_in_child=_renew)
