"""Metadata is read as people save it."""

import csv
import io
import unicodedata
from math import inf, isnan

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import last

from dscache import DscacheError, from_folder
from dscache.folder import sheets
from dscache.folder.account import Account
from dscache.folder.metadata import typed_column

CLEAN = "file_name,id,note,age\nsub/é.jpg,007,NA,3\na.jpg,8,ünï,\n"
ROWS = {"file_name": ["a.jpg", "sub/é.jpg"], "id": ["8", "007"], "note": ["ünï", "NA"], "age": [None, 3]}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ROWS["file_name"]:
        (tmp_path / name).write_bytes(b"pixels")
    return tmp_path


def described(root, content=None, name="metadata.csv", **options):
    if content is not None:
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return from_folder(root, **options).remove_columns("image").to_dict()


SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "a mark of UTF-8": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "a title": 'Photos; "best, so far\n\n' + CLEAN,
    "another heading": CLEAN.replace("file_name", "File_Name"),
    "dots and backslashes": CLEAN.replace("sub/", ".\\sub\\").replace("a.jpg", "./a.JPG"),
    "accents apart": CLEAN.replace("é", unicodedata.normalize("NFD", "é")),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_each_way_of_saving_a_csv_gives_the_same_rows(root, content):
    assert described(root, content, "Metadata.CSV") == ROWS
    assert not last().notes


def test_other_formats_give_the_same_rows(root):
    frame = pd.DataFrame(ROWS).astype({"age": "Int64", "note": "category"}).iloc[[1, 0]]
    frame.to_parquet(root / "table.parquet")
    for metadata in (frame, frame.set_index("file_name"), pa.table(ROWS), "table.parquet", root / "table.parquet"):
        assert described(root, metadata=metadata) == ROWS
    lines = frame.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n")
    assert described(root, lines.encode("utf-8-sig"), "metadata.jsonl") == ROWS


def test_each_split_may_have_metadata_of_its_own(tmp_path):
    for split, text in (("train", "file_name,id,extra\na.jpg,7,x"), ("test", "file_name;id\na.jpg;007")):
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.jpg").write_bytes(b"pixels")
        (tmp_path / split / "metadata.csv").write_text(text)
    splits = from_folder(tmp_path).remove_columns("image")
    assert splits["train"][0] == {"file_name": "train/a.jpg", "id": "7", "extra": "x"}
    assert splits["test"][0] == {"file_name": "test/a.jpg", "id": "007", "extra": None}


def test_a_listed_file_that_is_missing_is_an_error_unless_skipped(root):
    content = "file_name\na.jpg\né.jpg\n"
    with pytest.raises(OSError, match=r"metadata\.csv, line 3: é.jpg is listed but missing. Did you mean 'sub/é.jpg'"):
        described(root, content)
    assert described(root, on_error="skip") == {"file_name": ["a.jpg"]}
    assert set(last().notes) == {
        "1 file left out, listed but missing: é.jpg",
        "1 file left out, not in the metadata: sub/é.jpg",
    }


def test_the_metadata_settles_which_kind_is_meant(root):
    (root / "a.wav").write_bytes(b"sound")
    assert described(root, CLEAN) == ROWS and last().notes == ("1 file left out, of another kind: a.wav",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "line 2 is not UTF-8.*Save the file as UTF-8"),
        (CLEAN + "sub/../../b.jpg\n", "line 4: .* leads out of the folder. Move"),
        (CLEAN + "/b.jpg\n", "line 4: .* leads out of the folder"),
        (CLEAN + "C:\\b.jpg\n", "line 4: .* leads out of the folder"),
        (CLEAN + "b.jpg,1,a cat, asleep,2\n", "line 4 has 5 cells.*quotes"),
        (CLEAN + 'b.jpg,1,"open\n', "line 4 cannot be read"),
        ("\n", "is empty"),
        (CLEAN.replace("note", "id"), "two columns named 'id'"),
        (CLEAN.replace("file_name", "path"), "no column file_name.*file_column="),
    ],
)
def test_what_is_ambiguous_or_wrong_names_the_file_the_line_and_the_fix(root, content, message):
    with pytest.raises(DscacheError, match=rf"metadata\.csv.*{message}"):
        described(root, content, on_error="skip")


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1", " -2 ", None], [1, -2, None]),
        (["1", "2.5", "3.0", "0.00001", "1e-12"], [1.0, 2.5, 3.0, 0.00001, 1e-12]),
        (["TRUE", "false"], [True, False]),
        *((["1", text], ["1", text]) for text in ("007", "01.5", "+47", "1,5", "NA", "1_0", "1e999", "9" * 20)),
        (["3.50", "5E-01", ".5", "+2.25", "-0.00", "0.00", "-inf", "1e5"], [3.5, 0.5, 0.5, 2.25, 0.0, 0.0, -inf, 1e5]),
        ([f"{0.1:.18e}", f"{0.7:.17g}", "1", "1.0"], [0.1, 0.7, 1.0, 1.0]),
        (["+1", "-1", " "], [1, -1, None]),
        *((texts, texts) for texts in (["1.1", "1.10"], ["7", "1.200"], ["nan", "Nan"], ["3.14159265358979323846"])),
        (["0.5", str(2**53 + 1)], ["0.5", str(2**53 + 1)]),
    ],
)
def test_a_column_is_a_number_only_if_nothing_is_lost(texts, values):
    found = typed_column("column", pa.chunked_array([texts]), Account(skip=False), semicolons=False).to_pylist()
    assert found == values and list(map(type, found)) == list(map(type, values))


def test_nan_is_a_number_among_numbers(root):
    first, second = described(root, "file_name,seconds\na.jpg,NaN\nsub/é.jpg,2")["seconds"]
    assert isnan(first) and second == 2.0


def test_with_semicolons_a_comma_is_decimal_unless_it_may_separate_thousands(root):
    found = described(root, "file_name;seconds;votes\na.jpg;3,50;1,200\nsub/é.jpg;0,125;3,400")
    assert (found["seconds"], found["votes"]) == ([3.5, 0.125], ["1,200", "3,400"]) and len(last().notes) == 2


@pytest.mark.parametrize("odd", ["1.234", "1,5", "#DIV/0!"])
def test_a_column_that_is_nearly_numbers_stays_text_and_the_verdict_says_why(root, odd):
    (root / "b.jpg").write_bytes(b"pixels")
    assert described(root, f"file_name;size\na.jpg;{odd}\nb.jpg;2\nsub/é.jpg;3")["size"] == [odd, "2", "3"]
    assert last().notes == (f"The column 'size' stays text, because of the value {odd!r}.",)


@settings(max_examples=50)
@given(st.text('ab ,;\t"\r\né', min_size=1), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"]))
def test_any_text_in_a_cell_comes_back(text, delimiter, encoding):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows([["note", "file_name"], [text, "a.jpg"]])
    sheet = sheets.READERS[".csv"](buffer.getvalue().encode(encoding), "metadata.csv")
    assert sheet.table.to_pylist() == [{"note": text, "file_name": "a.jpg"}]
