"""Many reads at once: as an Arrow table, and checked at about one `stat` for each file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from dscache import contents
from dscache.code import origin
from dscache.muting import unobserved
from dscache.observe.reads import Read, holds
from dscache.store.format import READS
from dscache.store.streams import read_batches

AT_A_TIME = 4096


def batches_of(reads: Iterable[Read]) -> Iterator[pa.RecordBatch]:
    reads = iter(reads)
    while some := list(islice(reads, AT_A_TIME)):
        yield _batch(some)


def all_hold(table: Path, holds: Callable[[Read], bool]) -> bool:
    return all(holds(read) for batch in read_batches(table) for read in _doubtful(batch))


def broken_among(reads: Sequence[Read]) -> list[Read]:
    return [read for read in _doubtful(_batch(reads)) if not holds(read)] if reads else []


def _batch(reads: Sequence[Read]) -> pa.RecordBatch:
    """Names go as bytes, since that of a file need not be text."""
    return pa.record_batch([list(map(os.fsencode, field)) for field in zip(*reads)], schema=READS)


def _doubtful(batch: pa.RecordBatch) -> list[Read]:
    """All but the reads of files that have their stamp, or else their content."""
    is_file = pc.and_(pc.equal(batch["kind"], b"file"), pc.not_equal(batch["stamp"], b""))
    files, others = batch.filter(is_file), batch.filter(pc.invert(is_file))
    with unobserved():
        paths, stamps = _paths(files["name"]), _values(files["stamp"].cast(pa.string()))
        moved = [place for place, (path, stamp) in enumerate(zip(paths, stamps)) if _stamp(path) != stamp]
        digests = contents.digest_files([os.fsdecode(paths[place]) for place in moved])
    reads = _reads(files.take(pa.array(moved, pa.int64())))
    return [*_reads(others), *(read for read, digest in zip(reads, digests) if digest != read.digest)]


def _paths(names: pa.Array) -> list[bytes]:
    """As `path_of` gives them, but relative ones stay so, which the system looks up faster."""
    prefix = os.fsencode(origin.PROJECT)
    in_project = pc.starts_with(names, prefix)
    if in_project.true_count:
        moved = pc.binary_replace_slice(names, 0, len(prefix), os.fsencode(origin.project_root()))
        names = pc.if_else(in_project, moved, names)
    return _values(names)


def _stamp(path: bytes) -> str | None:
    try:
        return contents.stamp(os.stat(path))
    except (OSError, ValueError):
        return None


def _reads(batch: pa.RecordBatch) -> list[Read]:
    return [Read(*map(os.fsdecode, fields)) for fields in zip(*map(_values, batch.columns))]


def _values(column: pa.Array) -> list:  # type: ignore[type-arg]
    """Ten times as fast as `to_pylist`."""
    return list(column.to_numpy(zero_copy_only=False))
