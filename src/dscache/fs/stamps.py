"""The on-disk cache of file digests behind `contents.py`: which digest each path had under which stamp.

It is a folder of immutable Arrow files, called segments, each sorted by a hash of the path. A row's seal is a hash of
its path, stamp and digest, so an outdated or damaged row matches nothing. No lock is needed: a race only makes a file
be read again.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from dscache.fs.files import listed, removed_after, temporary_in
from dscache.muting import unobserved

_DIGEST_BYTES = 16
_SCHEMA = pa.schema([("path", pa.uint64()), ("seal", pa.uint64()), ("digest", pa.binary(_DIGEST_BYTES))])
_UNWRITTEN_ROWS = 50_000  # The most digests that a killed process loses.
_SEGMENT_ROWS = 1 << 19  # Merging up to this size takes about 60 MB.
_SEGMENTS = 64  # The oldest beyond these are dropped, which leaves room for over ten million files.


class _Rows(NamedTuple):
    paths: np.ndarray
    seals: np.ndarray
    digests: np.ndarray


class StampTable:
    """One folder of segments. Added digests stay in memory until `flush`."""

    def __init__(self, folder: Path, *, read_only: bool) -> None:
        self.folder, self.read_only = folder, read_only
        self._unwritten: dict[int, tuple[int, bytes]] = {}
        self._segments: list[_Rows] | None = None  # Opened at the first look-up.

    def find(self, files: Sequence[tuple[str, str]]) -> list[str | None]:
        """The stored digest for each pair of a path and a stamp, or None where there is none."""
        if (segments := self._segments) is None:
            with unobserved():
                segments = self._segments = list(filter(None, map(_open_segment, _segment_files(self.folder))))
        digests: list[str | None] = [None] * len(files)
        keys = np.array([_hash(path) for path, _ in files], np.uint64)
        for rows in segments:
            places = np.minimum(rows.paths.searchsorted(keys), len(rows.paths) - 1)
            matches = (rows.paths[places] == keys).nonzero()[0]
            seals, noted = rows.seals[places[matches]], rows.digests[places[matches]]
            for index, seal, digest in zip(matches.tolist(), seals.tolist(), noted.tolist()):
                if digests[index] is None and seal == _hash(*files[index], digest.hex()):
                    digests[index] = digest.hex()
        return digests

    def add(self, path: str, stamp: str, digest: str) -> None:
        self._unwritten[_hash(path)] = _hash(path, stamp, digest), bytes.fromhex(digest)
        if len(self._unwritten) >= _UNWRITTEN_ROWS:
            self.flush()

    def flush(self) -> None:
        """Write the added digests as a new segment."""
        new, self._unwritten, self._segments = self._unwritten, {}, None
        if new := dict(new):  # Another thread may still be adding to the old one.
            seals, digests = zip(*new.values())
            values = np.frombuffer(b"".join(digests), f"V{_DIGEST_BYTES}")
            with unobserved(), suppress(OSError):  # A read-only or full disk only loses the shortcut.
                _add_segment(self.folder, _Rows(np.array(list(new), np.uint64), np.array(seals, np.uint64), values))


def _hash(*texts: str) -> int:
    return xxhash.xxh3_64_intdigest("\0".join(texts).encode(errors="surrogatepass"))


def _segment_files(folder: Path) -> list[Path]:
    """The segments in a folder, the newest first."""
    return [path for path in reversed(listed(folder)) if path.suffix == ".arrow"]


def _open_segment(path: Path) -> _Rows | None:
    with suppress(OSError, pa.ArrowException, StopIteration, ValueError, TypeError), pa.memory_map(str(path)) as file:
        batch = pa.ipc.open_stream(file).read_next_batch()
        if batch.num_rows and batch.schema == _SCHEMA:
            types = "u8", "u8", f"V{_DIGEST_BYTES}"
            buffers = (column.buffers()[1] for column in batch.columns)
            return _Rows(*(np.frombuffer(data, kind, batch.num_rows) for data, kind in zip(buffers, types)))
    return None


def _add_segment(folder: Path, rows: _Rows) -> None:
    """Write new rows as a segment, merged with the latest segments of up to twice their size so that few remain."""
    segments, obsolete = _segment_files(folder), []
    for path in segments:
        if older := _open_segment(path):
            if len(older.paths) > 2 * len(rows.paths) or len(older.paths) + len(rows.paths) > _SEGMENT_ROWS:
                break
            rows = _Rows(*map(np.concatenate, zip(rows, older)))
        obsolete.append(path)
    older = None  # Windows cannot remove a file while it is mapped.
    _, newest = np.unique(rows.paths, return_index=True)
    _write(folder, _Rows(*(column[newest] for column in rows)))
    for path in (*obsolete, *segments[_SEGMENTS:]):
        with suppress(OSError):
            path.unlink()


def _write(folder: Path, rows: _Rows) -> None:
    buffers = (pa.py_buffer(column.tobytes()) for column in rows)
    columns = [pa.Array.from_buffers(kind, len(rows.paths), [None, data]) for kind, data in zip(_SCHEMA.types, buffers)]
    with removed_after(temporary_in(folder)) as temporary:
        with open(temporary, "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
            writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
        os.replace(temporary, folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.arrow")
