"""Describes one thing that a function read while it ran, and checks whether reading it again would give the same."""

from __future__ import annotations

import glob
import operator
import os
import re
import stat
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

import xxhash

from dscache import format1
from dscache.code import origin
from dscache.display.report import Change
from dscache.fs import contents
from dscache.fs.contents import Status
from dscache.fs.files import digest_json
from dscache.muting import unobserved

MISSING = "missing"
IN_DOUBT = "changed while it was in use"  # As a digest, it never holds.
ALL_VARIABLES = "*"
ARGUMENTS = "sys.argv"
# Kinds of reads that are about a call's own writing. The first is only noted while calls run, and never stored.
WRITTEN, CREATED, REWRITTEN = "written", "created", "rewritten"
IGNORED = "ignored"  # The kind and the digest of a read that an `ignore=` name has left out. It has that name.
_SMALL_BYTES = 16 << 10
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_open, _stat = os.open, os.stat  # Without the wrappers of a running step, which take time.
_LITTER = {"__pycache__", ".ipynb_checkpoints", ".DS_Store"}  # Python, Jupyter and macOS leave these on their own.


class Read(NamedTuple):
    """One thing that a call read, such as a file or an environment variable, with a digest of the answer.

    `kind` is in one of the tables below, `WRITTEN`, or "listing" with the pattern of the names that count. While a file
    still has `stamp`, its content need not be hashed. Only the digest means anything on another machine.
    """

    kind: str
    name: str
    digest: str
    stamp: str = ""


class Writing:
    """The ways of writing a path. A `WRITTEN` read has one of them in place of a digest."""

    CREATED = "created"
    INCIDENTAL = "incidental"  # A log, a temporary file, or a library's cache.
    FOLDER = "folder"
    READ_BACK = "read back"


class Vouched(Read):
    """The read of a file that another machine has sent. That machine checks it, so here it always holds."""


class _NamedKind(NamedTuple):
    digest: Callable[[str], str]
    explain: Callable[[Read], Change]
    agree: Callable[[str, str], bool] = operator.eq  # Takes the stored digest and today's.


def register(
    kind: str,
    digest: Callable[[str], str],
    explain: Callable[[Read], Change],
    agree: Callable[[str, str], bool] = operator.eq,
) -> None:
    """Add a kind of read that is not of a path, with functions that give a name's digest and word a change."""
    _NAMED[kind] = _NamedKind(digest, explain, agree)


def status_of(path: str) -> Status | None:
    """The `os.stat` of a path, or None if there is no such file."""
    try:
        return _stat(path)
    except (OSError, ValueError):
        return None


def is_path(kind: str) -> bool:
    return kind not in _NAMED


def name_of(path: str) -> str:
    """The name under which a path is stored. One inside the project is relative to it, and a relative one stays so."""
    tidy = path if ".." in path else os.path.normpath(path)  # After a link, ".." does not undo the name before it.
    return origin.portable(tidy, origin.project_root()) if os.path.isabs(path) else tidy.replace(os.sep, "/")


def path_of(read: Read) -> str | None:
    """The absolute path of a read on this machine, or None if the read is not of a path."""
    if not is_path(read.kind):
        return None
    if read.name.startswith(origin.PROJECT):
        return origin.project_root() + read.name[len(origin.PROJECT) :].replace("/", os.sep)
    return read.name if os.path.isabs(read.name) else os.path.join(os.getcwd(), read.name.replace("/", os.sep))


def shown(name: str) -> str:
    """The stored name of a path as a verdict shows it."""
    if name.startswith(origin.PROJECT):
        return name.removeprefix(origin.PROJECT).lstrip("/") or "."
    return name


def read_file(path: str | os.PathLike[str]) -> Read:
    """The read of a file as it is now."""
    with unobserved():
        return probe("file", os.fspath(path))


def read_place() -> Read:
    """The read of where the project lies, for a call that returns a full path into it."""
    return probe("place", origin.project_root())


def read_working_folder(folder: str) -> Read:
    return Read("cwd", "the working folder", digest_json(origin.portable(folder, origin.project_root())))


def content(path: str) -> str:
    """The digest of a file, or of all that a folder holds."""
    return _digest("file", path, status_of(path))


def probe(kind: str, target: str, status: Status | None = None) -> Read:
    """Make a read of this kind now, of a path or a name. A path's `status` saves asking for it again."""
    if not is_path(kind):
        return Read(kind, target, _NAMED[kind].digest(target))
    status, stamp, digest = status or status_of(target), "", None
    if kind in ("file", CREATED) and status and stat.S_ISREG(status.st_mode):
        stamp = contents.stamp(status) if contents.settled(status) else ""
        digest = _digest_of_small(target, status.st_size) if status.st_size < _SMALL_BYTES else None
    return Read(kind, name_of(target), digest or _digest(kind, target, status), stamp)


def _digest_of_small(path: str, size: int) -> str | None:
    """The digest of a file that is quicker to read than to look up in the table of digests. None if that fails."""
    try:
        descriptor = _open(path, _READ_ONLY)
        try:
            content = os.read(descriptor, size + 1)
            return xxhash.xxh3_128_hexdigest(content) if len(content) == size else None
        finally:
            os.close(descriptor)
    except OSError:
        return None


def holds(read: Read) -> bool:
    """Whether making a read again would give the same."""
    if read.kind == WRITTEN or isinstance(read, Vouched):
        return True
    path = path_of(read)
    if path and read.stamp and (status := status_of(path)) and read.stamp == contents.stamp(status):
        return True
    with unobserved():
        if path is None:
            now = _NAMED[read.kind].digest(read.name)
            return _NAMED[read.kind].agree(read.digest, now) or (read.kind == "default" and now == MISSING)
        if (read.kind, read.digest) == ("file", MISSING) and format1.is_pattern_with_matches(read.name, path):
            return False
        return _digest(read.kind, path, status_of(path)) == read.digest


def read_change(read: Read) -> Change:
    """The reason to give when a read no longer holds."""
    if read.kind == "place":
        return Change("file", "the project", "the function returns paths inside it", verb="moved")
    with unobserved():
        if (path := path_of(read)) is None:
            return _NAMED[read.kind].explain(read)
        is_gone = read.kind not in _OF_NAMES and status_of(path) is None
    if read.digest == MISSING or is_gone:
        detail = _DETAILS[CREATED] if read.kind in (CREATED, REWRITTEN) else ""
        return Change("file", shown(read.name), detail, verb="appeared" if read.digest == MISSING else "is gone")
    return Change("file", shown(read.name), _DETAILS.get(read.kind.partition(" ")[0], ""))


def variable_digest(name: str, value: str | None) -> str:
    return MISSING if value is None else digest_json([name, value])


def _digest(kind: str, path: str, status: Status | None) -> str:
    try:
        if kind in _OF_NAMES:
            return _OF_NAMES[kind](path)
        if status is None:
            return MISSING if kind in _OF_FILES or kind.startswith("listing") else "unknown"
        if kind.startswith("listing"):
            pattern = re.compile(kind.partition(" ")[2], re.IGNORECASE)
            return digest_json(_visible(list(filter(pattern.match, os.listdir(path)))))
        return _OF_FILES[kind](path, status) if kind in _OF_FILES else "unknown"  # A later version wrote it.
    except OSError:
        return "unreadable"


def _content(path: str, status: Status) -> str:
    if not stat.S_ISDIR(status.st_mode):
        return contents.digest_file(path, status) if stat.S_ISREG(status.st_mode) else "special"
    paths, visited = list[str](), set()
    for folder, folders, names in os.walk(path, followlinks=True):
        is_new = os.path.realpath(folder) not in visited
        visited.add(os.path.realpath(folder))
        folders[:] = _visible(folders) if is_new else []
        paths += (os.path.join(folder, name) for name in _visible(names))
    return _joint_digest(paths, path)


def _joint_digest(paths: list[str], start: str) -> str:
    names = (os.path.relpath(path, start).replace(os.sep, "/") for path in paths)
    digests = (digest or content(path) for path, digest in zip(paths, contents.digest_files(paths)))
    return digest_json(list(zip(names, digests)))


def _visible(names: list[str]) -> list[str]:
    return sorted(set(names) - _LITTER)


def _matches(pattern: str) -> str:
    """A digest of the names and contents of the files that a glob pattern matches."""
    start = os.path.dirname(pattern)
    while start != os.path.dirname(start) and not os.path.isdir(start):
        start = os.path.dirname(start)
    found = glob.glob(glob.escape(start) + pattern[len(start) :], recursive=True)
    return _joint_digest(sorted(filter(os.path.isfile, found)), start or os.curdir)


def _destination(path: str) -> str:
    """A digest of where a path leads once all links are resolved, and of its own text if it is a link."""
    root = origin.project_root()
    text = os.readlink(path) if os.path.islink(path) else ""
    return digest_json([origin.portable(os.path.realpath(path), os.path.realpath(root)), origin.portable(text, root)])


def _journal(path: str) -> str:
    """The digest of a database's journal. An empty one counts as missing, as SQLite makes one on each open."""
    status = status_of(path)
    return _content(path, status) if status and status.st_size else MISSING


def _variable(name: str) -> str:
    return digest_json(sorted(os.environ)) if name == ALL_VARIABLES else variable_digest(name, os.environ.get(name))


def _variables(pattern: str) -> str:
    """A digest of the environment variables whose names, in upper case, match a pattern."""
    found = sorted((name.upper(), value) for name, value in os.environ.items() if fnmatchcase(name.upper(), pattern))
    return digest_json(found) if found else MISSING


def _explain_variable(read: Read) -> Change:
    if read.name == ALL_VARIABLES:
        return Change("env", "the environment", "")
    if read.digest == MISSING:
        return Change("env", read.name, "", verb="was set")
    is_unset = _NAMED[read.kind].digest(read.name) == MISSING
    return Change("env", read.name, "", verb="was unset" if is_unset else "changed")


def _arguments(name: str) -> str:
    """A digest of the command line: all arguments for the name `sys.argv`, or one for a name like `sys.argv[1]`."""
    given = [origin.portable(str(text), origin.project_root()) for text in sys.argv]
    if given and "ipykernel" in given[0]:  # Each kernel is given the name of another connection file.
        given = ["ipykernel"]
    if name == ARGUMENTS:
        return digest_json(given[1:])
    index = int(name.removeprefix(ARGUMENTS).strip("[]"))
    return digest_json(given[index]) if -len(given) <= index < len(given) else MISSING


_OF_FILES: dict[str, Callable[[str, Status], str]] = {
    "file": _content,
    CREATED: _content,
    REWRITTEN: lambda *_: "there",
    "exists": lambda _, status: "folder" if stat.S_ISDIR(status.st_mode) else "file",
    "size": lambda _, status: str(status.st_size),
    "time": lambda _, status: f"{status.st_size}:{status.st_mtime_ns}",
}
_OF_NAMES: dict[str, Callable[[str], str]] = {
    "glob": _matches,
    "link": _destination,
    "journal": _journal,
    "place": digest_json,
}
_NAMED = {
    "env": _NamedKind(_variable, _explain_variable),
    "default": _NamedKind(_variable, _explain_variable),  # The function sets this variable, so it may also be unset.
    IGNORED: _NamedKind(lambda _: IGNORED, lambda read: Change("file", shown(read.name), "", verb="counts again")),
    "variables": _NamedKind(_variables, _explain_variable),
    "cwd": _NamedKind(lambda _: read_working_folder(os.getcwd()).digest, lambda read: Change("file", read.name, "")),
    "arguments": _NamedKind(_arguments, lambda read: Change("env", read.name, "")),
}
_DETAILS = {
    "listing": "it holds other names",
    "glob": "the files that it matches differ",
    "link": "it leads elsewhere",
    CREATED: "the function writes this file",
}
