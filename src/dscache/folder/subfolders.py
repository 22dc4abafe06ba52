"""Derives splits and class labels from the names of subfolders. A folder is a path from the loaded one, which is ""."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator

from dscache.errors import BadValue
from dscache.folder.account import Account, some

SPLIT_WORDS = {  # Those of `datasets`.
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_Tree = dict[str, list[str]]  # The subfolders of each folder.


def split_named_by(folder: str) -> str | None:
    """The split that a folder's name stands for, if any. As in `datasets`, `train2017` and `seg_test` count too."""
    words = set(re.split(r"[-._ 0-9]+", posixpath.basename(folder).lower()))
    return next((split for split, known in SPLIT_WORDS.items() if words & known), None)


def find_splits(folders: set[str], wanted: bool | None, root: str, account: Account) -> dict[str, str]:
    """Map each folder that is a split to the split's name, in the order of the splits. Empty if there are none.

    `folders` are those that the files lie in.
    """
    tree = _tree(folders)
    found = [] if wanted is False else _split_folders(folders, tree)
    if wanted and not (found and len(tree[""]) == 1):
        wrapper = posixpath.commonpath(list(folders))
        found = tree[wrapper if _count_splits(tree[wrapper]) else ""]
        if not found:
            raise BadValue(f"splits=True makes a split of each folder in {root}, which has none with such files.")
    if wanted is None and not found and (mixed := next((one for one in tree.values() if _count_splits(one) > 1), None)):
        account.remarks.append(f"No splits, as not all of {some(mixed)} are named so. Pass splits=True to have them.")
    splits = {folder: split_named_by(folder) or posixpath.basename(folder) for folder in found}
    if len({(posixpath.dirname(folder), split) for folder, split in splits.items()}) < len(splits):
        return {folder: posixpath.basename(folder) for folder in found}  # Such as `dev` and `val`, which stay apart.
    order = {split: place for place, split in enumerate(SPLIT_WORDS)}
    return dict(sorted(splits.items(), key=lambda pair: order.get(pair[1], len(order))))


def enclosing(folder: str, splits: Collection[str]) -> str | None:
    """The one of the `splits` that a folder is, or lies in."""
    while folder and folder not in splits:
        folder = posixpath.dirname(folder)
    return folder or None


def _tree(folders: set[str]) -> _Tree:
    tree: _Tree = {"": []}
    for folder in folders:
        while folder not in tree:
            tree[folder], folder = [], posixpath.dirname(folder)
    for folder in sorted(tree)[1:]:
        tree[posixpath.dirname(folder)].append(folder)
    return tree


def _count_splits(folders: Collection[str]) -> int:
    return len(set(filter(None, map(split_named_by, folders))))


def _split_folders(folders: set[str], tree: _Tree) -> list[str]:
    """The folders, at any depth, that are named as splits and have only such folders beside them.

    A `test` folder somewhere among the files is no split: there must be two side by side, or all files must lie in one.
    """
    groups = list(_groups(tree, ""))
    found = {folder for group in groups for folder in group}
    is_layout = any(len(group) > 1 for group in groups) or all(enclosing(folder, found) for folder in folders)
    return sorted(found) if is_layout else []


def _groups(tree: _Tree, parent: str) -> Iterator[list[str]]:
    inner = tree[parent]
    is_wrapper = len(inner) == 1 and _count_splits(tree[inner[0]]) > 1  # Such as `train_and_test`.
    if inner and all(map(split_named_by, inner)) and not is_wrapper:
        yield inner
        return
    for folder in inner:
        if is_wrapper or not split_named_by(folder):
            yield from _groups(tree, folder)


def find_labels(
    names: list[str], wanted: bool | None, splits: Collection[str], account: Account
) -> list[str | None] | None:
    """Each file's label: the first folder on its path that is neither a split nor a wrapper around all the classes.

    None if there is to be no label column.
    """
    if wanted is False:
        return None
    folders = [name.rpartition("/")[0] for name in names]
    below = _class_paths(distinct := set(folders), splits or _unused_splits(distinct))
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


def _unused_splits(folders: set[str]) -> set[str]:
    """The folders that are splits although all is loaded as one dataset, and so give no labels.

    A lone `train` among folders such as `bus` is a class, and not a split.
    """
    tree = _tree(folders)
    named = {folder for folder in tree[""] if split_named_by(folder)}
    return set(_split_folders(folders, tree)) or (
        named if named == set(tree[""]) or _count_splits(named) > 1 else set()
    )


def _class_paths(folders: set[str], splits: Collection[str]) -> dict[str, list[str]]:
    """The parts of each folder's path that can name a class: those below its split, or else those above it."""
    inside = {folder: enclosing(folder, splits) or "" for folder in folders}
    paths = {folder: folder.removeprefix(split).strip("/") for folder, split in inside.items()}
    if is_above := not any(paths.values()):
        paths = {folder: posixpath.dirname(split) for folder, split in inside.items()}
    wrapper = posixpath.commonpath(list(paths.values()))
    if is_above or wrapper not in paths.values():
        paths = {folder: path.removeprefix(wrapper).strip("/") for folder, path in paths.items()}
    return {folder: path.split("/") if path else [] for folder, path in paths.items()}
