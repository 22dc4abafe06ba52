"""Turning the rows of one split into shards: keep each known shard that they match, and write the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dscache.progress import Progress
from dscache.save.batches import BATCH_BYTES, Batch, Cursor
from dscache.save.embed import Loader
from dscache.save.feeds import Feed
from dscache.save.known import Known, KnownShards, Match
from dscache.save.places import Place
from dscache.save.problems import Skipped
from dscache.save.shards import ShardWriter

_BATCHES_IN_A_SHARD = 8  # At least, so that a shard ends near its limit.


@dataclass(frozen=True)
class Follower:
    feed: Feed
    cursor: Cursor
    known: KnownShards
    loader: Loader
    writer: ShardWriter
    skipped: Skipped
    place: Place
    progress: Progress

    def cut_by_size(self, limit: int) -> None:
        batch_bytes = max(min(BATCH_BYTES, limit // _BATCHES_IN_A_SHARD), 1)
        while head := self.cursor.head():
            if not any(self._follow(known) for known in self.known.candidates(head)):
                batch = head.cut(0, head.rows_within(batch_bytes))
                self._write(batch.cut(0, self.known.rows_before_one(batch)))

    def cut_at(self, ends: list[int]) -> None:
        """One shard up to each of these rows."""
        for end in ends:
            rows, head = end - self.cursor.position, self.cursor.head()
            for known in self.known.candidates(head) if head else ():
                if known.content.source_rows == rows and self._follow(known):
                    break
            while self.cursor.position < end and (head := self.cursor.head()):
                self._write(head.cut(0, min(head.rows_within(BATCH_BYTES), end - self.cursor.position)))
            with self.place.writing():
                self.writer.end_shard()

    def _follow(self, known: Known) -> bool:
        """Go along a shard for as long as the rows match it. False if its first rows do not."""
        first = self.known.match(known, known.content.spans[0])
        if not first:
            return False
        self.known.take(known)
        if not self.place.is_sound(self.feed.split, known.shard):
            return False
        matches = [self._pass(first)]
        for span in known.content.spans[1:]:
            if not (match := self.known.match(known, span)):
                break
            matches.append(self._pass(match))
        spans = [match.span for match in matches]
        with self.place.writing():
            if len(spans) == len(known.content.spans):
                self.writer.keep(replace(known.shard, content=replace(known.content, spans=spans)))
            else:
                self.writer.copy(known.shard, spans, matches[-1].features)
        return True

    def _pass(self, match: Match) -> Match:
        for problem in match.problems:
            self.skipped.add(self.feed.split, problem)
        self.cursor.advance(match.span.rows)
        self.progress.reused += match.span.rows - len(match.problems)
        self.progress.advance()
        return match

    def _write(self, batch: Batch) -> None:
        piece, problems = self.loader.load(batch)
        for problem in problems:
            self.skipped.add(self.feed.split, problem)
        with self.place.writing():  # Not around reading the source, whose own errors pass through as they are.
            self.writer.write(piece)
        self.cursor.advance(len(batch))
        self.progress.advance(done=len(batch) - len(problems), written=batch.bytes)


def shard_ends(length: int, count: int) -> list[int]:
    """As `Dataset.shard` cuts, but with no empty shard."""
    each, extra = divmod(length, count)
    return [each * number + min(number, extra) for number in range(1, min(count, length) + 1)]
