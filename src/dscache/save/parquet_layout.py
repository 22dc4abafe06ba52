"""A dataset in the Hub's layout: Parquet shards in `data/`, and a `README.md` that lists each split's shards in order.

Writing that card switches all splits at once. And since a shard's name holds its checksum, a changed dataset has
another card, which keeps `load_dataset` from serving the old rows out of its own cache.

What dscache knows about the shards is in a hidden file, the *record*. It is written before the card, with both the new
dataset and the old one, so it has whichever the card names.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from posixpath import join

from dscache.errors import BadValue, StorageError
from dscache.fs.files import TEMPORARY
from dscache.save import existing, switch
from dscache.save.card import Card, features_entry
from dscache.save.format import MALFORMED, PARQUET, ROOT, SAVE_FORMAT, Features, Json, SavedSplit, Shard, ShardNames
from dscache.save.layout import SaveLayout
from dscache.save.source_rows import SplitSource

CARD, RECORD, DATA = "README.md", ".dscache-shards.json", "data"
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*")  # The rule of `datasets`, which also keeps the name "all" for itself.
_OUR_SHARD = re.compile(rf"{_SPLIT_NAME.pattern}-\d{{5,}}-[0-9a-f]{{16}}\.parquet")
Splits = dict[str, SavedSplit]


class ParquetLayout(SaveLayout):
    format = PARQUET

    def prepare(self, sources: list[SplitSource], *, append: bool) -> list[str]:
        existing.refuse_files_in_place_of(self.target, [DATA])
        card, saved = self._card(), self._saved()
        if card.other_default:
            raise StorageError(
                f"{self.target}/{CARD} has `load_dataset` open the config {card.other_default!r}, and not what is "
                "saved here. Remove its `default: true`, or choose another folder."
            )
        if append and (card.data_files not in (None, _data_files(saved)) or (not saved and self.is_damaged(ROOT))):
            raise StorageError(
                f"Cannot append to {self.target}: its {CARD} or {RECORD} is not as dscache left it, so it is unclear "
                "which rows it holds. Restore that file, or save all the rows again without append=True."
            )
        names = [source.split or _name_of_only_split(source, list(saved) if append else []) for source in sources]
        for name in names:
            if not _is_split_name(name):
                raise BadValue(
                    f"`load_dataset` cannot open a split named {name!r}. Rename it, with letters, digits and "
                    "underscores only, and not to 'all'."
                )
        _shared_features({name: it.features for name, it in zip(names, sources) if it.features and it.length != 0})
        return names

    def shard_names(self, split: str) -> ShardNames:
        return ShardNames(DATA, split, PARQUET)

    def saved(self, splits: list[str]) -> dict[str, SavedSplit | None]:
        saved = self._saved()
        return {name: saved.get(name) for name in [*saved, *splits]}

    def is_damaged(self, split: str) -> bool:
        is_named = any(_OUR_SHARD.finditer(str(self._card().data_files)))
        return not self._saved() and (is_named or self.target.read(RECORD) is not None)

    def is_changed(self, splits: Splits) -> bool:
        return bool(self._card().data_files != _data_files(splits))

    def publish(self, splits: Splits, note: Callable[[str], object]) -> None:
        target, listed = self.target, _listed(splits)
        features = _shared_features({name: saved.shards[0].loaded_features for name, saved in listed.items()})
        for name in (name for name, saved in splits.items() if not saved.rows):
            outcome = "so it opens this one only with streaming=True" if name in listed else f"so {CARD} leaves it out"
            note(f"The split {name!r} has no rows. `load_dataset` fails on such a split, {outcome}.")
        card = self._card().with_dataset(_data_files(splits), {**features_entry(features), **_sizes(listed)})
        is_same = target.read(CARD) == card and target.read_json(RECORD) == _record(splits)
        if is_same and not target.has_unfinished_save():
            return
        shards = [(DATA, shard) for saved in splits.values() for shard in saved.shards]
        switch.refuse_missing_shards(target, shards)
        old = self._saved()
        for _, shard in shards:
            target.install(DATA, shard.filename)
        target.write_json(RECORD, _record(splits, old) if old else _record(splits))
        target.write(CARD, card)
        self._remove_shards(old, but=splits, card=card)
        if old:
            target.write_json(RECORD, _record(splits))

    def is_present(self) -> bool:
        names = self.target.names(DATA) if DATA in self.target.names(ROOT) else ()
        return any(map(_OUR_SHARD.fullmatch, names)) or self.target.read(RECORD) is not None

    def remove(self) -> None:
        if not self.is_present():
            return
        target, old, card = self.target, self._saved(), self.target.read(CARD) or b""
        with suppress(ValueError):
            if _OUR_SHARD.search(str((parsed := Card.parse(card)).data_files)):
                card = parsed.without_dataset()
                target.write(CARD, card) if card.strip() else target.remove(CARD)
        self._remove_shards(old, but={}, card=card)
        target.remove_if_empty(DATA)
        target.remove(RECORD)

    def _card(self) -> Card:
        content = self.target.read(CARD) or b""
        try:
            return Card.parse(content)
        except ValueError as error:
            raise StorageError(
                f"`load_dataset` could not read {self.target}/{CARD}: {error}. Mend it, or move it away."
            ) from None

    def _saved(self) -> Splits:
        """The splits in the record that the card names. If the user has replaced the card, those that it last named."""
        record = self.target.read_json(RECORD) or {}
        existing.refuse_newer_format(self.target, record.get("format"))
        try:
            found = [dict(map(_parse_split, splits.items())) for splits in record["datasets"]]
            data_files = Card.parse(self.target.read(CARD) or b"").data_files
            return next((splits for splits in found if _data_files(splits) == data_files), found[-1])
        except MALFORMED:
            return {}

    def _remove_shards(self, old: Splits, but: Splits, card: bytes) -> None:
        """Remove the shards of old and unfinished saves, except those that the user has given to another config."""
        needed = {name for saved in but.values() for name in saved.filenames}
        for name in {*self.target.names(DATA), *(name for saved in old.values() for name in saved.filenames)} - needed:
            if name.endswith(TEMPORARY) or (_OUR_SHARD.fullmatch(name) and name.encode() not in card):
                self.target.remove(join(DATA, name))


def _is_split_name(name: str) -> bool:
    return bool(_SPLIT_NAME.fullmatch(name)) and name.lower() != "all"


def _name_of_only_split(source: SplitSource, appended_to: list[str]) -> str:
    """The split of a source that has none: the one that it is appended to, or as `push_to_hub` would name it."""
    if len(appended_to) > 1:
        raise BadValue(f"The saved dataset has the splits {appended_to}. To append to one, give a DatasetDict.")
    own = source.own_split or ""
    return appended_to[0] if appended_to else own if _is_split_name(own) else "train"


def _shared_features(features: dict[str, Features]) -> Features:
    """The features that all splits have. Raises if they differ, since `load_dataset` would cast them to the first's."""
    first, shared = next(iter(features.items()), ("", {}))
    for name, own in features.items():
        if differing := [column for column in {**shared, **own} if shared.get(column) != own.get(column)]:
            column = differing[0]
            raise BadValue(
                f"`load_dataset` gives all splits the same features, but the column {column!r} is "
                f"{shared.get(column, 'missing')} in {first!r} and {own.get(column, 'missing')} in {name!r}. "
                "Give them the same columns and pass features=, or save each split to a folder of its own."
            )
    return shared


def _listed(splits: Splits) -> Splits:
    """The splits that go into the card. An empty one would keep `load_dataset` from opening the others."""
    return {name: saved for name, saved in splits.items() if saved.rows} or splits


def _data_files(splits: Splits) -> list[Json]:
    return [
        {"split": name, "path": [join(DATA, filename) for filename in saved.filenames]}
        for name, saved in _listed(splits).items()
    ]


def _sizes(splits: Splits) -> Json:
    """The counts of rows and bytes, as `dataset_info` has them."""
    entries: list[Json] = [
        {"name": name, "num_bytes": sum(map(_bytes_of, saved.shards)), "num_examples": saved.rows}
        for name, saved in splits.items()
    ]
    download = sum(shard.size for saved in splits.values() for shard in saved.shards)
    return {"splits": entries, "download_size": download, "dataset_size": sum(it["num_bytes"] for it in entries)}


def _bytes_of(shard: Shard) -> int:
    return shard.content.bytes if shard.content else 0


def _record(*datasets: Splits) -> Json:
    """The record of some datasets, newest first. A source's state and info are left out, as they hold local paths."""
    bare = [{name: replace(saved, state={}).state_json() for name, saved in splits.items()} for splits in datasets]
    return {"format": SAVE_FORMAT, "datasets": bare}


def _parse_split(item: tuple[str, Json]) -> tuple[str, SavedSplit]:
    saved = SavedSplit.from_json(item[1], {})
    if (
        not saved
        or not saved.shards
        or not all(it.content and _OUR_SHARD.fullmatch(it.filename) for it in saved.shards)
    ):
        raise ValueError("The record is damaged.")
    return item[0], saved
