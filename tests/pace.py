"""What makes the tests quick, as a plugin: where their files lie, which go first, and less garbage collection."""

import gc
import os
import shutil
import sys
import tempfile
from enum import IntEnum, auto
from itertools import accumulate

import pytest
import warm

MEMORY_FOLDER, MEMORY_BYTES = "/dev/shm", 4 << 30
_set_aside = {}
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin for a while in each new process.


class Turn(IntEnum):
    FORKS = auto()  # Once polars is loaded, a worker is spawned, which takes a second.
    KERNEL = auto()  # All in one process, so that only that one starts parents for kernels.
    LONG = auto()
    OTHER = auto()
    TORCH = auto()  # All in one process, so that only that one loads it.
    FILLER = auto()  # Short tests, which keep the other processes busy until the end.


def pytest_addoption(parser):
    parser.addoption("--in-memory", action="store_true", help=f"keep temporary files in {MEMORY_FOLDER} if they fit")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    gc.set_threshold(warm.ALLOCATIONS_A_COLLECTION)
    if config.getoption("in_memory") and not hasattr(config, "workerinput") and _memory_has_room():
        folder = tempfile.TemporaryDirectory(prefix="dscache-tests-", dir=MEMORY_FOLDER)
        config.add_cleanup(folder.cleanup)
        os.environ["TMPDIR"] = tempfile.tempdir = folder.name


def _memory_has_room():
    """Some tests run the programs that they write, which a container may forbid there."""
    if sys.platform != "linux" or not os.access(MEMORY_FOLDER, os.W_OK):
        return False
    return shutil.disk_usage(MEMORY_FOLDER).free > MEMORY_BYTES and not os.statvfs(MEMORY_FOLDER).f_flag & os.ST_NOEXEC


@pytest.fixture(autouse=True)
def _older_objects_are_no_garbage():
    """A full collection takes a second once torch is loaded, and clean-up makes one. So older objects are set aside."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_module(request, monkeypatch):
    """Only the running test file is in `sys.modules`, since each step would search them all as the user's code."""
    for name in accumulate(request.module.__name__.split("."), "{}.{}".format):
        monkeypatch.setitem(sys.modules, name, _set_aside[name])


def pytest_collection_finish():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("tests", "pace", "warm", "kernels")]:
        _set_aside[name] = sys.modules.pop(name)


def pytest_sessionfinish():
    gc.freeze()  # Each shell that a test made collects garbage at exit.


def _turn(item):
    """When a test runs, by its marks. pyproject.toml says what each one means."""
    marks = {mark.name for mark in item.iter_markers()}
    if "loads_torch" in marks:
        return Turn.TORCH
    if "kernel" in item.fixturenames:
        return Turn.KERNEL
    if "forks" in marks:
        return Turn.FORKS
    if marks & {"long", "hypothesis"}:
        return Turn.LONG
    return Turn.FILLER if "filler" in marks else Turn.OTHER


@pytest.hookimpl(tryfirst=True)  # Before xdist looks at the groups.
def pytest_collection_modifyitems(items):
    turns = {item: _turn(item) for item in items}
    items.sort(key=turns.get)
    for item in items:
        if turns[item] in (Turn.KERNEL, Turn.TORCH) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.xdist_group(turns[item].name))
