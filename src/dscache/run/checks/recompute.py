"""Makes a few calls only to look at what they give, and finds where two sets of outputs differ."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dscache.assemble import assemble, load
from dscache.diffs.changes import contrast
from dscache.errors import place_of
from dscache.execute.execution import Execution
from dscache.execute.job import Job, Receipt
from dscache.execute.outputs import KEEP
from dscache.plan import Plan, match
from dscache.run.context import Context
from dscache.step import MapStep, Step
from dscache.step.sources.spans import Spans
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import KEPT
from dscache.store.writer import Writer
from dscache.tables import arrays
from dscache.tables.compare import is_same, python_value, typical_size, unequal_rows
from dscache.tables.view import DatasetView

MEASURED_ROWS = 1 << 15  # The largest and the smallest row are sought among this many, evenly spread.
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Recomputed:
    """The chunks of the calls that finished, and the error of the first that did not."""

    step: Step
    scratch: Version
    chunks: list[Chunk]
    error: Exception | None

    def raise_error(self) -> None:
        if self.error:
            raise self.error

    def count_outputs(self, calls: np.ndarray) -> int:
        """How many rows the finished ones among some calls give in a result."""
        plan = match(self.step, self.chunks, Spans.of(calls))
        return sum(view.rows for view in assembled(self.step, plan, self.scratch) if view.features)

    def outputs(self, calls: np.ndarray, names: set[str]) -> list[Rows | None]:
        """Some columns of each call's output rows. None stands for a call that did not finish."""
        plans = (match(self.step, self.chunks, Spans.of(call[None])) for call in calls)
        return [None if len(plan.missing) else _rows(assembled(self.step, plan, self.scratch), names) for plan in plans]


@contextmanager
def recompute(context: Context, step: Step, calls: np.ndarray) -> Iterator[Recomputed]:
    """Make some calls into a scratch version, which is removed when the block ends."""
    step = step.with_options(on_error="raise", distinct=False)
    with context.version.scratch() as scratch:
        job, error = Job(step, context.capture.recipe, Writer(scratch)), None
        try:
            plan = match(step, [], Spans.of(calls))
            Execution(job, context.capture, context.attribution, plan, _Quiet(context), []).run(in_order=False)
        except Exception as caught:
            if not place_of(caught):
                raise
            error = caught
        yield Recomputed(step, scratch, job.writer.written(), error)


@dataclass(frozen=True)
class _Quiet:
    """Listens to calls that do not count as the step's progress."""

    context: Context

    def received(self, receipt: Receipt) -> None:
        self.context.progress.advance()
        for note in receipt.notes:
            self.context.note(note, urgent=True)

    def found_state(self, names: list[str]) -> None:
        self.context.version.mark_stateful(names)

    def starts_over(self, reused: Plan) -> None:
        """Do nothing, since these calls reuse none."""


def assembled(step: Step, plan: Plan, scratch: Version) -> list[DatasetView]:
    """The result of a plan's finished calls, by split. A filter's answers are read as a column."""
    if isinstance(step, MapStep):
        step = replace(step.with_options(row_index=None), is_filter=False)
    layout = assemble(step, plan, scratch).layout
    return [DatasetView(dataset) for dataset, split in zip(load(step, layout), layout.splits) if split]


def _rows(views: list[DatasetView], names: set[str]) -> Rows:
    found: Rows = []
    for view in filter(lambda view: view.rows, views):
        columns = {name: view.take(name, np.arange(view.rows)) for name in view.features if name in names}
        found += [{it: python_value(columns[it][row], view.features[it]) for it in columns} for row in range(view.rows)]
    return found


def produced(chunks: list[Chunk]) -> set[str]:
    """The columns that calls have set or deleted."""
    shapes = [shape for chunk in chunks for shape in chunk.all_shapes]
    names = {key.name for shape in shapes for key in shape.keys if key.variant != KEPT}
    return names.union(*(shape.deleted for shape in shapes))


@dataclass(frozen=True)
class Difference:
    """One place where two sets of output rows differ, with the value on each side."""

    row: int  # Among the rows that were compared.
    column: str | None  # None stands for the count of rows.
    first: Any
    second: Any

    @property
    def shown(self) -> tuple[str, str]:
        return contrast(self.first, self.second)

    def describe(self, first_case: str, second_case: str) -> str:
        what = "the count of output rows" if self.column is None else f"the column {self.column!r}"
        lengths = ""
        if isinstance(self.first, list) and isinstance(self.second, list) and len(self.first) != len(self.second):
            lengths = f" (lengths {len(self.first)} and {len(self.second)})"
        return f"{what} is {self.shown[0]} {first_case} and {self.shown[1]} {second_case}{lengths}"


def first_difference(first: Rows, second: Rows, among: Rows | None = None) -> Difference | None:
    """Where a few rows first differ beyond rounding. `among` has more rows, which show how large the numbers are."""
    rows = among or first
    typical = {name: typical_size(row.get(name) for row in rows) for name in set().union(*rows)}
    for number, (one, other) in enumerate(zip(first, second)):
        for name in {**one, **other}:
            if not is_same(one.get(name), other.get(name), typical.get(name, 0.0)):
                is_filter = one.keys() == {KEEP} and isinstance(one[KEEP], bool)
                return Difference(number, "kept" if is_filter else name, one.get(name), other.get(name))
    return _other_count(len(first), len(second))


def first_difference_in(
    one: DatasetView, other: DatasetView, names: Collection[str], *, may_round: bool
) -> Difference | None:
    """Where two whole results first differ in some columns. It reads them a piece at a time."""
    names = [name for name in one.features if name in names and name in other.features]
    rows = np.arange(min(one.rows, other.rows))
    for cut in arrays.cuts(one.sizes(names, rows) + other.sizes(names, rows)):
        for name in names:
            old, new = one.take(name, rows[cut]), other.take(name, rows[cut])
            mask = unequal_rows(old, new, (one.features[name], other.features[name]), may_round=may_round)
            for row in np.flatnonzero(mask)[:1].tolist():
                return Difference(cut.start + row, name, old[row].as_py(), new[row].as_py())
    return _other_count(one.rows, other.rows)


def _other_count(first: int, second: int) -> Difference | None:
    return Difference(min(first, second), None, first, second) if first != second else None
