"""Reads one table of metadata from CSV and its relatives, JSON Lines, Parquet, or a pandas or Arrow table."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
from datasets import Features

from dscache.errors import BadType, BadValue, StorageError
from dscache.folder.quoting import Delimited
from dscache.tables import encode, hf

FILE_NAME = "file_name"
DELIMITERS = ",;\t|"
HEADER_WITHIN = 100  # The lines that are searched for the header. Titles and notes may come before it.


@dataclass(frozen=True)
class Sheet:
    """One table of metadata, with a column `file_name`."""

    origin: str  # What messages call it.
    table: pa.Table
    lines: Sequence[int] | None = None  # Where each row starts, in a file of text.
    delimiter: str | None = None  # Set for a CSV file, whose cells are still strings.
    remark: str = ""  # For the verdict, if the file could be read in another way too.

    def where(self, row: int) -> str:
        """Where a row is, for a message: the file, and the line or row number."""
        return f"{self.origin}, row {row}" if self.lines is None else f"{self.origin}, line {self.lines[row]}"


def read_file(path: Path, origin: str) -> Sheet:
    if not (reader := READERS.get(path.suffix.lower())):
        raise BadValue(f"{origin} is not a CSV, TSV, JSONL or Parquet file. Save it as one of those.")
    try:
        return reader(path.read_bytes(), origin)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"{origin} cannot be read ({error.strerror or error}). Check the file.") from error


def from_table(table: Any, origin: str = "the metadata table") -> Sheet:
    if hasattr(table, "iloc"):
        try:
            table = pa.Table.from_pandas(table, preserve_index=any(table.index.names))
        except encode.ERRORS as error:
            raise BadValue(f"{origin} cannot be stored: {error}. Give each column values of one type.") from error
    if not isinstance(table, pa.Table):
        raise BadType(f"metadata must be a path, a pandas DataFrame or an Arrow table, not {type(table).__name__}.")
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):  # A category of pandas, for which `datasets` has no feature.
            table = table.set_column(index, field.name, table[index].cast(field.type.value_type))
    return Sheet(origin, table.rename_columns(_column_names(table.column_names, origin)))


def _is_file_name(heading: str) -> bool:
    return re.sub(r"[\s_-]", "", heading).lower() == "filename"


def _column_names(headings: list[str], where: str) -> list[str]:
    """The column names for some headings, with `file_name` spelled our way.

    An empty heading is named as pandas would.
    """
    names = [heading.strip() or f"Unnamed: {index}" for index, heading in enumerate(headings)]
    if FILE_NAME not in names:
        spelled = next(filter(_is_file_name, names), None)
        if spelled is None:
            raise BadValue(f"{where} has the columns {names}. Name the one that holds the files' paths {FILE_NAME}.")
        names[names.index(spelled)] = FILE_NAME
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise BadValue(f"{where} has two columns named {twice!r}. Rename or remove one.")
    return names


def _lines(content: bytes, origin: str) -> list[str]:
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8 or UTF-16, with or without a byte-order mark.
    except UnicodeDecodeError as error:
        line = len((content[: error.start] + b".").splitlines())
        raise BadValue(
            f"{origin}, line {line} is not UTF-8, and its bytes mean different letters in different code pages. "
            'Save the file as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from None
    return io.StringIO(text, newline="").readlines()


def _read_delimited(content: bytes, origin: str) -> Sheet:
    lines = _lines(content, origin)
    start, delimiter, names_at = _find_header(lines, origin)
    ((_, _, headings), *rows), remark = Delimited(lines, start, delimiter, names_at, origin).records()
    names = _column_names(headings, f"{origin}, line {start + 1}")
    records = [(line, cells) for line, _, cells in rows if cells != headings]  # Joined files repeat the header.
    for line, cells in records:
        if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
            raise BadValue(
                f"{origin}, line {line} has {len(cells)} cells, and the header has {len(names)}. "
                f"Put double quotes around a value that holds {delimiter!r}."
            )
    columns = {}
    for index, name in enumerate(names):
        values = [cells[index] or None if index < len(cells) else None for _, cells in records]
        if headings[index].strip() or any(values):
            columns[name] = pa.array(values, pa.string())
    return Sheet(origin, pa.table(columns), [line for line, _ in records], delimiter, remark)


def _find_header(lines: list[str], origin: str) -> tuple[int, str, int]:
    """Find the line that has a cell `file_name`. Returns its index, its delimiter, and the index of that cell."""
    for index, line in enumerate(islice(lines, HEADER_WITHIN)):
        for delimiter in DELIMITERS:
            for position, cell in enumerate(line.split(delimiter)):
                if _is_file_name(cell.strip().strip('"')):
                    return index, delimiter, position
    first = next((line.strip()[:80] for line in lines if line.strip()), "")
    raise BadValue(
        f"{origin} has no column {FILE_NAME}: line 1 is {first!r}. "
        f"Give it a header, and name the column that holds the files' paths {FILE_NAME}."
    )


def _read_json_lines(content: bytes, origin: str) -> Sheet:
    numbered = [(number, line) for number, line in enumerate(_lines(content, origin), 1) if line.strip()]
    rows = [_json_object(line, f"{origin}, line {number}") for number, line in numbered]
    keys = list(dict.fromkeys(chain.from_iterable(rows))) or [FILE_NAME]
    columns = {
        name: _json_column((row.get(key) for row in rows), name, origin)
        for key, name in zip(keys, _column_names(keys, origin))
    }
    schema = Features({name: column.feature for name, column in columns.items()}).arrow_schema
    table = pa.table([column.array for column in columns.values()], schema=schema)
    return Sheet(origin, table, [number for number, _ in numbered])


def _json_object(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{where} is not JSON ({getattr(error, 'msg', error)}). Put one object on each line.") from None
    if not isinstance(row, dict):
        raise BadValue(f'{where} is not a JSON object. Write each line like {{"{FILE_NAME}": "cat.jpg"}}.')
    return row


def _json_column(values: Iterable[Any], name: str, origin: str) -> encode.Encoded:
    try:
        return encode.Inference(strict=False, use_json=hf.Json is not None).build(list(values))
    except encode.ERRORS as error:
        raise BadValue(f"{origin}: {name!r} cannot be stored, as {error}. Give it values of one type.") from error


def _read_parquet(content: bytes, origin: str) -> Sheet:
    try:
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read()
    except pa.ArrowException as error:
        raise BadValue(f"{origin} is not a whole Parquet file ({error}). Write it again.") from error
    indexes = [name for name in table.column_names if name.startswith("__index_level_")]  # From pandas.
    return from_table(table.drop_columns(indexes), origin)


READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], _read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson"], _read_json_lines),
    ".parquet": _read_parquet,
}
