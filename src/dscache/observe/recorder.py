"""The list of a call's reads, less the files that the call made itself and those that never count."""

from __future__ import annotations

import os
from collections.abc import Iterable
from copy import copy
from fnmatch import fnmatchcase

from dscache.code import origin
from dscache.observe import reads
from dscache.observe.reads import IN_DOUBT, MISSING, WRITTEN, Read, Writing

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/ssl/", "/usr/share/zoneinfo/")
_LOOK_BACK = 64  # A file is written soon after it was looked for. Going further back would make long calls quadratic.


class Recorder:
    def __init__(self, ignore: Iterable[str]) -> None:
        self.reads: list[Read] = []  # The caller may empty it between calls.
        self.ignore = tuple(ignore)
        self._folder = os.getcwd()
        self._knows_folder = False
        self._scratch: set[str] = set()
        self._temporary: set[str] = set()
        self._new_folders: set[str] = set()
        self._guesses: dict[str, list[Read]] = {}

    def successor(self) -> Recorder:
        """One with no reads yet, for which the same files count."""
        successor = copy(self)
        successor.reads = []
        return successor

    def read(self, kind: str, target: str) -> Read | None:
        """Note what a path or name gives now, unless it does not count."""
        if reads.is_path(kind):
            if not self._counts(target):
                return None
            if _lies_in(self._scratch, target):
                if kind == "file":
                    self._note_write(target, Writing.READ_BACK)
                return None
            if self._knows_folder and target.startswith(os.path.join(self._folder, "")):
                self._knows_folder = False
                self.reads.append(reads.read_working_folder(self._folder))
            target = self._findable(target)
        elif target in self.ignore or target.partition("[")[0] in self.ignore:
            return None
        self.reads.append(read := reads.probe(kind, target))
        return read

    def expect_path_from_working_folder(self) -> None:
        """A full path that `abspath` or `resolve` made from a relative one means another file in another folder."""
        self._knows_folder = True

    def guess(self, path: str) -> None:
        """A file that may be about to be read unseen. If it is overwritten instead, it was no input."""
        if read := self.read("file", path):
            self._guesses.setdefault(read.name, []).append(read)

    def doubt(self, path: str) -> None:
        """Something was read that cannot be checked later, so the call must not be reused."""
        if self._counts(path):
            self.reads.append(Read("file", reads.name_of(path), IN_DOUBT))

    def made(self, path: str) -> None:
        """Note a file that the call has created. Reading it back is no input, unless the call looked for it first."""
        if not self._counts(path):
            return
        name = reads.name_of(self._findable(path))
        self._withdraw(self._guesses.pop(name, []))
        if not self.forget_absence(name):
            self._scratch.add(os.path.abspath(path))
        self._note_write(path, Writing.INCIDENTAL if _lies_in(self._temporary, path) else Writing.CREATED)

    def made_in_passing(self, path: str) -> None:
        """Note a temporary file or a library's own, which nobody will miss."""
        self._temporary.add(os.path.abspath(path))
        self.made(path)

    def made_folder(self, path: str) -> None:
        """It is no scratch, since it may be a cache that a later run finds filled."""
        name = reads.name_of(self._findable(path))
        self.forget_absence(name)
        self._new_folders.add(name)
        if self._counts(path):
            self._note_write(path, Writing.FOLDER)

    def moved_away(self, path: str) -> None:
        """What is moved goes into its new place, unless it is a folder in which the function staged its own files."""
        name = reads.name_of(self._findable(path))
        if name in self._new_folders:
            self._withdraw([read for read in self.reads if f"{read.name}/".startswith(f"{name}/")], len(self.reads))
        else:
            self.read("file", path)

    def appended_to(self, path: str) -> None:
        self._note_write(path, Writing.INCIDENTAL)

    def _note_write(self, path: str, how: str) -> None:
        self.reads.append(Read(WRITTEN, reads.name_of(self._findable(path)), how))

    def removed(self, path: str) -> None:
        """A file that the function writes and then removes was scratch after all."""
        name = reads.name_of(self._findable(path))
        if any(read[:2] == (WRITTEN, name) for read in self.reads[-_LOOK_BACK:]):
            self._withdraw([read for read in self.reads if read.name == name], len(self.reads))

    def made_temporary_folder(self, path: str) -> None:
        self._scratch.add(os.path.abspath(path))
        self._temporary.add(os.path.abspath(path))

    def forget_absence(self, name: str) -> bool:
        """The function creates what has this name, so its absence until now is no input. True if it had looked."""
        absent = [read for read in self.reads[-_LOOK_BACK:] if (read.name, read.digest) == (name, MISSING)]
        self._withdraw(absent)
        return bool(absent)

    def withdraw_run(self, run: list[tuple[str, str]]) -> bool:
        """Take back the latest reads that had these kinds and names, one after the other. False if there are none."""
        for start in reversed(range(len(self.reads) - len(run) + 1)[-_LOOK_BACK:]):
            if all(self.reads[start + offset][:2] == expected for offset, expected in enumerate(run)):
                del self.reads[start : start + len(run)]
                return True
        return False

    def _withdraw(self, unwanted: list[Read], look_back: int = _LOOK_BACK) -> None:
        """By identity, since an equal read may be a true one. One by one, since other threads may be appending."""
        identities = set(map(id, unwanted))
        for index in reversed(range(len(self.reads))[-look_back:]) if identities else ():
            if id(self.reads[index]) in identities:
                del self.reads[index]

    def _findable(self, path: str) -> str:
        """After the function has changed the working folder, a relative path would later mean another file."""
        return path if os.path.isabs(path) or os.getcwd() == self._folder else os.path.abspath(path)

    def _counts(self, path: str) -> bool:
        path = os.path.abspath(path)
        if (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")) or origin.is_installed(path):
            return False
        return not self.ignore or not any(_means(name, path) for name in self.ignore)


def _lies_in(places: set[str], path: str) -> bool:
    """Whether a path is one of these absolute paths, or below one."""
    if not places:
        return False
    path = os.path.abspath(path)
    while path not in places and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path in places


def _means(name: str, path: str) -> bool:
    """Whether an `ignore=` name means this file: by the end of its path, as a pattern, or as a folder above it."""
    name = os.path.normpath(name)
    return fnmatchcase(path, "*" + os.sep + name) or (path + os.sep).startswith(os.path.abspath(name) + os.sep)
