"""Starts Python processes by forking a parent that has already imported the slow libraries.

A child gets its own arguments, folder, environment and standard streams, runs its script as `__main__`, and exits as
any interpreter does. It shares the parent's hash seed, and whatever the imported libraries read as they were loaded.
"""

import atexit
import gc
import importlib
import itertools
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import types
import warnings
from contextlib import suppress
from pathlib import Path

# macOS has `fork`, but its system libraries do not survive one.
CAN_FORK = sys.platform == "linux"
ALLOCATIONS_A_COLLECTION = 50_000  # At the usual 700, collecting is a third of the time that an import takes.
LONGEST_REQUEST = 1 << 20
# Python or a library reads variables with these prefixes once, as it starts.
READ_AT_START = ("PYTHON", "LANG", "LC_", "HF_", "ARROW_", "NPY_", "OMP_", "OPENBLAS_", "FSSPEC_", "USE_", "MALLOC_")


class Parents:
    """Two parents that take turns, so that a script that is run twice meets two hash seeds and memory layouts."""

    def __init__(self, imports, env):
        self._env = env
        self._turns = itertools.cycle([Parent(imports, env), Parent(imports, env)])

    def suit(self, env):
        """Whether a fork would behave like a new interpreter in this environment."""
        is_wanted = CAN_FORK and not os.environ.get("DSCACHE_TEST_FRESH")
        return is_wanted and _read_at_start(env) == _read_at_start(self._env)

    def start(self, arguments, **options):
        return next(self._turns).start(arguments, **options)


def _read_at_start(env):
    found = {name: value for name, value in env.items() if name.startswith(READ_AT_START)}
    found.pop("HF_DATASETS_CACHE", None)  # `_renew_libraries` applies it.
    return found


class Parent:
    """An interpreter that waits to be forked. It starts when first needed, and ends with this process."""

    def __init__(self, imports, env):
        self.imports, self.env = imports, env
        self._process = None

    def start(self, arguments, *, cwd, env, stdin=None, capture=True, start_new_session=False, imports=()):
        """Run `python *arguments`, a script or `-m module`. The parent loads `imports` first, and keeps them."""
        if self._process is None:
            self._launch()
        request = {"arguments": list(map(str, arguments)), "cwd": str(cwd), "env": env}
        request |= {"imports": list(imports), "start_new_session": start_new_session}
        return Child(self._socket, request, stdin == subprocess.PIPE, capture)

    def _launch(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno()), *self.imports],
                env=self.env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        atexit.register(self.stop)

    def stop(self):
        """Children that still run are killed."""
        if self._process:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self._process.wait()
            self._process = None


class Child:
    """What tests use of `subprocess.Popen`, in text mode, for a process that a `Parent` has forked."""

    def __init__(self, parent, request, pipes_input, capture):
        self.args, self.returncode = request["arguments"], None
        self._readers, self._texts = [], {}
        self.stdin, their_input = _pipe("w") if pipes_input else (None, os.open(os.devnull, os.O_RDONLY))
        self.stdout, their_output = _pipe("r") if capture else (None, os.dup(1))
        self.stderr, their_errors = _pipe("r") if capture else (None, os.dup(2))
        self._news, their_news = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptors = [their_news.detach(), their_input, their_output, their_errors]
        socket.send_fds(parent, [json.dumps(request).encode()], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self.pid = self._hear()

    def _hear(self):
        """The parent sends two numbers: the child's id, and later its exit code."""
        number = self._news.recv(32)
        assert number, "the warm parent has died: see its error output"
        return int(number)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._news], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._news:
                self.returncode = self._hear()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, input=None, timeout=threading.TIMEOUT_MAX / 2):
        deadline = time.monotonic() + timeout
        if not self._readers:
            streams = filter(None, (self.stdout, self.stderr))
            self._readers = [threading.Thread(target=self._read, args=[stream], daemon=True) for stream in streams]
            for reader in self._readers:
                reader.start()
        if self.stdin and not self.stdin.closed:
            with suppress(BrokenPipeError), self.stdin:
                self.stdin.write(input or "")
        for reader in self._readers:
            reader.join(deadline - time.monotonic())
            if reader.is_alive():
                raise subprocess.TimeoutExpired(self.args, timeout)
        self.wait(max(deadline - time.monotonic(), 0))
        return self._texts.get(self.stdout), self._texts.get(self.stderr)

    def _read(self, stream):
        with stream:
            self._texts[stream] = stream.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.communicate()


def _pipe(mode):
    """Our end as a text file, and the descriptor of the other."""
    reading, writing = os.pipe()
    ours, theirs = (reading, writing) if mode == "r" else (writing, reading)
    return open(ours, mode), theirs


def serve(requests):
    """Fork for each request. This returns only in a child, with that child's request."""
    running = {}
    signal.signal(signal.SIGCHLD, lambda *_: _report_exits(running))
    while True:
        text, descriptors, _, _ = socket.recv_fds(requests, LONGEST_REQUEST, 4)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # Until the child is listed as running.
        if not text:
            for pid in running:
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
        request, (news, *streams) = json.loads(text), descriptors
        _load(request["imports"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About the idle threads of numpy and Arrow.
            pid = os.fork()
        if pid == 0:
            _detach([requests.detach(), news, *running.values()], streams)
            return request
        running[pid] = news
        os.write(news, str(pid).encode())
        for stream in streams:
            os.close(stream)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


def _load(modules):
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Otherwise a child's first collection would copy every page of the parent.


def _report_exits(running):
    for pid in list(running):
        with suppress(ChildProcessError):  # One signal can interrupt the handling of another.
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with suppress(ConnectionError), socket.socket(fileno=running.pop(pid)) as news:
                    news.send(str(os.waitstatus_to_exitcode(status)).encode())


def _detach(descriptors, streams):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in (*descriptors, *streams):
        os.close(descriptor)
    sys.stdin = sys.__stdin__ = _reopen(sys.stdin)
    sys.stdout = sys.__stdout__ = _reopen(sys.stdout)


def _reopen(stream):
    """A file object remembers whether its descriptor could seek."""
    buffering = 1 if stream.write_through else -1
    return open(stream.fileno(), stream.mode, buffering, stream.encoding, stream.errors, closefd=False)


def become(request):
    """Do what `python *arguments` would have done in that folder and environment."""
    if request["start_new_session"]:
        os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    _renew_libraries()
    first, *rest = request["arguments"]
    if first == "-m":
        sys.argv, sys.path[0] = rest, os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(first)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = first
        exec(compile(Path(first).read_bytes(), first, "exec"), vars(main))


def _renew_libraries():
    if numpy_random := sys.modules.get("numpy.random"):  # The `random` module seeds itself again after a fork.
        numpy_random.seed()
    if (datasets := sys.modules.get("datasets")) and (folder := os.environ.get("HF_DATASETS_CACHE")):
        datasets.config.HF_DATASETS_CACHE = Path(folder)


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # Kept alive, since a script takes its place.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The tests end this process, by closing its socket.
    gc.set_threshold(ALLOCATIONS_A_COLLECTION)
    _load(sys.argv[2:])
    become(serve(socket.socket(fileno=int(sys.argv[1]))))
