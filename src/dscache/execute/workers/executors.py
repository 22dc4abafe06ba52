"""Running tasks on an executor that the user brings: threads, a process pool or a Dask cluster."""

from __future__ import annotations

import os
import socket
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dscache.errors import DscacheError
from dscache.execute.job import Job
from dscache.execute.state import Watch
from dscache.execute.workers.schedule import Pool, WorkerDied
from dscache.execute.workers.task import Crash, Reply, Runner, payload_of, portable, reseed
from dscache.files import temporary_in, writing
from dscache.keys import Capture
from dscache.observe.credit import ReadCredit

GRACE_SECONDS = 2.0
_local = threading.local()  # Each of a worker's threads has its own copy of a job, so none sees another's state.


class _Borrowed(Pool):
    """The executor stays the user's: we cancel our tasks, and leave it running."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._futures: list[Future[Any]] = []
        self.width = getattr(executor, "_max_workers", None) or os.cpu_count() or 1

    def _submit(self, *call: Any) -> Future[Any]:
        try:
            task: Future[Any] = self._executor.submit(*call)
        except RuntimeError as error:
            raise DscacheError(
                f"The executor takes no tasks: {error}. Start a new one and run the step again."
            ) from error
        self._futures = [*(future for future in self._futures if not future.done()), task]
        return task

    def __exit__(self, *_: object) -> None:
        wait([future for future in self._futures if not future.cancel()], GRACE_SECONDS)


class Threads(_Borrowed):
    def __init__(
        self, executor: ThreadPoolExecutor, job: Job, capture: Capture, credit: ReadCredit, ranks: dict[int, int]
    ) -> None:
        super().__init__(executor)
        self._runner, self._wanted = Runner(job, credit, Watch(capture, credit, None)), True
        self._ranks, self._lock = ranks, threading.Lock()

    def submit(self, calls: np.ndarray) -> Future[Any]:
        return self._submit(self._perform, calls)

    def _perform(self, calls: np.ndarray) -> Reply:
        with self._lock:
            rank = self._ranks.setdefault(threading.get_ident(), len(self._ranks))
        return self._runner.perform(calls, rank, lambda: self._wanted)

    def __exit__(self, *error: object) -> None:
        """After an interrupt, calls in flight may finish and be kept. A second interrupt ends that wait."""
        self._wanted = False
        super().__exit__()
        while error[:1] == (KeyboardInterrupt,) and wait([f for f in self._futures if not f.cancel()], 0.1).not_done:
            pass


@dataclass(frozen=True)
class Hello:
    """A worker's answer to a task of a job that it does not have yet."""

    worker: str
    sees_folder: bool


class Remote(_Borrowed):
    """A file in the cache folder stands for the job. Workers that cannot see it refuse, and stop when it goes."""

    def __init__(self, job: Job) -> None:
        executor = job.step.options.executor
        self._client = executor if hasattr(executor, "get_executor") else getattr(executor, "_client", None)
        super().__init__(self._client.get_executor(pure=False) if self._client is executor else executor)
        self._job, self._payload = job, payload_of(job)
        self._ranks: dict[str, int] = {}
        self._ticket = Path()
        self._measure()

    def _measure(self) -> None:
        if self._client:
            self.width = max(sum(self._client.nthreads().values()), 1)

    def __enter__(self) -> Remote:
        with writing(self._job.writer.version.cache.root):
            self._ticket = temporary_in(self._job.writer.version.chunks)
            self._ticket.write_bytes(b"")
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._ticket.unlink()
        super().__exit__()

    def submit(self, calls: np.ndarray, payload: bytes | None = None) -> Future[Any]:
        nonce = uuid.uuid4().hex  # Dask merges submissions that are equal.
        return self._submit(perform, str(self._ticket), calls, _Opaque(dict(self._ranks), payload, os.getpid()), nonce)

    def follow_up(self, future: Future[Any], calls: np.ndarray) -> Reply | Future[Any]:
        try:
            reply = future.result()
        except ImportError as error:
            raise DscacheError(f"A worker cannot start: {error}. Install dscache on every worker.") from error
        except Exception as error:
            raise WorkerDied(f"was lost ({type(error).__name__}: {error})") from error
        if isinstance(reply, Reply):
            return reply
        if not reply.sees_folder:
            root = self._job.writer.version.cache.root
            raise DscacheError(
                f"The worker {reply.worker} cannot see or write the cache folder {root}. Set "
                "DSCACHE_DIR or cache_dir= to a folder that every worker has under the same path."
            )
        self._ranks.setdefault(reply.worker, len(self._ranks))
        self._measure()
        return self.submit(calls, self._payload)


@dataclass(frozen=True, repr=False)
class _Opaque:
    """Dask logs the arguments of a task that fails, and these hold whatever the function captured."""

    ranks: dict[str, int]
    payload: bytes | None
    parent: int


def perform(ticket: str, calls: np.ndarray, job: _Opaque, nonce: str) -> Reply | Hello:
    worker = f"{socket.gethostname()}:{os.getpid()}:{threading.get_ident()}"
    if not os.access(ticket, os.W_OK):
        return Hello(worker, False)
    try:
        if getattr(_local, "ticket", None) != ticket and job.payload is not None:
            _local.ticket = _local.runner = None
            _local.runner, _local.ticket = Runner.unpack(job.payload), ticket
            if job.parent != os.getpid():
                reseed()
    except Exception as error:
        return Reply(crash=Crash.of(error))
    if getattr(_local, "ticket", None) != ticket or worker not in job.ranks:
        return Hello(worker, True)
    return portable(_local.runner.perform(calls, job.ranks[worker], lambda: os.path.exists(ticket)))
