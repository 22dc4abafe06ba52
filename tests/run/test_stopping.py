"""Whatever ends a step, finished calls are kept, and a step that fails throughout gives no result."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict, Image
from support import called, calls, calls_so_far, finish, last, numbers, picture, start, switched, wait_for

from dscache import DscacheError, cached_filter, cached_map, from_generator, save_to_disk
from dscache.execute import chunker

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")


def parse(row):
    called()
    return {"n": int(row["text"])}


def texts(*values):
    return Dataset.from_dict({"text": list(values)})


def test_a_step_in_which_every_row_fails_raises_and_says_so_early():
    with pytest.raises(DscacheError, match=r"Every row failed \(5 of them\).*row 0: ValueError"):
        cached_map(numbers(5), parse, on_error="skip")
    assert "The first calls have all failed" in str(last())
    assert len(last().failures) == 5


def test_a_generator_in_which_every_part_fails_raises():
    def rows(parts):
        yield {"n": 1}
        raise ValueError("corrupt")

    with pytest.raises(DscacheError, match="Every part failed"):
        from_generator(rows, gen_kwargs={"parts": [1, 2]}, on_error="skip")


@pytest.mark.parametrize("limit", [2, 0.02])
def test_max_failures_stops_before_the_rest_is_paid_for(limit):
    with pytest.raises(DscacheError, match=f"3 rows failed, which is more than max_failures={limit}"):
        cached_map(texts("1", *"x" * 99), parse, on_error="skip", max_failures=limit)
    assert calls() == 4
    assert len(cached_map(texts("1", "x", "x", *"2" * 97), parse, on_error="skip", max_failures=limit)) == 98


@pytest.mark.forks
def test_max_failures_stops_workers_inside_their_tasks():
    with pytest.raises(DscacheError, match="more than max_failures=20"):
        cached_map(texts(*map(str, range(3000)), *"x" * 30_000), parse, on_error="skip", max_failures=20, num_proc=2)
    assert calls() < 3000 + 200


@pytest.mark.parametrize("limit", [-1, 1.5, "3", True])
def test_max_failures_must_be_a_count_or_a_share(limit):
    with pytest.raises(ValueError, match="a count such as 100"):
        cached_map(texts("1"), parse, max_failures=limit)


def test_a_failed_row_names_its_file(tmp_path):
    (broken := tmp_path / "broken.png").write_bytes(b"no picture")
    paths = [picture(tmp_path / "good.png"), str(broken)]
    photos = Dataset.from_dict({"image": paths, "path": paths}).cast_column("image", Image())
    cached_map(photos, lambda row: {"width": row["image"].width}, on_error="skip")
    assert last().failures[0].path == str(broken)
    cached_map(photos.select_columns("path"), lambda row: {"x": 1 / ("good" in row["path"])}, on_error="skip")
    assert last().failures[0].path == str(broken)


STUCK = """
    import sys, time
    from support import called, numbers, switched
    import dscache
    from dscache.execute import chunker

    chunker.CHUNK_SECONDS, chunker.TIMER_SECONDS = float(sys.argv[1]), 0.02

    def ask(row):
        called()
        if row["n"] == 7 and switched("stuck"):
            time.sleep(600)
        return {"m": row["n"]}

    sys._test_switch_stuck = sys.argv[2] == "stuck"
    assert dscache.cached_map(numbers(10), ask)["m"][:] == list(range(10))
"""


@posix_only
@pytest.mark.parametrize(("how", "chunk_seconds"), [("SIGKILL", 0.05), ("SIGTERM", 600)])
def test_calls_before_a_stuck_one_outlive_the_process(how, chunk_seconds, tmp_path, cache):
    process = start(tmp_path, STUCK, chunk_seconds, "stuck")
    wait_for(lambda: calls_so_far() == 8)
    if how == "SIGKILL":
        wait_for(lambda: list(cache.glob("recipes/*/chunks/*.json")))
        time.sleep(0.3)
    process.send_signal(getattr(signal, how))
    process.communicate(timeout=60)
    assert (process.returncode, calls()) == (-getattr(signal, how), 8)
    finish(start(tmp_path, STUCK, chunk_seconds, "free"))
    assert calls() == 3


def test_no_chunk_is_committed_before_the_state_behind_it_is_known(monkeypatch, cache):
    monkeypatch.setattr(chunker, "CHUNK_BYTES", 0)
    monkeypatch.setattr(chunker, "MOST_CHUNK_BYTES", 0)
    monkeypatch.setattr("dscache.execute.call.LOOP_SECONDS", 0)
    monkeypatch.setattr("dscache.execute.state_check.ALLOWANCE_SECONDS", -600)
    seen = set()

    def mark(row):
        if row["n"] > 2:
            seen.add(row["n"])
        return {"known": "state.json" in os.listdir(next(cache.glob("recipes/*")))}

    assert cached_map(numbers(6), mark, ignore=[str(cache), "cache"])["known"][:] == [False] * 4 + [True] * 2


@posix_only
def test_a_signal_handler_that_the_function_installs_stays():
    def own(*_):
        pass

    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    cached_map(numbers(2), lambda row: {"m": 1})
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    try:
        cached_map(numbers(2), lambda row: {"m": bool(signal.signal(signal.SIGINT, own))})
        assert signal.getsignal(signal.SIGINT) is own
    finally:
        signal.signal(signal.SIGINT, before[0])


def interrupt_after(count, times=1):
    def send():
        wait_for(lambda: calls_so_far() >= count)
        for _ in range(times):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.3)

    threading.Thread(target=send).start()


@posix_only
def test_a_first_interrupt_keeps_the_requests_in_flight():
    async def ask(row):
        called()
        await asyncio.sleep(0.4 if switched("slow") else 0)
        return {"m": row["n"]}

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys, "_test_switch_slow", True, raising=False)
        interrupt_after(4)
        cached_map(numbers(40), ask, max_concurrency=4)
    cached_map(numbers(40), ask, max_concurrency=4)
    assert calls() == 40


@posix_only
@pytest.mark.parametrize("kind", ["async", "threads"])
def test_a_second_interrupt_stops_at_once(kind):
    async def ask(row):
        called()
        await asyncio.sleep(600)

    def wait(row):
        called()
        wait_for(lambda: not switched("stuck"))

    with ThreadPoolExecutor(2) as threads, pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys, "_test_switch_stuck", True, raising=False)
        interrupt_after(1, times=2)
        cached_map(numbers(4), ask) if kind == "async" else cached_map(numbers(4), wait, executor=threads)
    assert last().stopped


def test_a_client_that_the_cell_has_awaited_gets_advice_and_no_blame_for_the_row():
    async def cell():
        client = {"connection": asyncio.get_running_loop().create_future()}

        async def ask(row):
            return {"m": await client["connection"]}

        cached_map(numbers(2), ask, ignore=["client"])

    with pytest.raises(DscacheError, match="Create client anew"):
        asyncio.run(cell())
    assert "If the row is at fault" not in str(last())


def test_a_batch_that_returns_an_empty_dict_has_no_rows():
    def keep_long(batch):
        kept = defaultdict(list)
        for text in filter(lambda text: len(text) > 1, batch["text"]):
            kept["long"].append(text)
        return kept

    result = cached_map(texts("aa", "b", "c", "d", "ee"), keep_long, batched=True, batch_size=2, remove_columns="text")
    assert result.to_dict() == {"long": ["aa", "ee"]}


@pytest.mark.parametrize("count", [0, 2])
def test_a_result_is_never_the_input_object(count):
    data = numbers(2).select(range(count))
    cached_map(data, lambda row: None).set_format("numpy")
    assert data.format["type"] is None


def test_a_filter_can_hand_its_row_to_arrow():
    assert cached_filter(numbers(5), lambda row: pa.array([row])[0]["n"].as_py() > 2)["n"][:] == [3, 4]


def test_an_arrow_batch_is_a_view_of_the_file(tmp_path):
    def held(table):
        return pa.table({"held": [pa.total_allocated_bytes()] * len(table)})

    clips = save_to_disk(({"frames": bytes([n]) * 1_000_000} for n in range(20)), tmp_path / "clips")
    before = pa.total_allocated_bytes()
    result = cached_map(clips.with_format("arrow"), held, batched=True).with_format(None)
    assert result[0]["held"] - before < 5_000_000


def test_a_named_result_loads_without_the_options_that_only_its_function_needed():
    options = {"with_rank": True, "with_indices": True}
    stored = cached_map(numbers(3), lambda row, index, rank: {"m": index}, new_fingerprint="v1", **options)
    assert cached_map(numbers(3), new_fingerprint="v1").to_list() == stored.to_list()


def test_an_ignored_cache_file_name_gets_a_note(tmp_path):
    cached_map(numbers(1), lambda row: {"m": 1}, cache_file_name=str(tmp_path / "mine.arrow"))
    assert "cache_file_name= is ignored" in str(last())


def test_a_generator_that_stopped_is_not_said_to_run_on_its_own_result(monkeypatch):
    def rows():
        yield {"n": 1 / (not switched("down"))}

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sys, "_test_switch_down", True, raising=False)
        from_generator(rows)
    from_generator(rows)
    assert "on top of itself" not in str(last())


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_max_failures_stops_a_batched_step_within_its_first_batches(kind):
    def ask(batch):
        called()
        raise PermissionError("the key has expired")

    async def ask_later(batch):
        ask(batch)

    options = {"batched": True, "batch_size": 64, "on_error": "skip", "max_failures": 2, "max_concurrency": 2}
    with pytest.raises(DscacheError, match="more than max_failures"):
        cached_map(numbers(6400), ask if kind == "sync" else ask_later, **options)
    assert calls() < 30


def test_a_split_in_which_every_row_fails_raises():
    with pytest.raises(DscacheError, match="Every row of test failed"):
        cached_map(DatasetDict(train=texts("1", "2"), test=texts(*"xyz")), parse, on_error="skip")
    assert cached_map(DatasetDict(train=texts("1"), test=texts("x")), parse, on_error="skip").num_rows["train"] == 1


@posix_only
def test_no_request_is_tried_again_after_an_interrupt():
    async def ask(row):
        called()
        await asyncio.sleep(0.3)
        raise TimeoutError

    interrupt_after(2)
    with pytest.raises(KeyboardInterrupt):
        cached_map(numbers(2), ask, retries=5, on_error="skip")
    assert (calls(), last().failures) == (2, ())


def test_after_an_error_slow_requests_get_the_time_that_others_took(monkeypatch):
    async def ask(row):
        called()
        if row["n"] == 3 and switched("down"):
            raise TimeoutError
        await asyncio.sleep(0.3 if switched("down") else 0)
        return {"m": row["n"]}

    monkeypatch.setattr("dscache.execute.call_async.GRACE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(sys, "_test_switch_down", True, raising=False)
        cached_map(numbers(4), ask, max_concurrency=2)
    cached_map(numbers(4), ask)
    assert calls() == 5


@posix_only
def test_no_thread_tries_again_after_an_interrupt():
    def ask(row):
        called()
        if row["n"]:
            time.sleep(0.4)
            raise TimeoutError

    interrupt_after(3)
    with ThreadPoolExecutor(2) as threads, pytest.raises(KeyboardInterrupt):
        cached_map(numbers(9), ask, retries=5, executor=threads)
    assert calls() == 3


@posix_only
def test_sigterm_ends_the_process_even_if_cleaning_up_raises_another_error(tmp_path):
    script = """
        import contextlib, signal, dscache
        from support import numbers

        def work(row):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                raise OSError("the connection cannot be closed")

        with contextlib.suppress(Exception):
            dscache.cached_map(numbers(2), work)
    """
    process = start(tmp_path, script)
    process.communicate(timeout=240)
    assert process.returncode == -signal.SIGTERM
