"""Checks what `per_row` claims: a few rows must give the same together as each does alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dscache.display.secrets import error_text
from dscache.errors import BadValue, DscacheError
from dscache.plan import Plan
from dscache.run.candidates import PLAN_AGAIN, Extra
from dscache.run.checks.recompute import MEASURED_ROWS, Difference, Rows, first_difference, produced, recompute
from dscache.run.context import Context
from dscache.step import MapStep
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.spans import Spans
from dscache.store.format import RowCheck
from dscache.tables import arrays, hf
from dscache.tables.digests import row_digests
from dscache.tables.view import DatasetView

MOST_ROWS = 16
# Where the tried rows stand by size. They go together and each alone, which leaves 6 rows to look into a difference.
QUANTILES = (0.0, 1.0, 0.5, 0.25, 0.75)
SPARE_QUANTILES = (0.1, 0.9, 0.4)  # For when the first rows fail.
SAMPLES = (
    "The function gave two results for the same rows, so it samples, and --per-row could not be checked. "
    "A hit keeps the earlier draws."
)
USUAL_FIX = (
    "Padding to the longest row, statistics of the batch and a row's place in it all do this. Pad to a fixed length "
    "or not at all, and take statistics beforehand"
)
UNCHECKED = "--per-row (per_row=True) has not been checked, since the rows that were tried failed or gave no output."


def check_rows(context: Context, _: Plan) -> Extra | None:
    """The stage that raises if a `per_row` function does not treat each row on its own. It checks once for a key."""
    step = context.step
    if not (isinstance(step, MapStep) and step.per_row) or context.version.row_check():
        return None
    view = max(step.source.views, key=step.called_rows)
    if step.batch_size == 1 or step.called_rows(view) < 2:
        return None  # No row has any company yet.
    context.create_version()
    rows, found = _run_check(context, step, view)
    if found is None:
        context.note(UNCHECKED)
        return None
    if found.samples:
        context.note(SAMPLES, urgent=True)
    if found.samples or found.alone or not _are_all_equal(view, rows):  # Equal rows say nothing about other data.
        context.version.mark_rows_checked(found)
    return PLAN_AGAIN if found.alone else None


def false_statement(finding: str, fix: str = USUAL_FIX) -> DscacheError:
    """The error for a function that was seen not to treat each row on its own."""
    return DscacheError(
        f"--per-row (per_row=True) says that the function treats each row on its own, but {finding}. "
        f"{fix}. Or leave the flag out, and whole batches are reused."
    )


def largest_batch(step: MapStep) -> np.ndarray:
    """The positions of a batch of the largest rows, which are the likeliest to give any output."""
    view, offset = max(zip(step.source.views, step.source.offsets), key=lambda split: step.called_rows(split[0]))
    return np.asarray(np.sort(_by_size(step, view)[-step.batch_size :]) + offset)


def count_together(context: Context, step: MapStep, positions: np.ndarray) -> int | None:
    """How many outputs some rows of one split give as one batch, or None if that fails."""
    view, first = step.source.locate(int(positions[0]))
    rows = positions - positions[0] + first
    with recompute(context, _selection(step, view, rows), batch := np.array([[0, len(rows)]])) as done:
        return None if done.error else done.count_outputs(batch)


def _selection(step: MapStep, view: DatasetView, rows: np.ndarray) -> MapStep:
    """The step on some rows, in batches as they are given. Other splits stay, empty, as they count in the key."""
    views = []
    for other in step.source.views:
        chosen = rows.tolist() if other is view else []
        dataset = other.dataset.select(chosen, keep_in_memory=True, new_fingerprint=hf.fingerprint_of(other.dataset))
        views.append(DatasetView(dataset, other.split))
    options = replace(step.options, drop_last_batch=False, batch_size=None)
    return replace(step, source=DatasetSource(views), options=options, whole_batches=True, numbers=rows)


def _run_check(context: Context, step: MapStep, view: DatasetView) -> tuple[np.ndarray, RowCheck | None]:
    """Try some rows, and others if those fail. Returns the rows that were tried last, and the finding."""
    budget = MOST_ROWS
    for quantiles in (QUANTILES, SPARE_QUANTILES):
        check = _Check(context, step, view, _choose(step, view, quantiles))
        tried = check.attempt(check.rows)
        if tried.together is not None:
            return check.rows, check.judge(tried.together, tried.alone, budget - 2 * len(check.rows))
        budget -= len(check.rows)
    return check.rows, None


def _choose(step: MapStep, view: DatasetView, quantiles: tuple[float, ...]) -> np.ndarray:
    """Rows of different sizes to try. No more than a batch has, since more might not fit in memory."""
    by_size = _by_size(step, view)
    places = [round(share * (len(by_size) - 1)) for share in quantiles[: step.batch_size or None]]
    return np.array(list(dict.fromkeys(by_size[places])))


def _by_size(step: MapStep, view: DatasetView) -> np.ndarray:
    """Rows from all over a split, the smallest first."""
    rows = Spans.of_runs([(0, step.called_rows(view), 1)]).spread(MEASURED_ROWS)[:, 0]
    return np.asarray(rows[np.argsort(view.sizes(step.options.input_columns or view.features, rows), kind="stable")])


def _are_all_equal(view: DatasetView, rows: np.ndarray) -> bool:
    columns = (row_digests(view.take(name, rows)) for name in view.features)
    return all((digests == digests[:, :1]).all() for digests in columns)


@dataclass(frozen=True)
class _Tried:
    """The output rows of a batch and of single rows. None stands for a call that did not finish."""

    together: Rows | None
    alone: list[Rows | None]
    error: Exception | None


@dataclass(frozen=True)
class _Check:
    """The check on one choice of rows."""

    context: Context
    step: MapStep
    view: DatasetView
    rows: np.ndarray

    def judge(self, together: Rows, singles: list[Rows | None], budget: int) -> RowCheck | None:
        """Compare a batch with its rows alone, and raise if they differ. `budget` more rows may be computed.

        Returns None if nothing could be found out, because calls fail now and then or give no output.
        """
        if None in singles:
            self._refuse_failure(singles.index(None))
            return None
        alone = [rows or [] for rows in singles]
        cannot_pair = not self.step.options.row_index and any(len(rows) != 1 for rows in alone)
        if not together and not any(alone) and not cannot_pair:
            return None
        expected = [row for place, rows in enumerate(alone) for row in self._at_place(rows, place)]
        if (found := first_difference(together, expected)) is None:
            return RowCheck(alone=cannot_pair)
        owner = int(np.searchsorted(arrays.running(list(map(len, alone)))[1:-1], found.row, side="right"))
        for _ in range(budget // (len(self.rows) + 1)):  # With few outcomes, a draw can repeat itself by chance.
            again = self.attempt(self.rows[[owner]])
            if again.together is None or again.alone[0] is None:
                return None
            if first_difference(together, again.together) or first_difference(
                alone[owner], again.alone[0], among=together
            ):
                return RowCheck(samples=True, alone=cannot_pair)
        if found.column and found.column == self.step.options.row_index:
            raise BadValue(
                f"The column {found.column!r}, which row_index names, must give for each output row the place of its "
                f"input row in the batch. For a row at place {owner} it gives {found.first!r}, and for that row alone "
                f"{[row.get(found.column) for row in alone[owner]]}, where it must give 0."
            )
        raise self._refusal(owner, found.describe("in a batch", "alone"), self._fix(found, together))

    def _refuse_failure(self, place: int) -> None:
        again = self.attempt(self.rows[[place]])
        if again.together is not None and again.error:
            fix = "Make it work for a batch of one row"
            raise self._refusal(place, f"it works in a batch and raises {error_text(again.error)} alone", fix)

    def attempt(self, singles: np.ndarray) -> _Tried:
        """Compute all the chosen rows as one batch, and then each of `singles` alone."""
        step = _selection(self.step, self.view, np.r_[self.rows, singles])
        lengths = [len(self.rows), *[1] * len(singles)]
        bounds = arrays.running(lengths)
        calls = np.stack([bounds[:-1], bounds[1:]], 1)
        with recompute(self.context, step, calls) as done:
            found = done.outputs(calls, produced(done.chunks))
        together, *alone = [None if rows is None else self._by_index(rows) for rows in found]
        return _Tried(together, alone, done.error)

    def _index_of(self, rows: Rows) -> str | None:
        """The column that `row_index` names, if these rows have it."""
        name = self.step.options.row_index
        return name if name and all(isinstance(row.get(name), int) for row in rows) else None

    def _by_index(self, rows: Rows) -> Rows:
        name = self._index_of(rows)
        return sorted(rows, key=lambda row: row[name]) if name else rows

    def _at_place(self, rows: Rows, place: int) -> Rows:
        """The outputs of a row alone, as they should be when that row has this place in a batch."""
        name = self._index_of(rows)
        return [{**row, name: row[name] + place} for row in rows] if name else rows

    def _fix(self, found: Difference, together: Rows) -> str:
        places = [row.get(found.column or "") for row in together]
        if all(type(place) is int for place in places) and found.second == 0 and found.first < len(self.rows):
            return f"If that column is the row's place in the batch, pass --row-index {found.column} (row_index=)"
        return USUAL_FIX

    def _refusal(self, place: int, finding: str, fix: str) -> DscacheError:
        split = f" of {self.view.split}" if self.view.split else ""
        return false_statement(f"for row {self.rows[place]}{split}, {finding}", fix)
