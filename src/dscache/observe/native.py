"""Wraps the readers of libraries that open files in native code, where Python's audit events do not reach.

The known readers are listed. Other functions are wrapped if their name or their cache suggests that they read.
"""

from __future__ import annotations

import glob
import importlib.machinery
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import filter as matching
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any
from urllib.request import url2pathname

from dscache.code import origin
from dscache.code.bytecode import references
from dscache.observe import settings, wrappers
from dscache.observe.callers import Callers
from dscache.observe.events import before
from dscache.observe.recorder import Recorder

# By module: the functions, classes and methods that are given a path. ">" marks one that writes there.
READERS = {
    "av": "open",
    "cv2": (
        "imread* imcount VideoCapture VideoCapture.open CascadeClassifier CascadeClassifier.load >imwrite* >VideoWriter"
    ),
    "cv2.dnn": "readNet*",
    "decord": "VideoReader AudioReader",
    "duckdb": "read_* from_csv_auto from_parquet DuckDBPyConnection.read_* DuckDBPyConnection.from_parquet",
    "faiss": ">write_index",
    "fasttext": "load_model",
    "h5py": "File",
    "lightgbm": "Booster",
    "lxml.etree": "parse iterparse",
    "netCDF4": "Dataset",
    "nltk.data": "load",
    "onnxruntime": "InferenceSession",
    "PIL.ImageFont": "FreeTypeFont",
    "polars": "read_* scan_* >DataFrame.write_* >LazyFrame.sink_*",
    "pyarrow": "memory_map input_stream OSFile CompressedInputStream >output_stream",
    "pyarrow.csv": "read_csv open_csv >write_csv",
    "pyarrow.dataset": (
        "dataset parquet_dataset FileSystemDataset.from_paths FileFormat.inspect FileFormat.make_fragment"
    ),
    "pyarrow.feather": "read_table read_feather >write_feather",
    "pyarrow.fs": "FileSystem.open_input_file FileSystem.open_input_stream >FileSystem.open_output_stream",
    "pyarrow.ipc": "RecordBatchFileReader RecordBatchStreamReader >RecordBatchFileWriter >RecordBatchStreamWriter",
    "pyarrow.json": "read_json open_json",
    "pyarrow.orc": "ORCFile >ORCWriter",
    "pyarrow.parquet": "ParquetFile ParquetDataset >ParquetWriter",
    "pymupdf": "Document",
    "rasterio": "open",
    "safetensors": "safe_open",
    **{f"safetensors.{framework}": "load_file >save_file" for framework in ("flax", "numpy", "tensorflow", "torch")},
    "sentencepiece": "SentencePieceProcessor.LoadFromFile",
    "soundfile": "SoundFile",
    "tokenizers": "Tokenizer.from_file Tokenizer.train",
    "tokenizers.models": "BPE BPE.*_file WordLevel WordLevel.*_file WordPiece WordPiece.*_file",
    "torch": ">save",
    "torchaudio": "load info >save",
    "torchcodec.decoders": "AudioDecoder VideoDecoder",
    "torchcodec.encoders": ">AudioEncoder.to_file >VideoEncoder.to_file",
    "torchvision.io": "read_file read_image decode_image >write_*",
    "xarray": "open_dataset open_dataarray open_zarr",
    "xgboost": "Booster Booster.load_model",
}
_READING_NAME = re.compile(r"(?i:^|_|im)(read|load|open|from_file)(?![a-z])")
_PATH_PARAMETER = re.compile(r"path|file|fname|source|src|uri|url|where|sink|dest|model|vocab|font|^name$")
_OPEN_IN_PYTHON = {"datasets", "numpy", "pandas", "PIL", "scipy", "torch", "yaml"}  # So they need no wrapper.
_CACHED = type(cache(int))
_WRITING_MODE = re.compile(r"[wx][b+-]{0,2}")
_LOOKS_LIKE_A_PATH = re.compile(r"\S*[./\\]\S*|.{1,1000}\.\w{1,10}")


def note_path(recorder: Recorder, text: str) -> None:
    """Record a path as a reader would understand it: as it stands, or else as a URL, with `~`, or as a glob pattern."""
    if text.startswith("file:") and not os.path.lexists(text):
        literal = re.sub("^file:(//(localhost)?)?", "", text)  # Not every reader decodes percent escapes.
        text = literal if os.path.lexists(literal) else url2pathname(literal)
    if text.startswith("~") and not os.path.lexists(text):
        settings.note_variable(recorder, "USERPROFILE" if os.name == "nt" else "HOME")
        text = os.path.expanduser(text)
    if os.path.lexists(text):
        recorder.read("file", text)
    elif "://" not in text and _LOOKS_LIKE_A_PATH.fullmatch(text):
        recorder.read("glob" if glob.escape(text) != text else "file", text)


def _paths_given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The paths in a reader's first argument that has any. That may be the second, after `self` or a table."""
    named = (value for name, value in kwargs.items() if _PATH_PARAMETER.search(name))
    for value in (*args[:2], *named):
        items = value if isinstance(value, list | tuple) else [value]
        if paths := [os.fsdecode(item) for item in items if isinstance(item, str | os.PathLike)]:
            return paths
    return []


def _reading(recorder: Recorder, callers: Callers, /, *args: Any, **kwargs: Any) -> None:
    texts = [value for value in (*args, *kwargs.values()) if isinstance(value, str)]
    paths = _paths_given(args, kwargs)
    if any(_WRITING_MODE.fullmatch(text) for text in texts if text not in paths):
        _writing(recorder, callers, *args, **kwargs)
    elif not callers.are_bystanders:
        for path in _on_disk(paths, (*args, *kwargs.values())):
            note_path(recorder, path)
        _guessing(recorder, callers, *(text for text in texts if text not in paths))  # Such as a tokenizer's merges.


def _writing(recorder: Recorder, _: Callers, /, *args: Any, **kwargs: Any) -> None:
    for path in _on_disk(_paths_given(args, kwargs), (*args, *kwargs.values())):
        recorder.made(path)


def _guessing(recorder: Recorder, _: Callers, /, *args: Any, **kwargs: Any) -> None:
    """Record each argument that is the path of a file, in case the function reads it."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(os.fsdecode(value))):
            recorder.guess(path)


def _on_disk(paths: list[str], arguments: Iterable[Any]) -> list[str]:
    """The local paths that a reader means. With a pyarrow file system they may lie below its base, or be remote."""
    base = getattr(sys.modules.get("pyarrow.fs"), "FileSystem", ())
    system = next((argument for argument in arguments if isinstance(argument, base)), None)
    while system is not None and system.type_name == "subtree":
        paths, system = [system.base_path + path for path in paths], system.base_fs
    return paths if system is None or system.type_name == "local" else []


def _info_asked(recorder: Recorder, _: Callers, system: Any, paths_or_selector: Any) -> None:
    if folder := getattr(paths_or_selector, "base_dir", None):
        for path in _on_disk([folder], [system]):
            recorder.read("file", path)
    for path in _on_disk(_paths_given((paths_or_selector,), {}), [system]):
        recorder.read("size" if os.path.isfile(path) else "exists", path)


def _wrap_readers(name: str, module: ModuleType) -> None:
    own_names = dir(module)  # Asking for another name might make a lazy module import or warn.
    for entry in READERS[name].split():
        holder, dot, pattern = entry.lstrip(">").rpartition(".")
        if "*" in pattern:
            members = matching(dir(getattr(module, holder, None)) if holder else own_names, pattern)
        else:
            members = [pattern] if holder or pattern in own_names else []
        for member in members:
            wrappers.wrap(module, holder + dot + member, before(_writing if entry.startswith(">") else _reading))
    if name == "pyarrow.fs":
        wrappers.wrap(module, "FileSystem.get_file_info", before(_info_asked))


def suspects(near_function: Iterable[Any]) -> list[tuple[str, Callable[[ModuleType], None]]]:
    """List wrappers, by module, for the unlisted library functions that the user's code may read files with."""
    named: set[tuple[str, str]] = set()
    for found in near_function:
        if type(found) is FunctionType and origin.is_user_function(found):
            named.update(_library_attributes(found))
        elif type(found) is _CACHED or "function" in type(found).__name__:  # Each compiler has a type of its own.
            module, name = str(getattr(found, "__module__", "")), str(getattr(found, "__name__", ""))
            _import_public_module(module)
            if type(found) is _CACHED or _READING_NAME.search(name):
                named.add((module, name))
    return [(module, partial(_wrap_suspect, name)) for module, name in sorted(named)]


def _import_public_module(private: str) -> None:
    """Import the module that a reader is listed under, such as `pyarrow.csv` for `pyarrow._csv`.

    A worker that unpickles a reader imports only the private module.
    """
    if (public := private.replace("._", ".")) in READERS and public not in sys.modules:
        with suppress(ImportError):
            importlib.import_module(public)


def _library_attributes(function: FunctionType) -> Iterator[tuple[str, str]]:
    for chain in references(function.__code__).chains:
        root = function.__globals__.get(chain.root) if chain.scope == "global" else None
        module = chain.root if chain.scope == "import" else root.__name__ if type(root) is ModuleType else ""
        for step in chain.steps if module else ():
            value = origin.variables_of(module).get(step.key)
            if type(value) is _CACHED or _READING_NAME.search(str(step.key)):
                yield module, step.key
            module += f".{step.key}"


def _wrap_suspect(name: str, module: ModuleType) -> None:
    """Wrap an unlisted function that takes a path, if it could read unseen: it is native, or has a cache."""
    package, function = module.__name__.partition(".")[0], vars(module).get(name)
    if origin.is_standard(package) or origin.is_user_module(module) or wrappers.original(function) is not function:
        return
    is_native = callable(function) and package not in _OPEN_IN_PYTHON and _is_compiled(package)
    if (is_native or type(function) is _CACHED) and _takes_a_path(function):
        wrappers.wrap(module, name, before(_guessing))


def _takes_a_path(function: Any) -> bool:
    try:
        first = next(iter(inspect.signature(function).parameters), "")
    except (TypeError, ValueError):  # Native functions seldom tell.
        return True
    return first == "args" or bool(_PATH_PARAMETER.search(first))


def _is_compiled(package: str) -> bool:
    inside = (module for name, module in list(sys.modules.items()) if name.lstrip("_").startswith(package))
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in inside)
    return any(file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for file in files)


WRAPPERS: dict[str, Callable[[ModuleType], None]] = {name: partial(_wrap_readers, name) for name in READERS}
