"""Whether two outputs are the same but for rounding, which differs between batches, devices and library versions."""

from __future__ import annotations

from typing import Any

import numpy as np

# Shares of a value's size, or of the largest number in a vector, by the precision that the numbers show.
HALF_TOLERANCE = 3e-2
SINGLE_TOLERANCE = 1e-3  # GPUs multiply 32-bit floats with the precision of 16-bit ones.
DOUBLE_TOLERANCE = 1e-4  # They are often made from 32-bit ones.
NEAR_ZERO = 1e-6


def same(first: Any, second: Any) -> bool:
    """For values as Arrow gives them. A key that one dict lacks counts as None."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(same(first.get(name), second.get(name)) for name in first.keys() | second.keys())
    if _are_floats(first, second):
        return _close(np.array([first], float), np.array([second], float))
    if not (isinstance(first, list) and isinstance(second, list)):
        return bool(first == second)
    if len(first) != len(second):
        return False
    if first and all(map(_are_floats, first, second)):
        return _close(np.array(first, float), np.array(second, float))
    return all(map(same, first, second))


def _are_floats(first: Any, second: Any) -> bool:
    return isinstance(first, float | np.floating) and isinstance(second, float | np.floating)


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    both = np.concatenate([first, second])
    with np.errstate(all="ignore"):
        return bool(np.allclose(first, second, 0, _tolerance(both[np.isfinite(both)]), equal_nan=True))


def _tolerance(numbers: np.ndarray) -> float:
    if (numbers == numbers.round()).all():
        return 0.0
    size, single = float(np.abs(numbers).max()), numbers.astype(np.float32)
    if (single == numbers).all():
        is_bfloat16 = not (single.view(np.uint32) & 0xFFFF).any()
        is_half = is_bfloat16 or (numbers.astype(np.float16) == numbers).all()
        return size * (HALF_TOLERANCE if is_half else SINGLE_TOLERANCE) + NEAR_ZERO
    digits = next((digits for digits in range(1, 7) if (numbers.round(digits) == numbers).all()), 0)
    last_digit = 1.5 * 10.0**-digits if digits >= 3 else 0.0  # After `round(score, 4)`, that digit may flip.
    return max(size * DOUBLE_TOLERANCE + NEAR_ZERO, last_digit)
