"""Lines two results of a step up, so that one position means the same row in both.

Rows are paired by position if they have stayed in place, and otherwise by the values that their calls read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dscache.diffs.probes import MAPPING
from dscache.diffs.sides import Side
from dscache.plan import Done
from dscache.plan.calls import CallFlags, column, stored_calls
from dscache.plan.done import DONE, collapse, fields_of, one_each, spool_done
from dscache.plan.reads import ReadCheck
from dscache.plan.search import Search
from dscache.plan.signatures import digest_calls, signatures_in
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.spans import Spans
from dscache.store.chunks import Chunk
from dscache.tables import arrays, spool
from dscache.tables.digests import Digests, match

_CUTTING = ("batched", "batch_size", "per_row", "with_indices", "with_split")  # Options that go into a call's digest.
Agreement = Mapping[str, float] | None  # As from `probes.agreement`.


@dataclass(frozen=True)
class Paired:
    """Two results of a step in which one position means the same row."""

    before: Side
    after: Side
    is_complete: bool = True  # Every row that both results have could be paired.
    is_assumed: bool = False  # Rows with other input values are paired by position, with no column to vouch for it.
    gained: int = 0  # Rows that a generator's parts have gained at their ends.
    lost: int = 0


def is_in_place(before: Side, after: Side, agreement: Agreement) -> bool:
    """Whether both ran on the same input, or on inputs that have a column of ids or the like in common."""
    if before.identity is None or after.identity is None:
        return False
    return before.identity == after.identity or 1 in (agreement or {}).values()


def pair(before: Side, after: Side, source: DatasetSource | None, agreement: Agreement) -> Paired:
    """Line up two results of one kind. `source` is the later one's input, if that is still available."""
    if after.kind == "generator":
        return _pair_parts(before, after)
    if is_in_place(before, after, agreement):
        return Paired(before, after)
    is_alike = _have_equal_digests(before, after)
    source = None if is_alike else source  # Stored digests are quicker.
    earlier, sought = _by_digest(before, after, source)
    is_complete = bool(source) or is_alike
    found = earlier.plan.rows + len(earlier.failed)
    if found < sought and before.identity and after.identity:
        moved = found - _count_unmoved(before, earlier)
        if _seems_edited(before, after, found, moved, sought, agreement or {}):
            return Paired(before, after, is_assumed=found < min(before.plan.rows + len(before.failed), sought))
    return Paired(earlier, after, is_complete)


def _seems_edited(before: Side, after: Side, found: int, moved: int, sought: int, shares: Mapping[str, float]) -> bool:
    """Whether the rows with new values are the earlier rows, edited in place. `found` rows have values seen before."""
    old, new = before.split_sizes, after.split_sizes
    if old != new:  # A batch also gets a new digest when a row before it has gone.
        return bool(found) and not moved and old[:-1] == new[:-1] and "batch_size" not in before.settings
    are_others = bool(shares.keys() - before.columns_read) and max(shares.values()) <= 0.5
    is_reordered = MAPPING in shares or are_others
    return (bool(found) and not moved and MAPPING not in shares) or (not is_reordered and moved <= sought - found)


def _have_equal_digests(before: Side, after: Side) -> bool:
    """Whether both read the same columns in the same batches, so that equal rows have equal digests."""
    is_cut_alike = all(before.settings.get(name) == after.settings.get(name) for name in _CUTTING)
    old, new = (signatures_in(side.plan.used_chunks()).keys() for side in (before, after))
    return is_cut_alike and old == new


class _AsTheyWere(ReadCheck):
    """Accepts the calls of a result whatever became of their files, since a diff shows what a run gave then."""

    def __init__(self, side: Side) -> None:
        super().__init__()
        self._numbers = {chunk.stem: number for number, chunk in enumerate(side.chunks)}
        self.used = CallFlags(side.chunks, range(len(side.chunks)))
        self.used.set_ranges(side.done)

    def holding(self, chunk: Chunk, calls: np.ndarray) -> np.ndarray:
        return np.asarray(self.used.of_chunk(self._numbers[chunk.stem])[calls])


def _by_digest(before: Side, after: Side, source: DatasetSource | None) -> tuple[Side, int]:
    """The earlier result at the positions of equal rows in the later input, and how many rows were sought.

    Digests are taken of `source`, or without it from what the later result has stored.
    """
    step, check = before.step_on(source) if source else None, _AsTheyWere(before)
    failed = after.failed[: max((it.shape[1] for it in after.failed_digests.values()), default=0)]
    wanted = step.calls if step else Spans.joined([after.plan.finished(), Spans.of(failed[:, None] + [0, 1])])
    search = Search(before.chunks, _other_calls(before, check.used), share=before.input.distinct, with_halved=False)
    search.check, found = check, search.nothing_found(wanted)
    digesters = {
        number: partial(digest_calls, step, signature) if step else partial(_known_digests, after, number)
        for number, signature in signatures_in(before.plan.used_chunks()).items()
    }
    for number, digest in digesters.items():
        search.find(wanted, number, digest, found)
    done = spool_done(_as_ranges(wanted, found, check.used), before.chunks)
    failed = np.unique([*_once_failed(before, wanted, found, digesters)]).astype(np.int64)
    return replace(before, done=done, failed=failed), wanted.rows


def _once_failed(
    before: Side, wanted: Spans, found: np.ndarray, digesters: Mapping[int, Callable[[np.ndarray], Digests]]
) -> Iterator[int]:
    """Yield the positions of the wanted calls that the earlier result lacks because they failed."""
    for number, digests in before.failed_digests.items():
        for calls, records in zip(wanted.windows(size=arrays.WINDOW), spool.windows(found)):
            if len(calls := calls[~records["is_found"]]):
                yield from calls[match(digesters[number](calls), digests, share=True) >= 0, 0].tolist()


def _known_digests(side: Side, signature: int, calls: np.ndarray) -> Digests:
    """The digests that a side has stored for some positions, of calls or of rows that failed."""
    found = _stored_digests(side, calls)
    if (of_failed := side.failed_digests.get(signature)) is not None:
        _, places, numbers = np.intersect1d(calls[:, 0], side.failed[: of_failed.shape[1]], return_indices=True)
        found[:, places] = of_failed[:, numbers]
    return found


def _other_calls(side: Side, used: CallFlags) -> Done:
    """The calls in a side's chunks that are no part of its result. Their positions mean nothing."""

    def others(number: int) -> Done:
        calls = stored_calls(side.chunks[number], number, np.flatnonzero(~used.of_chunk(number)))
        return collapse(one_each(calls["call"], calls["call"] + 1, calls))

    return spool_done(map(others, range(len(side.chunks))), side.chunks)


def _as_ranges(wanted: Spans, found: np.ndarray, used: CallFlags) -> Iterator[Done]:
    for calls, records in zip(wanted.windows(size=arrays.WINDOW), spool.windows(found)):
        is_found = records["is_found"].copy()
        is_found[is_found] = used[records[is_found]]
        starts, stops = calls[is_found].T
        yield collapse(fields_of(starts, stops, records[is_found]))


def _count_unmoved(before: Side, earlier: Side) -> int:
    """How many rows of the looked-up calls lie where the earlier result itself has an equal call."""
    count = int(np.isin(earlier.failed, before.failed).sum())
    for calls in earlier.plan.finished().windows(size=arrays.WINDOW):
        is_same = (_stored_digests(before, calls) == _stored_digests(earlier, calls)).all(axis=0)
        count += int(np.diff(calls[is_same]).sum())
    return count


def _stored_digests(side: Side, calls: np.ndarray) -> Digests:
    """The stored digests of a side's calls at some positions, which must be in order. Zero where it has none."""
    starts, found = calls[:, 0], np.zeros((2, len(calls)), np.uint64)
    done = side.done[
        arrays.count_below(side.done["stop"], starts[0] + 1) : arrays.count_below(side.done["start"], starts[-1] + 1)
    ]
    firsts, stops = (np.searchsorted(starts, done[name]) for name in ("start", "stop"))
    if len(done):
        places, counts = arrays.ranges(firsts, stops - firsts), stops - firsts
        chunks, numbers, origins, sizes = (np.repeat(done[name], counts) for name in ("chunk", "call", "start", "size"))
        found[:, places] = _digests_at(side, chunks, numbers + (starts[places] - origins) // sizes)
    return found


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
