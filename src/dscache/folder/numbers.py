"""Turns a column of CSV text into booleans or numbers, where that loses nothing."""

from __future__ import annotations

import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from dscache.folder.account import Account

_BOOLEANS = ("true", "false")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,4})?")
_INTEGER = re.compile(r"0|[-+]?[1-9][0-9]{0,18}")
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_LOOKS_NUMERIC = re.compile(r"[-+]?(\d*[.,\uff0e])?\d+([,.\s']\d{3})*([.,]\d+)?([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_LONGEST_NUMBER = 60  # Characters. Longer text is not even tried.
_EXACT_DIGITS = 15  # A float holds any number of this many digits.
_LARGEST_INT64 = 2**63 - 1


def typed_column(name: str, column: pa.ChunkedArray, account: Account, *, semicolons: bool) -> pa.ChunkedArray:
    """Convert a column of CSV text to booleans or numbers, unless that would lose something.

    `3.50`, `5E-01` and `NaN` are numbers. One `007` or `NA`, or both `1.1` and `1.10`, keep the whole column as text.
    """
    bare = pc.utf8_trim_whitespace(column)
    bare = pc.if_else(pc.equal(bare, ""), None, bare)
    distinct = bare.drop_null().unique()
    texts: list[str] = distinct.to_pylist()
    if texts and all(text.lower() in _BOOLEANS for text in texts):
        return pc.equal(pc.utf8_lower(bare), "true")
    finite = [text for text in texts if not _NOT_FINITE.fullmatch(text)]
    is_all_nan = texts == ["NaN"]  # Alone, `Nan` may be a name and `nan` a language.
    if 2 * sum(map(_looks_numeric, finite)) <= len(finite) and not is_all_nan:
        return column
    if all(_INTEGER.fullmatch(text) and abs(int(text)) <= _LARGEST_INT64 for text in texts):
        odd, numbers = _telephone_number(texts), pa.array(map(int, texts), pa.int64())
    else:
        point = "," if semicolons and _has_decimal_commas(finite) else "."
        finite = [text.replace(point, ".") for text in finite]
        misfits = (text for text in finite if not _fits_float(text))
        odd = min(misfits, key=lambda text: bool(_DECIMAL_COMMA.fullmatch(text)), default=None)  # The strangest.
        odd = odd or _telephone_number(finite) or _twin(finite) or _thousands(finite, is_likely=semicolons)
        odd = odd and odd.replace(".", point)
        numbers = None if odd else pa.array((float(text.replace(point, ".")) for text in texts), pa.float64())
        if point == "," and not odd:
            account.remarks.append(f"The column {name!r} is read as numbers with decimal commas.")
    if odd is None:
        return pc.take(numbers, pc.index_in(bare, distinct))
    if not (odd.isascii() and odd.isdigit()):  # A value such as `007` is clearly an id, and needs no remark.
        account.remarks.append(f"The column {name!r} stays text, because of the value {odd[:_LONGEST_NUMBER]!r}.")
    return column


def _looks_numeric(text: str) -> bool:
    return len(text) <= _LONGEST_NUMBER and bool(_NUMBER.fullmatch(text) or _LOOKS_NUMERIC.fullmatch(text))


def _fits_float(text: str) -> bool:
    """Whether text is a number with no leading zero, whose digits a float gives back."""
    if len(text) > _LONGEST_NUMBER or not _NUMBER.fullmatch(text):
        return False
    if len(text) <= _EXACT_DIGITS and "e" not in text.lower():
        return True
    number, exact = float(text), Decimal(text)
    if exact == Decimal(repr(number)):
        return True
    as_long = f"{number:.{len(exact.as_tuple().digits) - 1}e}"  # As `%.17g` and numpy's `%.18e` write it.
    return not text.lstrip("+-").isdigit() and exact == Decimal(as_long)


def _telephone_number(texts: list[str]) -> str | None:
    """A whole number such as `+47`, in a column where no minus shows that the plus is only a sign."""
    signed = next((text for text in texts if text[0] == "+" and text[1:].isdigit()), None)
    return None if signed is None or any(text[0] == "-" for text in texts) else signed


def _twin(texts: list[str]) -> str | None:
    """A value such as `1.10` in a column that has `1.1` too, from which it could no longer be told apart."""
    seen: dict[str, str] = {}
    for text in texts:
        if "." in text and "e" not in text.lower() and (other := seen.setdefault(text.rstrip("0"), text)) != text:
            return max(text, other, key=len)
    return None


def _has_decimal_commas(texts: list[str]) -> bool:
    """Whether most values have one comma, and none a point. A few such as `1,5` among whole numbers may be lists."""
    commas = sum(bool(_DECIMAL_COMMA.fullmatch(text)) for text in texts)
    return 2 * commas > len(texts) and not any("." in text for text in texts)


def _thousands(texts: list[str], *, is_likely: bool) -> str | None:
    """A value such as `1.234` whose point may separate thousands.

    That is likely where CSV files use semicolons. Elsewhere it takes both `1.200` and `7`, which no script writes.
    """
    with_points = [text for text in texts if "." in text]
    if not with_points or not all(map(_MAY_BE_THOUSANDS.fullmatch, with_points)):
        return None
    padded = next((text for text in with_points if text[-1] == "0"), None)
    is_mixed = any("." not in text and text != "0" for text in texts)
    return with_points[0] if is_likely else padded if is_mixed else None
