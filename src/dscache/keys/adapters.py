"""Objects that pickle describes badly, slowly or not at all. Each is found by name, so nothing heavy is imported."""

from __future__ import annotations

import gc
import io
import json
import sys
import zipfile
from array import array as packed
from collections.abc import Callable, Iterator
from typing import Any

from dscache.keys.shapes import Kind, Shape, attributes, streamed

Adapter = Callable[[Any], Shape]
INERT = Shape("inert")
_BLOCK = 1 << 22
_adapters: dict[str, Adapter] = {}
# These do not decide what a function returns.
_INERT = """_thread.lock _thread.RLock threading.Condition threading.Semaphore threading.Event
    threading.Barrier threading.Thread asyncio.Lock asyncio.Semaphore asyncio.Condition asyncio.Event
    asyncio.AbstractEventLoop multiprocessing.SemLock multiprocessing.Pool concurrent.Executor logging.Logger
    logging.LoggerAdapter logging.Handler loguru.Logger ssl.SSLContext os._Environ tqdm.tqdm rich.Console rich.Progress
    filelock.BaseFileLock ipykernel.OutStream IPython.InteractiveShell IPython.ExitAutocall urllib3.PoolManager
    httpcore.ConnectionPool httpcore.AsyncConnectionPool httpcore2.ConnectionPool httpcore2.AsyncConnectionPool
    http.CookieJar weakref.finalize _abc._abc_data _json.Scanner ipywidgets.IntProgress ipywidgets.FloatProgress
    ipywidgets.Output"""


def settings_of(library: str) -> str:
    """Settings of the whole process that change what a library computes, where they are not the default."""
    module = sys.modules.get(library)
    if library == "decimal" and module:
        found = f"precision {module.getcontext().prec} {module.getcontext().rounding}"
    else:
        found = str(module.get_default_dtype()) if library == "torch" and module else ""
    return "" if found in ("precision 28 ROUND_HALF_EVEN", "torch.float32") else found


def find(cls: type) -> Adapter | None:
    """Names are the top package and the class, since libraries move classes between their private modules."""
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((_adapters[name] for name in names if name in _adapters), None)


def _adapts(*names: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        _adapters.update(dict.fromkeys(names, adapter))
        return adapter

    return register


def _of(head: str, /, *parts: Any, **named: Any) -> Shape:
    return Shape(head, [*(("", part) for part in parts), *((f".{name}", part) for name, part in named.items())])


def _fields(head: str, *names: str) -> Adapter:
    return lambda value: _of(head, **{name: getattr(value, name, None) for name in names})


def _without(value: Any, *names: str, **replaced: Any) -> Shape:
    state = {name: part for name, part in sorted((attributes(value) | replaced).items()) if name not in names}
    return Shape("instance", [("", type(value)), *((f".{name}", part) for name, part in state.items())], Kind.LIBRARY)


_adapts(*_INERT.split())(lambda _: INERT)
_adapters |= {
    "builtins.property": _fields("property", "fget", "fset", "fdel"),
    "builtins.staticmethod": _fields("staticmethod", "__func__"),
    "builtins.classmethod": _fields("classmethod", "__func__"),
    "builtins.bytearray": lambda value: streamed("bytearray", [value]),
    "builtins.memoryview": lambda view: streamed(
        f"{view.format}{view.shape}", [view if view.c_contiguous else bytes(view)]
    ),
    "builtins.mappingproxy": lambda value: _of("mappingproxy", dict(value)),
    "builtins.dict_keys": lambda value: _of("keys", list(value)),
    "builtins.dict_values": lambda value: _of("values", list(value)),
    "builtins.dict_items": lambda value: _of("items", list(value)),
    "builtins.code": _fields("code", "co_code", "co_consts", "co_names", "co_varnames"),
    "array.array": lambda value: streamed(f"array {value.typecode}", [value]),
    "mmap.mmap": lambda value: streamed("mmap", [value]),
    "collections.OrderedDict": lambda value: _of("ordered", dict(value.items()))._replace(kind=Kind.PLAIN),
    "collections.defaultdict": lambda value: _of("defaultdict", value.default_factory, dict(value)),
    "_contextvars.ContextVar": lambda variable: _of("context", variable.get(None)),
    "dataclasses.Field": _fields("field", "name", "default", "default_factory", "init", "repr", "compare", "metadata"),
    "functools.partial": lambda value: _of("partial", value.func, args=value.args, keywords=value.keywords),
    "functools.cached_property": _fields("cached_property", "func"),
    "functools._lru_cache_wrapper": lambda value: _of("cache", value.__wrapped__, value.cache_parameters()),
    "functools.singledispatchmethod": _fields("singledispatchmethod", "dispatcher"),
    "_thread._local": lambda local: _of("local", type(local), **local.__dict__)._replace(kind=Kind.USER),
    "itertools.count": lambda value: Shape(repr(value)),
    "pathlib.PurePath": lambda path: _of("path", str(path)),
    "queue.Queue": lambda value: _of("queue", list(value.queue)),
    "re.Pattern": _fields("pattern", "pattern", "flags"),
    "_regex.Pattern": lambda it: _of("pattern", sys.modules["regex"], it.pattern, it.flags, it.named_lists),
    "_struct.Struct": _fields("struct", "format"),
    "random.SystemRandom": lambda value: _of("random", type(value)),
    "weakref.ReferenceType": lambda reference: _of("weak", reference()),
    "weakref.ProxyType": lambda proxy: _of("weak", proxy.__repr__.__self__),
    "functools.KeyWrapper": lambda key: _of("key", *filter(callable, gc.get_referents(key))),
    "weakref.WeakKeyDictionary": lambda value: _of("weak", dict(value)),
    "weakref.WeakValueDictionary": lambda value: _of("weak", dict(value)),
    "zipfile.ZipFile": lambda file: _of("zip", [(it.filename, it.file_size, it.CRC) for it in file.infolist()]),
    "numpy.NpzFile": _fields("npz", "zip"),
    "pydantic.TypeAdapter": _fields("adapter", "_type", "_config"),  # Its schema has addresses in it.
    "pyarrow.Buffer": lambda buffer: streamed("buffer", [buffer]),
    "pyarrow.Schema": lambda schema: _of("schema", [str(field) for field in schema], schema.metadata),
    "datasets.Table": _fields("table", "table"),
    "datasets.Features": lambda features: _of("features", dict(features)),
    "torch.Generator": lambda generator: _of("generator", generator.get_state()),
    "torch.device": lambda _: Shape("device"),
    "pandas.Series": lambda series: _of("series", series.name, series.index, _pandas_values(series), series.attrs),
    "polars.DataFrame": lambda frame: _of("polars", frame.to_arrow()),
    "polars.Series": lambda series: _of("polars", series.name, series.to_arrow()),
    "xarray.DataArray": lambda array: _of("array", array.name, array.variable, dict(array.coords.variables)),
    "xarray.Dataset": lambda data: _of("dataset", dict(data.variables), set(data.coords), data.attrs),
    "xarray.CachingFileManager": lambda files: _of("file", _content(files._args[0]), files._kwargs),
    "xarray.SerializableLock": lambda _: INERT,
    "xarray.CombinedLock": lambda _: INERT,
    "jinja2.Environment": lambda environment: _without(environment, "cache"),
    "transformers.Pipeline": lambda pipeline: _without(pipeline, "call_count"),
}


def global_generator(value: Any) -> str:
    """The name of `value`, if it is the generator behind the functions of `random` or `numpy.random`."""
    places = {"random": "_inst", "numpy.random.mtrand": "_rand"}
    return "".join(f"{at}:{name}" for at, name in places.items() if value is getattr(sys.modules.get(at), name, places))


@_adapts("builtins.method", "builtins.builtin_function_or_method")
def _method(method: Any) -> Shape:
    owner = method.__self__
    if owner is None or isinstance(owner, type(sys)):
        return _of("builtin", method.__qualname__, sys.modules.get(method.__module__ or ""))
    return _of("method", getattr(method, "__func__", method.__name__), owner)


@_adapts("_hashlib.HASH", "_hashlib.HMAC", "_blake2.blake2b", "_blake2.blake2s")
def _hash(hasher: Any) -> Shape:
    return Shape(f"{hasher.name} {hasher.hexdigest()}")


@_adapts("enum.Enum")
def _member(member: Any) -> Shape:
    added = {name: value for name, value in vars(member).items() if not name[0] == name[-1] == "_"}
    return _of("member", type(member), member._name_, member._value_, **added)._replace(kind=Kind.PLAIN)


@_adapts("_io._IOBase")
def _file(file: Any) -> Shape:
    if hasattr(file, "getvalue") and file not in (sys.stdout, sys.stderr):
        return _of("buffer", file.getvalue(), file.tell())
    if file.closed or file in (sys.stdout, sys.stderr):
        return INERT
    if not file.readable():
        return INERT._replace(head="sink")
    raise TypeError("it is a file open for reading")


@_adapts("numpy.ndarray")
def _array(array: Any) -> Shape:
    numpy = sys.modules["numpy"]
    head, plain = f"ndarray {array.dtype.descr} {array.shape}", numpy.asarray(array)
    if array.dtype.hasobject:
        content = _of(head, plain.ravel().tolist())
    else:
        content = streamed(head, (block.reshape(-1).view("u1") for block in _blocks(plain, numpy.ascontiguousarray)))
    if type(array) in (numpy.ndarray, numpy.memmap):
        return content
    return _of("subclass", type(array), content, mask=getattr(array, "_mask", None))


def _blocks(array: Any, contiguous: Callable[[Any], Any]) -> Iterator[Any]:
    """An array or tensor in row order, a few MB at a time, so that a strided one is never copied whole."""
    if array.nbytes <= _BLOCK or not array.shape:
        yield from [contiguous(array)] if array.nbytes else []
    elif rows := _BLOCK * len(array) // array.nbytes:
        yield from (contiguous(array[start : start + rows]) for start in range(0, len(array), rows))
    else:
        for index in range(len(array)):
            yield from _blocks(array[index, ...], contiguous)


@_adapts("numpy.ufunc")
def _ufunc(ufunc: Any) -> Shape:
    return _of("ufunc", ufunc.__name__, *filter(callable, gc.get_referents(ufunc)))


@_adapts("torch.Tensor")
def _tensor(tensor: Any) -> Shape:
    torch = sys.modules["torch"]
    head, tensor = f"tensor {tensor.dtype} {tuple(tensor.shape)}", tensor.detach()
    if tensor.is_meta:
        return Shape(f"meta {head}")
    if tensor.is_quantized:
        return _of(head, tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return _of(f"{tensor.layout} {head}", sparse.indices(), sparse.values())
    blocks = _blocks(tensor, lambda block: torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block))
    return streamed(head, (block.reshape(-1).view(torch.uint8).numpy() for block in blocks))


@_adapts("torch.ScriptModule")
def _script(module: Any) -> Shape:
    """By what it saves, without the places in the source that it came from."""
    with zipfile.ZipFile(io.BytesIO(module._c.save_to_buffer())) as archive:
        saved = [name for name in archive.namelist() if not name.endswith(("debug_pkl", "serialization_id"))]
        return streamed(f"script {saved}", map(archive.read, saved))


@_adapts("pandas.DataFrame")
def _frame(frame: Any) -> Shape:
    return _of(
        "frame", frame.columns, frame.index, frame.attrs, *(_pandas_values(column) for _, column in frame.items())
    )


@_adapts("pandas.Index")
def _index(index: Any) -> Shape:
    values = index._range if type(index).__name__ == "RangeIndex" else _pandas_values(index)
    return _of("index", list(index.names), values, str(getattr(index, "freq", None)))


def _pandas_values(column: Any) -> Any:
    if isinstance(column.dtype, sys.modules["numpy"].dtype):
        return column.to_numpy()
    return str(column.dtype), getattr(column.array, "_pa_array", column.array)


@_adapts("pyarrow.Table", "pyarrow.RecordBatch")
def _table(table: Any) -> Shape:
    return _of("table", table.schema, *table.columns)


@_adapts("pyarrow.Array", "pyarrow.ChunkedArray")
def _arrow(array: Any) -> Shape:
    pyarrow = sys.modules["pyarrow"]
    whole = array if hasattr(array, "chunks") else pyarrow.chunked_array([array])
    return streamed(f"arrow {array.type} {len(array)}", _arrow_blocks(pyarrow, whole))


def _arrow_blocks(pyarrow: Any, array: Any) -> Iterator[Any]:
    """Copies of fixed slices, which drops offsets and chunk boundaries."""
    rows = 1 << 16
    while rows > 1 and rows * array.nbytes > 4 * _BLOCK * len(array):
        rows >>= 4
    for start in range(0, len(array), rows):
        block = pyarrow.concat_arrays(array.slice(start, rows).chunks)
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, pyarrow.schema([("", block.type)])) as writer:
            writer.write_batch(pyarrow.record_batch([block], [""]))
        yield stream.getvalue()


@_adapts("datasets.Dataset")
def _dataset(dataset: Any) -> Shape:
    """By content: its own fingerprint can stay the same over different rows."""
    blocks = getattr(dataset.data, "blocks", [[dataset.data]])
    tables = [[(_content(t.path), t.replays) if hasattr(t, "path") else t.table for t in row] for row in blocks]
    return _of("dataset", tables, dataset._indices, dataset.features, dataset.format, dataset._indexes)


def _content(path: Any) -> str:
    from dscache.observe.reads import content

    return content(str(path))


@_adapts("pyarrow.FileSystemDataset")
def _files(dataset: Any) -> Shape:
    return _of("files", dataset.__reduce__()[1], dataset._scan_options, *map(_content, dataset.files))


@_adapts("polars.LazyFrame")
def _query(query: Any) -> Shape:
    if "SCAN [" in query.explain(optimized=False):
        raise TypeError("it reads files unseen, so collect it first, or scan them inside the function")
    return _of("query", type(query), query.__getstate__())


@_adapts("ipywidgets.Widget")
def _widget(widget: Any) -> Shape:
    """By what the browser shows and sets, not by the channel that leads there."""
    names = {*widget.keys, "value", "label", "options"}
    return _of("widget", **{name: getattr(widget, name, None) for name in sorted(names) if name[0] != "_"})


@_adapts("PIL.Image")
def _image(image: Any) -> Shape:
    image.load()
    strips = (image.crop((0, top, image.width, min(top + 256, image.height))) for top in range(0, image.height, 256))
    pixels = streamed(f"image {image.mode} {image.size}", (strip.tobytes() for strip in strips))
    return _of("image", pixels, image.getpalette(), image.info)


@_adapts("xarray.Variable")
def _variable(variable: Any) -> Shape:
    """One that is still on disk counts by its file. Reading it into memory is no change."""
    data, kind = variable._data, Kind.FIRM
    if type(data).__name__ == "MemoryCachedArray":
        data, kind = Shape("cached", [("", data.array)], Kind.PLAIN, unordered=True), Kind.LIBRARY
    elif type(data).__name__ == "PandasIndexingAdapter":
        data = data.array
    return _of("variable", variable.dims, data, variable.attrs)._replace(kind=kind)


@_adapts("dask.Array", "dask.Bag", "dask.Delayed", "dask.FrameBase")
def _lazy(collection: Any) -> Shape:
    """Dask's own token sees neither edits to the user's functions nor to files, so the graph is hashed."""
    graph = dict(collection.__dask_graph__())
    return Shape("dask", [("", collection.__dask_keys__()), ("", [graph[key] for key in sorted(graph, key=str)])])


@_adapts("tokenizers.Tokenizer")
def _tokenizer(tokenizer: Any) -> Shape:
    return _of("tokenizer", _vocabulary(tokenizer), truncation=tokenizer.truncation, padding=tokenizer.padding)


def _vocabulary(tokenizer: Any) -> Shape:
    names = ("model", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    stages = {name: stage.__getstate__() for name in names if (stage := getattr(tokenizer, name)) is not None}
    if type(tokenizer.model).__name__ == "Unigram":  # Its scores lose their last digit on the way to a worker.
        model = json.loads(stages["model"])
        pieces, scores = zip(*model.pop("vocab"))
        stages["model"] = model, pieces, packed("f", scores)
    added = {index: token.__getstate__() for index, token in sorted(tokenizer.get_added_tokens_decoder().items())}
    return _of("vocabulary", added, tokenizer.encode_special_tokens, **stages)


@_adapts("transformers.PreTrainedTokenizerBase")
def _wrapped_tokenizer(tokenizer: Any) -> Shape:
    """Each call sets the backend's truncation and padding afresh, so what the last call left there does not count."""
    backend = attributes(tokenizer).get("_tokenizer")
    volatile = ["deprecation_warnings", "cache", "tokens_trie", "init_kwargs", "files_loaded"]
    if not hasattr(backend, "get_added_tokens_decoder"):
        return _without(tokenizer, *volatile)
    sources = [
        name for name in attributes(tokenizer) if name.endswith("_file") or name.startswith(("_vocab", "_merges"))
    ]
    return _without(tokenizer, *volatile, *sources, _tokenizer=_vocabulary(backend))
