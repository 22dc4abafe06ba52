"""What a function is called with: rows and batches that note what was looked at and what was set."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import repeat
from types import FunctionType
from typing import Any

from dscache.code.bytecode import only_subscripts
from dscache.execute.inputs import DELETED, LISTED, Inputs


class Tracked(MutableMapping[str, Any]):
    """A row, or a batch, as a mapping."""

    __slots__ = ()
    inputs: Inputs
    call: int
    edits: dict[str, Any] | None

    def __getitem__(self, name: str) -> Any:
        if self.edits and name in self.edits:
            if self.edits[name] is DELETED:
                raise KeyError(name)
            return self.edits[name]
        try:
            values, readers = self.inputs[name]
        except KeyError:
            self.inputs.ask(self.call, name)
            raise KeyError(name) from None
        call = self.call
        readers[call] = 1
        return values[call]

    def __setitem__(self, name: str, value: Any) -> None:
        if self.edits is None:
            self.edits = self.inputs.edits[self.call] = {}
        self.edits[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self[name] = DELETED

    def __contains__(self, name: object) -> bool:
        if self.edits and name in self.edits:
            return self.edits[name] is not DELETED
        self.inputs.ask(self.call, name)
        return name in self.inputs.placeholders

    def __iter__(self) -> Iterator[str]:
        self.inputs.ask(self.call, LISTED)
        edits = self.edits or {}
        return iter([name for name in {**self.inputs.placeholders, **edits} if edits.get(name) is not DELETED])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> Any:
        row: Any = type(self)(self.inputs, self.call)  # type: ignore[call-arg]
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
    __slots__ = ("call", "edits", "inputs")

    def __init__(self, inputs: Inputs, call: int) -> None:
        self.inputs, self.call, self.edits = inputs, call, None


class DictRow(Tracked, dict[str, Any]):  # type: ignore[misc]
    """For where `datasets` passes a real dict. Code in C, which goes around our methods, needs it `filled`."""

    __slots__ = ("call", "edits", "inputs")
    __hash__ = None

    def __init__(self, inputs: Inputs, call: int) -> None:
        _fill(self, inputs.placeholders)
        self.inputs, self.call, self.edits = inputs, call, None


_fill: Any = dict.update


def filled(row: Tracked) -> Tracked:
    """The row with its values where code in C looks for them. All its columns then count as read."""
    if isinstance(row, DictRow):
        _fill(row, list(row.items()))
    return row


def tracked_rows(inputs: Inputs, start: int = 0) -> Iterator[Tracked]:
    make: Callable[[Inputs, int], Tracked] = (
        DictRow if inputs.format or (inputs.for_filter and not inputs.batched) else Row
    )
    return map(make, repeat(inputs), range(start, len(inputs.block)))


def subscripts_of(function: Any) -> tuple[str, ...]:
    """The columns that a function takes from its row, if its code shows that it does nothing else with it."""
    return only_subscripts(function.__code__) if type(function) is FunctionType else ()


def plain_rows(function: Any, inputs: Inputs) -> Iterator[dict[str, Any]] | None:
    """Plain dicts, which are much quicker, for a function whose code shows all that it does with its row."""
    names = subscripts_of(function)
    if not names or not all(name in inputs.placeholders and inputs.is_eager(name) for name in names):
        return None
    for name in names:
        inputs[name][1][:] = b"\1" * len(inputs.block)
    if len(names) == 1:
        return ({name: value} for value in inputs[name][0])
    return map(dict, map(zip, repeat(names), zip(*(inputs[name][0] for name in names))))
