"""The feature that a column of a result ends up with."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dscache.assemble.gather import ResultColumn, ValueSource
from dscache.options import Options
from dscache.tables import arrays, hf, widen

NARROW_ROWS = 4096  # The first few rows nearly always show the whole of a feature.


def candidates(
    values: ResultColumn, original: hf.Feature | None, options: Options, early: int, *, from_table: bool
) -> Iterator[hf.Feature]:
    """The features to try in turn. A column that was overwritten keeps its `original` one if the values fit."""
    # Stock `map` tries the original type, unless the function returned a table, which has types of its own, or the
    # user switched that off, which it heeds only for batches.
    is_switched_off = options.batched and not options.try_original_type
    tries_original = not from_table and not is_switched_off
    if original is not None:
        has_same_type = all(source.column.type == hf.arrow_type(original) for source in values.sources)
        if has_same_type or tries_original:
            yield original
    feature = widest(values, early, use_json=options.use_json)
    if tries_original:
        yield from widen.reshaped(feature, original)
    yield feature
    if options.use_json:
        yield hf.Json()


def widest(values: ResultColumn, early: int, *, use_json: bool) -> hf.Feature:
    """As in `datasets`, dicts with different keys within the first `early` rows make a column JSON."""
    feature = widen.NULL
    for number, (place, own) in sorted(_features_by_source(values).items(), key=lambda item: item[1][0]):
        is_late = place >= early
        if not values.sources[number].is_typed:
            own = widen.widen(own, own, use_json=use_json, join_keys=is_late)
        feature = widen.widen(feature, own, use_json=use_json, join_keys=is_late)
    return feature


def _features_by_source(values: ResultColumn) -> dict[int, tuple[int, hf.Feature]]:
    """For each source in use: the first row that comes from it, and the feature that its rows alone would have."""
    found: dict[int, tuple[int, hf.Feature]] = {}
    pending, place = set(range(len(values.sources))), 0
    for part in values.parts():
        if part.window is not None and part.which is not None:
            present = np.unique(part.which).tolist()
            if all(values.sources[number].is_exact for number in pending.intersection(present)):
                for number in pending.intersection(present):
                    first = int(part.window.counts[: np.argmax(part.which == number)].sum())
                    found[number] = place + first, values.sources[number].feature
                pending, place = pending.difference(present), place + len(part.window)
                continue
        if not pending:
            break
        gathered = part.gather()
        for number, places in arrays.groups(gathered.which):
            if number in pending:
                source, (first, feature) = values.sources[number], found.get(number, (place + places[0], widen.NULL))
                found[number] = first, _narrowed(source, gathered.positions[places], feature)
                if found[number][1] == source.feature:
                    pending.remove(number)
        place += len(gathered.which)
    return found


def _narrowed(source: ValueSource, positions: np.ndarray, feature: hf.Feature) -> hf.Feature:
    """`feature`, widened by as much of the source's as these rows use."""
    if source.is_exact:
        return source.feature
    for start in range(0, len(positions), NARROW_ROWS):
        some = positions[start : start + NARROW_ROWS]
        for cut in arrays.cuts(source.column.measure(some)):
            feature = widen.widen(feature, widen.narrow(source.column.take(some[cut]), source.feature), use_json=False)
            if feature == source.feature:
                return feature
    return feature
