"""Which rows of two arrays differ, in bulk. Values count, and not the types in which they happen to be stored."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dscache.diffs.values import is_json, is_same, to_python
from dscache.fs import contents
from dscache.tables import arrays, equal, hf, media


def differing(before: pa.Array, after: pa.Array, features: tuple[hf.Feature, hf.Feature]) -> np.ndarray:
    """A mask. Media count by their bytes, wherever those lie, and JSON by what it says."""
    mask = _unequal(before, after)
    if not mask.any():
        return mask
    if all(map(media.holds, features)):
        old, new = map(_by_content, (before.filter(mask), after.filter(mask)), features)
        mask[mask] = _unequal(old, new)
    elif any(media.holds(feature, is_json) for feature in features):
        doubtful = np.ones(len(mask), bool) if features[0] != features[1] else mask
        pairs = zip(before.filter(doubtful).to_pylist(), after.filter(doubtful).to_pylist())
        mask[doubtful] = [not is_same(*map(to_python, pair, features)) for pair in pairs]
    return mask


def _by_content(array: pa.Array, feature: hf.Feature) -> pa.Array:
    return equal.by_content(array, feature, contents.digest_files)


def _unequal(before: pa.Array, after: pa.Array) -> np.ndarray:
    before, after = arrays.plain(before), arrays.plain(after)
    old_nulls, new_nulls = arrays.null_mask(before), arrays.null_mask(after)
    if before.null_count == len(before) or after.null_count == len(after):
        return np.asarray(old_nulls != new_nulls)
    if pa.types.is_struct(before.type) and pa.types.is_struct(after.type):
        inside = _unequal_structs(before, after)
    elif arrays.is_list(before.type) and arrays.is_list(after.type):
        inside = _unequal_lists(before, after)
    else:
        inside = _unequal_scalars(before, after)
    return np.asarray((old_nulls != new_nulls) | (inside & ~old_nulls))


def _unequal_structs(before: pa.Array, after: pa.Array) -> np.ndarray:
    old, new = ({field.name: child for field, child in zip(it.type, it.flatten())} for it in (before, after))
    mask, nulls = np.zeros(len(before), bool), pa.nulls(len(before))
    for name in old | new:
        mask |= _unequal(old.get(name, nulls), new.get(name, nulls))
    return mask


def _unequal_lists(before: pa.Array, after: pa.Array) -> np.ndarray:
    (old, old_offsets), (new, new_offsets) = arrays.unnest(before), arrays.unnest(after)
    lengths = np.diff(old_offsets)
    mask = np.asarray(lengths != np.diff(new_offsets))
    if mask.any():
        old, new = (arrays.unnest(array.filter(~mask))[0] for array in (before, after))
    filled = np.flatnonzero(~mask & (lengths > 0))
    if len(filled):
        mask[filled] = np.logical_or.reduceat(_unequal(old, new), arrays.running(lengths[filled])[:-1])
    return mask


def _unequal_scalars(before: pa.Array, after: pa.Array) -> np.ndarray:
    if arrays.is_text(before.type) != arrays.is_text(after.type):
        return np.ones(len(before), bool)
    before, after = (it.cast(pa.float32()) if pa.types.is_float16(it.type) else it for it in (before, after))
    try:
        mask = pc.not_equal(before, after)
    except pa.ArrowException:  # Arrow has no type that holds both.
        return np.array([not is_same(*pair) for pair in zip(before.to_pylist(), after.to_pylist())], bool)
    if mask.true_count and pa.types.is_floating(before.type) and pa.types.is_floating(after.type):
        mask = pc.and_not(mask, pc.and_(pc.is_nan(before), pc.is_nan(after)))
    return np.array(mask.fill_null(False).to_numpy(zero_copy_only=False))
