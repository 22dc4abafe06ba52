"""Splits delimited text into rows, after deciding whether its double quotes enclose values or are part of them.

Spreadsheets and pandas enclose values. Many corpora, such as Common Voice and LJSpeech, use tabs or bars and no quoting
at all. A file does not say which it is, so it is read both ways, "quoted" and "plain", and the two readings are
compared.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dscache.errors import BadValue

_SUFFIX = re.compile(r"\.\w{1,5}$")
_ENCLOSED = re.compile(r'"([^"]|"")*"')


class ParsedRow(NamedTuple):
    """The cells of one row, and the numbers of the first and last lines that it covers."""

    line: int  # The number of its first line.
    last: int
    cells: list[str]


@dataclass(frozen=True)
class Delimited:
    """The lines of a delimited file.

    `lines[0]` is the header, `first` is its number in the file, and `names_at` is the index of the `file_name` column.
    """

    lines: list[str]
    first: int
    delimiter: str
    names_at: int
    origin: str

    def records(self) -> tuple[list[ParsedRow], str]:
        """The header and the rows that are not empty, and a remark if the quotes could be meant the other way."""
        opens_quote = re.compile(f'(^|{re.escape(self.delimiter)}) *"').search
        if not any('"' in line and opens_quote(line) for line in self.lines):
            return self._quoted(), ""
        may_be_plain = self.delimiter != "," and not self._encloses_names and self._are_all_rows()
        try:
            quoted = self._quoted()
        except BadValue:
            if not may_be_plain:
                raise
            return list(self._plain.values()), self._remark(self._first_enclosed(doubled=True), "part of the text")
        if swallowing := self._first_swallowing(quoted):
            if may_be_plain and (self._has_bare_quote() or not self._first_enclosed(doubled=True)):
                return list(self._plain.values()), ""
            raise BadValue(
                f"{self.origin}, line {swallowing.line} opens a double quote that closes in line {swallowing.last}, "
                "and the lines between look like rows of their own. If they are, enclose each value that has a "
                "quote in quotes, and double those inside it. If they are one value, use JSONL."
            )
        return self._better_reading(quoted) if may_be_plain else (quoted, "")

    def _better_reading(self, quoted: list[ParsedRow]) -> tuple[list[ParsedRow], str]:
        """Choose between the quoted and the plain reading of a file for which both are possible."""
        width = len(quoted[0].cells)
        if any(record.last > record.line for record in quoted) or self._first_enclosed(doubled=True):
            return quoted, ""
        joins_cells = any(len(record.cells) < len(self._plain[record.line].cells) == width for record in quoted)
        if joins_cells or self._has_bare_quote():
            return list(self._plain.values()), ""
        if self._encloses_by_a_rule():
            return quoted, self._remark(self._first_enclosed(), "enclosing the value")
        return list(self._plain.values()), self._remark(self._first_enclosed(), "part of the text")

    def _read(self, quoting: int) -> Iterator[ParsedRow]:
        is_spaced = f"{self.delimiter} " in self.lines[0].rstrip()
        options = {"delimiter": self.delimiter, "skipinitialspace": is_spaced, "quoting": quoting, "strict": True}
        reader, line = csv.reader(self.lines, **options), self.first  # type: ignore[arg-type]
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield ParsedRow(line, self.first + reader.line_num - 1, cells)
                line = self.first + reader.line_num
        except csv.Error as error:
            raise BadValue(
                f"{self.origin}, line {line} cannot be read ({error}). A value that starts with a double quote must "
                "end with one, and have those inside it doubled. For very long values, use JSONL."
            ) from None

    def _quoted(self) -> list[ParsedRow]:
        return list(self._read(csv.QUOTE_MINIMAL))

    @cached_property
    def _plain(self) -> dict[int, ParsedRow]:
        """The plain reading, in which each line is a row and quotes are text. By line number."""
        return {record.line: record for record in self._read(csv.QUOTE_NONE)}

    def _name_in(self, record: ParsedRow) -> str:
        return "".join(record.cells[self.names_at : self.names_at + 1]).strip()

    @cached_property
    def _encloses_names(self) -> bool:
        """Whether a heading or a file name is in quotes, which shows that the file uses quoting."""
        header, *rows = self._plain.values()
        named = (self._name_in(row) for row in rows if len(row.cells) == len(header.cells))
        return any(map(_ENCLOSED.fullmatch, [*header.cells, *named]))

    def _are_all_rows(self) -> bool:
        """Whether every line could be a row by itself: it has no cell too many, and names a file if it has too few."""
        header, *rows = self._plain.values()
        width = len(header.cells)
        return all(
            not "".join(row.cells[width:]).strip()
            and (len(row.cells) >= len(_trimmed(header.cells)) or _suffix(self._name_in(row)))
            for row in rows
        )

    def _first_swallowing(self, quoted: list[ParsedRow]) -> ParsedRow | None:
        """The first quoted row whose lines look like several rows, which an unclosed quote may have joined."""
        several = [record for record in quoted if record.last > record.line]
        if not several or self._encloses_names:
            return None
        suffixes, width = {_suffix(self._name_in(record)) for record in quoted[1:]}, len(quoted[0].cells)

        def is_row(line: ParsedRow) -> bool:
            name = self._name_in(line)
            if len(line.cells) < width or " " in name:
                return len(line.cells) > 1 and _suffix(name) in suffixes - {""}
            return bool(_suffix(name)) or "" in suffixes

        for record in several:
            lines = (self._plain.get(number) for number in range(record.line, record.last + 1))
            if sum(is_row(line) for line in lines if line) > 1:
                return record
        return None

    def _cells(self) -> Iterator[tuple[int, str]]:
        return ((record.line, cell) for record in self._plain.values() for cell in record.cells if '"' in cell)

    def _first_enclosed(self, *, doubled: bool = False) -> int | None:
        """The first line that has a cell in quotes.

        With `doubled`, the cell must be empty or contain doubled quotes.
        """
        enclosed = ((line, cell) for line, cell in self._cells() if _ENCLOSED.fullmatch(cell))
        return next((line for line, cell in enclosed if not doubled or '""' in cell), None)

    def _has_bare_quote(self) -> bool:
        """Whether a cell has an undoubled quote inside it, which a program that uses quoting would not write."""
        return any('"' in cell.strip('"').replace('""', "") for _, cell in self._cells())

    def _encloses_by_a_rule(self) -> bool:
        """Whether quotes are around whole columns, or around just the cells with a comma, as Excel writes them."""
        _, *rows = self._plain.values()
        columns = {position for row in rows for position, cell in enumerate(row.cells) if cell.startswith('"')}
        cells = [cell for row in rows for position, cell in enumerate(row.cells) if cell and position in columns]
        are_for_commas = all(cell.startswith('"') == ("," in cell) for cell in cells)
        return (are_for_commas and self.lines[0].endswith("\r\n")) or all(cell.startswith('"') for cell in cells)

    def _remark(self, line: int | None, taken_as: str) -> str:
        if line is None:
            return ""
        return (
            f"{self.origin}, line {line} has a value in double quotes, and the file does not show whether it uses "
            f"quoting. They are taken as {taken_as}. To read it otherwise, pass a pandas table as metadata=."
        )


def _suffix(name: str) -> str:
    found = _SUFFIX.search(name)
    return found[0].lower() if found else ""


def _trimmed(cells: list[str]) -> list[str]:
    """A row's cells without the empty ones at its end."""
    return cells[: max((position + 1 for position, cell in enumerate(cells) if cell.strip()), default=0)]
