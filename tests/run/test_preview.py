import pytest
from datasets import DatasetDict
from support import called, calls, last, numbers, tags

import dscache
from dscache import DscacheError, cached_map, preview, progress
from dscache.store import history
from dscache.store.cache import Cache

WORD = "row"


def shout(row):
    called(row["n"])
    return {"loud": row["text"].replace(WORD, WORD.upper())}


def lengths(batch):
    for n in batch["n"]:
        called(n)
    return {"size": list(map(len, batch["text"]))}


def test_rows_are_spread_over_the_input_and_kept_for_the_full_run():
    data, before = numbers(101), len(progress.runs)
    tried = preview(data, shout, rows=5)
    assert tried.rows == list(map(int, tags())) == [0, 25, 50, 75, 100]
    assert tried.result[1] == {"n": 25, "text": "row 25", "loud": "ROW 25"}
    assert tried.diff is None and tried.seconds_estimate > 0 and 96 * 30 < tried.bytes_estimate < 96 * 70
    assert "row 25\n  input  n: 25\n  input  text: 'row 25'\n  output loud: 'ROW 25'" in str(tried)
    assert "The other 96 rows would take about" in tried._repr_html_()
    assert len(progress.runs) == before and not history.records(Cache.open())
    assert preview(data, shout, rows=5).rows == tried.rows and calls() == 0
    cached_map(data, shout)
    assert (calls(), last().rows_reused, last().reason, last().changes) == (96, 5, "first run", ())


def test_an_edit_is_compared_with_the_last_version_before_and_after_the_run(monkeypatch):
    data = numbers(101)
    cached_map(data, shout, name="loud")
    monkeypatch.setitem(globals(), "WORD", "row 5")
    tried = preview(data, shout, rows=5)
    assert (tried.diff.rows_compared, tried.diff.rows_changed) == (5, 4)
    assert "[-ROW-]{+row+} 25" in str(tried)
    with pytest.raises(ValueError, match="fewer than two finished"):
        dscache.diff("loud")
    cached_map(data, shout, name="loud")
    assert "WORD changed" in last().summary and (last().reason, last().rows_changed) == ("", 90)


def test_a_batched_step_computes_whole_batches_unless_it_is_per_row():
    assert preview(numbers(100), lengths, rows=12, batched=True, batch_size=10).rows == [*range(10), *range(90, 100)]
    assert calls() == 20
    cached_map(numbers(100), lengths, batched=True, batch_size=10)
    assert calls() == 80
    assert preview(numbers(100, start=100), lengths, rows=3, batched=True, per_row=True).rows == [0, 50, 99]
    assert calls() <= 3 + 16


def test_a_false_per_row_is_refused():
    def share(batch):
        return {"share": [n / sum(batch["n"]) for n in batch["n"]]}

    with pytest.raises(DscacheError, match="treats each row on its own"):
        preview(numbers(50, start=1), share, batched=True, per_row=True)


def test_a_function_with_state_is_refused_and_then_runs_whole():
    seen = []

    def running(row):
        seen.append(row["n"])
        return {"count": len(seen)}

    for _ in range(2):
        with pytest.raises(DscacheError, match="seen"):
            preview(numbers(30), running, rows=3)
        seen.clear()
    assert list(cached_map(numbers(30), running)["count"]) == list(range(1, 31))


def test_distinct_failures_and_splits_stay_within_the_sample():
    def fragile(row):
        called()
        return {"inverse": 1 / (row["n"] % 99)}

    data = DatasetDict(train=numbers(50), test=numbers(50, start=50))
    tried = preview(data, fragile, rows=4, on_error="skip", distinct=True)
    assert calls() == 4 and tried.rows == [0, 33, 66, 99]
    assert {split: list(rows["n"]) for split, rows in tried.result.items()} == {"train": [33], "test": [66]}
    assert "row 16 of test" in str(tried)


def test_an_error_leaves_no_stopped_run():
    with pytest.raises(ZeroDivisionError):
        preview(numbers(9), lambda row: {"inverse": 1 / (8 - row["n"])}, rows=3)
    assert not history.records(Cache.open())


def test_small_inputs_and_bad_arguments():
    assert preview(numbers(2), shout).rows == [0, 1]
    assert preview(numbers(0), shout).rows == []
    with pytest.raises(ValueError, match="rows must be"):
        preview(numbers(2), shout, rows=0)
    with pytest.raises(ValueError, match="takes no mode"):
        preview(numbers(2), shout, mode="refresh")
    with pytest.raises(ValueError, match=r"Call dscache\.preview"):
        cached_map(numbers(2), shout, preview=5)
