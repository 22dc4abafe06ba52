"""Keeps a long job's files in the hundreds by merging the small chunks that it has written."""

from __future__ import annotations

from contextlib import suppress
from itertools import groupby

import numpy as np

from dscache.store import leases, locks
from dscache.store.cache import Version
from dscache.store.chunks import Chunk, write_chunk
from dscache.tables import arrays

SMALL_BYTES = 16 << 20
MOST_SMALL = 64
ROW_BYTES = 64  # The least that a row counts for. Calls take far more memory to merge than disk to keep.


def merge_small(version: Version, chunks: list[Chunk]) -> list[Chunk]:
    """Merge the small ones among a run's chunks, once there are many. The calls keep their order."""
    if sum(map(_is_small, chunks)) < MOST_SMALL:
        return chunks
    merged: list[Chunk] = []
    for (small, *_), members in groupby(
        chunks, lambda chunk: (_is_small(chunk), chunk.reads, chunk.use_json, chunk.facts)
    ):
        run = list(members)
        for cut in arrays.cuts(np.array(list(map(_weight, run))), 2 * SMALL_BYTES if small else 1):
            merged.append(run[cut.start] if cut.stop - cut.start == 1 else _merge(version, run[cut]))
    return merged


def _weight(chunk: Chunk) -> int:
    return max(chunk.size, ROW_BYTES * chunk.rows)


def _is_small(chunk: Chunk) -> bool:
    return _weight(chunk) < SMALL_BYTES and len(chunk.legend["variants"]) < 32


def _merge(version: Version, chunks: list[Chunk]) -> Chunk:
    merged = write_chunk(version, chunks[0].run, [chunk.content() for chunk in chunks], chunks[0].reads)
    with suppress(OSError), locks.exclusive(locks.cache_lock(version.cache)):
        for chunk in chunks:
            chunk.manifest.unlink()
        if version.key not in leases.of_others(version.cache).keys:  # Otherwise they are left to clean-up.
            for chunk in chunks:
                chunk.path.unlink()
    return merged
