"""Everything but the rows that decides a result, as named parts, and what differs between two such recipes."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dscache.keys.outline import MEMBER
from dscache.report import Change

_SHOWN_ENTRIES, _SHOWN_LINES = 6, 24
_ORDER = ("function", "class", "value", "file", "library", "option")


@dataclass(frozen=True)
class Ingredient:
    """A function, class, value, library or option. `text` is its source, or a summary with no secret in it."""

    kind: str
    name: str
    digest: str
    route: tuple[str, ...] = ()
    text: str = ""
    where: str = ""
    seconds: float = field(default=0.0, compare=False)
    label: str = ""  # Stays the same when it moves to another module.
    pieces: dict[str, str] = field(default_factory=dict, hash=False)  # Digests of what is reached of it.
    entries: dict[str, str] = field(default_factory=dict, hash=False)  # An outline of those.


@dataclass(frozen=True)
class Recipe:
    key: str
    ingredients: tuple[Ingredient, ...]
    modules: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        parts = [{**vars(part), "route": list(part.route)} for part in self.ingredients]
        return {"key": self.key, "parts": parts, "modules": list(self.modules)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Recipe:
        parts = tuple(Ingredient(**{**part, "route": tuple(part["route"])}) for part in data["parts"])
        return cls(data["key"], parts, tuple(data["modules"]))


def compare(old: Recipe, new: Recipe) -> list[Change]:
    """What changed, causes first. Parts that came or went with an edit are its effects, and are left out."""
    if old.key == new.key:
        return []
    pairs, removed, added = _pair(old.ingredients, new.ingredients)
    edited = [_change(before, after) for before, after in pairs if _is_edited(before, after)]
    came = [_came(part, "is new") for part in added] + [_came(part, "is no longer used") for part in removed]
    options = [change for change in came if change.kind in ("option", "file")]
    if edited:
        return sorted(edited + options, key=lambda change: _ORDER.index(change.kind))
    changes = came + [_change(before, after) for before, after in pairs if before.digest != after.digest]
    fallback = Change(
        "function",
        new.ingredients[0].name if new.ingredients else "the function",
        "the functions or values that it reaches have swapped places",
    )
    return sorted(changes, key=lambda change: len(change.route)) or [fallback]


def _pair(
    old: tuple[Ingredient, ...], new: tuple[Ingredient, ...]
) -> tuple[list[tuple[Ingredient, Ingredient]], list[Ingredient], list[Ingredient]]:
    """Several parts may share a name, so those that are equal pair off first."""
    pairs, left, right = [], list(old), list(new)
    for fields in (("kind", "name", "digest"), ("kind", "name", "route"), ("kind", "name"), ("label",)):
        waiting: dict[tuple[Any, ...], list[Ingredient]] = {}
        for part in left:
            waiting.setdefault(tuple(getattr(part, name) for name in fields), []).append(part)
        unpaired = []
        for part in right:
            twins = waiting.get(tuple(getattr(part, name) for name in fields))
            pairs.append((twins.pop(0), part)) if twins else unpaired.append(part)
        left, right = [part for parts in waiting.values() for part in parts], unpaired
    return pairs, left, right


def _is_edited(old: Ingredient, new: Ingredient) -> bool:
    return any(old.pieces.get(at, digest) != digest for at, digest in new.pieces.items())


def _came(part: Ingredient, verb: str) -> Change:
    detail = "" if part.kind in ("function", "class") else part.text
    return Change(part.kind, part.name, detail, part.route, part.where, verb)


def _change(old: Ingredient, new: Ingredient) -> Change:
    lines = list(_source_diff(old.text, new.text)) if new.kind == "function" else []
    if not lines:
        lines = list(_entry_diff(old, new))
        lines[_SHOWN_ENTRIES:] = [f"and {len(lines) - _SHOWN_ENTRIES:,} more"] * (len(lines) > _SHOWN_ENTRIES)
    fallback = (
        "its code or a hidden value in it changed" if new.kind == "function" else f"{new.text}: its content changed"
    )
    return Change(new.kind, new.name, "\n".join(lines) or fallback.removeprefix(": "), new.route, new.where)


def _source_diff(old: str, new: str) -> Iterator[str]:
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm=""))[2:] if old and new else []
    changed = [" ..." if line.startswith("@@") else line for line in lines[1:]]
    yield from changed[:_SHOWN_LINES]
    yield from [f" ... {len(changed) - _SHOWN_LINES} more lines"] * (len(changed) > _SHOWN_LINES)


def _entry_diff(old: Ingredient, new: Ingredient) -> Iterator[str]:
    if list(old.entries) != list(new.entries) and old.entries == new.entries:
        yield "the same entries in another order"
    for path in old.entries | new.entries:
        before, after = old.entries.get(path), new.entries.get(path)
        if before == after:
            continue
        name = _visible(path).lstrip(".")
        lead = f"{name}: " if name else ""
        if before is None or after is None:
            text, verb = before or after or "", "added" if before is None else "removed"
            holder, _, item = name[:-1].partition("{")
            yield (
                f"{verb} {item}{f' in {holder}' if holder else ''}"
                if text == MEMBER
                else f"{verb} {lead}{_visible(text)}"
            )
        elif _visible(before) == _visible(after):
            yield f"{lead}{_visible(after)} has other content"
        else:
            yield f"{lead}{_visible(before)} -> {_visible(after)}"


def _visible(text: str) -> str:
    return text.partition("\0")[0]
