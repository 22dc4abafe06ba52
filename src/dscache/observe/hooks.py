"""Sees what a running function reads. An audit hook reports opens and listings; `wrappers` covers what it misses."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase, translate
from types import FrameType
from typing import Any

from dscache import muting
from dscache.code import origin
from dscache.code.bytecode import user_module
from dscache.observe import reads, wrappers
from dscache.observe.reads import Read, observer

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/ssl/", "/usr/share/zoneinfo/")
# Modules that only pass on the question of whoever called them.
_RELAYS = {"os", "genericpath", "posixpath", "ntpath", "pathlib", "glob", "collections", "_collections_abc", "string"}
# Modules that read source files to show them, or probe the system, whoever called them.
_BYSTANDERS = {"inspect", "logging", "warnings", "traceback", "tempfile", "mimetypes", "platform", "coverage"}
# Modules that call whatever function the user hands them.
_RUNNERS = {"threading", "concurrent.futures.thread", "multiprocessing.pool"}
_LISTERS = {"scandir", "_scandir", "_iterdir", "_listdir"}
_TESTS = {"exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "glob", "iglob", "rglob", "access", "getmtime"}
_active: list[Observer] = []
_hooked: list[bool] = []


class Observer:
    """A context in which reads are appended to a list."""

    def __init__(self, ignore: Iterable[str]) -> None:
        self.reads: list[Read] = []
        self._ignore = tuple(ignore)
        self.scratch: set[str] = set()

    def __enter__(self) -> list[Read]:
        if not _hooked:
            _hooked.append(True)
            sys.addaudithook(_audit)
        wrappers.install(_tapped)
        self._folder = os.getcwd()
        self._token = observer.set(self)
        _active.append(self)
        wrappers.tap_imports(_tapped, True)
        return self.reads

    def __exit__(self, *_: object) -> None:
        _active.remove(self)
        wrappers.tap_imports(_tapped, bool(_active))
        observer.reset(self._token)

    def read(self, kind: str, target: str) -> None:
        if kind not in ("env", "module"):
            path = os.path.abspath(target)
            if not self._counts(path) or self._is_scratch(path):
                return
            target = target if os.getcwd() == self._folder else path
        elif target in self._ignore:
            return
        self.reads.append(reads.probe(kind, target))

    def made(self, target: str) -> None:
        """A file that is written and read back is scratch. One that was looked for first is a cache, and will count."""
        if self._counts(path := os.path.abspath(target)):
            self.scratch.update([] if self.forget(target) else [path])
            self.reads.append(Read("written", reads.name_of(target), ""))

    def forget(self, target: str) -> bool:
        """The function creates `target`, so its absence until now is no input."""
        name = reads.name_of(target)
        absent = [read for read in self.reads[-64:] if (read.name, read.digest) == (name, reads.MISSING)]
        for read in absent:
            self.reads.remove(read)
        return bool(absent)

    def _is_scratch(self, path: str) -> bool:
        while self.scratch and path not in self.scratch and path != os.path.dirname(path):
            path = os.path.dirname(path)
        return path in self.scratch

    def _counts(self, path: str) -> bool:
        if (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")) or origin.is_installed(path):
            return False
        return not any(_names(name, path) for name in self._ignore)


def observe(ignore: Iterable[str] = ()) -> Observer:
    """While active, append what this task or thread reads to the list that `with` gives."""
    return Observer(ignore)


def _names(name: str, path: str) -> bool:
    """Whether an `ignore=` name means this file: by the end of its path, as a pattern, or as a folder above it."""
    name = os.path.normpath(name)
    return fnmatchcase(path, "*" + os.sep + name) or (path + os.sep).startswith(os.path.abspath(name) + os.sep)


def _listeners() -> list[Observer]:
    current = observer.get()
    if current is None:  # A thread: it counts if a watched function started it, or if it serves a thread pool.
        thread = threading.current_thread()
        current = getattr(thread, wrappers.STARTER, None)
        if getattr(getattr(thread, "_target", None), "__module__", "") == "multiprocessing.pool":
            return list(_active)
    if not current:
        return []
    return [current] if current in _active else _active[-1:]


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and event in _EVENTS:
        _report(_EVENTS[event], arguments, sys._getframe().f_back)


def _tapped(what: str, target: Any) -> None:
    if _active:
        _report(_TAPS[what], (target,), sys._getframe(1))


def _report(handler: Any, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
    if muting.is_muted() or not (listeners := _listeners()):
        return
    with muting.unobserved():
        callers = list(_callers(frame))
        if not any(caller.f_code.co_name == "_find_and_load" for caller in callers):  # An import counts as a module.
            for listener in listeners:
                with suppress(OSError, ValueError, TypeError):  # A bad argument is for the real call to refuse.
                    handler(listener, callers, *arguments)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The stack, from the inside out, up to where dscache called the function."""
    while frame is not None:
        if frame.f_globals is not vars(wrappers):
            if frame.f_code.co_filename.startswith(origin.OWN):
                return
            yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _asker(callers: list[FrameType]) -> tuple[FrameType | None, str, bool]:
    """The code that wants to know, the standard function through which it asked, and whether it is the user's."""
    through = ""
    for frame in callers:
        if _package(frame) not in _RELAYS or origin.is_user_code(frame):
            return frame, through, origin.is_user_code(frame) or frame.f_globals.get("__name__") in _RUNNERS
        through = frame.f_code.co_name
    return None, through, False


def _is_bystander(callers: list[FrameType]) -> bool:
    for frame in callers:
        if origin.is_user_code(frame):
            return False
        if _package(frame) in _BYSTANDERS or frame.f_code.co_name in ("rmtree", "find_spec", "distributions"):
            return True
    return False


def _open(listener: Observer, callers: list[FrameType], target: Any, _mode: Any, flags: int) -> None:
    if isinstance(target, int) or flags & getattr(os, "O_DIRECTORY", 0):
        return
    path = os.fsdecode(target)
    if os.path.isdir(path) or ("__pycache__" in path and flags & os.O_WRONLY):
        return
    if flags & (os.O_TRUNC | os.O_EXCL):
        listener.made(path)
    elif flags & os.O_WRONLY:
        listener.reads.append(Read("written", reads.name_of(path), ""))
    elif not _is_bystander(callers) and not path.endswith(".lock"):
        listener.read("file", importlib.util.source_from_cache(path) if "__pycache__" in path else path)


def _list(listener: Observer, callers: list[FrameType], target: Any) -> None:
    if not isinstance(target, int) and not _is_bystander(callers) and callers and _package(callers[0]) != "importlib":
        listener.read(f"listing {_pattern(callers)}".strip(), os.fsdecode(target or "."))


def _pattern(callers: list[FrameType]) -> str:
    """When a glob lists a folder, only the names that match count. Each Python keeps the pattern elsewhere."""
    frame = next((frame for frame in callers if frame.f_code.co_name not in _LISTERS), None)
    if frame is None or _package(frame) not in ("glob", "pathlib"):
        return ""
    if frame.f_code.co_name == "_glob1":
        return translate(os.fsdecode(frame.f_locals["pattern"]))
    inside = frame.f_locals if frame.f_code.co_name in ("_select_from", "select_wildcard") else {}
    match = inside.get("match") or getattr(inside.get("self"), "match", None)
    return str(getattr(getattr(match, "__self__", None), "pattern", ""))


def _stat(listener: Observer, callers: list[FrameType], target: Any) -> None:
    asker, through, is_users = _asker(callers)
    if asker is None or _is_bystander(callers):
        return
    path = os.fsdecode(target)
    if not is_users:
        # A library that looks for a file often goes on to read it in native code, or to use a copy that it has kept.
        if through in _TESTS and not origin.is_standard(_package(asker)) and os.path.isfile(path):
            listener.read("file", path)
    elif through in ("getmtime", "getctime") or any("mtime" in name for name in asker.f_code.co_names):
        listener.read("time", path)
    elif through in ("", "stat", "lstat", "getsize"):
        listener.read("size" if os.path.isfile(path) else "exists", path)
    elif through not in ("makedirs", "mkdir", "resolve", "realpath", "touch"):
        listener.read("exists", path)


def _variable(listener: Observer, callers: list[FrameType], name: Any) -> None:
    _, through, is_users = _asker(callers)
    if is_users and through not in ("expanduser", "home"):
        listener.read("env", os.fsdecode(name))


def _native(listener: Observer, _: list[FrameType], target: Any) -> None:
    for item in target if isinstance(target, list | tuple) else [target]:
        if isinstance(item, str | os.PathLike) and "://" not in (path := os.fspath(item)):
            listener.read("file", path)


def _database(listener: Observer, _: list[FrameType], target: Any) -> None:
    path = os.fsdecode(target).removeprefix("file:").partition("?")[0]
    if path not in ("", ":memory:"):
        listener.read("file", path)
        if os.path.exists(journal := f"{path}-wal") and os.path.getsize(journal):
            listener.read("file", journal)


def _module(listener: Observer, callers: list[FrameType], name: str) -> None:
    module = sys.modules.get(name)
    if origin.is_user_module(module) if module else any(map(origin.is_user_code, callers[:2])):
        listener.read("module", name)


def _unpickled(listener: Observer, _: list[FrameType], module: str, name: str) -> None:
    if user_module(module, {}):
        listener.read("module", f"{module}:{name}")


def _mkdir(listener: Observer, callers: list[FrameType], target: Any, *_: Any) -> None:
    listener.forget(os.fsdecode(target))
    if any(_package(frame) == "tempfile" for frame in callers[:2]):
        listener.scratch.add(os.path.abspath(os.fsdecode(target)))


def _remove(listener: Observer, _: list[FrameType], target: Any, *__: Any) -> None:
    """A file that the function writes and then removes was scratch after all."""
    name = reads.name_of(os.fsdecode(target))
    if Read("written", name, "") in listener.reads[-64:]:
        listener.reads[:] = [read for read in listener.reads if read.name != name]


def _rename(listener: Observer, _: list[FrameType], old: Any, new: Any, *__: Any) -> None:
    listener.read("file", os.fsdecode(old))
    listener.made(os.fsdecode(new))


_EVENTS = {"open": _open, "os.listdir": _list, "os.scandir": _list, "os.mkdir": _mkdir, "os.rename": _rename}
_EVENTS |= {"os.remove": _remove, "pickle.find_class": _unpickled, "sqlite3.connect": _database}
_TAPS = {"stat": _stat, "env": _variable, "read": _native, "module": _module}
_TAPS["write"] = lambda listener, _, target: listener.made(os.fsdecode(target))
