"""Records the files behind SQLite and DuckDB: the database, its journal, and the files that statements name."""

from __future__ import annotations

import os
import re
import sys
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from dscache.observe import native, wrappers
from dscache.observe.callers import Callers
from dscache.observe.events import Handler, before, report
from dscache.observe.recorder import Recorder
from dscache.observe.wrappers import Function

_QUOTED = r"""'((?:[^']|'')*)'|"([^"]*)\""""
_ATTACH = re.compile(rf"(?is)(?:\s|--[^\n]*\n)*attach\b\s*(?:database\b\s*)?(?:(?:{_QUOTED})\s*as\b)?")
_INDIRECT_PATH = re.compile(r"(~/|file:).*|.*/\*.*|.*\*.*\.\w+")  # Other texts that name no file are data.
_DUCKDB_QUERIES = ("execute", "from_query", "query", "sql")


def _sqlite_opened(recorder: Recorder, _: Callers, target: Any) -> None:
    path = os.fsdecode(target)
    if path.startswith("file:"):
        address = urlsplit(path)
        path = "" if "mode=memory" in address.query else url2pathname(address.path)
    _note_database(recorder, path, "-wal")


def _note_database(recorder: Recorder, path: str, journal_suffix: str) -> None:
    """Record a database's file and its journal, which alone may hold the latest commits.

    If the path is a link, the journal lies beside the file that it leads to.
    """
    if path and not path.startswith(":memory:"):
        recorder.read("file", path)
        recorder.read("journal", (os.path.realpath(path) if os.path.islink(path) else path) + journal_suffix)


def _attached(recorder: Recorder, callers: Callers, statement: re.Match[str]) -> None:
    if statement.lastindex:
        _sqlite_opened(recorder, callers, statement[statement.lastindex].replace("''", "'"))
    else:  # SQL works out the path.
        recorder.doubt("an attached database")


def _trace(statement: str) -> None:
    """Report the file of an `ATTACH` statement. SQLite calls this with the parameters filled in."""
    if found := _ATTACH.match(statement):
        report(_attached, found)


def _watch_statements(connect: Function) -> Function:
    def connected(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        connection = connect(*args, **kwargs)
        if type(connection).__module__ == "sqlite3":  # A subclass may have set a callback of its own.
            report(lambda *_: connection.set_trace_callback(_trace))
        return connection

    return connected


def _duckdb_opened(recorder: Recorder, _: Callers, database: Any = "", *__: Any, **___: Any) -> None:
    _note_database(recorder, os.path.expanduser(os.fsdecode(database)), ".wal")


def _duckdb_queried(recorder: Recorder, _: Callers, /, *args: Any, **kwargs: Any) -> None:
    """Record each file that a string in a DuckDB query, or one of its parameters, names."""
    values = [*args, *kwargs.values()]
    queries = [value for value in values if isinstance(value, str)]
    texts = [single or double for query in queries for single, double in re.findall(_QUOTED, query)]
    for parameters in (value for value in values if isinstance(value, list | tuple | dict)):
        texts += parameters.values() if isinstance(parameters, dict) else parameters
    for text in map(str, texts):
        if re.search(rf"(?i)\bto\s+'{re.escape(text)}'", " ".join(queries)):
            recorder.made(text)
        elif os.path.isfile(text) or _INDIRECT_PATH.fullmatch(text):
            native.note_path(recorder, text)


def _in_callers_scope(query: Function) -> Function:
    """Wrap a DuckDB query so that it still sees its caller's variables, among which DuckDB looks for tables."""

    def queried(*args: Any, **kwargs: Any) -> Any:
        report(_duckdb_queried, *args, **kwargs)
        caller, call = sys._getframe(1), partial(query, *args, **kwargs)
        return eval("_dscache_query()", caller.f_globals, {**caller.f_locals, "_dscache_query": call})

    return queried


def _wrap_duckdb(module: ModuleType) -> None:
    wrappers.wrap(module, "connect", before(_duckdb_opened))
    for name in _DUCKDB_QUERIES:
        wrappers.wrap(module, name, _in_callers_scope)
        wrappers.wrap(module, f"DuckDBPyConnection.{name}", _in_callers_scope)


def _wrap_sqlite(module: ModuleType) -> None:
    wrappers.wrap(module, "connect", _watch_statements)


EVENTS: dict[str, Handler] = {"sqlite3.connect": _sqlite_opened}
WRAPPERS = {"sqlite3": _wrap_sqlite, "sqlite3.dbapi2": _wrap_sqlite, "duckdb": _wrap_duckdb}
