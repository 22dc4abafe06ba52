"""Adapters for the objects of Python's standard library."""

from __future__ import annotations

import gc
import sys
from enum import Flag
from typing import Any

from dscache.keys.hash.adapters.base import INERT, adapts, fields, inert, made_of, register
from dscache.keys.hash.breakdown import Breakdown, Kind, streamed

_DEFAULT_CACHE_SIZE = 128

inert(
    """_thread.lock _thread.RLock threading.Condition threading.Semaphore threading.Event threading.Barrier
    threading.Thread asyncio.Lock asyncio.Semaphore asyncio.Condition asyncio.Event asyncio.AbstractEventLoop
    multiprocessing.SemLock multiprocessing.Pool concurrent.Executor logging.Logger logging.LoggerAdapter
    logging.Handler ssl.SSLContext os._Environ http.CookieJar weakref.finalize _abc._abc_data _json.Scanner"""
)

register(
    {
        "builtins.property": fields("property", "fget", "fset", "fdel"),
        "builtins.staticmethod": fields("staticmethod", "__func__"),
        "builtins.classmethod": fields("classmethod", "__func__"),
        "builtins.bytearray": lambda value: streamed("bytearray", [value]),
        "builtins.memoryview": lambda view: streamed(
            f"{view.format}{view.shape}", [view if view.c_contiguous else bytes(view)]
        ),
        "builtins.mappingproxy": lambda value: made_of("mappingproxy", dict(value)),
        "builtins.dict_keys": lambda value: made_of("keys", list(value)),
        "builtins.dict_values": lambda value: made_of("values", list(value)),
        "builtins.dict_items": lambda value: made_of("items", list(value)),
        "builtins.code": fields("code", "co_code", "co_consts", "co_names", "co_varnames"),
        "array.array": lambda value: streamed(f"array {value.typecode}", [value]),
        "mmap.mmap": lambda value: streamed("mmap", [value]),
        "collections.OrderedDict": lambda value: made_of("ordered", dict(value.items()))._replace(kind=Kind.PLAIN),
        "collections.defaultdict": lambda value: made_of("defaultdict", value.default_factory, dict(value)),
        "_contextvars.ContextVar": lambda variable: made_of("context", variable.get(None)),
        "dataclasses.Field": fields(
            "field", "name", "default", "default_factory", "init", "repr", "compare", "metadata"
        ),
        "functools.partial": lambda value: made_of("partial", value.func, args=value.args, keywords=value.keywords),
        "functools.cached_property": fields("cached_property", "func"),
        "functools.singledispatchmethod": fields("singledispatchmethod", "dispatcher"),
        "_thread._local": lambda local: made_of("local", type(local), **local.__dict__)._replace(kind=Kind.USER),
        "itertools.count": lambda value: Breakdown(repr(value)),
        "pathlib.PurePath": lambda path: made_of("path", str(path)),
        "queue.Queue": lambda value: made_of("queue", list(value.queue)),
        "re.Pattern": fields("pattern", "pattern", "flags"),
        "_struct.Struct": fields("struct", "format"),
        "random.SystemRandom": lambda value: made_of("random", type(value)),
        "weakref.ReferenceType": lambda reference: made_of("weak", reference()),
        "weakref.ProxyType": lambda proxy: made_of("weak", proxy.__repr__.__self__),
        "functools.KeyWrapper": lambda key: made_of("key", *filter(callable, gc.get_referents(key))),
        "weakref.WeakKeyDictionary": lambda value: made_of("weak", dict(value)),
        "weakref.WeakValueDictionary": lambda value: made_of("weak", dict(value)),
        "zipfile.ZipFile": lambda file: made_of("zip", [(it.filename, it.file_size, it.CRC) for it in file.infolist()]),
    }
)


def global_generator(value: Any) -> str:
    """The `module:name` of `value` if it is the generator behind `random` or `numpy.random`, and else ""."""
    places = {"random": "_inst", "numpy.random.mtrand": "_rand"}
    return "".join(f"{at}:{name}" for at, name in places.items() if value is getattr(sys.modules.get(at), name, places))


@adapts("builtins.method", "builtins.builtin_function_or_method")
def _method(method: Any) -> Breakdown:
    owner = method.__self__
    if owner is None or isinstance(owner, type(sys)):
        return made_of("builtin", method.__qualname__, sys.modules.get(method.__module__ or ""))
    return made_of("method", getattr(method, "__func__", method.__name__), owner)


@adapts("functools._lru_cache_wrapper")
def _cache(cache: Any) -> Breakdown:
    """Hash a `functools` cache by its function and options. The size of a bounded cache does not count."""
    parameters = cache.cache_parameters()
    size = None if parameters["maxsize"] is None else _DEFAULT_CACHE_SIZE
    return made_of("cache", cache.__wrapped__, parameters | {"maxsize": size})


@adapts("_hashlib.HASH", "_hashlib.HMAC", "_blake2.blake2b", "_blake2.blake2s")
def _hash(hasher: Any) -> Breakdown:
    return Breakdown(f"{hasher.name} {hasher.hexdigest()}")


@adapts("enum.Enum")
def _member(member: Any) -> Breakdown:
    added = {name: value for name, value in vars(member).items() if not name[0] == name[-1] == "_"}
    broken = made_of("member", type(member), member._name_, member._value_, **added)._replace(kind=Kind.PLAIN)
    return broken._replace(head="orphan") if is_orphan(member) else broken


def is_orphan(member: Any) -> bool:
    """Whether an enum member is no longer the one that its class has under that name, as after autoreload."""
    table = type(member)._member_map_
    return table[member._name_] is not member if member._name_ in table else _was_listed(member)


def _was_listed(member: Any) -> bool:
    """Whether an enum member must once have been in its class. Combined flags and those from `_missing_` never are."""
    return not isinstance(member, Flag) and "_missing_" not in vars(type(member))


@adapts("_io._IOBase")
def _file(file: Any) -> Breakdown:
    if hasattr(file, "getvalue") and file not in (sys.stdout, sys.stderr):
        return made_of("buffer", file.getvalue(), file.tell())
    if file.closed or file in (sys.stdout, sys.stderr):
        return INERT
    if not file.readable():
        return INERT._replace(head="sink")
    raise TypeError("it is a file open for reading")
