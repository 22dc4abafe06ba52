"""Rows of a chunked array by position. Arrow's own `take` first joins all chunks, and fails past 2 GiB."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.tables import arrays
from dscache.tables.scattered import Scattered

FEWEST_SCATTERED = 256  # Fewer rows are not worth a look at every chunk.


class Column:
    def __init__(self, chunk: Callable[[int], pa.Array], starts: np.ndarray, kind: pa.DataType) -> None:
        """`chunk` gives each by its number. There may be 100,000 of them, of which an append needs the last few."""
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
        """Consecutive rows, without a copy."""
        low, high = self._numbers(np.array([first, stop - 1])).tolist()
        chunks = list(map(self.chunk, range(low, high + 1)))
        chunks[-1] = chunks[-1].slice(0, stop - self.starts[high])  # Brackets would drop the type of an `Array2D`.
        chunks[0] = chunks[0].slice(first - self.starts[low])
        return chunks

    def take(self, positions: np.ndarray) -> pa.Array:
        """The rows as one array, so ask only for what `cuts` allows."""
        if len(positions) and arrays.is_run(positions):
            return arrays.join(self.slices(int(positions[0]), int(positions[-1]) + 1))
        if len(positions) >= FEWEST_SCATTERED and self._scattered:
            return self._scattered.take(*self._locate(positions))
        pieces = ((places, arrays.take(chunk, rows)) for places, chunk, rows in self._by_chunk(positions))
        return arrays.interleave(pieces, len(positions), self.type)

    def measure(self, positions: np.ndarray, measure: Callable[[pa.Array], np.ndarray] = arrays.sizes) -> np.ndarray:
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
        """The bytes of runs of rows, from the sizes of the chunks alone. None if a chunk is too large to tell."""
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
        """For each chunk in use: the places that it fills, the chunk, and its rows."""
        numbers, rows = self._locate(positions)
        return ((places, self.chunk(number), rows[places]) for number, places in arrays.groups(numbers))
