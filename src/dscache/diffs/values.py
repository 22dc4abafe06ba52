"""Stored values as the examples of a diff hold them. Nothing is decoded until it is shown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from datasets import LargeList, List

from dscache.tables import arrays, hf, media
from dscache.tables.compare import is_json

MOST_BYTES = 256 << 10  # A larger list stays in Arrow, since Python takes many times as much memory for it.
ITEMS_AT_ONCE = 256


class Medium(dict[str, Any]):
    """The `bytes` and `path` of an image, a sound or a video."""

    def __init__(self, kind: str, stored: dict[str, Any]) -> None:
        super().__init__(stored)
        self.kind = kind


class Outputs(list[Any]):
    """One column of the output rows of a call that did not give exactly one."""


class LongList(Sequence[Any]):
    """A large list, whose items are read when they are asked for. It equals the `list` of them."""

    def __init__(self, items: pa.Array, feature: hf.Feature) -> None:
        self.items, self.feature = items, feature

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        return to_python(self.items.slice(chosen, 1), self.feature, MOST_BYTES // ITEMS_AT_ONCE)

    def __iter__(self) -> Iterator[Any]:
        if not arrays.width(self.items.type) or pa.types.is_nested(self.items.type):
            return map(self.__getitem__, range(len(self)))
        pieces = (self.items.slice(start, ITEMS_AT_ONCE) for start in range(0, len(self), ITEMS_AT_ONCE))
        return (item for piece in pieces for item in piece.to_pylist())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, list | LongList) and len(self) == len(other) and all(a == b for a, b in zip(self, other))
        )

    def __repr__(self) -> str:
        return f"<a list of {len(self):,} items>"


class _NoValue:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


AS_IN_THE_INPUT = _NoValue("(as in the input)")  # A value that a call passed on, when the input is not at hand.
FAILED = _NoValue("(failed)")  # Of a row that was skipped.


def to_python(one: pa.Array, feature: hf.Feature, most_bytes: int = MOST_BYTES) -> Any:
    """Turn an array's only value into one for an example: JSON decoded, each file a `Medium`, large lists lazy."""
    if one.null_count or media.is_media(feature) or one.nbytes <= most_bytes:
        return _decoded(one.to_pylist()[0], feature)
    stored = arrays.plain(one)
    if arrays.is_list(stored.type):
        return LongList(stored.flatten(), feature.feature if isinstance(feature, List | LargeList) else None)
    if isinstance(feature, dict):
        fields = zip(stored.type, stored.flatten())
        return {it.name: to_python(child, feature[it.name], most_bytes // len(feature)) for it, child in fields}
    return _decoded(one.to_pylist()[0], feature)


def _decoded(value: Any, feature: hf.Feature) -> Any:
    if value is None or not (media.holds(feature) or media.holds(feature, is_json)):
        return value
    if media.is_media(feature):
        return Medium(type(feature).__name__.lower(), value)
    if isinstance(feature, List | LargeList):
        return [_decoded(item, feature.feature) for item in value]
    if isinstance(feature, dict):
        return {name: _decoded(item, feature[name]) for name, item in value.items()}
    return hf.decode(feature, value)
