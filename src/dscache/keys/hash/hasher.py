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
from dscache.keys.hash import aliases, breakdown, custom, objects, size
from dscache.keys.hash.breakdown import Breakdown, Kind
from dscache.keys.hash.objects import HashContext
from dscache.keys.hash.plain_data import ATOMS, atom
from dscache.keys.hash.slots import Absent, Slot
from dscache.observe import wrappers

_KEPT_DEPTH, _KEPT_WIDTH = 48, 512  # How much of a value's structure is kept, to say later where it changed.
_KEPT_OBJECTS = 50_000  # Of one value. Later ones are remembered by their digests alone, unless they lie near its top.
_TOP_LEVELS = 3
_BUFFERED_BYTES = 1 << 9  # A frame gets a hasher of its own only past this, as one takes 600 bytes.
_LONG_TEXT = 256  # A longer string is hashed once, however often it is met.
_OPEN = sys.maxsize
_DEPTHS = 1 << 32  # To keep an order and a depth in one number.
_KINDS = list(Kind)
_KIND_BYTES = {kind: bytes([place]) for place, kind in enumerate(_KINDS)}
_IN_BULK = "in bulk"  # The head of a node whose own is forgotten.


class Node(NamedTuple):
    """The hash of a value, with those of its children so that a later change can be located."""

    digest: bytes
    kind: Kind
    head: str | bytes = ""
    children: dict[str, Node] | None = None
    value: Any = None  # The value itself, if a step could load something into it.
    in_cycle: bool = False  # Whether it refers back to an owner. Its digest then means something only inside that.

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
    address: int  # Its `id`, which is slow to ask for again under an audit hook.
    head: str | bytes
    kind: Kind
    order: int
    lenient: bool
    pending: Iterator[tuple[str, Any]]
    text: bytes  # What is still to be hashed.
    children: dict[str, Node] | None
    digests: list[bytes] | None  # Those of the children, if their order does not count.
    is_too_wide: bool  # It or one of its owners has too many children for their nodes to be kept.
    reaches: int = _OPEN  # The earliest object of an unfinished cycle that this one refers to.
    hasher: Any = None

    def add(self, label: str, digest: bytes) -> None:
        self.text += b"%b\0%b\0" % (label.encode(), digest)
        if len(self.text) > _BUFFERED_BYTES:
            self.hasher = self.hasher or xxh3_128()
            self.hasher.update(self.text)
            self.text = b""

    def digest(self) -> bytes:
        text = self.text + b"\0".join(sorted(self.digests)) if self.digests else self.text
        if self.hasher is None:
            return xxh3_128_digest(text)
        self.hasher.update(text)
        return self.hasher.digest()  # type: ignore[no-any-return]


class Hasher:
    """Hashes values. Equal values get equal digests, however they share their parts."""

    def __init__(self, context: HashContext) -> None:
        self._context, self._names, self._is_ignoring = context, context.names, context.is_ignoring
        self._atoms = ATOMS.difference(context.hash_funcs, [type(None)])
        self._done: dict[int, tuple[Any, Node]] = {}  # Holding each object keeps its id from being used again.
        self._bulk: dict[int, bytes] = {}  # The same for most objects of a large value: a digest, and then the kind.
        self._in_bulk: list[Any] = []
        self._texts: dict[int, tuple[Any, bytes]] = {}
        self._cyclic: dict[int, int] = {}  # The objects of unfinished cycles, each with its frame's order and depth.
        self._in_cycles: list[Any] = []
        self._stack: list[_Frame] = []
        self._splitters: dict[type, objects.Splitter] = {}
        self._count = self._first = 0
        self.reused: dict[int, Node] = {}  # The nodes that the last value took over. Their code was not met again.
        self.unlisted: set[type] = set()  # The classes of objects that `hashed` may leave out.

    def known(self, value: Any) -> Node | None:
        """The node of an object that has been hashed already, or None."""
        return self._known_at(id(value))

    def _known_at(self, address: int) -> Node | None:
        if done := self._done.get(address):
            return done[1]
        packed = self._bulk.get(address)
        return Node(packed[:-1], _KINDS[packed[-1]], _IN_BULK) if packed else None

    def hashed(self) -> list[Any]:
        """Every object that has been hashed."""
        return [value for value, _ in self._done.values()] + self._in_bulk

    def classes(self) -> list[type]:
        """The class of every object that has been hashed."""
        return list(self._splitters)

    def release(self) -> None:
        """Forget the hashed objects, except those that a step could load a value into."""
        self._done = {key: done for key, done in self._done.items() if done[1].value is not None}
        self._cyclic, self._texts, self._bulk, self._in_bulk, self._in_cycles = {}, {}, {}, [], []

    def is_custom(self, value: Any) -> bool:
        """Whether the user has given a hasher for this value's class."""
        return custom.hasher_for(type(value), self._context.hash_funcs) is not None

    def node(self, name: str, value: Any, lenient: bool = False) -> Node:
        """Hash a value. With `lenient`, a part that cannot be hashed counts by its type and raises no `Opaque`."""
        stack = self._stack = []
        self._cyclic, self._in_cycles, self.reused, self._first = {}, [], {}, self._count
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
        is_filtered = self._is_ignoring or frame.address in self._context.filled_owners
        is_streaming = frame.children is None and frame.digests is None
        for label, value in frame.pending:
            if label and is_filtered:
                value = self._filtered(frame, label, value)
            if is_streaming and type(value) in self._atoms:  # The bulk of a large value, so it gets no node.
                frame.add(label, self._atom(value))
            elif value is not Absent:
                if (node := self._enter(label, value, frame.lenient)) is None:
                    return False
                self._add(frame, label, node)
        return True

    def _filtered(self, frame: _Frame, label: str, value: Any) -> Any:
        """What a child counts as: `Absent` if it is ignored, and its empty value if a step has loaded it."""
        if self._context.skips(frame.value, label, lambda: self._path(label)):
            return Absent
        if frame.address in self._context.filled_owners and (slot := _slot(frame.value, label)):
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
        address = id(value)
        if not is_code and (done := self._known_at(address)):
            if done.head is not _IN_BULK:
                self.reused[id(done)] = done
            return done
        if cyclic := self._cyclic.get(address):
            return self._back(*divmod(cyclic, _DEPTHS))
        broken = self._break_down(label, value, lenient)
        if broken.children:
            self._push(label, value, address, broken, lenient or broken.lenient)
            return None
        node = Node(
            xxh3_128_digest(ascii(broken.head).encode()), broken.kind, value=value if type(value) is dict else None
        )
        if type(value) is not Breakdown and not is_code:
            self._remember(value, address, node, self._count)
        return node

    def _remember(self, value: Any, address: int, node: Node, order: int) -> None:
        if order - self._first <= _KEPT_OBJECTS or node.children is not None:
            self._done[address] = value, node
        else:
            self._bulk[address] = node.digest + _KIND_BYTES[node.kind]
            self._in_bulk.append(value)
            self.unlisted.add(type(value))

    def _push(self, label: str, value: Any, address: int, broken: Breakdown, lenient: bool) -> None:
        stack = self._stack
        self._count += 1
        if (number := self._count - self._first) == size.COUNTED_FROM and not stack[0].lenient:
            self._refuse_if_too_large(stack[0])
        self._cyclic[address] = self._count * _DEPTHS + len(stack)
        is_too_wide = bool(stack) and stack[-1].is_too_wide
        is_kept = len(stack) < (_KEPT_DEPTH if number <= _KEPT_OBJECTS else _TOP_LEVELS)
        is_kept = is_kept and not broken.unordered and not is_too_wide
        head, children = broken.head, dict[str, Node]() if is_kept else None
        digests, text = list(broken.digests) if broken.unordered else None, ascii(head).encode()
        pending, kind, order = iter(broken.children), broken.kind, self._count
        stack.append(
            _Frame(label, value, address, head, kind, order, lenient, pending, text, children, digests, is_too_wide)
        )

    def _refuse_if_too_large(self, root: _Frame) -> None:
        if size.is_too_large(root.value):
            raise Opaque(root.label, root.value, f"it leads to over {size.MOST_OBJECTS:,} objects, too many to key")

    def _back(self, order: int, depth: int) -> Node:
        """The node for a reference to an object of the same cycle.

        A reference to an owner counts the levels up to it, which stay the same when a neighbour grows.
        """
        last, is_owner = self._stack[-1], depth < len(self._stack) and self._stack[depth].order == order
        last.reaches = min(last.reaches, order)
        digest = b"up %d" % (len(self._stack) - depth) if is_owner else b"back %d" % (last.order - order)
        return Node(digest, Kind.PLAIN, in_cycle=True)

    def _add(self, frame: _Frame, label: str, node: Node) -> None:
        if frame.digests is not None:
            frame.digests.append(node.digest)
            frame.is_too_wide = frame.is_too_wide or len(frame.digests) > _KEPT_WIDTH
        else:
            frame.add(label, node.digest)
        if frame.children is not None:
            frame.children[label or str(len(frame.children))] = node
            if len(frame.children) > _KEPT_WIDTH:
                frame.children, frame.is_too_wide = None, True

    def _leave(self) -> Node:
        """Finish the frame on top of the stack, and return its node."""
        frame = self._stack.pop()
        digest, kind = aliases.resolve(frame.digest(), self._names), frame.kind
        owner = frame.value if kind is Kind.USER or type(frame.value) is dict else None
        node = Node(digest, kind, frame.head, frame.children, owner, frame.reaches < frame.order)
        if node.in_cycle:
            self._stack[-1].reaches = min(self._stack[-1].reaches, frame.reaches)
            self._in_cycles.append(frame.value)
            self.unlisted.add(type(frame.value))
            return node
        del self._cyclic[frame.address]
        self._remember(frame.value, frame.address, node, frame.order)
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
        held = any(frame.kind is Kind.LIBRARY for frame in self._stack[-_KEPT_DEPTH:])
        found = self._context.code(value, held)
        return Breakdown(found) if isinstance(found, str) else found
