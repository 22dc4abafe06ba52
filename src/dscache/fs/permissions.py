"""Gives what is made in a group-writable cache folder that folder's group and permissions, whatever the umask.

Such a folder is *shared*. In any other, and outside the cache, the umask decides as usual.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

_PUBLIC = stat.S_ISVTX | stat.S_IWOTH  # As `/tmp` is, whose permissions say nothing of what a user puts there.
_roots: set[str] = set()


def add_root(folder: Path) -> None:
    """Make known that a folder is a cache, or serves as the remote."""
    if os.name == "posix":  # Windows has access lists, which new files inherit.
        _roots.add(os.fspath(folder))


def shared_root(folder: str | Path) -> os.stat_result | None:
    """The status of the cache that a folder is or lies in, if that is shared."""
    path = os.fspath(folder)
    while path:
        if path in _roots:
            with suppress(OSError):  # A cache that is yet to be made follows the one around it, if any.
                status = os.stat(path)
                return status if status.st_mode & stat.S_IWGRP and status.st_mode & _PUBLIC != _PUBLIC else None
        path = path.rpartition(os.sep)[0]
    return None


def follow(path: Path, root: os.stat_result) -> None:
    """Give a new file or folder the group and the permissions of a shared cache, where the system allows that."""
    with suppress(OSError):
        status = os.stat(path)
        if status.st_gid != root.st_gid:
            os.chown(path, -1, root.st_gid)  # If this fails, the permissions would be for another group.
        if stat.S_ISDIR(status.st_mode):  # With this bit, what `datasets` writes there gets the group too.
            os.chmod(path, root.st_mode & 0o777 | stat.S_ISGID | stat.S_IRWXU)
        else:
            os.chmod(path, root.st_mode & 0o666 | stat.S_IRUSR | stat.S_IWUSR)
