"""Images and audio are decoded ahead on threads, and nothing but the time shows it."""

import io
import os
import threading
import warnings

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFile
import pytest
from datasets import Audio, Dataset, DatasetDict, Features, Image, List
from hypothesis import given, settings
from hypothesis import strategies as st
from support import called, calls, last, picture, wait_for

from dscache import cached_filter, cached_map
from dscache.execute import audio_ahead, read_ahead
from dscache.tables import media

SIDE = 200


def photos(folder, count=12):
    paths = [str(folder / f"{n}.png") for n in range(count)]
    for n, path in enumerate(paths):
        picture(path, n, SIDE)
    return Dataset.from_dict({"image": paths, "n": range(count)}).cast_column("image", Image())


@pytest.fixture
def decoded(monkeypatch):
    """For each image that is decoded: its file's number, and whether a thread did it."""
    found, decode = [], Image.decode_example

    def noting(self, value, **options):
        image = decode(self, value, **options)
        found.append(
            (int(os.path.basename(value["path"])[:-4]), threading.current_thread().name.startswith("dscache-d"))
        )
        return image

    monkeypatch.setattr(Image, "decode_example", noting)
    return found


def total(image):
    return int(np.asarray(image, np.int64).sum())


@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"batch_size": 3, "per_row": True}])
@pytest.mark.parametrize("form", [None, "numpy", "transform"])
def test_each_image_is_decoded_once_and_credited_to_its_own_row(tmp_path, decoded, options, form):
    def work(given):
        return {"sum": list(map(total, given["image"])) if options else total(given["image"])}

    data = photos(tmp_path)
    expected = [total(PIL.Image.open(tmp_path / f"{n}.png")) for n in range(12)]
    data = data.with_transform(dict) if form == "transform" else data.with_format(form)
    assert cached_map(data, work, batched=bool(options), **options).with_format(None)["sum"][:] == expected
    if not options.get("per_row"):  # Its check makes some calls again.
        assert sorted(n for n, _ in decoded) == list(range(12))
    assert sum(on_thread for _, on_thread in decoded) >= 12
    picture(tmp_path / "7.png", 99, SIDE)
    result = cached_map(data, work, batched=bool(options), **options).with_format(None)
    assert result["sum"][7] == total(PIL.Image.open(tmp_path / "7.png"))
    assert last().rows_computed == (3 if options == {"batch_size": 3} else 1)


def test_the_next_image_is_decoded_while_the_function_runs(tmp_path, decoded):
    def work(row):
        width = row["image"].width
        wait_for(lambda: row["n"] == 11 or (row["n"] + 1, True) in decoded)
        return {"width": width}

    assert cached_map(photos(tmp_path), work, ignore=["decoded", "wait_for"])["width"][:] == [SIDE] * 12


def test_columns_that_calls_do_not_read_are_not_decoded(tmp_path, decoded):
    data = photos(tmp_path, 30)
    cached_map(data, lambda row: {"next": row["n"] + 1})
    assert decoded == []
    assert len(cached_filter(data, lambda row: row["n"] % 10 == 5 and row["image"].width)) == 3
    assert [n for n, _ in decoded] == [5, 15, 25]


def test_what_is_decoded_ahead_stays_within_its_bound_though_sizes_jump(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(read_ahead, "AHEAD_BYTES", 4 * SIDE * SIDE * 8)
    data = photos(tmp_path, 20)
    for n in range(10, 20):
        PIL.Image.new("RGB", (2 * SIDE, 2 * SIDE)).save(tmp_path / f"{n}.png")

    def large_ahead(row):
        return {"width": row["image"].width, "ahead": sum(n > max(row["n"], 9) for n, _ in list(decoded))}

    assert max(cached_map(data, large_ahead, ignore=["decoded"])["ahead"]) <= 2


def test_a_damaged_file_fails_its_own_row_and_no_earlier_one(tmp_path):
    data = photos(tmp_path)
    (tmp_path / "5.png").write_bytes((tmp_path / "5.png").read_bytes()[:999])
    (tmp_path / "8.png").unlink()

    def work(row):
        called()
        return {"sum": total(row["image"])}

    with pytest.raises(OSError, match="row 5"):
        cached_map(data, work)
    assert calls() == 6
    assert cached_map(data, work, on_error="skip")["n"][:] == [0, 1, 2, 3, 4, 6, 7, 9, 10, 11]


def test_a_file_that_an_earlier_call_rewrites_is_decoded_anew(tmp_path, decoded):
    def work(row):
        colour = row["image"].getpixel((0, 0))
        if row["n"] == 4:
            wait_for(lambda: (5, True) in decoded)
            PIL.Image.new("RGB", (SIDE, SIDE), (1, 2, 3)).save(tmp_path / "5.png")
        return {"colour": colour}

    assert cached_map(photos(tmp_path), work, ignore=["decoded", "wait_for"])["colour"][5] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Pillow leaves such a file open.
def test_warnings_and_settings_of_pillow_apply_where_the_function_reads(tmp_path, monkeypatch):
    data = photos(tmp_path)
    PIL.Image.new("RGB", (SIDE, SIDE + 50)).save(tmp_path / "6.png")
    (tmp_path / "9.png").write_bytes((tmp_path / "9.png").read_bytes()[:999])
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", SIDE * SIDE)
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)

    def is_sound(row):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            PIL.ImageFile.LOAD_TRUNCATED_IMAGES = False
            try:
                return bool(row["image"])
            except (OSError, Warning):
                return False
            finally:
                PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True

    assert set(range(12)) - set(cached_filter(data, is_sound)["n"]) == {6, 9}


def test_a_row_that_the_function_kept_can_be_read_after_the_step(tmp_path):
    kept = []

    def work(row):
        kept.append(row)
        return {"width": row["image"].width}

    cached_map(photos(tmp_path), work, ignore=["kept"])
    assert [row["image"].width for row in kept] == [SIDE] * 12


def test_nested_embedded_and_missing_images_in_splits_are_as_with_stock():
    def encoded(n):
        PIL.Image.new("RGB", (SIDE, SIDE), (n % 3, 0, 0)).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    rows = {"pair": [{"a": encoded(n) if n % 4 else None, "more": [encoded(n), encoded(n + 1)]} for n in range(9)]}
    data = Dataset.from_dict(rows, Features(pair={"a": Image(mode="L"), "more": List(Image())}))
    splits = DatasetDict(train=data, test=data.select([8, 3, 1]))

    def work(row):
        return {"seen": [f"{image.mode} {total(image)}" for image in [row["pair"]["a"], *row["pair"]["more"]] if image]}

    ours, stock = cached_map(splits, work), splits.map(work, remove_columns="pair")
    assert [ours[name]["seen"][:] for name in splits] == [stock[name]["seen"][:] for name in splits]


EDITS = {
    "putpixel": lambda image: image.putpixel((SIDE - 1, SIDE - 1), (1, 2, 3)),
    "access": lambda image: image.load().__setitem__((SIDE - 1, SIDE - 1), (1, 2, 3)),
    "draw": lambda image: PIL.ImageDraw.Draw(image).point((SIDE - 1, SIDE - 1), (1, 2, 3)),
    "core": lambda image: image.im.paste((1, 2, 3), (SIDE - 1, SIDE - 1, SIDE, SIDE)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_one_pixel_that_is_changed_in_place_is_kept(tmp_path, edit):
    def work(row):
        if row["image"].width and row["n"] == 4:
            edit(row["image"])
        return {}

    result = cached_map(photos(tmp_path, 6), work)
    assert result[4]["image"].getpixel((SIDE - 1, SIDE - 1)) == (1, 2, 3)
    assert [row["bytes"] is None for row in result.data["image"].to_pylist()] == [True] * 4 + [False, True]


@settings(max_examples=25)
@given(st.sampled_from(["1", "L", "P", "I;16", "RGB", "LA", "F"]), st.sampled_from([3, 150, 2500]), st.data())
def test_the_digest_of_pixels_sees_any_pixel_in_any_mode_and_size(mode, side, data):
    image = PIL.Image.new(mode, (side, side + 1))
    if data.draw(st.booleans()):
        image = PIL.Image.frombuffer(mode, image.size, image.tobytes(), "raw", mode, 0, 1)
    before = media.digest_pixels(image)
    assert media.digest_pixels(image.copy()) == before
    image.putpixel((data.draw(st.integers(0, side - 1)), data.draw(st.integers(0, side))), 1)
    assert media.digest_pixels(image) != before


def whole(audio, _):
    return [audio["sampling_rate"], *audio["array"][::997].tolist(), *audio["array"][::997].tolist()]


def whole_or_part(audio, n):
    return whole(audio, n) if n % 4 < 3 else audio.get_samples_played_in_range(1, 2).data[0, ::97].tolist()


@pytest.mark.loads_torch
@pytest.mark.parametrize("read", [whole, whole_or_part, lambda audio, _: [audio.metadata.duration_seconds]])
def test_audio_gives_the_very_samples_that_stock_does(tmp_path, monkeypatch, read):
    pytest.importorskip("torchcodec.decoders")
    soundfile, ahead, decode = pytest.importorskip("soundfile"), [], audio_ahead.with_all_decoded
    monkeypatch.setattr(audio_ahead, "with_all_decoded", lambda *given: ahead.append(1) or decode(*given))
    paths = [str(tmp_path / f"{n}.flac") for n in range(9)]
    for n, path in enumerate(paths):
        soundfile.write(path, np.random.default_rng(n).uniform(-0.5, 0.5, 3 * 22_050), 22_050)
    data = Dataset.from_dict({"audio": paths, "n": range(9)}).cast_column("audio", Audio(sampling_rate=16_000))

    def work(row):
        return {"seen": read(row["audio"], row["n"])}

    assert cached_map(data, work)["seen"][:] == data.map(work, remove_columns="audio")["seen"][:]
    assert bool(ahead) == (read in (whole, whole_or_part))
