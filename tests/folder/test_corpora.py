"""Corpora load as they are shipped: with tables of their own, several files in a row, and files beside each one."""

import os

import pandas as pd
import pytest
from datasets import Audio, Image, List, Value
from support import called, calls, last, picture

from dscache import DscacheError, cached_map, from_folder, history, save_to_disk

SIDECARS = {"text": "{stem}.txt", "mask": "../masks/{stem}.png"}


def table(dataset, *columns):
    return [tuple(row.values()) for row in dataset.data.table.select(columns).to_pylist()]


def paths(dataset, column):
    return [value and os.path.basename(value["path"]) for value in dataset.data[column].to_pylist()]


@pytest.fixture
def common_voice(folder):
    header = "client_id\tpath\tsentence\tage\n"
    tables = {
        "train.tsv": f'{header}ab\t1.mp3\t"Open the door\t\ncd\t0.mp3\tand come in."\tteens\n',
        "dev.tsv": f"{header}ef\t2.mp3\tIt rains.\t\n",
        "other.tsv": header,
    }
    return folder("clips/0.mp3", "clips/1.mp3", "clips/2.mp3", tables)


@pytest.mark.parametrize("inner", ["", "clips"])
def test_each_split_may_have_a_table_with_its_own_column_for_the_file(common_voice, inner):
    tables = {split: common_voice / f"{split}.tsv" for split in ("train", "dev", "other")}
    speech = from_folder(common_voice / inner, metadata=tables, file_column="path")
    start = "" if inner else "clips/"
    assert {split: table(rows, "file_name", "sentence") for split, rows in speech.items()} == {
        "train": [(f"{start}0.mp3", 'and come in."'), (f"{start}1.mp3", '"Open the door')],
        "dev": [(f"{start}2.mp3", "It rains.")],
        "other": [],
    }
    assert speech["dev"].features == speech["train"].features and speech["dev"].features["audio"] == Audio()


def test_messages_name_the_argument_that_takes_a_table(common_voice):
    from_folder(common_voice)
    assert "metadata='dev.tsv'" in last().notes[-1]
    for given in ("train.tsv", pd.DataFrame({"path": ["0.mp3"]})):
        with pytest.raises(DscacheError, match=r"no column file_name.*path.*file_column="):
            from_folder(common_voice, metadata=given)


def test_the_paths_of_a_table_may_start_at_its_split(folder):
    root = folder("train/a.png", "test/a.png", {"train/list.csv": "file_name\na.png", "t.csv": "file_name\na.png"})
    photos = from_folder(root, metadata={"train": "train/list.csv", "test": "t.csv"})
    assert [split["file_name"][:] for split in photos.values()] == [["train/a.png"], ["test/a.png"]]
    (root / "test/a.png").unlink()
    with pytest.raises(OSError, match="listed but missing"):
        from_folder(root, metadata={"train": "train/list.csv", "test": "t.csv"})


def test_a_file_with_ids_and_no_header_loads_by_position(folder):
    lines = 'LJ1-1|Printing, in 1469;|Printing, in fourteen sixty-nine;\nLJ1-2|"the art|"the art\n'
    root = folder(
        "wavs/LJ1-1.wav", "wavs/LJ1-2.wav", "wavs/LJ1-2.txt", "a.png", "b.png", "c.png", {"metadata.csv": lines}
    )
    with pytest.raises(DscacheError, match="no header, give its position, such as file_column=0"):
        from_folder(root)
    assert table(from_folder(root, file_column=0), "file_name", "column_1") == [
        ("wavs/LJ1-1.wav", "Printing, in 1469;"),
        ("wavs/LJ1-2.wav", '"the art'),
    ]


def test_a_name_without_its_extension_must_leave_one_file(folder):
    root = folder("1.wav", "1.flac", "2.wav", {"metadata.jsonl": [{"audio": 1, "file_name": "x"}, {"audio": 2}]})
    with pytest.raises(DscacheError, match=r"line 1: 1 could be 1.flac or 1.wav.*pattern="):
        from_folder(root, file_column="audio")
    assert from_folder(root, file_column="Audio", pattern="*.wav")["file_name"][:] == ["1.wav", "2.wav"]
    (root / "2.wav").unlink()
    with pytest.raises(OSError, match="line 2: 2 is listed but missing"):
        from_folder(root, file_column="audio", pattern="*.wav")


def test_a_listed_file_may_be_hidden_only_if_it_is_media(folder):
    root = folder(".old/a.png", "scan", ".token", {"metadata.csv": "file_name\n.old/a.png\nscan\n.token"})
    assert from_folder(root, on_error="skip")["file_name"][:] == [".old/a.png", "scan"]


def test_only_a_row_that_is_repeated_exactly_gets_a_note(folder):
    root = folder("a.png", "b.png", {"metadata.csv": "file_name,text\nb.png,two\na.png,one\nb.png,one\n"})
    assert table(from_folder(root), "file_name", "text") == [("a.png", "one"), ("b.png", "two"), ("b.png", "one")]
    assert (last().summary, last().notes) == ("2 files loaded: 2 added", ())
    assert len(from_folder(folder({"metadata.csv": "file_name,text\nb.png,two\na.png,two\n./b.png,two\n"}))) == 3
    assert last().notes == ("1 row repeated exactly, and kept: b.png at metadata.csv, line 4",)


def test_further_files_are_media_of_their_own_kind_and_are_saved(folder, tmp_path):
    rows = [{"file_name": "a.png", "mask_file_name": "m.png", "voice_file_names": ["v.wav"], "old_file_name": "x.jpg"}]
    root = folder("a.png", "m.png", "v.wav", {"metadata.jsonl": rows})
    photos = from_folder(root)
    assert (photos.features["voice"], photos.features["old_file_name"]) == (List(Audio()), Value("string"))
    assert last().notes == (
        "The column 'old_file_name' stays text, because 'x.jpg' is not a media file in the folder.",
    )
    assert save_to_disk(photos, tmp_path / "saved").data["mask"][0]["bytes"].as_py() == (root / "m.png").read_bytes()
    picture(root / "m.png", seed=1)
    assert from_folder(root)._fingerprint != photos._fingerprint and last().summary == "3 files loaded: 1 changed"


def test_a_further_file_that_is_missing_or_outside_fails_as_the_first_would(folder):
    text = "file_name,mask_file_name\na.png,m.png\nb.png,gone.png\n"
    root = folder("a.png", "b.png", "m.png", "../outside.png", {"metadata.csv": text})
    with pytest.raises(OSError, match=r"line 3: gone.png is listed but missing"):
        from_folder(root)
    assert from_folder(root, on_error="skip")["file_name"][:] == ["a.png"]
    assert "1 file left out, in a row with a file that failed: b.png" in last().notes and last().failures[0].row == 1
    with pytest.raises(ValueError, match=r"line 2: ../outside.png leads out of the folder"):
        from_folder(folder({"metadata.csv": "file_name,mask_file_name\na.png,../outside.png"}))


@pytest.mark.parametrize("second", [{"a": 2}, {"a": 2, "b": [1]}])
def test_splits_may_differ_in_a_nested_key(folder, second):
    train = [{"file_name": "a.png", "more": {"a": 1}}, {"file_name": "a.png", "more": second}]
    test = [{"file_name": "a.png", "more": {"c": "x"}}]
    photos = from_folder(
        folder("train/a.png", "test/a.png", {"train/metadata.jsonl": train, "test/metadata.jsonl": test})
    )
    values = [more for split in photos.values() for more in split["more"]]
    assert [{key: value for key, value in more.items() if value} for more in values] == [{"a": 1}, second, {"c": "x"}]


def test_a_row_with_no_file_is_kept_unless_it_lies_in_no_split(folder):
    root = folder("train/a.png", {"metadata.jsonl": [{"file_name": "train/a.png"}, {"file_name": None, "text": "b"}]})
    assert paths(from_folder(root, splits=False), "image") == [None, "a.png"] and "line 2" in last().notes[0]
    folder("test/c.png", {"test/metadata.jsonl": [{"file_name": "c.png"}]})
    assert from_folder(root).num_rows == {"train": 1, "test": 1} and "line 2" in last().notes[0]


def test_a_row_of_a_csv_file_may_have_no_file(folder):
    photos = from_folder(folder("a.png", {"metadata.csv": "file_name,text\na.png,one\n,two\n"}))
    assert table(photos, "file_name", "text") == [(None, "two"), ("a.png", "one")] and "line 3" in last().notes[0]


def test_the_metadata_may_have_a_column_with_the_name_of_the_media(folder):
    speech = from_folder(folder("a.wav", {"metadata.csv": "audio,file_name\nraw/a.sph,a.wav\n"}))
    assert (speech.features["audio"], table(speech, "audio_1")) == (Audio(), [("raw/a.sph",)])


def test_further_files_need_no_known_extension(folder):
    text = "file_name,mask_file_name,noise_file_name,text_file_name\na.wav,b.dat,c,d.txt\n"
    root = folder("a.wav", "b.png", "c", "d.txt", {"metadata.csv": text})
    (root / "b.png").rename(root / "b.dat")
    features = from_folder(root).features
    assert [features.get(name) for name in ("mask", "noise", "text")] == [Image(), Audio(), None]


def test_a_row_is_in_the_split_of_its_table_wherever_its_file_lies(folder):
    tables = {f"{split}/metadata.csv": f"file_name,snr\n../all/{split[1]}.png,NaN\n" for split in ("train", "test")}
    photos = from_folder(folder("all/r.png", "all/e.png", tables))
    assert {name: paths(split, "image") for name, split in photos.items()} == {"train": ["r.png"], "test": ["e.png"]}
    assert photos["train"].features["snr"] == Value("float64")


def test_loads_with_other_metadata_are_other_steps(folder):
    root = folder("a.png", "b.png", "c.png", {"a.csv": "file_name\na.png", "b.csv": "file_name\nb.png"})
    givens = ["a.csv", root / "b.csv", None, *(pd.DataFrame({"file_name": [name]}) for name in ("a.png", "b.png"))]
    for reason in ("added", "no change"):
        for given in givens:
            from_folder(root, metadata=given)
            assert reason in last().summary and "removed" not in last().summary
    assert [report.name for report in history()[:3]] == ["data (a.csv)", "data (b.csv)", "data"]
    from_folder(root, metadata=pd.DataFrame({"file_name": ["b.png", "c.png"]}))
    assert last().summary.startswith("2 files loaded: 1 added")


@pytest.fixture
def pairs(folder):
    texts = {"images/a.txt": "\ufeffA cat.\r\nAsleep.\r\n", "images/b.TXT": "007"}
    return folder("images/a.png", "images/b.png", "masks/a.png", "masks/b.png", texts)


@pytest.mark.parametrize("inner", ["", "images"])
def test_sidecars_give_text_and_media_and_are_no_rows(pairs, inner):
    photos = from_folder(pairs / inner, sidecars=SIDECARS, labels=False, check_media=True)
    assert photos["text"][:] == ["A cat.\nAsleep.", "007"] and photos.features["mask"] == Image()
    assert photos[1]["mask"].filename == str(pairs / "masks" / "b.png") and not last().notes


def test_an_edited_caption_costs_one_row(pairs):
    def count_words(row):
        called()
        return {"words": len(row["text"].split()), "width": row["mask"].width}

    cached_map(from_folder(pairs, sidecars=SIDECARS), count_words)
    (pairs / "images/a.txt").write_text("A cat, wide awake now.")
    photos = from_folder(pairs, sidecars=SIDECARS)
    assert last().summary == "6 files loaded: 1 changed"
    assert cached_map(photos, count_words)["words"][:] == [5, 1] and calls() == 2 + 1


@pytest.mark.parametrize(("content", "message"), [(None, "'text' of images/a.png.*missing"), (b"caf\xe9", "not UTF-8")])
def test_a_sidecar_that_is_missing_or_no_text_fails_its_row(pairs, content, message):
    (pairs / "images/a.txt").unlink() if content is None else (pairs / "images/a.txt").write_bytes(content)
    with pytest.raises(DscacheError, match=message):
        from_folder(pairs, sidecars=SIDECARS)
    assert paths(from_folder(pairs, sidecars=SIDECARS, on_error="skip"), "mask") == ["b.png"]
    assert last().summary == "3 files loaded: 3 added; 3 left out"


def test_the_verdict_names_the_sidecars_that_would_take_what_is_left_out(folder):
    from_folder(folder("a.png", "a.txt", "b.png", "b.txt"))
    assert last().notes[-1].endswith("pass sidecars={'text': '{stem}.txt'}.")


def test_sidecars_go_with_ids_in_metadata(folder):
    root = folder("a.wav", "a.png", "z.png", {"metadata.csv": "file_name,take\na,1\na,2"})
    songs = from_folder(root, sidecars={"cover": "{stem}.png"})
    assert (paths(songs, "audio"), paths(songs, "cover")) == (["a.wav"] * 2, ["a.png"] * 2)
    assert last().notes == ("1 file left out, a sidecar of no row: z.png",)
