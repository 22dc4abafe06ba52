"""Reads a function's syntax tree: its form, which is the same on every Python, and how it uses names."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

_NOISE = {"ctx", "kind", "type_comment"}
Instead = dict[ast.AST, Any]
_NOTHING: dict[Any, Any] = {}


def without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    """A function's statements without its docstring, `pass`, and other bare constants."""
    idle = (ast.Pass, ast.Constant)
    return [node for node in body if not isinstance(node.value if isinstance(node, ast.Expr) else node, idle)]


def body_of(function: Any) -> list[Any]:
    return [function.body] if isinstance(function.body, ast.expr) else without_docstring(function.body)


def form_of_function(function: Any, docs: bool, instead: Instead = _NOTHING) -> Any:
    """The form of a function's parameters and body.

    Its decorators and defaults have run already: they count through the live objects that they made.
    """
    parameters = [[name, value] for name, value in ast.iter_fields(function.args) if "defaults" not in name]
    return [[type(function).__name__, form(parameters, False, instead)], form(body_of(function), docs, instead)]


def form(node: Any, docs: bool, instead: Instead = _NOTHING) -> Any:
    """A syntax tree as nested lists. Empty fields are left out, since newer Pythons add some.

    `instead` gives some nodes another form, or with a dict, other values for some of their fields.
    """
    if isinstance(node, list):
        return [form(item, docs, instead) for item in node]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", _pieces(node, docs, instead)]
    if not isinstance(node, ast.AST):
        return node
    if not isinstance(changed := instead.get(node, _NOTHING), dict):
        return changed
    docs = docs or isinstance(node, ast.ClassDef) or bool(getattr(node, "decorator_list", None))
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _NOISE} | changed
    if not docs:
        fields.update(annotation=None, returns=None)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            fields["body"] = without_docstring(node.body)
    kind = type(node).__name__
    if isinstance(node, ast.AnnAssign) and not docs:
        kind, fields = "Assign", {"targets": [node.target], "value": node.value}
    kept = ((name, value) for name, value in sorted(fields.items()) if value not in (None, []))
    return [kind, *([name, form(value, docs, instead)] for name, value in kept)]


def _pieces(node: ast.JoinedStr, docs: bool, instead: Instead) -> list[Any]:
    """The form of an f-string, character by character, since Pythons split its literal text differently."""
    pieces: list[Any] = []
    for value in node.values:
        pieces += str(value.value) if isinstance(value, ast.Constant) else [form(value, docs, instead)]
    return pieces


def passed(body: list[Any]) -> frozenset[str]:
    """The names that code hands on: it uses them other than by calling them or taking an attribute."""
    nodes = _nodes(body)
    kept = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    kept |= {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    names = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and id(node) not in kept)
    return frozenset(node.id if isinstance(node, ast.Name) else node.attr for node in names)


def annotating(body: list[Any]) -> frozenset[str]:
    """The names that appear only in annotations."""
    bare, documented = (frozenset(re.findall(r"'id', '(\w+)'", str(form(body, docs)))) for docs in (False, True))
    return documented - bare


def effects(body: list[Any]) -> frozenset[tuple[str, bool]]:
    """Each name that code assigns and each `name()` that it calls, with whether a test for emptiness guards that."""
    outer = _declared(body)

    def visit(nodes: Iterable[Any], is_guarded: bool) -> Iterator[tuple[str, bool]]:
        for node in nodes:
            is_lazy = isinstance(node, ast.If | ast.IfExp) and (_tests_emptiness(node.test) or _adds_missing(node))
            if isinstance(node, ast.Assign | ast.AnnAssign):
                is_lazy = isinstance(node.value, ast.BoolOp | ast.IfExp)
            if isinstance(node, ast.Call):
                yield f"{_last_name(node.func)}()", is_guarded
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield _place(node, outer), is_guarded
            yield from visit(ast.iter_child_nodes(node), is_guarded or is_lazy or isinstance(node, ast.ExceptHandler))
            is_guarded |= is_lazy and isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return)

    return frozenset(visit(body, False))


def flows(function: Any, body: list[Any]) -> frozenset[tuple[str, str]]:
    """Pairs of a name and another that is made from it.

    A call's argument is named `function(0)` or `function(keyword)`.
    """
    outer, name, arguments = _declared(body), getattr(function, "name", "<lambda>"), function.args
    ordered = positional(arguments)
    found = {(f"{name}({index})", item) for index, item in enumerate(ordered)}
    found |= {(f"{name}({item})", item) for item in (*ordered, *(item.arg for item in arguments.kwonlyargs))}
    for node in _nodes(body):
        if isinstance(node, ast.Call):
            given = [*enumerate(node.args), *((keyword.arg, keyword.value) for keyword in node.keywords)]
            made: list[tuple[str, Any]] = [(f"{_last_name(node.func)}({at})", value) for at, value in given]
        else:
            targets = _nodes(getattr(node, "targets", None) or [getattr(node, "target", None)])
            value = getattr(node, "iter", None) or getattr(node, "value", None)
            made = [(_place(it, outer), value) for it in targets if isinstance(getattr(it, "ctx", None), ast.Store)]
        found |= {(part.id, target) for target, value in made for part in _nodes([value]) if isinstance(part, ast.Name)}
    return frozenset(found)


def positional(arguments: ast.arguments) -> list[str]:
    return [item.arg for item in (*arguments.posonlyargs, *arguments.args) if item.arg not in ("self", "cls")]


def _nodes(trees: list[Any]) -> list[Any]:
    return [node for tree in trees if tree for node in ast.walk(tree)]


def _declared(body: list[Any]) -> set[str]:
    return {name for node in _nodes(body) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}


def _place(target: Any, outer: set[str]) -> str:
    """The name of an assignment's target.

    It starts with a dot if it outlives the call, as attributes and globals do.
    """
    is_local = isinstance(target, ast.Name) and target.id not in outer
    return _last_name(target) if is_local else f".{_last_name(target)}"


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


def _adds_missing(branch: Any) -> bool:
    """Whether a branch is like `if "model" not in loaded: loaded["model"] = ...`."""
    test = branch.test
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotIn)):
        return False
    stores = (node for node in ast.walk(branch) if isinstance(getattr(node, "ctx", None), ast.Store))
    return isinstance(test.left, ast.Constant) and str(test.left.value) in map(_last_name, stores)
