"""Batches that were stored without the digests of their rows, as the first release stored all of them.

Such a batch still says what it was as a whole. Where today's input has the same batch, its rows can be digested now.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dscache.execute.per_row import are_worth_keeping
from dscache.fs.files import digest_json
from dscache.plan import match
from dscache.plan.signatures import digest_calls, signatures_in
from dscache.step import MapStep
from dscache.store.chunks import Chunk
from dscache.store.format import ROWS
from dscache.tables import arrays


@dataclass(frozen=True)
class WithLateRows(Chunk):
    """A chunk as it would be with the column `ROWS`. It must be written anew to keep that."""

    file: Path
    late_rows: pa.Array

    @property
    def path(self) -> Path:
        return self.file

    def batch_rows(self) -> pa.Array:
        return self.late_rows


def without_per_row(step: MapStep, batch_size: int) -> MapStep:
    return replace(step, options=replace(step.options, per_row=False, row_index=None, batch_size=batch_size))


def with_late_rows(step: MapStep, chunks: list[Chunk], batch_size: int) -> list[Chunk]:
    """The same chunks of batches of this size, with digests for the rows of those batches that the input still has."""
    bare = [it for it in chunks if are_worth_keeping(step, it.rows, it.seconds) and it.batch_rows() is None]
    if not bare:
        return chunks
    plan = match(without_per_row(step, batch_size), bare)
    batches = plan.calls_between(0, int(step.source.offsets[-1]))
    completed = {
        plan.chunks[number].path: _completed(step, plan.chunks[number], batches[places])
        for number, places in (arrays.groups(batches["chunk"]) if len(batches) else ())
    }
    return [completed.get(chunk.path, chunk) for chunk in chunks]


def _completed(step: MapStep, chunk: Chunk, batches: np.ndarray) -> Chunk:
    """`batches` say where some calls of the chunk lie in the input. Each row depends on all that its batch read."""
    batches = batches[np.unique(batches["call"], return_index=True)[1]]
    lengths = np.zeros(len(chunk.calls("length")), np.int64)
    lengths[batches["call"]] = batches["stop"] - batches["start"]
    positions = arrays.ranges(batches["start"], batches["stop"] - batches["start"])
    owners = np.repeat(np.arange(len(lengths)), lengths)
    low, high = _digests(step, chunk, positions, chunk.calls("signature").to_numpy()[owners])
    rows = pa.StructArray.from_arrays([low, high, chunk.calls("reads").take(owners)], fields=list(ROWS.type.value_type))
    column = pa.LargeListArray.from_arrays(arrays.running(lengths), rows, mask=pa.array(lengths == 0))
    checksum = digest_json([chunk.checksum, batches["call"].tolist()])  # What is known of a chunk is kept by this.
    return WithLateRows(**{**vars(chunk), "checksum": checksum}, file=chunk.path, late_rows=column)


def _digests(step: MapStep, chunk: Chunk, positions: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    digests = np.zeros((2, len(positions)), np.uint64)
    for number, signature in signatures_in([chunk]).items():
        places = np.flatnonzero(signatures == number)
        places = places[np.argsort(positions[places])]
        digests[:, places] = digest_calls(step, signature, np.stack([positions[places], positions[places] + 1], 1))
    return digests
