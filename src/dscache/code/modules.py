"""Tracks the user's modules: the text that each was loaded from, and whether its file has been edited since."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal
from weakref import WeakSet

from dscache.code import builds, origin, source
from dscache.fs import contents
from dscache.muting import unobserved

State = Literal["current", "reloaded", "edited", "missing"]


@dataclass(frozen=True)
class ModuleState:
    name: str
    path: str
    state: State
    detail: str = ""


@dataclass
class _LoadedText:
    text: str
    stamp: str  # Of the file when it held `text`, if that can be trusted.
    reloaded: bool = False
    verified: bool = False  # Whether the module's functions have been seen to come from `text`.


_loaded: dict[str, _LoadedText] = {}
copies: WeakSet[ModuleType] = WeakSet()  # The copies of modules that a worker has built.
patchers: list[Callable[[FrameType], ModuleType | None]] = []  # Each gives the module that a frame is patching, if any.
_users: dict[str, ModuleType] = {}
_names: set[str] = set()
_last_listed: list[str] = []
_once_held: dict[str, set[tuple[str, int]]] = {}


def refresh() -> None:
    """Record the user's modules that were imported since the last call. Reloads are recorded as they happen."""
    if (listed := list(sys.modules)) == _last_listed:  # Many times quicker than looking each name up.
        return
    for name in set(listed) - _names:
        module = sys.modules.get(name)
        _names.add(name)
        with suppress(Exception):  # sys.modules can hold anything.
            if issubclass(type(module), ModuleType) and module and origin.is_user_module(module):
                _users[name] = module
                if (path := _path(module)) and path not in _loaded:
                    _load(path)
    _last_listed[:] = listed


def user_modules() -> dict[str, ModuleType]:
    refresh()
    live = {name: sys.modules.get(name) for name in _users}
    return {name: module for name, module in live.items() if module and origin.is_user_module(module)}


def user_namespaces() -> list[dict[str, Any]]:
    return [vars(module) for module in user_modules().values()]


def states() -> list[ModuleState]:
    """The state of each of the user's modules that has a source file."""
    found = (state_of(module) for name, module in sorted(user_modules().items()) if not name.endswith("main__"))
    return [state for state in found if state]


def state_of(module: ModuleType) -> ModuleState | None:
    with unobserved():
        path = _path(module)
        if path is None or (loaded := _loaded.get(path) or _load(path)) is None:
            return None
        return ModuleState(module.__name__, path, *_compare(module, path, loaded))


def loaded_text(path: str) -> str | None:
    return _loaded[path].text if path in _loaded else None


def current_text(module: ModuleType) -> str:
    path = _path(module)
    return (source.read_text(path) or "") if path else ""


def note_values(namespace: dict[str, Any]) -> None:
    """Record the ids of a module's values before a reload replaces them. Ids keep nothing large alive."""
    held = _once_held.setdefault(str(namespace.get("__name__")), set())
    held.update((name, id(value)) for name, value in list(namespace.items()))


def once_held(module_name: str, name: str, value: object) -> bool:
    """Whether a module had this very value under this name before a reload."""
    return (name, id(value)) in _once_held.get(module_name, ())


@contextmanager
def forgotten_on_error(module: ModuleType) -> Iterator[None]:
    """A block for reloading a module. If it fails, the module's recorded text stays what it was."""
    path = str(_path(module))
    loaded = _loaded[path]
    try:
        yield
    except Exception:
        _loaded[path] = loaded
        raise


def is_superseded(code: CodeType) -> bool:
    """Whether a function's module has been reloaded since, with other code under the function's name."""
    loaded = _loaded.get(code.co_filename)
    return bool(loaded and loaded.reloaded and not _comes_from(loaded.text, code))


def _path(module: ModuleType) -> str | None:
    path = vars(module).get("__file__")
    return path if isinstance(path, str) and path.endswith(".py") else None


def _stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        return contents.stamp(status) if contents.settled(status) else ""
    return ""


def _load(path: str) -> _LoadedText | None:
    with unobserved():
        stamp, text = _stamp(path), source.read_text(path)
    if text is not None:
        _loaded[path] = _LoadedText(text, stamp, reloaded=path in _loaded)
        source.remember_text(path, text)
    return _loaded.get(path)


def _compare(module: ModuleType, path: str, loaded: _LoadedText) -> tuple[State, str]:
    text = loaded.text if loaded.stamp and loaded.stamp == _stamp(path) else source.read_text(path)
    if text is None:
        return "missing", "its file is gone"
    is_known = loaded.verified and text == loaded.text  # Parsing every module again would slow each look at them.
    if not is_known and (error := _syntax_error(text, path)):
        return "edited", error
    if text != loaded.text and _dump(text) != _dump(loaded.text):
        return "edited", ""
    # It may have been edited before tracking began, or loaded from bytecode that Python took for fresh.
    loaded.verified = loaded.verified or all(_comes_from(loaded.text, code) for code in _own_code(module, path))
    if not loaded.verified:
        return "edited", ""
    return ("reloaded" if loaded.reloaded else "current"), ""


def _dump(text: str) -> str:
    with suppress(RecursionError):
        return ast.dump(tree) if (tree := source.parse(text)) else text
    return text


def _own_code(module: ModuleType, path: str) -> list[CodeType]:
    if not type(vars(module).get("__loader__")).__module__.startswith(("_frozen", "importlib")):
        return []  # Another loader, such as pytest's, may rewrite the code.
    functions = (value for value in list(vars(module).values()) if type(value) is FunctionType)
    return [function.__code__ for function in functions if function.__code__.co_filename == path]


def _comes_from(text: str, code: CodeType) -> bool:
    digests = source.digests_in(text, code.co_name)
    return not digests or source.source_of(code).digest in digests  # A reload leaves deleted functions behind.


def _syntax_error(text: str, path: str) -> str:
    try:
        if source.parse(text) is None:
            ast.parse(text)
    except (SyntaxError, ValueError) as error:
        return f"syntax error at {os.path.basename(path)}:{getattr(error, 'lineno', 1)}: {error.args[0]}"
    except RecursionError:  # Python can compile a longer chain of branches than it can give a tree for.
        pass
    return ""


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """The audit hook that reads a module's file at the moment when it runs, or when autoreload patches it."""
    if event == "exec":
        with suppress(Exception):
            caller = sys._getframe(1)
            if caller.f_code.co_name == "_call_with_frames_removed":
                _about_to_run(caller.f_locals["args"][1], arguments[0])
            for module in filter(None, (patched_by(caller) for patched_by in patchers)):
                _about_to_run(vars(module), arguments[0])


def _about_to_run(namespace: dict[str, Any], code: CodeType) -> None:
    path = namespace["__file__"]
    if path.endswith(".py") and origin.is_user_file(path):
        note_values(namespace)
        if loaded := _load(path):
            source.remember_text(code.co_filename, loaded.text)  # Autoreload names a property's file "<string>".
    else:
        builds.note_loaded(path)


def _note_loaded_libraries() -> None:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and (path := _path(module)) and not origin.is_user_file(path):
            builds.note_loaded(path)


sys.addaudithook(_audit)
_note_loaded_libraries()
refresh()
