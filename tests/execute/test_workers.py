"""Workers, crashes and shared caches, with real processes."""

import asyncio
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import pytest
from support import called, calls, calls_so_far, finish, last, numbers, run, start, switched, tags, wait_for
from tqdm import tqdm

from dscache import DscacheError, cached_map, progress
from dscache.execute import state_check
from dscache.store.writer import Writer

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
forks = pytest.mark.skipif(sys.platform != "linux", reason="fork is used on Linux only")


@pytest.fixture(params=["fork", "spawn"])
def method(request, monkeypatch):
    if request.param == "fork" and sys.platform != "linux":
        pytest.skip("fork is used on Linux only")
    monkeypatch.setenv("DSCACHE_START_METHOD", request.param)
    return request.param


def children():
    tqdm.get_lock()  # Where fork is not the default, its first use starts a helper process of Python's own.
    return {child.pid for child in psutil.Process().children()}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.forks
def test_workers_keep_order_hold_a_rank_load_once_draw_apart_and_report_reads(method, tmp_path):
    model, weights = None, tmp_path / "weights.txt"

    def work(row, rank):
        nonlocal model
        if model is None:
            model = weights.read_text()
            called("load")
        print("noise on standard output")
        return {"out": f"{model}{row['n']}", "who": [rank, os.getpid()], "draws": [random.random(), np.random.rand()]}

    random.seed(0)
    np.random.seed(0)
    weights.write_text("a")
    before = children()
    result = cached_map(numbers(200), work, with_rank=True, num_proc=2)
    assert result["out"][:] == [f"a{n}" for n in range(200)]
    assert sorted(rank for rank, _ in set(map(tuple, result["who"]))) == [0, 1]
    assert len({draw for draws in result["draws"] for draw in draws}) == 400
    assert (tags(), children()) == (["load", "load"], before)
    assert cached_map(numbers(200), work, with_rank=True, num_proc=3)["draws"][:] == result["draws"][:]
    weights.write_text("b")
    assert cached_map(numbers(2), work, with_rank=True)["out"][:] == ["b0", "b1"]


@pytest.mark.forks
def test_a_free_worker_takes_the_work_of_a_busy_one():
    def work(row, rank):
        called()
        if row["n"] == 0:
            wait_for(lambda: calls_so_far() == 40)
        return {"rank": rank}

    ranks = cached_map(numbers(40), work, with_rank=True, num_proc=2, ignore=["wait_for", "calls_so_far"])["rank"][:]
    assert ranks.count(ranks[0]) == 1


@pytest.mark.forks
@posix
@pytest.mark.parametrize(("kill", "message"), [(False, "exit code 7"), (True, "SIGKILL")])
def test_a_worker_that_dies_is_named_with_its_rows(kill, message):
    def work(row):
        if row["n"] == 1:
            os.kill(os.getpid(), signal.SIGKILL) if kill else os._exit(7)
        return {"x": 1}

    before = children()
    with pytest.raises(DscacheError, match=f"{message}.* row 1"):
        cached_map(numbers(10), work, num_proc=2)
    assert children() == before


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


@pytest.mark.forks
def test_an_error_that_cannot_be_pickled_keeps_its_type_and_traceback(method):
    def work(row):
        raise Awkward(1, 2)

    with pytest.raises(Awkward, match=r"1 and 2 \(at row 0\)") as caught:
        cached_map(numbers(1), work, num_proc=2)
    assert "in work" in str(caught.value.__cause__)


@pytest.mark.forks
@pytest.mark.once
@pytest.mark.thorough
def test_a_map_at_import_time_runs_the_loaded_code_and_does_not_hang(method, tmp_path):
    (tmp_path / "helper.py").write_text("def clean(text):\n    return text.upper()\n")
    (tmp_path / "prepare.py").write_text(
        "import pathlib, dscache, helper, support\n"
        "def work(row):\n    import helper\n    return {'x': helper.clean(row['text'])}\n"
        "pathlib.Path('helper.py').write_text('def clean(text):\\n    return text.title()\\n')\n"
        "result = dscache.cached_map(support.numbers(2), work, num_proc=2)\n"
    )
    assert run(tmp_path, "import prepare; print(prepare.result['x'][:])")[0] == "['ROW 0', 'ROW 1']\n"


JOB = """
    import json, os, sys, time, dscache
    from support import called, numbers
    from dscache.execute import chunker
    chunker.CHUNK_SECONDS = 0.2

    def work(row):
        called(os.getpid())
        time.sleep(600 if os.path.exists(f"stuck/{row['n']}") else 0.01)
        return {"x": row["n"] * 2}

    print(json.dumps(dscache.cached_map(numbers(int(sys.argv[1])), work, num_proc=int(sys.argv[2]))["x"][:]))
"""


@pytest.mark.forks
@posix
@pytest.mark.parametrize(("first", "second"), [(2, 3), (0, 2)])
@pytest.mark.thorough
def test_a_killed_job_leaves_no_worker_blocks_nobody_and_resumes_under_another_num_proc(first, second, tmp_path):
    process = start(tmp_path, JOB, 400, first)
    wait_for(lambda: calls_so_far() > 200)
    workers = [child.pid for child in psutil.Process(process.pid).children()]
    process.kill()
    process.communicate()
    wait_for(lambda: all(map(is_gone, workers)))
    assert json.loads(run(tmp_path, JOB, 400, second)[0]) == list(range(0, 800, 2))
    assert 400 <= calls() <= 400 + 30 * max(first, 1)


@posix
def test_an_interrupt_ends_a_long_call_and_every_worker_and_keeps_finished_calls(tmp_path):
    (tmp_path / "stuck").mkdir()
    (tmp_path / "stuck" / "20").touch()
    process = start(tmp_path, JOB, 60, 2)
    wait_for(lambda: calls_so_far() > 30)
    workers = [child.pid for child in psutil.Process(process.pid).children()]
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert all(map(is_gone, workers))
    (tmp_path / "stuck" / "20").unlink()
    run(tmp_path, JOB, 60, 0)
    assert calls() <= 62


RANK = """
    import os, time, dscache
    from support import called, numbers

    def work(row):
        called()
        while os.system("test -e go"):
            time.sleep(0.02)
        return {"x": 1}

    print(len(dscache.cached_map(numbers(20), work)))
"""


@posix
def test_processes_on_one_step_compute_it_once_and_say_whom_they_wait_for(tmp_path):
    first = start(tmp_path, RANK)
    wait_for(calls_so_far)
    second = start(tmp_path, RANK)
    assert f"Waiting for process {first.pid}" in second.stderr.readline()
    (tmp_path / "go").touch()
    assert (finish(first)[0], finish(second)[0], calls()) == ("20\n", "20\n", 20)


def double(row):
    called()
    return {"x": 2 * row["n"]}


@pytest.mark.forks
def test_copied_caches_hit_and_merge(tmp_path):
    cached_map(numbers(10), double, cache_dir=tmp_path / "a", num_proc=2)
    cached_map(numbers(10, start=10), double, cache_dir=tmp_path / "b")
    for name in "ab":
        shutil.copytree(tmp_path / name, tmp_path / "both", dirs_exist_ok=True)
        shutil.rmtree(tmp_path / name)
    assert cached_map(numbers(20), double, cache_dir=tmp_path / "both")["x"][:] == list(range(0, 40, 2))
    assert calls() == 20


READER = """
    import ctypes, os, sys, dscache, datasets
    from dscache.cli import main
    data = datasets.Dataset.from_dict({"n": range(10)})
    def work(row):
        return {"x": row["n"]}
    dscache.cached_map(data, work, cache_dir=sys.argv[1] + "/cache")
    os.system(f"cd {sys.argv[1]}; cp -r cache copy; chmod -R a=rX copy")
    shuffled, more = data.shuffle(seed=0), datasets.Dataset.from_dict({"n": range(11)})
    if os.geteuid() == 0:  # Root stops overriding permissions. Another user might be unable to read this checkout.
        VERSION_3, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
        libc, header, rights = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(VERSION_3), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, rights) == 0
        rights[0] &= ~CAP_DAC_OVERRIDE
        assert libc.capset(header, rights) == 0
    for given in (data, shuffled, more):
        try:
            result = dscache.cached_map(given, work, cache_dir=sys.argv[1] + "/copy")
            assert result["x"][:] == given["n"][:]
            assert result.shuffle(seed=2)["x"][:] == given.shuffle(seed=2)["n"][:]  # It writes beside the files.
            print(dscache.history()[-1].status)
        except dscache.DscacheError as error:
            print(str(error)[:12])
    assert main(["rm", "work", "--cache-dir", sys.argv[1] + "/copy"]) == 2
    os.system(f"chmod -R u+w {sys.argv[1]}")
"""


@posix
def test_a_read_only_cache_serves_hits(tmp_path):
    with tempfile.TemporaryDirectory() as folder:
        assert run(tmp_path, READER, folder)[0].splitlines() == ["hit", "hit", "Cannot write"]


@pytest.mark.parametrize("kind", ["threads", "processes"])
@pytest.mark.thorough
def test_any_executor_runs_the_calls_and_stays_usable(kind):
    def work(row, rank):
        called()
        return {"x": row["n"], "rank": rank}

    with ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(2, get_context("spawn")) as executor:
        for count in (50, 80):
            result = cached_map(numbers(count), work, with_rank=True, executor=executor)
            assert (result["x"][:], set(result["rank"]) <= {0, 1}) == (list(range(count)), True)
    assert calls() == 80


class Twice(ThreadPoolExecutor):
    def submit(self, function, *arguments):
        return super().submit(lambda: function(*arguments) and function(*arguments))


def test_a_task_that_runs_twice_is_harmless():
    def draw(row):
        return {"x": os.urandom(8).hex() + row["text"][:0]}

    same = numbers(1).select([0] * 6)
    with Twice(2) as executor:
        cached_map(same, draw, executor=executor)
    assert len(set(cached_map(same.select([0] * 8), draw)["x"])) == 8
    assert last().rows_computed == 2


class NewProcesses(Executor):
    """As `max_tasks_per_child=1` or a batch scheduler."""

    _max_workers, tasks = 1, 0

    def submit(self, *call):
        self.tasks += 1
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            return pool.submit(*call)


@forks
@pytest.mark.parametrize("with_rank", [False, True])
@pytest.mark.thorough
def test_a_step_ends_on_an_executor_that_gives_each_task_a_new_process(with_rank):
    executor = NewProcesses()
    result = cached_map(numbers(5), lambda row, rank=0: {"x": [row["n"], rank]}, with_rank=with_rank, executor=executor)
    assert result["x"][:] == [[n, 0] for n in range(5)]
    assert executor.tasks <= 6


@pytest.mark.parametrize("base", [Executor, ThreadPoolExecutor])
def test_a_task_that_the_executor_cancels_ends_the_step_with_an_error(base):
    class Cancelling(base):
        def submit(self, *_):
            future = Future()
            future.cancel()
            return future

    with pytest.raises(DscacheError, match="cancelled the task that had row 0"):
        cached_map(numbers(3), double, executor=Cancelling())


class ListsLate(set):
    """As when a new thread runs for a while before the one that started it goes on."""

    def add(self, thread):
        time.sleep(0.3)
        super().add(thread)


def test_a_step_on_a_thread_of_its_own_executor_is_refused():
    with ThreadPoolExecutor(1) as threads, pytest.raises(DscacheError, match="wait for itself"):
        threads._threads = ListsLate()
        threads.submit(cached_map, numbers(3), double, executor=threads).result()


@forks
def test_a_process_pool_that_loses_a_worker_can_end_its_others():
    def work(row):
        called()
        if row["n"] == 0:
            wait_for(lambda: calls_so_far() == 2)
            os._exit(7)
        time.sleep(600)

    with ProcessPoolExecutor(2, get_context("fork")) as pool, pytest.raises(DscacheError, match="was lost"):
        cached_map(numbers(2), work, executor=pool, ignore=["wait_for", "calls_so_far"])


@pytest.mark.forks
@pytest.mark.once
def test_spawned_workers_bear_a_python_that_prints_as_it_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome\\nto the cluster', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setenv("DSCACHE_START_METHOD", "spawn")
    assert cached_map(numbers(1), lambda row: {"m": row["n"]}, num_proc=1)["m"][:] == [0]


STOPPED = """
    import concurrent.futures as futures, multiprocessing, os, sys, time, dscache
    from support import called, numbers, switched

    def work(row):
        called(os.getpid())
        time.sleep(600 if row["n"] == 6 and switched("stuck") else 0.03)
        return {"x": row["n"]}

    sys._test_switch_stuck = sys.argv[1] != "here"
    options = {
        "num_proc": {"num_proc": 1},
        "threads": {"executor": futures.ThreadPoolExecutor(1)},
        "pool": {"executor": futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))},
    }
    dscache.cached_map(numbers(8), work, **options.get(sys.argv[1], {}))
"""


@pytest.mark.forks
@forks
@pytest.mark.parametrize(
    ("kind", "target"),
    [("num_proc", "parent"), ("num_proc", "worker"), ("threads", "parent"), ("pool", "parent"), ("pool", "worker")],
)
@pytest.mark.thorough
def test_after_sigterm_workers_have_committed_what_they_finished(kind, target, tmp_path):
    process = start(tmp_path, STOPPED, kind)
    wait_for(lambda: calls_so_far() == 7)
    worker = int(tags()[-1])
    os.kill(process.pid if target == "parent" else worker, signal.SIGTERM)
    assert process.wait(60) == (-signal.SIGTERM if target == "parent" else 1)
    if not is_gone(worker):  # A pool does not notice that its owner has gone.
        os.kill(worker, signal.SIGKILL)
    process.communicate()
    run(tmp_path, STOPPED, "here")
    assert calls() == 2


@posix
def test_a_first_interrupt_keeps_the_requests_on_threads_and_says_that_a_second_stops(monkeypatch):
    def ask(row):
        called()
        if row["n"] and switched("slow"):
            wait_for(lambda: any("Interrupt again" in note for step in progress.running for note in step.notes))
        return {"m": row["n"]}

    def interrupt():
        wait_for(lambda: calls_so_far() == 4)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(sys, "_test_switch_slow", True, raising=False)
    threading.Thread(target=interrupt).start()
    with ThreadPoolExecutor(3) as threads, pytest.raises(KeyboardInterrupt):
        cached_map(numbers(9), ask, executor=threads, new_fingerprint="ask")
    monkeypatch.delattr(sys, "_test_switch_slow")
    cached_map(numbers(9), ask, new_fingerprint="ask")
    assert (calls(), last().rows_reused) == (9, 4)


def test_threads_commit_no_chunk_behind_state_that_is_not_yet_on_record(monkeypatch):
    seen, unsound, commit = [], [], Writer.commit

    def total(row):
        if row["n"] >= 5:
            seen.append(row["n"])
        return {"total": sum(seen)}

    def watched(writer, contents, reads):
        last_row = max(start for content in contents for start in content.calls["start"].to_pylist())
        unsound.append(last_row >= 5 and not writer.version.state())
        return commit(writer, contents, reads)

    monkeypatch.setattr(Writer, "commit", watched)
    monkeypatch.setattr(state_check, "ALLOWANCE_SECONDS", 600)
    with ThreadPoolExecutor(3) as threads, pytest.raises(DscacheError, match="changed seen"):
        cached_map(numbers(30), total, executor=threads)
    assert set(unsound) == {False}


def test_async_calls_commit_no_chunk_behind_state_that_is_not_yet_on_record(monkeypatch):
    seen, unsound, commit = [], [], Writer.commit

    async def total(row):
        await asyncio.sleep(0.01)
        if row["n"] >= 20:
            seen.append(row["n"])
        return {"total": sum(seen)}

    def watched(writer, contents, reads):
        last_row = max(start for content in contents for start in content.calls["start"].to_pylist())
        unsound.append(last_row >= 20 and not writer.version.state())
        return commit(writer, contents, reads)

    monkeypatch.setattr(Writer, "commit", watched)
    monkeypatch.setattr(state_check, "ALLOWANCE_SECONDS", 600)
    monkeypatch.setattr("dscache.execute.chunker.CHUNK_BYTES", 0)
    assert len(cached_map(numbers(40), total, max_concurrency=3)) == 40
    assert len(unsound) > 1 and set(unsound) == {False}


def test_packing_a_function_loads_no_datasets():
    imports = "import sys, dscache.execute.workers.pack, dscache.execute.workers.unpack"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert not {{'datasets', 'pyarrow'}} & set(sys.modules)"], check=True
    )


CLUSTER = """
    import importlib, os, pathlib, signal, sys, time, dscache
    from distributed import Client, LocalCluster
    from support import called, numbers

    def work(row):
        called()
        time.sleep(0.005)
        if row["n"] == 70 and not os.system("mkdir killed 2> /dev/null"):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": helper.clean(row["text"])}

    if __name__ == "__main__":
        sys.dont_write_bytecode = True
        source = pathlib.Path("helper.py")
        source.write_text("def clean(text):\\n    return text.title()\\n")
        options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(**options) as cluster, Client(cluster) as client:
            client.run(lambda: importlib.import_module("helper") and None)
            source.write_text("def clean(text):\\n    return text.upper()  # edited\\n")
            import helper
            source.unlink()
            result = dscache.cached_map(numbers(150), work, executor=client)
            assert result["x"][:] == [f"ROW {n}" for n in range(150)]
            dscache.cached_map(numbers(160), work, executor=client)
            print(dscache.history()[-1].rows_computed, os.path.exists("killed"))
"""


@posix
@pytest.mark.thorough
def test_a_dask_cluster_runs_the_hashed_code_and_survives_a_killed_worker(tmp_path):
    assert run(tmp_path, CLUSTER)[0] == "10 True\n"


MEMORY = """
    import sys, numpy as np, dscache
    from support import numbers, Peak

    def latents(row):
        return {"z": np.full((8, 512, 1024), row["n"], np.float32)[3]}

    dscache.cached_map(numbers(40, start=-40), latents)
    with Peak() as peak:
        result = dscache.cached_map(numbers(300), latents)
    print(peak.bytes, result.data.nbytes, result.with_format("numpy")[299]["z"].mean())
"""


@pytest.mark.loads_torch
@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="reads anonymous memory from /proc")
def test_large_outputs_stream_through_and_a_view_stores_only_itself(tmp_path, cache):
    extra, stored, value = map(float, run(tmp_path, MEMORY)[0].split())
    shutil.rmtree(cache)
    assert (extra < 150e6, round(stored / 300 / 2**20), value) == (True, 2, 299)


@pytest.mark.slow
def test_a_batch_of_over_2_gib_is_split(cache):
    result = cached_map(numbers(22), lambda batch: {"blob": [b"x" * 100_000_000] * len(batch["n"])}, batched=True)
    assert (len(result), len(result[21]["blob"])) == (22, 100_000_000)
    shutil.rmtree(cache)
