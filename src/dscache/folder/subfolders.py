"""Derives splits and class labels from the names of subfolders."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from dscache.errors import BadValue
from dscache.folder.account import NO_SPLIT, Account, some

SPLIT_WORDS = {  # Those of `datasets`.
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}


def split_named_by(folder: str) -> str | None:
    """The split that a folder's name stands for, if any. As in `datasets`, `train2017` and `seg_test` count too."""
    words = set(re.split(r"[-._ 0-9]+", folder.lower()))
    return next((split for split, known in SPLIT_WORDS.items() if words & known), None)


def top_folders(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def find_splits(names: list[str], wanted: bool | None, root: str) -> dict[str, str]:
    """Map each top-level folder to the name of its split. Empty if the dataset has no splits."""
    folders = sorted(top_folders(names))
    if wanted and not folders:
        raise BadValue(f"splits=True makes a split of each folder in {root}, which has none with such files.")
    if wanted is None:
        is_one_among_files = len(folders) == 1 and not all("/" in name for name in names)
        wanted = all(map(split_named_by, folders)) and not is_one_among_files
    if not wanted:
        return {}
    splits = {folder: split_named_by(folder) or folder for folder in folders}
    if len(set(splits.values())) < len(splits):  # Such as `dev` and `val`, which must stay apart.
        return {folder: folder for folder in folders}
    order = [*SPLIT_WORDS, *folders]
    return dict(sorted(splits.items(), key=lambda pair: order.index(pair[1])))


def inside_splits(names: list[str], account: Account) -> list[str]:
    """The files that lie in a subfolder. Those at the top are recorded as left out."""
    account.leave_out(NO_SPLIT, (name for name in names if "/" not in name))
    return [name for name in names if "/" in name]


def find_labels(names: list[str], wanted: bool | None, has_splits: bool, account: Account) -> list[str | None] | None:
    """Each file's label, which is the first folder on its path that is not a split.

    None if there is to be no label column.
    """
    if wanted is False:
        return None
    folders = [name.rpartition("/")[0] for name in names]
    tops = {folder.partition("/")[0] for folder in set(folders)} - {""}
    splits = tops if has_splits else _unused_splits(tops)
    below = {folder: _below(folder, splits) for folder in set(folders)}
    if wanted and not any(below.values()):
        raise BadValue("labels=True takes each file's label from its subfolder, and no file lies in one. Leave it out.")
    if wanted is None and {len(parts) for parts in below.values()} != {1}:
        if any(len(parts) == 1 for parts in below.values()):
            account.remarks.append("No labels, as not all files lie one folder down. Pass labels=True to have them.")
        return None
    labels = [below[folder][0] if below[folder] else None for folder in folders]
    if None in labels:
        bare = [name for name, label in zip(names, labels) if label is None]
        account.remarks.append(f"The label is None for files outside a subfolder: {some(bare)}")
    return labels


def _unused_splits(tops: Collection[str]) -> set[str]:
    """The top-level folders that are splits although all is loaded as one dataset, and so give no labels.

    A lone `train` among folders such as `bus` is a class, and not a split.
    """
    named = {folder for folder in tops if split_named_by(folder)}
    return named if len(named) == len(tops) or len(set(map(split_named_by, named))) > 1 else set()


def _below(folder: str, splits: Collection[str]) -> list[str]:
    parts = folder.split("/") if folder else []
    return parts[1:] if parts and parts[0] in splits else parts
