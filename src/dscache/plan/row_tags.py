"""Tags tell apart rows that make equal calls, so that a refresh of one of them replaces the result of that one.

A row's tag is a digest of its plain columns, such as an id, and its place in the buffer that holds it. `select` and
`filter` change neither. Only a refresh stores tags.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import xor

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Value

from dscache.plan.calls import CallFlags, calls_taken, column
from dscache.plan.done import Done
from dscache.step import MapStep
from dscache.store.chunks import Chunk
from dscache.store.format import TAGS
from dscache.store.run_order import count_in, order_behind
from dscache.tables import arrays, digests, hf
from dscache.tables.view import DatasetView

CHOICES = (("values", "place"), ("values",), ("place",))  # A row is recognised by the first of these that fits.


def tags_column(view: DatasetView, rows: np.ndarray) -> pa.Array:
    """The tags of some rows of a split, as a chunk stores them."""
    fields = list(TAGS.type)
    return pa.StructArray.from_arrays([_FIELDS[field.name](view, rows) for field in fields], fields=fields)


def _values(view: DatasetView, rows: np.ndarray) -> np.ndarray:
    plain = (name for name, it in view.features.items() if isinstance(it, Value | ClassLabel))
    names = sorted(name for name in plain if "binary" not in str(view.column(name).type))
    state = np.zeros((2, len(rows)), np.uint64)
    for cut in arrays.cuts(view.sizes(names, rows)):
        for name in names:
            digests.absorb_array(state[:, cut], view.take(name, rows[cut]), None)
    return np.asarray(state[0])


def _places(view: DatasetView, rows: np.ndarray) -> np.ndarray:
    batches, starts = hf.batches_of(view.dataset.data)
    positions = view.underlying(rows)
    places = np.zeros(len(rows), np.int64)
    for number, members in arrays.groups(np.searchsorted(starts, positions, side="right") - 1):
        places[members] = positions[members] - starts[number] + batches[number].column(0).offset
    return (places + 1).astype(np.uint64)


_FIELDS = {"values": _values, "place": _places}


def tagged(
    step: MapStep, digest: Callable[[np.ndarray], digests.Digests], fields: tuple[str, ...], calls: np.ndarray
) -> digests.Digests:
    """The digests of some calls, with these fields of their tags mixed in."""
    found = digest(calls)
    splits = step.source.by_split(calls)
    found[0] ^= np.concatenate(
        [reduce(xor, (_FIELDS[it](view, own[:, 0]) for it in fields)) for view, _, own in splits]
    )
    return found


def of_chunk(chunk: Chunk, fields: tuple[str, ...]) -> np.ndarray:
    """The number that `tagged` mixes into the digest of each stored call. An untagged one matches no row."""
    if (stored := chunk.tags()) is None:
        return np.full(len(chunk.calls("low")), 1 << 63, np.uint64)
    return np.asarray(reduce(xor, (stored.field(name).fill_null(0).to_numpy() for name in fields)))


def are_needed(done: Done, chunks: list[Chunk]) -> bool:
    """Whether calls must be looked up by tags: a plan uses one that equals a call of a later refresh."""
    if not (refreshes := set(filter(order_behind(chunks).is_finished_refresh, (chunk.run for chunk in chunks)))):
        return False
    used = np.flatnonzero(calls_taken(done, chunks)).tolist()
    older = [number for number in used if chunks[number].run < max(refreshes)]
    taken = CallFlags(chunks, older)
    taken.set_ranges(done)
    for refresh in sorted(refreshes) if older else ():
        renewed = [column(it, "low") for it in chunks if it.run == refresh and it.tags() is not None]
        ordered = np.sort(np.concatenate([np.empty(0, np.uint64), *renewed]))
        for number, calls in taken.flagged() if len(ordered) else ():
            if chunks[number].run < refresh and count_in(ordered, column(chunks[number], "low")[calls]).any():
                return True
    return False
