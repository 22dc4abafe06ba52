"""What a cluster's worker does with a task, and the messages that it exchanges with the parent.

A worker that cannot see the cache writes its chunks to an outbox on its own disk, from which the parent fetches a few
at a time.
"""

from __future__ import annotations

import os
import pickle
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dscache.execute.interrupts import unwinding_on_signals
from dscache.execute.workers.input_transfer import (
    FileStats,
    Missing,
    RowPayload,
    StepSetup,
    file_stats,
    input_rows,
    with_tables,
)
from dscache.execute.workers.task import Crash, Reply, TaskRunner, portable, reseed
from dscache.execute.workers.unpack import process
from dscache.fs.files import modified
from dscache.observe.reads import MISSING, Read
from dscache.step.sources.dataset import DatasetSource
from dscache.store.chunks import Chunk
from dscache.store.format import load_reads
from dscache.store.writer import Ticket
from dscache.tables import arrays

_NOT_FOUND = FileNotFoundError.__name__
DELIVERY_BYTES = 32 << 20  # Or one chunk, if that is larger.
ABANDONED_SECONDS = 86400  # A parent that was killed fetches nothing.
_PREFIX = "dscache-spool-"


@dataclass(frozen=True, repr=False)  # Dask logs the arguments of a task that fails, and these hold the user's data.
class TaskRequest:
    """Asks a worker to make some calls, and carries what the worker may need for them."""

    ticket: Ticket
    calls: np.ndarray
    setup: StepSetup | None
    payload: RowPayload | None
    media_files: FileStats  # Those that the calls decode, unless the payload has them.
    ranks: dict[str, int]  # By worker.
    spare_rank: int | None  # The rank for a worker that is not in `ranks`.
    returns_whole: bool  # If the worker cannot see the cache, all chunks come with the response, however large.


@dataclass(frozen=True, repr=False)
class TaskResponse:
    """A worker's answer to a request whose calls it has made."""

    reply: Reply
    reads: list[Read]  # All that its calls depend on.
    delivery: Delivery | None = None  # From a worker that cannot see the cache.


@dataclass
class _WorkerSession:
    """What a worker keeps between the tasks of one step."""

    ticket: Ticket
    runner: TaskRunner
    setup: StepSetup
    whole: DatasetSource | None = None

    def lacks_rows(self) -> bool:
        """Whether the step has input rows whose files this worker cannot open. It opens them if it can."""
        empty, setup = input_rows(self.runner.job), self.setup
        if empty and self.whole is None and setup.tables and _sees(setup.table_files):
            self.whole = with_tables(empty, pickle.loads(setup.tables))
        return empty is not None and self.whole is None

    def runner_for(self, payload: RowPayload | None) -> TaskRunner:
        job = self.runner.job
        if (empty := input_rows(job)) is None:
            return self.runner
        step = job.step.with_source(payload.unpacked(empty) if payload else self.whole)
        return replace(self.runner, job=replace(job, step=step))


_thread = threading.local()  # Each of a worker's threads has its own copy of a job, so none sees another's state.


def run_task(request: TaskRequest, nonce: str) -> TaskResponse | Missing:
    """Make a request's calls, or say what is missing. `nonce` keeps Dask from merging equal submissions."""
    worker = f"{socket.gethostname()}:{process()}:{threading.get_ident()}"
    rank = request.ranks.get(worker, request.spare_rank)
    try:
        if rank is None or (session := _session_for(request)) is None:
            return Missing(worker, setup=True)
        lacks_tables = not request.payload and session.lacks_rows()
        if (lacks_media := not _sees(request.media_files)) or lacks_tables:
            return Missing(worker, tables=lacks_tables, media_files=lacks_media)
        with unwinding_on_signals():
            run = _commit_here if request.ticket.is_valid() else _send_back
            return run(session.runner_for(request.payload), request, rank)
    except Exception as error:
        return TaskResponse(Reply(crash=Crash.of(error)), [])


def _session_for(request: TaskRequest) -> _WorkerSession | None:
    session: _WorkerSession | None = getattr(_thread, "session", None)
    if session and session.ticket == request.ticket:
        return session
    if request.setup is None:
        return None
    session = _thread.session = None  # The last step's model goes before this one's is loaded.
    session = _thread.session = _WorkerSession(
        request.ticket, TaskRunner.unpack(request.setup.job), replace(request.setup, job=b"")
    )
    if request.setup.sender != process():
        reseed()
    return session


def _sees(files: FileStats) -> bool:
    return file_stats(set(files)) == files


def _commit_here(runner: TaskRunner, request: TaskRequest, rank: int) -> TaskResponse:
    reply = runner.perform(request.calls, rank, request.ticket.is_valid)
    return TaskResponse(portable(reply), reads_behind(runner, reply))


def _send_back(runner: TaskRunner, request: TaskRequest, rank: int) -> TaskResponse:
    outbox = Outbox.new()
    try:
        writer = runner.job.writer.aside(outbox.folder)
        reply = replace(runner, job=replace(runner.job, writer=writer)).perform(request.calls, rank)
        reads, chunks = reads_behind(runner, reply), reply.receipt.chunks
        reply.receipt.chunks = []
        return TaskResponse(
            portable(reply), reads, replace(outbox, chunks=chunks).next_delivery(whole=request.returns_whole)
        )
    except BaseException:
        outbox.discard()
        raise


def reads_behind(runner: TaskRunner, reply: Reply) -> list[Read]:
    """Everything that a task's calls have read on the worker, including the calls that failed."""
    reads = runner.attribution.shared()
    for chunk in reply.receipt.chunks:
        texts = chunk.calls("reads").drop_null().unique().to_pylist()
        reads += [*chunk.reads, *(read for text in texts for read in load_reads(text))]
    reads += [Read("file", path, MISSING) for path in _not_found(reply) if not os.path.exists(path)]
    return list(dict.fromkeys(reads))


def _not_found(reply: Reply) -> Iterator[str]:
    """The paths that failed calls could not find. No chunk and no shared read records those."""
    yield from (lost.path for lost in reply.receipt.failures if lost.path and lost.error.startswith(_NOT_FOUND))
    if isinstance(reply.error, FileNotFoundError) and isinstance(reply.error.filename, str):
        yield reply.error.filename


@dataclass(frozen=True)
class Outbox:
    """A temporary folder on a worker, with the chunks that the parent has yet to fetch."""

    folder: Path
    dask_worker: str | None  # Its address. Other executors cannot be told where to run a task.
    chunks: list[Chunk] = field(default_factory=list)

    @classmethod
    def new(cls) -> Outbox:
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            changes = [modified(Path(inside)) for inside, _, _ in os.walk(folder)]
            if changes and time.time() - max(changes) > ABANDONED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
        return cls(Path(tempfile.mkdtemp(prefix=_PREFIX)), _dask_worker())

    def next_delivery(self, whole: bool = False) -> Delivery:
        """Read the next few chunks, or with `whole` all of them. Raises OSError on another machine."""
        sizes = np.array([chunk.size for chunk in self.chunks], np.int64)
        count = len(sizes) if whole else next(arrays.cuts(sizes, DELIVERY_BYTES), slice(0)).stop
        files, rest = [(chunk, chunk.path.read_bytes()) for chunk in self.chunks[:count]], self.chunks[count:]
        if not rest:
            self.discard()
        return Delivery(files, replace(self, chunks=rest) if rest else None)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True, repr=False)
class Delivery:
    """Some chunks with their bytes, and the outbox if it holds more."""

    files: list[tuple[Chunk, bytes]]
    rest: Outbox | None


def fetch(outbox: Outbox, nonce: str) -> Delivery | None:
    """The next delivery from an outbox, or None if this task runs on another machine than the outbox's."""
    with suppress(OSError):
        return outbox.next_delivery()
    return None


def _dask_worker() -> str | None:
    with suppress(KeyError, ValueError):
        return str(sys.modules["distributed"].get_worker().address)
    return None
