"""Finds what a running function has changed among the things that it captured, and which of that is state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dscache.keys.hash.hasher import EMPTY, Hasher, Node
from dscache.keys.hash.slots import FILLS, Absent, Fill, Slot, note_drift
from dscache.keys.state import loaded_once, set_up
from dscache.keys.state.getters import Getters
from dscache.keys.state.rules import Differences, Filled
from dscache.keys.walk import members
from dscache.keys.walk.graph import Element
from dscache.keys.walk.walker import Walk
from dscache.observe.reads import Read


@dataclass
class _Look:
    """The captured values as they are now, and how they differ from what they were."""

    found: Differences
    elements: list[tuple[Element, Node]] = field(default_factory=list)
    fills: list[tuple[Fill, Node]] = field(default_factory=list)


class Watcher:
    """Hashes a walk's values again and compares them with what they were."""

    def __init__(self, walk: Walk, ignore: Sequence[str], getters: Getters) -> None:
        self._walk, self._ignore, self._getters = walk, ignore, getters
        self.settled: set[str] = set()  # What a statement has set up. A second change there is state.
        self._members = [(element, set(vars(element.subject))) for element in walk.code_elements]
        self._filled: dict[tuple[int, Any], Fill] = {}
        self._names: dict[tuple[int, Any], str] = {}
        self._state: list[str] = []

    def changed(self, seen: Sequence[Read]) -> list[str]:
        if self._check() and not self._state:  # What holds a new fill has another digest now.
            self._check()
        for identity, fill in self._filled.items():
            fill.reads[:] = dict.fromkeys([*fill.reads, *(read for read in seen if read.kind != "written")])
            if self._state:  # What a stateful run left behind depends on the rows that it saw.
                FILLS.pop(identity, None)
        self._getters.remember(seen)
        return list(dict.fromkeys(self._state))

    def looks_unchanged(self) -> bool:
        found = self._look().found
        return not (self._state or found.state or found.filled)

    def _check(self) -> bool:
        """Take note of what has changed. Says whether a slot was filled."""
        look = self._look()
        settled = {name for name in set(look.found.state) - self.settled if set_up.may_settle(name, self._walk)}
        self._state += [name for name in look.found.state if name not in settled]
        self.settled |= settled
        for drift in look.found.drifts:
            note_drift(*drift)
        if self._state:
            return False
        for fill, node in look.fills:
            fill.value, fill.node = fill.slot.get(), node if settled else node._replace(digest=fill.node.digest)
        for filled in look.found.filled:
            self._fill(filled)
        for element, node in look.elements:  # What a library object has gained by now may be state from here on.
            if not look.found.filled or any(name.startswith(element.name + element.at) for name in settled):
                element.node = node
        return bool(look.found.filled)

    def _look(self) -> _Look:
        walk, look = self._walk, _Look(Differences(self._walk))
        for identity, fill in {**walk.fills, **self._filled}.items():
            if identity not in walk.refused:
                now = loaded_once.value_node(fill.slot.get(), walk, self._ignore)
                look.found.add(fill.node, now, self._names.get(identity) or loaded_once.name_of(fill.slot, walk))
                look.fills.append((fill, now))
        self._getters.compare(look.found)
        graph = walk.detached()
        hasher = Hasher(graph)
        for name, element, slot in list(self._watched()):
            value = graph.seen_as(slot, slot.get()) if slot else element and element.subject
            now = hasher.node(name, value, lenient=True)
            look.found.add((element and element.node) or EMPTY[Absent], now, name, slot)
            if element:
                look.elements.append((element, now))
        return look

    def _watched(self) -> Iterator[tuple[str, Element | None, Slot | None]]:
        """Each value, and each attribute that a function or class has gained."""
        for element in self._walk.elements.values():
            if element.node:
                yield element.name + element.at, element, element.slot
        for element, known in self._members:
            for name in vars(element.subject).keys() - known:
                if not members.is_dunder(name) and not self._walk.ignored.matches(f"{element.name}.{name}"):
                    yield f"{element.name}.{name}", None, Slot(element.subject, name)

    def _fill(self, filled: Filled) -> None:
        slot, value = filled.slot, filled.slot.get()
        earlier = self._filled.get(slot.identity)
        if loaded_once.is_overwritten(slot, self._walk) or (earlier and earlier.value is not value):
            self._state.append(filled.name)
        elif not earlier:
            node = loaded_once.value_node(value, self._walk, self._ignore)
            required, settings = loaded_once.settings_of(slot, self._walk, self._walk.hasher)
            FILLS[slot.identity] = self._filled[slot.identity] = Fill(
                slot, filled.empty, value, node, settings, required
            )
            self._names[slot.identity] = filled.name
