"""What a `functools` cache or a cached property holds."""

from __future__ import annotations

import ast
import gc
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

from dscache.code import origin
from dscache.code.secrets import redact
from dscache.keys.hash.plain_data import ATOMS
from dscache.keys.hash.slots import Absent, Slot

Entries = dict[Any, Any]  # By the key that the cache made from the arguments.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_OWN_REFERENTS = 6  # What a cache refers to after its entries: its dict, function, marker and types.
_IMMUTABLE_MODULES = ("datetime", "decimal", "fractions", "re", "uuid", "zoneinfo")


@dataclass(frozen=True)
class Getter:
    """`place` is a cache, or the slot of a cached property."""

    place: Any
    name: str = ""

    @property
    def is_property(self) -> bool:
        return type(self.place) is Slot

    @property
    def identity(self) -> tuple[int, Any]:
        return self.place.identity if self.is_property else (id(self.place), None)

    @property
    def function(self) -> Any:
        return getattr(type(self.place.owner), self.place.key).func if self.is_property else self.place.__wrapped__

    def entries(self) -> Entries:
        if not self.is_property:
            return _cache_entries(self.place)
        own = vars(self.place.owner)
        return {(): own[self.place.key]} if self.place.key in own else {}

    def clear(self) -> None:
        if self.is_property:
            self.place.set(Absent)
        else:
            self.place.cache_clear()

    def get(self, arguments: Arguments) -> Any:
        if self.is_property:
            return getattr(self.place.owner, self.place.key)
        return self.place(*arguments[0], **arguments[1])

    def arguments(self, key: Any) -> Arguments:
        """A key lists the arguments, then a marker and the keywords with their values, then perhaps the types."""
        if type(key) is not tuple:
            return (key,), {}
        marker = next((at for at, part in enumerate(key) if type(part) is object), None)
        if not self.is_property and self.place.cache_parameters()["typed"]:
            types = len(key) // 2 if marker is None else marker + (len(key) - 2 * marker - 1) // 3
            key = key[: len(key) - types]
        if marker is None:
            return key, {}
        return key[:marker], dict(zip(key[marker + 1 :: 2], key[marker + 2 :: 2]))

    def spelled(self, key: Any) -> str:
        """The call that gives an entry, such as `get_model('small')`. Empty if it cannot be written out and stored."""
        positional, keywords = self.arguments(key)
        if not all(type(it) in (str, int, bool, type(None)) for it in (*positional, *keywords.values())):
            return ""
        listed = ", ".join([*map(repr, positional), *(f"{name}={it!r}" for name, it in keywords.items())])
        if self.is_property:
            return self.name
        return f"{self.name}({listed})" if redact(listed) == listed and len(listed) < 200 else ""


def arguments_in(spelled: str) -> Arguments:
    call = ast.parse(f"f({spelled.partition('(')[2] or ')'}", mode="eval").body
    assert isinstance(call, ast.Call)
    return tuple(map(ast.literal_eval, call.args)), {str(it.arg): ast.literal_eval(it.value) for it in call.keywords}


def _cache_entries(cache: Any) -> Entries:
    """Only the garbage collector is told. A bounded cache lists each key with its value, and has links in its dict."""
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
