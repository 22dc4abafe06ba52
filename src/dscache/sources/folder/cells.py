"""Types for columns of typed text. A column is a number only if the number gives back the text."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa

from dscache.sources.folder.account import Account

_BOOLEANS = {"true": True, "false": False}
_LOOKS_NUMERIC = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_LARGEST_INT64 = 2**63 - 1


def typed(name: str, column: pa.ChunkedArray, account: Account) -> pa.Array | pa.ChunkedArray:
    """`12` becomes a number, and `007`, `1.10` and `NA` stay as they are, with the rest of their column."""
    texts: list[str] = column.drop_null().unique().to_pylist()
    if not texts:
        return column
    if all(text.lower() in _BOOLEANS for text in texts):
        return pa.array([None if text is None else _BOOLEANS[text.lower()] for text in column.to_pylist()])
    if not all(map(_LOOKS_NUMERIC.fullmatch, texts)):
        return column
    if all(map(_is_integer, texts)):
        return column.cast(pa.int64())
    if changed := next((text for text in texts if not _is_float(text)), None):
        if not changed.isdigit():  # Such as `007`, which nobody takes for an amount.
            account.remarks.append(f"The column {name!r} stays text, since a number would not be written {changed}.")
        return column
    return column.cast(pa.float64())


def _is_integer(text: str) -> bool:
    try:
        return str(int(text)) == text and abs(int(text)) <= _LARGEST_INT64
    except ValueError:
        return False


def _is_float(text: str) -> bool:
    try:
        number = float(text)
    except ValueError:
        return False
    return text.lower() == repr(number) or text == np.format_float_positional(number, trim="-")
