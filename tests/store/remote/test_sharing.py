"""What one machine has computed, another does not."""

import re
import shutil
import sys
import uuid
from contextlib import suppress

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import Machine, sample, switch
from support import called, calls, last, numbers, start, wait_for

import dscache
from dscache import CacheMiss, DscacheError, cached_filter, from_generator
from dscache.execute import chunker
from dscache.fs.files import read_json
from dscache.run import sync
from dscache.store import merge


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("url", ["memory://{name}/cache", "file://{folder}/a b", "{folder}/new/folder/"])
def test_a_second_machine_hits_with_no_call_and_says_where_the_rows_came_from(url, tmp_path, machine):
    dscache.set_remote(url.format(name=uuid.uuid4().hex, folder=tmp_path.as_posix()))
    first = machine().draws(numbers(9))
    assert (calls(), last().notes) == (9, ())
    assert (machine().draws(numbers(9)), calls(), last().status) == (first, 0, "hit")
    assert [note.partition(" the remote")[0] for note in last().notes] == ["9 rows came from"]


@pytest.mark.forks
def test_filters_batches_generators_and_workers_travel_too(remote, machine):
    def rows(parts):
        called()
        yield from ({"n": n} for n in parts)

    def pipeline(place):
        data = from_generator(rows, gen_kwargs={"parts": [1, 2, 3, 4]}, **place)
        data = cached_filter(data, lambda row: called() or row["n"] > 1, num_proc=2, **place)
        return dscache.cached_map(data, lambda batch: called() or {"m": batch["n"]}, batched=True, **place)[:]

    first = pipeline(machine().wake())
    assert calls()
    assert (pipeline(machine().wake()), calls()) == (first, 0)


def test_only_the_chunks_that_a_step_needs_are_downloaded(remote, machine):
    first, second = machine(), machine()
    first.draws(numbers(5))
    wanted = first.draws(numbers(5, start=100))
    calls()
    assert (second.draws(numbers(7, start=100))[:5], calls(), len(second.chunks())) == (wanted, 2, 2)
    assert (last().rows_reused, last().changes[0].detail) == (5, "input has 2 new rows")


def test_a_download_shows_its_progress(remote, machine, monkeypatch):
    machine().draws(numbers(5))
    shown = []
    monkeypatch.setattr("dscache.progress.QUIET_SECONDS", -1)
    monkeypatch.setattr("dscache.progress.TextDisplay.update", lambda _, progress: shown.append(progress.summary))
    machine().draws(numbers(5))
    assert shown[0] == "0 of 5 rows, looking in the remote"
    assert re.fullmatch(r"5 of 5 rows, (.*B) of \1 downloaded", shown[-1])


def test_a_step_that_has_all_its_calls_here_makes_no_request(remote, machine, requests):
    here = machine()
    here.draws(numbers(9))
    requests.clear()
    here.draws(numbers(9)), here.draws(numbers(9).shuffle(0), name="other"), here.explain(numbers(4))
    assert requests == []


def test_a_forecast_counts_remote_rows_and_downloads_none(remote, machine):
    machine().draws(numbers(5))
    second, before = machine(), files(remote)
    report = second.explain(numbers(8))
    assert (report.rows_reused, report.rows_computed, second.cache.exists(), files(remote)) == (5, 3, False, before)
    assert report.notes[0].startswith("5 rows would come from the remote")
    with pytest.raises(CacheMiss, match="3 of 8 rows"):
        second.draws(numbers(8), mode="cached-only")
    assert (second.chunks(), len(second.draws(numbers(5), mode="cached-only"))) == ([], 5)


def test_a_preview_downloads_only_the_chunks_of_its_rows(remote, machine):
    first, second = machine(), machine()
    for count in (2, 4, 6):
        draws = first.draws(numbers(count))
    calls()
    found = dscache.preview(numbers(6), sample, rows=1, **second.wake())
    assert (found.result["draw"][:], calls(), len(second.chunks())) == ([draws[found.rows[0]]], 0, 1)
    assert found.rows_left == 0


def scaler(factor, unused=0):
    def scale(row):
        called()
        return {"x": row["n"] * factor + 0 * unused}

    return scale


def test_a_miss_is_explained_against_a_colleagues_version_from_another_folder(remote, machine, tmp_path, monkeypatch):
    machine().map(numbers(5), scaler(2))
    (tmp_path / "clone").mkdir()
    monkeypatch.chdir(tmp_path / "clone")
    second = machine()
    forecast = second.explain(numbers(5), scaler(3))
    second.map(numbers(5), scaler(3))
    assert [[change.name[-6:] for change in report.changes] for report in (forecast, last())] == [["factor"]] * 2
    assert "the remote has" in last().notes[0]
    assert len(second.command("ls", "--json")[0]["versions"]) == 1


def test_a_change_is_accepted_against_a_colleagues_version_and_then_holds_for_all(remote, machine):
    machine().map(numbers(50), scaler(2))
    second = machine()
    token = second.explain(numbers(50), scaler(2, unused=1)).accept_token
    calls()
    second.map(numbers(50), scaler(2, unused=1), accept=token)
    assert (calls() <= 16, last().rows_reused) == (True, 50)
    assert (machine().map(numbers(50), scaler(2, unused=1))["x"][49], calls()) == (98, 0)
    machine().map(numbers(1), scaler(2, unused=1), mode="refresh")
    machine().map(numbers(50), scaler(2, unused=1))
    assert calls() == 1 + 49


def test_rows_of_a_colleagues_crashed_run_serve_with_reuse_previous(remote, machine):
    def work(row):
        called()
        return {"x": 1 / (row["n"] - broken)}

    broken = 5
    with pytest.raises(ZeroDivisionError):
        machine().map(numbers(9), work)
    broken = calls() + 100
    machine().map(numbers(9), work, reuse_previous=True)
    assert calls() == 4


def test_state_that_one_machine_found_is_known_to_all(remote, machine):
    def counter():
        seen = []

        def number(row):
            called()
            if row["n"] >= 5:
                seen.append(row["n"])
            return {"seen": len(seen)}

        return number

    first, second = machine(), machine()
    first.map(numbers(5), counter())
    second.map(numbers(5), counter())
    first.map(numbers(8), counter())
    assert "always runs whole" in second.explain(numbers(6), counter()).notes[0]
    calls()
    assert (second.map(numbers(7), counter())["seen"][-1], calls()) == (2, 7)
    second.map(numbers(5), counter())
    assert calls() == 5


def test_a_refresh_replaces_rows_on_every_machine_that_learns_of_it(remote, machine, requests):
    first, second = machine(), machine()
    old = first.draws(numbers(9))
    assert second.draws(numbers(9)) == old
    new = first.draws(numbers(9), mode="refresh")
    assert machine().draws(numbers(9)) == new != old
    second.draws(numbers(1, start=100))
    requests.clear()
    assert (second.draws(numbers(9)), requests) == (new, [])


def test_an_older_chunk_never_arrives_without_the_refresh_that_replaced_part_of_it(remote, machine):
    first, second = machine(), machine()
    old, new = first.draws(numbers(9)), first.draws(numbers(3), mode="refresh")
    assert second.draws(numbers(2, start=7)) == old[7:]
    assert second.draws(numbers(9)) == new + old[3:]


def test_an_unfinished_refresh_replaces_nothing_until_another_machine_finishes_it(remote, machine, monkeypatch):
    old, stopped = machine().draws(numbers(9)), machine()
    switch(monkeypatch, True)
    with pytest.raises(ConnectionError):
        stopped.draws(numbers(9), mode="refresh")
    switch(monkeypatch, False)
    stopped.draws(numbers(1, start=100))
    assert machine().draws(numbers(9)) == stopped.draws(numbers(9)) == old
    calls()
    new = machine().draws(numbers(9), mode="refresh")
    assert (calls(), set(new) & set(old)) == (4, set())
    assert machine().draws(numbers(9)) == new
    assert stopped.draws(numbers(10))[:9] == new


def test_a_refresh_wins_over_one_from_a_machine_whose_clock_is_ahead(remote, machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("time.time_ns", lambda: 4 * 10**18)
        machine().draws(numbers(3), mode="refresh")
    new = machine().draws(numbers(3), mode="refresh")
    assert machine().draws(numbers(3)) == new


def test_a_plain_copy_of_a_cache_folder_serves_as_a_remote(machine, tmp_path):
    first = machine()
    first.draws(numbers(3))
    new = first.draws(numbers(3), mode="refresh")
    dscache.set_remote(shutil.copytree(first.cache, tmp_path / "copy"))
    assert machine().draws(numbers(3)) == new


def test_a_changed_side_file_is_a_miss_on_the_other_machine(remote, machine, tmp_path):
    def read(row):
        with open(path) as file:
            return {"word": file.read()}

    path = str(tmp_path / "word.txt")
    for word in ("one", "other"):
        (tmp_path / "word.txt").write_text(word)
        assert machine().map(numbers(2), read)["word"][0] == word


def test_a_read_only_remote_is_used_and_left_as_it_is(remote, machine, monkeypatch):
    first = machine().draws(numbers(5))
    dscache.set_remote(remote, read_only=True)
    before = files(remote)
    assert machine().draws(numbers(9))[:5] == first
    dscache.set_remote(remote)
    monkeypatch.setenv("DSCACHE_REMOTE_READ_ONLY", "1")
    machine().draws(numbers(9))
    assert "read-only" in machine().command("push", code=2)
    assert files(remote) == before


def test_the_variable_sets_the_remote_and_none_switches_it_off(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("DSCACHE_REMOTE", f" {tmp_path / 'drive'} ")
    first = machine().draws(numbers(2))
    assert machine().draws(numbers(2)) == first
    dscache.set_remote(None)
    assert machine().draws(numbers(2)) != first


def test_merged_chunks_take_the_place_of_small_ones_in_the_remote(remote, machine, monkeypatch):
    def wait_for_upload(row):
        if row["n"] == 3:
            wait_for(lambda: len(list(remote.glob("recipes/*/chunks/*.json"))) >= 2)
        return {"x": 1}

    monkeypatch.setattr(chunker.Chunker, "_is_old", lambda _: True)
    monkeypatch.setattr(merge, "MOST_SMALL", 5)
    monkeypatch.setattr(sync, "UPLOAD_SECONDS", 0.01)
    first = machine()
    first.map(numbers(12), wait_for_upload, ignore=[str(remote), "wait_for"])
    assert len(first.chunks()) < 5
    assert sorted(path.name for path in remote.rglob("*.arrow")) == [path.name for path in first.chunks()]


JOB = """
    import sys, time, dscache, support
    from dscache.execute import chunker
    from dscache.run import sync
    chunker.CHUNK_SECONDS = chunker.TIMER_SECONDS = sync.UPLOAD_SECONDS = 0.05
    sys._test_switch_stuck = sys.argv[1] == "first"
    def work(row):
        if row["n"] == 6 and support.switched("stuck"):
            time.sleep(600)
        return {"x": row["n"]}
    print(dscache.cached_map(support.numbers(9), work, cache_dir=sys.argv[1])["x"][:] == list(range(9)))
    print(dscache.history()[-1].rows_computed, dscache.history()[-1].reason)
"""


@pytest.mark.slow
def test_another_machine_resumes_a_job_that_was_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("DSCACHE_REMOTE", str(drive := tmp_path / "drive"))
    process = start(tmp_path, JOB, "first")
    manifests = drive.glob
    wait_for(lambda: sum(read_json(it)["rows"] for it in manifests("recipes/*/chunks/*.json")) == 6)
    wait_for(lambda: list(manifests("steps/*/*.json")))
    process.kill()
    process.communicate()
    assert start(tmp_path, JOB, "second").communicate()[0] == "True\n3 the last run stopped early\n"


def test_a_module_is_never_imported_because_a_remote_names_it(remote, machine, tmp_path, monkeypatch):
    def work(row):
        called()
        return {"x": __import__("importlib").import_module(row["module"]).VALUE}

    name = f"plugin_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    data, puller = Dataset.from_dict({"module": [name]}), machine()
    machine().map(data, work)
    puller.command("pull")
    del sys.modules[name]
    for reader in (machine(), puller):
        report = reader.explain(data, work)
        assert (name in sys.modules, report.status, name in report.notes[0]) == (False, "miss", True)
    __import__(name)
    assert machine().explain(data, work).status == "hit"


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6), st.integers(1, 4), st.booleans()), max_size=5))
def test_a_new_machine_gets_the_latest_refresh_of_each_row_or_else_its_first_result(tmp_path_factory, runs):
    folder, expected = tmp_path_factory.mktemp("team"), {}
    dscache.set_remote(folder / "drive")
    for number, first, count, is_refresh in runs:
        mode = "refresh" if is_refresh else "auto"
        drawn = dict(enumerate(Machine(folder / str(number)).draws(numbers(count, first), mode=mode), first))
        expected = {**expected, **drawn} if is_refresh else {**drawn, **expected}
    final = Machine(folder / "new").map(numbers(10), sample)["draw"][:]
    assert {n: final[n] for n in expected} == expected


def doubled(batch):
    for _ in batch["n"]:
        called()
    return {"x": [2 * n for n in batch["n"]]}


def test_rows_inside_a_colleagues_batches_serve_with_per_row_and_are_checked_once(remote, machine):
    options = {"batched": True, "batch_size": 10}
    machine().map(numbers(40), doubled, **options)
    assert machine().explain(numbers(40).shuffle(0), doubled, **options, per_row=True).rows_reused == 40
    machine().map(numbers(40).shuffle(0), doubled, **options, per_row=True)
    assert (last().rows_reused, calls() <= 40 + 16) == (40, True)
    assert (machine().map(numbers(41), doubled, **options, per_row=True)["x"][40], calls()) == (80, 1)


def test_per_row_gives_way_to_state_that_another_machine_found(remote, machine):
    def running_total():
        total = [0]

        def add(batch):
            total[0] += sum(batch["n"])
            return {"total": [total[0]] * len(batch["n"])}

        return add

    options = {"batched": True, "batch_size": 2, "per_row": True}
    data = Dataset.from_dict({"n": [1, 2, 3, 4], "text": ["x" * 999, "", "x" * 99, ""]})
    with suppress(DscacheError):
        machine().map(data, running_total(), **options)
    assert machine().map(data, running_total(), **options)["total"][:] == [3, 3, 10, 10]
