"""What the chosen files hold, and how that differs from last time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dscache.code.secrets import error_text
from dscache.errors import BadValue, DscacheError
from dscache.folder.account import UNREADABLE, Account, some
from dscache.folder.metadata import Metadata
from dscache.fs import contents
from dscache.progress import Progress
from dscache.store.folders import Listing
from dscache.tables import decodable, hf

FILES_AT_A_TIME = 1024  # Between two updates of the progress bar.


@dataclass(frozen=True)
class Changes:
    same: int
    added: int = 0
    changed: int = 0
    removed: int = 0


def changes(before: Listing | None, now: Listing) -> Changes:
    if before is now:
        return Changes(len(now.names))
    old = dict(zip(before.names, before.digests)) if before else {}
    kept = [old[name] == digest for name, digest in zip(now.names, now.digests) if name in old]
    return Changes(sum(kept), len(now.names) - len(kept), len(kept) - sum(kept), len(old) - len(kept))


@dataclass(frozen=True)
class Survey:
    """Looks at files. One is opened only if its stamp is new. With `checked_as`, new content is also decoded."""

    root: str
    checked_as: hf.Feature | None
    metadata: Metadata | None
    account: Account
    progress: Progress
    _undecided: list[str] = field(default_factory=list)

    def listing(self, names: list[str], before: Listing | None) -> Listing:
        """Files that cannot be read are left out. `before` itself comes back if nothing has changed."""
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
                elif self.checked_as is None or digest in sound or self._decodes(name, path):
                    yield name, digest
            self.progress.advance(len(names[window]))

    def _cannot_read(self, name: str, path: str) -> None:
        why = _why_unreadable(path)
        if self.metadata:
            place = self.metadata.entries[name].place
            self.account.fail(UNREADABLE, name, f"{place}: {name} cannot be read ({why}).")
        else:
            self.account.leave_out(UNREADABLE, [f"{name} ({why})"])

    def _decodes(self, name: str, path: str) -> bool:
        try:
            if not decodable.check(self.checked_as, Path(path).read_bytes(), path):
                self._undecided.append(name)
        except (DscacheError, ImportError):
            raise
        except Exception as error:
            self.account.fail(UNREADABLE, name, f"{name} does not decode ({error_text(error)}).", BadValue)
            return False
        return True


def paths_of(root: str, names: list[str]) -> list[str]:
    prefix = os.path.join(root, "")
    if os.sep != "/":
        names = [name.replace("/", os.sep) for name in names]
    return [prefix + name for name in names]


def _why_unreadable(path: str) -> str:
    if not os.path.exists(path):
        return "a broken link" if os.path.islink(path) else "it is gone"
    if not os.path.isfile(path):
        return "not a regular file"
    return "reading it failed" if os.access(path, os.R_OK) else "permission denied"
