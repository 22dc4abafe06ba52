"""Before rows of another version may serve, a few of them are computed again and compared."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from dscache.execute.per_row import CannotPair
from dscache.observe.reads import Read
from dscache.plan import Plan
from dscache.plan.signatures import signatures_in
from dscache.run.context import Context
from dscache.run.stored import goes_alone
from dscache.run.trials import MEASURED_ROWS, Rows, difference, outputs, produced, trial
from dscache.sources.spans import Spans
from dscache.step import MapStep, Step
from dscache.tables import arrays

TRIED_ROWS = 8  # Or one batch, or one part of a generator.


@dataclass(frozen=True)
class Recheck:
    problem: str | None  # Where the stored rows differ from today's, and how.
    samples: bool  # They differ, but so does the function from itself.
    reads: list[Read]  # The files and variables that all of today's calls depend on.


def recheck(context: Context, found: Plan) -> Recheck:
    """Compute a few of the finished calls of `found` again. An error of the function is raised."""
    step = context.step
    if not isinstance(step, MapStep):
        return _compare(context, step, found, found.finished().spread(1))
    calls = _telling_calls(step, found)
    try:
        return _compare(context, replace(step, alone=goes_alone(context.version, found.chunks)), found, calls)
    except CannotPair:
        return _compare(context, replace(step, alone=True), found, calls)


def spread_rows(calls: Spans, rows: int) -> np.ndarray:
    """Calls from the first to the last that have about this many rows together."""
    return calls.spread(max(rows * len(calls) // calls.rows, 1))


def _telling_calls(step: MapStep, found: Plan) -> np.ndarray:
    """The largest row and the smallest come first, since a new limit or special case may show in no other."""
    finished = found.finished()
    read = {name for signature in signatures_in(found.chunks).values() for name in signature.read}
    measured, evenly = spread_rows(finished, MEASURED_ROWS), spread_rows(finished, TRIED_ROWS)
    sizes = _largest_rows(step, read, measured)
    extremes = measured[[sizes.argmax(), sizes.argmin()]] if sizes.max() > sizes.min() else measured[:0]
    chosen = list(dict.fromkeys(map(tuple, np.concatenate([extremes, evenly[::-1]]).tolist())))
    return np.array(sorted(chosen[: len(evenly)]))


def _largest_rows(step: MapStep, read: set[str], calls: np.ndarray) -> np.ndarray:
    """For each call, the bytes of its largest row."""
    found = []
    for view, _, own in step.source.by_split(calls):
        lengths = own[:, 1] - own[:, 0]
        sizes = view.sizes(read & view.features.keys(), arrays.ranges(own[:, 0], lengths))
        found.append(np.maximum.reduceat(sizes, arrays.running(lengths)[:-1]))
    return np.concatenate(found)


def _compare(context: Context, step: Step, found: Plan, calls: np.ndarray) -> Recheck:
    with trial(context, step, calls) as first:
        first.raise_error()
        # The values of `row_index` depend on the batch, and are worked out anew for every result.
        names = produced(found.chunks + first.chunks) - {step.options.row_index}
        stored = [outputs(step, found.chunks, call[None], first.scratch, names) or [] for call in calls]
        today = [rows or [] for rows in first.outputs(calls, names)]
    reads = list(dict.fromkeys(read for chunk in first.chunks for read in chunk.reads))
    if not (problem := _first_difference(step, calls, stored, today)):
        return Recheck(None, False, reads)
    with trial(context, step, calls) as second:
        second.raise_error()
        again = [rows or [] for rows in second.outputs(calls, names)]
    samples = _first_difference(step, calls, today, again) is not None
    return Recheck(None if samples else problem, samples, reads)


def _first_difference(step: Step, calls: np.ndarray, before: list[Rows], now: list[Rows]) -> str | None:
    everything = list(chain.from_iterable(now))
    for (start, stop), old, new in zip(calls.tolist(), before, now):
        if found := difference(old, new, among=everything):
            if isinstance(step, MapStep) and len(old) == len(new) == stop - start:
                start, stop = start + found.row, start + found.row + 1
            return f"for {step.source.place(start, stop)}, {found.describe('before', 'now')}"
    return None
