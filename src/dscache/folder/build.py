"""Builds the `Dataset` or `DatasetDict` from the rows of a folder that are kept."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, Value

from dscache.display.report import plural
from dscache.errors import BadValue
from dscache.folder import subfolders
from dscache.folder.columns import Columns, dataset_of, label_column, media_column
from dscache.folder.rows import Rows
from dscache.folder.sheets import FILE_NAME
from dscache.store.folders import Listing
from dscache.tables import arrays, digests
from dscache.tables.encode import Encoded

LABEL = "label"


def build(rows: Rows, listing: Listing) -> Dataset | DatasetDict:
    """The dataset of the kept rows. `listing` has the digest of each of their files."""
    groups = _by_split(rows)
    order = [row for group in groups.values() for row in group]
    columns, contents = _columns(rows, order), _contents(rows, order, listing)
    edges = arrays.running([len(group) for group in groups.values()]).tolist()
    parts = dict(zip(groups, map(slice, edges, edges[1:])))
    if rows.metadata:
        _note_odd_rows(rows, order, columns, parts)
    built = {split: dataset_of(columns, part, "".join(contents[part]), split) for split, part in parts.items()}
    return built[None] if None in built else DatasetDict(built)


def _by_split(rows: Rows) -> dict[str | None, list[int]]:
    """The rows of each split. Without splits, all are under None."""
    groups: dict[str | None, list[int]]
    if rows.metadata and isinstance(rows.options.metadata, Mapping) and rows.options.splits is not False:
        groups = {split: [] for split in rows.options.metadata}
        splits = [rows.metadata.source_of[row].split for row in rows.kept]
    elif rows.splits:
        groups = {split: [] for split in rows.splits.values()}
        splits = [rows.split_of[row] for row in rows.kept]
    else:
        return {None: rows.kept}
    for row, split in zip(rows.kept, splits):
        groups[split].append(row)
    return groups


def _contents(rows: Rows, order: list[int], listing: Listing) -> list[str]:
    """For each row, the digests of its files."""
    if not rows.metadata and not rows.beside and order == rows.kept:
        return listing.digests
    by_name = dict(zip(listing.names, listing.digests))
    return ["".join(map(by_name.__getitem__, rows.files_of(row))) for row in order]


def _columns(rows: Rows, order: list[int]) -> Columns:
    """All columns: the media, `file_name`, the labels, the metadata and the sidecars."""
    options, choice = rows.options, rows.choice
    columns: list[tuple[str, Encoded, str]] = []  # With each, how the user can change its name.
    if (main := choice.listed.main) is not None:
        file_names = pa.array([main[row] for row in order], pa.string())
        media = media_column(options.root, file_names, choice.kind)
        columns.append((options.column or choice.kind, media, "pass another column="))
        columns.append((FILE_NAME, Encoded(file_names, Value("string")), ""))
    wanted = False if rows.metadata and options.labels is None else options.labels
    if labels := subfolders.find_labels([choice.paths[row] for row in order], wanted, rows.splits, rows.account):
        columns.append((LABEL, label_column(labels), "pass labels=False"))
    for name, (array, feature) in choice.listed.columns.items():
        if name == choice.kind and main is not None and not options.column:
            rows.account.remarks.append(
                f"The metadata's column {name!r} is named '{name}_1', as the media has its name."
            )
            name += "_1"
        columns.append((name, Encoded(arrays.take(array, np.array(order)), feature), "rename that of the metadata"))
    for sidecar, files in rows.beside.items():
        names = [files.get(row) for row in order]
        if kind := rows.beside_kinds[sidecar]:
            column = media_column(options.root, pa.array(names, pa.string()), kind)
        else:
            column = Encoded(pa.array([name and rows.texts[name] for name in names], pa.string()), Value("string"))
        columns.append((sidecar.column, column, "name the sidecar otherwise"))
    for name, _, _ in columns:
        if len(fixes := [fix for other, _, fix in columns if other == name]) > 1:
            raise BadValue(f"Two columns would be named {name!r}. To avoid that, {' or '.join(filter(None, fixes))}.")
    return {name: column for name, column, _ in columns}


def _note_odd_rows(rows: Rows, order: list[int], columns: Columns, parts: dict[str | None, slice]) -> None:
    """Add notes on rows of the metadata that name no file, and on those that repeat a row of their split exactly."""
    assert rows.metadata
    where, paths = rows.metadata.where, rows.choice.paths
    if bare := [row for row in order if paths[row].endswith("/")]:
        rows.account.remarks.append(f"{plural(len(bare), 'row')} with no file, such as {where(bare[0])}.")
    repeats: list[int] = []
    for part in parts.values():
        if len({paths[row] for row in order[part]}) < len(order[part]):
            state = digests.seeded("0" * 32, len(order[part]))
            for column in columns.values():
                digests.absorb_array(state, column.array[part])
            firsts = np.unique(np.ascontiguousarray(state.T).view("V16"), return_index=True)[1]
            repeats += np.delete(order[part], firsts).tolist()
    if repeats:
        rows.account.remarks.append(
            f"{plural(len(repeats), 'row')} repeated exactly, and kept: {paths[repeats[0]]} at {where(repeats[0])}"
            + (f" and {len(repeats) - 1:,} more" if len(repeats) > 1 else "")
        )
