"""Double quotes in delimited metadata enclose values or belong to them, whichever the file's writer meant."""

import csv
import io

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import last

from dscache import DscacheError, from_folder
from dscache.folder import sheets

LAYOUTS = [("file_name", "text", "votes"), ("file_name", "text"), ("text", "file_name")]


def rows_of(texts, layout=LAYOUTS[0]):
    rows = [{"file_name": f"{number}.png", "text": text, "votes": "2"} for number, text in enumerate(texts)]
    return [layout, *([row[name] for name in layout] for row in rows)]


def unquoted(texts, delimiter="\t", layout=LAYOUTS[0]):
    return "".join(delimiter.join(row) + "\n" for row in rows_of(texts, layout))


def quoted(texts, delimiter="\t", layout=LAYOUTS[0], **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows_of(texts, layout))
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content):
        for number in range(content.count(".png")):
            (tmp_path / f"{number}.png").write_bytes(b"pixels")
        (tmp_path / "metadata.tsv").write_bytes(content.encode())
        return from_folder(tmp_path)["text"][:]

    return load


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("delimiter", "\t|;")
@pytest.mark.parametrize(
    "texts",
    [
        ['"Open the door', "It rains.", 'and come in."', "Thanks."],
        ["It rains.", '"Never closed', "Thanks."],
        ['"Wait," he said.', "It rains."],
        ['"All of it is said."', "It rains."],
        ['"Yes, it is."', 'A 5" nail.'],
        ['"', "It rains.", '"'],
    ],
)
def test_quotes_in_a_file_without_quoting_are_text(load, texts, delimiter, layout):
    assert load(unquoted(texts, delimiter, layout)) == texts


def test_rows_that_lack_their_last_cells_are_not_swallowed(load):
    assert load('file_name\ttext\tvotes\n0.png\t"One\n\n1.png\ttwo"\n') == ['"One', 'two"']


def test_a_quote_may_close_in_the_next_cell(load):
    assert load('file_name|text|spoken\n0.png|"One|two"\n') == ['"One']


@pytest.mark.parametrize("delimiter", "\t|;,")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("text", ['"Wait," he said.', "one\ntwo", "one\n\ntwo{}three", "one{}two"])
def test_a_file_with_quoting_loads_without_a_note(load, text, quoting, delimiter):
    texts = [text.format(delimiter), "It rains."]
    assert load(quoted(texts, delimiter, LAYOUTS[1], quoting=quoting)) == texts and not last().notes


@pytest.mark.parametrize(
    ("content", "texts", "taken_as"),
    [
        (unquoted(['"One"', "two"]), ['"One"', "two"], "part of the text"),
        (unquoted(['"One"', '"two"']), ["One", "two"], "enclosing the value"),
        (unquoted(['"One, two"', "three"]).replace("\n", "\r\n"), ["One, two", "three"], "enclosing the value"),
    ],
)
def test_the_verdict_names_quotes_that_could_be_meant_either_way(load, content, texts, taken_as):
    assert load(content) == texts
    assert "line 2 has a value in double quotes" in last().notes[0] and taken_as in last().notes[0]


@pytest.mark.parametrize("content", [unquoted(['"One', 'two"', '"a ""b"""']), unquoted(['"One', 'two"'], ",")])
def test_rows_that_could_also_be_one_value_are_an_error(load, content):
    with pytest.raises(DscacheError, match=r"line 2 opens a double quote that closes in line 3.*use JSONL"):
        load(content)


def texts_of(*pieces):
    text = st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join)
    return st.lists(text.filter(str.strip), min_size=1, max_size=5)


def read(content):
    sheet = sheets.READERS[".tsv"](content.encode(), "metadata.tsv")
    return sheet.table["text"].to_pylist(), sheet.remark


@seed(1)
@settings(max_examples=400)
@given(
    texts_of("a", " ", '"', ",", "\t", "|", ";", "\n"),
    st.sampled_from("\t|;,"),
    st.sampled_from(LAYOUTS),
    st.booleans(),
)
def test_whatever_the_csv_module_writes_comes_back(texts, delimiter, layout, quotes_all):
    content = quoted(texts, delimiter, layout, quoting=csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL)
    assert read(content) == (texts, "")


@seed(1)
@settings(max_examples=400)
@given(texts_of("a", "b c", '"a', 'a"', ", a"), st.sampled_from("\t|;"), st.sampled_from(LAYOUTS))
def test_text_without_quoting_comes_back_unless_a_remark_names_the_doubt(texts, delimiter, layout):
    if not any('""' in text for text in texts):
        found, remark = read(unquoted(texts, delimiter, layout))
        assert found == texts or (remark and found == [text[1:-1] for text in texts])
