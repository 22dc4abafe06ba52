"""How a cell uses its variables, as far as its text shows."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass
class Uses:
    names: set[str] = field(default_factory=set)  # All that the cell reads or binds.
    fresh: set[str] = field(default_factory=set)  # Bound before they are read, so their earlier values do not matter.
    replaced: set[str] = field(default_factory=set)  # The fresh ones that are assigned under no condition.
    in_definitions: set[str] = field(default_factory=set)  # Those that the cell's functions and classes read.
    changed: list[ast.expr] = field(default_factory=list)  # The `x` of `x[0] = 1`, `x += [1]` and `x.append(1)`.
    attributes: list[ast.Attribute] = field(default_factory=list)  # Those that are assigned or deleted.

    @classmethod
    def of(cls, statements: list[ast.stmt]) -> Uses:
        uses = cls()
        for statement in statements:
            for node in _in_order(statement):
                uses._add_name(node)
                uses._add_change(node)
            if isinstance(statement, ast.Assign):
                targets = (node for target in statement.targets for node in ast.walk(target))
                uses.replaced |= uses.fresh & {
                    node.id for node in targets if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
                }
        return uses

    def _add_name(self, node: ast.AST) -> None:
        match node:
            case ast.AugAssign(target=ast.Name(id=name)) | ast.Name(id=name, ctx=ast.Load()):
                self.names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                self._bind(name)
            case ast.alias():
                self._bind(node.asname or node.name.partition(".")[0])
        if isinstance(node, _DEFINITIONS):
            self._bind(node.name)
        if isinstance(node, _DEFINITIONS) or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)):
            self.in_definitions |= (read := _free_names(node))
            self.names |= read

    def _bind(self, name: str) -> None:
        if name not in self.names:
            self.fresh.add(name)
        self.names.add(name)

    def _add_change(self, node: ast.AST) -> None:
        match node:
            case ast.Subscript(value=changed, ctx=ast.Store() | ast.Del()) | ast.AugAssign(target=changed):
                self.changed.append(changed)
            case ast.Call(func=ast.Attribute(value=changed)):
                self.changed.append(changed)
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                self.attributes.append(node)


def _free_names(definition: ast.AST) -> set[str]:
    nodes = list(ast.walk(definition))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - own


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with the cell, each value before the target that it is assigned to."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        is_assignment = isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr)
        children = list(ast.iter_child_nodes(node))
        for child in reversed(children) if is_assignment else children:
            yield from _in_order(child)
