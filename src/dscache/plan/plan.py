"""A plan: where each finished call lies, and which calls are missing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from dscache.observe.reads import Read
from dscache.plan.done import DONE, Done, expand, until
from dscache.plan.reads import reads_of
from dscache.step.sources.spans import Spans
from dscache.store.chunks import Chunk
from dscache.store.format import Section
from dscache.tables import arrays, spool


@dataclass(frozen=True)
class Plan:
    chunks: list[Chunk]
    done: Done  # In order of position. It may be too long for memory, so take it a window at a time.
    missing: Spans
    broken: list[Read] = field(default_factory=list)  # The reads that no longer hold, and so cost a stored call.
    counts_outputs: bool = False  # A generator has no input rows, so what it yields counts instead.
    is_forecast: bool = False  # It counts on rows of other versions that have yet to be checked.
    sections: tuple[Section, ...] = ()  # The start of the input, as far as it was recognised from an earlier run.

    @cached_property
    def _by_chunk(self) -> dict[str, np.ndarray]:
        """How many input rows each chunk serves, and how many output rows it has for them."""
        totals = {name: np.zeros(len(self.chunks), np.int64) for name in ("inputs", "outputs")}
        for done in spool.windows(self.done):
            for name, counts in (("inputs", done["stop"] - done["start"]), ("outputs", done["outputs"])):
                totals[name] += np.bincount(done["chunk"], counts, len(self.chunks)).astype(np.int64)
        return totals

    @property
    def rows(self) -> int:
        """The count of finished rows."""
        return self.rows_from(self.chunks)

    def rows_from(self, chunks: list[Chunk]) -> int:
        wanted, counts = set(map(id, chunks)), self._by_chunk["outputs" if self.counts_outputs else "inputs"]
        return sum(count for chunk, count in zip(self.chunks, counts.tolist()) if id(chunk) in wanted)

    def used_chunks(self) -> list[Chunk]:
        return [chunk for chunk, count in zip(self.chunks, self._by_chunk["inputs"]) if count]

    @property
    def is_empty(self) -> bool:
        """Whether no call is finished."""
        return not len(self.done)

    @property
    def seconds(self) -> float:
        """How long the finished calls took when they were made."""
        outputs = self._by_chunk["outputs"].tolist()
        return float(sum(chunk.seconds * count / max(chunk.rows, 1) for chunk, count in zip(self.chunks, outputs)))

    @property
    def reads(self) -> Iterator[Read]:
        """The files and variables that the finished calls depend on. They are streamed, as rows may have their own."""
        return reads_of(self.done, self.chunks)

    def finished(self) -> Spans:
        runs = np.stack([self.done["start"], self.done["stop"], self.done["size"]], 1)
        return Spans(np.unique(runs, axis=0) if self.counts_outputs else runs)

    def calls_between(self, start: int, stop: int) -> Done:
        """A range for each finished call that starts in a window of positions: where its outputs lie."""
        ranges = self.done[self._count_ended(start) : arrays.count_below(self.done["start"], stop)]
        pieces = (calls[(calls["start"] >= start) & (calls["start"] < stop)] for calls in expand(ranges, self.chunks))
        return spool.joined(list(pieces), DONE)

    def next_finished(self, position: int) -> int | None:
        """Where the first finished call from a position on starts."""
        index = self._count_ended(position)
        for start, stop, size, *_ in self.done[index : index + 2].tolist():
            if found := range(start, stop, size)[len(range(start, position, size)) :]:
                return found[0]
        return None

    def _count_ended(self, position: int) -> int:
        return arrays.count_below(self.done["stop"], position + 1)

    def forget_from(self, position: int) -> Plan:
        """The plan with every call from a position on missing, and no other."""
        missing = Spans.joined([self.finished(), self.missing]).from_position(position)
        return replace(self, done=until(self.done, position, self.chunks), missing=missing)
