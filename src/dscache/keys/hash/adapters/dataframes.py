"""Adapters for the tables of pandas, polars, pyarrow and datasets. They count by values, however those are chunked."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from dscache.keys.hash.adapters.base import BLOCK_BYTES, adapts, fields, made_of, normalizes, register
from dscache.keys.hash.breakdown import Breakdown, streamed
from dscache.observe.reads import content

register(
    {
        "pandas.Series": lambda series: made_of(
            "series", series.name, series.index, _pandas_values(series), series.attrs
        ),
        "polars.DataFrame": lambda frame: made_of("polars", frame.to_arrow()),
        "polars.Series": lambda series: made_of("polars", series.name, series.to_arrow()),
    }
)


@adapts("pandas.DataFrame")
def _frame(frame: Any) -> Breakdown:
    return made_of(
        "frame", frame.columns, frame.index, frame.attrs, *(_pandas_values(column) for _, column in frame.items())
    )


@adapts("pandas.Index")
def _index(index: Any) -> Breakdown:
    values = index._range if type(index).__name__ == "RangeIndex" else _pandas_values(index)
    return made_of("index", list(index.names), values, str(getattr(index, "freq", None)))


def _pandas_values(column: Any) -> Any:
    if isinstance(column.dtype, sys.modules["numpy"].dtype):
        return column.to_numpy()
    return str(column.dtype), getattr(column.array, "_pa_array", column.array)


@adapts("polars.LazyFrame")
def _query(query: Any) -> Breakdown:
    if "SCAN [" in query.explain(optimized=False):
        raise TypeError("it reads files unseen, so collect it first, or scan them inside the function")
    return made_of("query", type(query), query.__getstate__())


register(
    {
        "pyarrow.Buffer": lambda buffer: streamed("buffer", [buffer]),
        "datasets.Table": fields("table", "table"),
        "datasets.Features": lambda features: made_of("features", dict(features)),
    }
)


@adapts("pyarrow.Schema")
def _schema(schema: Any) -> Breakdown:
    described = [str(field) for field in schema]
    if metadata := [found for field in schema for found in _field_metadata(field)]:
        return made_of("schema", described, schema.metadata, metadata)
    return made_of("schema", described, schema.metadata)


def _field_metadata(field: Any, *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if field.metadata:
        yield (*path, field.name), field.metadata
    for index in range(field.type.num_fields):
        yield from _field_metadata(field.type.field(index), *path, field.name)


@adapts("pyarrow.Table", "pyarrow.RecordBatch")
def _table(table: Any) -> Breakdown:
    return made_of("table", table.schema, *table.columns)


@adapts("pyarrow.Array", "pyarrow.ChunkedArray")
def _arrow(array: Any) -> Breakdown:
    pyarrow = sys.modules["pyarrow"]
    whole = array if hasattr(array, "chunks") else pyarrow.chunked_array([array])
    return streamed(f"arrow {array.type} {len(array)}", _arrow_blocks(pyarrow, whole))


def _arrow_blocks(pyarrow: Any, array: Any) -> Iterator[Any]:
    """Yield an array's bytes in slices of a fixed size, copied so that offsets and chunk boundaries do not show."""
    rows = 1 << 16
    while rows > 1 and rows * array.nbytes > 4 * BLOCK_BYTES * len(array):
        rows >>= 4
    for start in range(0, len(array), rows):
        block = pyarrow.concat_arrays(array.slice(start, rows).chunks)
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, pyarrow.schema([("", block.type)])) as writer:
            writer.write_batch(pyarrow.record_batch([block], [""]))
        yield stream.getvalue()


@normalizes("datasets.IterableDataset")
def _hf_stream(stream: Any, _: dict[str, Any]) -> dict[str, Any]:
    """Count a stream without its position, since every pass starts anew."""
    from dscache.tables import hf

    return hf.before_any_pass(stream)


@adapts("dscache.StreamStep")
def _cached_stream_step(step: Any) -> Breakdown:
    """Count the step of a cached stream by what decides its rows. The stage that holds it has the function."""
    options = step.options
    return made_of("stream step", options.with_split and step.split, options.on_error, options.depends_on)


@adapts("datasets.Dataset")
def _hf_dataset(dataset: Any) -> Breakdown:
    """Hash a `Dataset` by its rows, never by its fingerprint.

    The digest of its file stands for the rows only while that is still the file which was memory-mapped.
    """
    from dscache.tables import hf, mapped  # They import `datasets`, which `import dscache` must not wait for.

    return made_of("dataset", *hf.makings_of(dataset, content, mapped.Maps().identify))


@adapts("pyarrow.FileSystemDataset")
def _files(dataset: Any) -> Breakdown:
    return made_of("files", dataset.__reduce__()[1], dataset._scan_options, *map(content, dataset.files))
