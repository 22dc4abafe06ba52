"""`from_folder` accounts for every file."""

import os
import pickle
import shutil

import pytest
from datasets import Audio, ClassLabel, DatasetDict, Image, Video
from support import last, picture

import dscache
from dscache import DscacheError, from_folder


def names(dataset):
    return dataset.data["file_name"].to_pylist()


def test_files_come_in_order_whatever_words_their_names_hold(folder):
    photos = from_folder(folder("b_test.png", "train.PNG", "a.png", "val-1.Png"))
    assert names(photos) == ["a.png", "b_test.png", "train.PNG", "val-1.Png"]
    assert photos.column_names == ["image", "file_name"] and photos.features["image"] == Image()
    assert pickle.loads(pickle.dumps(photos))[0]["image"].size == (4, 4)


@pytest.mark.parametrize(("name", "column", "feature"), [("a.WAV", "audio", Audio()), ("a.mp4", "video", Video())])
def test_the_column_follows_the_kind_of_file(folder, name, column, feature):
    assert from_folder(folder(name)).features[column] == feature


def test_recordings_with_the_extension_of_video_can_be_audio(folder):
    assert names(from_folder(folder("a.webm", "b.wav"), column="audio")) == ["a.webm", "b.wav"]


def test_litter_is_passed_over_and_other_files_are_named(folder):
    litter = [".DS_Store", "._a.png", "Thumbs.db", "__MACOSX/a.png", ".git/b.png", "a.png:Zone.Identifier"]
    assert names(from_folder(folder("a.png", "notes.txt", *litter[: -1 if os.name == "nt" else None]))) == ["a.png"]
    assert str(last()).splitlines() == [
        "data  miss      1 file loaded: 1 added; 1 left out",
        "    note: 1 file left out, of another kind: notes.txt",
    ]


def test_the_verdict_counts_what_changed_since_last_time(folder):
    root = folder("a.png", "b.png", "c.png", "d.png")
    first = from_folder(root)
    os.utime(root / "a.png", (1, 1))
    assert from_folder(root)._fingerprint == first._fingerprint
    assert (last().status, last().summary) == ("hit", "4 files loaded: no change")
    picture(root / "b.png", seed=1, side=4)
    assert from_folder(root)._fingerprint != first._fingerprint
    (root / "c.png").unlink()
    picture(root / "d.png", seed=2, side=4)
    from_folder(folder("e.png", "f.png"))
    assert (last().status, last().summary) == ("partial", "5 files loaded: 2 added, 1 changed, 1 removed")


def test_a_damaged_listing_costs_only_the_comparison(folder, cache):
    from_folder(root := folder("a.png"))
    for listing in (cache / "listings").iterdir():
        listing.write_bytes(listing.read_bytes()[:-3])
    assert names(from_folder(root)) == ["a.png"] and last().status == "miss"


def test_two_kinds_of_media_need_a_pattern(folder):
    root = folder("a.wav", "b.FLAC", "cover.png")
    with pytest.raises(ValueError, match=r"pattern=\['\*.flac', '\*.wav'\]"):
        from_folder(root)
    assert names(from_folder(root, pattern=["*.flac", "*.wav"])) == ["a.wav", "b.FLAC"]
    assert last().notes == ("1 file left out, of another kind: cover.png",)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.png", ["a.png", "x/b.PNG", "x/y/c.png"]),
        ("x/*", ["x/b.PNG"]),
        ("./*.png", ["a.png"]),
        ("x/**/c.*", ["x/y/c.png"]),
    ],
)
def test_a_pattern_is_a_glob(folder, pattern, expected):
    assert names(from_folder(folder("a.png", "x/b.PNG", "x/y/c.png", "x/d.txt"), pattern=pattern)) == expected


def test_an_unknown_extension_loads_with_a_pattern_and_a_column(folder):
    assert from_folder(folder("a.scan"), pattern="*.scan", column="image").features["image"] == Image()


def test_subfolders_are_labels_even_if_one_is_called_train(folder):
    photos = from_folder(folder("train/a.png", "bus/b.png"))
    assert photos.features["label"] == ClassLabel(names=["bus", "train"]) and photos["label"][:] == [0, 1]


def test_splits_come_from_folders_and_share_their_labels(folder):
    splits = from_folder(folder("Train/cat/a.png", "Train/dog/test.png", "val/dog/c.png", "preview.png"))
    assert isinstance(splits, DatasetDict) and list(splits) == ["train", "validation"]
    assert names(splits["validation"]) == ["val/dog/c.png"] and splits["validation"]["label"][:] == [1]
    assert last().notes == ("1 file left out, outside the folders of the splits: preview.png",)


@pytest.mark.parametrize("splits", [None, False])
def test_splits_never_become_labels(folder, splits):
    loaded = from_folder(folder("train/a.png", "test/b.png"), splits=splits)
    assert (loaded["train"] if splits is None else loaded).column_names == ["image", "file_name"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("data/train/cat/a data/test/dog/b docs/figure", {"train": ["cat"], "test": ["dog"]}),
        ("train_and_test/train/cat/a train_and_test/test/dog/b", {"train": ["cat"], "test": ["dog"]}),
        ("cat/Train/a cat/val/b dog/train/c", {"train": ["cat", "dog"], "validation": ["cat"]}),
        ("v1/train/images/cat/a v1/test/images/dog/b", {"train": ["cat"], "test": ["dog"]}),
        ("train/a more/test/b", {"train": None, "test": None}),
        ("data/train/a data/test/b", {"train": None, "test": None}),
        ("corpus/dev-clean/a corpus/dev-other/b", {"dev-clean": None, "dev-other": None}),
        ("images/cat/a images/dog/b", {None: ["cat", "dog"]}),
        ("home/2020/a work/dev/b", {None: None}),
    ],
)
def test_splits_and_labels_may_lie_deeper(folder, files, expected):
    loaded = from_folder(folder(*(f"{name}.png" for name in files.split())))
    splits = loaded if isinstance(loaded, DatasetDict) else {None: loaded}
    assert expected == {
        name: split.features["label"].int2str(split["label"][:]) if "label" in split.features else None
        for name, split in splits.items()
    }


@pytest.mark.parametrize("top", ["", "v1/"])
def test_a_folder_beside_the_splits_is_left_out_unless_asked_for(folder, top):
    root = folder(f"{top}train/a.png", f"{top}test/b.png", f"{top}unlabeled/c.png")
    assert from_folder(root).num_rows == {"train": 1, "test": 1} and "splits=True" in last().notes[1]
    assert list(from_folder(root, splits=True)) == ["train", "test", "unlabeled"]
    assert len(from_folder(root, splits=False)) == 3


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ("train/a test_tube/b cat/c dog/d owl/e", "splits=True"),
        ("train/a more/test/b other/c", "pattern="),
        ("cat/train_1 dog/test_2", "pattern="),
        ("train_1 test_2", "splits=True"),
    ],
)
def test_splits_are_never_mixed_without_a_word(folder, files, fix):
    loaded = from_folder(folder(*(f"{name}.png" for name in files.split())))
    assert len(loaded) == len(files.split()) and fix in last().notes[0]


def test_words_in_the_names_of_files_give_splits_when_asked(folder):
    root = folder("all/1_val.png", "all/train_1.png", "all/train_2.png")
    assert from_folder(root, splits=True).num_rows == {"train": 2, "validation": 1}


def test_any_folders_can_be_splits(folder):
    splits = from_folder(folder("day/a.png", "day 2/b.png"), splits=True)
    assert {name: names(split) for name, split in splits.items()} == {"day": ["day/a.png"], "day 2": ["day 2/b.png"]}


def test_uneven_depths_give_labels_only_when_asked(folder):
    root = folder("a.png", "cat/b.png", "dog/small/c.png")
    assert "label" not in from_folder(root).features and "labels=True" in last().notes[0]
    assert from_folder(root, labels=True)["label"][:] == [None, 0, 1]


@pytest.mark.skipif(os.name == "nt", reason="links need special rights there")
def test_links_are_followed_but_not_in_circles_and_a_broken_one_is_named(folder, tmp_path):
    root = folder("x/a.png")
    shutil.copytree(root / "x", tmp_path / "elsewhere")
    (root / "y").symlink_to(tmp_path / "elsewhere")
    (root / "x/again").symlink_to(root)
    (root / "x/b.png").symlink_to("gone")
    os.mkfifo(root / "x/c.png")
    assert names(from_folder(root)) == ["x/a.png", "y/a.png"]
    assert last().notes == ("2 files left out, unreadable: x/b.png (a broken link), x/c.png (not a regular file)",)


@pytest.mark.skipif(os.name == "nt", reason="links need special rights there")
def test_folders_that_link_to_each_other_give_each_file_once(folder):
    root = folder("b/1.png", "c/2.png", "../beside/3.png")
    for link, target in {"a": "c", "b/to-c": "../c", "c/to-b": "../b", "up": ".."}.items():
        (root / link).symlink_to(target)
    assert names(from_folder(root)) == ["b/1.png", "c/2.png"] and "a/, b/to-c/, c/to-b/" in last().notes[0]
    assert names(from_folder(root, pattern="a/*")) == ["a/2.png"]
    assert names(from_folder(folder({"metadata.csv": "file_name\nb/to-c/2.png"}))) == ["b/to-c/2.png"]


def test_a_rare_extension_is_loaded_but_does_not_make_a_second_kind(folder):
    assert names(from_folder(folder("a.png", "a.raw", "b.ras"))) == ["a.png", "b.ras"]


def test_check_media_raises_or_sets_aside_what_does_not_decode(folder):
    root = folder("a.png", "b.jpg")
    assert len(from_folder(root)) == 2
    with pytest.raises(ValueError, match=r"b\.jpg does not decode.*on_error"):
        from_folder(root, check_media=True)
    for _ in range(2):
        assert names(from_folder(root, check_media=True, on_error="skip")) == ["a.png"]
        assert last().notes == ("1 file left out, unreadable: b.jpg",) and last().failures[0].row == 1


def test_a_folder_in_which_every_file_fails_is_an_error(folder):
    with pytest.raises(ValueError, match="No file of"):
        from_folder(folder("a.jpg"), check_media=True, on_error="skip")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("date", {}, "Did you mean 'data'"),
        ("data/a.png", {}, "Cannot list"),
        ("data/text", {}, "holds no image, audio or video files"),
        ("data", {"pattern": "*.jpg"}, "No file .* matches"),
        ("data", {"labels": True}, "no file lies in one"),
        ("data", {"labels": "label"}, "labels must be"),
        ("data", {"splits": True}, "has none"),
        ("data", {"column": "file_name"}, "Two columns"),
        ("data", {"metadata": {}}, "maps splits to tables"),
        ("data", {"file_column": "path"}, "has none. Pass it as metadata="),
        ("data", {"file_column": True}, "file_column must be"),
        ("data", {"sidecars": "{stem}.txt"}, "sidecars must be a dict"),
        ("data", {"sidecars": {"text": "{id}.txt"}}, "may hold only"),
        ("data", {"sidecars": {"text": "/notes/{stem}.txt"}}, "must start at each file's folder"),
        ("data", {"sidecars": {"text": "../../{stem}.txt"}}, "leads out of"),
        ("data", {"sidecars": {"copy": "{name}"}}, "no sidecar is the file itself"),
        ("data", {"sidecars": {"image": "text/b.txt"}}, "Two columns.*name the sidecar otherwise"),
        ("data", {"metadata": 3}, "metadata must be"),
        ("data", {"metadata": "absent.csv"}, "cannot be read"),
    ],
)
def test_bad_input_is_named(folder, tmp_path, path, options, message):
    folder("a.png", "text/b.txt")
    with pytest.raises(DscacheError, match=message):
        dscache.from_folder(tmp_path / path, **options)
