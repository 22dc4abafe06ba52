"""Parses sizes and ages as people type them, such as "20GB" and "2 weeks"."""

from __future__ import annotations

import re

from dscache.errors import BadValue

_NUMBER = r"(\d[\d,_]*\.?\d*(?:e\d+)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgtp])(?:ilo|ega|iga|era|eta|ig)?(i|ibi|ebi)?)?(?:b|bytes?|s)?")
_AGE = re.compile(rf"{_NUMBER}\s*([a-z]+)[\s,]*(?:and\s+)?")
_SECONDS = {
    1: "s sec second",
    60: "m min minute",
    3600: "h hr hour",
    86400: "d day",
    7 * 86400: "w wk week",
    30 * 86400: "mo month",
    365 * 86400: "y yr year",
}
_UNITS = {
    name + ending: seconds for seconds, names in _SECONDS.items() for name in names.split() for ending in ("", "s")
}
del _UNITS["ms"]


def _number(text: str, what: str) -> float:
    """Parse a number in which a comma may separate thousands or be the decimal mark."""
    if "," in text and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
        if not re.fullmatch(r"\d+,\d+", text):
            raise BadValue(f"{what} has the number {text!r}, which is unclear. Write it like 1500 or 1.5.")
        return float(text.replace(",", "."))
    return float(text.replace(",", "").replace("_", ""))


def parse_size(value: str | float, what: str = "The size") -> int:
    """The bytes that a size stands for. "20GB" and "20 g" count in thousands, and "20GiB" in steps of 1,024."""
    match = _SIZE.fullmatch(str(value).strip().strip("\"'").lower())
    if not match:
        raise BadValue(f"{what} is {value!r}, which is not a size. Write it like 500MB, 20GB or 1.5GiB.")
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    return round(_number(match[1], what) * (1024 if match[3] else 1000) ** power)  # type: ignore[no-any-return]


def parse_age(value: str, what: str = "The age") -> float:
    """The seconds that an age such as "30d", "2 weeks" or "1h30m" stands for."""
    text = value.strip().strip("\"'").lower()
    parts = _AGE.findall(text)
    if text != "0" and (not parts or _AGE.sub("", text) or any(unit not in _UNITS for _, unit in parts)):
        raise BadValue(f"{what} is {value!r}, which is not an age. Write it with a unit, like 12h, 30d or 2 weeks.")
    return sum(_number(number, what) * _UNITS[unit] for number, unit in parts)
