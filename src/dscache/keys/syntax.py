"""What a syntax tree says: its form, which is the same on every Python, and how it uses names."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

_NOISE = {"ctx", "kind", "type_comment"}


def without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    """Also without other statements that do nothing."""
    idle = (ast.Pass, ast.Constant)
    return [node for node in body if not isinstance(node.value if isinstance(node, ast.Expr) else node, idle)]


def form(node: Any, docs: bool) -> Any:
    """A syntax tree as nested lists. Empty fields are left out, since newer Pythons add some."""
    if isinstance(node, list):
        return [form(item, docs) for item in node]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", _pieces(node, docs)]
    if not isinstance(node, ast.AST):
        return node
    docs = docs or isinstance(node, ast.ClassDef) or bool(getattr(node, "decorator_list", None))
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _NOISE}
    if not docs:
        fields.update(annotation=None, returns=None)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            fields["body"] = without_docstring(node.body)
    kind = type(node).__name__
    if isinstance(node, ast.AnnAssign) and not docs:
        kind, fields = "Assign", {"targets": [node.target], "value": node.value}
    return [kind, *([name, form(value, docs)] for name, value in sorted(fields.items()) if value not in (None, []))]


def _pieces(node: ast.JoinedStr, docs: bool) -> list[Any]:
    """Pythons differ in how they split the literal text of an f-string, so it goes character by character."""
    pieces: list[Any] = []
    for value in node.values:
        pieces += str(value.value) if isinstance(value, ast.Constant) else [form(value, docs)]
    return pieces


def passed(body: list[Any]) -> frozenset[str]:
    """The names that are used other than by calling them or taking an attribute."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    kept = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    kept |= {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    names = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and id(node) not in kept)
    return frozenset(node.id if isinstance(node, ast.Name) else node.attr for node in names)


def annotating(body: list[Any]) -> frozenset[str]:
    bare, documented = (frozenset(re.findall(r"'id', '(\w+)'", str(form(body, docs)))) for docs in (False, True))
    return documented - bare


def effects(nodes: list[Any], is_guarded: bool = False) -> Iterator[tuple[str, bool]]:
    """Each `name` assigned and `name()` called, and whether that happens only while something is still empty."""
    for node in nodes:
        is_lazy = isinstance(node, ast.If | ast.IfExp) and _tests_emptiness(node.test)
        if isinstance(node, ast.Assign | ast.AnnAssign):
            is_lazy = isinstance(node.value, ast.BoolOp | ast.IfExp)
        if isinstance(node, ast.Call):
            yield f"{_last_name(node.func)}()", is_guarded
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield _last_name(node), is_guarded
        inner = is_guarded or is_lazy or isinstance(node, ast.ExceptHandler)
        yield from effects(list(ast.iter_child_nodes(node)), inner)
        is_guarded = is_guarded or (is_lazy and isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return))


def fed(arguments: ast.arguments, body: list[Any]) -> frozenset[str]:
    """The names that are assigned something made from the first argument."""
    found = set([item.arg for item in (*arguments.posonlyargs, *arguments.args) if item.arg != "self"][:1])
    for node in (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Assign)):
        if any(isinstance(part, ast.Name) and part.id in found for part in ast.walk(node.value)):
            found |= {name for name, _ in effects(node.targets)}
    return frozenset(found)


def _last_name(node: Any) -> str:
    if isinstance(node, ast.Subscript):
        return str(getattr(node.slice, "value", ""))
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _tests_emptiness(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return all(map(_tests_emptiness, test.values))
    if isinstance(test, ast.UnaryOp):
        return _tests_emptiness(test.operand)
    if isinstance(test, ast.Compare):
        return getattr(test.comparators[0], "value", 0) is None or "__dict__" in ast.dump(test)
    if isinstance(test, ast.Call):
        return _last_name(test.func) in ("hasattr", "getattr")
    return isinstance(test, ast.Name | ast.Attribute | ast.Subscript)
