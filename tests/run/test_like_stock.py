"""cached_map and cached_filter against the methods that they stand in for."""

import json
import pickle
import tempfile
from functools import partial

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Array2D, ClassLabel, Dataset, DatasetDict, Features, List, Value, concatenate_datasets
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support import last, numbers, on_disk

from dscache import DscacheError, cached_filter, cached_map
from dscache.assemble import sharing

FEATURES = Features(
    {
        "text": Value("string"),
        "n": Value("int32"),
        "x": Value("float64"),
        "tags": List(Value("int64")),
        "meta": {"a": Value("int64"), "b": Value("string")},
        "label": ClassLabel(names=["no", "yes"]),
        "maybe": Value("string"),
    }
)
ROW = st.fixed_dictionaries(
    {
        "text": st.text("ab é", max_size=3),
        "n": st.integers(0, 4),
        "x": st.sampled_from([0.5, 2.0, -1.25]),
        "tags": st.lists(st.integers(0, 2), max_size=2),
        "meta": st.fixed_dictionaries({"a": st.integers(0, 1), "b": st.sampled_from(["p", "q"])}),
        "label": st.integers(0, 1),
        "maybe": st.sampled_from([None, "", "m"]),
    }
)


def assign(row):
    row["size"] = len(row["text"])
    return row


def edit_in_place(row):
    if row["n"] % 2:
        row["meta"]["a"] = 7
    return {"y": 1}


def overwrite_some(row):
    return {"text": "even"} if row["n"] % 2 == 0 else {}


def delete(row):
    del row["x"]
    return {"moved": row.pop("text")}


def divide(row):
    return {"share": 12 // int(row["n"])}


def copy_batch(batch):
    return {**batch, "first": [str(batch["text"][0])] * len(batch["text"])}


def one_value(batch):
    """Too short for a batch of several rows, unless the other columns are removed."""
    return {"first": [int(batch["n"][0])]}


ROW_MAPS = [
    lambda row: {"upper": row["text"].upper()},
    lambda row: {"text": row["text"] + "!", "n": row["n"] + 1},
    overwrite_some,
    lambda row: {"pick": str(row["text"]) if row["n"] > 1 else str(row["meta"]["b"])},
    lambda row: {"got": int(row.get("absent", 3)) + int(row.get("n"))},
    lambda row: {"has": "extra" in row, "count": len(row)},
    lambda row: {**row, "twice": row["x"] * 2},
    lambda row: row | {"label": 1 - row["label"]},
    lambda row: {"some": row["text"] if row["n"] > 2 else None},
    lambda row: {"kept": [int(tag) for tag in row["tags"] if tag]},
    lambda row: {"mix": int(row["n"]) if row["n"] % 2 else float(row["n"]) / 4},
    lambda row: {"n": float(row["n"]), "input_ids": [int(row["n"]), 5]},
    lambda row: {"nested": {"k": [{"v": int(row["n"])}]}, "grid": np.full((2, 2), row["n"], np.float32)},
    lambda row: {"constant": 1},
    lambda row: None,
    assign,
    edit_in_place,
    delete,
    divide,
    None,
]
BATCH_MAPS = [
    lambda batch: {"size": [len(text) for text in batch["text"]]},
    lambda batch: {"n": [n + 1 for n in batch["n"]], "rows": [len(batch["n"])] * len(batch["n"])},
    lambda batch: {"total": np.cumsum(batch["x"]), "attention_mask": [[1, 0]] * len(batch["x"])},
    copy_batch,
    one_value,
    lambda batch: {name: list(batch[name]) * 2 for name in batch},
    lambda batch: {name: [v for v, n in zip(batch[name], batch["n"]) if n > 1] for name in batch},
    lambda batch: pa.table({"only": [int(n) for n in batch["n"]][:2]}),
]
ROW_FILTERS = [
    lambda row: row["n"] > 1,
    lambda row: row.get("maybe"),
    lambda row: row["n"] and "a" in row["text"],
    None,
]
BATCH_FILTERS = [lambda batch: [n == max(batch["n"]) for n in batch["n"]]]
SPECIAL = [
    (False, lambda n, text: {"both": f"{n}{text}"}, {"input_columns": ["n", "text"]}),
    (False, lambda row, i: {"at": i + int(row["n"])}, {"with_indices": True}),
    (False, lambda row, rank: {"rank": rank}, {"with_rank": True}),
    (False, lambda row, k: {"scaled": int(row["n"]) * k}, {"fn_kwargs": {"k": 3}}),
    (False, lambda batch, at: {"at": at}, {"with_indices": True, "batched": True, "batch_size": 2}),
    (True, lambda n, i: (n + i) % 2, {"input_columns": "n", "with_indices": True}),
]
BATCHED = {"batched": st.just(True), "batch_size": st.sampled_from([1, 2, 3, None])}
REMOVE = {"remove_columns": st.sampled_from(["text", ["n", "tags"], list(FEATURES)])}
BATCH_EXTRAS = {**REMOVE, "drop_last_batch": st.booleans(), "try_original_type": st.just(True)}
STEP = st.one_of(
    st.tuples(st.just(False), st.sampled_from(ROW_MAPS), st.fixed_dictionaries({}, optional=REMOVE)),
    st.tuples(st.just(False), st.sampled_from(ROW_MAPS), st.just({})),
    st.tuples(st.just(False), st.sampled_from(BATCH_MAPS), st.fixed_dictionaries(BATCHED, optional=BATCH_EXTRAS)),
    st.tuples(st.just(True), st.sampled_from(ROW_FILTERS), st.just({})),
    st.tuples(st.just(True), st.sampled_from(BATCH_FILTERS), st.fixed_dictionaries(BATCHED)),
    st.sampled_from(SPECIAL),
)
EDITS = {
    "append": lambda data, more: (
        data
        if "extra" in data.features
        else concatenate_datasets([data, Dataset.from_list(more, features=FEATURES).cast(data.features)])
    ),
    "shuffle": lambda data, _: data.shuffle(seed=1),
    "filter": lambda data, _: data.filter(lambda n: n != 1, input_columns="n"),
    "slice": lambda data, _: data.select(range(len(data) // 2, len(data))) if len(data) else data,
    "repeat": lambda data, _: data.select([0, len(data) - 1, 0]) if len(data) else data,
    "change": lambda data, _: data.map(lambda n: {"n": 4 - n}, input_columns="n"),
    "add": lambda data, _: (
        data.add_column("extra", [1] * len(data)) if len(data) and "extra" not in data.features else data
    ),
}
FORMATS = [{}, {}, {"type": "numpy"}, {"type": "numpy", "columns": ["n", "x"], "output_all_columns": True}]


def assert_same(ours, stock):
    assert ours.column_names == stock.column_names
    assert ours.features == stock.features
    assert ours.format == stock.format
    assert ours.to_list() == stock.to_list()


def assert_fails_too_or_keeps_the_values(our_step, stock_step, function, error):
    """`datasets` refuses a 2-D array over a list column, which dscache stores as the lists that it holds."""

    def with_lists(*arguments):
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in function(*arguments).items()}

    if "1-dimensional array" in str(error):
        assert our_step(function).with_format(None).to_list() == stock_step(with_lists).with_format(None).to_list()
    else:
        with pytest.raises((type(error), DscacheError)):
            our_step(function)


ONE_ROW = {"text": "a", "n": 0, "x": 0.5, "tags": [1], "meta": {"a": 0, "b": "p"}, "label": 0, "maybe": None}
PLAIN = {"rows": [ONE_ROW] * 2, "more": [ONE_ROW], "edits": [], "stored": False, "share": False}


@settings(max_examples=max(settings.default.max_examples, 150))
@example(step=(False, copy_batch, {"batched": True}), form={"type": "numpy"}, **PLAIN)
@example(step=(False, divide, {}), form={}, **PLAIN)
@example(step=(False, one_value, {"batched": True}), form={}, **PLAIN)
@given(
    rows=st.lists(ROW, min_size=1, max_size=7),
    more=st.lists(ROW, min_size=1, max_size=2),
    step=STEP,
    edits=st.lists(st.sampled_from(sorted(EDITS)), max_size=3),
    form=st.sampled_from(FORMATS),
    stored=st.booleans(),
    share=st.booleans(),
)
def test_results_equal_stock_cold_warm_and_pickled(rows, more, step, edits, form, stored, share):
    is_filter, function, options = step
    assume(function is not overwrite_some or "text" not in options.get("remove_columns", ()))  # Stock drops a late key.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if share:
            patch.setattr(sharing, "SHARE_BYTES", 0)
            patch.setattr(sharing, "SHARE_ROW_BYTES", 0)
        data = Dataset.from_list(rows, features=FEATURES)
        data = on_disk(data, folder) if stored else data
        for edit in [None, *edits]:
            data = EDITS[edit](data, more) if edit else data
            given_ = data.with_format(**form) if form else data
            stock_step = partial(given_.filter if is_filter else given_.map, **options, load_from_cache_file=False)
            our_step = partial(cached_filter if is_filter else cached_map, given_, **options, cache_dir=folder + "/c")
            try:
                stock = stock_step(function)
            except Exception as error:
                assert_fails_too_or_keeps_the_values(our_step, stock_step, function, error)
                continue
            if options.get("drop_last_batch") and len(data) < (options["batch_size"] or 0):
                assert len(our_step(function)) == 0  # Stock returns those rows unprocessed.
                continue
            for warm in (False, True):
                ours = our_step(function)
                assert not warm or last().status == "hit"
                assert_same(ours, stock)
                assert_same(pickle.loads(pickle.dumps(ours)), stock)
            assert ours.with_format(None).to_list() == stock.to_list()  # That makes a deep copy.


DATA = Dataset.from_dict({"n": [1, 2, 3], "text": ["a", "b", "c"]})


@pytest.mark.loads_torch
@pytest.mark.parametrize(
    ("form", "function", "options"),
    [
        ("pandas", lambda frame: frame.assign(m=frame.n * 2), {"batched": True}),
        ("pandas", lambda frame: frame[frame.n != 2], {"batched": True}),
        ("pandas", lambda frame: frame.assign(m=frame.n * 2), {}),
        ("pandas", lambda frame: {"m": frame.n * 2}, {"batched": True}),
        ("arrow", lambda table: table.append_column("m", table["n"]), {"batched": True, "batch_size": 2}),
        ("arrow", lambda table: table.select(["text"]), {}),
        ("arrow", lambda table: {"m": table["n"]}, {}),
        ("torch", lambda row: {"m": row["n"] * 0.5}, {}),
        ("torch", lambda batch: {"m": batch["n"][:, None].repeat(1, 2).bfloat16()}, {"batched": True}),
        ("polars", lambda frame: frame.head(1), {"batched": True}),
        (None, lambda batch: {"n": [float(n) for n in batch["n"]]}, {"batched": True, "try_original_type": False}),
        (None, lambda row: {"d": {"a": 1} if row["n"] > 1 else {"b": "x"}}, {}),
        (None, lambda row: {"d": [{"a": 1}, {"b": "x"}]}, {}),
        (None, lambda row: {"input_ids": [2**40]}, {}),
        (None, lambda row: {"empty": np.zeros(0, np.float32), "scalar": np.int16(3), "pair": (1, 2)}, {}),
        (
            None,
            lambda row: {"text": "yes"},
            {"features": Features(text=ClassLabel(names=["no", "yes"]), n=Value("int8"))},
        ),
        (
            None,
            lambda row: {"g": np.ones((2, 2))},
            {"features": Features(g=Array2D((2, 2), "float32")), "remove_columns": ["n", "text"]},
        ),
        (None, lambda row: {}, {"remove_columns": ["n", "text"]}),
        (
            None,
            lambda row: {"m": 1},
            {"keep_in_memory": True, "desc": "d", "writer_batch_size": 2, "disable_nullable": False},
        ),
    ],
)
def test_formats_and_options_match_stock(form, function, options):
    if form in ("torch", "polars"):
        pytest.importorskip(form)
    data = DATA.with_format(form)
    for _ in range(2):
        assert_same(cached_map(data, function, **options), data.map(function, **options))


def test_a_transform_is_applied_and_carried_over():
    data = DATA.with_transform(lambda batch: {"loud": [text.upper() for text in batch["text"]]})
    assert_same(cached_map(data, lambda row: {"m": row["loud"]}), data.map(lambda row: {"m": row["loud"]}))
    assert cached_filter(data, lambda row: row["loud"] == "B")[:] == {"loud": ["B"]}


def test_a_filter_gets_a_dict():
    kept = cached_filter(DATA, lambda row: isinstance(row, dict) and '"b"' in json.dumps(row))
    assert kept["n"][:] == [2]


def test_a_dataset_dict_is_one_step_and_can_pass_its_split():
    splits = DatasetDict(train=DATA, test=DATA.select([0]), empty=DATA.select([]))
    ours = cached_map(splits, lambda row, split: {"from": split}, with_split=True)
    assert (type(ours), last().rows_computed) == (DatasetDict, 4)
    for name, stock in splits.map(lambda row, split: {"from": split}, with_split=True).items():
        assert_same(ours[name], stock)


NAMES = pd.Series({"row 0": "Ann", "row 2": "Cy"})


def embed_in_place(batch):
    for place in range(len(batch["text"])):
        batch["text"][place] = np.ones(3)
    return batch


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets refuses these values")
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda row: {"name": NAMES.get(row["text"], np.nan)}, {}),
        (lambda batch: {"name": NAMES.reindex(batch["text"])}, {"batched": True}),
        (lambda batch: {"count": pd.Series([1, None, 3], dtype="Int64").tolist()}, {"batched": True}),
        (lambda row: {"text": NAMES.get(row["text"], np.nan)}, {"features": numbers(1).features}),
        (embed_in_place, {"batched": True}),
    ],
)
def test_missing_values_of_pandas_and_arrays_put_in_place_are_as_stock(function, options):
    ours, stock = cached_map(numbers(3), function, **options), numbers(3).map(function, **options)
    assert (ours[:], ours.features) == (stock[:], stock.features)


def test_an_array_feature_keeps_its_shape():
    data = Dataset.from_dict({"x": [[[1.0, 2.0]]]}, Features(x=Array2D((1, 2), "float32")))
    assert cached_map(data.with_format("arrow"), lambda table: table, batched=True).features == data.features
    assert cached_map(data, lambda row: {"x": np.array(row["x"]) / 3}).features["x"] == Array2D((1, 2), "float64")
