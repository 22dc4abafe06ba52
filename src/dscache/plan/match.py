"""Matching a step's calls with stored ones."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from dscache.plan.calls import Calls
from dscache.plan.plan import Done, Plan, in_order
from dscache.plan.signatures import digest_calls, has_large_types, signatures_in
from dscache.sources.spans import Spans, halves
from dscache.step import GeneratorStep, MapStep, Step
from dscache.store.chunks import Chunk
from dscache.store.format import HALVED, Buffers
from dscache.tables import arrays, digests

Found = tuple[Done, np.ndarray, Spans]  # The finished calls, their places among the stored ones, and the missing calls.


def match(step: Step, chunks: list[Chunk], wanted: Spans | None = None) -> Plan:
    """The plan for all of a step's calls, or for the `wanted` ones. Earlier chunks are used first."""
    wanted = step.calls if wanted is None else wanted
    step.source.media_files.stamp_all()
    stored = Calls([chunk for chunk in chunks if chunk.use_json in (None, step.options.use_json)])
    is_generator = isinstance(step, GeneratorStep)
    if not len(stored) or not len(wanted):
        return Plan(stored.chunks, in_order([]), wanted, counts_outputs=is_generator)
    if isinstance(step, GeneratorStep):
        done, places, missing = _match_parts(step, stored, wanted.listed()[:, 0])
    else:
        done, places, missing = _match_rows(step, stored, wanted.listed())
    reads = stored.reads_of(places)
    return Plan(stored.chunks, done, missing, reads, stored.lost(reads), counts_outputs=is_generator)


def adopt(step: Step, plan: Plan, chunks: list[Chunk]) -> Plan:
    """The plan with the calls that this run wrote. They know their positions, and what they read is not checked."""
    fresh = Calls(chunks)
    reads = fresh.reads_of(np.arange(len(fresh)))
    if isinstance(step, GeneratorStep):
        fresh.has_reads = False
        return plan.adding(chunks, _match_parts(step, fresh, plan.missing.listed()[:, 0])[0], reads)
    whole = fresh.outputs != HALVED
    places = slice(None) if whole.all() else whole
    starts = fresh["start"][places]
    return plan.adding(chunks, fresh.done(places, starts, starts + fresh["length"][places]), reads)


def _match_rows(step: MapStep, stored: Calls, calls: np.ndarray) -> Found:
    """When failures are skipped, a batch that once failed is looked up by halves."""
    free = stored.each_once()
    failed = stored.outputs[free] == HALVED
    free = np.concatenate([free[~failed], free[failed]]) if step.options.on_error == "skip" else free[~failed]
    done, used, missing = [], [], []
    while len(calls):
        found = _look_up(step, stored, free, calls)
        halved = (found >= 0) & (stored.outputs[found] == HALVED)
        whole = (found >= 0) & ~halved
        done.append(stored.done(found[whole], calls[whole, 0], calls[whole, 1]))
        used.append(found[whole])
        missing.append(Spans.of(calls[found < 0]))
        calls = halves(calls[halved])
        if len(calls) and not step.options.distinct:
            free = free[~np.isin(free, found)]
    return in_order(done), np.concatenate(used), Spans.joined(missing)


def _look_up(step: MapStep, stored: Calls, free: np.ndarray, calls: np.ndarray) -> np.ndarray:
    """The input is digested once for each set of columns that stored calls have read."""
    signatures, found = signatures_in(stored.chunks), np.full(len(calls), -1)
    groups = sorted(arrays.groups(stored["signature"][free]), key=lambda group: group[1][0])
    for number, members in groups:
        if not (unfound := found < 0).any():
            break
        wanted = digest_calls(step, signatures[number], calls if unfound.all() else calls[unfound])
        places = free if len(groups) == 1 else free[members]
        found[unfound] = stored.look_up(wanted, places, share=step.options.distinct)
        if has_large_types(step, signatures[number]) and (unfound := found < 0).any():
            wanted = digest_calls(step, signatures[number], calls[unfound], as_typed=True)
            found[unfound] = stored.look_up(wanted, places, share=step.options.distinct)
    return found


def _match_parts(step: GeneratorStep, stored: Calls, parts: np.ndarray) -> Found:
    """A part is found by the last buffer of an attempt, and then takes all its buffers."""
    attempts = _whole_attempts(Buffers.of(stored))
    lasts, found = np.array(list(attempts), np.int64), np.full(len(parts), -1)
    for digest_of in (step.source.digests.__getitem__, step.source.digest_in_place):
        if len(lasts) and (unfound := found < 0).any():
            wanted = np.concatenate([digests.seeded(digest_of(part), 1) for part in parts[unfound].tolist()], 1)
            found[unfound] = stored.look_up(wanted, lasts[~np.isin(lasts, found)])
    buffers = [attempts[last] for last in found[found >= 0].tolist()]
    places = np.array([place for attempt in buffers for place in attempt], np.int64)
    starts, missing = np.repeat(parts[found >= 0], list(map(len, buffers))), parts[found < 0]
    return stored.done(places, starts, starts + 1), places, Spans.of(np.stack([missing, missing + 1], 1))


def _whole_attempts(buffers: Buffers) -> dict[int, list[int]]:
    """The places of the buffers of each attempt that has them all, by the place of its last."""
    attempts: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for place, (attempt, number) in enumerate(zip(buffers.attempt.tolist(), buffers.number.tolist())):
        attempts[attempt][number] = place
    ordered = ([found[number] for number in sorted(found)] for found in attempts.values())
    return {places[-1]: places for places in ordered if buffers.total[places[-1]] == len(places)}
