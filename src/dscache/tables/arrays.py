"""Measures, cuts and gathers Arrow arrays, without ever joining more than fits in one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

BLOCK_BYTES = 8 << 20
SMALL_BYTES = 1 << 20
BLOCK_ROWS = 1 << 15
WINDOW = 1 << 18  # An array with an item for each row or call is in memory only this many at a time.
JOIN_BYTES = 64 << 20  # More than this stays in pieces, well clear of Arrow's 2 GiB.
OFFSET_BYTES = 4
ROW_BYTES = 2**31 - 2  # What one Arrow value can hold.


def plain(array: pa.Array) -> pa.Array:
    """The same values as a primitive, binary, list or struct array."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return plain(array.storage)
    if pa.types.is_dictionary(kind):
        return plain(array.dictionary_decode() if len(array.dictionary) else pa.nulls(len(array), kind.value_type))
    if pa.types.is_map(kind):
        entry = pa.struct([kind.key_field, kind.item_field])
        return array.view(pa.list_(pa.field("entries", entry, nullable=False)))
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return array.cast(pa.large_binary())
    return array


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def is_large(kind: pa.DataType) -> bool:
    """Whether a type's offsets have 64 bits."""
    return bool(pa.types.is_large_list(kind) or pa.types.is_large_string(kind) or pa.types.is_large_binary(kind))


def null_mask(array: pa.Array) -> np.ndarray:
    if not array.null_count:
        return np.zeros(len(array), bool)
    return np.asarray(array.is_null().to_numpy(zero_copy_only=False))


def offsets_of(array: pa.Array) -> np.ndarray:
    """Where each value of a list, string or binary array starts in the values under it."""
    kind, start, count = array.type, array.offset, len(array) + 1
    if pa.types.is_fixed_size_list(kind):
        return np.arange(start, start + count) * int(kind.list_size)
    if count == 1:
        return np.zeros(1, np.int64)
    offsets = np.frombuffer(array.buffers()[1], np.int64 if is_large(kind) else np.int32, start + count)
    return offsets[start:].astype(np.int64)


def running(lengths: Any) -> np.ndarray:
    """The running totals of some lengths, starting at 0, as offsets."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def count_below(ordered: np.ndarray, value: int) -> int:
    """Count the sorted numbers below a value, without the copy that numpy makes of a record array's field."""
    return bisect_left(ordered, value)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All the numbers in the given ranges, one range after another."""
    if (lengths == 1).all():
        return starts
    offsets = running(lengths)
    shifts = starts - offsets[:-1]
    if (shifts == shifts[0]).all():
        return np.arange(shifts[0], shifts[0] + offsets[-1])
    return np.asarray(np.arange(offsets[-1]) + np.repeat(shifts, lengths))


def unnest(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The items of a list array, and where each list starts in them. A null list has none."""
    lengths = np.diff(offsets_of(array))
    lengths[null_mask(array)] = 0
    return array.flatten(), running(lengths)


def nest(items: pa.Array, offsets: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    mask = pa.array(nulls) if nulls is not None and nulls.any() else None
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=mask)


def struct(fields: dict[str, pa.Array], nulls: np.ndarray) -> pa.Array:
    if not fields:
        return pa.array([None if null else {} for null in nulls], pa.struct([]))
    mask = pa.array(nulls) if nulls.any() else None
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=mask)


def width(kind: pa.DataType) -> int:
    """The bytes of one value, or 0 if values differ in size."""
    if isinstance(kind, pa.BaseExtensionType):
        return width(kind.storage_type)
    if pa.types.is_fixed_size_list(kind):
        return int(width(kind.value_type) * kind.list_size)
    fixed = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_fixed_size_binary(kind)
    return 1 if pa.types.is_null(kind) else max(1, int(kind.bit_width) // 8) if fixed else 0


def sizes(array: pa.Array) -> np.ndarray:
    """The bytes of each row, worked out from the offsets without reading any values."""
    array = plain(array)
    if fixed := width(array.type):
        return np.full(len(array), fixed, np.int64)
    if pa.types.is_struct(array.type):
        return sum(map(sizes, array.flatten()), np.zeros(len(array), np.int64))
    offsets = offsets_of(array)
    if not is_list(array.type):
        return np.diff(offsets) + OFFSET_BYTES
    if fixed := width(array.type.value_type):
        return np.asarray(np.diff(offsets) * fixed + OFFSET_BYTES)
    inner = running(sizes(array.values[offsets[0] : offsets[-1]]))
    return np.asarray(np.diff(inner[offsets - offsets[0]]) + OFFSET_BYTES)


def cuts(weights: np.ndarray, limit: int | None = None, most: int | None = None) -> Iterator[slice]:
    """Cut items into slices that weigh at most `limit` and hold at most `most`. A heavier item gets its own."""
    total, start = running(weights), 0
    while start < len(weights):
        fits = int(np.searchsorted(total, total[start] + (limit or BLOCK_BYTES), side="right")) - 1
        stop = min(max(fits, start + 1), start + (most or BLOCK_ROWS))
        yield slice(start, stop)
        start = stop


def groups(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct label with the places where it occurs."""
    if not len(labels):
        return
    low, high = labels.min(), labels.max()
    if low == high:
        yield int(low), np.arange(len(labels))
        return
    small = low >= 0 and high < 1 << 16  # numpy sorts these by radix.
    order = np.argsort(labels.astype(np.uint16) if small else labels, kind="stable")
    ordered = labels[order]
    edges = np.r_[0, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, len(order)]
    for label, start, stop in zip(ordered[edges[:-1]].tolist(), edges.tolist(), edges[1:].tolist()):
        yield label, order[start:stop]


def is_run(positions: np.ndarray) -> bool:
    """Whether the positions are consecutive and ascending."""
    return not len(positions) or bool(
        positions[-1] - positions[0] == len(positions) - 1 and (positions[1:] > positions[:-1]).all()
    )


def join(pieces: list[pa.Array]) -> pa.Array:
    return pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces)


def take(array: pa.Array, rows: np.ndarray | pa.Array) -> pa.Array:
    """Take rows from an array, also of string and binary views, for which Arrow has no `take`."""
    try:
        return array.take(rows)
    except pa.ArrowNotImplementedError:
        return array.cast(_without_views(array.type)).take(rows).cast(array.type)


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_without_views(kind.value_type), kind.list_size)
    if is_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def interleave(pieces: Iterable[tuple[np.ndarray, pa.Array]], length: int, kind: pa.DataType) -> pa.Array:
    """Build an array from pairs of places and values, with nulls at all other places."""
    pieces = list(pieces)
    if not pieces:
        return pa.nulls(length, kind)
    places = pieces[0][0] if len(pieces) == 1 else np.concatenate([where for where, _ in pieces])
    values = join([piece for _, piece in pieces])
    if len(places) == length and is_run(places):
        return values
    order = np.full(length, -1)
    order[places] = np.arange(len(places))
    return take(values, pa.array(order, mask=order < 0))


def rebatch(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small neighbouring record batches, since each one costs time whenever its file is opened."""
    for cut in cuts(np.array([batch.nbytes for batch in batches], np.int64), SMALL_BYTES):
        run = batches[cut]
        yield from run if len(run) == 1 else pa.Table.from_batches(run).combine_chunks().to_batches()
