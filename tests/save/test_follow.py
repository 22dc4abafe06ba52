import os
import shutil
import tempfile
import time
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st
from saving import FILES, content_of, dataset_of, embedded_in, put, shards, stamps
from support import last, numbers, on_disk, picture, run

from dscache import DscacheError, save_to_disk
from dscache.tables import buffers

SOURCES = {"dataset": dataset_of, "generator": lambda paths: ({"image": str(path)} for path in paths)}


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("kind", SOURCES)
def test_an_edit_of_a_folder_rewrites_only_the_shards_around_it(kind, monkeypatch):
    def save(folder="photos"):
        before, paths = shards(), sorted(Path(folder).iterdir())
        save_to_disk(SOURCES[kind](paths), "out", features=FILES, max_shard_size=5500)
        assert embedded_in("out") == content_of(paths)
        return len(shards() - before), len(before - shards())

    monkeypatch.setattr(buffers, "MOST_ROWS", 16)
    for number in range(150):
        put(f"photos/{number:03}.png", number)
    assert save() == (30, 0)
    put("photos/0.png", "in front")
    assert save() == (1, 0)
    put("photos/072b.png", "in the middle")
    assert save() == (2, 1)
    put("photos/100.png", "replaced")
    assert (save(), last().rows_computed) == ((1, 1), 5)
    os.remove("photos/041.png")
    assert save() == (1, 1)
    os.remove("photos/0.png")
    assert (save(), last().status) == ((0, 1), "partial")
    os.rename("photos", "moved")
    assert (save("moved"), last().status) == ((0, 0), "hit")
    assert save(shutil.copytree("moved", "copied")) == (0, 0)


@settings(max_examples=20)
@given(st.randoms(use_true_random=True), st.sampled_from([2, 10**9]), st.booleans())
def test_any_edits_of_any_rows_give_the_source_again(chance, different, as_dataset):
    def new_row():
        return {"text": "x" * chance.choice([1, 30]) + str(chance.randrange(different))}

    rows = [new_row() for _ in range(25)]
    with tempfile.TemporaryDirectory() as out:
        for day in range(4):
            before, place = shards(out), chance.randrange(len(rows))
            rows[place : place + chance.randrange(2)] = [new_row() for _ in range(chance.randrange(2))]
            assert list(save_to_disk(Dataset.from_list(rows) if as_dataset else rows, out, max_shard_size=200)) == rows
            if day and different > 2:
                assert max(len(shards(out) - before), len(before - shards(out))) <= 3
            assert all(Dataset.from_file(str(file)).data.nbytes <= 200 for file in Path(out).glob("*.arrow"))
        save_to_disk(rows, out, max_shard_size=200)
        assert last().status == "hit"


def test_a_row_a_day_does_not_leave_a_shard_a_day():
    for count in range(1, 21):
        save_to_disk([{"n": n} for n in range(-count, count)], "out", max_shard_size=320)
    assert len(shards()) <= 5  # The rows would fill one. Shards are a quarter full, bar one at an end.


def test_rows_inserted_into_a_large_batch_shift_nothing_behind_it():
    texts = [f"line {n}" for n in range(20_000)]
    save_to_disk(Dataset.from_dict({"text": texts}), "out", max_shard_size="30kB")
    before = shards()
    texts[3000:3000] = ["new"] * 7
    assert save_to_disk(({"text": text} for text in texts), "out", max_shard_size="30kB")["text"][:] == texts
    assert (len(before) >= 8, len(before - shards())) == (True, 1)


def test_other_shard_sizes_and_counts_are_obeyed():
    for options, count in [({"max_shard_size": 80}, 4), ({"num_shards": 5}, 5), ({}, 1), ({"num_shards": 50}, 40)]:
        for status in ("miss", "hit"):
            assert save_to_disk([{"n": n} for n in range(40)], "out", **options)["n"][:] == list(range(40))
            assert (len(shards()), last().status) == (count, status)


def test_a_replaced_row_costs_one_shard_under_num_shards():
    save_to_disk(rows := [{"n": n} for n in range(40)], "out", num_shards=4)
    rows[10] = {"n": -1}
    assert (list(save_to_disk(rows, "out", num_shards=4)), last().rows_computed) == (rows, 10)


def test_one_more_photo_in_an_imagefolder_costs_one_shard():
    os.mkdir("photos")
    for numbers_taken in (range(1, 21), [0]):
        before = shards()
        for number in numbers_taken:
            picture(f"photos/{number:02}.bmp", number)
        source = load_dataset("imagefolder", data_dir="photos", split="train", cache_dir="hf")
        save_to_disk(source, "out", max_shard_size=4000)
    assert (len(shards() - before), embedded_in("out")) == (1, content_of(sorted(Path("photos").iterdir())))


def test_an_unchanged_split_is_left_alone(tmp_path):
    save_to_disk(DatasetDict(train=numbers(5), valid=numbers(5), test=on_disk(numbers(4), tmp_path)), "out")
    before = stamps("out/test")
    for counts in ((6, 5), (7, 7)):
        source = DatasetDict(train=numbers(counts[0]), valid=numbers(counts[1]), test=on_disk(numbers(4), tmp_path))
        save_to_disk(source, "out")
        assert (stamps("out/test"), len(load_from_disk("out")["train"])) == (before, counts[0])


WATCHED = """
    import os, sys, dscache
    from saving import FILES, dataset_of

    paths, opened, asked, stat = [f"photos/{n}.png" for n in range(50)], [], [], os.stat
    source = dataset_of(paths) if sys.argv[1] == "dataset" else [{"image": path} for path in paths]
    sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
    os.stat = lambda path, **options: asked.append(str(path)) or stat(path, **options)
    dscache.save_to_disk(source, "out", features=FILES, max_shard_size=5000)
    print(dscache.history()[-1].status, *(sum(path.endswith(".png") for path in seen) for seen in (opened, asked)))
"""


@pytest.mark.parametrize("kind", ["dataset", "rows"])
def test_a_first_save_opens_each_file_once_and_an_unchanged_one_only_asks_for_its_status(kind, tmp_path):
    for number in range(50):
        put(f"photos/{number}.png", number)
    time.sleep(0.03)  # Until then the files could change within one tick of their clock.
    assert run(tmp_path, WATCHED, kind)[0].split()[:2] == ["miss", "50"]
    assert run(tmp_path, WATCHED, kind)[0].split() == ["hit", "0", "50"]


def test_an_edit_that_keeps_size_and_time_is_seen():
    data = dataset_of([put("a.png", 0)])
    for _ in range(2):
        save_to_disk(data, "out")
    status = os.stat("a.png")
    os.utime(put("a.png", 1), ns=(status.st_atime_ns, status.st_mtime_ns))
    save_to_disk(data, "out")
    assert embedded_in("out") == content_of(["a.png"])


@pytest.mark.parametrize("bad", [0, 3, 4, 11])
def test_a_skipped_file_is_a_hit_until_it_is_back(bad):
    paths = [put(f"{number}.png", number) for number in range(12)]
    os.remove(paths[bad])
    for status in ("miss", "hit"):
        assert len(save_to_disk(dataset_of(paths), "out", max_shard_size=4500, on_error="skip")) == 11
        assert (last().status, [failure.row for failure in last().failures]) == (status, [bad])
    with pytest.raises(DscacheError, match=f"row {bad}"):
        save_to_disk(dataset_of(paths), "out", max_shard_size=4500)
    put(paths[bad], bad)
    save_to_disk(dataset_of(paths), "out", max_shard_size=4500)
    assert (last().status, embedded_in("out")) == ("partial", content_of(paths))


def test_checking_media_later_rewrites_only_the_shard_of_a_bad_file():
    paths = [picture(f"{number}.bmp", number) for number in range(12)]
    data = dataset_of([*paths[:5], put("junk.bmp", 0, 822), *paths[6:]])
    save_to_disk(data, "out", max_shard_size=3500)
    assert len(save_to_disk(data, "out", max_shard_size=3500, check_media=True, on_error="skip")) == 11
    assert last().rows_computed == 3
    assert len(save_to_disk(data, "out", max_shard_size=3500)) == 12


ODD_VALUES = {
    "decimal": lambda n: Decimal(n) / 4 + 1000,
    "time": lambda n: datetime(2020, 1, 1 + n),
    "bool": lambda n: n % 3 == 0,
    "nothing": lambda n: None,
    "empty dict": lambda n: {},
    "nested": lambda n: [{"a": [n] * (n % 3), "b": None}] if n % 4 else None,
    "array": lambda n: np.full((2, 3), n, np.float16),
}


@pytest.mark.parametrize("kind", ODD_VALUES)
def test_rows_of_any_type_are_recognised_after_a_shift(kind):
    rows = [{"n": n, "x": ODD_VALUES[kind](n)} for n in range(24)]
    whole = save_to_disk(rows, "whole")
    save_to_disk(whole.select(range(1, 24)), "out", max_shard_size=whole.data.nbytes // 3)
    before = shards()
    assert save_to_disk(whole, "out", max_shard_size=whole.data.nbytes // 3)[:] == whole[:]
    assert len(before) > 2 and before <= shards()
