"""Stores and checks many reads at once: as an Arrow table, at about one `stat` for each file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dscache.code import origin
from dscache.fs import contents
from dscache.muting import unobserved
from dscache.observe.reads import CREATED, Read, holds
from dscache.store.format import JOINT_STAMP, READS
from dscache.store.streams import read_batches

AT_A_TIME = 4096
_BY_CONTENT = pa.array([b"file", CREATED.encode()])


def batches_of(reads: Iterable[Read]) -> Iterator[pa.RecordBatch]:
    reads = iter(reads)
    while some := list(islice(reads, AT_A_TIME)):
        batch = _batch(some)
        stamps = batch["stamp"].filter(_is_stamped_file(batch))
        joint = contents.joint_stamp_of(_values(stamps.cast(pa.string())))
        yield pa.record_batch([*batch.columns, [joint] + [None] * (len(batch) - 1)], schema=READS)


def all_hold(table: Path, holds: Callable[[Read], bool]) -> bool:
    batches = read_batches(table)
    return all(holds(read) for batch in batches for read in _doubtful(batch, batch[JOINT_STAMP][0].as_py()))


def broken_among(reads: Sequence[Read]) -> list[Read]:
    return [read for read in _doubtful(_batch(reads)) if not holds(read)] if reads else []


def _batch(reads: Sequence[Read]) -> pa.RecordBatch:
    """Put reads into a record batch. The fields are bytes, since the name of a file need not be text."""
    return pa.record_batch(list(map(_binary, zip(*reads))), names=Read._fields)


def _binary(texts: Sequence[str]) -> pa.Array:
    return pa.array(texts if all(map(str.isascii, texts)) else map(os.fsencode, texts), pa.binary())


def _is_stamped_file(batch: pa.RecordBatch) -> pa.Array:
    return pc.and_(pc.is_in(batch["kind"], _BY_CONTENT), pc.not_equal(batch["stamp"], b""))


def _doubtful(batch: pa.RecordBatch, joint_stamp: str | None = None) -> list[Read]:
    """The reads that must be checked one by one: all but those of files with an unchanged stamp or content."""
    is_file = _is_stamped_file(batch)
    files, others = batch.filter(is_file), _reads(batch.filter(pc.invert(is_file)))
    paths = _paths(files["name"])
    with unobserved():
        if joint_stamp and joint_stamp == contents.joint_stamp(paths):
            return others
        moved = _moved(paths, files["stamp"])
        digests = contents.digest_files([os.fsdecode(paths[place]) for place in moved])
    reads = _reads(files.take(pa.array(moved, pa.int64())))
    return others + [read for read, digest in zip(reads, digests) if digest != read.digest]


def _moved(paths: list[bytes], stamps: pa.Array) -> list[int]:
    """The places of the files that have another stamp now."""
    pairs = zip(paths, _values(stamps.cast(pa.string())))
    return [place for place, (path, stamp) in enumerate(pairs) if _stamp(path) != stamp]


def _paths(names: pa.Array) -> list[bytes]:
    """Turn the stored names of files into paths. Relative ones stay so, which the system looks up faster."""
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
    return [Read(*map(os.fsdecode, fields)) for fields in zip(*(_values(batch[name]) for name in Read._fields))]


def _values(column: pa.Array) -> list[Any]:
    """A column as a Python list, ten times as fast as `to_pylist`."""
    return list(column.to_numpy(zero_copy_only=False).tolist())
