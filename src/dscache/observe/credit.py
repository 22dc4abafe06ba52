"""Who depends on a file that was read: the rows that name it, or every later call."""

from __future__ import annotations

import json
import os
import re
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from dscache.code.origin import project_root
from dscache.observe.reads import IN_DOUBT, Read, holds, path_of, read_file, read_place

_WORDS = re.compile(r"[^\W_]+")
_PENDING = 64
Value = tuple[str, str]  # A column, and one of its values as text.


class Claim(NamedTuple):
    """A value that appears in a path. `pattern` is the rest of the path, or empty if the value names the file."""

    value: Value
    pattern: str


class ReadCredit:
    """A file that is read once may be kept in memory, so a call also depends on the reads before it.

    Those of a file that a value names go only to the calls with that value. An id that merely appears in a path may
    be chance, until a second id appears in a path of the same pattern.
    """

    def __init__(self, known: Iterable[Read], *, shares: bool, remembers: bool, by_folder: bool = False) -> None:
        """`known` reads were made before the step. Without `shares`, only files that a row names count.

        `remembers` says that the function has a memo, which may serve a file to a call that never opens it.
        """
        self.shares, self._remembers = shares, remembers
        self._shared = {read[:3]: read for read in known}
        self._columns: defaultdict[str, list[Read]] = defaultdict(list)  # The reads that each column names.
        self._named: defaultdict[Value, dict[tuple[str, ...], Read]] = defaultdict(dict)
        self._patterns: dict[tuple[str, str], set[str]] = {}
        self._pending: dict[Read, list[Claim]] = {}
        self._by_folder, self._lock = by_folder, threading.Lock()
        self._root = os.path.join(project_root(), "")
        self._since = time.time_ns() - 2_000_000_000

    @property
    def has_named(self) -> bool:
        return bool(self._named)

    def shared(self) -> list[Read]:
        with self._lock:
            return [*self._shared.values(), *self._pending] if self.shares else []

    def is_news(self, reads: Iterable[Read]) -> bool:
        return any(read[:3] not in self._shared for read in reads)

    def credit(self, reads: Iterable[Read], values: Sequence[Value]) -> list[Read]:
        """Note the reads of a call with these values, and return the ones that are its own."""
        with self._lock:
            fresh = [read for read in reads if read.kind != "written" and read[:3] not in self._shared]
            index = _index(values) if fresh else {}
            for read in fresh:
                self._assign(read, list(self._claims(read, index)))
            values = self._remembered(values) if self._remembers else values
            return [read for value in values if value in self._named for read in self._named[value].values()]

    def _remembered(self, values: Sequence[Value]) -> list[Value]:
        """A memo serves a file that another column named, or one that we cannot tell from this call's values."""
        found = dict.fromkeys([*values, *((column, text) for column in self._columns for _, text in values)])
        for column in self._columns.keys() - {value[0] for value in values if self._named.get(value)}:
            self._shared.update((read[:3], read) for read in self._columns.pop(column))
        return list(found)

    def _assign(self, read: Read, claims: list[Claim]) -> None:
        for value, pattern in claims:
            if pattern and len(seen := self._patterns.setdefault((value[0], pattern), set())) < 8:
                seen.add(value[1])
            self._named[value][read[:3]] = read
        self._pending[read] = claims
        for waiting, its_claims in list(self._pending.items()):
            best = max(its_claims, key=self._support, default=None)
            confirmed = best is not None and self._support(best) > 1
            if confirmed or best is None or len(self._pending) > _PENDING:
                del self._pending[waiting]
                for value in {claim.value for claim in its_claims} - ({best.value} if best and confirmed else set()):
                    self._named[value].pop(waiting[:3], None)
                if not confirmed:
                    self._shared[waiting[:3]] = waiting
                elif best and self._remembers:
                    self._columns[best.value[0]].append(waiting)

    def _support(self, claim: Claim) -> int:
        return len(self._patterns[claim.value[0], claim.pattern]) if claim.pattern else 9

    def _claims(self, read: Read, index: Mapping[str, list[Value]]) -> Iterator[Claim]:
        path = path_of(read)
        if path is None:
            return
        name = os.path.basename(path)
        if exact := [value for value in index.get(name, ()) if "." in name or os.path.abspath(value[1]) == path]:
            yield from (Claim(value, "") for value in exact if _ends_with(path, value[1]) or len(exact) == 1)
            return
        words = list(_WORDS.finditer(path))[-12:]
        for first, left in enumerate(words):
            for right in words[first:]:
                text = path[left.start() : right.end()]
                for value in index.get(_plain(text), ()) or index.get(_plain(text.lstrip(_LETTERS)), ()):
                    if self._by_folder and path.startswith(os.path.abspath(value[1]) + os.sep):
                        yield Claim(value, "")
                    for count in (1, -1):  # It may be in the path again by design, or by chance.
                        yield Claim(value, path[: left.start()] + path[left.start() :].replace(text, "\0", count))

    def returned(self, texts: Iterable[str], reads: Iterable[Read]) -> list[Read]:
        """The files that a call made and named in its output, which must still be there for a hit."""
        written = sorted(path for read in reads if read.kind == "written" and (path := path_of(read)))
        backwards, paths = sorted(path[::-1] for path in written), []
        for text in texts:
            ending = os.sep + os.path.normpath(text).lstrip(os.sep)
            paths += [path[::-1] for path in _starting_with(backwards, ending[::-1])]
            whole = os.path.abspath(text)
            paths += [path for path in _starting_with(written, whole)[:1] if path == whole]
            paths += _starting_with(written, whole + os.sep) + [text] * self.is_new_file(text)
        return list(dict.fromkeys(read_file(path) for path in paths))

    def note_place(self, texts: Iterable[str]) -> None:
        """Paths in a key count relative to the project, so one that is returned in full ties the calls to its place."""
        if any(text.startswith(self._root) for text in texts):
            with self._lock:
                self._shared.setdefault((place := read_place())[:3], place)

    def is_new_file(self, text: str) -> bool:
        """Native writers such as `torch.save` open files unseen."""
        try:
            return "." in text[-12:] and os.path.isfile(text) and os.stat(text).st_mtime_ns > self._since
        except (OSError, ValueError):
            return False

    def confirmed(self, reads: Iterable[Read]) -> list[Read]:
        return [read if holds(read) else read._replace(digest=IN_DOUBT, stamp="") for read in reads]


_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


def _plain(text: str) -> str:
    return (text.lstrip("0") or "0") if text.isdigit() else text


def _starting_with(ordered: list[str], prefix: str) -> list[str]:
    return ordered[bisect_left(ordered, prefix) : bisect_left(ordered, prefix + "\U0010ffff")]


def _ends_with(path: str, text: str) -> bool:
    return path == os.path.abspath(text) or path.endswith(os.sep + os.path.normpath(text).lstrip(os.sep))


def _index(values: Sequence[Value]) -> dict[str, list[Value]]:
    index = defaultdict(list)
    for value in values:
        name = os.path.basename(os.path.normpath(value[1]))
        for text in {name, _plain(os.path.splitext(name)[0])}:
            index[text].append(value)
    return index


def texts_in(value: Any, *, numbers: bool = True) -> Iterator[str]:
    """The short strings, paths and ids in a value."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        yield from [text] * (0 < len(text) < 1024 and "\0" not in text and "\n" not in text)
    elif isinstance(value, int):
        yield from [str(value)] * numbers
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from texts_in(item, numbers=numbers)
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], float if numbers else int | float):
        for item in value:
            yield from texts_in(item, numbers=numbers)


def sample_texts(values: list[Any]) -> list[str]:
    """From a few of a column's values, which is enough to tell whether it holds paths."""
    return [text for value in values[:: max(len(values) // 8, 1)] for text in islice(texts_in(value, numbers=False), 4)]


def dump_reads(reads: Iterable[Read]) -> str | None:
    unique = list(dict.fromkeys(reads))
    return json.dumps(unique) if unique else None


def load_reads(text: str) -> list[Read]:
    return [Read(*read) for read in json.loads(text)]
