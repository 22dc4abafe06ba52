"""Finds the existing shards that hold the next rows of a source, so that they need not be written again.

A shard is recognised by its content alone, so it is still found after rows before it were inserted or removed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from dscache.save.batches import Batch, Cursor
from dscache.save.embed import Embedder, anchors, file_digests, span_digest
from dscache.save.format import Features, Shard, ShardContent, Span
from dscache.save.problems import RowProblem
from dscache.save.shards import converted
from dscache.save.source_rows import Columns
from dscache.tables import arrays, hf, widen

# Where rows repeat, many look like the start of a shard. Comparing at each of them would take quadratic time.
MOST_TRIES = 4


@dataclass(frozen=True, eq=False)
class Candidate:
    """An existing shard that this save might reuse."""

    shard: Shard
    content: ShardContent
    is_unfinished: bool  # From a save that stopped early, so closer to today's source than a saved shard.


@dataclass(frozen=True)
class SpanMatch:
    """Source rows that equal one span of an existing shard. `problems` are those of the rows that the span skips."""

    span: Span
    features: Features  # Those of the source's rows, which can be narrower than the shard's.
    problems: list[RowProblem]


class ShardFinder:
    """Matches the rows at a cursor against existing shards, each of which can be reused once.

    With `widens`, rows also match a shard that holds them under wider features.
    """

    def __init__(self, candidates: list[Candidate], cursor: Cursor, embedder: Embedder, *, widens: bool) -> None:
        self._cursor, self._embedder, self._widens = cursor, embedder, widens
        self._unused = dict.fromkeys(candidates)
        self._successors = dict(zip(candidates, candidates[1:]))
        self._expected = candidates[0] if candidates else None
        self._by_anchor: dict[int | None, list[Candidate]] = defaultdict(list)
        for one in candidates:
            self._by_anchor[one.content.anchor].append(one)
        self._anchors = np.array([anchor for anchor in self._by_anchor if anchor is not None], np.uint64)
        self._schemas = list({str(one.shard.features): one.shard.loaded_features for one in candidates}.values())

    def candidates(self, head: Batch) -> list[Candidate]:
        """The shards that may start at the next row, the likeliest first."""
        expected, self._expected = self._expected, None
        found = [candidate for _, candidate in islice(self._starts(head.cut(0, 1)), MOST_TRIES)]
        if expected and expected in self._unused:
            found = [expected, *(candidate for candidate in found if candidate is not expected)]
        return sorted(found, key=lambda candidate: not candidate.is_unfinished)

    def take(self, candidate: Candidate) -> None:
        """Mark a shard as used, and expect the one that followed it to come next."""
        del self._unused[candidate]
        self._by_anchor[candidate.content.anchor].remove(candidate)
        self._expected = self._successors.get(candidate)

    def rows_before_candidate(self, batch: Batch) -> int:
        """How many rows of a batch come before the start of an existing shard. The first row is not tried."""
        if len(batch) > 1:
            for position, candidate in islice(self._starts(batch.cut(1, len(batch))), MOST_TRIES):
                if self.match(candidate, candidate.content.spans[0], skip=1 + position):
                    return 1 + position
        return len(batch)

    def match(self, candidate: Candidate, span: Span, skip: int = 0) -> SpanMatch | None:
        """Compare the rows that start `skip` rows ahead with a span of a shard.

        None unless saving them would give that span.
        """
        batches, features = self._cursor.peek(skip, span.rows), candidate.shard.loaded_features
        if not batches:
            return None
        skipped = batches[0].first + np.array(span.skipped, np.int64)
        parts = [self._contents(batch, batch.rows[~np.isin(batch.rows, skipped)], features) for batch in batches]
        found = [part for part in parts if part is not None]
        if len(found) < len(parts):
            return None
        if span_digest({name: arrays.join([part[name] for part in found]) for name in features}) != span.digest:
            return None
        problems = self._problems(batches, skipped, check_all=self._embedder.check_media and not span.checked)
        if [problem.row for problem in problems] != skipped.tolist():
            return None
        checked = replace(span, checked=span.checked or self._embedder.check_media)
        return SpanMatch(checked, batches[-1].features, problems)

    def _problems(self, batches: list[Batch], skipped: np.ndarray, *, check_all: bool) -> list[RowProblem]:
        """The problems that these rows have now.

        Only rows that were skipped last time are tried, unless `check_all` is set.
        """
        if not check_all:
            positions = [(batch, row - batch.first) for batch in batches for row in np.intersect1d(batch.rows, skipped)]
            batches = [batch.cut(int(position), int(position) + 1) for batch, position in positions]
        return [problem for batch in batches for problem in self._embedder.load(batch)[1]]

    def _starts(self, batch: Batch) -> Iterator[tuple[int, Candidate]]:
        """Yield each position in a batch whose row looks like the first row of a shard, with that shard."""
        starts: list[tuple[int, int]] = []
        for features in self._schemas if self._unused else ():
            if (contents := self._contents(batch, batch.rows, features)) is not None:
                found = anchors(contents, len(batch))
                positions = np.flatnonzero(np.isin(found, self._anchors))
                starts += zip(positions.tolist(), found[positions].tolist())
        return (
            (position, candidate) for position, anchor in sorted(set(starts)) for candidate in self._by_anchor[anchor]
        )

    def _contents(self, batch: Batch, rows: np.ndarray, features: Features) -> Columns | None:
        """Some rows as a shard with these features would hold them, with digests for media.

        None if it could not hold them.
        """
        if not self._fits(batch.features, features) or (batch.sizes[rows - batch.first] > arrays.ROW_BYTES).any():
            return None
        try:
            columns = converted(batch.row_range.take(rows), len(rows), batch.features, features)
        except widen.Misfit:
            return None
        return self._embedder.contents(columns, features, file_digests(batch) if len(rows) else {})

    def _fits(self, own: Features, stored: Features) -> bool:
        if own == stored or not self._widens:
            return own == stored
        try:
            use_json = hf.Json is not None
            return all(widen.widen(stored[name], own[name], use_json=use_json) == stored[name] for name in own)
        except (KeyError, widen.Misfit):
            return False
