"""Accepting a harmless change: the rows of an earlier version are carried over to today's key."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from dscache import keys
from dscache.display.report import duration, plural
from dscache.errors import DscacheError
from dscache.fs.files import digest_json
from dscache.plan import Plan, match
from dscache.run.batch_rows import in_rows, stored_batch_size
from dscache.run.context import Context
from dscache.run.new_columns import NOTHING_READ, digested_again, newly_named, union
from dscache.run.overlap import known_difference
from dscache.run.recheck import COUNT, recheck, spread_rows
from dscache.run.remote import Form, earlier_chunks
from dscache.step import MapStep
from dscache.step.sources.spans import Spans
from dscache.store import refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ACCEPTED, Acceptance, dump_acceptance

WORTH_A_LINE_SECONDS = 2.0
SOUGHT_ROWS = 2000  # Of the missing ones, to see whether an earlier version is worth a closer look.
MOST_VERSIONS = 5  # Each costs a look-up of those rows on every miss.


def token_of(earlier: str, key: str) -> str:
    """It stands for one pair of keys, so it never covers a later edit."""
    return digest_json([earlier, key])[:8]


@dataclass(frozen=True)
class Earlier:
    """Another version, with its chunks in the form in which they could serve today's step."""

    version: Version
    recipe: keys.Recipe
    token: str
    change: str
    chunks: list[Chunk]


def _earlier(context: Context, key: str, *, to_use: bool = False) -> Earlier | None:
    version, step, today = context.exchange.known(key), context.step, context.capture.recipe
    if version.state() or not (stored := version.recipe()):
        return None
    recipe = keys.Recipe.from_json(stored)
    before, now = _option_names(recipe), _option_names(today)
    is_another_kind = any((kind in before) != (kind in now) for kind in ("filter", "generator"))
    if is_another_kind or ("batched" in before and "batched" not in now):
        return None
    form: Form = list
    if isinstance(step, MapStep) and step.per_row and (size := stored_batch_size(recipe)) is not None:
        form = in_rows(step, size)
    if not (chunks := earlier_chunks(context, key, to_use=to_use, form=form)):
        return None
    change = "; ".join(change.headline for change in keys.compare(recipe, today)[:3])
    return Earlier(version, recipe, token_of(key, today.key), change, form(chunks))


def _option_names(recipe: keys.Recipe) -> set[str]:
    return {part.name for part in recipe.ingredients if part.kind == "option"}


def offer(context: Context, plan: Plan, *, is_upgrade: bool) -> str | None:
    """The token for the recent version that has most of the missing rows.

    A note gives it if those took long, or if only an upgrade of dscache has changed the key.
    """
    if not _other_keys(context):
        return None
    sought = Spans.of(spread_rows(plan.missing, SOUGHT_ROWS))
    earlier, found = max(_recent(context, sought), key=lambda pair: pair[1].rows, default=(None, None))
    if earlier is None or found is None:
        return None
    if is_upgrade or found.seconds * len(plan.missing) / len(sought) >= WORTH_A_LINE_SECONDS:
        if len(sought) < len(plan.missing):
            found = match(context.step, earlier.chunks, plan.missing)
        which = "The last" if earlier.version.key == _other_keys(context)[0] else "An earlier"
        rows = f"{found.rows:,} of these rows" if len(found.missing) else "all these rows"
        context.note(
            f"{which} version has {rows}, which took {duration(found.seconds)}. If this change is harmless: "
            f"--accept {earlier.token}",
            urgent=True,
        )
    return earlier.token


def _other_keys(context: Context) -> list[str]:
    """Those of the step's other versions, newest first."""
    return [record.key for record in context.past.records if record.key != context.version.key]


def _recent(context: Context, sought: Spans) -> Iterator[tuple[Earlier, Plan]]:
    """The versions that have some of these calls, back to one that has all. A try on a few rows hides no full run."""
    for key in _other_keys(context)[:MOST_VERSIONS]:
        earlier = _earlier(context, key)
        if earlier and not (found := match(context.step, earlier.chunks, sought)).is_empty:
            yield earlier, found
            if not len(found.missing):
                return


def accepted_versions(context: Context) -> list[Earlier]:
    """The versions that the step's tokens stand for."""
    tokens, today = {token.strip().lower() for token in context.step.options.accept}, context.version
    if not tokens:
        return []
    known = [*_other_keys(context), *(version.key for version in today.cache.versions())]
    if not tokens <= {token_of(key, today.key) for key in known}:
        known += context.exchange.keys()
    chosen = [key for key in dict.fromkeys(known) if token_of(key, today.key) in tokens]
    found = [earlier for key in chosen if (earlier := _earlier(context, key, to_use=True))]
    if not found and tokens.isdisjoint(acceptance.token for acceptance in refreshes.acceptances(today)):
        context.note(
            f"--accept {' '.join(sorted(tokens))} does nothing here: it stands for another change, or the version "
            "before that change has been removed.",
            urgent=True,
        )
    return found


def check_acceptance(context: Context, earlier: Earlier, own: Plan, found: Plan, scratch: Version) -> list[Chunk]:
    """The chunks of `found`, marked as accepted. It raises if today's code is seen to give other rows.

    A few calls are made again, and all that today's version has stored in `own` is compared too.
    """
    step, checked = context.step, recheck(context, found)
    problem, left_out = checked.problem, {str(step.options.row_index), *context.capture.clock.stamped}
    if not problem and known_difference(context, own, earlier.chunks, left_out) and COUNT not in checked.varying():
        problem = known_difference(context, own, earlier.chunks, left_out | checked.varying())
    if problem:
        raise DscacheError(
            f"--accept {earlier.token} is refused, since the change ({earlier.change}) is not harmless: "
            f"{problem}. Leave the flag out to compute the rows anew, or undo the change."
        )
    if checked.samples:
        context.note("The function samples, so the accepted change could not be checked in the columns that vary.")
    context.note(
        f"Accepted: {earlier.change}. {plural(found.rows, 'row')} came over from the earlier version, and will stay "
        'without the flag. --refresh (mode="refresh") undoes that.'
    )
    carried = found.chunks
    if isinstance(step, MapStep):
        more = union([checked.newly_read, newly_named(step, earlier.recipe, context.capture.recipe)])
        carried = carried if more == NOTHING_READ else digested_again(step, found, more, scratch)
    facts = {ACCEPTED: dump_acceptance(Acceptance(earlier.version.key, earlier.token, time.time_ns(), earlier.change))}
    # A change may move a constant into a file. It is then harmless only for as long as that file stays as it is.
    return [replace(it, reads=list(dict.fromkeys([*it.reads, *checked.reads]))).with_facts(facts) for it in carried]


@contextmanager
def undone_on_error(context: Context) -> Iterator[None]:
    """If the block fails, the changes that were accepted inside it do not stand."""
    started = time.time_ns()
    try:
        yield
    except DscacheError:
        refreshes.withdraw_acceptances(context.version, since=started)
        raise
