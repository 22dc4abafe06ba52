"""Computes the deep hash of a value. It loops instead of recursing, so depth is no limit."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from dscache.code import origin
from dscache.keys.hash import aliases, breakdown, custom, objects
from dscache.keys.hash.breakdown import Breakdown, Kind
from dscache.keys.hash.objects import HashContext
from dscache.keys.hash.plain_data import ATOMS, atom
from dscache.keys.hash.slots import Absent, Slot
from dscache.observe import wrappers

_KEPT_DEPTH, _KEPT_WIDTH = 48, 512  # How much of a value's structure is kept, to say later where it changed.
_LONG_TEXT = 256  # A longer string is hashed once, however often it is met.
_OPEN = sys.maxsize


class Node(NamedTuple):
    """The hash of a value, with those of its children so that a later change can be located."""

    digest: bytes
    kind: Kind
    head: str | bytes = ""
    children: dict[str, Node] | None = None
    value: Any = None  # The value itself, if a step could load something into it.

    def slot(self, label: str) -> Slot | None:
        """The place of the child with this label, if a step could load a value into it."""
        return None if self.value is None else _slot(self.value, label)


def _slot(owner: Any, label: str) -> Slot | None:
    if type(owner) is dict:
        return Slot(owner, ast.literal_eval(label[1:-1])) if label.startswith("['") else None
    return Slot(owner, label[1:]) if label.startswith(".") else None


EMPTY = {None: Node(b"None", Kind.EMPTY), Absent: Node(b"Absent", Kind.EMPTY)}


class Opaque(Exception):
    """Raised when a value cannot be hashed. Its arguments are the path, the object and the reason."""


@dataclass(slots=True)
class _Frame:
    """A value whose children are being hashed."""

    label: str
    value: Any
    broken: Breakdown
    order: int
    lenient: bool
    pending: Iterator[tuple[str, Any]]
    hasher: Any
    children: dict[str, Node] | None
    digests: list[bytes]
    is_too_wide: bool  # It or one of its owners has too many children for their nodes to be kept.
    reaches: int = _OPEN  # The earliest object of an unfinished cycle that this one refers to.


class Hasher:
    """Hashes values. Equal values get equal digests, however they share their parts."""

    def __init__(self, context: HashContext) -> None:
        self._context, self._names = context, context.names
        self._atoms = ATOMS.difference(context.hash_funcs, [type(None)])
        self._done: dict[int, tuple[Any, Node]] = {}  # Holding each object keeps its id from being used again.
        self._texts: dict[int, tuple[Any, bytes]] = {}
        self._cyclic: dict[int, tuple[Any, int, int]] = {}
        self._stack: list[_Frame] = []
        self._splitters: dict[type, objects.Splitter] = {}
        self._count = 0

    def known(self, value: Any) -> Node | None:
        """The node of an object that has been hashed already, or None."""
        return self._done.get(id(value), (None, None))[1]

    def hashed(self) -> list[Any]:
        """Every object that has been hashed."""
        return [value for value, _ in self._done.values()]

    def release(self) -> None:
        """Forget the hashed objects, except those that a step could load a value into."""
        self._done = {key: done for key, done in self._done.items() if done[1].value is not None}
        self._cyclic, self._texts = {}, {}

    def is_custom(self, value: Any) -> bool:
        """Whether the user has given a hasher for this value's class."""
        return custom.hasher_for(type(value), self._context.hash_funcs) is not None

    def node(self, name: str, value: Any, lenient: bool = False) -> Node:
        """Hash a value. With `lenient`, a part that cannot be hashed counts by its type and raises no `Opaque`."""
        stack = self._stack = []
        self._cyclic = {}
        node = self._enter(name, value, lenient)
        while stack:
            frame = stack[-1]
            if self._advance(frame):
                node = self._leave()
                if stack:
                    self._add(stack[-1], frame.label, node)
        assert node is not None
        return node

    def _advance(self, frame: _Frame) -> bool:
        """Hash a frame's children, up to one that needs a frame of its own. Returns whether all are done."""
        context = self._context
        is_filtered = context.is_ignoring or id(frame.value) in context.filled_owners
        is_streaming = frame.children is None and not frame.broken.unordered
        for label, value in frame.pending:
            if label and is_filtered:
                value = self._filtered(frame, label, value)
            if is_streaming and type(value) in self._atoms:  # The bulk of a large value, so it gets no node.
                frame.hasher.update(b"%b\0%b\0" % (label.encode(), self._atom(value)))
            elif value is not Absent:
                if (node := self._enter(label, value, frame.lenient)) is None:
                    return False
                self._add(frame, label, node)
        return True

    def _filtered(self, frame: _Frame, label: str, value: Any) -> Any:
        """What a child counts as: `Absent` if it is ignored, and its empty value if a step has loaded it."""
        if self._context.skips(frame.value, label, lambda: self._path(label)):
            return Absent
        if id(frame.value) in self._context.filled_owners and (slot := _slot(frame.value, label)):
            return self._context.seen_as(slot, value)
        return value

    def _path(self, label: str) -> str:
        return "".join(frame.label for frame in self._stack) + label

    def _atom(self, value: Any) -> bytes:
        if type(value) not in (str, bytes):
            return xxh3_128_digest(atom(value))
        if known := self._texts.get(id(value)):
            return known[1]
        root = self._context.root
        digest = xxh3_128_digest(atom(origin.portable(value, root) if root and type(value) is str else value))
        if len(value) > _LONG_TEXT:
            self._texts[id(value)] = value, digest
        return digest

    def _enter(self, label: str, value: Any, lenient: bool) -> Node | None:
        """Start to hash a value. Returns its node, or None if it has children and now waits on the stack."""
        if value is None or value is Absent:
            return EMPTY[value]
        if type(value) in self._atoms:
            return Node(self._atom(value), Kind.PLAIN)
        # The walk must hear of each place where code is used, so only a class as an instance's type is remembered.
        is_code = type(value) is FunctionType or (bool(label) and issubclass(type(value), type))
        if not is_code and (done := self._done.get(id(value))):
            return done[1]
        if cyclic := self._cyclic.get(id(value)):
            return self._back(*cyclic[1:])
        broken = self._break_down(label, value, lenient)
        hasher = xxh3_128(ascii(broken.head).encode())
        if broken.children:
            self._push(label, value, broken, hasher, lenient or broken.lenient)
            return None
        node = Node(hasher.digest(), broken.kind, value=value if type(value) is dict else None)
        if type(value) is not Breakdown and not is_code:
            self._done[id(value)] = value, node
        return node

    def _push(self, label: str, value: Any, broken: Breakdown, hasher: Any, lenient: bool) -> None:
        stack = self._stack
        self._count += 1
        self._cyclic[id(value)] = value, self._count, len(stack)
        is_too_wide = bool(stack) and stack[-1].is_too_wide
        is_kept = len(stack) < _KEPT_DEPTH and not broken.unordered and not is_too_wide
        children: dict[str, Node] | None = {} if is_kept else None
        pending, digests = iter(broken.children), list(broken.digests)
        stack.append(
            _Frame(label, value, broken, self._count, lenient, pending, hasher, children, digests, is_too_wide)
        )

    def _back(self, order: int, depth: int) -> Node:
        """The node for a reference to an object of the same cycle.

        A reference to an owner counts the levels up to it, which stay the same when a neighbour grows.
        """
        last, is_owner = self._stack[-1], depth < len(self._stack) and self._stack[depth].order == order
        last.reaches = min(last.reaches, order)
        return Node(
            b"up %d" % (len(self._stack) - depth) if is_owner else b"back %d" % (last.order - order), Kind.PLAIN
        )

    def _add(self, frame: _Frame, label: str, node: Node) -> None:
        if frame.broken.unordered:
            frame.digests.append(node.digest)
            frame.is_too_wide = frame.is_too_wide or len(frame.digests) > _KEPT_WIDTH
        else:
            frame.hasher.update(b"%b\0%b\0" % (label.encode(), node.digest))
        if frame.children is not None:
            frame.children[label or str(len(frame.children))] = node
            if len(frame.children) > _KEPT_WIDTH:
                frame.children, frame.is_too_wide = None, True

    def _leave(self) -> Node:
        """Finish the frame on top of the stack, and return its node."""
        frame = self._stack.pop()
        if frame.digests:
            frame.hasher.update(b"\0".join(sorted(frame.digests)))
        digest, kind = aliases.resolve(frame.hasher.digest(), self._names), frame.broken.kind
        owner = frame.value if kind is Kind.USER or type(frame.value) is dict else None
        node = Node(digest, kind, frame.broken.head, frame.children, owner)
        if frame.reaches < frame.order:  # Its digest means something only inside that cycle.
            self._stack[-1].reaches = min(self._stack[-1].reaches, frame.reaches)
            return node
        del self._cyclic[id(frame.value)]
        self._done[id(frame.value)] = frame.value, node
        return node

    def _break_down(self, label: str, value: Any, lenient: bool) -> Breakdown:
        if type(value) is Breakdown:
            return value
        value = wrappers.original(value)
        try:
            return (self._splitters.get(type(value)) or self._splitter(type(value)))(value)
        except Exception as error:
            if lenient:
                return breakdown.opaque(value)
            raise Opaque(self._path(label), value, error) from error

    def _splitter(self, cls: type) -> objects.Splitter:
        is_code = cls is FunctionType or issubclass(cls, type | ModuleType)
        is_custom = custom.hasher_for(cls, self._context.hash_funcs) is not None
        self._splitters[cls] = self._code if is_code and not is_custom else objects.splitter_for(cls, self._context)
        return self._splitters[cls]

    def _code(self, value: Any) -> Breakdown:
        held = any(frame.broken.kind is Kind.LIBRARY for frame in self._stack[-_KEPT_DEPTH:])
        found = self._context.code(value, held)
        return Breakdown(found) if isinstance(found, str) else found
