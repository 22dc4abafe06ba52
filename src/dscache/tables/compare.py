"""The one test of whether two outputs are equal. Diffs, `--verify`, `--accept` and the check of `per_row` all use it.

Values count, and not the types that store them: `1` equals `1.0`, and a file equals the same bytes embedded. A boolean
is no number, NaN equals itself, and a key that a dict lacks counts as None. On request, floats may differ by rounding,
which varies between batches, devices and library versions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dscache.fs import contents
from dscache.tables import arrays, equal, hf, media

# Shares of a value's size, or of the largest number in a vector, by the precision that the numbers show.
HALF_TOLERANCE = 3e-2
SINGLE_TOLERANCE = 1e-3  # GPUs multiply 32-bit floats with the precision of 16-bit ones.
DOUBLE_TOLERANCE = 1e-4  # They are often made from 32-bit ones.
NEAR_ZERO = 1e-6
EXACT_STEP = 0.25  # Multiples of this, such as counts and prices, fit 16 bits without having been rounded to them.
KEPT_DIGITS = range(3, 7)  # After `round(score, 4)`, the last digit may flip. With fewer digits, a flip is a change.


def is_same(one: Any, other: Any, typical: float | None = None) -> bool:
    """Whether two Python values are equal. With the `typical_size` of their column, floats may differ by rounding."""
    inside = None if typical is None else 0.0
    if isinstance(one, dict) and isinstance(other, dict):
        return all(is_same(one.get(name), other.get(name), inside) for name in one.keys() | other.keys())
    if isinstance(one, list) and isinstance(other, list):
        if len(one) == len(other) and typical is not None and one and all(map(_is_float, one + other)):
            return _close(np.array(one, float), np.array(other, float), typical)
        return len(one) == len(other) and all(is_same(*pair, inside) for pair in zip(one, other))
    if typical is not None and _is_float(one) and _is_float(other):
        return _close(np.array([one], float), np.array([other], float), typical)
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other or (one != one and other != other))


def unequal_rows(
    before: pa.Array, after: pa.Array, features: tuple[hf.Feature, hf.Feature], *, may_round: bool = False
) -> np.ndarray:
    """A mask of the rows in which two columns are not `is_same`, worked out in bulk."""
    mask = _unequal(before, after)
    if not mask.any():
        return mask
    if all(map(media.holds, features)):
        mask[mask] = _unequal(*map(_by_content, (before.filter(mask), after.filter(mask)), features))
    elif (has_json := any(media.holds(feature, is_json) for feature in features)) or may_round:
        doubtful = np.ones(len(mask), bool) if has_json and features[0] != features[1] else mask
        typical = typical_size(value.as_py() for value in before) if may_round else None
        pairs = zip(before.filter(doubtful), after.filter(doubtful))
        mask[doubtful] = [
            not is_same(python_value(old, features[0]), python_value(new, features[1]), typical) for old, new in pairs
        ]
    return mask


def python_value(stored: pa.Scalar, feature: hf.Feature) -> Any:
    """A stored value as `is_same` takes it: with JSON decoded, and media as they are stored."""
    value = stored.as_py()
    is_decoded = value is not None and media.holds(feature, is_json) and not media.holds(feature)
    return hf.decode(feature, value) if is_decoded else value


def is_json(feature: hf.Feature) -> bool:
    return hf.Json is not None and isinstance(feature, hf.Json)


def typical_size(values: Iterable[Any]) -> float:
    """The median size of a column's floats or vectors. A value near zero has the rounding error of the others."""
    vectors = (value if isinstance(value, list) else [value] for value in values)
    sizes = [float(np.abs(vector).max()) for vector in vectors if vector and all(map(_is_float, vector))]
    finite = list(filter(math.isfinite, sizes))
    return float(np.median(finite)) if finite else 0.0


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


def _is_float(value: Any) -> bool:
    return isinstance(value, float | np.floating)


def _close(first: np.ndarray, second: np.ndarray, typical: float) -> bool:
    both = np.concatenate([first, second])
    with np.errstate(all="ignore"):
        tolerance = _tolerance(both[np.isfinite(both)], typical)
        return bool(np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True))


def _tolerance(numbers: np.ndarray, typical: float) -> float:
    if not (numbers % EXACT_STEP).any():
        return 0.0
    size = max(float(np.abs(numbers).max()), typical)
    if (numbers.astype(np.float32) == numbers).all():
        return size * (HALF_TOLERANCE if _fit_16_bits(numbers) else SINGLE_TOLERANCE) + NEAR_ZERO
    return max(size * DOUBLE_TOLERANCE + NEAR_ZERO, _last_digit(numbers))


def _fit_16_bits(numbers: np.ndarray) -> bool:
    is_bfloat16 = not (numbers.astype(np.float32).view(np.uint32) & 0xFFFF).any()  # The upper half of a float32.
    return is_bfloat16 or bool((numbers.astype(np.float16) == numbers).all())


def _last_digit(numbers: np.ndarray) -> float:
    """A little more than one step of the last digit, if the function has rounded the numbers."""
    digits = next((digits for digits in range(KEPT_DIGITS.stop) if (numbers.round(digits) == numbers).all()), None)
    return 1.5 * 10.0**-digits if digits is not None and digits in KEPT_DIGITS else 0.0
