"""Rows reach the remote when their step runs with it, whenever they were computed."""

import shutil

import pytest
from machines import sample, switch
from support import called, calls, numbers

import dscache


def parts(names):
    called()
    yield from ({"name": name} for name in names)


@pytest.mark.parametrize("first", [{}, {"mode": "refresh"}])
@pytest.mark.parametrize(
    ("again", "options"), [(numbers(5), {}), (numbers(5), {"mode": "cached-only"}), (numbers(3), {}), (numbers(6), {})]
)
def test_rows_from_before_the_remote_was_set_go_up(first, again, options, machine, tmp_path):
    here = machine()
    here.draws(numbers(5))
    draws = here.draws(numbers(5), **first)
    dscache.set_remote(tmp_path / "drive")
    here.draws(again, **options), calls()
    assert (machine().draws(numbers(5)), calls()) == (draws, 0)
    assert "sample" in here.command("ls", "--remote")


def test_a_generator_goes_up_to_each_remote_that_it_runs_with(machine, tmp_path):
    here = machine()
    for place in (None, tmp_path / "one", tmp_path / "other"):
        dscache.set_remote(place)
        dscache.from_generator(parts, gen_kwargs={"names": ["a"]}, **here.wake())
    calls()
    assert (len(dscache.from_generator(parts, gen_kwargs={"names": ["a"]}, **machine().wake())), calls()) == (1, 0)


def scaler(unused=0, fails_at=None):
    return lambda row: called() or {"x": row["n"] + 0 * unused + 0 // (row["n"] != fails_at)}


def test_accepted_rows_go_up(machine, tmp_path):
    here = machine()
    here.map(numbers(50), scaler())
    here.map(numbers(50), scaler(1), accept=here.explain(numbers(50), scaler(1)).accept_token)
    dscache.set_remote(tmp_path / "drive")
    here.map(numbers(50), scaler(1)), calls()
    assert (machine().map(numbers(50), scaler(1))["x"][49], calls()) == (49, 0)


def test_rows_that_serve_from_a_crashed_run_go_up(machine, tmp_path):
    here = machine()
    with pytest.raises(ZeroDivisionError):
        here.map(numbers(9), scaler(fails_at=5))
    here.map(numbers(9), scaler(), reuse_previous=True)
    dscache.set_remote(tmp_path / "drive")
    here.map(numbers(9), scaler(), reuse_previous=True), calls()
    assert (len(machine().map(numbers(9), scaler(), reuse_previous=True)), calls()) == (9, 0)


def test_forecasts_and_readers_upload_nothing(machine, tmp_path, requests):
    here = machine()
    here.draws(numbers(3))
    dscache.set_remote(tmp_path / "drive")
    here.explain(numbers(3)), here.draws(numbers(3), mode="dry-run"), here.draws(numbers(2), mode="dry-run")
    dscache.preview(numbers(3), sample, **here.wake())
    dscache.set_remote(tmp_path / "drive", read_only=True)
    here.draws(numbers(3))
    assert requests == []


def test_a_folder_that_was_emptied_is_filled_again_by_the_next_process(remote, machine):
    here = machine()
    draws = here.draws(numbers(3))
    shutil.rmtree(remote)
    dscache.set_remote(remote)
    assert here.draws(numbers(3)) == machine().draws(numbers(3)) == draws


def test_rows_that_a_refresh_elsewhere_replaced_stay_out_of_the_remote(remote, machine):
    old, new = machine(), machine()
    old.draws(numbers(3))
    others = old.draws(numbers(3, start=10))
    fresh = new.draws(numbers(3), mode="refresh")
    new.command("gc", "--remote", "--yes")
    before = sorted(remote.rglob("*.arrow"))
    dscache.set_remote(remote)
    old.draws(numbers(3)), old.command("push")
    assert sorted(remote.rglob("*.arrow")) == before and len(before) == 2
    assert (machine().draws(numbers(3)), machine().draws(numbers(3, start=10))) == (fresh, others)


def test_a_hit_does_not_pass_off_an_unfinished_refresh_as_finished(machine, tmp_path, monkeypatch):
    here = machine()
    draws = here.draws(numbers(9))
    switch(monkeypatch, True)
    with pytest.raises(ConnectionError):
        here.draws(numbers(9), mode="refresh")
    dscache.set_remote(tmp_path / "drive")
    assert here.draws(numbers(9)) == machine().draws(numbers(9)) == draws
