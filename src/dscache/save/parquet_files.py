"""Writes a shard's record batches as a Parquet file, and reads the same batches back."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import pyarrow as pa
from datasets import LargeList, List

from dscache.errors import BadValue
from dscache.save.format import Features, Shard
from dscache.tables import arrays, hf, media, widen

GROUP_BYTES = 4 << 20  # A row group ends with the record batch that takes it past this size.
MEDIA_GROUP_ROWS = 100  # The most rows in a row group with media, which is the page that the Hub's viewer shows.


class ParquetWriter:
    """Collects record batches into row groups.

    A batch may have one row or none. That must not become a row group, since `datasets` reads a whole file in steps
    as long as its first group.
    """

    def __init__(self, file: Any, features: Features) -> None:
        import pyarrow.parquet as pq

        self._features, self._stored = features, features if _keeps_null_vectors() else _without_lengths(features)
        self._schema = schema = hf.schema_of(self._stored)
        leaves = [leaf for field in schema for leaf in _leaves(field)]
        self._most_rows = MEDIA_GROUP_ROWS if media.holds(features) else None
        packed = [leaf for leaf in leaves if not (self._most_rows and leaf.endswith(".bytes"))]  # Media are already.
        self._writer = pq.ParquetWriter(
            file,
            schema,
            compression={leaf: "snappy" if leaf in packed else "none" for leaf in leaves},
            use_dictionary=packed,
            write_statistics=packed,
            write_page_index=True,
        )
        self._waiting: list[pa.RecordBatch] = []
        self._bytes = 0

    def write_batch(self, batch: pa.RecordBatch) -> None:
        if len(batch):
            columns = [widen.convert(batch[name], own, self._stored[name]) for name, own in self._features.items()]
            batch = pa.record_batch(columns, schema=self._schema)
            self._waiting.append(batch)
            self._bytes += batch.nbytes
        if self._bytes >= GROUP_BYTES:
            self._write_waiting()

    def close(self) -> None:
        self._write_waiting()
        self._writer.close()

    def discard(self) -> None:
        """Give up an unfinished file. Otherwise Arrow would try to finish it whenever this writer is collected."""
        with suppress(Exception):
            self._writer.close()
        self._writer.is_open = False

    def _write_waiting(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        if waiting:
            self._writer.write_table(pa.Table.from_batches(waiting), row_group_size=self._most_rows)


@cache
def _keeps_null_vectors() -> bool:
    """Whether this pyarrow can write and read a list of fixed length that is None."""
    import pyarrow.parquet as pq

    table = pa.table({"vector": pa.array([[1], None, [1]], pa.list_(pa.int8(), 1))})
    with suppress(pa.ArrowException):
        pq.write_table(table, file := io.BytesIO())
        return bool(pq.ParquetFile(file).read(use_threads=False).equals(table))
    return False


def _without_lengths(feature: Any) -> Any:
    """A feature whose lists may have any length. `load_dataset` gives them theirs back, from the dataset's card."""
    if isinstance(feature, dict):
        return {name: _without_lengths(child) for name, child in feature.items()}
    if isinstance(feature, List):
        return List(_without_lengths(feature.feature))
    return replace(feature, feature=_without_lengths(feature.feature)) if isinstance(feature, LargeList) else feature


def _leaves(field: pa.Field) -> list[str]:
    """The paths of the Parquet columns that hold an Arrow column. Raises if Parquet cannot hold its type."""
    import pyarrow.parquet as pq

    try:
        pq.ParquetWriter(empty := io.BytesIO(), pa.schema([field])).close()
    except pa.ArrowException as error:
        raise BadValue(
            f'Parquet cannot hold the column {field.name!r}: {error}. Remove or cast it, or use format="arrow".'
        ) from None
    return [column.path for column in pq.ParquetFile(empty).schema]


def read_batches(file: Any, shard: Shard) -> Iterator[pa.RecordBatch]:
    """The record batches that were written to a shard, one for each of its spans. One row group is read at a time."""
    import pyarrow.parquet as pq

    assert shard.content
    schema, reader = hf.schema_of(shard.loaded_features), pq.ParquetFile(file)
    groups = (reader.read_row_group(number, use_threads=False).cast(schema) for number in range(reader.num_row_groups))
    unread = schema.empty_table()
    for span in shard.content.spans:
        rows = span.rows - len(span.skipped)
        while len(unread) < rows:
            unread = pa.concat_tables([unread, next(groups)]) if len(unread) else next(groups)
        taken, unread = unread.slice(0, rows) if rows else schema.empty_table(), unread.slice(rows)
        batch = pa.record_batch([arrays.join(column.chunks) for column in taken.columns], schema=schema)
        yield pa.ipc.read_record_batch(batch.serialize(), schema)  # Drops unused null masks, which count as bytes.
