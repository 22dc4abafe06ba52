"""Provides `diff`, which shows what the last edit of a step did to its rows."""

from __future__ import annotations

import os
from dataclasses import replace

from dscache import diffs
from dscache.diffs import Diff
from dscache.diffs.sides import settings_of
from dscache.errors import BadType, BadValue
from dscache.options import at_least
from dscache.store import history, names
from dscache.store.cache import Cache
from dscache.store.format import Record


def diff(step: str, limit: int = 20, *, cache_dir: str | os.PathLike[str] | None = None) -> Diff:
    """Compare a step's last result with its version before that, with up to `limit` examples. No function is called.

    >>> found = diff("cleaned")
    >>> found.rows_changed, found.columns
    (312, {'clean': 312})

    `step` is a name as verdicts show it.
    """
    if not isinstance(step, str):
        raise BadType(f'diff takes the name of a step, as in diff("cleaned"), not {type(step).__name__}.')
    at_least("limit", limit, 0)
    cache = Cache.open(cache_dir)
    records = history.records(cache)
    if not (named := names.named(records, step)):
        raise names.unknown(step, records)
    short, candidates = names.short_names(record.step for record in records), _last_of_each(named)
    for record in candidates:
        if found := diffs.of_step(cache, record.step, limit=limit):
            others = ", ".join(short[other.step] for other in candidates if other is not record)
            notes = (*found.notes, f"Other steps of this name: {others}.") if others else found.notes
            return replace(found, name=short[record.step], notes=notes)
    if all("stream" in settings_of(cache.version(record.key)) for record in candidates):
        raise BadValue(
            f"{step!r} is a stream's step, whose rows are not kept in order, so it has no diff. Try the function on "
            "some rows instead: Dataset.from_list(list(stream.take(1000)))."
        )
    raise BadValue(
        f"The cache has fewer than two finished versions of {step!r}, so there is nothing to compare. Edit the step "
        "and run it to its end, or try the edit with --preview."
    )


def _last_of_each(records: list[Record]) -> list[Record]:
    """The last record of each step. Those whose last run followed an edit come first, then the latest."""
    last = {record.step: record for record in reversed(records)}.values()
    return sorted(last, key=lambda it: (bool(it.report.effect), bool(it.last_work.effect), it.time), reverse=True)
