"""Whether two outputs are the same but for rounding, which differs between batches, devices and library versions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

# Shares of a value's size, or of the largest number in a vector, by the precision that the numbers show.
HALF_TOLERANCE = 3e-2
SINGLE_TOLERANCE = 1e-3  # GPUs multiply 32-bit floats with the precision of 16-bit ones.
DOUBLE_TOLERANCE = 1e-4  # They are often made from 32-bit ones.
NEAR_ZERO = 1e-6
EXACT_STEP = 0.25  # Multiples of this, such as counts and prices, fit 16 bits without having been rounded to them.
KEPT_DIGITS = range(3, 7)  # After `round(score, 4)`, the last digit may flip. With fewer digits, a flip is a change.


def typical_size(values: Iterable[Any]) -> float:
    """Of a column of floats or vectors. A value that happens to be near zero has the rounding error of the others."""
    vectors = (value if isinstance(value, list) else [value] for value in values)
    sizes = [float(np.abs(vector).max()) for vector in vectors if vector and all(map(_is_float, vector))]
    finite = list(filter(math.isfinite, sizes))
    return float(np.median(finite)) if finite else 0.0


def same(first: Any, second: Any, typical: float = 0.0) -> bool:
    """For values as Arrow gives them. A key that one dict lacks counts as None."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(same(first.get(name), second.get(name)) for name in first.keys() | second.keys())
    if _is_float(first) and _is_float(second):
        return _close(np.array([first], float), np.array([second], float), typical)
    if not (isinstance(first, list) and isinstance(second, list)):
        return bool(first == second)
    if len(first) != len(second):
        return False
    if first and all(map(_is_float, first + second)):
        return _close(np.array(first, float), np.array(second, float), typical)
    return all(map(same, first, second))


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
