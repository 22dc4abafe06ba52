"""The back end for `num_proc`: processes on this machine. `process_worker.py` is their side.

Where it is safe they are forked, which costs nothing. A spawned one takes seconds to import its libraries. So it is
kept for later steps, and until it is ready this process makes its calls.
"""

from __future__ import annotations

import atexit
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import numpy as np

from dscache.execute.job import Job
from dscache.execute.workers import processes
from dscache.execute.workers.local_worker import LocalWorker
from dscache.execute.workers.process_worker import END, GRACE_SECONDS, LARGE_JOB_BYTES, Begin
from dscache.execute.workers.processes import Launch, Process
from dscache.execute.workers.schedule import Pool, WorkerDied
from dscache.execute.workers.task import Reply, TaskRunner, pack_job
from dscache.keys import Capture
from dscache.muting import unobserved

HEAD_START_SECONDS = 0.3  # A step that this process finishes within this time spawns nothing.

Task = tuple[np.ndarray, "Future[Reply]"]
_idle: list[Worker] = []  # Spawned workers that wait for a step.


class Worker:
    """The parent's handle on a worker. A thread talks to its process, and spawns that if there is a `launch`."""

    def __init__(self, process: Process | None = None, launch: Launch | None = None) -> None:
        self.process, self.launch = process, launch
        self._thread: threading.Thread | None = None
        self._lock, self._has_hung_up = threading.Lock(), False

    def begin(self, job: Begin | None = None, delay: float = 0.0) -> None:
        """Start on a step. A forked worker has its job already."""
        self.tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.task: Future[Reply] | None = None
        self.ready, self._over = threading.Event(), threading.Event()
        arguments = self._thread, job, delay, self.tasks, self.ready, self._over
        self._thread = threading.Thread(target=self._converse, args=arguments, name="dscache-worker", daemon=True)

    def talk(self) -> None:
        assert self._thread
        self._thread.start()

    def give(self, calls: np.ndarray) -> Future[Reply]:
        self.task = Future()
        self.tasks.put((calls, self.task))
        return self.task

    def _converse(
        self,
        earlier: threading.Thread | None,
        job: Begin | None,
        delay: float,
        tasks: queue.SimpleQueue[Task | None],
        ready: threading.Event,
        over: threading.Event,
    ) -> None:
        if earlier:
            earlier.join()
        if job and over.wait(delay):
            return
        with unobserved():
            with suppress(Exception):  # The first task then fails, and says how.
                self._prepare(job) if job else None
            ready.set()
            for calls, reply in iter(tasks.get, None):
                self._perform(calls, reply)
            if job and not self._answers(END):
                self.end(time.monotonic() + GRACE_SECONDS)

    def _prepare(self, job: Begin) -> None:
        """Have a process take the job: the one of the last step if that is still there, or else a new one."""
        if not self._answers(job):
            self.end(time.monotonic() + GRACE_SECONDS)
            with self._lock:
                assert self.launch
                self.process = None if self._has_hung_up else processes.spawn(self.launch)
            self._answers(job)

    def _answers(self, message: object) -> bool:
        with suppress(Exception):
            return bool(self.process and self.process.ask(message))
        return False

    def _perform(self, calls: np.ndarray, reply: Future[Reply]) -> None:
        with suppress(InvalidStateError):
            try:
                if self.process is None:
                    raise ChildProcessError
                reply.set_result(self.process.ask(calls))
            except Exception as error:
                time.sleep(GRACE_SECONDS)  # If the worker has died, `poll` says how.
                reply.set_exception(WorkerDied(f"gave no answer that could be read ({type(error).__name__})"))

    def leave_step(self) -> None:
        self._over.set()
        self.tasks.put(None)

    def await_leaving(self, deadline: float) -> None:
        """Wait until a worker that has made calls has let go of them, or has ended because it held a model."""
        if self._thread and self.ready.is_set():
            self._thread.join(max(deadline - time.monotonic(), 0))

    def hang_up(self) -> None:
        with self._lock:
            self._has_hung_up = True
        if self.process:
            self.process.hang_up()

    def end(self, deadline: float) -> None:
        if self.process:
            self.process.end(deadline)


class ProcessPool(Pool):
    def __init__(self, job: Job, capture: Capture, calls: int) -> None:
        self._job, self._capture = job, capture
        self.width = min(job.step.options.num_proc, calls)
        self._workers: list[Worker] = []
        self._local_worker: LocalWorker | None = None

    def __enter__(self) -> ProcessPool:
        options = self._job.step.options
        ranks = list(range(self.width)) if options.num_proc > 1 else [None]
        try:
            is_forked = processes.start_method(like_stock=bool(options.library)) == "fork"
            (self._fork if is_forked else self._spawn)(ranks)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        for worker in self._workers:  # No thread is started before the last fork.
            worker.talk()
        return self

    def _fork(self, ranks: list[int] | list[None]) -> None:
        for rank in ranks:
            others = [worker.process for worker in self._workers if worker.process]
            process = processes.fork(lambda: TaskRunner.of(self._job, self._capture), rank, self.width, others)
            self._workers.append(worker := Worker(process))
            worker.begin()

    def _spawn(self, ranks: list[int] | list[None]) -> None:
        options, payload, launch = self._job.step.options, pack_job(self._job), Launch.here(self.width)
        # A rank picks a device, one worker is asked for to keep calls out of this process, and a model takes its time.
        has_model = len(payload) > LARGE_JOB_BYTES or self._capture.may_load_once
        if options.num_proc > 1 and not (options.with_rank or has_model):
            self._local_worker = LocalWorker(payload, self._capture)
        for rank in ranks:
            self._workers.append(worker := _idle_worker(launch) or Worker(launch=launch))
            worker.begin(Begin(rank, payload), HEAD_START_SECONDS if self._local_worker else 0)

    def __exit__(self, kind: object, *_: object) -> None:
        deadline, workers = time.monotonic() + GRACE_SECONDS, self._workers
        for worker in workers:
            worker.leave_step()
        if self._local_worker:
            self._local_worker.leave()
        if kind is None and all(worker.launch for worker in workers):
            _idle.extend(workers)
            for worker in workers:
                worker.await_leaving(deadline)
            return
        for worker in workers:
            worker.hang_up()
        try:
            for worker in workers:
                worker.end(deadline if worker.ready.is_set() else 0)
        finally:  # After a second interrupt.
            for worker in workers:
                worker.end(0)

    def submit(self, calls: np.ndarray) -> Future[Reply]:
        return next(worker for worker in self._workers if worker.task is None or worker.task.done()).give(calls)

    def work_meanwhile(self, tick: Callable[[], None]) -> None:
        """Make the task of a worker that is not ready for it yet."""
        local = self._local_worker
        for worker in self._workers:
            if local and not (worker.ready.is_set() or worker.tasks.empty()) and local.is_able():
                with suppress(queue.Empty):
                    task = worker.tasks.get_nowait()
                    assert task
                    task[1].set_result(local.perform(task[0], tick))
                    return

    def poll(self) -> None:
        for worker in self._workers:
            code = worker.process.exit_code() if worker.process and worker.ready.is_set() else None
            if code is not None and worker.task:
                with suppress(InvalidStateError):
                    worker.task.set_exception(WorkerDied(_ending(code)))


def _ending(code: int) -> str:
    with suppress(ValueError):
        return f"was killed by signal {-code} ({signal.Signals(-code).name})"
    return f"ended with exit code {code}"


def _idle_worker(launch: Launch) -> Worker | None:
    """Take a waiting worker that was spawned just as a new one would be. Others that are met are ended."""
    with suppress(IndexError):
        while (worker := _idle.pop()).launch != launch:
            worker.hang_up()
            worker.end(0)
        return worker
    return None


@atexit.register
def end_idle_workers() -> None:
    while _idle:
        (worker := _idle.pop()).hang_up()
        worker.end(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
