"""Equal values are equal calls: media count by their content, and a name only for a function that sees it."""

import io
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageSequence
import pytest
import soundfile
from datasets import Audio, Dataset, Features, Image, LargeList, List, Value, load_from_disk
from support import bytes_in, called, calls, last, picture, run

import dscache
from dscache import cached_filter, cached_map, from_folder, save_to_disk
from dscache.plan import signatures


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(6):
        picture(folder / f"{number}.png", number, side=4)
    return folder


def shade_of(image):
    called()
    return int(np.asarray(image).sum())


def shade(row):
    return {"shade": shade_of(row["image"])}


def shades(batch):
    return {"shade": list(map(shade_of, batch["image"]))}


def true_shades(dataset):
    return [int(np.asarray(image).sum()) for image in dataset.with_format(None)["image"]]


def moved(folder):
    return folder.rename(folder.with_name("moved"))


WAYS = {
    "rows": lambda data: cached_map(data, shade),
    "batches": lambda data: cached_map(data, shades, batched=True, batch_size=4),
    "per row": lambda data: cached_map(data, shades, batched=True, per_row=True),
    "numpy": lambda data: cached_map(data.with_format("numpy"), shade),
    "a transform": lambda data: cached_map(data.select_columns("image").with_transform(dict), shade),
    "input columns": lambda data: cached_map(data, lambda image: {"shade": shade_of(image)}, input_columns="image"),
    "workers": lambda data: cached_map(data, shade, num_proc=2),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_pixels_are_computed_once_wherever_they_lie_and_again_when_they_change(photos, tmp_path, way):
    way(from_folder(photos))
    assert calls() >= 6
    folder = moved(photos)
    (folder / "5.png").rename(folder / "9.png")
    way(from_folder(folder))
    way(save_to_disk(data := from_folder(folder), tmp_path / "saved"))
    assert calls() == 0
    picture(folder / "9.png", 99, side=4)
    assert way(data).data["shade"].to_pylist() == true_shades(data) and 1 <= calls() <= 2


def test_a_full_hit_sees_an_edit_that_keeps_size_and_time(tmp_path):
    PIL.Image.new("L", (4, 4), 1).save(path := tmp_path / "a.bmp")
    time.sleep(0.03)
    data, before = from_folder(tmp_path), path.stat()
    assert [cached_map(data, shade)["shade"][0] for _ in range(2)] == [16, 16] and calls() == 1
    PIL.Image.new("L", (4, 4), 2).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_map(data, shade)["shade"][0] == 32 and last().changes[0].headline.endswith("a.bmp changed")


def test_a_shuffled_selection_of_nested_media_follows_its_own_files(photos):
    rows = {"pair": [{"both": [str(photos / f"{n}.png"), None], "n": n} for n in range(6)]}
    features = Features({"pair": {"both": List(Image()), "n": Value("int64")}})
    data = Dataset.from_dict(rows, features=features).select([4, 1])
    time.sleep(0.03)

    def is_dark(row):
        return shade_of(row["pair"]["both"][0]) == 0

    assert len(cached_filter(data, is_dark)) == 0
    PIL.Image.new("RGB", (4, 4)).save(photos / "0.png")
    assert len(cached_filter(data, is_dark)) == 0 and calls() == 2
    PIL.Image.new("RGB", (4, 4)).save(photos / "1.png")
    assert len(cached_filter(data, is_dark)) == 1 and calls() == 1


def test_a_photo_that_is_edited_during_its_call_is_not_trusted(photos):
    data = from_folder(photos, pattern="0.png")

    def shade_then_edit(row):
        if os.path.exists(flag := os.environ["DSCACHE_DIR"] + ".edit"):
            image = row["image"]
            os.replace(flag, photos / "0.png")
            return {"shade": shade_of(image)}
        return shade(row)

    shutil.copy(photos / "1.png", os.environ["DSCACHE_DIR"] + ".edit")
    cached_map(data, shade_then_edit, new_fingerprint="v1")
    assert cached_map(data, shade_then_edit, new_fingerprint="v1")["shade"][:] == true_shades(data)


SEES_NAME = {
    "the attribute": (Image(), lambda row: {"out": row["image"].filename}),
    "getattr": (Image(), lambda row: {"out": getattr(row["image"], "filename", None)}),
    "a pickle": (Image(), lambda row: {"out": getattr(pickle.loads(pickle.dumps(row["image"])), "filename", "")}),
    "the image under another name": (Image(), lambda row: {"out": row["image"]}),
    "no decoding": (Image(decode=False), lambda row: {"out": row["image"]["path"]}),
}


@pytest.mark.parametrize(("feature", "function"), SEES_NAME.values(), ids=SEES_NAME)
def test_a_function_that_sees_a_name_is_computed_again_when_that_changes(photos, feature, function):
    cached_map(from_folder(photos).cast_column("image", feature), function)
    data = from_folder(moved(photos)).cast_column("image", feature)
    assert cached_map(data, function).data["out"].to_pylist() == data.map(function).data["out"].to_pylist()
    assert "filename" not in vars(PIL.ImageFile.ImageFile)


def test_a_name_in_another_column_counts_only_when_it_changes(photos):
    def described(row):
        return {"text": f"{row['file_name']}: {shade_of(row['image'])}"}

    cached_map(from_folder(photos), described)
    folder = moved(photos)
    (folder / "5.png").rename(folder / "9.png")
    assert cached_map(from_folder(folder), described)["text"][5].startswith("9.png") and calls() == 6 + 1


def test_an_image_that_is_shrunk_in_place_still_counts_by_content(photos):
    def shrink(row):
        called()
        row["image"].thumbnail((2, 2))
        return row

    cached_map(from_folder(photos).select_columns("image"), shrink)
    assert cached_map(from_folder(moved(photos)).select_columns("image"), shrink)[0]["image"].size == (2, 2)
    assert calls() == 6


def test_a_project_that_moves_with_its_photos_still_hits(tmp_path):
    script = """
        import dscache
        dscache.cached_map(dscache.from_folder("photos"), lambda row: {"width": row["image"].width})
        print(dscache.history()[-1].status)
    """
    (project := tmp_path / "project" / "photos").mkdir(parents=True)
    picture(project / "a.png")
    assert [run(project.parent, script)[0], run(moved(project.parent), script)[0]] == ["miss\n", "hit\n"]


@pytest.mark.loads_torch
@pytest.mark.slow
def test_sound_counts_by_content_unless_its_path_is_asked_for(tmp_path):
    pytest.importorskip("torchcodec.decoders")
    (folder := tmp_path / "sounds").mkdir()
    soundfile.write(folder / "a.wav", np.sin(np.arange(1600) / 10), 16_000)

    def statuses(data):
        cached_map(data, lambda row: {"samples": len(row["audio"]["array"])})
        cached_map(data, lambda row: {"path": row["audio"].metadata.path})
        return [report.status for report in dscache.history()[-2:]]

    assert statuses(from_folder(folder)) == ["miss", "miss"]
    assert statuses(from_folder(moved(folder))) == ["hit", "miss"]


def count_words(row):
    called()
    return {"words": len(row["text"].split()) + len(row["tags"])}


PLAIN = Features({"text": Value("string"), "tags": List(Value("string"))})
LARGE = Features({"text": Value("large_string"), "tags": LargeList(Value("large_string"))})
TEXTS = {"text": ["a b", "c", "c"], "tags": [["x"], [], []]}


@pytest.mark.parametrize(("first", "second"), [(PLAIN, LARGE), (LARGE, PLAIN)], ids=["plain first", "large first"])
def test_large_strings_and_lists_are_the_same_calls_as_plain_ones(first, second):
    cached_map(Dataset.from_dict(TEXTS, features=first), count_words)
    result = cached_map(Dataset.from_dict(TEXTS, features=second), count_words)
    assert calls() == 3 and result.features == {**second, "words": Value("int64")}


def test_calls_that_the_first_release_stored_for_large_strings_still_hit(monkeypatch):
    with monkeypatch.context() as release:
        release.setattr(signatures.equal, "plain_feature", lambda feature: feature)
        cached_map(Dataset.from_dict(TEXTS, features=LARGE), count_words)
    cached_map(Dataset.from_dict(TEXTS, features=LARGE).select([2, 1, 0]), count_words)
    assert calls() == 3


def test_a_function_that_gets_arrow_tells_large_strings_from_plain_ones():
    for features in (PLAIN, LARGE):
        data = Dataset.from_dict(TEXTS, features=features).with_format("arrow")
        result = cached_map(data, lambda table: {"type": [str(table["text"].type)] * len(table)}, batched=True)
        assert result.data["type"][0].as_py() == features["text"].dtype


@pytest.mark.parametrize("ending", ["tif", "gif"])
@pytest.mark.parametrize("embedded", [False, True], ids=["path", "embedded"])
def test_reading_the_pages_of_an_image_leaves_them_all_in_the_column(tmp_path, ending, embedded):
    first, *rest = (PIL.Image.new("L", (8, 8), value) for value in (10, 20, 30))
    first.save(path := tmp_path / f"scan.{ending}", save_all=True, append_images=rest)
    data = Dataset.from_dict({"image": [path.read_bytes() if embedded else str(path)]}).cast_column("image", Image())

    def pages(row):
        return {
            **row,
            "pages": [page.convert("L").getpixel((0, 0)) for page in PIL.ImageSequence.Iterator(row["image"])],
        }

    result = cached_map(data, pages)
    assert result["pages"][0] == [10, 20, 30] and result.data["image"] == data.data["image"]


def test_a_function_may_close_its_image(photos):
    data = from_folder(photos)
    result = cached_map(data, lambda row: {**shade(row), "closed": row["image"].close()})
    assert result["shade"][:] == true_shades(result) and result.data["image"] == data.data["image"]


def cut_in_six(batch):
    samples, rate = soundfile.read(batch["path"][0], dtype="float32")
    return {"audio": [{"array": part, "sampling_rate": rate} for part in np.split(samples, 6)]}


def test_segments_of_16_bit_audio_are_stored_once_and_at_their_own_size(tmp_path, cache):
    soundfile.write(path := str(tmp_path / "talk.wav"), np.random.default_rng(0).uniform(-0.3, 0.3, 180_000), 16_000)
    data = Dataset.from_dict({"path": [path], "audio": [path]})
    options = {"batched": True, "batch_size": 1, "remove_columns": "path"}
    segments = cached_map(data.cast_column("audio", Audio()), cut_in_six, **options).data["audio"].to_pylist()
    assert bytes_in(cache) < 1.1 * os.path.getsize(path)
    played = [soundfile.read(io.BytesIO(segment["bytes"]))[0] for segment in segments]
    assert np.array_equal(np.concatenate(played), soundfile.read(path)[0])
    without_audio = cached_map(data.remove_columns("audio"), cut_in_six, **options)
    assert set(without_audio.features["audio"]) == {"array", "sampling_rate"}


def test_a_day_of_changes_to_300_photos_costs_only_their_calls_and_shards(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(1, 301):
        picture(folder / f"{number:03}.png", number)
    saved, shard_bytes = tmp_path / "saved", bytes_in(folder) // 30

    def cost(folder):
        """The calls that were made, and the shards that were written."""
        before = {path.stat().st_ino for path in saved.glob("*.arrow")}
        save_to_disk(cached_map(data := from_folder(folder), shade), saved, max_shard_size=shard_bytes)
        loaded = load_from_disk(str(saved))
        assert loaded["file_name"][:] == sorted(os.listdir(folder))
        assert loaded["shade"][:] == true_shades(loaded) == true_shades(data)
        return calls(), len({path.stat().st_ino for path in saved.glob("*.arrow")} - before)

    first_calls, shards = cost(folder)
    picture(folder / "000.png", 1000)
    costs = [cost(folder)]
    picture(folder / "150.png", 1001)
    costs.append(cost(folder))
    Path(folder, "220.png").unlink()
    costs += [cost(folder), cost(moved(folder))]
    assert first_calls == 300 and shards >= 30
    assert [made for made, _ in costs] == [1, 1, 0, 0] and max(written for _, written in costs) <= 3
