"""Tells pickle how to send the objects that cloudpickle would send by name, wrongly, or not at all."""

from __future__ import annotations

import dataclasses
import functools
import gc
import io
import os
import pkgutil
import sys
import threading
import weakref
from types import CellType
from typing import Any

import dill

from dscache.execute.workers import unpack
from dscache.keys.hash import adapters
from dscache.keys.hash.slots import Slot
from dscache.keys.walk.graph import is_importable
from dscache.keys.walk.loaded import IN_GETTERS

_LOCKS = {"lock": threading.Lock, "RLock": threading.RLock}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO)


def reduce(obj: Any) -> Any:
    """How to rebuild an object, in the form of `__reduce__`. None if it needs no special treatment."""
    cls: Any = type(obj)
    if cls is CellType:
        return unpack.make_cell, (), (Slot(obj, "").get(),), None, None, unpack.set_cell
    if cls.__name__ == "_lru_cache_wrapper" and not is_importable(obj):
        return unpack.make_cache, (obj.__wrapped__, obj.cache_parameters(), (id(obj), None) in IN_GETTERS)
    if cls is functools.cached_property:
        return cls, (obj.func,), {"attrname": obj.attrname}
    if obj is dataclasses.MISSING:
        return getattr, (dataclasses, "MISSING")
    if obj is os.environ:
        return getattr, (os, "environ")
    if cls.__module__ == "_thread" and cls.__name__ in _LOCKS:
        return _LOCKS[cls.__name__], ()
    if cls is weakref.ref:
        return _by_dill(obj) if obj() is None else (cls, (obj(),))
    if cls in _FILES:
        return _file(obj)
    if cls is super:
        return cls, (obj.__thisclass__, obj.__self__)
    if cls in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return cls, (dict(obj),)
    if cls is threading.local:
        return cls, (), dict(obj.__dict__), None, None, unpack.set_all
    if cls.__module__ == "multiprocessing.synchronize":  # The worker has no one to share it with.
        return threading.RLock, ()
    if cls.__name__ == "ThreadPoolExecutor":
        return cls, (obj._max_workers,)
    if cls.__name__ == "ufunc" and obj.__name__.endswith("(vectorized)"):
        return sys.modules["numpy"].frompyfunc, (next(filter(callable, gc.get_referents(obj))), obj.nin, obj.nout)
    if "lark.Lark" in adapters.names_of(cls) and hasattr(obj, "source_grammar"):  # Its tables compare by identity.
        return functools.partial(cls, **obj.options.options | {"source_path": obj.source_path}), (obj.source_grammar,)
    if name := adapters.global_generator(obj):
        return pkgutil.resolve_name, (name,)
    return None


def _file(file: Any) -> Any:
    """How to reopen a file on a worker. None if it was opened with "w", since reopening would empty it."""
    if file.closed or (isinstance(file.name, str) and file.mode == "rb"):
        return _by_dill(file)
    if not isinstance(file.name, str) or not file.mode.startswith("a"):
        return None
    path = os.path.abspath(file.name)  # A worker may end without flushing, so it writes at once.
    return (open, (path, "ab", 0)) if "b" in file.mode else (open, (path, "a", 1, file.encoding, file.errors))


def _by_dill(obj: Any) -> Any:
    """Send an object with dill, as `datasets` does. It must hold no user's code, which dill sends by name."""
    return dill.loads, (dill.dumps(obj, fmode=dill.CONTENTS_FMODE),)  # That mode keeps the place in a file.
