from pathlib import Path

import datasets
import pytest
from datasets import Dataset, Features, Image, IterableDataset, Value, load_from_disk
from saving import put
from support import last, picture

from dscache import DscacheError, save_to_disk

needs_json = pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no Json feature")
MIXED = [
    {"content": "42", "arguments": {"tolerance": 1e-12, "third": 0.1 + 0.2}},
    {"content": [{"type": "text", "text": "hi"}], "arguments": {"city": "Oslo"}},
    {"content": "null", "arguments": {"city": "Lima"}},
]


@pytest.mark.loads_torch
@needs_json
def test_json_values_stay_what_they_are():
    first = save_to_disk(MIXED, "first")
    stored = first.data.to_pylist()
    assert save_to_disk(first.to_iterable_dataset(), "streamed").data.to_pylist() == stored
    assert save_to_disk(MIXED, "declared", features=first.features).data.to_pylist() == stored
    assert save_to_disk(MIXED[:1], "first", append=True).data.to_pylist() == [*stored, stored[0]]
    assert list(save_to_disk(first.to_iterable_dataset().filter(bool), "filtered")["content"]) == list(first["content"])


@pytest.mark.loads_torch
@needs_json
def test_a_plain_column_can_be_appended_to_json():
    save_to_disk([{"x": "a"}, {"x": [1]}], "out")
    assert save_to_disk(Dataset.from_dict({"x": ["42"]}), "out", append=True)["x"][:] == ["a", [1], "42"]


@pytest.mark.loads_torch
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("step", [lambda stream: stream, lambda stream: stream.map(dict)], ids=["plain", "mapped"])
def test_a_stream_is_saved_from_its_epoch(step, on_error):
    data = Dataset.from_dict({"n": range(40), "image": [picture("a.png")] * 40}).cast_column("image", Image())
    stream = step(data.to_iterable_dataset(4).shuffle(seed=0, buffer_size=5))
    first = [row["n"] for row in stream]
    stream.set_epoch(3)
    assert save_to_disk(stream, "out", on_error=on_error)["n"][:] == [row["n"] for row in stream] != first


@pytest.mark.loads_torch
def test_a_stream_is_saved_from_the_state_that_it_loaded():
    stream = Dataset.from_dict({"n": range(9)}).to_iterable_dataset(3)
    rows = iter(stream)
    assert [next(rows)["n"] for _ in range(4)] == [0, 1, 2, 3]
    stream.load_state_dict(stream.state_dict())
    assert save_to_disk(stream, "out")["n"][:] == [4, 5, 6, 7, 8]


def widths(batch):
    return {"width": [image.width for image in batch["image"]]}


STEPS = {
    "map": lambda stream: stream.map(lambda row: {"width": row["image"].width}),
    "batched map": lambda stream: stream.map(widths, batched=True, batch_size=3),
    "filter": lambda stream: stream.filter(lambda row: row["image"].width),
    "both, shuffled": lambda stream: stream.filter(bool).map(dict).shuffle(seed=1, buffer_size=2),
}


@pytest.mark.loads_torch
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("origin", ["arrow", "generator"])
def test_a_file_that_a_stream_cannot_decode_for_its_own_step_is_skipped(step, origin):
    paths = [picture("0.png"), put("junk.png", 0), picture("2.png"), "gone.png", picture("4.png")]
    rows, features = (
        [{"n": n, "image": path} for n, path in enumerate(paths)],
        Features(n=Value("int64"), image=Image()),
    )
    if origin == "arrow":
        stream = Dataset.from_list(rows, features).to_iterable_dataset()
    else:
        stream = IterableDataset.from_generator(lambda: iter(rows), features)
    saved = save_to_disk(STEPS[step](stream), "out", on_error="skip")
    assert sorted(saved["n"]) == [0, 2, 4]
    assert [(failure.row, paths[failure.row] in failure.error) for failure in last().failures] == [(1, True), (3, True)]
    assert {value["bytes"] for value in saved.data["image"].to_pylist()} == {Path("0.png").read_bytes()}


@pytest.mark.loads_torch
def test_a_fault_of_the_function_or_of_every_file_is_not_skipped():
    stream = Dataset.from_dict({"image": [picture("a.png")]}).cast_column("image", Image()).to_iterable_dataset()
    save_to_disk(stream, "out")
    with pytest.raises(ZeroDivisionError) as caught:
        save_to_disk(stream.map(lambda row: 1 / 0).filter(bool), "out", on_error="skip")
    assert "cached_map" in caught.value.__notes__[0]
    put("a.png", 0)
    with pytest.raises(DscacheError, match="Every row failed"):
        save_to_disk(stream.map(dict), "out", on_error="skip")
    assert len(load_from_disk("out")) == 1
