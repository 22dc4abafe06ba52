"""Tells whether a memory-mapped table still shows the file at its path, so that the file's stamp can identify it."""

from __future__ import annotations

import io
import os
import pickle
from bisect import bisect_right
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa
import xxhash
from datasets.table import MemoryMappedTable

from dscache.fs.contents import stamp, status_of
from dscache.tables import blocks
from dscache.tables.digests import digest_chunks

MAPS = "/proc/self/maps"
_FIELDS = 6  # In a line there: the addresses, permissions, offset, device, inode and path.
_verified: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()


class Maps:
    """Identifies a table's blocks by the stamps of their files, unless a file was replaced after it was mapped."""

    def identify(self, block: Any) -> str | None:
        """A text that is equal only for blocks with equal content, or None if the block's file cannot vouch for it."""
        if not isinstance(block, MemoryMappedTable):
            return None
        try:
            status = os.stat(block.path)
        except OSError:
            return None
        key = id(block.table), stamp(status)  # The copies that `datasets` makes of a block share its table.
        if key not in _verified and not self._shows_file(block, status):
            return None
        _verified[key] = block.table
        replays = [replay for replay in block.replays if replay[0] != "replace_schema_metadata"]
        return f"{stamp(status)}:{_digest(replays)}"

    def _shows_file(self, block: MemoryMappedTable, status: os.stat_result) -> bool:
        """Whether a block maps the file that is now at its path.

        File times cannot tell, since renaming a folder changes none. So where `/proc` does not say, the content is
        compared.
        """
        if not block.num_rows or not block.num_columns:
            return True
        buffers = (buffer for column in block.table.columns for buffer in column.chunk(0).buffers() if buffer)
        mapped = (self._file_at(buffer.address) for buffer in buffers)
        return any(file and os.path.samestat(file, status) for file in mapped) or _equals_file(block)

    def _file_at(self, address: int) -> os.stat_result | None:
        index = bisect_right(self._regions, address, key=lambda line: int(line.partition(b"-")[0], 16)) - 1
        fields = self._regions[index].split(None, _FIELDS - 1) if index >= 0 else []
        is_inside = len(fields) == _FIELDS and address < int(fields[0].partition(b"-")[2], 16)
        return status_of(fields[-1]) if is_inside else None

    @cached_property
    def _regions(self) -> list[bytes]:
        """This process's mappings by address, each with its file's current name. Only Linux lists them."""
        try:
            with open(MAPS, "rb") as file:
                return file.read().splitlines()
        except OSError:
            return []


def location_of(block: MemoryMappedTable, identity: str, column: str, row: int) -> list[object]:
    """Where a value of an identified block lies in its file, whatever slices and selections led to it."""
    base = blocks.base_slice(block)
    return [identity.rpartition(":")[0], _digest(base.replays), base.name_of(column), base.offset + row]


def _digest(replays: list[blocks.Replay]) -> str:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 5)
    pickler.fast = True  # Without a memo, equal replays give equal bytes.
    pickler.dump(replays)
    return xxhash.xxh3_128_hexdigest(buffer.getvalue())


def _equals_file(block: MemoryMappedTable) -> bool:
    try:
        now = MemoryMappedTable.from_file(block.path, block.replays).table
    except (OSError, KeyError, IndexError, ValueError, pa.ArrowException):
        return False
    return bool(now.schema == block.table.schema) and all(map(_is_same, now.columns, block.table.columns))


def _is_same(one: pa.ChunkedArray, other: pa.ChunkedArray) -> bool:
    """Whether two columns are exactly equal. Floats go by digest, as Arrow has NaN != NaN and 0.0 == -0.0."""
    if any(name in str(one.type) for name in ("float", "double", "extension")):
        return digest_chunks(one.chunks) == digest_chunks(other.chunks)
    return bool(one.equals(other))
