"""The S3 server of the tests is real, private to this machine, and fails when told to."""

import time

import fsspec
import psutil
import pytest
from datasets import load_from_disk
from support import numbers, run

ONE_TRY = {"config_kwargs": {"retries": {"total_max_attempts": 1}, "read_timeout": 0.5}}


def impatient():
    files = fsspec.filesystem("s3", **ONE_TRY)
    files.retries = 1
    return files


def test_datasets_saves_there_and_another_process_loads_it(s3, tmp_path):
    numbers(3).save_to_disk(s3.url)
    assert s3.files.exists(f"{s3.path}/state.json")
    assert load_from_disk(s3.url)["n"][:] == [0, 1, 2]
    script = "import sys, datasets; print(len(datasets.load_from_disk(sys.argv[1])))"
    assert run(tmp_path, script, s3.url)[0] == "3\n"


def test_a_wrong_secret_is_refused(s3):
    with pytest.raises(PermissionError):
        fsspec.filesystem("s3", key="made-up-key", secret="wrong").pipe(f"{s3.path}/a", b"a")


@pytest.mark.parametrize(("outage", "error"), [("stop", "Could not connect"), ("hang", "Read timeout")])
def test_the_server_goes_away_and_returns_with_its_objects(s3, outage, error):
    files = impatient()
    files.pipe(f"{s3.path}/a", b"a")
    getattr(s3.link, outage)()
    time.sleep(0.1)  # For the client to see that its connection has gone.
    with pytest.raises(Exception, match=error):
        files.cat_file(f"{s3.path}/a")
    s3.link.start()
    assert files.cat_file(f"{s3.path}/a") == b"a"


def test_requests_are_counted_and_delayed(s3):
    files = fsspec.filesystem("s3")
    s3.link.latency, started = 0.1, time.monotonic()
    files.call_s3("put_object", Bucket="tests", Key=f"{s3.path.partition('/')[2]}/a", Body=bytes(5_000_000))
    assert len(files.cat_file(f"{s3.path}/a", start=0, end=4_000_000)) == 4_000_000
    assert (s3.link.requests, time.monotonic() - started >= 0.2) == (2, True)


def test_the_server_listens_on_loopback_only(s3_server):
    listening = [found for found in psutil.net_connections() if found.status == psutil.CONN_LISTEN]
    [server] = {found.pid for found in listening if found.laddr.port == s3_server}
    assert {found.laddr.ip for found in listening if found.pid == server} == {"127.0.0.1"}
