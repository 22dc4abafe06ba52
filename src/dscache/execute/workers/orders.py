"""A task for an executor's worker, of which nothing is known beforehand, and what the worker does with it."""

from __future__ import annotations

import pickle
import socket
import threading
from dataclasses import dataclass, replace

import numpy as np

from dscache.execute.interrupts import unwinding_on_signals
from dscache.execute.workers import side_files
from dscache.execute.workers.spool import Piece, Spool
from dscache.execute.workers.task import Crash, Reply, Runner, portable, reseed
from dscache.fs.contents import status_of
from dscache.observe.reads import Read
from dscache.ship.unpack import process
from dscache.step import MapStep
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.parcel import Parcel, with_tables
from dscache.store.writer import Ticket

Landmarks = dict[str, tuple[int, int] | None]  # By path: a file's size and time, which are the same on any machine.


def landmarks(paths: set[str]) -> Landmarks:
    statuses = {path: status_of(path.removeprefix("file://")) for path in paths}
    return {path: (status.st_size, status.st_mtime_ns) if status else None for path, status in statuses.items()}


@dataclass(frozen=True, repr=False)
class Setup:
    """What a worker needs once for a step."""

    job: bytes  # Without its input's rows.
    tables: bytes | None  # Those rows, as the paths of their files. Without them, each order has a parcel.
    table_files: Landmarks
    sender: tuple[str, int]


@dataclass(frozen=True, repr=False)  # Dask logs the arguments of a task that fails, and these hold the user's data.
class Order:
    ticket: Ticket
    calls: np.ndarray
    setup: Setup | None
    parcel: Parcel | None
    media_files: Landmarks  # Those that the calls decode, unless the parcel has them.
    ranks: dict[str, int]  # By worker.
    spare_rank: int | None  # For a worker that has none.
    returns_whole: bool  # Chunks that cannot be committed there all come with the answer, however large.


@dataclass(frozen=True)
class Lack:
    """Why a worker has not started on an order."""

    worker: str
    setup: bool = False
    tables: bool = False
    media_files: bool = False


@dataclass(frozen=True, repr=False)
class Answer:
    reply: Reply
    reads: list[Read]  # All that its calls depend on.
    piece: Piece | None = None  # From a worker that cannot see the cache.


@dataclass
class _Stay:
    """What a worker keeps between the orders of one step."""

    ticket: Ticket
    runner: Runner
    setup: Setup
    whole: DatasetSource | None = None

    def opens_tables(self) -> bool:
        step, setup = self.runner.job.step, self.setup
        if self.whole is None and setup.tables and isinstance(step, MapStep) and _sees(setup.table_files):
            self.whole = with_tables(step.source, pickle.loads(setup.tables))
        return self.whole is not None

    def runner_for(self, parcel: Parcel | None) -> Runner:
        job = self.runner.job
        if not isinstance(job.step, MapStep):
            return self.runner
        source = parcel.unpacked(job.step.source) if parcel else self.whole
        assert source
        return replace(self.runner, job=replace(job, step=replace(job.step, source=source)))


_thread = threading.local()  # Each of a worker's threads has its own copy of a job, so none sees another's state.


def perform(order: Order, nonce: str) -> Answer | Lack:
    """Dask would merge submissions that are equal, were it not for `nonce`."""
    worker = f"{socket.gethostname()}:{process()}:{threading.get_ident()}"
    rank = order.ranks.get(worker, order.spare_rank)
    try:
        if rank is None or (stay := _stay_for(order)) is None:
            return Lack(worker, setup=True)
        lacks_tables = isinstance(stay.runner.job.step, MapStep) and not order.parcel and not stay.opens_tables()
        if (lacks_media := not _sees(order.media_files)) or lacks_tables:
            return Lack(worker, tables=lacks_tables, media_files=lacks_media)
        with unwinding_on_signals():
            run = _commit_here if order.ticket.is_valid() else _send_back
            return run(stay.runner_for(order.parcel), order, rank)
    except Exception as error:
        return Answer(Reply(crash=Crash.of(error)), [])


def _stay_for(order: Order) -> _Stay | None:
    stay: _Stay | None = getattr(_thread, "stay", None)
    if stay and stay.ticket == order.ticket:
        return stay
    if order.setup is None:
        return None
    stay = _thread.stay = None  # The last step's model goes before this one's is loaded.
    stay = _thread.stay = _Stay(order.ticket, Runner.unpack(order.setup.job), replace(order.setup, job=b""))
    if order.setup.sender != process():
        reseed()
    return stay


def _sees(files: Landmarks) -> bool:
    return landmarks(set(files)) == files


def _commit_here(runner: Runner, order: Order, rank: int) -> Answer:
    reply = runner.perform(order.calls, rank, order.ticket.is_valid)
    return Answer(portable(reply), side_files.reads_behind(runner, reply))


def _send_back(runner: Runner, order: Order, rank: int) -> Answer:
    spool = Spool.new()
    try:
        writer = runner.job.writer.aside(spool.folder)
        reply = replace(runner, job=replace(runner.job, writer=writer)).perform(order.calls, rank)
        reads, chunks = side_files.reads_behind(runner, reply), reply.receipt.chunks
        reply.receipt.chunks = []
        return Answer(portable(reply), reads, replace(spool, chunks=chunks).next_piece(whole=order.returns_whole))
    except BaseException:
        spool.discard()
        raise
