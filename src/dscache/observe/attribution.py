"""Decides which calls depend on a file that was read: those whose row names it, or else every later call.

A value names a file by being its path, or by appearing in it, as 7 does in `clips/007.wav`.
"""

from __future__ import annotations

import os
import re
import string
import sys
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from dscache.code.origin import project_root
from dscache.fs.contents import COARSE_TICK_NS
from dscache.observe.reads import IN_DOUBT, WRITTEN, Read, Writing, holds, is_path, path_of, read_file, read_place

_WORDS = re.compile(r"[^\W_]+")
_LAST_WORDS = 12  # Ids stand near the end of a path, and every run of words is tried, which is quadratic.
_BLANK = "\0"  # No path has it.
Value = tuple[str, str]  # A column, and one of its values as text.

_PROOF = 2  # One value may be in a path by chance. Two that fill the same blank prove a pattern.
_ENOUGH_VALUES = 8  # Counting on to here ranks a true pattern above one that a few values fit by chance.
_OUTRIGHT = _ENOUGH_VALUES + 1  # A value that is the file's path outranks every pattern.
_MOST_UNDECIDED = 64  # Each new read goes through them all. The oldest beyond these is shared, which is always safe.
_LONGEST_PATH = 1024  # A longer text is prose.
_LONGEST_EXTENSION = 12  # Only a text that ends like a file's name is worth a look at the disk.
_SAMPLED_VALUES, _SAMPLED_TEXTS = 8, 4  # A column holds paths throughout or not at all, so a few values tell.
Answer = tuple[str, ...]  # A read without its stamp.


class PathMatch(NamedTuple):
    """A row's value that appears in a path.

    `pattern` is the path with a blank in place of the value, or empty if the value is the file's path.
    """

    value: Value
    pattern: str


class CallValues:
    """The values of one call, indexed to find them in paths. With `by_folder`, a folder names all the files in it."""

    def __init__(self, values: Sequence[Value], *, by_folder: bool) -> None:
        self._values, self._by_folder = values, by_folder

    @cached_property
    def _by_name(self) -> dict[str, list[Value]]:
        found = defaultdict[str, list[Value]](list)
        for value in self._values:
            name = os.path.basename(os.path.normpath(value[1]))
            for text in {name, _without_padding(os.path.splitext(name)[0])}:
                found[text].append(value)
        return found

    def matches_in(self, path: str) -> list[PathMatch]:
        """The call's values that name a path or appear in it."""
        name = os.path.basename(path)
        # A bare word may equal a file's name by chance, so it must be the whole path.
        exact = [value for value in self._by_name.get(name, ()) if "." in name or os.path.abspath(value[1]) == path]
        if exact:
            return [PathMatch(value, "") for value in exact if len(exact) == 1 or _ends_with(path, value[1])]
        return list(self._inside(path))

    def _inside(self, path: str) -> Iterator[PathMatch]:
        for start, text in _runs_of_words(path):
            number = text.lstrip(string.ascii_letters)  # As in `item7`.
            for value in self._by_name.get(_without_padding(text)) or self._by_name.get(_without_padding(number)) or []:
                if self._by_folder and path.startswith(os.path.abspath(value[1]) + os.sep):
                    yield PathMatch(value, "")
                # It may be in the path again by design, or by chance.
                yield PathMatch(value, path[:start] + path[start:].replace(text, _BLANK, 1))
                yield PathMatch(value, path[:start] + path[start:].replace(text, _BLANK))


def _runs_of_words(path: str) -> Iterator[tuple[int, str]]:
    words = list(_WORDS.finditer(path))[-_LAST_WORDS:]
    for index, first in enumerate(words):
        for last in words[index:]:
            yield first.start(), path[first.start() : last.end()]


def _without_padding(text: str) -> str:
    return (text.lstrip("0") or "0") if text.isdigit() else text


def _ends_with(path: str, text: str) -> bool:
    return path == os.path.abspath(text) or path.endswith(os.sep + os.path.normpath(text).lstrip(os.sep))


class ReadAttribution:
    """Sorts the reads of a step's calls into those of single rows and those that are shared.

    A file that is read once may be kept in memory, so by default every later call depends on it too. A file that a
    value names counts only for the calls with that value. An id may appear in a path by chance, so that read stays
    shared until a second id appears in a path of the same pattern.
    """

    def __init__(self, known: Iterable[Read], *, shares: bool, remembers: bool, by_folder: bool = False) -> None:
        """Start with the `known` reads from before the step. Without `shares`, only files that a row names count.

        `remembers` says that the function has a memo, which may serve a file to a call that never opens it.
        """
        self.shares, self._remembers, self._by_folder = shares, remembers, by_folder
        self._shared = {_answer(read): read for read in known}
        self._undecided: dict[Read, list[PathMatch]] = {}
        self._named: defaultdict[Value, dict[Answer, Read]] = defaultdict(dict)
        self._named_by_column: defaultdict[str, list[Read]] = defaultdict(list)
        self._fitting: defaultdict[tuple[str, str], set[str]] = defaultdict(set)  # Values, by column and pattern.
        self._lock = threading.Lock()
        self._root = os.path.join(project_root(), "")
        self._started = time.time_ns() - COARSE_TICK_NS  # As the slowest clock of a file system would have it.

    @property
    def has_named(self) -> bool:
        return bool(self._named)

    def shared(self) -> list[Read]:
        """The reads that every call from now on depends on."""
        with self._lock:
            return [*self._shared.values(), *self._undecided] if self.shares else []

    def is_news(self, reads: Iterable[Read]) -> bool:
        """Whether any of these reads is not yet among the shared ones."""
        return any(_answer(read) not in self._shared for read in reads)

    def attribute(self, reads: Iterable[Read], values: Sequence[Value]) -> list[Read]:
        """Record the reads of a call with these values. Returns the reads that belong to those values alone."""
        with self._lock:
            if fresh := [read for read in reads if read.kind != WRITTEN and _answer(read) not in self._shared]:
                call_values = CallValues(values, by_folder=self._by_folder)
                for read in fresh:
                    if len(values) == 1 and values[0][1] in (read.name, path_of(read)) and is_path(read.kind):
                        self._give(read, values[0])  # The usual case, which needs no search.
                    else:
                        self._add(read, call_values.matches_in(path) if (path := path_of(read)) else [])
            values = self._remembered(values) if self._remembers else values
            return [read for value in values if value in self._named for read in self._named[value].values()]

    def _remembered(self, values: Sequence[Value]) -> list[Value]:
        """The values whose files a memo may have served to this call: its own, under every column that names files.

        If this call has no known file for such a column, all of that column's files become shared.
        """
        columns = self._named_by_column
        found = dict.fromkeys([*values, *((column, text) for column in columns for _, text in values)])
        for column in columns.keys() - {value[0] for value in values if self._named.get(value)}:
            self._shared.update((_answer(read), read) for read in columns.pop(column))
        return list(found)

    def _add(self, read: Read, matches: list[PathMatch]) -> None:
        for (column, text), pattern in matches:
            if pattern and len(fitting := self._fitting[column, pattern]) < _ENOUGH_VALUES:
                fitting.add(text)
            self._named[column, text][_answer(read)] = read
        self._undecided[read] = matches
        for waiting, its_matches in list(self._undecided.items()):
            best = max(its_matches, key=self._support, default=None)
            if best and self._support(best) >= _PROOF:
                self._decide(waiting, owner=best.value)
            elif best is None or len(self._undecided) > _MOST_UNDECIDED:
                self._decide(waiting, owner=None)

    def _support(self, match: PathMatch) -> int:
        """How sure it is that a value names a file: the count of values that fit the same pattern."""
        return len(self._fitting[match.value[0], match.pattern]) if match.pattern else _OUTRIGHT

    def _decide(self, read: Read, owner: Value | None) -> None:
        """Give an undecided read to one value, or make it shared if `owner` is None."""
        for loser in {match.value for match in self._undecided.pop(read)} - {owner}:
            self._named[loser].pop(_answer(read), None)
        if owner is None:
            self._shared[_answer(read)] = read
        else:
            self._give(read, owner)

    def _give(self, read: Read, owner: Value) -> None:
        self._named[owner][_answer(read)] = read
        if self._remembers:
            self._named_by_column[owner[0]].append(read)

    def returned(self, texts: Iterable[str], reads: Iterable[Read]) -> list[Read]:
        """The reads of the files that a call wrote and names in its output. They must be unchanged for a hit."""
        files = (read for read in reads if read.kind == WRITTEN and read.digest != Writing.FOLDER)
        written = _Written(filter(None, map(path_of, files)))
        paths: list[str] = []
        for text in texts:
            paths += written.named_by(text)
            if self.is_new_file(text):
                paths.append(text)
        return list(dict.fromkeys(read_file(path) for path in paths))

    def note_place(self, texts: Iterable[str]) -> None:
        """Make the calls depend on where the project lies, if one of these returned texts is a full path into it."""
        if any(text.startswith(self._root) for text in texts):
            with self._lock:
                self._shared.setdefault(_answer(place := read_place()), place)

    def is_new_file(self, text: str) -> bool:
        """Whether a text is the path of a file that was written during the step. Native code writes unseen."""
        try:
            return (
                "." in text[-_LONGEST_EXTENSION:] and os.path.isfile(text) and os.stat(text).st_mtime_ns > self._started
            )
        except (OSError, ValueError):
            return False

    def confirmed(self, reads: Iterable[Read]) -> list[Read]:
        """The reads, with each one that no longer holds marked as in doubt."""
        return [read if holds(read) else read._replace(digest=IN_DOUBT, stamp="") for read in reads]


def _answer(read: Read) -> Answer:
    return read[:3]


class _Written:
    """The paths that a call wrote to, sorted by start and by end, since a batch may write and return thousands."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._forwards = sorted(paths)
        self._backwards = sorted(path[::-1] for path in self._forwards)

    def named_by(self, text: str) -> list[str]:
        """The written paths that end with a text, are that text, or lie in the folder that it names."""
        ending, whole = os.sep + os.path.normpath(text).lstrip(os.sep), os.path.abspath(text)
        found = [path[::-1] for path in _starting_with(self._backwards, ending[::-1])]
        found += [path for path in _starting_with(self._forwards, whole)[:1] if path == whole]
        return found + _starting_with(self._forwards, whole + os.sep)


def _starting_with(ordered: list[str], prefix: str) -> list[str]:
    return ordered[bisect_left(ordered, prefix) : bisect_left(ordered, prefix + chr(sys.maxunicode))]


def texts_in(value: Any, *, numbers: bool = True) -> Iterator[str]:
    """Yield the short strings, paths and ids inside a value."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        if 0 < len(text) < _LONGEST_PATH and "\0" not in text and "\n" not in text:
            yield text
    elif isinstance(value, int):
        if numbers:
            yield str(value)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from texts_in(item, numbers=numbers)
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], float if numbers else int | float):
        for item in value:
            yield from texts_in(item, numbers=numbers)


def sample_texts(values: Sequence[Any]) -> list[str]:
    """The short strings in a few of a column's values, which is enough to tell whether it holds paths."""
    sampled = (values[place] for place in range(0, len(values), max(len(values) // _SAMPLED_VALUES, 1)))
    return [text for value in sampled for text in islice(texts_in(value, numbers=False), _SAMPLED_TEXTS)]
