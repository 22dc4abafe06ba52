"""The one task that every kind of worker runs: do some calls, commit them, and answer with a small reply."""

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

from dscache import keys, scope
from dscache.engine.job import Desk, Job, Receipt, StateFound, Watch
from dscache.errors import DscacheError
from dscache.observe.credit import ReadCredit
from dscache.ship.pack import pack
from dscache.ship.unpack import unpack


class WorkerTraceback(Exception):
    """Shown as the cause of an error that was raised in a worker."""


@dataclass(frozen=True)
class Crash:
    """An error as text, with its pickle where it has one."""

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
        """The same type if this process can make one with the same message."""
        error: BaseException
        for make in (self._by_pickle, self._by_name):
            with suppress(Exception):
                if isinstance(error := make(), BaseException) and str(error) == self.message:
                    break
        else:
            place = f" (at {self.place})" * (self.place not in self.message)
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
    receipt: Receipt = field(default_factory=Receipt)
    seconds: float = 0.0
    check_seconds: float = 0.0
    crash: Crash | None = None
    error: BaseException | None = None  # From a thread, where it needs no packing.


class Stopped(BaseException):
    """The step has ended, so nobody waits for this task."""


@dataclass(frozen=True)
class Station:
    """What a worker keeps of a job between tasks."""

    job: Job
    ledger: ReadCredit
    watch: Watch

    @classmethod
    def of(cls, job: Job, capture: keys.Capture) -> Station:
        ledger = job.work.ledger(capture)
        return cls(job, ledger, Watch(capture, ledger, _give_up))

    @classmethod
    def unpack(cls, payload: bytes) -> Station:
        job: Job = unpack(payload)
        capture = job.work.describe()
        if capture.recipe.key != job.version.key:
            hashed = job.version.recipe()
            changes = keys.compare(keys.Recipe.from_json(hashed), capture.recipe) if hashed else []
            raise DscacheError(
                f"A worker would not run what was hashed here: {'; '.join(change.headline for change in changes[:3])}. "
                "Install the same versions of libraries on the workers, pass ignore= for what may differ, or run the "
                "step without workers."
            )
        capture.clear_caches()
        return cls.of(job, capture)

    def perform(self, spans: np.ndarray, rank: int | None, wanted: Callable[[], bool] = lambda: True) -> Reply:
        def go_on(_: Desk) -> None:
            if not wanted():
                raise Stopped

        desk, started, error = Desk(self.job, self.ledger, self.watch, rank, go_on), time.perf_counter(), None
        token = scope.inside_step.set(True)
        try:
            with desk:
                self.job.work.perform(spans, desk)
        except BaseException as caught:
            error = caught
        finally:
            scope.inside_step.reset(token)
        return Reply(desk.take_receipt(), time.perf_counter() - started, self.watch.cost, error=error)


def _give_up(names: list[str]) -> None:
    raise StateFound(*names)


def portable(reply: Reply) -> Reply:
    return replace(reply, crash=Crash.of(reply.error), error=None) if reply.error else reply


def payload_of(job: Job) -> bytes:
    work: Any = job.work
    return pack(replace(job, work=replace(work, options=replace(work.options, executor=None))))


def reseed() -> None:
    """A forked worker would repeat its parent's draws, and a spawned one those of a seed that was set on import."""
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int.from_bytes(os.urandom(7), "little"))
