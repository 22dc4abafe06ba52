"""The back end for a process pool, a Dask cluster or a batch scheduler. `cluster_worker.py` is the worker's side."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from dscache.errors import DscacheError
from dscache.execute.job import Job, Receipt
from dscache.execute.workers import cluster_worker
from dscache.execute.workers.cluster_worker import Delivery, Outbox, TaskRequest, TaskResponse, run_task
from dscache.execute.workers.input_transfer import InputTransfer, Missing
from dscache.execute.workers.schedule import GRACE_SECONDS, ExecutorPool, WorkerDied
from dscache.execute.workers.task import Reply
from dscache.fs.contents import status_of
from dscache.observe import packages
from dscache.observe.reads import CREATED, IN_DOUBT, MISSING, REWRITTEN, Read, holds, path_of, shown

FETCH_TRIES = 8  # For each worker. Most executors cannot send a fetch to the worker that has the outbox.
MOST_LOST_OUTBOXES = 3  # After this many, workers send all their chunks back with their response.
NO_WORKERS = "The cluster has no workers yet, so the step waits for one."
_CODE = ("module", packages.PACKAGE, packages.DATA)


@dataclass
class _Task:
    """The parent's record of one submitted task."""

    calls: int
    spare_rank: int | None
    sent: float
    reply: Reply | None = None  # Once the calls are made, while their chunks are fetched from `outbox`.
    outbox: Outbox | None = None
    misses: int = 0


class ClusterPool(ExecutorPool):
    """Runs tasks on workers that may share no disk with us: it sends what they are missing, and fetches chunks."""

    def __init__(self, job: Job, receive: Callable[[Receipt], None]) -> None:
        executor = job.step.options.executor
        self._dask = executor if hasattr(executor, "get_executor") else getattr(executor, "_client", None)
        super().__init__(self._dask.get_executor(pure=False) if self._dask is executor else executor)
        self._job, self._receive, self._transfer, self._read_check = (
            job,
            receive,
            InputTransfer(job),
            _WorkerReadCheck(),
        )
        self._tasks: dict[Future[Any], _Task] = {}
        self._ranks: dict[str, int] = {}
        self._setups_owed = self._lost_outboxes = 0
        self._output_bytes = 0.0  # For each call, in the last task that sent its chunks back.
        self._measure()

    def _measure(self) -> None:
        if self._dask:
            self.poll()
            if not (threads := sum(self._dask.nthreads().values())):
                self._receive(Receipt(notes=[NO_WORKERS]))
            self.width = max(threads, 1)

    def poll(self) -> None:
        if getattr(self._dask, "status", None) in ("closing", "closed"):
            raise DscacheError(
                "The Dask client is closed. Finished calls are kept, so start one and run the step again."
            )

    def __enter__(self) -> ClusterPool:
        self._running = ExitStack()
        self._ticket = self._running.enter_context(self._job.writer.ticket())
        return self

    def __exit__(self, *_: object) -> None:
        """Give running tasks a grace period, and cancel the rest. Dask cancels running ones too, so it waits first."""
        self._running.close()
        try:
            wait(self._futures if self._dask else self._still_running(), GRACE_SECONDS)
        finally:
            self._still_running()
        for future in [future for future in self._tasks if future.done() and not future.cancelled()]:
            with suppress(Exception):
                self._take(self._tasks[future], future.result())
        for left in filter(None, (task.outbox for task in self._tasks.values())):
            with suppress(Exception):
                self._executor_for(left).submit(left.discard)

    @property
    def _replaces_workers(self) -> bool:
        """Whether the executor keeps starting new processes for tasks. Every request then carries the step's setup."""
        return len(self._ranks) > 2 * self.width

    def room_for(self, calls: np.ndarray) -> int:
        most = int(cluster_worker.DELIVERY_BYTES / self._output_bytes) if self._output_bytes else len(calls)
        return self._transfer.room_for(calls[: max(most, 1)])

    def submit(self, calls: np.ndarray) -> Future[Any]:
        transfer, task = self._transfer, _Task(len(calls), self._spare_rank(), time.perf_counter())
        request = TaskRequest(
            self._ticket,
            calls,
            transfer.setup if self._setups_owed or self._replaces_workers else None,
            transfer.payload(calls),
            transfer.media_files(calls),
            dict(self._ranks),
            task.spare_rank,
            returns_whole=self._lost_outboxes >= MOST_LOST_OUTBOXES,
        )
        self._setups_owed = max(self._setups_owed - 1, 0)
        self._tasks[future := self._submit(run_task, request, uuid.uuid4().hex)] = task
        return future

    def _spare_rank(self) -> int | None:
        if not self._job.step.options.with_rank:
            return 0
        taken = {task.spare_rank for task in self._tasks.values()}
        return next(rank for rank in count() if rank not in taken) if self._replaces_workers else None

    def follow_up(self, future: Future[Any]) -> Reply | Future[Any]:
        task = self._tasks[future]
        self._take(task, _result(future))
        del self._tasks[future]
        if task.outbox and task.misses > FETCH_TRIES * self.width:
            self._lost_outboxes += 1
            return Reply(is_declined=True)
        if task.outbox:
            again = self._submit(
                cluster_worker.fetch, task.outbox, uuid.uuid4().hex, executor=self._executor_for(task.outbox)
            )
            self._tasks[again] = task
            return again
        return task.reply or Reply(is_declined=True)

    def _take(self, task: _Task, result: Missing | TaskResponse | Delivery | None) -> None:
        if isinstance(result, Missing):
            self._provide(result)
        elif isinstance(result, TaskResponse):
            self._accept(task, result)
        elif result:
            self._commit(task, result)
        else:
            task.misses += 1

    def _provide(self, missing: Missing) -> None:
        self._ranks.setdefault(missing.worker, len(self._ranks))
        self._setups_owed += 1  # Even if this worker has the setup, since the next task may go to a new process.
        self._transfer.start_sending(missing)
        self._measure()

    def _accept(self, task: _Task, response: TaskResponse) -> None:
        reply, delivery = response.reply, response.delivery
        task.reply, task.outbox = reply, delivery.rest if delivery else None
        reply.receipt.notes += self._read_check.check(response.reads)
        if self._replaces_workers:
            reply.start_seconds = time.perf_counter() - task.sent - reply.seconds
        if delivery:
            chunks = [*(chunk for chunk, _ in delivery.files), *(delivery.rest.chunks if delivery.rest else ())]
            self._output_bytes = sum(chunk.size for chunk in chunks) / task.calls
            self._commit(task, delivery)

    def _commit(self, task: _Task, delivery: Delivery) -> None:
        assert task.reply
        task.reply.receipt.chunks += [self._job.writer.commit_file(*file) for file in delivery.files]
        task.outbox, task.misses = delivery.rest, 0
        delivery.files.clear()  # The executor may hold on to its result.

    def _executor_for(self, outbox: Outbox) -> Any:
        if self._dask and outbox.dask_worker:
            return self._dask.get_executor(pure=False, workers=[outbox.dask_worker], allow_other_workers=True)
        return self._executor


def _result(future: Future[Any]) -> Any:
    try:
        return future.result()
    except ImportError as error:
        raise DscacheError(f"A worker cannot start: {error}. Install this version of dscache on each.") from error
    except Exception as error:
        raise WorkerDied(f"was lost ({type(error).__name__}: {error})") from error


class _WorkerReadCheck:
    """Checks that the files and variables that calls read on a worker are the same in this process."""

    def __init__(self) -> None:
        self._started = time.time_ns()

    def check(self, reads: list[Read]) -> list[str]:
        """Raise if a file differs, and return a note for each variable that does, since that may be intended."""
        notes = []
        for read in reads:
            if read.kind in (CREATED, REWRITTEN) or read.digest == IN_DOUBT or holds(read):
                continue
            if (path := path_of(read)) is None and read.kind not in _CODE:
                notes.append(
                    f"The function reads {read.name}, which differs on a worker, so those rows will be computed again "
                    f"next time. If it makes no difference to them, pass ignore=[{read.name!r}]."
                )
            elif path is None or not self._has_changed(path):
                raise _differing_file_error(read, path)
        return notes

    def _has_changed(self, path: str) -> bool:
        """Whether a file was edited here during the step. As without workers, that only prevents later reuse."""
        status = status_of(path)
        return status is not None and max(status.st_ctime_ns, status.st_mtime_ns) > self._started


def _differing_file_error(read: Read, path: str | None) -> DscacheError:
    name = shown(read.name)
    if read.digest == MISSING:
        finding = "which a worker does not have"
    elif path and not os.path.exists(path):
        finding = "which a worker has and this process does not"
    else:
        finding = "and a worker has another version of it than this process"
    return DscacheError(
        f"The function uses {name}, {finding}. That worker's rows are not used. Give all of them the same file under "
        f"the same path, or load it here and let the function capture its content. If it makes no difference to the "
        f"rows, pass ignore=[{name!r}]."
    )
