"""Walks through two lined-up results a window of input rows at a time, and finds the output rows to compare."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dscache.diffs.sides import Side
from dscache.plan import Done
from dscache.plan.done import DONE, expand
from dscache.tables import arrays, spool

WINDOW = 1 << 16  # Output rows.


@dataclass(frozen=True)
class RowLocations:
    """Some output rows: where each is stored, and the position of the input row that it came from."""

    chunks: np.ndarray
    places: np.ndarray
    positions: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, chosen: np.ndarray | slice) -> RowLocations:
        return RowLocations(self.chunks[chosen], self.places[chosen], self.positions[chosen])


@dataclass(frozen=True)
class Groups:
    """Groups of input rows that both runs have reached, and at least one has a result for.

    A group is one row, unless a batch gave another count of rows than it got. Nothing then says which output came
    from which row, so that batch is a group.
    """

    starts: np.ndarray
    lengths: np.ndarray
    before: RowLocations
    after: RowLocations
    counts: tuple[np.ndarray, ...]  # Of each group's output rows, before and after.
    failed: tuple[np.ndarray, ...]  # Whether each group was skipped, before and after.

    def rows(self, mask: np.ndarray) -> int:
        """How many input rows some groups have."""
        return int(self.lengths[mask].sum())

    def each(self, chosen: np.ndarray, most: int) -> Iterator[Groups]:
        """Copy out each of the chosen groups, with its first `most` output rows."""
        edges = [arrays.running(counts[: chosen[-1] + 1]) for counts in self.counts] if len(chosen) else []
        for one in chosen[:, None]:
            old, new = (np.arange(it[one[0]], it[one[0] + 1])[:most] for it in edges)
            counts, failed = (tuple(side[one] for side in sides) for sides in (self.counts, self.failed))
            yield Groups(self.starts[one], self.lengths[one], self.before[old], self.after[new], counts, failed)


def side_by_side(before: Side, after: Side) -> Iterator[Groups]:
    outputs_a_row = max(int(side.done["outputs"].sum()) // max(side.plan.rows, 1) for side in (before, after))
    size, stop = max(WINDOW // max(outputs_a_row, 1), 1), 0
    end = max([0, *after.done["stop"][-1:].tolist(), *(after.failed[-1:] + 1).tolist()])
    while (start := _next_reached(after, stop, end)) < end:
        stop = min(start + size, end)
        while (further := max(_end_of_call(side.done, stop) for side in (before, after))) > stop:
            stop = further
        yield _grouped(_spread(before, start, stop), _spread(after, start, stop), start)


def _next_reached(side: Side, position: int, end: int) -> int:
    """The first position from one on whose row has finished or failed, or else `end`."""
    finished = side.done["start"][arrays.count_below(side.done["stop"], position + 1) :][:1]
    failed = side.failed[side.failed.searchsorted(position) :][:1]
    return max(position, min([end, *finished.tolist(), *failed.tolist()]))


def rows_between(side: Side, start: int, stop: int) -> RowLocations:
    """The output rows of the calls that start in a window."""
    return _spread(side, start, _end_of_call(side.done, stop)).rows


def _end_of_call(done: Done, position: int) -> int:
    """Move a position to the end of its batch, if it lies inside one whose rows cannot be told apart."""
    index = arrays.count_below(done["start"], position) - 1
    if index < 0 or done["stop"][index] <= position or done["is_even"][index]:
        return position
    return position + int(done["start"][index] - position) % int(done["size"][index])


@dataclass(frozen=True)
class _Spread:
    """One version's output rows in a window, with arrays that have an item for each input row there."""

    rows: RowLocations
    is_finished: np.ndarray
    is_failed: np.ndarray
    is_inside: np.ndarray  # Whether it belongs to the same group as the row before.
    counts: np.ndarray  # How many output rows it has. The first of a group has them all.


def _spread(side: Side, start: int, stop: int) -> _Spread:
    done = _ranges_in(side, start, stop)
    lengths, is_even = done["stop"] - done["start"], done["is_even"]
    covered = arrays.ranges(done["start"] - start, lengths)
    is_finished, is_inside = np.zeros(stop - start, bool), np.zeros(stop - start, bool)
    is_finished[covered] = True
    counts, positions = is_finished.astype(np.int64), covered + start
    if not is_even.all():
        is_inside[covered] = np.repeat(~is_even, lengths)
        counts[is_inside] = 0
        firsts = done["start"][~is_even] - start
        is_inside[firsts], counts[firsts] = False, done["outputs"][~is_even]
        positions = np.repeat(np.arange(start, stop), counts)
    outputs = done["outputs"].astype(np.int64)
    rows = RowLocations(
        np.repeat(done["chunk"], outputs), arrays.ranges(done["first"].astype(np.int64), outputs), positions
    )
    is_failed = np.zeros(stop - start, bool)
    is_failed[side.failed[slice(*side.failed.searchsorted([start, stop]))] - start] = True
    return _Spread(rows, is_finished, is_failed, is_inside, counts)


def _ranges_in(side: Side, start: int, stop: int) -> Done:
    """A side's ranges of calls within a window.

    Those with an output for each row are cut to the window, and any other call gets a range of its own if it starts
    there.
    """
    done = side.done[arrays.count_below(side.done["stop"], start + 1) : arrays.count_below(side.done["start"], stop)]
    if done["is_even"].all():
        done = done.copy()
    else:
        pieces = (calls[(calls["stop"] > start) & (calls["start"] < stop)] for calls in expand(done, side.chunks))
        done = spool.joined(list(pieces), DONE).copy()
        done = done[done["is_even"] | (done["start"] >= start)]
    early, late = np.maximum(start - done["start"], 0), np.maximum(done["stop"] - stop, 0)
    done["start"] += early
    done["first"] += early
    done["stop"] -= late
    done["outputs"] -= early + late
    return done


def _grouped(before: _Spread, after: _Spread, start: int) -> Groups:
    is_inside, failed = before.is_inside | after.is_inside, [before.is_failed, after.is_failed]
    is_shared = (before.is_finished & (after.is_finished | after.is_failed)) | (before.is_failed & after.is_finished)
    firsts, counts = np.flatnonzero(~is_inside), [before.counts, after.counts]
    lengths = np.diff(firsts, append=len(is_inside))
    if is_inside.any():
        is_shared, *failed = (np.logical_and.reduceat(each, firsts) for each in (is_shared, *failed))
        counts = [np.add.reduceat(each, firsts) for each in counts]
    if is_shared.all():
        return Groups(firsts + start, lengths, before.rows, after.rows, tuple(counts), tuple(failed))
    old, new = (side.rows[np.repeat(is_shared, each)] for side, each in zip((before, after), counts))
    shared = (tuple(each[is_shared] for each in sides) for sides in (counts, failed))
    return Groups(firsts[is_shared] + start, lengths[is_shared], old, new, *shared)
