"""Finds the strings that the user's code names as credentials, so that their copies can be hidden under any name."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from dscache.code import modules, origin
from dscache.code.secrets import is_secret_name, secrets_in
from dscache.keys import breakdown, trees
from dscache.keys.walk import Walk

_SHORTEST = 6  # Hiding a shorter string everywhere would hide ordinary words.
_DEEPEST, _WIDEST = 4, 64  # Credentials lie in configs and clients, not in large data.
_MOST_VALUES = 20_000


def credentials_near(walk: Walk) -> list[str]:
    """Those in the values that a step reaches, and in the variables of the user's modules. Longest first."""
    namespaces = modules.user_namespaces()
    pending = [(it.name.rpartition(".")[2] + it.at, it.subject, False, 0) for it in walk.elements.values()]
    for namespace in namespaces:
        pending += [(name, value, False, 0) for name, value in list(namespace.items()) if name[:2] != "__"]
    found, visited = set(secrets_in(namespaces)), set()
    for name, value, is_inside, depth in islice(pending, _MOST_VALUES + len(pending)):
        is_secret = is_inside or is_secret_name(name)
        if type(value) in (str, bytes):
            if is_secret and len(value) >= _SHORTEST and name != "PWD":
                found.add(value if type(value) is str else repr(value)[2:-1])
        elif depth < _DEEPEST and (id(value), is_secret) not in visited:
            visited.add((id(value), is_secret))
            is_list = type(value) in (list, tuple, set, frozenset)
            with suppress(Exception):
                pending += [(inner, part, is_secret and is_list, depth + 1) for inner, part in _named_parts(value)]
    return sorted(found, key=len, reverse=True)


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
    elif not issubclass(cls, type | type(ast) | FunctionType):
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
