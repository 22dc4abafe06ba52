"""`save_to_disk`: rows of any size into a folder that `datasets.load_from_disk` opens."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, DatasetInfo, IterableDataset, Value

from dscache import options as opts
from dscache import scope
from dscache.errors import BadType, BadValue, CacheMiss, DryRunStop, suggest
from dscache.export import batches, target
from dscache.export.batches import Problems, Settings
from dscache.export.feeds import Features, Feed
from dscache.export.shards import Shard, ShardWriter, texts
from dscache.export.target import PARTIAL, Saved, folder_of
from dscache.files import digest_json, writing
from dscache.progress import Progress, Run
from dscache.report import Failure, Report
from dscache.store import locks
from dscache.tables import hf, media, widen
from dscache.units import parse_size


def save_to_disk(
    source: Any,
    path: str | os.PathLike[str],
    *,
    features: Any = None,
    max_shard_size: str | int | None = "500MB",
    num_shards: int | Mapping[str, int] | None = None,
    num_proc: int | None = None,
    append: bool = False,
    on_error: str = "raise",
    check_media: bool = False,
) -> Any:
    """Stream rows into a self-contained folder, with media files embedded, and return them memory-mapped.

    >>> rows = ({"image": str(file)} for file in Path("photos").glob("*.jpg"))
    >>> photos = save_to_disk(rows, "photos-arrow", features=Features({"image": Image()}))

    `source` is a `Dataset`, a `DatasetDict`, their iterable forms, or any iterable of rows. An interrupted save
    resumes, and the same source again is a hit. `append=True` adds to what is there. `on_error="skip"` leaves out rows
    whose file cannot be read or, with `check_media=True`, does not decode. `num_proc` threads read the files.
    """
    if opts.disabled() and hasattr(source, "save_to_disk") and not append and features is None:
        source.save_to_disk(
            path, max_shard_size=None if num_shards else max_shard_size, num_shards=num_shards, num_proc=num_proc
        )
        return datasets.load_from_disk(os.fspath(path))
    cell, folder = scope.with_cell({"on_error": None if on_error == "raise" else on_error}), _local(path)
    opts.choose("on_error", cell["on_error"] or "raise", ("raise", "skip"))
    opts.at_least("num_proc", num_proc or 0, 0)
    limit = parse_size(max_shard_size or "500MB", "max_shard_size")
    settings = Settings(limit, None, num_proc or 1, cell["on_error"] == "skip", check_media)
    feeds = _feeds(source, None if features is None else opts.as_features(features))
    splits = {feed.split or "" for feed in feeds}
    if isinstance(num_shards, Mapping) and (unknown := sorted(num_shards.keys() - splits)):
        raise BadValue(
            f"num_shards names {unknown[0]!r}, which is no split of the source.{suggest(unknown[0], splits)}"
        )
    work = [(feed, replace(settings, num_shards=_shard_count(feed, num_shards))) for feed in feeds]
    lengths = [feed.length for feed in feeds]
    with Progress(cell.get("name") or folder.name, None if None in lengths else sum(filter(None, lengths))) as progress:
        lock = folder.with_name(f".{folder.name}.dscache.lock")  # Not in the cache, which savers may not share.
        with locks.exclusive(lock, lambda who: progress.note(f"Waiting for {who}, which is saving here.", urgent=True)):
            _Save(folder, progress, append, cell.get("mode", "auto")).run(work)
            return datasets.load_from_disk(str(folder), keep_in_memory=False)


def _local(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise BadType(f"save_to_disk needs a folder as its second argument, not {path!r}.")
    if hf.is_remote_url(name := os.fspath(path).removeprefix("file://")):
        raise BadValue(f"{name} is not a local path. Save to a local folder and upload that.")
    return Path(name).expanduser().resolve()


def _feeds(source: Any, features: Features | None) -> list[Feed]:
    splits = {str(name): rows for name, rows in source.items()} if isinstance(source, Mapping) else {None: source}
    for name, rows in splits.items():
        columns = isinstance(rows, list | tuple) and name is not None and rows and not isinstance(rows[0], Mapping)
        if not isinstance(rows, Iterable | Dataset) or isinstance(rows, str | bytes | Mapping) or columns:
            fix = " Call the generator function first." if callable(rows) else " For columns, use Dataset.from_dict."
            raise BadType(f"save_to_disk takes a dataset or an iterable of rows, not {type(source).__name__}.{fix}")
        if name is not None and (name in ("", ".", "..", PARTIAL) or os.path.basename(name) != name):
            raise BadValue(f"The split {name!r} cannot be the name of a folder. Rename it.")
    if not splits:
        raise BadValue("save_to_disk was given no splits. Give a DatasetDict that has at least one.")
    return [Feed(rows, name, features) for name, rows in splits.items()]


def _shard_count(feed: Feed, wanted: int | Mapping[str, int] | None) -> int | None:
    count = wanted.get(feed.split or "") if isinstance(wanted, Mapping) else wanted
    if count is not None:
        opts.at_least("num_shards", count, 1)
        if feed.length is None:
            raise BadValue("num_shards needs a source with a length. Use max_shard_size for a stream of rows.")
    return count


class _Save:
    def __init__(self, path: Path, progress: Progress, append: bool, mode: str) -> None:
        self._path, self._progress, self._append, self._mode = path, progress, append, mode
        self._failures: list[Failure] = []

    def run(self, work: list[tuple[Feed, Settings]]) -> None:
        path, progress = self._path, self._progress
        target.refuse_foreign(path)
        before = {name: target.read_saved(folder_of(path, name)) for name in target.splits_in(path)}
        if self._append and before and (None in before) != any(feed.split is None for feed, _ in work):
            kinds = ("a Dataset", "a DatasetDict")
            raise BadValue(
                f"{path} holds {kinds[None not in before]}, so {kinds[None in before]} cannot be appended to it."
            )
        if all(isinstance(feed.rows, Dataset) for feed, _ in work):  # This also finds a missing file before any work.
            stretches = (
                (stretch, Problems(settings, feed.split)) for feed, settings in work for stretch in feed.stretches()
            )
            progress.total_bytes = sum(int(batches.measure(*pair)[0].sum()) for pair in stretches)
        resumed = (path / PARTIAL).exists()
        splits = {name: saved for name, saved in before.items() if saved and self._append}
        for feed, settings in work:
            splits[feed.split] = self._split(feed, settings, before.get(feed.split))
        with writing(path, "choose another path"):
            target.publish(path, splits)
        sources = [file["filename"] for feed, _ in work for file in getattr(feed.rows, "cache_files", ())]
        if any(Path(file).resolve().is_relative_to(path) and not os.path.exists(file) for file in sources):
            progress.note("The source came from this folder, and its files are gone. Go on with load_from_disk.")
        reason = "the last save stopped early" if resumed else "appended" if self._append else "the source changed"
        progress.finish(Run(self._report(reason if before or resumed else "", "written"), size=progress.written))

    def _report(self, reason: str, action: str) -> Report:
        progress = self._progress
        status: Any = "miss" if not progress.reused else "partial" if progress.done else "hit"
        counts = (progress.reused, progress.done, tuple(self._failures), progress.seconds)
        return Report(progress.name, status, *counts, notes=tuple(progress.notes), action=action, reason=reason)

    def _split(self, feed: Feed, settings: Settings, before: Saved | None) -> Saved:
        kept = before.shards if before and self._append else []
        last = kept[len(kept) - before.appended :] if before and self._append else before.shards if before else []
        old = {name: hf.load_feature(text) for name, text in kept[0].features.items()} if kept else {}
        feed.hints = {name: feature for name, feature in old.items() if _is_declared(feature) and not feed.features}
        counted = self._progress.reused + self._progress.done
        folders = folder_of(self._path / PARTIAL, feed.split), folder_of(self._path, feed.split)
        with ShardWriter(*folders, [] if self._mode == "refresh" else last, settings, self._progress) as writer:
            for batch in batches.batches(feed, settings):  # Errors of the source itself pass through as they are.
                _joined(old, batch.stretch.features)
                self._may_write(writer.knows(batch))
                with writing(self._path, "choose another path"):
                    writer.add(batch)
            with writing(self._path, "choose another path"):
                fresh, features = writer.finish(), _joined(old, feed.features)
                if before and kept and fresh and _contents(fresh) == _contents(last):
                    self._progress.note("These rows are what the last save appended, so they are not added again.")
                    return before
                if before and not kept and self._progress.reused + self._progress.done == counted:
                    self._refuse_nothing(feed, writer.failures)
                shards = writer.unify([*kept, *fresh], features)
        self._failures += [Failure(row, error, feed.split) for row, error in sorted(writer.failures)]
        described = before if before and self._append else self._describe(feed)
        held = [texts(features), *(s.checksum or s.filename for s in shards), described.state.get("_fingerprint")]
        state = {**described.state, "_fingerprint": digest_json(held)[:24]}
        info = {**described.info, "features": datasets.Features(features).to_dict()}
        return Saved(shards, state, info, len(fresh) if self._append else 0)

    def _refuse_nothing(self, feed: Feed, failures: list[tuple[int, str]]) -> None:
        """An empty list or dataset is meant to be empty. No rows for another reason must not cost the saved ones."""
        outcome = f"so {self._path} is left as it is. To save no rows, pass an empty list."
        if failures:
            raise BadValue(f"Every row failed ({Failure(*min(failures))}), {outcome}")
        if isinstance(feed.rows, Iterator):
            raise BadValue(f"The iterator gave no rows, and may have been used up, {outcome}")

    def _may_write(self, known: bool) -> None:
        if not known and self._mode == "cached-only":
            raise CacheMiss(f"{self._path} does not hold these rows. Run it without --cached-only to write them.")
        if not known and self._mode == opts.DRY_RUN:
            report = self._report("the folder does not hold these rows", "would be written")
            rest = max((self._progress.total or 0) - report.rows_reused, 0)
            self._progress.finish(Run(replace(report, status="miss", rows_computed=rest)), keep=False)
            raise DryRunStop

    def _describe(self, feed: Feed) -> Saved:
        """All that a saved dataset has besides its rows."""
        is_dataset = isinstance(feed.rows, Dataset | IterableDataset)
        state = hf.format_of(feed.rows) if isinstance(feed.rows, Dataset) else hf.NO_FORMAT
        try:
            state = json.loads(json.dumps(state))
        except TypeError:
            self._progress.note("A transform cannot be saved, so the saved dataset has no format.")
            state = hf.NO_FORMAT
        split = feed.rows.split if is_dataset else None
        info = json.loads(json.dumps(hf.asdict(feed.rows.info if is_dataset else DatasetInfo())))
        return Saved([], {**state, "_split": split and str(split)}, info)


def _contents(shards: list[Shard]) -> list[str]:
    return [batch[0] for shard in shards for batch in shard.batches]


def _is_declared(feature: hf.Feature) -> bool:
    """It says more than the values do, as `Image` and `ClassLabel` do."""
    return media.holds(feature, lambda leaf: not isinstance(leaf, Value))


def _joined(old: Features, new: Features) -> Features:
    """The features of a saved dataset with new rows appended."""
    if not old or not new:
        return old or new
    try:
        if old.keys() != new.keys():
            raise widen.Misfit(f"it has the columns {list(old)}, and the new rows have {list(new)}")
        joined = {name: widen.widen(feature, new[name], use_json=False) for name, feature in old.items()}
        if lost := [name for name in old if _is_declared(old[name]) and joined[name] != old[name]]:
            raise widen.Misfit(f"its column {lost[0]!r} is {old[lost[0]]}, and that of the new rows {new[lost[0]]}")
    except widen.Misfit as error:
        raise BadValue(f"Cannot append to the saved dataset: {error}. Give rows with the same features.") from None
    return joined
