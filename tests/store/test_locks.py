"""Every wait for a lock ends."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from support import numbers, start

from dscache import DscacheError, cached_map
from dscache.store import cleanup, locks
from dscache.store.cache import Cache
from dscache.store.inventory import LocalInventory

posix = pytest.mark.skipif(os.name != "posix", reason="needs flock and fork")
HOLDER = """
    import errno, fcntl, sys, dscache, support
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")
    fcntl.flock = refuse
    result = dscache.cached_map(support.numbers(3), lambda row: {"x": 1})
    print("ready", flush=True)
    input()
"""


def without_flock(monkeypatch, number=errno.ENOSYS):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)


@posix
@pytest.mark.parametrize("answer", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_steps_and_clean_up_finish_on_a_file_system_without_locks(answer, monkeypatch, cache):
    without_flock(monkeypatch, getattr(errno, answer))
    assert cached_map(numbers(2), lambda row: {"m": row["n"] + 1})["m"][:] == [1, 2]
    assert len(cleanup.collect(LocalInventory(Cache.open()), max_size=0).removed) == 1
    assert not list(cache.glob("locks/*"))


@posix
def test_without_locks_a_result_is_still_spared_while_its_process_lives(tmp_path, monkeypatch):
    process = start(tmp_path, HOLDER, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    without_flock(monkeypatch)
    assert len(cleanup.collect(LocalInventory(Cache.open()), max_size=0).in_use) == 1
    process.kill()
    process.communicate()
    assert len(cleanup.collect(LocalInventory(Cache.open()), max_size=0).removed) == 1


def hold(path):
    with locks.exclusive(path, print):
        assert locks.is_held(path)


def interrupted_at(line, path):
    """The interrupt, with its traceback and so every frame's variables, as a kernel keeps it."""
    lines = count()

    def trace(frame, event, _):
        if event in ("call", "line") and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        hold(path)
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(before)
    return next(lines) > line or None  # A finalizer that the collector happened to run has swallowed the interrupt.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
def test_an_interrupt_at_any_line_around_a_lock_leaves_it_free(tmp_path):
    path, kept = tmp_path / "step.lock", []
    while not kept or kept[-1]:
        with ThreadPoolExecutor(1) as thread:  # Raising from a trace function can corrupt a thread's `sys.exc_info`.
            kept.append(thread.submit(interrupted_at, len(kept), path).result())
        assert locks.is_held(path) is False, len(kept)
    assert len(kept) > 50


def test_a_lock_leaves_no_file_behind(tmp_path):
    with suppress(ZeroDivisionError), locks.exclusive(tmp_path / "step.lock", print):
        assert len(list(tmp_path.iterdir())) == 2
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


def test_a_process_that_is_stuck_on_the_caches_lock_does_not_hold_up_others(monkeypatch):
    monkeypatch.setattr(locks, "BRIEF_SECONDS", 0.01)
    with locks.exclusive(locks.cache_lock(Cache.open())):
        assert len(cached_map(numbers(2), lambda row: {"m": 1})) == 2
        with pytest.raises(DscacheError, match="does not let go"):
            cleanup.collect(LocalInventory(Cache.open()))


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_keep_its_parents_lock(tmp_path):
    (ready, tell), (wait, end) = os.pipe(), os.pipe()
    with locks.exclusive(tmp_path / "step.lock"):
        if not (child := os.fork()):
            os.write(tell, b".")
            os._exit(len(os.read(wait, 1)))
        os.read(ready, 1)
        assert locks.is_held(tmp_path / "step.lock")
    is_held = locks.is_held(tmp_path / "step.lock")
    os.write(end, b".")
    os.waitpid(child, 0)
    assert not is_held


@pytest.mark.parametrize(
    "url", ["memory://team/cache", Path("s3://team/cache"), "s3://me:hunter22@team", "zip::s3://a"]
)
def test_a_url_is_refused_as_the_cache_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DscacheError, match=r"local folder.*set_remote") as raised:
        cached_map(numbers(1), lambda row: {"m": 1}, cache_dir=url)
    assert "hunter22" not in str(raised.value)
    assert not list(tmp_path.iterdir())
