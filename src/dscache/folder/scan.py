"""Lists the files under a folder, digests the chosen ones, and counts how they differ from the last load."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dscache.display.secrets import error_text
from dscache.errors import BadValue, DscacheError
from dscache.folder.account import UNREADABLE, Account, some
from dscache.fs import contents
from dscache.progress import Progress
from dscache.store.folders import Listing
from dscache.tables import decodable, hf

# What Windows, macOS, archivers, NAS boxes and Python leave behind, in lower case. Hidden names are passed over too.
LITTER = frozenset(
    {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
    | {"__macosx", "icon\r", "@eadir", "#recycle", "lost+found", "__pycache__"}
)
_HIDDEN = (".", "~$")  # Office starts the name of a lock file with the second.
_MARK_OF_THE_WEB = ":Zone.Identifier"  # It becomes a file when a download is copied from Windows into WSL.
FILES_AT_A_TIME = 1024  # Between two updates of the progress bar.


def files_under(root: str, preferred: Sequence[str], account: Account) -> list[str]:
    """The sorted paths of all files under a folder, relative to it and with `/`.

    Links are followed, except upwards. A folder that several paths lead to is listed once: under a path that starts
    with one of the `preferred` prefixes if there is one, and through as few links as can be.
    """
    names: list[str] = []
    top = os.path.realpath(root)
    seen, again = {*map(str, Path(top).parents)}, []
    waiting = [(False, 0, "", top)]
    while waiting:
        _, links, prefix, real = heapq.heappop(waiting)
        if real in seen:
            is_circle = Path(os.path.realpath(Path(root, prefix).parent)).is_relative_to(real)
            again += [] if is_circle or Path(top).is_relative_to(real) else [_printable(prefix)]
            continue
        seen.add(real)
        try:
            files, folders = _entries(real)
        except OSError as error:
            if not prefix:
                raise
            account.leave_out(UNREADABLE, [f"{_printable(prefix)} ({error.strerror})"])
            continue
        names += [prefix + name for name in files] if prefix else files
        for name in folders:
            inner, target = f"{prefix}{name}/", os.path.realpath(path := os.path.join(real, name))
            is_preferred = any(inner.startswith(start) or start.startswith(inner) for start in preferred)
            heapq.heappush(waiting, (not is_preferred, links + (target != path), inner, target))
    if again:
        account.remarks.append(f"Linked folders give each file once. These paths lead to the same files: {some(again)}")
    return sorted(_storable(names, account))


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """The names of the files and of the subfolders in a folder, without hidden ones and litter.

    Needs no `stat` for each.
    """
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.startswith(_HIDDEN) or name.lower() in LITTER or name.endswith(_MARK_OF_THE_WEB):
                continue
            try:
                (folders if entry.is_dir() else files).append(name)
            except OSError:  # A link that leads to itself. Reading it will say so.
                files.append(name)
    return files, folders


def _storable(names: list[str], account: Account) -> list[str]:
    """The names that are valid UTF-8, which Arrow requires. The others are recorded as left out."""
    if "".join(names).isascii():
        return names
    broken = {name for name in names if _printable(name) != name}
    account.leave_out(UNREADABLE, (f"{_printable(name)} (rename it: its name is not UTF-8)" for name in broken))
    return [name for name in names if name not in broken]


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()


@dataclass(frozen=True)
class Changes:
    same: int
    added: int = 0
    changed: int = 0
    removed: int = 0


def changes(before: Listing | None, now: Listing) -> Changes:
    """Count the files that are the same, added, changed and removed between two listings."""
    if before is now:
        return Changes(len(now.names))
    old = dict(zip(before.names, before.digests)) if before else {}
    kept = [old[name] == digest for name, digest in zip(now.names, now.digests) if name in old]
    return Changes(sum(kept), len(now.names) - len(kept), len(kept) - sum(kept), len(old) - len(kept))


@dataclass(frozen=True)
class Scanner:
    """Digests files, opening only those whose stamp has changed.

    With `checked_as`, it also decodes new content, as the feature that this gives for a file's name. `listed_in` says
    what asks for a file, if anything does.
    """

    root: str
    checked_as: Callable[[str], hf.Feature | None] | None
    listed_in: Callable[[str], str | None]
    account: Account
    progress: Progress
    _undecided: list[str] = field(default_factory=list)

    def listing(self, names: list[str], before: Listing | None) -> Listing:
        """The listing of those of the files that can be read. Returns `before` itself if nothing has changed."""
        paths = paths_of(self.root, names)
        stamp = contents.joint_stamp(paths)
        if before and stamp and (before.stamp, before.names) == (stamp, names) and not self._needs_check(before):
            return before
        sound = set(before.digests) if before and before.is_checked else set()
        found = dict(self._readable(names, paths, sound))
        if self._undecided:
            self.account.remarks.append(f"Without torchcodec, only the start was checked of {some(self._undecided)}")
        is_whole, is_checked = len(found) == len(names), self.checked_as is not None and not self._undecided
        return Listing(list(found), list(found.values()), stamp if is_whole else None, is_checked)

    def _needs_check(self, before: Listing) -> bool:
        return self.checked_as is not None and not before.is_checked

    def _readable(self, names: list[str], paths: list[str], sound: set[str]) -> Iterator[tuple[str, str]]:
        for start in range(0, len(names), FILES_AT_A_TIME):
            window = slice(start, start + FILES_AT_A_TIME)
            for name, path, digest in zip(names[window], paths[window], contents.digest_files(paths[window])):
                if digest is None:
                    self._cannot_read(name, path)
                elif digest in sound or self._decodes(name, path):
                    yield name, digest
            self.progress.advance(len(names[window]))

    def _cannot_read(self, name: str, path: str) -> None:
        why = _why_unreadable(path)
        if where := self.listed_in(name):
            self.account.fail(UNREADABLE, name, f"{where}: {name} cannot be read ({why}).")
        else:
            self.account.leave_out(UNREADABLE, [f"{name} ({why})"])

    def _decodes(self, name: str, path: str) -> bool:
        if (feature := self.checked_as and self.checked_as(name)) is None:
            return True
        try:
            if not decodable.check(feature, Path(path).read_bytes(), path):
                self._undecided.append(name)
        except (DscacheError, ImportError):
            raise
        except Exception as error:
            self.account.fail(UNREADABLE, name, f"{name} does not decode ({error_text(error)}).", BadValue)
            return False
        return True


def paths_of(root: str, names: list[str]) -> list[str]:
    """The absolute path of each file. The name of a sidecar may start with `../`."""
    prefix = os.path.join(root, "")
    if os.sep != "/":
        names = [name.replace("/", os.sep) for name in names]
    return [os.path.normpath(prefix + name) if name[0] == "." else prefix + name for name in names]


def _why_unreadable(path: str) -> str:
    if not os.path.exists(path):
        return "a broken link" if os.path.islink(path) else "it is gone"
    if not os.path.isfile(path):
        return "not a regular file"
    return "reading it failed" if os.access(path, os.R_OK) else "permission denied"
