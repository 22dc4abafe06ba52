"""Media that a function returns under a new name keep their feature, so a save holds their bytes."""

import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
from datasets import Audio, Dataset, Features, Image, List, Video
from support import called, calls, picture

import dscache
from dscache import DscacheError, cached_map, from_folder, from_generator, save_to_disk
from dscache.tables import media


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files():
    """Three sounds, of which the first has 8,000 samples a second and the others 16,000."""
    Path("clips").mkdir()
    for number, rate in enumerate((8_000, 16_000, 16_000)):
        with wave.open(f"clips/{number}.wav", "wb") as file:
            file.setparams((2, 2, rate, 0, "NONE", ""))
            file.writeframes(bytes([number, 2]) * 3200)
    return from_folder("clips")


@pytest.fixture
def clips(files):
    try:
        import torchcodec.decoders  # noqa: F401
    except (ImportError, OSError, RuntimeError):
        pytest.skip("torchcodec does not load")
    return files


def contents(folder="clips"):
    return [path.read_bytes() for path in sorted(Path(folder).iterdir())]


def saved_bytes(dataset, name="speech"):
    saved = save_to_disk(dataset, "saved")
    column = saved.data.table[name].combine_chunks()
    found = media.find(column, saved.features[name], np.arange(len(column)))
    return [value["bytes"] for _, storage, _ in found for value in storage.to_pylist() if value]


def rename(row):
    called()
    return {"speech": row["audio"]}


@pytest.mark.loads_torch
@pytest.mark.parametrize("feature", [Audio(), Audio(sampling_rate=8_000), Audio(decode=False)], ids=str)
@pytest.mark.parametrize(
    ("format", "options"),
    [
        (None, {}),
        (None, {"batched": True, "batch_size": 2}),
        (None, {"batched": True, "per_row": True}),
        ("numpy", {"batched": True}),
        ("torch", {}),
    ],
)
def test_audio_keeps_its_feature(clips, feature, format, options):
    source = clips.cast_column("audio", feature).with_format(format)
    result = cached_map(source, rename, remove_columns="audio", **options)
    assert result.features["speech"] == feature and saved_bytes(result) == contents()
    calls()
    assert cached_map(source, rename, remove_columns="audio", **options).features["speech"] == feature
    assert not calls()


@pytest.mark.forks
@pytest.mark.once
@pytest.mark.thorough
def test_workers_keep_it_too(clips):
    result = cached_map(clips.cast_column("audio", Audio(sampling_rate=4_000)), rename, num_proc=2)
    assert result[2]["speech"]["sampling_rate"] == 4_000 and saved_bytes(result) == contents()


@pytest.mark.loads_torch
@pytest.mark.parametrize("feature", [Audio(sampling_rate=8_000), Audio(decode=False)], ids=str)
@pytest.mark.parametrize(
    ("wrap", "wrap_feature"),
    [
        (lambda value: [None, value], List),
        (lambda value: [[value]], lambda feature: List(List(feature))),
        (lambda value: {"turns": [{"said": value}]}, lambda feature: {"turns": List({"said": feature})}),
    ],
)
def test_audio_keeps_it_inside_lists_and_dicts(clips, feature, wrap, wrap_feature):
    embedded = save_to_disk(clips.cast_column("audio", feature), "embedded")
    for source in (clips.cast_column("audio", feature).select([0, 1, 2]), embedded):
        result = cached_map(source, lambda row: {"speech": wrap(row["audio"])})
        assert result.features["speech"] == wrap_feature(feature) and saved_bytes(result) == contents()


def test_each_of_two_columns_of_the_same_files_gives_its_own_rate(clips):
    both = cached_map(clips, lambda row: {"slow": row["audio"]}).cast_column("slow", Audio(sampling_rate=4_000))
    result = cached_map(both, lambda row: {"a": row["slow"], "b": row["audio"]})
    assert (result.features["a"], result.features["b"]) == (Audio(sampling_rate=4_000), Audio())


@pytest.mark.loads_torch
def test_a_generator_and_a_stream_of_rows_keep_it(clips):
    source = clips.cast_column("audio", Audio(sampling_rate=8_000))

    def rows():
        yield from ({"speech": [row["audio"]]} for row in source)

    for result in (from_generator(rows), save_to_disk(rows(), "streamed")):
        assert result.features["speech"] == List(Audio(sampling_rate=8_000)) and saved_bytes(result) == contents()


@pytest.mark.loads_torch
def test_a_decoder_that_the_function_made_is_stored_as_what_it_plays(clips):
    from torchcodec.decoders import AudioDecoder

    def open_some(row):
        made = AudioDecoder("clips/" + row["file_name"], sample_rate=4_000, num_channels=1)
        return {"made": made, "some": [made, row["audio"], {"bytes": None, "path": "clips/0.wav"}]}

    result = cached_map(clips, open_some)
    played = result[1]["made"].get_all_samples()
    assert (played.sample_rate, len(played.data), result.features["some"]) == (4_000, 1, List(Audio()))


@pytest.mark.loads_torch
def test_video_keeps_its_feature(clips):
    from torchcodec.decoders import VideoDecoder

    if not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is missing")
    Path("films").mkdir()
    subprocess.run(
        ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "testsrc=size=32x16:duration=0.2", "films/a.mp4"], check=True
    )
    films = from_folder("films").cast_column("video", Video(dimension_order="NHWC"))
    result = cached_map(films, lambda row: {"film": row["video"]})
    assert result[0]["film"][0].shape == (16, 32, 3) and saved_bytes(result, "film") == contents("films")
    with pytest.raises(DscacheError, match="return the path, with Video"):
        cached_map(films, lambda row: {"film": VideoDecoder("films/a.mp4")})


def test_rows_that_were_stored_without_the_feature_hit_and_get_it(clips, monkeypatch):
    source = clips.cast_column("audio", Audio(sampling_rate=8_000))
    with monkeypatch.context() as patch:
        patch.setattr(media, "is_decoder_type", lambda _: False)
        patch.setattr(dscache.assemble.columns, "with_input_features", lambda candidates, *_: candidates)
        assert isinstance(cached_map(source.select([0, 1]), rename).features["speech"], dict)
    assert calls() == 2
    for rows, new in ((source.select([0, 1]), 0), (source, 1)):
        assert cached_map(rows, rename).features["speech"] == Audio(sampling_rate=8_000) and calls() == new


def test_undecoded_media_keep_it_in_a_table(files):
    source = files.cast_column("audio", Audio(sampling_rate=8_000)).with_format("arrow")
    result = cached_map(source, lambda table: table.append_column("speech", table["audio"]), batched=True)
    assert result.features["speech"] == Audio(sampling_rate=8_000) and saved_bytes(result) == contents()


@pytest.mark.parametrize("feature", [Image(), Image(decode=False)], ids=str)
def test_an_image_keeps_it_inside_a_dict(feature):
    Path("photos").mkdir()
    picture("photos/a.png")
    result = cached_map(from_folder("photos").cast_column("image", feature), lambda row: {"in": {"a": row["image"]}})
    assert result.features["in"] == {"a": feature} and saved_bytes(result, "in") == contents("photos")


def test_other_dicts_of_bytes_and_a_path_stay_dicts():
    source = Dataset.from_dict({"image": [{"bytes": b"old", "path": "a"}]}, Features(image=Image(decode=False)))
    result = cached_map(source, lambda row: {"new": {"bytes": row["image"]["bytes"] * 2, "path": "a"}})
    assert isinstance(result.features["new"], dict)
