"""Finds the strings that the user's code names as credentials, so that their copies can be hidden under any name."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from dscache.code import modules, origin
from dscache.code.secrets import is_secret_name, remember, secrets_in
from dscache.keys import breakdown, trees
from dscache.keys.flat import ATOMS
from dscache.keys.walk import Walk

_DEEPEST, _WIDEST = 4, 64  # Credentials lie in configs and clients, not in large data.
_MOST_VALUES = 20_000


def credentials_near(walk: Walk) -> list[str]:
    """Those in the variables of the user's modules, and those that only a parameter's name marks as such."""
    pending = [(element.name.rpartition(".")[2] + element.at, element.subject, 0) for element in walk.elements.values()]
    found = secrets_in(
        [*modules.user_namespaces(), *({name: value} for name, value, _ in pending if type(value) is str)]
    )
    pending += [("", receiver, 0) for receiver in walk.receivers]
    visited = set()
    for name, value, depth in islice(pending, _MOST_VALUES + len(pending)):
        if is_secret_name(name):
            found += secrets_in([{"holder": {name: value}}])
        if depth < _DEEPEST and type(value) not in ATOMS and id(value) not in visited:
            visited.add(id(value))
            with suppress(Exception):  # A function may have no signature.
                pending += [(inner, part, depth + 1) for inner, part in _named_parts(value)]
    for credential in found:
        remember(credential)
    return found


def _named_parts(value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if cls is breakdown.Breakdown:
        yield from value.children
    elif issubclass(cls, dict):
        yield from ((key, part) for key, part in islice(dict.items(value), _WIDEST) if type(key) is str)
    elif cls in (list, tuple, set, frozenset):
        yield from (("", part) for part in islice(value, _WIDEST))
    elif cls is partial:
        yield from [("", value.func), *value.keywords.items()]
        yield from zip(inspect.signature(value.func).parameters, value.args)
    elif cls is MethodType:
        yield "", value.__self__
    elif not issubclass(cls, type | ModuleType | FunctionType):
        fed = _fed_by_credentials(cls) if origin.is_user_class(cls) else {}
        yield from ((fed.get(name, name), part) for name, part in islice(breakdown.attributes(value).items(), _WIDEST))


def _fed_by_credentials(cls: type) -> dict[str, str]:
    """Attribute -> parameter, for each `self._k = api_key` in a constructor."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__ if origin.is_user_class(base))
    definitions = filter(None, (trees.definition(it) for it in constructors if type(it) is FunctionType))
    assignments = (
        node for tree in definitions for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign)
    )
    return {
        trees.last_name(node.targets[0] if isinstance(node, ast.Assign) else node.target): name
        for node in assignments
        if node.value
        for name in filter(is_secret_name, trees.names_in(node.value))
    }
