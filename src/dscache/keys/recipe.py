"""A step's key as a list of named ingredients, which is stored, and the changes between two such recipes."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dscache.display import words
from dscache.display.report import Change
from dscache.keys.walk.graph import NOT_FROM_INDEX
from dscache.observe.clock import TODAY

RULES = 2  # The version of the rules for keys. Raise it when a rule moves a key, and say why in `compare`.
_NEWER_RULE, _NOW_COUNTS = UPGRADE_VERBS = "is keyed by a newer rule", "now counts"  # With these, a token is offered.
_PACKAGE_RULE = (
    "These rows are from before an upgrade of dscache, and the rule changed: now a package that was installed from a"
    " folder or a URL counts by its code, and not by its version alone."
)
_ONCE_MISSED = ("entry ", "seed of ", "setting torch matmul precision")  # Labels of what rules 1 could overlook.
_ONCE_MISSED_RULE = "These rows are from before an upgrade of dscache, which could overlook this."

MEMBER = "member"  # The text of the entry for an item of a set. The item itself is in the entry's path.
WHOLE = "\0\0"  # What follows this in an entry is a long text in full.
_SHOWN_ENTRIES, _SHOWN_LINES = 6, 24
_BATCH_SIZE = "option", "batch_size"
_ORDER = ("function", "class", "value", "file", "library", "option")


@dataclass(frozen=True)
class Ingredient:
    """One function, class, value, library or option in a key. `text` is its source or a summary, without secrets."""

    kind: str
    name: str
    digest: str
    route: tuple[str, ...] = ()
    text: str = ""
    where: str = ""
    seconds: float = field(default=0.0, compare=False)
    label: str = ""  # Its name in the key, which stays the same when it moves to another module.
    digests: dict[str, str] = field(default_factory=dict, hash=False)  # Of each part that is reached.
    entries: dict[str, str] = field(default_factory=dict, hash=False)  # A summary of those, by path.

    def to_json(self) -> dict[str, Any]:
        stored = {**vars(self), "route": list(self.route), "pieces": self.digests}
        del stored["digests"]
        return stored

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Ingredient:
        fields = {**data, "route": tuple(data["route"])}
        return cls(digests=fields.pop("pieces", {}), **fields)


@dataclass(frozen=True)
class Recipe:
    """A key, with its ingredients, the user's modules that they came from, and the version of its rules."""

    key: str
    ingredients: tuple[Ingredient, ...]
    modules: tuple[str, ...] = ()
    rules: int = RULES

    def to_json(self) -> dict[str, Any]:
        ingredients = [ingredient.to_json() for ingredient in self.ingredients]
        return {"key": self.key, "parts": ingredients, "modules": list(self.modules), "rules": self.rules}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Recipe:
        ingredients = tuple(map(Ingredient.from_json, data["parts"]))
        return cls(data["key"], ingredients, tuple(data["modules"]), data.get("rules", 1))


def compare(old: Recipe, new: Recipe) -> list[Change]:
    """The changes from one recipe to another, causes first.

    Ingredients that came or went because of an edit are its effects, and are left out.
    """
    if old.key == new.key:
        return []
    pairs, removed, added = _pair(old.ingredients, new.ingredients)
    is_upgrade = old.rules < new.rules
    packages = _once_counted_by_version(old, new) if is_upgrade else []
    effects = [after for before, after in pairs if packages and _is_effect_of(packages, before, after)]
    edited = [_change(*pair) for pair in pairs if _is_edited(*pair) and pair[1] not in effects]
    edited += [_about(package, _NEWER_RULE, _PACKAGE_RULE) for package in packages]
    switched = {it.name for it in (*added, *removed) if _is_switch(it)}
    if switched & {"batched", "per_row"}:  # These decide whether a key holds the batch size.
        added, removed = ([it for it in some if (it.kind, it.name) != _BATCH_SIZE] for some in (added, removed))
    came = [_addition(it, is_upgrade) for it in added] + list(map(_removal, removed))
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


def _once_counted_by_version(old: Recipe, new: Recipe) -> list[Ingredient]:
    """The libraries of an old recipe that count by their code in a new one, as they came from a folder or a URL."""
    from_url = {it.name for it in new.ingredients if it.kind == "library" and NOT_FROM_INDEX in it.text}
    return [
        it
        for it in old.ingredients
        if it.kind == "library"
        and (it.name in from_url or any(f"{module}.".startswith(f"{it.name}.") for module in new.modules))
    ]


def _is_effect_of(packages: list[Ingredient], old: Ingredient, new: Ingredient) -> bool:
    """Whether two versions of an ingredient may differ only because these packages now count by their code."""
    if old in packages:
        return new.text.startswith(f"{old.text},")
    return _differs_unseen(old, new)


def _pair(
    old: tuple[Ingredient, ...], new: tuple[Ingredient, ...]
) -> tuple[list[tuple[Ingredient, Ingredient]], list[Ingredient], list[Ingredient]]:
    """Match the ingredients of two recipes. Returns the pairs, the removed ones and the added ones.

    Several ingredients may share a name, so those that are equal are matched first.
    """
    pairs, left, right = [], list(old), list(new)
    for fields in (("kind", "name", "digest"), ("kind", "name", "route"), ("kind", "name"), ("label",)):
        waiting: dict[tuple[Any, ...], list[Ingredient]] = {}
        for ingredient in left:
            waiting.setdefault(tuple(getattr(ingredient, name) for name in fields), []).append(ingredient)
        unpaired = []
        for ingredient in right:
            twins = waiting.get(tuple(getattr(ingredient, name) for name in fields))
            if twins:
                pairs.append((twins.pop(0), ingredient))
            else:
                unpaired.append(ingredient)
        left, right = [ingredient for ingredients in waiting.values() for ingredient in ingredients], unpaired
    return pairs, left, right


def _is_edited(old: Ingredient, new: Ingredient) -> bool:
    """Whether a part that both versions of an ingredient have is different."""
    return any(old.digests.get(at, digest) != digest for at, digest in new.digests.items())


def _differs_unseen(old: Ingredient, new: Ingredient) -> bool:
    """Whether two versions of an ingredient differ, though their source and the entries that they show do not."""
    shown = (
        _visible(old.entries[path]) == _visible(new.entries[path]) for path in old.entries.keys() & new.entries.keys()
    )
    return old.digest != new.digest and all(shown) and (new.kind != "function" or old.text == new.text)


def _addition(ingredient: Ingredient, is_upgrade: bool) -> Change:
    """The change for an ingredient that only the new recipe has."""
    if _is_switch(ingredient):
        return Change("option", ingredient.name, "", verb="was switched on")
    if is_upgrade and ingredient.label.startswith(_ONCE_MISSED):
        return _about(ingredient, _NOW_COUNTS, _ONCE_MISSED_RULE)
    return _about(ingredient, _NOW_COUNTS if ingredient.label == TODAY else "is new")


def _removal(ingredient: Ingredient) -> Change:
    if _is_switch(ingredient):
        return Change("option", ingredient.name, "", verb="was switched off")
    return _about(ingredient, "is no longer used")


def _is_switch(ingredient: Ingredient) -> bool:
    return ingredient.kind == "option" and ingredient.text == "True" and "[" not in ingredient.name


def _about(ingredient: Ingredient, verb: str, detail: str = "") -> Change:
    detail = detail or ("" if ingredient.kind in ("function", "class") else ingredient.text)
    return Change(ingredient.kind, ingredient.name, detail, ingredient.route, ingredient.where, verb)


def _change(old: Ingredient, new: Ingredient) -> Change:
    lines = list(_source_diff(old.text, new.text)) if new.kind == "function" else []
    if not lines:
        lines = list(_entry_diff(old, new))
        if len(lines) > _SHOWN_ENTRIES:
            lines[_SHOWN_ENTRIES:] = [f"and {len(lines) - _SHOWN_ENTRIES:,} more"]
    fallback = (
        "its code or a hidden value in it changed" if new.kind == "function" else f"{new.text}: its content changed"
    )
    is_swap = new.kind == "function" and len(new.route) <= 1 and _own_name(old) != _own_name(new)
    verb = f"replaces {old.name}" if is_swap else "changed"
    return Change(new.kind, new.name, "\n".join(lines) or fallback.removeprefix(": "), new.route, new.where, verb)


def _own_name(ingredient: Ingredient) -> str:
    return ingredient.name.rpartition(".")[2]


def _source_diff(old: str, new: str) -> Iterator[str]:
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm=""))[2:] if old and new else []
    changed = [" ..." if line.startswith("@@") else line for line in lines[1:]]
    yield from changed[:_SHOWN_LINES]
    if len(changed) > _SHOWN_LINES:
        yield f" ... {len(changed) - _SHOWN_LINES} more lines"


def _entry_diff(old: Ingredient, new: Ingredient) -> Iterator[str]:
    if list(old.entries) != list(new.entries) and old.entries == new.entries:
        yield "the same entries in another order"
    for path in old.entries | new.entries:
        before, after = old.entries.get(path), new.entries.get(path)
        old_whole, new_whole = ((text or "").partition(WHOLE)[2] for text in (before, after))
        before, after = (text and text.partition(WHOLE)[0] for text in (before, after))
        has_new_words = bool(old_whole and new_whole) and old_whole != new_whole
        if before == after and not has_new_words:
            continue
        name = _visible(path).lstrip(".")
        lead = f"{name}: " if name else ""
        if has_new_words:
            yield "\n".join([*([f"{name}:"] if name else []), *words.as_lines(old_whole, new_whole)])
        elif before is None or after is None:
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
    """An entry's text without the digest at its end."""
    return text.partition("\0")[0]
