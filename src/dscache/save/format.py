"""What a save stores besides its rows: the `_dscache` record in `state.json`, and the notes of an unfinished save."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from dscache.tables import hf

SAVE_FORMAT = 1  # Of the `_dscache` record. The cache and the remote have numbers of their own.
ARROW, PARQUET = "arrow", "parquet"  # The values of `format`, and the extensions of shards.
STATE, INFO, SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
PARTIAL = ".dscache-partial"  # The subfolder that a save works in until it has finished.
SWITCH = "switch.json"  # In PARTIAL, while the new dataset takes the place of the old one.
SHARD_NOTE = ".shard"  # The suffix of the record of a finished shard in PARTIAL.
ROOT = ""  # The split name of a plain `Dataset`, whose files lie in the top folder.
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)  # What reading a damaged record raises.

Features = dict[str, hf.Feature]
Json = dict[str, Any]


@dataclass(frozen=True)
class Span:
    """Describes the source rows behind one record batch of a shard."""

    digest: str  # Of the rows that were stored, with media counted by their bytes and names.
    rows: int  # The count of source rows, skipped ones included.
    skipped: list[int]  # The positions of the rows that were left out, counted from the start of the span.
    checked: bool  # Whether its media were found to decode.


@dataclass(frozen=True)
class ShardContent:
    """Digests of a shard's rows, by which a later save recognises them at any position in its source."""

    spans: list[Span]
    anchor: int | None  # The digest of the first row, to search for. None if that row was skipped.
    bytes: int
    limit: int | None  # The `max_shard_size` that it was cut for: 0 under `num_shards`, None if unknown.

    @property
    def source_rows(self) -> int:
        return sum(span.rows for span in self.spans)

    @property
    def stored_rows(self) -> int:
        return sum(span.rows - len(span.skipped) for span in self.spans)


@dataclass(frozen=True)
class Shard:
    """One file of a saved dataset. If `datasets` wrote it, its size, checksum and content are unknown."""

    filename: str
    features: dict[str, str]
    size: int = 0
    checksum: str = ""
    content: ShardContent | None = None
    batches: list[Any] = field(default_factory=list)  # Only an old shard has any. See `format1.py`.

    @property
    def loaded_features(self) -> Features:
        return {name: hf.load_feature(text) for name, text in self.features.items()}

    @property
    def rows(self) -> int:
        return self.content.stored_rows if self.content else 0

    def entry(self) -> Json:
        """The shard as an item of `shards` in the `_dscache` record. Its content goes under `contents`."""
        return {name: getattr(self, name) for name in ("filename", "features", "size", "checksum", "batches")}

    def note(self) -> Json:
        """The shard with its content, as an unfinished save records it."""
        return {**self.entry(), "content": asdict(self.content) if self.content else None}

    @classmethod
    def from_json(cls, entry: Json, content: Json | None) -> Shard:
        found = None
        if content:
            spans = [Span(**span) for span in content["spans"]]
            found = ShardContent(spans, content["anchor"], content["bytes"], content["limit"])
        return cls(entry["filename"], entry["features"], entry["size"], entry["checksum"], found, entry["batches"])


@dataclass(frozen=True)
class ShardNames:
    """Where the shards of one split lie, and what they are called."""

    folder: str
    prefix: str
    format: str

    def filename(self, number: int, checksum: str) -> str:
        return f"{self.prefix}-{number:05d}-{checksum[:16]}.{self.format}"

    def includes(self, filename: str) -> bool:
        return filename.startswith(f"{self.prefix}-") and filename.endswith(f".{self.format}")


@dataclass(frozen=True)
class SavedSplit:
    """One split of a saved dataset: its shards, and what its `state.json` and `dataset_info.json` hold.

    `appended` counts the shards at its end that the last save added with `append=True`.
    """

    shards: list[Shard]
    state: Json
    info: Json
    appended: int = 0

    @property
    def filenames(self) -> list[str]:
        return [shard.filename for shard in self.shards]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def state_json(self) -> Json:
        record = {
            "format": SAVE_FORMAT,
            "appended": self.appended,
            "shards": [shard.entry() for shard in self.shards],
            "contents": {shard.filename: asdict(shard.content) for shard in self.shards if shard.content},
        }
        return {**self.state, "_data_files": [{"filename": name} for name in self.filenames], "_dscache": record}

    @classmethod
    def from_json(cls, state: Json, info: Json) -> SavedSplit | None:
        """Parse a split that dscache saved. None if its `_dscache` record is missing, damaged or of other files."""
        try:
            record = state["_dscache"]
            contents = record.get("contents", {})
            shards = [Shard.from_json(entry, contents.get(entry["filename"])) for entry in record["shards"]]
            saved = cls(shards, state, info, int(record["appended"]))
        except MALFORMED:
            return None
        return saved if saved.filenames == data_files(state) else None


@dataclass(frozen=True)
class Switch:
    """The changes that turn the old dataset into the new one.

    They are stored first, so that a later save can finish them.
    """

    splits: dict[str, Json]  # For each new split, the content of its `state.json` and `dataset_info.json`.
    replaced: dict[str, list[str]]  # For each old split that loses files, the files that it had.

    @classmethod
    def from_json(cls, body: Json | None) -> Switch:
        return cls((body or {}).get("splits", {}), (body or {}).get("replaced", {}))


def data_files(state: Json | None) -> list[str] | None:
    """The shards that a `state.json` names, or None if it is not the `state.json` of a dataset."""
    try:
        return None if state is None else [str(file["filename"]) for file in state["_data_files"]]
    except MALFORMED:
        return None


def format_of(state: Json) -> object:
    """The format number in a `state.json`, or None if dscache did not write it."""
    record = state.get("_dscache")
    return record.get("format") if isinstance(record, dict) else None


def feature_texts(features: Features) -> dict[str, str]:
    """Each column's feature as JSON text."""
    return {name: hf.dump_feature(feature) for name, feature in features.items()}
