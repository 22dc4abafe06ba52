"""`per_row`: the rows inside batches that were computed without the flag serve once it is added."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from dscache.display.report import duration, plural
from dscache.execute.per_row import keeps_input
from dscache.keys import Recipe
from dscache.plan import Plan, match
from dscache.run.borrow.donor import Donor
from dscache.run.checks import single_rows
from dscache.run.checks.per_row import false_statement
from dscache.run.checks.refusal import refusal
from dscache.run.checks.stored_rows import recheck
from dscache.run.context import Context
from dscache.run.download import chunks_to_borrow
from dscache.run.history import History
from dscache.step import MapStep, Step
from dscache.step.sources.spans import Spans
from dscache.store import refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import AS_ROWS, HALVED
from dscache.tables import arrays

WORTH_A_NOTE_SECONDS = 1.0  # Or more rows than one batch, which every append repeats.
_BATCHING = ("batch_size", "per_row", "row_index")


def donors(context: Context) -> Iterator[Donor]:
    """The same step without `per_row`, at every batch size. Rows from before a refresh do not come back."""
    step = context.step
    if not (isinstance(step, MapStep) and step.per_row) or refreshes.order_of(context.version).last_refresh:
        return
    sizes = set(_other_batchings(context.history).values())
    if not context.version.row_check():  # The step may have had another name, and so no history.
        sizes.add(step.batch_size)
    keys = [
        step.with_options(per_row=False, row_index=None, batch_size=size).describe().recipe.key
        for size in sorted(sizes)
    ]
    found = as_rows(step, [chunk for key in keys for chunk in chunks_to_borrow(context, key, partial(as_rows, step))])
    if found and not single_rows.may_pair(context.version, step, []):
        views = step.source.views
        found = [it for it in found if all(keeps_input(step, view, shape) for shape in it.all_shapes for view in views)]
    yield Donor(found, _note, partial(_check, context))


def _note(rows: int) -> str:
    return f"{plural(rows, 'row')} came from batches that were computed without --per-row."


def _check(context: Context, _: Plan, found: Plan, __: Version) -> list[Chunk]:
    """Compute a few of the rows again if `per_row` could not be checked, as with batches of one row."""
    had_company = any(map(_has_larger_batches, found.chunks))
    if had_company and not context.version.row_check() and (problem := refusal(context, recheck(context, found))):
        raise false_statement(f"{problem}, in another batch")
    return found.chunks


def _has_larger_batches(chunk: Chunk) -> bool:
    rows = chunk.batch_rows()
    return rows is not None and bool((np.diff(arrays.offsets_of(rows)) > 1).any())


def as_rows(step: Step, chunks: list[Chunk]) -> list[Chunk]:
    """Chunks of batches in a form that serves single rows. There are none if any batch gave another count of rows."""
    for chunk in chunks:
        counts, lengths = (chunk.calls(name).to_numpy() for name in ("outputs", "length"))
        if step.options.row_index is None and ((counts != lengths) & (counts != HALVED)).any():
            return []
    kept = [chunk for chunk in chunks if chunk.batch_rows() is not None and _is_in_place(chunk, step.options.row_index)]
    return [chunk.with_facts({AS_ROWS: True}) for chunk in kept]


def _is_in_place(chunk: Chunk, row_index: str | None) -> bool:
    """Whether, in each batch with as many outputs as rows, the column `row_index` counts up from 0."""
    if row_index is None or AS_ROWS in chunk.facts or not chunk.has_outputs:  # An outline is checked once it is here.
        return True
    variants = {key.variant for shape in chunk.all_shapes for key in shape.keys if key.name == row_index}
    if len(variants) != 1 or not all(variants):
        return False
    counts, lengths = (np.maximum(chunk.calls(name).to_numpy(), 0) for name in ("outputs", "length"))
    places = np.concatenate([np.arange(count) for count in counts])
    return bool((chunk.outputs()[variants.pop()].to_numpy() == places)[np.repeat(counts == lengths, counts)].all())


def _other_batchings(history: History) -> dict[str, int]:
    """The keys of earlier versions that seem to differ only in how they batch, with their batch sizes."""
    found, ours = {}, _apart_from_batching(history.recipe)
    for record in history.records:
        recipe = history.recipe_of(record)
        is_alike = recipe and record.key != history.recipe.key and _apart_from_batching(recipe) == ours
        if recipe and is_alike and (size := stored_batch_size(recipe)) is not None:
            found[record.key] = size
    return found


def stored_batch_size(recipe: Recipe) -> int | None:
    """The batch size in a recipe: 0 for a whole split, and None for a step that stores single rows."""
    for part in recipe.ingredients:
        if (part.kind, part.name) == ("option", "batch_size"):
            return int(part.text) if part.text.isdigit() else 0
    return None


def _apart_from_batching(recipe: Recipe) -> set[tuple[str, str]]:
    return {(it.label, it.digest) for it in recipe.ingredients if not (it.kind == "option" and it.name in _BATCHING)}


def suggestion(context: Context, plan: Plan) -> str:
    """Advice to add the flag, if the missing batches hold rows that were computed in other batches."""
    step = context.step
    if not step.stores_batches or step.options.per_row or step.options.library:
        return ""
    others = [context.version.cache.version(key) for key in _other_batchings(context.history)]
    chunks = plan.chunks + [chunk for version in others for chunk in context.chunks_of(version)]
    rows = as_rows(step, chunks)
    if 2 * sum(chunk.rows_in_batches() for chunk in rows) <= sum(chunk.rows for chunk in chunks):
        return ""  # The function is so quick that it kept little about its rows.
    wanted = Spans.of_runs((start, stop, 1) for start, stop, _ in plan.missing.runs.tolist())
    found = match(step.with_options(per_row=True), rows, wanted)
    are_many = found.rows >= max(step.options.batch_size or 0, 0) or 2 * found.rows > (step.rows or 0)
    if not (found.rows and (are_many or found.seconds > WORTH_A_NOTE_SECONDS)):
        return ""
    return (
        f"{plural(found.rows, 'row')} of these, which took {duration(found.seconds)}, "
        f"{'was' if found.rows == 1 else 'were'} computed before in other batches. If the function treats each row on "
        "its own (no padding to the longest row, no batch statistics), --per-row (per_row=True) reuses them."
    )
