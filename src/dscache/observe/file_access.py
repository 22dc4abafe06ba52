"""Records the files and folders that Python opens, lists, tests or resolves.

It also records the files that jinja2 and `linecache` serve from memory, without opening them again.
"""

from __future__ import annotations

import importlib.util
import linecache
import os
import re
import stat
from collections.abc import Iterator
from fnmatch import translate
from itertools import takewhile
from pathlib import PurePath
from types import ModuleType
from typing import Any

from dscache.code import origin
from dscache.observe import wrappers
from dscache.observe.callers import Asker, Callers, package_of
from dscache.observe.events import Handler, before, report
from dscache.observe.reads import status_of
from dscache.observe.recorder import Recorder
from dscache.observe.wrappers import Function

# Any name but those of a model card and of a trainer's own files, among which no loader looks for weights or words.
_MAY_BE_OF_A_MODEL = r"(?!(.*\.md|trainer_state\.json|training_args\.bin|(optimizer|scheduler)\.pt|rng_state\.pth)$)"
_LISTERS = {"scandir", "_scandir", "_iterdir", "_listdir"}
_NOT_QUESTIONS = {"makedirs", "mkdir", "touch", "realpath", "resolve"}  # They call `stat` on their way.
_NEVER_GUESSED = (".py", ".lock", "lock.mdb")  # Compilers look at source, which is in the key. Locks hold no data.
_LOGINS = (".netrc", "_netrc", "credentials", "stored_tokens", "token")
_CACHE_FOLDER = re.compile(r"(?i)(cache|torchinductor|nltk_data|[\\/]\.\w).*[\\/]")
_CLIENTS = {"aiohttp", "botocore", "huggingface_hub", "netrc", "requests"}
_CACHING_STANDARD_MODULES = {"filecmp", "gettext"}  # They keep what they have read, and then only look for the file.


def _opened(recorder: Recorder, callers: Callers, target: Any, _mode: Any, flags: int) -> None:
    if isinstance(target, int) or flags & getattr(os, "O_DIRECTORY", 0):
        return
    path = os.fsdecode(target)
    is_bytecode, status = "__pycache__" in path, status_of(path)
    if (status and stat.S_ISDIR(status.st_mode)) or (is_bytecode and flags & os.O_WRONLY):
        return
    is_lock = path.endswith(".lock") and flags & os.O_CREAT
    if flags & (os.O_TRUNC | os.O_EXCL):
        _created(recorder, callers, path)
    elif flags & os.O_WRONLY:
        is_new = flags & os.O_CREAT and not flags & os.O_APPEND and not os.path.lexists(path)  # As by `Path.touch`.
        _created(recorder, callers, path) if is_new else recorder.appended_to(path)
    elif not callers.are_bystanders and not is_lock and not _is_a_clients_login(callers, path):
        if is_bytecode:
            path, status = importlib.util.source_from_cache(path), None
        recorder.read("file", path, status)


def _created(recorder: Recorder, callers: Callers, path: str) -> None:
    if callers.are_bystanders or path.endswith(".lock") or _is_a_librarys_cache(callers, path):
        recorder.made_in_passing(path)
    else:
        recorder.made(path)


def _is_a_librarys_cache(callers: Callers, path: str) -> bool:
    """Whether a library writes to a hidden folder or a cache, at a path that the user's code did not give it."""
    if callers.asker.is_user or not _CACHE_FOLDER.search(whole := os.path.abspath(path)):
        return False
    entered = list(takewhile(lambda frame: not origin.is_user_code(frame), callers.frames))[-1:]
    given = (it for frame in entered for it in frame.f_locals.values() if isinstance(it, str | PurePath) and str(it))
    return not any(whole.startswith(os.path.abspath(text)) for text in given)


def _is_a_clients_login(callers: Callers, path: str) -> bool:
    """Whether an HTTP client is reading its own file of credentials, which does not count."""
    return path.endswith(_LOGINS) and os.path.basename(path) in _LOGINS and callers.asker.package in _CLIENTS


def _opened_in_folder(recorder: Recorder, callers: Callers, path: Any, flags: int, *_: Any, dir_fd: Any = None) -> None:
    """Record an `os.open` with `dir_fd`, whose audit event leaves out the folder that the path starts from."""
    if dir_fd is not None and not callers.are_bystanders and (whole := _located(recorder, path, dir_fd)):
        _opened(recorder, callers, whole, None, flags)


def _located(recorder: Recorder, path: Any, dir_fd: int | None) -> str | None:
    """A path joined to the open folder `dir_fd`. None, with the call in doubt, if that folder cannot be found."""
    if dir_fd is None:
        return os.fsdecode(path)
    try:
        return os.path.normpath(os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), os.fsdecode(path)))
    except OSError:
        recorder.doubt(os.fsdecode(path))
        return None


def _listed(recorder: Recorder, callers: Callers, target: Any) -> None:
    if callers.frames and package_of(callers.frames[0]) != "importlib" and not callers.are_bystanders:
        folder = _located(recorder, ".", target) if isinstance(target, int) else os.fsdecode(target or ".")
        if folder:
            recorder.read(f"listing {_pattern(callers)}".strip(), folder)


def _pattern(callers: Callers) -> str:
    """The pattern of the glob that is listing a folder, or "". Only the names that match it count.

    Each version of Python keeps it in another variable.
    """
    frame = next((frame for frame in callers.frames if frame.f_code.co_name not in _LISTERS), None)
    if frame and package_of(frame) == "pkgutil":
        return r"[^.]*$|.*\.(pyc?|pyd|so)$"  # The names that a module can have.
    is_loading = any(it.f_code.co_name == "from_pretrained" for it in callers.frames)
    if frame and is_loading and package_of(frame) == "transformers":
        return _MAY_BE_OF_A_MODEL
    if frame is None or package_of(frame) not in ("glob", "pathlib"):
        return ""
    if frame.f_code.co_name == "_glob1":
        return translate(os.fsdecode(frame.f_locals["pattern"]))
    inside = frame.f_locals if frame.f_code.co_name in ("_select_from", "select_wildcard") else {}
    match = inside.get("match") or getattr(inside.get("self"), "match", None)
    return str(getattr(getattr(match, "__self__", None), "pattern", ""))


def _tested(recorder: Recorder, callers: Callers, path: Any, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
    asker = callers.asker
    if asker.frame is None or asker.through in _NOT_QUESTIONS or callers.are_bystanders or isinstance(path, int):
        return
    if (whole := _located(recorder, path, dir_fd)) is None:
        return
    if asker.is_user:
        recorder.read(_question(asker, whole), whole)
    elif _may_go_on_to_read(asker, whole) and not _is_a_clients_login(callers, whole):
        recorder.guess(whole)


def _question(asker: Asker, path: str) -> str:
    """The kind of read for what the user's code wants to know of a path: its time, link, size or existence."""
    names = asker.frame.f_code.co_names if asker.frame else ()
    if asker.through in ("getmtime", "getctime") or any("mtime" in name or "st_ctime" in name for name in names):
        return "time"
    if asker.through in ("islink", "is_symlink"):
        return "link"
    return "size" if asker.through in ("", "stat", "lstat", "getsize") and os.path.isfile(path) else "exists"


def _may_go_on_to_read(asker: Asker, path: str) -> bool:
    """Whether a library that tests for a file may read it next in native code, or use a copy that it has kept."""
    if origin.is_standard(asker.package) and asker.package not in _CACHING_STANDARD_MODULES:
        return False
    return os.path.isfile(path) and not path.endswith(_NEVER_GUESSED)


def _resolved(recorder: Recorder, callers: Callers, path: Any, **_: Any) -> None:
    path, root = os.fsdecode(path), origin.project_root()
    leads_to = origin.portable(os.path.realpath(path), os.path.realpath(root))
    if leads_to != origin.portable(os.path.abspath(path), root) and not callers.are_bystanders:
        recorder.read("link", path)


def _made_absolute(recorder: Recorder, _: Callers, path: Any) -> None:
    if not os.path.isabs(path):
        recorder.expect_path_from_working_folder()


def _link_read(recorder: Recorder, callers: Callers, path: Any, *, dir_fd: int | None = None) -> None:
    is_resolving = any(frame.f_code.co_name == "realpath" for frame in callers.frames)
    if not is_resolving and not callers.are_bystanders and (whole := _located(recorder, path, dir_fd)):
        recorder.read("link", whole)


def _folder_made(recorder: Recorder, callers: Callers, target: Any, *_: Any) -> None:
    is_temporary = any(package_of(frame) == "tempfile" for frame in callers.frames[:2])
    if not os.path.lexists(target):
        recorder.made_folder(os.fsdecode(target), is_temporary=is_temporary)
    if is_temporary:
        recorder.made_temporary_folder(os.fsdecode(target))


def _renamed(recorder: Recorder, callers: Callers, old: Any, new: Any, *_: Any) -> None:
    recorder.moved_away(os.fsdecode(old))
    _created(recorder, callers, os.fsdecode(new))


def _linked(recorder: Recorder, callers: Callers, _target: Any, link: Any, *_: Any) -> None:
    _created(recorder, callers, os.fsdecode(link))


def _library_loaded(recorder: Recorder, callers: Callers, name: Any) -> None:
    if name and callers.frames and any(map(origin.is_user_code, callers.frames[:3])) and os.path.isfile(name):
        recorder.read("file", os.fsdecode(name))


class _Entry:
    """Stands in for an `os.DirEntry`, and reports calls of its `stat`."""

    __class__ = os.DirEntry  # type: ignore[assignment]

    def __init__(self, entry: os.DirEntry[Any]) -> None:
        self._entry = entry

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_entry"), name)

    def __fspath__(self) -> Any:
        return self._entry.path

    def __repr__(self) -> str:
        return repr(self._entry)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        report(_tested, self._entry.path)
        return self._entry.stat(follow_symlinks=follow_symlinks)


class _Entries:
    """Stands in for the iterator of `os.scandir`, and yields `_Entry` objects."""

    def __init__(self, entries: Any) -> None:
        self._entries, self.close = entries, entries.close

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return _Entry(next(self._entries))

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _watch_entries(scandir: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        askers: list[Asker] = []
        report(lambda _, callers: askers.append(callers.asker))
        entries = scandir(*args, **kwargs)
        return _Entries(entries) if any(asker.is_user and not asker.through for asker in askers) else entries

    return wrapper


def _wrap_os(module: ModuleType) -> None:
    for name in ("stat", "lstat", "access"):
        wrappers.wrap(module, name, before(_tested))
    for name in ("exists", "isfile", "isdir", "islink", "lexists"):  # Windows has these in C.
        if type(getattr(os.path, name)) is type(len):
            wrappers.wrap(os.path, name, before(_tested))
    wrappers.wrap(os.path, "realpath", before(_resolved))
    wrappers.wrap(module, "getcwd", before(lambda recorder, _: recorder.expect_path_from_working_folder()))
    if os.name == "nt":  # Elsewhere this calls `getcwd`.
        wrappers.wrap(os.path, "abspath", before(_made_absolute))
    wrappers.wrap(module, "readlink", before(_link_read))
    wrappers.wrap(module, "open", before(_opened_in_folder))
    wrappers.wrap(module, "scandir", _watch_entries)


def _wrap_early_copies(module: ModuleType) -> None:
    """Wrap the copies of `os.stat` and the like that some Pythons bind to a class of `pathlib` or `glob`."""
    wrappers.wrap_copies(vars(module)[name] for name in ("_NormalAccessor", "_StringGlobber") if name in vars(module))


def _served_from_memory(recorder: Recorder, path: str, is_current: bool) -> None:
    """Record a file that a library serves from its own copy. If that copy is old, the call is never reused."""
    if is_current:
        recorder.read("file", path)
    else:
        recorder.doubt(path)


def _lines_taken(recorder: Recorder, callers: Callers, filename: str, *_: Any, **__: Any) -> None:
    kept: Any = linecache.cache.get(filename, ())
    if len(kept) == 4 and kept[1] is not None and not callers.are_bystanders:
        size, modified, _, path = kept
        is_current = os.path.exists(path) and (size, modified) == (os.path.getsize(path), os.path.getmtime(path))
        _served_from_memory(recorder, path, is_current)


def _template_taken(recorder: Recorder, _: Callers, template: Any) -> None:
    if os.path.isfile(template.filename):
        _served_from_memory(recorder, template.filename, template.is_up_to_date)


def _watch_templates(get: Function) -> Function:
    def got(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        report(_template_taken, template := get(*args, **kwargs))
        return template

    return got


def _wrap_jinja(module: Any) -> None:
    for name in ("get_template", "select_template"):
        wrappers.wrap(module, f"Environment.{name}", _watch_templates)


EVENTS: dict[str, Handler] = {
    "open": _opened,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "os.mkdir": _folder_made,
    "os.rename": _renamed,
    "os.link": _linked,
    "os.symlink": _linked,
    "os.remove": lambda recorder, _, target, *__: recorder.removed(os.fsdecode(target)),
    "ctypes.dlopen": _library_loaded,
}
WRAPPERS = {
    "os": _wrap_os,
    "glob": _wrap_early_copies,
    "pathlib": _wrap_early_copies,
    "linecache": lambda module: wrappers.wrap(module, "getlines", before(_lines_taken)),
    "jinja2": _wrap_jinja,
}
