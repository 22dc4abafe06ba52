"""Chunks: the outputs and digests of finished calls, and the manifests that vouch for them."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.files import listed, read_sealed, write_sealed, writing
from dscache.store.cache import Version
from dscache.store.streams import StreamFile, is_intact, read_stream
from dscache.tables import arrays

NAME = re.compile(r"(run|refresh)-(\d+)-[0-9a-f]{32}")
SHAPE = "shape"
SPLIT = -1  # In place of a count of outputs: this batch failed, and its halves are calls of their own.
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
Legend = dict[str, dict[str, Any]]  # "signatures", "shapes" and "variants", each by its id.


@dataclass(frozen=True)
class Content:
    """What a chunk holds, or a part of it on the way there."""

    calls: pa.RecordBatch
    outputs: list[pa.RecordBatch]
    legend: Legend
    seconds: float
    use_json: bool | None = None  # Set if mixed types were met, so that the option made a difference.


@dataclass(frozen=True)
class Chunk:
    """A manifest."""

    folder: Path
    run: int  # Calls of lower runs are used first. A refresh has a negative one.
    size: int
    checksum: str
    rows: int
    calls_at: int
    seconds: float
    reads: list[list[str]]
    legend: Legend
    use_json: bool | None

    @property
    def path(self) -> Path:
        return self.folder / f"{'refresh' if self.run < 0 else 'run'}-{abs(self.run)}-{self.checksum}.arrow"

    @property
    def manifest(self) -> Path:
        return self.path.with_suffix(".json")

    def calls(self, name: str) -> pa.Array:
        """One column of its calls."""
        column = arrays.join(read_stream(self.path, self.calls_at, [CALLS.get_field_index(name)])[0].chunks)
        return pa.array(np.cumsum(column.to_numpy())) if name == "start" else column

    def outputs(self) -> pa.Table:
        return read_stream(self.path)

    def shapes(self, outputs: pa.Table) -> np.ndarray:
        """The id of each output row's shape."""
        if SHAPE in outputs.column_names:
            return np.asarray(outputs[SHAPE].to_numpy())
        return np.full(self.rows, int(next(iter(self.legend["shapes"]), 0)), np.int64)

    def content(self) -> Content:
        outputs = self.outputs()
        columns = {**dict(zip(outputs.column_names, outputs.columns)), SHAPE: self.shapes(outputs)}
        calls = pa.record_batch(list(map(self.calls, CALLS.names)), schema=CALLS)
        return Content(calls, pa.table(columns).to_batches(), self.legend, self.seconds, self.use_json)


def write_chunk(version: Version, run: int, parts: Sequence[Content], reads: Sequence[Sequence[str]]) -> Chunk:
    legend: Legend = {"signatures": {}, "shapes": {}, "variants": {}}
    for part in parts:
        for table, entries in part.legend.items():
            legend[table].update(entries)
    batches = [batch for part in parts for batch in part.outputs if batch.num_rows]
    columns = {field.name: field.type for batch in batches for field in batch.schema}
    schema = pa.schema({name: kind for name, kind in columns.items() if name != SHAPE or len(legend["shapes"]) > 1})
    calls = pa.Table.from_batches([part.calls for part in parts], CALLS).combine_chunks()
    calls = calls.set_column(2, "start", pa.array(np.diff(calls["start"].to_numpy(), prepend=0)))  # Packs to nothing.
    with writing(version.store.root), StreamFile(version.chunks) as file:
        file.append(schema, arrays.rebatch([_padded(batch, schema) for batch in batches if len(schema)]))
        calls_at = file.size
        file.append(CALLS, calls.to_batches(), compress=True)
        manifest: dict[str, Any] = {
            "run": run,
            "size": file.size,
            "checksum": file.checksum,
            "rows": sum(batch.num_rows for batch in batches),
            "calls_at": calls_at,
            "seconds": sum(part.seconds for part in parts),
            "reads": [list(read) for read in reads],
            "legend": legend,
            "use_json": next((part.use_json for part in parts if part.use_json is not None), None),
        }
        chunk = Chunk(version.chunks, **manifest)
        file.publish(chunk.path)
        write_sealed(chunk.manifest, manifest)
    return chunk


def _padded(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    present = set(batch.schema.names)
    columns = [batch[field.name] if field.name in present else pa.nulls(len(batch), field.type) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def manifests(version: Version) -> list[Path]:
    return [path for path in listed(version.chunks) if path.suffix == ".json" and NAME.fullmatch(path.stem)]


def read_chunk(manifest: Path) -> Chunk | None:
    body = read_sealed(manifest)
    if not body or body.keys() != {field.name for field in fields(Chunk)} - {"folder"}:
        return None
    chunk = Chunk(manifest.parent, **body)
    return chunk if chunk.manifest == manifest else None


def load_chunks(version: Version) -> tuple[list[Chunk], int]:
    """The sound chunks, in the order in which their calls are used, and the count of damaged ones."""
    sound, damaged = [], 0
    for manifest in manifests(version):
        chunk = read_chunk(manifest)
        if chunk and is_intact(chunk.path, chunk.size, chunk.checksum):
            sound.append(chunk)
        else:
            damaged += manifest.exists()  # Otherwise it has just been merged.
    since = refreshing_since(version)
    return sorted(sound, key=lambda chunk: (-chunk.run >= since, chunk.run)), damaged


def refreshing_since(version: Version) -> float:
    """The start of a refresh that has not finished, or infinity. Its calls replace no others until it has."""
    return (read_sealed(version.folder / "refresh.json") or {}).get("since", math.inf)  # type: ignore[no-any-return]


def is_half_refreshed(version: Version) -> bool:
    """Whether an unfinished refresh has earlier calls to replace."""
    since = refreshing_since(version)
    return since < math.inf and any(int(path.stem.split("-")[1]) < since for path in manifests(version))


def finish_refresh(version: Version) -> None:
    with suppress(OSError):
        (version.folder / "refresh.json").unlink()


def last_refresh(version: Version, before: float = math.inf) -> int:
    names = (NAME.fullmatch(path.stem) for path in manifests(version) if path.name.startswith("refresh"))
    return max((int(name[2]) for name in names if name and int(name[2]) < before), default=0)


def new_run(version: Version, *, refresh: bool) -> int:
    if not refresh:
        return time.time_ns()
    started = max(time.time_ns(), last_refresh(version) + 1)
    if refreshing_since(version) > started:
        with writing(version.store.root):
            write_sealed(version.folder / "refresh.json", {"since": started})
    return -started
