"""Remembers the short text files that this process's steps depend on, so that a verdict can show the changed words.

The texts stay in memory. A change that quotes them is marked as private, and is stored without them.
"""

from __future__ import annotations

import os
import stat
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import xxhash

from dscache.display import words
from dscache.display.report import Change
from dscache.display.secrets import redact_file, secrets_in
from dscache.keys import Recipe
from dscache.muting import unobserved
from dscache.observe.reads import Read, path_of, read_change
from dscache.step.recipe import plain_function

LONGEST_BYTES = 64 << 10
MOST_OF_A_STEP = 16
MOST_TEXTS = 256

# By the digest of a read or an ingredient. None stands for a file that is no short text.
_texts: OrderedDict[str, str | None] = OrderedDict()


def remember(reads: Iterable[Read], recipe: Recipe | None = None) -> None:
    """Keep the text of the first files that a step's calls read, and of those in its `depends_on`."""
    files = [(read.digest, read) for read in islice(reads, 4 * MOST_OF_A_STEP) if read.kind == "file"]
    files += [
        (it.digest, Read("file", it.name, "")) for it in (recipe.ingredients if recipe else ()) if it.kind == "file"
    ]
    for digest, read in files[-MOST_OF_A_STEP:]:
        if digest not in _texts:
            _texts[digest] = _text_of(read)
        _texts.move_to_end(digest)
    while len(_texts) > MOST_TEXTS:
        _texts.popitem(last=False)


def _text_of(read: Read) -> str | None:
    """A file's text, if it is short and has the read's digest, where that is given."""
    with suppress(OSError, ValueError), unobserved():
        status = os.stat(path := path_of(read) or "")
        if stat.S_ISREG(status.st_mode) and status.st_size <= LONGEST_BYTES:
            with open(path, "rb") as file:
                data = file.read(LONGEST_BYTES)
            if b"\0" not in data and read.digest in ("", xxhash.xxh3_128_hexdigest(data)):
                return data.decode("utf-8-sig")
    return None


def change_of(read: Read, function: Any) -> Change:
    """The reason to give when a read of a step's function no longer holds, with the changed words if they are known."""
    return _with_words(read_change(read), read, function) if read.kind == "file" else read_change(read)


def with_dependencies(changes: list[Change], before: Recipe, function: Any) -> list[Change]:
    """Add the changed words to the changes of files in `depends_on`, given the recipe that had their old content."""
    old = {it.name: Read("file", it.name, it.digest) for it in before.ingredients if it.kind == "file"}
    return [_with_words(it, old[it.name], function) if it.kind == "file" and it.name in old else it for it in changes]


def _with_words(change: Change, read: Read, function: Any) -> Change:
    old = _texts.get(read.digest)
    if old is None or change.verb != "changed" or (new := _text_of(read._replace(digest=""))) is None:
        return change
    secrets = secrets_in([getattr(plain_function(function), "__globals__", {})])
    old, new = (redact_file(read.name, text, secrets) for text in (old, new))
    return replace(change, detail="\n".join(words.as_lines(old, new)), is_private=True) if old != new else change
