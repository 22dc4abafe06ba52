"""About how many bytes Python values will take in Arrow, known before they are converted."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from dscache.tables import arrays, decoders, media
from dscache.tables.encode import NoneType, Values, is_numeric

NUMBER_BYTES = 8
OFFSET_BYTES = 4  # Beside each text.


def weights_of(values: Values) -> np.ndarray:
    if isinstance(values, np.ndarray) and is_numeric(values):
        return np.full(len(values), values[:1].nbytes, np.int64)
    if len(values) and type(values[0]) is str:
        with suppress(TypeError):  # Short texts, the usual case, need no weight each.
            if (total := sum(map(len, values))) < arrays.BLOCK_BYTES:
                return np.full(len(values), total // len(values) + OFFSET_BYTES, np.int64)
    kinds = set(map(type, values))
    if kinds <= {int, float, bool, NoneType}:
        return np.full(len(values), NUMBER_BYTES, np.int64)
    if kinds <= {str, bytes}:
        return np.fromiter(map(len, values), np.int64, len(values))
    if kinds == {list} and values[0] and type(values[0][0]) in (int, float):
        return NUMBER_BYTES * np.fromiter(map(len, values), np.int64, len(values))
    if kinds == {list} and values[0] and type(values[0][0]) is str and (found := _short_texts(values)) is not None:
        return found
    return np.fromiter(map(weight_of, values), np.int64, len(values))


def _short_texts(lists: list[list[Any]]) -> np.ndarray | None:
    """Lists of words, if they are small enough together that none needs a weight of its own."""
    try:
        total = sum(map(len, chain.from_iterable(lists)))
    except TypeError:
        return None
    counts = np.fromiter(map(len, lists), np.int64, len(lists))
    return counts * (total // int(counts.sum()) + OFFSET_BYTES) if total < arrays.BLOCK_BYTES else None


def weight_of(value: Any) -> int:
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, list | tuple):
        return NUMBER_BYTES * len(value) if value and isinstance(value[0], int | float) else sum(map(weight_of, value))
    if value is None or isinstance(value, int | float):
        return NUMBER_BYTES
    if isinstance(value, Mapping):
        return sum(map(weight_of, value.values()))
    if media.is_image(value):
        return int(value.width * value.height * len(value.getbands()))
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    return decoders.decoder_bytes(value) if decoders.is_decoder(value) else NUMBER_BYTES
