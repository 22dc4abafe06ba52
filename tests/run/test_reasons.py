"""The reasons in verdicts, and the messages of errors."""

from datetime import datetime, timezone
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset, Image, Value
from IPython.core.interactiveshell import InteractiveShell
from support import called, calls, last, numbers, picture, switched

import dscache
from dscache import cached_map, progress

STREAM = pytest.param("stream", marks=[pytest.mark.slow, pytest.mark.loads_torch])
SECRET = "hf_" + "aB3" * 12


@pytest.fixture
def cell():
    """Runs a cell, and returns the reports of its steps."""
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext dscache\nimport dscache\nfrom support import *\nraw = numbers(8)").raise_error()

    def run(code):
        before = len(dscache.history())
        shell.run_cell(code, store_history=True).raise_error()
        return dscache.history()[before:]

    yield run
    shell.run_cell("%unload_ext dscache")
    InteractiveShell.clear_instance()


def ask(row):
    return {"size": len(Path("prompt.txt").read_text()) + row["n"]}


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("way", ["read", "preview first", "depends_on", STREAM])
def test_an_edited_text_file_shows_its_words_and_they_are_stored_nowhere(way, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    dscache.set_remote(tmp_path / "remote")
    for words in ("a single word", "three nouns"):
        Path("prompt.txt").write_text(f"token: sesame{len(words)}\nUse {SECRET}. Answer with {words}.")
        if way == "preview first":
            dscache.preview(numbers(9), ask, rows=2)
        if way == "stream":
            list(cached_map(numbers(3).to_iterable_dataset(), ask))
        else:
            cached_map(numbers(9), ask, depends_on=[Path("prompt.txt")] if way == "depends_on" else [])
    verdict = str(last())
    assert "prompt.txt changed" in verdict and "with a single word." in verdict and "with three nouns." in verdict
    assert "sesame" not in verdict and SECRET[-12:] not in verdict
    assert not any(words in stored(cache) + stored(tmp_path / "remote") for words in (b"single word", b"three nouns"))


def test_the_words_are_those_of_the_last_run_and_never_those_of_a_file_of_credentials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in ("first", "second", "first", "third"):
        Path("prompt.txt").write_text(text)
        Path("api_key.txt").write_text(text * 2)
        cached_map(numbers(2), ask)
        cached_map(numbers(2), lambda row: {"size": len(Path("api_key.txt").read_text())})
    assert [report.changes[0].detail for report in dscache.history()[-2:]] == ["- first\n+ third", ""]


def test_a_cast_names_its_column(tmp_path):
    photos = Dataset.from_dict({"image": [picture(tmp_path / "a.png")], "n": [1]}).cast_column("image", Image())

    def bands(row):
        return {"bands": len(row["image"].getbands()) + row["n"]}

    cached_map(photos, bands)
    cached_map(photos := photos.cast_column("image", Image(mode="L")), bands)
    assert "the column image was cast" in str(last()) and "mode='L'" in str(last()) and last().rows_changed == 1
    cached_map(photos.cast_column("n", Value("float32")), bands)
    assert "the column n was cast" in str(last())


def test_a_switch_is_one_change_and_two_edits_show_no_header(cell):
    code = "def twice(batch):\n    a = {0}\n    b = a\n    c = b\n    return {{'x': [c * {0}] * len(batch['n'])}}"
    step = "%%cached_map {}\nout = raw.map(twice, batched=True)"
    cell(code.format(1)), cell(step.format(""))
    cell(code.format(2))
    assert "@@" not in str(*cell(step.format("--per-row")))
    assert str(*cell(step.format("--batch-size 3"))).splitlines()[0].endswith(": per_row was switched off")


def test_a_function_that_is_swapped_under_one_variable_is_an_edit(cell):
    cell("def clean_v1(row):\n    return {'x': row['n']}\ndef clean_v2(row):\n    return {'x': min(row['n'], 5)}")
    cell("%%cached_map\ncleaned = raw.map(clean_v1)")
    (swapped,) = cell("%%cached_map\n# cleaned = raw.map(clean_v1)\ncleaned = raw.map(clean_v2)")
    assert "clean_v2 replaces clean_v1" in str(swapped) and "min(" in str(swapped)
    assert swapped.rows_changed == 2 and swapped.accept_token
    cell("%%cached_map\ncleaned = raw.map(clean_v1)")
    assert [(it.before, it.after) for it in dscache.diff("cleaned").examples] == [(5, 6), (5, 7)]
    cell("%%cached_map\nds = raw.map(clean_v1)")
    assert cell("%%cached_map\nds = raw.map(clean_v2)\nds = ds.map(clean_v1)")[0].rows_changed is None


def test_explain_finds_the_step_of_a_cell(cell):
    cell("def add(row, more):\n    return {'x': row['n'] + more}")
    cell("%%cached_map\nadded = raw.map(add, fn_kwargs={'more': 1})")
    cell("%%cached_map\nreport = dscache.explain(raw, add, fn_kwargs={'more': 2})")
    cell("assert report.name == 'added' and report.accept_token")


def test_keywords_are_flags_and_reach_only_the_steps_that_take_them(cell, tmp_path):
    cell("def flaky(row):\n    called()\n    assert calls_so_far() > 1\n    return {'x': 1}")
    steps = "made = type(raw).from_generator(lambda: [{'n': 1}])\nout = made.map(flaky, ignore=['calls_so_far'])"
    cell(f"%%cached_map --retries 1 --max-concurrency 2 --remove-columns n --cache-dir {tmp_path}\n{steps}")
    assert calls() == 2 and list(tmp_path.glob("recipes/*"))
    cell("assert out.column_names == ['x']")
    with pytest.raises(ValueError, match="give a whole number"):
        cell("%%cached_map --retries many\npass")
    with pytest.raises(ValueError, match="stands for one function"):
        cell("%%cached_map --new-fingerprint v1\na = raw.map(lambda r: {'x': 1})\nb = raw.map(lambda r: {'x': 2})")


def test_a_token_need_suit_only_one_step_of_a_cell(cell, capsys):
    steps = "a = raw.map(lambda r: {{'x': r['n'] + {0}}})\nb = raw.map(lambda r: {{'y': r['n'] * {1}}})"
    cell("%%cached_map\n" + steps.format(0, 1))
    cell("token = dscache.explain(raw, lambda r: {'x': r['n'] + int()}, name='a').accept_token")
    token = InteractiveShell.instance().user_ns["token"]
    reports = cell(f"%%cached_map --accept {token}\n" + steps.format("int()", 2))
    assert [it.status for it in reports] == ["hit", "miss"] and "does nothing" not in capsys.readouterr().out
    cell("%%cached_map --accept 12345678\n" + steps.format(1, 3))
    assert capsys.readouterr().out.count("does nothing") == 1


def test_a_failed_row_names_its_file(tmp_path):
    files = [picture(tmp_path / f"{n}.png") for n in range(2)]
    photos = Dataset.from_dict({"image": files, "n": [1, 0]}).cast_column("image", Image())
    cached_map(photos, lambda row: {"x": row["image"].width / row["n"]}, on_error="skip")
    assert f"row 1 ({files[1]}): ZeroDivisionError" in str(last())


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (
            [datetime(2024, 5, 1, 9, minute, tzinfo=timezone.utc) for minute in (0, 7)],
            "is now 2024-05-01 09:07:00+00:00",
        ),
        (["word " * 50 + middle + " word" * 50 for middle in ("old", "new")], "word new word"),
        ([[0] * 50 + [end] for end in (1, 2)], "is now [… 0 0 2]"),
    ],
)
def test_verify_shows_the_place_where_two_values_differ(values, shown, monkeypatch):
    def vary(row):
        called()
        return {"out": values[switched("later")]}

    cached_map(numbers(1), vary)
    monkeypatch.setattr("sys._test_switch_later", True, raising=False)
    with pytest.raises(dscache.DscacheError) as raised:
        cached_map(numbers(1), vary, mode="verify")
    assert shown in str(raised.value)


def test_errors_spell_out_escape_codes_and_name_the_way_from_a_frame(tmp_path):
    with pytest.raises(dscache.DscacheError, match=r"gone\\x1b\[2J"):
        cached_map(numbers(1), ask, depends_on=[tmp_path / "gone\x1b[2J"])
    with pytest.raises(TypeError, match="from_pandas"):
        cached_map(pd.DataFrame({"n": [1]}), ask)


def test_a_terminal_gets_the_note_of_a_stream_once_and_no_stray_comma(capsys, monkeypatch):
    monkeypatch.setattr(progress, "bars_enabled", lambda: True)
    with progress.Progress("scored", is_lazy=True) as shown:
        shown.note("It draws.", urgent=True)
        shown.finish(progress.Run(dscache.Report("scored", "miss", notes=("It draws.",))))
    printed = capsys.readouterr().err
    assert printed.count("It draws.") == 1 and "scored 0 rows" in printed
