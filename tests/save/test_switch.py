import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import datasets
import pytest
from datasets import DatasetDict, load_from_disk
from saving import Killed, columns_of, mortal, put, shards, stamps
from support import last, numbers

import dscache
from dscache import DscacheError, save_to_disk
from dscache.save import local_target, switch


@pytest.mark.once
@pytest.mark.parametrize(
    ("old", "new", "exchange"),
    [
        (None, "one", False),
        (None, "two", False),
        ("one", "one", False),
        ("one", "two", False),
        ("two", "one", False),
        ("two", "two", False),
        ("two", "two", True),
    ],
)
@pytest.mark.thorough
def test_a_stop_at_any_change_of_a_name_leaves_the_old_or_the_new_dataset(old, new, exchange, monkeypatch):
    def dataset(kind, first):
        data = numbers(4, first).rename_column("n", f"n{first}")
        return data if kind == "one" else DatasetDict({"train": data, f"test{first}": data})

    if not exchange:
        monkeypatch.setattr(local_target, "_exchange", lambda *_: False)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    may_vanish = old is None or (old == new == "two" and not (exchange and sys.platform in ("linux", "darwin")))
    put("old/README.md", 0)
    if old:
        dataset(old, 0).save_to_disk("old")
    for steps in range(200):
        path, left = f"out{steps}", [steps]
        shutil.copytree("old", path)
        try:
            with monkeypatch.context() as patch:
                for name in ("replace", "link", "unlink", "rmdir"):
                    patch.setattr(os, name, mortal(getattr(os, name), left))
                patch.setattr("dscache.store.locks.exclusive", lambda *_: open(os.devnull))  # noqa: SIM115
                save_to_disk(dataset(new, 10), path, num_shards=1)
            break
        except Killed:
            pass
        try:
            assert columns_of(load_from_disk(path)) in (
                old and columns_of(dataset(old, 0)),
                columns_of(dataset(new, 10)),
            )
        except FileNotFoundError:
            assert may_vanish
        assert columns_of(save_to_disk(dataset(new, 10), path, num_shards=1)) == columns_of(dataset(new, 10))
        assert len(shards(path)) == (1 if new == "one" else 2)
        assert Path(path, "README.md").read_bytes() == Path("old/README.md").read_bytes()
    assert 3 < steps < 199


def test_an_append_that_stopped_between_two_splits_loses_no_rows(monkeypatch):
    def install_only_train(place, split, *files):
        if split != "train":
            raise Killed
        install(place, split, *files)

    install, more = switch._install, DatasetDict(train=numbers(1, start=2), test=numbers(1, start=2))
    save_to_disk(DatasetDict(train=numbers(2), test=numbers(2)), "out")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(local_target.LocalTarget, "change_atomically", lambda *_: False)
        patch.setattr(switch, "_install", install_only_train)
        save_to_disk(more, "out", append=True)
    assert columns_of(save_to_disk(more, "out", append=True)) == {"train": numbers(3)[:], "test": numbers(3)[:]}


@pytest.mark.parametrize("derive", [lambda data: data.filter(lambda row: row["n"] % 2), dscache.cached_map])
def test_a_dataset_that_replaces_its_own_input_can_still_be_pickled(derive):
    numbers(10).save_to_disk("out")
    derived = derive(load_from_disk("out"))
    rows = derived[:]
    assert save_to_disk(derived, "out")[:] == rows
    assert (len(shards()), "load_from_disk" in last().notes[0]) == (1, True)
    assert pickle.loads(pickle.dumps(derived))[:] == rows


def test_a_source_that_cannot_take_the_saved_files_gets_a_warning():
    numbers(3).save_to_disk("out")
    source = load_from_disk("out")
    save_to_disk(source, "out", features={**source.features, "n": source.features["text"]})
    assert ("cannot be pickled" in last().notes[0], source[:]) == (True, numbers(3)[:])


def test_other_files_stay_through_every_kind_of_save():
    names = ["README.md", "tokenizer/tokenizer.json", "mine.arrow", "state.json.bak", "tmp_notes_v2", "train/LICENSE"]
    os.mkdir("out")
    for name in names:
        put(f"out/{name}", name)
    numbers(3).save_to_disk("out/neighbour")
    mine = stamps("out")
    with pytest.raises(ZeroDivisionError):
        save_to_disk({"neighbour": ({"n": 1 / (5000 - n)} for n in range(5001))}, "out")
    pairs = [DatasetDict(train=numbers(count), test=numbers(count)) for count in (2, 3)]
    for source in (numbers(2), *pairs, numbers(4)):
        assert columns_of(save_to_disk(source, "out")) == columns_of(source)
        assert mine.items() <= stamps("out").items()
    assert len(stamps("out")) == len(mine) + 3


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("out/state.json", numbers(1), "not part of a saved dataset"),
        ("out/train", DatasetDict(train=numbers(1)), "train is a file"),
        ("out", numbers(1), "out is a file"),
    ],
)
def test_a_file_that_would_be_overwritten_is_refused(name, source, message):
    put(name, 0)
    before = stamps(".")
    with pytest.raises(DscacheError, match=message):
        save_to_disk(source, "out")
    assert stamps(".") == before


@pytest.mark.parametrize("file", ["dataset_dict.json", "train/state.json", "train/dataset_info.json", "train/*.arrow"])
@pytest.mark.parametrize("length", [0, 9])
def test_a_folder_with_a_cut_file_is_mended_by_saving_again(file, length):
    save_to_disk(DatasetDict(train=numbers(3)), "out")
    for count in (3, 4):
        os.truncate(next(Path("out").glob(file)), length)
        assert save_to_disk(DatasetDict(train=numbers(count)), "out")["train"][:] == numbers(count)[:]
        assert len(shards()) == 1


@pytest.mark.parametrize("record", [None, [], {"format": 1}, {"format": 1, "appended": 0, "shards": []}])
def test_a_damaged_record_is_no_reason_to_lose_rows(record):
    save_to_disk(numbers(3), "out")
    state = Path("out/state.json")
    state.write_text(json.dumps({**json.loads(state.read_text()), "_dscache": record}))
    assert save_to_disk(numbers(1, start=3), "out", append=True)[:] == numbers(4)[:]


def test_a_source_that_saves_to_the_same_folder_is_an_error_and_no_hang():
    with pytest.raises(DscacheError, match="itself saves there"):
        save_to_disk((save_to_disk(numbers(1), "out")[0] for _ in range(1)), "out")


def test_old_shards_that_are_in_use_as_on_windows_go_with_a_later_save(monkeypatch):
    def unlink(path, **options):
        if str(path).endswith(".arrow"):
            raise PermissionError
        return real_unlink(path, **options)

    real_unlink = Path.unlink
    DatasetDict(train=numbers(1)).save_to_disk("out")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink)
        for count in (2, 3, 2):
            save_to_disk(numbers(count), "out")
    assert len(shards()) == 3
    assert (save_to_disk(numbers(2), "out")[:], last().status) == (numbers(2)[:], "hit")
    assert (len(os.listdir("out")), os.listdir()) == (3, ["out"])


def test_a_save_of_many_shards_shows_no_bar_of_datasets(monkeypatch):
    def load(*arguments, **options):
        hidden.append(datasets.are_progress_bars_disabled())
        return load_from_disk(*arguments, **options)

    hidden, bars = [], sys.modules["datasets.utils.tqdm"]
    for module in (bars, datasets.config):
        monkeypatch.setattr(module, "HF_DATASETS_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(bars, "_hf_datasets_progress_bars_disabled", False)
    monkeypatch.setattr(datasets, "load_from_disk", load)
    save_to_disk(numbers(1), "out")
    assert (hidden, datasets.are_progress_bars_disabled()) == ([True], False)
