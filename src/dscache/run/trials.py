"""Making a few calls only to look at what they give. Nothing of a trial is kept."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dscache.assemble import assemble, load
from dscache.code.secrets import redact
from dscache.errors import place_of
from dscache.execute.execution import Execution
from dscache.execute.job import Job, Receipt
from dscache.execute.outputs import KEEP
from dscache.plan import Plan, match
from dscache.run.context import Context
from dscache.run.rounding import same, typical_size
from dscache.step import MapStep, Step
from dscache.step.sources.spans import Spans
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import KEPT, Shape
from dscache.store.writer import Writer
from dscache.tables import arrays, hf, media
from dscache.tables.digests import row_digests
from dscache.tables.view import DatasetView

MEASURED_ROWS = 1 << 15  # The largest and the smallest row are sought among this many, evenly spread.

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    """The chunks of the calls that finished, and the error of the first that did not."""

    step: Step
    scratch: Version
    chunks: list[Chunk]
    error: Exception | None

    def raise_error(self) -> None:
        if self.error:
            raise self.error

    def outputs(self, calls: np.ndarray, names: set[str]) -> list[Rows | None]:
        """Some columns of each call's output rows. None stands for a call that did not finish."""
        return [outputs(self.step, self.chunks, call[None], self.scratch, names) for call in calls]


@contextmanager
def trial(context: Context, step: Step, calls: np.ndarray) -> Iterator[Trial]:
    step = step.with_options(on_error="raise", distinct=False)
    with context.version.scratch() as scratch:
        job, error = Job(step, context.capture.recipe, Writer(scratch)), None
        try:
            plan = match(step, [], Spans.of(calls))
            Execution(job, context.capture, context.credit, plan, _Quiet(context), []).run(in_order=False)
        except Exception as caught:
            if not place_of(caught):
                raise
            error = caught
        yield Trial(step, scratch, job.writer.written(), error)


@dataclass(frozen=True)
class _Quiet:
    context: Context

    def received(self, receipt: Receipt) -> None:
        self.context.progress.advance()
        for note in receipt.notes:
            self.context.note(note, urgent=True)

    def found_state(self, names: list[str]) -> None:
        self.context.version.mark_stateful(names)

    def starts_over(self, reused: Plan) -> None:
        """A trial reuses nothing."""


def outputs(step: Step, chunks: list[Chunk], calls: np.ndarray, scratch: Version, names: set[str]) -> Rows | None:
    """Some columns of the output rows of some calls, or None if the chunks lack one of those calls."""
    plan = match(step, chunks, Spans.of(calls))
    if len(plan.missing):
        return None
    views = assembled(step, plan, scratch)
    return [row for view in views for row in _rows(view, [name for name in view.features if name in names])]


def assembled(step: Step, plan: Plan, scratch: Version) -> list[DatasetView]:
    """The result of a plan's finished calls, by split. A filter's answers are read as a column."""
    if isinstance(step, MapStep):
        step = replace(step, is_filter=False, options=replace(step.options, row_index=None))
    layout = assemble(step, plan, scratch).layout
    return [DatasetView(dataset) for dataset, split in zip(load(step, layout), layout.splits) if split]


def _rows(view: DatasetView, names: list[str]) -> Rows:
    rows: Rows = [{} for _ in range(view.rows)]
    for name in names if rows else ():
        feature = view.features[name]
        is_json = hf.needs_decoding(feature) and not media.holds(feature)
        for row, value in zip(rows, view.take(name, np.arange(view.rows)).to_pylist()):
            row[name] = hf.decode(feature, value) if is_json and value is not None else value
    return rows


def produced(chunks: list[Chunk]) -> set[str]:
    """The columns that calls have set or deleted."""
    shapes = [Shape.from_json(shape) for chunk in chunks for shape in chunk.legend["shapes"].values()]
    names = {key.name for shape in shapes for key in shape.keys if key.variant != KEPT}
    return names.union(*(shape.deleted for shape in shapes))


@dataclass(frozen=True)
class Difference:
    row: int  # Among the rows that were compared.
    column: str | None  # None stands for the count of rows.
    first: Any
    second: Any

    def describe(self, first_case: str, second_case: str) -> str:
        first, second = (redact(reprlib.repr(value)) for value in (self.first, self.second))
        what = "the count of output rows" if self.column is None else f"the column {self.column!r}"
        lengths = ""
        if isinstance(self.first, list) and isinstance(self.second, list) and len(self.first) != len(self.second):
            lengths = f" (lengths {len(self.first)} and {len(self.second)})"
        return f"{what} is {first} {first_case} and {second} {second_case}{lengths}"


def first_differing(one: DatasetView, other: DatasetView, names: Collection[str], may_round: bool) -> Difference | None:
    """Where two results first differ in some columns or in their count of rows. Memory stays bounded."""
    names = [name for name in one.features if name in names and name in other.features]
    rows = np.arange(min(one.rows, other.rows))
    for cut in arrays.cuts(one.sizes(names, rows) + other.sizes(names, rows)):
        for name in names:
            old, new = one.take(name, rows[cut]), other.take(name, rows[cut])
            unequal = np.flatnonzero((row_digests(old) != row_digests(new)).any(axis=0)).tolist()
            typical = typical_size(value.as_py() for value in old) if may_round and unequal else 0.0
            for row in unequal:
                if not (may_round and same(old[row].as_py(), new[row].as_py(), typical)):
                    return Difference(cut.start + row, name, old[row].as_py(), new[row].as_py())
    return Difference(len(rows), None, one.rows, other.rows) if one.rows != other.rows else None


def difference(first: Rows, second: Rows, among: Rows | None = None) -> Difference | None:
    """The first difference beyond rounding. `among` has more rows of the step, which show how large its numbers are."""
    rows = among or first
    typical = {name: typical_size(row.get(name) for row in rows) for name in set().union(*rows)}
    for number, (one, other) in enumerate(zip(first, second)):
        for name in {**one, **other}:
            if not same(one.get(name), other.get(name), typical.get(name, 0.0)):
                is_filter = one.keys() == {KEEP} and isinstance(one[KEEP], bool)
                return Difference(number, "kept" if is_filter else name, one.get(name), other.get(name))
    if len(first) != len(second):
        return Difference(min(len(first), len(second)), None, len(first), len(second))
    return None
