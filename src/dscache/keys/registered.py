"""Adds to a key the entries of registries that the function may look up."""

from __future__ import annotations

import ast
import re
from typing import Any

from dscache.code import origin
from dscache.keys import lazy, registries, revisions, trees
from dscache.keys.registries import Registry
from dscache.keys.walk import Walk


def add_to_key(walk: Walk) -> None:
    for registry in registries.in_use():
        for name, value in sorted(registry.added().items(), key=lambda entry: entry[0]):
            label = f"{registry.name} {name}"
            if _may_use(walk, registry, name, value) and not walk.ignored.matches(label, name, registry.name):
                walk.extend("value", label, f"entry {label}", value, revisions.REGISTRY)


def _may_use(walk: Walk, registry: Registry, name: str, value: Any) -> bool:
    if registry is registries.SUBCLASSES:
        return _tests_for(walk, *value)
    if registry is registries.OVERLOADS:
        is_counted = walk.has_hashed(value[-1])  # With its dispatcher, where code holds that.
        return origin.library_of(value[0]) in walk.libraries and not is_counted
    if _adds_itself(walk, registry, name):
        return False
    if not {*walk.libraries, *walk.names}.isdisjoint(registry.used_by):
        return True
    if not registry.keywords:
        return False
    is_default = name in ("excel", "strict") and not walk.names.isdisjoint(
        {*registry.places, "DictReader", "DictWriter"}
    )
    return is_default or _spelled(name) in map(_spelled, _strings(walk)) or _chooses_while_running(walk, registry)


def _adds_itself(walk: Walk, registry: Registry, name: str) -> bool:
    """Then the entry is not there before the first call, and the code that makes it is in the key."""
    words, texts = re.findall(r"\w+", name.lower())[-1:], (source.text for source in lazy.sources_in(walk).values())
    return any(re.search(registry.adding, text) and all(word in text.lower() for word in words) for text in texts)


def _tests_for(walk: Walk, base: type, cls: type) -> bool:
    """Whether code names the abstract base or one above it. A class of the user's must be reached too."""
    is_named = any(it.__name__ in walk.names or walk.has_hashed(it) for it in base.__mro__[:-1])
    return is_named and (walk.has_hashed(cls) or not origin.is_user_class(cls))


def _strings(walk: Walk) -> set[str]:
    values = (element.subject for element in walk.elements.values())
    return {it for it in (*walk.strings, *values, *walk.keywords.values()) if type(it) is str and len(it) < 64}


def _spelled(name: str) -> str:
    return name.lower().replace("-", "_")


def _chooses_while_running(walk: Walk, registry: Registry) -> bool:
    """Whether a call takes the name of an entry from anything but a constant."""
    definitions = (trees.definition(element.subject) for element in lazy.sources_in(walk))
    for call in (node for tree in definitions if tree for node in ast.walk(tree) if isinstance(node, ast.Call)):
        first = registry.places.get(trees.last_name(call.func), len(call.args))
        if trees.last_name(call.func) in ("encode", "decode") and "codecs" in trees.names_in(call.func):
            first += 1
        given = [*call.args[first : first + 1], *(it.value for it in call.keywords if it.arg in registry.keywords)]
        if not all(isinstance(argument, ast.Constant) for argument in given):
            return True
    return False
