"""The live values that a function's variables will have, where that is known before it runs."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from dscache.code.secrets import HIDDEN
from dscache.keys import lazy, trees
from dscache.keys.slots import Slot
from dscache.keys.walk import Walk

Scope = dict[str, Any]
_ONLY_READS = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple, ast.Compare, ast.UnaryOp, ast.BoolOp),
    *(ast.Load, ast.cmpop, ast.unaryop, ast.boolop),
)


def only_reads(node: ast.expr) -> bool:
    return all(isinstance(inner, _ONLY_READS) for inner in ast.walk(node))


def evaluate(node: ast.expr, scope: Scope) -> Any:
    """Raises unless the expression only reads variables that are known."""
    if not only_reads(node) or HIDDEN in ast.dump(node):
        raise ValueError("only the function may run this")
    return eval(compile(ast.Expression(node), "<setup>", "eval"), dict(scope))


def scopes_of(function: FunctionType, walk: Walk) -> Iterator[Scope]:
    """One for each object of a method's class."""
    for scope in _without_arguments(function, walk):
        yield scope | handed_over(function, walk)


def _without_arguments(function: FunctionType, walk: Walk) -> Iterator[Scope]:
    code = function.__code__
    cells = {name: Slot(cell, name).get() for name, cell in zip(code.co_freevars, function.__closure__ or ())}
    scope = {name: it for name, it in function.__globals__.items() if name not in code.co_varnames + code.co_cellvars}
    scope |= cells | (walk.keywords if function is walk.step else {})
    if code.co_varnames[:1] != ("self",):
        yield scope
        return
    for owner in {id(it): it for it in (*walk.hasher.hashed(), *walk.receivers)}.values():
        if any(vars(base).get(code.co_name) is function for base in type(owner).__mro__):
            yield scope | {"self": owner}


def handed_over(function: FunctionType, walk: Walk) -> Scope:
    """The arguments of a helper that is called in one place, by a function that has no other use for them."""
    definitions = [(it.subject, tree) for it in lazy.sources_in(walk) if (tree := trees.definition(it.subject))]
    places = [(caller, tree, node) for caller, tree in definitions for node in trees.uses(tree, function.__name__)]
    if len(places) != 1:
        return {}
    caller, tree, node = places[0]
    call, scopes = trees.parents(tree)[node], list(_without_arguments(caller, walk))
    if not isinstance(call, ast.Call) or call.func is not node or len(scopes) != 1:
        return {}
    parameters = [name for name in function.__code__.co_varnames[: function.__code__.co_argcount] if name != "self"]
    given = dict(zip(parameters, call.args)) | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    found = {}
    for name, argument in given.items():
        own = trees.last_name(argument)
        users = [use for it, body in definitions if it is not function for use in trees.uses(body, own)]
        if users == [argument] and not any(isinstance(it, ast.Starred) for it in call.args):
            with suppress(Exception):
                found[name] = evaluate(argument, scopes[0])
    return found
