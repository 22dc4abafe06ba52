"""The names of the files under a folder."""

from __future__ import annotations

import os

from dscache.folder.account import UNREADABLE, Account

# What Windows, macOS, archivers, NAS boxes and Python leave behind, in lower case. Hidden names are passed over too.
LITTER = frozenset(
    {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
    | {"__macosx", "icon\r", "@eadir", "#recycle", "lost+found", "__pycache__"}
)
_HIDDEN = (".", "~$")  # Office starts the name of a lock file with the second.
_MARK_OF_THE_WEB = ":Zone.Identifier"  # It becomes a file when a download is copied from Windows into WSL.


def files_under(root: str, account: Account) -> list[str]:
    """Paths inside the folder, with `/`, in order. Links are followed, unless they lead back to a folder above."""
    names: list[str] = []
    waiting: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while waiting:
        prefix, above = waiting.pop()
        place = os.path.realpath(os.path.join(root, prefix))
        if place in above:
            continue
        try:
            files, folders = _entries(place)
        except OSError as error:
            if not prefix:
                raise
            account.leave_out(UNREADABLE, [f"{_printable(prefix)} ({error.strerror})"])
            continue
        names += [prefix + name for name in files] if prefix else files
        waiting += [(f"{prefix}{name}/", (*above, place)) for name in folders]
    return sorted(_storable(names, account))


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """The files and the folders in a folder. Its listing tells them apart, so this takes no `stat` for each."""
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
    """Arrow holds only valid UTF-8, and a name on Linux may be any bytes."""
    if "".join(names).isascii():
        return names
    broken = {name for name in names if _printable(name) != name}
    account.leave_out(UNREADABLE, (f"{_printable(name)} (rename it: its name is not UTF-8)" for name in broken))
    return [name for name in names if name not in broken]


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()
