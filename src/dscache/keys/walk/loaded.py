"""Records the values that were loaded into empty slots or by cached getters, and reads a getter's entries."""

from __future__ import annotations

import ast
import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import Any, Generic, TypeVar

from dscache.code import origin
from dscache.display.secrets import redact
from dscache.keys.hash.breakdown import Kind
from dscache.keys.hash.hasher import Node
from dscache.keys.hash.plain_data import ATOMS
from dscache.keys.hash.slots import Absent, Identity, Slot
from dscache.observe.reads import WRITTEN, Read, holds

Entries = dict[Any, Any]  # By the key that the cache made from the arguments.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_OWN_REFERENTS = 6  # What a cache refers to after its entries: its dict, function, marker and types.
_IMMUTABLE_MODULES = ("datetime", "decimal", "fractions", "re", "uuid", "zoneinfo")


@dataclass(frozen=True)
class Getter:
    """A `functools` cache or a cached property. `holder` is the cache, or the property's slot on one object."""

    holder: Any
    name: str = ""

    @property
    def is_property(self) -> bool:
        return type(self.holder) is Slot

    @property
    def identity(self) -> Identity:
        return self.holder.identity if self.is_property else (id(self.holder), None)

    @property
    def function(self) -> Any:
        return getattr(type(self.holder.owner), self.holder.key).func if self.is_property else self.holder.__wrapped__

    def entries(self) -> Entries:
        """What the getter holds now."""
        if not self.is_property:
            return _cache_entries(self.holder)
        own = vars(self.holder.owner)
        return {(): own[self.holder.key]} if self.holder.key in own else {}

    def clear(self) -> None:
        if self.is_property:
            self.holder.set(Absent)
        else:
            self.holder.cache_clear()

    def get(self, arguments: Arguments) -> Any:
        if self.is_property:
            return getattr(self.holder.owner, self.holder.key)
        return self.holder(*arguments[0], **arguments[1])

    def arguments(self, key: Any) -> Arguments:
        """The positional and keyword arguments of the call that made the entry with this key.

        A cache's key lists the arguments, then a marker and the keywords with their values, then perhaps the types.
        """
        if type(key) is not tuple:
            return (key,), {}
        marker = next((at for at, part in enumerate(key) if type(part) is object), None)
        if not self.is_property and self.holder.cache_parameters()["typed"]:
            types = len(key) // 2 if marker is None else marker + (len(key) - 2 * marker - 1) // 3
            key = key[: len(key) - types]
        if marker is None:
            return key, {}
        return key[:marker], dict(zip(key[marker + 1 :: 2], key[marker + 2 :: 2]))

    def spelled(self, key: Any) -> str:
        """The call that gives an entry, as text such as `get_model('small')`.

        Empty if it is unsafe or too long to store.
        """
        positional, keywords = self.arguments(key)
        if not all(type(it) in (str, int, bool, type(None)) for it in (*positional, *keywords.values())):
            return ""
        listed = ", ".join([*map(repr, positional), *(f"{name}={it!r}" for name, it in keywords.items())])
        if self.is_property:
            return self.name
        return f"{self.name}({listed})" if redact(listed) == listed and len(listed) < 200 else ""


Place = TypeVar("Place", Slot, Getter)
NOT_HASHED = Node(b"", Kind.EMPTY)


@dataclass
class Loaded(Generic[Place]):
    """A value that was loaded into an empty slot or by a getter, and what it was loaded from.

    While loading it again would give the same, a key counts the place as still empty.
    """

    place: Place
    value: Any  # For a getter, its `Entries`.
    node: Node = NOT_HASHED  # The hash of the value when it was last checked.
    loaders: set[str] = field(default_factory=set)  # Ids of the elements whose code loaded it.
    settings: dict[str, str] = field(default_factory=dict)  # Digests of all that this code reached, by element id.
    reads: list[Read] = field(default_factory=list)  # What the step had read by then.
    is_outdated: bool = False  # Whether loading it again may give something else.
    empty: Any = Absent  # What a slot held before: None, Absent, or False for a flag.
    # The keys of a getter's entries that no step has loaded:
    counted: set[Any] = field(default_factory=set)  # Those that the user may have changed. They are in the key.
    by_hand: set[Any] = field(default_factory=set)  # Those that a call by hand loaded. They are checked as reads.
    is_dropped: bool = False  # Whether the next step that computes will clear the getter.

    @property
    def by_steps(self) -> set[Any]:
        """The keys of a getter's entries that a step has loaded."""
        return set(self.value) - self.counted - self.by_hand

    def would_load_same(self, digests: Mapping[str, str]) -> bool:
        """Whether its loaders, settings and reads are unchanged. `digests` are those of today's elements."""
        is_same = all(digests.get(name, digest) == digest for name, digest in self.settings.items())
        return is_same and self.loaders <= digests.keys() and all(map(holds, self.reads))

    def add_reads(self, seen: Iterable[Read]) -> None:
        self.reads = list(dict.fromkeys([*self.reads, *(read for read in seen if read.kind != WRITTEN)]))


IN_SLOTS: dict[Identity, Loaded[Slot]] = {}
IN_GETTERS: dict[Identity, Loaded[Getter]] = {}


def forget_unloaded() -> None:
    """Drop the records of values that the user has replaced or cleared, so that they can be freed."""
    for identity, loaded in list(IN_SLOTS.items()):
        if loaded.place.get() is not loaded.value:
            IN_SLOTS.pop(identity, None)
    for identity, held in list(IN_GETTERS.items()):
        if not held.place.entries():
            IN_GETTERS.pop(identity, None)


@contextmanager
def keeping_records() -> Iterator[None]:
    """A block whose walks leave these records as they are, since they are of no step that will run."""
    getters, outdated = dict(IN_GETTERS), [(loaded, loaded.is_outdated) for loaded in IN_SLOTS.values()]
    try:
        yield
    finally:
        IN_GETTERS.clear()
        IN_GETTERS.update(getters)
        for loaded, is_outdated in outdated:
            loaded.is_outdated = is_outdated


def arguments_in(spelled: str) -> Arguments:
    """The arguments of a call that `Getter.spelled` has written out."""
    call = ast.parse(f"f({spelled.partition('(')[2] or ')'}", mode="eval").body
    assert isinstance(call, ast.Call)
    return tuple(map(ast.literal_eval, call.args)), {str(it.arg): ast.literal_eval(it.value) for it in call.keywords}


def _cache_entries(cache: Any) -> Entries:
    """Read a cache's entries through the garbage collector, as `functools` has no public way.

    A bounded cache reports each key with its value, and its dict holds only links.
    """
    referents = gc.get_referents(cache)
    table = next(it for it in referents[-_OWN_REFERENTS:] if type(it) is dict and it is not vars(cache))
    if cache.cache_parameters()["maxsize"] is None or not table:
        return dict(table)
    links = referents[:-_OWN_REFERENTS]
    if links[0] is type(cache):
        del links[0]
    size = len(links) // len(table)
    return dict(zip(links[::size], links[1::size]))


def is_immutable(value: Any) -> bool:
    cls = type(value)
    if cls in ATOMS or isinstance(value, Enum | PurePath | range | type):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    module = origin.module_of(cls)
    return module in _IMMUTABLE_MODULES or (module == "numpy" and cls.__hash__ is not None)
