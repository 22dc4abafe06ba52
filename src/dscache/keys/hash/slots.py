"""Places where a value lives, and what this process remembers about changes to them that are not state."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from dscache.keys.hash.breakdown import attributes

if TYPE_CHECKING:
    from dscache.keys.hash.hasher import Node
    from dscache.observe.reads import Read


class Absent:
    """Stands for the value of a name that has none."""


class Slot(NamedTuple):
    """An entry of a dict, the content of a cell, or an attribute."""

    owner: Any
    key: Any

    @property
    def identity(self) -> tuple[int, Any]:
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


def as_assigned(value: Any, assigned: dict[str, Any]) -> Any:
    """A copy of an object with these attributes set. It has its own containers, as setting one may write to them."""
    cls: Any = type(value)
    twin = cls() if cls is SimpleNamespace else object.__new__(cls)
    for name, part in attributes(value).items():
        Slot(twin, name).set(part.copy() if type(part) in (dict, list, set, OrderedDict) else part)
    for name, part in assigned.items():
        setattr(twin, name, part)
    return twin


@dataclass
class Fill:
    """A value that a step put where there was none, such as a lazily loaded model. It stands for that emptiness."""

    slot: Slot
    empty: Any  # None, Absent, or False for a flag
    value: Any
    node: Node  # The value when last seen.
    settings: dict[str, str]  # Digests of what the code that loaded it reached.
    required: set[str]  # That code itself.
    reads: list[Read] = field(default_factory=list)
    stands: bool = True  # Whether the settings were still the same when last checked.


FILLS: dict[tuple[int, Any], Fill] = {}
# A library object's digest after use -> its digest before, and the attributes that differ.
DRIFT: dict[bytes, tuple[bytes, frozenset[str]]] = {}
# A step's key after its first call has set something up -> its key before.
SETTLED_KEYS: dict[str, str] = {}


def before_use(digest: bytes, names: Set[str] = frozenset()) -> bytes:
    """The digest that this one stands for, to code that mentions `names`."""
    while digest in DRIFT and DRIFT[digest][1].isdisjoint(names):
        digest = DRIFT[digest][0]
    return digest


def note_drift(after: bytes, before: bytes, attributes: frozenset[str]) -> None:
    if after not in DRIFT and after != before_use(before):
        DRIFT[after] = before, attributes


def forget_replaced_fills() -> None:
    for identity, fill in list(FILLS.items()):
        if fill.slot.get() is not fill.value:
            FILLS.pop(identity, None)
