"""The deep hash of a value. It loops instead of recursing, so depth is no limit."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

import xxhash

from dscache.code import origin
from dscache.code.bytecode import references
from dscache.errors import BadType
from dscache.keys import adapters, breakdown
from dscache.keys.breakdown import ATOMS, Breakdown, Kind
from dscache.keys.slots import Absent, Slot, before_use
from dscache.observe import wrappers

HashFuncs = Mapping[type | str, Callable[[Any], Any]]
REGISTERED: dict[type | str, Callable[[Any], Any]] = {}
_KEPT_DEPTH, _KEPT_WIDTH = 48, 512  # How much of a value's structure is kept, to say later where it changed.
_OPEN = sys.maxsize


def register_hasher(cls: type | str, fn: Callable[[Any], Any]) -> None:
    """Key every instance of `cls` by `fn(instance)`, from now on. `cls` may be a dotted name, which imports nothing.

    >>> dscache.register_hasher("sqlalchemy.engine.base.Engine", lambda engine: str(engine.url))
    """
    check_hashers({cls: fn})
    REGISTERED[cls] = fn


def check_hashers(hashers: HashFuncs) -> None:
    if not isinstance(hashers, Mapping):
        raise BadType(f"hash_funcs must be a dict such as {{Client: lambda client: client.url}}, not {hashers!r}.")
    for cls, fn in hashers.items():
        if not isinstance(cls, type | str) or not callable(fn):
            raise BadType(f"A hasher needs a class or its dotted name, and a function. Got {cls!r} and {fn!r}.")


class Node(NamedTuple):
    digest: bytes
    kind: Kind
    head: str | bytes = ""
    children: dict[str, Node] | None = None
    value: Any = None  # Only where it has slots that may be filled.

    def slot(self, label: str) -> Slot | None:
        return None if self.value is None else _slot(self.value, label)


def _slot(owner: Any, label: str) -> Slot | None:
    if type(owner) is dict:
        return Slot(owner, ast.literal_eval(label[1:-1])) if label.startswith("['") else None
    return Slot(owner, label[1:]) if label.startswith(".") else None


EMPTY = {None: Node(b"None", Kind.EMPTY), Absent: Node(b"Absent", Kind.EMPTY)}


class Opaque(Exception):
    """Something cannot be hashed. The arguments are its path, the object and the reason."""


class Context(Protocol):
    """What the hash of a value needs from the walk over code."""

    root: str | None
    hash_funcs: HashFuncs
    filled_owners: set[int]
    names: set[str]

    def code(self, value: Any, held: bool) -> str | Breakdown: ...
    def skips(self, owner: Any, label: str, path: Callable[[], str]) -> bool: ...
    def seen_as(self, slot: Slot, value: Any) -> Any: ...
    def note(self, what: str, value: Any) -> None: ...


@dataclass(slots=True)
class _Frame:
    label: str
    value: Any
    broken: Breakdown
    order: int
    lenient: bool
    pending: Iterator[tuple[str, Any]]
    hasher: Any
    children: dict[str, Node] | None
    digests: list[bytes] = field(default_factory=list)
    reaches: int = _OPEN  # The earliest object of an unfinished cycle that this one refers to.


class Hasher:
    """Hashes values. Equal values get equal digests, however they share their parts."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._root = context.root.encode(errors="replace") if context.root else None
        self._done: dict[int, tuple[Any, Node]] = {}  # Holding each object keeps its id from being used again.
        self._cyclic: dict[int, tuple[Any, int, int]] = {}
        self._stack: list[_Frame] = []
        self._plans: dict[type, Callable[[Any], Breakdown]] = {}
        self._count = 0

    def known(self, value: Any) -> Node | None:
        return self._done.get(id(value), (None, None))[1]

    def release(self) -> None:
        """Let go of the copies that were made for hashing."""
        self._done = {key: done for key, done in self._done.items() if done[1].value is not None}
        self._cyclic = {}

    def is_custom(self, value: Any) -> bool:
        return _custom(type(value), self._context.hash_funcs) is not None

    def node(self, name: str, value: Any, lenient: bool = False) -> Node:
        stack = self._stack = []
        self._cyclic = {}
        label, node = name, self._enter(name, value, lenient)
        while stack:
            frame = stack[-1]
            if node is not None:
                self._add(frame, label, node)
            if child := next(frame.pending, None):
                label, node = child[0], self._child(frame, *child)
            else:
                label, node = frame.label, self._leave()
        assert node is not None
        return node

    def _child(self, frame: _Frame, label: str, value: Any) -> Node | None:
        if label and self._context.skips(frame.value, label, lambda: self._path(label)):
            return None
        if id(frame.value) in self._context.filled_owners and (slot := _slot(frame.value, label)):
            value = self._context.seen_as(slot, value)
        return None if value is Absent else self._enter(label, value, frame.lenient)

    def _path(self, label: str) -> str:
        return "".join(frame.label for frame in self._stack) + label

    def _enter(self, label: str, value: Any, lenient: bool) -> Node | None:
        """The node of `value`, or None if it has children and now waits on the stack."""
        if value is None or value is Absent:
            return EMPTY[value]
        if type(value) in ATOMS and type(value) not in self._context.hash_funcs:
            return Node(xxhash.xxh3_128_digest(breakdown.atom(self._portable(value))), Kind.PLAIN)
        # The walk must hear of each place where code is used, so only a class as an instance's type is remembered.
        is_code = type(value) is FunctionType or (bool(label) and issubclass(type(value), type))
        if not is_code and (done := self._done.get(id(value))):
            return done[1]
        if cyclic := self._cyclic.get(id(value)):
            return self._back(*cyclic[1:])
        broken = self._break_down(label, value, lenient)
        hasher = xxhash.xxh3_128(ascii(broken.head).encode())
        if not broken.children:
            node = Node(hasher.digest(), broken.kind, value=value if type(value) is dict else None)
            if type(value) is not Breakdown and not is_code:
                self._done[id(value)] = value, node
            return node
        self._count += 1
        self._cyclic[id(value)] = value, self._count, len(self._stack)
        children: dict[str, Node] | None = {} if len(self._stack) < _KEPT_DEPTH and not broken.unordered else None
        lenient = lenient or broken.lenient
        self._stack.append(_Frame(label, value, broken, self._count, lenient, iter(broken.children), hasher, children))
        return None

    def _back(self, order: int, depth: int) -> Node:
        """A link within a cycle. One to an owner goes by levels, which stay the same when a neighbour grows."""
        last, is_owner = self._stack[-1], depth < len(self._stack) and self._stack[depth].order == order
        last.reaches = min(last.reaches, order)
        return Node(
            b"up %d" % (len(self._stack) - depth) if is_owner else b"back %d" % (last.order - order), Kind.PLAIN
        )

    def _add(self, frame: _Frame, label: str, node: Node) -> None:
        if frame.broken.unordered:
            frame.digests.append(node.digest)
        else:
            frame.hasher.update(b"%b\0%b\0" % (label.encode(), node.digest))
        if frame.children is not None:
            frame.children[label or str(len(frame.children))] = node
            if len(frame.children) > _KEPT_WIDTH:
                frame.children = None

    def _leave(self) -> Node:
        frame = self._stack.pop()
        frame.hasher.update(b"\0".join(sorted(frame.digests)))
        digest, kind = frame.hasher.digest(), frame.broken.kind
        owner = frame.value if kind is Kind.USER or type(frame.value) is dict else None
        node = Node(before_use(digest, self._context.names), kind, frame.broken.head, frame.children, owner)
        if frame.reaches < frame.order:  # Its digest means something only inside that cycle.
            self._stack[-1].reaches = min(self._stack[-1].reaches, frame.reaches)
        else:
            self._done[id(frame.value)] = frame.value, node
            del self._cyclic[id(frame.value)]
        return node

    def _portable(self, value: Any) -> Any:
        root = self._context.root
        return origin.portable(value, root) if root and type(value) is str else value

    def _break_down(self, label: str, value: Any, lenient: bool) -> Breakdown:
        value = wrappers.original(value)
        cls = type(value)
        if cls is Breakdown:
            return value  # type: ignore[no-any-return]
        try:
            if cls not in self._plans:
                self._plans[cls] = self._plan(cls)
            return self._plans[cls](value)
        except Exception as error:
            if lenient:
                return breakdown.opaque(value)
            raise Opaque(self._path(label), value, error) from error

    def _plan(self, cls: type) -> Callable[[Any], Breakdown]:
        """How to take instances of `cls` apart."""
        if custom := _custom(cls, self._context.hash_funcs):
            return lambda value: _replaced(value, custom(value))
        if cls in (list, tuple, dict, set, frozenset):
            return lambda value: breakdown.container(self._unfilled(value), self._root)
        if cls is FunctionType or issubclass(cls, type | ModuleType):
            return self._code
        is_users = origin.is_user_class(cls)
        if adapter := adapters.find(cls):
            return lambda value: self._adapted(value, adapter, is_users)
        cached, hides = breakdown.cached_properties(cls), is_users and breakdown.hides_state(cls)
        kind = Kind.USER if is_users else breakdown.library_kind(cls)
        return lambda value: self._instance(value, kind, cached, hides)

    def _unfilled(self, value: Any) -> Any:
        if id(value) not in self._context.filled_owners:
            return value
        return {key: item for key, item in value.items() if self._context.seen_as(Slot(value, key), item) is not Absent}

    def _code(self, value: Any) -> Breakdown:
        held = any(frame.broken.kind is Kind.LIBRARY for frame in self._stack[-_KEPT_DEPTH:])
        found = self._context.code(value, held)
        return Breakdown(found) if isinstance(found, str) else found

    def _adapted(self, value: Any, adapter: adapters.Adapter, is_users: bool) -> Breakdown:
        broken = adapter(value)
        if broken.head in ("cache", "random", "sink"):
            self._context.note(str(broken.head), value)
        if broken.head in ("method", "builtin"):
            self._context.note("name", getattr(value, "__name__", ""))
        if broken.head in (
            "inert",
            "sink",
        ):  # Of the user's subclass of a thread, say, only what the user added counts.
            return (
                Breakdown("subclass", [("", type(value)), *_labelled(_assigned(value))], Kind.USER)
                if is_users
                else broken
            )
        if not is_users:
            self._context.note("library", type(value))
            return broken
        if broken.kind is Kind.LIBRARY:
            return broken._replace(kind=Kind.USER)
        own = {} if isinstance(value, Enum) else breakdown.attributes(value)
        return Breakdown("subclass", [("", type(value)), ("", broken), *_labelled(own)], Kind.USER)

    def _instance(self, value: Any, kind: Kind, cached: frozenset[str], hides: bool) -> Breakdown:
        if kind is Kind.FIRM and adapters.global_generator(value):
            self._context.note("random", value)
            return Breakdown("random", [("", type(value))])
        if hides:  # What the user keeps out of pickles may still decide the result, so it counts where it can.
            state, rest = breakdown.attributes(value), breakdown.native_content(value)
        else:
            state, rest = breakdown.reduced(value)
        if kind is Kind.USER:
            state = {**state.pop("__dict__", {}), **state}
            for name in cached:
                self._context.note("property", Slot(value, name))
        else:
            state = {name: state[name] for name in sorted(state) if not breakdown.is_library_cache(name, state[name])}
        named = _labelled({name: item for name, item in state.items() if name not in cached})
        return Breakdown("instance", [("", type(value)), *(("", part) for part in rest), *named], kind, hides)


def _labelled(state: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f".{name}", value) for name, value in state.items()]


def _assigned(value: Any) -> dict[str, Any]:
    methods = (it for cls in type(value).__mro__ if origin.is_user_class(cls) for it in vars(cls).values())
    names = {name for it in methods if type(it) is FunctionType for name in references(it.__code__).stored}
    return {name: item for name, item in breakdown.attributes(value).items() if name in names}


def _custom(cls: type, hash_funcs: HashFuncs) -> Callable[[Any], Any] | None:
    for base in cls.__mro__ if hash_funcs else ():
        dotted = f"{base.__module__}.{base.__qualname__}"
        for key, function in hash_funcs.items():
            if key is base or key == dotted or (isinstance(key, str) and _exported(key) is base):
                return function
    return None


def _exported(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _replaced(value: Any, stand_in: Any) -> Breakdown:
    if type(stand_in) is type(value):
        if type(value) not in ATOMS:
            raise TypeError("its hasher returned another object of the same type")
        return Breakdown(breakdown.atom(stand_in))
    return Breakdown("custom", [("", type(value)), ("", stand_in)])
