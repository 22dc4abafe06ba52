"""Where the global variables of a module or a notebook came from, going by the statements that made them."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from dscache.code import origin, source
from dscache.code.bytecode import absolute

STAR = "*"


class Import(NamedTuple):
    """`from module import name`, or with an empty name `import module`."""

    module: str
    name: str


class Made(NamedTuple):
    """Made by an assignment, a `def` or a `class`, which used these names and their attributes as it ran."""

    uses: frozenset[tuple[str, str]]


class Bindings(NamedTuple):
    """The last statement to bind each name, and the modules from which `*` was imported."""

    names: dict[str, Import | Made]
    starred: list[str]


def bindings(namespace: dict[str, Any], text: str | None) -> Bindings:
    """`text` is the module's. A notebook has none, and goes by the cells that it has run."""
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
    """What `from module import *` binds."""
    variables = origin.variables_of(module_name)
    if not isinstance(names := variables.get("__all__"), list | tuple):
        names = [name for name in list(variables) if not name.startswith("_")]
    return {name: Import(module_name, name) for name in map(str, names)}


def _cells(namespace: dict[str, Any]) -> list[str]:
    """The history has their order. `linecache` also has those that were run without history."""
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
    """IPython turns a cell that starts with `%%` into a call with the rest as a string."""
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
    """The nodes of a statement, less the bodies and annotations of its functions."""
    pending: list[ast.AST] = [statement]
    for node in pending:
        yield node
        if isinstance(node, source.Definition):
            pending += filter(None, (*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults))
        else:
            pending += ast.iter_child_nodes(node)
