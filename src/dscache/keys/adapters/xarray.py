"""The arrays of xarray and dask, which hashing must not compute."""

from __future__ import annotations

from typing import Any

from dscache.keys.adapters.registry import INERT, adapts, made_of, register
from dscache.keys.breakdown import Breakdown, Kind
from dscache.observe.reads import content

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
    """One that is still on disk counts by its file. Reading it into memory is no change."""
    data, kind = variable._data, Kind.FIRM
    if type(data).__name__ == "MemoryCachedArray":
        data, kind = Breakdown("cached", [("", data.array)], Kind.PLAIN, unordered=True), Kind.LIBRARY
    elif type(data).__name__ == "PandasIndexingAdapter":
        data = data.array
    return made_of("variable", variable.dims, data, variable.attrs)._replace(kind=kind)


@adapts("dask.Array", "dask.Bag", "dask.Delayed", "dask.FrameBase")
def _lazy(collection: Any) -> Breakdown:
    """Dask's own token sees neither edits to the user's functions nor to files, so the graph is hashed."""
    graph = dict(collection.__dask_graph__())
    return Breakdown("dask", [("", collection.__dask_keys__()), ("", [graph[key] for key in sorted(graph, key=str)])])
