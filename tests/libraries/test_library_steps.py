"""The maps, filters and generators that a library runs go through dscache, and never fail where stock works."""

import errno
import importlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict, Value, load_from_disk
from support import called, calls, last, numbers, on_disk, run, tags

import dscache

WAYS = ["attribute", "property", "getattr", "helper", "alias", "method", "called method", "partial method"]
WAYS += ["keyword", "positional", "fn_kwargs", "default", "held method", "given method", "given self"]
WAYS += ["self in a helper"]
TIMES = re.compile(r"(, saved| in) [\d.]+ (ms|s)\b")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python") / "site-packages"
    (folder / "coach").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("coach.txt"), folder / "coach" / "__init__.py")
    (folder / "coach-1.0.dist-info").mkdir()
    (folder / "coach-1.0.dist-info" / "METADATA").write_text("Name: coach\nVersion: 1.0\n")
    (folder / "coach-1.0.dist-info" / "RECORD").write_text("coach/__init__.py,,\n")
    return folder


@pytest.fixture
def coach(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    Path("note.txt").write_text("old")
    dscache.enable()
    yield importlib.import_module("coach")
    dscache.disable()
    del sys.modules["coach"]


def story(steps):
    return [(report.name, report.status, report.rows_computed) for report in dscache.history()[-steps:]]


def template(row):
    with open("note.txt") as file:
        return file.read() + row["text"]


def test_a_trainer_computes_only_new_rows_and_sees_an_edited_file(coach):
    coach.Trainer(numbers(5), coach.Config(), template)
    labels = ["Trainer: formatting_func", "Trainer: tokenize", "Trainer: filter", "Trainer: filter"]
    assert story(4) == [(label, "miss", 5) for label in labels]
    coach.Trainer(numbers(8), coach.Config("other", 0.5), template)
    assert story(4) == [(label, "partial", 3) for label in labels]
    assert calls() == 8
    Path("note.txt").write_text("new")
    assert coach.Trainer(numbers(8), coach.Config(), template).dataset[0]["ids"] == list(b"newrow 0")


def test_a_changed_setting_is_named_and_a_librarys_own_variable_counts(coach):
    coach.Trainer(numbers(3), coach.Config())
    coach.Trainer(numbers(3), coach.Config(max_length=50))
    assert "max_length: 100 -> 50" in str(last())
    coach.configure("!")
    assert coach.Trainer(numbers(3), coach.Config()).dataset[0]["ids"] == list(b"row 0!")


@pytest.mark.parametrize("way", WAYS)
def test_args_and_self_count_by_the_attributes_that_are_read(coach, way):
    def cut(*settings):
        return coach.Trainer(None, coach.Config(*settings)).run(numbers(2), way)["cut"][0], last().status

    assert cut("a", 0.1, 3) == ("row", "miss")
    assert cut("b", 0.2, 3) == ("row", "hit")
    assert cut("b", 0.2, 2) == ("ro", "miss")


@pytest.mark.forks
def test_workers_agree_on_the_key(coach):
    coach.Trainer(numbers(6), coach.Config(num_proc=2))
    assert coach.Trainer(numbers(6), coach.Config("other")).dataset[5]["ids"] == list(b"row 5")
    assert calls() == 6
    assert not any(report.notes for report in dscache.history())


def test_the_steps_of_two_trainers_are_not_edits_of_each_other(coach):
    coach.Trainer(numbers(3), coach.Config())
    coach.Judge(numbers(3), coach.Config(max_length=50))
    assert (last().name, last().reason, last().changes) == ("Judge: filter", "first run", ())


def test_state_in_a_librarys_object_is_never_reused(coach):
    for count in (3, 5):
        numberer = coach.Numberer()
        assert list(numberer.number(numbers(count))["number"]) == list(range(1, count + 1))
        assert (calls(), numberer._count, len(last().notes)) == (count, count, 1)


@pytest.mark.forks
def test_state_in_workers_gives_what_stock_gives(coach):
    for _ in range(2):
        assert list(coach.Numberer().number(numbers(4), num_proc=2)["number"]) == [1, 2, 1, 2]
        made = calls()
    assert (made, len(dscache.history()), len(last().notes)) == (4, 2, 1)


@pytest.mark.parametrize("is_dict", [False, True])
def test_an_unhashable_step_uses_no_cache_at_all(coach, tmp_path, is_dict):
    data = on_disk(numbers(3), tmp_path)
    source, options = (DatasetDict(a=data), {"with_split": True}) if is_dict else (data, {"new_fingerprint": "v1"})
    for note in ("old", "new"):
        Path("note.txt").write_text(note)
        result = coach.look_up(source, **options)
        row = (result["a"] if is_dict else result)[0]
        assert (row["note"], row["split"], calls()) == (note, "a" * is_dict, 3)
    assert story(2) == [("look_up: with_table", "miss", 3)] * 2
    assert ["rows" in note and "no cache" in note for note in last().notes] == [True]
    assert not list(tmp_path.rglob("cache-*.arrow"))


def measure(row):
    called()
    return {"length": len(template(row))}


def test_a_cache_that_cannot_be_written_is_passed_by_before_any_call(coach, monkeypatch):
    monkeypatch.setenv("DSCACHE_DIR", os.path.abspath("note.txt") + "/cache")
    result = coach.apply(numbers(3), "map", lambda row: {"double": 2 * row["n"]})
    assert (list(result["double"]), len(dscache.history()), len(last().notes)) == ([0, 2, 4], 1, 1)


def test_a_cache_that_fills_up_gives_one_verdict(coach, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert list(coach.apply(numbers(2), "map", measure)["length"]) == [8, 8]
    assert (len(dscache.history()), len(last().notes)) == (1, 1)


def test_the_functions_own_error_is_raised_without_a_second_try(coach):
    with pytest.raises(ZeroDivisionError):
        coach.apply(numbers(3), "map", lambda row: called() or {"x": 1 / row["n"]})
    assert calls() == 1


def test_what_dscache_refuses_gets_the_result_or_the_error_of_stock(coach):
    assert coach.apply(numbers(2), "map", measure, writer_batch_size=0)[0]["length"] == 8
    assert coach.apply(numbers(2), "map", lambda row: {"rows": len(row.pa_table)})[0]["rows"] == 1
    with pytest.raises(ValueError, match="not in the dataset") as raised:
        coach.apply(numbers(2), "map", measure, remove_columns=["absent"])
    assert not isinstance(raised.value, dscache.DscacheError)


def test_a_librarys_fingerprint_is_no_key_and_its_file_is_written(coach):
    options = {"new_fingerprint": "v1", "cache_file_name": "./kept.arrow"}
    for note, length, made in [("old", 8, 2), ("old", 8, 0), ("longer", 11, 2)]:
        Path("note.txt").write_text(note)
        result = coach.apply(numbers(2), "map", measure, **options)
        assert (result[0]["length"], Dataset.from_file("kept.arrow")[0]["length"], calls()) == (length, length, made)
    coach.apply(numbers(2), "map", measure, load_from_cache_file=False)
    assert calls() == 2
    coach.apply(numbers(2), "filter", lambda row: row["n"], cache_file_name="./indices.arrow")
    assert list(Dataset.from_file("indices.arrow")["indices"]) == [1]


def test_a_librarys_generator_is_cached_by_the_files_that_it_reads(coach):
    for text, made in [("a b", 1), ("a b", 0), ("c", 1)]:
        Path("note.txt").write_text(text)
        assert (list(coach.lines("note.txt", cache_dir="theirs")["text"]), calls()) == (text.split(), made)
    assert last().name == "lines: read"


def test_saves_and_the_maps_of_datasets_itself_are_left_alone(coach):
    coach.apply(numbers(2), "save_to_disk", "saved")
    coach.apply(numbers(2), "cast_column", "n", Value("int8"))
    coach.apply(numbers(2), "map", remove_columns=["n"])
    assert os.path.exists("saved/data-00000-of-00001.arrow")
    assert (len(load_from_disk("saved")), dscache.history()) == (2, [])


def test_in_a_script_a_trainers_hits_are_one_line_in_their_place(site, tmp_path):
    script = f"""
        import sys
        sys.path.append({str(site)!r})
        import coach, dscache
        from support import numbers
        dscache.enable()
        for _ in range(3):
            coach.Trainer(numbers(3), coach.Config())
            print("made", file=sys.stderr)
    """
    lines = TIMES.sub("", run(tmp_path, script)[1]).splitlines()
    assert lines[4:] == ["made", *["Trainer  hit       4 steps reused", "made"] * 2]


def test_a_cells_flags_and_messages(site, kernel):
    def cell(flags, rows=3, **options):
        code = f"%%cached_map {flags}\ntrainer = coach.Trainer(numbers({rows}), coach.Config())"
        output = kernel.run(code, **options)
        return TIMES.sub("", output.error or output.text)

    kernel.run(f"import sys; sys.path.append({str(site)!r})\nimport coach\nfrom support import numbers")
    kernel.run("import datasets; datasets.disable_progress_bars()\n%load_ext dscache")
    assert cell("--dry-run") == "Trainer: formatting_func  miss      3 rows would be computed: first run"
    assert cell("").count("miss") == 4
    assert cell("--per-row --distinct --on-error skip") == "Trainer  hit       4 steps reused"
    assert cell("--name mine") == "mine  hit       4 steps reused"
    assert tags() == ["tokenize"] * 3
    assert cell("--refresh").count("refresh was asked for") == 4
    assert "CacheMiss" in cell("--cached-only", 4, fails=True)
    assert "nothing in the key has that name" in cell("--ignore absent", fails=True)
    kernel.run("%%cached_map --on-error skip\ncoach.apply(numbers(2), 'map', lambda row: {'x': 1 / row['n']})", True)

    (kernel.folder / "note.txt").write_text("old")
    calls()
    assert "no cache" in kernel.run("%%cached_map --dry-run\ncoach.look_up(numbers(2));").text
    assert calls() == 0
    assert "first run" in kernel.run("%%cached_map --ignore rows\ncoach.look_up(numbers(2));").text

    kernel.run("data = numbers(2); frame = data.to_pandas()")
    text = kernel.run("%%cached_map\ncoach.apply(data, 'save_to_disk', 'out'); data.flatten_indices(); frame.map(str);")
    for seen in ("a save_to_disk by apply", "its own flatten_indices", "frame.map (on a DataFrame)"):
        assert seen in text.text


@pytest.mark.loads_torch
def test_a_librarys_maps_on_a_stream_are_cached_and_stay_lazy(coach, monkeypatch):
    def rows(count, output_dir):
        trainer = coach.Trainer(None, coach.Config(output_dir, max_length=3))
        stream = trainer.run(numbers(9).to_iterable_dataset().take(count), "method")
        assert calls() == 0
        return [row["cut"] for row in stream], calls()

    assert rows(4, "a") == (["row"] * 4, 4)
    assert rows(6, "b") == (["row"] * 6, 2)
    assert story(1) == [("Trainer: cut", "partial", 2)]
    for _ in range(2):
        assert [row["note"] for row in coach.look_up(numbers(2).to_iterable_dataset())] == ["old"] * 2
        assert (calls(), len(last().notes)) == (2, 1)
    monkeypatch.setenv("DSCACHE_DIR", os.path.abspath("note.txt") + "/cache")
    assert [row["x"] for row in coach.apply(numbers(2).to_iterable_dataset(), "map", lambda row: {"x": 1})] == [1, 1]
    assert len(last().notes) == 1
