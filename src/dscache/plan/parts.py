"""Matches a generator's parts with stored ones. A part is found by the last buffer of an attempt at it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from dscache.plan.calls import STORED, column, stored_calls
from dscache.plan.done import NOTHING, Done, one_each
from dscache.plan.reads import ReadCheck
from dscache.step import GeneratorStep
from dscache.step.sources.spans import Spans
from dscache.store.chunks import Chunk
from dscache.store.format import Buffers
from dscache.tables import digests, spool


def match_parts(step: GeneratorStep, chunks: list[Chunk], wanted: Spans, check: ReadCheck | None) -> tuple[Done, Spans]:
    """Split the `wanted` parts into finished and missing ones. Without `check`, their reads are taken to hold."""
    parts = wanted.listed()[:, 0]
    if not len(parts) or not chunks:
        return NOTHING.copy(), wanted
    stored = spool.joined([stored_calls(chunk, number) for number, chunk in enumerate(chunks)], STORED)
    signatures = np.concatenate([column(chunk, "signature") for chunk in chunks])
    attempts = _whole_attempts(Buffers(signatures, stored["start"], stored["length"]))
    lasts, found = np.array(list(attempts), np.int64), np.full(len(parts), -1)
    for digest_of in (step.source.digests.__getitem__, step.source.older_digest):
        if len(free := lasts[~np.isin(lasts, found)]) and (unfound := found < 0).any():
            asked = np.concatenate([digests.seeded(digest_of(part), 1) for part in parts[unfound].tolist()], 1)
            free = free[np.isin(stored["low"][free], asked[0])]
            if check:
                free = free[check.holding_each(chunks, stored[free])]
            matches = digests.match(asked, np.stack([stored["low"][free], stored["high"][free]]))
            found[np.flatnonzero(unfound)[matches >= 0]] = free[matches[matches >= 0]]
    buffers = [attempts[last] for last in found[found >= 0].tolist()]
    places = np.array([place for attempt in buffers for place in attempt], np.int64)
    starts, missing = np.repeat(parts[found >= 0], list(map(len, buffers))), parts[found < 0]
    return one_each(starts, starts + 1, stored[places]), Spans.of(np.stack([missing, missing + 1], 1))


def _whole_attempts(buffers: Buffers) -> dict[int, list[int]]:
    """Find the attempts that have all their buffers. Maps the place of the last to the places of all."""
    attempts: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for place, (attempt, number) in enumerate(zip(buffers.attempt.tolist(), buffers.number.tolist())):
        attempts[attempt][number] = place
    ordered = ([found[number] for number in sorted(found)] for found in attempts.values())
    return {places[-1]: places for places in ordered if buffers.total[places[-1]] == len(places)}
