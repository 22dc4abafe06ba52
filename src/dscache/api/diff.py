"""Provides `diff`, which compares the last two finished runs of a step."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from dscache import diffs
from dscache.diffs import Diff
from dscache.diffs.sides import settings_of
from dscache.diffs.versions import is_edit
from dscache.errors import BadType, BadValue
from dscache.options import at_least, listify
from dscache.store import finished, history, names
from dscache.store.cache import Cache
from dscache.store.finished import LastRuns
from dscache.store.format import Record


def diff(
    step: str,
    limit: int = 20,
    columns: str | Iterable[str] | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Diff:
    """Compare a step's last finished run with the one before, with up to `limit` examples. No function is called.

    >>> found = diff("cleaned")
    >>> found.rows_changed, found.columns
    (312, {'clean': 312})

    `step` is a name as verdicts show it. With `columns`, only those output columns are compared.
    """
    if not isinstance(step, str):
        raise BadType(f'diff takes the name of a step, as in diff("cleaned"), not {type(step).__name__}.')
    at_least("limit", limit, 0)
    if (wanted := None if columns is None else listify("columns", columns)) == ():
        raise BadValue("columns is empty. Name at least one column, or leave it out to compare all.")
    cache = Cache.open(cache_dir)
    records = history.records(cache)
    if not (named := names.named(records, step)):
        raise names.unknown(step, records)
    if not (candidates := _with_two_runs(cache, named)):
        raise _nothing_to_compare(cache, step, named)
    short, chosen = names.short_names(record.step for record in records), candidates[0]
    if (found := diffs.of_runs(cache, chosen, limit, wanted)) is None:
        raise BadValue(
            f"The rows of one of the last two finished runs of {step!r} have been removed from the cache, so there is "
            "nothing to compare."
        )
    others = ", ".join(short[other.step] for other in candidates[1:])
    notes = (*found.notes, f"Other steps of this name: {others}.") if others else found.notes
    return replace(found, name=short[chosen.step], notes=notes)


def _with_two_runs(cache: Cache, records: list[Record]) -> list[LastRuns]:
    """The steps that have finished twice and were not swapped for another: edited ones first, then the latest."""
    found = list(filter(None, (finished.load(cache, step) for step in {record.step for record in records})))
    current = [it for it in found if not any(it.step.id in other.replaces and other.time > it.time for other in found)]
    return sorted((it for it in current if it.before), key=lambda it: (is_edit(it), it.time), reverse=True)


def _nothing_to_compare(cache: Cache, step: str, records: list[Record]) -> BadValue:
    if all("stream" in settings_of(cache.version(record.key)) for record in records):
        return BadValue(
            f"{step!r} is a stream's step, whose rows are not kept in order, so it has no diff. Try the function on "
            "some rows instead: Dataset.from_list(list(stream.take(1000)))."
        )
    return BadValue(
        f"The cache has fewer than two finished versions of {step!r}, so there is nothing to compare. Edit the step "
        "and run it to its end, or try the edit with --preview."
    )
