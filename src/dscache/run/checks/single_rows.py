"""Under `per_row`: falling back to one row at a time, when a batch's outputs cannot be told apart by row.

That gives the right result only if rows are independent. So the outputs of a batch's rows, each alone, must add up to
the batch's own.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dscache.code.row_counts import may_change_count
from dscache.display.report import plural
from dscache.execute.per_row import CannotPair
from dscache.run.candidates import is_uneven
from dscache.run.checks.per_row import count_together, false_statement, largest_batch
from dscache.run.checks.recompute import recompute
from dscache.run.context import Context
from dscache.step import MapStep
from dscache.store import chunks, results
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import RowCheck
from dscache.store.writer import Writer

ONE_AT_A_TIME = (
    "The function can give a row no output or several, so it gets one row at a time. If it returns a column with each "
    "output's place in the batch, --row-index COLUMN (row_index=) keeps the batches."
)
NO_OUTPUT = "No batch has given any output, so --per-row (per_row=True) has not been checked."
JOINS_ROWS = "Packing rows into blocks and dropping duplicates do this. Give that part a step of its own"


def as_known(context: Context, step: MapStep, stored: list[Chunk]) -> MapStep:
    """The step with what is known about pairing its outputs with rows."""
    if (context.version.row_check() or RowCheck()).adds_up:
        return replace(step, alone=True)
    return replace(step, may_pair=may_pair(context.version, step, stored))


def may_pair(version: Version, step: MapStep, stored: list[Chunk]) -> bool:
    """Whether a batch with as many outputs as rows can be taken to have one for each, if no input column shows it."""
    if step.options.row_index or step.is_filter:
        return True
    is_seen_uneven = is_uneven(version.row_check(), stored)
    return not is_seen_uneven and not may_change_count(step.function, step.options.fn_kwargs)


def fall_back(context: Context, step: MapStep, batch: CannotPair, writer: Writer) -> None:
    """Compute a batch's rows one at a time, and keep them. Raises if their outputs do not add up to the batch's."""
    version, rows = context.version, np.sort(batch.positions)
    count: int | None = batch.outputs
    is_telling = batch.outputs > 0 and len(rows) > 1
    if not is_telling:
        rows = largest_batch(step)
        count = count_together(context, step, rows) if len(rows) > 1 else None
    check = version.row_check() or RowCheck()
    check = check._replace(alone=check.alone or batch.outputs != len(batch.positions))
    if count:
        with recompute(context, replace(step, alone=True), calls := np.stack([rows, rows + 1], 1)) as singly:
            total = singly.count_outputs(calls)
            if not (singly.error or total == count or check.samples or count_together(context, step, rows) != count):
                finding = (
                    f"a batch of {len(rows):,} rows gave {plural(count, 'output')}, and each alone {total:,} in all"
                )
                raise false_statement(finding, JOINS_ROWS)
            check = check._replace(alone=is_uneven(check, singly.chunks), adds_up=not singly.error)
            for chunk in singly.chunks if is_telling else ():  # Other rows may be stored already.
                chunks.copy_chunk(chunk, writer.version, writer.run)
    elif count == 0:
        context.note(NO_OUTPUT)
    version.mark_rows_checked(check)
    if check.alone:
        results.forget_all(version)
