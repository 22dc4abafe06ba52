"""Where each column of a result lies. It is stored, so that a full hit needs no pass over the rows."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetInfo, Features
from datasets.table import MemoryMappedTable

from dscache.files import is_writable, read_sealed, scratch_folder, write_sealed
from dscache.observe.reads import Read, holds
from dscache.store.cache import Version
from dscache.store.streams import StreamFile, is_intact
from dscache.tables import hf
from dscache.tables.view import DatasetView

_OWN_FILE = re.compile(r"(chunks|results)/[\w-]+\.arrow")
Piece = tuple[int, str, int, int]  # A file by its number, a column in it, an offset and a length.


@dataclass(frozen=True)
class Table:
    """One split. A column without pieces is the input's own, `copies` times over."""

    features: dict[str, str]
    columns: dict[str, list[Piece]]
    fingerprint: str
    indices: int | None = None
    copies: int = 1


@dataclass
class Layout:
    tables: list[Table | None] = field(default_factory=list)  # None stands for the input, unchanged.
    files: list[tuple[Path, int, str]] = field(default_factory=list)  # With size and checksum.
    notes: list[str] = field(default_factory=list)

    def add(self, path: Path, size: int, checksum: str) -> int:
        if (path, size, checksum) not in self.files:
            self.files.append((path, size, checksum))
        return self.files.index((path, size, checksum))


@dataclass(frozen=True)
class Result:
    layout: Layout
    rows: int
    seconds: float


def build(layout: Layout, table: Table, source: DatasetView | None, split: Any = None) -> Dataset:
    used = {piece[0] for pieces in table.columns.values() for piece in pieces} | {table.indices}
    blocks = {
        number: MemoryMappedTable.from_file(str(layout.files[number][0])) for number in used if number is not None
    }
    shared = source.segments if source else {}
    columns = {
        name: [hf.Segment(blocks[number], *rest) for number, *rest in pieces] or shared[name] * table.copies  # type: ignore[arg-type]
        for name, pieces in table.columns.items()
    }
    info = source.dataset.info.copy() if source else DatasetInfo()
    info.features = Features({name: hf.load_feature(text) for name, text in table.features.items()})
    indices = None if table.indices is None else blocks[table.indices]
    first = next((segments[0].block.path for segments in columns.values()), None)
    lead = None if first is None or is_writable(os.path.dirname(first)) else _empty_file(info.features)
    return hf.build_dataset(columns, info, source.dataset.split if source else split, indices, table.fingerprint, lead)


def _empty_file(features: Features) -> MemoryMappedTable:
    with StreamFile(scratch_folder()) as file:
        file.append(features.arrow_schema, [])
        file.publish(path := scratch_folder() / f"{file.checksum}.arrow")
    return MemoryMappedTable.from_file(str(path))


def remember(version: Version, name: str, result: Result, reads: list[Read]) -> None:
    files = [
        [os.path.relpath(path, version.folder).replace(os.sep, "/"), *rest]
        for path, *rest in result.layout.files
        if path.is_relative_to(version.folder)
    ]
    if len(files) == len(result.layout.files):
        tables = [table and vars(table) for table in result.layout.tables]
        body = {"tables": tables, "files": files, "notes": result.layout.notes, "reads": list(dict.fromkeys(reads))}
        with suppress(OSError):
            facts = {"rows": result.rows, "seconds": result.seconds}
            write_sealed(version.results / f"{name}.json", {**body, **facts}, sync=False)


def recall(version: Version, name: str) -> Result | None:
    """The stored result, if its files are sound and all that its calls read is still as it was."""
    body = read_sealed(version.results / f"{name}.json")
    if not body or not all(_OWN_FILE.fullmatch(file[0]) for file in body["files"]):
        return None
    files = [(version.folder / path, size, checksum) for path, size, checksum in body["files"]]
    if not all(is_intact(*file) for file in files) or not all(holds(Read(*r)) for r in body["reads"]):
        return None
    layout = Layout([table and Table(**table) for table in body["tables"]], files, body["notes"])
    return Result(layout, body["rows"], body["seconds"])
