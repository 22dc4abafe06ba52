"""Switches the watching on for a step, and off again. Between steps only an idle audit hook is left."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from dscache import muting
from dscache.code import modules
from dscache.observe import (
    clock,
    databases,
    file_access,
    imports,
    native,
    plugins,
    programs,
    reach,
    settings,
    threads,
    wrappers,
)
from dscache.observe.events import report
from dscache.observe.reads import Read
from dscache.observe.recorder import Recorder

_EVENTS = file_access.EVENTS | settings.EVENTS | databases.EVENTS | imports.EVENTS
_TOPICS: tuple[Any, ...] = (file_access, threads, programs, settings, native, databases, plugins, clock)
_WRAPPERS = [entry for topic in _TOPICS for entry in topic.WRAPPERS.items()]
_LOCK_SECONDS = 1


class _Installation:
    """Keeps the wrappers in place while any step holds them. A library is wrapped once it has been imported."""

    def __init__(self) -> None:
        self.holders: set[object] = set()
        self.lock = threading.RLock()
        self._waiting: list[tuple[str, Callable[[ModuleType], None]]] = []
        self._modules_before: list[str] = []
        self._module_count = 0

    def hold(self, holder: object, roots: tuple[object, ...] = ()) -> None:
        with self.lock:
            is_first = not self.holders
            self.holders.add(holder)
            if is_first or roots:
                with muting.unobserved():
                    self._install(roots, is_first)

    def release(self, holder: object) -> None:
        with self.lock:
            self.holders.discard(holder)
            if not self.holders:
                with muting.unobserved():
                    self._uninstall()

    def _install(self, roots: tuple[object, ...], is_first: bool) -> None:
        nearby, namespaces = reach.near(roots), _user_namespaces()
        if is_first:
            _add_audit_hook()
            self._waiting, self._modules_before = _WRAPPERS.copy(), list(sys.modules)
            settings.wrap_process()
            imports.wrap_imports(self._after_import)
        self._waiting += native.suspects(nearby)
        self._wrap_loaded_libraries()
        wrappers.wrap_copies([*namespaces, *reach.holders(nearby)])
        threads.note_channels(nearby)

    def _after_import(self) -> None:
        # This thread may hold a module's lock, which the holder of ours may be waiting for.
        if self._module_count != len(sys.modules) and self.lock.acquire(timeout=_LOCK_SECONDS):
            try:
                with muting.unobserved():
                    self._wrap_loaded_libraries()
            finally:
                self.lock.release()

    def _wrap_loaded_libraries(self) -> None:
        self._module_count = len(sys.modules)
        for entry in [entry for entry in self._waiting if sys.modules.get(entry[0])]:
            name, wrap = entry
            if _is_being_imported(name.partition(".")[0]) or _is_being_imported(name):
                self._module_count = 0  # Look again after the next import.
            elif entry in self._waiting:
                self._waiting.remove(entry)
                wrap(sys.modules[name])

    def _uninstall(self) -> None:
        self._waiting.clear()
        new = () if (now := list(sys.modules)) == self._modules_before else set(now).difference(self._modules_before)
        imported = map(sys.modules.get, new)
        wrappers.restore([*_user_namespaces(), *(vars(it) for it in imported if type(it) is ModuleType)])
        threads.forget()
        settings.forget()


_installation = _Installation()
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
    os.register_at_fork(after_in_child=lambda: setattr(_installation, "lock", threading.RLock()))


@contextmanager
def watching(*roots: object) -> Iterator[None]:
    """Keep the wrappers in place for a whole step. `roots` are its function and the arguments that it is given."""
    holder = object()
    try:
        _installation.hold(holder, roots)
        yield
    finally:
        _installation.release(holder)


class observe:
    """A context manager that appends what this task or thread reads to the list that `with` gives.

    It is cheap inside `watching`. Elsewhere it puts the wrappers in place itself, which takes some milliseconds.
    """

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._recorder = Recorder(ignore)

    def __enter__(self) -> list[Read]:
        recorder = self._recorder
        self._outer = threads.own_recorder()
        try:
            _installation.hold(self)
            threads.begin(recorder)
        except BaseException:
            self.__exit__()
            raise
        return recorder.reads

    def __exit__(self, *_: object) -> None:
        try:
            threads.end(self._recorder, self._outer)
        finally:
            _installation.release(self)


@cache
def _add_audit_hook() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if holders and event in _EVENTS and not muting.is_muted():
            report(_EVENTS[event], *arguments)

    holders = _installation.holders
    sys.addaudithook(audit)


def _is_being_imported(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))


def _user_namespaces() -> list[dict[str, Any]]:
    return [*modules.user_namespaces(), *map(vars, modules.copies)]
