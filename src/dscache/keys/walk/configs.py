"""Finds which settings of a config the code reads, also through helpers and `in` tests, so that only those count."""

from __future__ import annotations

import argparse
import ast
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from dscache.code import followed, origin, trees
from dscache.code.bytecode import Access, references
from dscache.display.secrets import HIDDEN
from dscache.keys.hash import adapters
from dscache.keys.hash.breakdown import Breakdown, Kind
from dscache.keys.hash.slots import Slot
from dscache.keys.walk import members

Steps = tuple[Access, ...]
_DEEPEST_HELPER = 6
_FIELDS = ("__attrs_attrs__", "__dataclass_fields__", "__pydantic_fields__")
_NAME = re.compile(r"args|cfg|conf|opt|param|setting", re.IGNORECASE)
_SEES_LOCALS = {"locals", "vars", "eval", "exec", "query", "f_locals", "super"}


class Use(NamedTuple):
    """One read of a config: the attributes and keys that are taken, or none if all of it may be needed.

    With `is_test`, the code only asks whether the last key is there.
    """

    steps: Steps = ()
    is_test: bool = False

    @property
    def key(self) -> Any:
        """The name of the first setting that is taken."""
        is_get = self.steps[0] == Access("get") and len(self.steps) > 1
        return self.steps[1].key if is_get else self.steps[0].key


def uses_beyond(function: FunctionType, root: str, steps: Steps) -> list[Use]:
    """How helpers and `in` tests use the config that a function reaches as `root` followed by `steps`.

    Empty if any use may need the whole config.
    """
    tree = _tree(function)
    taken = (_taken(node, trees.parents(tree)) for node in _variables(tree, root)) if tree else ()
    found = {use for node, own in taken if own == steps for use in _uses(node, function, 0)}
    return sorted(found, key=str) if all(use.steps for use in found) else []


def _tree(function: FunctionType) -> trees.Definition | None:
    """A function's syntax tree, or None if it has no source or can look at its own local variables."""
    return None if references(function.__code__).names & _SEES_LOCALS else trees.definition(function)


def _variables(tree: ast.AST, name: str) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]


def _taken(node: ast.AST, parent_of: dict[ast.AST, ast.AST]) -> tuple[ast.AST, Steps]:
    """Extend a variable's node to the whole of `node.a["b"]`. Returns that node and its steps."""
    steps: Steps = ()
    while isinstance(getattr(parent := parent_of.get(node), "ctx", None), ast.Load):
        if isinstance(parent, ast.Attribute) and not parent.attr.startswith("__"):
            steps += (Access(parent.attr),)
        elif isinstance(parent, ast.Subscript) and parent.value is node and (key := _text(parent.slice)):
            steps += (Access(key, is_item=True),)
        else:
            break
        node = parent
    return node, steps


def _text(node: ast.AST) -> str:
    value = node.value if isinstance(node, ast.Constant) else None
    return value if type(value) is str and HIDDEN not in value else ""


def _uses(node: ast.AST, function: FunctionType, depth: int) -> Iterator[Use]:
    """Yield the uses of a config at one node: a test with `in`, the reads of a helper, or else all of it."""
    tree = _tree(function)
    assert tree is not None
    parent_of = trees.parents(tree)
    parent = parent_of[node]
    if isinstance(parent, ast.keyword):
        parent = parent_of[parent]
    if isinstance(parent, ast.Compare) and _is_membership_test(parent, node):
        yield Use((Access(_text(parent.left), is_item=True),), is_test=True)
    elif isinstance(parent, ast.Call) and depth < _DEEPEST_HELPER and (given := _parameter(parent, node, function)):
        yield from _uses_of_parameter(*given, depth + 1)
    elif followed.is_library_step() and depth < _DEEPEST_HELPER:  # The stored keys of the user's steps must not move.
        yield from _indirect_uses(node, parent, function, depth)
    else:
        yield Use()


def _indirect_uses(node: ast.AST, parent: ast.AST, function: FunctionType, depth: int) -> Iterator[Use]:
    """Yield the uses of a config through `getattr` with a constant name or through a local variable, or else all."""
    match parent:
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, name, *_]) if owner is node and _text(name):
            yield Use((Access(_text(name)),))
        case ast.Assign(targets=[ast.Name(id=alias)]) if alias in function.__code__.co_varnames:
            yield from _uses_of_parameter(function, alias, depth + 1)
        case _:
            yield Use()


def _is_membership_test(test: ast.Compare, node: ast.AST) -> bool:
    return test.comparators == [node] and isinstance(test.ops[0], ast.In | ast.NotIn) and bool(_text(test.left))


def _uses_of_parameter(helper: FunctionType, name: str, depth: int) -> Iterator[Use]:
    if (tree := _tree(helper)) is None:
        yield Use()
        return
    parent_of = trees.parents(tree)
    for variable in _variables(tree, name):
        if followed.is_library_step() and _only_binds(variable, parent_of[variable], tree):
            continue
        node, steps = _taken(variable, parent_of)
        call = parent_of[node]
        if steps[-1:] == (Access("get"),) and isinstance(call, ast.Call) and call.args and _text(call.args[0]):
            yield Use((*steps, Access(_text(call.args[0]), is_item=True)))
        elif steps:
            yield Use(steps)
        else:
            yield from _uses(node, helper, depth)


def _only_binds(variable: ast.Name, parent: ast.AST, function: ast.AST) -> bool:
    """Whether a name is the target of a plain assignment, or the default of one of the function's own parameters."""
    is_target = isinstance(variable.ctx, ast.Store) and isinstance(parent, ast.Assign)
    return is_target or parent is getattr(function, "args", None)


def _parameter(call: ast.Call, node: ast.AST, function: FunctionType) -> tuple[FunctionType, str] | None:
    """The user's function that `call` calls and the name of its parameter that gets `node`, or None."""
    helper = _callee(call.func, function)
    if type(helper) is not FunctionType or not followed.has_function(helper):
        return None
    code = helper.__code__
    by_position = dict(zip(code.co_varnames[: code.co_argcount], call.args))
    named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    by_name = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg in named}
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    return next(((helper, str(name)) for name, given in {**by_position, **by_name}.items() if given is node), None)


def _callee(node: ast.AST, function: FunctionType) -> Any:
    if isinstance(node, ast.Attribute):
        module = _callee(node.value, function)
        return vars(module).get(node.attr) if isinstance(module, ModuleType) else None
    tree = _tree(function)
    if not isinstance(node, ast.Name) or tree is None or _is_bound_in(tree, node.id):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    return Slot(cells.get(node.id, function.__globals__), node.id).get()


def _is_bound_in(tree: ast.AST, name: str) -> bool:
    """Whether a name is a parameter, or is assigned, defined or imported somewhere inside a function."""
    inner = [node for node in ast.walk(tree) if node is not tree]
    declared = {getattr(node, field, None) for node in inner for field in ("arg", "name", "asname")}
    return name in declared or any(not isinstance(node.ctx, ast.Load) for node in _variables(tree, name))


def as_read(function: Any, parameter: str, config: Any, seen_as: Callable[[Slot, Any], Any]) -> Breakdown | None:
    """The breakdown of just those settings that a function reads from a config argument. None if it may need more."""
    if type(function) is not FunctionType or not followed.has_function(function):
        return None
    code = function.__code__
    is_table = type(config) is dict and not _NAME.search(parameter)
    if is_table or parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return None
    uses = sorted(set(_uses_of_parameter(function, parameter, 0)), key=str) if may_be_config(config, parameter) else []
    if not uses or not all(use.steps for use in uses) or not can_narrow(config, uses):
        return None
    return Breakdown("config", [_setting(config, use, seen_as) for use in uses], Kind.USER)


def taken_from(function: Any, parameter: str, value: Any) -> list[Steps]:
    """The attributes and methods that a function uses of the object in a parameter. Empty if it may need all of it."""
    if type(function) is not FunctionType or not followed.has_function(function) or not followed.has_class(type(value)):
        return []
    code = function.__code__
    if parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return []
    uses = sorted(set(_uses_of_parameter(function, parameter, 0)), key=str)
    is_narrow = all(use.steps and not use.is_test for use in uses) and can_narrow(value, uses, by_methods=True)
    return [use.steps for use in uses] if is_narrow else []


def _setting(config: Any, use: Use, seen_as: Callable[[Slot, Any], Any]) -> tuple[str, Any]:
    """The label and value of the setting that one use takes."""
    if is_omega(config):
        return omega_setting(config, use.steps) or ("", config)
    if use.is_test or (type(config) is dict and use.key not in config):
        return f" has {use.key!r}", has_key(config, use.key)
    value, at = config, ""
    for step in use.steps:
        if type(value) is dict and step == Access("get"):
            continue
        if (slot := members.narrow(value, step)) is None:
            break
        value, at = seen_as(slot, slot.get()), f"{at}{step}"
    return at, value


def has_key(config: Any, key: str) -> bool:
    return key in (config if type(config) is dict else vars(config))


def may_be_config(value: Any, name: str) -> bool:
    """Whether a value looks like a config.

    That is a dict, a namespace, an OmegaConf, or an object of the user's that declares fields or is named like a
    config.
    """
    cls = type(value)
    if cls in (dict, argparse.Namespace, SimpleNamespace) or is_omega(value):
        return True
    if issubclass(cls, type) or not followed.has_attributes_of(cls):
        return False
    return (
        followed.is_librarys_class(cls)
        or any(hasattr(cls, fields) for fields in _FIELDS)
        or bool(_NAME.search(f"{cls.__name__} {name}"))
    )


def can_narrow(config: Any, uses: Sequence[Use], *, by_methods: bool = False) -> bool:
    """Whether each use reads a single setting. Never for an empty dict, which may be loaded into later.

    With `by_methods`, a library's step may also use a method or a property that only reads attributes.
    """
    if by_methods and followed.is_library_step():
        uses = [use for use in uses if use.is_test or not members.method(config, use.steps[0])]
    if type(config) is dict:
        first = (use.steps[1:] if use.steps[0] == Access("get") else use.steps for use in uses)
        return bool(config) and all(it and it[0].is_item for it in first)
    if is_omega(config):
        return not any(use.is_test for use in uses) and all(omega_setting(config, use.steps) for use in uses)
    return all(
        type(config) is argparse.Namespace if use.is_test else members.narrow(config, use.steps[0]) for use in uses
    )


def is_omega(value: Any) -> bool:
    return type(value).__name__ == "DictConfig" and origin.module_of(type(value)).startswith("omegaconf")


def omega_setting(config: Any, steps: Steps) -> tuple[str, Any] | None:
    """The path and resolved value that `steps` take from an OmegaConf, or None.

    Its nodes cannot be hashed alone, as each one leads to all the others.
    """
    value, at = config, ""
    try:
        for step in (step for step in steps if step != Access("get")):
            if not is_omega(value) or step.key not in value or (not step.is_item and hasattr(type(value), step.key)):
                break
            value, at = value[step.key], f"{at}{step}"
        if at and "omegaconf.Container" in adapters.names_of(type(value)):
            value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
    except Exception:  # The function meets the same error if it gets that far.
        return None
    return (at, value) if at else None
