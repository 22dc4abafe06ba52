"""`format="parquet"` gives a folder that `load_dataset` opens, and keeps all that a save to Arrow has."""

import datetime
import decimal
import os
import shutil
import sys
import uuid
from pathlib import Path

import datasets
import fsspec
import pyarrow.parquet as pq
import pytest
import yaml
from datasets import Audio, ClassLabel, Dataset, DatasetDict, Features, Image, LargeList, List, Value, Video
from saving import FILES, Killed, columns_of, content_of, dataset_of, put, stamps
from support import last, numbers, run

import dscache
from dscache import DscacheError, save_to_disk
from dscache.tables import buffers, hf


def save(source, path="out", **options):
    return save_to_disk(source, path, format="parquet", **options)


def load(path="out", **options):
    return datasets.load_dataset(path, cache_dir="datasets-cache", **options)


def header(path="out"):
    return yaml.safe_load(Path(path, "README.md").read_text().split("---\n")[1])


def held(path="out"):
    """The columns of each split, read as the card says. It is much quicker than `load`, and loads no torch."""
    splits = header(path)["configs"][0]["data_files"]
    return {it["split"]: pq.read_table([f"{path}/{name}" for name in it["path"]]).to_pydict() for it in splits}


def embedded():
    return [(value["path"], value["bytes"]) for value in held()["train"]["image"]]


def shards():
    return {file: stamp for file, stamp in stamps("out").items() if file.suffix == ".parquet"}


def every_feature():
    file = put("media/a.bin", 0)
    image, moment = Image(decode=False), datetime.datetime(2020, 1, 2, 3, 4, 5)
    columns = {
        "label": (ClassLabel(names=["no", "yes", "1"]), 1),
        "matrix": (datasets.Array2D((2, 2), "float32"), [[1, 2], [3, 4]]),
        "image": (image, file),
        "audio": (Audio(sampling_rate=8000, decode=False), file),
        "video": (Video(decode=False), file),
        "frames": (List(image), [file, None, file]),
        "large": (LargeList(image), [file]),
        "nested": (
            {"boxes": List({"mask": image, "kind": ClassLabel(names=["a"])})},
            {"boxes": [{"mask": file, "kind": 0}]},
        ),
        "pair": (List(Value("int8"), length=2), [1, 2]),
        "seconds": (Value("timestamp[s]"), moment),
        "day": (Value("date64"), moment.date()),
        "price": (Value("decimal128(5, 2)"), decimal.Decimal("1.50")),
        "a.b c": (Value("large_string"), "é"),
        "nothing": (Value("null"), None),
        "words": (datasets.Translation(["de", "en"]), {"de": "a", "en": "b"}),
    }
    if hf.Json:
        columns["json"] = (hf.Json(), {"a": [1, "x"]})
    row = {name: value for name, (_, value) in columns.items()}
    return Features({name: feature for name, (feature, _) in columns.items()}), [row, dict.fromkeys(row), row]


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.loads_torch)])
def test_load_dataset_gives_every_kind_of_feature_as_the_arrow_save_does(streaming):
    features, rows = every_feature()
    for source, appends in ((rows, False), (rows[1:], True)):  # The append reads a shard back, to merge with it.
        expected = save_to_disk(source, "arrow", features=features, append=appends)
        assert save(source, features=features, append=appends) is None
    loaded = load(split="train", streaming=streaming)
    assert (loaded.features, list(loaded.features)) == (features, list(features))
    assert repr(next(loaded.with_format("arrow").iter(9)).to_pylist()) == repr(expected.data.to_pylist())


def test_a_shard_of_every_kind_of_feature_is_copied_as_it_was(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_ROWS", 2)
    features, rows = every_feature()
    save(rows, features=features)
    save(rows[:2] + rows[1:], features=features)
    save(rows[:2] + rows[1:], features=features)
    assert last().status == "hit"
    save(rows[:2] + rows[1:], "anew", features=features)
    assert repr(held()) == repr(held("anew"))  # A missing array reads as NaN in some versions.


def test_load_dataset_keeps_splits_and_order_and_never_serves_old_rows():
    for start in (0, 100):
        source = DatasetDict({"z": numbers(30, start), "train": numbers(5), "2024.true": numbers(2), "día": numbers(1)})
        save(source, max_shard_size=200)
        loaded = load()
        assert (list(loaded), columns_of(loaded)) == (list(source), columns_of(source))


def test_inserting_one_of_300_photos_rewrites_at_most_three_shards_of_thirty():
    paths = [put(f"photos/{number:03}.jpg", number, 2000) for number in range(300)]
    save(dataset_of(paths), max_shard_size=21_000)
    assert len(shards()) == 30
    for place in (155, 0, 302):
        before = shards()
        paths.insert(place, put(f"photos/new-{place}.jpg", -place, 2000))
        save(dataset_of(paths), max_shard_size=21_000)
        assert len(shards().items() - before.items()) <= 3
        assert embedded() == content_of(paths)
    before = stamps("out")
    save(dataset_of(paths), max_shard_size=21_000)
    assert (last().status, stamps("out")) == ("hit", before)


def test_row_groups_are_small_for_media_and_never_tiny_or_empty(monkeypatch):
    def groups():
        (metadata,) = map(pq.read_metadata, shards())
        return [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]

    save(dataset_of([put("a.jpg", 0, 10)] * 250))
    assert groups() == [100, 100, 50]
    save(dataset_of([put("a.jpg", 0, 3_000_000)] * 6))
    assert groups() == [2, 2, 2]
    monkeypatch.setattr(buffers, "MOST_ROWS", 1)
    rows = [{"image": path} for path in ("gone.jpg", put("a.jpg", 0), "gone.jpg", "a.jpg", "a.jpg")]
    for last_row in ("a.jpg", put("b.jpg", 1)):
        save([*rows, {"image": last_row}], features=FILES, on_error="skip", num_shards=1)
        assert (groups(), embedded()) == ([4], content_of(["a.jpg"] * 3 + [last_row]))


def test_nothing_in_the_folder_holds_a_local_path_or_a_secret(tmp_path):
    url = f"memory://{uuid.uuid4().hex}/c.jpg?signature=hunter2/hunter2"
    fsspec.filesystem("memory").pipe_file(url, b"c")
    values = [
        (None, put(tmp_path / "a.jpg", 0)),
        (b"b", f"{tmp_path}/b.jpg"),
        (None, url),
        (b"d", "C:\\hunter2\\d?.jpg"),
    ]
    data = Dataset.from_dict({"image": [{"bytes": content, "path": path} for content, path in values]})
    data = data.cast_column("image", FILES["image"])
    data.info.download_checksums = {f"{tmp_path}/hunter2": {"num_bytes": 1}}
    for status in ("miss", "hit"):
        save(data)
        assert last().status == status
    assert [name for name, _ in embedded()] == ["a.jpg", "b.jpg", "c.jpg", "d?.jpg"]
    stored = b"".join(file.read_bytes() for file in stamps("out"))
    assert (b"hunter2" in stored, tmp_path.name.encode() in stored) == (False, False)


def test_a_generator_resumes_and_its_types_widen(monkeypatch):
    def rows(stop):
        for n in range(100):
            if n == stop:
                raise KeyboardInterrupt
            yield {"n": n if n < 90 else n + 0.5}

    monkeypatch.setattr(buffers, "MOST_ROWS", 10)
    save(numbers(3))
    with pytest.raises(KeyboardInterrupt):
        save(rows(75), max_shard_size=160)
    assert held() == {"train": numbers(3)[:]}
    save(rows(None), max_shard_size=160)
    assert (last().reason, held()) == ("the last save stopped early", {"train": {"n": [it["n"] for it in rows(None)]}})
    save(rows(None), max_shard_size=160)
    assert (last().status, sorted(os.listdir("out"))) == ("hit", [".dscache-shards.json", "README.md", "data"])


@pytest.mark.once
def test_a_stop_at_any_change_of_a_name_leaves_the_old_or_the_new_dataset_and_an_append_counts_once(monkeypatch):
    def mortal(function):
        def wrapper(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise Killed
            return function(*arguments, **options)

        return wrapper

    def splits(count, start=0):
        return DatasetDict(train=numbers(count, start), test=numbers(count, start))

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("dscache.store.locks.exclusive", lambda *_: open(os.devnull))  # noqa: SIM115
    save(splits(2), "old")
    for steps in range(99):
        path, left = shutil.copytree("old", f"out{steps}"), [steps]
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "replace", mortal(os.replace))
                save(splits(1, 2), path, append=True)
            break
        except Killed:
            assert held(path) in (columns_of(splits(2)), columns_of(splits(3)))
        save(splits(1, 2), path, append=True)
        assert (held(path), len(stamps(path))) == (columns_of(splits(3)), 4 + 2)
    assert 5 < steps < 98


def test_a_folder_switches_formats_and_keeps_what_the_user_wrote():
    mine = "---\nlicense: mit  # Ask first.\ntags: [a, b]\n---\n# Numbers\r\n\n---\nÉtude\n".encode()
    os.mkdir("out")
    put("out/data/mine.parquet", 0)
    Path("out/README.md").write_bytes(mine)
    DatasetDict(data=numbers(2), test=numbers(2)).save_to_disk("out")
    save(numbers(3))
    assert (last().reason, columns_of(load()), len(stamps("out"))) == (
        "the format changed",
        {"train": numbers(3)[:]},
        4,
    )
    card = Path("out/README.md").read_bytes()
    assert (card.startswith(mine[:40]), card.endswith(mine[-25:])) == (True, True)
    with pytest.raises(DscacheError, match='pass format="parquet"'):
        save_to_disk(numbers(1), "out", append=True)
    assert save_to_disk(numbers(4), "out")[:] == numbers(4)[:]
    assert (Path("out/README.md").read_bytes(), len(stamps("out"))) == (mine, 2 + 3)


def test_a_card_that_the_user_replaced_or_gave_another_config_loses_no_rows():
    save(numbers(2))
    Path("out/README.md").write_text("# Mine\n")
    save(numbers(1, 2), append=True)
    assert held()["train"] == pq.read_table("out/data").to_pydict() == numbers(3)[:]
    card = Path("out/README.md")
    card.write_text(
        card.read_text().replace("default", "v1").replace("dataset_info:", "dataset_info:\n  config_name: v1")
    )
    save(numbers(1, 9))
    assert (columns_of(load()), columns_of(load(name="v1"))) == ({"train": numbers(1, 9)[:]}, {"train": numbers(3)[:]})


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 9)])
def test_a_lost_record_stops_an_append_but_no_save(damage):
    save(numbers(2))
    damage("out/.dscache-shards.json")
    with pytest.raises(DscacheError, match="unclear which rows"):
        save(numbers(1), append=True)
    save(numbers(3))
    assert (last().reason, held(), len(shards())) == ("the folder was damaged", {"train": numbers(3)[:]}, 1)


def test_an_empty_split_does_not_keep_the_others_from_loading():
    for _ in range(2):
        save(DatasetDict(train=numbers(2), test=numbers(2).select([])))
    assert (last().status, "leaves it out" in last().notes[0], list(load())) == ("hit", True, ["train"])
    save(numbers(2).select([]))
    assert (held(), "streaming=True" in last().notes[0]) == ({"train": {"n": [], "text": []}}, True)


@pytest.mark.parametrize(
    ("source", "card", "message"),
    [
        ({"dev-clean": numbers(1)}, "", "split named 'dev-clean'"),
        ({"all": numbers(1)}, "", "split named 'all'"),
        ({"a": numbers(1), "b": numbers(1).remove_columns("n")}, "", "'n' is .* in 'a' and missing in 'b'"),
        ({"a": [{"n": 1}], "b": [{"n": "x"}]}, "", "the same features"),
        ([{"n": {}}], "", "cannot hold the column 'n'"),
        (numbers(1), "---\na: [\n---\n", "no valid YAML"),
        (numbers(1), "---\nconfigs:\n- {config_name: en, default: true}\n---\n", "the config 'en'"),
    ],
)
def test_what_load_dataset_could_not_open_is_refused(source, card, message):
    os.mkdir("out")
    Path("out/README.md").write_text(card)
    with pytest.raises(DscacheError, match=message):
        save(source, features={"n": {}} if isinstance(source, list) else None)
    assert Path("out/README.md").read_text() == card


def test_a_path_that_ends_in_parquet_needs_a_format():
    with pytest.raises(DscacheError, match='format="parquet"'):
        save_to_disk(numbers(1), "rows.parquet")
    with pytest.raises(DscacheError, match="'arrow' or 'parquet', not 'csv'"):
        save_to_disk(numbers(1), "out", format="csv")
    assert not os.listdir()
    dscache.enable()
    try:
        numbers(1).save_to_disk("rows.parquet")
    finally:
        dscache.disable()
    assert (len(save_to_disk(numbers(2), "rows.parquet")), "despite its name" in last().notes[0]) == (2, True)
    save(numbers(3), "rows.parquet")
    assert columns_of(load("rows.parquet")) == {"train": numbers(3)[:]}


PHOTOS = """
    import os, sys, datasets, dscache
    from support import Peak

    paths = [f"{number}.jpg" for number in range(300)]
    for path in paths:
        with open(path, "wb") as file:
            file.write(os.urandom(int(sys.argv[1])))
    data = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image(decode=False))
    with Peak() as peak:
        dscache.save_to_disk(data, "out", format="parquet", max_shard_size="5GB")
    print(peak.bytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads anonymous memory from /proc")
def test_memory_is_flat_at_ten_times_the_bytes(tmp_path):
    small, large = (int(run(tmp_path, PHOTOS, size)[0]) for size in (300_000, 3_000_000))
    assert large < small + 50_000_000, (small, large)
