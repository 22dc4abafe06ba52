"""Starts and ends the processes of `num_proc`. Each stops when the pipe from its parent closes."""

from __future__ import annotations

import ctypes
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from dscache.code import origin
from dscache.execute.workers import process_worker
from dscache.execute.workers.process_worker import STARTED, send
from dscache.execute.workers.task import TaskRunner
from dscache.fs.files import modified
from dscache.options import choose

# Their threads or devices do not survive a fork.
NOT_AFTER_FORK = ("jax", "tensorflow", "polars", "habana_frameworks", "torch_npu", "torch_xla")
_END_THREADS = 1  # OpenMP's `omp_pause_soft`. It starts them again when it needs them.
# Standard input and output become the function's own before any library sees them.
_SPAWNED = f"""
import gc, os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
commands, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = pickle.load(commands)
gc.disable()  # Imports make no garbage, and looking for it would slow them by a third.
from {process_worker.__name__} import serve_jobs
gc.freeze()
gc.enable()
serve_jobs(commands, replies)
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
    is_safe = sys.platform == "linux" and not any(name in sys.modules for name in NOT_AFTER_FORK)
    return "fork" if is_safe and ("torch" not in sys.modules or _torch_survives_fork()) else "spawn"


def _torch_survives_fork() -> bool:
    """Whether torch has no GPU here, and its threads can be ended first. Asking for the count does not start CUDA."""
    with suppress(AttributeError):
        torch = sys.modules["torch"]
        return not (torch.cuda.device_count() or getattr(torch.version, "xpu", None)) and bool(_openmp_pauses())
    return False


def _openmp_pauses() -> list[Callable[[int], int]]:
    """For each loaded copy of GNU OpenMP, the function that ends its threads. A forked child would wait for them."""
    with suppress(OSError, AttributeError):
        paths = set(re.findall(rb"/.*/libgomp[^/\n]*", Path("/proc/self/maps").read_bytes()))
        return [ctypes.CDLL(os.fsdecode(path)).omp_pause_resource_all for path in paths]
    return []


class Process:
    """A worker's process, and the pipes to and from it."""

    def __init__(self, pid: int, commands: IO[bytes], replies: IO[bytes], spawned: Any = None) -> None:
        self.pid, self.commands, self.replies, self._spawned = pid, commands, replies, spawned
        self._code: int | None = None
        self._has_started = spawned is None

    def ask(self, message: object) -> Any:
        while not self._has_started:
            if not (line := self.replies.readline()):
                raise EOFError
            self._has_started = line.endswith(STARTED)
        send(self.commands, message)
        return pickle.load(self.replies)

    def exit_code(self) -> int | None:
        if self._spawned:
            return self._spawned.poll()  # type: ignore[no-any-return]
        if self._code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self._code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:
                self._code = 1
        return self._code

    def hang_up(self) -> None:
        """Tell the worker to stop, by closing its pipe."""
        _close_soon(self.commands)

    def end(self, deadline: float) -> None:
        """Wait for the process to end, and kill it at the deadline."""
        while self.exit_code() is None:
            if time.monotonic() > deadline:
                with suppress(OSError):
                    os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            time.sleep(0.005)
        _close_soon(self.commands, self.replies)


def _close_soon(*files: IO[bytes]) -> None:
    """Close files on a thread, since closing waits for a running read or write."""

    def close() -> None:
        for file in files:
            with suppress(OSError):
                file.close()

    with suppress(RuntimeError):  # Python is shutting down.
        threading.Thread(target=close, daemon=True).start()


def fork(runner: Callable[[], TaskRunner], rank: int | None, width: int, others: list[Process]) -> Process:
    """Start one of `width` workers as a copy of this process."""
    (their_commands, commands), (replies, their_replies) = os.pipe(), os.pipe()
    process_worker.flush_output()
    paused = [pause(_END_THREADS) == 0 for pause in _openmp_pauses()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads, of which the child uses none.
        pid = os.fork()
    if not pid:
        try:
            theirs = (file.fileno() for other in others for file in (other.commands, other.replies))
            for descriptor in (commands, replies, *theirs):
                os.close(descriptor)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(min(torch.get_num_threads(), _cores(width)) if paused and all(paused) else 1)
            process_worker.serve_one(os.fdopen(their_commands, "rb"), os.fdopen(their_replies, "wb"), rank, runner())
        finally:
            os._exit(1)
    os.close(their_commands)
    os.close(their_replies)
    return Process(pid, open(commands, "wb"), open(replies, "rb"))


def _cores(width: int) -> int:
    return max((os.cpu_count() or 1) // width, 1)


@dataclass(frozen=True)
class Launch:
    """All that decides what a spawned worker imports. One from an earlier step serves only while this is the same."""

    variables: dict[str, str]
    folder: str
    path: list[str]
    installed: list[float]  # When each folder of packages last changed.

    @classmethod
    def here(cls, width: int) -> Launch:
        path = list(map(str, sys.path))
        installed = [modified(Path(entry)) for entry in path if origin.is_installed(entry + os.sep)]
        return cls({"OMP_NUM_THREADS": str(_cores(width)), **os.environ}, os.getcwd(), path, installed)


def spawn(launch: Launch) -> Process:
    """Start a worker as a new interpreter. Unlike `multiprocessing`, this never reruns the main script."""
    command, pipe = [sys.executable, "-c", _SPAWNED], subprocess.PIPE
    spawned = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=launch.variables, cwd=launch.folder)
    assert spawned.stdin and spawned.stdout
    with suppress(OSError):
        send(spawned.stdin, launch.path)
    return Process(spawned.pid, spawned.stdin, spawned.stdout, spawned)
