"""Stores and loads one side of a diff: the calls of a result, each at the position of its rows in the input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from dscache.keys import Recipe
from dscache.options import Options
from dscache.plan import Done, Plan, match
from dscache.plan.calls import column, stored_calls
from dscache.plan.done import DONE, NOTHING, by_position, collapse, merge, one_each, spool_done
from dscache.plan.signatures import digest_calls, signatures_in
from dscache.step import MapStep, Step, column_names
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.spans import Spans
from dscache.store import chunks, finished, refreshes, results
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.finished import FinishedRun, ResultPlan
from dscache.store.format import HALVED, IMPORTS, InputSummary
from dscache.store.streams import is_intact
from dscache.tables import arrays, spool
from dscache.tables.digests import Digests

MOST_RANGES = 1 << 10  # About 50 kB of JSON. More go into a table.
MOST_READS = 32
MOST_FAILED = 1 << 10  # Rows that have no call need digests of their own to be found again in another order.
_RANGES = pa.schema({name: pa.from_numpy_dtype(DONE[name]) for name in DONE.names or ()})


@dataclass(frozen=True)
class Side:
    version: Version
    chunks: list[Chunk]
    done: Done
    input: InputSummary
    identity: str | None  # Of the input. None if the positions are only those at which each call was once made.
    failed: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # The positions of skipped rows.
    failed_digests: dict[int, Digests] = field(default_factory=dict)  # Of the first of those, by signature.
    is_whole: bool = True  # False for a preview.

    @classmethod
    def of_plan(cls, step: Step, plan: Plan, version: Version, *, has_failures: bool) -> Side:
        side = cls(version, plan.chunks, plan.done, summary_of(step), step.source.identity)
        return side.with_gaps_as_failed().with_failed_digests(step) if has_failures else side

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
    def split_sizes(self) -> list[int]:
        return [rows for _, rows in self.input.splits]

    @property
    def columns_read(self) -> list[str]:
        return _columns_read(self.plan.used_chunks()) if self.kind != "generator" else []

    def with_gaps_as_failed(self) -> Side:
        """This side, with each input row that has no call counted as failed."""
        total, gaps, position = sum(self.split_sizes), [], 0
        for done in spool.windows(self.done) if total else ():
            starts = np.append(position, done["stop"][:-1])
            gaps.append(arrays.ranges(starts, done["start"] - starts))
            position = int(done["stop"][-1])
        return replace(self, failed=np.concatenate([*gaps, np.arange(position, total)]))

    def with_failed_digests(self, step: Step) -> Side:
        """This side, with the digests that its first failed rows would have had as calls."""
        if not isinstance(step, MapStep) or step.stores_batches or not len(self.failed):
            return self
        calls, signatures = self.failed[:MOST_FAILED, None] + [0, 1], signatures_in(self.plan.used_chunks())
        return replace(self, failed_digests={n: digest_calls(step, it, calls) for n, it in signatures.items()})

    def step_on(self, source: DatasetSource) -> MapStep:
        """A step that cuts an input into calls as this version would."""
        size = self.settings.get("batch_size", "")
        switches = {name: name in self.settings for name in ("batched", "per_row", "with_indices", "with_split")}
        options = Options(batch_size=int(size) if size.isdigit() else None, distinct=self.input.distinct)
        return MapStep(None, replace(options, on_error="skip", **switches), source)  # type: ignore[arg-type]


def settings_of(version: Version) -> dict[str, str]:
    """The options in a version's key, as text."""
    stored = version.recipe()
    ingredients = Recipe.from_json(stored).ingredients if stored else ()
    return {part.name: part.text.strip("'") for part in ingredients if part.kind == "option"}


def summary_of(step: Step) -> InputSummary:
    splits = [(view.split, view.rows) for view in step.source.views]
    return InputSummary(splits, column_names(step.source), list(step.options.remove_columns), step.options.distinct)


def _columns_read(used: list[Chunk]) -> list[str]:
    return list(dict.fromkeys(name for signature in signatures_in(used).values() for name in signature.read))


def remember(step: Step, plan: Plan, version: Version, run: FinishedRun, *, has_failures: bool) -> None:
    """Store which calls make up a finished result."""
    used, views = plan.used_chunks(), step.source.views
    failed = Side.of_plan(step, plan, version, has_failures=True).failed_digests if has_failures else {}
    read = _columns_read(used) if views else []
    reads = (read for chunk in used for read in chunk.reads if read.kind in ("file", "env"))
    stored = ResultPlan(
        chunks=[chunk.stem for chunk in plan.chunks],
        ranges=plan.done.tolist() if len(plan.done) <= MOST_RANGES else None,
        input=summary_of(step),
        lenders=sorted({chunk.folder.parent.name for chunk in used} - {version.key}),
        has_failures=has_failures or step.options.drop_last_batch,
        failed_digests={str(number): digests.tolist() for number, digests in failed.items()},
        features={name: view.feature_texts[name] for view in views[:1] for name in read if name in view.features},
        reads=list(islice(dict.fromkeys(reads), MOST_READS)),
    )
    with suppress(OSError):
        if stored.ranges is None:
            table = results.write_columns(version, _RANGES, map(_as_batch, spool.windows(plan.done)), compress=True)
            stored = stored._replace(files=[(f"results/{table.path.name}", table.size, table.checksum)])
        finished.save_plan(version, run, stored)


def _as_batch(done: Done) -> pa.RecordBatch:
    """Ranges as a record batch. Their positions become differences, which compress to almost nothing."""
    fields = {name: np.ascontiguousarray(done[name]) for name in _RANGES.names}
    fields |= {"start": np.diff(done["start"], prepend=0), "stop": done["stop"] - done["start"]}
    return pa.record_batch(list(fields.values()), schema=_RANGES)


def _from_table(path: Path) -> Iterator[Done]:
    with pa.memory_map(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            done = np.empty(len(batch), DONE)
            for name in _RANGES.names:
                done[name] = batch[name].to_numpy(zero_copy_only=False)
            done["start"] = np.cumsum(done["start"])
            done["stop"] += done["start"]
            yield done


def load(version: Version, run: FinishedRun, source: DatasetSource | None = None) -> Side | None:
    """Load the result of a run. `source` is its input, if at hand. None if some of its calls have been removed."""
    if version.recipe() is None:
        return None
    stored, own = finished.load_plan(version, run), chunks.load_chunks(version)[0]
    if stored is None or stored.input is None or (stored.ranges is None and not stored.files):
        return _without_ranges(version, run, stored, refreshes.order_of(version).winners_first(own), source)
    lent = [chunk for key in stored.lenders for chunk in chunks.load_chunks(version.cache.version(key))[0]]
    known = [chunk for chunk in own + lent if chunk.stem in stored.chunks]
    if (done := _restored(version, stored, known)) is None:
        return None
    failed = {int(number): np.array(words, np.uint64) for number, words in (stored.failed_digests or {}).items()}
    side = Side(version, known, done, stored.input, run.input, failed_digests=failed)
    return side.with_gaps_as_failed() if stored.has_failures else side


def _restored(version: Version, stored: ResultPlan, known: list[Chunk]) -> Done | None:
    """The ranges of a stored plan, with the numbers that their chunks have in `known`. None if one is gone."""
    places = {chunk.stem: number for number, chunk in enumerate(known)}
    numbers = np.array([places.get(stem, -1) for stem in stored.chunks], np.int32)

    def renumbered(done: Done) -> Done:
        done["chunk"] = numbers[done["chunk"]]
        return done

    if not all(is_intact(version.folder / name, size, checksum) for name, size, checksum in stored.files):
        return None
    listed = np.array(list(map(tuple, stored.ranges or ())), DONE)
    pieces = _from_table(version.folder / stored.files[0][0]) if stored.files else [listed]
    done = spool_done(map(renumbered, pieces), known)
    return None if any((some["chunk"] < 0).any() for some in spool.windows(done)) else done


# A result that came from a remote has no plan, and 0.1.0 stored no ranges if they were many.


def _without_ranges(
    version: Version, run: FinishedRun, stored: ResultPlan | None, own: list[Chunk], source: DatasetSource | None
) -> Side | None:
    """Work out a result's calls from its input, or else take the version's calls where they were made."""
    if not own:
        return None
    summary = (stored and stored.input) or InputSummary([], [], [], distinct=False)
    side = Side(version, own, NOTHING, summary, None)
    if side.kind == "generator":
        return replace(side, done=_whole_parts(own))
    if source:
        # To check what a call from a remote has read, its modules would have to be imported, and so run.
        offered = [replace(chunk, use_json=None) for chunk in own if IMPORTS not in chunk.facts]
        plan = match(step := side.step_on(source), offered)
        if not plan.is_empty:
            return Side(version, plan.chunks, plan.done, summary_of(step)._replace(removed=summary.removed), run.input)
    numbers = [number for number, chunk in enumerate(own) if not stored or chunk.stem in stored.chunks]
    is_one_run = len({own[number].run for number in numbers}) == 1
    summary = summary if stored else summary._replace(columns=_columns_read(own))
    identity = run.input if is_one_run and stored and not summary.distinct else None
    return replace(side, done=_as_computed(own, numbers), input=summary, identity=identity)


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
