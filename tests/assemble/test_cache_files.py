"""Towards other code, a result has the files that stock's result would have."""

import copy
import gc
import os
import pickle
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict, Value, concatenate_datasets, load_from_disk
from support import called, calls, numbers, on_disk, picture, run

import dscache
from dscache import cached_filter, cached_map
from dscache.cli import main
from dscache.tables import hf


def measure(row):
    called()
    return {"size": len(row["text"])}


def is_odd(row):
    return row["n"] % 2


def lines():
    yield from ({"n": n, "text": f"row {n}"} for n in range(6))


def listed(dataset):
    return [file["filename"] for file in dataset.cache_files]


def pickled(dataset):
    return pickle.loads(pickle.dumps(dataset))


def derived(data):
    """What other code makes of a dataset without writing a row."""
    doubled, last = concatenate_datasets([data, data]), len(data) - 1
    yield from (data, data.with_format("numpy"), copy.deepcopy(data), pickled(pickled(data)), doubled)
    yield from (data.select([last]), pickled(data).select([last]), doubled.select([last]), data.select([1, 0]))
    yield from (data.rename_column("text", "words"), data.select_columns("text"), data.remove_columns("text"))
    yield from (data.flatten(), data.add_item(data[0]), Dataset(data.data))
    yield data.add_column("more", list(range(len(data))))


IN_MEMORY = {
    "map": lambda _: cached_map(numbers(6), measure),
    "filter": lambda _: cached_filter(numbers(6), is_odd),
    "chain": lambda _: cached_map(cached_filter(cached_map(numbers(6), measure), is_odd), lambda row: {"one": 1}),
    "splits": lambda path: cached_map(DatasetDict(a=on_disk(numbers(2), path), b=numbers(6)), measure)["b"],
    "asked": lambda path: cached_map(on_disk(numbers(6), path), measure, keep_in_memory=True),
    "generator": lambda _: dscache.from_generator(lines, keep_in_memory=True),
}


@pytest.mark.parametrize("make", IN_MEMORY.values(), ids=IN_MEMORY)
def test_stock_steps_cache_nothing_after_a_result_that_stock_keeps_in_memory(make, tmp_path, cache):
    result = make(tmp_path)
    assert type(result) is Dataset and hf.bytes_in_memory(result) == 0
    assert [listed(data) for data in derived(result) if listed(data)] == []
    later = result.map(lambda row: {"two": 2}).filter(bool), result.shuffle(0), result.cast_column("n", Value("int8"))
    assert (list(map(listed, later)), list(cache.rglob("cache-*"))) == ([[], [], []], [])


def test_a_step_on_a_folder_is_in_memory_too(tmp_path):
    pytest.importorskip("PIL")
    (tmp_path / "photos").mkdir()
    picture(tmp_path / "photos" / "a.png")
    assert listed(cached_map(dscache.from_folder(tmp_path / "photos"), lambda row: {"one": 1})) == []


@pytest.mark.forks
def test_a_result_of_data_in_memory_pickles_by_path_and_is_known_by_its_files():
    result = cached_map(Dataset.from_dict({"text": ["x" * 100_000] * 9}), measure)
    again = pickled(result)
    assert len(pickle.dumps(again)) < 10_000 and again.map(measure, num_proc=2)["size"][:] == [100_000] * 9
    assert dscache.fingerprint(again) == dscache.fingerprint(result)
    assert hf.files_of(cached_map(again, lambda row: {"one": 1}))[1] in hf.files_of(result)


def test_a_pickled_result_opens_without_dscache(tmp_path):
    (tmp_path / "result").write_bytes(pickle.dumps(cached_map(on_disk(numbers(3), tmp_path), measure)))
    code = """
        import pickle, sys
        sys.modules["dscache"] = None
        print(pickle.load(open("result", "rb"))[2])
    """
    assert run(tmp_path, code, fresh=True)[0].strip() == str({"n": 2, "text": "row 2", "size": 5})


ON_DISK = {
    "adds": lambda data: cached_map(data, measure),
    "removes": lambda data: cached_map(data, remove_columns="n"),
    "shuffled": lambda data: cached_map(data.select([5, 0, 3]), measure),
}


@pytest.mark.parametrize("step", ON_DISK.values(), ids=ON_DISK)
def test_deleting_the_cache_files_of_a_map_leaves_its_input_and_the_steps_before_it(step, tmp_path):
    numbers(6).save_to_disk(tmp_path / "data", num_shards=3)
    before = cached_map(load_from_disk(tmp_path / "data"), lambda row: {"one": 1})
    result = step(before)
    rows, others = result.to_list(), {*listed(before), *map(str, (tmp_path / "data").iterdir())}
    assert all(listed(data) and not others.intersection(listed(data)) for data in derived(result))
    paths = listed(result)
    del result
    gc.collect()
    for path in paths:
        os.remove(path)
    assert pickled(before).to_list() == before.to_list() and step(before).to_list() == rows


@pytest.mark.forks
@pytest.mark.skipif(os.name == "nt", reason="a mapped file cannot be deleted")
def test_a_result_keeps_its_rows_in_workers_after_the_files_before_it_are_deleted_or_replaced(tmp_path):
    numbers(4).save_to_disk(tmp_path / "data")
    before = cached_map(load_from_disk(tmp_path / "data"), measure)
    result = cached_map(before, lambda row: {"one": 1})
    rows = result.to_list()
    shutil.rmtree(tmp_path / "data")
    numbers(4, start=50).save_to_disk(tmp_path / "data")
    os.remove(*listed(before))
    assert pickled(result).to_list() == result.map(dict, num_proc=2).to_list() == rows


def test_a_step_that_reuses_the_chunks_of_its_input_does_not_list_them(tmp_path):
    first = cached_map(on_disk(numbers(3), tmp_path), measure)
    second = cached_map(first, measure)
    assert listed(second) and not set(listed(second)) & set(listed(first))


def test_a_filter_lists_what_its_input_lists_as_stock_does(tmp_path):
    data = on_disk(numbers(6), tmp_path)
    mapped = cached_map(data, measure)
    assert listed(cached_filter(data, is_odd))[:-1] == listed(data)
    assert listed(cached_filter(mapped, is_odd))[:-1] == listed(mapped)


def test_stock_clean_up_removes_only_what_stock_wrote_after_the_result(tmp_path):
    data = on_disk(numbers(3), tmp_path).map(lambda row: {"twice": 2 * row["n"]})
    result = cached_map(data, measure)
    result.map(lambda row: {"one": 1})
    gc.collect()
    assert (result.cleanup_cache_files(), data.cleanup_cache_files(), pickled(result)[2]["twice"]) == (1, 0, 4)


def test_the_stock_save_never_writes_over_files_that_a_result_shares(tmp_path):
    numbers(4).save_to_disk(tmp_path / "data" / "train")
    result = cached_map(cached_map(load_from_disk(tmp_path / "data" / "train"), measure), remove_columns="size")
    for data in derived(result):
        with pytest.raises(PermissionError):
            DatasetDict(train=data).save_to_disk(tmp_path / "data")


def test_after_keep_in_memory_the_input_can_be_overwritten_or_deleted(tmp_path):
    numbers(4).save_to_disk(tmp_path / "data")
    rows = cached_map(load_from_disk(tmp_path / "data"), measure).to_list()
    calls()
    result = cached_map(load_from_disk(tmp_path / "data"), measure, keep_in_memory=True)
    gc.collect()
    result.save_to_disk(tmp_path / "data")
    assert (load_from_disk(tmp_path / "data").to_list(), calls()) == (rows, 0)
    shutil.rmtree(tmp_path / "data")
    assert pickled(result).to_list() == rows


def test_clean_up_spares_the_files_of_a_result_whether_it_lists_them_or_not(tmp_path):
    results = [cached_map(numbers(3), measure), cached_map(on_disk(numbers(3), tmp_path), remove_columns="n")]
    assert main(["gc", "--max-size", "1"]) == 0
    assert all(Path(path).exists() for result in results for path in (*hf.files_of(result), *listed(result)))


def test_the_table_of_a_result_still_has_every_method():
    table = cached_map(numbers(3), measure).data
    assert pickled(table.filter(pa.array([False, True, False])).combine_chunks())["size"].to_pylist() == [5]
