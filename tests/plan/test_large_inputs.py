"""What only large inputs meet, with every window and limit made tiny."""

import os
import sys
from collections import Counter

import pytest
from datasets import Dataset, DatasetDict, concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from support import called, calls, last, numbers, on_disk, switched, tiny_windows

from dscache import cached_filter, cached_map
from dscache.execute import chunker
from dscache.plan import search
from dscache.store import results
from dscache.tables import sections


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    tiny_windows(monkeypatch)


@pytest.fixture
def looked_up(monkeypatch):
    """The counts of the rows that were digested to be looked up."""
    counts, digested = [], search._digested

    def counting(*arguments):
        for records in digested(*arguments):
            counts.append(len(records))
            yield records

    monkeypatch.setattr(search, "_digested", counting)
    return counts


def draw(row):
    called()
    return {"draw": f"{row['n']} {os.urandom(8).hex()}"}


def draw_each(batch):
    return {"draw": [draw({"n": n})["draw"] for n in batch["n"]]}


def shout(row):
    called()
    return {"loud": row["text"].upper()}


def shouted(dataset):
    return [text.upper() for text in dataset["text"]]


EDITS = st.lists(st.tuples(st.integers(0, 30), st.lists(st.integers(0, 5), min_size=1, max_size=12)), max_size=3)


@pytest.mark.once
@settings(max_examples=12)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), EDITS, st.booleans(), st.booleans())
def test_the_nth_equal_row_always_gets_the_nth_stored_call(tmp_path_factory, rows, edits, per_row, distinct):
    options = {"cache_dir": tmp_path_factory.mktemp("cache"), "distinct": distinct}
    options.update({"batched": True, "batch_size": 1, "per_row": True} if per_row else {})
    draws = {}
    for keep, added in [(len(rows), []), *edits]:
        rows = rows[:keep] + added
        result = cached_map(Dataset.from_dict({"n": rows}), draw_each if per_row else draw, **options)
        turns, known = Counter(), set(draws.values())
        for n, found in zip(rows, result["draw"][:]):
            turns[n] += 0 if distinct else 1
            assert found.startswith(f"{n} ") and ((n, turns[n]) in draws or found not in known)
            assert draws.setdefault((n, turns[n]), found) == found


def test_an_appended_file_leaves_the_others_unread(tmp_path, monkeypatch, looked_up):
    files = [on_disk(numbers(20, start), tmp_path) for start in (0, 20, 40)]
    cached_map(concatenate_datasets(files[:2]), shout)
    cached_map(numbers(30, 100), shout)  # So that some stored calls are free, and the new rows must be looked up.
    calls(), looked_up.clear()
    read, content = [], sections.content
    monkeypatch.setattr(sections, "content", lambda *rows: read.append(rows[2]) or content(*rows))
    result = cached_map(whole := concatenate_datasets(files), shout)
    assert (calls(), sum(looked_up), min(read)) == (20, 20, 40)
    assert result["loud"][:] == shouted(whole)


def test_rewritten_files_are_recognised_without_a_look_up(tmp_path, looked_up):
    cached_map(concatenate_datasets([on_disk(numbers(13, start), tmp_path) for start in (0, 13, 26)]), shout)
    calls()
    result = cached_map(whole := on_disk(numbers(45), tmp_path), shout)
    assert (calls(), sum(looked_up)) == (6, 0)
    assert result["loud"][:] == shouted(whole)


@pytest.mark.parametrize("row", [0, 1, 17, 39])
def test_a_row_that_changed_in_a_rewritten_file_is_computed(row, tmp_path):
    cached_map(on_disk(numbers(40), tmp_path), shout)
    calls()
    edited = on_disk(
        numbers(40).map(lambda found: {"text": "new"} if found["n"] == row else {"text": found["text"]}), tmp_path
    )
    assert cached_map(edited, shout)["loud"][:] == shouted(edited)
    assert calls() == 1


def test_other_rows_of_the_same_file_are_not_taken_for_the_earlier_ones(tmp_path):
    data = on_disk(numbers(60), tmp_path)
    first = data.select([0])
    for part in (data.select(range(1, 30)), data.select(range(11, 40)), data.select(range(1, 59, 2))):
        whole = concatenate_datasets([first, part])
        assert cached_map(whole, shout)["loud"][:] == shouted(whole)


def test_a_stopped_run_resumes_without_sorting_its_calls(cache, looked_up):
    cached_map(numbers(30), shout)
    for path in cache.glob("recipes/*/results/*"):
        path.unlink()
    calls()
    assert cached_map(numbers(50), shout)["loud"][:] == shouted(numbers(50))
    assert (calls(), sum(looked_up)) == (20, 0)


def test_a_last_batch_that_grew_is_computed_again():
    def sizes(batch):
        called()
        return {"size": [len(batch["n"])] * len(batch["n"])}

    for rows, computed in ((23, 5), (32, 3), (21, 1)):
        assert cached_map(numbers(rows), sizes, batched=True, batch_size=5)["size"][:] == [
            min(5, rows - row // 5 * 5) for row in range(rows)
        ]
        assert calls() == computed


def test_an_append_to_one_split_moves_no_row_of_the_next():
    cached_map(DatasetDict(train=numbers(20), test=numbers(10, 100)), shout)
    calls()
    grown = DatasetDict(train=numbers(30), test=numbers(10, 100))
    result = cached_map(grown, shout)
    assert calls() == 10 and all(result[name]["loud"][:] == shouted(grown[name]) for name in grown)


def test_an_append_after_a_refresh_keeps_the_refreshed_rows():
    cached_map(numbers(30), draw)
    refreshed = cached_map(numbers(30).select(range(2, 30)), draw, mode="refresh")
    assert cached_map(numbers(35), draw)["draw"][2:30] == refreshed["draw"][:]


def test_a_refresh_comes_first_even_if_its_calls_read_other_columns(monkeypatch):
    def draw_from(row):
        return {"draw": f"{row['text' if switched('text') else 'n']} {os.urandom(8).hex()}"}

    data = numbers(6)
    cached_map(data, draw_from)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "_test_switch_text", True, raising=False)
        refreshed = cached_map(data.select(range(3)), draw_from, mode="refresh")
    cached_map(data.select([5]), draw_from, mode="refresh")
    assert cached_map(data, draw_from)["draw"][:3] == refreshed["draw"][:]


def test_an_append_after_a_chunk_was_lost_computes_its_rows(cache, monkeypatch):
    cached_map(numbers(20), shout)
    (first,) = cache.glob("recipes/*/chunks/*.arrow")
    cached_map(numbers(30), shout)
    first.unlink(), calls()
    assert cached_map(numbers(32), shout)["loud"][:] == shouted(numbers(32))
    assert calls() == 22


def test_a_filter_of_a_shuffle_keeps_its_rows_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(chunker, "CHUNK_BYTES", 200)
    data = on_disk(numbers(50), tmp_path)
    for view in (data, data.shuffle(seed=0)):
        kept = cached_filter(view, lambda row: row["n"] % 3 == 0)
        assert kept.to_list() == [row for row in view if row["n"] % 3 == 0]


def test_many_files_that_rows_read_are_kept_in_a_table_and_checked(tmp_path, cache, monkeypatch):
    def load(row):
        called()
        with open(row["path"]) as file:
            return {"content": file.read()}

    monkeypatch.setattr(results, "MOST_LISTED_READS", 4)
    paths = [tmp_path / f"{n} é.txt" for n in range(21)]
    for path in paths:
        path.write_text(path.name)
    data = Dataset.from_dict({"path": list(map(str, paths))})
    cached_map(data.select(range(20)), load)
    assert calls() == 20
    assert not any(".txt" in path.read_text() for path in cache.glob("recipes/*/results/*.json"))
    os.utime(paths[3], (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(search, "_digested", None)  # A full hit looks up no row.
        cached_map(data.select(range(20)), load)
    assert (calls(), last().status) == (0, "hit")
    for count, edited in ((20, 7), (21, 9)):
        paths[edited].write_text("edited")
        assert cached_map(data.select(range(count)), load)["content"][edited] == "edited"
        assert calls() == count - 19 and paths[edited].name in str(last())
