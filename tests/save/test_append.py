import os
import shutil
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict, Features, Image, load_from_disk
from saving import FILES, put, shards
from support import last, numbers, picture

from dscache import DscacheError, save_to_disk


def test_append_adds_shards_once():
    numbers(3).save_to_disk("out")
    before = shards()
    for _ in range(2):
        assert save_to_disk(numbers(2, start=3), "out", append=True)["n"][:] == [0, 1, 2, 3, 4]
    assert before < shards()
    assert save_to_disk([{"text": None, "n": 5}], "out", append=True)[5] == {"n": 5, "text": None}
    for rows in ([{"other": 1}], [{"n": "x", "text": "y"}], DatasetDict(train=numbers(1))):
        with pytest.raises(DscacheError, match="append"):
            save_to_disk(rows, "out", append=True)
    assert len(load_from_disk("out")) == 6


def test_appended_paths_take_the_saved_feature():
    save_to_disk([{"image": picture("a.png")}], "out", features=Features(image=Image()))
    assert save_to_disk([{"image": picture("b.png", side=8)}], "out", append=True)[1]["image"].size == (8, 8)


def test_the_same_rows_are_appended_once_wherever_they_come_from():
    numbers(3, start=1).save_to_disk("delivery")
    save_to_disk(numbers(1), "out")
    for copy in ("monday", "tuesday"):
        assert len(save_to_disk(load_from_disk(shutil.copytree("delivery", copy)), "out", append=True)) == 4
    assert len(save_to_disk(list(numbers(3, start=1)), "out", append=True, max_shard_size=30)) == 4
    assert "not added again" in last().notes[0]
    assert len(save_to_disk(numbers(4, start=1), "out", append=True)) == 8


def test_copied_or_embedded_files_are_the_same_rows():
    save_to_disk([{"image": put("a/0.png", 0)}], "out", features=FILES)
    embedded = {"path": "1.png", "bytes": Path(put("a/1.png", 1)).read_bytes()}
    for image in ("a/1.png", put("b/1.png", 1), embedded):
        assert len(save_to_disk([{"image": image}], "out", append=True)) == 2
    assert len(save_to_disk([{"image": put("b/1.png", 2)}], "out", append=True)) == 3


def test_narrower_rows_are_appended_once():
    save_to_disk([{"x": 0.5}], "out")
    for _ in range(2):
        assert save_to_disk(Dataset.from_dict({"x": [1, 2]}), "out", append=True)["x"][:] == [0.5, 1, 2]


@pytest.mark.parametrize("file", ["dataset_dict.json", "train/state.json", "train/*.arrow"])
@pytest.mark.parametrize("damage", ["cut", "removed"])
@pytest.mark.thorough
def test_appending_to_a_damaged_folder_is_an_error_and_loses_nothing(file, damage):
    save_to_disk(DatasetDict(train=numbers(3)), "out")
    file = next(Path("out").glob(file)).relative_to("out").as_posix()
    whole, more = Path("out", file).read_bytes(), DatasetDict(train=numbers(1, start=3))
    Path("out", file).write_bytes(whole[:9]) if damage == "cut" else os.remove(f"out/{file}")
    if (file, damage) != ("dataset_dict.json", "removed"):  # Its splits still tell all.
        with pytest.raises(DscacheError, match=f"{file}.*without append=True"):
            save_to_disk(more, "out", append=True)
        Path("out", file).write_bytes(whole)
    assert save_to_disk(more, "out", append=True)["train"]["n"][:] == [0, 1, 2, 3]
