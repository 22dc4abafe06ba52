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


def find_splits(paths: list[str], wanted: bool | None, root: str, account: Account) -> dict[str, str]:
    """Map each folder that is a split to the split's name, in the order of the splits. Empty if there are none.

    Under `splits=True`, files that all lie in one folder are mapped instead, by the words in their names.
    """
    if wanted is False:
        return {}
    tree = _tree(folders := {path.rpartition("/")[0] for path in paths})
    found = _split_folders(folders, tree)
    siblings = {other for parent in set(map(posixpath.dirname, found)) for other in tree[parent]}
    beside = list(siblings.difference(_tree(set(found))))
    if wanted and (beside or not found or len(tree[""]) > 1):
        wrapper = posixpath.commonpath(list(folders))
        found = tree[wrapper if _count_splits(tree[wrapper]) else ""]
    elif beside:
        account.remarks.append(f"To load {some(beside)} too, pass splits=True, or splits=False for one dataset.")
    if wanted and len(folders) == 1 and (by_name := _splits_of_files(paths)):
        return _in_order(by_name)
    if not found:
        if wanted:
            raise BadValue(f"splits=True makes a split of each folder in {root}, which has none with such files.")
        _note_mixed_splits(paths, tree, account)
    splits = {folder: split_named_by(folder) or posixpath.basename(folder) for folder in found}
    if len({(posixpath.dirname(folder), split) for folder, split in splits.items()}) < len(splits):
        return {folder: posixpath.basename(folder) for folder in found}  # Such as `dev` and `val`, which stay apart.
    return _in_order(splits)


def _splits_of_files(paths: list[str]) -> dict[str, str]:
    """The split that each file's name stands for. Empty unless each does, and they are not all of one split."""
    splits = {}
    for path in paths:
        if not (split := split_named_by(path)):
            return {}
        splits[path] = split
    return splits if len(set(splits.values())) > 1 else {}


def _note_mixed_splits(paths: list[str], tree: _Tree, account: Account) -> None:
    """Add a note if files that `datasets` would put in different splits become one dataset."""
    if _count_splits(named := _outermost_named(tree)) > 1:
        fix = "pass splits=True" if all("/" not in folder for folder in named) else "load each with pattern="
    elif by_name := _splits_of_files(paths):
        named = list({split: path for path, split in by_name.items()}.values())
        fix = "pass splits=True" if len(set(map(posixpath.dirname, paths))) == 1 else "load each with pattern="
    else:
        return
    account.remarks.append(f"All is one dataset, though {some(named)} are named as splits. To keep them apart, {fix}.")


def _in_order(splits: dict[str, str]) -> dict[str, str]:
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
    """The folders, at any depth, that are named as splits.

    A `test` folder somewhere among the files is no split: there must be two side by side, or all files must lie in one.
    """
    groups = list(_groups(tree, ""))
    found = {folder for group in groups for folder in group}
    is_layout = any(len(group) > 1 for group in groups) or all(enclosing(folder, found) for folder in folders)
    if is_layout:
        return sorted(found)
    named = _outermost_named(tree)  # At different depths, such as `train` and `more/test`.
    return sorted(named) if _count_splits(named) > 1 and all(enclosing(folder, named) for folder in folders) else []


def _outermost_named(tree: _Tree) -> list[str]:
    named = set(filter(split_named_by, tree))
    return [folder for folder in named if not enclosing(posixpath.dirname(folder), named)]


def _groups(tree: _Tree, parent: str) -> Iterator[list[str]]:
    """Folders side by side that are named as splits.

    Others such as `unlabeled` may lie beside two splits. If they are the majority, all are classes, like `test_tube`.
    """
    inner = tree[parent]
    named = list(filter(split_named_by, inner))
    is_wrapper = len(inner) == 1 and _count_splits(tree[inner[0]]) > 1  # Such as `train_and_test`.
    if named and not is_wrapper and (named == inner or (_count_splits(named) > 1 and 2 * len(named) >= len(inner))):
        yield named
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
