import asyncio
import os
import sqlite3
import sys
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict, Features, Image
from support import called, calls, last, numbers, picture, switched, tags

from dscache import CacheMiss, DscacheError, cached_filter, cached_map, explain, history


def double(row):
    called()
    return {"x": 2 * row["n"]}


def draw(row):
    called()
    return {"x": os.urandom(4).hex() if row["n"] else ""}


def test_explain_computes_nothing_and_writes_nothing(cache):
    assert (explain(numbers(5), double).status, os.listdir(cache), calls()) == ("miss", [], 0)
    cached_map(numbers(5), double)
    before = {path: path.stat().st_mtime_ns for path in cache.rglob("*")}, len(history())
    report = explain(numbers(7), double)
    assert (report.status, report.rows_reused, report.rows_computed) == ("partial", 5, 2)
    assert explain(numbers(5), double).status == "hit"
    assert ({path: path.stat().st_mtime_ns for path in cache.rglob("*")}, len(history())) == before


@pytest.mark.parametrize("option", [{"mode": "refresh"}, {"load_from_cache_file": False}])
def test_refresh_replaces_what_every_later_run_gets(option):
    first, part = cached_map(numbers(4), draw)["x"][:], cached_map(numbers(3), draw)["x"][:]
    second = cached_map(numbers(4), draw, **option)["x"][:]
    assert first != second == cached_map(numbers(4), draw)["x"][:]
    assert part != cached_map(numbers(3), draw)["x"][:] == second[:3]
    assert calls() == 8


def test_verify_passes_a_pure_function_and_names_the_row_and_column_of_another():
    cached_map(numbers(4), double)
    cached_map(numbers(4), double, mode="verify")
    assert calls() == 8
    stored = cached_map(numbers(4), draw)["x"][:]
    with pytest.raises(DscacheError, match="row 1, column 'x'"):
        cached_map(numbers(4), draw, mode="verify")
    assert cached_map(numbers(4), draw)["x"][:] == stored


def test_cached_only_gives_the_reasons_instead_of_computing():
    cached_map(numbers(4), double)
    assert len(cached_map(numbers(3), double, mode="cached-only")) == 3
    with pytest.raises(CacheMiss, match="2 new rows"):
        cached_map(numbers(6), double, mode="cached-only")
    assert calls() == 4


def test_new_fingerprint_stands_for_the_function_but_not_for_the_rows():
    connection = sqlite3.connect(":memory:")
    cached_map(
        numbers(3), lambda row: {"x": connection.execute("select ?", (row["n"],)).fetchone()[0]}, new_fingerprint="v1"
    )
    connection.close()
    assert cached_map(numbers(3), new_fingerprint="v1")["x"][:] == [0, 1, 2]
    assert cached_map(numbers(4), double, new_fingerprint="v1")["x"][:] == [0, 1, 2, 6]
    with pytest.raises(CacheMiss):
        cached_map(numbers(3), new_fingerprint="v2")


def test_depends_on_adds_values_and_the_content_of_paths(tmp_path):
    for text, version, expected in [("a", 1, 2), ("a", 1, 0), ("b", 1, 2), ("b", 2, 2)]:
        (tmp_path / "file").write_text(text)
        cached_map(numbers(2), double, depends_on=[tmp_path, version])
        assert calls() == expected


def test_a_changed_option_is_named():
    for factor in (2, 3):
        cached_map(numbers(2), lambda row, factor: {"x": factor}, fn_kwargs={"factor": factor}, name="scaled")
    assert last().changes[0].kind == "option"
    assert "factor" in str(last())


def test_reuse_previous_serves_the_crashed_runs_rows_only_while_given():
    def version(safe):
        def invert(row):
            called()
            return {"x": 0.0 if safe and row["n"] == 6 else 1 / (row["n"] - 6)}

        return invert

    with pytest.raises(ZeroDivisionError):
        cached_map(numbers(10), version(False))
    assert "--reuse-previous" in str(last())
    calls()
    for expected in (4, 0):
        assert cached_map(numbers(10), version(True), reuse_previous=True)["x"][6] == 0
        assert (calls(), "6 rows came from an unfinished run" in str(last())) == (expected, True)
    cached_map(numbers(10), version(True))
    assert calls() == 6


def picky(batch):
    rows = batch["n"] if isinstance(batch["n"], list) else [batch["n"]]
    called(len(rows))
    if switched("broken") and {3, 12} & set(rows):
        raise ValueError("no good")
    return {"x": batch["n"]}


@pytest.mark.forks
@pytest.mark.parametrize(
    "options", [{}, {"batched": True, "batch_size": 8}, {"batched": True, "batch_size": 8, "num_proc": 2}]
)
def test_skip_keeps_the_good_rows_and_tries_only_the_bad_ones_again(options, monkeypatch):
    monkeypatch.setattr(sys, "_test_switch_broken", True, raising=False)
    monkeypatch.setenv("DSCACHE_START_METHOD", "fork" if hasattr(os, "fork") else "spawn")
    options = {**options, "on_error": "skip", "ignore": "switched"}
    result = cached_map(numbers(20), picky, **options)
    assert result["x"][:] == result["n"][:] == [n for n in range(20) if n not in (3, 12)]
    assert [(failure.row, failure.error) for failure in last().failures] == [
        (n, "ValueError: no good") for n in (3, 12)
    ]
    tags()
    monkeypatch.setattr(sys, "_test_switch_broken", False)
    assert cached_map(numbers(20), picky, **options)["x"][:] == list(range(20))
    assert tags() == ["1", "1"]


def test_skip_covers_decoding(tmp_path):
    (tmp_path / "bad.png").write_bytes(b"not an image")
    paths = [picture(tmp_path / "a.png"), str(tmp_path / "bad.png"), str(tmp_path / "gone.png")]
    data = Dataset.from_dict({"image": paths}, features=Features(image=Image()))
    assert len(cached_filter(DatasetDict(train=data), lambda row: row["image"].width, on_error="skip")["train"]) == 1
    assert [(failure.split, failure.row) for failure in last().failures] == [("train", 1), ("train", 2)]


@pytest.mark.parametrize("is_async", [False, True])
def test_retries_try_a_failing_call_again(is_async):
    tries = []

    def flaky(row):
        tries.append(row["n"])
        if tries.count(row["n"]) < 3:
            raise ConnectionError
        return {"x": 1}

    async def awaited(row):
        return flaky(row)

    assert cached_map(numbers(2), awaited if is_async else flaky, retries=2, ignore="tries")["x"][:] == [1, 1]
    assert len(tries) == 6


def test_async_calls_are_limited_and_all_finished_ones_survive_an_error(monkeypatch):
    flying = []

    async def ask(row):
        flying.append(row["n"])
        called(len(flying))
        await asyncio.sleep(0.001 if row["n"] == 20 else 0.02)
        flying.remove(row["n"])
        if row["n"] == 20 and switched("broken"):
            raise TimeoutError("slow")
        return {"x": row["n"]}

    monkeypatch.setattr(sys, "_test_switch_broken", True, raising=False)
    with pytest.raises(TimeoutError, match="row 20"):
        cached_map(numbers(40), ask, max_concurrency=4, ignore="switched")
    first = tags()
    monkeypatch.setattr(sys, "_test_switch_broken", False)
    assert cached_map(numbers(40), ask, ignore="switched")["x"][:] == list(range(40))
    assert (max(first), len(first) + calls()) == ("4", 41)


def test_the_verdict_goes_to_standard_error_even_without_progress_bars(capsys):
    cached_map(numbers(2), double, name="doubled")
    assert capsys.readouterr().err == f"{last()}\n"
    assert str(last()).startswith("doubled  miss      2 rows computed in")


def test_no_secret_reaches_the_cache(cache, monkeypatch):
    def ask(row):
        raise ValueError(f"refused {os.environ['SERVICE_API_KEY']}")

    monkeypatch.setenv("SERVICE_API_KEY", "sk-abcdefghijklmnopqrstuvwx12345678")
    with pytest.raises(DscacheError, match="refused <hidden>"):
        cached_map(numbers(1), ask, on_error="skip")
    assert not [path for path in Path(cache).rglob("*") if path.is_file() and b"abcdefghijklmnop" in path.read_bytes()]


def test_a_refresh_that_stops_replaces_nothing_and_resumes(monkeypatch):
    def ask(row):
        if row["n"] == 3 and switched("down"):
            raise ConnectionError
        called()
        return {"x": os.urandom(8).hex()}

    old = cached_map(numbers(6), ask)["x"][:]
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(sys, "_test_switch_down", True, raising=False)
        cached_map(numbers(6), ask, mode="refresh")
    assert (cached_map(numbers(6), ask)["x"][:], cached_map(numbers(5), ask)["x"][:]) == (old, old[:5])
    assert "refresh stopped early" in last().notes[0]
    new = cached_map(numbers(6), ask, mode="refresh")["x"][:]
    assert (calls(), set(old) & set(new)) == (6 + 6, set())
    assert (cached_map(numbers(5), ask)["x"][:], last().notes) == (new[:5], ())


@pytest.mark.parametrize("chained", [True, False])
def test_reuse_previous_tells_one_lambda_from_another(chained):
    def pipeline(fallback, **options):
        data = Dataset.from_dict({"text": ["a", "b", ""]})
        first = cached_map(data, lambda row: {"size": len(row["text"] or fallback)}, **options)
        second = cached_map(first if chained else data, lambda row: {"head": (row["text"] or fallback)[0]}, **options)
        return first["size"][:], second["head"][:]

    with pytest.raises(IndexError):
        pipeline("")
    assert pipeline("?", reuse_previous=True) == ([1, 1, 1], ["a", "b", "?"])
    assert (last().rows_reused, last().reason) == (2, "the last run stopped early")


def test_halves_of_a_batch_serve_only_while_it_still_fails(tmp_path):
    def largest(batch):
        return {"largest": [max(int(Path(name).read_text()) for name in batch["file"])] * len(batch["file"])}

    files = [tmp_path / f"{n}.txt" for n in range(4)]
    for file, text in zip(files, "123?"):
        file.write_text(text)
    data = Dataset.from_dict({"file": list(map(str, files))})
    assert cached_map(data, largest, batched=True, on_error="skip")["largest"][:] == [2, 2, 3]
    assert "halved" in last().notes[0]
    files[3].write_text("4")
    for on_error in ("skip", "raise"):
        assert cached_map(data, largest, batched=True, on_error=on_error)["largest"][:] == [4] * 4


def test_a_skipped_key_error_shows_its_key():
    cached_map(numbers(2), lambda row: {"x": row["n"] or row["typo"]}, on_error="skip")
    assert last().failures[0].error == "KeyError: 'typo'"


def test_a_plain_run_completes_a_refresh_that_had_nothing_to_replace(monkeypatch):
    def ask(row):
        return {"x": row["n"] / (not (row["n"] == 3 and switched("down")))}

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sys, "_test_switch_down", True, raising=False)
        cached_map(numbers(6), ask, load_from_cache_file=False)
    cached_map(numbers(6), ask)
    assert (last().rows_reused, last().notes) == (3, ())
    cached_map(numbers(6), ask, mode="refresh")
    assert last().rows_reused == 0
