"""What a place holds before a save: a dataset that any release or `datasets` saved, unfinished work, or other files."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from posixpath import join

import datasets
import pyarrow as pa

from dscache.errors import StorageError
from dscache.save import records
from dscache.save.known import Known
from dscache.save.places import Place
from dscache.save.records import INFO, PARTIAL, ROOT, SHARD_NOTE, SPLITS, STATE, Content, Json, Saved, Shard
from dscache.save.shards import Tally, stored_piece
from dscache.store.cache import refuse_newer

OUR_SHARD = re.compile(r"data-\d+-[0-9a-f]{16}\.arrow")
ANY_SHARD = re.compile(r"data-\d+-([0-9a-f]{16}|of-\d+)\.arrow")
_OVERSHOOT = 1.125  # The first release could pass `max_shard_size` by one batch, which was an eighth of it.


def is_split_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..", PARTIAL) and not {"/", "\\", "\0"} & set(name)


def splits_in(place: Place) -> list[str]:
    """Those that `load_from_disk` would open."""
    if records.data_files(place.read_json(STATE)) is not None:
        return [ROOT]
    names = (place.read_json(SPLITS) or {}).get("splits")
    return list(filter(is_split_name, names)) if isinstance(names, list) else []


def read_saved(place: Place, split: str) -> Saved | None:
    state = place.read_json(join(split, STATE))
    filenames = records.data_files(state)
    if state is None or filenames is None:
        return None
    refuse_newer(records.format_of(state), place, "choose another path")  # type: ignore[arg-type]
    info = place.read_json(join(split, INFO)) or {}
    if ours := Saved.from_json(state, info):
        return ours
    features = _stock_features(place, split, info, filenames)
    return Saved([Shard(name, features) for name in filenames], state, info)


def _stock_features(place: Place, split: str, info: Json, filenames: list[str]) -> dict[str, str]:
    with suppress(OSError, StopIteration, pa.ArrowException, *records.MALFORMED):
        if info.get("features"):
            return records.feature_texts(datasets.Features.from_dict(info["features"]))
        schema = next(place.record_batches(split, Shard(filenames[0], {}))).schema
        return records.feature_texts(datasets.Features.from_arrow_schema(schema))
    return {}


def is_damaged(place: Place, split: str) -> bool:
    """Whether the folder has the shards of a finished save, and no `state.json` that names them."""
    shards = [Shard(name, {}) for name in place.names(split) if ANY_SHARD.fullmatch(name)]
    if not shards or records.data_files(place.read_json(join(split, STATE))) is not None:
        return False
    is_finished = place.read(join(split, STATE)) is not None or PARTIAL not in place.names(ROOT)
    return is_finished and any(place.has_shard(split, shard) for shard in shards)


def refuse_obstacles(place: Place, splits: list[str]) -> None:
    """Other files stay where they are, so only those that the save would overwrite are in its way."""
    for split in dict.fromkeys([ROOT, *splits]):
        if place.is_file(split):
            raise StorageError(
                f"{join(str(place), split).rstrip('/')} is a file. "
                "Choose a new or empty folder, or one that holds a saved dataset."
            )
    for split in splits:
        state = join(split, STATE)
        is_other = records.data_files(place.read_json(state)) is None and place.read(state) is not None
        if is_other and not is_damaged(place, split):
            raise StorageError(
                f"{place} holds {state!r}, which is not part of a saved dataset, so it is left as it is. "
                "Choose another folder, or move that away."
            )


def unfinished_shards(place: Place, split: str) -> list[Shard]:
    """Those that a save finished before it stopped."""
    folder, shards = join(PARTIAL, split), []
    for name in place.names(folder.rstrip("/")):
        if name.startswith("data-") and name.endswith((SHARD_NOTE, ".json")):
            with suppress(*records.MALFORMED):
                note = place.read_sealed(join(folder, name)) or {}
                shards.append(Shard.from_json(note, note.get("content")))
    return shards


def known_shards(place: Place, split: str, saved: list[Shard], limit: int) -> list[Known]:
    """The shards that this save could keep. A `limit` of 0 takes any size."""
    named = {shard.filename for shard in saved}
    unfinished = [shard for shard in unfinished_shards(place, split) if shard.filename not in named]
    known = []
    for shards, is_unfinished in ((unfinished, True), (saved, False)):
        first_row = 0
        for shard in shards:
            content = shard.content or _read_content(place, split, shard, first_row)
            first_row += content.source_rows if content else 0
            if content and content.spans and _suits(content, limit):
                known.append(Known(replace(shard, content=content, batches=[]), content, is_unfinished))
    return known


def _suits(content: Content, limit: int) -> bool:
    if limit and content.limit is None:
        return content.bytes <= _OVERSHOOT * limit or content.stored_rows == 1
    return limit in (0, content.limit)


def _read_content(place: Place, split: str, shard: Shard, first_row: int) -> Content | None:
    """The first release's digests follow the stamps of files, so the content of its shards is read from them, once."""
    if not shard.checksum or not place.is_sound(split, shard):
        return None
    tally, features = Tally(), shard.loaded_features
    failures = [[row for row, _ in failed] for _, failed in shard.batches]
    for number, batch in enumerate(place.record_batches(split, shard)):
        skipped = [row - first_row for row in failures[number]] if number < len(failures) else []
        piece = stored_piece(batch, features, features, skipped, checked=False)
        if not piece.source_rows or not all(0 <= row < piece.source_rows for row in skipped):
            return None
        tally.add(piece)
        first_row += piece.source_rows
    return tally.content(limit=None)
