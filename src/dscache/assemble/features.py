"""Chooses the feature of each column that a function returned.

Media that come back under a new name take the feature of the input column that they came from. Their values do not tell
that feature, so the first one is looked up among the media that the calls read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Audio, Image, LargeList, List, Video

from dscache.assemble.gather import ResultColumn, ValueSource
from dscache.options import Options
from dscache.plan.signatures import signatures_in
from dscache.store.chunks import Chunk
from dscache.store.results import Layout
from dscache.tables import arrays, hf, media, widen
from dscache.tables.view import DatasetView

NARROW_ROWS = 4096  # The first few rows nearly always show the whole of a feature.
_ANY_MEDIA = Image(decode=False)
_NO_BYTES = f'"bytes": {hf.dump_feature(widen.NULL)}'  # In the text of a feature, where such values are only paths.


def candidate_features(
    values: ResultColumn, original: hf.Feature | None, options: Options, early: int, *, from_table: bool
) -> Iterator[hf.Feature]:
    """Yield the features to try for a column, best first. An overwritten column's `original` one may lead."""
    # Stock `map` tries the original type, unless the function returned a table, which has types of its own, or the
    # user switched that off, which it heeds only for batches.
    is_switched_off = options.batched and not options.try_original_type
    tries_original = not from_table and not is_switched_off
    if original is not None:
        has_same_type = all(source.column.type == hf.arrow_type(original) for source in values.sources)
        if has_same_type or tries_original:
            yield original
    feature = widest_feature(values, early, use_json=options.use_json)
    if tries_original:
        yield from widen.reshaped(feature, original)
    yield feature
    if options.use_json:
        yield hf.Json()


def widest_feature(values: ResultColumn, early: int, *, use_json: bool) -> hf.Feature:
    """The one feature that holds all of a column's values.

    As in `datasets`, dicts with different keys within the first `early` rows make it JSON.
    """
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
    """Widen `feature` by as much of the source's feature as these rows need."""
    if source.is_exact:
        return source.feature
    for start in range(0, len(positions), NARROW_ROWS):
        some = positions[start : start + NARROW_ROWS]
        for cut in arrays.cuts(source.column.measure(some)):
            feature = widen.widen(feature, widen.narrow(source.column.take(some[cut]), source.feature), use_json=False)
            if feature == source.feature:
                return feature
    return feature


def with_input_features(
    candidates: Iterable[hf.Feature], name: str, values: ResultColumn, view: DatasetView, chunks: list[Chunk]
) -> Iterator[hf.Feature]:
    """Yield a column's candidates, each after a form with the input's media features if it holds those media."""
    for feature in candidates:
        if feature != view.features.get(name) and any(map(_may_be_handed_back, _leaves(feature))):
            read = {column for signature in signatures_in(chunks).values() for column in signature.read}
            columns = [column for column, own in view.features.items() if column in read and media.holds(own)]
            if columns and (retyped := _retyped(feature, values, view, columns)) != feature:
                yield retyped
        yield feature


def may_lack_features(layout: Layout, views: Iterable[DatasetView]) -> bool:
    """Whether a stored result has a new column of bare paths, which may be media that were not recognised."""
    texts = (text for split in layout.splits if split for name, text in split.features.items() if split.columns[name])
    return any(_NO_BYTES in text for text in texts) and any(media.holds(view.features) for view in views)


def _may_be_handed_back(leaf: hf.Feature) -> bool:
    return isinstance(leaf, Audio | Video) or media.is_stored_form(leaf)


def _leaves(feature: hf.Feature) -> list[hf.Feature]:
    """The media in a feature, typed or not, in the order of `media.find`."""
    if media.is_media(feature) or media.is_stored_form(feature):
        return [feature]
    if isinstance(feature, dict):
        return [leaf for child in feature.values() for leaf in _leaves(child)]
    return _leaves(feature.feature) if isinstance(feature, List | LargeList) else []


def _replaced(feature: hf.Feature, replace: Callable[[hf.Feature], hf.Feature]) -> hf.Feature:
    if media.is_media(feature) or media.is_stored_form(feature):
        return replace(feature)
    if isinstance(feature, dict):
        return {name: _replaced(child, replace) for name, child in feature.items()}
    if isinstance(feature, List):
        return List(_replaced(feature.feature, replace), length=feature.length)
    return LargeList(_replaced(feature.feature, replace)) if isinstance(feature, LargeList) else feature


def _retyped(feature: hf.Feature, values: ResultColumn, view: DatasetView, columns: list[str]) -> hf.Feature:
    try:
        samples = iter(_first_values(values, _replaced(feature, lambda _: _ANY_MEDIA)))
    except widen.Misfit:
        return feature

    def choose(leaf: hf.Feature) -> hf.Feature:
        if (sample := next(samples)) is None or not _may_be_handed_back(leaf):
            return leaf
        found = [own for column in columns for own in _features_holding(sample, view, column)]
        if media.is_stored_form(leaf):
            return min(found, key=lambda own: getattr(own, "decode", True), default=leaf)
        found = [own for own in found if type(own) is type(leaf) and own.decode]
        return found[0] if found and all(own == found[0] for own in found) and _suits(found[0], leaf) else leaf

    return _replaced(feature, choose)


def _suits(own: hf.Feature, inferred: hf.Feature) -> bool:
    return getattr(inferred, "sampling_rate", None) in (None, getattr(own, "sampling_rate", None))


def _first_values(values: ResultColumn, feature: hf.Feature) -> list[pa.StructScalar | None]:
    """The first value that is not null, for each medium in a column's feature."""
    found: list[pa.StructScalar | None] = [None] * len(_leaves(feature))
    for part in values.parts():
        gathered = part.gather()
        for cut in arrays.cuts(gathered.sizes()):
            array = gathered.take(cut, feature, forced=False)
            for number, (_, storage, _) in enumerate(media.find(array, feature, np.arange(len(array)))):
                if found[number] is None and storage.null_count < len(storage):
                    found[number] = storage[int(np.argmin(arrays.null_mask(storage)))]
            if all(value is not None for value in found):
                return found
    return found


def _features_holding(value: pa.StructScalar, view: DatasetView, name: str) -> Iterator[hf.Feature]:
    """The features of those media in an input column that have this value."""
    feature = view.features[name]
    for number, leaf in enumerate(filter(media.is_media, _leaves(feature))):
        count = partial(_count, value, feature, number)
        starts = range(0, view.rows, arrays.BLOCK_ROWS)
        windows = (np.arange(start, min(start + arrays.BLOCK_ROWS, view.rows)) for start in starts)
        if any(view.column(name).measure(view.underlying(rows), count).any() for rows in windows):
            yield leaf


def _count(value: pa.StructScalar, feature: hf.Feature, leaf: int, array: pa.Array) -> np.ndarray:
    """Count each row's media in one leaf that equal `value`, by their bytes or else by their path."""
    _, storage, rows = list(media.find(array, feature, np.arange(len(array))))[leaf]
    field = "bytes" if value["bytes"].is_valid else "path"
    is_same = pc.equal(pc.struct_field(storage, field), value[field]).fill_null(False)
    return np.bincount(rows[is_same.to_numpy(zero_copy_only=False)], minlength=len(array))
