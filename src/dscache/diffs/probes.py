"""Tells whether two inputs have their rows in the same places, from a few rows of the columns that tell rows apart.

The digests of calls cannot tell that: after an edit upstream, a row may have the very value that another had before.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from operator import eq

import numpy as np
import pyarrow as pa
import xxhash

from dscache.step.sources.dataset import DatasetSource
from dscache.store.finished import Probes
from dscache.tables import arrays
from dscache.tables.view import DatasetView

PROBES = 64  # In each split.
MOST_COLUMNS = 4
MOST_BYTES = 1 << 20  # Of the probes of one column.
DISTINCT = 0.75  # The share of a column's probes that must differ from each other.
MAPPING = ""  # In place of a column: where rows lie behind a shuffle. It can only show that they have moved.


def take(source: DatasetSource) -> Probes:
    """Probe an input, for the next run to compare its own with."""
    sizes = [view.rows for view in source.views]
    fields = source.views[0].dataset.data.schema if source.views else ()
    names = (field.name for field in fields if pa.types.is_integer(field.type) or arrays.is_text(field.type))
    found = _digests(source, [*islice(names, MOST_COLUMNS), MAPPING], sizes)
    return Probes(
        sizes, {name: " ".join(it) for name, it in found.items() if len(set(it)) > max(DISTINCT * len(it), 1)}
    )


def agreement(earlier: Probes | None, source: DatasetSource) -> dict[str, float]:
    """For each column, the share of an earlier input's probes that this one has in the same places."""
    sizes = [view.rows for view in source.views]
    if earlier is None or len(sizes) != len(earlier.splits) or sizes[:-1] != earlier.splits[:-1]:
        return {}
    found = _digests(source, earlier.digests, earlier.splits)
    same = {name: list(map(eq, now, earlier.digests[name].split())) for name, now in found.items() if len(now) > 1}
    return {name: sum(flags) / len(flags) for name, flags in same.items() if name != MAPPING or not all(flags)}


def _digests(source: DatasetSource, names: Iterable[str], sizes: list[int]) -> dict[str, list[str]]:
    """Digest the rows at which an input with splits of these sizes is probed, as far as `source` has them."""
    spreads = (np.linspace(0, size - 1, min(size, PROBES)).round().astype(np.int64) for size in sizes)
    rows = [spread[spread < view.rows] for spread, view in zip(spreads, source.views)]
    places = [(view, view.underlying(own)) for view, own in zip(source.views, rows) if len(own)]
    found = {name: [_values(view, name, own) for view, own in places] for name in names}
    return {
        name: [xxhash.xxh32_hexdigest(ascii(value).encode()) for values in splits for value in values]
        for name, splits in found.items()
        if all(splits)
    }


def _values(view: DatasetView, name: str, places: np.ndarray) -> list[object]:
    """Some values of a column. There are none if the split lacks it, or if they are large."""
    if name == MAPPING:
        return list(places.tolist())
    if name not in view.features or view.column(name).measure(places).sum() > MOST_BYTES:
        return []
    return list(view.column(name).take(places).to_pylist())
