"""What a cached stream computes, stores and says."""

import asyncio
import datetime
import os
import pickle
import random
import shutil
import time
import uuid
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from datasets import Dataset, IterableDataset, IterableDatasetDict
from PIL import Image
from support import bytes_in, called, calls, last, run, switched

import dscache
from dscache import cached_filter, cached_map, cli
from dscache.stream import index, values

pytestmark = pytest.mark.loads_torch  # `datasets` imports it for any stream.


def stream(count=20, shards=1):
    return Dataset.from_dict({"n": range(count)}).to_iterable_dataset(shards)


def square(row):
    called()
    return {"square": row["n"] ** 2}


def squares(batch):
    for _ in batch["n"]:
        called()
    return {"square": [n**2 for n in batch["n"]]}


def expected(numbers):
    return [{"n": n, "square": n**2} for n in numbers]


def test_a_row_is_paid_for_once_in_any_order_and_behind_any_filter():
    mapped = cached_map(stream(40, 4), square)
    assert calls() == 0
    assert list(mapped.take(5)) == expected(range(5))
    assert list(mapped) == expected(range(40))
    assert calls() == 40
    assert (last().status, last().reason) == ("partial", "the stream went further than before")
    list(mapped.shuffle(seed=1))
    list(cached_map(stream(40).filter(lambda row: row["n"] % 2).shuffle(seed=2), square))
    assert calls() == 0
    assert [report.status for report in dscache.history()] == ["miss", "partial", "hit", "hit"]


def test_a_large_index_finds_equal_rows_one_call_each(monkeypatch):
    monkeypatch.setattr(index, "PART_CALLS", 4)
    equal = Dataset.from_dict({"n": [n % 30 for n in range(100)]}).to_iterable_dataset()
    list(cached_map(equal.take(20), square))
    list(cached_map(equal.take(60), square))
    assert list(cached_map(equal, square)) == expected(n % 30 for n in range(100))
    assert calls() == 100
    list(cached_map(equal, square, distinct=True, depends_on=[1]))
    assert calls() == 30


def test_a_slow_function_runs_no_row_ahead_and_nothing_stays_patched():
    def slow(row):
        time.sleep(0.13)
        return square(row)

    stat, urandom = os.stat, os.urandom
    for _ in islice(cached_map(stream(), slow), 3):
        assert calls() == 1
        assert os.stat is stat and os.urandom is urandom
    assert len(dscache.history()) == 1 and not dscache.progress.running


def test_passes_may_be_nested_and_a_waiting_one_shares_its_calls():
    mapped = cached_map(stream(6, 2), square)
    assert [(row["n"], len(list(mapped))) for row in mapped] == [(n, 6) for n in range(6)]
    assert calls() <= 11


@pytest.mark.parametrize(
    "value",
    [
        (1, [2.5, None], {3: b"x"}),
        {1 << 80, "\ud800"},
        np.arange(6, dtype=np.float16).reshape(2, 3).T,
        np.float64(1.5),
        np.array(["a", None], object),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        Image.new("RGB", (3, 2), "red").convert("P"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back_with_their_types(value):
    back = values.load(values.dump(value))
    assert type(back) is type(value)
    assert back == value if isinstance(value, Image.Image | set) else repr(back) == repr(value)


@pytest.mark.parametrize("kind", [bytearray, range])
def test_what_would_not_come_back_the_same_is_not_cached(kind):
    mapped = cached_map(stream(3), lambda row: {"value": kind(row["n"])})
    for _ in range(2):
        assert [type(row["value"]) for row in mapped] == [kind] * 3
        assert last().status == "miss" and kind.__name__ in last().notes[0]


@pytest.mark.parametrize("options", [{}, {"batched": True}, {"batched": True, "per_row": True}])
def test_a_change_in_place_is_repeated_on_a_hit(options):
    def extend(row):
        for ids in row["ids"] if options else [row["ids"]]:
            ids.append(0)
        return {}

    source = Dataset.from_dict({"ids": [[1], [2, 3]]}).to_iterable_dataset()
    for status in ("miss", "hit"):
        assert list(cached_map(source, extend, **options)) == [{"ids": [1, 0]}, {"ids": [2, 3, 0]}]
        assert last().status == status


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: np.random.rand(),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: uuid.uuid4().hex,
    ],
)
def test_augmentation_stays_random_unless_that_is_ignored(draw):
    def augment(row):
        return {"noise": draw() if row["n"] > 4 else 0}

    kept = cached_map(stream(), augment, ignore=["random"])
    assert list(kept) == list(kept)
    mapped = cached_map(stream(), augment)
    assert all(one != other for one, other in list(zip(list(mapped), list(mapped)))[5:])
    assert "draws random numbers" in last().notes[0]


def test_seeded_draws_around_a_cached_step_fall_as_they_do_in_stock():
    def rows(apply):
        random.seed(0)
        noisy = apply(stream(), lambda row: {"noise": random.random()})
        return [(row, random.random()) for row in apply(noisy, square)]

    assert rows(cached_map) == rows(IterableDataset.map)
    random.seed()


def test_a_generator_that_the_row_seeds_is_cached():
    mapped = cached_map(stream(), lambda row: {"noise": np.random.default_rng(row["n"]).random()})
    assert list(mapped) == list(mapped) and last().status == "hit"


def test_a_function_with_state_is_not_cached():
    for _ in range(2):
        seen = set()

        def is_new(row, seen=seen):
            return row["n"] % 7 not in seen and not seen.add(row["n"] % 7)

        assert len(list(cached_filter(stream(), is_new))) == 7
        assert last().status == "miss" and "depend on each other" in last().notes[0]


def test_a_value_that_changes_during_a_pass_takes_effect_at_once():
    model = {"weight": 1}
    mapped = cached_map(stream(), lambda row: {"out": row["n"] * model["weight"]})
    list(mapped)
    found = []
    for row in mapped:
        found.append(row["out"])
        model["weight"] = 1 if row["n"] < 9 else 2
    assert found == [n if n < 10 else 2 * n for n in range(20)]
    assert "changed during the pass" in last().notes[0]


def test_files_that_calls_read_and_create_count(tmp_path):
    def copy(row):
        called()
        (tmp_path / f"out-{row['n']}.txt").write_text(text := (tmp_path / f"in-{row['n']}.txt").read_text())
        return {"text": text}

    for n in range(8):
        (tmp_path / f"in-{n}.txt").write_text("old")
    mapped = cached_map(stream(8), copy)
    list(mapped), calls()
    (tmp_path / "in-5.txt").write_text("newer")
    (tmp_path / "out-6.txt").unlink()
    for count in (2, 0):
        assert [row["text"] for row in mapped] == ["old"] * 5 + ["newer", "old", "old"]
        assert calls() == count


def test_a_step_stores_a_tenth_of_the_free_disk(cache, monkeypatch):
    usage = shutil.disk_usage(cache)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    mapped = cached_map(stream(500), lambda row: {"text": "x" * 1000, "copy": row["n"]})
    for _ in range(3):
        assert len(list(mapped)) == 500
        assert "a tenth of the free disk" in last().notes[0]
    assert last().status == "partial" and bytes_in(cache) < 150_000


@pytest.mark.parametrize("options", [{}, {"batched": True, "batch_size": 8}, {"batched": True, "per_row": True}])
def test_failing_rows_are_skipped_or_raise_when_they_are_reached(options):
    def invert(row):
        return {"out": [1 // (n - 5) for n in row["n"]] if options else 1 // (row["n"] - 5)}

    for _ in range(2):
        rows = list(cached_map(stream(), invert, on_error="skip", **options))
        assert rows == [{"n": n, "out": 1 // (n - 5)} for n in range(20) if n != 5]
        assert [failure.row for failure in last().failures] == [5]
    if not options:
        assert len(list(islice(cached_map(stream(), invert), 5))) == 5
    with pytest.raises(ZeroDivisionError):
        list(cached_map(stream(), invert, **options))
    assert last().stopped


def test_per_row_reuses_rows_of_other_batches_and_refuses_padding():
    list(cached_map(stream().skip(7), squares, batched=True, batch_size=4, per_row=True)), calls()
    assert list(cached_map(stream(), squares, batched=True, batch_size=5, per_row=True)) == expected(range(20))
    assert calls() == 7
    with pytest.raises(dscache.DscacheError, match="alone"):
        list(cached_map(stream(), lambda it: {"m": [max(it["n"])] * len(it["n"])}, batched=True, per_row=True))


def test_async_calls_overlap_and_are_retried():
    flight = {"now": 0, "most": 0, "failed": False}

    async def ask(row):
        flight["now"] += 1
        flight["most"] = max(flight["most"], flight["now"])
        await asyncio.sleep(0.001)
        flight["now"] -= 1
        if row["n"] == 3 and not flight["failed"]:
            flight["failed"] = True
            raise OSError
        return square(row)

    mapped = cached_map(stream(), ask, max_concurrency=4, retries=1, ignore=["flight"])
    assert list(mapped) == list(mapped) == expected(range(20))
    assert (flight["most"], calls()) == (4, 20)


@pytest.mark.parametrize("kind", ["arrow", "pandas"])
def test_functions_of_tables_are_cached(kind):
    def add(table):
        called()
        if kind == "pandas":
            return table.assign(square=table["n"] ** 2)
        return table.append_column("square", pc.multiply(table["n"], table["n"]))

    mapped = cached_map(stream().with_format(kind), add, batched=True, batch_size=10).with_format("arrow")
    if datasets.__version__.startswith("4."):  # It cannot filter tables.
        kept = mapped.with_format(None).take(15)
    else:
        kept = cached_filter(mapped, lambda table: pc.less(table["n"], pa.scalar(15)), batched=True).with_format(None)
    assert list(kept) == list(kept) == expected(range(15))
    assert calls() == 2 and last().status == "hit"


def test_images_count_by_content_and_pass_through():
    def measure(row):
        called()
        row["small"] = row["image"].resize((2, 2))
        return row

    for colors, count in ((["red", "blue"], 2), (["red", "green"], 1)):
        source = Dataset.from_dict({"image": [Image.new("RGB", (4, 4), it) for it in colors]}).to_iterable_dataset()
        stock, _ = list(source.map(measure)), calls()
        assert list(cached_map(source, measure)) == stock
        assert calls() == count


def test_modes(monkeypatch):
    def noisy(row):
        called()
        return {"out": row["n"] + switched("OTHER")}

    with pytest.raises(dscache.CacheMiss):
        list(cached_map(stream(), noisy, mode="cached-only"))
    assert dscache.explain(stream(), noisy).status == "miss" and calls() == 0
    first = list(cached_map(stream(), noisy))
    assert list(cached_map(stream(), noisy, mode="cached-only")) == first
    assert list(cached_map(stream(), noisy, mode="verify")) == first and calls() == 40
    monkeypatch.setattr("sys._test_switch_OTHER", True, raising=False)
    with pytest.raises(dscache.DscacheError, match="verify"):
        list(cached_map(stream(), noisy, mode="verify"))
    calls()
    refreshed = cached_map(stream(), noisy, mode="refresh")
    assert list(refreshed) == list(refreshed) == list(cached_map(stream(), noisy)) != first
    assert calls() == 20


def test_an_accepted_change_keeps_its_rows():
    list(cached_map(stream(200), square, depends_on=[1]))
    token = dscache.explain(stream(200), square, depends_on=[2]).accept_token
    calls()
    assert list(cached_map(stream(200), square, depends_on=[2], accept=token)) == expected(range(200))
    assert calls() < 20
    list(cached_map(stream(200), square, depends_on=[2]))
    assert calls() == 0


def test_a_remote_serves_another_cache(tmp_path):
    dscache.set_remote((tmp_path / "remote").as_uri())
    list(cached_map(stream(), square))
    assert list(cached_map(stream(30), square, cache_dir=tmp_path / "other")) == expected(range(30))
    assert calls() == 30


def test_commands_know_a_stream(capsys):
    list(cached_map(stream(), square))
    list(cached_map(stream(), square, depends_on=[1]))
    for command in (["ls"], ["why", "square"], ["gc"]):
        assert not cli.main(command)
    assert "depends_on" in capsys.readouterr().out
    assert cli.main(["diff", "square"])
    assert "stream" in "".join(capsys.readouterr())
    list(cached_map(stream(), square, depends_on=[1]))
    assert last().status == "hit"


def test_splits_are_rerouted_and_options_that_cannot_apply_are_refused():
    splits = IterableDatasetDict(a=stream(2), b=stream(2))
    dscache.enable()
    try:
        named = splits.map(lambda row, split: {"split": split}, with_split=True)
    finally:
        dscache.disable()
    assert [[row["split"] for row in named[name]] for name in "aba"] == [["a", "a"], ["b", "b"], ["a", "a"]]
    assert last().status == "hit"
    with pytest.raises(ValueError, match="num_proc cannot apply to a stream"):
        cached_map(stream(), square, num_proc=2)


@pytest.mark.parametrize("is_cached", [False, True])
def test_looking_at_a_stream_changes_no_key(is_cached):
    source = cached_map(stream(), square) if is_cached else stream().shuffle(seed=0).map(square)
    before = dscache.fingerprint(source)
    next(iter(source))
    assert dscache.fingerprint(source) == before
    assert dscache.fingerprint(cached_map(stream(), square)) == dscache.fingerprint(cached_map(stream(), square))
    assert isinstance(pickle.loads(pickle.dumps(source)), IterableDataset)


def test_a_repeated_save_makes_no_call_and_is_no_hit_if_it_does(tmp_path):
    for status in ("miss", "hit"):
        assert dscache.save_to_disk(cached_map(stream(), square), tmp_path / "saved").to_list() == expected(range(20))
        assert last().status == status
    assert calls() == 20
    dscache.save_to_disk(stream().map(square), tmp_path / "saved")
    assert (last().status, last().reason) == ("partial", "the stream ran square")


@pytest.mark.slow
def test_a_kernel_shows_a_pass_in_the_panel_and_a_dry_run_calls_nothing(kernel):
    kernel.run("""
        %load_ext dscache
        import dscache
        from datasets import Dataset
        from support import called
        source, factor = Dataset.from_dict({"n": range(50)}).to_iterable_dataset(), 1
        def scale(row):
            called()
            return {"out": row["n"] * factor}
    """)
    kernel.run("%%cached_map\nscaled = source.map(scale)")
    assert "scaled  miss      50 rows computed" in kernel.run("rows = list(scaled)").text
    assert "hit" in kernel.run("%%cached_map --cached-only\nrows = list(scaled)").text
    kernel.run("factor = 2"), calls()
    assert "factor changed" in kernel.run("%%cached_map --dry-run\nscaled = source.map(scale)").text
    assert "factor changed" in kernel.run("%%cached_map --dry-run\ndscache.save_to_disk(scaled, 'saved')").text
    assert calls() == 0
    kernel.run("rows = iter(scaled); next(rows)")
    shown = "from dscache.notebook.panel import runs; print(*map(runs.running, dscache.progress.running))"
    assert "factor changed" in kernel.run(f"panel = dscache.panel(); {shown}").text
    assert "1 row computed" in kernel.run("del rows; print(dscache.history()[-1])").text


LOADER = """
import sys, torch, dscache
from datasets import Dataset

def embed(row):
    with open("calls", "a") as log:
        log.write(".")
    return {"vector": torch.full((2,), row["n"], dtype=torch.bfloat16)}

if __name__ == "__main__":
    mapped = dscache.cached_map(Dataset.from_dict({"n": range(12)}).to_iterable_dataset(4), embed)
    for epoch, method in enumerate(sys.argv[1:]):
        mapped.set_epoch(epoch)
        workers = {} if method == "none" else {"num_workers": 2, "multiprocessing_context": method}
        rows = sorted(torch.utils.data.DataLoader(mapped, batch_size=None, **workers), key=lambda row: row["n"])
        assert [row["vector"].tolist() for row in rows] == [[n, n] for n in range(12)]
        assert rows[0]["vector"].dtype == torch.bfloat16
"""


@pytest.mark.slow
def test_calls_outlive_a_process_that_never_ends_its_pass(tmp_path):
    script = """
        import os, dscache
        from datasets import Dataset
        from dscache.execute import chunker
        from support import called, wait_for
        chunker.CHUNK_SECONDS = 0.01
        source = Dataset.from_dict({"n": range(9)}).to_iterable_dataset()
        rows = iter(dscache.cached_map(source, lambda row: called() or {}))
        next(rows)
        wait_for(lambda: any(dscache.store.cache.Cache.open().root.glob("recipes/*/chunks/run*.json")))
        os._exit(0)
    """
    for _ in range(2):
        run(tmp_path, script)
    assert calls() == 1


@pytest.mark.slow
def test_the_workers_of_a_data_loader_share_the_cache(tmp_path):
    pytest.importorskip("torch")
    run(tmp_path, LOADER, "fork" if hasattr(os, "fork") else "spawn", "spawn", "none", fresh=True)
    assert len(Path(tmp_path / "calls").read_text()) == 12
