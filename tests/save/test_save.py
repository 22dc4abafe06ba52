import io
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from datasets import (
    Array2D,
    Audio,
    ClassLabel,
    Dataset,
    DatasetDict,
    Features,
    Image,
    IterableDatasetDict,
    List,
    Value,
    Video,
    load_from_disk,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pil
from saving import FILES, put, shards, stamps
from support import finish, last, numbers, on_disk, picture, run, start

from dscache import DscacheError, save_to_disk, scope
from dscache.errors import CacheMiss, DryRunStop
from dscache.tables import buffers

LEAVES = [
    (Value("int32"), st.integers(-5, 5)),
    (Value("string"), st.text("aé ", max_size=4)),
    (Value("float64"), st.floats(allow_nan=False)),
    (ClassLabel(names=["a", "b"]), st.integers(0, 1)),
    (Image(decode=False), st.binary(min_size=1, max_size=40).map(lambda content: {"bytes": content, "path": None})),
    (
        Image(decode=False),
        st.binary(max_size=40).map(lambda content: {"bytes": None, "path": content.hex() + " é.bin"}),
    ),
]


def nullable(pair):
    return pair[0], st.none() | pair[1]


def nested(inner):
    lists = inner.map(lambda pair: (List(pair[0]), st.lists(pair[1], max_size=3)))
    structs = st.tuples(inner, inner).map(
        lambda two: ({"p": two[0][0], "q": two[1][0]}, st.fixed_dictionaries({"p": two[0][1], "q": two[1][1]}))
    )
    return (lists | structs).map(nullable)


def embedded(value):
    """Creates each file that a value names, and returns the value as it should load."""
    if isinstance(value, list):
        return list(map(embedded, value))
    if isinstance(value, dict) and value.get("path"):
        content = bytes.fromhex(value["path"].split(" ")[0])
        Path(value["path"]).write_bytes(content)
        return {"bytes": content, "path": value["path"]}
    return {name: embedded(item) for name, item in value.items()} if isinstance(value, dict) else value


@given(
    st.data(),
    st.recursive(st.sampled_from(LEAVES).map(nullable), nested, max_leaves=4),
    st.sampled_from([1, 100, 10**6]),
)
def test_what_was_saved_is_what_loads(data, column, limit):
    features, values = Features(x=column[0]), data.draw(st.lists(column[1], max_size=8))
    order = (
        data.draw(
            st.lists(st.sampled_from(range(len(values))), max_size=8) | st.just(range(len(values) // 2, len(values)))
        )
        if values
        else []
    )
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        expected = [{"x": embedded(values[index])} for index in order]
        source = Dataset(pa.table({"x": values}, schema=features.arrow_schema))
        for rows in (source.select(order), [{"x": values[index]} for index in order]):
            save_to_disk(rows, "out", features=features, max_shard_size=limit)
            loaded = load_from_disk("out")
            assert (loaded.features, loaded.data.to_pylist()) == (features, expected)


def test_rows_may_hold_paths_bytes_images_arrays_and_audio_samples():
    pixels, samples = np.zeros((5, 6, 3), np.uint8), np.linspace(-1, 1, 80, dtype=np.float32)
    picture("写真 é.png")
    images = ["写真 é.png", Path("写真 é.png"), Path("写真 é.png").read_bytes(), Pil.fromarray(pixels), pixels]
    rows = [
        {"image": image, "audio": {"array": samples, "sampling_rate": 8000}, "clip": "写真 é.png", "grid": np.eye(2)}
        for image in images
    ]
    features = Features(
        image=Image(), audio=Audio(decode=False), clip=Video(decode=False), grid=Array2D((2, 2), "float32")
    )
    save_to_disk(rows, "out", features=features)
    assert save_to_disk(rows, "out", features=features) and last().status == "hit"
    os.remove("写真 é.png")
    saved = load_from_disk("out")
    assert [row["image"].size for row in saved] == [(16, 16)] * 3 + [(6, 5)] * 2
    assert (soundfile.read(io.BytesIO(saved[0]["audio"]["bytes"]), dtype="float32")[0] == samples).all()
    assert (saved[0]["clip"]["bytes"], saved[0]["grid"]) == (images[2], [[1, 0], [0, 1]])


@pytest.mark.loads_torch
def test_tensors_are_saved():
    torch = pytest.importorskip("torch")
    row = {"image": torch.zeros(3, 5, 6, dtype=torch.uint8), "z": torch.ones(2)}
    saved = save_to_disk([row], "out", features=Features(image=Image(), z=List(Value("float32"))))
    assert (saved[0]["image"].size, saved[0]["z"]) == ((6, 5), [1, 1])


@pytest.mark.loads_torch
def test_an_iterable_dataset_keeps_the_bytes_of_its_images():
    data = Dataset.from_dict({"image": [picture("a.jpg")]}, features=Features(image=Image()))
    saved = save_to_disk(IterableDatasetDict(train=data.to_iterable_dataset()), "out")["train"]
    assert (saved.features, saved.data["image"][0]["bytes"].as_py()) == (data.features, Path("a.jpg").read_bytes())


@pytest.mark.forks
def test_format_split_shard_counts_and_empty_splits_survive():
    source = DatasetDict(train=numbers(10).with_format("numpy", columns=["n"]), none=numbers(3).select([]))
    save_to_disk(source, "out", num_shards={"train": 3}, num_proc=2)
    loaded = load_from_disk("out")
    assert (loaded["train"].format, len(shards("out/train"))) == (source["train"].format, 3)
    assert (len(loaded["none"]), loaded["none"].features) == (0, source["none"].features)
    assert len(save_to_disk([], "nothing")) == 0


@pytest.mark.loads_torch
def test_types_of_a_stream_widen_across_shards(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_ROWS", 2)
    rows = [{"x": None}, {"x": None}, {"x": 1}, {"x": 2}, {"x": 0.5, "late": "y"}]
    for status in ("miss", "hit"):
        assert save_to_disk(iter(rows), "out")[:] == {"x": [None, None, 1, 2, 0.5], "late": [None] * 4 + ["y"]}
        assert last().status == status
    assert save_to_disk(iter(rows[:4]), "out").features == Features(x=Value("int64"))


def test_the_same_source_is_a_hit_and_an_edited_file_is_not(tmp_path):
    data = on_disk(Dataset.from_dict({"image": [picture(f"{n}.bmp", n) for n in range(20)]}), tmp_path).cast_column(
        "image", Image()
    )
    save_to_disk(data, "out", max_shard_size=4000)
    before = shards()
    save_to_disk(data, "out", max_shard_size=4000)
    assert (last().status, shards(), len(before)) == ("hit", before, 5)
    picture("7.bmp", 99)
    assert (
        save_to_disk(data, "out", max_shard_size=4000).data["image"][7]["bytes"].as_py() == Path("7.bmp").read_bytes()
    )
    assert (last().status, len(before - shards())) == ("partial", 1)


@pytest.mark.loads_torch
def test_an_interrupted_stream_keeps_its_finished_shards_and_the_old_dataset(monkeypatch):
    def rows(stop):
        for n in range(100):
            if n == stop:
                raise KeyboardInterrupt
            yield {"n": n}

    monkeypatch.setattr(buffers, "MOST_ROWS", 10)
    save_to_disk(numbers(3), "out")
    old = shards()
    with pytest.raises(KeyboardInterrupt):
        save_to_disk(rows(75), "out", max_shard_size=160)
    finished = shards() - old
    assert (len(load_from_disk("out")), len(finished)) == (3, 3)
    assert save_to_disk(rows(None), "out", max_shard_size=160)["n"][:] == list(range(100))
    assert finished < shards()
    assert not [name for name in os.listdir("out") if name.startswith(".")]


@pytest.mark.parametrize("feature", [Image(), Audio(decode=False)], ids=["image", "audio"])
@pytest.mark.parametrize(
    ("bad", "message"), [("gone.bin", "cannot be read"), ("junk.bin", "does not decode"), ("huge.bin", "2 GiB")]
)
def test_a_bad_file_is_an_error_with_its_row_and_path_or_is_skipped(bad, message, feature):
    Path("junk.bin").write_bytes(b"junk" * 20)
    with open("huge.bin", "wb") as file:
        file.truncate(2**31 if bad == "huge.bin" else 0)
    soundfile.write("good.wav", np.zeros(8), 8000)
    good = picture("good.png") if isinstance(feature, Image) else "good.wav"
    data = Dataset.from_dict({"x": [good, bad, good]}).cast_column("x", feature)
    with pytest.raises(DscacheError, match=f"row 1: .*{bad}") as caught:
        save_to_disk(data, "out", check_media=True)
    assert message in str(caught.value)
    for _ in range(2):
        assert len(save_to_disk(data, "out", check_media=True, on_error="skip")) == 2
        assert [(failure.row, bad in failure.error) for failure in last().failures] == [(1, True)]


@pytest.mark.loads_torch
@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (3, {}, "iterable of rows"),
        ({"n": [1, 2]}, {}, "from_dict"),
        ([1], {}, "Row 0 is a int"),
        (iter([]), {"num_shards": 2}, "needs a source with a length"),
        (DatasetDict(), {}, "no splits"),
        ({"train": []}, {"num_shards": {"trian": 2}}, "Did you mean 'train'"),
        ([], {"max_shard_size": "big"}, "not a size"),
        ([], {"max_failures": -1}, "max_failures must be"),
        ([], {"storage_options": "key"}, "must be a dict"),
        ([{"x": object()}], {}, "'x' cannot be stored"),
    ],
)
def test_bad_input_is_a_clear_error(source, options, message):
    with pytest.raises(DscacheError, match=message):
        save_to_disk(source, "out", **options)


LARGE = """
    import os, random, sys, datasets, dscache
    from support import Peak

    kind, small, large = sys.argv[1], int(sys.argv[2]), eval(sys.argv[3])
    sizes = [2000] * small + large
    if kind == "audio":
        random.Random(0).shuffle(sizes)
    paths = [f"{n}.bin" for n in range(len(sizes))]
    for path, size in zip(paths, sizes):
        with open(path, "wb") as file:
            file.write(os.urandom(2000))
            file.truncate(size)
    feature = datasets.Audio(decode=False) if kind == "audio" else datasets.Image(decode=False)
    rows = [[path] for path in paths]
    if kind == "list":
        rows = [paths[n : n + 2] for n in range(0, len(paths), 2)]
    data = datasets.Dataset.from_dict({"x": rows if kind == "list" else paths})
    data = data.cast_column("x", datasets.List(feature) if kind == "list" else feature)
    with Peak() as peak:
        dscache.save_to_disk(data, "out", max_shard_size="5GB")
    for row, its_paths in zip(datasets.load_from_disk("out"), rows, strict=True):
        for value, path in zip(row["x"] if kind == "list" else [row["x"]], its_paths, strict=True):
            assert value["bytes"] == open(path, "rb").read()
    print(peak.bytes)
"""


@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="reads anonymous memory from /proc")
@pytest.mark.parametrize(
    ("kind", "large", "largest_row"),
    [
        pytest.param("image", [100_000_000] * 23, 100_000_000, marks=pytest.mark.slow),
        ("list", [10_000_000] * 60, 20_000_000),
        ("audio", [200_000, 2_000_000, 20_000_000] * 5 + [200_000_000] * 2, 200_000_000),
    ],
    ids=["images past 2 GiB", "lists of images", "uneven audio"],
)
@pytest.mark.thorough
def test_small_files_and_large_ones_save_in_bounded_memory(kind, large, largest_row, tmp_path):
    extra = int(run(tmp_path, LARGE, kind, 1000, large)[0])
    shutil.rmtree(tmp_path / "out")
    assert extra < 256 * 2**20 + 3 * largest_row


def test_saves_to_one_folder_take_turns_whatever_their_caches(tmp_path):
    code = """
        import sys, time, dscache

        def rows():
            for n in range(20):
                time.sleep(0.05)
                yield {"who": sys.argv[1] * 100}

        print(set(dscache.save_to_disk(rows(), "data/out", max_shard_size=100)["who"]) == {sys.argv[1] * 100})
    """
    savers = [start(tmp_path, code, who, env={"DSCACHE_DIR": str(tmp_path / who)}) for who in "abc"]
    assert [finish(saver)[0] for saver in savers] == ["True\n"] * 3
    assert os.listdir("data") == ["out"]


def test_a_used_up_iterator_or_files_that_are_all_gone_do_not_cost_the_saved_rows():
    rows, features = [{"image": picture("a.png")}], Features(image=Image())
    save_to_disk(once := iter(rows), "out", features=features)
    os.remove("a.png")
    for source, message in ((once, "used up"), (rows, "Every row failed")):
        with pytest.raises(DscacheError, match=message):
            save_to_disk(source, "out", features=features, on_error="skip")
    assert len(load_from_disk("out")) == 1
    assert len(save_to_disk([], "out")) == 0


@pytest.mark.parametrize("append", [False, True])
def test_a_save_in_which_every_row_of_a_split_fails_is_an_error_also_the_first_time(append):
    source = {"train": [{"image": put("a.png", 0)}], "test": [{"image": "gone.png"}]}
    with pytest.raises(DscacheError, match=r"Every row failed \(row 0 of test"):
        save_to_disk(source, "out", features=FILES, on_error="skip", append=append)
    assert not os.path.exists("out/dataset_dict.json")


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(("too_few", "enough"), [(1, 2), (0.1, 0.2)])
def test_too_many_failures_stop_a_save_and_keep_the_saved_rows(too_few, enough, kind):
    rows = [{"image": put(f"{n}.png", n)} for n in range(10)]
    save_to_disk(rows, "out", features=FILES)
    os.remove("2.png")
    os.remove("7.png")
    with pytest.raises(DscacheError, match=f"2 rows failed.*max_failures={too_few}"):
        save_to_disk(kind(rows), "out", features=FILES, on_error="skip", max_failures=too_few)
    assert len(load_from_disk("out")) == 10
    assert len(save_to_disk(kind(rows), "out", features=FILES, on_error="skip", max_failures=enough)) == 8
    assert [failure.path for failure in last().failures] == ["2.png", "7.png"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_among_the_files_is_an_error_and_no_hang():
    save_to_disk(rows := [{"image": put("a.png", 0)}], "out", features=FILES)
    os.remove("a.png")
    os.mkfifo("a.png")
    with pytest.raises(DscacheError, match="not a file"):
        save_to_disk(rows, "out", features=FILES)


@pytest.mark.parametrize("rows", [range(40), range(1, 40), range(10, 40), range(41)], ids=str)
@pytest.mark.parametrize(("mode", "stop"), [("dry-run", DryRunStop), ("cached-only", CacheMiss)])
def test_a_cell_that_may_not_write_changes_no_shard(mode, stop, rows, monkeypatch):
    save_to_disk([{"n": n} for n in range(40)], "out", max_shard_size=80)
    before = stamps("out")
    monkeypatch.setattr(scope, "cell", scope.Cell({"mode": mode}))
    with nullcontext() if rows == range(40) else pytest.raises(stop):
        save_to_disk([{"n": n} for n in rows], "out", max_shard_size=80)
    assert stamps("out") == before
