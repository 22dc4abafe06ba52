"""The tables of adapters and normalizers, and the helpers that adapters are written with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dscache.keys.hash.breakdown import Breakdown, Kind, attributes

Adapter = Callable[[Any], Breakdown]
# Takes an object and its attributes, and says what some of them count as: their value before any use, or `Absent`.
# It may add an attribute, which then counts only for code that names it.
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
    """Name a class and each base as `package.Class`. The module is left out, as libraries move classes around."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def normalizes(*names: str) -> Callable[[Normalizer], Normalizer]:
    """Register the decorated function as the normalizer for the classes with these names."""

    def decorate(normalizer: Normalizer) -> Normalizer:
        _normalizers.update(dict.fromkeys(names, normalizer))
        return normalizer

    return decorate


def register(adapters: Mapping[str, Adapter]) -> None:
    _adapters.update(adapters)


def adapts(*names: str) -> Callable[[Adapter], Adapter]:
    """Register the decorated function as the adapter for the classes with these names."""

    def decorate(adapter: Adapter) -> Adapter:
        _adapters.update(dict.fromkeys(names, adapter))
        return adapter

    return decorate


def inert(names: str) -> None:
    """Leave instances of these classes out of keys, as they do not decide what a function returns."""
    register(dict.fromkeys(names.split(), lambda _: INERT))


def made_of(head: str, /, *parts: Any, **named: Any) -> Breakdown:
    """A breakdown with these unnamed and named children."""
    return Breakdown(head, [*(("", part) for part in parts), *((f".{name}", part) for name, part in named.items())])


def fields(head: str, *names: str) -> Adapter:
    """An adapter that counts an object by these attributes."""
    return lambda value: made_of(head, **{name: getattr(value, name, None) for name in names})


def without(value: Any, *names: str, **replaced: Any) -> Breakdown:
    """The breakdown of a library's object without the attributes in `names`, and with `replaced` in place of others."""
    state = {name: part for name, part in sorted((attributes(value) | replaced).items()) if name not in names}
    return Breakdown(
        "instance", [("", type(value)), *((f".{name}", part) for name, part in state.items())], Kind.LIBRARY
    )
