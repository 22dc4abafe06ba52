"""The wrappers change nothing else: neither while a step runs nor after it."""

import builtins
import copy
import gc
import inspect
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.fs
import pytest
from datasets.fingerprint import Hasher
from support import numbers

from dscache import cached_map, fingerprint
from dscache.observe import wrappers
from dscache.observe.hooks import observe


def snapshot():
    owners = [builtins, os, os.path, sys, pa, subprocess.Popen, threading.Thread, type(os.environ), pa.fs.FileSystem]
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]


def behaviour():
    class Log(pa.OSFile):
        pass

    class Local:
        stat = os.stat

    with Log("log.bin", "wb") as log:
        shutil.copy2("log.bin", "copy.bin", follow_symlinks=False)
        return [
            (type(log) is Log, isinstance(log, pa.OSFile), issubclass(Log, pa.OSFile), isinstance(1, pa.OSFile | int)),
            (issubclass(pa.OSFile, pa.NativeFile), inspect.isclass(pa.OSFile), pa.OSFile.__doc__, repr(pa.OSFile)),
            (Local().stat(".").st_ino, os.stat in os.supports_fd, os.stat.__module__, str(inspect.signature(os.stat))),
            (pickle.loads(pickle.dumps(os.stat)) is os.stat, copy.deepcopy(pa.memory_map) is pa.memory_map),
            fingerprint([os.stat, os.path.realpath, pa.OSFile, sys.argv, subprocess.Popen.wait]),
        ]


def test_wrapped_functions_and_classes_behave_as_the_plain_ones(code):
    before = behaviour()
    with observe():
        assert behaviour() == before
        with pytest.raises(TypeError, match="path should be"):
            os.stat(None)


def test_a_step_leaves_the_process_as_it_was(code):
    module = code.load("from os import stat\ndef size(row):\n    return {'size': stat('.').st_size}")
    cached_map(numbers(1), lambda row: {"out": 0})  # Imports what a step needs.
    before = snapshot(), Hasher.hash(module.size)
    cached_map(numbers(1), module.size)
    with pytest.raises(ZeroDivisionError):
        cached_map(numbers(1), lambda row: {"out": 1 / row["n"]})
    assert (snapshot(), Hasher.hash(module.size)) == before


def test_a_module_that_is_imported_during_a_step_keeps_no_wrapper(code):
    with observe():
        module = code.load("from os import stat")
    assert module.stat is os.stat


def test_an_import_hook_that_a_function_installs_stays(monkeypatch):
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)
    with observe():
        inner = builtins.__import__
        builtins.__import__ = hook = lambda *args, **kwargs: inner(*args, **kwargs)
    with observe():
        pass
    assert builtins.__import__ is hook
    assert __import__("json") is sys.modules["json"]


@pytest.mark.parametrize("target", ["os.stat", "os.path.realpath", "pyarrow.memory_map", "threading.Thread.start"])
def test_a_step_under_a_mock_uses_it_and_later_steps_are_watched(code, target):
    before = snapshot()
    with mock.patch(target, wraps=pkgutil.resolve_name(target)) as mocked:
        with observe():
            pass
        assert pkgutil.resolve_name(target) is mocked
    with observe() as reads:
        Path("flag").exists()
    assert ([read.name for read in reads], snapshot()) == (["flag"], before)


def test_an_interrupt_at_any_line_of_the_switching_leaves_nothing_behind_for_long(code):
    def interrupt_at(line):
        def trace(frame, event, _):
            if event == "line" and frame.f_globals is vars(wrappers) and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        lines, tracer = iter(range(10**9)), sys.gettrace()
        sys.settrace(trace)
        try:
            with observe():
                return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)

    before, line = snapshot(), 0
    while interrupt_at(line):
        with observe() as reads:
            os.path.exists("flag")
        assert (len(reads), snapshot()) == (1, before)
        line += 1 + line // 4
    assert line > 100


def test_an_import_in_a_function_does_not_keep_its_variables_alive():
    def decode():
        photo = threading.Event()
        import json  # noqa: F401

        os.path.exists("flag")
        return weakref.ref(photo)

    gc.disable()
    try:
        with observe():
            assert decode()() is None
    finally:
        gc.enable()
