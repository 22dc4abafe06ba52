"""Turns the elements of a walk into the ingredients of a recipe: short descriptions, with credentials hidden."""

from __future__ import annotations

import ast
import inspect
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

from dscache.code import modules, origin, source, trees
from dscache.display.report import plural
from dscache.display.secrets import HIDDEN, hide_random_words, is_secret_name, redact, remember, secrets_in
from dscache.fs.files import digest_json
from dscache.keys.hash import breakdown
from dscache.keys.hash.breakdown import Breakdown
from dscache.keys.hash.hasher import Hasher
from dscache.keys.hash.plain_data import ATOMS
from dscache.keys.hash.slots import Absent
from dscache.keys.recipe import MEMBER, WHOLE, Ingredient, Recipe
from dscache.keys.walk.graph import Element
from dscache.keys.walk.walker import Walk, qualified
from dscache.object_search import Named, search

_summaries: dict[tuple[str, str, str], dict[str, str]] = {}

_MOST_ENTRIES = 2000
_SHORTEST_WHOLE = 60  # Characters. A longer text may not fit its entry, and is also stored in full.
_MOST_WHOLE, _WHOLE_CHARACTERS = 200, 1 << 20  # In one value.
_SHORT = (ATOMS - {str, bytes}) | {range, slice}

_DEEPEST_CREDENTIAL, _WIDEST = 4, 64  # Credentials lie in configs and clients, not in large data.
_MOST_VALUES = 20_000


def recipe_of(walk: Walk, key: str, more_modules: set[str]) -> Recipe:
    """The recipe for a finished walk. `more_modules` are modules that its values were imported from."""
    reached = tuple(sorted(name for name in walk.found.modules | more_modules if name and qualified(name, "")))
    return Recipe(key, tuple(_ingredients(walk)), reached)


def _ingredients(walk: Walk) -> Iterator[Ingredient]:
    groups: dict[str, list[Element]] = {}
    for element in walk.found.elements.values():
        if element.kind != "method" and not _is_mere_name(element):
            groups.setdefault(element.label.removesuffix(" defaults"), []).append(element)
    secrets = _credentials_near(walk)
    yield from (_ingredient(label, elements, walk, secrets) for label, elements in groups.items())
    for name, element in walk.found.libraries.items():
        if version := element.digest:
            yield Ingredient(
                "library", name, version, element.route, version, "", 0, element.label, {"": version}, {"": version}
            )


def _is_mere_name(element: Element) -> bool:
    """Whether an element is only the variable that holds a function, class or module of the same name."""
    if element.kind != "value" or not isinstance(element.subject, FunctionType | type | ModuleType):
        return False
    is_same = element.slot is None or element.slot.key == element.subject.__name__.rpartition(".")[2]
    return element.subject is Absent or (is_same and (bool(element.uses) or isinstance(element.subject, ModuleType)))


def _ingredient(label: str, elements: list[Element], walk: Walk, secrets: list[str]) -> Ingredient:
    first, entries = elements[0], dict[str, str]()
    for element in elements:
        entries |= _summary_of(element, walk, secrets) if element.node and element.kind != "file" else {}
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


def _summary_of(element: Element, walk: Walk, secrets: list[str]) -> dict[str, str]:
    """The entries that describe an element's value, remembered by its digest."""
    key = element.name, element.at, element.digest
    if key not in _summaries:
        if len(_summaries) > 2000:
            _summaries.clear()
        _summaries[key] = _describe(element.name, element.at, element.subject, walk.hasher, walk.root, secrets)
    return _summaries[key]


def _describe(name: str, at: str, value: Any, hasher: Hasher, root: str | None, secrets: list[str]) -> dict[str, str]:
    """Describe a value entry by entry, as a dict from path to text, so that a later miss can say what differs.

    What follows a NUL in a text tells values apart, and is not shown.
    """
    found = list(islice(_entries(at, value, is_secret_name(name.rpartition(".")[2] + at), hasher, 3), _MOST_ENTRIES))
    entries = [(path, text) for path, text, _ in found]
    joined = "\n".join(f"{path}\n{text.partition(chr(0))[0]}" for path, text in entries)
    if redact(joined, secrets) != joined:
        entries = [(_hidden(path, secrets), _hidden(text, secrets)) for path, text in entries]
    wholes = _long_texts([whole for _, _, whole in found], root, secrets)
    return {_short(path, root): _short(text, root) + whole for (path, text), whole in zip(entries, wholes)}


def _long_texts(texts: list[str], root: str | None, secrets: list[str]) -> Iterator[str]:
    """Yield for each text the full copy to store, or "". With a copy, an edit anywhere in it can be shown.

    A value with very many long texts is data, and none of them is kept.
    """
    long = [text for text in texts if len(text) >= _SHORTEST_WHOLE]
    room = _WHOLE_CHARACTERS if len(long) <= _MOST_WHOLE else 0
    for text in texts:
        if not _SHORTEST_WHOLE <= len(text) <= room:
            yield ""
            continue
        room -= len(text)
        safe = hide_random_words(redact(text, secrets), text)
        yield WHOLE + (safe.replace(root, origin.PROJECT) if root else safe)


def _hidden(text: str, secrets: list[str]) -> str:
    """A text with its credentials hidden, and then a digest so that a change to them still shows."""
    safe = redact(text, secrets)
    return text if safe == text else f"{safe.partition(chr(0))[0]}\0{digest_json(text)[:8]}"


def _short(text: str, root: str | None) -> str:
    text = text.replace(root, origin.PROJECT) if root else text
    return text if len(text) <= 100 or "\0" in text[:100] else f"{text[:80]}...\0{digest_json(text)[:8]}"


def _entries(path: str, value: Any, secret: bool, hasher: Hasher, depth: int) -> Iterator[tuple[str, str, str]]:
    """Yield the path and short text of each entry of a value, and the entry itself if it is a string and no secret."""
    children = list(islice(_labelled_parts(value, hasher), _MOST_ENTRIES)) if depth and not secret else []
    if not children or len(children) == _MOST_ENTRIES:
        node = hasher.known(value)
        if type(value) in (list, dict, set) and not value:
            yield path, _a(type(value)), ""
            return
        text = _short_text(value, secret)
        text += f"\0{node.digest.hex()[:8]}" if node and "\0" not in text else ""
        yield path, text, value if type(value) is str and not secret else ""
    elif type(value) in (set, frozenset):
        yield path, _a(type(value)), ""
        yield from sorted((f"{path}{{{label}}}", MEMBER, "") for label, _ in children)
    else:
        yield from [(path, _a(type(value)), "")] if type(value) is not Breakdown else []
        previous: Any = None
        for label, child in children:
            is_named = label[1:2].isdigit() and type(previous) in (str, bytes)  # The second of a pair, or after a flag.
            name = repr(previous[:60]) if is_named and (len(children) == 2 or previous[:2] == "--") else label
            yield from _entries(path + label, child, is_secret_name(name), hasher, depth - 1)
            previous = child


def _labelled_parts(value: Any, hasher: Hasher) -> Iterator[tuple[str, Any]]:
    node = hasher.known(value)
    if type(value) is Breakdown:
        yield from value.children
    elif hasher.is_custom(value):
        return
    elif issubclass(type(value), dict):
        yield from ((f"[{_short_text(key, False)}]", item) for key, item in dict.items(value))
    elif type(value) in (list, tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif type(value) in (set, frozenset):
        yield from ((_short_text(item, False), item) for item in value)
    elif type(value) is partial:
        yield from [(".args", value.args), *((f".{name}", item) for name, item in value.keywords.items())]
    elif type(value) is MethodType:
        yield from _labelled_parts(value.__self__, hasher)
    elif node and node.children:
        yield from ((f".{name}", it) for name, it in breakdown.attributes(value).items() if f".{name}" in node.children)


def _short_text(value: Any, secret: bool) -> str:
    """A few words for a value. An unknown object's `repr` is never used, as it may be slow or show a secret."""
    cls = type(value)
    if cls in (str, bytes):
        return f"{HIDDEN}\0{digest_json(repr(value[:2000]))[:8]}" if secret else repr(value[:2000])
    if cls in _SHORT and (cls is not int or value.bit_length() < 1000):
        return repr(value)
    if issubclass(cls, PurePath) or cls.__module__ in ("re", "datetime", "decimal"):
        return HIDDEN if secret else repr(value)
    if issubclass(cls, type) or cls.__name__ in ("function", "builtin_function_or_method", "module"):
        return str(value.__name__)
    if origin.module_of(cls).partition(".")[0] in ("numpy", "torch", "pandas", "pyarrow", "xarray") and hasattr(
        cls, "shape"
    ):
        dtype = f", {value.dtype}" if hasattr(cls, "dtype") else ""
        return (
            str(value)
            if hasattr(cls, "item") and not value.shape
            else f"{cls.__name__} of shape {tuple(value.shape)}{dtype}"
        )
    if cls in (list, tuple, dict, set, frozenset):
        return f"a {cls.__name__} of {plural(len(value), 'item')}"
    member = breakdown.attributes(value).get("_name_")
    return f"{cls.__name__}.{member}" if isinstance(member, str) else _a(cls)


def _a(cls: type) -> str:
    return f"{'an' if cls.__name__[:1].lower() in 'aeio' else 'a'} {cls.__name__}"


def _credentials_near(walk: Walk) -> list[str]:
    """The strings that the user's code names as credentials, so that copies can be hidden under any name.

    They are in the variables of the user's modules, or inside the values that the walk has reached.
    """
    roots = [(it.name.rpartition(".")[2] + it.at, it.subject) for it in walk.found.elements.values()]
    found = secrets_in([*modules.user_namespaces(), *({name: value} for name, value in roots if type(value) is str)])
    roots += [("", receiver) for receiver in walk.receivers]
    for name, value in search(roots, _parts_of, most=_MOST_VALUES + len(roots), deepest=_DEEPEST_CREDENTIAL):
        if is_secret_name(name):
            found += secrets_in([{"holder": {name: value}}])
    for credential in found:
        remember(credential)
    return found


def _parts_of(_: str, value: Any) -> list[Named]:
    parts: list[Named] = []
    if type(value) not in ATOMS:
        with suppress(Exception):  # A function may have no signature.
            parts += _named_parts(value)
    return parts


def _named_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the items, arguments or attributes of a value, each under the name that may mark it as a credential."""
    cls = type(value)
    if cls is breakdown.Breakdown:
        yield from value.children
    elif issubclass(cls, dict):
        yield from ((key, part) for key, part in islice(dict.items(value), _WIDEST) if type(key) is str)
    elif cls in (list, tuple, set, frozenset):
        yield from (("", part) for part in islice(value, _WIDEST))
    elif cls is partial:
        yield from [("", value.func), *value.keywords.items()]
        yield from zip(inspect.signature(value.func).parameters, value.args)
    elif cls is MethodType:
        yield "", value.__self__
    elif not issubclass(cls, type | ModuleType | FunctionType):
        fed = _fed_by_credentials(cls) if origin.is_user_class(cls) else {}
        yield from ((fed.get(name, name), part) for name, part in islice(breakdown.attributes(value).items(), _WIDEST))


def _fed_by_credentials(cls: type) -> dict[str, str]:
    """Map each attribute to its parameter, where a constructor has a line like `self._k = api_key`."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__ if origin.is_user_class(base))
    definitions = filter(None, (trees.definition(it) for it in constructors if type(it) is FunctionType))
    assignments = (
        node for tree in definitions for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign)
    )
    return {
        trees.last_name(node.targets[0] if isinstance(node, ast.Assign) else node.target): name
        for node in assignments
        if node.value
        for name in filter(is_secret_name, trees.names_in(node.value))
    }
