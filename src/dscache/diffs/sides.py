"""Loads one side of a diff: the calls of a version, each at the position of its rows in an input."""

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
from dscache.plan.done import DONE, NOTHING, by_position, collapse, merge, one_each, restored
from dscache.plan.signatures import signatures_in
from dscache.step import MapStep, Step, column_names
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.spans import Spans
from dscache.store import chunks, plans, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import HALVED, IMPORTS, InputSummary, StoredPlan
from dscache.tables import spool

MOST_RANGES = 1 << 14  # About 1 MB of JSON. Calls that are scattered more widely are looked up again.


@dataclass(frozen=True)
class Side:
    version: Version
    chunks: list[Chunk]
    done: Done
    input: InputSummary
    identity: str | None  # Of the input. None if the positions are only those at which each call was once made.

    @classmethod
    def of_plan(cls, step: Step, plan: Plan, version: Version) -> Side:
        return cls(version, plan.chunks, plan.done, summary_of(step), step.source.identity)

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
        """This side with the calls that its version has for an input, cut into batches as that version would cut it."""
        size = self.settings.get("batch_size", "")
        switches = {name: name in self.settings for name in ("batched", "per_row", "with_indices", "with_split")}
        options = Options(batch_size=int(size) if size.isdigit() else None, distinct=self.input.distinct)
        step = MapStep(None, replace(options, on_error="skip", **switches), source)  # type: ignore[arg-type]
        # To check what a call from a remote has read, its modules would have to be imported, and so run.
        plan = match(step, [replace(chunk, use_json=None) for chunk in self.chunks if IMPORTS not in chunk.facts])
        summary = summary_of(step)._replace(removed=self.input.removed)
        return Side(self.version, plan.chunks, plan.done, summary, source.identity)


def settings_of(version: Version) -> dict[str, str]:
    """The options in a version's key, as text."""
    stored = version.recipe()
    ingredients = Recipe.from_json(stored).ingredients if stored else ()
    return {part.name: part.text.strip("'") for part in ingredients if part.kind == "option"}


def summary_of(step: Step) -> InputSummary:
    splits = [(view.split, view.rows) for view in step.source.views]
    return InputSummary(splits, column_names(step.source), list(step.options.remove_columns), step.options.distinct)


def remember(step: Step, plan: Plan, version: Version, *, reused: int) -> None:
    """Store which calls make up a finished result."""
    is_listed = len(plan.done) <= MOST_RANGES
    if not is_listed and reused:
        return
    ranges = [list(each) for each in plan.done.tolist()] if is_listed else None
    stems = [chunk.stem for chunk in (plan.chunks if is_listed else plan.used_chunks())]
    stored_plan = StoredPlan(stems, ranges, input=summary_of(step), time=time.time())
    if earlier := plans.load(path := plans.path_for_input(version, step.source.identity)):
        stored_plan = _after(earlier, stored_plan, has_broken_reads=bool(plan.broken))
    plans.save(path, stored_plan)


def _after(earlier: StoredPlan, stored_plan: StoredPlan, *, has_broken_reads: bool) -> StoredPlan:
    """The plan to store after an earlier one, which it keeps for diffs if a file that calls read has changed."""
    is_undone = earlier.replaced is not None and _calls_of(earlier.replaced) == _calls_of(stored_plan)
    if (has_broken_reads or is_undone) and _calls_of(earlier) != _calls_of(stored_plan):
        return stored_plan._replace(replaced=earlier._replace(replaced=None))
    return stored_plan._replace(time=earlier.time, replaced=earlier.replaced)


def _calls_of(stored_plan: StoredPlan) -> set[object]:
    if stored_plan.ranges is None:
        return set(stored_plan.chunks)
    return {(start, stop, stored_plan.chunks[chunk], call) for start, stop, _, chunk, call, *_ in stored_plan.ranges}


def load(
    version: Version, identity: str, stored_plan: StoredPlan | None, source: DatasetSource | None = None
) -> Side | None:
    """Load a version's result for an input. `source` is that input, if at hand. None if its chunks are all gone."""
    stored = refreshes.order_of(version).winners_first(chunks.load_chunks(version)[0])
    if not stored or "stream" in settings_of(version):
        return None
    summary = (stored_plan and stored_plan.input) or InputSummary([], [], [], distinct=False)
    if stored_plan and (done := _restored(stored_plan, stored)) is not None:
        return Side(version, stored, done, summary, identity)
    side = Side(version, stored, NOTHING, summary, None)
    if side.kind == "generator":
        return replace(side, done=_whole_parts(stored))
    if source:
        return side.matched_with(source)
    summary = side.input if stored_plan else side.input._replace(columns=side.columns_read)
    return replace(side, done=_as_computed(stored, list(range(len(stored)))), input=summary)


def _restored(stored_plan: StoredPlan, stored: list[Chunk]) -> Done | None:
    """The calls of a stored plan, or None if one of its chunks is gone."""
    if stored_plan.ranges is not None:
        return restored(stored_plan, stored)
    numbers = [number for number, chunk in enumerate(stored) if chunk.stem in stored_plan.chunks]
    return _as_computed(stored, numbers) if len(numbers) == len(stored_plan.chunks) else None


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
    """The buffers of the latest whole attempt at each part of a generator, in the order in which they were made."""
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
