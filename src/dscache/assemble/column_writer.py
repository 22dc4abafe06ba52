"""Decides whether a column's values stay in the chunks that hold them, or are copied to a file of the result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dscache.assemble.gather import ColumnWindow, Gathered, ResultColumn
from dscache.assemble.output_rows import OutputRows
from dscache.store import results
from dscache.store.cache import Version
from dscache.store.results import File
from dscache.store.streams import is_intact, read_stream
from dscache.tables import arrays, hf, spool

MOST_EXTENTS, EXTENT_BYTES = 256, 1 << 20  # More extents than this must be at least that large on average.
TINY_BYTES = 256 << 10  # Copying this much takes about as long as opening a file for it.
JOINED_AT_ONCE = 8
WINDOWS_A_FILE = 4  # About a million rows.


class FileExtent(NamedTuple):
    """Consecutive rows of one column of a file. It becomes an `Extent` once the layout has numbered its files."""

    file: File
    column: str
    offset: int
    length: int


_MOST_COPIES = 256
_copies: dict[tuple[object, ...], tuple[FileExtent, ...]] = {}  # The run after an append merges the same groups again.


@dataclass(frozen=True)
class ColumnWriter:
    version: Version
    is_forced: bool  # The features are those of `features=`.

    def place(self, name: str, values: ResultColumn, feature: hf.Feature, outputs: OutputRows) -> list[FileExtent]:
        """A column's extents, after writing the rows that cannot stay in their chunks. May raise `Misfit`."""
        extents: list[FileExtent] = []
        fitting = [number for number, source in enumerate(values.sources) if source.feature == feature]
        fewest_rows = _fewest_rows(outputs)

        def stays(part: ColumnWindow) -> bool:
            if part.window is None or part.which is None or not np.isin(part.which, fitting).all():
                return False
            return len(part.window) >= fewest_rows * (len(part.which) - 1)

        for is_staying, pieces in groupby(values.parts(), stays):
            if is_staying:
                extents += _in_chunks(pieces, values, outputs)
            else:
                extents += self.write({name: feature}, ([part.gather()] for part in pieces))[name]
        return _joined_neighbours(extents)

    def write(self, features: dict[str, hf.Feature], windows: Iterable[list[Gathered]]) -> dict[str, list[FileExtent]]:
        """Write columns to files that are named by their content, so that after an append only the last are new."""
        extents: dict[str, list[FileExtent]] = {name: [] for name in features}
        for _, some in groupby(enumerate(windows), lambda item: item[0] // WINDOWS_A_FILE):
            lengths: list[int] = []
            batches = (batch for _, columns in some for batch in self._batches(features, columns, lengths))
            file = self._file(_schema(features), batches)
            for name in features:
                extents[name].append(FileExtent(file, name, 0, sum(lengths)))
        return extents

    def _batches(
        self, features: dict[str, hf.Feature], columns: list[Gathered], lengths: list[int]
    ) -> Iterator[pa.RecordBatch]:
        """Yield gathered columns as record batches of bounded size, and append their count of rows to `lengths`."""
        schema, sizes = _schema(features), np.zeros(len(columns[0].which), np.int64)
        lengths.append(len(sizes))
        for column in columns:
            sizes += column.sizes()
        for cut in arrays.cuts(sizes):
            taken = [column.take(cut, kind, forced=self.is_forced) for column, kind in zip(columns, features.values())]
            yield pa.record_batch(taken, schema=schema)

    def write_empty(self, features: dict[str, hf.Feature]) -> dict[str, list[FileExtent]]:
        schema = _schema(features)
        file = self._file(schema, [pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)])
        return {name: [FileExtent(file, name, 0, 0)] for name in features}

    def write_indices(self, windows: Iterable[np.ndarray]) -> File:
        schema = pa.schema({"indices": pa.uint64()})
        return self._file(schema, (pa.record_batch([rows.astype(np.uint64)], schema=schema) for rows in windows))

    def join_tiny(self, columns: dict[str, list[FileExtent]]) -> dict[str, list[FileExtent]]:
        """Merge small extents into fewer files. Each small append adds one, which every hit must open."""
        by_lengths: dict[tuple[int, ...], list[str]] = {}
        for name, extents in columns.items():
            if len(extents) > JOINED_AT_ONCE:
                by_lengths.setdefault(tuple(extent.length for extent in extents), []).append(name)
        joined = dict(columns)
        for names in by_lengths.values():
            joined.update(self._join_alike({name: columns[name] for name in names}))
        return joined

    def _join_alike(self, columns: dict[str, list[FileExtent]]) -> dict[str, list[FileExtent]]:
        """Merge the small extents of columns whose extents end at the same rows."""
        bands: list[tuple[FileExtent, ...]] = []
        for is_tiny, members in groupby(zip(*columns.values()), _is_tiny):
            run = list(members)
            bands += [self._copy(list(columns), run[cut]) for cut in _merge_groups(len(run))] if is_tiny else run
        return dict(zip(columns, map(list, zip(*bands))))

    def _copy(self, names: list[str], bands: list[tuple[FileExtent, ...]]) -> tuple[FileExtent, ...]:
        if len(bands) == 1:
            return bands[0]
        key = self.version, *names, *bands
        if (known := _copies.get(key)) and is_intact(*known[0].file):
            return known
        tables = {file: read_stream(file.path) for file in {extent.file for band in bands for extent in band}}
        sides = ([tables[file][name].slice(offset, length) for file, name, offset, length in band] for band in bands)
        table = pa.concat_tables(pa.table(side, names=names) for side in sides)
        file = self._file(table.schema, arrays.rebatch(table.to_batches()))
        if len(_copies) >= _MOST_COPIES:
            _copies.clear()
        _copies[key] = copy = tuple(FileExtent(file, name, 0, len(table)) for name in names)
        return copy

    def _file(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> File:
        return results.write_columns(self.version, schema, batches)


def _schema(features: dict[str, hf.Feature]) -> pa.Schema:
    return pa.schema({name: hf.arrow_type(feature) for name, feature in features.items()})


def _fewest_rows(outputs: OutputRows) -> float:
    """The average length that runs of rows need to be used from their chunks without a copy."""
    if sum(np.count_nonzero(done["outputs"]) for done in spool.windows(outputs.done)) < MOST_EXTENTS:
        return 0
    chunks = [outputs.chunks[number] for number in outputs.tables]
    return EXTENT_BYTES * sum(chunk.rows for chunk in chunks) / sum(chunk.size for chunk in chunks)


def _in_chunks(pieces: Iterable[ColumnWindow], values: ResultColumn, outputs: OutputRows) -> Iterator[FileExtent]:
    files: dict[int, File] = {}
    for part in pieces:
        assert part.window is not None and part.which is not None
        runs = part.window.chunks, part.which, part.window.firsts, part.window.counts
        for number, which, first, count in zip(*(column.tolist() for column in runs)):
            if number not in files:
                chunk = outputs.chunks[number]
                files[number] = File(chunk.path, chunk.size, chunk.checksum)
            yield FileExtent(files[number], values.sources[which].variant, first, count)


def _joined_neighbours(extents: list[FileExtent]) -> list[FileExtent]:
    joined = extents[:1]
    for extent in extents[1:]:
        last = joined[-1]
        if (extent.file, extent.column, extent.offset) == (last.file, last.column, last.offset + last.length):
            joined[-1] = last._replace(length=last.length + extent.length)
        else:
            joined.append(extent)
    return joined


def _is_tiny(band: tuple[FileExtent, ...]) -> bool:
    return all(extent.file.size < TINY_BYTES for extent in band)


def _merge_groups(count: int) -> Iterator[slice]:
    """Cut items into groups of 1, 8, 64 and so on, largest first, so that one more item changes few groups."""
    start = 0
    while start < count:
        size = 1
        while start + size * JOINED_AT_ONCE <= count:
            size *= JOINED_AT_ONCE
        yield slice(start, start + size)
        start += size
