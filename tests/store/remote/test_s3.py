"""The same against a real S3 server."""

import time

import pytest
from machines import flipped
from support import calls, last, numbers

import dscache
from dscache.execute import chunker
from dscache.fs import client
from dscache.fs.files import read_json
from dscache.run import sync


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setattr(client, "PING_SECONDS", 60)  # On a busy machine, setting up the driver alone takes seconds.
    dscache.set_remote(s3.url)
    return s3


def test_machines_share_rows_and_a_refresh_and_replace_a_damaged_object(bucket, machine):
    first = machine()
    draws = first.draws(numbers(9))
    assert (last().notes, calls(), machine().draws(numbers(9)), calls()) == ((), 9, draws, 0)
    (chunk,) = bucket.files.glob(f"{bucket.path}/recipes/*/chunks/*.arrow")
    bucket.files.pipe(chunk, flipped(bucket.files.cat(chunk), 300))
    assert (machine().draws(numbers(9)) != draws, calls(), bucket.files.exists(chunk)) == (True, 9, False)
    new = first.draws(numbers(9), mode="refresh")
    assert machine().draws(numbers(9)) == new
    assert first.command("verify", "--remote", "--json")["ok"]
    assert machine().command("pull", "--json")["chunks"] == 1
    first.command("gc", "--remote", "--keep", "0", "--yes")
    assert bucket.files.find(bucket.path) == [f"{bucket.path}/dscache.json"]


def test_requests_grow_with_chunks_and_not_with_rows(bucket, machine):
    def requests(here, data):
        before = bucket.link.requests
        here.map(data, lambda batch: {"m": batch["n"]}, batched=True, name=f"of {len(data)}")
        return bucket.link.requests - before

    requests(machine(), numbers(1))
    second, few, many = machine(), numbers(10, start=1), numbers(20_000, start=100)
    assert requests(machine(), few) <= requests(machine(), many) <= 15
    assert requests(second, many) <= 12
    assert requests(second, many) == 0


def test_what_the_driver_reads_is_no_part_of_a_call(bucket, machine, monkeypatch):
    def slow(row):
        time.sleep(0.1)
        return {"x": 1}

    monkeypatch.setattr(chunker, "CHUNK_SECONDS", 0.05)
    monkeypatch.setattr(sync, "UPLOAD_SECONDS", 0.05)
    first = machine()
    first.map(numbers(15), slow)
    assert {len(read_json(path.with_suffix(".json"))["reads"]) for path in first.chunks()} == {0}


@pytest.mark.parametrize(("outage", "cause"), [("stop", "Could not connect"), ("hang", "no answer")])
def test_a_step_goes_on_through_an_outage_and_push_follows(outage, cause, bucket, machine, monkeypatch):
    first = machine()
    first.draws(numbers(1))
    getattr(bucket.link, outage)()
    with monkeypatch.context() as patch:
        patch.setattr(client, "PING_SECONDS", 1 if outage == "hang" else 60)
        draws = first.draws(numbers(3))
        (note,) = last().notes
        assert (cause in note, "`dscache push`: " in note, cause in first.command("push", code=2)) == (True,) * 3
    bucket.link.start()
    monkeypatch.setattr(client, "RETURN_SECONDS", 60)
    assert first.command("push", "--json")["chunks"] == 1
    assert machine().draws(numbers(3)) == draws


def test_credentials_in_the_url_are_used_and_never_shown(bucket, machine):
    first = machine()
    dscache.set_remote(f"s3://made-up-key:not/the/secret@{bucket.path}")
    draws = first.draws(numbers(3))
    shown = f"{last()} {first.command('push', code=2)}"
    assert ("PermissionError" in shown, "not/the" in shown, "made-up" in shown) == (True, False, False)
    dscache.set_remote(f"s3://made-up-key:made-up-secret@{bucket.path}")
    first.command("push")
    assert (machine().draws(numbers(3)), "made-up" in str(last())) == (draws, False)


def test_a_mistyped_bucket_is_an_error_and_is_not_created(bucket, machine):
    dscache.set_remote("s3://no-such-bucket/cache")
    assert "no-such-bucket" in machine().command("ls", "--remote", code=2)
    assert not bucket.files.exists("no-such-bucket")
