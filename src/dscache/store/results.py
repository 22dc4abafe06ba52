"""Stores where each column of a finished result lies, so that a full hit needs no pass over the rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from dscache.fs.files import listed, read_sealed, scratch_folder, write_sealed, writing
from dscache.observe.reads import Read
from dscache.store import format
from dscache.store.cache import Version
from dscache.store.format import READS, READS_IN_TABLE, ResultRecord, SplitLayout
from dscache.store.reads import all_hold, batches_of
from dscache.store.streams import StreamFile, is_intact

MOST_LISTED_READS = 256  # More go into a table.
UNSYNCED_BYTES = 256 << 10  # Chunks can give such a file again, and checking it later is quicker than a sync now.
_OWN_FILE = re.compile(r"(chunks|results)/[\w-]+\.arrow")


class File(NamedTuple):
    path: Path
    size: int
    checksum: str


@dataclass
class Layout:
    splits: list[SplitLayout | None] = field(default_factory=list)  # None stands for the input, unchanged.
    files: list[File] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    layout: Layout
    rows: int
    seconds: float


def write_columns(
    version: Version | None, schema: pa.Schema, batches: Iterable[pa.RecordBatch], *, compress: bool = False
) -> File:
    """Store columns that no chunk holds as they are. Without a version, they last as long as this process."""
    folder = version.results if version else scratch_folder()
    try:
        opened = StreamFile(folder)
    except OSError:  # A read-only cache still serves its calls.
        opened = StreamFile(folder := scratch_folder())
    with writing(version.cache.root if version else folder), opened as file:
        file.append(schema, batches, compress=compress)
        file.publish(path := folder / f"{file.checksum}.arrow", sync=file.size > UNSYNCED_BYTES)
    return File(path, file.size, file.checksum)


def remember(version: Version, name: str, result: Result, reads: Iterable[Read]) -> None:
    layout = result.layout
    with suppress(OSError):
        listed_reads, tables = _store_reads(version, iter(reads))
        files = [*layout.files, *tables]
        if all(file.path.is_relative_to(version.folder) for file in files):
            own = [(path.relative_to(version.folder).as_posix(), size, checksum) for path, size, checksum in files]
            record = ResultRecord(layout.splits, own, layout.notes, listed_reads, result.rows, result.seconds)
            write_sealed(version.results / f"{name}.json", format.dump_result(record), sync=False)


def _store_reads(version: Version, reads: Iterator[Read]) -> tuple[list[Read], list[File]]:
    """The reads to list in the record, and the table that has them instead if they are many."""
    first = list(islice(reads, MOST_LISTED_READS + 1))
    if len(first) <= MOST_LISTED_READS:
        return list(dict.fromkeys(first)), []
    table = write_columns(version, READS, batches_of(chain(first, reads)))
    return [Read(READS_IN_TABLE, table.path.name, table.checksum)], [table]


def has(version: Version, name: str) -> bool:
    return (version.results / f"{name}.json").exists()


def recall(version: Version, name: str, holds: Callable[[Read], bool]) -> Result | None:
    """The stored result, if its files are sound and all that its calls read is still as it was."""
    body = read_sealed(version.results / f"{name}.json")
    record = format.load_result(body) if body else None
    if not record or not all(_OWN_FILE.fullmatch(file[0]) for file in record.files):
        return None
    files = [File(version.folder / path, size, checksum) for path, size, checksum in record.files]
    if not all(is_intact(*file) for file in files):
        return None
    is_in_table = [read.kind for read in record.reads] == [READS_IN_TABLE]
    if not (all_hold(files.pop().path, holds) if is_in_table else all(map(holds, record.reads))):
        return None
    return Result(Layout(record.splits, files, record.notes), record.rows, record.seconds)


def forget_all(version: Version) -> None:
    """Have every result assembled again from its calls. Datasets that are open keep their files."""
    for path in listed(version.results):
        if path.suffix == ".json":
            with suppress(OSError):
                path.unlink()
