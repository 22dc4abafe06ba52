"""Writes and reads chunks: files with the outputs and digests of finished calls, each vouched for by a manifest."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.fs import contents
from dscache.fs.files import link_or_copy, names_in, read_sealed, removed_after, temporary_in, write_sealed, writing
from dscache.observe.reads import Read
from dscache.store import format
from dscache.store.cache import Version
from dscache.store.format import CALLS, CHUNK_NAME, FACTS, ROWS, SHAPE, TAGS, Legend, Manifest, RunId, Shape
from dscache.store.streams import StreamFile, is_intact, read_stream
from dscache.tables import arrays

SMALL_BYTES = 4 << 10  # A manifest or a table below this is kept in memory, since each small append adds one.
MOST_REMEMBERED = 4096


@dataclass(frozen=True)
class Content:
    """Some finished calls, on their way into a chunk."""

    calls: pa.RecordBatch
    outputs: list[pa.RecordBatch]
    legend: Legend
    seconds: float
    use_json: bool | None = None  # Set if mixed types were met, so that the option made a difference.
    rows: pa.Array | None = None  # The column `ROWS`, if these calls have it.
    tags: pa.Array | None = None  # Likewise `TAGS`.

    @property
    def nbytes(self) -> int:
        return int(self.calls.nbytes + sum(batch.nbytes for batch in self.outputs))


@dataclass(frozen=True)
class Chunk(Manifest):
    """A stored chunk: the fields of its manifest, and methods that read its file."""

    folder: Path

    @cached_property
    def path(self) -> Path:
        return self.folder / f"{self.stem}.arrow"

    @property
    def manifest(self) -> Path:
        return self.folder / f"{self.stem}.json"

    @property
    def has_outputs(self) -> bool:
        """Whether the chunk's file is on this machine. An outline of the remote's chunk has only the calls."""
        return self.calls_at > 0

    @property
    def facts(self) -> dict[str, Any]:
        return self.legend.get(FACTS, {})

    @property
    def all_shapes(self) -> list[Shape]:
        """Each set of keys that a call in the chunk returned."""
        return list(map(Shape.from_json, self.legend["shapes"].values()))

    def with_facts(self, facts: dict[str, Any]) -> Chunk:
        return replace(self, legend={**self.legend, FACTS: {**self.facts, **facts}})

    def calls(self, name: str) -> pa.Array:
        """Read one column of the chunk's table of calls."""
        return self.columns_of_calls(name)[0]

    def columns_of_calls(self, *names: str) -> list[pa.Array]:
        return list(map(self._row_calls, names)) if format.AS_ROWS in self.facts else self._stored_calls(*names)

    def _stored_calls(self, *names: str) -> list[pa.Array]:
        calls = self._few_calls or self._read_calls(names)
        return [calls[name] for name in names]

    @cached_property
    def _few_calls(self) -> dict[str, pa.Array] | None:
        return self._read_calls(CALLS.names) if self.has_outputs and self.size - self.calls_at < SMALL_BYTES else None

    def _read_calls(self, names: Sequence[str]) -> dict[str, pa.Array]:
        calls = read_stream(self.path, self.calls_at, list(map(CALLS.get_field_index, names)))
        columns = {name: arrays.join(calls[name].chunks) for name in names}
        if "start" in columns:
            columns["start"] = pa.array(np.cumsum(columns["start"].to_numpy()))
        return columns

    def batch_rows(self) -> pa.Array | None:
        """Read the column `ROWS`, which has what each row of a batch would be as a call. None if there is none."""
        return self._optional(ROWS)

    def tags(self) -> pa.Array | None:
        """Read the column `TAGS`, which tells equal rows apart. Only the chunks of a refresh have one."""
        return self._optional(TAGS) if self.run.is_refresh and format.AS_ROWS not in self.facts else None

    def _optional(self, field: pa.Field) -> pa.Array | None:
        calls = read_stream(self.path, self.calls_at)
        return arrays.join(calls[field.name].chunks) if field.name in calls.column_names else None

    def rows_in_batches(self) -> int:
        """How many rows of the chunk's batches could serve singly under `per_row`."""
        rows = self.batch_rows()
        return 0 if rows is None else len(rows.flatten())

    def _row_calls(self, name: str) -> pa.Array:
        """One column of the calls, with a call for each row of a batch. A batch without `ROWS` matches no row."""
        rows, (stored,) = self.batch_rows(), self._stored_calls(name)
        if rows is None:
            return stored
        is_spread = ~arrays.null_mask(rows)
        counts = np.where(is_spread, np.diff(arrays.offsets_of(rows)), 1)
        batch_of = np.repeat(np.arange(len(rows)), counts)
        places = np.flatnonzero(is_spread[batch_of])
        column = stored.take(batch_of)
        if name == "signature":
            return column
        if name == "start":
            return pa.array(arrays.ranges(stored.to_numpy(), counts))
        is_count = name in ("length", "outputs")
        own = pa.array(np.ones(len(places), np.int32)) if is_count else rows.flatten().field(name)
        others = np.flatnonzero(~is_spread[batch_of])
        return arrays.interleave([(places, own), (others, column.take(others))], len(column), column.type)

    def outputs(self) -> pa.Table:
        return self._few_outputs if 0 < self.calls_at < SMALL_BYTES else read_stream(self.path)

    @cached_property
    def _few_outputs(self) -> pa.Table:
        return pa.ipc.open_stream(self.path.read_bytes()).read_all()  # A mapped file would count as in use.

    def shapes(self, outputs: pa.Table) -> np.ndarray:
        """The id of each output row's shape."""
        if SHAPE in outputs.column_names:
            return np.asarray(outputs[SHAPE].to_numpy())
        return np.full(self.rows, int(next(iter(self.legend["shapes"]), 0)), np.int64)

    def content(self) -> Content:
        outputs = self.outputs()
        columns = {**dict(zip(outputs.column_names, outputs.columns)), SHAPE: self.shapes(outputs)}
        calls = pa.record_batch(self._stored_calls(*CALLS.names), schema=CALLS)
        batches = pa.table(columns).to_batches()
        return Content(calls, batches, self.legend, self.seconds, self.use_json, self.batch_rows(), self.tags())


def write_chunk(version: Version, run: RunId, contents: Sequence[Content], reads: Sequence[Read]) -> Chunk:
    legend = _joined_legend(contents)
    batches = [batch for content in contents for batch in content.outputs if batch.num_rows]
    columns = {field.name: field.type for batch in batches for field in batch.schema}
    schema = pa.schema({name: kind for name, kind in columns.items() if name != SHAPE or len(legend["shapes"]) > 1})
    calls = _joined_calls(contents)
    with writing(version.cache.root), StreamFile(version.chunks) as file:
        file.append(schema, arrays.rebatch([_padded(batch, schema) for batch in batches if len(schema)]))
        calls_at = file.size
        file.append(calls.schema, calls.to_batches(), compress=True)
        chunk = Chunk(
            run=run,
            size=file.size,
            checksum=file.checksum,
            rows=sum(batch.num_rows for batch in batches),
            calls_at=calls_at,
            seconds=sum(content.seconds for content in contents),
            reads=list(reads),
            legend=legend,
            use_json=next((content.use_json for content in contents if content.use_json is not None), None),
            folder=version.chunks,
        )
        file.publish(chunk.path)
        write_sealed(chunk.manifest, format.dump_manifest(chunk))
    return chunk


def _joined_legend(contents: Sequence[Content]) -> Legend:
    legend: Legend = {"signatures": {}, "shapes": {}, "variants": {}}
    for content in contents:
        for table, entries in content.legend.items():
            legend.setdefault(table, {}).update(entries)
    return legend


def _joined_calls(contents: Sequence[Content]) -> pa.Table:
    calls = pa.Table.from_batches([content.calls for content in contents], CALLS).combine_chunks()
    steps = np.diff(calls["start"].to_numpy(), prepend=0)  # Differences compress to almost nothing.
    calls = calls.set_column(CALLS.get_field_index("start"), "start", pa.array(steps))
    for field, parts in ((ROWS, [it.rows for it in contents]), (TAGS, [it.tags for it in contents])):
        if any(part is not None for part in parts):
            filled = [
                pa.nulls(len(it.calls), field.type) if part is None else part for it, part in zip(contents, parts)
            ]
            calls = calls.append_column(field, arrays.join(filled))
    return calls


def _padded(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    present = set(batch.schema.names)
    columns = [batch[field.name] if field.name in present else pa.nulls(len(batch), field.type) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def copy_chunk(chunk: Chunk, version: Version, run: RunId) -> Chunk:
    """Give another version the same calls. Where files can be linked, that takes no space."""
    copy = replace(chunk, run=run, folder=version.chunks)
    with writing(version.cache.root), removed_after(temporary_in(version.chunks)) as temporary:
        link_or_copy(chunk.path, temporary)
        os.replace(temporary, copy.path)
        write_sealed(copy.manifest, format.dump_manifest(copy))
    return copy


def manifests(version: Version) -> list[Path]:
    return [version.chunks / f"{stem}.json" for stem in stems(version)]


def stems(version: Version) -> list[str]:
    """The names of the chunks that have a manifest. Every hit asks for them, so no paths are made."""
    found = (name.removesuffix(".json") for name in names_in(version.chunks) if name.endswith(".json"))
    return list(filter(CHUNK_NAME.fullmatch, found))


def runs(version: Version) -> set[RunId]:
    """The runs that have written chunks, from the names of the files alone."""
    return set(map(run_of, stems(version)))


@lru_cache(maxsize=MOST_REMEMBERED)
def run_of(stem: str) -> RunId:
    kind, started, _ = stem.split("-")
    return RunId(int(started), kind == "refresh")


def read_chunk(path: Path | str) -> Chunk | None:
    """Read a manifest. A small one that is unchanged gives the same object again, with all that it has read."""
    status = contents.status_of(path)
    if status and status.st_size < SMALL_BYTES and contents.settled(status):
        return _remembered_chunk(str(path), contents.stamp(status)) or _read_chunk(Path(path))
    return _read_chunk(Path(path))


@lru_cache(maxsize=MOST_REMEMBERED)
def _remembered_chunk(path: str, _stamp: str) -> Chunk | None:
    return _read_chunk(Path(path))


def _read_chunk(path: Path) -> Chunk | None:
    manifest = format.load_manifest(read_sealed(path) or {})
    return Chunk(**vars(manifest), folder=path.parent) if manifest and manifest.stem == path.stem else None


def read_chunks(version: Version) -> list[Chunk]:
    """The chunks whose manifests can be read. Their files are not checked."""
    return list(filter(None, map(read_chunk, manifests(version))))


def load_chunks(version: Version) -> tuple[list[Chunk], int]:
    """The chunks that match their checksums, and the count of damaged ones."""
    sound, damaged, folder = [], 0, str(version.chunks)
    for stem in stems(version):
        chunk = read_chunk(manifest := f"{folder}{os.sep}{stem}.json")
        if chunk and is_intact(chunk.path, chunk.size, chunk.checksum):
            sound.append(chunk)
        elif os.path.exists(manifest):  # Otherwise it has just been merged.
            damaged += 1
    return sound, damaged
