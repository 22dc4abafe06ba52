"""What counts as a difference when a few rows are computed again."""

import numpy as np
import pytest

from dscache.tables.compare import is_same, typical_size


def single(value):
    return float(np.float32(value))


def half(value):
    return float(np.float16(value))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([single(0.7), single(1e-5)], [single(0.700001), single(2e-5)]),
        (half(0.913), half(0.917)),
        (0.1234, 0.1235),
        ({"score": float("nan"), "label": None}, {"score": float("nan")}),
    ],
)
def test_rounding_is_no_difference(first, second):
    assert is_same(first, second, 0.0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (100.5, 101.5),
        (1e6, 1e6 + 1),
        (0.12, 0.13),
        (single(0.7), single(0.702)),
        ([0.1], [0.1, 0.0]),
        (0.1, None),
        (True, 1),
    ],
)
def test_a_small_change_is_one(first, second):
    assert not is_same(first, second, 0.0)


def test_a_score_near_zero_has_the_rounding_error_of_its_column():
    assert not is_same(half(0.011), half(0.015), 0.0)
    assert is_same(half(0.011), half(0.015), typical_size([4.1, -6.3, 0.011, None]))
