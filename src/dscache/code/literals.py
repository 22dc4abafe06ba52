"""Hides the credentials that are written into source code, which stays valid Python."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from dscache.code import secrets
from dscache.code.secrets import HIDDEN, SHORTEST, is_certain, is_secret_name

_PROSE = re.compile(r"""#[^\n]*|(\"\"\"|''')(?:\\.|.)*?\1|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL)
_LOOK_UPS = {"get", "getenv", "pop", "setdefault"}  # Their first argument is a name, and the second a fallback.
_SIGN_INS = {"authenticate", "login"}
_COMPOUNDS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BoolOp, ast.BinOp, ast.IfExp)
Parameters = Callable[[str], list[str]]  # Those of the function or class with a name, if the same file defines it.


def redact_source(text: str, tree: ast.AST, parameters: Parameters) -> str:
    for node in ast.walk(tree):
        for name, value in _namings(node, parameters):
            for literal in _literals(value, is_certain(name)) if is_secret_name(name) else ():
                text = re.sub(rf"""(?<=["']){re.escape(literal)}(?=["'])""", HIDDEN, text)
    return _PROSE.sub(_hide_in_prose, secrets.hide_forms(text))


def _hide_in_prose(found: re.Match[str]) -> str:
    """In a string or a comment. A credential's name anywhere on its line says what it is about."""
    line_start = found.string.rfind("\n", 0, found.start()) + 1
    context = found.string[max(line_start, found.start() - 200) : found.end()]
    return secrets.hide_random_words(secrets.hide_in_prose(found[0]), context)


def _namings(node: ast.AST, parameters: Parameters) -> Iterator[tuple[str, Any]]:
    """Each expression that a node gives a name to."""
    if isinstance(node, ast.Dict):
        yield from ((str(getattr(key, "value", "")), value) for key, value in zip(node.keys, node.values))
    elif isinstance(node, ast.Assign):
        yield from ((ast.unparse(target), node.value) for target in node.targets)
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
        yield ast.unparse(node.target), node.value
    elif isinstance(node, ast.keyword):
        yield node.arg or "", node.value
    elif isinstance(node, ast.arguments):
        ordered = [*node.posonlyargs, *node.args]
        pairs = (*zip(reversed(ordered), reversed(node.defaults)), *zip(node.kwonlyargs, node.kw_defaults))
        yield from ((argument.arg, default) for argument, default in pairs)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield from ((node.name, inner.value) for inner in ast.walk(node) if isinstance(inner, ast.Return))
    elif isinstance(node, ast.Call):
        yield from zip(parameters(called := _called(node)), node.args)
        if is_certain(called) or called in _SIGN_INS:  # As in `HTTPBasicAuth(...)` and `set_api_key(...)`.
            yield from (("credential", argument) for argument in node.args)


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _literals(node: Any, through_calls: bool) -> Iterator[str]:
    """The strings that an expression's value may be or hold, apart from short ones."""
    parts: list[Any] = []
    if isinstance(node, ast.Constant) and type(node.value) is str and len(node.value) >= SHORTEST:
        yield node.value
    elif isinstance(node, _COMPOUNDS):
        parts = list(ast.iter_child_nodes(node))
    elif isinstance(node, ast.Call) and _called(node) in _LOOK_UPS:
        parts = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, ast.Call) and through_calls:
        parts = [*node.args, getattr(node.func, "value", None)]
    for part in parts:
        yield from _literals(part, through_calls)
