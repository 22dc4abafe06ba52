"""Whatever the folder loaders of `datasets` load, `from_folder` loads too, with the same media columns."""

import json
import tempfile
from pathlib import Path

import datasets
import pandas as pd
import pytest
from datasets import ClassLabel, DatasetDict, load_dataset
from datasets.packaged_modules.audiofolder.audiofolder import AudioFolder
from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder
from datasets.packaged_modules.videofolder.videofolder import VideoFolder
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dscache import from_folder

ENDINGS = {"image": [".png", ".JPG", ".ras"], "audio": [".wav", ".MP3", ".svx"], "video": [".mp4", ".MOV"]}
UNSHRUNK = settings(phases=[Phase.generate])  # Each try takes `datasets` so long that shrinking would take minutes.
TAKES_NULLS = not datasets.__version__.startswith("4.")
FLAT_KEYS = ["file_name", "mask_file_name", "text"]
NESTED_KEYS = ["file_names", "frames_file_names", "inner", "turns"]


@st.composite
def folders(draw, kind):
    """The files of a folder, each with None or its rows of metadata."""
    stem = st.sampled_from(["a", "b c", "é", "1.5", "x-2"])
    name = st.builds(
        "{}{}{}".format,
        st.sampled_from(draw(st.sampled_from([[""], ["cat/", "dog/"], ["", "m/n/"]]))),
        stem,
        st.sampled_from(ENDINGS[kind]),
    )
    wrapper = draw(st.sampled_from(["", "data/", "v1/all/"]))
    splits = draw(st.sampled_from([[""], ["train/"], ["train/", "test/"], ["train2017/", "val/", "my_eval/"]]))
    form = draw(st.sampled_from([None, "csv", "jsonl", "parquet"]))
    known = FLAT_KEYS if form == "csv" else FLAT_KEYS + NESTED_KEYS
    keys = sorted(
        draw(st.sets(st.sampled_from(known), min_size=1).filter(lambda keys: keys != {"text"})), key=known.index
    )
    files = {f"{wrapper}unlabeled/a{ENDINGS[kind][0]}": None} if len(splits) > 1 and draw(st.booleans()) else {}
    for split in splits:
        names = draw(st.lists(name, min_size=1, max_size=4, unique_by=str.lower))
        files.update(dict.fromkeys(wrapper + split + name for name in names))
        if form:
            files[f"{wrapper}{split}metadata.{form}"] = draw(rows(st.sampled_from(names), keys, form))
    return files


def rows(path, keys, form):
    """Rows of metadata. The first has no empty value, from which `datasets` could not tell a type."""
    text, paths = st.sampled_from(["A cat.", 'She said "no", twice.']), st.lists(path, min_size=1, max_size=2)
    turn = st.fixed_dictionaries({"file_name": path, "text": text})
    full = {
        **dict.fromkeys(["file_name", "mask_file_name"], path),
        **dict.fromkeys(["file_names", "frames_file_names"], paths),
        "text": text,
        "inner": st.fixed_dictionaries({"depth_file_name": path, "text": text}),
        "turns": st.lists(turn, min_size=1, max_size=2),
    }
    sparse = {**full, "turns": st.lists(turn, max_size=2)}
    if TAKES_NULLS and "file_name" in keys:
        sparse["mask_file_name"] = st.none() | path
    if TAKES_NULLS and "text" in keys:
        sparse["file_name"] = st.none() | path
    first, later = (st.fixed_dictionaries({key: values[key] for key in keys}) for values in (full, sparse))
    if "text" not in keys:
        later = later.filter(lambda row: any(row.values()))
    found = st.builds(lambda row, more: [row, *more], first, st.lists(later, max_size=3))
    return found.map(lambda rows: [{key: row[key] for key in keys} for row in rows])  # `datasets` needs this order.


def write(root, files):
    for name, rows in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if rows is None:
            path.write_bytes(name.encode())
        elif path.suffix == ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            getattr(pd.DataFrame(rows), f"to_{path.suffix[1:]}")(path, index=False)


def content(dataset, columns):
    """The rows in an order of their own, with names for labels and with paths in one spelling."""
    found = dataset.data.table.select(columns).to_pylist()
    if isinstance(label := dataset.features.get("label"), ClassLabel) and "label" in columns:
        found = [{**row, "label": label.int2str(row["label"])} for row in found]
    return sorted(json.dumps(row, sort_keys=True).replace("\\\\", "/") for row in found)


def compare(kind, files):
    """Labels count where they are classes. `datasets` also makes them of the splits' names, or leaves a split's out."""
    with tempfile.TemporaryDirectory() as home:
        with pd.option_context("future.infer_string", False):  # `datasets` 4.0 refuses the strings of pandas 3.
            write(root := Path(home).resolve() / "files", files)
            stock = load_dataset(f"{kind}folder", data_dir=str(root), cache_dir=f"{home}/stock", keep_in_memory=True)
        ours = from_folder(root)
    ours = ours if isinstance(ours, DatasetDict) else {"train": ours}
    assert list(ours) == list(stock)
    for split, expected in stock.items():
        classes = getattr(expected.features.get("label"), "names", [])
        has_classes = classes == ["cat", "dog"] and not expected.data["label"].null_count
        columns = [name for name in expected.column_names if name != "label" or has_classes]
        assert content(ours[split], columns) == content(expected, columns)
        assert all(ours[split].features[name] == expected.features[name] for name in {*columns} - {"text", "label"})


@settings(UNSHRUNK, max_examples=settings.default.max_examples // 4)
@given(folders("image"))
def test_random_folders_of_images(files):
    compare("image", files)


@pytest.mark.loads_torch
@pytest.mark.parametrize("kind", ["audio", "video"])
def test_random_folders_of_audio_and_video(kind):
    pytest.importorskip("torchcodec")
    settings(UNSHRUNK, max_examples=settings.default.max_examples // 20)(
        given(folders(kind))(lambda f: compare(kind, f))
    )()


@pytest.mark.parametrize("loader", [ImageFolder, AudioFolder, VideoFolder])
def test_every_extension_of_theirs_is_known(loader, folder):
    endings = set(loader.EXTENSIONS) - (
        {".mpg", ".mpeg"} if loader is ImageFolder else set()
    )  # Pillow decodes neither.
    assert len(from_folder(folder(*(f"a{end}" for end in endings)), column=loader.BASE_COLUMN_NAME)) == len(endings)
