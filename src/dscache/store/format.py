"""Every record that the cache stores, field by field. `docs/format.md` describes them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from dscache.display.report import Report
from dscache.fs.files import digest_json
from dscache.observe.reads import Read

FORMAT = 1
KEY = re.compile(r"[0-9a-f]{32}")
Json = dict[str, Any]
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, pa.ArrowException)  # From reading a foreign record.


# Chunks.

CHUNK_NAME = re.compile(r"(run|refresh)-(\d+)-[0-9a-f]{32}")
SHAPE = "shape"  # The column that gives each output row's shape, in a chunk that has several.
HALVED = -1  # In place of a count of outputs: this batch failed, and its halves are calls of their own.
CALLS = pa.schema(
    {
        "low": pa.uint64(),
        "high": pa.uint64(),
        "start": pa.int64(),
        "length": pa.int32(),
        "outputs": pa.int32(),
        "signature": pa.int64(),
        "reads": pa.large_string(),
    }
)
# One more column of the calls, for batches with one output for each row: what each row would be as a call of its own.
ROWS = pa.field("rows", pa.large_list(pa.struct([CALLS.field("low"), CALLS.field("high"), CALLS.field("reads")])))
# Another, for the calls of a refresh: what tells a call's first row from other rows that make an equal call.
TAGS = pa.field("tags", pa.struct({"values": pa.uint64(), "place": pa.uint64()}))
Legend = dict[str, Json]  # The tables "signatures", "shapes" and "variants", by id. Later ones are named below.
FACTS = "facts"  # A table of the legend that says how the chunk came about, with these entries:
ALONE = "alone"  # Its rows were computed one at a time.
AS_ROWS = "as rows"  # It holds the batches of another version, and serves their rows.
ACCEPTED = "accepted"  # It was carried over from another version: an `Acceptance`.
DRAWS = "draws"  # It has calls of a stream that drew random numbers, which serve only under `ignore=["random"]`.
DIGESTED_FROM = "digested from"  # It has the calls of the chunk with this checksum, under more columns.
IMPORTS = "imports"  # It came from a remote, and checking its reads would import these modules.
TRANSIT = "transit"  # A table only on a remote, with the `checksum` of the calls, and in an outline, with `calls_at`.


def short_id(value: object) -> int:
    """The id of an entry in a legend."""
    return int(digest_json(value)[:15], 16)


class RunId(NamedTuple):
    """Names the run that wrote a chunk. Runs sort by when they began."""

    started: int  # In nanoseconds.
    is_refresh: bool = False


@dataclass(frozen=True)
class Manifest:
    run: RunId
    size: int
    checksum: str
    rows: int
    calls_at: int
    seconds: float
    reads: list[Read]
    legend: Legend
    use_json: bool | None

    @property
    def stem(self) -> str:
        return f"{'refresh' if self.run.is_refresh else 'run'}-{self.run.started}-{self.checksum}"


def dump_manifest(manifest: Manifest) -> Json:
    return {
        "run": -manifest.run.started if manifest.run.is_refresh else manifest.run.started,
        "size": manifest.size,
        "checksum": manifest.checksum,
        "rows": manifest.rows,
        "calls_at": manifest.calls_at,
        "seconds": manifest.seconds,
        "reads": [list(read) for read in manifest.reads],
        "legend": manifest.legend,
        "use_json": manifest.use_json,
    }


def load_manifest(body: Json) -> Manifest | None:
    try:
        run, reads = RunId(abs(body["run"]), body["run"] < 0), [Read(*read) for read in body["reads"]]
        return Manifest(**{**body, "run": run, "reads": reads})
    except (KeyError, TypeError):
        return None


class Acceptance(NamedTuple):
    earlier: str  # The key that the rows were computed under.
    token: str
    time: int  # In nanoseconds.
    change: str


def dump_acceptance(acceptance: Acceptance) -> Json:
    return acceptance._asdict()


def load_acceptance(facts: Json) -> Acceptance | None:
    return Acceptance(**facts[ACCEPTED]) if ACCEPTED in facts else None


def dump_reads(reads: Iterable[Read]) -> str | None:
    """The text that the column `reads` holds for one call."""
    unique = list(dict.fromkeys(reads))
    return json.dumps(unique) if unique else None


def load_reads(text: str) -> list[Read]:
    return [Read(*read) for read in json.loads(text)]


@dataclass(frozen=True)
class Signature:
    """The columns that a call read, the other names that it tested, and whether it listed all names."""

    read: tuple[str, ...]
    tested: tuple[str, ...]
    listed: bool
    by_content: tuple[str, ...] = ()  # The columns, among those read, of whose media it saw no path.
    as_audio: tuple[str, ...] = ()  # The columns of audio that it overwrote with samples, which are stored as WAV.

    def to_json(self) -> list[Any]:
        more = [list(self.by_content), list(self.as_audio)] if self.by_content or self.as_audio else []
        return [list(self.read), list(self.tested), self.listed, *more]

    @classmethod
    def from_json(cls, data: list[Any]) -> Signature:
        return cls(tuple(data[0]), tuple(data[1]), data[2], *map(tuple, data[3:5]))


Mode = Literal["merge", "replace", "table", "none"]
KEPT = ""  # In place of a variant: the input's own value.


class OutputKey(NamedTuple):
    name: str
    variant: str
    returned: bool  # A returned key outlives `remove_columns`. One that was only assigned to the row does not.


@dataclass(frozen=True)
class Shape:
    """The keys that a call set and deleted. Under "merge", the other columns come from today's input."""

    mode: Mode
    keys: tuple[OutputKey, ...] = ()
    deleted: tuple[str, ...] = ()

    def to_json(self) -> list[Any]:
        return [self.mode, [list(key) for key in self.keys], list(self.deleted)]

    @classmethod
    def from_json(cls, data: list[Any]) -> Shape:
        return cls(data[0], tuple(OutputKey(*key) for key in data[1]), tuple(data[2]))

    def columns(self, inputs: Collection[str], removed: Collection[str]) -> dict[str, str]:
        """The variant of each column of the output row."""
        passed = (name for name in inputs if self.mode == "merge" and name not in removed and name not in self.deleted)
        own = {key.name: key.variant for key in self.keys if key.returned or key.name not in removed}
        return {**dict.fromkeys(passed, KEPT), **own}


class Buffers(NamedTuple):
    """A generator's calls. Its rows are stored a buffer at a time, each as one call, in the columns of `CALLS`."""

    attempt: np.ndarray  # Tells one go at a part from another.
    number: np.ndarray  # From 1.
    total: np.ndarray  # The count of buffers, on the last of an attempt. Otherwise 0.

    @classmethod
    def of(cls, calls: Any) -> Buffers:
        return cls(calls["signature"], calls["start"], calls["length"])


def buffer_call(digest: np.ndarray, attempt: int, number: int, rows: int, reads: pa.Array) -> pa.RecordBatch:
    """The stored call for one buffer of a generator's rows. A buffer with no rows is the last of its attempt."""
    numbers = {"start": number, "length": 0 if rows else number, "outputs": rows, "signature": attempt}
    return pa.record_batch([*digest, *(np.array([value]) for value in numbers.values()), reads], schema=CALLS)


# Results.


class Extent(NamedTuple):
    """Consecutive rows of a column in one of a layout's files."""

    file: int
    column: str
    offset: int
    length: int


@dataclass(frozen=True)
class SplitLayout:
    """Records which files and ranges of rows hold each column of one split of a result.

    A column with no ranges is the input's own, repeated `copies` times where the result uses a row more than once.
    """

    features: dict[str, str]
    columns: dict[str, list[Extent]]
    fingerprint: str
    indices: int | None = None
    copies: int = 1


class ResultRecord(NamedTuple):
    splits: list[SplitLayout | None]
    files: list[tuple[str, int, str]]  # The path inside the version's folder, the size and the checksum.
    notes: list[str]
    reads: list[Read]
    rows: int
    seconds: float


def dump_result(record: ResultRecord) -> Json:
    return {
        "tables": [split and _dump_split(split) for split in record.splits],
        "files": record.files,
        "notes": record.notes,
        "reads": record.reads,
        "rows": record.rows,
        "seconds": record.seconds,
    }


def _dump_split(split: SplitLayout) -> Json:
    return {name: getattr(split, name) for name in ("features", "columns", "fingerprint", "indices", "copies")}


def load_result(body: Json) -> ResultRecord:
    splits = [table and _load_split(table) for table in body["tables"]]
    reads = [Read(*read) for read in body["reads"]]
    return ResultRecord(splits, body["files"], body["notes"], reads, body["rows"], body["seconds"])


def load_files_and_fingerprints(body: Json) -> tuple[list[tuple[str, int, str]], list[str]]:
    """The files that any record in `results/` names, and the fingerprints of its splits."""
    return body.get("files", []), [table["fingerprint"] if table else "" for table in body.get("tables", [])]


def _load_split(table: Json) -> SplitLayout:
    columns = {name: [Extent(*extent) for extent in extents] for name, extents in table["columns"].items()}
    return SplitLayout(table["features"], columns, table["fingerprint"], table["indices"], table["copies"])


# A result with many reads has them in a table among its files, and in their place one read of this kind, which names
# that file.
READS_IN_TABLE = "table"
JOINT_STAMP = "joint"  # In the first row of a record batch: one stamp for all its files.
READS = pa.schema({**dict.fromkeys(Read._fields, pa.binary()), JOINT_STAMP: pa.string()})


class Section(NamedTuple):
    """A stretch of input rows of one split, with digests by which the next run recognises it."""

    start: int
    stop: int
    setting: str  # A digest of all else that their calls can see.
    content: str  # A digest of the values, in the columns that calls read.
    stamp: str | None  # A digest of where those lie, if in files.


class InputSummary(NamedTuple):
    """The facts about an input that a diff needs, once the input itself is gone."""

    splits: list[tuple[str | None, int]]  # Each one's name and count of rows.
    columns: list[str]
    removed: list[str]  # By `remove_columns`.
    distinct: bool


class StoredPlan(NamedTuple):
    """Which calls served the rows of an input. The next run needs its `sections`, and a diff the fields after that."""

    chunks: list[str]  # The stems of all that could have served, in the order of their use.
    ranges: list[Any] | None  # As in `plan/done.py`. None: all the chunks' calls, each where it was made.
    sections: Sequence[Section] = ()
    input: InputSummary | None = None
    time: float = 0.0
    replaced: StoredPlan | None = None  # The plan for the same input from before a file that the calls read was edited.


def dump_plan(plan: StoredPlan) -> Json:
    summary, replaced = plan.input and plan.input._asdict(), plan.replaced and dump_plan(plan.replaced)
    return {**plan._asdict(), "input": summary, "replaced": replaced}


def load_plan(body: Json) -> StoredPlan:
    sections = [Section(*section) for section in body.get("sections", ())]
    summary = InputSummary(**body["input"]) if body.get("input") else None
    replaced = load_plan(body["replaced"]) if body.get("replaced") else None
    return StoredPlan(body["chunks"], body["ranges"], sections, summary, body.get("time", 0.0), replaced)


def is_plan_for_diffs(body: Json) -> bool:
    """Whether a record in `results/` is the plan of one result, which a diff can read without the input."""
    return "ranges" in body and bool(body.get("input"))


# History.


@dataclass(frozen=True)
class StepName:
    id: str
    project: str
    label: str
    function: str

    @classmethod
    def here(cls, label: str, function: str) -> StepName:
        project = os.getcwd()
        return cls(digest_json([project, label, function]), os.path.basename(project), label, function)

    @property
    def is_here(self) -> bool:
        return self == self.here(self.label, self.function)


class Traits(NamedTuple):
    """Digests that tell a step from others of the same name."""

    code: str
    input: str
    columns: str


@dataclass(frozen=True)
class Record:
    """The latest run of a step under one key."""

    step: StepName
    key: str
    time: float
    finished: bool
    rows: int
    fingerprints: list[str]  # Of the result's splits.
    traits: Traits
    report: Report
    last_work: Report  # The latest report that was not a hit, which has the reasons.


def dump_record(record: Record) -> Json:
    return asdict(record)


def load_record(body: Json) -> Record:
    reports: Json = {name: Report.from_json(body[name]) for name in ("report", "last_work")}
    return Record(**{**body, "step": StepName(**body["step"]), "traits": Traits(*body["traits"]), **reports})


# Facts about a version. `recipe.json` is `Recipe.to_json`, and a saved dataset's record is in `export`.


def dump_marker() -> Json:
    return {"format": FORMAT}


class Likeness(NamedTuple):
    """What `recipe.json` has beside the recipe, by which another step knows whether the version's rows serve it."""

    canonical: Sequence[str] = ()  # Its canonical digests.
    ignore: Sequence[str] | None = None  # None in a version from before these were stored.


def dump_likeness(likeness: Likeness) -> Json:
    return likeness._asdict()


def load_likeness(body: Json) -> Likeness:
    return Likeness(body.get("canonical", ()), tuple(body["ignore"]) if "ignore" in body else None)


def dump_state(names: list[str]) -> Json:
    return {"names": names}


def load_state(body: Json | None) -> list[str]:
    """The names of what a function changes. A file that cannot be read still means that it changes something."""
    return list((body or {}).get("names") or ["what it captured"])


def dump_refresh(since: int, replaces_remote: bool) -> Json:
    return {"since": since, "replaces_remote": replaces_remote}


def load_refresh_of_remote(body: Json | None) -> bool:
    return bool(body and body.get("replaces_remote"))


def load_refresh(body: Json | None) -> int | None:
    return int(body["since"]) if body else None


# On a remote, where many machines write at once, each refresh leaves marks of its own in place of `refresh.json`.
BEGUN, FINISHED = "begun", "finished"
REFRESH_MARK = re.compile(rf"refreshes/(\d+)\.({BEGUN}|{FINISHED})")


def refresh_mark(started: int, kind: str) -> str:
    return f"refreshes/{started}.{kind}"


def dump_finished(stems: Iterable[str]) -> Json:
    """The mark of a finished refresh, which lists the chunks that hold its rows."""
    return {"chunks": sorted(stems)}


def load_finished(body: Json | None) -> set[str] | None:
    stems = (body or {}).get("chunks")
    return set(filter(CHUNK_NAME.fullmatch, map(str, stems))) if isinstance(stems, list) else None


class RowCheck(NamedTuple):
    """What the checks of `per_row` found out about a function that they did not refuse."""

    samples: bool = False  # The function differs from itself.
    alone: bool = False  # Some row gives no output or several, so none may be paired with an output by position.
    adds_up: bool = False  # It gets one row at a time, and those of one batch were seen to add up to that batch.


def dump_row_check(check: RowCheck) -> Json:
    return check._asdict()


def load_row_check(body: Json | None) -> RowCheck | None:
    return RowCheck(body["samples"], body["alone"], body.get("adds_up", False)) if body else None
