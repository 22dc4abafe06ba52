"""When the panel works, so that it never slows the steps that it shows."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

REST = 10  # After a job, this many times its length pass before the next.
CREDIT_SECONDS = 3  # Rest that was not needed can be spent on a burst of jobs, up to this much.
POLL_SECONDS = 1


@dataclass
class Paced:
    """A job that takes at most a tenth of the time, over a few seconds."""

    job: Callable[[], object]
    _due: float = 0.0

    def run(self) -> None:
        started = time.monotonic()
        self.job()
        self._due = max(self._due, started - CREDIT_SECONDS) + REST * (time.monotonic() - started)

    @property
    def wait(self) -> float:
        return max(self._due - time.monotonic(), 0.0)


def poll(job: Callable[[], object], goes_on: Callable[[], bool]) -> None:
    """Run a job every second or so on the kernel's event loop, which stands still while a cell computes."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:  # No kernel, so nobody sees the panel change either.
        return
    paced = Paced(job)

    def tick() -> None:
        if goes_on():
            paced.run()
            loop.call_later(max(paced.wait, POLL_SECONDS), tick)

    loop.call_later(POLL_SECONDS, tick)
