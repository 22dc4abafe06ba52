"""Lets a result share its input's files after a shuffle or a filter, through an indices mapping.

A dataset has one mapping for all its columns. So to share some, the others must be stored in the order of those files,
with nulls for the rows that are left out. A row that is used several times needs as many copies of the table, which
cost nothing for the shared columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dscache.assemble.gather import ColumnWindow, Gathered, ResultColumn, RowNumbers
from dscache.tables import arrays, digests, spool
from dscache.tables.view import DatasetView

SHARE_BYTES, SHARE_ROW_BYTES = 16 << 20, 512  # Columns beyond both are worth a mapping, which reads slowly.
NULL_BYTES = 16  # About what each row of the table costs the columns that are stored in its order.
WEIGHED_ROWS, FIRST_WEIGHED_ROWS = 4096, 64  # The sizes of the samples of each window.
_PLACE = np.dtype([("source", "i4"), ("position", "i8")])  # Sources count from 1 here, so that zeros are nulls.


@dataclass(frozen=True)
class IndicesMapping:
    """The row of the underlying table for each row of a result, where that table is repeated `copies` times."""

    indices: RowNumbers
    table_rows: int
    copies: int = 1

    def in_table_order(self, values: ResultColumn, folder: Path) -> ResultColumn:
        """Rearrange a column into the order of the underlying table, with nulls for the unused rows."""
        places = spool.zeros(self.table_rows * self.copies, _PLACE, folder)
        for indices, part in zip(self.indices(), values.parts()):
            gathered = part.gather()
            places["source"][indices], places["position"][indices] = gathered.which + 1, gathered.positions

        def gather(some: np.ndarray) -> Gathered:
            return Gathered(values.sources, some["source"] - 1, some["position"])

        return ResultColumn(
            values.sources, lambda: (ColumnWindow(partial(gather, some)) for some in spool.windows(places))
        )


def is_whole(view: DatasetView, rows: RowNumbers) -> bool:
    """Whether `rows` are all the rows of the input's table, in its order."""
    count = 0
    for some in rows():
        if some[0] != count or not arrays.is_run(some):
            return False
        count += len(some)
    return bool(count == view.dataset.data.num_rows)


def mapping_if_worth_it(
    view: DatasetView, shared: list[str], rows: RowNumbers, folder: Path, *, is_filter: bool
) -> IndicesMapping | None:
    """Build a mapping if the `shared` columns are large enough to be worth its slower reads.

    A filter's result has a mapping in `datasets` too, so there it only has to save more than it costs.
    """
    if not is_filter and not _weigh_at_least(view, shared, rows, max(SHARE_BYTES, SHARE_ROW_BYTES * _count(rows))):
        return None
    total, lengths = view.dataset.data.num_rows, list[int]()
    uses = spool.zeros(total, np.int64, folder)

    def with_copies() -> Iterator[np.ndarray]:
        for some in rows():
            copies = uses[some] + digests.occurrences(some)
            np.maximum.at(uses, some, copies + 1)
            lengths.append(len(some))
            yield copies * total + some

    indices, copies = spool.spooled(with_copies(), np.int64, folder), int(uses.max())
    if not _weigh_at_least(view, shared, rows, NULL_BYTES * total * copies):
        return None
    edges = arrays.running(lengths)
    return IndicesMapping(lambda: (indices[start:stop] for start, stop in zip(edges, edges[1:])), total, copies)


def _count(rows: RowNumbers) -> int:
    return sum(map(len, rows()))


def _weigh_at_least(view: DatasetView, names: list[str], rows: RowNumbers, least: int) -> bool:
    """Whether the rows have about `least` bytes or more in these columns, judged from a sample."""
    weight = 0.0
    for some in rows():
        sample = some[:: max(len(some) // WEIGHED_ROWS, 1)]
        for part in filter(len, np.split(sample, [FIRST_WEIGHED_ROWS])):
            weight += sum(int(view.column(name).measure(part).sum()) for name in names) * len(some) / len(sample)
            if weight >= least:
                return True
    return False
