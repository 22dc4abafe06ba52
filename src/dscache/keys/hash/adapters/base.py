"""The table of adapters, and the few forms that most of them take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dscache.keys.hash.breakdown import Breakdown, Kind, attributes

Adapter = Callable[[Any], Breakdown]
# Given an object and its attributes, what some of those count as: what they were before any use, or `Absent`.
# A name that is not among them is added, for code that names it.
Normalizer = Callable[[Any, dict[str, Any]], dict[str, Any]]
INERT = Breakdown("inert")
BLOCK_BYTES = 1 << 22  # Large data is copied for hashing this much at a time.
_adapters: dict[str, Adapter] = {}
_normalizers: dict[str, Normalizer] = {}


def find(cls: type) -> Adapter | None:
    return next((_adapters[name] for name in names_of(cls) if name in _adapters), None)


def find_normalizers(cls: type) -> list[Normalizer]:
    return [_normalizers[name] for name in names_of(cls) if name in _normalizers]


def names_of(cls: type) -> list[str]:
    """The top package and name of each base, since libraries move classes between their private modules."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def normalizes(*names: str) -> Callable[[Normalizer], Normalizer]:
    def decorate(normalizer: Normalizer) -> Normalizer:
        _normalizers.update(dict.fromkeys(names, normalizer))
        return normalizer

    return decorate


def register(adapters: Mapping[str, Adapter]) -> None:
    _adapters.update(adapters)


def adapts(*names: str) -> Callable[[Adapter], Adapter]:
    def decorate(adapter: Adapter) -> Adapter:
        _adapters.update(dict.fromkeys(names, adapter))
        return adapter

    return decorate


def inert(names: str) -> None:
    """Objects of these classes do not decide what a function returns."""
    register(dict.fromkeys(names.split(), lambda _: INERT))


def made_of(head: str, /, *parts: Any, **named: Any) -> Breakdown:
    return Breakdown(head, [*(("", part) for part in parts), *((f".{name}", part) for name, part in named.items())])


def fields(head: str, *names: str) -> Adapter:
    return lambda value: made_of(head, **{name: getattr(value, name, None) for name in names})


def without(value: Any, *names: str, **replaced: Any) -> Breakdown:
    state = {name: part for name, part in sorted((attributes(value) | replaced).items()) if name not in names}
    return Breakdown(
        "instance", [("", type(value)), *((f".{name}", part) for name, part in state.items())], Kind.LIBRARY
    )
