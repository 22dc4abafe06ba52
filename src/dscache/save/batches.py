"""Measures rows by their real bytes, media files included, and hands them out in order with a short look-ahead."""

from __future__ import annotations

import stat
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dscache.fs import contents
from dscache.fs.urls import is_url, local_path
from dscache.save.format import Features
from dscache.save.source_rows import RowRange
from dscache.tables import arrays, hf

BATCH_BYTES = 8 << 20  # The most that is read into memory at once, unless one row is larger.
_LOOK_AHEAD_BYTES = 2 * BATCH_BYTES  # With room to spare: rows may measure larger than when they were stored.
_SETTLE_SECONDS = 0.025  # One tick of a usual file system's clock.


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a `RowRange`, with their sizes and the media files that they name."""

    row_range: RowRange
    first: int
    offsets: np.ndarray  # The running total of the rows' bytes, which is one longer than the rows.
    owners: np.ndarray  # The row of each path, in order.
    paths: np.ndarray
    statuses: np.ndarray  # The `os.stat` of each path, or None.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def features(self) -> Features:
        return self.row_range.features

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.first, self.first + len(self))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def bytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0])

    def cut(self, start: int, stop: int) -> Batch:
        """Some of the rows, counted from the start of this batch. No data is copied."""
        files = slice(*np.searchsorted(self.owners, [self.first + start, self.first + stop]))
        owners, paths, statuses = self.owners[files], self.paths[files], self.statuses[files]
        return Batch(self.row_range, self.first + start, self.offsets[start : stop + 1], owners, paths, statuses)

    def rows_within(self, limit: int) -> int:
        """How many of the first rows fit in `limit` bytes. At least one, however large it is."""
        return max(int(np.searchsorted(self.offsets, self.offsets[0] + limit, side="right")) - 1, 1)


def measure(row_range: RowRange) -> Batch:
    """Add the sizes of media files to the sizes of rows.

    A missing file counts as empty, and is reported when it is read.
    """
    order = np.argsort(row_range.owners, kind="stable")
    owners, paths = row_range.owners[order], np.array(row_range.paths, object)[order]
    statuses = [contents.status_of(local_path(path)) for path in paths]
    sizes = row_range.sizes.copy()
    np.add.at(sizes, owners - row_range.first, np.fromiter(map(_size, paths, statuses), np.int64, len(paths)))
    _let_settle(statuses)
    return Batch(row_range, row_range.first, arrays.running(sizes), owners, paths, np.fromiter(statuses, object))


def _size(path: str, status: contents.Status | None) -> int:
    if status:
        return status.st_size if stat.S_ISREG(status.st_mode) else 0
    try:
        return int(hf.xgetsize(path) or BATCH_BYTES) if is_url(path) else 0
    except Exception:
        return 0


def _let_settle(statuses: list[contents.Status | None]) -> None:
    """Wait a moment if a file was written just now.

    Its digest could not be cached, so the next save would read it again.
    """
    newest = max(filter(None, statuses), key=lambda status: status.st_ctime_ns, default=None)
    if newest and not contents.settled(newest):
        time.sleep(_SETTLE_SECONDS)


class Cursor:
    """A position in the rows of a split, from which the rows that are still to be saved can be looked at."""

    def __init__(self, row_ranges: Iterator[RowRange]) -> None:
        self.position = 0
        self._coming = map(measure, row_ranges)
        self._ahead: deque[Batch] = deque()

    def head(self) -> Batch | None:
        """The next rows, up to the end of their range. None when all rows are saved."""
        return self._at(0)

    def peek(self, skip: int, count: int) -> list[Batch] | None:
        """The `count` rows that start `skip` rows ahead.

        None if there are fewer, or they are too large for one record batch.
        """
        found: list[Batch] = []
        index, start, stop = 0, self.position + skip, self.position + skip + count
        while start < stop:
            if not (batch := self._at(index)):
                return None
            if start < (end := min(batch.first + len(batch), stop)):
                found.append(batch.cut(start - batch.first, end - batch.first))
                start = end
            if count > 1 and sum(part.bytes for part in found) > _LOOK_AHEAD_BYTES:
                return None
            index += 1
        return found

    def advance(self, count: int) -> None:
        self.position += count
        while self._ahead and (head := self._ahead[0]).first < self.position:
            self._ahead.popleft()
            if self.position < head.first + len(head):
                self._ahead.appendleft(head.cut(self.position - head.first, len(head)))

    def _at(self, index: int) -> Batch | None:
        if index == len(self._ahead) and (batch := next(self._coming, None)):
            self._ahead.append(batch)
        return self._ahead[index] if index < len(self._ahead) else None
