import os
import threading
import traceback
import uuid
from pathlib import Path

import datasets
import fsspec
import pytest
from datasets import DatasetDict
from fsspec.implementations.memory import MemoryFileSystem
from saving import Killed, columns_of, content_of, dataset_of, embedded_in, load_from_disk, put
from support import Peak, last, numbers

import dscache
from dscache import DscacheError, save_to_disk
from dscache.fs import client, waiting
from dscache.tables import buffers

PASSWORD = "open/sesame"


class Guarded(MemoryFileSystem):
    """Wants a password, repeats a wrong one as some drivers do, and can be killed after a count of changes."""

    protocol, cachable, changes_left = "guarded", False, float("inf")

    def __init__(self, password=None, **_):
        super().__init__()
        self._password = password

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("guarded://").rpartition("@")[2])

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": url.rpartition("@")[0].split(":", 2)[2]} if "@" in url else {}

    def ls(self, *arguments, **options):
        if self._password != PASSWORD:
            raise PermissionError(f"{self._password} was refused")
        return super().ls(*arguments, **options)

    def _change(self):
        Guarded.changes_left -= 1
        if Guarded.changes_left < 0:
            raise Killed

    def _open(self, path, mode="rb", **options):
        if mode != "rb":
            self._change()
        return super()._open(path, mode, **options)

    def rm_file(self, path):
        self._change()
        super().rm_file(path)


@pytest.fixture
def url():
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    yield f"memory://{uuid.uuid4().hex}/out"
    MemoryFileSystem.store.clear()
    del MemoryFileSystem.pseudo_dirs[1:]


def objects(url, pattern="**"):
    files, path = fsspec.url_to_fs(url)
    files.invalidate_cache()
    return {name for name in files.glob(f"{path}/{pattern}") if files.isfile(name)}


def follows_a_folder(url):
    paths = [put(f"photos/{number:02}.png", number) for number in range(12)]
    for status, written in (("miss", 12), ("hit", 0), ("partial", 4)):
        if status == "partial":
            put(paths[6], "replaced")
        assert save_to_disk(dataset_of(paths), url, max_shard_size=4500) is None
        assert (last().status, last().rows_computed, embedded_in(url)) == (status, written, content_of(paths))
        assert len(objects(url)) == 3 + 2
    for _ in range(2):
        save_to_disk([{"image": put("more.png", "more")}], url, append=True)
    assert embedded_in(url) == content_of([*paths, "more.png"])
    save_to_disk(source := DatasetDict(train=numbers(3), test=numbers(2)), url)
    assert (columns_of(load_from_disk(url)), len(objects(url))) == (columns_of(source), 2 * 3 + 1)


def resumes_and_keeps_the_old_dataset(url, monkeypatch):
    def rows(stop):
        for n in range(100):
            if n == stop:
                raise KeyboardInterrupt
            yield {"n": n}

    monkeypatch.setattr(buffers, "MOST_ROWS", 10)
    numbers(3).save_to_disk(url)
    with pytest.raises(KeyboardInterrupt):
        save_to_disk(rows(75), url, max_shard_size=160)
    assert load_from_disk(url)[:] == numbers(3)[:]
    save_to_disk(rows(None), url, max_shard_size=160)
    assert (last().rows_reused, load_from_disk(url)["n"][:], len(objects(url))) == (60, list(range(100)), 5 + 2)


def test_a_url_follows_its_source(url):
    follows_a_folder(url)
    assert sorted(os.listdir()) == ["more.png", "photos"]


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: DatasetDict(train=rows)])
def test_loading_a_url_again_gives_the_newer_save(url, wrap):
    loaded = []
    for count in (2, 3, 3, 4):
        save_to_disk(wrap(numbers(count)), url)
        loaded.append((count, datasets.load_from_disk(url)))
    assert all(columns_of(data) == columns_of(wrap(numbers(count))) for count, data in loaded)


def test_a_save_to_a_url_resumes(url, monkeypatch):
    resumes_and_keeps_the_old_dataset(url, monkeypatch)


@pytest.mark.parametrize("kind", ["one", "two"])
@pytest.mark.thorough
def test_a_stop_at_any_request_leaves_no_mix_of_old_and_new(kind, url, monkeypatch):
    def dataset(first):
        data = numbers(2, first).rename_column("n", f"n{first}")
        return data if kind == "one" else DatasetDict(train=data, test=data)

    outcomes = []
    while "finished" not in outcomes:
        folder = f"{url}{len(outcomes)}"
        save_to_disk(dataset(0), folder)
        monkeypatch.setattr(Guarded, "changes_left", len(outcomes))
        try:
            save_to_disk(dataset(5), folder.replace("memory", "guarded"), storage_options={"password": PASSWORD})
            outcomes.append("finished")
        except Killed:
            try:
                outcomes.append(
                    [columns_of(dataset(0)), columns_of(dataset(5))].index(columns_of(load_from_disk(folder)))
                )
            except FileNotFoundError:
                outcomes.append("between")
        save_to_disk(dataset(5), folder)
        assert columns_of(load_from_disk(folder)) == columns_of(dataset(5))
        assert len(objects(folder)) == (3 if kind == "one" else 7)
    assert list(dict.fromkeys(outcomes)) == ([0, 1, "finished"] if kind == "one" else [0, "between", 1, "finished"])


@pytest.mark.parametrize("password", [PASSWORD, "wrong/guess"])
@pytest.mark.parametrize("given_in", ["url", "options"])
def test_a_credential_is_never_shown_or_stored(password, given_in, url, cache, capsys):
    login, options = (f"me:{password}@", None) if given_in == "url" else ("", {"password": password})
    try:
        save_to_disk(
            dataset_of([put("a.png", 0)]), url.replace("memory://", f"guarded://{login}"), storage_options=options
        )
        shown = str(last())
    except DscacheError as error:
        shown = "".join(traceback.format_exception(error))
    assert ("was refused" in shown) == (password != PASSWORD)
    stored = [file.read_bytes() for file in cache.rglob("*") if file.is_file()]
    stored += [file.getvalue() for file in MemoryFileSystem.store.values()]
    assert password.split("/")[1] not in shown + str(capsys.readouterr()) + str(stored)


def test_the_stock_method_comes_here_with_its_storage_options(url):
    dscache.enable()
    try:
        for status in ("miss", "hit"):
            numbers(3).save_to_disk(url.replace("memory", "guarded"), storage_options={"password": PASSWORD})
            assert (last().name, last().status) == ("out", status)
    finally:
        dscache.disable()
    assert load_from_disk(url)[:] == numbers(3)[:]


def test_a_damaged_shard_is_replaced_or_named_but_never_copied(url):
    def rows(last_value):
        return [{"n": n} for n in [*range(19), last_value]]

    files = fsspec.filesystem("memory")
    save_to_disk(rows(0), url, max_shard_size=160)
    whole = files.cat_file(shard := objects(url, "*.arrow").pop())
    files.pipe_file(shard, whole[:-20])
    save_to_disk(rows(0), url, max_shard_size=160)
    assert files.cat_file(shard) == whole
    files.pipe_file(shard, whole[:-20] + b"x" * 20)
    with pytest.raises(DscacheError, match="is damaged"):
        save_to_disk(rows(1), url, max_shard_size=160)


@pytest.mark.parametrize(
    ("path", "message"), [("nowhere://a/b", "Protocol not known"), (Path("s3://bucket/name"), "lost a slash")]
)
def test_a_url_never_becomes_a_local_folder(path, message):
    with pytest.raises(DscacheError, match=message):
        save_to_disk(numbers(1), path)
    assert not os.listdir()


def test_a_colon_or_a_file_url_is_a_local_path(tmp_path):
    data = dataset_of([put("day:1/a.png", 0), f"file://{tmp_path}/day:1/a.png"])
    for path in ("run-12:30", f"file://{tmp_path}/run-12:30"):
        assert len(save_to_disk(data, path)) == 2
    assert (last().status, embedded_in("run-12:30")) == ("hit", content_of(["day:1/a.png"] * 2))


def test_media_at_a_url_are_compared_by_content(url):
    for content in (b"one", b"two"):
        fsspec.filesystem("memory").pipe_file(f"{url}.png", content)
        save_to_disk(dataset_of([f"{url}.png"]), "out")
        assert embedded_in("out") == [("out.png", content)]


def test_s3_follows_resumes_and_fails_clearly(s3, monkeypatch):
    follows_a_folder(f"{s3.url}/photos")
    resumes_and_keeps_the_old_dataset(f"{s3.url}/numbers", monkeypatch)
    with pytest.raises(DscacheError, match="credentials") as caught:
        save_to_disk(numbers(1), f"{s3.url}/numbers", storage_options={"key": "made-up-id", "secret": "made-up-word"})
    assert "made-up" not in "".join(traceback.format_exception(caught.value)[-1])
    assert len(load_from_disk(f"{s3.url}/numbers")) == 100


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads anonymous memory from /proc")
def test_s3_takes_a_large_shard_in_bounded_memory(s3):
    paths = [put(f"{number}.png", number, 4_000_000) for number in range(100)]
    with Peak() as peak:
        save_to_disk(dataset_of(paths), s3.url)
    assert (s3.files.du(s3.path) > 400_000_000, peak.bytes < 250_000_000) == (True, True), peak.bytes


def test_a_url_that_forbids_removing_does_not_pass_off_the_old_dataset_as_the_new(url, monkeypatch):
    def refuse(*_):
        raise PermissionError

    save_to_disk(numbers(1), url)
    monkeypatch.setattr(MemoryFileSystem, "rm_file", refuse)
    with pytest.raises(DscacheError, match="cannot be removed"):
        save_to_disk(DatasetDict(train=numbers(2)), url)


def test_a_server_that_never_answers_does_not_hang_a_save(url, monkeypatch):
    for name in ("QUIET_SECONDS", "PING_SECONDS"):
        monkeypatch.setattr(client, name, 0.002)
    monkeypatch.setattr(waiting, "TICK_SECONDS", 0.01)
    over = threading.Event()
    for request in ("ls", "cat_file"):
        monkeypatch.setattr(MemoryFileSystem, request, lambda *_, **__: over.wait())
    try:
        with pytest.raises(DscacheError, match=r"Cannot save to memory://.* no answer"):
            save_to_disk(numbers(1), url)
    finally:
        over.set()


def test_a_save_does_not_log_in_again_for_each_request(url, monkeypatch):
    logins, log_in = [], Guarded.__init__
    monkeypatch.setattr(Guarded, "__init__", lambda *args, **options: logins.append(log_in(*args, **options)))
    monkeypatch.setattr(client, "IDLE_SECONDS", float("inf"))
    save_to_disk(numbers(8), url.replace("memory", "guarded"), storage_options={"password": PASSWORD}, num_shards=4)
    assert len(logins) <= 2  # A second one only if the lock is renewed during another request.
