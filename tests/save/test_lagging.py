"""A save is whole where listings lag behind writes: they lack new files, and still show removed ones."""

import os
import uuid
from pathlib import Path

import fsspec
import pytest
from datasets import DatasetDict
from fsspec.implementations.memory import MemoryFileSystem
from saving import Killed, Lagging, columns_of, load_from_disk
from support import numbers

from dscache import save_to_disk
from dscache.tables import buffers


@pytest.fixture(params=["state.json", "dataset_dict.json", ".arrow", ".json", ""])
def url(request, monkeypatch):
    fsspec.register_implementation("lagging", Lagging, clobber=True)
    monkeypatch.setattr(Lagging, "late", (request.param,))
    yield f"lagging://{uuid.uuid4().hex}/out"
    MemoryFileSystem.store.clear()
    del MemoryFileSystem.pseudo_dirs[1:]


def held(url):
    return columns_of(load_from_disk(url.replace("lagging", "memory")))


def splits(**starts):
    return DatasetDict({name: numbers(4, start) for name, start in starts.items()})


@pytest.mark.parametrize("catches_up", [(), (0, 2, 4, 6), (1, 3, 5, 7)])
def test_each_save_leaves_its_rows(url, catches_up):
    sources = [numbers(4), numbers(4, 10), numbers(4), splits(a=0, b=4), splits(a=8, b=12), splits(a=0, b=4)]
    for turn, source in enumerate([*sources, splits(b=4, c=0), numbers(4)]):
        save_to_disk(source, url, num_shards=2)
        assert held(url) == columns_of(source)
        if turn in catches_up:
            Lagging.catch_up()
    assert sum(name.endswith(".arrow") for name in MemoryFileSystem.store) == 2


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: DatasetDict(train=rows)])
def test_an_append_keeps_the_rows_that_were_just_saved(url, wrap):
    save_to_disk(splits(old=50) if wrap(None) is None else numbers(2, 50), url)
    Lagging.catch_up()
    save_to_disk(wrap(numbers(2)), url)
    for start in (2, 4):
        save_to_disk(wrap(numbers(2, start)), url, append=True)
    assert held(url) == columns_of(wrap(numbers(6)))


@pytest.mark.parametrize("catches_up", [False, True])
def test_a_stopped_save_resumes(url, catches_up, monkeypatch):
    def rows(stops):
        yield from numbers(30)
        if stops:
            raise Killed

    monkeypatch.setattr(buffers, "MOST_ROWS", 5)
    with pytest.raises(Killed):
        save_to_disk(rows(True), url, max_shard_size=100)
    if catches_up:
        Lagging.catch_up()
    save_to_disk(rows(False), url, max_shard_size=100)
    assert held(url) == numbers(30)[:]


@pytest.mark.parametrize("late", ["state.json", ".arrow"])
def test_a_local_folder_whose_listings_lag_gets_all_its_shards(late, monkeypatch):
    def is_shown(name):
        return name in seen or not name.endswith(late)

    class Entries(list):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    def scandir(path):
        with real_scandir(path) as entries:
            return Entries(entry for entry in entries if is_shown(entry.name))

    real_listdir, real_scandir = os.listdir, os.scandir
    for source in (splits(a=0, b=4), splits(a=8, b=12), numbers(4), numbers(4, 4)):
        seen = {path.name for path in Path("out").rglob("*")}
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", lambda path: list(filter(is_shown, real_listdir(path))))
            patch.setattr(os, "scandir", scandir)
            patch.setattr(os, "walk", lambda _: ())
            save_to_disk(source, "out")
        assert columns_of(load_from_disk("out")) == columns_of(source)
