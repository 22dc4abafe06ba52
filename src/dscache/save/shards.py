"""Writing rows into shards of the right size, and noting what each one holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat

import pyarrow as pa

from dscache.errors import BadValue
from dscache.save.digests import anchors, by_content, span_digest
from dscache.save.embed import Piece
from dscache.save.feeds import Columns
from dscache.save.places import Place, ShardFile
from dscache.save.records import Content, Features, Shard, Span, feature_texts
from dscache.tables import hf, widen

# A shard under this share of the limit joins new rows beside it. Otherwise each edit would leave one more small file.
SMALL_SHARE = 0.25


def converted(columns: Columns, rows: int, own: Features, wanted: Features) -> Columns:
    """Raises `Misfit`, with the name of the column."""
    result = {}
    for name, feature in wanted.items():
        try:
            result[name] = widen.convert(columns[name] if name in own else pa.nulls(rows), own.get(name), feature)
        except widen.Misfit as error:
            raise widen.Misfit(f"The column {name!r} has no one type: {error}") from error
    return result


class Tally:
    """Works out the `Content` of a shard from its pieces."""

    def __init__(self) -> None:
        self.bytes = 0
        self._spans: list[Span] = []
        self._anchor: int | None = None

    def add(self, piece: Piece) -> None:
        if not self._spans and piece.source_rows and 0 not in piece.skipped:
            self._anchor = int(anchors({name: array[:1] for name, array in piece.contents.items()}, 1)[0])
        self._spans.append(Span(span_digest(piece.contents), piece.source_rows, piece.skipped, piece.checked))
        self.bytes += piece.bytes

    def content(self, limit: int | None) -> Content:
        return Content(self._spans, self._anchor, self.bytes, limit)


def stored_piece(batch: pa.RecordBatch, own: Features, wanted: Features, skipped: list[int], checked: bool) -> Piece:
    """A record batch of a shard, under the features that are wanted now."""
    try:
        columns = converted(dict(zip(batch.schema.names, batch.columns)), len(batch), own, wanted)
    except widen.Misfit as error:
        raise BadValue(f"{error}. Pass features= that fit.") from error
    return Piece(wanted, columns, by_content(columns, wanted, {}), len(batch) + len(skipped), skipped, checked)


class _OpenShard:
    def __init__(self, file: ShardFile, features: Features) -> None:
        self.file, self.features, self.tally = file, features, Tally()
        self._schema = hf.schema_of(features)
        self._writer = pa.ipc.new_stream(file, self._schema)

    def write(self, piece: Piece) -> None:
        self._writer.write_batch(pa.record_batch([piece.columns[name] for name in self.features], schema=self._schema))
        self.tally.add(piece)

    def close(self, number: int, limit: int | None) -> Shard:
        self._writer.close()
        filename, texts = f"data-{number:05d}-{self.file.checksum[:16]}.arrow", feature_texts(self.features)
        return Shard(filename, texts, self.file.size, self.file.checksum, self.tally.content(limit))


class ShardWriter(ExitStack):
    """The shards of one split, in order. With a `limit` of 0, only `end_shard` ends one."""

    def __init__(self, place: Place, split: str, limit: int, before_writing: Callable[[], None]) -> None:
        super().__init__()
        self.shards: list[Shard] = []
        self.written: set[str] = set()
        self._place, self._split, self._limit, self._before_writing = place, split, limit, before_writing
        self._open: _OpenShard | None = None

    def keep(self, shard: Shard) -> None:
        """Take over a shard that is there already."""
        assert shard.content
        if self._open and self._would_join(shard, self._open.features, self._open.tally.bytes):
            self.copy(shard, shard.content.spans, self._open.features)
        else:
            self.end_shard()
            self.shards.append(replace(shard, content=replace(shard.content, limit=self._limit)))

    def copy(self, shard: Shard, spans: list[Span], features: Features) -> None:
        """Write the first spans of a shard again. Their source rows may have been readable only once."""
        for piece in self._pieces(shard, features, spans):
            self.write(piece)

    def write(self, piece: Piece) -> None:
        if self._limit and not self._open and len(piece.skipped) == piece.source_rows:
            return  # Skipped rows alone are not worth a shard.
        self._make_room(piece)
        (self._open or self._start(piece.features)).write(piece)

    def end_shard(self) -> None:
        if self._open:
            self.shards.append(self._close(self._open, self._limit))

    def with_features(self, shards: list[Shard], features: Features) -> list[Shard]:
        """The shards with one schema. Those from before a column was widened are written again."""
        self.shards = []
        for shard in shards:
            if list(shard.features.items()) != list(feature_texts(features).items()):
                shard = self._close(self._reopen(shard, features), shard.content.limit if shard.content else None)
            self.shards.append(shard)
        return self.shards or [self._close(self._start(features), self._limit)]  # `load_from_disk` needs one file.

    def _make_room(self, piece: Piece) -> None:
        opened = self._open
        if opened and opened.features != piece.features:
            self.end_shard()
            if not self._limit:  # Under `num_shards` it may not end here.
                self._reopen(self.shards.pop(), piece.features)
        elif opened and self._limit and piece.bytes and opened.tally.bytes + piece.bytes > self._limit:
            self.end_shard()
        elif not opened and self.shards and self._would_join(self.shards[-1], piece.features, piece.bytes):
            self._reopen(self.shards.pop(), piece.features)

    def _would_join(self, shard: Shard, features: Features, other_bytes: int) -> bool:
        if not shard.content or shard.content.bytes >= SMALL_SHARE * self._limit:
            return False
        return shard.content.bytes + other_bytes <= self._limit and shard.loaded_features == features

    def _reopen(self, shard: Shard, features: Features) -> _OpenShard:
        opened = self._start(features)
        for piece in self._pieces(shard, features, shard.content.spans if shard.content else None):
            opened.write(piece)
        return opened

    def _pieces(self, shard: Shard, features: Features, spans: list[Span] | None) -> Iterator[Piece]:
        own, batches = shard.loaded_features, self._place.record_batches(self._split, shard)
        for span, batch in zip(repeat(None) if spans is None else spans, batches):
            yield stored_piece(batch, own, features, span.skipped if span else [], bool(span and span.checked))

    def _start(self, features: Features) -> _OpenShard:
        self._before_writing()
        self._open = _OpenShard(self.enter_context(self._place.new_shard(self._split)), features)
        return self._open

    def _close(self, opened: _OpenShard, limit: int | None) -> Shard:
        shard = opened.close(len(self.shards), limit)
        self._place.add_shard(self._split, shard, opened.file)
        self._open = None
        self.written.add(shard.filename)
        return shard
