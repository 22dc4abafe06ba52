"""Collects the rows of an iterator into buffers: columns of Python values with a bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from string import digits
from typing import Any, NamedTuple

import numpy as np
from datasets import LargeList, List, Value

from dscache.errors import BadType
from dscache.tables import arrays, hf, media
from dscache.tables.encode import weight_of

MOST_ROWS = 4096
_FIXED = {str, int, float, bool, bytes, type(None)}
_PYTHON_TYPES = {"string": str, "int": int, "uint": int, "float": float}  # By a dtype's name, without its width.


class Buffer(NamedTuple):
    """Some rows as columns of Python values, with the approximate bytes of each row."""

    columns: dict[str, list[Any]]
    weights: np.ndarray


def fill(rows: Iterator[Any], first: int, limit: int | None = None) -> Buffer:
    """Take the next buffer of rows, empty at the end. Where it ends depends on the rows alone, never on time."""
    taken: list[dict[str, Any]] = []
    weights: list[int] = []
    room = limit or arrays.BLOCK_BYTES
    for row in rows:
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise BadType(
                f"Row {first + len(taken)} is a {type(row).__name__}. Each row must be a dict from column names to "
                'values, such as {"text": "..."}.'
            )
        weights.append(weight_of(row))
        room -= weights[-1]
        taken.append({name: _own(value) for name, value in row.items()} if room > 0 else dict(row))
        if room <= 0 or len(taken) == MOST_ROWS:
            break
    names = dict.fromkeys(chain.from_iterable(taken))
    return Buffer({name: [row.get(name) for row in taken] for name in names}, np.array(weights, np.int64))


def _own(value: Any) -> Any:
    """Copy a value that a generator could still change, by refilling an array or list or by closing an image."""
    if type(value) in _FIXED:
        return value
    if isinstance(value, Mapping):
        return {name: _own(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if value and type(value[0]) in (int, float) else list(map(_own, value))
    if media.is_image(value):
        return media.EncodedImage(media.encode_image(value))
    if hasattr(value, "detach") and hasattr(value, "clone"):
        return value.detach().clone()
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    return media.encode_decoder(value) if media.is_decoder(value) and media.can_be_stored(value) else value


def conformed(value: Any, feature: hf.Feature) -> Any:
    """Adapt a value as `Dataset.from_generator` does for `features=`: drop other keys, and convert scalars."""
    if isinstance(feature, dict) and isinstance(value, Mapping):
        return {name: conformed(value.get(name), child) for name, child in feature.items()}
    if isinstance(feature, List | LargeList) and isinstance(value, list | tuple):
        if _holds_numbers_of(value, feature.feature):
            return value
        return [conformed(item, feature.feature) for item in value]
    if isinstance(feature, Value) and value is not None and type(value) is not _python_type(feature):
        return feature.encode_example(value)
    return value


def _python_type(feature: hf.Feature) -> type | None:
    return _PYTHON_TYPES.get(feature.dtype.rstrip(digits)) if isinstance(feature, Value) else None


def _holds_numbers_of(values: Sequence[Any], feature: hf.Feature) -> bool:
    """Whether a list holds numbers of the feature's type. Such lists are long, so only the first item is looked at."""
    expected = _python_type(feature)
    return bool(values) and expected in (int, float) and type(values[0]) is expected
