"""Lines two versions of a step up, so that one position means the same row in both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dscache.diffs.sides import Side
from dscache.plan import Done
from dscache.plan.calls import column
from dscache.plan.done import DONE, collapse, fields_of, merge, spool_done, until
from dscache.plan.reads import ReadCheck
from dscache.plan.search import Search
from dscache.plan.signatures import signatures_in
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.spans import Spans
from dscache.store.chunks import Chunk
from dscache.tables import arrays, spool
from dscache.tables.digests import Digests

_CUTTING = ("batched", "batch_size", "per_row", "with_indices", "with_split")  # Options that go into a call's digest.


def is_lined_up(before: Side, after: Side) -> bool:
    """Whether both versions ran on the same input, so that their positions match already."""
    return before.identity is not None and before.identity == after.identity


def have_equal_digests(before: Side, after: Side) -> bool:
    """Whether both versions read the same columns in the same batches, so that equal rows have equal digests."""
    is_cut_alike = all(before.settings.get(name) == after.settings.get(name) for name in _CUTTING)
    return is_cut_alike and signatures_in(before.chunks).keys() == signatures_in(after.chunks).keys()


@dataclass(frozen=True)
class Paired:
    """Two versions of a step in which one position means the same row."""

    before: Side
    after: Side
    is_complete: bool = True  # Every row that both versions have could be paired.
    has_row_numbers: bool = True  # Positions are those of the step's last input.
    gained: int = 0  # Rows that a generator's parts have gained at their ends.
    lost: int = 0


def pair(before: Side, after: Side, source: DatasetSource | None) -> Paired:
    """Line up two versions of one kind. `source` is the later one's input, if that is still available."""
    if after.kind == "generator":
        return _pair_parts(before, after)
    if is_lined_up(before, after):
        return Paired(before, after)
    is_alike, has_row_numbers = have_equal_digests(before, after), after.identity is not None
    earlier = before.matched_with(source) if source and not is_alike else _by_digest(before, after)
    return Paired(earlier, after, bool(source) or is_alike, has_row_numbers)


class _AsTheyWere(ReadCheck):
    """Accepts every call of a result whatever became of its files, since a diff shows what a version gave then."""

    def __init__(self, side: Side) -> None:
        super().__init__()
        self._used = {chunk.stem for chunk in side.plan.used_chunks()}

    def holding(self, chunk: Chunk, calls: np.ndarray) -> np.ndarray:
        return np.full(len(calls), chunk.stem in self._used)


def _by_digest(before: Side, after: Side) -> Side:
    """Look up the earlier version's calls for the later one's rows by digest, from the first row that moved."""
    position = _first_moved(before, after)
    unmoved, wanted = until(before.done, position, before.chunks), after.plan.finished().from_position(position)
    search = Search(before.chunks, unmoved, share=before.input.distinct, with_halved=False)
    search.check, found = _AsTheyWere(before), search.nothing_found(wanted)
    for signature in search.signatures():
        search.find(wanted, signature, partial(_stored_digests, after), found)
    looked_up = spool_done(_as_ranges(wanted, found), before.chunks)
    return replace(before, done=merge([unmoved, looked_up], before.chunks))


def _first_moved(before: Side, after: Side) -> int:
    """The position up to which both versions have the same calls."""
    position = 0
    for old, new in zip(*(side.plan.finished().windows(size=arrays.WINDOW) for side in (before, after))):
        old, new = old[: len(new)], new[: len(old)]
        is_same = (old[:, 0] == new[:, 0]) & (_stored_digests(before, old) == _stored_digests(after, new)).all(axis=0)
        if not is_same.all():
            first = int(is_same.argmin())
            return int(min(old[first, 0], new[first, 0]))
        position = int(new[-1, 1])
    return position


def _as_ranges(wanted: Spans, found: np.ndarray) -> Iterator[Done]:
    for calls, records in zip(wanted.windows(size=arrays.WINDOW), spool.windows(found)):
        starts, stops = calls[records["is_found"]].T
        yield collapse(fields_of(starts, stops, records[records["is_found"]]))


def _stored_digests(side: Side, calls: np.ndarray) -> Digests:
    """The stored digests of some of a side's calls, which must be given in order of position."""
    starts = calls[:, 0]
    done = side.done[
        arrays.count_below(side.done["stop"], starts[0] + 1) : arrays.count_below(side.done["start"], starts[-1] + 1)
    ]
    counts = np.diff(np.searchsorted(starts, done["start"]), append=len(starts))
    chunks, firsts, first_starts, sizes = (np.repeat(done[name], counts) for name in ("chunk", "call", "start", "size"))
    return _digests_at(side, chunks, firsts + (starts - first_starts) // sizes)


def _digests_at(side: Side, chunks: np.ndarray, numbers: np.ndarray) -> Digests:
    found = np.empty((2, len(numbers)), np.uint64)
    for chunk, places in arrays.groups(chunks):
        for half, name in enumerate(("low", "high")):
            found[half, places] = column(side.chunks[chunk], name)[numbers[places]]
    return found


def _pair_parts(before: Side, after: Side) -> Paired:
    """Line up a generator's parts by their arguments, and their rows by order. Output rows become positions."""
    earlier: defaultdict[int, list[Done]] = defaultdict(list)
    for digest, buffers in _parts(before):
        earlier[digest].append(buffers)
    old, new, position, gained, lost = [], [], 0, 0, 0
    for digest, buffers in _parts(after):
        rows = int(buffers["outputs"].sum())
        new.append(_as_rows(buffers, position, rows))
        if earlier[digest]:
            twin = earlier[digest].pop(0)
            old.append(_as_rows(twin, position, rows))
            growth = rows - int(twin["outputs"].sum())
            gained, lost = gained + max(growth, 0), lost + max(-growth, 0)
        position += rows
    before, after = replace(before, done=spool.joined(old, DONE)), replace(after, done=spool.joined(new, DONE))
    return Paired(before, after, gained=gained, lost=lost)


def as_rows(side: Side) -> Side:
    """Renumber a generator's calls, so that its output rows count as positions."""
    return replace(side, done=_as_rows(side.done, 0, int(side.done["outputs"].sum())))


def _parts(side: Side) -> Iterator[tuple[int, Done]]:
    """Yield the low word of each part's digest, with the part's buffers."""
    halves = _digests_at(side, side.done["chunk"], side.done["call"])[0]
    for _, places in arrays.groups(side.done["start"]):
        yield int(halves[places[0]]), side.done[places]


def _as_rows(buffers: Done, position: int, most: int) -> Done:
    edges, done = position + np.minimum(arrays.running(buffers["outputs"]), most), buffers.copy()
    done["start"], done["stop"], done["outputs"] = edges[:-1], edges[1:], np.diff(edges)
    done["size"], done["is_even"] = 1, True
    return done[done["outputs"] > 0]
