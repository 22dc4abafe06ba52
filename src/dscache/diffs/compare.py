"""Counts the rows that differ between two results of a step, and picks a few as examples."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from dscache.diffs import pairing
from dscache.diffs.moves import Moves
from dscache.diffs.output_values import EXAMPLE_BYTES, FILTER_COLUMN, ColumnSlice, OutputReader, locate, read_inputs
from dscache.diffs.result import Diff
from dscache.diffs.samples import Example
from dscache.diffs.sides import Side
from dscache.diffs.values import FAILED, Outputs
from dscache.diffs.windows import Groups, RowLocations, side_by_side
from dscache.display.report import plural
from dscache.errors import BadValue, suggest
from dscache.step.sources.dataset import DatasetSource
from dscache.store.chunks import Chunk
from dscache.store.format import ACCEPTED, AS_ROWS, DIGESTED_FROM, KEPT
from dscache.tables import arrays
from dscache.tables.compare import unequal_rows

BYTES_AT_ONCE = 16 << 20
MOST_OUTPUTS = 200  # Of one call, in an example.
IN_BATCHES = (
    "A batch that gives another count of rows than it gets is compared as a whole, so all its rows count as changed. "
    "With --per-row (per_row=True) they are told apart."
)
UNPAIRED = (
    "The runs had other inputs, and read other columns or other batches of them. Only the session that ran the step "
    "can pair such rows."
)
MOVED_BATCHES = "A batch is paired only with the same batch. With --per-row (per_row=True), rows that moved are too."
ASSUMED = "Rows whose input changed are paired by position."
UNPLACED = "Nothing says which rows were in the last input, so rows have the numbers that they had when computed."
PASSED_ON = "One version sets {!r} where the other passes it on. Without the input, that counts as a change."
Masks = dict[str, np.ndarray]  # By column.


class TooSlow(Exception):
    """Raised when a comparison runs past its deadline."""


def compare(
    before: Side,
    after: Side,
    source: DatasetSource | None,
    agreement: pairing.Agreement,
    *,
    limit: int,
    columns: Collection[str] | None = None,
    deadline: float = math.inf,
) -> Diff:
    """Compare two results of a step in some `columns` or all, with up to `limit` examples.

    `source` is the later one's input if that is still available, and `deadline` is a time of `time.perf_counter`.
    """
    if before.kind != after.kind:
        return Diff(0, 0, {}, (), notes=(f"The step was a {before.kind} before, and is a {after.kind} now.",))
    paired = pairing.pair(before, after, source, agreement)
    found = _Comparison(paired.before, paired.after, source, limit, columns, deadline)
    for groups in side_by_side(paired.before, paired.after):
        found.add(groups)
    totals = [
        int(side.done["outputs"].sum()) if side.kind == "generator" else side.plan.rows for side in (before, after)
    ]
    removed = max(totals[0] - found.paired[0] - paired.lost, 0) if after.is_whole and before.identity else 0
    added = totals[1] - found.paired[1] - paired.gained
    examples = found.examples()
    notes = {
        UNPLACED: after.identity is None and after.kind != "generator",
        ASSUMED: paired.is_assumed,
        UNPAIRED: added and not paired.is_complete,
        MOVED_BATCHES: added and removed and paired.is_complete and "batch_size" in before.settings,
    }
    return Diff(
        rows_compared=found.compared,
        rows_changed=found.changed,
        columns=found.columns(),
        examples=examples,
        came=found.came + paired.gained,
        went=found.went + paired.lost,
        notes=(*found.notes, *(note for note, applies in notes.items() if applies)),
        moves=found.moves(),
        rows_failing=max(found.failing, len(after.failed) - len(before.failed)) if after.is_whole else found.failing,
        rows_accepted=found.accepted,
        rows_added=added,
        rows_removed=removed,
    )


class _Comparison:
    """The counts, examples and notes of a comparison, as windows of rows are added to it."""

    def __init__(
        self,
        before: Side,
        after: Side,
        source: DatasetSource | None,
        limit: int,
        columns: Collection[str] | None,
        deadline: float,
    ) -> None:
        self.compared = self.changed = self.came = self.went = self.failing = self.accepted = 0
        self.paired = [0, 0]  # Of the rows that each side has a result for.
        self.notes: dict[str, None] = {}
        removed = before.input.removed if before.input.splits and after.input.splits else after.input.removed
        self._old = OutputReader(before, after.input._replace(removed=removed), source)
        self._new = OutputReader(after, after.input, source)
        self._read = list(dict.fromkeys(after.columns_read + before.columns_read))
        self._after, self._source, self._limit, self._deadline = after, source, limit, deadline
        self._names = _known(columns, self._old.columns | self._new.columns)
        self._is_copy = _copied_chunks(before, after)
        self._counts: Counter[str] = Counter()
        self._moves: defaultdict[str, Moves] = defaultdict(Moves)
        self._firsts: defaultdict[str, list[Groups]] = defaultdict(list)  # Each column's first changed groups.

    def add(self, groups: Groups) -> None:
        masks = {name: mask for name, mask in self._changed_groups(groups).items() if name in self._names}
        is_changed = np.logical_or.reduce([np.zeros(len(groups.lengths), bool), *masks.values()])
        accepted = groups.rows(self._copied(groups) & ~is_changed)
        self.accepted += accepted
        self.compared += int(groups.lengths.sum()) - accepted
        self.paired = [count + groups.rows(~failed) for count, failed in zip(self.paired, groups.failed)]
        if not is_changed.any():
            return
        self.changed += groups.rows(is_changed)
        self.failing += groups.rows(is_changed & groups.failed[1])
        if groups.lengths[is_changed].max() > 1:
            self.notes[IN_BATCHES] = None
        self._count_came_and_went(groups, is_changed)
        for name, mask in masks.items():
            self._counts[name] += groups.rows(mask)
            chosen = np.flatnonzero(mask)[: self._limit - len(self._firsts[name])]
            self._firsts[name] += groups.each(chosen, MOST_OUTPUTS)

    def columns(self) -> dict[str, int]:
        """The count of changed rows in each changed column, fewest first."""
        return dict(sorted((+self._counts).items(), key=lambda item: item[1]))

    def moves(self) -> dict[str, dict[tuple[Any, Any], int]]:
        found = {name: self._moves[name].counts() for name in self.columns()}
        return {name: counts for name, counts in found.items() if counts}

    def examples(self) -> tuple[Example, ...]:
        """Read the examples. Columns take turns, and those that changed in fewest rows come first."""
        turns = zip_longest(*([(name, group) for group in self._firsts[name]] for name in self.columns()))
        found, total = list[tuple[int, int, int, Example]](), 0
        for name, group in islice((pair for turn in turns for pair in turn if pair), self._limit):
            if total < EXAMPLE_BYTES:
                example, size = self._example(group, name)
                found.append((self._counts[name], int(group.starts[0]), len(found), example))
                total += size
        return tuple(example for *_, example in sorted(found))

    def _copied(self, groups: Groups) -> np.ndarray:
        """Mask the groups that one version has taken over, as under `--accept`, and so has not computed."""
        mask = np.zeros(len(groups.lengths), bool)
        for is_copy, rows, counts in zip(self._is_copy, (groups.before, groups.after), groups.counts):
            if is_copy.any():
                mask[np.repeat(np.arange(len(counts)), counts)[is_copy[rows.chunks]]] = True
        return mask

    def _count_came_and_went(self, groups: Groups, is_changed: np.ndarray) -> None:
        """Count the changed rows that only one result has: by a filter's answers, or because their calls failed."""
        old, new = (~failed[is_changed] for failed in groups.failed)
        if self._after.kind == "filter":
            sides = zip((self._old, self._new), (groups.before, groups.after), groups.counts, (old, new))
            for reader, rows, counts, is_in in sides:
                is_in[is_in] = reader.answers(rows[np.repeat(is_changed, counts)])
        lengths = groups.lengths[is_changed]
        self.came, self.went = self.came + int(lengths[new & ~old].sum()), self.went + int(lengths[old & ~new].sum())

    def _changed_groups(self, groups: Groups) -> Masks:
        """Mask the changed groups for each column. Another count of outputs changes every column that calls set."""
        old_counts, counts = groups.counts
        is_alike = old_counts == counts
        if is_alike.all() and (counts == 1).all():
            return self._changed_rows(groups.before, groups.after)
        masks: Masks = defaultdict(lambda: np.zeros(len(counts), bool))
        is_old_alike, is_new_alike = np.repeat(is_alike, old_counts), np.repeat(is_alike, counts)
        owners = np.repeat(np.flatnonzero(is_alike), counts[is_alike])
        for name, mask in self._changed_rows(groups.before[is_old_alike], groups.after[is_new_alike]).items():
            masks[name][owners[mask]] = True
        names = self._new.own_columns(groups.after[~is_new_alike]) + self._old.own_columns(groups.before[~is_old_alike])
        for name in names or sorted(self._names):
            masks[name] |= ~is_alike
        return masks

    def _changed_rows(self, before: RowLocations, after: RowLocations) -> Masks:
        masks: Masks = defaultdict(lambda: np.zeros(len(after), bool))
        for places, name, old_variant, new_variant in self._alike(before, after):
            old = self._old.values(name, old_variant, before[places])
            new = self._new.values(name, new_variant, after[places])
            if old and new:
                masks[name][places] = self._differing(name, old, new)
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
                if name in self._names and not old.get(name) == new.get(name) == KEPT:
                    yield slice(None) if len(places) == len(labels) else places, name, old.get(name), new.get(name)

    def _differing(self, name: str, old: ColumnSlice, new: ColumnSlice) -> np.ndarray:
        mask, features = np.zeros(len(new.places), bool), (old.feature, new.feature)
        for cut in arrays.cuts(old.sizes() + new.sizes(), BYTES_AT_ONCE, len(mask)):
            if time.perf_counter() > self._deadline:
                raise TooSlow
            values = old.take(cut), new.take(cut)
            mask[cut] = unequal_rows(*values, features)
            if self._deadline == math.inf and (name != FILTER_COLUMN or self._after.kind != "filter"):
                self._moves[name].add(values, features, mask[cut])
        return mask

    def _example(self, group: Groups, name: str) -> tuple[Example, int]:
        """Read one column of a single group, and return it with its approximate bytes."""
        position, length = int(group.starts[0]), int(group.lengths[0])
        inputs, total = read_inputs(self._source if length == 1 else None, self._read, position)
        is_single = all(counts[0] == 1 or failed[0] for counts, failed in zip(group.counts, group.failed))
        values = []
        for reader, rows, failed in zip((self._old, self._new), (group.before, group.after), group.failed):
            found = list(reader.each(name, rows))
            total += sum(size for _, size in found)
            values.append(FAILED if failed[0] else found[0][0] if is_single else Outputs(value for value, _ in found))
        split, row = locate(self._after.input, position)
        return Example(row, name, values[0], values[1], split, inputs, length), total


def _known(asked: Collection[str] | None, known: set[str]) -> set[str]:
    """The columns to compare. Raises if one that was asked for is in neither result."""
    for name in asked or ():
        if name not in known:
            hint = (
                suggest(name, known) or f" They have {plural(len(known), 'column')}: {', '.join(sorted(known)[:20])}."
            )
            raise BadValue(f"Neither result has the column {name!r}.{hint}")
    return known if asked is None else set(asked)


def _copied_chunks(before: Side, after: Side) -> list[np.ndarray]:
    """Mask the chunks of each side that say nothing about the edit, since they were carried over and not computed."""
    theirs, is_edit = {chunk.checksum for chunk in after.chunks}, before.version != after.version
    old = [_is_copy(chunk) and chunk.facts.get(DIGESTED_FROM, chunk.checksum) in theirs for chunk in before.chunks]
    return [np.array(flags, bool) & is_edit for flags in (old, list(map(_is_copy, after.chunks)))]


def _is_copy(chunk: Chunk) -> bool:
    return ACCEPTED in chunk.facts or AS_ROWS in chunk.facts
