"""Saves one split: reuses the shards that still match its rows, writes the rest, and builds its `state.json`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import datasets
from datasets import Dataset, DatasetInfo, IterableDataset

from dscache.errors import BadValue
from dscache.fs.files import digest_json
from dscache.options import DRY_RUN
from dscache.progress import Progress
from dscache.save import existing
from dscache.save.batches import BATCH_BYTES, Batch, Cursor
from dscache.save.embed import Embedder
from dscache.save.format import PARQUET, Features, SavedSplit, Shard, ShardNames, feature_texts
from dscache.save.problems import SkippedRows
from dscache.save.reuse import Candidate, ShardFinder, SpanMatch
from dscache.save.shards import ShardWriter
from dscache.save.source_rows import RowRange, SplitSource
from dscache.save.target import Target
from dscache.tables import hf

_FINGERPRINT_LENGTH = 24
_BATCHES_IN_A_SHARD = 8  # The fewest record batches in a full shard, so that it ends near its limit.


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of `save_to_disk`, checked. `readers` is `num_proc`, and `skip` is `on_error="skip"`."""

    format: str
    shard_bytes: int
    readers: int
    append: bool
    skip: bool
    max_failures: int | float | None
    check_media: bool
    mode: str

    @property
    def writes(self) -> bool:
        return self.mode not in (DRY_RUN, "cached-only")


@dataclass(frozen=True)
class SplitOutcome:
    saved: SavedSplit
    rows_reused: int
    rows_written: int = 0


@dataclass(frozen=True)
class SplitSave:
    """The save of one split. `before` is what the target held for that split, if anything."""

    source: SplitSource
    before: SavedSplit | None
    target: Target
    names: ShardNames
    options: SaveOptions
    skipped: SkippedRows
    progress: Progress

    def run(self, before_writing: Callable[[], None]) -> SplitOutcome:
        """Write the split's new shards, calling `before_writing` before each. They are not yet part of the dataset."""
        kept, comparable = self._old_shards()
        old_features = kept[0].loaded_features if kept else {}
        limit = 0 if self.source.num_shards else self.options.shard_bytes
        with ShardWriter(self.target, self.names, limit, before_writing) as writer:
            writer.first_number = len(kept)
            fresh = self._write_shards(writer, comparable, old_features, limit)
            rows = sum(shard.rows for shard in fresh)
            if not rows:
                self._refuse_to_lose_rows()
            if self.before and fresh and kept and _checksums(fresh) == _checksums(comparable):
                self.progress.note("These rows are what the last save appended, so they are not added again.")
                return SplitOutcome(self.before, rows)
            features = existing.appended_features(old_features, self.source.features)
            with self.target.writing():
                shards = writer.with_features([*kept, *fresh], features)
        written = sum(shard.rows for shard in shards[len(kept) :] if shard.filename in writer.written)
        return SplitOutcome(self.described(shards, features, len(fresh)), rows - written, written)

    def described(self, shards: list[Shard], features: Features, fresh: int) -> SavedSplit:
        """The saved split that consists of these shards, of which the last `fresh` hold this save's rows."""
        appends = self.options.append
        about = self.before if self.before and appends else self._describe_source()
        held = [feature_texts(features), *(shard.checksum or shard.filename for shard in shards)]
        fingerprint = digest_json([*held, about.state.get("_fingerprint")])[:_FINGERPRINT_LENGTH]
        info = {**about.info, "features": json.loads(json.dumps(datasets.Features(features).to_dict()))}
        return SavedSplit(shards, {**about.state, "_fingerprint": fingerprint}, info, fresh if appends else 0)

    def _old_shards(self) -> tuple[list[Shard], list[Shard]]:
        """Return two lists of the saved shards: those that must stay, and those to compare the source's rows with.

        An append keeps all shards, and compares only with the last append's, to notice that it is being repeated.
        """
        shards = self.before.shards if self.before else []
        if self.before and self.options.append:
            return shards, shards[len(shards) - self.before.appended :]
        return [], shards

    def _write_shards(self, writer: ShardWriter, saved: list[Shard], old_features: Features, limit: int) -> list[Shard]:
        """Turn all the source's rows into shards, reusing those of `saved` and of an unfinished save that match."""
        source, options = self.source, self.options
        source.hints = existing.declared_features(old_features) if source.is_inferred else {}
        saved = [] if options.mode == "refresh" and not options.append else saved
        cursor = Cursor(self._row_ranges(old_features))
        embedder = Embedder(options.readers, options.check_media, hides_paths=self.names.format == PARQUET)
        found = existing.reusable_shards(self.target, self.names, saved, 0 if options.append else limit)
        finder = ShardFinder(found, cursor, embedder, widens=source.is_inferred or options.append)
        sharder = Sharder(source, cursor, finder, embedder, writer, self.skipped, self.target, self.progress)
        if source.num_shards:
            sharder.cut_at(_shard_ends(source.length or 0, source.num_shards))
        else:
            sharder.cut_by_size(limit)
        with self.target.writing():
            writer.end_shard()
        return list(writer.shards)

    def _row_ranges(self, old_features: Features) -> Iterator[RowRange]:
        skip = partial(self.skipped.add, self.source.split) if self.options.skip else None
        for row_range in self.source.row_ranges(skip):
            existing.appended_features(old_features, row_range.features)  # Raises before unfit rows are written.
            yield row_range

    def _refuse_to_lose_rows(self) -> None:
        """Raise if the source is empty only because every row failed or an iterator was used up."""
        outcome = f"so {self.target} is left as it is. To save no rows, pass an empty list."
        if failures := self.skipped.of(self.source.split):
            raise BadValue(f"Every row failed ({failures[0]}), {outcome}")
        if isinstance(self.source.rows, Iterator) and self.before and not self.options.append:
            raise BadValue(f"The iterator gave no rows, and may have been used up, {outcome}")

    def _describe_source(self) -> SavedSplit:
        """The source's format, split name and info, as a saved split without shards."""
        rows = self.source.rows
        is_dataset = isinstance(rows, Dataset | IterableDataset)
        try:
            state = json.loads(json.dumps(hf.format_of(rows) if isinstance(rows, Dataset) else hf.NO_FORMAT))
        except TypeError:
            self.progress.note("A transform cannot be saved, so the saved dataset has no format.")
            state = hf.NO_FORMAT
        info = json.loads(json.dumps(hf.asdict(rows.info if is_dataset else DatasetInfo())))
        return SavedSplit([], {**state, "_split": self.source.own_split}, info)


def _checksums(shards: list[Shard]) -> list[str]:
    return [shard.checksum for shard in shards]


@dataclass(frozen=True)
class Sharder:
    """Goes through a split's rows in order. It keeps each existing shard that they match, and writes the other rows."""

    source: SplitSource
    cursor: Cursor
    finder: ShardFinder
    embedder: Embedder
    writer: ShardWriter
    skipped: SkippedRows
    target: Target
    progress: Progress

    def cut_by_size(self, limit: int) -> None:
        """Save all rows in shards of up to `limit` bytes."""
        batch_bytes = max(min(BATCH_BYTES, limit // _BATCHES_IN_A_SHARD), 1)
        while head := self.cursor.head():
            if not any(self._reuse(candidate) for candidate in self.finder.candidates(head)):
                batch = head.cut(0, head.rows_within(batch_bytes))
                self._write(batch.cut(0, self.finder.rows_before_candidate(batch)))

    def cut_at(self, ends: list[int]) -> None:
        """Save all rows in shards that end at the given row numbers."""
        for end in ends:
            rows, head = end - self.cursor.position, self.cursor.head()
            for candidate in self.finder.candidates(head) if head else ():
                if candidate.content.source_rows == rows and self._reuse(candidate):
                    break
            while self.cursor.position < end and (head := self.cursor.head()):
                self._write(head.cut(0, min(head.rows_within(BATCH_BYTES), end - self.cursor.position)))
            with self.target.writing():
                self.writer.end_shard()

    def _reuse(self, candidate: Candidate) -> bool:
        """Reuse an existing shard as far as the next rows match it. Returns False if not even its first span does."""
        first = self.finder.match(candidate, candidate.content.spans[0])
        if not first:
            return False
        self.finder.take(candidate)
        if not self.target.is_sound(self.writer.folder, candidate.shard):
            return False
        matches = [self._skip_over(first)]
        for span in candidate.content.spans[1:]:
            if not (match := self.finder.match(candidate, span)):
                break
            matches.append(self._skip_over(match))
        spans = [match.span for match in matches]
        with self.target.writing():
            if len(spans) == len(candidate.content.spans):
                self.writer.keep(replace(candidate.shard, content=replace(candidate.content, spans=spans)))
            else:
                self.writer.copy(candidate.shard, spans, matches[-1].features)
        return True

    def _skip_over(self, match: SpanMatch) -> SpanMatch:
        """Move past source rows that a shard already holds, and count them as reused."""
        for problem in match.problems:
            self.skipped.add(self.source.split, problem)
        self.cursor.advance(match.span.rows)
        self.progress.reused += match.span.rows - len(match.problems)
        self.progress.advance()
        return match

    def _write(self, batch: Batch) -> None:
        embedded, problems = self.embedder.load(batch)
        for problem in problems:
            self.skipped.add(self.source.split, problem)
        with self.target.writing():  # Not around reading the source, whose own errors pass through as they are.
            self.writer.write(embedded)
        self.cursor.advance(len(batch))
        self.progress.advance(done=len(batch) - len(problems), written=batch.bytes)


def _shard_ends(length: int, count: int) -> list[int]:
    """The row numbers at which `count` shards end. They are cut as by `Dataset.shard`, but none is empty."""
    each, extra = divmod(length, count)
    return [each * number + min(number, extra) for number in range(1, min(count, length) + 1)]
