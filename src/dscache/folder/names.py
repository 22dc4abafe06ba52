"""Finds the file that a path in the metadata means, and refuses a path that leads out of the loaded folder."""

from __future__ import annotations

import ntpath
import os
import posixpath
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from dscache.errors import BadValue, suggest
from dscache.folder.kinds import by_kind, contenders, kind_of
from dscache.folder.scan import paths_of
from dscache.folder.subfolders import split_named_by
from dscache.fs.urls import has_scheme

NAMES_TRIED = 1_000  # How many of a column's paths are looked up to learn which folder they start at.
SUGGEST_AMONG = 5_000  # The most names that are searched for a similar one. More would delay the error.


class Names:
    """The files under a folder, looked up despite backslashes, `./`, a missing extension and other spellings.

    `is_wanted` says whether a file may be a row, which settles what a name without an extension means.
    """

    def __init__(self, root: str, names: list[str], column: str | None, is_wanted: Callable[[str], object]) -> None:
        self.root, self._column, self._is_wanted = root, column, is_wanted
        self._sorted = names
        self._roots = [path.replace(os.sep, "/").rstrip("/") + "/" for path in (root, os.path.realpath(root))]

    @cached_property
    def _names(self) -> set[str]:
        return set(self._sorted)

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {_spelling(name): name for name in self._sorted}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        stems: dict[str, list[str]] = {}
        for name in self._sorted:
            if kind_of(name) or (self._column and self._is_wanted(name)):
                stems.setdefault(unicodedata.normalize("NFC", posixpath.splitext(name)[0]), []).append(name)
        return stems

    @cached_property
    def _in_lower_case(self) -> set[str]:
        return {name.lower() for name in self._sorted}

    def exists(self, name: str) -> bool:
        """Whether there is such a file, also one that is hidden or that the listing reached by another path.

        Letter case counts on every system, so that a folder gives the same rows everywhere.
        """
        if name in self._names:
            return True
        return name.lower() not in self._in_lower_case and os.path.isfile(paths_of(self.root, [name])[0])

    def as_on_disk(self, name: str) -> str:
        return name if name in self._names else self._by_spelling.get(_spelling(name), name)

    def find(self, typed: str, folder: str) -> str:
        """The path inside the root that a path from `folder` means, whether or not there is such a file."""
        if (exact := posixpath.join(folder, typed)) in self._names:
            return exact
        name = self.as_on_disk(self._inside(typed, folder))
        return name if name in self._names or kind_of(name) else self._completed(name)

    def is_found(self, name: str) -> bool:
        """Whether a path from the metadata may be loaded. Of the files that the listing passes over, only media may."""
        return name in self._names or bool(kind_of(name) and self.exists(name))

    def start_of(self, typed: Sequence[str], folders: Sequence[str]) -> str | None:
        """The first of some folders from which any of the paths leads to a file."""
        sample = typed[:: len(typed) // NAMES_TRIED + 1]
        return next((one for one in folders if any(self._leads_to_file(path, one) for path in sample)), None)

    def media_folders(self, folder: str) -> list[str]:
        """The subfolders that each hold all of a folder's media of one kind, such as `clips`, and are no split's."""
        inside = self._sorted
        if folder:  # `0` is the character after `/`.
            inside = inside[bisect_left(inside, f"{folder}/") : bisect_left(inside, f"{folder}0")]
        groups = contenders(by_kind(filter(self._is_wanted, inside), self._column), self._column).values()
        ends = ([posixpath.dirname(names[0]), posixpath.dirname(names[-1])] for names in sorted(groups, key=len)[::-1])
        found = map(posixpath.commonpath, ends)
        return [common for common in found if not any(map(split_named_by, common[len(folder) :].split("/")))]

    def hint(self, name: str, listed: set[str]) -> str:
        """A "Did you mean" for a listed file that is missing. Most often its subfolder was left out."""
        unlisted = [other for other in self._sorted if other not in listed]
        stem = posixpath.basename(name).lower()
        alike = [other for other in unlisted if f"/{stem}." in f"/{other.lower()}."]
        return f" Did you mean {alike[0]!r}?" if alike else suggest(name, unlisted[:SUGGEST_AMONG])

    def _leads_to_file(self, typed: str, folder: str) -> bool:
        with suppress(BadValue):  # It is raised again for its row.
            return self.is_found(self.find(typed, folder))
        return bool(self._by_stem.get(posixpath.join(folder, typed)))

    def _completed(self, name: str) -> str:
        """The one file that a name without its extension stands for, or else the name."""
        files = self._by_stem.get(unicodedata.normalize("NFC", name), [])
        if len(files) > 1:
            groups = by_kind(list(filter(self._is_wanted, files)) or files[:1], self._column)
            files = [file for group in (contenders(groups, self._column) or groups).values() for file in group]
        if len(files) > 1:
            example = f"*{posixpath.splitext(files[0])[1]}"
            raise BadValue(f"{name} could be {' or '.join(files)}. Choose, as with pattern={example!r}.")
        return files[0] if files else name

    def _inside(self, typed: str, folder: str) -> str:
        path = typed.strip().replace("\\", "/")
        if not ntpath.splitdrive(path)[0]:
            path = posixpath.join(folder, path)
        path = posixpath.normpath(path)
        for root in self._roots:
            path = path.removeprefix(root)
        if path.split("/")[0] in ("", "..") or ntpath.splitdrive(path)[0] or has_scheme(typed):
            raise BadValue(f"{typed} leads out of the folder. Move the file inside, and give its path from there.")
        return path


def _spelling(name: str) -> str:
    """A file name with accents composed and the extension in lower case, since macOS and cameras vary in those."""
    stem, extension = posixpath.splitext(unicodedata.normalize("NFC", name))
    return stem + extension.lower()
