"""A save from start to end: look at the place, turn each split into shards, and switch to them."""

from __future__ import annotations

from dataclasses import replace
from posixpath import join

from dscache.display.report import Report, Status
from dscache.errors import CacheMiss, DryRunStop
from dscache.options import DRY_RUN
from dscache.progress import Progress, Run
from dscache.save import append, existing, switch, unchanged
from dscache.save.batches import measure
from dscache.save.embed import evident_problems
from dscache.save.feeds import Feed
from dscache.save.places import Place
from dscache.save.problems import Skipped
from dscache.save.records import PARTIAL, ROOT, Saved
from dscache.save.split import Outcome, Settings, SplitSave
from dscache.store.cache import Cache
from dscache.store.folders import last_save, note_save


class Save:
    def __init__(self, feeds: list[Feed], place: Place, settings: Settings, cache: Cache, progress: Progress) -> None:
        self._feeds, self._place, self._settings, self._progress = feeds, place, settings, progress
        self._cache, self._skipped = cache, Skipped(settings.skip, settings.max_failures, progress)
        self._is_dry_run = settings.mode == DRY_RUN

    def run(self) -> Report:
        """The caller holds the place's lock."""
        with self._cache.keeping_digests(read_only=self._is_dry_run):
            before, reason = self._look_at_place()
            if not any(before.values()):
                self._survey()
            splits = {name: saved for name, saved in before.items() if saved and self._settings.append}
            for feed in self._feeds:
                splits[feed.split] = self._save_split(feed, before[feed.split])
            self._skipped.check_share(self._progress.reused + self._progress.done)
            is_changed = bool(switch.changed_splits(self._place, splits))
            if is_changed:
                self._before_writing()
            with self._place.writing():
                switch.publish(self._place, splits)
                self._place.renew_downloads(splits)
        return self._report(reason, "written", is_changed=is_changed and bool(reason))

    def _look_at_place(self) -> tuple[dict[str, Saved | None], str]:
        """The splits that are saved there, and what the verdict gives as the reason if anything is written."""
        place, names = self._place, [feed.split for feed in self._feeds]
        is_resumed = PARTIAL in place.names(ROOT)
        with place.writing():
            switch.finish_stopped_switch(place)
        existing.refuse_obstacles(place, names)
        if self._settings.append:
            append.refuse_unfit_folder(place, names)
        before = {name: existing.read_saved(place, name) for name in [*existing.splits_in(place), *names]}
        if is_resumed:
            return before, "the last save stopped early"
        if any(before.values()):
            return before, "appended" if self._settings.append else "the source changed"
        return before, "the folder was damaged" if any(existing.is_damaged(place, name) for name in names) else ""

    def _survey(self) -> None:
        """Before a first save of datasets, find a missing file at once, and the bytes that the bar counts up to."""
        if not all(feed.view for feed in self._feeds) or PARTIAL in self._place.names(ROOT):
            return
        total = 0
        for feed in self._feeds:
            for batch in map(measure, feed.stretches()):
                total += batch.bytes
                for problem in () if self._settings.skip else evident_problems(batch):
                    self._skipped.add(feed.split, problem)
        self._progress.total_bytes = total

    def _save_split(self, feed: Feed, before: Saved | None) -> Saved:
        progress = self._progress
        reused, done = progress.reused, progress.done
        work = SplitSave(feed, before, self._place, self._settings, self._skipped, progress)
        identity = unchanged.identify(feed, self._settings)  # First, so that a file edited meanwhile is a change.
        if identity and before and self._is_unchanged(feed, identity, before):
            outcome = Outcome(work.described(before.shards, feed.features, fresh=0), feed.length or 0)
        else:
            outcome = work.run(self._before_writing)
            if identity and not self._skipped.of(feed.split) and not self._is_dry_run:
                note_save(self._cache, self._folder_of(feed), unchanged.outcome_digest(identity, outcome.saved))
        progress.reused, progress.done = reused + outcome.rows_reused, done + outcome.rows_written
        return outcome.saved

    def _is_unchanged(self, feed: Feed, identity: str, before: Saved) -> bool:
        if self._settings.mode in ("refresh", "verify"):
            return False
        if last_save(self._cache, self._folder_of(feed)) != unchanged.outcome_digest(identity, before):
            return False
        return all(self._place.is_sound(feed.split, shard) for shard in before.shards)

    def _folder_of(self, feed: Feed) -> str:
        return join(str(self._place), feed.split)

    def _before_writing(self) -> None:
        if self._settings.mode == "cached-only":
            raise CacheMiss(f"{self._place} does not hold these rows. Run it without --cached-only to write them.")
        if self._is_dry_run:
            report = self._report("the folder does not hold these rows", "would be written", is_changed=True)
            rest = max((self._progress.total or 0) - report.rows_reused, 0)
            self._progress.finish(Run(replace(report, status="miss", rows_computed=rest)), keep=False)
            raise DryRunStop

    def _report(self, reason: str, action: str, *, is_changed: bool) -> Report:
        progress = self._progress
        status: Status = "miss"
        if progress.reused:
            status = "partial" if progress.done or is_changed else "hit"
        counts = (progress.reused, progress.done, tuple(self._skipped.failures), progress.seconds)
        return Report(progress.name, status, *counts, notes=tuple(progress.notes), action=action, reason=reason)
