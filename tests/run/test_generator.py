import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets import Audio, ClassLabel, Dataset, DatasetInfo, Features, Image, List, Value
from PIL import Image as Pil
from support import called, calls, last, picture, run, tags

from dscache import DscacheError, from_generator, save_to_disk


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        Path(f"{name}.txt").write_text(f"{name}1\n{name}2\n")


def lines(files, suffix=""):
    for file in files:
        called(file)
        yield from ({"text": line + suffix} for line in Path(file).read_text().split())


def texts(files, **options):
    return from_generator(lines, gen_kwargs={"files": [f"{name}.txt" for name in files], "suffix": "!"}, **options)[
        "text"
    ][:]


@pytest.mark.forks
@pytest.mark.parametrize("num_proc", [None, 2])
def test_one_more_or_one_edited_file_costs_one_part(num_proc):
    assert texts("ab", num_proc=num_proc) == ["a1!", "a2!", "b1!", "b2!"]
    tags()
    assert (texts("cab")[:3], tags(), last().rows_reused) == (["c1!", "c2!", "a1!"], ["c.txt"], 4)
    Path("a.txt").write_text("new")
    assert (texts("abc")[:2], tags()) == (["new!", "b1!"], ["a.txt"])
    assert (len(texts("abc")), calls(), last().status) == (5, 0, "hit")


def test_a_file_that_no_part_names_counts_for_all():
    for text in ("x", "y"):
        Path("a.txt").write_text(text)
        assert from_generator(lambda: lines(["a.txt"]))["text"][:] == [text]


@pytest.mark.loads_torch
def test_a_fingerprint_stands_for_the_generator_and_its_files():
    stream = iter([{"x": 1}])
    for _ in range(2):
        assert from_generator(lambda: stream, fingerprint="v1")[:] == {"x": [1]}
    before = texts("a", fingerprint="v2")
    Path("a.txt").write_text("new")
    assert texts("a", fingerprint="v2") == before


def test_finished_parts_survive_an_error_and_a_half_part_is_never_served():
    def rows(names):
        for name in names:
            called(name)
            yield from ({"n": n} for n in range(5000))
            Path(name).read_text()

    with pytest.raises(FileNotFoundError):
        from_generator(rows, gen_kwargs={"names": ["a.txt", "d.txt"]})
    Path("d.txt").touch()
    assert len(from_generator(rows, gen_kwargs={"names": ["a.txt", "d.txt"]})) == 10_000
    assert tags() == ["a.txt", "d.txt", "d.txt"]


def test_skip_drops_a_failing_part():
    assert (texts("adb", on_error="skip"), [failure.row for failure in last().failures]) == (
        ["a1!", "a2!", "b1!", "b2!"],
        [1],
    )


def test_it_equals_stock():
    def rows():
        for n in range(3):
            yield {"label": ["a", 1, "b"][n], "image": picture(f"{n}.png"), "small": n}

    features = Features(small=Value("int8"), label=ClassLabel(names=["a", "b"]), image=Image())
    for generator, options in [(rows, {"features": features, "split": "test"}), (lambda: lines(["a.txt"]), {})]:
        ours, stock = (
            from_generator(generator, **options),
            Dataset.from_generator(generator, **options, cache_dir="stock"),
        )
        assert (ours.features, ours.split, ours.data.to_pylist()) == (
            stock.features,
            stock.split,
            stock.data.to_pylist(),
        )


@pytest.mark.loads_torch
def test_audio_needs_no_torch_a_reused_buffer_is_copied_and_nothing_is_an_empty_dataset():
    def rows():
        samples = np.zeros(4)
        for n in range(2):
            samples[:] = n
            yield {"audio": {"array": samples.copy(), "sampling_rate": 8000}, "first": samples}

    result = from_generator(rows, features=Features(audio=Audio(decode=False), first=[Value("float32")]))
    assert ([row["first"][0] for row in result], result[0]["audio"]["bytes"][:4]) == ([0, 1], b"RIFF")
    assert len(from_generator(lambda: [])) == len(from_generator(lambda: [], features=result.features)) == 0


@pytest.mark.parametrize(
    ("generator", "options", "message"),
    [
        (iter([]), {}, "Pass the function itself"),
        (lambda: 3, {}, "must yield rows"),
        (lambda: [3], {}, "must be a dict"),
        (lines, {"gen_kwargs": {"files": [1], "suffix": [1, 2]}}, "one length"),
    ],
)
def test_bad_input_is_a_clear_error(generator, options, message):
    with pytest.raises(DscacheError, match=message):
        from_generator(generator, **options)


TILES = """
    import numpy as np, datasets, dscache
    from support import Peak

    tiles = np.ones((2048, 512, 512, 4), np.uint8)
    def rows():
        for tile in tiles:
            yield {"tile": tile}

    with Peak() as peak:
        for _ in range(2):
            features = datasets.Features(tile=datasets.Array3D((512, 512, 4), "uint8"))
            result = dscache.from_generator(rows, features=features)
    print(peak.bytes, len(result), dscache.history()[-1].status)
"""


@pytest.mark.loads_torch
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads anonymous memory from /proc")
def test_a_captured_2_gib_array_streams_in_little_memory(tmp_path, cache):
    extra, rows, status = run(tmp_path, TILES)[0].split()
    shutil.rmtree(cache)
    assert (int(extra) < 300 * 2**20, rows, status) == (True, "2048", "hit")


@pytest.mark.parametrize("features", [None, Features(frame=Image(), state={"seen": List(Value("int64"))})])
@pytest.mark.parametrize("saves", [False, True])
def test_a_row_is_taken_as_it_is_when_it_is_yielded(features, saves, tmp_path):
    def frames():
        file, state = io.BytesIO(), {"seen": []}
        first, *rest = (Pil.new("L", (2, 2), shade) for shade in (0, 100, 200))
        first.save(file, "TIFF", save_all=True, append_images=rest)
        with Pil.open(file) as movie:
            for number in range(3):
                movie.seek(number)
                state["seen"].append(number)
                yield {"frame": movie, "state": state}

    made = (
        save_to_disk(frames(), tmp_path / "out", features=features)
        if saves
        else from_generator(frames, features=features)
    )
    assert [(row["frame"].getpixel((0, 0)), row["state"]["seen"]) for row in made] == [
        (0, [0]),
        (100, [0, 1]),
        (200, [0, 1, 2]),
    ]


@pytest.mark.parametrize(
    ("value", "feature"),
    [
        ("1\n", Value("int32")),
        (3.0, Value("string")),
        (Path("a"), Value("string")),
        ([True, 2], List(Value("string"))),
        ([{"kept": "1.5", "other": 2}], List({"kept": Value("float32")})),
    ],
)
def test_features_convert_values_and_drop_keys_as_stock(value, feature):
    def rows():
        yield {"x": value, "other": 1}

    info = DatasetInfo(description="mine")
    ours = from_generator(rows, features=Features(x=feature), info=info)
    assert (ours[:], ours.description) == (Dataset.from_generator(rows, Features(x=feature))[:], "mine")
