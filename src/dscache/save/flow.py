"""A save from start to end: inspect the target, turn each split into shards, and switch to the new dataset."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from posixpath import join
from typing import Any

from datasets import IterableDataset

from dscache.display.report import FORECAST, Report, Status
from dscache.errors import BadValue, CacheMiss, DryRunStop
from dscache.fs import contents
from dscache.fs.files import digest_json
from dscache.fs.urls import has_scheme, is_url, local_path
from dscache.options import DRY_RUN
from dscache.progress import Progress, Run, runs
from dscache.save.batches import measure
from dscache.save.embed import evident_problems
from dscache.save.format import ROOT, SavedSplit, feature_texts
from dscache.save.layout import ArrowLayout, SaveLayout
from dscache.save.parquet_layout import ParquetLayout
from dscache.save.problems import SkippedRows
from dscache.save.source_rows import SplitSource
from dscache.save.split import SaveOptions, SplitOutcome, SplitSave
from dscache.save.target import Target
from dscache.step.recipe import function_name
from dscache.store.cache import Cache
from dscache.store.folders import last_save, note_save
from dscache.tables import hf, media

_MOVED = (
    "The source came from this folder, so it now reads the new files. "
    "Open anything else that came from there again, with load_from_disk."
)
_GONE = (
    "The source came from this folder, and its files are gone, so it cannot be pickled or given to workers. "
    "Load the saved dataset, and go on with that."
)


class Save:
    """One call of `save_to_disk`."""

    def __init__(
        self, sources: list[SplitSource], target: Target, options: SaveOptions, cache: Cache, progress: Progress
    ) -> None:
        self._sources, self._target, self._options, self._progress = sources, target, options, progress
        self._cache, self._skipped = cache, SkippedRows(options.skip, options.max_failures, progress)
        layouts: list[SaveLayout] = [ArrowLayout(target), ParquetLayout(target)]
        self._layout, self._other = sorted(layouts, key=lambda layout: layout.format != options.format)
        self._is_dry_run = options.mode == DRY_RUN

    def run(self) -> Report:
        """Carry out the save and return its report. The caller must hold the target's lock."""
        with self._cache.keeping_digests(read_only=self._is_dry_run):
            names, before, reason = self._inspect_target()
            earlier_runs, uncached = len(runs), self._uncached_functions()
            if not any(before.values()):
                self._check_files_first()
            splits = {name: saved for name, saved in before.items() if saved and self._options.append}
            for name, source in zip(names, self._sources):
                splits[name] = self._save_split(name, source, before[name])
            self._skipped.check_share(self._progress.reused + self._progress.done)
            is_changed = self._layout.is_changed(splits)
            if is_changed:
                self._before_writing()
            self._target.check_lock()
            with self._target.writing():
                self._layout.publish(splits, self._progress.note)
                self._other.remove()
            self._target.expected = self._files_of(splits)
        report = self._report(reason, "written", is_changed=is_changed and bool(reason))
        computing = uncached + [run.report.name for run in runs[earlier_runs:] if run.report.status != "hit"]
        if computing and report.status == "hit":
            return replace(report, status="partial", reason=f"the stream ran {', '.join(dict.fromkeys(computing))}")
        return report

    def _uncached_functions(self) -> list[str]:
        """The names of the functions that reading the streams would call. Stops a save that may not call any."""
        streams = (source.rows for source in self._sources if isinstance(source.rows, IterableDataset))
        names = [function_name(function) for stream in streams for function in hf.uncached_functions(stream)]
        if names:
            note = (
                f"The stream's {', '.join(dict.fromkeys(names))} is not cached, so each save calls it for every row. "
                "Apply it with cached_map or cached_filter, or in a cached cell."
            )
            self._progress.note(note)
            if self._options.mode == "cached-only":
                raise CacheMiss(note)
            if self._is_dry_run:
                self._progress.finish(Run(self._report("", FORECAST, is_changed=True)), keep=False)
                raise DryRunStop
        return names

    def _inspect_target(self) -> tuple[list[str], dict[str, SavedSplit | None], str]:
        """Return the sources' splits, those that the target already holds, and the verdict's reason for any writing.

        Raises if the target cannot take this save.
        """
        layout, other, append = self._layout, self._other, self._options.append
        is_resumed = self._target.has_unfinished_save()
        names = layout.prepare(self._sources, append=append)
        before = layout.saved(names)
        self._target.expected.update(self._files_of(before))
        is_converted = not any(before.values()) and other.is_present()
        if is_converted and append:
            raise BadValue(
                f'{self._target} holds a dataset in another format. To append, pass format="{other.format}".'
            )
        if is_resumed:
            return names, before, "the last save stopped early"
        if any(before.values()):
            return names, before, "appended" if append else "the source changed"
        if is_converted:
            return names, before, "the format changed"
        return names, before, "the folder was damaged" if any(map(layout.is_damaged, names)) else ""

    def _files_of(self, splits: Mapping[str, SavedSplit | None]) -> set[str]:
        """The shards of some splits, by their paths in the target."""
        folders = ((self._layout.shard_names(name).folder, saved) for name, saved in splits.items() if saved)
        return {join(folder, filename) for folder, saved in folders for filename in saved.filenames}

    def _check_files_first(self) -> None:
        """Before a `Dataset` is first saved, fail at once on a missing file, and total its bytes for the bar."""
        if not all(source.view for source in self._sources) or self._target.has_unfinished_save():
            return
        total = 0
        for source in self._sources:
            for batch in map(measure, source.row_ranges()):
                total += batch.bytes
                for problem in () if self._options.skip else evident_problems(batch):
                    self._skipped.add(source.split, problem)
        self._progress.total_bytes = total

    def _save_split(self, name: str, source: SplitSource, before: SavedSplit | None) -> SavedSplit:
        progress = self._progress
        reused, done = progress.reused, progress.done
        names, place = self._layout.shard_names(name), join(str(self._target), name)
        work = SplitSave(source, before, self._target, names, self._options, self._skipped, progress)
        identity = _source_identity(source, self._options)  # Taken first, so an edit during the save is noticed.
        if identity and before and self._is_unchanged(place, names.folder, identity, before):
            outcome = SplitOutcome(work.described(before.shards, source.features, fresh=0), source.length or 0)
        else:
            outcome = work.run(self._before_writing)
            if identity and not self._skipped.of(source.split) and not self._is_dry_run:
                note_save(self._cache, place, _save_digest(identity, outcome.saved))
        progress.reused, progress.done = reused + outcome.rows_reused, done + outcome.rows_written
        return outcome.saved

    def _is_unchanged(self, place: str, folder: str, identity: str, before: SavedSplit) -> bool:
        """Whether the last save of the split at `place` had this very source, and its shards are still sound."""
        if self._options.mode in ("refresh", "verify"):
            return False
        if last_save(self._cache, place) != _save_digest(identity, before):
            return False
        return all(self._target.is_sound(folder, shard) for shard in before.shards)

    def _before_writing(self) -> None:
        """Stop a save that is about to write, if it runs under `--cached-only` or `--dry-run`."""
        if self._options.mode == "cached-only":
            raise CacheMiss(f"{self._target} does not hold these rows. Run it without --cached-only to write them.")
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


def _source_identity(source: SplitSource, options: SaveOptions) -> str | None:
    """A digest of a `Dataset`, its files' stamps and the options, which stays the same while its shards would.

    It takes one `stat` for each file and reads no row. None if only the rows can tell, or can tell as quickly.
    """
    view = source.view
    if view is None or options.append:
        return None
    if len(view.segments) < len(view.features) and not media.holds(source.features):
        return None
    stamps = [_joint_stamp(paths) for paths in source.paths() if paths]
    if None in stamps:
        return None
    cutting = [options.shard_bytes, source.num_shards, options.check_media, feature_texts(source.features)]
    return digest_json([view.identity, stamps, cutting])


def _save_digest(identity: str, saved: SavedSplit) -> str:
    """A digest of a source's identity and the shards that it gave, which the cache stores after a save."""
    return digest_json([identity, [shard.checksum for shard in saved.shards]])


def _joint_stamp(paths: list[str]) -> str | None:
    """One stamp for some media files, or None if one is at a URL or was written just now."""
    if has_scheme("\n".join(paths)):  # One search is much quicker than one for each path.
        return None if any(map(is_url, paths)) else contents.joint_stamp(list(map(local_path, paths)))
    return contents.joint_stamp(paths)


def repoint_sources(sources: list[SplitSource], loaded: Any, *, holds_just_them: bool) -> list[str]:
    """Point a source at the new shards, if it was loaded from this folder and the save removed its old files.

    A dataset pickles as the paths of its files, so it could not be sent to workers otherwise. This works only if the
    folder holds exactly the source's rows. Returns notes for the verdict.
    """
    notes = []
    for source in sources:
        if source.view and not all(map(os.path.exists, hf.files_of(source.rows))):
            is_same = holds_just_them and source.features == source.view.features and not any(source.paths())
            if is_same:
                hf.take_rows_from(source.rows, loaded if source.split == ROOT else loaded[source.split])
            notes.append(_MOVED if is_same else _GONE)
    return notes
