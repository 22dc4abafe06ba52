"""The objects that `functools` caches and cached properties hold belong to the user.

| An object that... | Stays | Counts |
|---|---|---|
| a step loaded, under settings and files that still hold | yes | as not loaded yet, with what the loading read |
| a trial call loaded | yes | as not loaded yet. Calls that use it record its digest among their reads |
| the user may have changed | yes | by content, in the key |

The rest are memos, which are dropped before computing: immutable values, entries for rows, and outdated objects that
nobody has changed.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from dscache.display.report import plural
from dscache.errors import UnhashableError
from dscache.fs.files import digest_json
from dscache.keys import revisions
from dscache.keys.hash.breakdown import Breakdown
from dscache.keys.hash.hasher import Node
from dscache.keys.hash.slots import before_use
from dscache.keys.state import escape_analysis, loaded_once
from dscache.keys.state.rules import Differences
from dscache.keys.walk.graph import Element, is_importable
from dscache.keys.walk.loaded import Entries, Getter, arguments_in, is_immutable
from dscache.keys.walk.walker import Walk, qualified
from dscache.observe import reads
from dscache.observe.reads import Read

_FEW_ENTRIES = 16  # More than this many are a memo, of which only the first are watched.


@dataclass
class Held:
    """What this process knows of a getter's entries. Those in neither set were loaded by a step."""

    getter: Getter
    entries: Entries
    node: Node | None = None  # The first entries, when last seen.
    counted: set[Any] = field(default_factory=set)
    tried: set[Any] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    is_let_go: bool = False  # To be dropped by the next step that computes.
    is_outdated: bool = False

    @property
    def by_steps(self) -> set[Any]:
        return self.entries.keys() - self.counted - self.tried


HELD: dict[tuple[int, Any], Held] = {}


class Getters:
    """The getters that a walk reaches. `digest` hashes an object as another process would, or raises."""

    def __init__(self, walk: Walk, ignore: Sequence[str], digest: Callable[[Any], str]) -> None:
        self._walk, self._ignore, self._digest = walk, ignore, digest
        self._getters: dict[tuple[int, Any], Getter] = {}
        self._memos: set[tuple[int, Any]] = set()
        self._names: Counter[str] = Counter()
        self._functions: dict[int, Element] = {}
        self._digests: dict[str, str] = {}
        self.notes: list[str] = []

    def add_to_key(self) -> None:
        """An object that counts may lead to more getters, and may be a setting of another one."""
        while found := list(self._new()):
            for getter in found:
                self._review(getter)
            for getter in found:
                self._review_loaded(getter)

    def _new(self) -> Iterator[Getter]:
        self._functions = {id(element.subject): element for element in loaded_once.sources_in(self._walk)}
        caches = (cache for cache in self._walk.noted["cache"] if not is_importable(cache))
        for getter in map(Getter, [*caches, *self._walk.noted["property"]]):
            if getter.identity in self._getters or (getter.is_property and id(getter.function) not in self._functions):
                continue
            function = getter.function
            name = qualified(getattr(function, "__module__", None), getattr(function, "__qualname__", "cache"))
            if not self._walk.ignored.matches(name if getter.is_property else f"{name}()"):
                self._names[name] += 1
                name = name if self._names[name] == 1 else f"{name}#{self._names[name]}"
                yield self._getters.setdefault(getter.identity, Getter(getter.place, name))

    def _review(self, getter: Getter) -> None:
        """Sort out the entries that have changed or come since a step last saw them."""
        entries, last = _objects(getter), HELD.pop(getter.identity, None) or Held(getter, {})
        if not entries:
            self._memos.add(getter.identity)
            return
        kept = {key for key, value in last.entries.items() if key in entries and entries[key] is value}
        new = entries.keys() - kept
        held = HELD[getter.identity] = Held(
            getter, entries, self._node(entries), last.counted & kept, last.tried & kept
        )
        if kept:
            held.settings, held.reads, held.is_outdated = last.settings, last.reads, last.is_outdated
        if (kept and self._was_changed(last)) or (new and escape_analysis.may_have_changed(getter, self._walk)):
            held.counted, held.tried = set(entries), set()
        elif kept and last.is_let_go:
            self._let_go(held)
        elif new and not self._is_memo(held) and all(self._read(getter, key, entries[key]) for key in new):
            held.tried |= new
        elif new:
            self._let_go(held)
        self._count(held)

    def _review_loaded(self, getter: Getter) -> None:
        """Those that steps loaded stand for nothing only while loading them again would give the same."""
        held = HELD.get(getter.identity)
        if held is None or not held.by_steps or getter.identity in self._memos:
            return
        if self._is_memo(held):
            self._let_go(held)
        elif not self._still_stands(held):
            if held.counted or escape_analysis.may_have_changed(getter, self._walk):
                held.counted |= held.by_steps
                held.is_outdated = True
            else:
                self._let_go(held)
        self._count(held)

    def _let_go(self, held: Held) -> None:
        """A cache can only be emptied whole, so beside an entry that counts the others must count too."""
        if held.counted:
            held.counted, held.tried = set(held.entries), set()
        else:
            held.is_let_go = True
            self._memos.add(held.getter.identity)

    def _was_changed(self, held: Held) -> bool:
        if held.node is None:
            return False
        return self._node(held.entries).digest != before_use(held.node.digest, self._walk.names)

    def _is_memo(self, held: Held) -> bool:
        element = self._functions.get(id(held.getter.function))
        if len(held.entries) > _FEW_ENTRIES or element is None:
            return len(held.entries) > _FEW_ENTRIES or loaded_once.is_given_rows(self._aliases(held.getter), self._walk)
        return bool(loaded_once.made_from_rows(self._walk)[element]) and not held.getter.is_property

    def _aliases(self, getter: Getter) -> set[str]:
        return {str(it.slot.key) for it in self._walk.elements.values() if it.slot and it.subject is getter.place}

    def _still_stands(self, held: Held) -> bool:
        now = loaded_once.digests_in(self._walk) | self._owner_digest(held)
        is_same = all(now.get(name, digest) == digest for name, digest in held.settings.items())
        return is_same and all(map(reads.holds, held.reads))

    def _owner_digest(self, held: Held) -> dict[str, str]:
        getter = held.getter
        owners = getter.place.owner if getter.is_property else [getter.arguments(key) for key in held.entries]
        return {loaded_once.OWNER: loaded_once.value_node(owners, self._walk, self._ignore).digest.hex()}

    def _node(self, entries: Entries) -> Node:
        values = [("", value) for value in islice(entries.values(), _FEW_ENTRIES)]
        return loaded_once.value_node(Breakdown("entries", values), self._walk, self._ignore)

    def _count(self, held: Held) -> None:
        if not held.counted:
            return
        getter = held.getter
        counted = {key: value for key, value in held.entries.items() if key in held.counted}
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
        element = self._walk.extend(
            "value", call, "held by " + call.removeprefix(f"{module}."), value, revisions.GETTER
        )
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
        if not (call := getter.spelled(key)):
            return None
        try:
            if call not in self._digests:
                self._digests[call] = self._digest(value)
        except UnhashableError:
            return None
        return Read("loaded", call, self._digests[call])

    def _standing(self) -> list[Held]:
        return [HELD[identity] for identity in self._getters if identity in HELD and identity not in self._memos]

    def reads(self) -> Iterator[Read]:
        """What calls rely on without reading it again."""
        for held in self._standing():
            yield from held.reads if held.by_steps else ()
            yield from filter(None, (self._read(held.getter, key, held.entries[key]) for key in held.tried))

    def digest_of(self, call: str) -> str:
        """That of the object which a stored call used. If it is not loaded yet, this loads it as the function would."""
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
            held, entries = HELD.setdefault(getter.identity, Held(getter, {})), _objects(getter)
            held.tried |= entries.keys() - held.entries.keys()
            held.entries, held.node = entries, self._node(entries)
        return self._digests[call]

    def drop_memos(self) -> None:
        for identity in list(self._memos):
            self._drop(self._getters[identity])

    def _drop(self, getter: Getter) -> None:
        getter.clear()
        HELD.pop(getter.identity, None)
        self._memos.discard(getter.identity)

    def compare(self, found: Differences) -> None:
        for held in self._standing():
            if held.node:
                name = held.getter.name if held.getter.is_property else f"{held.getter.name}()"
                found.add(held.node, self._node(held.entries), name)

    def remember(self, seen: Sequence[Read]) -> None:
        """Take the entries that have come since as loaded by this step."""
        for identity, getter in self._getters.items():
            if identity in self._memos or not (entries := _objects(getter)):
                continue
            held = HELD.setdefault(identity, Held(getter, {}))
            is_new = any(held.entries.get(key, held) is not value for key, value in entries.items())
            if is_new:
                held.entries, held.node = entries, self._node(entries)
                held.counted, held.tried = held.counted & entries.keys(), held.tried & entries.keys()
                loaders = list(filter(None, [self._functions.get(id(getter.function))]))
                owner = self._owner_digest(held) if len(entries) <= _FEW_ENTRIES else {}
                held.settings = loaded_once.reached_from(loaders, self._walk) | owner
                held.reads = list(dict.fromkeys([*held.reads, *(read for read in seen if read.kind != "written")]))


def _objects(getter: Getter) -> Entries:
    """A getter's entries, unless they are all immutable values in a cache."""
    entries = getter.entries()
    return entries if getter.is_property or not all(map(is_immutable, entries.values())) else {}


def forget_cleared() -> None:
    """So as not to keep alive what the user has let go."""
    for identity, held in list(HELD.items()):
        if not held.getter.entries():
            HELD.pop(identity, None)
