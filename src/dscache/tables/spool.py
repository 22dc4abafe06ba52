"""Holds numpy arrays with an item for each row in bounded memory, by mapping large ones from a temporary file."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from dscache.fs.files import writing
from dscache.tables import arrays

MEMORY_BYTES = 16 << 20


def spooled(pieces: Iterable[np.ndarray], dtype: Any, folder: Path | None) -> np.ndarray:
    """Join arrays into one, on disk if large. `folder` is tried before the temporary one, which may be memory."""
    pieces, held, size = iter(pieces), [], 0
    for piece in pieces:
        held.append(piece)
        size += piece.nbytes
        if size > MEMORY_BYTES:
            return _mapped(chain(held, pieces), dtype, folder)
    return joined(held, dtype)


def zeros(count: int, dtype: Any, folder: Path | None) -> np.ndarray:
    """An array of zeros, on disk if large. The file has no holes, which on a full disk would end the process."""
    most = max(MEMORY_BYTES // np.dtype(dtype).itemsize, 1)
    if count <= most:
        return np.zeros(count, dtype)
    return _mapped((np.zeros(min(most, count - start), dtype) for start in range(0, count, most)), dtype, folder)


def joined(pieces: list[np.ndarray], dtype: Any) -> np.ndarray:
    """Concatenate record arrays by their bytes. numpy would join them a field at a time, which is far slower."""
    pieces = [piece for piece in pieces if len(piece)]
    if len(pieces) < 2:
        return pieces[0] if pieces else np.empty(0, dtype)
    return np.frombuffer(np.concatenate([np.ascontiguousarray(piece).view(np.uint8) for piece in pieces]).data, dtype)


def windows(items: np.ndarray) -> Iterator[np.ndarray]:
    return (items[start : start + arrays.WINDOW] for start in range(0, len(items), arrays.WINDOW))


def _mapped(pieces: Iterable[np.ndarray], dtype: Any, folder: Path | None) -> np.ndarray:
    file, place = _open(folder)
    with file:
        for piece in pieces:
            with writing(place):
                file.write(np.ascontiguousarray(piece).view(np.uint8).data)
                file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)


def _open(folder: Path | None) -> tuple[IO[bytes], Path]:
    try:
        return tempfile.TemporaryFile(dir=folder), folder or Path(tempfile.gettempdir())
    except OSError:
        if folder is None:
            raise
        return _open(None)


class Buckets:
    """Records that are sorted into `count` buckets by a field. Each bucket keeps the order in which they came."""

    def __init__(self, pieces: Iterable[np.ndarray], dtype: Any, field: str, count: int, folder: Path | None) -> None:
        self._field, self._count, self._size = field, count, 0
        self._edges: list[np.ndarray] = []  # For each piece, where each of its buckets starts in the records.
        self._records = spooled(map(self._sorted, pieces), dtype, folder)

    def _sorted(self, piece: np.ndarray) -> np.ndarray:
        labels = (piece[self._field] % self._count).astype(np.min_scalar_type(self._count))
        self._edges.append(self._size + arrays.running(np.bincount(labels, minlength=self._count)))
        self._size += len(piece)
        return piece.take(np.argsort(labels, kind="stable")) if self._count > 1 else piece

    def read(self, bucket: int, most: int) -> Iterator[np.ndarray]:
        """Yield one bucket's records, about `most` at a time, since equal records can make it any size."""
        slices = [self._records[edges[bucket] : edges[bucket + 1]] for edges in self._edges]
        for cut in arrays.cuts(np.array(list(map(len, slices)), np.int64), most):
            if len(records := joined(slices[cut], self._records.dtype)):
                yield records
