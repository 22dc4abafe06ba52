"""A task for an executor's worker, of which nothing is known beforehand, and what the worker does with it."""

from __future__ import annotations

import pickle
import socket
import threading
from dataclasses import dataclass, replace

import numpy as np

from dscache.execute.interrupts import unwinding_on_signals
from dscache.execute.workers import side_files
from dscache.execute.workers.spool import Delivery, Outbox
from dscache.execute.workers.task import Crash, Reply, TaskRunner, portable, reseed
from dscache.fs.contents import status_of
from dscache.observe.reads import Read
from dscache.ship.unpack import process
from dscache.step import MapStep
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.parcel import RowPayload, with_tables
from dscache.store.writer import Ticket

FileStats = dict[str, tuple[int, int] | None]  # By path: a file's size and time, which are the same on any machine.


def file_stats(paths: set[str]) -> FileStats:
    statuses = {path: status_of(path.removeprefix("file://")) for path in paths}
    return {path: (status.st_size, status.st_mtime_ns) if status else None for path, status in statuses.items()}


@dataclass(frozen=True, repr=False)
class StepSetup:
    """What a worker needs once for a step."""

    job: bytes  # Without its input's rows.
    tables: bytes | None  # Those rows, as the paths of their files. Without them, each request has a payload.
    table_files: FileStats
    sender: tuple[str, int]


@dataclass(frozen=True, repr=False)  # Dask logs the arguments of a task that fails, and these hold the user's data.
class TaskRequest:
    ticket: Ticket
    calls: np.ndarray
    setup: StepSetup | None
    payload: RowPayload | None
    media_files: FileStats  # Those that the calls decode, unless the payload has them.
    ranks: dict[str, int]  # By worker.
    spare_rank: int | None  # For a worker that has none.
    returns_whole: bool  # Chunks that cannot be committed there all come with the answer, however large.


@dataclass(frozen=True)
class Missing:
    """Why a worker has not started on an request."""

    worker: str
    setup: bool = False
    tables: bool = False
    media_files: bool = False


@dataclass(frozen=True, repr=False)
class TaskResponse:
    reply: Reply
    reads: list[Read]  # All that its calls depend on.
    delivery: Delivery | None = None  # From a worker that cannot see the cache.


@dataclass
class _WorkerSession:
    """What a worker keeps between the requests of one step."""

    ticket: Ticket
    runner: TaskRunner
    setup: StepSetup
    whole: DatasetSource | None = None

    def opens_tables(self) -> bool:
        step, setup = self.runner.job.step, self.setup
        if self.whole is None and setup.tables and isinstance(step, MapStep) and _sees(setup.table_files):
            self.whole = with_tables(step.source, pickle.loads(setup.tables))
        return self.whole is not None

    def runner_for(self, payload: RowPayload | None) -> TaskRunner:
        job = self.runner.job
        if not isinstance(job.step, MapStep):
            return self.runner
        source = payload.unpacked(job.step.source) if payload else self.whole
        assert source
        return replace(self.runner, job=replace(job, step=replace(job.step, source=source)))


_thread = threading.local()  # Each of a worker's threads has its own copy of a job, so none sees another's state.


def run_task(request: TaskRequest, nonce: str) -> TaskResponse | Missing:
    """Dask would merge submissions that are equal, were it not for `nonce`."""
    worker = f"{socket.gethostname()}:{process()}:{threading.get_ident()}"
    rank = request.ranks.get(worker, request.spare_rank)
    try:
        if rank is None or (session := _session_for(request)) is None:
            return Missing(worker, setup=True)
        lacks_tables = (
            isinstance(session.runner.job.step, MapStep) and not request.payload and not session.opens_tables()
        )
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
    return TaskResponse(portable(reply), side_files.reads_behind(runner, reply))


def _send_back(runner: TaskRunner, request: TaskRequest, rank: int) -> TaskResponse:
    outbox = Outbox.new()
    try:
        writer = runner.job.writer.aside(outbox.folder)
        reply = replace(runner, job=replace(runner.job, writer=writer)).perform(request.calls, rank)
        reads, chunks = side_files.reads_behind(runner, reply), reply.receipt.chunks
        reply.receipt.chunks = []
        return TaskResponse(
            portable(reply), reads, replace(outbox, chunks=chunks).next_delivery(whole=request.returns_whole)
        )
    except BaseException:
        outbox.discard()
        raise
