import asyncio
import os
import sys
import threading
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest
from support import run

from dscache import keys
from dscache.code.origin import is_user_code
from dscache.observe import wrappers
from dscache.observe.hooks import observe
from dscache.observe.reads import holds, path_of, read_change, read_file


def seen(function, **options):
    with observe(**options) as reads:
        function()
    return [(read.kind, read.name) for read in reads]


def test_a_file_is_reported_each_time_it_is_opened(code):
    code.write("a.txt", "one")
    assert seen(lambda: [Path("a.txt").read_text() for _ in "12"]) == [("file", "a.txt")] * 2


def test_a_read_holds_until_the_content_changes(code):
    path = code.write("a.txt", "one")
    read = read_file("a.txt")
    os.utime(path, (1, 1))
    assert holds(read)
    path.write_text("two")
    os.utime(path, (1, 1))
    assert not holds(read)
    assert (path_of(read), read_change(read).headline) == (str(path), "a.txt changed")


def test_a_reason_says_whether_a_file_came_or_went(code):
    absent, present = read_file("a.txt"), read_file(code.write("b.txt", ""))
    os.rename("b.txt", "a.txt")
    assert [read_change(read).headline for read in (absent, present)] == ["a.txt appeared", "b.txt is gone"]


def test_a_variable_is_kept_as_a_digest(monkeypatch):
    monkeypatch.setenv("BIRD", "pussycat")
    with observe() as reads:
        os.getenv("BIRD")
    monkeypatch.delenv("BIRD")
    assert "pussycat" not in repr(reads)
    assert (holds(reads[0]), path_of(reads[0]), read_change(reads[0]).headline) == (False, None, "BIRD was unset")


def test_a_method_is_still_seen_after_its_class_was_wrapped_a_thousand_times():
    class Settings:
        def __init__(self):
            pass

        def __getitem__(self, name):
            return name

        def get(self):
            return self["bird"]

    def counting(plain):
        def wrapper(*arguments):
            made.append(plain.__name__)
            return plain(*arguments)

        return wrapper

    methods = ["__init__", "get", "__getitem__"]
    for _ in range(1100):
        made = []
        for _ in range(50):  # Python speeds up what is called often.
            Settings().get()
        for name in methods:
            wrappers.wrap(Settings, name, counting)
        Settings().get()
        wrappers.restore([])
        assert made == methods


def test_checking_is_not_observed(code):
    read, module = read_file(code.write("a.txt", "")), code.load("def fn(row):\n    return row")
    assert seen(lambda: (holds(read), read_file("a.txt"), keys.fingerprint(module.fn))) == []


def test_a_written_file_is_reported_as_such_and_reading_it_back_is_not(code):
    assert set(seen(lambda: (Path("out.txt").write_text("a"), Path("out.txt").read_text()))) == {("written", "out.txt")}


def test_a_file_fetched_when_missing_counts_by_what_was_fetched(code):
    def fetch():
        if not os.path.exists("data"):
            os.mkdir("data")
        if not os.path.exists("data/a.txt"):
            Path("data/a.txt").write_text("one")
        Path("data/a.txt").read_text()

    with observe() as reads:
        fetch()
    assert all(map(holds, reads))
    code.write("data/a.txt", "two")
    assert not all(map(holds, reads))


@pytest.mark.parametrize("name", ["a.txt", "data/a.txt", "data", "*.txt"])
def test_ignored_files_and_variables_are_left_out(code, name):
    path = code.write("data/a.txt", "")
    found = seen(lambda: (path.read_text(), os.getenv("BIRD")), ignore=[name, "BIRD"])
    assert found == [("ignored", name), ("ignored", "BIRD")]  # Only the names that left them out are noted.


def test_installed_files_devices_and_imports_are_not_reads(code):
    code.write("helper.py", "")

    def function():
        Path(pytest.__file__).read_text()
        Path(os.devnull).read_text()
        import helper  # noqa: F401

    assert seen(function) == []


def test_concurrent_tasks_each_get_their_own_reads(code):
    async def task(name):
        with observe() as reads:
            await asyncio.sleep(0)
            await asyncio.to_thread(os.path.exists, name)
            os.getenv(name)
            await asyncio.sleep(0)
        return [read.name for read in reads]

    async def both():
        return await asyncio.gather(task("a"), task("b"))

    assert asyncio.run(both()) == [["a", "a"], ["b", "b"]]


def test_an_unrelated_thread_does_not_count_but_a_pool_does(code):
    go = threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), os.path.exists("other")))
    other.start()
    with ThreadPool(1) as pool:
        found = seen(lambda: (go.set(), other.join(), pool.map(lambda name: os.path.exists(name), ["mine"])))
    assert found == [("exists", "mine")]


def test_native_readers_are_seen(code):
    import pyarrow as pa

    with pa.OSFile("a.bin", "wb") as file:
        file.write(b"a")
    assert seen(lambda: (pa.memory_map("a.bin"), pa.OSFile("a.bin"))).count(("file", "a.bin")) == 2
    assert isinstance(pa.OSFile("a.bin"), pa.OSFile)


def test_a_sound_file_is_seen(code):
    soundfile = pytest.importorskip("soundfile")
    assert set(seen(lambda: soundfile.write("a.wav", [0.0], 8000))) == {("written", "a.wav")}
    assert set(seen(lambda: soundfile.read("a.wav"))) == {("file", "a.wav")}


def test_only_the_users_frames_are_the_users():
    frame = sys._getframe()
    assert is_user_code(frame)
    assert not is_user_code(frame.f_back)


def test_a_read_in_the_middle_of_a_collection_is_harmless(tmp_path):
    """Dask opens a file in a callback of the garbage collector, which Python 3.11 runs within any allocation."""
    code = """
        import gc, os, datasets, dscache

        def look(row):
            return {"x": os.path.exists("a.txt")}

        data = datasets.Dataset.from_dict({"n": range(300)})
        dscache.cached_map(data.select([0]), look)
        gc.callbacks.append(lambda *_: open(os.devnull).close())
        set_threshold, gc.set_threshold = gc.set_threshold, lambda *_: None
        for threshold in (1, 2, 5):
            set_threshold(threshold, 10**9)
            dscache.cached_map(data, look, mode="refresh")
        gc.callbacks.clear()
        print("done")
    """
    assert run(tmp_path, code)[0] == "done\n"
