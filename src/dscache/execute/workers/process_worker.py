"""What a process of `num_proc` does: it runs a step's tasks. A spawned one then waits for the next step, but only if
this one has left nothing behind. So no worker holds a model between steps, or runs what an earlier step sent.
"""

from __future__ import annotations

import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from types import ModuleType
from typing import IO, Any, NamedTuple, NoReturn

import psutil

from dscache.code import modules
from dscache.execute.interrupts import handling, signal_main_thread, unwinding_on_signals
from dscache.execute.workers import unpack
from dscache.execute.workers.task import Crash, Reply, TaskRunner, portable, reseed
from dscache.keys.hash.custom import REGISTERED
from dscache.keys.walk.loaded import IN_GETTERS, IN_SLOTS

GRACE_SECONDS = 3.0  # To commit finished calls after being told to stop.
IDLE_SECONDS = 600.0  # A worker that gets no step for this long ends.
LARGE_JOB_BYTES = 32 << 20  # More than this is taken for a model. A tokenizer is less.
MOST_GROWTH_BYTES = 128 << 20  # The memory that a waiting worker may hold beyond its libraries.
STARTED = b"dscache worker has started\n"  # Whatever Python printed as it started comes before this.
END = "end of the step"


class Begin(NamedTuple):
    """The message that gives a spawned worker a step."""

    rank: int | None
    job: bytes


def send(file: IO[bytes], message: object) -> None:
    pickle.dump(message, file, 5)
    file.flush()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


class _Parent:
    """The worker's end of its pipes. Once the parent hangs up, a running task is interrupted and the process ends."""

    def __init__(self, commands: IO[bytes], replies: IO[bytes]) -> None:
        self.replies, self._is_busy = replies, False
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        threading.Thread(target=self._listen, args=(commands,), daemon=True).start()

    def _listen(self, commands: IO[bytes]) -> None:
        with suppress(Exception):
            while True:
                self._messages.put(pickle.load(commands))
        self._messages.put(None)
        if self._is_busy:
            signal_main_thread(signal.SIGINT)
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    def next(self, patience: float | None = None) -> Any:
        with suppress(queue.Empty):
            if (message := self._messages.get(timeout=patience)) is not None:
                return message
        os._exit(0)

    def run_tasks(self, runner: TaskRunner | Crash, rank: int | None) -> None:
        """Answer each task, until the step ends."""
        reseed()
        while not isinstance(calls := self.next(), str):
            self._is_busy = True
            try:
                with unwinding_on_signals():
                    reply = Reply(crash=runner) if isinstance(runner, Crash) else portable(runner.perform(calls, rank))
            except Exception as error:
                reply = Reply(crash=Crash.of(error))
            self._is_busy = False
            flush_output()
            send(self.replies, reply)


def serve_one(commands: IO[bytes], replies: IO[bytes], rank: int | None, runner: TaskRunner) -> None:
    """The life of a forked worker."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _Parent(commands, replies).run_tasks(runner, rank)


def serve_jobs(commands: IO[bytes], replies: IO[bytes]) -> NoReturn:
    """The life of a spawned worker. It ignores Ctrl-C while it waits, which a kernel sends to all its processes."""
    try:
        parent, is_new = _Parent(commands, replies), True
        most_memory = _memory() + MOST_GROWTH_BYTES
        replies.write(STARTED)
        replies.flush()
        while _memory() <= most_memory and not unpack.is_any_code_alive():
            most_memory += _serve_job(parent, is_new)
            is_new = False
            REGISTERED.clear()
            gc.collect()
    finally:
        os._exit(1)


def _serve_job(parent: _Parent, is_new: bool) -> int:
    """Run the next step, and return the memory that importing its libraries took. Exits if the step leaves a trace."""
    begin: Begin = parent.next(IDLE_SECONDS)
    before = _memory()
    try:
        runner: TaskRunner | Crash = TaskRunner.unpack(begin.job)
    except Exception as error:
        if not is_new:  # A new process may get further.
            os._exit(0)
        runner = Crash.of(error)
    imported, settings = max(_memory() - before, 0), _Settings()
    with handling(signal.SIGINT, signal.default_int_handler):
        send(parent.replies, True)
        parent.run_tasks(runner, begin.rank)
    has_model = len(begin.job) > LARGE_JOB_BYTES or IN_SLOTS or IN_GETTERS or _may_hold_a_device()
    if has_model or settings.have_changed() or _has_users_modules():
        os._exit(0)
    send(parent.replies, True)
    return imported


def _memory() -> int:
    return int(psutil.Process().memory_info().rss)


def _may_hold_a_device() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized()) or "jax" in sys.modules or "tensorflow" in sys.modules


def _has_users_modules() -> bool:
    """Whether a module of the user's has been imported here. Its file may be edited before the next step."""
    return any("main__" not in name for name in modules.user_modules())


class _Settings:
    """What calls may set for the whole process: variables, the folder, warnings, and modules' public attributes."""

    def __init__(self) -> None:
        self._of_process = self._read_process()
        loaded = (it for it in list(sys.modules.values()) if issubclass(type(it), ModuleType))
        self._of_modules = [(vars(module), vars(module).copy()) for module in loaded]

    @staticmethod
    def _read_process() -> object:
        return dict(os.environ), os.getcwd(), list(sys.path), [it for it in warnings.filters if it[0] == "error"]

    def have_changed(self) -> bool:
        changed = (name for now, then in self._of_modules for name, it in then.items() if now.get(name) is not it)
        return self._read_process() != self._of_process or any(not str(name).startswith("_") for name in changed)
