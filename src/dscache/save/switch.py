"""Putting the new dataset in the place of the old one, so that what loads is always one of the two, and whole."""

from __future__ import annotations

import re
import time
from dataclasses import asdict
from posixpath import join

from dscache.errors import StorageError
from dscache.fs.files import TEMPORARY
from dscache.save.existing import ANY_SHARD, OUR_SHARD, is_damaged, is_split_name, splits_in
from dscache.save.places import Place
from dscache.save.records import INFO, PARTIAL, ROOT, SPLITS, STATE, SWITCH, Json, Saved, Switch, data_files

_STOCK_CACHE = re.compile(r"cache-[0-9a-f]{16}[\w-]*\.arrow")  # Results of `datasets` for the rows that were here.
_NOTED_SWITCH = join(PARTIAL, SWITCH)
_WAITS = (0.1, 0.2, 0.4, 0.8, 1.6)  # Seconds, for a place that shows a new shard only after a moment.


def changed_splits(place: Place, splits: dict[str, Saved]) -> list[str]:
    """Those that get other rows, come or go."""
    old = splits_in(place)
    same = [name for name in old if name in splits and _files_of(place, name) == splits[name].filenames]
    return [name for name in dict.fromkeys([*old, *splits]) if name not in same]


def publish(place: Place, splits: dict[str, Saved]) -> None:
    files = {name: {STATE: saved.state_json(), INFO: saved.info} for name, saved in splits.items()}
    is_same = splits_in(place) == list(splits) and all(_read_files(place, name) == files[name] for name in splits)
    if is_same and PARTIAL not in place.names(ROOT):
        return
    _refuse_missing_shards(place, splits)
    switch = Switch(files, _replaced(place, splits))
    needs_several_steps = _steps_to_switch(place, splits) > 1
    place.write_sealed(_NOTED_SWITCH, asdict(switch))
    if needs_several_steps:
        if place.in_one_step(lambda copy: _carry_out_in_copy(copy, splits, switch)):
            return
        place.remove(SPLITS)  # A mix of two datasets must not load.
    _carry_out(place, switch)
    place.look_again()
    if splits_in(place) != list(splits):
        raise StorageError(f"The old dataset in {place} cannot be removed. Allow that, or choose another path.")


def finish_stopped_switch(place: Place) -> None:
    """If a save stopped while neither dataset would load, all of the new one is there."""
    switch = Switch.from_json(place.read_sealed(_NOTED_SWITCH))
    if switch.splits and not splits_in(place) and all(name == ROOT or is_split_name(name) for name in switch.splits):
        _carry_out(place, switch)


def _files_of(place: Place, split: str) -> list[str] | None:
    return data_files(place.read_json(join(split, STATE)))


def _read_files(place: Place, split: str) -> dict[str, Json | None]:
    return {name: place.read_json(join(split, name)) for name in (STATE, INFO)}


def _missing_shard(place: Place, splits: dict[str, Saved]) -> str | None:
    place.look_again()
    shards = ((split, shard) for split, saved in splits.items() for shard in saved.shards)
    return next((join(split, shard.filename) for split, shard in shards if not place.has_shard(split, shard)), None)


def _refuse_missing_shards(place: Place, splits: dict[str, Saved]) -> None:
    """A remote has no lock, so another save may have tidied them away."""
    waits = iter(_WAITS)
    while missing := _missing_shard(place, splits):
        if (seconds := next(waits, None)) is None:
            raise StorageError(
                f"{join(str(place), missing)} is missing or cut short, so the folder is left as it is. "
                "Let any other save to it finish, then save again, without append=True."
            )
        time.sleep(seconds)


def _replaced(place: Place, splits: dict[str, Saved]) -> dict[str, list[str]]:
    replaced = dict(Switch.from_json(place.read_sealed(_NOTED_SWITCH)).replaced)  # That save may not have tidied up.
    for name in changed_splits(place, splits):
        if (files := _files_of(place, name)) is not None or is_damaged(place, name):
            replaced[name] = [*replaced.get(name, []), *(files or [])]
    return {name: files for name, files in replaced.items() if name == ROOT or is_split_name(name)}


def _steps_to_switch(place: Place, splits: dict[str, Saved]) -> int:
    """How many files must change that each alter what loads. Only two sets of splits can need more than one."""
    old = splits_in(place)
    if ROOT in old or ROOT in splits:
        return 1
    rewritten = [name for name in changed_splits(place, splits) if name in old and name in splits]
    return len(rewritten) if old == list(splits) else len(rewritten) + 1


def _carry_out_in_copy(copy: Place, splits: dict[str, Saved], switch: Switch) -> bool:
    """False if the copy lacks a shard, as it does if it was made from a listing that lags."""
    _carry_out(copy, switch)
    return not _missing_shard(copy, splits)


def _carry_out(place: Place, switch: Switch) -> None:
    """`load_from_disk` prefers a `state.json` to a `dataset_dict.json`, so that file switches between the kinds."""
    for split, files in switch.splits.items():
        _install(place, split, files[STATE], files[INFO])
    if ROOT not in switch.splits and place.read_json(SPLITS) != {"splits": list(switch.splits)}:
        place.write_json(SPLITS, {"splits": list(switch.splits)})
    if ROOT in switch.splits and place.read(SPLITS) is not None:
        place.remove(SPLITS)
    unfinished = [name for name in place.names(PARTIAL) if not place.is_file(join(PARTIAL, name))]
    for split in dict.fromkeys([ROOT, *switch.splits, *switch.replaced, *unfinished]):
        _tidy(place, split, switch)
    for folder in [*(join(PARTIAL, name) for name in unfinished), PARTIAL]:
        for file in {join(folder, name) for name in place.names(folder)} - {_NOTED_SWITCH}:
            if place.is_file(file):
                place.remove(file)
        if folder == PARTIAL:
            place.remove(_NOTED_SWITCH)
        place.remove_if_empty(folder)


def _install(place: Place, split: str, state: Json, info: Json) -> None:
    for filename in data_files(state) or []:
        place.install(split, filename)
    old = _read_files(place, split)
    suits_both = not old[STATE] or (old[INFO] or {}).get("features") == info["features"]
    meanwhile = info if suits_both else {}  # With no features, it lets the shards of either side tell theirs.
    for name, content in ((INFO, meanwhile), (STATE, state), (INFO, info)):
        if place.read_json(join(split, name)) != content:
            place.write_json(join(split, name), content)


def _tidy(place: Place, split: str, switch: Switch) -> None:
    """Remove what is left of old and unfinished datasets, and nothing else.

    The switch itself says which shards are needed, since the place may not show its new `state.json` yet.
    """
    is_new, old = split in switch.splits, switch.replaced.get(split)
    if old is not None and not is_new:
        place.remove(join(split, STATE))
        place.remove(join(split, INFO))
    needed = set((data_files(switch.splits[split][STATE]) if is_new else _files_of(place, split)) or [])
    for name in dict.fromkeys([*place.names(split), *filter(ANY_SHARD.fullmatch, old or [])]):
        is_ours = OUR_SHARD.fullmatch(name) or name.endswith(TEMPORARY)
        is_old = old is not None and (name in old or ANY_SHARD.fullmatch(name) or _STOCK_CACHE.fullmatch(name))
        if name not in needed and (is_ours or is_old):
            place.remove(join(split, name))
    if split != ROOT and not is_new:
        place.remove_if_empty(split)
