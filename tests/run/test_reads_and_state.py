"""Never stale: files that calls read or write, and functions that change what they captured."""

import functools
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from datasets import Audio, Dataset, Features, Image, List
from support import called, calls, last, numbers, picture, switched

from dscache import DscacheError, cached_filter, cached_map
from dscache.execute.state_check import StateCheck


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("edited", [0, 3])
@pytest.mark.parametrize(
    "pattern",
    ["{text}", "{text}.txt", "notes/{n:04d}.txt", "notes/item{n}_v3.txt", "{n}/note.txt", "v0-3/{n}/{n}.txt"],
)
def test_an_edited_file_that_a_row_names_costs_one_call(pattern, edited):
    def load(row):
        called()
        return {"note": Path(pattern.format(text=row["text"], n=row["n"])).read_text()}

    paths = [Path(pattern.format(**row)) for row in numbers(5)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    cached_map(numbers(5), load)
    calls()
    paths[edited].write_text("new")
    assert cached_map(numbers(5), load)["note"][:] == ["new" if n == edited else "old" for n in range(5)]
    assert (calls(), [change.kind for change in last().changes]) == (1, ["file"])
    paths[edited].write_text("old")
    assert (cached_map(numbers(5), load)["note"][:], calls()) == (["old"] * 5, 0)


def test_a_memoised_file_counts_for_every_row_that_names_it():
    @functools.cache
    def load(language):
        return Path(f"{language}.txt").read_text()

    def greet(row):
        called()
        return {"greeting": load(row["language"])}

    data = Dataset.from_dict({"language": ["en", "fr", "en", "fr", "en"]})
    Path("en.txt").write_text("hello")
    Path("fr.txt").write_text("salut")
    cached_map(data, greet)
    Path("en.txt").write_text("hi")
    assert cached_map(data, greet)["greeting"][:] == ["hi", "salut", "hi", "salut", "hi"]
    assert calls() == 5 + 3


def test_a_file_loaded_once_counts_for_all_even_if_a_row_happens_to_name_it():
    @functools.cache
    def table():
        return Path("table_0.txt").read_text()

    def look(row):
        return {"x": table() + str(row["n"])}

    for text in "ab":
        Path("table_0.txt").write_text(text)
        assert cached_map(numbers(3), look)["x"][:] == [f"{text}{n}" for n in range(3)]


@pytest.mark.loads_torch
@pytest.mark.parametrize("feature", [Image(), List(Image()), Audio(decode=False)], ids=str)
def test_an_edited_file_behind_a_media_column_costs_one_call(feature):
    def look(row):
        called()
        return {"seen": str(row["media"])[:1]}

    paths = [picture(f"{n}.png", n) for n in range(4)]
    data = Dataset.from_dict({"media": [[path] for path in paths] if isinstance(feature, List) else paths})
    data = data.cast(Features(media=feature))
    cached_map(data, look)
    picture("2.png", 9)
    cached_map(data, look)
    assert calls() == 4 + 1


def test_a_returned_file_must_still_be_there_and_a_shared_one_for_the_call_that_created_it():
    def export(row):
        called()
        Path(f"out{row['n']}.txt").write_text("data")
        Path("scratch.txt").write_text("noise")
        return {"path": f"out{row['n']}.txt"}

    cached_map(numbers(4), export)
    os.remove("scratch.txt")
    os.remove("out2.txt")
    cached_map(numbers(4), export)
    assert (calls(), Path("out2.txt").exists(), Path("scratch.txt").exists()) == (4 + 2, True, True)


def test_calls_are_not_kept_when_their_file_changes_under_them():
    def look(row):
        text = Path("shared.txt").read_text()
        if row["n"] == 1:
            os.system("echo b > shared.txt")
        return {"x": text.strip()}

    Path("shared.txt").write_text("a")
    assert cached_map(numbers(3), look)["x"][:] == ["a", "a", "b"]
    assert "in doubt" in last().notes[0]
    assert cached_map(numbers(3), look)["x"][:] == ["b", "b", "b"]


def deduplicator():
    seen = set()

    def is_new(row):
        new = row["text"] not in seen
        seen.add(row["text"])
        return new

    return is_new


@pytest.mark.forks
@pytest.mark.parametrize("options", [{}, {"num_proc": 2}, {"executor": "threads"}])
def test_a_seen_set_works_across_steps_as_with_no_cache(options):
    train, test = Dataset.from_dict({"text": list("abab")}), Dataset.from_dict({"text": list("bcc")})
    with ThreadPoolExecutor(2) as threads:
        for _ in range(2):
            is_new, given = deduplicator(), {"executor": threads} if "executor" in options else options
            assert cached_filter(train, is_new, **given)["text"][:] == ["a", "b"]
            assert cached_filter(test, is_new, **given)["text"][:] == ["c"]
            assert "seen" in last().notes[0]
            assert "ignore=" in last().notes[0]


def test_a_seeded_generator_is_state():
    def run():
        generator = random.Random(0)
        return cached_map(numbers(3), lambda row: {"x": generator.random()})["x"][:], generator.random()

    assert run() == run()
    assert last().status == "miss"


def numberer():
    vocabulary = {"a": 0}

    def number(row):
        return {"id": vocabulary.setdefault(row["text"], len(vocabulary)), "size": len(vocabulary)}

    return number


def test_state_that_first_shows_in_a_partial_run_reruns_all_later_rows():
    cached_map(Dataset.from_dict({"text": list("aaa")}), numberer())
    assert cached_map(Dataset.from_dict({"text": list("abaca")}), numberer())["size"][:] == [1, 2, 2, 3, 3]


def test_state_found_too_late_is_an_error_and_the_next_run_is_right(monkeypatch):
    cached_map(Dataset.from_dict({"text": list("aaa")}), numberer())
    monkeypatch.setattr(StateCheck, "affordable", False)
    with pytest.raises(DscacheError, match="vocabulary anew"):
        cached_map(Dataset.from_dict({"text": list("abaca")}), numberer())
    assert cached_map(Dataset.from_dict({"text": list("abaca")}), numberer())["size"][:] == [1, 2, 2, 3, 3]


def test_ignoring_a_memo_restores_caching():
    memo = {}

    def size(row):
        return {"x": memo.setdefault(row["text"], len(row["text"]))}

    for status in ("miss", "hit"):
        cached_map(numbers(3), size, ignore=["memo"])
        assert (last().status, last().notes) == (status, ())


def test_a_lazily_loaded_model_is_cached_and_its_file_counts_for_later_runs():
    def predictor():
        model = None

        def predict(row):
            nonlocal model
            called()
            model = model or Path("model.txt").read_text()
            return {"x": model + str(row["n"])}

        return predict

    Path("model.txt").write_text("a")
    predict = predictor()
    cached_map(numbers(2), predict)
    cached_map(numbers(3), predict)
    cached_map(numbers(3), predictor())
    assert calls() == 3
    Path("model.txt").write_text("b")
    assert cached_map(numbers(3), predictor())["x"][:] == ["b0", "b1", "b2"]


@pytest.mark.parametrize("memo", ["functools", "ignored"])
@pytest.mark.parametrize(
    "columns",
    [{"one": ["a", "c", "d"], "two": ["b", "a", "a"]}, {"one": ["a", "b", "a-x", "b-x"], "two": ["c", "d", "c", "d"]}],
    ids=["named by another column", "named by a part of the value"],
)
def test_a_memoised_file_counts_for_rows_that_reach_it_in_another_way(columns, memo):
    def step():
        texts = {}

        def remembered(name):
            return texts.get(name) or texts.setdefault(name, read(name))

        def read(name):
            return Path(f"{name}.txt").read_text()

        load, options = (functools.cache(read), {}) if memo == "functools" else (remembered, {"ignore": ["texts"]})
        return cached_map(
            Dataset.from_dict(columns), lambda row: {"x": load(row["one"][0]) + load(row["two"])}, **options
        )

    for name in "abcd":
        Path(f"{name}.txt").write_text(name)
    step()
    Path("a.txt").write_text("A")
    assert step()["x"][:] == [(one[0] + two).replace("a", "A") for one, two in zip(*columns.values())]


def test_state_on_threads_is_found_even_if_the_run_ends_in_an_error(monkeypatch):
    def counter():
        seen = []

        def count(row):
            seen.extend([1] * (row["n"] == 2))
            return {"x": len(seen) // (not (row["n"] == 5 and switched("down")))}

        return count

    with ThreadPoolExecutor(1) as thread:
        with monkeypatch.context() as patch, pytest.raises(DscacheError, match="seen anew"):
            patch.setattr(sys, "_test_switch_down", True, raising=False)
            cached_map(numbers(6), counter(), executor=thread)
        assert cached_map(numbers(6), counter(), executor=thread)["x"][:] == [0, 0, 1, 1, 1, 1]


def test_a_step_that_only_writes_to_an_open_file_always_runs():
    for _ in range(3):
        with open("export.txt", "w") as file:
            cached_map(numbers(3), lambda row: print(row["n"], file=file))
        assert Path("export.txt").read_text() == "0\n1\n2\n"
