"""Whether a memory-mapped table still shows the file at its path, so that the file's stamp can stand for it."""

from __future__ import annotations

import io
import os
import pickle
import time
from collections import defaultdict
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa
import xxhash
from datasets.table import MemoryMappedTable

from dscache.contents import stamp

MAPS = "/proc/self/maps"
_STARTED = time.time_ns()
_verified: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()


class Maps:
    """Names the blocks of one table. A file that was replaced after it was mapped must not lend them its stamp."""

    def identify(self, block: Any) -> str | None:
        """What stands for the block's content, or None if only the content itself does."""
        if not isinstance(block, MemoryMappedTable):
            return None
        try:
            status = os.stat(block.path)
        except OSError:
            return None
        if (id(block), stamp(status)) not in _verified and not self._shows_file(block, status):
            return None
        _verified[id(block), stamp(status)] = block
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, 5)
        pickler.fast = True  # Without a memo, equal replays give equal bytes.
        pickler.dump([replay for replay in block.replays if replay[0] != "replace_schema_metadata"])
        return f"{stamp(status)}:{xxhash.xxh3_128_hexdigest(buffer.getvalue())}"

    def _shows_file(self, block: MemoryMappedTable, status: os.stat_result) -> bool:
        if not block.num_rows or not block.num_columns:
            return True
        if self._regions is None:
            return status.st_ctime_ns < _STARTED or _equals_file(block)
        regions = self._regions.get(os.fsencode(os.path.realpath(block.path)), [])
        buffers = (buffer for column in block.table.columns for buffer in column.chunk(0).buffers() if buffer)
        return any(start <= buffer.address < stop for buffer in buffers for start, stop in regions) or _equals_file(
            block
        )

    @cached_property
    def _regions(self) -> dict[bytes, list[tuple[int, int]]] | None:
        """Linux lists each mapping under the name that its file has now."""
        try:
            with open(MAPS, "rb") as file:
                lines = file.read().splitlines()
        except OSError:
            return None
        regions = defaultdict(list)
        for line in lines:
            if b".so" not in line[-12:] and len(fields := line.split(None, 5)) == 6:
                start, stop = fields[0].split(b"-")
                regions[fields[5]].append((int(start, 16), int(stop, 16)))
        return regions


def _equals_file(block: MemoryMappedTable) -> bool:
    try:
        return bool(MemoryMappedTable.from_file(block.path, block.replays).table.equals(block.table))
    except (OSError, KeyError, IndexError, ValueError, pa.ArrowException):
        return False
