"""`test_cases` sends every case to a new process. These cover what a long-lived worker or the kernel itself meets."""

import multiprocessing
import sqlite3
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from dscache.errors import DscacheError
from dscache.execute.workers.pack import pack
from dscache.execute.workers.unpack import unpack
from dscache.keys import describe, register_hasher

WORK = """
import tools
def fn(row):
    from tools import Box
    return Box().get(), isinstance(tools.BOX, Box)
"""
TOOLS = "K = {}\nclass Box:\n def get(self): return K\nBOX = Box()\ndef unused(): pass"
REPORT = """
from dscache import keys
from dscache.execute.workers.unpack import unpack
fn = unpack(data)
assert (fn(0), keys.describe(fn, {}).recipe.key) == expected
"""


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def check(worker, function, output):
    expected = output, describe(function, {}).recipe.key
    worker.submit(exec, REPORT, {"data": pack(function), "expected": expected}).result()


def test_a_worker_runs_each_version_that_it_is_sent_whatever_it_has_imported(code, worker):
    code.write("tools.py", TOOLS.format(0))
    worker.submit(exec, f"import sys; sys.path.insert(0, {str(code.folder)!r}); import tools", {}).result()
    for version in (1, 2, 1):
        code.load(TOOLS.format(version), "tools")
        fn = code.load(WORK).fn
        code.write("tools.py", "raise SystemExit")
        check(worker, fn, (version, True))


def test_a_module_imported_by_name_is_the_kernels(code, worker):
    code.load("K = 1", "plugin").K = 5
    check(worker, code.load("import importlib\nfn = lambda row: importlib.import_module('plugin').K").fn, 5)


def test_registered_hashers_travel(code, worker):
    work = code.load("class Client: pass\nclient = Client()\nfn = lambda row: str(type(client).__name__)")
    register_hasher(work.Client, lambda client: "any")
    check(worker, work.fn, "Client")


def test_unpacking_in_the_kernel_leaves_its_modules_and_classes_alone(code):
    tools = code.load(TOOLS.format(1), "tools")
    data, before = pack(code.load(WORK).fn), dict(vars(tools.Box))
    tools.K = 2
    assert unpack(data)(0) == (1, True)
    assert (sys.modules["tools"], tools.K, dict(vars(tools.Box))["get"]) == (tools, 2, before["get"])


def test_what_cannot_be_sent_is_named(code):
    work = code.load("class Store: pass\nstore = Store()\nfn = lambda row: store")
    work.store.db = sqlite3.connect(":memory:")
    with pytest.raises(DscacheError, match=r"store\.db, a sqlite3\.Connection"):
        pack(work.fn)


def test_files_travel_as_with_stock_but_none_is_emptied(code):
    with open(path := code.write("log.txt", "one\n"), "a") as log, open(path, "rb") as data:
        data.read(1)
        with unpack(pack(log)) as sent, unpack(pack(data)) as rest:
            sent.write("two\n")
            assert rest.read().split() == [b"ne", b"two"]
    assert unpack(pack(log)).closed
    with open(path, "w") as file, pytest.raises(DscacheError, match="Cannot send"):
        pack(file)
