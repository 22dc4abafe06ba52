"""Rows inside batches that were computed without `per_row`. They serve once the flag is added."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dscache.display.report import duration, plural
from dscache.keys import Recipe
from dscache.plan import Plan, match
from dscache.run.context import Context
from dscache.run.late_rows import with_late_rows, without_per_row
from dscache.run.remote import Form, earlier_chunks
from dscache.run.stored import usable_chunks
from dscache.step import MapStep
from dscache.step.sources.spans import Spans
from dscache.store.chunks import Chunk
from dscache.store.format import AS_ROWS, HALVED, Shape

WORTH_A_NOTE_SECONDS = 1.0  # Or more rows than one batch, which every append repeats.
_BATCHING = ("batch_size", "per_row", "row_index")


def as_rows(step: MapStep, chunks: list[Chunk]) -> list[Chunk]:
    """The chunks that can serve single rows. None can if pairing outputs with rows by position is in doubt."""
    for chunk in chunks:
        counts, lengths = (chunk.calls(name).to_numpy() for name in ("outputs", "length"))
        if step.options.row_index is None and ((counts != lengths) & (counts != HALVED)).any():
            return []
    kept = [chunk for chunk in chunks if chunk.batch_rows() is not None and _is_in_place(chunk, step.options.row_index)]
    return [chunk.with_facts({AS_ROWS: True}) for chunk in kept]


def in_rows(step: MapStep, batch_size: int) -> Form:
    """Turns chunks with batches of this size into ones that serve single rows."""
    return lambda chunks: as_rows(step, with_late_rows(step, chunks, batch_size))


def _is_in_place(chunk: Chunk, row_index: str | None) -> bool:
    """Whether, in each batch with as many outputs as rows, the column `row_index` counts up from 0."""
    if row_index is None or not chunk.has_outputs:  # An outline is only counted, and checked when it is used.
        return True
    shapes = map(Shape.from_json, chunk.legend["shapes"].values())
    variants = {key.variant for shape in shapes for key in shape.keys if key.name == row_index}
    if len(variants) != 1 or not all(variants):
        return False
    counts, lengths = (np.maximum(chunk.calls(name).to_numpy(), 0) for name in ("outputs", "length"))
    places = np.concatenate([np.arange(count) for count in counts])
    return bool((chunk.outputs()[variants.pop()].to_numpy() == places)[np.repeat(counts == lengths, counts)].all())


def from_batches(context: Context) -> list[Chunk]:
    """For a step with `per_row`: the chunks of the same step without it, at any batch size."""
    step = context.step
    if not (isinstance(step, MapStep) and step.per_row):
        return []
    sizes = set(_other_batchings(context).values())
    if not context.version.row_check():  # The step may have had another name.
        sizes.add(step.batch_size)
    chunks = []
    for size in sorted(sizes):
        key = without_per_row(step, size).describe().recipe.key
        chunks += with_late_rows(step, earlier_chunks(context, key, to_use=True, form=in_rows(step, size)), size)
    return as_rows(step, chunks)


def _other_batchings(context: Context) -> dict[str, int]:
    """The keys of earlier versions that seem to differ only in how they batch, with their batch sizes."""
    found, ours = {}, _apart_from_batching(context.capture.recipe)
    for record in context.past.records:
        recipe = context.past.recipe_of(record)
        is_alike = recipe and record.key != context.version.key and _apart_from_batching(recipe) == ours
        if recipe and is_alike and (size := stored_batch_size(recipe)) is not None:
            found[record.key] = size
    return found


def stored_batch_size(recipe: Recipe) -> int | None:
    """0 stands for a whole split, and None for a step that stores single rows."""
    for part in recipe.ingredients:
        if (part.kind, part.name) == ("option", "batch_size"):
            return int(part.text) if part.text.isdigit() else 0
    return None


def _apart_from_batching(recipe: Recipe) -> set[tuple[str, str]]:
    return {(it.label, it.digest) for it in recipe.ingredients if not (it.kind == "option" and it.name in _BATCHING)}


def suggest_per_row(context: Context, plan: Plan) -> None:
    """Say so if missing batches hold rows that were computed in other batches."""
    step = context.step
    if not (isinstance(step, MapStep) and step.stores_batches) or step.options.per_row:
        return
    others = [context.version.cache.version(key) for key in _other_batchings(context)]
    chunks = plan.chunks + [chunk for version in others for chunk in usable_chunks(context, version)]
    rows = as_rows(step, chunks)
    if 2 * sum(chunk.rows_in_batches() for chunk in rows) <= sum(chunk.rows for chunk in chunks):
        return  # The function is so quick that it kept little about its rows.
    wanted = Spans.of_runs((start, stop, 1) for start, stop, _ in plan.missing.runs.tolist())
    found = match(replace(step, options=replace(step.options, per_row=True)), rows, wanted)
    are_many = found.rows >= step.batch_size or 2 * found.rows > step.rows
    if found.rows and (are_many or found.seconds > WORTH_A_NOTE_SECONDS):
        context.note(
            f"{plural(found.rows, 'row')} of these, which took {duration(found.seconds)}, {_were(found.rows)} computed "
            "before in other batches. If the function treats each row on its own (no padding to the longest row, no "
            "batch statistics), --per-row (per_row=True) reuses them.",
            urgent=True,
        )


def _were(count: int) -> str:
    return "was" if count == 1 else "were"
