"""Describes how a value depends on the clock, which is its taint, and how taints combine."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce

ANY = ...  # As the key of a field: any item of a list, or an entry whose key is not a constant.
_DEEPEST = 5  # A loop that nests a value in itself must come to an end.


class Level(Enum):
    EMPTY = auto()  # Unset, None or 0, which stand in for any value.
    CLEAN = auto()  # The same on any day. A duration is clean.
    INSTANT = auto()  # A reading of the clock.
    STAMP = auto()  # A reading that has been formatted, or a part of one.
    SHIFTED = auto()  # A reading plus or minus something, such as a deadline.
    DERIVED = auto()  # Made from a reading in any other way.


@dataclass(frozen=True)
class Taint:
    """How a value depends on the clock. A container is clean itself, and lists its tainted entries in `fields`."""

    level: Level
    fields: frozenset[tuple[Hashable, Taint]] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.fields) or self.level not in (Level.EMPTY, Level.CLEAN)

    @property
    def is_time(self) -> bool:
        """Whether the value is a point in time, so that the difference between two of them is a duration."""
        return self.level in (Level.INSTANT, Level.SHIFTED)

    @property
    def is_stamp(self) -> bool:
        """Whether the value is a reading of the clock, raw or formatted."""
        return self.level in (Level.INSTANT, Level.STAMP)

    @property
    def holds_only_stamps(self) -> bool:
        """Whether the value is untainted, or a container in which each reading is an entry of its own."""
        return all(it.is_stamp or it.holds_only_stamps for _, it in self.fields) if self.fields else not self

    @property
    def depth(self) -> int:
        return 1 + max((it.depth for _, it in self.fields), default=0)

    def entry(self, key: Hashable) -> Taint:
        """The taint of an item or attribute of the value."""
        if not self.fields:
            return derived(self)
        if key is ANY and any(name is not ANY for name, _ in self.fields):
            return STAMP if self.holds_only_stamps else DERIVED  # It may be clean too, so it cannot be a time.
        return join(it for name, it in self.fields if name in (key, ANY)) or CLEAN

    def paths(self, prefix: str = "") -> Iterator[str]:
        """The dotted names of the entries that are tainted themselves, such as "reply.at"."""
        for key, value in self.fields:
            name = f"{prefix}.{key}".lstrip(".") if isinstance(key, str) else prefix
            yield from value.paths(name) if value.fields else [name]


EMPTY, CLEAN, INSTANT, STAMP, SHIFTED, DERIVED = map(Taint, Level)


def holding(entries: Iterable[tuple[Hashable, Taint]]) -> Taint:
    """The taint of a container with these entries."""
    fields: dict[Hashable, Taint] = {}
    for key, value in entries:
        fields[key] = join([fields.get(key, EMPTY), value if value.depth < _DEEPEST else DERIVED])
    return Taint(Level.CLEAN, frozenset((key, value) for key, value in fields.items() if value))


def derived(*inputs: Taint) -> Taint:
    """The taint of what an unknown operation makes of its inputs."""
    return DERIVED if any(inputs) else CLEAN


def join(values: Iterable[Taint]) -> Taint:
    """The taint of a value that may be any of these."""
    return reduce(_either, values, EMPTY)


def _either(one: Taint, other: Taint) -> Taint:
    if one == other or EMPTY in (one, other):
        return other if one == EMPTY else one
    if one.level == other.level == Level.CLEAN:
        return holding([*one.fields, *other.fields])
    if one.is_time and other.is_time:
        return SHIFTED
    return STAMP if one.is_stamp and other.is_stamp else DERIVED
