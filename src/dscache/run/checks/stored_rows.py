"""Computes a few of the stored rows of another version again, and notes how they compare. `refusal.py` judges that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from dscache.execute.per_row import CannotPair
from dscache.observe.reads import Read
from dscache.plan import Plan, match
from dscache.plan.calls import column
from dscache.plan.done import expand
from dscache.plan.signatures import NOTHING_READ, signatures_in, union
from dscache.run.candidates import is_uneven
from dscache.run.checks.recompute import (
    MEASURED_ROWS,
    Recomputed,
    Rows,
    assembled,
    first_difference,
    produced,
    recompute,
)
from dscache.run.context import Context
from dscache.step import MapStep, Step
from dscache.step.sources.spans import Spans
from dscache.store.cache import Version
from dscache.store.format import Signature
from dscache.tables import arrays, hf

TRIED_ROWS = 8  # Or one batch, or one part of a generator.
COUNT = ""  # Among the columns that vary: the count of output rows.


@dataclass(frozen=True)
class Recheck:
    """What came of computing a few stored calls again."""

    difference: Callable[[Collection[str]], str | None]  # Where the stored values differ, outside some columns.
    types: tuple[dict[str, hf.Feature], dict[str, hf.Feature]]  # Of the stored rows' columns, and of today's.
    new_file: str | None  # A file that today's code reads for one row, and that no stored call read.
    reads: list[Read]  # The files and variables that all of today's calls depend on.
    newly_read: Signature  # What today's calls saw of their rows, where that is more than the stored ones saw.
    varying: Callable[[], set[str]]  # The columns in which the function differs from itself. This costs a second try.


def recheck(context: Context, found: Plan) -> Recheck:
    """Compute a few of the finished calls of `found` again. An error of the function is raised."""
    step = context.step
    if not isinstance(step, MapStep):
        return _compare(context, step, found, found.finished().spread(1))
    calls = _telling_calls(step, found)
    try:
        alone = is_uneven(context.version.row_check(), found.chunks)
        return _compare(context, replace(step, alone=alone), found, calls)
    except CannotPair:
        return _compare(context, replace(step, alone=True), found, calls)


def spread_rows(calls: Spans, rows: int) -> np.ndarray:
    """Calls from the first to the last that have about this many rows together."""
    return calls.spread(max(rows * len(calls) // calls.rows, 1))


def _telling_calls(step: MapStep, found: Plan) -> np.ndarray:
    """The calls to try. They include the largest and the smallest row, as a new limit may show in no other."""
    finished = found.finished()
    read = {name for signature in signatures_in(found.chunks).values() for name in signature.read}
    measured, evenly = spread_rows(finished, MEASURED_ROWS), spread_rows(finished, TRIED_ROWS)
    sizes = _largest_rows(step, read, measured)
    extremes = measured[[sizes.argmax(), sizes.argmin()]] if sizes.max() > sizes.min() else measured[:0]
    chosen = list(dict.fromkeys(map(tuple, np.concatenate([extremes, evenly[::-1]]).tolist())))
    return np.array(sorted(chosen[: len(evenly)]))


def _largest_rows(step: MapStep, read: set[str], calls: np.ndarray) -> np.ndarray:
    """The bytes of the largest row in each call."""
    found = []
    for view, _, own in step.source.by_split(calls):
        lengths = own[:, 1] - own[:, 0]
        sizes = view.sizes(read & view.features.keys(), arrays.ranges(own[:, 0], lengths))
        found.append(np.maximum.reduceat(sizes, arrays.running(lengths)[:-1]))
    return np.concatenate(found)


def _compare(context: Context, step: Step, found: Plan, calls: np.ndarray) -> Recheck:
    stored, stamps = match(step, found.chunks, Spans.of(calls)), context.capture.clock.stamped
    # The values of `row_index` depend on the batch, and are worked out anew for every result.
    names = produced(found.chunks) - {step.options.row_index}
    with context.version.scratch() as scratch:  # Before any call, which may overwrite a file that these created.
        before = _leaves(Recomputed(step, scratch, found.chunks, None).outputs(calls, names), stamps)
        stored_types = _features(step, stored, scratch)
    with recompute(context, step, calls) as first:
        first.raise_error()
        fresh = match(step, first.chunks, Spans.of(calls))
        names |= produced(first.chunks) - {step.options.row_index}
        today = _leaves(first.outputs(calls, names), stamps)
        shared = list(dict.fromkeys(read for chunk in first.chunks for read in chunk.reads))
        known = {read.name for read in (*stored.reads, *shared)}
        return Recheck(
            difference=partial(_describe_difference, step, calls, before, today),
            types=(stored_types, _features(step, fresh, first.scratch)),
            new_file=next((read.name for read in fresh.reads if read.name not in known), None),
            reads=shared,
            newly_read=_newly_read(step, stored, fresh),
            varying=partial(_varying, context, step, calls, today, names),
        )


def _leaves(outputs: list[Rows | None], but: Collection[str]) -> list[Rows]:
    """The rows of some calls, with each entry of a dict as a column such as "reply.text", and without some of those."""

    def flat(row: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in row.items():
            if (name := f"{prefix}{key}") not in but:
                yield from flat(value, f"{name}.") if isinstance(value, dict) and value else [(name, value)]

    return [[dict(flat(row, "")) for row in rows or []] for rows in outputs]


def _features(step: Step, plan: Plan, scratch: Version) -> dict[str, hf.Feature]:
    views = [] if plan.is_empty else assembled(step, plan, scratch)
    return {name: feature for view in views for name, feature in view.features.items()}


def _newly_read(step: Step, stored: Plan, fresh: Plan) -> Signature:
    if not isinstance(step, MapStep):
        return NOTHING_READ
    old, new = (_signature_by_position(plan) for plan in (stored, fresh))
    return union([NOTHING_READ, *(new[at] for at in new.keys() & old.keys() if union([old[at], new[at]]) != old[at])])


def _signature_by_position(plan: Plan) -> dict[int, Signature]:
    signatures, calls = signatures_in(plan.chunks), chain.from_iterable(expand(plan.done, plan.chunks))
    return {int(it["start"]): signatures[column(plan.chunks[it["chunk"]], "signature")[it["call"]]] for it in calls}


def _varying(context: Context, step: Step, calls: np.ndarray, today: list[Rows], names: set[str]) -> set[str]:
    with recompute(context, step, calls) as second:
        second.raise_error()
        again = _leaves(second.outputs(calls, names), context.capture.clock.stamped)
    names = {name for rows in (*today, *again) for row in rows for name in row}
    if list(map(len, today)) != list(map(len, again)):
        return {COUNT, *names}
    return {name for name in names if _describe_difference(step, calls, today, again, names - {name})}


def _describe_difference(
    step: Step, calls: np.ndarray, before: list[Rows], now: list[Rows], but: Collection[str]
) -> str | None:
    before, now = (
        [[{n: v for n, v in row.items() if n not in but} for row in rows] for rows in it] for it in (before, now)
    )
    everything = list(chain.from_iterable(now))
    for (start, stop), old, new in zip(calls.tolist(), before, now):
        if found := first_difference(old, new, among=everything):
            if isinstance(step, MapStep) and len(old) == len(new) == stop - start:
                start, stop = start + found.row, start + found.row + 1
            return f"for {step.source.place(start, stop)}, {found.describe('before', 'now')}"
    return None
