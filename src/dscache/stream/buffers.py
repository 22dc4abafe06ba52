"""Rows from an iterator, as columns of a bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dscache.errors import BadType
from dscache.tables import arrays, encode

MOST_ROWS = 4096


class Buffer(NamedTuple):
    columns: dict[str, list[Any]]
    weights: np.ndarray


def fill(rows: Iterator[Any], first: int, limit: int | None = None) -> Buffer:
    """The next rows, or none at the end. Where they are cut depends on the rows alone, never on time."""
    taken: list[dict[str, Any]] = []
    weights: list[int] = []
    room = limit or arrays.SLAB_BYTES
    for row in rows:
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise BadType(
                f"Row {first + len(taken)} is a {type(row).__name__}. Each row must be a dict from column names to "
                'values, such as {"text": "..."}.'
            )
        weights.append(encode.weight(row))
        room -= weights[-1]
        taken.append({name: _own(value) for name, value in row.items()} if room > 0 else dict(row))
        if room <= 0 or len(taken) == MOST_ROWS:
            break
    names = dict.fromkeys(chain.from_iterable(taken))
    return Buffer({name: [row.get(name) for row in taken] for name in names}, np.array(weights, np.int64))


def _own(value: Any) -> Any:
    """A generator may fill the same array or list again for its next row."""
    return value.copy() if type(value) in (np.ndarray, list, dict, bytearray) else value
