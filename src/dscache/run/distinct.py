"""`distinct`: makes one call of each kind, in rounds, since only a call shows which columns make rows equal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dscache.plan import Plan, match
from dscache.plan.signatures import digest_calls, signatures_in
from dscache.step import MapStep
from dscache.step.sources.spans import Spans
from dscache.store.format import Signature
from dscache.tables import arrays

MOST_ROUNDS = 8  # One for each set of columns that calls read, and more for calls whose first of a kind failed.


def in_rounds(step: MapStep, plan: Plan, wanted: Spans | None, execute: Callable[[Plan], Plan]) -> Plan:
    """Make one call of each kind, see which other calls that has served, and go on with the rest."""
    tried: list[Signature] = []
    waiting = plan.missing.listed()  # The calls that have been neither made nor served.
    for number in range(MOST_ROUNDS):
        if (signature := _next_signature(plan, tried)) is not None:
            chosen = _one_of_each(step, signature, waiting)
        else:  # None has finished yet. If the first failed, its neighbours are likely to be equal to it.
            chosen = waiting[[number * len(waiting) // MOST_ROUNDS]]
        waiting = waiting[~np.isin(waiting[:, 0], chosen[:, 0])]
        finished = execute(replace(plan, missing=Spans.of(chosen)))
        plan = match(step, finished.chunks, wanted)
        if plan.rows < finished.rows:  # What was just read has changed, so no call can stand for another.
            plan = finished
            break
        waiting = _still_missing(plan, waiting)
        if not len(waiting):
            break
    return execute(replace(plan, missing=Spans.of(waiting))) if len(waiting) else plan


def _still_missing(plan: Plan, waiting: np.ndarray) -> np.ndarray:
    """The plan's missing calls that lie inside the `waiting` ones. They may be halves, if an equal batch has failed."""
    missing = plan.missing.listed()
    return missing[np.isin(missing[:, 0], arrays.ranges(waiting[:, 0], waiting[:, 1] - waiting[:, 0]))]


def _next_signature(plan: Plan, tried: list[Signature]) -> Signature | None:
    """Add to `tried` the smallest new set of columns that finished calls have read, and return the last in `tried`."""
    known = sorted(signatures_in(plan.chunks).values(), key=lambda signature: len(signature.read))
    tried += [signature for signature in known if signature not in tried][:1]
    return tried[-1] if tried else None


def _one_of_each(step: MapStep, signature: Signature, calls: np.ndarray) -> np.ndarray:
    _, firsts = np.unique(digest_calls(step, signature, calls), axis=1, return_index=True)
    return calls[np.sort(firsts)]
