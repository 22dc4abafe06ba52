"""How the processes of `num_proc` start, and what a spawned one keeps between steps."""

import os
import random
import string
import subprocess
import sys
import types

import numpy as np
import psutil
import pytest
from support import called, calls, numbers, run, wait_for
from tqdm import tqdm

from dscache import cached_map
from dscache.execute.workers import process_pool, processes

linux = pytest.mark.skipif(sys.platform != "linux", reason="fork is used on Linux only")


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setenv("DSCACHE_START_METHOD", "spawn")


def in_a_worker(function):
    """What a function returns in a spawned worker, and that worker's id."""
    row = cached_map(numbers(1), lambda row: {"value": function(), "pid": os.getpid()}, num_proc=1, mode="refresh")[0]
    return row["value"], row["pid"]


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@linux
@pytest.mark.parametrize("name", ["polars", "jax", "torch"])
def test_spawn_is_chosen_beside_threads_or_a_gpu_that_a_fork_would_lose(monkeypatch, name):
    with_gpu = types.SimpleNamespace(cuda=types.SimpleNamespace(device_count=lambda: 1))
    monkeypatch.setitem(sys.modules, name, with_gpu)
    assert processes.start_method() == "spawn"


BESIDE_TORCH = """
    import os, torch
    from datasets import Dataset
    import dscache

    torch.set_num_threads(2)
    matrix = torch.ones(600, 600)
    (matrix @ matrix).exp()
    parent, os.was_set_here = os.getpid(), True

    def work(row):
        torch.set_num_threads(2)
        return {"sum": float((matrix @ matrix).log().exp()[0, 0].round()), "is_forked": hasattr(os, "was_set_here")}

    if not torch.cuda.device_count():
        result = dscache.cached_map(Dataset.from_dict({"n": [1, 2]}), work, num_proc=2)
        assert result["sum"][:] == [600, 600] and all(result["is_forked"])
    print(float((matrix @ matrix)[0, 0]))
"""


@linux
@pytest.mark.slow
def test_a_worker_that_is_forked_after_torch_has_used_threads_can_use_them_too(tmp_path):
    pytest.importorskip("torch", "2.9")
    assert run(tmp_path, BESIDE_TORCH)[0].split() == ["600.0"]


class Refused(Exception):
    pass


def test_a_short_step_spawns_nothing_and_leaves_this_process_as_it_was(spawning, monkeypatch, tmp_path):
    monkeypatch.setattr(process_pool, "HEAD_START_SECONDS", 600)
    monkeypatch.chdir(tmp_path)
    seen = []

    def work(row):
        called()
        seen.append(row["n"])
        os.environ["SET_BY_A_CALL"] = "1"
        os.chdir("..")
        if row["n"] == 100:
            raise Refused("no")
        return {"draws": [random.random(), np.random.rand()]}

    tqdm.get_lock()
    random.seed(0)
    np.random.seed(0)
    before = psutil.Process().children()
    result = cached_map(numbers(40), work, num_proc=2, ignore=["seen"])
    assert (calls(), psutil.Process().children()) == (40, before)
    assert len({draw for draws in result["draws"] for draw in draws}) == 80
    assert (seen, os.getcwd(), "SET_BY_A_CALL" in os.environ) == ([], str(tmp_path), False)
    assert (random.random(), np.random.rand()) == (random.Random(0).random(), np.random.RandomState(0).rand())
    with pytest.raises(Refused):
        cached_map(numbers(2, 100), work, num_proc=2, ignore=["seen"])


def test_state_that_shows_while_workers_start_is_counted_once(spawning, monkeypatch):
    monkeypatch.setattr(process_pool, "HEAD_START_SECONDS", 600)
    seen = set()

    def is_new(row):
        new = row["n"] % 3 not in seen
        seen.add(row["n"] % 3)
        return {"new": new}

    assert cached_map(numbers(6), is_new, num_proc=2)["new"][:] == [True] * 3 + [False] * 3


@pytest.mark.once
@pytest.mark.thorough
def test_workers_take_over_a_long_step(spawning, tmp_path):
    parent, flag = os.getpid(), str(tmp_path / "a worker has made a call")

    def work(row):
        called()
        if os.getpid() == parent:
            wait_for(lambda: os.path.exists(flag))
        else:
            open(flag, "a").close()
        return {"n2": 2 * row["n"]}

    assert cached_map(numbers(50), work, num_proc=2, ignore=[flag])["n2"][:] == list(range(0, 100, 2))
    assert calls() == 50


@pytest.mark.once
def test_a_worker_serves_later_steps_with_their_own_code_until_one_leaves_a_trace(spawning):
    def reads_its_input():
        return subprocess.run([sys.executable, "-c", "print(len(open(0).read()))"], capture_output=True).stdout.strip()

    first, pid = in_a_worker(lambda: "first")
    assert [first, in_a_worker(lambda: "second"), in_a_worker(reads_its_input)] == [
        "first",
        ("second", pid),
        (b"0", pid),
    ]
    assert in_a_worker(lambda: vars(string).update(digits="none")) == (None, pid)
    assert has_ended(pid)


def load_once():
    global model
    if model is None:
        model = [1]


def hide_a_model():
    vars(np)["hidden_model"] = np.ones(200 << 20, np.uint8)


def hide_code():
    vars(np)["hidden_code"] = hide_code


model = None


@pytest.mark.slow
@pytest.mark.parametrize("step", [load_once, hide_a_model, hide_code])
def test_a_worker_holds_nothing_of_a_step_that_has_ended(spawning, step):
    _, pid = in_a_worker(step)
    wait_for(lambda: has_ended(pid))
    assert in_a_worker(lambda: 1)[1] != pid


@pytest.mark.slow
def test_a_worker_is_replaced_once_it_would_start_otherwise(spawning, monkeypatch):
    _, pid = in_a_worker(lambda: 1)
    monkeypatch.setenv("READ_AT_IMPORT", "new")
    assert in_a_worker(lambda: os.environ["READ_AT_IMPORT"])[0] == "new"
    assert has_ended(pid)


@pytest.mark.slow
def test_a_helper_that_is_imported_by_name_is_not_kept_across_an_edit(spawning, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    for text in ("old", "newer"):
        (tmp_path / "imported_by_name.py").write_text(f"TEXT = {text!r}\n")
        assert in_a_worker(lambda: __import__("imported_by" + "_name".lower()).TEXT)[0] == text
