"""Records the environment variables and command-line arguments that the user's code or a settings library reads."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections import UserDict
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from dscache.code import origin
from dscache.code.bytecode import references
from dscache.display.secrets import is_secret_name
from dscache.observe import plugins, reads, wrappers
from dscache.observe.callers import Callers
from dscache.observe.events import Handler, before, report
from dscache.observe.reads import ALL_VARIABLES, ARGUMENTS, Read
from dscache.observe.recorder import Recorder

_COPIERS = {"pydantic_settings", "dotenv"}  # They copy all variables. Wrappers below tell which ones they then use.
_ADDRESSES = ("_API_BASE", "_API_VERSION", "_BASE_URL", "_ENDPOINT", "OLLAMA_HOST")  # They say whom a client asks.
_OF_THE_MACHINE = re.compile(
    r"(?i)HOME|USER.*|LOGNAME|SHELL|PWD|TE?MP|TERM.*|COLUMNS|LINES|LANG|LC_.*|XDG_.*|CUDA_.*|SLURM_.*"
    r"|.*(PATH|DIR|HOME|CACHE|APPDATA|PROXY|COLOR|THREADS|RANK|PARALLELISM|CPU_COUNT)"
)
_READING = ("__add__", "__contains__", "__eq__", "__iter__", "__len__", "__repr__", "copy", "count", "index")
_CHANGING = ("__delitem__", "__iadd__", "__setitem__", "append", "clear", "extend", "insert", "pop", "remove")
_set_by_functions: dict[str, str] = {}  # The digest of each variable that a running step has set.


def note_variable(recorder: Recorder, name: str) -> None:
    is_own = name in _set_by_functions and _set_by_functions[name] == reads.variable_digest(name, os.environ.get(name))
    recorder.read("default" if is_own else "env", name)


def forget() -> None:
    _set_by_functions.clear()


def _variable_read(recorder: Recorder, callers: Callers, _environ: Any, name: Any = ALL_VARIABLES) -> None:
    asker = callers.asker
    is_users = asker.is_user and (asker.package not in _COPIERS or asker.through == "__contains__")
    is_an_address = asker.through in ("get", "getenv") and os.fsdecode(name).endswith(_ADDRESSES)
    if is_users or is_an_address or (asker.frame and _is_a_packages_own(asker.package, os.fsdecode(name))):
        note_variable(recorder, os.fsdecode(name))


def _is_a_packages_own(package: str, name: str) -> bool:
    """Whether a package that may be the user's reads a setting, and not a credential or a fact about the machine."""
    is_setting = name != ALL_VARIABLES and not _OF_THE_MACHINE.fullmatch(name) and not is_secret_name(name)
    return is_setting and package not in _COPIERS and plugins.may_be_users(package)


def hand_on_copy(recorder: Recorder, callers: Callers) -> None:
    """Replace the reads of a copy of all variables, made for a subprocess, by reads of those that the code names.

    Such a copy comes from `{**os.environ, ...}`.
    """
    copied = [("env", name) for name in (ALL_VARIABLES, *os.environ) if name not in recorder.ignore]
    if recorder.withdraw_run(copied):
        code = (frame.f_code for frame in callers.frames if origin.is_user_code(frame))
        for name in {text for each in code for text in references(each).strings if text.isupper()}:
            note_variable(recorder, name)


def _variable_set(recorder: Recorder, _: Callers, key: Any, value: Any) -> None:
    """Record that a call has set a variable, as `load_dotenv()` and `setdefault` do.

    If it found the variable missing first, the call holds where the variable has this value or none.
    """
    name = os.fsdecode(key)
    digest = _set_by_functions[name] = reads.variable_digest(name, os.fsdecode(value))
    if recorder.forget_absence(name):
        recorder.reads.append(Read("default", name, digest))


def _field_read(recorder: Recorder, _: Callers, source: Any, field: Any, field_name: str) -> None:
    """Record the variables that pydantic-settings tries for a field: each alias in any case, and its nested fields."""
    try:
        names = [glob.escape(name.upper()) for _, name, _ in source._extract_field_info(field, field_name)]
        nested = [f"{name}{source.env_nested_delimiter}*" for name in names if source.env_nested_delimiter]
    except AttributeError:  # Another version keeps the names elsewhere.
        names, nested = ["?*"], []
    for pattern in (*names, *nested):
        recorder.read("variables", pattern)


def _argument_read(recorder: Recorder, callers: Callers, index: Any = None) -> None:
    asker = callers.asker
    is_for_usage = index == 0 and asker.package == "argparse"
    if asker.is_user and not is_for_usage:
        recorder.read("arguments", f"{ARGUMENTS}[{index}]" if isinstance(index, int) else ARGUMENTS)


class _Arguments(list[str]):
    """Stands in for `sys.argv`, reports reads of it, and keeps the real list up to date."""

    _dscache_original: list[str] = []  # noqa: RUF012

    def __getitem__(self, index: Any) -> Any:
        report(_argument_read, index)
        return super().__getitem__(index)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return list, (self[:],)


def _reporting(name: str) -> Any:
    def method(self: _Arguments, *args: Any, **kwargs: Any) -> Any:
        report(_argument_read)
        result = getattr(list, name)(self, *args, **kwargs)
        if name in _CHANGING:
            self._dscache_original[:] = list.copy(self)
        return result

    return method


for _name in (*_READING, *_CHANGING):
    setattr(_Arguments, _name, _reporting(_name))


class _MockedVariables(UserDict[str, str]):
    """Stands in for a plain dict that a test has put in place of `os.environ`, and reports reads of it."""

    _dscache_original = property(lambda self: self.data)

    def __getitem__(self, name: str) -> str:
        report(_variable_read, self, name)
        return self.data[name]

    def __contains__(self, name: object) -> bool:
        report(_variable_read, self, name)
        return name in self.data

    def __iter__(self) -> Iterator[str]:
        report(_variable_read, self)
        return iter(self.data)


def wrap_process() -> None:
    wrappers.wrap(os, "_Environ.__getitem__", before(_variable_read))
    wrappers.wrap(os, "_Environ.__iter__", before(_variable_read))
    if type(mocked := vars(os).get("environ")) is dict:
        variables = _MockedVariables()
        variables.data = mocked
        wrappers.replace(os, "environ", variables)
    if type(plain := vars(sys).get("argv")) is list:
        arguments = _Arguments(plain)
        arguments._dscache_original = plain
        wrappers.replace(sys, "argv", arguments)


def _wrap_dotenv(module: ModuleType) -> None:
    wrappers.wrap(module, "Variable.resolve", before(lambda recorder, _, it, *__: note_variable(recorder, it.name)))


EVENTS: dict[str, Handler] = {"os.putenv": _variable_set}
WRAPPERS = {
    "pydantic_settings": lambda module: wrappers.wrap(module, "EnvSettingsSource.get_field_value", before(_field_read)),
    "dotenv.variables": _wrap_dotenv,
}
