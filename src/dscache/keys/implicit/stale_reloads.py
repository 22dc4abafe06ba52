"""Finds the objects that a reload has left with old behaviour, though their code looks new."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from types import FunctionType
from typing import Any

from dscache.code import modules, origin
from dscache.errors import UnhashableError
from dscache.keys.hash.adapters.standard import is_orphan
from dscache.keys.hash.slots import Absent, Slot
from dscache.keys.walk import members
from dscache.keys.walk.walker import Walk

Digest = Callable[[Any], str]


def add_to_key(walk: Walk, digest: Digest) -> list[str]:
    """Add each dataclass constructor that a reload has left outdated. Returns a warning for every stale object."""
    notes = []
    for element in [it for it in walk.found.code_elements if it.kind == "class"]:
        if (made := _outdated_init(element.subject, digest)) is not None:
            walk.add_to_key("class", f"{element.name}.__init__", f"old __init__ of {element.label}", made)
            notes.append(
                f"{element.name} still makes its objects as it did before its module was reloaded."
                " Import it again, or restart."
            )
    for member in (it for it in walk.hasher.hashed() if issubclass(type(it), Enum)):
        if is_orphan(member) or _is_replaced(type(member)):
            notes.append(
                f"{type(member).__name__}.{member._name_} is from before its module was reloaded, so it equals no"
                " member of the class as it is now. Run the cell that chose it again."
            )
    for value in (element.subject for element in walk.found.elements.values() if element.kind == "value"):
        if _has_old_arguments(value, digest):
            notes.append(
                f"{value.__name__} is from before its module was reloaded, so its decorator has the old arguments."
                " Import it again, or run %dscache reload."
            )
    return notes


def _current(value: Any) -> Any:
    """What a reloaded module now has under a function's or class's name. The value itself if there was no reload."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    if found is None or not origin.is_user_module(found) or "<locals>" in value.__qualname__:
        return value
    if (state := modules.state_of(found)) is None or state.state == "current":
        return value
    for name in value.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name, value)
    return found


def _is_replaced(cls: type) -> bool:
    return _current(cls) is not cls


def _has_old_arguments(value: Any, digest: Digest) -> bool:
    """Whether a decorated function still has the decorator's arguments from before a reload.

    Autoreload patches a function's code, but cannot reach what its decorator keeps in a closure.
    """
    if type(value) is not FunctionType or not value.__closure__ or "__wrapped__" not in vars(value):
        return False
    current = _current(value)
    if current is value or type(current) is not FunctionType or current.__code__.co_name != value.__code__.co_name:
        return False
    return value not in _layers(current) and not _are_equal(_arguments(value), _arguments(current), digest)


def _layers(function: Any) -> Iterator[Any]:
    while type(function) is FunctionType:
        yield function
        function = vars(function).get("__wrapped__")


def _arguments(function: FunctionType) -> list[Any]:
    """The values in the closures of a function's decorators, without the wrapped functions themselves."""
    enclosed = (value for layer in _layers(function) for value in _enclosed(layer))
    return [it for it in enclosed if type(it) is not FunctionType or it.__qualname__ != function.__qualname__]


def _enclosed(function: FunctionType) -> list[Any]:
    return [Slot(cell, "").get() for cell in function.__closure__ or ()]


def _outdated_init(cls: type, digest: Digest) -> Any:
    """The parameters and defaults of a dataclass's `__init__` if they no longer match its fields, and else None."""
    if "__dataclass_fields__" not in vars(cls) or members.stand_in(cls, "__init__") != "generated":
        return None
    init = vars(cls)["__init__"]
    code, enclosed = init.__code__, dict(zip(init.__code__.co_freevars, _enclosed(init)))
    parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], (init.__defaults__ or ())[::-1]))
    defaults |= init.__kwdefaults__ or {}
    fields = [field for field in dataclasses.fields(cls) if field.init]
    declared, used = {}, {}
    for field in fields:
        if field.default_factory is not dataclasses.MISSING:
            declared[field.name] = field.default_factory
            held = (it for name, it in enclosed.items() if name.rstrip("_").endswith(f"dflt_{field.name}".rstrip("_")))
            used[field.name] = next(held, Absent)
        elif field.default is not dataclasses.MISSING:
            declared[field.name], used[field.name] = field.default, defaults.get(field.name, Absent)
    is_same = all(used[name] is declared[name] or _are_equal(used[name], declared[name], digest) for name in declared)
    return None if is_same and {field.name for field in fields} <= set(parameters) else (parameters, used)


def _are_equal(left: Any, right: Any, digest: Digest) -> bool:
    try:
        return digest(left) == digest(right)
    except UnhashableError:
        return True
