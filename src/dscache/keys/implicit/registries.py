"""Finds what the user's code has added to registries of the standard library, such as a codec or a CSV dialect.

Nothing records who added an entry. So a registry is looked at only if the user's source has the words that add to it.
"""

from __future__ import annotations

import abc
import codecs
import copyreg
import encodings
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import modules, origin, trees
from dscache.keys.implicit import assignments
from dscache.keys.walk import members

Entries = dict[str, Any]
_WORD = re.compile(r"""["']([\w-]{2,40})["']""")
_DIALECT = (
    "delimiter",
    "doublequote",
    "escapechar",
    "lineterminator",
    "quotechar",
    "quoting",
    "skipinitialspace",
    "strict",
)
_ABSTRACT = ("_collections_abc", "contextlib", "io", "numbers", "os")
_STANDARD_LEVELS = {0: "NOTSET", 10: "DEBUG", 20: "INFO", 30: "WARNING", 40: "ERROR", 50: "CRITICAL"}
_CODING = {"encode": 0, "decode": 0, "lookup": 0, "getencoder": 0, "getdecoder": 0, "getreader": 0, "getwriter": 0}
_adopted: list[dict[str, Entries]] = []  # In a worker, the entries of the process that sent the work.


@dataclass(frozen=True)
class Registry:
    """One registry. `read` gives the entries that the user added, by name, and `write` adds one in a worker."""

    name: str
    adding: str  # A pattern for source that adds to it.
    read: Callable[[], Entries]
    write: Callable[[str, Any], Any]
    used_by: tuple[str, ...] = ()  # Code that reaches such a library or uses such a name depends on every entry.
    # Other code chooses an entry by name: with one of these keywords, or at this position in a call of these functions.
    keywords: tuple[str, ...] = ()
    places: dict[str, int] = field(default_factory=dict, hash=False)

    def added(self) -> Entries:
        if _adopted:
            return _adopted[0].get(self.name, {})
        with suppress(Exception):  # Its module is not loaded, or this Python keeps it elsewhere.
            return self.read()
        return {}


def _words() -> list[str]:
    """The short strings in the user's source.

    Python lists neither codecs nor error handlers, so each is tried as a name.
    """
    return sorted({word for text in trees.program_texts() for word in _WORD.findall(text)})


def _codecs() -> Entries:
    found = {}
    for name in _words():
        with suppress(Exception):
            if (info := codecs.lookup(name)) and not encodings.search_function(name.lower().replace("-", "_")):
                found[name] = (*info, info.incrementalencoder, info.incrementaldecoder, info.name)
    return found


def _add_codec(name: str, parts: Any) -> None:
    wanted = name.lower().replace("-", "_")
    codecs.register(lambda asked: codecs.CodecInfo(*parts) if asked.replace("-", "_") == wanted else None)


def _error_handlers() -> Entries:
    found = {}
    for name in _words():
        with suppress(LookupError):
            if not getattr(handler := codecs.lookup_error(name), "__name__", "").startswith(name) or members.is_users(
                handler
            ):
                found[name] = handler
    return found


def _dialects() -> Entries:
    csv = sys.modules["csv"]
    standard = {"excel": csv.excel, "excel-tab": csv.excel_tab, "unix": csv.unix_dialect}
    found = {name: _dialect(csv.get_dialect(name)) for name in csv.list_dialects()}
    return {name: it for name, it in found.items() if name not in standard or it != _dialect(standard[name])}


def _dialect(dialect: Any) -> Entries:
    return {name: getattr(dialect, name, False) for name in _DIALECT}


@functools.cache
def _pristine(name: str) -> Any:
    """A fresh copy of a standard module, as it is right after its import."""
    spec: Any = importlib.util.find_spec(name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _media_types() -> Entries:
    mimetypes, pristine = sys.modules["mimetypes"], _pristine("mimetypes")
    if mimetypes.inited and not pristine.inited:
        pristine.init()
    defaults = {"types_map": pristine._types_map_default} if not mimetypes.inited else {}
    return _differences(
        mimetypes, vars(pristine) | defaults, ("types_map", "common_types", "encodings_map", "suffix_map")
    )


def _add_media_type(_: str, entry: tuple[str, str, str]) -> None:
    mimetypes, (table, extension, kind) = importlib.import_module("mimetypes"), entry
    if not mimetypes.inited:
        mimetypes.init()
    if "types" in table:
        mimetypes.add_type(kind, extension, strict=table == "types_map")
    else:
        getattr(mimetypes, table)[extension] = kind


def _differences(module: ModuleType, standard: dict[str, Any], tables: tuple[str, ...]) -> Entries:
    """The table, key and value of each entry in a module's tables that is not in `standard`."""
    found = {}
    for table in tables:
        now, before = (it if type(it) is dict else dict.fromkeys(it) for it in (vars(module)[table], standard[table]))
        for key, value in list(now.items()):
            if key not in before or _comparable(value) != _comparable(before[key]):
                found[f"{table}[{key!r}]"] = table, key, value
    return found


def _comparable(value: Any) -> Any:
    """A table's value with each function replaced by its code, so that it equals that in a copy of the module."""
    return tuple(getattr(it, "__code__", it) for it in value) if type(value) is tuple else value


def _tables(
    module: str, tables: str, adding: str, used_by: str = "", standard: Entries | None = None, **choice: Any
) -> Registry:
    """A registry for a module's plain dicts and lists, which are compared with a fresh copy of the module."""

    def read() -> Entries:
        return _differences(sys.modules[module], standard or vars(_pristine(module)), tuple(tables.split()))

    def write(_: str, entry: tuple[str, Any, Any]) -> None:
        table = getattr(importlib.import_module(module), entry[0])
        if type(table) is dict:
            table[entry[1]] = entry[2]
        elif entry[1] not in table:
            table.append(entry[1])

    return Registry(module, adding, read, write, tuple(used_by.split()), **choice)


def _aliases() -> Entries:
    found = _differences(sys.modules["encodings.aliases"], vars(_pristine("encodings.aliases")), ("aliases",))
    return {alias: codec for _, alias, codec in found.values()}


def _full_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}".removeprefix("__main__.")


def _reducers() -> Entries:
    return {_full_name(it[0]): it for it in list(copyreg.dispatch_table.items()) if members.is_users(it[1])}


def _sqlite_entries(table: str) -> Entries:
    """The adapters or converters of `sqlite3`, without those that it registers itself."""
    entries = list(vars(sys.modules["sqlite3"])[table].items())
    added = ((key, it) for key, it in entries if not str(getattr(it, "__module__", "")).startswith("sqlite3"))
    return {
        key if type(key) is str else _full_name(key[0]): (key if type(key) is str else key[0], it) for key, it in added
    }


def _virtual_subclasses() -> Entries:
    """The classes registered with a standard abstract base, if they are the user's or the user registers them."""
    bases = {it for name in _ABSTRACT for it in origin.variables_of(name).values() if isinstance(it, abc.ABCMeta)}
    in_source = {names for text in trees.program_texts() for names in _registrations(text)}
    return {
        f"{_full_name(cls)} as {_full_name(base)}": (base, cls)
        for base in bases
        for cls in filter(None, members.registered(base))
        if origin.is_user_class(cls) or (base.__name__, cls.__name__) in in_source
    }


@functools.lru_cache(maxsize=4096)
def _registrations(text: str) -> list[tuple[str, str]]:
    """The last names of the base and the class in each call such as `abc.Sequence.register(np.ndarray)`."""
    return re.findall(r"\b(\w+)\.register\(\s*(?:\w+\.)*(\w+)\s*\)", text)


def _overloads() -> Entries:
    """The user's functions that are registered with a library's `singledispatch` function.

    Only the dispatchers that the user's modules hold, directly or through a module, are looked at.
    """
    held = {id(it): it for namespace in modules.user_namespaces() for it in list(namespace.values())}.values()
    groups, home = [held, *(list(vars(it).values()) for it in held if type(it) is ModuleType)], vars(functools)
    functions = {it for group in groups for it in group if type(it) is FunctionType and it.__globals__ is home}
    return {
        f"{_full_name(function)} for {_full_name(cls)}": (function.__module__, function.__qualname__, cls, overload)
        for function in functions
        if "registry" in vars(function) and not members.is_users(function)
        for cls, overload in vars(function)["registry"].items()
        if members.is_users(overload)
    }


def _add_overload(_: str, entry: Any) -> None:
    getattr(importlib.import_module(entry[0]), entry[1]).register(*entry[2:])


def _calling(module: str, function: str) -> Callable[[str, Any], Any]:
    return lambda _, entry: getattr(importlib.import_module(module), function)(*entry)


_REGISTERING = r"(?<!\batexit)\.register\b"
_SQL = ("_sqlite3", "sqlite3", "execute", "executemany")
_PICKLING = ("_pickle", "cloudpickle", "copy", "dill", "joblib", "pickle", "shelve")
SUBCLASSES = Registry("virtual subclass", _REGISTERING, _virtual_subclasses, lambda _, it: it[0].register(it[1]))
OVERLOADS = Registry("overload", _REGISTERING, _overloads, _add_overload)
SETTINGS = Registry("setting", "", assignments.made, assignments.make)  # No key has these: they count as a read.
_STANDARD = (
    Registry(
        "codec", r"codecs\.register\(|codecs import .*\bregister\b", _codecs, _add_codec, (), ("encoding",), _CODING
    ),
    Registry(
        "error handler",
        "register_error",
        _error_handlers,
        codecs.register_error,
        (),
        ("errors",),
        {"encode": 1, "decode": 1},
    ),
    Registry(
        "encoding alias",
        r"aliases(\[|\.update)",
        _aliases,
        sys.modules["encodings.aliases"].aliases.__setitem__,
        (),
        ("encoding",),
        _CODING,
    ),
    Registry(
        "csv dialect",
        "register_dialect",
        _dialects,
        lambda name, dialect: importlib.import_module("csv").register_dialect(name, **dialect),
        ("list_dialects",),
        ("dialect",),
        {"reader": 1, "writer": 1, "get_dialect": 0},
    ),
    Registry(
        "mimetypes",
        r"add_type|mimetypes\.init\([^)]|(types|encodings|suffix)_map",
        _media_types,
        _add_media_type,
        ("mimetypes",),
    ),
    Registry("reducer of", "copyreg", _reducers, _calling("copyreg", "pickle"), _PICKLING),
    Registry(
        "sqlite3 adapter",
        "register_adapter",
        lambda: _sqlite_entries("adapters"),
        _calling("sqlite3", "register_adapter"),
        _SQL,
    ),
    Registry(
        "sqlite3 converter",
        "register_converter",
        lambda: _sqlite_entries("converters"),
        _calling("sqlite3", "register_converter"),
        _SQL,
    ),
    _tables(
        "logging",
        "_levelToName _nameToLevel",
        "addLevelName",
        "getLevelName getLevelNamesMapping levelname LogRecord makeLogRecord makeRecord",
        {
            "_levelToName": _STANDARD_LEVELS,
            "_nameToLevel": {it: level for level, it in _STANDARD_LEVELS.items()} | {"FATAL": 50, "WARN": 30},
        },
    ),
    _tables("urllib.parse", "uses_relative uses_netloc uses_params", r"uses_(relative|netloc|params)", "urllib"),
    _tables(
        "shutil",
        "_ARCHIVE_FORMATS _UNPACK_FORMATS",
        r"register_(archive|unpack)_format",
        "make_archive unpack_archive get_archive_formats get_unpack_formats",
    ),
    _tables(
        "html.entities",
        "html5 name2codepoint codepoint2name entitydefs",
        r"html5\b|name2codepoint|codepoint2name|entitydefs",
        "html",
    ),
    _tables("xml.etree.ElementTree", "_namespace_map", "register_namespace", "xml"),
    _tables("email.charset", "CHARSETS ALIASES CODEC_MAP", r"add_(charset|alias|codec)", "email"),
    SUBCLASSES,
    OVERLOADS,
)
_ALL = (*_STANDARD, SETTINGS)


def in_use() -> list[Registry]:
    """The standard registries that the user's code may have added to."""
    if _adopted or not trees.has_program_text():
        return list(_STANDARD)
    found = {name for text in trees.program_texts() for name in _added_to_in(text)}
    return [registry for registry in _STANDARD if registry.name in found]


@functools.lru_cache(maxsize=4096)
def _added_to_in(text: str) -> list[str]:
    return [registry.name for registry in _STANDARD if re.search(registry.adding, text)]


def everything() -> Iterator[tuple[str, str, Any]]:
    """Yield the registry, name and value of each entry that the user has added, to send to a worker."""
    return ((registry.name, *entry) for registry in (*in_use(), SETTINGS) for entry in registry.added().items())


def adopt(entries: list[tuple[str, str, Any]]) -> None:
    """Add the sender's entries in a worker, and make them count in its keys as they did for the sender."""
    added: dict[str, Entries] = {}
    writers = {registry.name: registry.write for registry in _ALL}
    for registry, name, value in entries:
        added.setdefault(registry, {})[name] = value
        with suppress(ImportError):  # Then the function cannot use it either.
            writers[registry](name, value)
    _adopted[:] = [added]
