"""The task that every kind of worker runs: make some calls, commit them, and answer with a small reply."""

from __future__ import annotations

import os
import pickle
import random
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dscache import keys
from dscache.errors import DscacheError
from dscache.execute.caller import new_attribution, performing
from dscache.execute.interrupts import Terminated
from dscache.execute.job import Job, Receipt
from dscache.execute.state_check import StateCheck, StateFound
from dscache.execute.workers.pack import pack
from dscache.execute.workers.unpack import unpack
from dscache.observe.attribution import ReadAttribution


class WorkerTraceback(Exception):
    """A worker's traceback, shown as the cause of the error that was raised there."""


@dataclass(frozen=True)
class Crash:
    """An error in a form that can cross processes: as text, and as a pickle if it has one."""

    module: str
    name: str
    message: str
    place: str
    trace: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> Crash:
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        kind, trace = type(error), "".join(traceback.format_exception(error))
        return cls(kind.__module__, kind.__qualname__, str(error), getattr(error, "dscache_place", ""), trace, pickled)

    def error(self) -> BaseException:
        """Rebuild the error with its own type and message if possible, and otherwise as a `DscacheError`."""
        error: BaseException
        for make in (self._by_pickle, self._by_name):
            with suppress(Exception):
                if isinstance(error := make(), BaseException) and str(error) == self.message:
                    break
        else:
            place = "" if self.place in self.message else f" (at {self.place})"
            error = DscacheError(f"A worker raised {self.name}: {self.message}{place}\n\n{self.trace}")
        vars(error)["dscache_place"] = self.place
        error.__cause__ = WorkerTraceback(f"\n{self.trace}")
        return error

    def _by_pickle(self) -> Any:
        return pickle.loads(self.pickled)

    def _by_name(self) -> Any:
        kind: Any = sys.modules[self.module]
        for name in self.name.split("."):
            kind = getattr(kind, name)
        return kind.__new__(kind, self.message)


@dataclass
class Reply:
    """The outcome of a task, and how long it took."""

    receipt: Receipt = field(default_factory=Receipt)
    seconds: float = 0.0
    check_seconds: float = 0.0
    crash: Crash | None = None
    error: BaseException | None = None  # From a thread, where it needs no packing.
    is_declined: bool = False  # Its calls are still to be made.
    start_seconds: float = 0.0  # If each task gets a new process: how long that took.


class Stopped(BaseException):
    """Raised inside a task to end it, because its step has ended."""


@dataclass(frozen=True)
class TaskRunner:
    """Runs one job's tasks on a worker, and keeps its reads and its check for state between them."""

    job: Job
    attribution: ReadAttribution
    state_check: StateCheck

    @classmethod
    def of(cls, job: Job, capture: keys.Capture) -> TaskRunner:
        attribution = new_attribution(job.step, capture)
        return cls(job, attribution, StateCheck(capture, attribution, _raise_state_found))

    @classmethod
    def unpack(cls, payload: bytes) -> TaskRunner:
        """Rebuild a job on a worker, and raise unless its function has the key that the parent computed."""
        with keys.ThreadSettings.here().applied():  # The sender's come with the job, and must not outlast it here.
            job: Job = unpack(payload)
            capture = job.step.describe()
        if not capture.matches(job.recipe):
            changes = keys.compare(job.recipe, capture.recipe)
            raise DscacheError(
                f"A worker would not run what was hashed here: {'; '.join(change.headline for change in changes[:3])}. "
                "Install the same versions of libraries on the workers, pass ignore= for what may differ, or run the "
                "step without workers."
            )
        capture.clear_caches()
        return cls.of(job, capture)

    def perform(
        self,
        calls: np.ndarray,
        rank: int | None,
        wanted: Callable[[], bool] = lambda: True,
        tick: Callable[[], None] = lambda: None,
    ) -> Reply:
        """Make some calls for as long as they are `wanted`. `tick` is called between them, and while they wait."""
        reply, started = Reply(), time.perf_counter()

        def receive(receipt: Receipt) -> None:
            reply.receipt.add(receipt)
            tick()
            if not wanted():
                raise Stopped
            if self.job.limit:
                self.job.limit.check(reply.receipt.failures)

        try:
            with (
                self.job.settings.applied(),
                self.job.writer.keeping_digests(),
                performing(self.job, self.attribution, self.state_check, rank, receive, wanted) as perform,
            ):
                perform(calls)
        except Terminated:
            raise
        except BaseException as error:
            reply.error = error
        return replace(reply, seconds=time.perf_counter() - started, check_seconds=self.state_check.cost)


def _raise_state_found(names: list[str]) -> None:
    raise StateFound(*names)


def portable(reply: Reply) -> Reply:
    """The reply with its error as a `Crash`, so that it can be sent to another process."""
    return replace(reply, crash=Crash.of(reply.error), error=None) if reply.error else reply


def pack_job(job: Job) -> bytes:
    return pack(replace(job, step=job.step.with_options(executor=None)))


def reseed() -> None:
    """Seed the global random generators anew, so that a worker repeats no draws of its parent or of another."""
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int.from_bytes(os.urandom(7), "little"))
