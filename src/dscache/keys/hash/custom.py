"""Hashers that the user gives for a class, with `hash_funcs` or `register_hasher`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dscache.code import origin
from dscache.errors import BadType
from dscache.keys.hash.breakdown import Breakdown
from dscache.keys.hash.plain_data import ATOMS, atom

HashFuncs = Mapping[type | str, Callable[[Any], Any]]
REGISTERED: dict[type | str, Callable[[Any], Any]] = {}


def register_hasher(cls: type | str, fn: Callable[[Any], Any]) -> None:
    """Key every instance of `cls` by `fn(instance)`, from now on. `cls` may be a dotted name, which imports nothing.

    >>> dscache.register_hasher("sqlalchemy.engine.base.Engine", lambda engine: str(engine.url))
    """
    check_hashers({cls: fn})
    REGISTERED[cls] = fn


def check_hashers(hashers: HashFuncs) -> None:
    if not isinstance(hashers, Mapping):
        raise BadType(f"hash_funcs must be a dict such as {{Client: lambda client: client.url}}, not {hashers!r}.")
    for cls, fn in hashers.items():
        if not isinstance(cls, type | str) or not callable(fn):
            raise BadType(f"A hasher needs a class or its dotted name, and a function. Got {cls!r} and {fn!r}.")


def hasher_for(cls: type, hash_funcs: HashFuncs) -> Callable[[Any], Any] | None:
    """The user's hasher for a class or for one of its bases, or None."""
    for base in cls.__mro__ if hash_funcs else ():
        dotted = f"{base.__module__}.{base.__qualname__}"
        for key, function in hash_funcs.items():
            if key is base or key == dotted or (isinstance(key, str) and _exported(key) is base):
                return function
    return None


def _exported(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return origin.variables_of(module).get(name)


def replaced(value: Any, stand_in: Any) -> Breakdown:
    """The breakdown of a value that counts as `stand_in`, which the user's hasher returned for it."""
    if type(stand_in) is type(value):
        if type(value) not in ATOMS:
            raise TypeError("its hasher returned another object of the same type")
        return Breakdown(atom(stand_in))
    return Breakdown("custom", [("", type(value)), ("", stand_in)])
