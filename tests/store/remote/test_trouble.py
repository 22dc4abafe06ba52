"""A remote that is damaged, down, slow or refuses costs calls, and never a result."""

import json
import os
import threading
import time
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from machines import flipped, switch
from support import calls, last, numbers, wait_for

import dscache
from dscache import DscacheError
from dscache.fs import client, contents, waiting
from dscache.fs.files import read_sealed, write_sealed
from dscache.store.remote import connection, receipts

HARMS = {
    "a flipped output": ("chunks/*.arrow", lambda content: flipped(content, 300)),
    "a flipped call": ("chunks/*.arrow", lambda content: flipped(content, -60)),
    "a cut chunk": ("chunks/*.arrow", lambda content: content[:100]),
    "a flipped manifest": ("chunks/*.json", flipped),
    "an empty manifest": ("chunks/*.json", lambda _: b""),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_object_is_a_miss_for_its_calls_and_is_replaced(harm, remote, machine):
    first = machine()
    first.draws(numbers(3))
    (path,) = remote.glob(f"recipes/*/{HARMS[harm][0]}")
    sound = first.draws(numbers(9))[3:]
    path.write_bytes(HARMS[harm][1](path.read_bytes()))
    calls()
    second = machine().draws(numbers(9))
    assert (second[3:], calls(), "damaged" in last().notes[1]) == (sound, 3, True)
    assert (machine().draws(numbers(9)), calls()) == (second, 0)
    assert first.command("verify", "--remote", "--json")["ok"]


def test_no_damaged_fact_or_record_gives_an_error_or_costs_a_call(remote, machine):
    first = machine().draws(numbers(3))
    for content in (b"", b"[]", b"\xff", b'{"format": "x"}'):
        for path in [*remote.glob("*.json"), *remote.glob("recipes/*/*.json"), *remote.glob("steps/*/*")]:
            path.write_bytes(content)
        assert machine().command("ls", "--remote", "--json")
        assert machine().draws(numbers(4))[:3] == first


@pytest.mark.parametrize("harm", ["gone", "flipped"])
def test_rows_that_a_refresh_replaced_do_not_return_when_its_chunk_is_lost(harm, remote, machine, monkeypatch):
    old = machine().draws(numbers(12))
    switch(monkeypatch, True)
    with pytest.raises(ConnectionError):
        machine().draws(numbers(9), mode="refresh")
    switch(monkeypatch, False)
    (path,) = remote.rglob("refresh-*.arrow")
    machine().draws(numbers(9), mode="refresh")
    path.write_bytes(flipped(path.read_bytes(), 300))
    if harm == "gone":
        path.unlink()
    later = machine().draws(numbers(12))
    assert (set(later[:9]) & set(old), machine().draws(numbers(12))) == (set(), later)


@pytest.mark.parametrize("by_pull", [True, False])
def test_a_download_that_a_power_cut_spoils_unnoticed_is_fetched_again(by_pull, remote, machine, monkeypatch):
    monkeypatch.setattr(contents, "stamp", lambda status: f"{status.st_size}:{status.st_ino}")
    first, second = machine().draws(numbers(9)), machine()
    second.command("pull") if by_pull else second.draws(numbers(9))
    (path,) = second.chunks()
    path.write_bytes(path.read_bytes().replace(first[0].encode(), bytes(len(first[0]))))
    contents._recent.clear()  # As after a restart.
    calls()
    assert (second.draws(numbers(9)), calls()) == (first, 0)


@pytest.mark.parametrize("mode", ["auto", "refresh"])
def test_a_download_is_synced_before_later_processes_trust_its_stamp(mode, remote, machine, monkeypatch):
    machine().draws(numbers(9), mode=mode)
    second, synced = machine(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    second.command("pull")
    status = second.chunks()[0].stat()
    assert synced.count(status.st_ino) == (mode == "refresh")
    wait_for(lambda: contents.settled(status))
    for _ in range(2):
        contents._recent.clear()
        second.draws(numbers(9))
        assert synced.count(status.st_ino) == 1


def test_a_reader_that_loses_a_chunk_to_gc_computes_its_calls(remote, machine, monkeypatch):
    machine().draws(numbers(3))
    download = connection.Remote.download

    def lose(self, name, target):
        (remote / name).unlink()
        return download(self, name, target)

    monkeypatch.setattr(connection.Remote, "download", lose)
    assert (calls(), len(machine().draws(numbers(3))), calls()) == (3, 3, 3)


def test_nothing_in_a_remote_names_a_local_file(remote, machine, tmp_path):
    machine().draws(numbers(3))
    (manifest,), (record,) = remote.glob("recipes/*/chunks/*.json"), remote.glob("steps/*/*.json")
    write_sealed(manifest, {**read_sealed(manifest), "checksum": "../../../../outside"})
    body = read_sealed(record)
    body["record"]["step"].update(id="../../outside", project="other")
    write_sealed(record, body)
    machine().command("pull", code=1)
    assert (len(machine().draws(numbers(3))), list(tmp_path.rglob("outside*"))) == (3, [])


class Flaky(MemoryFileSystem):
    """`trouble` is called with each request's kind."""

    protocol, trouble = "flaky", None

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.rpartition("@")[2].removeprefix("flaky://").partition("?")[0].strip("/")

    def __getattribute__(self, name):
        if name in ("cat_file", "find", "ls", "pipe_file", "put_file", "get_file") and Flaky.trouble:
            Flaky.trouble(name)
        return super().__getattribute__(name)


@pytest.fixture
def flaky(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(Flaky, "trouble", None)
    dscache.set_remote(f"flaky://me:hunter2-x@{uuid.uuid4().hex}?token=tok-y", storage_options={"secret": "opt-z"})
    return Flaky


def refuse(kind):
    raise PermissionError("me:hunter2-x may not, with tok-y or opt-z")


def test_a_refusal_is_one_note_with_its_cause_and_push_makes_up_for_it(flaky, machine):
    first, flaky.trouble = machine(), refuse
    draws = first.draws(numbers(3))
    (note,) = last().notes
    assert ("PermissionError" in note, "`dscache push`: 1 chunk" in note) == (True, True)
    shown = [
        note,
        first.command("push", code=2),
        first.command("pull", code=2),
        first.command("ls", "--remote", code=2),
    ]
    assert all("may not" in text for text in shown)
    flaky.trouble = None
    shown.append(first.command("push"))
    assert machine().draws(numbers(3)) == draws
    stored = [path.read_bytes() for path in first.cache.rglob("*") if path.is_file()]
    everything = repr([shown, last(), stored, [file.getvalue() for file in Flaky.store.values()]])
    assert [secret for secret in ("hunter2-x", "tok-y", "opt-z") if secret in everything] == []


def test_a_remote_that_takes_no_writes_still_serves(flaky, machine):
    draws = machine().draws(numbers(3))
    flaky.trouble = lambda kind: kind.startswith("p") and refuse(kind)
    assert machine().draws(numbers(3)) == draws
    assert len(last().notes) == 1
    assert machine().draws(numbers(4))[:3] == draws
    assert "`dscache push`: 1 chunk" in last().notes[1]


@pytest.fixture
def impatient(monkeypatch):
    for name in ("QUIET_SECONDS", "RETURN_SECONDS"):
        monkeypatch.setattr(client, name, 0.02)
    monkeypatch.setattr(client, "PING_SECONDS", 0.5)
    monkeypatch.setattr(waiting, "TICK_SECONDS", 0.01)


@pytest.mark.parametrize("stuck", [None, "put_file"])
def test_a_remote_that_never_answers_does_not_hang_a_step(stuck, flaky, impatient, machine, monkeypatch):
    monkeypatch.setattr(client, "STALL_SECONDS", 0.5)
    over = threading.Event()
    flaky.trouble = lambda kind: stuck in (None, kind) and over.wait()
    try:
        assert len(machine().draws(numbers(3))) == 3
    finally:
        over.set()
    (note,) = last().notes
    assert ("did not finish" if stuck else "no answer") in note


def test_a_slow_transfer_is_waited_for_while_the_remote_answers(flaky, impatient, machine):
    flaky.trouble = lambda kind: kind == "put_file" and time.sleep(0.8)
    draws = machine().draws(numbers(3))
    assert (last().notes, machine().draws(numbers(3))) == ((), draws)


def test_chunks_go_up_when_the_remote_returns_during_the_step(flaky, machine):
    def work(row):
        Flaky.trouble = None
        return {"x": 1}

    flaky.trouble = refuse
    machine().map(numbers(3), work, ignore=["Flaky"])
    assert last().notes[0].endswith("Its rows have been uploaded since.")
    assert machine().explain(numbers(3), work, ignore=["Flaky"]).status == "hit"


def test_an_interrupted_step_uploads_what_it_has_finished(remote, machine):
    def work(row):
        if row["n"] == 5:
            raise KeyboardInterrupt
        return {"x": 1}

    with pytest.raises(KeyboardInterrupt):
        machine().map(numbers(9), work)
    assert machine().explain(numbers(9), work).rows_reused == 5
    wait_for(lambda: all(thread.name != "dscache-remote" for thread in threading.enumerate()), 10)


@pytest.mark.parametrize(
    ("place", "cause"),
    [("drive/MyDrive/dscache", "mount that first"), ("file", "it is a file"), ("newer", "takes a newer dscache")],
)
def test_a_folder_that_cannot_be_a_remote_is_named_and_left_alone(place, cause, machine, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/dscache.json").write_text(json.dumps({"format": 2}))
    dscache.set_remote(tmp_path / place)
    here = machine()
    here.draws(numbers(1))
    assert (cause in last().notes[0], cause in here.command("push", code=2)) == (True, True)
    assert ((tmp_path / "drive").exists(), len(list((tmp_path / "newer").iterdir()))) == (False, 1)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        (3, None, "not int"),
        (" ", None, "pass None"),
        ("s4://me:pw@a", None, "s4://a: .* no protocol"),
        ("a", 1, "dict"),
    ],
)
def test_a_bad_remote_is_refused_at_once(url, options, message):
    with pytest.raises(DscacheError, match=message):
        dscache.set_remote(url, storage_options=options)


def test_a_bad_url_in_the_variable_is_a_note(machine, monkeypatch):
    monkeypatch.setenv("DSCACHE_REMOTE", "s4://bucket")
    machine().draws(numbers(1))
    assert "no protocol 's4'" in last().notes[0]


def test_a_hit_goes_on_through_an_outage_and_uploads_after_it(flaky, machine):
    here, flaky.trouble = machine(), refuse
    draws = here.draws(numbers(3))
    assert (here.draws(numbers(3)), last().status, len(last().notes)) == (draws, "hit", 1)
    flaky.trouble = None
    assert (here.draws(numbers(3)), last().notes, machine().draws(numbers(3))) == (draws, (), draws)


def test_the_next_process_asks_a_server_only_when_its_receipt_has_expired(flaky, machine, requests, monkeypatch):
    here, url = machine(), f"flaky://{uuid.uuid4().hex}"
    dscache.set_remote(url)
    draws = here.draws(numbers(3))
    flaky().rm(url, recursive=True), requests.clear(), dscache.set_remote(url)
    assert (here.draws(numbers(3)), requests) == (draws, [])
    monkeypatch.setattr(receipts, "LIFE_SECONDS", 0)
    assert here.draws(numbers(3)) == machine().draws(numbers(3)) == draws
