"""Never twice: each test counts calls."""

import gc
import os
import pickle
import random
import shutil
import signal
import sys

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict, concatenate_datasets, load_from_disk
from support import bytes_in, called, calls, last, numbers, on_disk, switched

from dscache import cached_filter, cached_map
from dscache.execute import chunker
from dscache.execute.call import SyncRunner
from dscache.store import chunks, merge


def shout(row):
    called()
    return {"loud": row["text"].upper()}


def mapped(data, function=shout, **options):
    """How many calls a correct result cost."""
    result = cached_map(data, function, **options)
    assert result["loud"][:] == [text.upper() for text in data["text"]]
    return calls()


@pytest.fixture(params=["in memory", "on disk"])
def data(request, tmp_path):
    data = numbers(3000) if request.param == "in memory" else on_disk(numbers(3000), tmp_path)
    assert mapped(data) == 3000
    return data


def test_the_same_input_is_a_hit(data):
    assert mapped(data) == 0
    assert (last().status, last().rows_reused, last().rows_computed) == ("hit", 3000, 0)


def test_appended_and_inserted_rows_cost_their_own_calls(data):
    assert mapped(concatenate_datasets([data, numbers(30, start=3000)])) == 30
    assert (last().status, last().changes[0].detail) == ("partial", "input has 30 new rows")
    halves = data.select(range(1500)), data.select(range(1500, 3000))
    assert mapped(concatenate_datasets([halves[0], numbers(1, start=9000), halves[1]])) == 1


def test_a_shuffle_a_filter_and_a_change_to_an_unread_column_are_free(data):
    assert mapped(data.shuffle(seed=0)) == 0
    assert mapped(data.filter(lambda n: n % 3, input_columns="n")) == 0
    assert mapped(data.map(lambda n: {"n": str(n), "more": 1}, input_columns="n")) == 0
    assert mapped(data, remove_columns="n") == 0


def test_a_trial_counts_towards_the_full_run():
    assert mapped(numbers(3000).select(range(100))) == 100
    assert mapped(numbers(3000)) == 2900


def test_equal_rows_each_get_their_own_call_even_across_splits():
    def draw(row):
        called()
        return {"draw": random.random(), "text": row["text"]}

    same = Dataset.from_dict({"text": ["x"] * 5})
    first = cached_map(same, draw)["draw"][:]
    both = cached_map(DatasetDict(train=same, test=same), draw)
    assert calls() == 10
    assert both["train"]["draw"][:] == first
    assert len({*first, *both["test"]["draw"]}) == 10


def test_a_column_counts_only_for_the_calls_that_read_it():
    def pick(row):
        called()
        return {"out": row["text"] if row["n"] < 3 else ""}

    cached_map(numbers(10), pick)
    calls()
    edited = Dataset.from_dict({"n": list(range(10)), "text": ["new"] * 10})
    assert cached_map(edited, pick)["out"][:] == ["new"] * 3 + [""] * 7
    assert calls() == 3


def test_a_name_that_was_missing_counts_once_it_is_there():
    def weigh(row):
        return {"out": row["n"] * row.get("weight", 1)}

    cached_map(numbers(3), weigh)
    assert cached_map(numbers(3).add_column("weight", [2] * 3), weigh)["out"][:] == [0, 2, 4]


def test_a_batch_is_reused_only_as_the_same_batch():
    def shout_all(batch):
        called()
        return {"loud": [text.upper() for text in batch["text"]]}

    assert mapped(numbers(25), shout_all, batched=True, batch_size=10) == 3
    assert mapped(numbers(40), shout_all, batched=True, batch_size=10) == 2
    assert mapped(numbers(40).shuffle(seed=0), shout_all, batched=True, batch_size=10) == 4


def test_a_filter_reuses_its_calls():
    def odd(row):
        called()
        return row["n"] % 2

    cached_filter(numbers(10), odd)
    assert cached_filter(numbers(12).select(range(11, -1, -1)), odd)["n"][:] == [11, 9, 7, 5, 3, 1]
    assert calls() == 12


@pytest.mark.parametrize("how", ["error", "interrupt", "signal"])
@pytest.mark.parametrize("at", [0, 1, 137, 299])
def test_a_stopped_run_repeats_only_the_call_under_way(how, at, monkeypatch):
    def flaky(row):
        called()
        if row["n"] == at and switched("broken"):
            if how == "signal":
                signal.raise_signal(signal.SIGINT)
            raise (ValueError if how == "error" else KeyboardInterrupt)("down")
        return {"loud": row["text"].upper()}

    monkeypatch.setattr(sys, "_test_switch_broken", True, raising=False)
    with pytest.raises(ValueError if how == "error" else KeyboardInterrupt):
        cached_map(numbers(300), flaky, ignore="switched")
    assert calls() == at + 1
    monkeypatch.setattr(sys, "_test_switch_broken", False)
    assert mapped(numbers(300), flaky, ignore="switched") == 300 - at
    assert last().reason == "the last run stopped early"


def test_an_interrupt_while_committing_waits_for_the_commit(monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return write(*arguments)

    write = chunks.write_chunk
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chunks, "write_chunk", interrupted)
        cached_map(numbers(50), shout)
    assert (calls(), mapped(numbers(50))) == (50, 0)


@pytest.mark.parametrize("view", ["whole", "shuffled", "filtered", "repeated"])
@pytest.mark.thorough
def test_a_small_column_on_100_mb_writes_under_one_percent(view, tmp_path, cache):
    blobs = [np.random.default_rng(n).bytes(50_000) for n in range(2000)]
    data = on_disk(Dataset(pa.table({"n": range(2000), "blob": blobs}), fingerprint="blobs"), tmp_path)
    rows = {
        "whole": range(2000),
        "shuffled": range(1999, -1, -1),
        "filtered": range(0, 2000, 2),
        "repeated": [*range(2000)] * 2,
    }
    data, before = data.select(rows[view]), bytes_in(tmp_path)
    result = pickle.loads(pickle.dumps(cached_map(data, lambda row: {**row, "twice": row["n"] * 2})))
    assert bytes_in(cache) + bytes_in(tmp_path) - before < 1_000_000
    assert result["twice"][:] == [2 * n for n in rows[view]]
    assert result[7]["blob"] == blobs[rows[view][7]]


def test_small_columns_are_gathered_so_that_the_result_has_no_mapping(tmp_path):
    result = cached_map(on_disk(numbers(50), tmp_path).shuffle(seed=0), shout)
    assert result.data["n"].to_pylist() == result["n"][:]


def test_results_of_in_memory_input_are_memory_mapped():
    for result in (
        cached_map(numbers(20_000), lambda row: {"m": 1}),
        cached_filter(numbers(20_000), lambda row: row["n"]),
    ):
        assert len(pickle.dumps(result)) < 10_000


def test_a_file_replaced_behind_a_live_dataset_lends_it_no_identity(tmp_path):
    numbers(5).save_to_disk(tmp_path / "data")
    old = load_from_disk(tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
    numbers(5, start=5).save_to_disk(tmp_path / "data")
    assert mapped(old) == 5
    assert mapped(load_from_disk(tmp_path / "data")) == 5
    assert pickle.loads(pickle.dumps(cached_map(old, shout)))["n"][:] == [0, 1, 2, 3, 4]


def test_stock_steps_after_a_refresh_are_not_stale():
    def draw(row):
        return {"draw": int.from_bytes(os.urandom(4), "little")}

    def copied(mode):
        result = cached_map(numbers(3), draw, mode=mode)
        assert result.map(lambda row: {"copy": row["draw"]})["copy"][:] == result["draw"][:]
        return result._fingerprint

    first, again, refreshed, after = map(copied, ["auto", "auto", "refresh", "auto"])
    assert first == again != refreshed == after


def test_a_long_job_merges_its_small_chunks(monkeypatch, cache):
    monkeypatch.setattr(chunker, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(merge, "MOST_SMALL", 8)
    monkeypatch.setattr("dscache.execute.call.LOOP_SECONDS", 0)
    assert mapped(numbers(60)) == 60
    assert len(list(cache.glob("recipes/*/chunks/*.arrow"))) <= 8
    assert mapped(numbers(60).shuffle(seed=0)) == 0


def test_the_verdict_says_when_the_input_is_the_steps_own_result():
    once = cached_map(numbers(3), shout)
    assert not last().notes
    cached_map(once, shout)
    assert "own last result" in last().notes[0]


def test_thousands_of_scattered_calls_run_in_bulk(monkeypatch):
    def double(row):
        return {"x": 2 * row["n"]}

    cached_map(numbers(20_000).select(range(0, 20_000, 2)), double)
    stretches, perform = [], SyncRunner.run
    monkeypatch.setattr(SyncRunner, "run", lambda *arguments: stretches.append(perform(*arguments)))
    assert cached_map(numbers(20_000), double)["x"][:] == list(range(0, 40_000, 2))
    assert (last().rows_computed, len(stretches) < 1000) == (10_000, True)


def test_the_garbage_collector_is_left_as_it_was_even_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        cached_map(numbers(100), lambda row: {"x": 1 / (row["n"] - 50)})
    assert gc.get_threshold() == before
