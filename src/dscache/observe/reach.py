"""Finds the objects near a function, to wrap the readers that it holds and to know the queues that it feeds."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dscache.code import origin
from dscache.code.bytecode import absolute, references
from dscache.object_search import Named, search

_MOST_OBJECTS = 5_000  # The nearest ones, which take a few milliseconds.
_MOST_ITEMS = 500  # A larger container holds data.
_ATOMS = {str, bytes, int, float, bool, type(None), CodeType}
# Objects of these packages are data, or are shared by code that has nothing else in common.
_CLOSED = {"dscache", "datasets", "pyarrow", "pandas", "logging", "tqdm", "ipykernel", "IPython", "ipywidgets"}


def near(roots: Iterable[object]) -> list[Any]:
    """The roots, the objects that they hold or name, and so on up to a limit."""
    return [found for _, found in search((("", root) for root in roots), _parts_of, most=_MOST_OBJECTS)]


def _parts_of(name: str, holder: Any) -> list[Named]:
    return [(name, held) for held in _held_by(holder) if type(held) not in _ATOMS]


def named_by(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    """The global values that code names, and the loaded modules that it imports."""
    used = references(code)
    imported = (sys.modules.get(absolute(name, namespace)) for name in used.imports)
    return [*(namespace[name] for name in used.names if name in namespace), *imported]


def holders(nearby: list[Any]) -> Iterator[Any]:
    """Yield the nearby objects that may hold a library's reader: small containers, functions, classes and instances."""
    namespaces = {}
    for found in nearby:
        cls = type(found)
        if cls is FunctionType:
            if origin.is_user_function(found):
                namespaces[id(found.__globals__)] = found.__globals__
                yield found
        elif issubclass(cls, type):
            if origin.is_user_class(found):
                yield found
        elif not issubclass(cls, ModuleType) and (held := _held_by(found)):
            yield found
            if cls.__dictoffset__ and any(type(value) is tuple or callable(value) for value in held):
                with suppress(AttributeError):
                    yield object.__getattribute__(found, "__dict__")
    yield from namespaces.values()


def _held_by(value: Any) -> Iterable[Any]:
    """The objects that a value holds or names. Empty for large containers and for a library's modules and classes."""
    cls = type(value)
    if cls is FunctionType:
        named = named_by(value.__code__, value.__globals__) if origin.is_user_function(value) else []
        return [*named, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *vars(value).values()]
    if issubclass(cls, ModuleType):
        return _members(value) if origin.is_user_module(value) else ()
    if issubclass(cls, type):
        return [*_members(value), *value.__bases__] if origin.is_user_class(value) else ()
    for container in (dict, list, tuple, set, frozenset):
        if issubclass(cls, container) and container.__len__(value) > _MOST_ITEMS:
            return ()
    if origin.module_of(cls).partition(".")[0] in _CLOSED:
        return ()
    return gc.get_referents(value)[: 2 * _MOST_ITEMS]


def _members(owner: Any) -> list[Any]:
    return [value for name, value in list(vars(owner).items()) if name != "__builtins__"]
