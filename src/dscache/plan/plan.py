"""A plan: where each finished call lies, and which calls are missing."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dscache.observe.reads import Read
from dscache.sources.spans import Spans
from dscache.store.chunks import Chunk

# Finished calls: their input positions, their chunk, and the first and the count of their output rows there.
Done = np.ndarray
DONE = np.dtype({"names": ["start", "stop", "first", "outputs", "chunk"], "formats": ["i8", "i8", "i4", "i4", "i4"]})


@dataclass(frozen=True)
class Plan:
    chunks: list[Chunk]
    done: Done  # In order of position.
    missing: Spans
    reads: list[Read] = field(default_factory=list)  # All that the finished calls depend on.
    broken: list[Read] = field(default_factory=list)  # The reads that no longer hold, and so cost a stored call.
    counts_outputs: bool = False  # A generator has no input rows, so what it yields counts instead.

    @property
    def rows(self) -> int:
        """The rows that are finished."""
        return self._count(self.done)

    def rows_from(self, chunks: list[Chunk]) -> int:
        wanted = set(map(id, chunks))
        numbers = [number for number, chunk in enumerate(self.chunks) if id(chunk) in wanted]
        return self._count(self.done[np.isin(self.done["chunk"], numbers)])

    def _count(self, done: Done) -> int:
        return int((done["outputs"] if self.counts_outputs else done["stop"] - done["start"]).sum())

    @property
    def is_empty(self) -> bool:
        """Whether no call is finished."""
        return not len(self.done)

    @property
    def seconds(self) -> float:
        """What the finished calls once took."""
        outputs = np.bincount(self.done["chunk"], self.done["outputs"], len(self.chunks))
        return float(sum(chunk.seconds * count / max(chunk.rows, 1) for chunk, count in zip(self.chunks, outputs)))

    def finished(self) -> Spans:
        return Spans.of(np.unique(np.stack([self.done["start"], self.done["stop"]], 1), axis=0))

    def next_finished(self, position: int) -> int | None:
        """Where the first finished call from a position on starts."""
        index = bisect_left(self.done["start"], position)
        return int(self.done["start"][index]) if index < len(self.done) else None

    def forget_from(self, position: int) -> Plan:
        """The plan with every call from a position on missing, and no other."""
        missing = Spans.joined([self.finished(), self.missing]).from_position(position)
        return replace(self, done=self.done[self.done["start"] < position], missing=missing)

    def adding(self, chunks: list[Chunk], done: Done, reads: list[Read]) -> Plan:
        done["chunk"] += len(self.chunks)
        return replace(self, chunks=self.chunks + chunks, done=in_order([self.done, done]), reads=self.reads + reads)


def in_order(parts: list[Done]) -> Done:
    done = joined(parts, DONE)
    return done if (np.diff(done["start"]) >= 0).all() else done[np.argsort(done["start"], kind="stable")]


def joined(parts: list[np.ndarray], dtype: Any) -> np.ndarray:
    parts = [part for part in parts if len(part)]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])
