"""Applies the rule for values loaded once to the objects in `functools` caches and cached properties.

| An object that | Counts |
|---|---|
| a step loaded, from settings and files that are unchanged | as not loaded yet, with the reads of its loading |
| a call by hand loaded | as not loaded yet. Calls that use it record its digest among their reads |
| the user may have changed | by its content, in the key |

Those stay in their cache. The rest are memos, which are dropped before computing: immutable values, entries for rows,
and outdated objects that nobody has changed.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from dscache.display.report import plural
from dscache.errors import UnhashableError
from dscache.fs.files import digest_json
from dscache.keys.hash import aliases
from dscache.keys.hash.breakdown import Breakdown
from dscache.keys.hash.hasher import Node
from dscache.keys.hash.slots import Identity
from dscache.keys.state import escape_analysis, loaded_once
from dscache.keys.walk.graph import Element, is_importable
from dscache.keys.walk.loaded import IN_GETTERS, NOT_HASHED, Entries, Getter, Loaded, arguments_in, is_immutable
from dscache.keys.walk.walker import Walk, qualified
from dscache.observe import reads
from dscache.observe.reads import Read

_FEW_ENTRIES = 16  # More than this many are a memo, of which only the first are watched.


class Getters:
    """Applies the table above to the getters that one walk reaches.

    `digest` hashes an object as another process would, or raises `UnhashableError`.
    """

    def __init__(self, walk: Walk, digest: Callable[[Any], str]) -> None:
        self._walk, self._digest = walk, digest
        self._getters: dict[Identity, Getter] = {}
        self._memos: set[Identity] = set()
        self._names: Counter[str] = Counter()
        self._functions: dict[int, Element] = {}
        self._digests: dict[str, str] = {}
        self.notes: list[str] = []

    def add_to_key(self) -> None:
        """Add the objects that count by content. Each may lead to more getters, or be a setting of another one."""
        while found := list(self._new()):
            for getter in found:
                self._review(getter)
            for getter in found:
                self._review_loaded(getter)

    def _new(self) -> Iterator[Getter]:
        """Yield the getters that the walk has reached since the last look, unless they are ignored."""
        self._functions = {id(element.subject): element for element in self._walk.sources()}
        caches = (cache for cache in self._walk.found.noted["cache"] if not is_importable(cache))
        for getter in map(Getter, [*caches, *self._walk.found.noted["property"]]):
            if getter.identity in self._getters or (getter.is_property and id(getter.function) not in self._functions):
                continue
            function = getter.function
            name = qualified(getattr(function, "__module__", None), getattr(function, "__qualname__", "cache"))
            if not self._walk.ignored.matches(name if getter.is_property else f"{name}()"):
                self._names[name] += 1
                name = name if self._names[name] == 1 else f"{name}#{self._names[name]}"
                yield self._getters.setdefault(getter.identity, Getter(getter.holder, name))

    def _review(self, getter: Getter) -> None:
        """Decide how each entry counts that is new or has changed since a step last saw the getter."""
        entries, last = _objects(getter), IN_GETTERS.pop(getter.identity, None) or Loaded(getter, {})
        if not entries:
            self._memos.add(getter.identity)
            return
        kept = {key for key, value in last.value.items() if key in entries and entries[key] is value}
        new = entries.keys() - kept
        held = IN_GETTERS[getter.identity] = Loaded(getter, entries, self._node(entries))
        held.counted, held.by_hand = last.counted & kept, last.by_hand & kept
        if kept:
            held.settings, held.reads, held.is_outdated = last.settings, last.reads, last.is_outdated
        if (kept and self._was_changed(last)) or (new and escape_analysis.may_have_changed(getter, self._walk)):
            held.counted, held.by_hand = set(entries), set()
        elif kept and last.is_dropped:
            self._mark_dropped(held)
        elif new and not self._is_memo(held) and all(self._read(getter, key, entries[key]) for key in new):
            held.by_hand |= new
        elif new:
            self._mark_dropped(held)
        self._count(held)

    def _review_loaded(self, getter: Getter) -> None:
        """Drop the entries that steps loaded if their settings or files have changed.

        If the user may have changed those objects, they stay and count by content.
        """
        held = IN_GETTERS.get(getter.identity)
        if held is None or not held.by_steps or getter.identity in self._memos:
            return
        if self._is_memo(held):
            self._mark_dropped(held)
        elif not held.would_load_same(loaded_once.digests_in(self._walk) | self._owner_digest(held)):
            if held.counted or escape_analysis.may_have_changed(getter, self._walk):
                held.counted |= held.by_steps
                held.is_outdated = True
            else:
                self._mark_dropped(held)
        self._count(held)

    def _mark_dropped(self, held: Loaded[Getter]) -> None:
        """Mark a getter to be cleared.

        If one of its entries counts, all stay and count, as a cache is cleared whole.
        """
        if held.counted:
            held.counted, held.by_hand = set(held.value), set()
        else:
            held.is_dropped = True
            self._memos.add(held.place.identity)

    def _was_changed(self, held: Loaded[Getter]) -> bool:
        if held.node is NOT_HASHED:
            return False
        return self._node(held.value).digest != aliases.resolve(held.node.digest, self._walk.found.names)

    def _is_memo(self, held: Loaded[Getter]) -> bool:
        """Whether a getter has many entries, or is called with something made from a row."""
        element = self._functions.get(id(held.place.function))
        if len(held.value) > _FEW_ENTRIES or element is None:
            return len(held.value) > _FEW_ENTRIES or loaded_once.is_given_rows(
                self._variables_holding(held.place), self._walk
            )
        return bool(loaded_once.made_from_rows(self._walk)[element]) and not held.place.is_property

    def _variables_holding(self, getter: Getter) -> set[str]:
        elements = self._walk.found.elements.values()
        return {str(it.slot.key) for it in elements if it.slot and it.subject is getter.holder}

    def _owner_digest(self, held: Loaded[Getter]) -> dict[str, str]:
        """The digest of what a getter was given: a property's object, or a cache's arguments."""
        getter = held.place
        owners = getter.holder.owner if getter.is_property else [getter.arguments(key) for key in held.value]
        return {loaded_once.OWNER: self._walk.node_of(owners).digest.hex()}

    def _node(self, entries: Entries) -> Node:
        values = [("", value) for value in islice(entries.values(), _FEW_ENTRIES)]
        return self._walk.node_of(Breakdown("entries", values))

    def _count(self, held: Loaded[Getter]) -> None:
        """Add a getter's counted entries to the key."""
        if not held.counted:
            return
        getter = held.place
        counted = {key: value for key, value in held.value.items() if key in held.counted}
        by_call = {getter.spelled(key): value for key, value in counted.items()}
        if "" in by_call or len(by_call) > _FEW_ENTRIES:
            listed = [(getter.arguments(key), value) for key, value in counted.items()]
            by_call = {f"{getter.name}({plural(len(listed), 'call')})": listed}
        added = [self._add(call, by_call[call], getter) for call in sorted(by_call)]
        if held.is_outdated:
            fix = "Delete the attribute" if getter.is_property else f"Call {getter.name}.cache_clear()"
            self.notes.append(
                f"What {getter.name} holds was loaded before the latest changes, and the step uses it as it is."
                f" {fix} to load it again."
            )
        if function := self._functions.get(id(getter.function)):
            function.held = digest_json([element.digest for element in added])

    def _add(self, call: str, value: Any, getter: Getter) -> Element:
        module = getattr(getter.function, "__module__", None)
        element = self._walk.add_to_key("value", call, "held by " + call.removeprefix(f"{module}."), value)
        try:
            self._digest(value)
        except UnhashableError as error:
            element.links["in doubt"] = uuid.uuid4().hex
            self.notes.append(
                f"What {call} holds cannot be hashed ({str(error).partition(chr(10))[0]}), so the step always runs."
                f" Say how to key it with hash_funcs=, or pass ignore=[{getter.name!r}] and depends_on=."
            )
        return element

    def _read(self, getter: Getter, key: Any, value: Any) -> Read | None:
        """The read that stands for an entry, or None if its call cannot be stored or its object cannot be hashed."""
        if not (call := getter.spelled(key)):
            return None
        try:
            if call not in self._digests:
                self._digests[call] = self._digest(value)
        except UnhashableError:
            return None
        return Read("loaded", call, self._digests[call])

    def _kept(self) -> list[Loaded[Getter]]:
        """The records of the getters that will not be cleared."""
        return [
            IN_GETTERS[identity] for identity in self._getters if identity in IN_GETTERS and identity not in self._memos
        ]

    def reads(self) -> Iterator[Read]:
        """Yield the reads that calls depend on through objects that were loaded before the step."""
        for held in self._kept():
            yield from held.reads if held.by_steps else ()
            yield from filter(None, (self._read(held.place, key, held.value[key]) for key in held.by_hand))

    def digest_of(self, call: str) -> str:
        """The digest of the object that a call such as `get_model('small')` gives. Loads it if it is not there yet."""
        getter = next((it for it in self._getters.values() if it.name == call.partition("(")[0]), None)
        if getter is None:
            return reads.MISSING
        if call not in self._digests:
            try:
                if getter.identity in self._memos:
                    self._drop(getter)
                self._digests[call] = self._digest(getter.get(arguments_in(call)))
            except Exception:
                return reads.MISSING
            held, entries = IN_GETTERS.setdefault(getter.identity, Loaded(getter, {})), _objects(getter)
            held.by_hand |= entries.keys() - held.value.keys()
            held.value, held.node = entries, self._node(entries)
        return self._digests[call]

    def drop_memos(self) -> None:
        for identity in list(self._memos):
            self._drop(self._getters[identity])

    def _drop(self, getter: Getter) -> None:
        getter.clear()
        IN_GETTERS.pop(getter.identity, None)
        self._memos.discard(getter.identity)

    def then_and_now(self) -> Iterator[tuple[Node, Node, str]]:
        """Yield the last hash, the present hash and the name of each getter's objects."""
        for held in self._kept():
            if held.node is not NOT_HASHED:
                name = held.place.name if held.place.is_property else f"{held.place.name}()"
                yield held.node, self._node(held.value), name

    def remember(self, seen: Sequence[Read]) -> None:
        """Record each getter's new entries as loaded by this step, from the reads in `seen`."""
        for identity, getter in self._getters.items():
            if identity in self._memos or not (entries := _objects(getter)):
                continue
            held = IN_GETTERS.setdefault(identity, Loaded(getter, {}))
            is_new = any(held.value.get(key, held) is not value for key, value in entries.items())
            if is_new:
                held.value, held.node = entries, self._node(entries)
                held.counted, held.by_hand = held.counted & entries.keys(), held.by_hand & entries.keys()
                loaders = list(filter(None, [self._functions.get(id(getter.function))]))
                owner = self._owner_digest(held) if len(entries) <= _FEW_ENTRIES else {}
                held.settings = loaded_once.reached_from(loaders, self._walk) | owner
                held.add_reads(seen)


def _objects(getter: Getter) -> Entries:
    """A getter's entries, or none if it is a cache of immutable values only."""
    entries = getter.entries()
    return entries if getter.is_property or not all(map(is_immutable, entries.values())) else {}
