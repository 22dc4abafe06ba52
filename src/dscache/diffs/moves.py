"""Counts how rows moved between the labels of a column that has only a few, as in `good → bad: 12`."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Value

from dscache.tables import hf

MOST_LABELS = 32
MOST_NUMBERS = 11  # Grades from 0 to 10 are labels too. More whole numbers are measurements.
LONGEST_LABEL = 60  # Characters.
FIRST_LOOK = 4 * MOST_LABELS  # So few rows show of most columns that they hold no labels.
_LABEL_TYPES = (str, int, type(None))


class Moves:
    """The moves in one column. It gives up as soon as the values turn out to be no labels."""

    def __init__(self) -> None:
        self._labels: tuple[set[Any], set[Any]] | None = set(), set()
        self._counts: Counter[tuple[Any, Any]] = Counter()
        self._rows, self._is_declared = 0, False

    def add(self, values: tuple[pa.Array, pa.Array], features: tuple[hf.Feature, hf.Feature], mask: np.ndarray) -> None:
        """Add some rows: their values and feature on each side, and a mask of those that changed."""
        if self._labels is None:
            return
        found = list(map(_labels_in, values, features, self._labels))
        if found[0] is None or found[1] is None:
            self._labels = None
            return
        self._rows += len(mask)
        self._is_declared |= isinstance(features[1], ClassLabel) or pa.types.is_boolean(values[1].type)
        (old, old_numbers), (new, new_numbers) = found[0], found[1]
        pairs, counts = np.unique(old_numbers[mask] * len(new) + new_numbers[mask], return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist()):
            self._counts[old[pair // len(new)], new[pair % len(new)]] += count

    def counts(self) -> dict[tuple[Any, Any], int]:
        """The count of rows for each pair of labels, largest first. Empty unless the column's values repeat."""
        if self._labels is None or not (self._is_declared or 3 * max(map(len, self._labels)) <= 2 * self._rows):
            return {}
        return dict(self._counts.most_common())


def _labels_in(array: pa.Array, feature: hf.Feature, seen: set[Any]) -> tuple[list[Any], np.ndarray] | None:
    """The distinct values of an array, and each row's number among them. None if, with those `seen`, they are many."""
    if pa.types.is_null(array.type):
        return [None], np.zeros(len(array), np.int64)
    if not isinstance(feature, Value | ClassLabel) or not isinstance(array[0].as_py(), _LABEL_TYPES):
        return None
    if len(pc.unique(array[:FIRST_LOOK])) > MOST_LABELS:
        return None
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    labels = encoded.dictionary[: MOST_LABELS + 1].to_pylist()
    if isinstance(feature, ClassLabel):
        labels = [feature.names[it] if it is not None and it >= 0 else it for it in labels]
    seen.update(labels)
    if sum(type(it) is int for it in seen) > MOST_NUMBERS:
        return None
    if len(seen) > MOST_LABELS or not all(
        isinstance(it, _LABEL_TYPES) and len(str(it)) <= LONGEST_LABEL for it in labels
    ):
        return None
    return labels, encoded.indices.to_numpy().astype(np.int64)
