"""Reads rows of a chunked array by position. Arrow's own `take` first joins all chunks, and fails past 2 GiB."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.tables import arrays

FEWEST_SCATTERED = 256  # Fewer rows are not worth a look at every chunk.
FEWEST_CHUNKS_A_FILE = 4  # With fewer, Arrow's own `take` on each is as fast.
_CHUNK = np.dtype(
    [
        ("file", "i8"),
        ("validity", "i8"),  # Where the first row's bit lies in the file, in bits. -1 if no row is null.
        ("items", "i8"),  # Where the first row's value lies, or for values that differ in size, its offset.
        ("data", "i8"),  # Where those offsets count from.
    ]
)


class Column:
    """A column of any size, whose Arrow chunks are opened on demand."""

    def __init__(self, chunk: Callable[[int], pa.Array], starts: np.ndarray, kind: pa.DataType) -> None:
        """Wrap a function that gives each chunk by its number. Of 100,000 chunks, an append needs only a few."""
        self.chunk, self.starts, self.type = chunk, starts, kind
        self._bytes = np.full(len(starts) - 1, -1)  # Of each chunk, once it has been asked for.

    @classmethod
    def of(cls, chunks: list[pa.Array], kind: pa.DataType) -> Column:
        chunks = [chunk for chunk in chunks if len(chunk)]
        return cls(chunks.__getitem__, arrays.running([len(chunk) for chunk in chunks]), kind)

    @property
    def chunks(self) -> Iterator[pa.Array]:
        return map(self.chunk, range(len(self.starts) - 1))

    def slices(self, first: int, stop: int) -> list[pa.Array]:
        """The rows from `first` up to `stop`, as slices of the chunks without a copy."""
        low, high = self._numbers(np.array([first, stop - 1])).tolist()
        chunks = list(map(self.chunk, range(low, high + 1)))
        chunks[-1] = chunks[-1].slice(0, stop - self.starts[high])  # Brackets would drop the type of an `Array2D`.
        chunks[0] = chunks[0].slice(first - self.starts[low])
        return chunks

    def take(self, positions: np.ndarray) -> pa.Array:
        """Copy some rows into one array. The caller must bound their size, as with `arrays.cuts`."""
        if len(positions) and arrays.is_run(positions):
            return arrays.join(self.slices(int(positions[0]), int(positions[-1]) + 1))
        if len(positions) >= FEWEST_SCATTERED and self._scattered:
            return self._scattered.take(*self._locate(positions))
        pieces = ((places, arrays.take(chunk, rows)) for places, chunk, rows in self._by_chunk(positions))
        return arrays.interleave(pieces, len(positions), self.type)

    def measure(self, positions: np.ndarray, measure: Callable[[pa.Array], np.ndarray] = arrays.sizes) -> np.ndarray:
        """Apply a measure to some rows. By default it gives their bytes."""
        if measure is arrays.sizes and (fixed := arrays.width(self.type)):
            return np.full(len(positions), fixed, np.int64)
        if len(positions) and arrays.is_run(positions):
            pieces = self.slices(int(positions[0]), int(positions[-1]) + 1)
            return np.concatenate(list(map(measure, pieces))).astype(np.int64, copy=False)
        if measure is arrays.sizes and len(positions) >= FEWEST_SCATTERED and self._scattered:
            return self._scattered.sizes(*self._locate(positions))
        result = np.zeros(len(positions), np.int64)
        for places, chunk, rows in self._by_chunk(positions):
            result[places] = measure(chunk[rows.min() : rows.max() + 1])[rows - rows.min()]
        return result

    def estimate(self, spans: np.ndarray) -> np.ndarray | None:
        """Estimate the bytes of runs of rows from their chunks' sizes. None if a chunk is too large to tell."""
        if not len(self._bytes) or not len(spans):
            return None
        low, high = self._numbers(np.array([spans.min(), spans.max() - 1])).tolist()
        sizes = self._bytes[low : high + 1]
        for index in np.flatnonzero(sizes < 0).tolist():
            sizes[index] = self.chunk(low + index).nbytes
        if sizes.max() > arrays.SMALL_BYTES:
            return None
        ends = np.interp(spans, self.starts[low : high + 2], arrays.running(sizes))
        return np.asarray(ends[:, 1] - ends[:, 0]).astype(np.int64)

    @cached_property
    def _scattered(self) -> Scattered | None:
        return Scattered.of(self.chunks, self.type)

    def _numbers(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, positions, side="right") - 1

    def _locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chunk of each position, and its row there."""
        numbers = self._numbers(positions)
        return numbers, positions - self.starts[numbers]

    def _by_chunk(self, positions: np.ndarray) -> Iterator[tuple[Any, pa.Array, np.ndarray]]:
        """Yield each chunk that holds some of the positions, as the places in `positions`, the chunk, and its rows."""
        numbers, rows = self._locate(positions)
        return ((places, self.chunk(number), rows[places]) for number, places in arrays.groups(numbers))


@dataclass(frozen=True)
class Scattered:
    """Reads rows from all over a column, as after a shuffle, in one step for each file instead of one for each chunk.

    `datasets` writes a chunk for every 1,000 rows, so a large shuffle finds each row in another. But the chunks of a
    memory-mapped file are all slices of one buffer, and can be read from there by their addresses. This works for
    numbers, strings, bytes and lists of numbers.
    """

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
        """Copy rows into one array, given the number of each row's chunk and its place there."""
        chunks = self.chunks.take(numbers)
        by_file = arrays.groups(chunks["file"])
        pieces = ((places, self._take(self.files[file], chunks.take(places), rows[places])) for file, places in by_file)
        return arrays.interleave(pieces, len(rows), self.kind)

    def sizes(self, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The bytes of some rows, as from `arrays.sizes`, for a type whose values differ in size."""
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
    """The bytes of one number, or of one item of a string or a list. 0 for a type that `Scattered` cannot read."""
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
    """Where a chunk's validity, items and data lie in a file. None if not all there, or its lists hold nulls."""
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
    """View a file as an array whose item n is the value that starts at byte n."""
    return np.ndarray(file.size - np.dtype(dtype).itemsize + 1, dtype, file, strides=(1,))


def _validity(file: pa.Buffer, chunks: np.ndarray, rows: np.ndarray) -> pa.Buffer | None:
    may_be_null = chunks["validity"] >= 0
    if not may_be_null.any():
        return None
    bits, is_valid = (chunks["validity"] + rows)[may_be_null], np.ones(len(rows), np.uint8)
    is_valid[may_be_null] = (_at_any_byte(file, "u1")[bits // 8] >> (bits % 8)) & 1
    return pa.py_buffer(np.packbits(is_valid, bitorder="little"))


def _joined_spans(file: pa.Buffer, starts: np.ndarray, stops: np.ndarray) -> pa.Buffer:
    """Copy ranges of a file into one buffer, by having Arrow view it as binary values and take every second one."""
    offsets = np.zeros(2 * len(starts) + 2, np.int64)
    offsets[1:-1:2], offsets[2::2], offsets[-1] = starts, stops, file.size
    values = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), file])
    return values.take(np.arange(1, len(values), 2)).buffers()[2]
