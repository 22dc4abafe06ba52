"""Collects a call's reads, without the files that the call made itself and those that never count."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from copy import copy
from fnmatch import fnmatchcase

from dscache.code import origin
from dscache.fs.contents import Status
from dscache.observe import reads
from dscache.observe.reads import IGNORED, IN_DOUBT, MISSING, WRITTEN, Read, Writing

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/ssl/", "/usr/share/zoneinfo/")
_LOOK_BACK = 64  # A file is written soon after it was looked for. Going further back would make long calls quadratic.


class Recorder:
    """The reads and writes of one call. The handlers of events report to it."""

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
        """A recorder with no reads yet, which shares this one's knowledge of scratch files."""
        successor = copy(self)
        successor.reads = []
        return successor

    def read(self, kind: str, target: str, status: Status | None = None) -> Read | None:
        """Record what a path or name gives now. Returns the read, or None if it does not count."""
        if reads.is_path(kind):
            if not self._counts(target, is_read=True):
                return None
            if _lies_in(self._scratch, target):
                if kind == "file":
                    self._note_write(target, Writing.READ_BACK)
                return None
            if self._knows_folder and target.startswith(os.path.join(self._folder, "")):
                self._knows_folder = False
                self.reads.append(reads.read_working_folder(self._folder))
            target = self._findable(target)
        elif name := _name_for(target, self.ignore):
            self.reads.append(_ignored(name))
            return None
        self.reads.append(read := reads.probe(kind, target, status))
        return read

    def expect_path_from_working_folder(self) -> None:
        """Make the working folder count if the call goes on to read a full path inside it.

        `abspath` and `resolve` make such paths, which would mean other files in another working folder.
        """
        self._knows_folder = True

    def guess(self, path: str) -> None:
        """Record a file that may be about to be read unseen.

        The read is taken back if the file is overwritten instead.
        """
        if read := self.read("file", path):
            self._guesses.setdefault(read.name, []).append(read)

    def doubt(self, path: str) -> None:
        """Record a read that cannot be checked later, so that the call is never reused."""
        if self._counts(path, is_read=True):
            self.reads.append(Read("file", reads.name_of(path), IN_DOUBT))

    def made(self, path: str) -> None:
        """Record a file that the call has created. Reading it back is no input, unless the call looked for it first."""
        if not self._counts(path):
            return
        name = reads.name_of(self._findable(path))
        self._withdraw(self._guesses.pop(name, []))
        if not self.forget_absence(name):
            self._scratch.add(os.path.abspath(path))
        self._note_write(path, Writing.INCIDENTAL if _lies_in(self._temporary, path) else Writing.CREATED)

    def made_in_passing(self, path: str) -> None:
        """Record a temporary file or a library's own cache, which need not be there for a hit."""
        self._temporary.add(os.path.abspath(path))
        self.made(path)

    def made_folder(self, path: str, *, is_temporary: bool) -> None:
        """Record a new folder. Reads inside it still count, since it may be a cache that a later run finds filled."""
        name = reads.name_of(self._findable(path))
        self.forget_absence(name)
        self._new_folders.add(name)
        if self._counts(path) and not is_temporary:  # A random name could match a row's value only by chance.
            self._note_write(path, Writing.FOLDER)

    def moved_away(self, path: str) -> None:
        """Record the source of a rename as a read, unless it is a folder that the call itself has made."""
        name = reads.name_of(self._findable(path))
        if name in self._new_folders:
            self._withdraw([read for read in self.reads if f"{read.name}/".startswith(f"{name}/")], len(self.reads))
        else:
            self.read("file", path)

    def appended_to(self, path: str) -> None:
        """Note a log. Whether it was there before, which decides about its header, is no input."""
        name = reads.name_of(self._findable(path))
        self._withdraw([read for read in self.reads[-_LOOK_BACK:] if read[:2] in (("exists", name), ("size", name))])
        self._note_write(path, Writing.INCIDENTAL)

    def _note_write(self, path: str, how: str) -> None:
        self.reads.append(Read(WRITTEN, reads.name_of(self._findable(path)), how))

    def removed(self, path: str) -> None:
        """Take back the reads and writes of a file that the call wrote and has now removed."""
        name = reads.name_of(self._findable(path))
        if any(read[:2] == (WRITTEN, name) for read in self.reads[-_LOOK_BACK:]):
            self._withdraw([read for read in self.reads if read.name == name], len(self.reads))

    def made_temporary_folder(self, path: str) -> None:
        self._scratch.add(os.path.abspath(path))
        self._temporary.add(os.path.abspath(path))

    def forget_absence(self, name: str) -> bool:
        """Take back recent reads that found `name` missing, as the call now creates it. True if there were any."""
        absent = [read for read in self.reads[-_LOOK_BACK:] if (read.name, read.digest) == (name, MISSING)]
        self._withdraw(absent)
        return bool(absent)

    def withdraw_run(self, run: list[tuple[str, str]]) -> bool:
        """Take back the latest consecutive reads that have these kinds and names. False if there are none."""
        for start in reversed(range(len(self.reads) - len(run) + 1)[-_LOOK_BACK:]):
            if all(self.reads[start + offset][:2] == expected for offset, expected in enumerate(run)):
                del self.reads[start : start + len(run)]
                return True
        return False

    def _withdraw(self, unwanted: list[Read], look_back: int = _LOOK_BACK) -> None:
        """Remove reads from the list, by identity and one by one, since other threads may be appending equal ones."""
        identities = set(map(id, unwanted))
        for index in reversed(range(len(self.reads))[-look_back:]) if identities else ():
            if id(self.reads[index]) in identities:
                del self.reads[index]

    def _findable(self, path: str) -> str:
        """A path that finds the same file later. It is made absolute if the call has changed the working folder."""
        return path if os.path.isabs(path) or os.getcwd() == self._folder else os.path.abspath(path)

    def _counts(self, path: str, *, is_read: bool = False) -> bool:
        """Whether a path can matter to a call. Reading one that is ignored is noted, in case that ends."""
        path = os.path.abspath(path)
        if (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")) or origin.is_installed(path):
            return False
        if not self.ignore or (name := _name_for_path(path, self.ignore)) is None:
            return True
        if is_read:
            self.reads.append(_ignored(name))
        return False


def _lies_in(places: set[str], path: str) -> bool:
    """Whether a path is one of these absolute paths, or below one."""
    if not places:
        return False
    path = os.path.abspath(path)
    while path not in places and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path in places


def under_ignore(stored: Iterable[Read], ignore: Sequence[str], *, excuses: bool) -> list[Read]:
    """The reads of stored calls, as they count for a step with these `ignore=` names.

    What was ignored then and is not now cannot be checked, so it fails. With `excuses`, a read is dropped that fails
    and is ignored only now.
    """
    still = set(map(_ignored, ignore))
    kept = (it for it in stored if not (excuses and _is_ignored(it, ignore) and not reads.holds(it)))
    return [it._replace(digest="") if it.kind == IGNORED and it not in still else it for it in kept]


def _ignored(name: str) -> Read:
    return Read(IGNORED, reads.name_of(name) if os.path.isabs(name) else name, IGNORED)


def _is_ignored(read: Read, ignore: Sequence[str]) -> bool:
    path = reads.path_of(read)
    return bool(_name_for_path(os.path.abspath(path), ignore) if path else _name_for(read.name, ignore))


def _name_for(target: str, ignore: Sequence[str]) -> str | None:
    """The `ignore=` name that leaves out a variable, an argument or the like."""
    return next((name for name in (target, target.partition("[")[0]) if name in ignore), None)


def _name_for_path(path: str, ignore: Sequence[str]) -> str | None:
    return next((name for name in ignore if _means(name, path)), None)


def _means(name: str, path: str) -> bool:
    """Whether an `ignore=` name means this file: as the end of its path, as a pattern, or as a folder above it."""
    name = os.path.normpath(name)
    return fnmatchcase(path, "*" + os.sep + name) or (path + os.sep).startswith(os.path.abspath(name) + os.sep)
