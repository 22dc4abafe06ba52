"""Rows from all over a column, as after a shuffle, in one step for each file instead of one for each chunk.

`datasets` writes a chunk for every 1,000 rows, so a large shuffle finds each row in another. But the chunks of a
memory-mapped file are all slices of one buffer, and can be read from there by their addresses.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dscache.tables import arrays

FEWEST_CHUNKS_A_FILE = 4  # With fewer, Arrow's own `take` on each is as fast.
_CHUNK = np.dtype(
    [
        ("file", "i8"),
        ("validity", "i8"),  # Where the first row's bit lies in the file, in bits. -1 if no row is null.
        ("items", "i8"),  # Where the first row's value lies, or for values that differ in size, its offset.
        ("data", "i8"),  # Where those offsets count from.
    ]
)


@dataclass(frozen=True)
class Scattered:
    """For numbers and the like, strings, bytes, and lists of numbers."""

    kind: pa.DataType
    files: list[pa.Buffer]
    chunks: np.ndarray

    @classmethod
    def of(cls, chunks: Iterable[pa.Array], kind: pa.DataType) -> Scattered | None:
        if not _item_bytes(kind):
            return None
        files: list[pa.Buffer] = []
        found = []
        for chunk in chunks:
            buffers = chunk.buffers()
            if not files or not _lies_in(buffers[1], files[-1]):
                files.append(_whole(buffers[1]))
            if (addresses := _addresses(chunk, buffers, files[-1])) is None:
                return None
            found.append((len(files) - 1, *addresses))
        return cls(kind, files, np.array(found, _CHUNK)) if len(found) >= FEWEST_CHUNKS_A_FILE * len(files) else None

    def take(self, numbers: np.ndarray, rows: np.ndarray) -> pa.Array:
        """Each row from the chunk with that number."""
        chunks = self.chunks.take(numbers)
        by_file = arrays.groups(chunks["file"])
        pieces = ((places, self._take(self.files[file], chunks.take(places), rows[places])) for file, places in by_file)
        return arrays.interleave(pieces, len(rows), self.kind)

    def sizes(self, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """As `arrays.sizes`, for values that differ in size."""
        chunks, sizes = self.chunks.take(numbers), np.empty(len(rows), np.int64)
        for file, places in arrays.groups(chunks["file"]):
            starts, stops = self._spans(self.files[file], chunks.take(places), rows[places])
            sizes[places] = stops - starts + arrays.OFFSET_BYTES
        return sizes

    def _take(self, file: pa.Buffer, chunks: np.ndarray, rows: np.ndarray) -> pa.Array:
        size, validity = _item_bytes(self.kind), _validity(file, chunks, rows)
        if _is_flat(self.kind):
            values = _at_any_byte(file, f"u{size}")[chunks["items"] + rows * size]
            return pa.Array.from_buffers(self.kind, len(rows), [validity, pa.py_buffer(values)])
        starts, stops = self._spans(file, chunks, rows)
        ends = arrays.running(stops - starts) // size
        offsets, data = pa.py_buffer(ends.astype(_offset_type(self.kind))), _joined_spans(file, starts, stops)
        if not arrays.is_list(self.kind):
            return pa.Array.from_buffers(self.kind, len(rows), [validity, offsets, data])
        items = pa.Array.from_buffers(self.kind.value_type, int(ends[-1]), [None, data])
        return pa.Array.from_buffers(self.kind, len(rows), [validity, offsets], children=[items])

    def _spans(self, file: pa.Buffer, chunks: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each value starts and stops in the file."""
        offsets, size = _at_any_byte(file, _offset_type(self.kind)), np.int64(_item_bytes(self.kind))
        places = chunks["items"] + rows * offsets.itemsize
        starts, stops = (offsets[at].astype(np.int64) * size for at in (places, places + offsets.itemsize))
        return chunks["data"] + starts, chunks["data"] + stops


def _is_flat(kind: pa.DataType) -> bool:
    is_number = pa.types.is_primitive(kind) and not pa.types.is_boolean(kind) and not pa.types.is_null(kind)
    return bool(is_number) and arrays.width(kind) <= np.dtype(np.uint64).itemsize


def _item_bytes(kind: pa.DataType) -> int:
    """Of a value, or of one item of it. 0 for other types."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return arrays.width(kind.value_type) if _is_flat(kind.value_type) else 0
    if arrays.is_text(kind) or arrays.is_bytes(kind):
        return 1
    return arrays.width(kind) if _is_flat(kind) else 0


def _offset_type(kind: pa.DataType) -> str:
    return "i8" if arrays.is_large(kind) else "i4"


def _whole(buffer: pa.Buffer) -> pa.Buffer:
    while buffer.parent is not None:
        buffer = buffer.parent
    return buffer


def _lies_in(buffer: pa.Buffer, file: pa.Buffer) -> bool:
    return bool(file.address <= buffer.address and buffer.address + buffer.size <= file.address + file.size)


def _addresses(chunk: pa.Array, buffers: list[pa.Buffer | None], file: pa.Buffer) -> tuple[int, int, int] | None:
    """None if the chunk does not lie whole in that file, or has nulls inside its lists."""
    if not all(_lies_in(buffer, file) for buffer in buffers if buffer):
        return None
    at = [buffer.address - file.address if buffer else 0 for buffer in buffers]
    validity, size = 8 * at[0] + chunk.offset if chunk.null_count else -1, _item_bytes(chunk.type)
    if _is_flat(chunk.type):
        return validity, at[1] + chunk.offset * size, 0
    offsets = at[1] + chunk.offset * np.dtype(_offset_type(chunk.type)).itemsize
    if not arrays.is_list(chunk.type):
        return validity, offsets, at[2]
    return None if chunk.values.null_count else (validity, offsets, at[3] + chunk.values.offset * size)


def _at_any_byte(file: pa.Buffer, dtype: str) -> np.ndarray:
    """Item n is the value that starts at byte n."""
    return np.ndarray(file.size - np.dtype(dtype).itemsize + 1, dtype, file, strides=(1,))


def _validity(file: pa.Buffer, chunks: np.ndarray, rows: np.ndarray) -> pa.Buffer | None:
    may_be_null = chunks["validity"] >= 0
    if not may_be_null.any():
        return None
    bits, is_valid = (chunks["validity"] + rows)[may_be_null], np.ones(len(rows), np.uint8)
    is_valid[may_be_null] = (_at_any_byte(file, "u1")[bits // 8] >> (bits % 8)) & 1
    return pa.py_buffer(np.packbits(is_valid, bitorder="little"))


def _joined_spans(file: pa.Buffer, starts: np.ndarray, stops: np.ndarray) -> pa.Buffer:
    """Arrow copies them: the file is seen as binary values of which every second is a span, and only those are read."""
    offsets = np.zeros(2 * len(starts) + 2, np.int64)
    offsets[1:-1:2], offsets[2::2], offsets[-1] = starts, stops, file.size
    values = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), file])
    return values.take(np.arange(1, len(values), 2)).buffers()[2]
