"""Stretches of rows, cut by their real bytes, and read only when a shard needs them."""

from __future__ import annotations

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dscache.code.secrets import error_text
from dscache.contents import settled, stamp
from dscache.errors import BadValue, DscacheError, StorageError
from dscache.export.feeds import Feed, Stretch
from dscache.files import digest_json
from dscache.report import size
from dscache.tables import arrays, decodable, hf, media
from dscache.tables.digests import digest_chunks

BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class Settings:
    shard_bytes: int
    num_shards: int | None
    readers: int
    skip: bool
    check_media: bool


class Problems(dict[int, str]):
    """Bad rows, by their number in the split. Unless they may be skipped, the first one is an error."""

    def __init__(self, settings: Settings, split: str | None) -> None:
        super().__init__()
        self._skip, self._split = settings.skip, split

    def add(self, row: int, text: str, kind: type[DscacheError] = StorageError) -> None:
        if not self._skip:
            where = f"row {row}" + (f" of {self._split}" if self._split else "")
            raise kind(
                f'Cannot save {where}: {text}. Mend or remove it, or pass on_error="skip" to leave such rows out.'
            )
        self.setdefault(row, text)


@dataclass(frozen=True)
class Batch:
    stretch: Stretch
    rows: np.ndarray  # In the stretch.
    paths: list[tuple[int, str]]
    problems: Problems
    bytes: int
    shard: int | None  # Set under `num_shards`.
    digest: str

    def load(self, settings: Settings) -> pa.RecordBatch:
        """With the files embedded, and without the rows that turn out to be bad."""
        features, contents = self.stretch.features, self._read(settings.readers)
        if settings.check_media:
            rows = self._sound_rows()
            for name, array in self.stretch.take(rows).items():
                self._check(array, features[name], rows, contents)
        columns = self.stretch.take(self._sound_rows())
        embedded = [media.embed(array, features[name], contents) for name, array in columns.items()]
        return pa.record_batch(embedded, schema=pa.schema({name: hf.arrow_type(features[name]) for name in columns}))

    def _sound_rows(self) -> np.ndarray:
        return self.rows[~np.isin(self.stretch.first + self.rows, list(self.problems))]

    def _read(self, readers: int) -> dict[str, pa.Buffer]:
        wanted = [(row, path) for row, path in self.paths if self.stretch.first + row not in self.problems]
        paths = list(dict.fromkeys(path for _, path in wanted))
        with ThreadPoolExecutor(max(readers, 1)) as pool:
            found = dict(zip(paths, pool.map(_read, paths) if readers > 1 else map(_read, paths)))
        for row, path in wanted:
            if isinstance(error := found[path], Exception):
                self.problems.add(self.stretch.first + row, _unreadable(path, error))
        return {path: content for path, content in found.items() if isinstance(content, pa.Buffer)}

    def _check(self, array: pa.Array, feature: hf.Feature, rows: np.ndarray, contents: dict[str, pa.Buffer]) -> None:
        for kind, storage, owners in media.find(array, feature, rows):
            for row, value in zip(owners.tolist(), storage.to_pylist()):
                if not value or (value["bytes"] is None and value["path"] is None):
                    continue
                path, content = value["path"], value["bytes"]
                try:
                    decodable.check(kind, contents[path].to_pybytes() if content is None else content, path)
                except (DscacheError, ImportError):
                    raise
                except Exception as error:
                    text = f"{path or 'its ' + type(kind).__name__.lower()} does not decode ({error_text(error)})"
                    self.problems.add(self.stretch.first + row, text, BadValue)


def _read(path: str) -> pa.Buffer | Exception:
    """Into Arrow's pool, which reuses its pages. Fresh ones for each file would cost more than the read."""
    try:
        if hf.is_remote_url(path):
            with hf.xopen(path, "rb") as remote:
                return pa.py_buffer(remote.read())
        with open(media.resolved(path), "rb") as file:
            buffer = pa.allocate_buffer(os.fstat(file.fileno()).st_size)
            return buffer.slice(0, file.readinto(buffer))
    except Exception as error:
        return error


def _unreadable(path: str, error: Exception) -> str:
    return f"{path} cannot be read ({getattr(error, 'strerror', None) or error_text(error)})"


def measure(stretch: Stretch, problems: Problems) -> tuple[np.ndarray, dict[int, list[str]]]:
    """The real bytes of each row, and the stamps of its files."""
    sizes, stamps = stretch.sizes.copy(), defaultdict(list)
    for row, path in sorted(stretch.paths):
        try:
            length, mark = _size_and_stamp(path)
        except Exception as error:
            problems.add(stretch.first + row, _unreadable(path, error))
        else:
            sizes[row] += length
            stamps[row].append(mark)
    for row in np.flatnonzero(sizes > arrays.ROW_BYTES).tolist():
        files = ", ".join([path for owner, path in stretch.paths if owner == row][:3])
        text = f"it takes {size(sizes[row])}{f' with {files}' * bool(files)}, and one Arrow row holds at most 2 GiB"
        problems.add(stretch.first + row, text, BadValue)
    sizes[[row - stretch.first for row in problems]] = 0
    return sizes, stamps


def _size_and_stamp(path: str) -> tuple[int, str]:
    if hf.is_remote_url(path):
        length = int(hf.xgetsize(path) or BATCH_BYTES)
        return length, str(length)
    status = os.stat(media.resolved(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "not a file")
    while not settled(status) and status.st_size < arrays.ROW_BYTES:  # Or a write right now could go unseen.
        time.sleep(0.01)
    return status.st_size, stamp(status)


def batches(feed: Feed, settings: Settings) -> Iterator[Batch]:
    limit = BATCH_BYTES if settings.num_shards else max(min(BATCH_BYTES, settings.shard_bytes // 8), 1)
    edges = _shard_edges(feed.length, settings.num_shards)
    counts = [settings.num_shards, feed.length] if edges else []
    options = [settings.shard_bytes, counts, settings.skip, settings.check_media]
    for stretch in feed.stretches():
        found, paths = Problems(settings, feed.split), defaultdict(list)
        sizes, stamps = measure(stretch, found)
        header = digest_json([options, {name: hf.dump_feature(feature) for name, feature in stretch.features.items()}])
        for row, path in stretch.paths:
            paths[row].append(path)
        shards = np.searchsorted(edges, stretch.first + np.arange(len(sizes)), side="right")
        for shard, members in arrays.groups(shards):
            for rows in (members[cut] for cut in arrays.cuts(sizes[members], limit)):
                problems, numbers = Problems(settings, feed.split), rows.tolist() if stamps or found else []
                problems.update({row: found[row] for row in (stretch.first + n for n in numbers) if row in found})
                marks, place = [stamps.get(row) for row in numbers], [stretch.first + int(rows[0]), len(rows)]
                digest = digest_json([header, place, _content(stretch, rows[sizes[rows] > 0]), marks, problems])
                own = [(row, path) for row in numbers for path in paths.get(row, ())]
                yield Batch(stretch, rows, own, problems, int(sizes[rows].sum()), shard if edges else None, digest)


def _content(stretch: Stretch, rows: np.ndarray) -> object:
    return stretch.identity or [digest_chunks([array]) for array in stretch.take(rows).values()]


def _shard_edges(length: int | None, count: int | None) -> list[int]:
    """As `Dataset.shard` cuts."""
    if not count or not length:
        return []
    each, extra = divmod(length, count)
    return [each * (index + 1) + min(index + 1, extra) for index in range(count)]
