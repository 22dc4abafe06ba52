"""Gets and sets variables, dict entries and attributes in one way, without running any of the user's code."""

from __future__ import annotations

import inspect
import threading
from collections import OrderedDict
from contextlib import suppress
from types import CellType, SimpleNamespace
from typing import Any, NamedTuple

from dscache.code import origin
from dscache.keys.hash.breakdown import attributes, cached_properties

Identity = tuple[int, Any]  # The id of an object, and a key or attribute of it.


class Absent:
    """Marks that a slot has no value. The class itself is the mark."""


class Slot(NamedTuple):
    """A place that holds a value: an entry of a dict, the content of a closure's cell, or an attribute."""

    owner: Any
    key: Any

    @property
    def identity(self) -> Identity:
        return id(self.owner), self.key

    def get(self) -> Any:
        if type(self.owner) is dict:
            return self.owner.get(self.key, Absent)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.key, Absent)
        try:
            return self._base.__getattribute__(self.owner, self._attribute)
        except (AttributeError, ValueError):
            return Absent

    def set(self, value: Any) -> None:
        with suppress(KeyError, AttributeError):
            if type(self.owner) is dict:
                self.owner.pop(self.key) if value is Absent else self.owner.update({self.key: value})
            elif value is Absent:
                self._base.__delattr__(self.owner, self._attribute)
            else:
                self._base.__setattr__(self.owner, self._attribute, value)

    @property
    def _base(self) -> Any:
        """The built-in class that gets and sets attributes without running the user's hooks."""
        return next(base for base in (type, threading.local, object) if issubclass(type(self.owner), base))

    @property
    def _attribute(self) -> str:
        return "cell_contents" if type(self.owner) is CellType else str(self.key)


# By id: an object, and the attributes that the function sets on it before each use.
Assignments = dict[int, tuple[Any, dict[str, Any]]]
LEFT_OUT: dict[str, Any] = {}  # In place of those attributes: the object does not count at all.


def has_no_setter(owner: Any, name: str) -> bool:
    """Whether assigning to an attribute runs none of the user's code, and so is safe to try on a copy."""
    own = [vars(base) for base in type(owner).__mro__ if origin.is_user_class(base)]
    if any("__setattr__" in members for members in own) or (own and cached_properties(type(owner))):
        return False
    return not isinstance(inspect.getattr_static(type(owner), name, None), property)


def as_assigned(value: Any, assigned: dict[str, Any]) -> Any:
    """A copy of an object with these attributes set. Its containers are copied too, as a setter may write to them."""
    cls: Any = type(value)
    twin = cls() if cls is SimpleNamespace else object.__new__(cls)
    for name, part in attributes(value).items():
        Slot(twin, name).set(part.copy() if type(part) in (dict, list, set, OrderedDict) else part)
    for name, part in assigned.items():
        setattr(twin, name, part)
    return twin
