"""The back end for `num_proc`: processes on this machine, which stop when the pipe to their parent closes."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import IO, Any, NoReturn

import numpy as np

from dscache.execute.interrupts import signal_main_thread, unwinding_on_signals
from dscache.execute.job import Job
from dscache.execute.workers.schedule import Pool, WorkerDied
from dscache.execute.workers.task import Crash, Reply, TaskRunner, pack_job, portable, reseed
from dscache.keys import Capture
from dscache.options import choose

GRACE_SECONDS = 3.0  # To commit finished calls after being told to stop.
NOT_AFTER_FORK = ("torch", "jax", "tensorflow", "polars")  # Their threads and devices do not survive it.
_READY = b"dscache worker is ready\n"  # Whatever Python or a library printed as it started comes before this.
_SPAWNED = """
import gc, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
gc.disable()  # Imports make no garbage, and looking for it would slow them by a third.
from {} import spawned
gc.freeze()
gc.enable()
spawned()
"""


def start_method(*, like_stock: bool = False) -> str:
    """Choose "fork" where that is known to be safe, since it is quick and shares memory, and otherwise "spawn".

    A library's function is written for the workers of `datasets`, so with `like_stock` it is forked if those would be.
    """
    if chosen := os.environ.get("DSCACHE_START_METHOD"):
        choose("DSCACHE_START_METHOD", chosen, ("fork", "spawn") if hasattr(os, "fork") else ("spawn",))
        return chosen
    if like_stock and sys.platform == "linux":
        import multiprocess

        if (multiprocess.get_start_method(allow_none=True) or multiprocess.get_all_start_methods()[0]) == "fork":
            return "fork"
    return "fork" if sys.platform == "linux" and not any(name in sys.modules for name in NOT_AFTER_FORK) else "spawn"


class Worker:
    """The parent's handle on one worker process."""

    def __init__(self, pid: int, commands: IO[bytes], replies: IO[bytes], process: Any = None) -> None:
        self.pid, self.commands, self.replies, self._process = pid, commands, replies, process
        self.task: Future[Reply] | None = None
        self.greeting: list[Any] = []
        self._code: int | None = None
        self._is_ready = process is None

    def exit_code(self) -> int | None:
        if self._process:
            return self._process.poll()  # type: ignore[no-any-return]
        if self._code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self._code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:
                self._code = 1
        return self._code

    def give(self, calls: np.ndarray) -> Future[Reply]:
        self.task = Future()
        messages, self.greeting = [*self.greeting, calls], []
        threading.Thread(target=self._converse, args=(messages, self.task), daemon=True).start()
        return self.task

    def _converse(self, messages: list[Any], task: Future[Reply]) -> None:
        with suppress(InvalidStateError):
            try:
                task.set_result(self._ask(messages))
            except Exception as error:
                time.sleep(GRACE_SECONDS)  # If the worker has died, `poll` says how.
                task.set_exception(WorkerDied(f"gave no answer that could be read ({type(error).__name__})"))

    def _ask(self, messages: list[Any]) -> Reply:
        for message in messages:
            _send(self.commands, message)
            while not self._is_ready:
                if not (line := self.replies.readline()):
                    raise EOFError
                self._is_ready = line.endswith(_READY)
        reply: Reply = pickle.load(self.replies)
        return reply

    def hang_up(self) -> None:
        """Tell the worker to stop by closing its pipe, on a thread since closing waits for a running write."""
        threading.Thread(target=_close, args=(self.commands,), daemon=True).start()

    def end(self, deadline: float) -> None:
        while self.exit_code() is None:
            if time.monotonic() > deadline:
                with suppress(OSError):
                    os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            time.sleep(0.005)
        threading.Thread(target=_close, args=(self.replies,), daemon=True).start()


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):
        file.close()


def _send(file: IO[bytes], message: object) -> None:
    pickle.dump(message, file, 5)
    file.flush()


class ProcessPool(Pool):
    def __init__(self, job: Job, capture: Capture, calls: int) -> None:
        self._job, self._capture = job, capture
        self.width = min(job.step.options.num_proc, calls)
        self._workers: list[Worker] = []

    def __enter__(self) -> ProcessPool:
        method = start_method(like_stock=bool(self._job.step.options.library))
        payload = pack_job(self._job) if method == "spawn" else None
        try:
            for number in range(self.width):
                rank = number if self._job.step.options.num_proc > 1 else None
                self._workers.append(self._fork(rank) if payload is None else self._spawn(rank, payload))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        for worker in self._workers:
            worker.hang_up()
        try:
            for worker in self._workers:
                worker.end(deadline)
        finally:  # After a second interrupt.
            for worker in self._workers:
                worker.end(0)

    def _fork(self, rank: int | None) -> Worker:
        (their_commands, commands), (replies, their_replies) = os.pipe(), os.pipe()
        _flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About threads, of which the child uses none.
            pid = os.fork()
        if not pid:
            try:
                others = [file.fileno() for worker in self._workers for file in (worker.commands, worker.replies)]
                for descriptor in (commands, replies, *others):
                    os.close(descriptor)
                runner = TaskRunner.of(self._job, self._capture)
                _serve(os.fdopen(their_commands, "rb"), os.fdopen(their_replies, "wb"), rank, runner)
            finally:
                os._exit(1)
        os.close(their_commands)
        os.close(their_replies)
        return Worker(pid, open(commands, "wb"), open(replies, "rb"))

    def _spawn(self, rank: int | None, payload: bytes) -> Worker:
        """Start a worker as a new interpreter. Unlike `multiprocessing`, this never reruns the main script."""
        threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // self.width, 1))}
        command = [sys.executable, "-c", _SPAWNED.format(__name__)]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=threads | dict(os.environ)
        )
        assert process.stdin and process.stdout
        worker = Worker(process.pid, process.stdin, process.stdout, process)
        worker.greeting = [list(map(str, sys.path)), (rank, payload)]
        return worker

    def submit(self, calls: np.ndarray) -> Future[Reply]:
        return next(worker for worker in self._workers if worker.task is None or worker.task.done()).give(calls)

    def poll(self) -> None:
        for worker in self._workers:
            if (code := worker.exit_code()) is not None and worker.task:
                with suppress(InvalidStateError):
                    worker.task.set_exception(WorkerDied(_ending(code)))


def _ending(code: int) -> str:
    with suppress(ValueError):
        return f"was killed by signal {-code} ({signal.Signals(-code).name})"
    return f"ended with exit code {code}"


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def spawned() -> NoReturn:
    """The entry point of a spawned worker."""
    commands, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the function prints must not land among the replies.
    replies.write(_READY)
    replies.flush()
    try:
        rank, payload = pickle.load(commands)
        _serve(commands, replies, rank, payload)
    finally:
        os._exit(1)


def _serve(commands: IO[bytes], replies: IO[bytes], rank: int | None, runner: TaskRunner | bytes) -> NoReturn:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if isinstance(runner, TaskRunner) and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    busy = threading.Event()
    threading.Thread(target=_listen, args=(commands, tasks, busy), daemon=True).start()
    reseed()
    while (calls := tasks.get()) is not None:
        busy.set()
        try:
            if isinstance(runner, bytes):
                runner = TaskRunner.unpack(runner)
                reseed()
            with unwinding_on_signals():
                reply = portable(runner.perform(calls, rank))
        except Exception as error:
            reply = Reply(crash=Crash.of(error))
        busy.clear()
        _flush()
        _send(replies, reply)
    os._exit(0)


def _listen(commands: IO[bytes], tasks: Any, busy: threading.Event) -> None:
    with suppress(Exception):
        while True:
            tasks.put(pickle.load(commands))
    tasks.put(None)
    if busy.is_set():
        signal_main_thread(signal.SIGINT)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
