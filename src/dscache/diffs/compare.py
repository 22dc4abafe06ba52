"""Counts the rows that differ between two versions of a step, and picks a few as examples."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from dscache.diffs import pairing
from dscache.diffs.output_values import EXAMPLE_BYTES, FILTER_COLUMN, ColumnSlice, OutputReader, locate, read_inputs
from dscache.diffs.result import Diff
from dscache.diffs.samples import Example
from dscache.diffs.sides import Side
from dscache.diffs.values import Outputs
from dscache.diffs.windows import Groups, RowLocations, side_by_side
from dscache.display.report import plural
from dscache.step.sources.dataset import DatasetSource
from dscache.store.format import KEPT
from dscache.tables import arrays
from dscache.tables.compare import unequal_rows

BYTES_AT_ONCE = 16 << 20
MOST_OUTPUTS = 200  # Of one call, in an example.
IN_BATCHES = (
    "A batch that gives another count of rows than it gets is compared as a whole, so all its rows count as changed. "
    "With --per-row (per_row=True) they are told apart."
)
UNPAIRED = (
    "The versions ran on other inputs, and read other columns or other batches of them. Only the session that ran the "
    "step can pair such rows."
)
UNPLACED = "Nothing says which rows were in the last input, so rows have the numbers that they had when computed."
PASSED_ON = "One version sets {!r} where the other passes it on. Without the input, that counts as a change."
Masks = dict[str, np.ndarray]  # By column.


class TooSlow(Exception):
    """Raised when a comparison runs past its deadline."""


def compare(before: Side, after: Side, source: DatasetSource | None, limit: int, deadline: float = math.inf) -> Diff:
    """Compare two versions of a step, with up to `limit` examples.

    `source` is the later one's input if that is still available, and `deadline` is a time of `time.perf_counter`.
    """
    if before.kind != after.kind:
        return Diff(0, 0, {}, (), notes=(f"The step was a {before.kind} before, and is a {after.kind} now.",))
    paired = pairing.pair(before, after, source)
    found = _Comparison(paired.before, paired.after, source, limit, deadline)
    for groups in side_by_side(paired.before, paired.after):
        found.add(groups)
    if not paired.has_row_numbers:
        found.notes[UNPLACED] = None
    if unpaired := paired.after.plan.rows - found.compared - paired.gained:
        missing = f"The earlier version has no result for {plural(unpaired, 'more row')}."
        found.notes[missing if paired.is_complete else UNPAIRED] = None
    came, went = found.came + paired.gained, found.went + paired.lost
    return Diff(found.compared, found.changed, dict(found.columns), tuple(found.examples), came, went, (*found.notes,))


class _Comparison:
    """The counts, examples and notes of a comparison, as windows of rows are added to it."""

    def __init__(self, before: Side, after: Side, source: DatasetSource | None, limit: int, deadline: float) -> None:
        self.compared = self.changed = self.came = self.went = 0
        self.columns: Counter[str] = Counter()
        self.examples: list[Example] = []
        self.notes: dict[str, None] = {}
        self._old, self._new = OutputReader(before, after.input, source), OutputReader(after, after.input, source)
        self._read = list(dict.fromkeys(after.columns_read + before.columns_read))
        self._after, self._source, self._limit, self._deadline = after, source, limit, deadline
        self._example_bytes = 0

    def add(self, groups: Groups) -> None:
        masks = {name: mask for name, mask in self._changed_groups(groups).items() if mask.any()}
        self.compared += int(groups.lengths.sum())
        if not masks:
            return
        changed = np.flatnonzero(np.logical_or.reduce(list(masks.values())))
        self.changed += int(groups.lengths[changed].sum())
        self.columns.update({name: int(groups.lengths[mask].sum()) for name, mask in masks.items()})
        if groups.lengths[changed].max() > 1:
            self.notes[IN_BATCHES] = None
        if self._after.kind == "filter":
            self._count_answers(groups.after[changed])
        for group in changed[: self._limit - len(self.examples)].tolist():
            for name in masks:
                if masks[name][group] and len(self.examples) < self._limit and self._example_bytes < EXAMPLE_BYTES:
                    self.examples.append(self._example(groups, group, name))

    def _count_answers(self, changed: RowLocations) -> None:
        numbers, kinds = self._new.shapes(changed)
        for number, places in arrays.groups(numbers):
            values = self._new.values(FILTER_COLUMN, kinds[number][FILTER_COLUMN], changed[places])
            kept = values.take().true_count if values else 0
            self.came, self.went = self.came + kept, self.went + len(places) - kept

    def _changed_groups(self, groups: Groups) -> Masks:
        """Mask the changed groups for each column. Another count of outputs changes every column that calls set."""
        counts, is_alike = groups.after_counts, groups.before_counts == groups.after_counts
        if is_alike.all() and (counts == 1).all():
            return self._changed_rows(groups.before, groups.after)
        masks: Masks = defaultdict(lambda: np.zeros(len(counts), bool))
        is_old_alike, is_new_alike = np.repeat(is_alike, groups.before_counts), np.repeat(is_alike, counts)
        owners = np.repeat(np.flatnonzero(is_alike), counts[is_alike])
        for name, mask in self._changed_rows(groups.before[is_old_alike], groups.after[is_new_alike]).items():
            masks[name][owners[mask]] = True
        names = self._new.own_columns(groups.after[~is_new_alike]) + self._old.own_columns(groups.before[~is_old_alike])
        for name in names:
            masks[name] |= ~is_alike
        return masks

    def _changed_rows(self, before: RowLocations, after: RowLocations) -> Masks:
        masks: Masks = defaultdict(lambda: np.zeros(len(after), bool))
        for places, name, old_variant, new_variant in self._alike(before, after):
            old = self._old.values(name, old_variant, before[places])
            new = self._new.values(name, new_variant, after[places])
            if old and new:
                masks[name][places] = self._differing(old, new)
                continue
            masks[name][places] = True
            if None not in (old_variant, new_variant):
                self.notes[PASSED_ON.format(name)] = None
        return masks

    def _alike(self, before: RowLocations, after: RowLocations) -> Iterator[tuple[Any, str, str | None, str | None]]:
        """Group rows by split and by a column's two variants, and yield the places, column and both variants."""
        (old_numbers, old_kinds), (new_numbers, new_kinds) = self._old.shapes(before), self._new.shapes(after)
        labels, pairs = old_numbers * len(new_kinds) + new_numbers, len(old_kinds) * len(new_kinds)
        if self._source and len(self._source.views) > 1:
            labels += pairs * np.searchsorted(self._source.offsets, after.positions, side="right")
        for label, places in arrays.groups(labels):
            old_number, new_number = divmod(label % pairs, len(new_kinds))
            old, new = old_kinds[old_number], new_kinds[new_number]
            for name in new | old:
                if not old.get(name) == new.get(name) == KEPT:
                    yield slice(None) if len(places) == len(labels) else places, name, old.get(name), new.get(name)

    def _differing(self, old: ColumnSlice, new: ColumnSlice) -> np.ndarray:
        mask = np.zeros(len(new.places), bool)
        for cut in arrays.cuts(old.sizes() + new.sizes(), BYTES_AT_ONCE, len(mask)):
            if time.perf_counter() > self._deadline:
                raise TooSlow
            mask[cut] = unequal_rows(old.take(cut), new.take(cut), (old.feature, new.feature))
        return mask

    def _example(self, groups: Groups, group: int, name: str) -> Example:
        position, length = int(groups.starts[group]), int(groups.lengths[group])
        sides = (self._old, groups.before, groups.before_counts), (self._new, groups.after, groups.after_counts)
        is_single = all(counts[group] == 1 for _, _, counts in sides)
        values = []
        for cells, rows, counts in sides:
            first = int(counts[:group].sum())
            found = list(cells.each(name, rows[first : first + min(int(counts[group]), MOST_OUTPUTS)]))
            self._example_bytes += sum(size for _, size in found)
            values.append(found[0][0] if is_single else Outputs(value for value, _ in found))
        inputs, size = read_inputs(self._source if length == 1 else None, self._read, position)
        self._example_bytes += size
        split, row = locate(self._after.input, position)
        return Example(row, name, values[0], values[1], split, inputs, length)
