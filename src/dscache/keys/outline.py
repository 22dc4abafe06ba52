"""A short description of a value, entry by entry, so that a later miss can say what differs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import MethodType
from typing import Any

from dscache.code import origin
from dscache.code.secrets import HIDDEN, hide_random_words, is_secret_name, redact
from dscache.display.report import plural
from dscache.fs.files import digest_json
from dscache.keys import breakdown
from dscache.keys.breakdown import Breakdown
from dscache.keys.flat import ATOMS
from dscache.keys.values import Hasher

MEMBER = "member"  # The text of an item in a set, which is all in its path.
WHOLE = "\0\0"  # What follows this in an entry is a long text in full.
_MOST = 2000
_SHORTEST_WHOLE = 60  # Characters. With its quotes and its digest, a longer text may not fit an entry.
_MOST_WHOLE, _WHOLE_CHARACTERS = 200, 1 << 20  # In one value.
_SHORT = (ATOMS - {str, bytes}) | {range, slice}


def outline(name: str, at: str, value: Any, hasher: Hasher, root: str | None, secrets: list[str]) -> dict[str, str]:
    """Path -> text. What follows a NUL in a text tells values apart, and is not shown."""
    found = list(islice(_entries(at, value, is_secret_name(name.rpartition(".")[2] + at), hasher, 3), _MOST))
    entries = [(path, text) for path, text, _ in found]
    joined = "\n".join(f"{path}\n{text.partition(chr(0))[0]}" for path, text in entries)
    if redact(joined, secrets) != joined:
        entries = [(_hidden(path, secrets), _hidden(text, secrets)) for path, text in entries]
    wholes = _long_texts([whole for _, _, whole in found], root, secrets)
    return {_short(path, root): _short(text, root) + whole for (path, text), whole in zip(entries, wholes)}


def _long_texts(texts: list[str], root: str | None, secrets: list[str]) -> Iterator[str]:
    """What to store of each, so that an edit anywhere in it can be shown. Many long texts are data, and not kept."""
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
    safe = redact(text, secrets)
    return text if safe == text else f"{safe.partition(chr(0))[0]}\0{digest_json(text)[:8]}"


def _short(text: str, root: str | None) -> str:
    text = text.replace(root, origin.PROJECT) if root else text
    return text if len(text) <= 100 or "\0" in text[:100] else f"{text[:80]}...\0{digest_json(text)[:8]}"


def _entries(path: str, value: Any, secret: bool, hasher: Hasher, depth: int) -> Iterator[tuple[str, str, str]]:
    """The path and summary of each entry, and the value itself if that is a text and no secret."""
    children = list(islice(_children(value, hasher), _MOST)) if depth and not secret else []
    if not children or len(children) == _MOST:
        node = hasher.known(value)
        if type(value) in (list, dict, set) and not value:
            yield path, _a(type(value)), ""
            return
        text = _summary(value, secret)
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


def _children(value: Any, hasher: Hasher) -> Iterator[tuple[str, Any]]:
    node = hasher.known(value)
    if type(value) is Breakdown:
        yield from value.children
    elif hasher.is_custom(value):
        return
    elif issubclass(type(value), dict):
        yield from ((f"[{_summary(key, False)}]", item) for key, item in dict.items(value))
    elif type(value) in (list, tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif type(value) in (set, frozenset):
        yield from ((_summary(item, False), item) for item in value)
    elif type(value) is partial:
        yield from [(".args", value.args), *((f".{name}", item) for name, item in value.keywords.items())]
    elif type(value) is MethodType:
        yield from _children(value.__self__, hasher)
    elif node and node.children:
        yield from ((f".{name}", it) for name, it in breakdown.attributes(value).items() if f".{name}" in node.children)


def _summary(value: Any, secret: bool) -> str:
    """Never the object's own `repr`, which may be slow, or show anything."""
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
