"""Checks a running function for state: hashes what it captured again, and acts on the cause of each change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dscache.keys.hash import aliases
from dscache.keys.hash.hasher import EMPTY, Node
from dscache.keys.hash.slots import Absent, Identity, Slot
from dscache.keys.state import bookkeeping, loaded_once
from dscache.keys.state.differences import ChangedPart, Comparison
from dscache.keys.state.getters import Getters
from dscache.keys.state.rules import Cause, classify
from dscache.keys.walk import members
from dscache.keys.walk.graph import Element
from dscache.keys.walk.loaded import IN_SLOTS, Loaded
from dscache.keys.walk.walker import Walk
from dscache.observe.reads import Read


@dataclass
class _Rehashed:
    """The new hash of each element and loaded value, and how they differ from the old ones."""

    comparison: Comparison
    elements: list[tuple[Element, Node]] = field(default_factory=list)
    loaded: list[tuple[Loaded[Slot], Node]] = field(default_factory=list)


class Watcher:
    """Watches the values that one walk has reached, while their step runs."""

    def __init__(self, walk: Walk, getters: Getters) -> None:
        self._walk, self._getters = walk, getters
        self.set_up: set[str] = set()  # The names of what the function has set up. A second change there is state.
        self._members = [(element, set(vars(element.subject))) for element in walk.found.code_elements]
        self._loaded: dict[Identity, Loaded[Slot]] = {}  # By this step.
        self._names: dict[Identity, str] = {}  # Of those.
        self._state: list[str] = []

    def changed(self, seen: Sequence[Read]) -> list[str]:
        """The names of all state found so far. `seen` are the reads that a newly loaded value may have come from."""
        if self._check():  # The object that holds a newly loaded value may have changed in other ways too.
            self._check()
        for identity, loaded in self._loaded.items():
            loaded.add_reads(seen)
            if self._state:  # What a run with state has loaded may depend on the rows that it saw.
                IN_SLOTS.pop(identity, None)
        self._getters.remember(seen)
        return list(dict.fromkeys(self._state))

    def looks_unchanged(self) -> bool:
        """Whether only bookkeeping has changed since the last check. This records nothing."""
        differences = self._rehash().comparison.differences
        return not self._state and all(bookkeeping.explains(it.old, it.new, it.is_internal) for it in differences)

    def _check(self) -> bool:
        """Record what has changed. Returns whether a value was loaded and no state was found."""
        now = self._rehash()
        differences = now.comparison.differences
        causes = list(classify(differences, self._walk, self.set_up))
        by_cause = {cause: [it for it, its in zip(differences, causes) if its is cause] for cause in Cause}
        set_up = {difference.name for difference in by_cause[Cause.SET_UP]}
        self.set_up |= set_up
        self._state += [difference.name for difference in by_cause[Cause.STATE]]
        for used in now.comparison.used_objects:
            if {Cause.STATE, Cause.SET_UP}.isdisjoint(causes[used.differences]):
                aliases.add(used.digest, used.alias)
        if self._state:
            return False
        for loaded, node in now.loaded:
            loaded.value, loaded.node = loaded.place.get(), node if set_up else node._replace(digest=loaded.node.digest)
        for difference in by_cause[Cause.LOADED_ONCE]:
            self._record_loaded(difference)
        for element, node in now.elements:  # What a library's object has gained by now may be state from here on.
            if not by_cause[Cause.LOADED_ONCE] or any(name.startswith(element.name + element.at) for name in set_up):
                element.node = node
        return bool(by_cause[Cause.LOADED_ONCE])

    def _rehash(self) -> _Rehashed:
        walk, now = self._walk, _Rehashed(Comparison(self._walk.found.names))
        for identity, loaded in {**walk.found.loaded, **self._loaded}.items():
            if identity not in walk.assumed.outdated:
                node = walk.node_of(loaded.place.get())
                name = self._names.get(identity) or loaded_once.name_of(loaded.place, walk)
                now.comparison.add(loaded.node, node, name)
                now.loaded.append((loaded, node))
        for old, node, name in self._getters.then_and_now():
            now.comparison.add(old, node, name)
        graph = walk.detached()
        for name, element, slot in list(self._watched()):
            value = graph.seen_as(slot, slot.get()) if slot else element and element.subject
            node = graph.hasher.node(name, value, lenient=True)
            now.comparison.add((element and element.node) or EMPTY[Absent], node, name, slot)
            if element:
                now.elements.append((element, node))
        return now

    def _watched(self) -> Iterator[tuple[str, Element | None, Slot | None]]:
        """Yield each value in the key, and each attribute that a function or class has gained since."""
        for element in self._walk.found.elements.values():
            if element.node:
                yield element.name + element.at, element, element.slot
        for element, known in self._members:
            for name in vars(element.subject).keys() - known:
                if not members.is_dunder(name) and not self._walk.ignored.matches(f"{element.name}.{name}"):
                    yield f"{element.name}.{name}", None, Slot(element.subject, name)

    def _record_loaded(self, difference: ChangedPart) -> None:
        for slot, empty in loaded_once.filled_slots(difference, self._walk):
            if slot.identity not in self._loaded:
                IN_SLOTS[slot.identity] = self._loaded[slot.identity] = loaded_once.record(slot, empty, self._walk)
                self._names[slot.identity] = difference.name
