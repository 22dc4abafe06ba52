"""What a function read while it ran, and whether that is still so."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from dscache import contents, files
from dscache.code import origin
from dscache.muting import unobserved
from dscache.report import Change

MISSING = "missing"
ALL_VARIABLES = "*"
observer: ContextVar[Any] = ContextVar("dscache observer", default=None)
module_digests: dict[str, str] = {}  # Emptied for each step, so that a module is hashed once and not for every row.
digest_module: Callable[[str], str] = str  # `keys`, which knows how to hash code, sets this as dscache is imported.


class Read(NamedTuple):
    """`kind` is a key of `_PROBES`, "written", or "listing" with the pattern of the names that count.

    While `stamp` is the file's, its content need not be hashed.
    """

    kind: str
    name: str
    digest: str
    stamp: str = ""


def name_of(path: str) -> str:
    """A relative path stays relative, as the function will open it that way again."""
    if os.path.isabs(path):
        return origin.portable(os.path.normpath(path) if ".." not in path else path, origin.project_root())
    return (os.path.normpath(path) if ".." not in path else path).replace(os.sep, "/")


def path_of(read: Read) -> str | None:
    """The absolute path on this machine, or None if the read is not of a path."""
    if read.kind in ("env", "module"):
        return None
    if read.name.startswith(origin.PROJECT):
        return origin.project_root() + read.name[len(origin.PROJECT) :].replace("/", os.sep)
    return read.name if os.path.isabs(read.name) else os.path.join(os.getcwd(), read.name.replace("/", os.sep))


def read_file(path: str | os.PathLike[str]) -> Read:
    """The read of a file as it is now."""
    with unobserved():
        return probe("file", os.fspath(path))


def read_place() -> Read:
    """The project's own place. It belongs to a call that returns a path in the project."""
    return probe("place", origin.project_root())


def probe(kind: str, target: str) -> Read:
    if kind in ("env", "module"):
        return Read(kind, target, _PROBES[kind](target, None))
    status = _status(target)
    if status is None:
        return Read(kind, name_of(target), MISSING)
    stamp = (
        contents.stamp(status) if kind == "file" and stat.S_ISREG(status.st_mode) and contents.settled(status) else ""
    )
    return Read(kind, name_of(target), _digest(kind, target, status), stamp)


def holds(read: Read) -> bool:
    """Whether reading it again would give the same."""
    with unobserved():
        if read.kind not in _PROBES and not read.kind.startswith("listing"):
            return read.kind == "written"
        if (path := path_of(read)) is None:
            return _PROBES[read.kind](read.name, None) == read.digest
        if (status := _status(path)) is None:
            return read.digest == MISSING
        return read.stamp == contents.stamp(status) or _digest(read.kind, path, status) == read.digest


def read_change(read: Read) -> Change:
    """The reason to give when a read no longer holds."""
    name, path = shown(read.name), path_of(read)
    if read.kind == "place":
        return Change("file", "the project", "the function returns paths inside it", verb="moved")
    if read.kind == "module":
        return Change("function", name, "the function imports this module while it runs")
    with unobserved():
        is_gone = read.name not in (*os.environ, ALL_VARIABLES) if path is None else _status(path) is None
    if path is None:
        verb = "was set" if read.digest == MISSING else "was unset" if is_gone else "changed"
        return Change("env", "the environment" if name == ALL_VARIABLES else name, "", verb=verb)
    verb = "appeared" if read.digest == MISSING else "is gone" if is_gone else "changed"
    is_listing = read.kind.startswith("listing") and verb == "changed"
    return Change("file", name, "it holds other names" if is_listing else "", verb=verb)


def shown(name: str) -> str:
    return name.removeprefix(origin.PROJECT).lstrip("/") or "." if name.startswith(origin.PROJECT) else name


def content(path: str) -> str:
    """The digest of a file, or of all that a folder holds."""
    status = _status(path)
    return _digest("file", path, status) if status else MISSING


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _digest(kind: str, path: str, status: os.stat_result) -> str:
    try:
        if kind.startswith("listing"):
            pattern = re.compile(kind.partition(" ")[2], re.IGNORECASE)
            return files.digest_json(_visible(list(filter(pattern.match, os.listdir(path)))))
        return _PROBES[kind](path, status)
    except OSError:
        return "unreadable"


def _file(path: str, status: Any) -> str:
    if not stat.S_ISDIR(status.st_mode):
        return contents.digest_file(path, status) if stat.S_ISREG(status.st_mode) else "special"
    found, visited = [], set()
    for folder, folders, names in os.walk(path, followlinks=True):
        is_new = os.path.realpath(folder) not in visited
        visited.add(os.path.realpath(folder))
        folders[:] = _visible(folders) if is_new else []
        for file in (os.path.join(folder, name) for name in _visible(names)):
            found.append([os.path.relpath(file, path).replace(os.sep, "/"), probe("file", file).digest])
    return files.digest_json(found)


def _visible(names: list[str]) -> list[str]:
    """Python and Jupyter leave these behind on their own."""
    return sorted(set(names) - {"__pycache__", ".ipynb_checkpoints", ".DS_Store"})


def _variable(name: str, *_: Any) -> str:
    if name == ALL_VARIABLES:
        return files.digest_json(sorted(os.environ))
    value = os.environ.get(name)
    return MISSING if value is None else files.digest_json([name, value])


def _module(name: str, *_: Any) -> str:
    if name not in module_digests:
        module_digests[name] = digest_module(name)
    return module_digests[name]


_PROBES: dict[str, Callable[[str, Any], str]] = {
    "file": _file,
    "exists": lambda _, status: "folder" if stat.S_ISDIR(status.st_mode) else "file",
    "size": lambda _, status: str(status.st_size),
    "time": lambda _, status: f"{status.st_size}:{status.st_mtime_ns}",
    "place": lambda path, *_: files.digest_json(path),
    "env": _variable,
    "module": _module,
}
