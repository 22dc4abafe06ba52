"""`per_row`: batched steps that pay for each row once."""

import asyncio
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from datasets import Dataset, DatasetDict, concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from support import called, last, numbers, switched, tags

from dscache import DscacheError, cached_filter, cached_map, explain

ROWS = {"batched": True, "batch_size": 8, "per_row": True}
PAIRS = {**ROWS, "batch_size": 2}


def shout(batch):
    called(len(batch["text"]))
    return {"loud": [text.upper() for text in batch["text"]]}


def sizes():
    """Of the batches since the last look."""
    return [int(tag) for tag in tags()]


def texts(*words):
    return Dataset.from_dict({"text": list(words)})


def test_an_insert_a_shuffle_and_a_drop_cost_one_row_none_and_none():
    data, options = numbers(3200), {**ROWS, "batch_size": 32}
    cached_map(data, shout, **options)
    assert sum(sizes()) <= 3200 + 16
    edits = [concatenate_datasets([numbers(1, -1), data]), data.shuffle(seed=0), data.filter(lambda row: row["n"] % 10)]
    for edited, cost in zip(edits, [1, 0, 0]):
        result = cached_map(edited, shout, **options)
        assert (sum(sizes()), last().rows_computed) == (cost, cost)
        assert result["loud"][:] == [text.upper() for text in edited["text"]]


def test_missing_rows_are_gathered_into_full_batches_of_any_size():
    cached_map(numbers(40).select(range(0, 40, 2)), shout, **ROWS)
    sizes()
    cached_map(numbers(40), shout, **{**ROWS, "batch_size": 6})
    assert sizes() == [6, 6, 6, 2]


def words(batch):
    return {"word": [word for text in batch["text"] for word in text.split()]}


def words_with_index(batch):
    pairs = [(word, place) for place, text in enumerate(batch["text"]) for word in text.split()]
    return {"word": [word for word, _ in pairs], "place": [place for _, place in pairs]}


def numbered(batch, indices):
    return {"tag": [f"{text}{index}" for text, index in zip(batch["text"], indices)]}


CASES = [
    (shout, {}, {}),
    (numbered, {"with_indices": True}, {}),
    (shout, {"drop_last_batch": True}, {}),
    (words, {"remove_columns": ["text"]}, {}),
    (words_with_index, {"remove_columns": ["text"]}, {"row_index": "place"}),
]
TEXTS = st.lists(st.sampled_from(["", "a", "b", "a b", "c d e", "f", "g h"]), min_size=4, max_size=12)


@settings(max_examples=40)
@given(case=st.sampled_from(CASES), runs=st.lists(st.tuples(TEXTS, st.integers(1, 4)), min_size=2, max_size=3))
def test_results_equal_stock_over_edits_and_batch_sizes(case, runs):
    function, stock_options, own = case
    with tempfile.TemporaryDirectory() as folder:
        for rows, size in runs:
            data, options = texts(*rows, "z"), {"batched": True, "batch_size": size, **stock_options}
            ours = cached_map(data, function, per_row=True, cache_dir=folder, **options, **own)
            assert ours.to_list() == data.map(function, **options).to_list()


@pytest.mark.parametrize("form", ["numpy", "pandas", "arrow"])
def test_it_works_in_every_format(form):
    def double(batch):
        if form == "arrow":
            return batch.append_column("m", [np.asarray(batch["n"]) * 2])
        return batch.assign(m=batch["n"] * 2) if form == "pandas" else {"m": batch["n"] * 2}

    cached_map(numbers(20).with_format(form), double, **ROWS)
    result = cached_map(numbers(21).shuffle(seed=1).with_format(form), double, **ROWS).with_format(None)
    assert (last().rows_computed, result["m"][:]) == (1, [2 * n for n in result["n"]])


@pytest.mark.forks
def test_it_works_for_filters_splits_async_functions_and_workers():
    async def even(batch):
        await asyncio.sleep(0)
        return [n % 2 == 0 for n in batch["n"]]

    with ThreadPoolExecutor(2) as threads:
        for count, workers in [(30, {}), (50, {"num_proc": 2}), (70, {"executor": threads})]:
            data = DatasetDict(train=numbers(count).shuffle(seed=0), test=numbers(3, 100))
            result = cached_filter(data, even, **ROWS, **workers)
            assert sorted(result["train"]["n"]) == list(range(0, count, 2))
            assert last().rows_computed == (33 if count == 30 else 20)


def test_a_batch_of_another_length_drops_what_was_paired_by_position():
    options = {**ROWS, "batch_size": 2, "remove_columns": ["text"]}
    cached_map(texts("a", "b", "c", "d"), words, **options)
    cached_map(texts("", "e f"), words, **options)  # Two outputs for two rows, by chance.
    assert cached_map(texts("g h", "i"), words, **options)["word"][:] == ["g", "h", "i"]
    assert "one row at a time" in str(last())
    assert cached_map(texts("e f", "a"), words, **options)["word"][:] == ["e", "f", "a"]
    assert cached_map(texts("", "e f"), words, **options).num_rows == 2


def padded(batch):
    longest = max(map(len, batch["text"]))
    return {"out": [list(text.ljust(longest).encode()) for text in batch["text"]]}


@pytest.mark.parametrize(
    "function",
    [
        padded,
        lambda batch: {"out": np.array(batch["n"]) - np.mean(batch["n"])},
        lambda batch: {"out": list(range(len(batch["n"])))},
    ],
)
def test_a_function_that_depends_on_its_company_is_refused(function):
    with pytest.raises(DscacheError, match=r"for row \d+, the column 'out' is .* in a batch and .* alone.*flag out"):
        cached_map(numbers(200), function, **ROWS)


def test_a_function_that_fails_on_one_row_alone_is_refused():
    with pytest.raises(DscacheError, match="raises ZeroDivisionError"):
        cached_map(numbers(20), lambda batch: {"m": [n / (len(batch["n"]) - 1) for n in batch["n"]]}, **ROWS)


def test_rounding_passes_the_check():
    def embed(batch):
        return {"v": np.float32(np.sin(np.outer(batch["n"], [1, 2, 3])) + 1e-7 * len(batch["n"]))}

    cached_map(numbers(20), embed, **ROWS)
    assert not last().notes


def test_a_function_that_samples_goes_on_with_a_note():
    def draw(batch):
        called(len(batch["n"]))
        return {"x": [random.SystemRandom().random() for _ in batch["n"]]}

    cached_map(numbers(20), draw, **ROWS)
    assert (sum(sizes()), "so it samples" in str(last())) == (20 + 16, True)


def test_adding_the_flag_reuses_the_rows_of_earlier_batches():
    cached_map(numbers(100), shout, batched=True, batch_size=10)
    sizes()
    changed = numbers(101).shuffle(seed=0)
    assert explain(changed, shout, **ROWS).rows_computed == 1
    result = cached_map(changed, shout, **ROWS)
    assert (last().rows_reused, last().rows_computed, sum(sizes()) <= 17) == (100, 1, True)
    assert result["loud"][:] == [text.upper() for text in changed["text"]]


def test_padded_batches_never_serve_as_rows():
    cached_map(numbers(100), padded, batched=True, batch_size=8)
    for _ in range(2):
        with pytest.raises(DscacheError, match="on its own"):
            cached_map(numbers(100), padded, **ROWS)


def test_the_verdict_and_explain_suggest_the_flag():
    cached_map(numbers(100), shout, batched=True, batch_size=10)
    moved = concatenate_datasets([numbers(1, -1), numbers(100)])
    forecast = explain(moved, shout, batched=True, batch_size=10)
    cached_map(moved, shout, batched=True, batch_size=10)
    for report in (forecast, last()):
        assert "100 rows of these" in str(report)
        assert "--per-row" in str(report)


def test_a_slow_function_gets_rows_of_similar_size_and_the_order_is_kept():
    def spread(batch):
        time.sleep(0.002)
        called(max(map(len, batch["text"])) - min(map(len, batch["text"])))
        return {"size": list(map(len, batch["text"]))}

    lengths = np.random.default_rng(0).permutation(160).tolist()
    assert cached_map(texts(*("x" * n for n in lengths)), spread, **ROWS)["size"][:] == lengths
    assert max(sizes()[-19:]) < 16


def test_failing_rows_are_set_aside_alone_and_tried_again(monkeypatch):
    def parse(batch):
        if switched("down") and 13 in batch["n"]:
            raise ValueError("unlucky")
        return {"m": batch["n"]}

    monkeypatch.setattr("sys._test_switch_down", True, raising=False)
    assert len(cached_map(numbers(30), parse, on_error="skip", **ROWS)) == 29
    assert [failure.row for failure in last().failures] == [13]
    monkeypatch.setattr("sys._test_switch_down", False)
    assert (len(cached_map(numbers(30), parse, on_error="skip", **ROWS)), last().rows_computed) == (30, 1)


@pytest.mark.parametrize("first", [{}, {"per_row": True}])
def test_a_changed_file_costs_only_the_row_that_names_it(tmp_path, first):
    def read(batch):
        return {"body": [open(path).read() for path in batch["text"]]}

    paths = [tmp_path / f"{n}.txt" for n in range(20)]
    for path in paths:
        path.write_text(path.name)
    data = texts(*map(str, paths))
    cached_map(data, read, batched=True, batch_size=8, **first)
    paths[3].write_text("edited")
    assert (cached_map(data, read, **ROWS)["body"][3], last().rows_computed) == ("edited", 1)


def test_a_wrong_row_index_is_refused():
    options = {"batched": True, "remove_columns": ["text"]}
    with pytest.raises(ValueError, match="Did you mean 'place'"):
        cached_map(texts("a b", "c"), words_with_index, batch_size=1, row_index="plase", **options)
    with pytest.raises(DscacheError, match="--row-index place"):
        cached_map(texts("a b", "c", "d"), words_with_index, per_row=True, **options)


@pytest.mark.parametrize("option", ["per_row", "distinct"])
def test_a_model_that_the_first_call_loads_counts_for_all_rows(tmp_path, option):
    loaded, weights = {}, tmp_path / "weights.txt"

    def label(batch):
        if not loaded:
            loaded["label"] = weights.read_text()
        return {"label": [loaded["label"] for _ in batch["n"]]}

    options = {"batched": True, "batch_size": 2, "ignore": ["loaded"], option: True}
    weights.write_text("old")
    cached_map(numbers(6), label, **options)
    loaded.clear()
    weights.write_text("newer")
    assert cached_map(numbers(6), label, **options)["label"][:] == ["newer"] * 6


def test_one_long_row_among_thousands_shows_the_padding():
    with pytest.raises(DscacheError, match="on its own"):
        cached_map(texts(*["ab"] * 1234, "abc", *["cd"] * 2000), padded, **ROWS)


def test_equal_rows_do_not_settle_the_check():
    cached_map(texts("a", "a", "a"), padded, **ROWS)
    with pytest.raises(DscacheError, match="on its own"):
        cached_map(texts("a", "bb", "ccc"), padded, **ROWS)


def test_a_draw_that_repeats_itself_once_is_still_found_to_be_one(monkeypatch):
    def draw(batch):
        called(len(batch["n"]))
        return {"x": [next(switched("draws")) for _ in batch["n"]]}

    together, alone = [1, 0], [0, 0]
    draws = iter([*together, *alone, *together, 0, *together, 1, *[0] * 4])
    monkeypatch.setattr("sys._test_switch_draws", draws, raising=False)
    cached_map(numbers(4), draw, **PAIRS)
    assert (sum(sizes()), "so it samples" in str(last())) == (14, True)


def test_batches_serve_as_rows_after_a_step_down_to_batches_of_one():
    data = texts(*("x" * n for n in range(20)))
    for function in (shout, padded):
        cached_map(data, function, batched=True, batch_size=4)
    cached_map(data, shout, **{**ROWS, "batch_size": 1})
    assert last().status == "hit"
    with pytest.raises(DscacheError, match="on its own"):
        cached_map(data, padded, **{**ROWS, "batch_size": 1})


def test_a_batch_that_returns_nothing_needs_no_row_index():
    def sparse(batch):
        return words_with_index(batch) if any(batch["text"]) else {}

    result = cached_map(texts("a b", "", "", "", "c"), sparse, row_index="place", remove_columns="text", **PAIRS)
    assert result.to_dict() == {"word": ["a", "b", "c"], "place": [0, 0, 0]}


def test_verify_allows_for_the_rounding_of_other_batches():
    def embed(batch, error):
        return {"v": np.float32(np.sin(np.outer(batch["n"], [1, 2, 3])) + error * len(batch["n"]))}

    cached_map(numbers(20), embed, fn_kwargs={"error": 1e-6}, **ROWS)
    cached_map(numbers(20), embed, fn_kwargs={"error": 1e-6}, mode="verify", **PAIRS)
    assert "Verified: 20 stored rows" in str(last())


def test_a_later_step_under_the_same_flag_passes_the_row_index_on():
    options = {"batched": True, "batch_size": 2, "row_index": "place"}
    split = cached_map(texts("a b", "c d e", "f"), words_with_index, remove_columns="text", **options)
    result = cached_map(split, lambda batch: {"loud": [word.upper() for word in batch["word"]]}, **options)
    assert (result["loud"][:], result["place"][:]) == (list("ABCDEF"), [0, 0, 1, 1, 1, 0])


def test_a_row_index_that_is_not_the_place_in_the_batch_is_refused():
    with pytest.raises(ValueError, match="the place of its input row"):
        cached_map(numbers(20), lambda batch: {"place": [0] * len(batch["n"])}, row_index="place", **ROWS)


def packed(batch, size):
    tokens = [token for row in batch["ids"] for token in row]
    return {"block": [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]}


@pytest.mark.forks
@pytest.mark.parametrize("workers", [{}, {"num_proc": 2}])
@pytest.mark.parametrize(
    "lengths",
    [[20 + n % 100 for n in range(500)], [0] * 200 + [30] * 200 + [1030], [1] * 150 + [100] * 100],
    ids=["no output in the check", "one long row", "no output in the first batch"],
)
def test_packing_rows_into_blocks_is_refused(lengths, workers):
    data = Dataset.from_dict({"ids": [[7] * length for length in lengths]})
    options = {**ROWS, "batch_size": 100, "remove_columns": "ids", "fn_kwargs": {"size": 1024}, **workers}
    assert len(cached_map(data.select(range(3)), packed, **options)) == 0  # Too few rows to show anything.
    for _ in range(2):
        with pytest.raises(DscacheError, match=r"treats each row on its own, but a batch of 100 rows gave \d"):
            cached_map(data, packed, **options)


def test_dropping_duplicates_within_a_batch_is_refused():
    def unique(batch):
        return {"text": list(dict.fromkeys(batch["text"]))}

    with pytest.raises(DscacheError, match="a batch of 8 rows gave 7 outputs, and each alone 8"):
        cached_map(texts("x", "x", *map(str, range(100))), unique, **ROWS)


@pytest.mark.parametrize("first_run", [{"per_row": True}, {}])
def test_outputs_whose_counts_cancel_are_not_paired_by_position(first_run):
    lines, options = [f"line{n}" for n in range(40)], {"batched": True, "remove_columns": "text"}
    cached_map(texts(*lines), words, **options, **first_run)
    cached_map(texts("", *lines, "two words"), words, **options, **first_run)
    for rows in (["", *lines, "two words"], [*lines, "two words"], ["", "line3"]):
        assert cached_map(texts(*rows), words, per_row=True, **options)["word"][:] == words({"text": rows})["word"]


def test_falling_back_to_single_rows_costs_one_batch_once():
    def letters(batch):
        called(len(batch["text"]))
        return {"letter": [letter for text in batch["text"] for letter in text]}

    cached_map(numbers(40), letters, remove_columns=["n", "text"], **ROWS)
    assert (last().status, last().rows_computed, sum(sizes())) == ("miss", 40, 10 + 8 + 40)
    cached_map(numbers(45), letters, remove_columns=["n", "text"], **ROWS)
    assert sizes() == [1] * 5


def test_a_row_for_which_the_function_returns_no_column_has_no_output():
    def letters(batch):
        found = [letter for text in batch["text"] for letter in text]
        return {"letter": found} if found else {}

    data = texts(*["ab"] * 5, "", *["cd"] * 20)
    assert "".join(cached_map(data, letters, remove_columns="text", **ROWS)["letter"]) == "".join(data["text"])
