"""Which two runs a diff compares, and what it says of rows that failed, were accepted, or have another input."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, DatasetDict
from support import last, numbers

import dscache
from dscache import cached_filter, cached_map, cli
from dscache.diffs import sides


def scale(row, by):
    return {"m": row["n"] * by}


def scaled(data, by, **options):
    return cached_map(data, scale, fn_kwargs={"by": by}, **options)


def parity(row):
    return {"is_odd": row["m"] % 2 == 1}


def parities(batch):
    return {"is_odd": [m % 2 == 1 for m in batch["m"]]}


def test_running_a_step_again_leaves_its_diff_and_an_append_or_a_refresh_replaces_it():
    scaled(numbers(4), 2), scaled(numbers(4), 3), scaled(numbers(4), 3)
    assert dscache.diff("scale").rows_changed == 3
    scaled(numbers(6), 3)
    assert "The new input changed none of the 4 rows that could be compared. 2 rows are new" in str(
        dscache.diff("scale")
    )
    scaled(numbers(6), 3, mode="refresh")
    assert dscache.diff("scale").rows_compared == 6


@pytest.mark.parametrize("options", [{"function": parity}, {"function": parities, "batched": True, "batch_size": 7}])
@pytest.mark.parametrize("removed", [[], ["n", "text"]])
def test_after_an_edit_upstream_it_shows_what_that_did_to_this_step(options, removed):
    for by in (2, 3):  # The new value of a row is often the old value of another.
        cached_map(scaled(numbers(100), by, remove_columns=removed), name="odd", **options)
    found = dscache.diff("odd")
    assert (found.rows_compared, found.rows_changed, found.moves) == (100, 50, {"is_odd": {(False, True): 50}})
    assert "The new input changed `is_odd` in 50 of 100 rows" in str(found)


def test_other_rows_are_not_taken_for_edited_ones():
    scaled(numbers(10), 2), scaled(numbers(10, start=50), 2)
    assert "no row in common. 10 rows are new and 10 rows are gone" in str(dscache.diff("scale"))


def test_a_batched_step_is_compared_after_an_append():
    cached_map(scaled(numbers(5), 2), parities, batched=True)
    cached_map(scaled(numbers(8), 3), parities, batched=True)
    found = dscache.diff("parities")
    assert (found.rows_compared, found.rows_changed, found.rows_added) == (5, 2, 3)


@pytest.mark.parametrize("method", [cached_map, cached_filter])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DatasetDict(a=data, b=numbers(2))])
def test_rows_that_now_fail_count_as_changed(method, wrap):
    def check(row, limit):
        if row["n"] >= limit:
            raise ValueError("too large")
        return {"double": 2 * row["n"]} if method is cached_map else row["n"] != 9

    data, went = wrap(numbers(10)), 3 if method is cached_map else 2
    for limit in (10, 7):
        method(data, check, fn_kwargs={"limit": limit}, on_error="skip")
    found = dscache.diff("check")
    assert (last().rows_changed, found.rows_changed, found.rows_failing, found.went) == (3, 3, 3, went)
    assert "3 rows now fail" in str(last()) and "-> (failed)" in str(found) and "(failed)" in found._repr_html_()
    method(data, check, fn_kwargs={"limit": 10}, on_error="skip")
    assert (dscache.diff("check").came, dscache.diff("check").rows_failing) == (went, 0)


def test_a_preview_counts_the_rows_that_now_fail():
    def invert(row, pole):
        return {"inverse": (row["n"] - pole) ** -1 * 0}

    cached_map(numbers(9), invert, fn_kwargs={"pole": -1})
    found = dscache.preview(numbers(9), invert, rows=3, fn_kwargs={"pole": 8}, on_error="skip").diff
    assert (found.rows_compared, found.rows_changed, found.rows_failing, found.rows_removed) == (3, 1, 1, 0)


def test_accepted_rows_are_not_passed_off_as_compared():
    scaled(numbers(20), 2)
    token = dscache.explain(numbers(22), scale, fn_kwargs={"by": np.int64(2)}).accept_token
    scaled(numbers(22), np.int64(2), accept=token)
    for _ in ("accepted", "undone"):
        found = dscache.diff("scale")
        assert (found.rows_compared, found.rows_accepted) == (0, 20)
        assert "no test of the edit: 20 rows" in str(found) and "none of" not in str(found) + str(last())
        scaled(numbers(20), 2)


def test_a_widely_scattered_result_is_counted_whole_also_after_a_clean_up(monkeypatch):
    monkeypatch.setattr(sides, "MOST_RANGES", 4)
    data = Dataset.from_dict({"n": 1 + np.arange(60) % 30})
    scaled(data.shuffle(seed=0), 1, distinct=True), scaled(data, 2, distinct=True)
    cli.main(["gc"])
    assert dscache.diff("scale").rows_changed == 60


def test_rows_from_a_crashed_run_are_compared_too():
    def fragile(row, by, crash):
        return {"m": row["n"] * by // (row["n"] != crash)}

    cached_map(numbers(6), fragile, fn_kwargs={"by": 1, "crash": -1})
    by = 2
    with pytest.raises(ZeroDivisionError):
        cached_map(numbers(6), lambda row: fragile(row, by, 4), name="fragile", desc="fragile")
    cached_map(numbers(6), lambda row: fragile(row, by, -1), name="fragile", desc="fragile", reuse_previous=True)
    assert last().rows_reused == 4 and dscache.diff("fragile").rows_changed == 5


def test_a_removed_result_is_not_replaced_by_an_older_one(capsys):
    scaled(numbers(3), 1), scaled(numbers(3), 2), scaled(numbers(3), 3)
    capsys.readouterr()
    cli.main(["ls", "--json"])
    cli.main(["rm", json.loads(capsys.readouterr().out)[0]["versions"][1]["key"]])
    with pytest.raises(ValueError, match="have been removed"):
        dscache.diff("scale")


def test_a_cache_of_the_release_is_compared(tmp_path):
    project = shutil.copytree(Path(__file__).parents[1] / "formats" / "1" / "records", tmp_path / "records")
    found = dscache.diff("shout", cache_dir=project / "cache")
    assert (found.rows_accepted, found.rows_changed) == (6, 0)
