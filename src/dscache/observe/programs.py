"""Records the files that a subprocess's command names, since what the program reads cannot be seen."""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dscache import muting
from dscache.fs import contents
from dscache.observe import settings, wrappers
from dscache.observe.attribution import texts_in
from dscache.observe.callers import Callers
from dscache.observe.events import before, report
from dscache.observe.recorder import Recorder
from dscache.observe.threads import POOL_METHODS
from dscache.observe.wrappers import Function

_SEPARATORS = re.compile(r"""[\s"'=,;|<>&()@]+|:(?!\\)""")  # As in `--input=a.txt`, `@list.txt` and `sh -c "wc <a"`.
_QUOTING = re.compile(r"""["'\\]""")
_IN_QUOTES = re.compile(r"""'[^']*'|"[^"]*"|\\.""")
_VARIABLES = re.compile(r"\$\{?([A-Za-z_]\w*)")
# Installed programs do not count, since they differ between machines that should share results.
_INSTALLED = (
    *("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/local/bin/", "/opt/homebrew/", "/nix/store/"),
    *("C:\\Windows\\", "C:\\Program Files", os.path.dirname(sys.executable) + os.sep),
)
_FOLDER_ENTRIES = 200  # A named folder is checked before and after each run, so a larger one would outlast the run.
_NUMBERED = re.compile(r"%0?\d?d")
_CLOCK_LAG_NS = 20_000_000  # File times come from a coarser clock.
_MOST_WORDS = 10_000  # More than that are a text, not paths.


class _NamedPath(NamedTuple):
    """A path in a command, and its stamp before the program ran."""

    recorder: Recorder
    path: str
    stamp: str | None
    is_log: bool  # A shell appends to it.
    started: int


_running: WeakKeyDictionary[Any, list[_NamedPath]] = WeakKeyDictionary()


def _starting(recorder: Recorder, callers: Callers, named: list[_NamedPath], command: Any, folder: Any) -> None:
    if callers.are_bystanders:
        return
    is_line = isinstance(command, str | bytes | os.PathLike)
    arguments = [os.fsdecode(argument) for argument in ([command] if is_line else command)]
    folder = os.fsdecode(folder or "")
    if is_line:
        _note_expansions(recorder, arguments[0], folder)
    for word in dict.fromkeys(islice(_words(arguments), _MOST_WORDS)):
        path = _path_for(word, folder)
        if not os.path.abspath(path).startswith(_INSTALLED):
            is_log = any(f">>{word}" in text or f">> {word}" in text for text in arguments)
            named.append(_NamedPath(recorder, path, stamp := _stamp(path), is_log, time.time_ns()))
            if stamp:
                recorder.guess(path)


def _note_expansions(recorder: Recorder, line: str, folder: str) -> None:
    """Record the variables and the unquoted glob patterns that a shell will expand in a command line."""
    for name in _VARIABLES.findall(line):
        settings.note_variable(recorder, name)
    for word in _SEPARATORS.split(_IN_QUOTES.sub(" ", line)):
        if "*" in word and "://" not in word:
            recorder.read("glob", _path_for(word, folder))


def _path_for(word: str, folder: str) -> str:
    return os.path.join(folder, os.path.expanduser(os.path.expandvars(word)))


def _words(arguments: list[str]) -> Iterator[str]:
    """Yield whatever in a command may be a path: the program, each argument, and the words in each argument."""
    yield from filter(None, [shutil.which(arguments[0].partition(" ")[0])] if arguments else [])
    for argument in arguments:
        words = [argument, argument.partition("=")[2], *_SEPARATORS.split(argument)]
        if _QUOTING.search(argument):
            lexer = shlex.shlex(argument, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            with suppress(ValueError):  # A quote that is never closed.
                words += lexer
        yield from filter(None, words)


def _stamp(path: str) -> str | None:
    """A stamp that changes when a file or a small folder does.

    None for a missing or special file, a large folder, and the working folder or one above it.
    """
    status = contents.status_of(path)
    if status is None or not stat.S_ISDIR(status.st_mode):
        return contents.stamp(status) if status and stat.S_ISREG(status.st_mode) else None
    if os.path.join(os.getcwd(), "").startswith(os.path.join(os.path.abspath(path), "")):
        return None
    inside = (os.path.join(parent, name) for parent, folders, names in os.walk(path) for name in (*folders, *names))
    entries = list(islice(inside, _FOLDER_ENTRIES + 1))
    statuses = filter(None, map(contents.status_of, sorted(entries)))
    return " ".join(["folder", *map(contents.stamp, statuses)]) if len(entries) <= _FOLDER_ENTRIES else None


def _ended(named: list[_NamedPath]) -> None:
    """Record the named paths that a finished program has changed as its output, and no longer as its input."""
    with muting.unobserved():
        for recorder, path, stamp, is_log, started in named:
            is_changed = _stamp(path) != stamp
            if is_changed:
                recorder.made_in_passing(path) if is_log else recorder.made(path)
            if is_changed or _NUMBERED.search(path):
                for file in _written_since(started, path):
                    recorder.made(file)
            if stamp and not os.path.lexists(path):
                recorder.removed(path)


def _written_since(started: int, path: str) -> Iterator[str]:
    """The new files in a named folder, or of a numbered series such as ffmpeg's `frame_%03d.png`."""
    pattern = (
        os.path.join(glob.escape(path), "**") if os.path.isdir(path) else _NUMBERED.sub("[0-9]*", glob.escape(path))
    )
    for file in glob.iglob(pattern, recursive=True):
        status = contents.status_of(file)
        if file != path and status and stat.S_ISREG(status.st_mode) and status.st_ctime_ns >= started - _CLOCK_LAG_NS:
            yield file


def _watch_start(start: Function) -> Function:
    def started(process: Any, args: Any, *rest: Any, **options: Any) -> None:
        __tracebackhide__ = True
        args = list(args) if isinstance(args, Iterator) else args
        if options.get("env") is not None:
            report(settings.hand_on_copy)
        report(_starting, _running.setdefault(process, []), args, options.get("cwd"))
        start(process, args, *rest, **options)

    return started


def _watch_end(wait: Function) -> Function:
    def waited(process: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (code := wait(process, *args, **kwargs)) is not None:
            _ended(_running.pop(process, []))
        return code

    return waited


def _watch_system(system: Function) -> Function:
    def ran(command: Any) -> Any:
        report(_starting, named := list[_NamedPath](), command, None)
        code = system(command)
        _ended(named)
        return code

    return ran


def _wrap_subprocess(module: ModuleType) -> None:
    wrappers.wrap(module, "Popen.__init__", _watch_start)
    wrappers.wrap(module, "Popen.wait", _watch_end)
    wrappers.wrap(module, "Popen.poll", _watch_end)
    wrappers.wrap(os, "system", _watch_system)


def _task_sent(recorder: Recorder, _: Callers, /, *args: Any, **kwargs: Any) -> None:
    """Record the files among the arguments of a task for a process pool, or of a `Process`."""
    for text in texts_in([args, kwargs, getattr(args[0], "_args", ())], numbers=False):
        if os.path.isfile(text):
            recorder.guess(text)


def _wrap_methods(*paths: str) -> Callable[[ModuleType], None]:
    def wrap(module: ModuleType) -> None:
        for path in paths:
            wrappers.wrap(module, path, before(_task_sent))

    return wrap


WRAPPERS = {
    "subprocess": _wrap_subprocess,
    "concurrent.futures.process": _wrap_methods("ProcessPoolExecutor.submit"),
    "multiprocessing.pool": _wrap_methods(*(f"Pool.{name}" for name in POOL_METHODS)),
    "multiprocessing.process": _wrap_methods("BaseProcess.start"),
}
