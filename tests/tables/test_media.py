"""Images, sound and JSON come back as they went in."""

import datetime
import io
import shutil
import subprocess

import numpy as np
import PIL.Image
import pytest
import soundfile
from datasets import Audio, Dataset, Features, Image, List
from hypothesis import given, settings
from hypothesis import strategies as st

import dscache
from dscache.tables import audio, decodable, hf

TONE = 0.3 * np.sin(np.arange(1600) / 10)
needs_json = pytest.mark.skipif(hf.Json is None, reason="this release of datasets has no Json")


def wav(samples):
    return audio.wav({"array": samples, "sampling_rate": 16_000})


def played(content):
    return soundfile.read(io.BytesIO(content), dtype="float32")[0]


def encoded(samples, kind="WAV", **options):
    soundfile.write(buffer := io.BytesIO(), samples, 16_000, format=kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "samples",
    [
        (TONE * 2**15).astype(np.int16),
        (TONE * 2**15).astype(np.int16).tolist(),
        (TONE * 2**31).astype(np.int32),
        (TONE * 2**7).astype(np.int8),
        (TONE * 2**7 + 2**7).astype(np.uint8),
    ],
    ids=["int16", "list", "int32", "int8", "uint8"],
)
def test_integer_samples_decode_to_the_range_of_floats(samples):
    assert np.allclose(played(wav(samples)), TONE, atol=0.01)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_decoded_samples_take_the_bytes_that_they_came_from(subtype):
    original = encoded(np.stack([TONE, -TONE], 1), subtype=subtype)
    again = wav(played(original).T)
    assert len(again) == len(original) and np.array_equal(played(again), played(original))


@settings(max_examples=30)
@given(st.lists(st.floats(-2, 2, width=32), min_size=1, max_size=5))
def test_no_float_sample_is_rounded(samples):
    assert played(wav(samples)).tolist() == samples


@pytest.mark.parametrize("features", [None, Features({"audio": Audio()})], ids=["overwritten", "declared"])
def test_int16_samples_from_a_map_keep_their_loudness(features):
    source = Dataset.from_dict({"audio": [encoded(TONE)]}).cast_column("audio", Audio())
    samples = (TONE * 2**15).astype(np.int16)
    result = dscache.cached_map(
        source, lambda row: {"audio": {"array": samples, "sampling_rate": 16_000}}, features=features
    )
    assert np.allclose(played(result.data["audio"][0]["bytes"].as_py()), TONE, atol=0.001)


def turned_photo():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("RGB", (8, 4)).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    return buffer.getvalue()


def test_a_photo_keeps_its_rotation_however_it_was_opened(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(turned_photo())
    fresh, loaded, shrunk = (PIL.Image.open(io.BytesIO(turned_photo())) for _ in range(3))
    loaded.load()
    shrunk.thumbnail((4, 4))
    rows = [{"image": image} for image in (PIL.Image.open(tmp_path / "photo.jpg"), fresh, loaded, shrunk)]
    saved = dscache.save_to_disk(rows, tmp_path / "saved")
    assert [row["image"].size for row in saved] == [(4, 8), (4, 8), (4, 8), (2, 4)]
    assert saved.data["image"][1]["bytes"].as_py() == turned_photo()


def test_a_photo_that_the_user_turned_upright_is_not_turned_again(tmp_path):
    upright = PIL.Image.open(io.BytesIO(turned_photo())).rotate(-90, expand=True)
    assert dscache.save_to_disk([{"image": upright}], tmp_path / "saved")[0]["image"].size == (4, 8)


@pytest.mark.parametrize("length", [1600, 1601], ids=["between samples", "inside a sample"])
def test_a_cut_wav_does_not_decode(length):
    assert decodable.check(Audio(), encoded(TONE), "whole.wav")
    with pytest.raises(ValueError, match="cut short"):
        decodable.check(Audio(), encoded(TONE)[:length], "cut.wav")


def test_a_wav_from_a_pipe_decodes_although_it_declares_no_length():
    content = encoded(TONE)
    assert decodable.check(Audio(), content[:40] + b"\xff" * 4 + content[44:], "piped.wav")


@pytest.mark.parametrize(("feature", "name"), [(Audio(), "page.webm"), (Audio(), "page.mp3"), (Image(), "page.jpg")])
def test_an_error_page_under_the_name_of_media_does_not_decode(feature, name):
    with pytest.raises((OSError, RuntimeError, ValueError)):
        decodable.check(feature, b"<html>Not found</html>", name)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="FFmpeg is not installed")
def test_check_media_keeps_formats_that_only_ffmpeg_reads(tmp_path):
    paths = [str(tmp_path / f"tone.{ending}") for ending in ("webm", "aac", "ac3", "m4a", "wma")]
    subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "sine=d=0.5:r=48000", *paths], check=True)
    rows = [{"audio": path} for path in paths]
    assert len(dscache.save_to_disk(rows, tmp_path / "saved", features={"audio": Audio()}, check_media=True)) == 5


JSON_VALUES = ["42", "null", '{"a": 1}', 1e-12, {"tolerance": 1e-12}, [1, "2"], None, True]


@needs_json
def test_json_values_given_by_features_stay_what_they_are(tmp_path):
    features = Features({"value": hf.Json(), "values": List(hf.Json())})
    rows = [{"value": value, "values": [value]} for value in JSON_VALUES]
    numbers = Dataset.from_dict({"n": range(len(rows))})
    assert list(dscache.save_to_disk(rows, tmp_path / "saved", features=features)) == rows
    assert list(dscache.from_generator(lambda: iter(rows), features=features)) == rows
    assert list(dscache.cached_map(numbers, lambda row: rows[row["n"]], features=features, remove_columns="n")) == rows


@needs_json
def test_a_struct_that_features_make_json_keeps_its_small_numbers(tmp_path):
    source = Dataset.from_list([{"value": {"tolerance": 1e-12}}])
    assert list(dscache.save_to_disk(source, tmp_path / "saved", features={"value": hf.Json()})) == list(source)


@needs_json
def test_what_json_lacks_is_written_as_datasets_writes_it(tmp_path):
    rows, features = [{"value": {"day": datetime.date(2024, 1, 2), "tags": {"a"}}}], Features({"value": hf.Json()})
    assert list(dscache.save_to_disk(rows, tmp_path / "saved", features=features)) == list(
        Dataset.from_list(rows, features=features)
    )
