"""Lets this process make a worker's calls while that worker starts, so that a short step does not wait for it."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from dscache.execute.workers.task import Reply, TaskRunner, portable
from dscache.keys import Capture
from dscache.keys.implicit import process_settings


class LocalWorker:
    """Calls a copy of the function, as a worker does, so the objects that the function captured stay untouched."""

    def __init__(self, job: bytes, capture: Capture) -> None:
        self._job: bytes | None = job
        self._capture = capture
        self._runner: TaskRunner | None = None

    def is_able(self) -> bool:
        """Make the copy, and return whether there is one. If that fails, a worker will say why."""
        job, self._job = self._job, None
        if job:
            with suppress(Exception):
                self._runner = TaskRunner.unpack(job)
        return self._runner is not None

    def perform(self, calls: np.ndarray, tick: Callable[[], None]) -> Reply:
        assert self._runner
        with _as_another_process():
            reply = self._runner.perform(calls, None, tick=tick)
        return portable(reply)  # An error then has the user's own class, and not the copy of it.

    def leave(self) -> None:
        self._runner = None
        self._capture.activate()


@contextmanager
def _as_another_process() -> Iterator[None]:
    """Seed the global generators anew for the block. Afterwards, undo its draws and what it set for the process."""
    with ExitStack() as undo:
        undo.callback(_set_variables, dict(os.environ))
        undo.callback(os.chdir, os.getcwd())
        undo.callback(process_settings.change_to, process_settings.current(per_thread=False))
        undo.callback(random.setstate, random.getstate())
        random.seed()
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        legacy = np.random.mtrand  # Seeding its generator in place would erase where that one's entropy came from.
        undo.callback(legacy.set_bit_generator, legacy.get_bit_generator())
        legacy.set_bit_generator(np.random.MT19937())
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.seed()
        yield


def _set_variables(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})
