"""Walks through two lined-up versions a window of input rows at a time, and finds the output rows to compare."""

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
    """Groups of input rows that both versions have a result for.

    A group is one row, unless a batch gave another count of rows than it got. Nothing then says which output came
    from which row, so that batch is a group.
    """

    starts: np.ndarray
    lengths: np.ndarray
    before: RowLocations
    after: RowLocations
    before_counts: np.ndarray  # Of output rows, for each group.
    after_counts: np.ndarray


def side_by_side(before: Side, after: Side) -> Iterator[Groups]:
    outputs_a_row = max(int(side.done["outputs"].sum()) // max(side.plan.rows, 1) for side in (before, after))
    size, start = max(WINDOW // max(outputs_a_row, 1), 1), 0
    while (index := arrays.count_below(after.done["stop"], start + 1)) < len(after.done):
        start = max(start, int(after.done["start"][index]))
        stop = min(start + size, int(after.done["stop"][-1]))
        while (further := max(_end_of_call(side.done, stop) for side in (before, after))) > stop:
            stop = further
        yield _grouped(_spread(before, start, stop), _spread(after, start, stop), start)
        start = stop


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
    return _Spread(rows, is_finished, is_inside, counts)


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
    is_inside, is_shared = before.is_inside | after.is_inside, before.is_finished & after.is_finished
    firsts, counts = np.flatnonzero(~is_inside), [before.counts, after.counts]
    lengths = np.diff(firsts, append=len(is_inside))
    if is_inside.any():
        is_shared = np.logical_and.reduceat(is_shared, firsts)
        counts = [np.add.reduceat(each, firsts) for each in counts]
    if is_shared.all():
        return Groups(firsts + start, lengths, before.rows, after.rows, *counts)
    old, new = (side.rows[np.repeat(is_shared, each)] for side, each in zip((before, after), counts))
    return Groups(firsts[is_shared] + start, lengths[is_shared], old, new, *(each[is_shared] for each in counts))
