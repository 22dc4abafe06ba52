"""Groups the elements of a walk into the ingredients that people see, with no secret in them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from types import FunctionType, ModuleType

from dscache.code import origin, source
from dscache.fs.files import digest_json
from dscache.keys import installed, revisions
from dscache.keys.credentials import credentials_near
from dscache.keys.graph import Element
from dscache.keys.outline import outline
from dscache.keys.recipe import Ingredient, Recipe
from dscache.keys.slots import Absent
from dscache.keys.walk import Walk, qualified

_outlines: dict[tuple[str, str, str], dict[str, str]] = {}


def recipe_of(walk: Walk, key: str, more_modules: set[str]) -> Recipe:
    reached = tuple(sorted(name for name in walk.modules | more_modules if name and qualified(name, "")))
    revised = {it.label.removesuffix(" defaults"): it.revision for it in walk.elements.values() if it.revision}
    direct = [*installed.users_packages(reached), *(name for name, it in walk.libraries.items() if it.revision)]
    revised |= dict.fromkeys([revisions.PACKAGES, *(f"library {name}" for name in direct)], revisions.INSTALLED)
    return Recipe(key, tuple(_ingredients(walk)), reached, revised)


def _ingredients(walk: Walk) -> Iterator[Ingredient]:
    groups: dict[str, list[Element]] = {}
    for element in walk.elements.values():
        if element.kind != "method" and not _is_mere_name(element):
            groups.setdefault(element.label.removesuffix(" defaults"), []).append(element)
    secrets = credentials_near(walk)
    yield from (_ingredient(label, elements, walk, secrets) for label, elements in groups.items())
    for name, element in walk.libraries.items():
        if version := element.digest:
            yield Ingredient(
                "library", name, version, element.route, version, "", 0, element.label, {"": version}, {"": version}
            )


def _is_mere_name(element: Element) -> bool:
    """A variable that only names one of the user's functions, classes or modules says nothing of its own."""
    if element.kind != "value" or not isinstance(element.subject, FunctionType | type | ModuleType):
        return False
    is_same = element.slot is None or element.slot.key == element.subject.__name__.rpartition(".")[2]
    return element.subject is Absent or (is_same and (bool(element.uses) or isinstance(element.subject, ModuleType)))


def _ingredient(label: str, elements: list[Element], walk: Walk, secrets: list[str]) -> Ingredient:
    first, entries = elements[0], dict[str, str]()
    for element in elements:
        entries |= _outline(element, walk, secrets) if element.node and element.kind != "file" else {}
    text, where = entries.get("", "").partition("\0")[0], ""
    if first.kind == "function":
        code = first.subject.__code__
        found = source.source_of(code)
        text = found.text.replace(walk.root, origin.PROJECT) if walk.root else found.text
        is_file = found.line and code.co_filename == first.subject.__globals__.get("__file__")
        where = f"{os.path.basename(code.co_filename)}:{found.line}" if is_file else ""
    digests = {element.id.removeprefix(label): element.digest for element in elements}
    seconds = sum(element.seconds for element in elements)
    digest = digest_json(sorted(digests.items()))
    return Ingredient(first.kind, first.name, digest, first.route, text, where, seconds, label, digests, entries)


def _outline(element: Element, walk: Walk, secrets: list[str]) -> dict[str, str]:
    key = element.name, element.at, element.digest
    if key not in _outlines:
        if len(_outlines) > 2000:
            _outlines.clear()
        _outlines[key] = outline(element.name, element.at, element.subject, walk.hasher, walk.root, secrets)
    return _outlines[key]
