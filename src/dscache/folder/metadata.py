"""Finding a folder's metadata, and the file that each of its rows is about."""

from __future__ import annotations

import ntpath
import os
import posixpath
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from dscache.errors import BadValue
from dscache.folder import cells, sheets
from dscache.folder.account import Account, some
from dscache.folder.sheets import FILE_NAME, Sheet
from dscache.fs.urls import has_scheme

_FOUND_UNASKED = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")  # A `metadata.txt` is as likely to be prose.


@dataclass(frozen=True)
class Entry:
    """A row of the metadata. `row` counts through all its files."""

    row: int
    place: str


@dataclass(frozen=True)
class Metadata:
    columns: pa.Table  # Without `file_name`.
    entries: dict[str, Entry]  # By the file's name: as it is on disk, or as listed if it is missing.
    own_files: set[str]


def read(root: str, names: list[str], given: Any, account: Account) -> Metadata | None:
    """`given` is the user's argument. The paths in a file that was found are relative to its own folder."""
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
    called = [name for name in names if "metadata." in name.lower() and Path(name).stem.lower() == "metadata"]
    readable: dict[str, str] = {}
    for name in (name for name in called if name.lower().endswith(_FOUND_UNASKED)):
        if (other := readable.setdefault(posixpath.dirname(name), name)) != name:
            raise BadValue(f"Both {other} and {name} could be the metadata. Remove one, or choose it with metadata=.")
    if called and not readable:
        account.remarks.append(f"{called[0]} is not read as metadata. For that, save it as CSV, JSONL or Parquet.")
    return list(readable.values())


class _Names:
    """The files on disk, found by the ways in which people and systems write their names."""

    def __init__(self, root: str, names: list[str]) -> None:
        self._names = set(names)
        self._roots = [place.replace(os.sep, "/").rstrip("/") + "/" for place in (root, os.path.realpath(root))]

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {_spelling(name): name for name in sorted(self._names)}

    def find(self, typed: str, folder: str, place: str) -> str:
        if (exact := posixpath.join(folder, typed)) in self._names:
            return exact
        name = self._inside(typed, folder, place)
        return name if name in self._names else self._by_spelling.get(_spelling(name), name)

    def _inside(self, typed: str, folder: str, place: str) -> str:
        path = typed.strip().replace("\\", "/")
        if not ntpath.splitdrive(path)[0]:
            path = posixpath.join(folder, path)
        path = posixpath.normpath(path)
        for root in self._roots:
            path = path.removeprefix(root)
        if path.split("/")[0] in ("", "..") or ntpath.splitdrive(path)[0] or has_scheme(typed):
            raise BadValue(
                f"{place}: {typed} leads out of the folder. Move the file inside, and give its path from there."
            )
        return path


def _spelling(name: str) -> str:
    """macOS may store an accent as a character of its own, and cameras write extensions in capitals."""
    stem, extension = posixpath.splitext(unicodedata.normalize("NFC", name))
    return stem + extension.lower()


def _entries(found: list[tuple[str, Sheet]], on_disk: _Names) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    first = 0
    for folder, sheet in found:
        for row, typed in _file_names(sheet):
            entry = Entry(first + row, sheet.place(row))
            name = on_disk.find(typed, folder, entry.place)
            if (earlier := entries.setdefault(name, entry)) is not entry:
                raise BadValue(
                    f"{entry.place}: {name} is listed twice, also at {earlier.place}. Remove one of the two entries."
                )
        first += sheet.table.num_rows
    return entries


def _file_names(sheet: Sheet) -> Iterator[tuple[int, str]]:
    for row, typed in enumerate(sheet.table[FILE_NAME].to_pylist()):
        if isinstance(typed, str) and typed.strip():
            yield row, typed
        elif any(value is not None for value in sheet.table.slice(row, 1).to_pylist()[0].values()):
            raise BadValue(f"{sheet.place(row)} has no path under {FILE_NAME}. Fill it in, or remove the entry.")


def _joined(found: list[Sheet], account: Account) -> pa.Table:
    """Text is given its types last, so that `7` in one split and `007` in another both stay text."""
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
            table = table.set_column(index, name, cells.typed(name, table[name], account, semicolons=semicolons))
    return table
