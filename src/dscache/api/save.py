"""`save_to_disk`: checks its arguments and starts a save, which `save/flow.py` carries out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from dscache import options as opts
from dscache import scope
from dscache.errors import BadType, BadValue, suggest
from dscache.failures import check_max_failures
from dscache.fs import limits, urls
from dscache.progress import Progress, Run
from dscache.run.verdicts import with_datasets
from dscache.save.existing import is_split_name, splits_in
from dscache.save.flow import Save, repoint_sources
from dscache.save.format import ARROW, PARQUET, ROOT
from dscache.save.local_target import LocalTarget
from dscache.save.source_rows import SplitSource
from dscache.save.split import SaveOptions
from dscache.save.target import Target
from dscache.save.url_target import UrlTarget
from dscache.store.cache import Cache
from dscache.units import parse_size


class _Default(str):
    """The default of an argument, which can be told from the same word when a caller gives it."""


def save_to_disk(
    source: Any,
    path: str | os.PathLike[str],
    *,
    features: Any = None,
    max_shard_size: str | int | None = "500MB",
    num_shards: int | Mapping[str, int] | None = None,
    num_proc: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    append: bool = False,
    on_error: str = "raise",
    max_failures: int | float | None = None,
    check_media: bool = False,
    format: str = _Default(ARROW),
) -> Any:
    """Stream rows into a self-contained folder, with media files embedded, and return them memory-mapped.

    >>> rows = ({"image": str(file)} for file in Path("photos").glob("*.jpg"))
    >>> photos = save_to_disk(rows, "photos-arrow", features=Features({"image": Image()}))

    `source` is a `Dataset`, a `DatasetDict`, their iterable forms, or any iterable of rows. Saving to the same folder
    again writes only the shards whose rows changed, so an interrupted save resumes. `append=True` adds to what is
    there. `on_error="skip"` leaves out rows whose file cannot be read or, with `check_media=True`, does not decode,
    up to `max_failures` of them. `num_proc` threads read the files.

    `format="parquet"` writes a folder in the Hub's layout, which `datasets.load_dataset` opens, and returns nothing.

    `path` may be an fsspec URL such as "s3://bucket/name", with `storage_options` for its driver. Then nothing is
    returned, since that would download the dataset.
    """
    opts.choose("format", format, (ARROW, PARQUET))
    if opts.disabled() and hasattr(source, "save_to_disk") and not append and features is None and format == ARROW:
        sharding = {"num_shards": num_shards} if num_shards else {"max_shard_size": max_shard_size}
        source.save_to_disk(path, **sharding, num_proc=num_proc, storage_options=storage_options)
        return None if urls.is_url(os.fspath(path)) else _load(_target(path, storage_options))
    target = _target(path, storage_options)
    if isinstance(format, _Default) and target.name.lower().endswith(".parquet") and not splits_in(target):
        raise BadValue(
            f'{target} would become a folder of Arrow files. Pass format="parquet" for a folder of Parquet files, '
            'or format="arrow" if you mean it.'
        )
    cell = scope.with_cell({"on_error": None if on_error == "raise" else on_error, "max_failures": max_failures})
    opts.choose("on_error", cell["on_error"] or "raise", ("raise", "skip"))
    opts.at_least("num_proc", num_proc or 0, 0)
    check_max_failures(cell["max_failures"])
    options = SaveOptions(
        format=format,
        shard_bytes=max(parse_size(max_shard_size or "500MB", "max_shard_size"), 1),
        readers=num_proc or 1,
        append=append,
        skip=cell["on_error"] == "skip",
        max_failures=cell["max_failures"],
        check_media=check_media,
        mode=cell.get("mode", "auto"),
    )
    sources = _sources(source, None if features is None else opts.as_features(features), num_shards)
    return _save(sources, target, options, Cache.open(cell.get("cache_dir")), cell.get("name") or target.name)


def _save(sources: list[SplitSource], target: Target, options: SaveOptions, cache: Cache, name: str) -> Any:
    def on_wait(holder: str) -> None:
        progress.note(f"Waiting for {holder}, which is saving here.", urgent=True)

    lengths = [split.length for split in sources]
    total = None if None in lengths else sum(filter(None, lengths))
    with Progress(name, total) as progress, target.locked(on_wait, writes=options.writes):
        report = Save(sources, target, options, cache, progress).run()
        loaded = _load(target) if options.format == ARROW else None
        is_copy = loaded is not None and not options.append and not report.failures
        for note in repoint_sources(sources, loaded, holds_just_them=is_copy) if target.path else ():
            progress.note(note)
        if options.writes:
            target.remove_leftovers()
        run = Run(replace(report, notes=tuple(progress.notes)), size=progress.written)
        progress.finish(with_datasets(run, [split.rows for split in sources], [loaded]))
        return loaded


def _load(target: Target) -> Any:
    """Open a saved local folder, without the progress bar that `datasets` shows for many shards."""
    if not target.path:
        return None
    hides_bars = not datasets.are_progress_bars_disabled() and datasets.config.HF_DATASETS_DISABLE_PROGRESS_BARS is None
    try:
        if hides_bars:
            datasets.disable_progress_bars()
        return datasets.load_from_disk(str(target.path), keep_in_memory=False)
    finally:
        if hides_bars:
            datasets.enable_progress_bars()


def _target(path: Any, storage_options: Mapping[str, Any] | None) -> Target:
    """The local folder or the URL that the `path` argument names."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise BadType(f"save_to_disk needs a folder as its second argument, not {path!r}.")
    if not isinstance(storage_options, Mapping | None):
        raise BadType(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    name = urls.local_path(os.fspath(path)).removeprefix("local://")
    if urls.is_url(name):
        return UrlTarget(name, storage_options or {})
    if protocol := urls.protocol_in_path(name):
        raise BadValue(f'This path looks like a URL that lost a slash, as in a Path. Give it as "{protocol}://...".')
    folder = Path(name).expanduser().resolve()
    return LocalTarget(folder) if limits.can_rename_in(folder) else UrlTarget(folder, {})


def _sources(source: Any, features: Any, num_shards: int | Mapping[str, int] | None) -> list[SplitSource]:
    splits = _splits(source)
    counts = num_shards if isinstance(num_shards, Mapping) else dict.fromkeys(splits, num_shards)
    for name, count in counts.items():
        if name not in splits:
            raise BadValue(f"num_shards names {name!r}, which is no split of the source.{suggest(name, splits)}")
        if count is not None:
            opts.at_least("num_shards", count, 1)
    return [SplitSource(rows, name, features, counts.get(name)) for name, rows in splits.items()]


def _splits(source: Any) -> dict[str, Any]:
    """The rows of each split of a source, by name. A source without splits has one, named `ROOT`."""
    if not isinstance(source, Mapping):
        _check_rows(source, source)
        return {ROOT: source}
    if not source:
        raise BadValue("save_to_disk was given no splits. Give a DatasetDict that has at least one.")
    for name, rows in source.items():
        is_column = isinstance(rows, list | tuple) and rows and not isinstance(rows[0], Mapping)
        _check_rows(None if is_column else rows, source)
        if not is_split_name(str(name)):
            raise BadValue(f"The split {str(name)!r} cannot be the name of a folder. Rename it.")
    return {str(name): rows for name, rows in source.items()}


def _check_rows(rows: Any, source: Any) -> None:
    if builder := opts.builder_for(rows):
        raise BadType(f"save_to_disk takes a dataset or rows, not a {type(rows).__name__}. Build one with {builder}.")
    if not isinstance(rows, Iterable | Dataset) or isinstance(rows, str | bytes | Mapping):
        fix = "Call the generator function first." if callable(rows) else "For columns, use Dataset.from_dict."
        raise BadType(f"save_to_disk takes a dataset or an iterable of rows, not {type(source).__name__}. {fix}")
