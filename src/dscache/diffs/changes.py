"""Finds the parts in which two values differ, and writes any value in a short form, for both HTML and text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import islice
from typing import Any

import numpy as np

from dscache.diffs import thumbnails
from dscache.diffs.values import Medium, Outputs
from dscache.display import words
from dscache.display.report import plural, size
from dscache.display.words import GAP, Fragment
from dscache.tables.compare import is_same

MOST_PARTS = 5  # Of one value.
MOST_ITEMS = 8  # Of a list or a dict, wherever one is shown.
LONGEST_TEXT = 240
ITEMS_COMPARED = 300  # From the first that differs. Matching takes time with the square of this.
NEIGHBOURS = 2  # Equal items on each side of a change.
LONGEST_IN_JSON = 2000  # Characters or items, in all.


@dataclass(frozen=True)
class Part:
    """One place in which two values differ. Its `fragments` show the change, or without them both values do."""

    path: str
    before: Any
    after: Any
    fragments: tuple[Fragment, ...] = ()
    remark: str = ""


def parts(before: Any, after: Any) -> tuple[list[Part], bool]:
    """The first parts that differ, and whether there are more."""
    found = list(islice(_parts("", before, after), MOST_PARTS + 1))
    return found[:MOST_PARTS] or [Part("", before, after)], len(found) > MOST_PARTS


def _parts(path: str, before: Any, after: Any) -> Iterator[Part]:
    if is_same(before, after):
        return
    if isinstance(before, Medium) or isinstance(after, Medium):
        yield Part(path, before, after)
    elif isinstance(before, str) and isinstance(after, str):
        yield Part(path, before, after, tuple(words.marked(before, after)))
    elif isinstance(before, dict) and isinstance(after, dict):
        for name in after | before:
            yield from _parts(f"{path}.{cut(str(name), 40)}", before.get(name), after.get(name))
    elif isinstance(before, list) and isinstance(after, list):
        yield from _list_parts(path, before, after)
    elif _is_number(before) and _is_number(after) and math.isfinite(after - before):
        step = f"{after - before:+,}" if isinstance(after - before, int) else f"{after - before:+.3g}"
        yield Part(path, before, after, remark=step)
    else:
        yield Part(path, before, after)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _list_parts(path: str, before: list[Any], after: list[Any]) -> Iterator[Part]:
    noun = "output row" if isinstance(after, Outputs) else "item"
    if not isinstance(after, Outputs) and (remark := _distance(before, after)):
        yield Part(path, before, after, remark=remark)
    elif len(before) == len(after) and any(map(_is_large, before[:MOST_ITEMS] + after[:MOST_ITEMS])):
        for index, pair in enumerate(zip(before, after)):
            yield from _parts(f"{path}[{index}]", *pair)
    else:
        remark = f"{len(before):,} → {plural(len(after), noun)}" if len(before) != len(after) else ""
        yield Part(path, before, after, tuple(_marked_items(before, after)), remark)


def _is_large(item: Any) -> bool:
    return isinstance(item, dict | list) or (isinstance(item, str) and len(item) > words.CONTEXT)


def _distance(before: list[Any], after: list[Any]) -> str | None:
    """Describe how far apart two float vectors or matrices of one shape are. None for other lists."""
    if not all(isinstance(_first_leaf(value), float) for value in (before, after)):
        return None
    try:
        old, new = np.array(before, float), np.array(after, float)
    except (TypeError, ValueError):
        return None
    if old.shape != new.shape:
        return None
    with np.errstate(all="ignore"):
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
        largest = np.abs(new - old)[differs].max(initial=0)
        cosine = np.vdot(old, new) / (np.linalg.norm(old) * np.linalg.norm(new))
    remark = f"{int(differs.sum()):,} of {plural(old.size, 'number')} changed, by at most {largest:.3g}"
    return f"{remark}; cosine similarity {cosine:.6g}" if old.size > 1 and np.isfinite(cosine) else remark


def _first_leaf(value: Any) -> Any:
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _marked_items(before: list[Any], after: list[Any]) -> Iterator[Fragment]:
    shorter = min(len(before), len(after))
    first = next((index for index, pair in enumerate(zip(before, after)) if not is_same(*pair)), shorter)
    start = max(first - NEIGHBOURS, 0)
    old, new = (items[start : start + ITEMS_COMPARED] for items in (before, after))
    steps = SequenceMatcher(None, list(map(_token, old)), list(map(_token, new)), autojunk=False).get_opcodes()
    is_cut = max(len(before), len(after)) > start + ITEMS_COMPARED
    if is_cut and len(steps) > 2 and steps[-1][0] != "equal":
        steps.pop()  # These items may differ only because both lists were cut there.
    yield Fragment("same", f"[{GAP} " if start else "[")
    for number, (verb, old_start, old_stop, new_start, new_stop) in enumerate(steps[: 2 * MOST_PARTS]):
        yield Fragment("same", " " if number else "")
        if verb == "equal":
            yield Fragment("same", _some(old[old_start:old_stop], 2 * NEIGHBOURS))
        else:
            yield Fragment("removed", _some(old[old_start:old_stop], MOST_ITEMS))
            yield Fragment("added", _some(new[new_start:new_stop], MOST_ITEMS))
    yield Fragment("same", f" {GAP}]" if is_cut or len(steps) > 2 * MOST_PARTS else "]")


def _token(item: Any) -> int:
    return hash(repr(item))


def _some(items: list[Any], most: int) -> str:
    shown = items if len(items) <= most else [*items[: most // 2], ..., *items[-(most // 2) :]]
    return " ".join(GAP if item is ... else cut(short(item), LONGEST_TEXT // 4) for item in shown)


def cut(text: str, most: int = LONGEST_TEXT) -> str:
    return text if len(text) <= most else text[:most] + GAP


def short(value: Any, depth: int = 3) -> str:
    """Write any value in a line or two."""
    if isinstance(value, Medium):
        return thumbnails.describe(value)
    if isinstance(value, str):
        return repr(value) if len(value) <= LONGEST_TEXT else f"{cut(value)!r} ({plural(len(value), 'character')})"
    if isinstance(value, bytes):
        return repr(value) if len(value) <= MOST_ITEMS * 4 else f"{value[:MOST_ITEMS]!r}{GAP} ({size(len(value))})"
    if isinstance(value, list | dict):
        return _short_items(value, depth)
    return cut(str(value))


def _short_items(value: list[Any] | dict[Any, Any], depth: int) -> str:
    first = list(islice(value, MOST_ITEMS if depth else 0))
    if isinstance(value, dict):
        shown, brackets = [f"{name}: {short(value[name], depth - 1)}" for name in first], "{{{}}}"
    else:
        shown, brackets = [f"{it:.6g}" if isinstance(it, float) else short(it, depth - 1) for it in first], "[{}]"
    if len(first) == len(value):
        return brackets.format(cut(", ".join(shown)))
    return f"{brackets.format(cut(', '.join([*shown, GAP])))} ({plural(len(value), 'item')})"


def brief(value: Any, room: int = LONGEST_IN_JSON) -> Any:
    """Shorten a value to about `room` characters or items, in a form that JSON can hold."""
    if isinstance(value, str):
        return cut(value, max(room, LONGEST_TEXT))
    if isinstance(value, list | dict) and not isinstance(value, Medium):
        if not room:
            return short(value, 1)
        each = room // max(len(value), 1)
        if isinstance(value, dict):
            return {str(name): brief(item, each) for name, item in islice(value.items(), room)}
        items = [brief(item, each) for item in value[:room]]
        return items if len(value) <= room else [*items, GAP]
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else short(value)
