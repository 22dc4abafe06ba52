"""Loads a folder: lists its files, chooses among them, digests them, and builds the dataset and its report."""

from __future__ import annotations

import os
import re
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, Features, NamedSplit, Value

from dscache.display.report import LOADED, Failure, Report, Status
from dscache.errors import BadValue
from dscache.folder import metadata, subfolders
from dscache.folder.account import Account
from dscache.folder.choose import FEATURES, choose
from dscache.folder.metadata import Metadata
from dscache.folder.scan import Changes, Scanner, changes, files_under
from dscache.folder.sheets import FILE_NAME
from dscache.fs.files import digest_json
from dscache.progress import Progress
from dscache.store.folders import Listing
from dscache.tables import arrays, digests, hf
from dscache.tables.encode import Encoded

LABEL = "label"
Columns = dict[str, Encoded]


@dataclass(frozen=True)
class FolderOptions:
    """The arguments of `from_folder`, checked."""

    root: str
    patterns: tuple[str, ...]
    column: str | None
    labels: bool | None
    splits: bool | None
    metadata: Any
    skip: bool
    check_media: bool


@dataclass(frozen=True)
class LoadedFolder:
    dataset: Dataset | DatasetDict
    listing: Listing
    report: Report


def load(options: FolderOptions, before: Listing | None, progress: Progress) -> LoadedFolder:
    """Load a folder. `before` is its listing from the last time, against which changes are counted."""
    root, account = options.root, Account(options.skip)
    everything = files_under(root, account)
    described = metadata.read(root, everything, options.metadata, account)
    choice = choose(root, everything, options.patterns, options.column, described, account)
    splits = subfolders.find_splits(choice.names, options.splits, root) if choice.names else {}
    names = subfolders.inside_splits(choice.names, account) if splits else choice.names

    feature, progress.total = FEATURES[choice.kind](), len(names)
    scanner = Scanner(root, feature if options.check_media else None, described, account, progress)
    listing = scanner.listing(names, before)
    if not listing.names:
        raise BadValue(f"No file of {root} could be loaded. {'. '.join(account.notes)}. Check the path and the files.")

    wants_labels = False if described and options.labels is None else options.labels
    labels = subfolders.find_labels(listing.names, wants_labels, bool(splits), account)
    columns = _columns_of(root, listing.names, (options.column or choice.kind, feature), labels, described)
    report = _report(progress, changes(before, listing), account, _failures(root, names, account))
    return LoadedFolder(_dataset_of(columns, listing, splits), listing, report)


def _failures(root: str, names: list[str], account: Account) -> tuple[Failure, ...]:
    """The failed files for the report. Each is numbered by the row that it would have had if no file had failed."""
    wanted = sorted({*names, *account.failures}) if account.failures else []
    failed = ((row, name) for row, name in enumerate(wanted) if name in account.failures)
    return tuple(Failure(row, account.failures[name], path=str(Path(root, name))) for row, name in failed)


def _report(progress: Progress, found: Changes, account: Account, failures: tuple[Failure, ...]) -> Report:
    counts = {"added": found.added, "changed": found.changed, "removed": found.removed}
    news = [f"{count:,} {word}" for word, count in counts.items() if count]
    status: Status = "hit" if not news else "partial" if found.same else "miss"
    reason = ", ".join(news) or "no change"
    return Report(
        progress.name,
        status,
        rows_reused=found.same,
        rows_computed=found.added + found.changed,
        failures=failures,
        seconds=progress.seconds,
        notes=tuple(account.notes),
        action=LOADED,
        reason=f"{reason}; {account.count:,} left out" if account.count else reason,
    )


def _columns_of(
    root: str,
    names: list[str],
    media: tuple[str, hf.Feature],
    labels: list[str | None] | None,
    metadata: Metadata | None,
) -> Columns:
    """Build all columns: the media, `file_name`, the labels and the metadata.

    `media` is the first one's name and feature.
    """
    file_names = pa.array(names, pa.string())
    columns = [
        (media[0], Encoded(_storage(root, file_names), media[1])),
        (FILE_NAME, Encoded(file_names, Value("string"))),
    ]
    if labels is not None:
        columns.append((LABEL, _class_labels(labels)))
    if metadata:
        table = metadata.columns.take(pa.array([metadata.entries[name].row for name in names], pa.int64()))
        features = Features.from_arrow_schema(table.schema) if table.num_columns else {}
        columns += [(name, Encoded(table[name].combine_chunks(), features[name])) for name in table.column_names]
    taken = [name for name, _ in columns]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        fix = "pass another column=" if twice == media[0] else "leave out labels=True"
        raise BadValue(f"Two columns would be named {twice!r}. Rename that of the metadata, or {fix}.")
    return dict(columns)


def _storage(root: str, file_names: pa.Array) -> pa.Array:
    """The media column, with a path in each row.

    It is built in Arrow, since `Audio` would import torch to encode a path.
    """
    inside = file_names if os.sep == "/" else pc.replace_substring(file_names, "/", os.sep)
    paths = pc.binary_join_element_wise(os.path.join(root, ""), inside, "")
    return arrays.struct({"bytes": pa.nulls(len(paths), pa.binary()), "path": paths}, np.zeros(len(paths), bool))


def _class_labels(labels: list[str | None]) -> Encoded:
    classes = sorted(filter(None, set(labels)))
    numbers = pc.index_in(pa.array(labels, pa.string()), pa.array(classes, pa.string()))
    return Encoded(numbers.cast(pa.int64()), ClassLabel(names=classes))


def _dataset_of(columns: Columns, listing: Listing, splits: dict[str, str]) -> Dataset | DatasetDict:
    """The columns as a `Dataset`, or as a `DatasetDict` if `splits` maps any folder to the name of a split."""
    if not splits:
        return _dataset(columns, listing, slice(None), None)
    return DatasetDict(
        {split: _dataset(columns, listing, _rows_in(folder, listing.names), split) for folder, split in splits.items()}
    )


def _rows_in(folder: str, names: list[str]) -> slice:
    """The rows of the files in a top-level folder.

    This relies on sorted names, and on `0` being the character after `/`.
    """
    return slice(bisect_left(names, f"{folder}/"), bisect_left(names, f"{folder}0"))


def _dataset(columns: Columns, listing: Listing, rows: slice, split: str | None) -> Dataset:
    """Some rows as a `Dataset`.

    Its fingerprint covers the files' content, so that caches of `datasets` never go stale.
    """
    features = Features({name: column.feature for name, column in columns.items()})
    values = [column.array[rows] for column in columns.values()]
    held = [features.to_dict(), digests.digest_chunks(values), "".join(listing.digests[rows])]
    named = NamedSplit(split) if split and re.fullmatch(r"\w+(\.\w+)*", split) else None  # It takes no other names.
    table = pa.table(values, schema=features.arrow_schema)
    return Dataset(table, info=DatasetInfo(features=features), split=named, fingerprint=digest_json(held))
