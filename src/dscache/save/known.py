"""Finding the shards that are already there in the rows that come next.

A shard is known by its content alone, so it is found again after rows before it were inserted or removed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from dscache.save.batches import Batch, Cursor
from dscache.save.digests import anchors, by_content, span_digest
from dscache.save.embed import Loader, file_digests
from dscache.save.feeds import Columns
from dscache.save.problems import Problem
from dscache.save.records import Content, Features, Shard, Span
from dscache.save.shards import converted
from dscache.tables import arrays, hf, widen

# Where rows repeat, many look like the start of a shard. Comparing at each of them would take quadratic time.
MOST_TRIES = 4


@dataclass(frozen=True, eq=False)
class Known:
    shard: Shard
    content: Content
    is_unfinished: bool  # From a save that stopped early, so closer to today's source than a saved shard.


@dataclass(frozen=True)
class Match:
    span: Span
    features: Features  # Those of the source's rows, which can be narrower than the shard's.
    problems: list[Problem]


class KnownShards:
    """Each can be taken once. With `widens`, rows also match a shard that holds them under wider features."""

    def __init__(self, known: list[Known], cursor: Cursor, loader: Loader, *, widens: bool) -> None:
        self._cursor, self._loader, self._widens = cursor, loader, widens
        self._left = dict.fromkeys(known)
        self._successors = dict(zip(known, known[1:]))
        self._expected = known[0] if known else None
        self._by_anchor: dict[int | None, list[Known]] = defaultdict(list)
        for one in known:
            self._by_anchor[one.content.anchor].append(one)
        self._anchors = np.array([anchor for anchor in self._by_anchor if anchor is not None], np.uint64)
        self._schemas = list({str(one.shard.features): one.shard.loaded_features for one in known}.values())

    def candidates(self, head: Batch) -> list[Known]:
        """The shards that may start at the next row, the likeliest first."""
        expected, self._expected = self._expected, None
        found = [known for _, known in islice(self._starts(head.cut(0, 1)), MOST_TRIES)]
        if expected and expected in self._left:
            found = [expected, *(known for known in found if known is not expected)]
        return sorted(found, key=lambda known: not known.is_unfinished)

    def take(self, known: Known) -> None:
        del self._left[known]
        self._by_anchor[known.content.anchor].remove(known)
        self._expected = self._successors.get(known)

    def rows_before_one(self, batch: Batch) -> int:
        """How many of the next rows come before a known shard. The first row was tried already."""
        if len(batch) > 1:
            for place, known in islice(self._starts(batch.cut(1, len(batch))), MOST_TRIES):
                if self.match(known, known.content.spans[0], skip=1 + place):
                    return 1 + place
        return len(batch)

    def match(self, known: Known, span: Span, skip: int = 0) -> Match | None:
        """Whether saving the next rows would give this span again."""
        batches, features = self._cursor.peek(skip, span.rows), known.shard.loaded_features
        if not batches:
            return None
        skipped = batches[0].first + np.array(span.skipped, np.int64)
        pieces = [self._contents(batch, batch.rows[~np.isin(batch.rows, skipped)], features) for batch in batches]
        found = [piece for piece in pieces if piece is not None]
        if len(found) < len(pieces):
            return None
        if span_digest({name: arrays.join([piece[name] for piece in found]) for name in features}) != span.digest:
            return None
        problems = self._problems(batches, skipped, check_all=self._loader.check_media and not span.checked)
        if [problem.row for problem in problems] != skipped.tolist():
            return None
        checked = replace(span, checked=span.checked or self._loader.check_media)
        return Match(checked, batches[-1].features, problems)

    def _problems(self, batches: list[Batch], skipped: np.ndarray, *, check_all: bool) -> list[Problem]:
        """Skipped rows are tried again, since a file may be back or a decoder installed."""
        if not check_all:
            places = [(batch, row - batch.first) for batch in batches for row in np.intersect1d(batch.rows, skipped)]
            batches = [batch.cut(int(place), int(place) + 1) for batch, place in places]
        return [problem for batch in batches for problem in self._loader.load(batch)[1]]

    def _starts(self, batch: Batch) -> Iterator[tuple[int, Known]]:
        """The places in a batch whose row is the first of a shard."""
        starts: list[tuple[int, int]] = []
        for features in self._schemas if self._left else ():
            if (contents := self._contents(batch, batch.rows, features)) is not None:
                found = anchors(contents, len(batch))
                places = np.flatnonzero(np.isin(found, self._anchors))
                starts += zip(places.tolist(), found[places].tolist())
        return ((place, known) for place, anchor in sorted(set(starts)) for known in self._by_anchor[anchor])

    def _contents(self, batch: Batch, rows: np.ndarray, features: Features) -> Columns | None:
        """The rows as a shard with these features would hold them. None if it could not."""
        if not self._fits(batch.features, features) or (batch.sizes[rows - batch.first] > arrays.ROW_BYTES).any():
            return None
        try:
            columns = converted(batch.stretch.take(rows), len(rows), batch.features, features)
        except widen.Misfit:
            return None
        return by_content(columns, features, file_digests(batch) if len(rows) else {})

    def _fits(self, own: Features, stored: Features) -> bool:
        if own == stored or not self._widens:
            return own == stored
        try:
            use_json = hf.Json is not None
            return all(widen.widen(stored[name], own[name], use_json=use_json) == stored[name] for name in own)
        except (KeyError, widen.Misfit):
            return False
