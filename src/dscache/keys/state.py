"""Finds what a running function has changed among the things that it captured, and which of that is state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any

from dscache.code import origin
from dscache.code.bytecode import references
from dscache.code.source import SourceCode, source_of
from dscache.keys import members
from dscache.keys.pieces import Graph, Piece
from dscache.keys.shapes import Kind
from dscache.keys.slots import FILLS, Absent, Fill, Slot, before_use, note_drift
from dscache.keys.values import EMPTY, Hasher, Node
from dscache.keys.walk import Walk
from dscache.observe import reads
from dscache.observe.reads import Read

_OWNER = "the object that holds it"


class Watcher:
    """Hashes a walk's values again and compares them with what they were."""

    def __init__(self, walk: Walk, ignore: Sequence[str]) -> None:
        self._walk, self._ignore = walk, ignore
        self._first = walk.hasher
        self._members = [(piece, set(vars(piece.subject))) for piece in walk.code_pieces]
        self._filled: dict[tuple[int, Any], Fill] = {}
        self._names: dict[tuple[int, Any], str] = {}
        self._state: list[str] = []

    def changed(self, seen: Sequence[Read]) -> list[str]:
        known = len(self._filled)
        self._compare_all()
        if len(self._filled) > known and not self._state:  # What holds a new fill has another digest now.
            self._compare_all()
        for identity, fill in self._filled.items():
            fill.reads[:] = dict.fromkeys([*fill.reads, *(read for read in seen if read.kind != "written")])
            if self._state:  # What a stateful run left behind depends on the rows that it saw.
                FILLS.pop(identity, None)
        return list(dict.fromkeys(self._state))

    def _compare_all(self) -> None:
        walk = self._walk
        walk.filled_owners = {owner for owner, _ in list(FILLS)}
        for identity, fill in {**walk.fills, **self._filled}.items():
            if identity not in walk.refused:
                name = self._names.get(identity) or name_of(fill.slot, walk)
                now = value_node(fill.slot.get(), walk, self._ignore)
                self._state += self._differences(fill.node, now, name, name, None, False)
                if not self._state:
                    fill.value, fill.node = fill.slot.get(), now._replace(digest=fill.node.digest)
        hasher, known = Hasher(walk), len(self._filled)
        for name, piece, slot in list(self._watched()):
            old = (piece and piece.node) or EMPTY[Absent]
            value = walk.seen_as(slot, slot.get()) if slot else piece and piece.subject
            new = hasher.node(name, value, lenient=True)
            self._state += self._differences(old, new, name, name, slot, False)
            if piece and not self._state and len(self._filled) == known:
                piece.node = new  # What a library object has gained by now may be state from here on.
        hasher.release()

    def _watched(self) -> Iterator[tuple[str, Piece | None, Slot | None]]:
        """Each value, and each attribute that a function or class has gained."""
        yield from ((piece.name + piece.at, piece, piece.slot) for piece in self._walk.pieces.values() if piece.node)
        for piece, known in self._members:
            for name in vars(piece.subject).keys() - known:
                if not members.is_dunder(name) and not self._walk.ignored.matches(f"{piece.name}.{name}"):
                    yield f"{piece.name}.{name}", None, Slot(piece.subject, name)

    def _differences(self, old: Node, new: Node, path: str, name: str, slot: Slot | None, soft: bool) -> list[str]:
        """The names of the state that differs. `soft` is set inside a library object."""
        if old.digest == new.digest:
            return []
        if old.kind is Kind.EMPTY and slot and not soft and new is not EMPTY[Absent]:
            return self._fill(slot, None if old is EMPTY[None] else Absent, name)
        if type(old.value) is dict and not soft and (added := self._lazy_entries(old, new)):
            return [found for key in added for found in self._fill(Slot(old.value, key), Absent, name)]
        is_loose = soft and (old.kind in (Kind.EMPTY, Kind.PLAIN) or new.kind is Kind.EMPTY)
        if old.children is None or new.children is None or (old.head != new.head and not is_loose):
            return [] if is_loose else [name]
        inside = old.kind is Kind.LIBRARY or is_loose
        if not inside and old.kind is not Kind.USER and list(old.children) != list(new.children):
            return [name]
        found: list[str] = []
        for label in old.children | new.children:
            inner = path if label.isdigit() else path + label
            is_named = old.kind is Kind.USER or old.head == "defaults" or path.endswith(("_kwargs", ".keywords"))
            before, after = (node.get(label, EMPTY[Absent]) for node in (old.children, new.children))
            is_soft = inside and not self._matters(label, after)
            is_new_name = is_named and inner != path
            found += self._differences(before, after, inner, inner if is_new_name else name, old.slot(label), is_soft)
        if old.kind is Kind.LIBRARY and not found and not soft:
            same = {label for label, node in old.children.items() if node.digest == new.children.get(label, new).digest}
            note_drift(new.digest, old.digest, frozenset(label[1:] for label in {*old.children, *new.children} - same))
        return found

    def _lazy_entries(self, old: Node, new: Node) -> list[str]:
        """The keys that a dict has gained, if code spells out each of them behind a test. The rest is compared next."""
        gained = (label for label in new.children or () if label not in (old.children or ()))
        keys = [slot.key for slot in map(old.slot, gained) if slot]
        sources = _sources(self._walk).values() if keys and old.value is new.value else ()
        return keys if all(any((f".{key}", True) in source.effects for source in sources) for key in keys) else []

    def _matters(self, label: str, now: Node) -> bool:
        """In a library object: an attribute that the user's code names, a fitted one, a public array, or the mode."""
        name = label[1:] if label.startswith(".") else "_"
        is_learned = name.endswith("_") or name == "training" or (now.kind is Kind.FIRM and now.children is None)
        return name in self._walk.names or (is_learned and not name.startswith("_"))

    def _fill(self, slot: Slot, empty: Any, name: str) -> list[str]:
        if _is_overwritten(slot, self._walk):
            return [name]
        if slot.identity in self._filled:
            return [] if self._filled[slot.identity].value is slot.get() else [name]
        value = slot.get()
        node = value_node(value, self._walk, self._ignore)
        required, settings = _settings(slot, self._walk, self._first)
        FILLS[slot.identity] = self._filled[slot.identity] = Fill(slot, empty, value, node, settings, required)
        self._names[slot.identity] = name
        return []


def value_node(value: Any, walk: Walk, ignore: Sequence[str]) -> Node:
    graph = Graph(ignore, walk.hash_funcs, walk.root)
    graph.names |= walk.names
    return Hasher(graph).node("", value, lenient=True)


def name_of(slot: Slot, walk: Walk) -> str:
    pieces = (piece for piece in walk.pieces.values() if piece.slot and piece.slot.identity == slot.identity)
    return next((piece.name + piece.at for piece in pieces), str(slot.key))


def _is_overwritten(slot: Slot, walk: Walk) -> bool:
    """Whether code assigns to it without asking first if it is empty, as with the previous row or a running best.

    Or fills it from a row, as with a vocabulary built from the first batch.
    """
    sources = _sources(walk)
    effects = {effect for source in sources.values() for effect in source.effects}
    for piece, source in sources.items():
        is_direct = (f".{slot.key}", False) in source.effects and _assigns(piece, slot) and _takes_arguments(piece)
        if is_direct and (f"{piece.subject.__name__}()", True) not in effects:
            return True
    fed = _made_from_rows(sources, {name for name, _ in effects})
    return any(f".{slot.key}" in names and _assigns(piece, slot) for piece, names in fed.items())


def _sources(walk: Walk) -> dict[Piece, SourceCode]:
    return {piece: source_of(piece.subject.__code__) for piece in walk.code_pieces if piece.kind == "function"}


def _made_from_rows(sources: dict[Piece, SourceCode], called: set[str]) -> dict[Piece, set[str]]:
    """By function. A row is the first argument of the step, and of whatever no reached code calls by name."""
    names = {piece.subject.__code__.co_name: piece.label == "function" for piece in reversed(sources)}
    entries = (name for name, is_step in names.items() if is_step or f"{name}()" not in called)
    arguments = {f"{name}(0)" for name in ("__call__", *filterfalse(members.is_dunder, entries))}
    fed: dict[Piece, set[str]] = {piece: set() for piece in sources}
    while True:
        before = sum(map(len, fed.values()))
        for piece, known in fed.items():
            known |= {made for part, made in sources[piece].flows if part in known or part in arguments}
            arguments |= {name for name in known if name.endswith(")")}
        if sum(map(len, fed.values())) == before:
            return fed


def _settings(slot: Slot, walk: Walk, hasher: Hasher) -> tuple[set[str], dict[str, str]]:
    """The code that filled a slot, and the digests of what it reaches. Given arguments, it may depend on anything."""
    functions = _sources(walk)
    loaders = [piece for piece in functions if _assigns(piece, slot)]
    if not loaders or any(_takes_arguments(piece) or _is_foreign_method(piece, slot) for piece in loaders):
        loaders = [piece for piece in walk.pieces.values() if piece.kind != "option" or piece.name.endswith("_kwargs")]
    reached, names = dict.fromkeys(loaders), set[str]()
    pending = list(loaders)
    for piece in pending:
        names |= references(piece.subject.__code__).names if piece in functions else set()
        methods = [other for other in walk.pieces.values() if other.kind == "class" and other.at[1:] in names]
        pending += [other for other in (*piece.uses, *methods) if other not in reached and _counts(other, names)]
        reached |= dict.fromkeys(pending)
    settings = {piece.id: piece.digest for piece in reached}
    return {piece.id for piece in loaders}, settings | _owner_digest(slot, hasher)


def _counts(piece: Piece, names: set[str]) -> bool:
    """A loader does not depend on the methods of its own class that it never names."""
    return piece.kind != "class" or not piece.at or piece.at[1:] in names or piece.at in (".__bases__", ".__init__")


def _owner_digest(slot: Slot, hasher: Hasher) -> dict[str, str]:
    node = hasher.known(slot.owner)
    return {_OWNER: node.digest.hex()} if node else {}


def _assigns(piece: Piece, slot: Slot) -> bool:
    found = references(piece.subject.__code__)
    is_setup = piece.subject.__name__ in ("__init__", "__post_init__")
    return not is_setup and slot.key in found.stored | found.strings


def _takes_arguments(piece: Piece) -> bool:
    code = piece.subject.__code__
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & 0xC)
    return bool(set(code.co_varnames[:count]) - {"self", "cls"})


def _is_foreign_method(piece: Piece, slot: Slot) -> bool:
    """The object that holds a slot counts among its settings, but another object's `self` is like any argument."""
    code, cls = piece.subject.__code__, type(slot.owner)
    return code.co_varnames[:1] == ("self",) and not (origin.is_user_class(cls) and hasattr(cls, code.co_name))


def outdated_fills(walk: Walk, ignore: Sequence[str]) -> set[tuple[int, Any]]:
    """The filled slots that loading afresh would not fill the same."""
    now = {piece.id: piece.digest for piece in walk.pieces.values()}
    for identity, fill in walk.fills.items():
        current = now | _owner_digest(fill.slot, walk.hasher)
        fill.stands = (
            identity not in walk.refused
            and fill.required <= now.keys()
            and all(current.get(name, digest) == digest for name, digest in fill.settings.items())
            and all(reads.holds(read) for read in fill.reads)
            and value_node(fill.value, walk, ignore).digest == before_use(fill.node.digest, walk.names)
        )
    return {identity for identity, fill in walk.fills.items() if not fill.stands}
