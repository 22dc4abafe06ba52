"""Tracks the user's modules: the text that each was loaded from, and whether its file has moved on since."""

from __future__ import annotations

import ast
import graphlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal
from weakref import WeakSet

from dscache import contents
from dscache.code import origin, source
from dscache.code.bytecode import absolute
from dscache.errors import DscacheError
from dscache.muting import unobserved

State = Literal["current", "reloaded", "edited", "missing"]


@dataclass(frozen=True)
class ModuleState:
    name: str
    path: str
    state: State
    detail: str = ""


@dataclass
class _Loaded:
    text: str
    stamp: str  # Of the file when it held `text`, if that can be trusted.
    reloaded: bool = False
    verified: bool = False  # Whether the module's functions have been seen to come from `text`.


_loaded: dict[str, _Loaded] = {}
copies: WeakSet[ModuleType] = WeakSet()  # Those that `unpack` built.
patchers: list[Callable[[FrameType], str | None]] = []  # Each names the module file that a frame is patching, if any.
_users: dict[str, ModuleType] = {}
_names: set[str] = set()


def refresh() -> None:
    """Note the user's modules that are new. Reloads are seen as they happen, so this looks at no other file."""
    for name in sys.modules.keys() - _names:
        module = sys.modules.get(name)
        _names.add(name)
        with suppress(Exception):  # sys.modules can hold anything.
            if issubclass(type(module), ModuleType) and module and origin.is_user_module(module):
                _users[name] = module
                if (path := _path(module)) and path not in _loaded:
                    _load(path)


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


def is_superseded(code: CodeType) -> bool:
    """Whether a function's module has been loaded again since, with other code under its name."""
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


def _load(path: str) -> _Loaded | None:
    with unobserved():
        stamp, text = _stamp(path), source.read_text(path)
    if text is not None:
        _loaded[path] = _Loaded(text, stamp, reloaded=path in _loaded)
        source.remember_text(path, text)
    return _loaded.get(path)


def _compare(module: ModuleType, path: str, loaded: _Loaded) -> tuple[State, str]:
    text = loaded.text if loaded.stamp and loaded.stamp == _stamp(path) else source.read_text(path)
    if text is None:
        return "missing", "its file is gone"
    if error := _syntax_error(text, path):
        return "edited", error
    if text != loaded.text and _dump(text) != _dump(loaded.text):
        return "edited", ""
    # It may have been edited before tracking began, or loaded from bytecode that Python took for fresh.
    loaded.verified = loaded.verified or all(_comes_from(loaded.text, code) for code in _own_code(module, path))
    return ("edited" if not loaded.verified else "reloaded" if loaded.reloaded else "current"), ""


def _dump(text: str) -> str:
    return ast.dump(tree) if (tree := source.parse(text)) else text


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
    return ""


def reload_edited(namespace: dict[str, Any]) -> list[str]:
    """Reload the edited modules, those that others import first, and rebind names imported from them with `from`."""
    edited = {state.name: state for state in states() if state.state == "edited"}
    if broken := [state for state in edited.values() if state.detail]:
        raise DscacheError(f"{broken[0].name} has a {broken[0].detail}. Nothing was reloaded: the old code still runs.")
    importlib.invalidate_caches()
    order = _in_dependency_order(edited)
    for name in order:
        before = _reload(sys.modules[name])
        for target in {id(target): target for target in (namespace, *user_namespaces())}.values():
            _rebind(target, name, before, namespace)
    return order


def _in_dependency_order(edited: dict[str, ModuleState]) -> list[str]:
    needs: dict[str, set[str]] = {}
    for name, module in user_modules().items():
        text = source.read_text(path) if (path := _path(module)) else None
        imports = list(_imports(text or "", vars(module)))
        needs[name] = {other for base, item, _ in imports for other in (base, f"{base}.{item}")} - {name}
    while True:
        try:
            return [name for name in graphlib.TopologicalSorter(needs).static_order() if name in edited]
        except graphlib.CycleError as error:
            needs[error.args[1][1]].discard(error.args[1][0])


def _imports(text: str, namespace: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Module, name and alias of each import. The name is empty for a plain `import`."""
    tree = source.parse(text) if "import" in text else None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            yield from ((item.name, "", "") for item in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = absolute("." * node.level + (node.module or ""), namespace)
            yield from ((base, item.name, item.asname or item.name) for item in node.names)


def _reload(module: ModuleType) -> dict[str, Any]:
    before, path = dict(vars(module)), str(_path(module))
    loaded = _loaded[path]
    with suppress(OSError, KeyError, TypeError):  # Bytecode passes for fresh after an edit within the same second.
        os.unlink(before["__cached__"])
    try:
        importlib.reload(module)
    except Exception as error:
        vars(module).clear()
        vars(module).update(before)
        _loaded[path] = loaded
        raise DscacheError(f"Reloading {module.__name__} raised {error!r}. Its old code still runs.") from error
    return before


def _rebind(target: dict[str, Any], name: str, before: dict[str, Any], namespace: dict[str, Any]) -> None:
    """Update what `target` took from module `name`, and pass that on to whoever took it from `target`."""
    after = vars(sys.modules[name])
    if target is after:
        return
    texts = [loaded_text(str(target.get("__file__"))) or "", *target.get("_ih", ())]
    taken = [(item, alias) for text in texts for base, item, alias in _imports(text, target) if base == name]
    pairs = {pair for pair in taken if pair[0] != "*"}
    # Equal small constants are one object, so without a statement to go by they must also have the same name.
    if ("*", "*") in taken or not any(texts):
        pairs |= {(item, item) for item in before if not item.startswith("__")}
    own = {id(v): item for item, v in before.items() if isinstance(v, type | FunctionType) and v.__module__ == name}
    pairs |= {(own[id(value)], alias) for alias, value in target.items() if id(value) in own}
    old = dict(target)
    for item, alias in pairs:
        if item in before and item in after and target.get(alias, pairs) is before[item]:
            target[alias] = after[item]
    if target.get("__name__") in sys.modules and any(target[alias] is not value for alias, value in old.items()):
        for other in (namespace, *user_namespaces()):
            _rebind(other, target["__name__"], old, namespace)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Read a module's file at the moment when it runs, or when autoreload patches it."""
    if event == "exec":
        with suppress(Exception):
            caller, path = sys._getframe(1), arguments[0].co_filename
            if caller.f_code.co_name != "_call_with_frames_removed":
                path = next(filter(None, (patched_file(caller) for patched_file in patchers)), "")
            if path.endswith(".py") and origin.is_user_file(path):
                _load(path)


sys.addaudithook(_audit)
refresh()
