"""Saving one split: from its rows and what the place holds to its shards and its description."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import datasets
from datasets import Dataset, DatasetInfo, IterableDataset

from dscache.errors import BadValue
from dscache.fs.files import digest_json
from dscache.progress import Progress
from dscache.save import append, existing
from dscache.save.batches import Cursor
from dscache.save.embed import Loader
from dscache.save.feeds import Feed, Stretch
from dscache.save.follow import Follower, shard_ends
from dscache.save.known import KnownShards
from dscache.save.places import Place
from dscache.save.problems import Skipped
from dscache.save.records import Features, Saved, Shard, feature_texts
from dscache.save.shards import ShardWriter
from dscache.tables import hf

_FINGERPRINT_LENGTH = 24


@dataclass(frozen=True)
class Settings:
    shard_bytes: int
    readers: int
    append: bool
    skip: bool
    max_failures: int | float | None
    check_media: bool
    mode: str


@dataclass(frozen=True)
class Outcome:
    saved: Saved
    rows_reused: int
    rows_written: int = 0


@dataclass(frozen=True)
class SplitSave:
    feed: Feed
    before: Saved | None
    place: Place
    settings: Settings
    skipped: Skipped
    progress: Progress

    def run(self, before_writing: Callable[[], None]) -> Outcome:
        kept, comparable = self._old_shards()
        old_features = kept[0].loaded_features if kept else {}
        limit = 0 if self.feed.num_shards else self.settings.shard_bytes
        with ShardWriter(self.place, self.feed.split, limit, before_writing) as writer:
            fresh = self._follow(writer, comparable, old_features, limit)
            rows = sum(_rows_in(shard) for shard in fresh)
            if not rows:
                self._refuse_to_lose_rows()
            if self.before and fresh and kept and _names(fresh) == _names(comparable):
                self.progress.note("These rows are what the last save appended, so they are not added again.")
                return Outcome(self.before, rows)
            features = append.joined(old_features, self.feed.features)
            with self.place.writing():
                shards = writer.with_features([*kept, *fresh], features)
        written = sum(_rows_in(shard) for shard in shards[len(kept) :] if shard.filename in writer.written)
        return Outcome(self.described(shards, features, len(fresh)), rows - written, written)

    def described(self, shards: list[Shard], features: Features, fresh: int) -> Saved:
        appends = self.settings.append
        about = self.before if self.before and appends else self._describe_source()
        held = [feature_texts(features), *(shard.checksum or shard.filename for shard in shards)]
        fingerprint = digest_json([*held, about.state.get("_fingerprint")])[:_FINGERPRINT_LENGTH]
        info = {**about.info, "features": json.loads(json.dumps(datasets.Features(features).to_dict()))}
        return Saved(shards, {**about.state, "_fingerprint": fingerprint}, info, fresh if appends else 0)

    def _old_shards(self) -> tuple[list[Shard], list[Shard]]:
        """Those that stay in any case, and those that the new rows may be."""
        shards = self.before.shards if self.before else []
        if self.before and self.settings.append:
            return shards, shards[len(shards) - self.before.appended :]
        return [], shards

    def _follow(self, writer: ShardWriter, saved: list[Shard], old_features: Features, limit: int) -> list[Shard]:
        feed, settings = self.feed, self.settings
        feed.hints = append.declared(old_features) if feed.is_inferred else {}
        saved = [] if settings.mode == "refresh" and not settings.append else saved
        cursor, loader = Cursor(self._stretches(old_features)), Loader(settings.readers, settings.check_media)
        found = existing.known_shards(self.place, feed.split, saved, 0 if settings.append else limit)
        known = KnownShards(found, cursor, loader, widens=feed.is_inferred or settings.append)
        follower = Follower(feed, cursor, known, loader, writer, self.skipped, self.place, self.progress)
        if feed.num_shards:
            follower.cut_at(shard_ends(feed.length or 0, feed.num_shards))
        else:
            follower.cut_by_size(limit)
        with self.place.writing():
            writer.end_shard()
        return list(writer.shards)

    def _stretches(self, old_features: Features) -> Iterator[Stretch]:
        skip = partial(self.skipped.add, self.feed.split) if self.settings.skip else None
        for stretch in self.feed.stretches(skip):
            append.joined(old_features, stretch.features)  # Refuses rows that do not fit before they are written.
            yield stretch

    def _refuse_to_lose_rows(self) -> None:
        """An empty list or dataset is meant to be empty. No rows for another reason must not cost the saved ones."""
        outcome = f"so {self.place} is left as it is. To save no rows, pass an empty list."
        if failures := self.skipped.of(self.feed.split):
            raise BadValue(f"Every row failed ({failures[0]}), {outcome}")
        if isinstance(self.feed.rows, Iterator) and self.before and not self.settings.append:
            raise BadValue(f"The iterator gave no rows, and may have been used up, {outcome}")

    def _describe_source(self) -> Saved:
        """All that a saved dataset has besides its rows."""
        source = self.feed.rows
        is_dataset = isinstance(source, Dataset | IterableDataset)
        try:
            state = json.loads(json.dumps(hf.format_of(source) if isinstance(source, Dataset) else hf.NO_FORMAT))
        except TypeError:
            self.progress.note("A transform cannot be saved, so the saved dataset has no format.")
            state = hf.NO_FORMAT
        split = str(source.split) if is_dataset and source.split else None
        info = json.loads(json.dumps(hf.asdict(source.info if is_dataset else DatasetInfo())))
        return Saved([], {**state, "_split": split}, info)


def _rows_in(shard: Shard) -> int:
    return shard.content.stored_rows if shard.content else 0


def _names(shards: list[Shard]) -> list[str]:
    return [shard.filename for shard in shards]
