"""Helpers that several test modules share."""

import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import warm
from datasets import Dataset, load_from_disk

import dscache


def called(tag=""):
    """Count a call, in any process. A file that is only appended to is no part of a key."""
    with open(os.environ["DSCACHE_DIR"] + ".calls", "a") as file:
        file.write(f"{tag}\n")


def tags():
    """The tags of the calls since the last look."""
    log = Path(os.environ["DSCACHE_DIR"] + ".calls")
    found = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return found


def calls():
    return len(tags())


def calls_so_far():
    log = Path(os.environ["DSCACHE_DIR"] + ".calls")
    return len(log.read_text().splitlines()) if log.exists() else 0


def switched(name):
    """Whether a switch is on, asked in a way that dscache cannot see, as with a server that is down."""
    return getattr(sys, "_test_switch_" + name, False)


def last():
    return dscache.history()[-1]


def numbers(count, start=0):
    rows = range(start, start + count)
    table = pa.table({"n": list(rows), "text": [f"row {n}" for n in rows]})
    return Dataset(table, fingerprint=f"numbers-{start}-{count}")  # Working one out takes longer than many a step.


def on_disk(dataset, folder):
    path = tempfile.mkdtemp(dir=folder)
    dataset.save_to_disk(path)
    return load_from_disk(path)


def tiny_windows(monkeypatch):
    """Let a few rows go the way of millions: through many windows, files on disk and a stored plan."""
    for name, value in {
        "tables.arrays.WINDOW": 4,
        "tables.spool.MEMORY_BYTES": 64,
        "plan.stored_plan.SECTION_ROWS": 8,
    }.items():
        monkeypatch.setattr(f"dscache.{name}", value)
    monkeypatch.setattr("dscache.plan.stored_plan.FEWEST_ROWS", 2)


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def picture(path, seed=0, side=16):
    from PIL import Image

    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)).save(path)
    return str(path)


def child_env():
    """This environment, in which a new process can import this module too."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path}


_parents = warm.Parents(["dscache.api.map", "dscache.api.save"], child_env())


def start(folder, code, *arguments, name="script.py", fresh=False, **options):
    """Start a script that can import this module, and return a `Popen` or its like.

    The process is forked from one that has imported dscache. It is a new interpreter with `fresh=True`, with a
    variable that counts at start-up, such as `env={"PYTHONHASHSEED": "1"}`, or with a rare option of `Popen`.
    """
    script, text = Path(folder).absolute() / name, textwrap.dedent(code)
    if not script.exists() or script.read_text(encoding="utf-8") != text:
        script.write_text(text, encoding="utf-8")
    env = {**child_env(), **{name: os.fspath(value) for name, value in options.pop("env", {}).items()}}
    if not fresh and _parents.suit(env) and options.keys() <= {"stdin", "start_new_session"}:
        return _parents.start([script, *arguments], cwd=folder, env=env, **options)
    command = [sys.executable, str(script), *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process):
    out, err = process.communicate(timeout=240)
    assert process.returncode == 0, err
    return out, err


def run(folder, code, *arguments, **options):
    return finish(start(folder, code, *arguments, **options))


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))


def lab_flags(port):
    """JupyterLab on loopback, asking nothing of the internet."""
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    flags += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    return [*flags, "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]


class Peak:
    """The most anonymous memory that a block adds, sampled. Mapped files do not count. Linux only."""

    @staticmethod
    def now():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024

    def __enter__(self):
        self.bytes, self._before, self._done = 0, self.now(), threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def _sample(self):
        while not self._done.wait(0.002):
            self.bytes = max(self.bytes, self.now() - self._before)

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
