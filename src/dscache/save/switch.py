"""The last stage of a save: replaces the old dataset with the new one, so that no mix of the two can ever be loaded."""

from __future__ import annotations

import re
import time
from dataclasses import asdict
from posixpath import join

from dscache.errors import StorageError
from dscache.fs.files import TEMPORARY
from dscache.save.existing import ANY_SHARD, OUR_SHARD, is_damaged, is_split_name, splits_in
from dscache.save.format import INFO, PARTIAL, ROOT, SPLITS, STATE, SWITCH, Json, SavedSplit, Shard, Switch, data_files
from dscache.save.target import Target

_STOCK_CACHE = re.compile(r"cache-[0-9a-f]{16}[\w-]*\.arrow")  # What `datasets` cached beside the old dataset.
_NOTED_SWITCH = join(PARTIAL, SWITCH)
_WAITS = (0.1, 0.2, 0.4, 0.8, 1.6)  # Seconds, for a target that shows a new shard only after a moment.


def changed_splits(target: Target, splits: dict[str, SavedSplit]) -> list[str]:
    """The names of the splits that the save adds, removes or gives other shards."""
    old = splits_in(target)
    same = [name for name in old if name in splits and _files_of(target, name) == splits[name].filenames]
    return [name for name in dict.fromkeys([*old, *splits]) if name not in same]


def publish(target: Target, splits: dict[str, SavedSplit]) -> None:
    """Make these splits, whose shards are all written, the dataset at the target, and remove the old one.

    With no splits, this only removes the old Arrow dataset and what the save has noted.
    """
    files = {name: {STATE: saved.state_json(), INFO: saved.info} for name, saved in splits.items()}
    is_same = splits_in(target) == list(splits) and all(_read_files(target, name) == files[name] for name in splits)
    if is_same and not target.has_unfinished_save():
        return
    refuse_missing_shards(target, _shards_of(splits))
    switch = Switch(files, _replaced(target, splits))
    needs_several_steps = _steps_to_switch(target, splits) > 1
    target.write_sealed(_NOTED_SWITCH, asdict(switch))
    if needs_several_steps:
        if target.change_atomically(lambda copy: _carry_out_in_copy(copy, splits, switch)):
            return
        target.remove(SPLITS)  # A mix of two datasets must not load.
    _carry_out(target, switch)
    target.look_again()
    if splits_in(target) != list(splits):
        raise StorageError(f"The old dataset in {target} cannot be removed. Allow that, or choose another path.")


def finish_stopped_switch(target: Target) -> None:
    """Finish the switch of an earlier save that was stopped at a moment when neither dataset would load."""
    switch = Switch.from_json(target.read_sealed(_NOTED_SWITCH))
    if switch.splits and not splits_in(target) and all(name == ROOT or is_split_name(name) for name in switch.splits):
        _carry_out(target, switch)


def _files_of(target: Target, split: str) -> list[str] | None:
    return data_files(target.read_json(join(split, STATE)))


def _read_files(target: Target, split: str) -> dict[str, Json | None]:
    return {name: target.read_json(join(split, name)) for name in (STATE, INFO)}


def _shards_of(splits: dict[str, SavedSplit]) -> list[tuple[str, Shard]]:
    return [(split, shard) for split, saved in splits.items() for shard in saved.shards]


def _missing_shard(target: Target, shards: list[tuple[str, Shard]]) -> str | None:
    target.look_again()
    return next((join(folder, it.filename) for folder, it in shards if not target.has_shard(folder, it)), None)


def refuse_missing_shards(target: Target, shards: list[tuple[str, Shard]]) -> None:
    """Raise if one of the new shards, each given with its folder, is missing even after a short wait."""
    waits = iter(_WAITS)
    while missing := _missing_shard(target, shards):
        if (seconds := next(waits, None)) is None:
            raise StorageError(
                f"{join(str(target), missing)} is missing or cut short, so the folder is left as it is. "
                "Let any other save to it finish, then save again, without append=True."
            )
        time.sleep(seconds)


def _replaced(target: Target, splits: dict[str, SavedSplit]) -> dict[str, list[str]]:
    """The shards of each old split that this save changes or removes."""
    replaced = dict(Switch.from_json(target.read_sealed(_NOTED_SWITCH)).replaced)  # From a save that stopped early.
    for name in changed_splits(target, splits):
        if (files := _files_of(target, name)) is not None or is_damaged(target, name):
            replaced[name] = [*replaced.get(name, []), *(files or [])]
    return {name: files for name, files in replaced.items() if name == ROOT or is_split_name(name)}


def _steps_to_switch(target: Target, splits: dict[str, SavedSplit]) -> int:
    """How many writes the switch takes that each change what `load_from_disk` gives.

    Only a `DatasetDict` needs several.
    """
    old = splits_in(target)
    if ROOT in old or ROOT in splits:
        return 1
    rewritten = [name for name in changed_splits(target, splits) if name in old and name in splits]
    return len(rewritten) if old == list(splits) else len(rewritten) + 1


def _carry_out_in_copy(copy: Target, splits: dict[str, SavedSplit], switch: Switch) -> bool:
    """Carry out the switch in a copy of the folder.

    Returns False if the copy lacks a shard, as after a lagging listing.
    """
    _carry_out(copy, switch)
    return not _missing_shard(copy, _shards_of(splits))


def _carry_out(target: Target, switch: Switch) -> None:
    """Install the new splits, then remove the old files and the notes of the save.

    `load_from_disk` prefers a `state.json` to a `dataset_dict.json`. So writing or removing the top `state.json` is
    what switches between a `Dataset` and a `DatasetDict`.
    """
    for split, files in switch.splits.items():
        _install(target, split, files[STATE], files[INFO])
    if switch.splits and ROOT not in switch.splits:
        if target.read_json(SPLITS) != {"splits": list(switch.splits)}:
            target.write_json(SPLITS, {"splits": list(switch.splits)})
    elif target.read(SPLITS) is not None:
        target.remove(SPLITS)
    unfinished = [name for name in target.names(PARTIAL) if not target.is_file(join(PARTIAL, name))]
    for split in dict.fromkeys([ROOT, *switch.splits, *switch.replaced, *unfinished]):
        _tidy(target, split, switch)
    for folder in [*(join(PARTIAL, name) for name in unfinished), PARTIAL]:
        for file in {join(folder, name) for name in target.names(folder)} - {_NOTED_SWITCH}:
            if target.is_file(file):
                target.remove(file)
        if folder == PARTIAL:
            target.remove(_NOTED_SWITCH)
        target.remove_if_empty(folder)


def _install(target: Target, split: str, state: Json, info: Json) -> None:
    """Put one split's shards and JSON files in place, in an order in which the split loads after every step."""
    for filename in data_files(state) or []:
        target.install(split, filename)
    old = _read_files(target, split)
    suits_both = not old[STATE] or (old[INFO] or {}).get("features") == info["features"]
    meanwhile = info if suits_both else {}  # An empty info suits old and new shards, which have their own schemas.
    for name, content in ((INFO, meanwhile), (STATE, state), (INFO, info)):
        if target.read_json(join(split, name)) != content:
            target.write_json(join(split, name), content)


def _tidy(target: Target, split: str, switch: Switch) -> None:
    """Remove the files of old and unfinished datasets from a split's folder, and nothing else.

    The needed shards are taken from `switch`, since the target may not show its new `state.json` yet.
    """
    is_new, old = split in switch.splits, switch.replaced.get(split)
    if old is not None and not is_new:
        target.remove(join(split, STATE))
        target.remove(join(split, INFO))
    needed = set((data_files(switch.splits[split][STATE]) if is_new else _files_of(target, split)) or [])
    for name in dict.fromkeys([*target.names(split), *filter(ANY_SHARD.fullmatch, old or [])]):
        is_ours = OUR_SHARD.fullmatch(name) or name.endswith(TEMPORARY)
        is_old = old is not None and (name in old or ANY_SHARD.fullmatch(name) or _STOCK_CACHE.fullmatch(name))
        if name not in needed and (is_ours or is_old):
            target.remove(join(split, name))
    if split != ROOT and not is_new:
        target.remove_if_empty(split)
