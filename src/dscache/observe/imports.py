"""Records the modules that a call imports by name or unpickles from. An import statement is in the key already."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from dscache.code import origin
from dscache.code.bytecode import user_module
from dscache.observe import packages, plugins, wrappers
from dscache.observe.callers import Callers
from dscache.observe.events import Handler, report
from dscache.observe.recorder import Recorder
from dscache.observe.wrappers import Function


def wrap_imports(after_each: Callable[[], None]) -> None:
    """Wrap Python's import functions. `after_each` runs before the importing code can use what it has imported."""
    wrappers.wrap(builtins, "__import__", partial(_watch_statements, after_each))
    # Every `import_module` comes here, however it was itself imported.
    wrappers.wrap(sys.modules["importlib._bootstrap"], "_gcd_import", partial(_watch_calls, after_each))


def _watch_statements(after_each: Callable[[], None], plain: Function) -> Function:
    def imported(name: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return plain(name, *args, **kwargs)
        finally:
            after_each()
            if (caller := sys._getframe().f_back) and _imports_by_name(caller.f_code):
                report(_imported, name)

    return imported


def _imports_by_name(code: CodeType) -> bool:
    """Whether an import in this code is missing from the key: it calls `__import__`, or is run from a text.

    Unpickling is left out, since it needs one class and not the whole module.
    """
    return code.co_name == "<module>" or ("__import__" in code.co_names and code.co_name != "find_class")


def _watch_calls(after_each: Callable[[], None], plain: Function) -> Function:
    def imported(name: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            module = plain(name, *args, **kwargs)
            name = getattr(module, "__name__", name)
            return module
        finally:
            after_each()
            report(_imported, name)

    return imported


def _imported(recorder: Recorder, callers: Callers, name: str) -> None:
    """Record a module that was imported by name.

    One that is missing counts if the user asked for it, as it may appear.
    """
    module = sys.modules.get(name)
    if origin.is_user_module(module) if module else any(map(origin.is_user_code, callers.frames[:2])):
        recorder.read("module", name)
        _note_data(recorder, name)
    elif origin.is_standard(name) or name.startswith("."):
        return
    elif module:
        _note_library(recorder, name, packages.PACKAGE if plugins.is_asked_by_user(callers) else packages.DEPENDENCY)
    elif plugins.is_asked_by_user(callers):
        recorder.read(plugins.IMPORTABLE, name)


def _note_library(recorder: Recorder, module: str, kind: str) -> None:
    recorder.reads += plugins.reads_of(origin.library_of(module), recorder.ignore, kind)


def _note_data(recorder: Recorder, module: str) -> None:
    if origin.own_roots() and packages.is_users(library := origin.library_of(module)):
        recorder.read(packages.DATA, library)


def _unpickled(recorder: Recorder, _: Callers, module: str, name: str) -> None:
    if user_module(module, {}):
        recorder.read("module", f"{module}:{name}")
        _note_data(recorder, module)
    elif not origin.is_standard(module):
        _note_library(recorder, module, packages.DEPENDENCY)


EVENTS: dict[str, Handler] = {"pickle.find_class": _unpickled}
