"""What every kind of step offers the engine, and the desk at which one process works on it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from dscache.engine.interrupts import Interrupts
from dscache.engine.layout import Layout
from dscache.engine.plan import Done, Plan
from dscache.keys import Capture
from dscache.observe.credit import ReadCredit, dump_reads
from dscache.options import Options
from dscache.report import Failure
from dscache.store.cache import Version
from dscache.store.chunks import Chunk, Content, write_chunk

CHUNK_SECONDS = 5.0
CHUNK_BYTES = 32 << 20
CHUNK_VARIANTS = 64


class Work(Protocol):
    """A map, a filter or a generator. Its calls are spans of positions, as an array of starts and stops."""

    @property
    def function(self) -> Any: ...
    @property
    def options(self) -> Options: ...
    @property
    def rows(self) -> int | None: ...
    @property
    def identity(self) -> str:
        """Stands for the input."""

    @property
    def arrangement(self) -> object:
        """The options that shape the result without touching a call."""

    @property
    def columns(self) -> list[str]: ...
    @property
    def fingerprints(self) -> list[str]: ...
    def describe(self) -> Capture: ...
    def ledger(self, capture: Capture) -> ReadCredit: ...
    def plan(self, chunks: list[Chunk]) -> Plan: ...
    def perform(self, spans: np.ndarray, desk: Desk) -> None: ...
    def adopt(self, plan: Plan, chunks: list[Chunk]) -> Plan:
        """The plan with the calls of chunks that this run wrote."""

    def count(self, done: Done) -> int: ...
    def place(self, start: int, stop: int) -> str: ...
    def failure(self, position: int, error: str) -> Failure: ...
    def assemble(self, plan: Plan, version: Version) -> Layout: ...
    def load(self, layout: Layout) -> list[Any]: ...


@dataclass(frozen=True)
class Job:
    work: Work
    version: Version
    run: int


@dataclass
class Receipt:
    """What came of some calls. It is small, since the outputs are in the store."""

    chunks: list[Chunk] = field(default_factory=list)
    failures: list[tuple[int, str]] = field(default_factory=list)
    rows: int = 0


class StateFound(Exception):
    """Calls changed what the function captured, in a place where that makes them worthless."""


class Watch:
    """Hashes again to see whether calls change what the function captured, using a small share of the time."""

    def __init__(self, capture: Capture, ledger: ReadCredit, on_state: Callable[[list[str]], None]) -> None:
        self.names: list[str] = []
        self.paused = False  # While calls are in flight, what they hold open would look like state.
        self.cost = self._spent = 0.0
        self._capture, self._ledger, self._on_state = capture, ledger, on_state
        self._started = time.perf_counter()

    @property
    def affordable(self) -> bool:
        return self._spent <= 0.05 * (time.perf_counter() - self._started + 4)

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    def check(self, *, always: bool = False) -> None:
        if self.names or self.paused or not (always or self.affordable):
            return
        started = time.perf_counter()
        self.names = self._capture.changed(self._ledger.shared())
        self.cost = time.perf_counter() - started
        self._spent += self.cost
        if self.names:
            self._on_state(self.names)


class Desk:
    """Collects finished calls, and commits them as chunks on bytes, on time, and on the way out."""

    def __init__(
        self, job: Job, ledger: ReadCredit, watch: Watch, rank: int | None, on_progress: Callable[[Desk], None]
    ) -> None:
        self.job, self.ledger, self.watch, self.rank = job, ledger, watch, rank
        self.interrupts = Interrupts()
        self._receipt, self._on_progress = Receipt(), on_progress
        self._parts: list[Content] = []
        self._variants: set[str] = set()
        self._bytes, self._opened = 0, time.perf_counter()

    def __enter__(self) -> Desk:
        self.interrupts.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self.watch.check(always=True)
            self._commit()
        finally:
            self.interrupts.__exit__(*error)

    def take_receipt(self) -> Receipt:
        receipt, self._receipt = self._receipt, Receipt()
        return receipt

    def add(self, content: Content, rows: int) -> None:
        self._parts.append(content)
        self._receipt.rows += rows
        self._variants.update(content.legend["variants"])
        self._bytes += content.calls.nbytes + sum(batch.nbytes for batch in content.outputs)
        if self._bytes > CHUNK_BYTES or len(self._variants) > CHUNK_VARIANTS:
            self._checkpoint()

    def fail(self, position: int, error: str) -> None:
        self._receipt.failures.append((position, error))

    def tick(self) -> None:
        """Called between calls."""
        if not self.watch.cost:
            self.watch.check()
        if self._parts and time.perf_counter() - self._opened > CHUNK_SECONDS:
            self._checkpoint()
        self._on_progress(self)

    def _checkpoint(self) -> None:
        self.watch.check()
        self._commit()

    def _commit(self) -> None:
        parts, self._parts, self._bytes, self._variants = self._parts, [], 0, set()
        if parts:
            shared = self.ledger.confirmed(self.ledger.shared())
            self._receipt.chunks.append(write_chunk(self.job.version, self.job.run, parts, shared))
        self._opened = time.perf_counter()

    def own_reads(self, reads: Sequence[Sequence[Any]]) -> pa.Array:
        return pa.array([dump_reads(self.ledger.confirmed(own)) for own in reads], pa.large_string())
