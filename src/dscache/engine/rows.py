"""What a function is called with: rows and batches that tell their slab what was looked at and what was set."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import count, repeat
from types import FunctionType
from typing import Any

from dscache.code.bytecode import only_subscripts
from dscache.engine.slabs import DELETED, LISTED, Slab


class Tracked(MutableMapping[str, Any]):
    """A row, or a batch, as a mapping."""

    __slots__ = ()
    slab: Slab
    call: int
    edits: dict[str, Any] | None

    def __getitem__(self, name: str) -> Any:
        if self.edits and name in self.edits:
            if self.edits[name] is DELETED:
                raise KeyError(name)
            return self.edits[name]
        try:
            values, readers = self.slab[name]
        except KeyError:
            self.slab.ask(self.call, name)
            raise KeyError(name) from None
        call = self.call
        readers[call] = 1
        return values[call]

    def __setitem__(self, name: str, value: Any) -> None:
        if self.edits is None:
            self.edits = self.slab.edits[self.call] = {}
        self.edits[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self[name] = DELETED

    def __contains__(self, name: object) -> bool:
        if self.edits and name in self.edits:
            return self.edits[name] is not DELETED
        self.slab.ask(self.call, name)
        return name in self.slab.placeholders

    def __iter__(self) -> Iterator[str]:
        self.slab.ask(self.call, LISTED)
        edits = self.edits or {}
        return iter([name for name in {**self.slab.placeholders, **edits} if edits.get(name) is not DELETED])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> Any:
        row: Any = type(self)(self.slab, self.call)  # type: ignore[call-arg]
        row.edits = dict(self.edits or {})
        return row

    __copy__ = copy

    def __or__(self, other: Mapping[str, Any]) -> Any:
        return self.copy().__ior__(other)

    def __ror__(self, other: Mapping[str, Any]) -> Any:
        return {**other, **self}

    def __ior__(self, other: Mapping[str, Any]) -> Any:
        self.update(other)
        return self


class Row(Tracked):
    __slots__ = ("call", "edits", "slab")

    def __init__(self, slab: Slab, call: int) -> None:
        self.slab, self.call, self.edits = slab, call, None


class DictRow(Tracked, dict[str, Any]):  # type: ignore[misc]
    """For where `datasets` passes a real dict. Code in C that goes around our methods finds no values, and fails."""

    __slots__ = ("call", "edits", "slab")
    __hash__ = None

    def __init__(self, slab: Slab, call: int) -> None:
        _fill(self, slab.placeholders)
        self.slab, self.call, self.edits = slab, call, None


_fill: Any = dict.update


def tracked_rows(slab: Slab) -> Iterator[Tracked]:
    make: Callable[[Slab, int], Tracked] = DictRow if slab.format or (slab.for_filter and not slab.batched) else Row
    return map(make, repeat(slab, len(slab.spans)), count())


def plain_rows(function: Any, slab: Slab) -> Iterator[dict[str, Any]] | None:
    """Plain dicts, which are several times quicker, for a function whose code shows all that it does with its row."""
    names = only_subscripts(function.__code__) if type(function) is FunctionType else ()
    if not names or not all(name in slab.placeholders and slab.is_eager(name) for name in names):
        return None
    for name in names:
        slab[name][1][:] = b"\1" * len(slab.spans)
    if len(names) == 1:
        return ({name: value} for value in slab[name][0])
    return map(dict, map(zip, repeat(names), zip(*(slab[name][0] for name in names))))
