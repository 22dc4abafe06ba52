"""The rule that what a function sets up before each use, as with `model.eval()`, is not state.

Such an object is the same for every call. If the outcome can be worked out, the key counts the object as it will be,
and so is the same before and after any call. If not, the statement may change its object once.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from dscache.code import origin, trees
from dscache.display.secrets import HIDDEN
from dscache.keys.hash import adapters
from dscache.keys.hash.slots import Absent, Assignments, Slot, as_assigned, has_no_setter
from dscache.keys.state import loaded_once
from dscache.keys.walk import members
from dscache.keys.walk.graph import Element
from dscache.keys.walk.walker import Walk

# Calling one of these again with the same arguments changes nothing more.
_SETS_UP = re.compile(
    r"eval|to|cpu|cuda|half|float|bfloat16|requires_grad_|add_(special_)?tokens|(set|enable|disable|no)_\w+"
)

Scope = dict[str, Any]
_ONLY_READS = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple, ast.Compare, ast.UnaryOp, ast.BoolOp),
    *(ast.Load, ast.cmpop, ast.unaryop, ast.boolop),
)


@dataclass(frozen=True)
class _Statement:
    """A statement `receiver.name = value` or `receiver.name(...)` that uses no row, perhaps under an `if`."""

    function: FunctionType
    receiver: ast.expr
    name: str
    value: ast.expr | None
    test: ast.expr | None


def assignments(walk: Walk) -> Assignments:
    """The attributes that the function is known to set before it uses each object, with their values."""
    found: Assignments = {}
    for model in walk.found.noted["training"]:
        if _evaluates_itself(model, walk.found.names):
            found |= _in_eval_mode(model)
    for setup in _statements(walk):
        for scope in _scopes_of(setup.function, walk):
            for identity, (owner, assigned) in (_outcome(setup, scope) or {}).items():
                found.setdefault(identity, (owner, {}))[1].update(assigned)
    return found


def explains(name: str, walk: Walk) -> bool:
    """Whether a change to the value with this name may come from a set-up statement whose outcome is unknown."""
    words = re.findall(r"\w+", name)
    for setup in _statements(walk):
        receiver = trees.last_name(setup.receiver)
        is_about_it = receiver in words if setup.value is None else words[-1] in (receiver, setup.name)
        if is_about_it and all(_outcome(setup, scope) is None for scope in _scopes_of(setup.function, walk)):
            return True
    return False


def _statements(walk: Walk) -> Iterator[_Statement]:
    """Yield the set-up statements of the reached code that come before every other use of their object."""
    definitions = {it: tree for it in walk.sources() if (tree := trees.definition(it.subject))}
    running = {element: tree for element, tree in definitions.items() if not members.is_constructor(element.subject)}
    fed = None
    for element, tree in running.items():
        used: set[str] = set()
        for statement in _in_order(tree):
            found = list(_as_statements(statement, element.subject))
            if not found:
                used |= trees.names_in(statement)
                continue
            fed = fed or loaded_once.made_from_rows(walk)
            if not trees.names_in(statement) & fed[element]:
                yield from (setup for setup in found if _comes_first(setup, element, used, running, walk))


def _comes_first(
    setup: _Statement, element: Element, used: set[str], running: dict[Element, trees.Definition], walk: Walk
) -> bool:
    receiver = trees.last_name(setup.receiver)
    if receiver in used or (setup.test and _stores(setup.name, running) > 1):
        return False
    is_parameter = isinstance(setup.receiver, ast.Name) and receiver in element.subject.__code__.co_varnames
    others = [it for it, tree in running.items() if it is not element and trees.uses(tree, receiver)]
    if is_parameter and receiver in _known_arguments(element.subject, walk):
        return True
    return not others or (element.label == "function" and not used & {it.subject.__name__ for it in running})


def _stores(name: str, running: dict[Element, trees.Definition]) -> int:
    return len([node for tree in running.values() for node in trees.uses(tree, name) if type(node.ctx) is ast.Store])


def _in_order(node: Any) -> Iterator[ast.AST]:
    """Yield a function's top-level statements, with each `with` block opened up."""
    for statement in node.body if isinstance(node.body, list) else ():
        if isinstance(statement, ast.With):
            yield from statement.items
            yield from _in_order(statement)
        else:
            yield statement


def _as_statements(statement: ast.AST, function: FunctionType, test: ast.expr | None = None) -> Iterator[_Statement]:
    """Yield the set-up statements that one statement is made of, if any."""
    if isinstance(statement, ast.If) and test is None and not statement.orelse:
        found = [list(_as_statements(inner, function, statement.test)) for inner in statement.body]
        yield from (setup for setups in found for setup in setups) if all(found) else ()
    elif isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target = statement.targets[0]
        is_plain = _only_reads(statement.value)
        if isinstance(target, ast.Attribute) and is_plain and target.attr not in trees.names_in(statement.value):
            yield _Statement(function, target.value, target.attr, statement.value, test)
    elif isinstance(statement, ast.Expr):
        call = statement.value
        while (
            isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and _SETS_UP.fullmatch(call.func.attr)
        ):
            receiver = call.func.value
            while isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Attribute):
                receiver = receiver.func.value
            yield _Statement(function, receiver, call.func.attr, None, test)
            call = call.func.value


def _outcome(setup: _Statement, scope: dict[str, Any]) -> Assignments | None:
    """The attributes that a set-up statement will change, or None if only running it can tell."""
    with suppress(Exception):
        owner = _evaluate(setup.receiver, scope)
        if setup.test is not None and not _evaluate(setup.test, scope):
            return {}
        if setup.value is None:
            return _in_eval_mode(owner) if setup.name == "eval" and owner is not None else None
        value, now = _evaluate(setup.value, scope), getattr(owner, setup.name, Absent)
        is_lazy = origin.is_user_class(type(owner)) and setup.test is not None and (now is None or now is Absent)
        if now is value or is_lazy:
            return {}
        if has_no_setter(owner, setup.name):
            as_assigned(owner, {setup.name: value})  # Raises if it cannot be copied.
            return {id(owner): (owner, {setup.name: value})}
    return None


def _in_eval_mode(model: Any) -> Assignments:
    """The assignments that `model.eval()` would make."""
    if "torch.Module" not in adapters.names_of(type(model)):
        return {}
    return {id(layer): (layer, {"training": False}) for layer in model.modules() if layer.training}


def _evaluates_itself(model: Any, names: set[str]) -> bool:
    """Whether a library's model is used through methods that call `eval()` first, as `encode` does."""
    if names & {"train", "forward"}:
        return False
    libraries = [base for base in type(model).__mro__ if not origin.is_user_class(base)]
    if origin.module_of(libraries[0]).startswith("sentence_transformers"):
        names = names | {"encode", "predict"}  # Other libraries call these for the user.
    own: list[Mapping[str, Any]] = [vars(base) for base in libraries if not origin.module_of(base).startswith("torch.")]
    called = _called_by(names - {"eval"}, own)
    return "eval" in called or "eval" in _called_by(called, own)


def _called_by(names: set[str], classes: list[Mapping[str, Any]]) -> set[str]:
    """The names that are used by the methods with these names."""
    methods = (inspect.unwrap(it[name]) for it in classes for name in names if type(it.get(name)) is FunctionType)
    return {used for method in methods if type(method) is FunctionType for used in method.__code__.co_names}


def _only_reads(node: ast.expr) -> bool:
    """Whether an expression only reads and compares, with no call in it."""
    return all(isinstance(inner, _ONLY_READS) for inner in ast.walk(node))


def _evaluate(node: ast.expr, scope: Scope) -> Any:
    """The value of an expression that only reads known variables. Raises for any other expression."""
    if not _only_reads(node) or HIDDEN in ast.dump(node):
        raise ValueError("only the function may run this")
    return eval(compile(ast.Expression(node), "<setup>", "eval"), dict(scope))


def _scopes_of(function: FunctionType, walk: Walk) -> Iterator[Scope]:
    """Yield the variables that a function is known to have before it runs. A method has one scope for each instance."""
    for scope in _without_arguments(function, walk):
        yield scope | _known_arguments(function, walk)


def _without_arguments(function: FunctionType, walk: Walk) -> Iterator[Scope]:
    code = function.__code__
    cells = {name: Slot(cell, name).get() for name, cell in zip(code.co_freevars, function.__closure__ or ())}
    scope = {name: it for name, it in function.__globals__.items() if name not in code.co_varnames + code.co_cellvars}
    scope |= cells | (walk.found.keywords if function is walk.found.step else {})
    if code.co_varnames[:1] != ("self",):
        yield scope
        return
    for owner in {id(it): it for it in (*walk.hasher.hashed(), *walk.receivers)}.values():
        if any(vars(base).get(code.co_name) is function for base in type(owner).__mro__):
            yield scope | {"self": owner}


def _known_arguments(function: FunctionType, walk: Walk) -> Scope:
    """The arguments of a helper that is called in only one place, with values that nothing else uses."""
    definitions = [(it.subject, tree) for it in walk.sources() if (tree := trees.definition(it.subject))]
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
                found[name] = _evaluate(argument, scopes[0])
    return found
