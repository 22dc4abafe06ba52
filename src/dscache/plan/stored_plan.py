"""Reuses the last plan for the rows that are as they were then, so that an append costs only the new rows.

The plan of a large input is stored with the input's sections. Only sections that follow each other from the first row
on are recognised, since which of several equal calls a row takes depends on the rows before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile

import numpy as np

from dscache.fs.files import digest_json
from dscache.plan.done import Done, restored, until
from dscache.plan.plan import Plan
from dscache.plan.reads import reads_of
from dscache.plan.signatures import columns_by_content, digest_calls, signatures_in
from dscache.step import MapStep, Step
from dscache.step.sources.spans import Spans
from dscache.store import plans
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import Section, StoredPlan
from dscache.store.reads import AT_A_TIME, broken_among
from dscache.tables import sections
from dscache.tables.view import DatasetView

FEWEST_ROWS = 1 << 14  # Fewer are looked up in a few milliseconds.
SECTION_ROWS = 1 << 18
MOST_RANGES = 1 << 13  # About 400 kB of JSON. Calls that are scattered more widely are looked up again.


def recall(step: MapStep, plan: Plan, version: Version) -> Plan:
    """Fill an empty plan with the calls of the input's first sections, as far as they are as in the last run."""
    if not _suits(step, plan.chunks):
        return plan
    seen = _Seen(step, plan.chunks)
    record = plans.load(plans.path_for_start(version, seen.start))
    done = _renumbered(record, plan.chunks) if record else None
    if record is None or done is None:
        return plan
    same = tuple(seen.recognise(record.sections))
    done = _while_reads_hold(until(done, same[-1].stop if same else 0, plan.chunks), plan.chunks)
    done = done[_are_calls_of(step, done)]
    return replace(plan, done=done, missing=_gaps(step.calls, done), sections=same)


def remember(step: Step, plan: Plan, version: Version) -> None:
    if not isinstance(step, MapStep) or plan.is_empty or not _suits(step, plan.chunks):
        return
    seen = _Seen(step, plan.chunks)
    stop = int(plan.done["start"][MOST_RANGES] if len(plan.done) > MOST_RANGES else step.source.offsets[-1])
    found = list(seen.extend(plan.sections, stop)) if stop >= FEWEST_ROWS else []
    if found and found[-1].stop >= FEWEST_ROWS:
        record = StoredPlan([chunk.stem for chunk in plan.chunks], plan.done[:MOST_RANGES].tolist(), found)
        plans.save(plans.path_for_start(version, seen.start), record)


def _suits(step: MapStep, chunks: list[Chunk]) -> bool:
    """Whether storing a plan pays and is safe. It is not if calls count media by content, as files may change."""
    return step.rows >= FEWEST_ROWS and step.numbers is None and not columns_by_content(chunks)


class _Seen:
    """An input, as far as the calls of some chunks can see it."""

    def __init__(self, step: MapStep, chunks: list[Chunk]) -> None:
        self._step, self._source = step, step.source
        self._signatures = [signature for _, signature in sorted(signatures_in(chunks).items())]
        self._read = sorted({name for signature in self._signatures for name in signature.read})
        self._settings: dict[int, str] = {}

    @property
    def start(self) -> list[object]:
        """Describe how the input begins, which tells apart the several inputs that one function may run on."""
        return [self._setting(0), self._step.options.distinct, self._step.options.use_json]

    def _setting(self, position: int) -> str:
        """A digest of all that calls in a position's split see besides their values, such as features."""
        first = position - self._source.locate(position)[1]
        if first not in self._settings:
            found = (digest_calls(self._step, each, np.array([[first, first + 1]])) for each in self._signatures)
            self._settings[first] = digest_json([first, self._read, [each.tolist() for each in found]])
        return self._settings[first]

    def _rows(self, start: int, stop: int) -> tuple[DatasetView, list[str], int, int]:
        view, row = self._source.locate(start)
        return view, [name for name in self._read if name in view.features], row, row + stop - start

    def _end_of_split(self, position: int) -> int:
        view, row = self._source.locate(position)
        return position - row + view.rows

    def _still_fits(self, section: Section) -> bool:
        is_inside = section.start < self._source.offsets[-1] and section.stop <= self._end_of_split(section.start)
        return bool(is_inside) and section.setting == self._setting(section.start)

    def recognise(self, stored: Sequence[Section]) -> Iterator[Section]:
        """The stored sections that are as they were, up to the first that is not. Moved ones get new stamps."""
        for section in takewhile(self._still_fits, stored):
            rows = self._rows(section.start, section.stop)
            stamp = sections.stamp(*rows)
            is_unmoved = stamp is not None and stamp == section.stamp
            if not is_unmoved and section.content != sections.content(*rows):
                return
            yield section._replace(stamp=stamp)

    def extend(self, recognised: tuple[Section, ...], stop: int) -> Iterator[Section]:
        """The recognised sections, and new ones up to a position. They end early at rows that are slow to read."""
        kept = [section for section in takewhile(self._still_fits, recognised) if section.stop <= stop]
        if kept and kept[-1].stop - kept[-1].start < FEWEST_ROWS:
            kept.pop()  # So that many small appends do not make as many sections.
        yield from kept
        start = kept[-1].stop if kept else 0
        while start < stop:
            end = min(start + SECTION_ROWS, self._end_of_split(start), stop)
            if (content := sections.content(*self._rows(start, end))) is None:
                return
            yield Section(start, end, self._setting(start), content, sections.stamp(*self._rows(start, end)))
            start = end


def _renumbered(record: StoredPlan, chunks: list[Chunk]) -> Done | None:
    """The stored ranges with today's numbers for chunks. None if one is gone, or if another now comes first."""
    if (done := restored(record, chunks)) is None or not len(done):
        return None
    ranks = {stem: rank for rank, stem in enumerate(record.chunks)}
    earlier = chunks[: done["chunk"].max() + 1]
    if any(chunk.stem not in ranks for chunk in earlier):
        return None
    as_then = sorted(earlier, key=lambda chunk: ranks[chunk.stem])
    return done if [chunk.run for chunk in as_then] == [chunk.run for chunk in earlier] else None


def _while_reads_hold(done: Done, chunks: list[Chunk]) -> Done:
    """The ranges if all that their calls read is unchanged, and otherwise none of them."""
    reads = reads_of(done, chunks)
    while some := list(islice(reads, AT_A_TIME)):
        if broken_among(some):
            return done[:0]
    return done


def _are_calls_of(step: MapStep, done: Done) -> np.ndarray:
    """A mask of the ranges whose calls the step still has. Halved batches and a grown last one are not."""
    starts, stops, sizes = step.calls.runs_at(done["start"]).T
    return np.asarray((done["size"] == sizes) & (done["start"] >= starts) & (done["stop"] <= stops))


def _gaps(calls: Spans, done: Done) -> Spans:
    runs: list[tuple[int, int, int]] = []
    for start, stop, size in calls.runs.tolist():
        inside = done[(done["start"] >= start) & (done["start"] < stop)]
        edges = zip([start, *inside["stop"].tolist()], [*inside["start"].tolist(), stop])
        runs += ((low, high, size) for low, high in edges)
    return Spans.of_runs(runs)
