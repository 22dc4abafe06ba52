"""Under `distinct`, equal calls share one result. Which are equal shows only once a call has said what it reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dscache.plan import Plan, match
from dscache.plan.signatures import digest_calls, signatures_in
from dscache.sources.spans import Spans
from dscache.step import MapStep
from dscache.store.format import Signature
from dscache.tables import arrays

MOST_ROUNDS = 8  # One for each set of columns that calls read, and more for calls whose first of a kind failed.


def in_rounds(step: MapStep, plan: Plan, execute: Callable[[Plan], Plan]) -> Plan:
    """Make one call of each kind, see which other calls that has served, and go on with the rest."""
    tried: list[Signature] = []
    called = np.zeros(0, np.int64)  # Positions. Those still missing have failed.
    waiting = plan.missing.listed()
    for _ in range(MOST_ROUNDS):
        chosen = _one_of_each(step, waiting, _next_signature(plan, tried))
        finished = execute(replace(plan, missing=Spans.of(chosen)))
        plan = match(step, finished.chunks)
        if plan.rows < finished.rows:  # What was just read has changed, so no call can stand for another.
            return execute(replace(finished, missing=Spans.of(waiting[~np.isin(waiting[:, 0], chosen[:, 0])])))
        called, missing = np.r_[called, arrays.ranges(chosen[:, 0], np.diff(chosen)[:, 0])], plan.missing.listed()
        if not len(waiting := missing[~np.isin(missing[:, 0], called)]):
            return plan
    return execute(replace(plan, missing=Spans.of(waiting)))


def _next_signature(plan: Plan, tried: list[Signature]) -> Signature | None:
    known = sorted(signatures_in(plan.chunks).values(), key=lambda signature: len(signature.read))
    tried += [signature for signature in known if signature not in tried][:1]
    return tried[-1] if tried else None


def _one_of_each(step: MapStep, calls: np.ndarray, signature: Signature | None) -> np.ndarray:
    if signature is None:
        return calls[:1]
    _, firsts = np.unique(digest_calls(step, signature, calls), axis=1, return_index=True)
    return calls[np.sort(firsts)]
