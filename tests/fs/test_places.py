"""The remote and saves, in each kind of place: a mount that cannot rename, lagging listings, SFTP, the Hub and S3."""

import errno
import io
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from datasets import DatasetDict
from machines import Machine, switch
from saving import Killed, columns_of
from support import calls, last, numbers, wait_for

import dscache
from dscache import DscacheError, save_to_disk
from dscache.fs import client, urls
from dscache.save import url_lock
from dscache.tables import buffers

_copies = count()


@pytest.fixture
def machine(tmp_path):
    return lambda: Machine(tmp_path / f"machine-{next(_copies)}")


def use(place, name="cache", **options):
    dscache.set_remote(f"{place.url}/{name}", **{"storage_options": place.options, **options})


def save(place, source, **options):
    return save_to_disk(source, f"{place.url}/out", storage_options=place.options, **options)


@pytest.fixture
def held(tmp_path):
    """The columns of what is truly saved in a place."""

    def read(place):
        if "out/README.md" in place.names():
            splits = next(yaml.safe_load_all(place.read("out/README.md")))["configs"][0]["data_files"]
            files = {it["split"]: [io.BytesIO(place.read(f"out/{path}")) for path in it["path"]] for it in splits}
            tables = {name: [pq.ParquetFile(file).read() for file in own] for name, own in files.items()}
            return {name: pa.concat_tables(own).to_pydict() for name, own in tables.items()}
        copy = tmp_path / f"copy-{next(_copies)}"
        for name in place.names():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(place.read(name))
        return columns_of(datasets.load_from_disk(copy / "out"))

    return read


def splits(count, start=0):
    return DatasetDict(train=numbers(count, start), test=numbers(count, start + 1))


def test_machines_share_rows_and_a_refresh_and_the_commands_work(place, machine):
    use(place)
    first = machine()
    for mode in ("auto", "refresh"):
        draws = first.draws(numbers(9), mode=mode)
        assert (last().notes, calls()) == ((), 9)
        place.settle()
        assert (machine().draws(numbers(9)), calls()) == (draws, 0)
    assert first.command("verify", "--remote", "--json")["ok"]
    assert machine().command("pull", "--json")["chunks"] == 1
    first.command("gc", "--remote", "--keep", "0", "--yes")
    assert place.names() == ["cache/dscache.json"]


def test_a_remote_with_a_typing_error_is_no_empty_one(place, machine):
    use(place, "cahce", read_only=True)
    machine().draws(numbers(1))
    assert "no cache at" in last().notes[0]
    use(place, "cahce")
    for command in ("pull", "ls --remote", "verify --remote", "gc --remote"):
        assert "no cache at" in machine().command(*command.split(), code=2)
    assert place.names() == []


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_save_follows_its_source_resumes_and_leaves_nothing_else(place, format, held, monkeypatch):
    def rows(stop, last_row):
        for n in range(40):
            if n == stop:
                raise Killed
            yield {"n": n if n < 39 else last_row}

    def save_rows(stop=None, last_row=0):
        save(place, {"train": rows(stop, last_row)}, format=format, max_shard_size=160)
        assert held(place) == {"train": {"n": [*range(39), last_row]}}
        return last().rows_reused, last().reason

    monkeypatch.setattr(buffers, "MOST_ROWS", 10)
    save(place, splits(2), format="arrow" if format == "parquet" else "parquet")
    place.settle()
    with pytest.raises(Killed):
        save_rows(stop=35)
    assert held(place) == columns_of(splits(2))
    place.settle()
    assert save_rows() == (20, "the last save stopped early")
    assert save_rows(last_row=1) == (20, "the source changed")
    assert (save_rows(last_row=1)[0], last().status) == (40, "hit")
    assert len(place.names()) == 2 + (3 if format == "arrow" else 2), place.names()


@pytest.mark.parametrize("format", ["arrow", pytest.param("parquet", marks=pytest.mark.slow)])
def test_saves_that_start_at_once_leave_one_whole_dataset(place, format, held):
    def rank(number):
        start.wait()
        save(place, splits(4, 10 * number), format=format, num_shards=2)

    start = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(rank, range(3)))
    assert held(place) in [columns_of(splits(4, 10 * number)) for number in range(3)]
    assert len(place.names()) == 4 + (5 if format == "arrow" else 2), place.names()


def test_a_lock_on_a_mount_is_never_gone_while_it_is_held(mount, monkeypatch):
    def rows():
        wait_for(lambda: removed)  # That takes a heartbeat.
        assert not any(path.endswith(".lock") for path in removed)
        yield {"n": 0}

    def rm_file(files, path):
        removed.extend([] if path.endswith("-tmp") else [path])
        real_rm_file(files, path)

    removed, driver = [], fsspec.get_filesystem_class("file")
    real_rm_file = driver.rm_file
    monkeypatch.setattr(driver, "rm_file", rm_file)
    assert save(mount, rows())[:] == {"n": [0]}


def test_a_save_that_lost_its_lock_while_suspended_changes_nothing(lagging, held, monkeypatch):
    def rows():
        yield {"n": 0}
        with ThreadPoolExecutor(1) as other_machine:
            other_machine.submit(save, lagging, numbers(2)).result()

    monkeypatch.setattr(url_lock, "EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr(url_lock.UrlLock, "_keep_renewing", lambda _: None)
    with pytest.raises(DscacheError, match="Another save took over"):
        save(lagging, rows())
    assert held(lagging) == numbers(2)[:]


def test_a_save_needs_no_rights_outside_its_url_and_a_hit_none_to_write(lagging, held, monkeypatch):
    def write(files, path, *arguments, **options):
        if allowed not in path:
            raise PermissionError
        return pipe_file(files, path, *arguments, **options)

    driver = fsspec.get_filesystem_class("lagging")
    pipe_file = driver.pipe_file
    monkeypatch.setattr(driver, "pipe_file", write)
    for allowed, status in (("/out/", "miss"), ("nowhere", "hit")):  # noqa: B007
        save(lagging, numbers(2))
        assert (last().status, held(lagging), len(lagging.names())) == (status, numbers(2)[:], 3)


def test_a_source_that_saves_to_the_same_url_is_an_error_and_no_hang(lagging):
    with pytest.raises(DscacheError, match="itself saves there"):
        save(lagging, (save(lagging, numbers(1)) for _ in range(1)))


def test_the_stock_method_saves_to_a_mount_and_a_save_there_returns_its_rows(mount):
    dscache.enable()
    try:
        splits(2).save_to_disk(f"{mount.url}/out")
    finally:
        dscache.disable()
    assert last().rows_computed == 4
    assert columns_of(save(mount, splits(1, 2), append=True)) == columns_of(splits(3))


@pytest.fixture
def failing(drive, monkeypatch):
    """Add the ending of a folder's path to this list, and the drive fails to list that folder."""

    def overloaded(call):
        def list_folder(path="."):
            if str(path).startswith(drive.url) and str(path).endswith(tuple(endings)):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return call(path)

        return list_folder

    endings = []
    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, overloaded(getattr(os, name)))
    return endings


@pytest.mark.parametrize("folder", ["recipes", "chunks", "refreshes", "steps"])
def test_a_failed_listing_fails_a_command_and_removes_nothing(folder, drive, failing, machine, monkeypatch):
    use(drive)
    draws = machine().draws(numbers(9))
    switch(monkeypatch, True)
    with pytest.raises(ConnectionError):
        machine().draws(numbers(9), mode="refresh")
    names = drive.names()
    failing.append(folder)
    for command in ("pull", "ls --remote", "verify --remote", "gc --remote --yes"):
        assert os.strerror(errno.EIO) in machine().command(*command.split(), code=2)
    failing.clear()
    assert (drive.names(), machine().draws(numbers(9))) == (names, draws)


def test_a_failed_listing_is_a_note_for_a_step_and_an_error_for_a_save(drive, failing, machine):
    use(drive)
    machine().draws(numbers(2))
    save(drive, numbers(2))
    failing += ["chunks", "out"]
    machine().draws(numbers(2))
    assert os.strerror(errno.EIO) in last().notes[0]
    with pytest.raises(DscacheError, match=os.strerror(errno.EIO)):
        save(drive, numbers(1), append=True)


@pytest.mark.parametrize("is_full", ["remote", "cache"])
def test_a_full_disk_is_blamed_on_the_side_that_has_it(is_full, drive, machine, monkeypatch):
    def copy(source, target):
        if str(target).startswith(drive.url) == (is_full == "remote"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_copy(source, target)

    real_copy = shutil.copyfile
    use(drive)
    machine().draws(numbers(2))
    calls()
    monkeypatch.setattr(shutil, "copyfile", copy)
    if is_full == "remote":
        assert (len(machine().draws(numbers(3))), calls(), "could not be used" in last().notes[1]) == (3, 1, True)
    else:
        with pytest.raises(DscacheError, match=r"Cannot write to .*machine.* The disk is full"):
            machine().draws(numbers(3))
        assert (calls(), "The disk is full" in machine().command("pull", code=2)) == (0, True)


@pytest.mark.slow
def test_sftp_sessions_are_reused_replaced_when_dropped_and_closed(sftp, machine, held, monkeypatch):
    server = sftp.server
    use(sftp)
    for rows in range(1, 6):
        machine().draws(numbers(rows))
    assert len(server.sessions) <= client.THREADS + 1
    for session in server.sessions:
        session.close()
    wait_for(lambda: not any(type(it).__name__ == "Transport" for it in threading.enumerate()))
    assert (calls(), len(machine().draws(numbers(5))), calls()) == (5, 5, 0)
    dscache.set_remote(None)
    server.renames = False
    for rows in (1, 2):
        save(sftp, numbers(rows))
    assert held(sftp) == numbers(2)[:]
    monkeypatch.setattr(client, "IDLE_SECONDS", 0.2)
    use(sftp)
    machine().draws(numbers(5))
    wait_for(lambda: not server.open_sessions(), 20)


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["token", "name"])
def test_a_private_or_missing_bucket_of_the_hub_is_named(wrong, hub, machine):
    hub.url += "s" * (wrong == "name")
    hub.options["token"] += "s" * (wrong == "token")
    use(hub)
    machine().draws(numbers(1))
    with pytest.raises(DscacheError) as caught:
        save(hub, numbers(1))
    texts = [last().notes[0], machine().command("ls", "--remote", code=2), str(caught.value)]
    assert all("no such bucket" in text and "madeUp" not in text for text in texts)


@pytest.mark.slow
def test_the_hub_shows_no_progress_bars_and_its_datasets_load(hub, machine, capfd, monkeypatch, tmp_path):
    from huggingface_hub import utils

    monkeypatch.setenv("TQDM_POSITION", "-1")  # Its bars then show without a terminal.
    use(hub)
    assert machine().draws(numbers(2)) == machine().draws(numbers(2))
    for rows in (2, 3):
        save(hub, numbers(rows))
        assert ("%|" in capfd.readouterr().err, utils.are_progress_bars_disabled()) == (False, False)
        assert datasets.load_from_disk(f"{hub.url}/out", storage_options=hub.options)[:] == numbers(rows)[:]
        capfd.readouterr()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(datasets.load, "HubBucketDatasetModuleFactory"), reason="this datasets has no buckets")
def test_load_dataset_opens_each_parquet_save_in_a_bucket_of_the_hub(hub, tmp_path):
    for source in (splits(2), splits(2, 5)):
        save(hub, source, format="parquet")
        loaded = datasets.load_dataset(f"{hub.url}/out", cache_dir=tmp_path / "loaded")
        assert columns_of(loaded) == columns_of(source)


def test_a_repository_of_the_hub_is_refused_with_the_way_out_and_no_request(hub):
    url = "hf://datasets/team/rows"
    with pytest.raises(DscacheError, match=r"hf://buckets/.*read_only=True"):
        dscache.set_remote(url, storage_options=hub.options)
    with pytest.raises(DscacheError, match=r"hf://buckets/.*hf upload"):
        save_to_disk(numbers(1), url, storage_options=hub.options)
    assert hub.server.requests == []


def test_the_stock_method_keeps_its_saves_to_a_repository(monkeypatch):
    def stock(self, dataset_path):
        paths.append(dataset_path)

    paths = []
    monkeypatch.setattr(datasets.Dataset, "save_to_disk", stock)
    dscache.enable()
    try:
        numbers(1).save_to_disk("hf://datasets/team/rows")
    finally:
        dscache.disable()
    assert paths == ["hf://datasets/team/rows"]


def test_a_file_url_with_a_drive_letter_names_that_drive_on_windows(monkeypatch):
    monkeypatch.setattr(urls.sys, "platform", "win32")
    assert [urls.local_path(it) for it in ("file:///C:/a", "file://C:/a", "/C:/a")] == ["C:/a", "C:/a", "/C:/a"]
