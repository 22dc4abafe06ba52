"""Whether a value of a row names a file: by being its path, or by appearing in it, as 7 does in `clips/007.wav`."""

from __future__ import annotations

import os
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_WORDS = re.compile(r"[^\W_]+")
_LAST_WORDS = 12  # Ids stand near the end of a path, and every run of words is tried, which is quadratic.
_BLANK = "\0"  # No path has it.
Value = tuple[str, str]  # A column, and one of its values as text.


class Claim(NamedTuple):
    """A value that appears in a path. `pattern` is the path with a blank for it, or empty if it names the file."""

    value: Value
    pattern: str


class Claimants:
    """The values of one call. With `by_folder`, one that is a folder names all the files in it."""

    def __init__(self, values: Iterable[Value], *, by_folder: bool) -> None:
        self._by_folder = by_folder
        self._by_name: defaultdict[str, list[Value]] = defaultdict(list)
        for value in values:
            name = os.path.basename(os.path.normpath(value[1]))
            for text in {name, _without_padding(os.path.splitext(name)[0])}:
                self._by_name[text].append(value)

    def claims_on(self, path: str) -> list[Claim]:
        name = os.path.basename(path)
        # A bare word may equal a file's name by chance, so it must be the whole path.
        exact = [value for value in self._by_name.get(name, ()) if "." in name or os.path.abspath(value[1]) == path]
        if exact:
            return [Claim(value, "") for value in exact if len(exact) == 1 or _ends_with(path, value[1])]
        return list(self._inside(path))

    def _inside(self, path: str) -> Iterator[Claim]:
        for start, text in _runs_of_words(path):
            number = text.lstrip(string.ascii_letters)  # As in `item7`.
            for value in self._by_name.get(_without_padding(text)) or self._by_name.get(_without_padding(number)) or []:
                if self._by_folder and path.startswith(os.path.abspath(value[1]) + os.sep):
                    yield Claim(value, "")
                # It may be in the path again by design, or by chance.
                yield Claim(value, path[:start] + path[start:].replace(text, _BLANK, 1))
                yield Claim(value, path[:start] + path[start:].replace(text, _BLANK))


def _runs_of_words(path: str) -> Iterator[tuple[int, str]]:
    words = list(_WORDS.finditer(path))[-_LAST_WORDS:]
    for index, first in enumerate(words):
        for last in words[index:]:
            yield first.start(), path[first.start() : last.end()]


def _without_padding(text: str) -> str:
    return (text.lstrip("0") or "0") if text.isdigit() else text


def _ends_with(path: str, text: str) -> bool:
    return path == os.path.abspath(text) or path.endswith(os.sep + os.path.normpath(text).lstrip(os.sep))
