"""What a call looked at, and the digest of that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.engine.slabs import LISTED, Slab
from dscache.files import digest_json
from dscache.tables import arrays, digests
from dscache.tables.view import DatasetView


def short_id(value: object) -> int:
    return int(digest_json(value)[:15], 16)


@dataclass(frozen=True)
class Signature:
    """The columns that a call read, the other names that it tested, and whether it listed all names."""

    read: tuple[str, ...]
    tested: tuple[str, ...]
    listed: bool

    def to_json(self) -> list[Any]:
        return [list(self.read), list(self.tested), self.listed]

    @classmethod
    def from_json(cls, data: list[Any]) -> Signature:
        return cls(tuple(data[0]), tuple(data[1]), data[2])

    def fits(self, source: DatasetView) -> bool:
        return all(name in source.features for name in self.read)


def observed(slab: Slab, calls: np.ndarray) -> Iterator[tuple[Signature, np.ndarray]]:
    """Each signature among some finished calls, with their places in `calls`."""
    readers = {name: np.frombuffer(seen, np.uint8)[calls] for name, (_, seen) in sorted(slab.items())}
    labels = np.zeros(len(calls), np.int64)
    if slab.asked:
        kinds: dict[frozenset[str | None], int] = {}
        asked = (frozenset(slab.asked.get(call, ())) for call in calls.tolist())
        labels = np.array([kinds.setdefault(names, len(kinds)) for names in asked], np.int64)
    for flags in readers.values():
        if flags.any() and not flags.all():
            labels = np.unique(labels * 2 + flags, return_inverse=True)[1]
    for _, places in arrays.groups(labels):
        read = tuple(name for name, flags in readers.items() if flags[places[0]])
        names = slab.asked.get(int(calls[places[0]]), set())
        if not read:  # It may draw a random number or ask a server, so the whole row tells it from other calls.
            yield Signature(tuple(sorted(slab.source.features)), (), True), places
        elif LISTED in names:
            yield Signature(read, (), True), places
        else:
            tested = sorted(name for name in names if name is not None and name not in read)
            yield Signature(read, tuple(tested), False), places


def call_digests(
    slab: Slab, signature: Signature, calls: np.ndarray, *, with_indices: bool, split: str | None
) -> digests.Digests:
    source = slab.source
    header = [
        [[name, source.feature_texts[name]] for name in signature.read],
        [[name, name in source.features] for name in signature.tested],
        list(source.features) if signature.listed else None,
        split,
    ]
    state = digests.seeded(digest_json(header), len(calls))
    for name in signature.read:
        for cut, column in slab.runs(name, calls):
            if isinstance(column, pa.ChunkedArray):
                digests.absorb_pieces(state[:, cut], column.chunks)
            else:
                bounds = arrays.running(slab.lengths[calls[cut]]) if slab.batched else None
                digests.absorb_array(state[:, cut], column, bounds)
    if slab.batched:
        digests.absorb(state, slab.lengths[calls])
    if with_indices:
        digests.absorb(state, slab.starts[calls])
    return state
