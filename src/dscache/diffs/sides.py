"""One side of a comparison: the calls of a version, each at the position of its rows in an input."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from dscache.keys import Recipe
from dscache.options import Options
from dscache.plan import Done, Plan, match
from dscache.plan.calls import column, stored_calls
from dscache.plan.done import DONE, NOTHING, by_position, collapse, merge, one_each
from dscache.plan.signatures import signatures_in
from dscache.step import MapStep, Step, column_names
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.spans import Spans
from dscache.store import chunks, refreshes, traces
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import HALVED, IMPORTS, InputOutline, Trace
from dscache.tables import spool

MOST_RANGES = 1 << 14  # About 1 MB of JSON. Calls that are scattered more widely are looked up again.


@dataclass(frozen=True)
class Side:
    version: Version
    chunks: list[Chunk]
    done: Done
    input: InputOutline
    identity: str | None  # Of the input. None if the positions are only those at which each call was once made.

    @classmethod
    def of_plan(cls, step: Step, plan: Plan, version: Version) -> Side:
        return cls(version, plan.chunks, plan.done, outline_of(step), step.source.identity)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.chunks, self.done, Spans.of_runs([]))

    @cached_property
    def settings(self) -> dict[str, str]:
        return settings_of(self.version)

    @property
    def kind(self) -> str:
        return next((kind for kind in ("filter", "generator") if kind in self.settings), "map")

    @property
    def columns_read(self) -> list[str]:
        signatures = signatures_in(self.chunks).values() if self.kind != "generator" else ()
        return list(dict.fromkeys(name for signature in signatures for name in signature.read))

    def matched_with(self, source: DatasetSource) -> Side:
        """With the calls that the version has for an input, which is cut into calls as that version would cut it."""
        size = self.settings.get("batch_size", "")
        switches = {name: name in self.settings for name in ("batched", "per_row", "with_indices", "with_split")}
        options = Options(batch_size=int(size) if size.isdigit() else None, distinct=self.input.distinct)
        step = MapStep(None, replace(options, on_error="skip", **switches), source)  # type: ignore[arg-type]
        # To check what a call from a remote has read, its modules would have to be imported, and so run.
        plan = match(step, [replace(chunk, use_json=None) for chunk in self.chunks if IMPORTS not in chunk.facts])
        outline = outline_of(step)._replace(removed=self.input.removed)
        return Side(self.version, plan.chunks, plan.done, outline, source.identity)


def settings_of(version: Version) -> dict[str, str]:
    """The options in a version's key, as text."""
    stored = version.recipe()
    ingredients = Recipe.from_json(stored).ingredients if stored else ()
    return {part.name: part.text.strip("'") for part in ingredients if part.kind == "option"}


def outline_of(step: Step) -> InputOutline:
    if not isinstance(step, MapStep):
        return InputOutline([], [], [], distinct=False)
    splits = [(view.split, view.rows) for view in step.source.views]
    return InputOutline(splits, column_names(step.source), list(step.options.remove_columns), step.options.distinct)


def remember(step: Step, plan: Plan, version: Version, *, reused: int) -> None:
    """Store which calls make up a finished result."""
    is_listed = len(plan.done) <= MOST_RANGES
    if not is_listed and reused:
        return
    ranges = [list(each) for each in plan.done.tolist()] if is_listed else None
    stems = [chunk.stem for chunk in (plan.chunks if is_listed else plan.used_chunks())]
    trace = Trace(time.time(), plan.rows, stems, ranges, outline_of(step))
    if earlier := traces.recall(version, step.source.identity):
        trace = _after(earlier, trace, has_broken_reads=bool(plan.broken))
    traces.remember(version, step.source.identity, trace)


def _after(earlier: Trace, trace: Trace, *, has_broken_reads: bool) -> Trace:
    """If a file that the calls read was edited, or that was undone, the earlier result is kept to compare with."""
    is_undone = earlier.replaced is not None and _calls_of(earlier.replaced) == _calls_of(trace)
    if (has_broken_reads or is_undone) and _calls_of(earlier) != _calls_of(trace):
        return trace._replace(replaced=earlier._replace(replaced=None))
    return trace._replace(time=earlier.time, replaced=earlier.replaced)


def _calls_of(trace: Trace) -> set[object]:
    if trace.ranges is None:
        return set(trace.chunks)
    return {(start, stop, trace.chunks[chunk], call) for start, stop, _, chunk, call, *_ in trace.ranges}


def load(version: Version, identity: str, trace: Trace | None, source: DatasetSource | None = None) -> Side | None:
    """The calls of a version's result for some input, which `source` is if given. None if they are all gone."""
    stored = refreshes.without_undone(chunks.load_chunks(version)[0], refreshes.last_finished(version))
    if not stored:
        return None
    if trace and (done := _traced(trace, stored)) is not None:
        return Side(version, stored, done, trace.input, identity)
    side = Side(version, stored, NOTHING, trace.input if trace else InputOutline([], [], [], distinct=False), None)
    if side.kind == "generator":
        return replace(side, done=_whole_parts(stored))
    if source:
        return side.matched_with(source)
    outline = side.input if trace else side.input._replace(columns=side.columns_read)
    return replace(side, done=_as_computed(stored, list(range(len(stored)))), input=outline)


def _traced(trace: Trace, stored: list[Chunk]) -> Done | None:
    """None if one of the chunks is gone."""
    numbers = {chunk.stem: number for number, chunk in enumerate(stored)}
    today = np.array([numbers.get(stem, -1) for stem in trace.chunks], np.int32)
    if trace.ranges is None:
        return None if (today < 0).any() else _as_computed(stored, today.tolist())
    done = np.array(list(map(tuple, trace.ranges)), DONE)
    done["chunk"] = today[done["chunk"]]
    return None if (done["chunk"] < 0).any() else done


def _as_computed(stored: list[Chunk], numbers: list[int]) -> Done:
    """The calls of some chunks, where they were made. Of several runs at one position, the latest counts."""
    done = NOTHING
    for _, run in groupby(sorted(numbers, key=lambda n: -stored[n].run.started), lambda n: stored[n].run):
        done = merge([done, *(_not_among(done, stored[number], number) for number in run)], stored)
    return done


def _not_among(done: Done, chunk: Chunk, number: int) -> Done:
    calls = stored_calls(chunk, number)
    calls = calls[calls["outputs"] != HALVED]
    starts, stops = calls["start"], calls["start"] + calls["length"]
    is_free = np.searchsorted(done["stop"], starts, side="right") == np.searchsorted(done["start"], stops)
    return next(by_position([(0, collapse(one_each(starts, stops, calls)[is_free]))]))


def _whole_parts(stored: list[Chunk]) -> Done:
    """Of a generator: the buffers of the latest whole attempt at each part, in the order of their making."""
    calls = np.concatenate([stored_calls(chunk, number) for number, chunk in enumerate(stored)])
    attempts = np.concatenate([column(chunk, "signature") for chunk in stored])
    is_last = calls["length"] > 0
    latest = dict(zip(calls["low"][is_last].tolist(), attempts[is_last].tolist()))
    order = np.lexsort([calls["start"], attempts])
    calls, attempts, parts = calls[order], attempts[order], []
    for position, attempt in enumerate(latest.values()):
        own = calls[np.searchsorted(attempts, attempt) : np.searchsorted(attempts, attempt, side="right")]
        parts.append(one_each(np.full(len(own), position), np.full(len(own), position + 1), own))
    return spool.joined(parts, DONE)
