"""Reads one table of metadata from CSV and its relatives, JSON Lines, Parquet, or a pandas or Arrow table."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
from datasets import Features

from dscache.errors import BadType, BadValue, StorageError
from dscache.folder.quoting import Delimited
from dscache.tables import arrays, encode, hf

FILE_NAME = "file_name"
FILE_KEY = re.compile(r"((?P<name>.*)[_ ])?file[_ ]name(?P<many>s?)", re.IGNORECASE)  # Any key that may hold paths.
DELIMITERS = ",;\t|"
HEADER_WITHIN = 100  # The lines that are searched for the header. Titles and notes may come before it.
FileColumn = str | int | None  # The argument `file_column`.


@dataclass(frozen=True)
class Sheet:
    """One table of metadata. The column that names each row's file, if there is one, is called `file_name`."""

    origin: str  # What messages call it.
    table: pa.Table
    lines: Sequence[int] | None = None  # Where each row starts, in a file of text.
    delimiter: str | None = None  # Set for a CSV file, whose cells are still strings.
    remark: str = ""  # For the verdict, if the file could be read in another way too.

    def where(self, row: int) -> str:
        """Where a row is, for a message: the file, and the line or row number."""
        return f"{self.origin}, row {row}" if self.lines is None else f"{self.origin}, line {self.lines[row]}"


def read_file(path: Path, origin: str, file_column: FileColumn) -> Sheet:
    if not (reader := READERS.get(path.suffix.lower())):
        raise BadValue(f"{origin} is not a CSV, TSV, JSONL or Parquet file. Save it as one of those.")
    try:
        return reader(path.read_bytes(), origin, file_column)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"{origin} cannot be read ({error.strerror or error}). Check the file.") from error


def from_table(table: Any, origin: str, file_column: FileColumn, lines: Sequence[int] | None = None) -> Sheet:
    if hasattr(table, "iloc"):
        try:
            table = pa.Table.from_pandas(table, preserve_index=any(table.index.names))
        except encode.ERRORS as error:
            raise BadValue(f"{origin} cannot be stored: {error}. Give each column values of one type.") from error
    if not isinstance(table, pa.Table):
        raise BadType(
            "metadata must be a path, a pandas DataFrame or an Arrow table, or a dict of those by split, "
            f"not {type(table).__name__}."
        )
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):  # A category of pandas, for which `datasets` has no feature.
            table = table.set_column(index, field.name, table[index].cast(field.type.value_type))
    is_nested = any(has_file_key(field.type) for field in table.schema)
    table = table.rename_columns(_column_names(table.column_names, origin, file_column, is_nested))
    if FILE_NAME in table.column_names:
        kind = table[FILE_NAME].type
        is_empty = table[FILE_NAME].null_count == table.num_rows
        if not (arrays.is_text(kind) or kind == pa.string_view() or pa.types.is_integer(kind) or is_empty):
            raise BadValue(f"{origin} has {kind} under {file_column or FILE_NAME}. Give each row one path, as text.")
        table = table.set_column(table.column_names.index(FILE_NAME), FILE_NAME, table[FILE_NAME].cast(pa.string()))
    return Sheet(origin, table, lines)


def has_file_key(kind: pa.DataType) -> bool:
    """Whether a struct or a list has a key for paths, at any depth."""
    fields = map(kind.field, range(kind.num_fields))
    return any(FILE_KEY.fullmatch(field.name) or has_file_key(field.type) for field in fields)


def _spelling(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading).lower()


def _column_names(headings: list[str], where: str, file_column: FileColumn, is_nested: bool = False) -> list[str]:
    """The column names for some headings, with `file_name` for the one that names each row's file.

    An empty heading is named as pandas would. `is_nested` says that there are paths further down.
    """
    names = [heading.strip() or f"Unnamed: {index}" for index, heading in enumerate(headings)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise BadValue(f"{where} has two columns named {twice!r}. Rename or remove one.")
    if isinstance(file_column, int):
        chosen = names[file_column] if file_column < len(names) else None
    elif (chosen := file_column or FILE_NAME) not in names:
        chosen = next((name for name in names if _spelling(name) == _spelling(file_column or FILE_NAME)), None)
    if chosen is None and (file_column is not None or not (is_nested or any(map(FILE_KEY.fullmatch, names)))):
        raise BadValue(
            f"{where} has no column {file_column or FILE_NAME}, but {names}. "
            "Name the one that holds the files' paths with file_column=."
        )
    return [FILE_NAME if name == chosen else f"{name}_1" if name == FILE_NAME else name for name in names]


def decode(content: bytes, origin: str) -> str:
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8 or UTF-16, with or without a byte-order mark.
    except UnicodeDecodeError as error:
        line = len((content[: error.start] + b".").splitlines())
        raise BadValue(
            f"{origin}, line {line} is not UTF-8, and its bytes mean different letters in different code pages. "
            'Save the file as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from None


def _lines(content: bytes, origin: str) -> list[str]:
    return io.StringIO(decode(content, origin), newline="").readlines()


def _read_delimited(content: bytes, origin: str, file_column: FileColumn = None) -> Sheet:
    lines = _lines(content, origin)
    if not any(map(str.strip, lines)):
        raise BadValue(f"{origin} is empty. Give it a header and rows, or pass metadata=False.")
    text = (
        _add_header(lines, origin, file_column)
        if isinstance(file_column, int)
        else _find_header(lines, origin, file_column)
    )
    ((_, _, headings), *rows), remark = text.records()
    names = _column_names(headings, f"{origin}, line {text.first or 1}", file_column)
    records = [(line, cells) for line, _, cells in rows if cells != headings]  # Joined files repeat the header.
    for line, cells in records:
        if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
            raise BadValue(
                f"{origin}, line {line} has {len(cells)} cells, and the {'header' if text.first else 'first row'} has "
                f"{len(names)}. Put double quotes around a value that holds {text.delimiter!r}."
            )
    columns = {}
    for index, name in enumerate(names):
        values = [cells[index] or None if index < len(cells) else None for _, cells in records]
        if headings[index].strip() or any(values):
            columns[name] = pa.array(values, pa.string())
    return Sheet(origin, pa.table(columns), [line for line, _ in records], text.delimiter, remark)


def _find_header(lines: list[str], origin: str, file_column: str | None) -> Delimited:
    """The lines from the header on. That is the first with a cell for `file_column`, or else for any other paths."""
    wanted = _spelling(file_column or FILE_NAME)
    cells = [
        (index, delimiter, position, cell.strip().strip('"').strip())
        for index, line in enumerate(islice(lines, HEADER_WITHIN))
        for delimiter in DELIMITERS
        for position, cell in enumerate(line.split(delimiter))
    ]
    found = [cell for cell in cells if _spelling(cell[3]) == wanted]
    if not found and file_column is None:
        found = [cell for cell in cells if FILE_KEY.fullmatch(cell[3]) and not set(cell[3]) & set(DELIMITERS)]
    if found:
        index, delimiter, position, _ = found[0]
        return Delimited(lines[index:], index + 1, delimiter, position, origin)
    first = next((line.strip()[:200] for line in lines if line.strip()), "")
    raise BadValue(
        f"{origin} has no column {file_column or FILE_NAME}: line 1 is {first!r}. Name the column that holds the "
        "files' paths with file_column=. If the file has no header, give its position, such as file_column=0."
    )


def _add_header(lines: list[str], origin: str, file_column: int) -> Delimited:
    """The lines of a file that has no header, after one that names the columns by their positions.

    The delimiter is the one that most lines have, and of those the one that comes first.
    """
    sample = list(islice((line for line in lines if line.strip(f"{DELIMITERS} \r\n")), HEADER_WITHIN)) or [""]
    delimiter = max(DELIMITERS, key=lambda one: (sum(one in line for line in sample), -sample[0].find(one)))
    width = len(next(csv.reader(sample)) if delimiter == "," else sample[0].split(delimiter))
    header = delimiter.join(f"column_{position}" for position in range(width or 1))
    return Delimited([f"{header}\n", *lines], 0, delimiter, file_column, origin)


def _read_json_lines(content: bytes, origin: str, file_column: FileColumn = None) -> Sheet:
    numbered = [(number, line) for number, line in enumerate(_lines(content, origin), 1) if line.strip()]
    rows = [_json_object(line, f"{origin}, line {number}") for number, line in numbered]
    keys = list(dict.fromkeys(chain.from_iterable(rows))) or [str(file_column or FILE_NAME)]
    columns = {key: json_column([row.get(key) for row in rows], key, origin) for key in keys}
    schema = Features({name: column.feature for name, column in columns.items()}).arrow_schema
    table = pa.table([column.array for column in columns.values()], schema=schema)
    return from_table(table, origin, file_column, [number for number, _ in numbered])


def _json_object(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{where} is not JSON ({getattr(error, 'msg', error)}). Put one object on each line.") from None
    if not isinstance(row, dict):
        raise BadValue(f'{where} is not a JSON object. Write each line like {{"{FILE_NAME}": "cat.jpg"}}.')
    return row


def json_column(values: list[Any], name: str, origin: str, *, prefer_struct: bool = False) -> encode.Encoded:
    """Convert JSON values to a column.

    Objects whose keys differ are kept as JSON. With `prefer_struct`, or if they name files, they get all the keys.
    """
    inference = encode.Inference(strict=False, use_json=hf.Json is not None)
    try:
        column = inference.build(values)
    except encode.ERRORS as error:
        raise BadValue(f"{origin}: {name!r} cannot be stored, as {error}. Give it values of one type.") from error
    if inference.mixed and (prefer_struct or any(map(_names_files, values))):
        with suppress(*encode.ERRORS):
            return encode.Inference(strict=False).build(values)
    return column


def _names_files(value: Any) -> bool:
    if isinstance(value, dict):
        return any(FILE_KEY.fullmatch(key) or _names_files(inner) for key, inner in value.items())
    return isinstance(value, list) and any(map(_names_files, value))


def _read_parquet(content: bytes, origin: str, file_column: FileColumn = None) -> Sheet:
    try:
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read()
    except pa.ArrowException as error:
        raise BadValue(f"{origin} is not a whole Parquet file ({error}). Write it again.") from error
    indexes = [name for name in table.column_names if name.startswith("__index_level_")]  # From pandas.
    return from_table(table.drop_columns(indexes), origin, file_column)


READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], _read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson"], _read_json_lines),
    ".parquet": _read_parquet,
}
