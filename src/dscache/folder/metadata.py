"""Finds a folder's metadata files, matches their rows to the media files, and gives CSV columns their types."""

from __future__ import annotations

import ntpath
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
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
from dscache.folder.sheets import FILE_NAME, Sheet
from dscache.fs.urls import has_scheme

_FOUND_UNASKED = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")  # A `metadata.txt` is as likely to be prose.
_BOOLEANS = ("true", "false")
_LOOKS_NUMERIC = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+(,[0-9]{3})*([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_LONGEST_NUMBER = 40  # Characters. No longer text could come back from 64 bits.
_LARGEST_INT64 = 2**63 - 1


@dataclass(frozen=True)
class MetadataRow:
    """Where a file's metadata is: its `row` in the joined table, and its file and line for messages."""

    row: int
    where: str


@dataclass(frozen=True)
class Metadata:
    """All metadata of a folder, joined into one table. `own_files` are the files that it was read from."""

    columns: pa.Table  # Without `file_name`.
    entries: dict[str, MetadataRow]  # By the file's name: as it is on disk, or as listed if it is missing.
    own_files: set[str]


def read(root: str, names: list[str], given: Any, account: Account) -> Metadata | None:
    """Read the metadata that the `metadata=` argument gives, or else the files named `metadata`. None if there is none.

    The paths in a file that was found by its name are relative to that file's folder.
    """
    if given is False:
        return None
    if given is None:
        own_files = _find(names, account)
        found = [(posixpath.dirname(name), sheets.read_file(Path(root, name), name)) for name in own_files]
    elif isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        path = Path(os.path.abspath(path if path.exists() or not (root / path).exists() else root / path))
        own_files = [path.relative_to(root).as_posix()] if path.is_relative_to(root) else []
        found = [("", sheets.read_file(path, os.fspath(given)))]
    else:
        own_files, found = [], [("", sheets.from_table(given))]
    if not found:
        return None
    account.remarks += [sheet.remark for _, sheet in found if sheet.remark]
    entries = _entries(found, _Names(root, names))
    columns = _joined([sheet for _, sheet in found], account).drop_columns(FILE_NAME)
    return Metadata(columns, entries, set(own_files))


def _find(names: list[str], account: Account) -> list[str]:
    """The metadata files among a folder's files. Raises if one subfolder has two."""
    called = [name for name in names if "metadata." in name.lower() and Path(name).stem.lower() == "metadata"]
    readable: dict[str, str] = {}
    for name in (name for name in called if name.lower().endswith(_FOUND_UNASKED)):
        if (other := readable.setdefault(posixpath.dirname(name), name)) != name:
            raise BadValue(f"Both {other} and {name} could be the metadata. Remove one, or choose it with metadata=.")
    if called and not readable:
        account.remarks.append(f"{called[0]} is not read as metadata. For that, save it as CSV, JSONL or Parquet.")
    return list(readable.values())


class _Names:
    """Finds the file on disk that a path in the metadata means, despite backslashes, `./` and other spellings."""

    def __init__(self, root: str, names: list[str]) -> None:
        self._names = set(names)
        self._roots = [path.replace(os.sep, "/").rstrip("/") + "/" for path in (root, os.path.realpath(root))]

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {_spelling(name): name for name in sorted(self._names)}

    def find(self, typed: str, folder: str, where: str) -> str:
        if (exact := posixpath.join(folder, typed)) in self._names:
            return exact
        name = self._inside(typed, folder, where)
        return name if name in self._names else self._by_spelling.get(_spelling(name), name)

    def _inside(self, typed: str, folder: str, where: str) -> str:
        """A path from the metadata, made relative to the loaded folder. Raises if it leads out of that folder."""
        path = typed.strip().replace("\\", "/")
        if not ntpath.splitdrive(path)[0]:
            path = posixpath.join(folder, path)
        path = posixpath.normpath(path)
        for root in self._roots:
            path = path.removeprefix(root)
        if path.split("/")[0] in ("", "..") or ntpath.splitdrive(path)[0] or has_scheme(typed):
            raise BadValue(
                f"{where}: {typed} leads out of the folder. Move the file inside, and give its path from there."
            )
        return path


def _spelling(name: str) -> str:
    """A file name with accents composed and the extension in lower case, since macOS and cameras vary in those."""
    stem, extension = posixpath.splitext(unicodedata.normalize("NFC", name))
    return stem + extension.lower()


def _entries(found: list[tuple[str, Sheet]], on_disk: _Names) -> dict[str, MetadataRow]:
    entries: dict[str, MetadataRow] = {}
    first = 0
    for folder, sheet in found:
        for row, typed in _file_names(sheet):
            entry = MetadataRow(first + row, sheet.where(row))
            name = on_disk.find(typed, folder, entry.where)
            if (earlier := entries.setdefault(name, entry)) is not entry:
                raise BadValue(
                    f"{entry.where}: {name} is listed twice, also at {earlier.where}. Remove one of the two entries."
                )
        first += sheet.table.num_rows
    return entries


def _file_names(sheet: Sheet) -> Iterator[tuple[int, str]]:
    for row, typed in enumerate(sheet.table[FILE_NAME].to_pylist()):
        if isinstance(typed, str) and typed.strip():
            yield row, typed
        elif any(value is not None for value in sheet.table.slice(row, 1).to_pylist()[0].values()):
            raise BadValue(f"{sheet.where(row)} has no path under {FILE_NAME}. Fill it in, or remove the entry.")


def _joined(found: list[Sheet], account: Account) -> pa.Table:
    """Join several tables into one.

    CSV text is typed after joining, so `7` in one file and `007` in another both stay text.
    """
    if all(sheet.delimiter for sheet in found):
        semicolons = any(sheet.delimiter == ";" for sheet in found)
        return _typed(_stacked([sheet.table for sheet in found], found), semicolons, account)
    tables = [_typed(one.table, one.delimiter == ";", account) if one.delimiter else one.table for one in found]
    return _stacked(tables, found)


def _stacked(tables: list[pa.Table], found: list[Sheet]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        origins = some([sheet.origin for sheet in found])
        raise BadValue(f"The files {origins} disagree: {error}. Give each column one type in all of them.") from error


def _typed(table: pa.Table, semicolons: bool, account: Account) -> pa.Table:
    for index, name in enumerate(table.column_names):
        if name != FILE_NAME:
            table = table.set_column(index, name, typed_column(name, table[name], account, semicolons=semicolons))
    return table


def typed_column(name: str, column: pa.ChunkedArray, account: Account, *, semicolons: bool) -> pa.ChunkedArray:
    """Convert a column of CSV text to booleans or numbers, if no value would lose anything by that.

    `12` becomes a number. One `007`, `1.10` or `NA` keeps its whole column as text.
    """
    bare = pc.utf8_trim_whitespace(column)
    texts: list[str] = bare.drop_null().unique().to_pylist()
    if not texts:
        return column
    if all(text.lower() in _BOOLEANS for text in texts):
        return pc.equal(pc.utf8_lower(bare), "true")
    if all(map(_is_integer, texts)):
        return bare.cast(pa.int64())
    if 2 * sum(map(_looks_numeric, texts)) <= len(texts):
        return column
    odd = next((text for text in texts if not _is_float(text)), None)
    if odd is None and semicolons:
        odd = _ambiguous(texts)
    if odd is None:
        return bare.cast(pa.float64())
    if not odd.isdigit():  # A value such as `007` is clearly an id, and needs no remark.
        account.remarks.append(f"The column {name!r} stays text, because of the value {odd[:_LONGEST_NUMBER]!r}.")
    return column


def _looks_numeric(text: str) -> bool:
    return len(text) <= _LONGEST_NUMBER and bool(_LOOKS_NUMERIC.fullmatch(text))


def _ambiguous(texts: list[str]) -> str | None:
    """A value such as `1.234` whose point may separate thousands, as it does where CSV files use semicolons.

    None if there is none.
    """
    with_points = [text for text in texts if "." in text]
    return with_points[0] if with_points and all(map(_MAY_BE_THOUSANDS.fullmatch, with_points)) else None


def _is_integer(text: str) -> bool:
    try:
        return str(int(text)) == text and abs(int(text)) <= _LARGEST_INT64
    except ValueError:
        return False


def _is_float(text: str) -> bool:
    if not _looks_numeric(text) or "," in text or text.count(".") > 1:
        return False
    number = float(text)
    return text.lower() == repr(number) or text == np.format_float_positional(number, trim="-")
