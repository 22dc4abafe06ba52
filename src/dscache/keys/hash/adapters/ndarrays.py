"""Adapters for the arrays of numpy, xarray and dask, and for PIL's images.

They count by values and types, not by their layout in memory. A lazy array is never computed.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dscache.keys.hash.adapters.base import BLOCK_BYTES, INERT, adapts, fields, made_of, register
from dscache.keys.hash.breakdown import Breakdown, Kind, streamed
from dscache.observe.reads import content

register(
    {
        "numpy.NpzFile": fields("npz", "zip"),
    }
)


@adapts("numpy.ndarray")
def _array(array: Any) -> Breakdown:
    numpy = sys.modules["numpy"]
    content = _values(numpy.asarray(array), numpy)
    if type(array) in (numpy.ndarray, numpy.memmap):
        return content
    mask = getattr(array, "_mask", None)
    if mask is None or _has_default_fill(array, numpy):
        return made_of("subclass", type(array), content, mask=mask)
    return made_of("subclass", type(array), content, mask=mask, fill_value=array._fill_value)


def _values(array: Any, numpy: Any) -> Breakdown:
    try:
        head = f"ndarray {array.dtype.descr} {array.shape}"
    except ValueError:  # Its fields lie out of order, or overlap.
        return made_of(f"fields {array.dtype.names}", *(array[name] for name in array.dtype.names))
    if array.dtype.hasobject:
        return made_of(head, array.ravel().tolist())
    return streamed(head, (block.reshape(-1).view("u1") for block in in_blocks(array, numpy.ascontiguousarray)))


def _has_default_fill(array: Any, numpy: Any) -> bool:
    fill = getattr(array, "_fill_value", None)  # None until it is set or first used.
    return fill is None or bool(fill == numpy.ma.masked_all((), array.dtype).fill_value)


def in_blocks(array: Any, contiguous: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield an array or tensor in row order, a few MB at a time, so that a strided one is never copied whole."""
    if array.nbytes <= BLOCK_BYTES or not array.shape:
        yield from [contiguous(array)] if array.nbytes else []
    elif rows := BLOCK_BYTES * len(array) // array.nbytes:
        yield from (contiguous(array[start : start + rows]) for start in range(0, len(array), rows))
    else:
        for index in range(len(array)):
            yield from in_blocks(array[index, ...], contiguous)


@adapts("numpy.ufunc")
def _ufunc(ufunc: Any) -> Breakdown:
    return made_of("ufunc", ufunc.__name__, *filter(callable, gc.get_referents(ufunc)))


register(
    {
        "xarray.DataArray": lambda array: made_of("array", array.name, array.variable, dict(array.coords.variables)),
        "xarray.Dataset": lambda data: made_of("dataset", dict(data.variables), set(data.coords), data.attrs),
        "xarray.CachingFileManager": lambda files: made_of("file", content(str(files._args[0])), files._kwargs),
        "xarray.SerializableLock": lambda _: INERT,
        "xarray.CombinedLock": lambda _: INERT,
    }
)


@adapts("xarray.Variable")
def _variable(variable: Any) -> Breakdown:
    """Hash an xarray variable. One that is still on disk counts by its file, also after it is read into memory."""
    data, kind = variable._data, Kind.FIRM
    if type(data).__name__ == "MemoryCachedArray":
        data, kind = Breakdown("cached", [("", data.array)], Kind.PLAIN, unordered=True), Kind.LIBRARY
    elif type(data).__name__ == "PandasIndexingAdapter":
        data = data.array
    return made_of("variable", variable.dims, data, variable.attrs)._replace(kind=kind)


@adapts("dask.Array", "dask.Bag", "dask.Delayed", "dask.FrameBase")
def _lazy(collection: Any) -> Breakdown:
    """Hash a dask collection by its task graph. Dask's own token misses edits to the user's functions and to files."""
    graph = dict(collection.__dask_graph__())
    return Breakdown("dask", [("", collection.__dask_keys__()), ("", [graph[key] for key in sorted(graph, key=str)])])


@adapts("PIL.Image")
def _image(image: Any) -> Breakdown:
    image.load()
    strips = (image.crop((0, top, image.width, min(top + 256, image.height))) for top in range(0, image.height, 256))
    pixels = streamed(f"image {image.mode} {image.size}", (strip.tobytes() for strip in strips))
    if not getattr(image, "is_animated", False) or (file := _open_file(image)) is None:
        return made_of("image", pixels, image.getpalette(), image.info)
    pages = streamed("pages", _whole(file))
    return made_of("image", pixels, image.getpalette(), image.info, pages)


def _open_file(image: Any) -> Any:
    """The open file from which an image's other pages or frames can be read, or None."""
    with suppress(ValueError, AttributeError):  # A closed image holds an object that raises.
        return None if image._fp.closed else image._fp
    return None


def _whole(file: Any) -> Iterator[bytes]:
    position = file.tell()
    file.seek(0)
    try:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")
    finally:
        file.seek(position)
