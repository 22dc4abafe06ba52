"""Writing batches into shards, and recognising the shards that are already there."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from dscache.errors import BadValue
from dscache.export.batches import Batch, Settings
from dscache.export.feeds import Features
from dscache.files import listed, read_sealed, write_sealed
from dscache.progress import Progress
from dscache.store.streams import StreamFile, is_intact, read_batches
from dscache.tables import hf, widen


@dataclass(frozen=True)
class Shard:
    """`batches` has the digest and the skipped rows of each record batch. Shards that `datasets` wrote have none."""

    filename: str
    features: dict[str, str]
    size: int = 0
    checksum: str = ""
    modified: int = 0
    batches: list[list[Any]] = field(default_factory=list)

    def find(self, *folders: Path) -> Path:
        return next(
            (folder / self.filename for folder in folders if (folder / self.filename).exists()),
            folders[0] / self.filename,
        )

    def is_sound(self, *folders: Path) -> bool:
        try:
            status = (path := self.find(*folders)).stat()
        except OSError:
            return False
        untouched = (status.st_size, status.st_mtime_ns) == (self.size, self.modified)
        return untouched or is_intact(path, self.size, self.checksum)


def texts(features: Features) -> dict[str, str]:
    return {name: hf.dump_feature(feature) for name, feature in features.items()}


class _Open:
    def __init__(self, folder: Path, features: Features, number: int | None) -> None:
        self.features, self.number, self.bytes = features, number, 0
        self.batches: list[list[Any]] = []
        self.file = StreamFile(folder)
        self._schema = hf.schema_of(features)
        self._writer = pa.ipc.new_stream(self.file, self._schema)

    def write(self, batch: pa.RecordBatch, features: Features) -> None:
        columns = []
        for name, target in self.features.items():
            try:
                found = batch[name] if name in features else pa.nulls(len(batch))
                columns.append(widen.convert(found, features.get(name), target))
            except widen.Misfit as error:
                raise BadValue(f"The column {name!r} has no one type: {error}. Pass features= that fit.") from error
        self._writer.write_batch(pa.record_batch(columns, schema=self._schema))
        self.bytes += batch.nbytes

    def close(self, folder: Path, index: int) -> Shard:
        self._writer.close()
        path = folder / f"data-{index:05d}-{self.file.checksum[:16]}.arrow"
        self.file.publish(path)
        shard = Shard(
            path.name, texts(self.features), self.file.size, self.file.checksum, path.stat().st_mtime_ns, self.batches
        )
        write_sealed(path.with_suffix(".json"), asdict(shard))
        return shard


class ShardWriter(ExitStack):
    """Follows a known shard for as long as the batches match it, and writes only from where they do not."""

    def __init__(self, staged: Path, target: Path, saved: list[Shard], settings: Settings, progress: Progress) -> None:
        super().__init__()
        self.shards: list[Shard] = []
        self.failures: list[tuple[int, str]] = []
        self._folders, self._settings, self._progress = (staged, target), settings, progress
        waiting = filter(
            None,
            (read_sealed(path) for path in listed(staged) if path.name.startswith("data-") and path.suffix == ".json"),
        )
        self._known = {
            shard.batches[0][0]: shard for shard in [*saved, *(Shard(**body) for body in waiting)] if shard.batches
        }
        self._open: _Open | None = None
        self._following: Shard | None = None
        self._matched: list[tuple[Features, int | None]] = []

    def add(self, batch: Batch) -> None:
        if self._following and self._following.batches[len(self._matched)][0] != batch.digest:
            self._leave()
        if self._open and self._is_full(self._open, batch):
            self._close()
        if not self._open and not self._following:
            known = self._known.get(batch.digest)
            self._following = known if known and known.is_sound(*self._folders) else None
        if self._following:
            self._follow(self._following, batch)
        else:
            self._write(batch)

    def knows(self, batch: Batch) -> bool:
        following = self._following and self._following.batches[len(self._matched)][0]
        return batch.digest == following or batch.digest in self._known

    def _is_full(self, shard: _Open, batch: Batch) -> bool:
        large = batch.shard is None and shard.bytes + batch.bytes > self._settings.shard_bytes
        return (
            large or shard.number != batch.shard or (batch.shard is None and shard.features != batch.stretch.features)
        )

    def _follow(self, shard: Shard, batch: Batch) -> None:
        failures = shard.batches[len(self._matched)][1]
        self.failures += map(tuple, failures)
        self._progress.reused += len(batch.rows) - len(failures)
        self._progress.total_bytes = self._progress.total_bytes and self._progress.total_bytes - batch.bytes
        self._progress.advance(failed=len(failures))
        self._matched.append((batch.stretch.features, batch.shard))
        if len(self._matched) == len(shard.batches):
            self.shards.append(shard)
            self._following, self._matched = None, []

    def _leave(self) -> None:
        """The batches that did match may not be readable again, so they are copied from the known shard."""
        if self._following:
            features, number = self._matched[-1]
            self._copy(self._following, features, len(self._matched), number)
        self._following, self._matched = None, []

    def _copy(self, shard: Shard, features: Features, count: int | None, number: int | None = None) -> None:
        opened, own = (
            self._start(features, number),
            {name: hf.load_feature(text) for name, text in shard.features.items()},
        )
        for batch in read_batches(shard.find(*self._folders))[:count]:
            opened.write(batch, own)
        opened.batches = shard.batches[:count]

    def _start(self, features: Features, number: int | None) -> _Open:
        self._open = _Open(self._folders[0], features, number)
        self.enter_context(self._open.file)
        return self._open

    def _write(self, batch: Batch) -> None:
        if self._open and self._open.features != batch.stretch.features:  # Under `num_shards` it cannot just end here.
            self._close()
            self._copy(self.shards.pop(), batch.stretch.features, None, batch.shard)
        shard = self._open or self._start(batch.stretch.features, batch.shard)
        loaded = batch.load(self._settings)
        shard.write(loaded, batch.stretch.features)
        shard.batches.append([batch.digest, sorted(map(list, batch.problems.items()))])
        self.failures += batch.problems.items()
        self._progress.advance(len(batch.rows) - len(batch.problems), len(batch.problems), batch.bytes)

    def _close(self) -> None:
        if self._open:
            self.shards.append(self._open.close(self._folders[0], len(self.shards)))
        self._open = None

    def finish(self) -> list[Shard]:
        self._leave()
        self._close()
        shards, self.shards = self.shards, []
        return shards

    def unify(self, shards: Iterable[Shard], features: Features) -> list[Shard]:
        """The shards with one schema. Those from before a column was widened are written again."""
        wanted = list(texts(features).items())
        for shard in shards:
            if list(shard.features.items()) == wanted:
                self.shards.append(shard)
            else:
                self._copy(shard, features, None)
                self._close()
        if not self.shards:  # `load_from_disk` needs one file, however empty.
            self._start(features, None).write(pa.record_batch({}), {})
            self._close()
        return self.shards
