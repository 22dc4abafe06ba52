"""The cache folder: damage, listing and clean-up."""

import json
import os
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import bytes_in, called, calls, last, numbers, on_disk, start

from dscache import DscacheError, cached_filter, cached_map, explain, history
from dscache.cli import main
from dscache.units import parse_age, parse_size


def scale(factor, name="scaled", rows=50):
    def work(row):
        called()
        return {"x": row["n"] * factor}

    assert cached_map(numbers(rows), work, name=name)["x"][:] == [n * factor for n in range(rows)]
    return calls()


@pytest.fixture
def command(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main(arguments) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, path.stat().st_size // 2), os.remove])
def test_a_damaged_chunk_is_a_miss_for_its_calls_only(harm, cache, command):
    scale(2, rows=30)
    (first,) = cache.glob("recipes/*/chunks/*.arrow")
    scale(2)
    assert command("verify", "--json")["ok"]
    harm(first)
    assert first.name in command("verify", code=1)
    assert scale(2) == 30
    assert "damaged" in last().notes[0]
    command("gc")
    assert (command("verify", "--json")["ok"], scale(2)) == (True, 0)


def test_no_damaged_json_file_gives_a_wrong_result_or_an_error(cache, command):
    scale(2)
    for path in list(cache.rglob("*.json")):
        for harm in (flip, lambda path: path.write_text("[]"), lambda path: path.write_bytes(b"\xff")):
            if path.exists():
                harm(path)
            assert scale(2) in (0, 50)
            command("ls")


def test_a_newer_format_is_refused(cache):
    (cache / "dscache.json").write_text('{"format": 2}')
    with pytest.raises(DscacheError, match=r"format 2.*Upgrade dscache"):
        scale(2)


def test_ls_and_why_survive_a_restart(command):
    scale(2), scale(3), scale(3)
    (step,) = command("ls", "--json")
    assert (step["name"], [version["rows"] for version in step["versions"]]) == ("scaled", [50, 50])
    why = subprocess.run([sys.executable, "-m", "dscache", "why", "scaled"], capture_output=True, text=True, check=True)
    assert "factor changed" in why.stdout
    assert command("why", "--json")["last_work"]["changes"][0]["name"].endswith("factor")
    assert "Did you mean 'scaled'" in command("why", "scale", code=2)


def test_rm_removes_one_step(command):
    scale(2), scale(3, name="other")
    assert "Would remove" in command("rm", "scaled", "--dry-run")
    assert scale(2) == 0
    command("rm", "scaled")
    assert (scale(2), scale(3, name="other")) == (50, 0)


def test_gc_keeps_the_newest_versions_of_each_step(command, cache):
    scale(2), scale(3), scale(4), scale(5, name="other")
    before = bytes_in(cache / "recipes")
    planned = command("gc", "--keep", "1", "--dry-run", "--json")
    assert bytes_in(cache / "recipes") == before
    assert command("gc", "--keep", "1", "--json")["freed"] == planned["freed"] == before - bytes_in(cache / "recipes")
    assert (scale(4), scale(5, name="other"), scale(3)) == (0, 0, 50)


def test_gc_goes_by_last_use(command, cache, monkeypatch):
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 40 * 86400)
        scale(2), scale(3), scale(4)
    scale(3), scale(2)
    assert len(command("gc", "--older-than", "30", "days", "--json")["removed"]) == 1
    command("gc", "--max-size", str(bytes_in(cache / "recipes") - 1))
    assert (scale(2), scale(3), scale(4)) == (0, 50, 50)


def test_a_cap_applies_after_each_run_but_spares_its_result(monkeypatch, cache):
    monkeypatch.setenv("DSCACHE_MAX_SIZE", "1 kB")
    scale(2), scale(3)
    assert (len(list(cache.glob("recipes/*"))), scale(3)) == (1, 0)


def test_gc_takes_debris_and_stock_files_and_nothing_that_is_not_ours(command, cache, tmp_path):
    cached_map(on_disk(numbers(5), tmp_path), lambda row: {"x": 1}).map(lambda row: {"y": 2})
    (version,) = cache.glob("recipes/*")
    debris = [
        *version.rglob("cache-*.arrow"),
        version / "chunks" / f"{'0' * 32}.dscache-tmp",
        version / "chunks" / f"run-1-{'0' * 32}.arrow",
    ]
    foreign = [
        cache / "notes.txt",
        version / "notes.json",
        version / "chunks" / "mine.arrow",
        cache / "recipes" / "cake.txt",
    ]
    for path in debris[1:] + foreign:
        path.write_text("x")
    assert command("gc", "--json")["leftovers"] == len(debris) == 3
    assert not any(path.exists() for path in debris)
    command("gc", "--max-size", "0")
    assert all(path.exists() for path in foreign)
    assert command("ls", "--json") == []


def test_gc_spares_what_another_live_process_uses(command, tmp_path):
    script = """
        import pickle, dscache, support
        result = dscache.cached_map(support.numbers(3), lambda row: {"x": 1})
        print("ready", flush=True)
        input()
        print(len(pickle.loads(pickle.dumps(result))), flush=True)
        input()
    """
    process = start(tmp_path, script, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    assert len(command("gc", "--max-size", "0", "--json")["in_use"]) == 1
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "3\n"
    process.kill()
    process.communicate()
    assert len(command("gc", "--max-size", "0", "--json")["removed"]) == 1


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("20GB", 20e9),
        ("20 gb", 20e9),
        ("20G", 20e9),
        ("1.5GiB", 1.5 * 2**30),
        ("1,5 GB", 1.5e9),
        ("1,500MB", 1.5e9),
        ("2 gigabytes", 2e9),
        (" 0 ", 0),
        (".5k", 500),
    ],
)
def test_sizes_are_read_as_people_type_them(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize(
    ("text", "hours"), [("30d", 720), ("2 Weeks", 336), ("1h30m", 1.5), ("1 day, 2 hours", 26), ("1mo", 720), ("0", 0)]
)
def test_ages_are_read_as_people_type_them(text, hours):
    assert parse_age(text) == hours * 3600


@given(st.text("0123456789.,-_ ekGBidhmx", max_size=8))
def test_any_size_or_age_is_a_number_or_a_clear_error(text):
    for parse in (parse_size, parse_age):
        try:
            assert parse(text) >= 0
        except DscacheError as error:
            assert "Write it" in str(error)


def test_chained_lambdas_of_one_name_are_steps_of_their_own(command):
    def chain():
        data = cached_map(numbers(5), lambda row: {"text": row["text"].upper()}, name="ds")
        data = cached_map(data, lambda row: {"text": row["text"] + "!"}, name="ds")
        data = cached_filter(data, lambda row: row["n"] > 1, name="ds")
        cached_filter(data, lambda row: row["n"] < 4, name="ds")
        return history()[-4:]

    assert [report.reason for report in chain()] == ["first run"] * 4
    assert command("why", "ds").count("first run") == 4
    assert "Nothing to remove" in command("gc", "--keep", "1")
    assert "filter <lambda> 2" in command("ls")


def test_rm_spares_a_version_that_another_step_uses(command):
    def double(row):
        return {"x": 2 * row["n"]}

    cached_map(numbers(2), double, name="trial")
    cached_map(numbers(9), double, name="full")
    assert "full uses" in command("rm", "trial")
    assert "trial" not in command("ls")
    assert explain(numbers(9), double).status == "hit"


def crash(name="scaled", after=0):
    def work(row):
        return {"x": 1 / (row["n"] - after)}

    with pytest.raises(ZeroDivisionError):
        cached_map(numbers(50), work, name=name)


def finished_versions(command):
    return [version["finished"] for step in command("ls", "--json") for version in step["versions"]]


def test_a_finished_version_is_never_dropped_for_an_unfinished_one(command, cache, monkeypatch):
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 50 * 86400)
        scale(1)
        patch.setattr(time, "time", lambda: now - 40 * 86400)
        scale(2)
    crash()
    command("gc", "--keep", "1", "--older-than", "30d")
    assert finished_versions(command) == [False, True]
    command("gc", "--max-size", str(bytes_in(cache / "recipes") - 1))
    assert finished_versions(command) == [True]
    crash()
    assert len(command("gc", "--keep", "0", "--dry-run", "--json")["removed"]) == 2
    assert scale(2) == 0


def test_a_preview_names_every_step_that_loses_a_version(command):
    scale(2, name="train"), scale(2, name="test")
    key = command("ls", "--json")[0]["versions"][0]["key"]
    assert "test, train" in command("rm", key[:8], "--dry-run")
    assert command("gc", "--max-size", "0", "--dry-run", "--json")["removed"][0]["steps"] == ["test", "train"]
    assert "would no longer be listed under test" in command("rm", "test", "--dry-run")
    assert "test:work, train:work" in command("rm", "work", code=2)


def test_steps_of_one_label_can_be_named_by_their_function(command):
    def upper(row):
        return {"text": row["text"].upper()}

    data = cached_map(numbers(5), upper, name="ds")
    data = cached_map(data, lambda row: {"m": 1}, name="ds")
    assert command("why", "ds:upper").count("first run") == command("why", "upper").count("first run") == 1
    assert len(command("rm", "ds", "--dry-run", "--json")["removed"]) == 2
    assert [gone["steps"] for gone in command("rm", "ds:upper", "--json")["removed"]] == [["ds:upper"]]
    assert [step["function"] for step in command("ls", "--json") if step["name"] == "ds"] == ["<lambda>"]


def test_escape_codes_in_rows_and_names_never_reach_the_terminal(command, capsys):
    wild = "\x1b[2J\x9b1m\x07\r\u202e"

    def parse(row):
        if row["n"]:
            raise ValueError(f"cannot parse {wild}")
        return {"x": 1}

    cached_map(numbers(2), parse, name=f"a{wild}\nb", on_error="skip")
    shown = [capsys.readouterr().err, command("ls"), command("why"), command("gc", "--keep", "0", "--dry-run")]
    for text in [*shown, command("why", wild, code=2)]:
        assert text.replace("\n", "").isprintable()
        assert "\\x1b[2J" in text
