"""Types for columns of typed text. A column is a number only if the number gives back the text."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dscache.folder.account import Account

_BOOLEANS = ("true", "false")
_LOOKS_NUMERIC = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+(,[0-9]{3})*([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_LONGEST_NUMBER = 40  # Characters. No longer text could come back from 64 bits.
_LARGEST_INT64 = 2**63 - 1


def typed(name: str, column: pa.ChunkedArray, account: Account, *, semicolons: bool) -> pa.ChunkedArray:
    """`12` becomes a number, and `007`, `1.10` and `NA` stay as they are, with the rest of their column."""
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
    if not odd.isdigit():  # Nobody takes `007` for an amount, so that needs no word.
        account.remarks.append(f"The column {name!r} stays text, because of the value {odd[:_LONGEST_NUMBER]!r}.")
    return column


def _looks_numeric(text: str) -> bool:
    return len(text) <= _LONGEST_NUMBER and bool(_LOOKS_NUMERIC.fullmatch(text))


def _ambiguous(texts: list[str]) -> str | None:
    """Spreadsheets write semicolons where the comma is the decimal mark, and there `1.234` is over a thousand."""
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
