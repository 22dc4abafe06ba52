import errno
import os

import pytest
from datasets import Features, Value
from support import called, calls, numbers

import dscache
from dscache import DscacheError, UnhashableError, cached_filter, cached_map


def same(row):
    return row


@pytest.mark.forks
@pytest.mark.parametrize(
    ("data", "function", "options", "message"),
    [
        ([{"n": 1}], same, {}, "not list"),
        (numbers(2), "same", {}, "needs a function"),
        (numbers(2), same, {"batchsize": 2}, "Did you mean 'batch_size'"),
        (numbers(2), same, {"input_columns": "txt"}, "Did you mean 'text'"),
        (numbers(2), same, {"remove_columns": ["nope"]}, r"has the columns \['n', 'text'\]"),
        (numbers(2), same, {"mode": "fresh"}, "'refresh'"),
        (numbers(2), same, {"num_proc": -1}, "num_proc"),
        (numbers(2), same, {"executor": 3}, "Executor"),
        (numbers(2), same, {"ignore": [len]}, "names in quotes"),
        (numbers(2), same, {"ignore": "sane"}, "Did you mean"),
        (numbers(2), same, {"features": {"n": int}}, "features must be"),
        (numbers(2), same, {"features": Features(n=Value("int64"))}, r"\['text'\], which features= lacks"),
        (numbers(2), lambda row: 3, {}, "type int.*row 0"),
        (numbers(2), lambda row: {1: 2}, {}, "must be strings"),
        (numbers(2), lambda row: {"x": object()}, {}, "'x' cannot be stored"),
        (numbers(2), lambda batch: {"x": 1}, {"batched": True}, "must be a list"),
        (numbers(2), lambda batch: {"x": [1], "y": [1, 2]}, {"batched": True}, "uneven"),
        (numbers(2), lambda batch: {"x": [1]}, {"batched": True}, "remove_columns"),
    ],
)
def test_bad_input_names_the_cause_and_the_fix(data, function, options, message):
    with pytest.raises(DscacheError, match=message):
        cached_map(data, function, **options)


@pytest.mark.loads_torch
def test_a_stream_has_no_preview():
    with pytest.raises(DscacheError, match=r"take\(20\)"):
        dscache.preview(numbers(2).to_iterable_dataset(), same)


@pytest.mark.parametrize(("mask", "message"), [(True, "one boolean for each row"), ([True], "1 booleans for 2 rows")])
def test_a_batched_filter_needs_a_boolean_for_each_row(mask, message):
    with pytest.raises(DscacheError, match=message):
        cached_filter(numbers(2), lambda batch: mask, batched=True)


def test_an_error_keeps_its_type_and_gains_the_row():
    with pytest.raises(ZeroDivisionError, match=r"\(at row 3\)"):
        cached_map(numbers(5), lambda row: {"x": 1 / (row["n"] - 3)})
    with pytest.raises(KeyError) as caught:
        cached_map(numbers(5), lambda row: {"x": row["txt"]})
    assert "row 0, which has the columns ['n', 'text']" in caught.value.__notes__[0]


def test_a_wrong_return_type_loses_no_finished_call():
    def careless(row):
        called()
        return 3 if row["n"] == 40 else {"x": 1}

    with pytest.raises(DscacheError, match="row 40"):
        cached_map(numbers(41), careless)
    cached_map(numbers(40), careless)
    assert calls() == 41


@pytest.mark.loads_torch
def test_an_unhashable_object_is_refused_before_any_call():
    stream = (n for n in range(3))

    def draw(row):
        called()
        return {"x": next(stream)}

    with pytest.raises(UnhashableError, match="stream"):
        cached_map(numbers(2), draw)
    assert calls() == 0


def test_a_folder_that_cannot_be_written_is_refused_before_any_call(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DscacheError, match=r"Cannot write to.*DSCACHE_DIR"):
        cached_map(numbers(2), lambda row: called(), cache_dir=tmp_path / "file" / "cache")
    assert calls() == 0


def test_a_full_disk_is_a_clear_error_and_loses_nothing_committed(monkeypatch, cache):
    def count(row):
        called()
        return {"x": row["n"]}

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cached_map(numbers(10), count)
    with monkeypatch.context() as patch, pytest.raises(DscacheError, match="disk is full"):
        patch.setattr(os, "fsync", full)
        cached_map(numbers(15), count)
    assert not list(cache.rglob("*.dscache-tmp"))
    assert cached_map(numbers(15), count)["x"][:] == list(range(15))
    assert calls() == 20
