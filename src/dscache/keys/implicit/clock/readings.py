"""Recognises the expressions that read the clock, and the time zone whose date each one sees."""

from __future__ import annotations

import ast
import re
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from datetime import timezone, tzinfo
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from dscache.code import origin
from dscache.keys.implicit.clock.taint import Level
from dscache.observe.wrappers import original

Zone = tzinfo | str
LOCAL, UNKNOWN = "local", "unknown"  # As zones.

_NOW = re.compile(r"(.*\.)?(now|today|utcnow|yesterday|tomorrow)")
_SECONDS = re.compile(r"time\.(time|time_ns|clock_gettime|clock_gettime_ns)|freezegun\.api\.fake_time")
_RELATIVE = re.compile(r"dateparser\.|timeago\.|parsedatetime\.|humanize\.(.*\.)?natural(time|day|date)$")
# Functions of `time` that read the clock if they get no more than this many arguments.
_DEFAULT_TO_NOW = {"time.localtime": 0, "time.gmtime": 0, "time.ctime": 0, "time.asctime": 0, "time.strftime": 1}
_PARSERS = {"Timestamp", "to_datetime", "datetime64", "Period"}  # They take "now" and "today" for dates.
_RANGES = {"date_range", "bdate_range", "period_range", "DatetimeIndex", "busday_count"}
_WORDS = {"now", "today"}
_RUNNERS = {"run", "check_output", "getoutput", "popen", "Popen"}
_SQL = re.compile(r"(?is)\bselect\b.*(\bcurrent_(date|timestamp)\b|\b(now|today)\(\)|\(.*'now')")
_QUERIES = re.compile(r"execute\w*|sql|query|read_sql\w*|fetch\w*")
_HINTS = {"time", "time_ns", "clock_gettime", "clock_gettime_ns", "localtime", "gmtime", "ctime", "asctime", "strftime"}
_HINTS |= {"now", "today", "utcnow", "yesterday", "tomorrow", "dateparser", "timeago", "parsedatetime", "humanize"}


class Reading(NamedTuple):
    """One look at the clock: the form of its value, and the time zones whose date it shows."""

    level: Level
    zones: tuple[Zone, ...]


PARSED_WORD = Reading(Level.DERIVED, (LOCAL,))  # As in `dates > "today"`.


def dotted_name(value: Any) -> str:
    """The full name of a library's module, class or function, and "" for anything else."""
    value = original(value.func if type(value) is partial else value)
    if issubclass(type(value), ModuleType):
        return "" if origin.is_user_module(value) else str(value.__name__)
    kind = type(value).__name__
    if not (issubclass(type(value), type) or kind in ("function", "method", "builtin_function_or_method")):
        return ""
    function = getattr(value, "__func__", value)
    if type(function).__name__ == "function" and origin.is_user_function(function):
        return ""
    return f"{getattr(value, '__module__', None) or 'builtins'}.{getattr(value, '__qualname__', '')}"


def may_be_mentioned(names: set[str], strings: set[str]) -> bool:
    """Whether code with these names and strings might read the clock. This quick test comes before the analysis."""
    if names & _HINTS or (names & _RUNNERS and any(text.split()[:1] == ["date"] for text in strings)):
        return True
    return bool(names & (_PARSERS | _RANGES) or strings & _WORDS) or any(map(_QUERIES.fullmatch, names))


def of_function(name: str) -> Reading | None:
    """The reading that the function with this dotted name takes on every call, or None."""
    if _SECONDS.fullmatch(name):
        return Reading(Level.INSTANT, (LOCAL, timezone.utc))
    if _NOW.fullmatch(name):
        return Reading(Level.INSTANT, (timezone.utc if name.endswith("utcnow") else LOCAL,))
    return Reading(Level.DERIVED, (LOCAL,)) if _RELATIVE.match(name) else None


def may_read(name: str) -> bool:
    """Whether the function with this dotted name reads the clock for some arguments."""
    return name in _DEFAULT_TO_NOW or of_function(name) is not None


def of_call(name: str, call: ast.Call, value_of: Callable[[ast.expr], Any], texts_nearby: set[str]) -> Reading | None:
    """The reading that a call takes, or None. `value_of` gives an argument's value if that is known before the step."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    last = name.rpartition(".")[2]
    if name in _DEFAULT_TO_NOW:
        is_now = len(arguments) <= _DEFAULT_TO_NOW[name]
        return Reading(Level.STAMP, (timezone.utc if last == "gmtime" else LOCAL,)) if is_now else None
    if _NOW.fullmatch(name) and arguments:
        return Reading(Level.INSTANT, (_zone(arguments[0], value_of),))
    texts = [value for value in map(value_of, arguments) if isinstance(value, str)]
    if last in _PARSERS | _RANGES and any(map(is_word_for_now, texts)):
        zones = [_zone(it.value, value_of) for it in call.keywords if it.arg in ("tz", "utc")]
        usual: Zone = timezone.utc if last == "datetime64" and "now" in texts else LOCAL
        return Reading(Level.INSTANT if last in _PARSERS else Level.DERIVED, tuple(zones) or (usual,))
    if _QUERIES.fullmatch(last) and any(map(_SQL.search, (*texts, *texts_nearby))):
        return Reading(Level.DERIVED, (LOCAL, timezone.utc))
    if last in _RUNNERS and arguments and _program(arguments[0], value_of) == "date":
        return Reading(Level.STAMP, (LOCAL, timezone.utc))
    return of_function(name)


def is_word_for_now(value: Any) -> bool:
    """Whether a value is a text that pandas and numpy take for the present date."""
    return isinstance(value, str) and value.lower() in _WORDS


def fields_of(cls: type) -> dict[str, Any]:
    """The fields of a dataclass, a named tuple or a pydantic model, each with its default factory or None."""
    declared = getattr(cls, "__dataclass_fields__", None) or getattr(cls, "__pydantic_fields__", None)
    if not isinstance(declared, dict):
        return dict.fromkeys(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else {}
    factories = {name: getattr(field, "default_factory", None) for name, field in declared.items()}
    return {name: factory if callable(factory) else None for name, factory in factories.items()}


def _program(command: ast.expr, value_of: Callable[[ast.expr], Any]) -> str:
    first = value_of(command.elts[0] if isinstance(command, ast.List | ast.Tuple) and command.elts else command)
    return first.partition(" ")[0] if isinstance(first, str) else ""


def _zone(argument: ast.expr, value_of: Callable[[ast.expr], Any]) -> Zone:
    value = value_of(argument.args[0] if isinstance(argument, ast.Call) and argument.args else argument)
    if isinstance(value, tzinfo):
        return value
    if value is True or re.search(r"(?i)\butc\b", ast.unparse(argument)):
        return timezone.utc
    if isinstance(value, str):
        with suppress(LookupError, ValueError, OSError):
            return zoneinfo.ZoneInfo(value)
    return UNKNOWN
