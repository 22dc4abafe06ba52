"""Reloads the user's edited modules, so that a running kernel has what a restarted one would."""

from __future__ import annotations

import graphlib
import importlib
import os
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import modules
from dscache.code.lineage import Import, Lineage, Made, Namespace, bindings, is_outdated
from dscache.errors import DscacheError


def reload_edited(namespace: Namespace) -> list[str]:
    """Reload the edited modules and those that made something from them, and renew names imported with `from`."""
    edited = {state.name: state for state in modules.states() if state.state == "edited"}
    if broken := [state for state in edited.values() if state.detail]:
        raise DscacheError(f"{broken[0].name} has a {broken[0].detail}. Nothing was reloaded: the old code still runs.")
    importlib.invalidate_caches()
    loaded = {name: module for name, module in modules.user_modules().items() if not name.endswith("main__")}
    sources = {name: _made_from(module) for name, module in loaded.items()}
    order, reloaded = _in_dependency_order(loaded), list[str]()
    for name in order:
        _renew(vars(loaded[name]))
        if name in edited or sources[name].outdated or sources[name].modules.intersection(reloaded):
            before = _reload(loaded[name])
            reloaded.append(name)
            for target in (*(vars(loaded[other]) for other in order), *_notebooks(namespace)):
                _renew_code(target, loaded[name], before)
                _renew(target)
    for target in _notebooks(namespace):
        _renew(target)
    return reloaded


def _notebooks(namespace: Namespace) -> list[Namespace]:
    return [namespace, vars(sys.modules["__main__"])]


def _made_from(module: ModuleType) -> Lineage:
    """Trace the values that a module computes, as in `PATTERN = re.compile(words.STOP)`, to other modules."""
    lineage, inside = Lineage(), vars(module)
    for name in list(inside):
        if isinstance(lineage.binding(inside, name), Made):
            lineage.follow(inside, name)
    return lineage


def _in_dependency_order(loaded: dict[str, ModuleType]) -> list[str]:
    """The names of these modules, each after those that it imports."""
    needs = {name: _imported_by(module, loaded) - {name} for name, module in loaded.items()}
    while True:
        try:
            return [name for name in graphlib.TopologicalSorter(needs).static_order() if name in loaded]
        except graphlib.CycleError as error:
            needs[error.args[1][1]].discard(error.args[1][0])


def _imported_by(module: ModuleType, loaded: dict[str, ModuleType]) -> set[str]:
    """The names that a module imports, going by its file as it is now, which may have gained an import."""
    found = bindings(vars(module), modules.current_text(module))
    imports = [binding for binding in found.names.values() if isinstance(binding, Import)]
    packages = tuple(f"{it.module}." for it in imports if not it.name)  # `import a.b` binds only `a`.
    inside = (name for name in loaded if name.startswith(packages))
    return {*found.starred, *inside, *(name for it in imports for name in (it.module, f"{it.module}.{it.name}"))}


def _reload(module: ModuleType) -> dict[str, Any]:
    """Reload a module, and return the variables that it had. If that fails, they are put back."""
    before = dict(vars(module))
    with suppress(OSError, KeyError, TypeError):  # Bytecode passes for fresh after an edit within the same second.
        os.unlink(before["__cached__"])
    try:
        with modules.forgotten_on_error(module):
            importlib.reload(module)
    except Exception as error:
        vars(module).clear()
        vars(module).update(before)
        raise DscacheError(f"Reloading {module.__name__} raised {error!r}. Its old code still runs.") from error
    return before


def _renew(target: Namespace) -> None:
    """Repeat each `from` import in a namespace whose value has been replaced by a reload."""
    lineage = Lineage()
    for alias, value in list(target.items()):
        if isinstance(taken := lineage.binding(target, alias), Import) and is_outdated(value, taken):
            modules.note_values(target)
            target[alias] = vars(sys.modules[taken.module])[taken.name]


def _renew_code(target: Namespace, module: ModuleType, before: dict[str, Any]) -> None:
    """Replace a reloaded module's old functions and classes in a namespace, under whatever name they are held."""
    code = {name: value for name, value in before.items() if isinstance(value, type | FunctionType)}
    own = {id(value): name for name, value in code.items() if value.__module__ == module.__name__}
    if target is not vars(module):
        old = {alias: own[id(value)] for alias, value in target.items() if id(value) in own}
        target.update({alias: vars(module)[name] for alias, name in old.items() if name in vars(module)})
