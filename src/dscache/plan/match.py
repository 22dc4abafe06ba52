"""Makes a plan, by matching a step's calls with the stored ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from dscache.plan import row_tags, stored_plan
from dscache.plan.calls import columns_of, first_outputs
from dscache.plan.done import NOTHING, Done, by_position, collapse, fields_of, merge, spool_done
from dscache.plan.parts import match_parts
from dscache.plan.plan import Plan
from dscache.plan.reads import ReadCheck
from dscache.plan.search import Search
from dscache.plan.signatures import digest_calls, has_large_types, signatures_in
from dscache.step import GeneratorStep, MapStep, Step
from dscache.step.sources.spans import Spans, halves
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import HALVED, RunId
from dscache.store.run_order import in_time_order
from dscache.tables import arrays, spool


def match(step: Step, chunks: list[Chunk], wanted: Spans | None = None, *, version: Version | None = None) -> Plan:
    """The plan for all of a step's calls, or for the `wanted` ones. Earlier chunks are used first.

    Rows that are as in the last run of `version` take the same calls again, without being looked up.
    """
    step.source.media_files.stamp_all()
    chunks = [chunk for chunk in chunks if chunk.use_json in (None, step.options.use_json)]
    plan = Plan(chunks, NOTHING, step.calls if wanted is None else wanted, [], step.rows is None)
    if not chunks or not len(plan.missing):
        return plan
    if isinstance(step, GeneratorStep):
        done, missing = match_parts(step, chunks, plan.missing, check := ReadCheck())
    else:
        assert isinstance(step, MapStep)
        recalled = stored_plan.recall(step, plan, version) if version and wanted is None else plan
        done, missing, check = _match_rows(step, recalled, _look_up)
        if not step.options.distinct and row_tags.are_needed(done, chunks):
            done, missing, check = _match_rows(step, plan, _look_up_by_tags)
        else:
            plan = recalled
    plan = replace(plan, done=done, missing=missing)
    return replace(plan, broken=check.lost(plan.reads))


def adopt(step: Step, plan: Plan, chunks: list[Chunk]) -> Plan:
    """Add to a plan the chunks that this run has written. Their calls know their positions, so none is looked up."""
    if isinstance(step, GeneratorStep):
        done = match_parts(step, chunks, plan.missing, None)[0]
        done["chunk"] += len(plan.chunks)
        parts = [done]
    else:
        assert isinstance(step, MapStep)
        written = (_as_written(step, chunk, number) for number, chunk in enumerate(chunks, len(plan.chunks)))
        parts = _in_one_spool(written, chunks)
    return replace(plan, chunks=plan.chunks + chunks, done=merge([plan.done, *parts], plan.chunks + chunks))


def _as_written(step: MapStep, chunk: Chunk, number: int) -> Done:
    starts, lengths, outputs = columns_of(chunk, "start", "length", "outputs")
    stored = {"chunk": np.full(len(starts), number, np.int32), "call": np.arange(len(starts), dtype=np.int32)}
    calls = fields_of(starts, starts + lengths, {**stored, "first": first_outputs(outputs), "outputs": outputs})
    if HALVED in outputs:
        calls = {name: values[outputs != HALVED] for name, values in calls.items()}
    return next(by_position([(0, collapse(calls, step.source.offsets))]))


def _in_one_spool(parts: Iterator[Done], chunks: list[Chunk]) -> list[Done]:
    """Move lists of ranges into one spool, since calls that ran out of order may be too many for memory."""
    edges = [0]

    def noted(part: Done) -> Done:
        edges.append(edges[-1] + len(part))
        return part

    done = spool_done(map(noted, parts), chunks)
    return [done[start:stop] for start, stop in zip(edges, edges[1:])]


def _match_rows(step: MapStep, plan: Plan, look_up: Callable[..., np.ndarray]) -> tuple[Done, Spans, ReadCheck]:
    """Find a map's missing calls among the stored ones. Under `skip`, a failed batch is sought by its halves."""
    search = Search(plan.chunks, plan.done, share=step.options.distinct, with_halved=step.options.on_error == "skip")
    done, missing, wanted = [plan.done], [], plan.missing
    while len(wanted) and search.signatures():
        found = look_up(step, plan.chunks, search, wanted)
        done.append(spool_done(_finished(step, wanted, found), plan.chunks))
        halved = []
        for calls, records in _side_by_side(wanted, found):
            missing.append(Spans.of(calls[~records["is_found"]]))
            halved.append(Spans.of(halves(calls[records["outputs"] == HALVED])))
        wanted = Spans.joined(halved)
    return merge(done, plan.chunks), Spans.joined([*missing, wanted]), search.check


def _look_up(step: MapStep, chunks: list[Chunk], search: Search, wanted: Spans) -> np.ndarray:
    """The stored call for each wanted one. The n-th of equal calls takes the n-th in the order of the chunks."""
    found = search.nothing_found(wanted)
    _fill_in(found, step, chunks, search, wanted)
    return found


def _look_up_by_tags(step: MapStep, chunks: list[Chunk], search: Search, wanted: Spans) -> np.ndarray:
    """`_look_up` after a refresh of some among equal calls: each new result goes to its row, and no other moves.

    The runs are replayed in the order in which they ran: an ordinary one adds calls, and a refresh overwrites them.
    """
    found, refreshes = search.nothing_found(wanted), set[RunId]()
    for runs, is_refresh in in_time_order(chunks):
        new = search.nothing_found(wanted) if is_refresh else found
        for fields in row_tags.CHOICES if is_refresh else [()]:
            _fill_in(new, step, chunks, search.among(runs, fields), wanted, fields)
        if is_refresh:
            _overwrite(found, new)
            refreshes |= runs
    is_refreshed = np.array([chunk.run in refreshes for chunk in chunks])
    # A refreshed call whose row cannot be recognised goes to the first equal row that has none.
    untagged = search.nothing_found(wanted)
    for some, source in zip(spool.windows(untagged), spool.windows(found)):
        np.copyto(some, source, where=source["is_found"] & is_refreshed[source["chunk"]])
    _fill_in(untagged, step, chunks, search.among(refreshes), wanted)
    _overwrite(found, untagged)
    return found


def _overwrite(found: np.ndarray, newer: np.ndarray) -> None:
    for some, source in zip(spool.windows(found), spool.windows(newer)):
        np.copyto(some, source, where=source["is_found"])


def _fill_in(
    found: np.ndarray, step: MapStep, chunks: list[Chunk], search: Search, wanted: Spans, fields: tuple[str, ...] = ()
) -> None:
    """Look up the calls that `found` lacks. The input is digested once for each set of columns that calls have read."""
    signatures = signatures_in(chunks)
    for turn in search.in_turn():
        for number in turn.signatures():
            for as_typed in (False, True) if has_large_types(step, signatures[number]) else (False,):
                digest = partial(digest_calls, step, signatures[number], as_typed=as_typed)
                turn.find(wanted, number, partial(row_tags.tagged, step, digest, fields) if fields else digest, found)


def _finished(step: MapStep, wanted: Spans, found: np.ndarray) -> Iterator[Done]:
    for calls, records in _side_by_side(wanted, found):
        is_whole = records["is_found"] & (records["outputs"] != HALVED)
        starts, stops = calls[is_whole].T
        yield collapse(fields_of(starts, stops, records.compress(is_whole)), step.source.offsets)


def _side_by_side(wanted: Spans, found: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return zip(wanted.windows(size=arrays.WINDOW), spool.windows(found))
