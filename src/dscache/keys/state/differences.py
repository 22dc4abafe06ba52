"""Compares the hash of a value with an earlier one, and finds the smallest parts that differ."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from dscache.keys.hash.aliases import Alias
from dscache.keys.hash.breakdown import Kind
from dscache.keys.hash.hasher import EMPTY, Node
from dscache.keys.hash.slots import Absent, Slot
from dscache.keys.state import bookkeeping


class ChangedPart(NamedTuple):
    """A part of a captured value that has changed."""

    old: Node
    new: Node
    name: str  # What a verdict calls it, and `ignore=` takes.
    slot: Slot | None = None  # Where it lies, if that is a variable, an entry or an attribute of the user's.
    is_internal: bool = False  # Whether it lies in a part of a library's object that concerns only the library.


class UsedObject(NamedTuple):
    """A library's object that has changed: its new digest, its old one, and which differences lie inside it."""

    digest: bytes
    alias: Alias
    differences: slice


class Comparison:
    """Collects the differences in several values. `names` are those that the user's code mentions."""

    def __init__(self, names: Set[str]) -> None:
        self._names = names
        self.differences: list[ChangedPart] = []
        self.used_objects: list[UsedObject] = []

    def add(self, old: Node, new: Node, name: str, slot: Slot | None = None) -> None:
        if old.digest != new.digest:
            self._narrow(ChangedPart(old, new, name, slot), name)

    def _narrow(self, whole: ChangedPart, path: str) -> None:
        """Record the parts of a value that differ, or the value itself if its parts cannot be paired."""
        old, new = whole.old, whole.new
        is_bookkeeping = bookkeeping.explains(old, new, whole.is_internal)
        is_librarys = old.kind is Kind.LIBRARY or is_bookkeeping
        if (
            old.children is None
            or new.children is None
            or (old.head != new.head and not is_bookkeeping)
            or (not is_librarys and old.kind is not Kind.USER and list(old.children) != list(new.children))
        ):
            self.differences.append(whole)
            return
        start, changed = len(self.differences), set()
        names_children = old.kind is Kind.USER or old.head == "defaults" or path.endswith(("_kwargs", ".keywords"))
        for label in old.children | new.children:
            before, after = old.children.get(label, EMPTY[Absent]), new.children.get(label, EMPTY[Absent])
            if before.digest != after.digest:
                changed.add(label[1:])
                inner = path if label.isdigit() else path + label
                name = inner if names_children and inner != path else whole.name
                is_internal = is_librarys and bookkeeping.is_internal(label, after, self._names)
                self._narrow(ChangedPart(before, after, name, old.slot(label), is_internal), inner)
        if old.kind is Kind.LIBRARY and not whole.is_internal:
            inside = slice(start, len(self.differences))
            self.used_objects.append(UsedObject(new.digest, Alias(old.digest, frozenset(changed)), inside))
