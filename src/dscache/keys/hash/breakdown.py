"""Takes containers and objects apart for hashing, into a head and labelled children that are hashed in turn."""

from __future__ import annotations

import copyreg
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from enum import Enum
from functools import cached_property
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import xxhash

from dscache.code import origin
from dscache.keys.hash import plain_data
from dscache.keys.hash.plain_data import ATOMS

_NAMED_ENTRIES = 64  # A dict up to this size has a label for each entry. Part of stored keys.
_SHORT_LIST = 8  # Listing so few items takes less memory than a generator that waits.
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__getattr__")


class Kind(Enum):
    """The sort of a hashed value, which decides what a change inside it means while a step runs."""

    EMPTY = "a value may be filled in once"
    PLAIN = "state, unless a library object holds it"
    FIRM = "state wherever it is"
    USER = "state, but for attributes that are filled in once"
    LIBRARY = "its own bookkeeping"


class Breakdown(NamedTuple):
    """One value taken apart: a `head` that describes it, and the children that it is made of."""

    head: str | bytes
    children: Iterable[tuple[str, Any]] = ()  # Labelled ".name", "['key']", or "" where no name would help.
    kind: Kind = Kind.FIRM
    lenient: bool = False  # Whether a child that cannot be hashed counts by its type alone.
    unordered: bool = False
    digests: Sequence[bytes] = ()  # Those of a set's further items, which were hashed in bulk.


def streamed(head: str, blocks: Iterable[Any], kind: Kind = Kind.FIRM) -> Breakdown:
    """The breakdown of large data, whose blocks are hashed one at a time into its head."""
    hasher = xxhash.xxh3_128()
    for block in blocks:
        hasher.update(block)
    return Breakdown(f"{head}:{hasher.hexdigest()}", kind=kind)


def opaque(value: Any) -> Breakdown:
    """The breakdown of a value that cannot be hashed, and counts only by its type."""
    return Breakdown(f"opaque {type(value).__qualname__}", kind=Kind.PLAIN)


def container(value: Any, root: bytes | None) -> Breakdown:
    """Take apart a list, tuple, dict or set.

    `root` is the project's folder. Strings that contain it are hashed one by one, so that they count relative to it.
    """
    head = f"{type(value).__name__}:{len(value)}"
    if isinstance(value, set | frozenset):
        return _set(head, value, root)
    if not isinstance(value, dict):
        items = _slices(value, root, indexed=True)
        return Breakdown(head, list(items) if 0 < len(value) <= _SHORT_LIST else items, Kind.PLAIN)
    if len(value) <= _NAMED_ENTRIES and all(type(key) is str for key in value):
        return Breakdown(head, [(f"[{key!a}]", item) for key, item in value.items()], Kind.PLAIN)
    halves = (
        Breakdown("keys", _slices(value, root), Kind.PLAIN),
        Breakdown("values", _slices(value.values(), root), Kind.PLAIN),
    )
    return Breakdown(head, [("", half) for half in halves], Kind.PLAIN)


def _set(head: str, value: set[Any] | frozenset[Any], root: bytes | None) -> Breakdown:
    types = set(map(type, value))
    if types in ({str}, {int}, {bytes}):
        return Breakdown(head, _slices(sorted(value), root))
    digests, others = [], []
    for part in plain_data.in_slices(value):
        if found := plain_data.tuple_digests(part, root):
            digests += found
        else:
            others += part
    if not types <= ATOMS:
        others.sort(key=_rough)
    return Breakdown(head, (("", item) for item in others), unordered=True, digests=digests)


def _slices(items: Iterable[Any], root: bytes | None, indexed: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield a container's children: a slice of plain data as one child, and anything else item by item."""
    for number, part in enumerate(plain_data.in_slices(items)):
        if data := plain_data.plain_bytes(part, root):
            yield "", streamed("plain", [data], Kind.PLAIN)
        else:
            numbered = enumerate(part, number * plain_data.SLICE_ITEMS)
            yield from ((f"[{index}]" if indexed else "", item) for index, item in numbered)


def _rough(item: Any) -> str:
    """A sort key for a set's items that does not depend on addresses, so that each process meets them in one order."""
    if code := getattr(item, "__code__", None):
        return f"{code.co_name}:{code.co_firstlineno:09}:{code.co_code.hex()}"
    state = item if type(item) is tuple else (item, *getattr(item, "__dict__", {}).values())
    return ascii([type(item).__name__, *(value for value in state if type(value) in ATOMS)])


def attributes(value: Any) -> dict[str, Any]:
    """The values in an instance's `__dict__` and `__slots__`, by name."""
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def cached_properties(cls: type) -> frozenset[str]:
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return frozenset(name for name, member in members.items() if cached_property in type(member).__mro__)


def reduced(value: Any) -> tuple[dict[str, Any], list[Any]]:
    """Take an object apart as pickle does. Returns its named attributes, and whatever else it is made from."""
    cls: Any = type(value)
    if hasattr(cls, "__getattr__") and all(it in (object, dict) or origin.is_user_class(it) for it in cls.__mro__):
        return attributes(value), native_content(value)  # Python 3.10 would ask that hook for `__getstate__`.
    if cls.__module__ == "torch.nn.utils.parametrize":  # A layer with weight norm, say, refuses to be pickled.
        return attributes(value), []
    with warnings.catch_warnings(record=True) if cls.__module__ == "itertools" else nullcontext():  # Deprecated.
        recipe = copyreg.dispatch_table[cls](value) if cls in copyreg.dispatch_table else cls.__reduce_ex__(value, 4)
    if isinstance(recipe, str):
        home = sys.modules.get(str(getattr(value, "__module__", "")))
        library = home if home and not origin.is_user_module(home) else None
        return {}, [recipe, library, getattr(value, "__dict__", {}).get("__wrapped__")]
    padded: list[Any] = [*recipe, None, None, None]
    maker, arguments, state, items, entries = padded[:5]
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict and type(state[0]) in (dict, type(None)):
        state = {**(state[0] or {}), **state[1]}
    named = type(state) is dict and all(type(name) is str for name in state)
    is_default = getattr(maker, "__name__", "") == "__newobj__" and len(arguments) == 1
    rest = [None if is_default else (maker, arguments), None if named else state]
    rest += [list(items or ()) or None, list(entries or ()) or None]
    return dict(state) if named else {}, rest if any(part is not None for part in rest) else []


def library_kind(cls: Any) -> Kind:
    """The kind for instances of a library's class.

    Containers, iterators, generators and standard objects change only when the user's code changes them, so they have
    no bookkeeping.
    """
    module = origin.module_of(cls)
    if origin.is_standard(module) and cls.__hash__ not in (None, object.__hash__):  # A date, for one.
        return Kind.PLAIN
    is_basic = origin.is_standard(module) or module.startswith("numpy.random")
    is_firm = is_basic or hasattr(cls, "__contains__") or hasattr(cls, "__next__")
    return Kind.FIRM if is_firm else Kind.LIBRARY


def is_library_cache(name: str, value: Any) -> bool:
    """Whether an attribute of a library's object is a cache, or a hash or address that is local to a process."""
    is_local = type(value) is int and name.startswith("_") and name.endswith(("_hash", "_stop_words_id"))
    return is_local or (name.rpartition("_")[2] == "cache" and isinstance(value, dict))


def hides_state(cls: type) -> bool:
    """Whether the user has written a pickle hook for a class, which may leave attributes out."""
    methods = (getattr(cls, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    return any(type(method) is FunctionType and origin.is_user_function(method) for method in methods)


def native_content(value: Any) -> list[Any]:
    """The content that an instance has through a built-in base class, such as the items of a dict."""
    bases: list[Any] = [dict, list, tuple, set, frozenset, str, int, float]
    return [base(value) for base in bases if isinstance(value, base)]


def is_only_its_dict(cls: type) -> bool:
    """Whether pickle would save an instance's `__dict__` and nothing else."""
    bases = cls.__mro__[:-1]
    if cls in copyreg.dispatch_table or not all(map(origin.is_user_class, bases)):
        return False
    return not any(name in vars(base) for base in bases for name in (*_PICKLE_HOOKS, "__slots__", "__getattribute__"))
