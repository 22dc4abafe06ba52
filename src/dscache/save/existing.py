"""Inspects what a target holds before a save, and checks that the save or an append fits it.

It may hold a dataset that dscache or `datasets` saved, the shards of an unfinished save, and unrelated files.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from posixpath import join

import datasets
import pyarrow as pa
from datasets import Value

from dscache import format1
from dscache.errors import BadValue, StorageError
from dscache.save import format
from dscache.save.format import (
    INFO,
    PARTIAL,
    ROOT,
    SAVE_FORMAT,
    SHARD_NOTE,
    SPLITS,
    STATE,
    Features,
    Json,
    SavedSplit,
    Shard,
    ShardContent,
    ShardNames,
)
from dscache.save.reuse import Candidate
from dscache.save.shards import ContentBuilder, from_stored_batch, record_batches
from dscache.save.target import Target
from dscache.tables import hf, media, widen

OUR_SHARD = re.compile(r"data-\d+-[0-9a-f]{16}\.arrow")
ANY_SHARD = re.compile(r"data-\d+-([0-9a-f]{16}|of-\d+)\.arrow")


def is_split_name(name: object) -> bool:
    """Whether a value can be the name of a split's subfolder."""
    return isinstance(name, str) and name not in ("", ".", "..", PARTIAL) and not {"/", "\\", "\0"} & set(name)


def splits_in(target: Target) -> list[str]:
    """The names of the splits that `load_from_disk` would open at the target."""
    if format.data_files(target.read_json(STATE)) is not None:
        return [ROOT]
    names = (target.read_json(SPLITS) or {}).get("splits")
    return list(filter(is_split_name, names)) if isinstance(names, list) else []


def read_saved(target: Target, split: str) -> SavedSplit | None:
    """The split that the target holds under this name, whoever saved it, or None if there is none."""
    state = target.read_json(join(split, STATE))
    filenames = format.data_files(state)
    if state is None or filenames is None:
        return None
    refuse_newer_format(target, format.format_of(state))
    info = target.read_json(join(split, INFO)) or {}
    if ours := SavedSplit.from_json(state, info):
        return ours
    features = _stock_features(target, split, info, filenames)
    return SavedSplit([Shard(name, features) for name in filenames], state, info)


def refuse_newer_format(target: Target, found: object) -> None:
    if isinstance(found, int) and found > SAVE_FORMAT:
        raise StorageError(
            f"{target} has format {found}, and this dscache knows formats up to {SAVE_FORMAT}. "
            "Upgrade dscache, or choose another path."
        )


def _stock_features(target: Target, split: str, info: Json, filenames: list[str]) -> dict[str, str]:
    """The features of a split that `datasets` saved, from its info or else from its first shard."""
    with suppress(OSError, StopIteration, pa.ArrowException, *format.MALFORMED):
        if info.get("features"):
            return format.feature_texts(datasets.Features.from_dict(info["features"]))
        schema = next(record_batches(target, split, Shard(filenames[0], {}))).schema
        return format.feature_texts(datasets.Features.from_arrow_schema(schema))
    return {}


def is_damaged(target: Target, split: str) -> bool:
    """Whether a split's folder has the shards of a finished save, but no readable `state.json` that names them."""
    shards = [Shard(name, {}) for name in target.names(split) if ANY_SHARD.fullmatch(name)]
    if not shards or format.data_files(target.read_json(join(split, STATE))) is not None:
        return False
    is_finished = target.read(join(split, STATE)) is not None or not target.has_unfinished_save()
    return is_finished and any(target.has_shard(split, shard) for shard in shards)


def refuse_files_in_place_of(target: Target, folders: list[str]) -> None:
    """Raise if the target, or one of these folders in it, is a file."""
    for folder in dict.fromkeys([ROOT, *folders]):
        if target.is_file(folder):
            raise StorageError(
                f"{join(str(target), folder).rstrip('/')} is a file. "
                "Choose a new or empty folder, or one that holds a saved dataset."
            )


def refuse_obstacles(target: Target, splits: list[str]) -> None:
    """Raise if the save would overwrite a file that is no part of a saved dataset."""
    refuse_files_in_place_of(target, splits)
    for split in splits:
        state = join(split, STATE)
        is_other = format.data_files(target.read_json(state)) is None and target.read(state) is not None
        if is_other and not is_damaged(target, split):
            raise StorageError(
                f"{target} holds {state!r}, which is not part of a saved dataset, so it is left as it is. "
                "Choose another folder, or move that away."
            )


def unfinished_shards(target: Target, names: ShardNames) -> list[Shard]:
    """The shards of a split that an earlier save wrote before it was stopped."""
    folder, shards = join(PARTIAL, names.folder), []
    for name in target.names(folder.rstrip("/")):
        if name.endswith((SHARD_NOTE, format1.SHARD_NOTE)) and names.includes(name.rpartition(".")[0]):
            with suppress(*format.MALFORMED):
                note = target.read_sealed(join(folder, name)) or {}
                shards.append(Shard.from_json(note, note.get("content")))
    return shards


def reusable_shards(target: Target, names: ShardNames, saved: list[Shard], limit: int) -> list[Candidate]:
    """The shards that this save could reuse: those of an unfinished save, and those of `saved`.

    They must have been cut for the same `limit` in bytes. A `limit` of 0 accepts any size.
    """
    named = {shard.filename for shard in saved}
    unfinished = [shard for shard in unfinished_shards(target, names) if shard.filename not in named]
    candidates = []
    for shards, is_unfinished in ((unfinished, True), (saved, False)):
        first_row = 0
        for shard in shards:
            content = shard.content or _read_content(target, names.folder, shard, first_row)
            first_row += content.source_rows if content else 0
            if content and content.spans and _has_right_size(content, limit):
                candidates.append(Candidate(replace(shard, content=content, batches=[]), content, is_unfinished))
    return candidates


def _has_right_size(content: ShardContent, limit: int) -> bool:
    if limit and content.limit is None:
        return format1.shard_fits(content.bytes, content.stored_rows, limit)
    return limit in (0, content.limit)


def _read_content(target: Target, split: str, shard: Shard, first_row: int) -> ShardContent | None:
    """Work out the content of an old shard that has no record of it, by reading the shard. None if it is unsound."""
    if not shard.checksum or not target.is_sound(split, shard):
        return None
    builder, features = ContentBuilder(), shard.loaded_features
    for number, batch in enumerate(record_batches(target, split, shard)):
        skipped = [row - first_row for row in format1.skipped_rows(shard.batches, number)]
        embedded = from_stored_batch(batch, features, features, skipped, checked=False)
        if not embedded.source_rows or not all(0 <= row < embedded.source_rows for row in skipped):
            return None
        builder.add(embedded)
        first_row += embedded.source_rows
    return builder.content(limit=None)


def refuse_to_append_to(target: Target, splits: list[str]) -> None:
    """Raise if the saved dataset is damaged, or is a `DatasetDict` where the new rows are not, or the reverse."""
    old = splits_in(target)
    if old and (ROOT in old) != (ROOT in splits):
        held, given = ("a Dataset", "a DatasetDict") if ROOT in old else ("a DatasetDict", "a Dataset")
        raise BadValue(f"{target} holds {held}, so {given} cannot be appended to it.")
    damaged = [join(split, STATE) for split in [ROOT, *old, *splits] if is_damaged(target, split)]
    if not old and target.read(SPLITS) is not None:
        damaged.append(SPLITS)
    if damaged:
        raise StorageError(
            f"Cannot append to {target}: its {damaged[0]} is damaged, so it is unclear which rows it holds. "
            "Restore that file, or save all the rows again without append=True."
        )


def declared_features(features: Features) -> Features:
    """The features that cannot be inferred from values, such as `Image` and `ClassLabel`.

    Appended rows take them over.
    """
    return {name: feature for name, feature in features.items() if media.holds(feature, _says_more)}


def _says_more(feature: hf.Feature) -> bool:
    return not isinstance(feature, Value)


def appended_features(old: Features, new: Features) -> Features:
    """The features that a saved dataset has once new rows are appended. Raises if the rows do not fit it."""
    if not old or not new:
        return old or new
    try:
        if old.keys() != new.keys():
            raise widen.Misfit(f"it has the columns {list(old)}, and the new rows have {list(new)}")
        both = {name: widen.widen(old[name], new[name], use_json=media.holds(old[name], widen.is_json)) for name in old}
        if lost := [name for name in declared_features(old) if both[name] != old[name]]:
            raise widen.Misfit(f"its column {lost[0]!r} is {old[lost[0]]}, and that of the new rows {new[lost[0]]}")
    except widen.Misfit as error:
        raise BadValue(f"Cannot append to the saved dataset: {error}. Give rows with the same features.") from None
    return both
