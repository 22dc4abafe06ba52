"""Comparing a result from the cache with one that was computed again."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from dscache.code.secrets import redact
from dscache.errors import DscacheError
from dscache.tables import arrays
from dscache.tables.digests import row_digests
from dscache.tables.view import DatasetView


def refuse_difference(cached: Any, fresh: Any, split: str | None) -> None:
    if difference := _difference(DatasetView(cached), DatasetView(fresh)):
        raise DscacheError(
            f"The cache differs from a new run{f' of {split}' if split else ''}: {difference}. The function draws "
            "random numbers, or depends on something that dscache cannot see: add that with depends_on=, or replace "
            'the result with --refresh (mode="refresh").'
        )


def _difference(cached: DatasetView, fresh: DatasetView) -> str:
    if list(cached.features) != list(fresh.features):
        return f"it has the columns {list(cached.features)}, and the new run {list(fresh.features)}"
    rows = np.arange(min(cached.rows, fresh.rows))
    for cut in arrays.cuts(cached.sizes(cached.features, rows) + fresh.sizes(fresh.features, rows)):
        for name in cached.features:
            old, new = cached.take(name, rows[cut]), fresh.take(name, rows[cut])
            for row in np.flatnonzero((row_digests(old) != row_digests(new)).any(axis=0))[:1].tolist():
                was, now = (redact(reprlib.repr(side[row].as_py())) for side in (old, new))
                return f"row {cut.start + row}, column {name!r} was {was} and is now {now}"
    if cached.rows != fresh.rows:
        return f"it has {cached.rows} rows, and the new run {fresh.rows}, so they part at row {len(rows)}"
    changed = [name for name in cached.features if cached.features[name] != fresh.features[name]]
    return f"column {changed[0]!r} has another type from row 0 on" if changed else ""
