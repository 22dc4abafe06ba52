"""The user's modules behind a step's values. A constant imported with `from` does not show where it came from."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import modules, origin
from dscache.code.bindings import Bindings, Import, Made, bindings
from dscache.code.bytecode import references

Namespace = dict[str, Any]
_MOST_ARGUMENTS = 100  # A larger dict holds data.


class Lineage:
    """Follows variables back through assignments and imports.

    `modules` are those that it passed. `outdated` has each variable that still holds what a module had before a
    reload, with the name of that module.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.outdated: dict[str, str] = {}
        self._bindings: dict[int, Bindings] = {}
        self._seen: set[tuple[int, str, tuple[str, ...]]] = set()

    def add_function(self, function: FunctionType) -> None:
        """The globals that it names, and those that went into its defaults, decorators or class."""
        self.follow(function.__globals__, function.__qualname__.partition(".")[0])
        for chain in references(function.__code__).chains:
            attributes = tuple(str(step.key) for step in chain.steps)
            if chain.scope == "global":
                self.follow(function.__globals__, chain.root, attributes)
            elif chain.scope == "import":
                self._enter(sys.modules.get(chain.root), attributes)

    def add_values(self, values: Iterable[object]) -> None:
        """Values that were handed to the step, such as `fn_kwargs`, by the variables of the notebook that hold them."""
        given = (item for value in values for item in (value, *_arguments_in(value)))
        identities = {id(value) for value in given if value is not None and type(value) is not bool}
        namespace = vars(sys.modules["__main__"])
        for name in [name for name, value in list(namespace.items()) if id(value) in identities]:
            self.follow(namespace, name)

    def notes(self) -> Iterator[str]:
        for name, module in self.outdated.items():
            yield (
                f"{name} was imported before {module} was reloaded, so the step uses its old value."
                " Run %dscache reload, or import it again."
            )

    def follow(self, namespace: Namespace, name: str, attributes: tuple[str, ...] = ()) -> None:
        pending = [(name, attributes)]
        for name, attributes in pending:
            if name not in namespace or (key := (id(namespace), name, attributes)) in self._seen:
                continue
            self._seen.add(key)
            binding = self.binding(namespace, name)
            if issubclass(type(namespace[name]), ModuleType):
                self._enter(namespace[name], attributes)
            elif isinstance(binding, Made):
                pending += ((used, (attribute,)) for used, attribute in binding.uses)
            elif binding and (module := sys.modules.get(binding.module)):
                if is_outdated(namespace[name], binding) and not _does_the_same(namespace[name], module, binding.name):
                    self.outdated[name] = binding.module
                self._enter(module, (binding.name,))

    def binding(self, namespace: Namespace, name: str) -> Import | Made | None:
        if id(namespace) not in self._bindings:
            self._bindings[id(namespace)] = bindings(namespace, modules.loaded_text(str(namespace.get("__file__"))))
        return self._bindings[id(namespace)].names.get(name)

    def _enter(self, module: ModuleType | None, attributes: tuple[str, ...]) -> None:
        if module and origin.is_user_module(module):
            self.modules.add(module.__name__)
            if attributes:
                self.follow(vars(module), attributes[0], attributes[1:])


def _arguments_in(value: Any) -> list[object]:
    if type(value) is partial:
        return [*value.args, *value.keywords.values()]
    return list(value.values()) if type(value) is dict and len(value) <= _MOST_ARGUMENTS else []


def is_outdated(value: object, taken: Import) -> bool:
    """Whether a value is the one that a module had under this name before a reload, and has no longer."""
    now = origin.variables_of(taken.module).get(taken.name, value)
    return now is not value and modules.once_held(taken.module, taken.name, value)


def _does_the_same(old: Any, module: ModuleType, name: str) -> bool:
    """Old code is no concern here: the key finds that by its source."""
    with suppress(Exception):
        return callable(old) or bool(old == vars(module)[name])
    return False
