"""Finds a folder's metadata files, and joins them into one table."""

from __future__ import annotations

import functools
import json
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dscache.errors import BadValue
from dscache.folder import sheets
from dscache.folder.account import Account, some
from dscache.folder.numbers import typed_column
from dscache.folder.sheets import FILE_NAME, FileColumn, Sheet
from dscache.tables import arrays

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")  # A `metadata.txt` is as likely to be prose.


@dataclass(frozen=True)
class MetadataSource:
    """One table of metadata, and where it came from."""

    sheet: Sheet
    folders: tuple[str, ...]  # Where its paths may start, the likeliest first.
    own_file: str | None = None  # If it lies in the loaded folder.
    split: str | None = None  # Its key, if `metadata=` is a dict.


@dataclass(frozen=True)
class Metadata:
    """All metadata of a folder. `table` has the rows of each source, one source after another."""

    table: pa.Table
    sources: list[MetadataSource]

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each source, and then the number of rows."""
        return arrays.running([source.sheet.table.num_rows for source in self.sources])

    @cached_property
    def source_of(self) -> list[MetadataSource]:
        return [source for source in self.sources for _ in range(source.sheet.table.num_rows)]

    @cached_property
    def is_blank(self) -> np.ndarray:
        """Whether each row has no value at all."""
        return np.asarray(functools.reduce(pc.and_, (column.is_null() for column in self.table.columns)))

    def where(self, row: int) -> str:
        """The file and line of a row, for a message."""
        index = int(self.starts.searchsorted(row, "right")) - 1
        return self.sources[index].sheet.where(row - int(self.starts[index]))


def read(root: str, names: list[str], given: Any, file_column: FileColumn, account: Account) -> Metadata | None:
    """Read the metadata that the `metadata=` argument gives, or else the files named `metadata`. None if there is none.

    The paths in a file that was found by its name are relative to that file's folder.
    """
    if given is None or given is False:
        sources = [
            MetadataSource(sheets.read_file(Path(root, name), name, file_column), (posixpath.dirname(name),), name)
            for name in (_find(names, account) if given is None else [])
        ]
    else:
        tables = given.items() if isinstance(given, Mapping) else [(None, given)]
        sources = [_given_source(root, table, split, file_column) for split, table in tables]
    if not sources:
        if file_column is not None:
            raise BadValue(f"file_column= names a column of the metadata, and {root} has none. Pass it as metadata=.")
        return None
    found = [source.sheet for source in sources]
    account.remarks += [sheet.remark for sheet in found if sheet.remark]
    return Metadata(_joined(found, account), sources)


def locate(root: str, given: str | os.PathLike[str]) -> Path:
    """The absolute path of a metadata file, which may be given from the working folder or from the loaded one."""
    path = Path(given).expanduser()
    return Path(os.path.abspath(path if path.exists() or not (root / path).exists() else root / path))


def _given_source(root: str, given: Any, split: str | None, file_column: FileColumn) -> MetadataSource:
    own_file = None
    if isinstance(given, str | os.PathLike):
        path = locate(root, given)
        own_file = path.relative_to(root).as_posix() if path.is_relative_to(root) else None
        sheet = sheets.read_file(path, os.fspath(given), file_column)
    else:
        sheet = sheets.from_table(given, f"the table for {split!r}" if split else "the metadata table", file_column)
    folders = dict.fromkeys(["", posixpath.dirname(own_file or ""), split or ""])
    return MetadataSource(sheet, tuple(folders), own_file, split)


def _find(names: list[str], account: Account) -> list[str]:
    """The metadata files among a folder's files. Raises if one subfolder has two."""
    called = [name for name in names if "metadata." in name.lower() and Path(name).stem.lower() == "metadata"]
    readable: dict[str, str] = {}
    for name in (name for name in called if name.lower().endswith(TABLE_SUFFIXES)):
        if (other := readable.setdefault(posixpath.dirname(name), name)) != name:
            raise BadValue(f"Both {other} and {name} could be the metadata. Remove one, or choose it with metadata=.")
    if called and not readable:
        account.remarks.append(f"{called[0]} is not read as metadata. For that, save it as CSV, JSONL or Parquet.")
    return list(readable.values())


def _joined(found: list[Sheet], account: Account) -> pa.Table:
    """Join several tables into one.

    CSV text is typed after joining, so `7` in one file and `007` in another both stay text.
    """
    if all(sheet.delimiter for sheet in found):
        semicolons = any(sheet.delimiter == ";" for sheet in found)
        return _typed(_stacked([sheet.table for sheet in found], found), semicolons, account)
    tables = [_typed(one.table, one.delimiter == ";", account) if one.delimiter else one.table for one in found]
    return _stacked(tables, found)


def _typed(table: pa.Table, semicolons: bool, account: Account) -> pa.Table:
    for index, name in enumerate(table.column_names):
        if name != FILE_NAME:
            table = table.set_column(index, name, typed_column(name, table[name], account, semicolons=semicolons))
    return table


def _stacked(tables: list[pa.Table], found: list[Sheet]) -> pa.Table:
    origins = some([sheet.origin for sheet in found])
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        holders = [index for index, table in enumerate(tables) if name in table.column_names]
        columns = [tables[index][name] for index in holders]
        if any(map(_is_nested, columns)) and not _can_join(columns):
            values = [value for column in columns for value in _json_values(column.combine_chunks())]
            joined, start = sheets.json_column(values, name, origins, prefer_struct=True).array, 0
            for index, column in zip(holders, columns):
                place = tables[index].column_names.index(name)
                tables[index] = tables[index].set_column(place, name, joined.slice(start, len(column)))
                start += len(column)
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise BadValue(f"The files {origins} disagree: {error}. Give each column one type in all of them.") from error


def _is_nested(column: pa.ChunkedArray) -> bool:
    return isinstance(column.type, pa.BaseExtensionType) or pa.types.is_nested(column.type)


def _can_join(columns: list[pa.ChunkedArray]) -> bool:
    try:
        pa.concat_tables([pa.table({"column": column}) for column in columns], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _json_values(array: pa.Array) -> list[Any]:
    """The Python values of an array, with the parts that are stored as JSON text parsed again."""

    def parsed(value: Any, kind: pa.DataType) -> Any:
        if value is None:
            return None
        if pa.types.is_struct(kind):
            return {field.name: parsed(value[field.name], field.type) for field in kind}
        if arrays.is_list(kind):
            return [parsed(item, kind.value_type) for item in value]
        return json.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" else value

    return [parsed(value, array.type) for value in array.to_pylist()]
