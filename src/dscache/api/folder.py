"""`from_folder`: checks its arguments and loads a folder of media files, which `folder/load.py` carries out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from datasets import Dataset, DatasetDict

from dscache import options as opts
from dscache import scope
from dscache.errors import BadType, BadValue, StorageError, suggest
from dscache.folder.history import step_name
from dscache.folder.load import load
from dscache.folder.options import FolderOptions
from dscache.folder.sidecars import Sidecar
from dscache.fs import contents, urls
from dscache.progress import Progress, Run
from dscache.run.verdicts import with_datasets
from dscache.store.cache import Cache


def from_folder(
    path: str | os.PathLike[str],
    *,
    pattern: str | Iterable[str] | None = None,
    column: str | None = None,
    labels: bool | None = None,
    splits: bool | None = None,
    metadata: Any = None,
    on_error: str = "raise",
    check_media: bool = False,
    file_column: str | int | None = None,
    sidecars: Mapping[str, str] | None = None,
) -> Dataset | DatasetDict:
    """The images, audio or video files under a folder, in the order of their paths, with a verdict on every file.

    >>> photos = from_folder("photos")
    photos  partial   301 files loaded: 1 added, 2 changed; 1 left out
        note: 1 file left out, of another kind: notes.txt

    `pattern` is a glob, or several, and `column` names the media column. `labels=True` makes a `ClassLabel` of the
    subfolder, and `splits=True` a `DatasetDict` of the top-level folders. Left at None, both follow the layout.
    `on_error="skip"` leaves out files that are listed but missing or, with `check_media=True`, do not decode.

    `metadata` is a CSV, TSV, JSONL or Parquet file, a pandas or Arrow table, or a dict with one of those for each
    split. By default it is a file named `metadata`. Its column `file_name`, or the one that `file_column` gives, names
    each row's file. `sidecars` adds columns from the files that lie beside each one.

    >>> speech = from_folder("cv", metadata={"train": "train.tsv", "test": "test.tsv"}, file_column="path")
    >>> pairs = from_folder("scans", sidecars={"text": "{stem}.txt", "mask": "../masks/{stem}.png"})
    """
    cell = scope.with_cell({"on_error": None if on_error == "raise" else on_error})
    opts.choose("on_error", cell["on_error"] or "raise", ("raise", "skip"))
    opts.choose("labels", labels, (True, False, None))
    opts.choose("splits", splits, (True, False, None))
    if column is not None and (not isinstance(column, str) or not column):
        raise BadType(f'column must be a name, such as "image", not {column!r}.')
    _check_metadata(metadata, file_column)
    if not isinstance(sidecars, Mapping | None):
        raise BadType(f'sidecars must be a dict, such as {{"text": "{{stem}}.txt"}}, not {sidecars!r}.')
    root, patterns = _folder(path), () if pattern is None else opts.listify("pattern", pattern)
    beside, skip = tuple(Sidecar.checked(*entry) for entry in (sidecars or {}).items()), cell["on_error"] == "skip"
    options = FolderOptions(root, patterns, column, labels, splits, metadata, file_column, beside, skip, check_media)

    cache = Cache.open()
    keeps_nothing = opts.disabled() or cell.get("mode") == opts.DRY_RUN
    with (
        Progress(cell.get("name") or step_name(options)) as progress,
        contents.kept_in(cache.digests, read_only=keeps_nothing),
    ):
        dataset, report = load(options, cache, progress, read_only=keeps_nothing)
        progress.finish(with_datasets(Run(report), [], [dataset]))
    return dataset


def _check_metadata(metadata: object, file_column: object) -> None:
    if isinstance(metadata, Mapping) and not (metadata and all(isinstance(split, str) and split for split in metadata)):
        raise BadType(f'A dict as metadata maps splits to tables, as in {{"train": "train.tsv"}}, not {[*metadata]}.')
    is_position = type(file_column) is int and file_column >= 0
    if not (file_column is None or is_position or (isinstance(file_column, str) and file_column.strip())):
        raise BadType(f'file_column must be a name, such as "path", or a position from 0, not {file_column!r}.')


def _folder(path: object) -> str:
    """The absolute path of the folder to load. Raises if it is a URL or cannot be listed."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise BadType(f"from_folder needs the path of a folder, not {path!r}.")
    name = urls.local_path(os.fsdecode(path))
    if urls.is_url(name):
        raise BadValue("from_folder takes a local folder, not a URL. Download or mount the files first.")
    root = os.path.abspath(os.path.expanduser(name))
    try:
        os.scandir(root).close()
    except OSError as error:
        parent, last = os.path.split(root)
        is_missing = isinstance(error, FileNotFoundError) and os.access(parent, os.R_OK)
        hint = suggest(last, os.listdir(parent)) if is_missing else ""
        raise StorageError(f"Cannot list the folder {root}: {error.strerror}. Check the path.{hint}") from error
    return root
