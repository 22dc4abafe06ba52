"""The input of a map or a filter: the splits of a dataset, with rows numbered through from the first split on."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dscache.fs.files import digest_json
from dscache.step.sources.block import Block
from dscache.step.sources.media_files import MediaFiles
from dscache.tables import arrays
from dscache.tables.view import DatasetView

HEAVY_ROW_BYTES = 16 << 10  # A column above this, such as one of images, is loaded only for the calls that read it.


@dataclass(frozen=True)
class DatasetSource:
    views: list[DatasetView]

    @cached_property
    def offsets(self) -> np.ndarray:
        """The position of each split's first row, and the count of all rows."""
        return arrays.running([view.rows for view in self.views])

    @cached_property
    def identity(self) -> str:
        return digest_json([view.identity for view in self.views])

    @cached_property
    def media_files(self) -> MediaFiles:
        return MediaFiles(self.views)

    def locate(self, position: int) -> tuple[DatasetView, int]:
        """The split and the row at a position."""
        index = int(np.searchsorted(self.offsets, position, side="right")) - 1
        return self.views[index], position - int(self.offsets[index])

    def place(self, start: int, stop: int) -> str:
        """Describe a range of positions, as in "row 3 to row 7 of train"."""
        (_, first), (view, last) = self.locate(start), self.locate(stop - 1)
        rows = f"row {first} to row {last}" if stop - start > 1 else f"row {first}"
        return f"{rows} of {view.split}" if view.split else rows

    def by_split(self, calls: np.ndarray) -> Iterator[tuple[DatasetView, int, np.ndarray]]:
        """Yield each split that has some of the calls, with its offset and those calls counted from its first row."""
        edges = np.searchsorted(calls[:, 0], self.offsets)
        for view, offset, low, high in zip(self.views, self.offsets.tolist(), edges, edges[1:]):
            if low < high:
                yield view, offset, calls[low:high] - offset

    def blocks(self, calls: np.ndarray, *, batched: bool, names: Collection[str] | None = None) -> Iterator[Block]:
        """Cut calls into blocks, in order of position.

        `names` are the columns that will be read, if that is known. The others are not measured, and are loaded only
        call by call.
        """
        for view, offset, own in self.by_split(calls):
            lengths = own[:, 1] - own[:, 0]
            columns = [name for name in view.features if names is None or name in names]
            unweighed = view.features.keys() - columns
            for cut in arrays.cuts(lengths, 8 * arrays.BLOCK_ROWS, len(own)):  # Weighing takes memory for each row.
                sizes = {name: view.weigh(name, own[cut]) for name in columns}
                for part, heavy in cut_by_size(sizes, lengths[cut]):
                    rows = arrays.ranges(own[cut][part, 0], lengths[cut][part])
                    yield Block(view, offset, rows, lengths[cut][part], batched, heavy | unweighed)


def cut_by_size(sizes: dict[str, np.ndarray], lengths: np.ndarray) -> Iterator[tuple[slice, set[str]]]:
    """Cut calls into runs that fit in a block, each with the columns that are too large to load for a whole block.

    `sizes` has the bytes of each column in each call.
    """
    most = HEAVY_ROW_BYTES * lengths.sum()
    heavy = {name for name, found in sizes.items() if found.sum() > most or found.max() > arrays.JOIN_BYTES}
    weights = sum((found for name, found in sizes.items() if name not in heavy), np.zeros(len(lengths), np.int64))
    for cut in arrays.cuts(weights, most=max(arrays.BLOCK_ROWS // int(lengths.max()), 1)):
        yield cut, heavy
