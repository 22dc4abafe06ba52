import gc
import json
import shutil
import weakref

import datasets
import numpy as np
import pytest
from datasets import Audio, Dataset, DatasetDict, Image
from hypothesis import given, settings
from hypothesis import strategies as st
from support import called, calls, last, numbers, on_disk, picture

import dscache
from dscache import cached_filter, cached_map, cli, diffs, from_generator
from dscache.diffs import inputs, windows
from dscache.run import effects


def restart():
    """What a new process lacks."""
    inputs._references.clear()
    inputs._copies.clear()


def edit(data, before, after, *, method=cached_map, later=None, **options):
    method(data, before, name="step", desc="step", **options)
    method(data if later is None else later, after, name="step", desc="step", **options)
    return dscache.diff("step")


def values(found):
    return [(example.row, example.column, example.before, example.after) for example in found.examples]


def plain(row):
    called()
    return {"clean": row["text"], "size": len(row["text"])}


def loud(row):
    called()
    return {"clean": row["text"].replace("row 1", "ROW 1"), "size": len(row["text"])}


def test_the_verdict_and_the_diff_name_the_changed_rows_without_a_call():
    data = numbers(12)
    edit(data, plain, loud)
    assert last().rows_changed == 3
    assert str(last()).endswith("That changed `clean` in 3 of 12 rows: dscache diff step")
    calls()
    found = dscache.diff("step", limit=2)
    assert calls() == 0
    assert (found.rows_compared, found.rows_changed, found.columns) == (12, 3, {"clean": 3})
    assert values(found) == [(1, "clean", "row 1", "ROW 1"), (10, "clean", "row 10", "ROW 10")]
    assert found.examples[0].inputs == {"text": "row 1"}
    assert "clean: [-row-]{+ROW+} 10\nand 1 more row" in str(found)


def test_an_edit_that_changes_no_row_says_so_and_other_runs_say_nothing():
    cached_map(numbers(3), plain, name="step", desc="step")
    assert last().rows_changed is None
    cached_map(numbers(3), lambda row: {"size": len(row["text"]), "clean": row["text"]}, name="step", desc="step")
    assert last().rows_changed == 0 and "That changed none of the 3 rows." in str(last())
    for rows in (3, 5):  # The edit undone, then an append.
        cached_map(numbers(rows), plain, name="step", desc="step")
        assert last().rows_changed is None


def test_a_filter_counts_the_rows_that_came_and_went():
    found = edit(numbers(10), lambda row: row["n"] < 5, lambda row: 1 < row["n"] < 8, method=cached_filter)
    assert (found.columns, found.came, found.went) == ({"kept": 5}, 3, 2)
    assert values(found)[1:3] == [(1, "kept", True, False), (5, "kept", False, True)]
    assert "3 rows came and 2 went" in str(last())


@pytest.mark.parametrize("at_hand", [True, False])
def test_rows_are_numbered_as_in_the_last_input(at_hand):
    edit(numbers(12), plain, loud, later=numbers(14).select([13, 10, 2, 1]))
    if not at_hand:
        restart()
    found = dscache.diff("step")
    assert (found.rows_compared, [example.row for example in found.examples]) == (3, [1, 3])
    assert bool(found.examples[0].inputs) == at_hand
    assert "1 row is new and 9 rows are gone" in str(found)


def test_the_command_works_without_the_session(capsys):
    edit(numbers(12), plain, loud)
    restart()
    assert not cli.main(["diff", "step", "--json", "--limit", "1"])
    found = json.loads(capsys.readouterr().out)
    assert (found["rows_changed"], found["columns"]) == (3, {"clean": 3})
    assert [(it["row"], it["before"], it["after"]) for it in found["examples"]] == [(1, "row 1", "ROW 1")]


def test_a_cache_that_does_not_say_which_calls_made_a_result_is_compared_too(cache):
    cached_map(numbers(11), loud, name="other")
    edit(numbers(12), plain, loud, later=numbers(13))
    for path in cache.glob("recipes/*/results/*.json"):
        path.unlink()
    restart()
    found = dscache.diff("step")
    assert (found.rows_compared, [example.row for example in found.examples]) == (12, [1, 10, 11])


def test_versions_that_read_other_columns_are_paired_by_position_or_by_the_input():
    before, after = lambda row: {"out": row["n"]}, lambda row: {"out": int(row["text"][4:]) % 4}
    edit(numbers(6), before, after)
    restart()
    assert dscache.diff("step").rows_changed == 2
    assert values(edit(numbers(6), before, after, later=(later := numbers(6).select([5, 0])))) == [(0, "out", 5, 1)]
    assert later
    restart()
    assert "Only the session that ran the step" in str(dscache.diff("step"))


def test_a_column_that_was_passed_on_is_compared_with_the_input():
    data = numbers(4)
    found = edit(data, lambda row: {"size": 1}, lambda row: {"size": 1, "text": row["text"].replace("2", "two")})
    assert values(found) == [(2, "text", "row 2", "row two")]
    restart()
    assert "Without the input, that counts as a change" in str(dscache.diff("step"))


def test_splits_keep_their_own_row_numbers():
    found = edit(DatasetDict(train=numbers(3), test=numbers(3, start=9)), plain, loud)
    assert [(example.split, example.row) for example in found.examples] == [("train", 1), ("test", 1), ("test", 2)]


def repeat(counts, marks):
    def function(batch):
        pairs = [(place, n) for place, n in enumerate(batch["n"]) for _ in range(counts[n])]
        return {"out": [n * 10 + marks[n] for _, n in pairs]}

    return function


@settings(max_examples=15)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, *[st.booleans()] * 2), min_size=3, max_size=9), st.booleans())
def test_rows_with_any_count_of_outputs_are_told_apart_under_per_row(cache, monkeypatch, rows, is_small_window):
    shutil.rmtree(cache, ignore_errors=True)
    monkeypatch.setattr(windows, "WINDOW", 2 if is_small_window else 1000)
    old, new, old_marks, new_marks = zip(*rows)
    options = {"batched": True, "batch_size": 1, "per_row": True, "remove_columns": ["n", "text"]}
    if (old, old_marks) != (new, new_marks):
        found = edit(numbers(len(rows)), repeat(old, old_marks), repeat(new, new_marks), **options)
        changed = [n for n, (a, b, x, y) in enumerate(rows) if a != b or (a and x != y)]
        assert (found.rows_compared, [example.row for example in found.examples]) == (len(rows), changed)


def test_a_batch_with_another_count_of_outputs_is_compared_as_a_whole(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 3)
    before, after = repeat([1] * 8, [0] * 8), repeat([1, 1, 1, 1, 1, 2, 1, 1], [0, 1, 0, 0, 0, 0, 0, 0])
    found = edit(numbers(8), before, after, batched=True, batch_size=2, remove_columns=["n", "text"])
    assert values(found) == [(1, "out", 10, 11), (4, "out", [40, 50], [40, 50, 50])]
    assert found.rows_changed == 3 and "rows 4 to 5" in str(found) and "--per-row" in str(found)


def test_a_change_of_batching_alone_changes_no_row():
    data = numbers(7)
    cached_map(data, lambda row: {"out": row["n"]}, name="step", desc="step")
    for size, rows in ((3, 7), (2, 6)):
        data = numbers(rows)
        cached_map(data, lambda batch: {"out": batch["n"]}, batched=True, batch_size=size, name="step", desc="step")
        assert (last().rows_changed, dscache.diff("step").rows_compared) == (0, 6 if size == 2 else 7)


def test_a_generator_is_compared_part_by_part():
    def rows(parts, factor, more):
        yield from ({"n": part * 10 + n * factor} for part in parts for n in range(2 + more))

    from_generator(rows, gen_kwargs={"parts": [1, 2], "factor": 1, "more": 0}, name="step")
    from_generator(rows, gen_kwargs={"parts": [2, 1], "factor": 2, "more": 1}, name="step")
    found = dscache.diff("step")
    assert values(found) == [(1, "n", 21, 22), (4, "n", 11, 12)]
    assert (found.rows_compared, found.came, found.went) == (4, 2, 0)


def test_an_edit_of_a_file_that_the_function_reads_counts(tmp_path):
    path, data = tmp_path / "stop.txt", numbers(4)

    def is_kept(row):
        return str(row["n"]) not in path.read_text()

    for text in ("1", "1 3"):
        path.write_text(text)
        cached_filter(data, is_kept)
    assert last().rows_changed == 1
    assert values(dscache.diff("is_kept")) == [(3, "kept", True, False)]
    path.write_text("1")
    cached_filter(data, is_kept)
    assert values(dscache.diff("is_kept")) == [(3, "kept", False, True)]


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        (1, 1.0, None),
        (float("nan"), float("nan"), None),
        ({"a": [], "b": None}, {"a": []}, None),
        (1, True, "1 -> True"),
        ("1", 1, "'1' -> 1"),
        (None, "a", "None -> 'a'"),
        (0.5, 0.75, "0.5 -> 0.75  (+0.25)"),
        ([1.0, 0.0], [1.0, 0.125], "1 of 2 numbers changed, by at most 0.125; cosine similarity 0.992"),
        ([*range(900)], [*range(500), 7, *range(500, 900)], "[… 498 499 {+7+} 500 501 …"),
        ({"a": 1, "b": {"c": "x y"}}, {"a": 1, "b": {"c": "x z"}}, "out.b.c: x [-y-]{+z+}"),
        ([{"says": "hi"}, {"says": "a"}], [{"says": "hi"}, {"says": "b"}], "out[1].says: [-a-]{+b+}"),
        ([1, "a"], [1, "b"], "[-'a'-]{+'b'+}"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_values_are_shown_by_the_part_that_differs(before, after, shown):
    if after == [1, "b"] and not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets has no mixed lists")
    found = edit(numbers(1), lambda row: {"out": before}, lambda row: {"out": after, **{}})
    assert found.rows_changed == (1 if shown else 0)
    assert (shown or "none of the 1 row") in str(found)
    json.dumps(found.to_json(), allow_nan=False)


def test_huge_values_make_small_output():
    text, vector = "word " * 200_000, np.arange(100_000.0)
    before = lambda row: {"text": text + "old " + text, "vector": vector, "blob": text.encode()}  # noqa: E731
    after = lambda row: {"text": text + "new " + text, "vector": vector + 1, "blob": b"?" + text.encode()}  # noqa: E731
    found = edit(numbers(1), before, after)
    assert "word [-old-]{+new+} word" in str(found)
    assert len(str(found)) < 1000 and len(found._repr_html_()) < 8000 and len(json.dumps(found.to_json())) < 50_000


def test_markup_and_escape_codes_in_rows_stay_text():
    nasty = "<script>x</script>\x1b[2J"
    data = Dataset.from_dict({nasty: [nasty]})
    found = edit(data, lambda row: {nasty: {nasty: [row[nasty]]}}, lambda row: {nasty: {nasty: [row[nasty] * 2]}})
    assert found.rows_changed == 1
    assert "<script" not in found._repr_html_() and "&lt;script&gt;" in found._repr_html_()
    assert "\x1b" not in str(found) + str(last()) + found._repr_html_()


def test_images_count_by_content_and_are_shown_side_by_side(tmp_path):
    paths = [str(tmp_path / f"{n}.png") for n in range(3)]
    for seed, path in enumerate(paths):
        picture(path, seed, side=300)
    data = Dataset.from_dict({"image": paths, "n": [0, 1, 2]}).cast_column("image", Image())

    def embedded(row):
        return {"copy": row["image"].rotate(90 if row["n"] == 1 else 0)}

    found = edit(data, lambda row: {"copy": row["image"].copy()}, embedded)
    assert [example.row for example in found.examples] == [1]
    assert found._repr_html_().count('<img style="') == 3 and len(found._repr_html_()) < 100_000
    assert "300 x 300 RGB" in str(found)


def test_sounds_get_players():
    pytest.importorskip("soundfile")

    def tone(pitch):
        return lambda row: {"sound": {"array": np.sin(np.arange(480_000) * pitch) / 2, "sampling_rate": 48_000}}

    features = {**numbers(1).features, "sound": Audio(decode=False)}
    found = edit(numbers(1), tone(0.1), tone(0.2), features=features)
    assert found._repr_html_().count("data:audio/wav") == 2 and len(found._repr_html_()) < 500_000
    assert "10 s at 48,000 Hz" in str(found)


def test_the_input_is_at_hand_after_an_edit_but_is_not_kept_alive(tmp_path):
    data = on_disk(numbers(3), tmp_path)
    edit(data, plain, loud)
    reference = weakref.ref(data)
    del data
    gc.collect()
    assert reference() is None
    assert dscache.diff("step").examples[0].inputs == {"text": "row 1"}


def test_a_comparison_that_would_slow_the_step_is_left_to_the_command(monkeypatch):
    monkeypatch.setattr(effects, "SMALL_ROWS", 5)
    monkeypatch.setattr(effects, "SHARE", 0)
    assert edit(numbers(12), plain, loud).rows_changed == 3
    assert last().rows_changed is None and "To see what that changed: dscache diff step" in str(last())


def test_the_first_rows_of_a_version_stand_beside_their_input():
    cached_map(data := numbers(9), loud)
    run = dscache.progress.runs[-1]
    shown = diffs.first_rows(run.cache, run.step, run.last_runs.last, count=2)
    assert "ROW 1" in shown and "input text" in shown and "row 2" not in shown and data


def test_bad_requests_say_what_to_do():
    cached_map(numbers(2), plain)
    with pytest.raises(ValueError, match="fewer than two finished versions"):
        dscache.diff("plain")
    with pytest.raises(ValueError, match="Did you mean 'plain'"):
        dscache.diff("plian")
    with pytest.raises(TypeError, match="the name of a step"):
        dscache.diff(numbers(1))
    with pytest.raises(ValueError, match="limit must be"):
        dscache.diff("plain", limit=-1)
