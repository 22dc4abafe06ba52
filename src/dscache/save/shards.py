"""Writes rows into shards of the right size, and records the content of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat

import pyarrow as pa

from dscache.errors import BadValue
from dscache.save import parquet_files
from dscache.save.embed import EmbeddedBatch, anchors, span_digest, with_media_digests
from dscache.save.format import PARQUET, Features, Shard, ShardContent, ShardNames, Span, feature_texts
from dscache.save.source_rows import Columns
from dscache.save.target import Target
from dscache.store.streams import HashedFile
from dscache.tables import hf, widen

# A shard under this share of the limit is merged with new rows beside it, or each edit would leave a small file.
SMALL_SHARE = 0.25


def converted(columns: Columns, rows: int, own: Features, wanted: Features) -> Columns:
    """Convert columns from their `own` features to the `wanted` ones.

    Raises `Misfit` with the name of a column that cannot be.
    """
    result = {}
    for name, feature in wanted.items():
        try:
            result[name] = widen.convert(columns[name] if name in own else pa.nulls(rows), own.get(name), feature)
        except widen.Misfit as error:
            raise widen.Misfit(f"The column {name!r} has no one type: {error}") from error
    return result


class ContentBuilder:
    """Builds the `ShardContent` of a shard, one record batch at a time."""

    def __init__(self) -> None:
        self.bytes = 0
        self._spans: list[Span] = []
        self._anchor: int | None = None

    def add(self, embedded: EmbeddedBatch) -> None:
        if not self._spans and embedded.source_rows and 0 not in embedded.skipped:
            self._anchor = int(anchors({name: array[:1] for name, array in embedded.contents.items()}, 1)[0])
        self._spans.append(
            Span(span_digest(embedded.contents), embedded.source_rows, embedded.skipped, embedded.checked)
        )
        self.bytes += embedded.bytes

    def content(self, limit: int | None) -> ShardContent:
        return ShardContent(self._spans, self._anchor, self.bytes, limit)


def from_stored_batch(
    batch: pa.RecordBatch, own: Features, wanted: Features, skipped: list[int], checked: bool
) -> EmbeddedBatch:
    """Turn a record batch of an existing shard into rows that can be written again, under the `wanted` features."""
    try:
        columns = converted(dict(zip(batch.schema.names, batch.columns)), len(batch), own, wanted)
    except widen.Misfit as error:
        raise BadValue(f"{error}. Pass features= that fit.") from error
    return EmbeddedBatch(
        wanted, columns, with_media_digests(columns, wanted, {}), len(batch) + len(skipped), skipped, checked
    )


def record_batches(target: Target, folder: str, shard: Shard) -> Iterator[pa.RecordBatch]:
    """The record batches of an existing shard, as they were written."""
    with target.open_shard(folder, shard) as file:
        is_parquet = shard.filename.endswith(PARQUET)
        yield from parquet_files.read_batches(file, shard) if is_parquet else pa.ipc.open_stream(file)


class _OpenShard:
    def __init__(self, file: HashedFile, features: Features, names: ShardNames, at_exit: ExitStack) -> None:
        self.file, self.features, self.builder = file, features, ContentBuilder()
        self._schema, self._names = hf.schema_of(features), names
        if names.format == PARQUET:
            self._writer = parquet_files.ParquetWriter(file, features)
            at_exit.callback(self._writer.discard)
        else:
            self._writer = pa.ipc.new_stream(file, self._schema)

    def write(self, embedded: EmbeddedBatch) -> None:
        self._writer.write_batch(
            pa.record_batch([embedded.columns[name] for name in self.features], schema=self._schema)
        )
        self.builder.add(embedded)

    def close(self, number: int, limit: int | None) -> Shard:
        self._writer.close()
        filename, texts = self._names.filename(number, self.file.checksum), feature_texts(self.features)
        return Shard(filename, texts, self.file.size, self.file.checksum, self.builder.content(limit))


class ShardWriter(ExitStack):
    """Collects the shards of one split in order, both written and reused.

    A shard ends before it would pass `limit` bytes. With a `limit` of 0, only `end_shard` ends one.
    """

    def __init__(self, target: Target, names: ShardNames, limit: int, before_writing: Callable[[], None]) -> None:
        super().__init__()
        self.folder = names.folder
        self.first_number = 0  # Of the first shard, in its name. An append goes on counting.
        self.shards: list[Shard] = []
        self.written: set[str] = set()
        self._target, self._names, self._limit, self._before_writing = target, names, limit, before_writing
        self._open: _OpenShard | None = None

    def keep(self, shard: Shard) -> None:
        """Add an existing shard as it is. If it is small, its rows are copied into the open shard instead."""
        assert shard.content
        if self._open and self._would_join(shard, self._open.features, self._open.builder.bytes):
            self.copy(shard, shard.content.spans, self._open.features)
        else:
            self.end_shard()
            self.shards.append(replace(shard, content=replace(shard.content, limit=self._limit)))

    def copy(self, shard: Shard, spans: list[Span], features: Features) -> None:
        """Write the first spans of an existing shard again.

        They come from the shard, since a stream cannot be read twice.
        """
        for embedded in self._read_back(shard, features, spans):
            self.write(embedded)

    def write(self, embedded: EmbeddedBatch) -> None:
        if self._limit and not self._open and len(embedded.skipped) == embedded.source_rows:
            return  # Skipped rows alone are not worth a shard.
        self._make_room(embedded)
        (self._open or self._start(embedded.features)).write(embedded)

    def end_shard(self) -> None:
        if self._open:
            self.shards.append(self._close(self._open, self._limit))

    def with_features(self, shards: list[Shard], features: Features) -> list[Shard]:
        """Return the shards all with these features, rewriting those from before a column was widened."""
        self.shards, self.first_number = [], 0
        for shard in shards:
            if list(shard.features.items()) != list(feature_texts(features).items()):
                shard = self._close(self._reopen(shard, features), shard.content.limit if shard.content else None)
            self.shards.append(shard)
        return self.shards or [self._close(self._start(features), self._limit)]  # A split needs one file.

    def _make_room(self, embedded: EmbeddedBatch) -> None:
        """End the open shard if new rows do not fit it, or reopen the last shard if it is small enough to take them."""
        opened = self._open
        if opened and opened.features != embedded.features:
            self.end_shard()
            if not self._limit:  # Under `num_shards` the shard must go on, with the wider features.
                self._reopen(self.shards.pop(), embedded.features)
        elif opened and self._limit and embedded.bytes and opened.builder.bytes + embedded.bytes > self._limit:
            self.end_shard()
        elif not opened and self.shards and self._would_join(self.shards[-1], embedded.features, embedded.bytes):
            self._reopen(self.shards.pop(), embedded.features)

    def _would_join(self, shard: Shard, features: Features, other_bytes: int) -> bool:
        """Whether a shard is small enough to be merged with `other_bytes` of rows that have these features."""
        if not shard.content or shard.content.bytes >= SMALL_SHARE * self._limit:
            return False
        return shard.content.bytes + other_bytes <= self._limit and shard.loaded_features == features

    def _reopen(self, shard: Shard, features: Features) -> _OpenShard:
        """Start a new shard with all the rows of an existing one."""
        opened = self._start(features)
        for embedded in self._read_back(shard, features, shard.content.spans if shard.content else None):
            opened.write(embedded)
        return opened

    def _read_back(self, shard: Shard, features: Features, spans: list[Span] | None) -> Iterator[EmbeddedBatch]:
        own, batches = shard.loaded_features, record_batches(self._target, self.folder, shard)
        for span, batch in zip(repeat(None) if spans is None else spans, batches):
            yield from_stored_batch(batch, own, features, span.skipped if span else [], bool(span and span.checked))

    def _start(self, features: Features) -> _OpenShard:
        self._before_writing()
        file = self.enter_context(self._target.new_shard(self.folder))
        self._open = _OpenShard(file, features, self._names, self)
        return self._open

    def _close(self, opened: _OpenShard, limit: int | None) -> Shard:
        shard = opened.close(self.first_number + len(self.shards), limit)
        self._target.add_shard(self.folder, shard, opened.file)
        self._open = None
        self.written.add(shard.filename)
        return shard
