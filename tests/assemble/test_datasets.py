"""A result is an ordinary dataset, however its columns lie."""

import pickle

import pyarrow as pa
import pytest
from datasets import Array2D, Dataset, Features, concatenate_datasets, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st
from support import called, calls, numbers, on_disk, tiny_windows

from dscache import cached_filter, cached_map
from dscache.assemble import sharing
from dscache.fs import contents
from dscache.tables import hf


def measure(row):
    return {"size": len(row["text"])}


@pytest.mark.parametrize("rows", [None, range(2), range(0)])
def test_select_columns_keeps_its_order_through_a_pickle_and_a_concatenation(rows, tmp_path):
    result = cached_map(on_disk(numbers(3), tmp_path), measure).remove_columns("n")
    chosen = (result if rows is None else result.select(rows)).select_columns(["size", "text"])
    assert b"dscache.tables" not in pickle.dumps(chosen)
    for found in (pickle.loads(pickle.dumps(chosen)), concatenate_datasets([chosen, chosen])):
        assert found.column_names == ["size", "text"] and found.to_list()[: len(chosen)] == chosen.to_list()


def test_stock_clean_up_and_saving_know_that_a_result_needs_its_input(tmp_path):
    numbers(3).save_to_disk(tmp_path / "data")
    data = load_from_disk(tmp_path / "data").map(lambda row: {"twice": 2 * row["n"]})
    result = cached_map(data, measure)
    assert data.cache_files[0] not in result.cache_files and result.cleanup_cache_files() == 0
    with pytest.raises(PermissionError):
        result.save_to_disk(tmp_path / "data")


@pytest.mark.parametrize("kind", [pa.string_view(), pa.list_(pa.string_view()), pa.struct({"a": pa.string_view()})])
def test_string_views_pass_a_shuffle_and_a_filter(kind):
    pytest.importorskip("datasets", minversion="4.2")  # Earlier ones have no such feature.
    wrap = (lambda text: [text]) if pa.types.is_list(kind) else (lambda text: {"a": text}) if kind.num_fields else str
    data = Dataset(pa.table({"text": pa.array([wrap("x" * 5 * n) for n in range(6)], kind), "n": range(6)}))
    mixed = data.shuffle(seed=1)
    assert cached_filter(data, lambda row: row["n"] % 2).to_list() == data.to_list()[1::2]
    assert cached_map(mixed, measure).to_list() == [{**row, **measure(row)} for row in mixed]


def test_a_result_has_the_schema_that_datasets_would_give_it_and_features_of_its_own():
    data = numbers(3).class_encode_column("text")
    one, other = (cached_map(data, lambda row: {"list": [row["n"]]}) for _ in range(2))
    assert one.data.schema.equals(Dataset(one.data.table, info=one.info).data.schema, check_metadata=True)
    assert (
        one.features["text"] == other.features["text"] and one.info.features["text"] is not other.info.features["text"]
    )


def test_arrays_that_lie_in_several_chunks_keep_their_type(tmp_path):
    features = Features({"grid": Array2D((1, 2), "int32")})
    data = concatenate_datasets([on_disk(Dataset.from_dict({"grid": [[[1, 2]]] * 2}, features), tmp_path)] * 3)
    for view in (data, data.with_format("numpy"), data.select([5, 0, 3])):
        result = cached_map(view, lambda row: {"last": int(row["grid"][0][1])})
        assert result.features["grid"] == features["grid"] and result.to_list()[0] == {"grid": [[1, 2]], "last": 2}


def test_a_chain_of_steps_piles_up_nothing(tmp_path):
    data, sizes = on_disk(numbers(40), tmp_path), []
    for step in range(8):
        data = cached_map(data.select(range(1, len(data))), lambda row: {"n": row["n"] + 1})
        data = data.rename_column("text", "words").rename_column("words", "text") if step % 2 else data
        sizes.append(max(len(block.replays) for band in hf.blocks_of(data) for block in band))
    assert sizes[-2:] == sizes[2:4]
    assert pickle.loads(pickle.dumps(data))[0] == {"n": 16, "text": "row 8"}


def test_many_small_appends_leave_a_hit_few_files_to_open(tmp_path):
    data = on_disk(numbers(40), tmp_path)
    for appends in range(1, 18):
        result = cached_map(data.select(range(2 * appends)), measure)
    assert len(set(hf.files_of(result))) == 1 + 3  # The input, two eights and one more.
    assert result["size"][:] == [len(text) for text in data["text"][:34]]


VALUES = st.lists(st.sampled_from([None, [], [1], [2.5]]), min_size=1, max_size=12)


@pytest.mark.once
@settings(max_examples=8)
@given(VALUES, st.data())
def test_windows_make_no_difference_to_a_result(tmp_path_factory, values, data):
    def look_up(row):
        return {"value": values[row["n"]], **({"text": "odd"} if row["n"] % 3 == 1 else {})}

    folder = tmp_path_factory.mktemp("windows")
    source = on_disk(numbers(len(values)).add_column("wide", ["x" * 200] * len(values)), folder)
    rows = data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=15))
    found = []
    for name in ("whole", "windows"):
        with pytest.MonkeyPatch.context() as patch:
            if name == "windows":
                tiny_windows(patch)
                patch.setattr(sharing, "SHARE_BYTES", 0)
                patch.setattr(sharing, "SHARE_ROW_BYTES", 0)
            both = [cached_map(view, look_up, cache_dir=folder / name) for view in (source, source.select(rows))]
            found.append([(result.features, result.to_list()) for result in both])
    assert found[0] == found[1]
    assert [row["value"] for row in found[1][1][1]] == [values[row] for row in rows]


def test_a_small_file_that_a_power_cut_emptied_is_made_again_without_a_call(tmp_path, cache, monkeypatch):
    def step():
        return cached_filter(data, lambda row: called() or row["n"] % 2)["n"][:]

    data = on_disk(numbers(6), tmp_path)
    step(), calls()
    (indices,) = cache.glob("recipes/*/results/*.arrow")
    status, stamp = indices.stat(), contents.stamp
    indices.write_bytes(bytes(status.st_size))
    zeroed = stamp(indices.stat())  # After a power cut it would still have its old one.
    monkeypatch.setattr(contents, "stamp", lambda found: stamp(status if stamp(found) == zeroed else found))
    contents._recent.clear()
    assert (step(), calls()) == ([1, 3, 5], 0)


@pytest.mark.parametrize(("heavy_rows", "is_shared"), [((0, 1), True), ((198, 199), True), ((100,), False)])
def test_columns_are_shared_by_their_weight_wherever_it_lies(heavy_rows, is_shared, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "SHARE_BYTES", 150_000)
    data = Dataset.from_dict({"text": ["x" * (100_000 if row in heavy_rows else 1) for row in range(201)]})
    some = on_disk(data, tmp_path).select([1, 0, *range(2, 200)])
    result = cached_map(some, measure)
    assert (hf.indices_of(result) is not None) == is_shared
    assert result["size"][:] == list(map(len, some["text"]))
