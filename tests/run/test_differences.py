"""Where results differ from Dataset.map on purpose."""

import asyncio
import datetime

import datasets
import numpy as np
import pytest
from datasets import Array2D, ClassLabel, Dataset, Features, Image, List, Value
from support import called, calls, last, numbers, picture

from dscache import DscacheError, cached_map

needs_json = pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets has no Json feature")


@pytest.mark.forks
def test_batches_and_indices_do_not_depend_on_num_proc():
    def describe(batch, indices):
        return {"first": [indices[0]] * len(indices), "size": [len(batch["n"])] * len(indices)}

    result = cached_map(numbers(10), describe, batched=True, batch_size=3, with_indices=True, num_proc=2)
    assert result["first"][:] == [0, 0, 0, 3, 3, 3, 6, 6, 6, 9]


@pytest.fixture(params=["embedded", "path"])
def photos(request, tmp_path):
    path = picture(tmp_path / "a.jpg")
    value = path if request.param == "path" else {"bytes": (tmp_path / "a.jpg").read_bytes(), "path": "a.jpg"}
    return Dataset.from_dict({"image": [value] * 2, "n": [0, 1]}, features=Features(image=Image(), n=Value("int64")))


def keep_row(row):
    row["width"] = row["image"].width
    return row


@pytest.mark.parametrize(
    ("function", "batched"),
    [
        (lambda row: {"width": row["image"].width}, False),
        (lambda row: {**row, "width": 16}, False),
        (keep_row, False),
        (lambda batch: {"image": batch["image"], "width": [image.width for image in batch["image"]]}, True),
    ],
)
def test_an_image_that_is_only_read_keeps_its_bytes(photos, function, batched):
    result = cached_map(photos, function, batched=batched)
    assert result.data["image"].to_pylist() == photos.data["image"].to_pylist()
    assert result["width"][:] == [16, 16]


def test_a_change_in_place_is_kept(photos):
    def shrink(row):
        if row["n"]:
            row["image"].thumbnail((4, 4))
        return {}

    for _ in range(2):
        result = cached_map(photos, shrink)
        assert [row["image"].size for row in result] == [(16, 16), (4, 4)]
        assert result.data["image"][0] == photos.data["image"][0]


def test_an_array_returned_over_an_image_column_is_an_image(photos):
    result = cached_map(photos, lambda row: {"image": np.asarray(row["image"])[:3]})
    assert result[0]["image"].size == (16, 3)


@pytest.mark.parametrize("options", [{"writer_batch_size": 2}, {"batched": True, "batch_size": 2}])
@pytest.mark.parametrize(
    ("early", "late", "feature", "early_result"),
    [
        (None, "x", Value("string"), None),
        ([], [1], List(Value("int64")), []),
        (1, 0.5, Value("float64"), 1.0),
        ([1], [0.5], List(Value("float64")), [1.0]),
        ({"a": 1}, {"a": 1, "b": "x"}, {"a": Value("int64"), "b": Value("string")}, {"a": 1, "b": None}),
    ],
)
def test_types_widen_over_the_whole_result(early, late, feature, early_result, options):
    def values(row):
        return {
            "out": [late if n > 2 else early for n in row["n"]]
            if "batched" in options
            else late
            if row["n"] > 2
            else early
        }

    result = cached_map(numbers(5), values, **options)
    assert result.features["out"] == feature
    assert result["out"][:] == [early_result] * 3 + [late] * 2


def test_a_key_that_appears_late_or_goes_missing_is_null_elsewhere():
    result = cached_map(numbers(3), lambda row: {"late": 1} if row["n"] == 2 else {"early": "x"})
    assert result.select_columns(["early", "late"])[:] == {"early": ["x", "x", None], "late": [None, None, 1]}


def test_types_follow_only_the_calls_in_this_result():
    def mixed(row):
        called()
        return {
            "number": row["n"] if row["n"] < 50 else 0.5,
            "text": None if row["n"] < 50 else "x",
            "new": [0] * (row["n"] // 50),
        }

    cached_map(numbers(100), mixed, remove_columns="text")
    few = cached_map(numbers(10), mixed, remove_columns="text")
    assert calls() == 100
    assert (few.features["number"], few.features["new"]) == (Value("int64"), List(Value("null")))


@pytest.mark.parametrize(
    ("feature", "before", "value"),
    [
        (Value("int64"), 1, "007"),
        (Value("string"), "a", 7),
        (Value("int64"), 1, 1.5),
        (Value("int8"), 1, 300),
        (Value("bool"), True, 2),
        (Value("float32"), 1.0, 0.1),
        (Value("date32"), datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12)),
        (List(Value("int64")), [1], ["1"]),
        (Array2D((1, 1), "int64"), [[1]], [[1, 2]]),
        (ClassLabel(names=["a"]), 0, "other"),
    ],
)
def test_a_returned_value_is_never_changed_to_fit(feature, before, value):
    data = Dataset.from_dict({"x": [before]}, features=Features(x=feature))
    found = cached_map(data, lambda row: {"x": value})[0]["x"]
    assert (found, type(found)) == (value, type(value))


@needs_json
@pytest.mark.parametrize("values", [[7, "007", "7"], [2**53 + 1, 0.5], [True, 2], [[1], "a"]])
def test_values_that_share_no_type_become_json(values):
    assert cached_map(numbers(len(values)), lambda row: {"x": values[row["n"]]})["x"][:] == values


def test_without_json_they_are_an_error_that_keeps_the_calls():
    def mixed(row):
        called()
        return {"x": "a" if row["n"] else 1}

    for _ in range(2):
        with pytest.raises(DscacheError, match="'x' has no one type"):
            cached_map(numbers(2), mixed, on_mixed_types=None)
    assert calls() == 2


@pytest.mark.parametrize("empty", [0, 1, 2])
def test_none_for_some_rows_points_to_cached_filter(empty):
    with pytest.raises(DscacheError, match="cached_filter"):
        cached_map(numbers(3), lambda row: None if row["n"] == empty else {"x": 1})


def test_an_async_function_works_inside_a_running_loop():
    async def double(row):
        await asyncio.sleep(0.001 * (5 - row["n"]))
        return {"twice": 2 * row["n"]}

    async def main():
        return cached_map(numbers(5), double)

    assert asyncio.run(main())["twice"][:] == [0, 2, 4, 6, 8]


def test_an_in_memory_dataset_is_cached():
    for status in ("miss", "hit"):
        cached_map(numbers(3), lambda row: {"x": row["n"]})
        assert last().status == status
