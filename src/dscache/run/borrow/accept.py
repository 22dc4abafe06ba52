"""`accept`: after a change that the user calls harmless, the rows of an earlier version serve under today's key.

`run/checks/refusal.py` decides when that is refused.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from dscache import keys, scope
from dscache.display.report import duration, plural
from dscache.errors import CheckFailed, DscacheError
from dscache.fs.files import digest_json
from dscache.plan import Plan, match
from dscache.run.borrow import batches
from dscache.run.borrow.donor import Donor
from dscache.run.borrow.equivalent import can_lend
from dscache.run.borrow.new_columns import newly_named_reads, with_new_columns
from dscache.run.checks.overlap import known_difference
from dscache.run.checks.refusal import refusal
from dscache.run.checks.stored_rows import recheck, spread_rows
from dscache.run.context import Context
from dscache.run.download import Adapt, chunks_to_borrow, chunks_to_count
from dscache.run.naming import recipe_of
from dscache.step.sources.spans import Spans
from dscache.store import refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ACCEPTED, Acceptance, dump_acceptance

WORTH_A_LINE_SECONDS = 2.0
SOUGHT_ROWS = 2000  # Of the missing ones, to see whether an earlier version is worth a closer look.
MOST_VERSIONS = 5  # Each costs a look-up of those rows on every miss.


def token_of(earlier: str, key: str) -> str:
    """The token for a change from one key to another. It names both, so it never covers a later edit."""
    return digest_json([earlier, key])[:8]


def given_tokens(context: Context) -> set[str]:
    """The step's `accept` tokens, spelled as `token_of` spells them."""
    return {token.strip().lower() for token in context.step.options.accept}


def describe_change(earlier: keys.Recipe, today: keys.Recipe) -> str:
    """Name the first few differences between two recipes."""
    return "; ".join(change.headline for change in keys.compare(earlier, today)[:3])


@dataclass(frozen=True)
class Earlier:
    """Another version, with its chunks in the form in which they could serve today's step."""

    recipe: keys.Recipe
    token: str
    change: str  # How today's recipe differs, in words.
    chunks: list[Chunk]


def donors(context: Context) -> Iterator[Donor]:
    """The versions that the step's tokens stand for."""
    tokens, today = given_tokens(context), context.version
    if not tokens:
        return
    known = [*context.history.other_keys, *(version.key for version in today.cache.versions())]
    if not tokens <= {token_of(key, today.key) for key in known}:
        known += context.sync.keys()
    chosen = [key for key in dict.fromkeys(known) if token_of(key, today.key) in tokens]
    found = [earlier for key in chosen if (earlier := _earlier(context, key, chunks_to_borrow))]
    is_unused = not found and tokens.isdisjoint(acceptance.token for acceptance in refreshes.acceptances(today))
    if is_unused and scope.is_for_one_step(context.step.options.accept):
        context.note(
            f"--accept {' '.join(sorted(tokens))} does nothing here: it stands for another change, or the version "
            "before that change has been removed.",
            urgent=True,
        )
    yield from (Donor(it.chunks, partial(_note, it.change), partial(_check, context, it)) for it in found)


def _check(context: Context, earlier: Earlier, own: Plan, found: Plan, scratch: Version) -> list[Chunk]:
    """The chunks of `found`, marked as accepted. Raises if today's code is seen to give other rows."""
    step, checked = context.step, recheck(context, found)
    if problem := refusal(context, checked, partial(known_difference, step, own, earlier.chunks, scratch)):
        raise CheckFailed(
            f"--accept {earlier.token} is refused, since the change ({earlier.change}) is not harmless: "
            f"{problem}. Leave the flag out to compute the rows anew, or undo the change."
        )
    recipes = earlier.recipe, context.capture.recipe
    kept = with_new_columns(step, found, checked.newly_read, recipes, scratch)
    facts = {ACCEPTED: dump_acceptance(Acceptance(earlier.recipe.key, earlier.token, time.time_ns(), earlier.change))}
    # A change may move a constant into a file. It is then harmless only for as long as that file stays as it is.
    reads = [*checked.reads, *newly_named_reads(*recipes, step.options.ignore)]
    return [replace(it, reads=list(dict.fromkeys([*it.reads, *reads]))).with_facts(facts) for it in kept]


def _note(change: str, rows: int) -> str:
    return (
        f"Accepted: {change}. {plural(rows, 'row')} came over from the earlier version, and will stay without the "
        'flag. --refresh (mode="refresh") undoes that.'
    )


@contextmanager
def undone_on_error(context: Context) -> Iterator[None]:
    """In a mode that verifies, have the changes that are accepted inside the block stand only if it succeeds."""
    started = time.time_ns()
    try:
        yield
    except DscacheError:
        if context.mode.verifies:
            refreshes.withdraw_acceptances(context.version, since=started)
        raise


def suggestion(context: Context, plan: Plan, *, is_upgrade: bool) -> tuple[str | None, str]:
    """The token for the recent version that has most of the missing rows, and advice to use it.

    There is advice only if those rows took long, or if an upgrade of dscache has changed the key.
    """
    if not context.history.other_keys:
        return None, ""
    sought = Spans.of(spread_rows(plan.missing, SOUGHT_ROWS))
    earlier, found = max(_recent(context, sought), key=lambda pair: pair[1].rows, default=(None, None))
    if earlier is None or found is None:
        return None, ""
    if not is_upgrade and found.seconds * len(plan.missing) / len(sought) < WORTH_A_LINE_SECONDS:
        return earlier.token, ""
    if len(sought) < len(plan.missing):
        found = match(context.step, earlier.chunks, plan.missing)
    which = "The last" if earlier.recipe.key == context.history.other_keys[0] else "An earlier"
    rows = f"{found.rows:,} of these rows" if len(found.missing) else "all these rows"
    finding = f"{which} version has {rows}, which took {duration(found.seconds)}."
    return earlier.token, f"{finding} If this change is harmless: --accept {earlier.token}"


def _recent(context: Context, sought: Spans) -> Iterator[tuple[Earlier, Plan]]:
    """The versions that have some of these calls, back to one that has all. A try on a few rows hides no full run."""
    for key in context.history.other_keys[:MOST_VERSIONS]:
        earlier = _earlier(context, key, chunks_to_count)
        if earlier and not (found := match(context.step, earlier.chunks, sought)).is_empty:
            yield earlier, found
            if not len(found.missing):
                return


def _earlier(context: Context, key: str, get: Callable[[Context, str, Adapt], list[Chunk]]) -> Earlier | None:
    """The version with a key, if it is the same kind of step as today's and has chunks."""
    version, step, today = context.sync.known(key), context.step, context.capture.recipe
    if not can_lend(context, version) or not (recipe := recipe_of(version)):
        return None
    before, now = ({part.name for part in it.ingredients if part.kind == "option"} for it in (recipe, today))
    is_another_kind = any((kind in before) != (kind in now) for kind in ("filter", "generator", "stream"))
    if is_another_kind or ("batched" in before and "batched" not in now):
        return None
    has_batches = step.per_row and batches.stored_batch_size(recipe) is not None
    if not (chunks := get(context, key, partial(batches.as_rows, step) if has_batches else list)):
        return None
    return Earlier(replace(recipe, key=key), token_of(key, today.key), describe_change(recipe, today), chunks)
