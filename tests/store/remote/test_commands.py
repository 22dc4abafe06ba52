"""`push`, `pull`, and the commands with `--remote`."""

import os

import pytest
from machines import flipped
from support import bytes_in, calls, numbers

import dscache
from dscache.store.remote.connection import Remote


def other(row):
    return {"x": 1}


@pytest.fixture
def filled(remote, machine):
    """A machine that computed two steps before it had a remote."""
    dscache.set_remote(None)
    first = machine()
    first.draws(numbers(5)), first.map(numbers(5), other), calls()
    dscache.set_remote(remote)
    return first


def test_push_and_pull_copy_one_step_or_all_and_only_once(filled, machine):
    second = machine()
    assert "no cache at" in second.command("pull", code=2)
    assert [filled.command("push", *step, "--json")["chunks"] for step in (["sample"], [], [])] == [1, 1, 0]
    assert "Did you mean 'sample'" in second.command("pull", "simple", code=2)
    assert [second.command("pull", *step, "--json")["chunks"] for step in (["other"], [], [])] == [1, 1, 0]
    listed = [second.command("ls", *flag, "--json") for flag in ([], ["--remote"])]
    assert [[step["name"] for step in steps] for steps in listed] == [["other", "sample"]] * 2
    dscache.set_remote(None)
    assert (second.draws(numbers(5)), calls()) == (filled.draws(numbers(5)), 0)


def test_a_refresh_made_without_the_remote_is_pushed_and_pulled(filled, remote, machine):
    filled.command("push")
    second = machine()
    second.draws(numbers(5))
    dscache.set_remote(None)
    new = filled.draws(numbers(5), mode="refresh")
    dscache.set_remote(remote)
    filled.command("push"), second.command("pull")
    assert second.draws(numbers(5)) == new


@pytest.mark.parametrize(
    "command", [["push"], ["pull"], ["ls", "--remote"], ["gc", "--remote"], ["verify", "--remote"]]
)
def test_without_a_remote_the_commands_say_how_to_set_one(command, machine):
    assert "DSCACHE_REMOTE" in machine().command(*command, code=2)


def test_verify_finds_damage_that_push_then_repairs(filled, remote):
    filled.command("push")
    path = next(remote.rglob("*.arrow"))
    path.write_bytes(flipped(path.read_bytes(), 300))
    assert f"{path.name} does not match its checksum" in filled.command("verify", "--remote", code=1)
    assert filled.command("push", "--json")["chunks"] == 1
    assert "all is sound" in filled.command("verify", "--remote")


def test_gc_and_rm_preview_first_and_remove_only_what_is_ours(filled, remote, machine):
    filled.command("push")
    foreign = [remote / "notes.txt", next(remote.glob("recipes/*/chunks")) / "mine.arrow"]
    for path in foreign:
        path.write_text("x")
    before = bytes_in(remote)
    assert "Add --yes" in filled.command("gc", "--remote", "--max-size", "0")
    assert "Would remove 1 version" in filled.command("rm", "other", "--remote")
    filled.command("gc", "--remote", "--max-size", "0", "--yes", "--dry-run")
    assert bytes_in(remote) == before
    filled.command("rm", "other", "--remote", "--yes")
    assert [step["name"] for step in filled.command("ls", "--remote", "--json")] == ["sample"]
    filled.command("gc", "--remote", "--max-size", "0", "--yes")
    assert {path for path in remote.rglob("*") if path.is_file()} == {*foreign, remote / "dscache.json"}
    assert (len(filled.chunks()), len(machine().draws(numbers(5))), calls()) == (2, 5, 5)


def test_gc_frees_replaced_rows_and_old_uploads_but_not_one_that_is_under_way(remote, machine):
    first = machine()
    kept = first.draws(numbers(2, start=100))
    for mode in ("auto", "refresh", "refresh"):
        latest = first.draws(numbers(5), mode=mode)
    old, recent = (next(remote.glob("recipes/*/chunks")) / f"run-{n}-{'0' * 32}.arrow" for n in (1, 2))
    old.write_text("x"), recent.write_text("x"), os.utime(old, (0, 0))
    first.command("gc", "--remote", "--yes")
    assert (old.exists(), recent.exists(), len(list(remote.glob("recipes/*/chunks/*.json")))) == (False, True, 2)
    assert first.command("push", "--json")["chunks"] == 0
    assert (machine().draws(numbers(5)), machine().draws(numbers(2, start=100))) == (latest, kept)


@pytest.mark.slow
def test_the_magic_sets_shows_and_switches_off_the_remote(kernel):
    kernel.run("%load_ext dscache")
    lines = ["remote", "remote 'my drive'", "remote memory://me:hunter2@a --read-only", "remote off"]
    shown = [kernel.run(f"%dscache {line}").text.strip() for line in lines]
    assert shown[0] == shown[3] == "There is no remote. `%dscache remote URL` sets one."
    assert (shown[1].endswith("my drive."), shown[2]) == (True, "The remote is memory://a, read-only.")


def test_a_chunk_that_a_listing_lacks_for_a_while_is_neither_flagged_nor_removed(filled, remote, monkeypatch):
    filled.command("push")
    before, sizes = sorted(remote.rglob("*")), Remote.sizes
    monkeypatch.setattr(Remote, "sizes", lambda *args: {it: n for it, n in sizes(*args).items() if ".arrow" not in it})
    filled.command("verify", "--remote")
    filled.command("gc", "--remote", "--yes")
    assert sorted(remote.rglob("*")) == before
