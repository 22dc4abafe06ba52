"""Tells whether some consecutive rows of a dataset are the same as before, without a digest for each row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xxhash

from dscache.fs.files import digest_json
from dscache.tables import arrays, digests
from dscache.tables.view import DatasetView

MOST_SPREAD = 16  # Behind a filter, all rows from the first to the last are read. This many for each is the limit.


def stamp(view: DatasetView, columns: list[str], start: int, stop: int) -> str | None:
    """Digest where some rows lie in their files, so that equal stamps mean equal values. None if not in files."""
    found = _underlying(view, start, stop)
    if found is None or not all(name in view.segments for name in columns):
        return None
    first, last, order = found
    return digest_json([order, [view.places(name, first, last) for name in columns]])


def content(view: DatasetView, columns: list[str], start: int, stop: int) -> str | None:
    """Digest the values in some rows, however they are chunked. None if the rows are scattered."""
    if (found := _underlying(view, start, stop)) is None:
        return None
    first, last, order = found
    return digest_json([order, [_digest(view.column(name).slices(first, last)) for name in columns]])


def _underlying(view: DatasetView, start: int, stop: int) -> tuple[int, int, str | None] | None:
    """The part of the table that holds the rows, and a digest of where they lie in it."""
    if not view.is_mapped:
        return start, stop, None
    rows = view.underlying(np.arange(start, stop))
    first, last = int(rows[0]), int(rows[-1]) + 1
    if (rows[1:] < rows[:-1]).any() or last - first > MOST_SPREAD * len(rows):
        return None
    return first, last, xxhash.xxh3_128_hexdigest((rows - first).data)


def _digest(chunks: list[pa.Array]) -> list[str]:
    """Hash each flat buffer of a column separately, so that it makes no difference where its chunks end."""
    hashers: defaultdict[int, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    seen: defaultdict[int, int] = defaultdict(int)
    for piece in _even_pieces(chunks):
        for number, leaf in enumerate(digests.leaves(piece, np.array([0, len(piece)]))):
            assert leaf.bounds is not None
            first, stop = leaf.bounds.tolist()
            items = seen[number] + np.flatnonzero(leaf.items) if leaf.is_mask else leaf.items[first:stop]
            hashers[number].update(np.ascontiguousarray(items).view(np.uint8).data)
            seen[number] += stop - first
    return [hasher.hexdigest() for hasher in hashers.values()]


def _even_pieces(chunks: list[pa.Array]) -> Iterator[pa.Array]:
    """Yield a column in arrays of moderate size.

    Small chunks are joined, since each costs as much as hashing 300 kB, and large ones are cut, to bound any copy.
    """
    sizes = np.array([chunk.get_total_buffer_size() for chunk in chunks], np.int64)
    for cut in arrays.cuts(sizes, arrays.SMALL_BYTES):
        piece = arrays.join(chunks[cut])
        if sizes[cut].sum() <= arrays.BLOCK_BYTES:
            yield piece
        else:
            yield from (piece[rows] for rows in arrays.cuts(arrays.sizes(piece), most=len(piece)))
