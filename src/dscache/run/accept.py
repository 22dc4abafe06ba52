"""Accepting a harmless change: the rows of an earlier version are carried over to today's key."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from dscache import keys
from dscache.errors import DscacheError
from dscache.files import digest_json
from dscache.plan import Plan, match
from dscache.report import duration, plural
from dscache.run.batch_rows import as_rows
from dscache.run.context import Context
from dscache.run.remote import earlier_chunks
from dscache.run.stored import usable_chunks
from dscache.run.trials import Trial, difference, outputs, produced, trial
from dscache.sources.spans import Spans
from dscache.step import MapStep, Step
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ACCEPTED, Acceptance, dump_acceptance

WORTH_A_LINE_SECONDS = 2.0
SOUGHT_ROWS = 2000  # Of the missing ones, to see whether an earlier version is worth a closer look.
TRIED_ROWS = 8  # Or one batch, or one part of a generator.
MOST_VERSIONS = 5


def token_of(earlier: str, key: str) -> str:
    """It stands for one pair of keys, so it never covers a later edit."""
    return digest_json([earlier, key])[:8]


@dataclass(frozen=True)
class Earlier:
    """Another version, with its chunks in the form in which they could serve today's step."""

    version: Version
    token: str
    change: str
    chunks: list[Chunk]

    def stamped(self) -> list[Chunk]:
        acceptance = Acceptance(self.version.key, self.token, time.time_ns(), self.change)
        return [chunk.with_facts({ACCEPTED: dump_acceptance(acceptance)}) for chunk in self.chunks]


def _earlier(context: Context, key: str, *, to_use: bool = False) -> Earlier | None:
    chunks = earlier_chunks(context, key, to_use=to_use)
    version, step, today = context.exchange.known(key), context.step, context.capture.recipe
    if not chunks or version.state() or not (stored := version.recipe()):
        return None
    recipe = keys.Recipe.from_json(stored)
    before, now = ({it.name for it in each.ingredients if it.kind == "option"} for each in (recipe, today))
    if (before ^ now) & {"filter", "generator"} or "batched" in before - now:
        return None
    if isinstance(step, MapStep) and step.per_row and "batch_size" in before:
        chunks = as_rows(step, chunks)
    change = "; ".join(change.headline for change in keys.compare(recipe, today)[:3])
    return Earlier(version, token_of(key, today.key), change, chunks)


def offer(context: Context, plan: Plan) -> str | None:
    """The token for the recent version that has most of the missing rows. If those took long, say so."""
    sought = _spread(context.step, plan.missing, SOUGHT_ROWS)
    found = [(match(context.step, it.chunks, Spans.of(sought)), it) for it in _recent(context)]
    best, earlier = max(found, key=lambda pair: pair[0].rows, default=(None, None))
    if best is None or earlier is None or best.is_empty:
        return None
    is_sample = len(sought) < len(plan.missing)
    if best.seconds * len(plan.missing) / len(sought) >= WORTH_A_LINE_SECONDS:
        best = match(context.step, earlier.chunks, plan.missing) if is_sample else best
        which = "The last" if earlier is found[0][1] else "An earlier"
        rows = f"{best.rows:,} of these rows" if len(best.missing) else "all these rows"
        context.note(
            f"{which} version has {rows}, which took {duration(best.seconds)}. If this change is harmless: "
            f"--accept {earlier.token}",
            urgent=True,
        )
    return earlier.token


def _recent(context: Context) -> list[Earlier]:
    """Back to the last version that finished."""
    found = []
    for record in [record for record in context.past.records if record.key != context.version.key][:MOST_VERSIONS]:
        if earlier := _earlier(context, record.key):
            found.append(earlier)
            if record.finished:
                break
    return found


def _spread(step: Step, calls: Spans, rows: int) -> np.ndarray:
    is_generator = step.rows is None
    return calls.spread(1 if is_generator and rows == TRIED_ROWS else max(rows * len(calls) // calls.rows, 1))


def accepted_versions(context: Context) -> list[Earlier]:
    """The versions that the step's tokens stand for."""
    tokens, today = {token.strip().lower() for token in context.step.options.accept}, context.version
    if not tokens:
        return []
    known = [*(record.key for record in context.past.records), *(version.key for version in today.cache.versions())]
    if not tokens <= {token_of(key, today.key) for key in known}:
        known += context.exchange.keys()
    chosen = [key for key in dict.fromkeys(known) if token_of(key, today.key) in tokens]
    found = [earlier for key in chosen if (earlier := _earlier(context, key, to_use=True))]
    if not found and not any(ACCEPTED in chunk.facts for chunk in usable_chunks(context, today)):
        context.note(
            f"--accept {' '.join(sorted(tokens))} does nothing here: it stands for another change, or the version "
            "before that change has been removed."
        )
    return found


def check_acceptance(context: Context, earlier: Earlier, found: Plan) -> None:
    """Compute a few of the `found` calls again, and refuse the change if they differ."""
    step, calls = context.step, _spread(context.step, found.finished(), TRIED_ROWS)
    with trial(context, step, calls) as first:
        if first.error:
            raise first.error
        names = produced(earlier.chunks + first.chunks)
        problem = _first_difference(step, earlier.chunks, first, calls, names)
        if problem and _differs_from_itself(context, first, calls, names):
            context.note("The function samples, so the accepted change could not be checked.")
        elif problem:
            raise DscacheError(
                f"--accept {earlier.token} is refused, since the change ({earlier.change}) is not harmless: {problem}. "
                "Leave the flag out to compute the rows anew, or undo the change."
            )
    context.note(
        f"Accepted: {earlier.change}. {plural(found.rows, 'row')} came over from the earlier version, and will stay "
        'without the flag. --refresh (mode="refresh") undoes that.'
    )


def _first_difference(step: Step, before: list[Chunk], now: Trial, calls: np.ndarray, names: set[str]) -> str | None:
    for start, stop in calls.tolist():
        old, new = (outputs(step, it, np.array([[start, stop]]), now.scratch, names) for it in (before, now.chunks))
        if found := difference(old or [], new or []):
            if isinstance(step, MapStep) and len(old or []) == len(new or []) == stop - start:
                start, stop = start + found.row, start + found.row + 1
            return f"for {step.source.place(start, stop)}, {found.describe('before', 'now')}"
    return None


def _differs_from_itself(context: Context, first: Trial, calls: np.ndarray, names: set[str]) -> bool:
    with trial(context, context.step, calls) as second:
        if second.error:
            raise second.error
        return _first_difference(context.step, first.chunks, second, calls, names) is not None
