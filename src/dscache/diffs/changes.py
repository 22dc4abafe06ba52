"""Finds the parts in which two values differ, and writes any value in a short form, for both HTML and text."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.diffs import thumbnails
from dscache.diffs.values import LongList, Medium, Outputs
from dscache.display import words
from dscache.display.report import plural, size
from dscache.display.secrets import redact
from dscache.display.words import GAP, Fragment
from dscache.tables import arrays
from dscache.tables.compare import is_same, unequal_rows

MOST_PARTS = 5  # Of one value.
MOST_ITEMS = 8  # Of a list or a dict, wherever one is shown.
LONGEST_TEXT = 240
ITEMS_COMPARED = 300  # From the first that differs. Matching takes time with the square of this.
ITEMS_LOOKED_AT = 10_000  # Likewise, of items that are compared one by one.
NEIGHBOURS = 2  # Equal items on each side of a change.
LONGEST_IN_JSON = 2000  # Characters or items, in all.
NUMBERS_AT_ONCE = 1 << 18
_KEYWORDS = ("None", "True", "False", "nan", "inf")
Items = list[Any] | LongList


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
    if _is_same(before, after):
        return
    if isinstance(before, Medium) or isinstance(after, Medium):
        yield Part(path, before, after)
    elif isinstance(before, str) and isinstance(after, str):
        is_recoded = len(before) < LONGEST_IN_JSON and _composed(before) == _composed(after)
        remark = "the same letters in another Unicode form" if is_recoded else ""
        yield Part(path, before, after, tuple(words.marked(before, after)), remark)
    elif isinstance(before, dict) and isinstance(after, dict):
        for name in after | before:
            yield from _parts(f"{path}.{cut(str(name), 40)}", before.get(name), after.get(name))
    elif isinstance(before, list | LongList) and isinstance(after, list | LongList):
        yield from _list_parts(path, before, after)
    elif _is_number(before) and _is_number(after) and math.isfinite(after - before):
        step = f"{after - before:+,}" if isinstance(after - before, int) else f"{after - before:+.3g}"
        yield Part(path, before, after, remark=step)
    else:
        yield Part(path, before, after)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text[: 4 * LONGEST_IN_JSON])


def _is_same(before: Any, after: Any) -> bool:
    """`is_same`, also for values that hold a `LongList`."""
    if isinstance(before, dict) and isinstance(after, dict):
        return all(_is_same(before.get(name), after.get(name)) for name in before.keys() | after.keys())
    if isinstance(before, list | LongList) and isinstance(after, list | LongList):
        return len(before) == len(after) == _count_same(before, after)
    return is_same(before, after)


def _count_same(before: Items, after: Items) -> int:
    """How many items two lists begin with that are the same."""
    shorter = min(len(before), len(after))
    if not (isinstance(before, LongList) and isinstance(after, LongList)):
        return next((index for index, pair in enumerate(zip(before, after)) if not _is_same(*pair)), shorter)
    step = max(len(before) * NUMBERS_AT_ONCE // max(before.items.nbytes, 1), 1)
    for start in range(0, shorter, step):
        old, new = (it.items.slice(start, min(step, shorter - start)) for it in (before, after))
        if (mask := unequal_rows(old, new, (before.feature, after.feature))).any():
            return start + int(mask.argmax())
    return shorter


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _list_parts(path: str, before: Items, after: Items) -> Iterator[Part]:
    noun = "output row" if isinstance(after, Outputs) else "item"
    if not isinstance(after, Outputs) and (remark := _distance(before, after)):
        yield Part(path, before, after, remark=remark)
    elif len(before) == len(after) and any(map(_is_large, before[:MOST_ITEMS] + after[:MOST_ITEMS])):
        first = _count_same(before, after)
        for index in range(first, min(first + ITEMS_LOOKED_AT, len(after))):
            yield from _parts(f"{path}[{index}]", before[index], after[index])
    else:
        remark = f"{len(before):,} → {plural(len(after), noun)}" if len(before) != len(after) else ""
        yield Part(path, before, after, tuple(_marked_items(before, after)), remark)


def _is_large(item: Any) -> bool:
    return isinstance(item, dict | list | LongList) or (isinstance(item, str) and len(item) > words.CONTEXT)


def _distance(before: Items, after: Items) -> str | None:
    """Describe how far apart two float vectors or matrices of one shape are. None for other lists."""
    (old_shape, old), (new_shape, new) = _floats(before), _floats(after)
    if old is None or new is None or old_shape != new_shape:
        return None
    changed, largest, products = 0, 0.0, np.zeros(3)
    with np.errstate(all="ignore"):
        for start in range(0, len(old), NUMBERS_AT_ONCE):
            a, b = (it.slice(start, NUMBERS_AT_ONCE).to_numpy(zero_copy_only=False).astype(float) for it in (old, new))
            differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
            changed, largest = changed + int(differs.sum()), np.abs(b - a)[differs].max(initial=largest)
            products += (a * b).sum(), (a * a).sum(), (b * b).sum()
        cosine = products[0] / np.sqrt(products[1:]).prod()
    remark = f"{changed:,} of {plural(len(old), 'number')} changed, by at most {largest:.3g}"
    return f"{remark}; cosine similarity {cosine:.6g}" if len(old) > 1 and np.isfinite(cosine) else remark


def _floats(value: Items) -> tuple[list[int], pa.Array | None]:
    """The shape of a vector or matrix of floats, and its numbers in one array. No array for another list."""
    try:
        items = value.items if isinstance(value, LongList) else pa.array(value)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return [], None
    shape = [len(items)]
    while arrays.is_list(items.type) and len(items):
        items, offsets = arrays.unnest(items)
        if np.ptp(np.diff(offsets)):
            return [], None
        shape.append(len(items))
    return shape, items if pa.types.is_floating(items.type) and len(items) else None


def _marked_items(before: Items, after: Items) -> Iterator[Fragment]:
    start = max(_count_same(before, after) - NEIGHBOURS, 0)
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
    return hash(short(item) if isinstance(item, LongList) else repr(item))


def _some(items: Sequence[Any], most: int) -> str:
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
    if isinstance(value, list | LongList | dict):
        return _short_items(value, depth)
    return cut(str(value))


def _short_items(value: Items | dict[Any, Any], depth: int) -> str:
    first = list(islice(value, MOST_ITEMS if depth else 0))
    if isinstance(value, dict):
        shown, brackets = [f"{name}: {short(value[name], depth - 1)}" for name in first], "{{{}}}"
    else:
        shown, brackets = [f"{it:.6g}" if isinstance(it, float) else short(it, depth - 1) for it in first], "[{}]"
    if len(first) == len(value):
        return brackets.format(cut(", ".join(shown)))
    return f"{brackets.format(cut(', '.join([*shown, GAP])))} ({plural(len(value), 'item')})"


def plain(value: Any) -> str:
    """Write a value as `short` does, but a text without quotes if nothing else could look like it."""
    is_text = isinstance(value, str) and value[:1].isalpha() and value == value.strip() and value not in _KEYWORDS
    return cut(value) if is_text else short(value)


def contrast(one: Any, other: Any) -> tuple[str, str]:
    """Write two values in a line each, around the first place where they differ and without credentials."""
    old, new = _contrast(parts(one, other)[0][0])
    return redact(old), redact(new)


def _contrast(part: Part) -> tuple[str, str]:
    lead = f"{GAP}{part.path} = " if part.path else ""
    if not part.fragments:
        remark = f" ({part.remark})" if isinstance(part.after, list) and part.remark else ""
        return lead + short(part.before), lead + short(part.after) + remark
    is_text = isinstance(part.after, str)  # A credential is hidden while it is whole, before the texts are cut.
    fragments = words.marked(redact(part.before), redact(part.after)) if is_text else part.fragments
    old, new = ("".join(text for _, text in words.side(fragments, kind)) for kind in ("removed", "added"))
    return (lead + repr(old), lead + repr(new)) if is_text else (lead + old, lead + new)


def brief(value: Any, room: int = LONGEST_IN_JSON) -> Any:
    """Shorten a value to about `room` characters or items, in a form that JSON can hold."""
    if isinstance(value, str):
        return cut(value, max(room, LONGEST_TEXT))
    if isinstance(value, list | LongList | dict) and not isinstance(value, Medium):
        if not room:
            return short(value, 1)
        each = room // max(len(value), 1)
        if isinstance(value, dict):
            return {str(name): brief(item, each) for name, item in islice(value.items(), room)}
        items = [brief(item, each) for item in value[:room]]
        return items if len(value) <= room else [*items, GAP]
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else short(value)
