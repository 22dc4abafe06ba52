"""Compares a value with what it was, and sorts what differs into state, loaded values and bookkeeping."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from dscache.keys.hash.breakdown import Kind
from dscache.keys.hash.hasher import EMPTY, Node
from dscache.keys.hash.plain_data import atom
from dscache.keys.hash.slots import Absent, Slot
from dscache.keys.state import loaded_once
from dscache.keys.walk.walker import Walk

_RAISED = xxh3_128_digest(atom(False)), xxh3_128_digest(atom(True))


class Filled(NamedTuple):
    """A slot that was empty and now has a value."""

    slot: Slot
    empty: Any
    name: str


class Drift(NamedTuple):
    """A library object's digests after and before its own bookkeeping, which is in these attributes."""

    after: bytes
    before: bytes
    attributes: frozenset[str]


@dataclass
class Differences:
    """What was found so far. Finding it changes nothing."""

    walk: Walk
    state: list[str] = field(default_factory=list)
    filled: list[Filled] = field(default_factory=list)
    drifts: list[Drift] = field(default_factory=list)

    def add(self, old: Node, new: Node, name: str, slot: Slot | None = None) -> None:
        self.state += self._state(old, new, name, name, slot, soft=False)

    def _state(self, old: Node, new: Node, path: str, name: str, slot: Slot | None, soft: bool) -> list[str]:
        """The names of the state that differs. `soft` is set inside a library object."""
        if old.digest == new.digest:
            return []
        if old.kind is Kind.EMPTY and slot and not soft and new is not EMPTY[Absent]:
            self.filled.append(Filled(slot, None if old is EMPTY[None] else Absent, name))
            return []
        if (old.digest, new.digest) == _RAISED and slot and not soft and loaded_once.is_setup_flag(slot.key, self.walk):
            self.filled.append(Filled(slot, False, name))
            return []
        if type(old.value) is dict and not soft and (added := self._lazy_entries(old, new)):
            self.filled += [Filled(Slot(old.value, key), Absent, name) for key in added]
            return []
        is_loose = soft and (old.kind in (Kind.EMPTY, Kind.PLAIN) or new.kind is Kind.EMPTY)
        if old.children is None or new.children is None or (old.head != new.head and not is_loose):
            return [] if is_loose else [name]
        is_inside = old.kind is Kind.LIBRARY or is_loose
        if not is_inside and old.kind is not Kind.USER and list(old.children) != list(new.children):
            return [name]
        found: list[str] = []
        differing = set()
        names_children = old.kind is Kind.USER or old.head == "defaults" or path.endswith(("_kwargs", ".keywords"))
        for label in old.children | new.children:
            before, after = old.children.get(label, EMPTY[Absent]), new.children.get(label, EMPTY[Absent])
            if before.digest != after.digest:
                differing.add(label[1:])
                inner = path if label.isdigit() else path + label
                inner_name = inner if names_children and inner != path else name
                is_soft = is_inside and not self._matters(label, after)
                found += self._state(before, after, inner, inner_name, old.slot(label), is_soft)
        if old.kind is Kind.LIBRARY and not found and not soft:
            self.drifts.append(Drift(new.digest, old.digest, frozenset(differing)))
        return found

    def _lazy_entries(self, old: Node, new: Node) -> list[str]:
        """The keys that a dict has gained, if code spells out each of them behind a test. The rest is compared next."""
        gained = (label for label in new.children or () if label not in (old.children or ()))
        keys = [slot.key for slot in map(old.slot, gained) if slot]
        sources = loaded_once.sources_in(self.walk).values() if keys and old.value is new.value else ()
        return keys if all(any((f".{key}", True) in source.effects for source in sources) for key in keys) else []

    def _matters(self, label: str, now: Node) -> bool:
        """In a library object: an attribute that the user's code names, a fitted one, a public array, or the mode."""
        name = label[1:] if label.startswith(".") else "_"
        if name == "backend_tokenizer":  # Its truncation and padding, which each call of the tokenizer sets.
            return False
        is_learned = name.endswith("_") or name == "training" or (now.kind is Kind.FIRM and now.children is None)
        return name in self.walk.names or (is_learned and not name.startswith("_"))
