"""Computes and matches 128-bit digests of Arrow values in bulk. Slicing, chunking and padding never change a digest."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from dscache.tables import arrays

Digests = np.ndarray  # Two rows of uint64, with one column for each digest.
SHORT_SPAN_BYTES = 1024  # Up to this average, copying spans is quicker than making a view of each.


class Leaf(NamedTuple):
    """A flat buffer of an array, and where each span of rows starts in it. No bounds means one item a row."""

    items: np.ndarray
    bounds: np.ndarray | None
    is_mask: bool = False


def leaves(array: pa.Array, bounds: np.ndarray | None) -> Iterator[Leaf]:
    """Take a nested array apart into the flat buffers that are hashed."""
    array = arrays.plain(array)
    kind, nulls = array.type, arrays.null_mask(array)
    yield Leaf(nulls if array.null_count else nulls[:0], bounds, is_mask=True)
    if pa.types.is_struct(kind):
        for field in array.flatten():
            yield from leaves(field, bounds)
    elif arrays.is_list(kind):
        items, offsets = arrays.unnest(array)
        yield Leaf(np.diff(offsets), bounds)
        yield from leaves(items, offsets if bounds is None else offsets[bounds])
    elif arrays.is_text(kind) or arrays.is_bytes(kind):
        array = array.fill_null(pa.scalar(b"").cast(kind)) if array.null_count else array
        offsets = arrays.offsets_of(array)
        yield Leaf(np.diff(offsets), bounds)
        yield Leaf(np.frombuffer(array.buffers()[2] or b"", np.uint8), offsets if bounds is None else offsets[bounds])
    elif not pa.types.is_null(kind):
        yield Leaf(_fixed_items(array, nulls), bounds)


def _fixed_items(array: pa.Array, nulls: np.ndarray) -> np.ndarray:
    if pa.types.is_boolean(array.type):
        return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False)).view(np.uint8)
    width = arrays.width(array.type)
    dtype = f"<u{width}" if width in (1, 2, 4, 8) else f"V{width}"
    items = np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * width if len(array) else 0)
    if array.null_count:
        items = items.copy()
        items[nulls] = np.zeros(1, dtype)
    return items


def seeded(seed: str, count: int) -> Digests:
    """Make `count` copies of a digest that is given in hexadecimal."""
    return np.repeat(_from_bytes(bytes.fromhex(seed)), count, axis=1)


def absorb(state: Digests, words: np.ndarray) -> None:
    """Mix a word or a digest into each digest: exclusive or, then a permutation of all 128 bits."""
    state[: words.ndim] ^= words.astype(np.uint64, copy=False)
    for target, other in ((1, 0), (0, 1), (1, 0)):
        mixed = state[other] + np.uint64(0x9E3779B97F4A7C15)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            mixed ^= mixed >> np.uint64(31)
            mixed *= np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(31)
        state[target] += mixed


def absorb_array(state: Digests, array: pa.Array, bounds: np.ndarray | None = None) -> None:
    """Mix each row of an array, or each span between bounds, into its digest."""
    for depth, leaf in enumerate(leaves(array, bounds)):
        if leaf.is_mask:
            _absorb_nulls(state, leaf, depth)
        elif leaf.bounds is None and leaf.items.dtype.kind != "V":
            absorb(state, leaf.items)
        else:
            absorb(state, _hash_spans(leaf))


def _absorb_nulls(state: Digests, leaf: Leaf, depth: int) -> None:
    """Mix the places of nulls into the digests of the rows that have any."""
    if not len(leaf.items):
        return
    affected = leaf.items if leaf.bounds is None else np.diff(arrays.running(leaf.items)[leaf.bounds]) > 0
    marked = state.copy()
    absorb(marked, seeded(f"{depth:016x}{'f' * 16}", state.shape[1]))
    if leaf.bounds is not None:
        absorb(marked, _hash_spans(leaf))
    np.copyto(state, marked, where=affected)


def _hash_spans(leaf: Leaf) -> Digests:
    data = np.ascontiguousarray(leaf.items).view(np.uint8)
    edges = (np.arange(len(leaf.items) + 1) if leaf.bounds is None else leaf.bounds) * leaf.items.itemsize
    count = len(edges) - 1
    spans: Iterator[Any]
    if edges[-1] - edges[0] < SHORT_SPAN_BYTES * count:
        spans = map(io.BytesIO(data[edges[0] : edges[-1]].data).read, np.diff(edges).tolist())
    else:
        view, places = data.data, edges.tolist()
        spans = (view[start:stop] for start, stop in zip(places, places[1:]))
    found = io.BytesIO()
    found.writelines(map(xxhash.xxh3_128_digest, spans))  # Unlike `join`, this lets go of each before making the next.
    return _from_bytes(found.getvalue())


def _from_bytes(data: bytes) -> Digests:
    return np.frombuffer(data, "<u8").reshape(-1, 2).T


def row_digests(array: pa.Array) -> Digests:
    state = seeded("0" * 32, len(array))
    absorb_array(state, array)
    return state


def absorb_pieces(state: Digests, pieces: list[pa.Array]) -> None:
    """Mix several arrays into a single digest, for a batch that is too large for one array."""
    hasher = xxhash.xxh3_128()
    for piece in pieces:
        hasher.update(row_digests(piece).T.tobytes())
    absorb(state, _from_bytes(hasher.digest()))


def digest_chunks(chunks: list[pa.Array]) -> str:
    """One quick digest of a whole column. It may differ for equal values that are chunked differently."""
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        for cut in arrays.cuts(arrays.sizes(chunk), most=1 << 20):
            for leaf in leaves(chunk[cut], np.array([0, cut.stop - cut.start])):
                assert leaf.bounds is not None
                items = np.ascontiguousarray(leaf.items[leaf.bounds[0] : leaf.bounds[1]])
                hasher.update(len(items).to_bytes(8, "little"))
                hasher.update(items.view(np.uint8).data)
    return hasher.hexdigest()


def occurrences(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = _stable_order(values)
    counts = np.empty(len(values), np.int64)
    counts[order] = _ranks(values[order])
    return counts


def _ranks(ordered: np.ndarray) -> np.ndarray:
    places = np.arange(len(ordered))
    firsts = places.copy()
    firsts[1:][ordered[1:] == ordered[:-1]] = 0
    places -= np.maximum.accumulate(firsts, out=firsts)
    return places


def _stable_order(values: np.ndarray) -> np.ndarray:
    """The stable order that sorts values. The much faster unstable sort is used if no two are equal."""
    order = np.argsort(values)
    ordered = values[order]
    return np.argsort(values, kind="stable") if (ordered[1:] == ordered[:-1]).any() else order


def match(wanted: Digests, stored: Digests, *, share: bool = False) -> np.ndarray:
    """Find the place of each wanted digest among the stored ones, or -1. Equal digests take the stored places in turn,
    or with `share` all take the first.
    """
    found = np.full(wanted.shape[1], -1)
    if not stored.shape[1]:
        return found
    places, order = _stable_order(stored[0]), _stable_order(wanted[0])
    low, asked = stored[0][places], wanted[0][order]
    turns = np.searchsorted(low, asked) + (0 if share else _ranks(asked))
    is_inside, turns = turns < len(low), np.minimum(turns, len(low) - 1)
    is_equal = is_inside & (low[turns] == asked) & (stored[1][places[turns]] == wanted[1][order])
    found[order[is_equal]] = places[turns[is_equal]]
    return found


class DigestFilter:
    """A Bloom-like filter on the low words of digests: it passes every one that was added, and few others."""

    SLOTS_EACH = 16
    MOST_SLOTS = 1 << 25

    def __init__(self, count: int) -> None:
        self._slots = np.zeros(min(1 << (self.SLOTS_EACH * count).bit_length(), self.MOST_SLOTS), bool)

    @classmethod
    def of(cls, low: np.ndarray) -> DigestFilter:
        found = cls(len(low))
        found.add(low)
        return found

    def add(self, low: np.ndarray) -> None:
        self._slots[self._places(low)] = True

    def may_have(self, low: np.ndarray) -> np.ndarray:
        return np.asarray(self._slots[self._places(low)])

    def _places(self, low: np.ndarray) -> np.ndarray:
        return np.asarray(low.view(np.int64) & (len(self._slots) - 1))
