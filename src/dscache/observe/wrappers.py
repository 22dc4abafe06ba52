"""Thin wrappers around the ways of reading that raise no audit event. They stay in place, and idle between steps."""

from __future__ import annotations

import builtins
import functools
import importlib
import os
import pathlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from dscache.code import modules
from dscache.muting import is_muted
from dscache.observe.reads import ALL_VARIABLES, observer

Report = Callable[[str, Any], None]
STARTER = "_dscache_observer"
ORIGINAL = "_dscache_original"
# Module -> callables whose first argument is a path that native code reads. ">" marks one that writes there.
NATIVE = {
    "av": "open",
    "cv2": "imread VideoCapture >imwrite",
    "fasttext": "load_model",
    "h5py": "File.__init__",
    "lxml.etree": "parse",
    "onnxruntime": "InferenceSession.__init__",
    "polars": "read_csv read_ipc read_json read_ndjson read_parquet scan_csv scan_ipc scan_ndjson scan_parquet",
    "pyarrow": "memory_map input_stream OSFile",
    "pyarrow.csv": "read_csv open_csv",
    "pyarrow.dataset": "dataset",
    "pyarrow.feather": "read_table read_feather",
    "pyarrow.ipc": "RecordBatchFileReader.__init__ RecordBatchStreamReader.__init__",
    "pyarrow.json": "read_json open_json",
    "pyarrow.parquet": "ParquetFile.__init__ ParquetDataset.__init__ >ParquetWriter.__init__",
    "rasterio": "open",
    "safetensors": "safe_open",
    "safetensors.numpy": "load_file",
    "safetensors.torch": "load_file",
    "sentencepiece": "SentencePieceProcessor.LoadFromFile",
    "soundfile": "SoundFile.__init__",
    "tokenizers": "Tokenizer.from_file",
    "torchcodec.decoders": "AudioDecoder.__init__ VideoDecoder.__init__",
    "xarray": "open_dataset open_dataarray open_zarr",
}
wanted: set[str] = set()  # Modules that a function about to run imports itself.
_import_taps: dict[Any, Any] = {}
_installed: set[str] = set()
_lock = threading.RLock()
_module_count = [0]


def install(report: Report) -> None:
    if _module_count[0] == len(sys.modules) and not wanted:
        return
    with _lock:
        for name in ("standard", *wanted, *(name for name in NATIVE if name in sys.modules)):
            if name not in _installed:
                _installed.add(name)
                with suppress(ImportError):
                    _tap_library(name, report) if name in NATIVE else _tap_standard(report)
        wanted.clear()
        _module_count[0] = len(sys.modules)


def original(value: Any) -> Any:
    """What a tap stands for. A key must not depend on whether the taps are in place yet."""
    return vars(value).get(ORIGINAL, value) if type(value) in (type(install), _Constructor) else value


def _tap_standard(report: Report) -> None:
    for name in ("stat", "lstat", "access"):
        plain = getattr(os, name)
        tap = _replace(os, name, _before(plain, report, "stat"))
        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            supported.update([tap] if plain in supported else [])
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 binds os.stat early.
        accessor.stat = staticmethod(os.stat)
    for name in ("exists", "isfile", "isdir", "lexists"):  # Windows has these in C.
        if type(plain := getattr(os.path, name)) is type(len):
            _replace(os.path, name, _before(plain, report, "stat"))
    environ: Any = type(os.environ)
    environ.__getitem__ = _before(environ.__getitem__, report, "env", position=1)
    environ.__iter__ = _before(environ.__iter__, lambda *_: report("env", ALL_VARIABLES), "env")
    bootstrap = sys.modules["importlib._bootstrap"]  # Every import_module, however it was imported, comes here.
    vars(bootstrap)["_gcd_import"] = _after_import(bootstrap._gcd_import, report)
    _follow_threads()


def tap_imports(report: Report, is_on: bool) -> None:
    """Only while a function runs, since every import statement in the process passes through this tap."""
    plain = original(builtins.__import__)
    if plain not in _import_taps:
        _import_taps[plain] = _after_import(plain, report)
    builtins.__import__ = _import_taps[plain] if is_on else plain


def _tap_library(module_name: str, report: Report) -> None:
    module = importlib.import_module(module_name)
    for entry in NATIVE[module_name].split():
        holder, _, name = entry.lstrip(">").rpartition(".")
        with suppress(AttributeError, TypeError):  # Another version of the library may lack it, or forbid this.
            owner = getattr(module, holder) if holder else module
            plain = getattr(owner, name)
            is_method = bool(holder) and type(vars(owner).get(name)) is type(install)
            tap = _before(plain, report, "write" if entry.startswith(">") else "read", int(is_method))
            if isinstance(plain, type):
                tap = _Constructor(name, (), {ORIGINAL: plain, "make": staticmethod(tap), "__module__": module_name})
            _replace(owner, name, staticmethod(tap) if holder and not is_method else tap)


class _Constructor(type):
    """Stands for a native class whose constructor reads, and still answers `isinstance` and attribute lookups."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, original(cls))

    def __getattr__(cls, name: str) -> Any:
        return getattr(original(cls), name)


def _replace(owner: Any, name: str, tap: Any) -> Any:
    """Also where the user's modules have imported it with `from`."""
    plain = getattr(owner, name)
    setattr(owner, name, tap)
    if type(tap) is type(install) and isinstance(owner, type(sys)):
        tap.__module__, tap.__qualname__ = owner.__name__, name  # Where pickle will look for it.
    for namespace in (*modules.user_namespaces(), *map(vars, modules.copies)):
        namespace.update({alias: tap for alias, value in list(namespace.items()) if value is plain})
    return tap


def _before(plain: Any, report: Report, what: str, position: int = 0) -> Any:
    @functools.wraps(plain, updated=())
    def tap(*args: Any, **kwargs: Any) -> Any:
        if not is_muted() and kwargs.get("dir_fd") is None:
            mode = kwargs.get("mode", args[position + 1] if len(args) > position + 1 else None)
            writes = what == "read" and isinstance(mode, str) and mode[:1] in ("w", "x")
            report("write" if writes else what, args[position] if len(args) > position else _path_in(kwargs))
        return plain(*args, **kwargs)

    setattr(tap, ORIGINAL, plain)
    return tap


def _path_in(keywords: dict[str, Any]) -> Any:
    return next((value for value in keywords.values() if isinstance(value, str | os.PathLike)), None)


def _after_import(plain: Any, report: Report) -> Any:
    @functools.wraps(plain)
    def tap(name: str, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe()
        caller = (frame.f_back or frame).f_code  # An import statement in a function is in its key already.
        is_call = plain.__name__ == "_gcd_import" or "__import__" in caller.co_names or caller.co_name == "<module>"
        try:
            module = plain(name, *args, **kwargs)
            name = getattr(module, "__name__", name) if plain.__name__ == "_gcd_import" else name
            return module
        finally:
            if is_call and caller.co_name != "find_class":
                report("module", name)

    setattr(tap, ORIGINAL, plain)
    return tap


def _follow_threads() -> None:
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def started(thread: threading.Thread) -> None:
        if current := observer.get() or getattr(threading.current_thread(), STARTER, None):
            setattr(thread, STARTER, current)
        start(thread)

    @functools.wraps(submit)
    def submitted(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = observer.get() or getattr(threading.current_thread(), STARTER, None)
        return submit(pool, *([_run_observed, current] if current else []), function, *args, **kwargs)

    threading.Thread.start, ThreadPoolExecutor.submit = started, submitted  # type: ignore[method-assign,assignment]


def _run_observed(current: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = observer.set(current)
    try:
        return function(*args, **kwargs)
    finally:
        observer.reset(token)
