"""Compares the rows that two versions have both stored. It makes no call."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from dscache.plan import Plan, match
from dscache.plan.calls import STORED, stored_calls
from dscache.plan.reads import ReadCheck
from dscache.run.checks.recompute import Difference, Rows, assembled, first_difference, first_difference_in, produced
from dscache.step import Step
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import Shape
from dscache.tables import digests, spool

MOST_OTHER_CALLS = 20_000  # Of the calls for other inputs than today's, which are compared one by one.


def known_difference(step: Step, own: Plan, earlier: list[Chunk], scratch: Version, but: Collection[str]) -> str | None:
    """Say where today's version and an earlier one have stored different outputs for one call, outside some columns."""
    if not own.chunks:
        return None
    found = _in_the_input(step, own, earlier, scratch, but)
    if found is None and step.unit == "row":
        found = _in_other_inputs(own.chunks, earlier, but)
    return f"in a row that both versions have computed, {found.describe('before', 'now')}" if found else None


def _in_the_input(
    step: Step, own: Plan, earlier: list[Chunk], scratch: Version, but: Collection[str]
) -> Difference | None:
    """Compare the rows of today's input. They are paired by position, so the versions may read different columns."""
    theirs = match(step, earlier, own.finished())
    if theirs.is_empty:
        return None
    ours, names = match(step, own.chunks, theirs.finished()), produced(earlier + own.chunks).difference(but)
    splits = zip(assembled(step, theirs, scratch), assembled(step, ours, scratch))
    return next(filter(None, (first_difference_in(*pair, names, may_round=True) for pair in splits)), None)


def _in_other_inputs(own: list[Chunk], earlier: list[Chunk], but: Collection[str]) -> Difference | None:
    """Compare the calls that have the same digest in both versions, whichever input they were made for."""
    ours = spool.joined([stored_calls(chunk, number) for number, chunk in enumerate(own)], STORED)[:MOST_OTHER_CALLS]
    ours = ours[ReadCheck().holding_each(own, ours)]
    for chunk in earlier:
        theirs = stored_calls(chunk, 0)
        places = digests.match(*(np.stack([calls["low"], calls["high"]]) for calls in (ours, theirs)), share=True)
        pairs = np.flatnonzero(places >= 0)
        pairs = pairs[ReadCheck().holding(chunk, places[pairs])] if len(pairs) else pairs
        for old, new in zip(_outputs([chunk], theirs[places[pairs]]), _outputs(own, ours[pairs])):
            names = set(old[0]).intersection(new[0]).difference(but) if old and new else set()
            if found := first_difference(
                *([{name: row.get(name) for name in names} for row in it] for it in (old, new))
            ):
                return found
    return None


def _outputs(chunks: list[Chunk], calls: np.ndarray) -> Iterator[Rows]:
    """The values that each call has set."""
    tables = {number: chunks[number].outputs() for number in np.unique(calls["chunk"]).tolist()}
    shapes = {number: chunks[number].shapes(table) for number, table in tables.items()}
    for number, first, count in calls[["chunk", "first", "outputs"]].tolist():
        rows = range(first, first + count)
        keys = (Shape.from_json(chunks[number].legend["shapes"][str(shapes[number][row])]).keys for row in rows)
        yield [
            {key.name: tables[number][key.variant][row].as_py() for key in own if key.variant}
            for row, own in zip(rows, keys)
        ]
