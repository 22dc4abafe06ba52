"""Joins parts of memory-mapped tables into one table, without a copy.

A block is a file and its replays: the Arrow calls that `datasets` repeats on the file when it unpickles the block. A
band is some rows of the table, as blocks side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, cast

import pyarrow as pa
from datasets.table import ConcatenationTable, MemoryMappedTable, TableBlock

from dscache.tables.hf import Segment
from dscache.tables.masked import listed_once, masked_like, unmasked

Replay = tuple[str, tuple[Any, ...], dict[str, Any]]
_NO_METADATA: Replay = ("replace_schema_metadata", (None,), {})
_TABLE_METHODS = (
    "slice",
    "select",
    "drop",
    "remove_column",
    "rename_columns",
    "cast",
    "flatten",
    "replace_schema_metadata",
)


@dataclass(frozen=True)
class BaseSlice:
    """A block as a slice of some columns of a simpler one, which keeps a chain of steps from piling up replays."""

    replays: list[Replay]
    offset: int
    names: dict[str, str] | None  # What each column is called in the simpler block, unless they all keep their names.

    def name_of(self, column: str) -> str:
        return column if self.names is None else self.names[column]


def base_slice(block: MemoryMappedTable) -> BaseSlice:
    """Fold the slices, selections and renamings at the end of a block's replays into one `BaseSlice`."""
    count = len(block.replays)
    while count and _only_arranges(block.replays[count - 1]):
        count -= 1
    kept, offset, names = list(block.replays[:count]), 0, None
    for replay in block.replays[count:]:
        method, arguments, _ = replay
        if method == "slice":
            offset += int(arguments[0])
        elif method == "select":
            names = {name: name if names is None else names[name] for name in arguments[0]}
        elif method in ("drop", "rename_columns") and names is None:
            kept.append(replay)
        elif method == "drop" and names is not None:
            names = {name: source for name, source in names.items() if name not in arguments[0]}
        elif method == "rename_columns" and names is not None:
            names = dict(zip(arguments[0], names.values()))
    return BaseSlice(kept, offset, names)


def _only_arranges(replay: Replay) -> bool:
    method, arguments, options = replay
    if method in ("select", "drop", "rename_columns") and not options:
        return isinstance(arguments[0], list | tuple) and all(isinstance(name, str) for name in arguments[0])
    return method in ("slice", "replace_schema_metadata")


def join(columns: dict[str, list[Segment]], schema: pa.Schema) -> tuple[pa.Table, list[list[MemoryMappedTable]]]:
    """Join the segments of some columns, and return both the Arrow table and its bands of blocks."""
    bases: dict[int, BaseSlice] = {}
    bands = []
    for band in bands_of(columns):
        runs = groupby(band.items(), lambda item: (id(item[1].block), item[1].offset))
        bands.append([_block(dict(run), bases) for _, run in runs])
    sides = ([column for block in band for column in block.table.columns] for band in bands)
    return pa.concat_tables(pa.Table.from_arrays(side, schema=schema) for side in sides), bands


def bands_of(columns: dict[str, list[Segment]]) -> Iterator[dict[str, Segment]]:
    """Cut columns into bands of rows, wherever a segment of any of them ends."""
    ends = {end for segments in columns.values() for end in accumulate(segment.length for segment in segments)}
    edges = sorted(ends | {0})
    lengths = [stop - start for start, stop in zip(edges, edges[1:])] or [0]
    return (dict(zip(columns, band)) for band in zip(*(_cut(segments, lengths) for segments in columns.values())))


def _cut(segments: list[Segment], lengths: list[int]) -> Iterator[Segment]:
    index = used = 0
    for length in lengths:
        while used + length > segments[index].length:
            index, used = index + 1, 0
        yield Segment(segments[index].block, segments[index].column, segments[index].offset + used, length)
        used += length


def _block(segments: dict[str, Segment], bases: dict[int, BaseSlice]) -> MemoryMappedTable:
    """Build one block from segments that are the same rows of the same block."""
    first, names = next(iter(segments.values())), [segment.column for segment in segments.values()]
    if id(first.block) not in bases:
        bases[id(first.block)] = base_slice(first.block)
    base = bases[id(first.block)]
    replays: list[Replay] = [
        *base.replays,
        ("select", (list(map(base.name_of, names)),), {}),
        ("slice", (base.offset + first.offset, first.length), {}),
        ("rename_columns", (list(segments),), {}),
        _NO_METADATA,
    ]
    rows = first.block.table.select(names).slice(first.offset, first.length)
    return MemoryMappedTable(rows.rename_columns(list(segments)).replace_schema_metadata(), first.block.path, replays)


def _empty_block(path: str, schema: pa.Schema) -> MemoryMappedTable:
    """A block of a file that has no rows, and all the columns of a schema."""
    batch = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema.remove_metadata())
    return MemoryMappedTable(pa.Table.from_batches([batch]), path, [("from_batches", ([batch],), {})])


def _staying_joined(method: Callable[..., ConcatenationTable]) -> Callable[..., Joined]:
    def call(table: Joined, *arguments: Any, **options: Any) -> Joined:
        result = method(table, *arguments, **options)
        result.__class__ = Joined  # Making a new one would index all its record batches again.
        return cast(Joined, result).with_lead(table.blocks[0][0])

    return call


class Joined(ConcatenationTable):  # type: ignore[misc]
    """A concatenated table that keeps the order of its columns when it is pickled or concatenated.

    Blocks side by side would forget the order of `select_columns`. Bands take the order of the first band, so this
    table starts with an empty band that has all columns in one block.
    """

    blocks: list[list[TableBlock]]

    def with_lead(self, first: TableBlock) -> Joined:
        """Put the empty band in front if needed. It takes its file, and how that is listed, from `first`."""
        if not self.blocks or len(self.blocks[0]) > 1:
            self.blocks = [[masked_like(first, _empty_block(unmasked(first).path, self.schema))], *self.blocks]
        self.blocks = listed_once(self.blocks)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain table of `datasets`, so that unpickling needs no dscache."""
        return object.__new__, (ConcatenationTable,), self.__getstate__()


for _name in _TABLE_METHODS:
    setattr(Joined, _name, _staying_joined(getattr(ConcatenationTable, _name)))
