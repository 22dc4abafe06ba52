"""Texts of large batches go to Arrow as each call returns. Nothing about the result may show it."""

import os
import tempfile
from pathlib import Path

import pytest
from datasets import ClassLabel
from hypothesis import given, settings
from hypothesis import strategies as st
from support import called, calls, last, numbers

from dscache import DscacheError, cached_map
from dscache.execute import call
from dscache.tables import arrays

ROWS = 3 * call.EARLY_CONVERSION_ROWS + 7
LARGE = {"batched": True, "batch_size": call.EARLY_CONVERSION_ROWS}


def overwrite(batch):
    batch["text"] = [text.upper() for text in batch["text"]]
    return batch


def edit_in_place(batch):
    batch["text"][0] = "first"
    return {"words": [text.split() for text in batch["text"]]}


def hand_back(batch):
    return {"label": batch["label"], "again": batch["text"], "some": [(n % 3 and "x") or None for n in batch["n"]]}


def through_a_copy(batch):
    return batch | {"label": batch["label"], "upper": [text.upper() for text in batch["text"]]}


def split_rows(batch):
    return {"word": [word for text in batch["text"] for word in text.split()]}


@pytest.mark.parametrize("function", [overwrite, edit_in_place, hand_back, through_a_copy, split_rows])
def test_large_batches_equal_stock(function):
    data = numbers(ROWS).add_column("label", [1] * ROWS, feature=ClassLabel(names=["no", "yes"]))
    options = {**LARGE, "remove_columns": data.column_names if function is split_rows else None}
    ours, stock = cached_map(data, function, **options), data.map(function, **options)
    assert (ours.features, ours.to_list()) == (stock.features, stock.to_list())


TEXT = st.text("aé ", max_size=3)
KINDS = [
    TEXT,
    TEXT | st.none(),
    st.lists(TEXT, max_size=2),
    st.lists(TEXT | st.none(), min_size=1, max_size=2) | st.none(),
    TEXT | st.binary(max_size=1),
    TEXT | st.integers(0, 1),
    TEXT | st.just(float("nan")),
    st.lists(TEXT, min_size=1, max_size=2) | TEXT | st.tuples(TEXT),
]


@settings(max_examples=settings.default.max_examples // 3)
@given(
    batches=st.lists(st.sampled_from(KINDS).flatmap(lambda kind: st.tuples(kind, kind)), min_size=1, max_size=4),
    per_row=st.booleans(),
    block_bytes=st.sampled_from([40, arrays.BLOCK_BYTES]),
)
def test_any_values_give_what_they_give_when_converted_late(batches, per_row, block_bytes):
    values = [value for batch in batches for value in batch]

    def outcome(fewest_rows):
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setattr(call, "EARLY_CONVERSION_ROWS", fewest_rows)
            patch.setattr(arrays, "BLOCK_BYTES", block_bytes)
            options = {"batched": True, "batch_size": 2, "per_row": per_row, "cache_dir": folder}
            try:
                result = cached_map(numbers(len(values)), lambda b: {"v": [values[n] for n in b["n"]]}, **options)
            except DscacheError as error:
                return type(error)
            return result.features, repr(result.to_list())

    assert outcome(1) == outcome(ROWS)


def test_a_text_that_cannot_be_stored_names_its_batch_and_keeps_the_others():
    def spoil(batch):
        called()
        return {"out": ["\ud800" if n == ROWS - 1 else "fine" for n in batch["n"]]}

    for expected in (4, 1):
        with pytest.raises(DscacheError, match="'out' cannot be stored"):
            cached_map(numbers(ROWS), spoil, **LARGE)
        assert calls() == expected


def test_a_returned_file_that_is_deleted_is_made_again(tmp_path):
    def write(batch):
        called()
        paths = [str(tmp_path / f"{n}.txt") for n in batch["n"]]
        for path in paths:
            Path(path).write_text("made")
        return {"path": paths}

    paths = cached_map(numbers(ROWS), write, **LARGE)["path"]
    assert calls() == 4
    os.remove(paths[call.EARLY_CONVERSION_ROWS + 5])
    cached_map(numbers(ROWS), write, **LARGE)
    assert calls() == 1
    assert all(map(os.path.exists, paths))


def test_what_arrow_reads_while_converting_is_not_the_functions(monkeypatch):
    cached_map(numbers(ROWS), overwrite, **LARGE)
    monkeypatch.setenv("PYARROW_IGNORE_TIMEZONE", "1")
    cached_map(numbers(ROWS), overwrite, **LARGE)
    assert last().status == "hit"
