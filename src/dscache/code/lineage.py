"""Traces global variables back to the user's modules, going by the statements that made them.

A constant that was imported with `from` does not itself show where it came from.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from dscache.code import modules, origin, source
from dscache.code.bytecode import absolute, references

STAR = "*"

Namespace = dict[str, Any]
_MOST_ARGUMENTS = 100  # A larger dict holds data.


class Import(NamedTuple):
    """A binding by `from module import name`, or by `import module` if `name` is empty."""

    module: str
    name: str


class Made(NamedTuple):
    """A binding by an assignment, a `def` or a `class`. `uses` has the names, each with an attribute, that it read."""

    uses: frozenset[tuple[str, str]]


class Bindings(NamedTuple):
    """The last statement to bind each name, and the modules from which `*` was imported."""

    names: dict[str, Import | Made]
    starred: list[str]


def bindings(namespace: dict[str, Any], text: str | None) -> Bindings:
    """Find the statement that last bound each global, in a module's `text` or in the cells that a notebook has run."""
    found, exported = Bindings({}, []), cache(_exported)  # The cell with a `*` may have run many times.
    for cell in _cells(namespace) or [text or ""]:
        for name, binding in _statements(cell):
            if isinstance(binding, Import):
                binding = binding._replace(module=absolute(binding.module, namespace))
                if name == STAR:
                    found.starred.append(binding.module)
                    found.names.update(exported(binding.module))
                    continue
            found.names[name] = binding
    return found


def _exported(module_name: str) -> dict[str, Import]:
    """The names that `from module import *` binds."""
    variables = origin.variables_of(module_name)
    if not isinstance(names := variables.get("__all__"), list | tuple):
        names = [name for name in list(variables) if not name.startswith("_")]
    return {name: Import(module_name, name) for name in map(str, names)}


def _cells(namespace: dict[str, Any]) -> list[str]:
    """The cells that a notebook has run: those in `linecache`, then those in its history, in order."""
    if not isinstance(history := namespace.get("In"), list):
        return []
    names = [name for name in list(linecache.cache) if name.startswith("<ipython-input") or "ipykernel_" in name]
    return [*map(source.cached_text, names), *map(str, history)]


@lru_cache(maxsize=4096)
def _statements(text: str) -> list[tuple[str, Import | Made]]:
    tree = source.parse.__wrapped__(text)  # Old cells must not push modules out of its cache.
    pending, found = list(reversed(tree.body)) if tree else [], list[tuple[str, Import | Made]]()
    while pending:
        statement = pending.pop()
        if body := _magic_body(statement):
            found += _statements(body)
        elif isinstance(statement, ast.If | ast.Try | ast.With):
            pending += reversed([inner for inner in ast.iter_child_nodes(statement) if isinstance(inner, ast.stmt)])
        else:
            found += _bound_by(statement)
    return found


def _magic_body(statement: ast.stmt) -> str:
    """The code below a `%%` magic, which IPython has turned into a string argument. Else ""."""
    call = getattr(statement, "value", None)
    is_magic = isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "run_cell_magic" and call.args
    return str(getattr(call.args[-1], "value", "")) if call and is_magic else ""


def _bound_by(statement: ast.stmt) -> Iterator[tuple[str, Import | Made]]:
    if isinstance(statement, ast.Import):
        for item in statement.names:
            top = item.name.partition(".")[0]
            yield item.asname or top, Import(item.name if item.asname else top, "")
    elif isinstance(statement, ast.ImportFrom):
        module = "." * statement.level + (statement.module or "")
        yield from ((item.asname or item.name, Import(module, item.name)) for item in statement.names)
    else:
        nodes = list(_run_at_once(statement))
        attributes = {id(node.value): node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names = [node for node in nodes if isinstance(node, ast.Name)]
        made = Made(frozenset((it.id, attributes.get(id(it), "")) for it in names if isinstance(it.ctx, ast.Load)))
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement.name, made
        else:
            yield from ((it.id, made) for it in names if not isinstance(it.ctx, ast.Load))


def _run_at_once(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield the nodes that run when a statement does, so not the bodies and annotations of its functions."""
    pending: list[ast.AST] = [statement]
    for node in pending:
        yield node
        if isinstance(node, source.Definition):
            pending += filter(None, (*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults))
        else:
            pending += ast.iter_child_nodes(node)


class Lineage:
    """Follows variables back through assignments and imports.

    `modules` are the user's modules on the way. `outdated` maps each variable that still holds a value from before a
    reload to the reloaded module.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.outdated: dict[str, str] = {}
        self._bindings: dict[int, Bindings] = {}
        self._seen: set[tuple[int, str, tuple[str, ...]]] = set()

    def add_function(self, function: FunctionType) -> None:
        """Follow the globals that a function names, and those that went into its defaults, decorators or class."""
        self.follow(function.__globals__, function.__qualname__.partition(".")[0])
        for chain in references(function.__code__).chains:
            attributes = tuple(str(step.key) for step in chain.steps)
            if chain.scope == "global":
                self.follow(function.__globals__, chain.root, attributes)
            elif chain.scope == "import":
                self._enter(sys.modules.get(chain.root), attributes)

    def add_values(self, values: Iterable[object]) -> None:
        """Follow the notebook's variables that hold values which were given to the step, such as `fn_kwargs`."""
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
    """Whether an outdated value needs no warning: it equals the new one, or is code, which the key checks itself."""
    with suppress(Exception):
        return callable(old) or bool(old == vars(module)[name])
    return False
