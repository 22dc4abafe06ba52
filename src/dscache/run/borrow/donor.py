"""The stage that takes rows from a donor: another version whose chunks may serve today's step."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from dscache.display.report import plural
from dscache.fs.files import is_writable
from dscache.plan import Plan, match
from dscache.run.candidates import PLAN_AGAIN, Extra, is_uneven
from dscache.run.context import Context
from dscache.store import chunks
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ALONE, DIGESTED_FROM, RunId

# Given today's plan, the plan of the donor's rows and a scratch version, it returns the chunks to keep, or raises.
Check = Callable[[Plan, Plan, Version], list[Chunk]]


@dataclass(frozen=True)
class Donor:
    """With a `check`, the rows become part of today's version. Without one, they serve this run only."""

    chunks: list[Chunk]
    note: Callable[[int], str]  # For the verdict, given the count of rows that were taken.
    check: Check | None = None
    calls: bool = True  # Whether the check calls the function.


def take_rows(context: Context, donor: Donor, plan: Plan) -> Extra | None:
    """Take those of a plan's missing calls that a donor has."""
    found = match(context.step, _of_use(context, plan, donor.chunks), plan.missing)
    if donor.check is None:
        context.note(donor.note(found.rows), urgent=found.is_empty)
        return None if found.is_empty else Extra(lent=tuple(found.chunks))
    if found.is_empty:
        return None
    if not donor.calls and not (context.mode.writes and is_writable(context.version.cache.root)):
        context.note(donor.note(found.rows))
        return Extra(lent=tuple(found.chunks))
    if donor.calls and not context.mode.calls:
        rows = plural(found.rows, "row")
        context.note(f"{rows} would come from an earlier version, once a few have been computed to check that.")
        return Extra(promised=tuple(found.chunks))
    context.create_version()
    with context.version.scratch() as scratch:
        _copy(donor.check(plan, found, scratch), context.version)
    context.note(donor.note(found.rows))
    return PLAN_AGAIN


def _of_use(context: Context, plan: Plan, offered: list[Chunk]) -> list[Chunk]:
    """Leave out the chunks that the version has, and those that pair rows by position where that is known to fail."""
    known = {checksum for chunk in plan.chunks for checksum in (chunk.checksum, chunk.facts.get(DIGESTED_FROM))}
    is_even = not is_uneven(context.version.row_check(), plan.chunks)
    return [chunk for chunk in offered if chunk.checksum not in known and (is_even or ALONE in chunk.facts)]


def _copy(borrowed: list[Chunk], version: Version) -> None:
    """Give chunks to a version. Their runs keep their order, and come after all that it has."""
    now, runs = time.time_ns(), dict[RunId, RunId]()
    for chunk in borrowed:
        chunks.copy_chunk(chunk, version, runs.setdefault(chunk.run, RunId(now + len(runs))))
