"""Which calls the store has, and which are missing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dscache.observe.credit import load_reads
from dscache.observe.reads import Read, holds
from dscache.store.chunks import CALLS, SPLIT, Chunk
from dscache.tables import arrays, digests

Done = np.ndarray
DONE = np.dtype({"names": ["start", "stop", "first", "outputs", "chunk"], "formats": ["i8", "i8", "i4", "i4", "i4"]})


@dataclass(frozen=True)
class Plan:
    """`done` has each finished call's span, its chunk, and its output rows there. It is in order of position."""

    chunks: list[Chunk]
    done: Done
    missing: np.ndarray
    reads: list[Read] = field(default_factory=list)  # All that the finished calls depend on.
    broken: list[Read] = field(default_factory=list)  # Those that cost a stored call.

    def forget_from(self, position: int) -> Plan:
        """The plan with every call from a position on missing."""
        later = self.done[self.done["start"] >= position]
        spans = np.concatenate(
            [np.stack([later["start"], later["stop"]], 1), self.missing[self.missing[:, 0] >= position]]
        )
        return replace(self, done=self.done[self.done["start"] < position], missing=np.unique(spans, axis=0))

    def adding(self, calls: Calls, done: Done) -> Plan:
        done["chunk"] += len(self.chunks)
        reads = [*self.reads, *calls.reads_of(np.arange(len(calls)))]
        return replace(self, chunks=self.chunks + calls.chunks, done=in_order([self.done, done]), reads=reads)

    def seconds(self) -> float:
        """What the finished calls once took."""
        outputs = np.bincount(self.done["chunk"], self.done["outputs"], len(self.chunks))
        return float(sum(chunk.seconds * count / max(chunk.rows, 1) for chunk, count in zip(self.chunks, outputs)))


def in_order(parts: list[Done]) -> Done:
    done = _joined(parts, DONE)
    return done if (np.diff(done["start"]) >= 0).all() else done[np.argsort(done["start"], kind="stable")]


def _joined(parts: list[np.ndarray], dtype: Any) -> np.ndarray:
    parts = [part for part in parts if len(part)]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])


class Calls:
    """The calls of some chunks, as columns. Most are read only while needed, since each costs bytes for every row."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.broken: dict[Read, None] = {}
        self._holds: dict[Read, bool] = {}
        outputs = [chunk.calls("outputs").to_numpy() for chunk in chunks]
        self._edges, self.outputs = arrays.running(list(map(len, outputs))), _joined(outputs, np.int32)
        self.chunk = np.repeat(np.arange(len(chunks), dtype=np.int32), np.diff(self._edges))
        self._first = _joined(
            [arrays.running(np.maximum(found, 0))[:-1].astype(np.int32) for found in outputs], np.int32
        )
        columns = (chunk.calls("reads") for chunk in chunks)
        self._reads = {index: column for index, column in enumerate(columns) if column.null_count < len(column)}
        self.has_reads = bool(self._reads) or any(chunk.reads for chunk in chunks)

    def __len__(self) -> int:
        return len(self.chunk)

    def __getitem__(self, name: str) -> np.ndarray:
        column = np.empty(len(self), CALLS.field(name).type.to_pandas_dtype())
        for chunk, start, stop in zip(self.chunks, self._edges, self._edges[1:]):
            column[start:stop] = chunk.calls(name).to_numpy()
        return column

    def done(self, places: np.ndarray | slice, starts: np.ndarray, stops: np.ndarray) -> Done:
        done = np.empty(len(starts), DONE)
        done["start"], done["stop"], done["chunk"] = starts, stops, self.chunk[places]
        done["first"], done["outputs"] = self._first[places], self.outputs[places]
        return done

    def _own_reads(self, places: np.ndarray) -> Iterable[tuple[int, list[Read]]]:
        for number, members in arrays.groups(self.chunk[places]) if self._reads else ():
            if number in self._reads:
                texts = self._reads[number].take(places[members] - self._edges[number]).to_pylist()
                yield from ((index, load_reads(text)) for index, text in zip(members.tolist(), texts) if text)

    def reads_of(self, places: np.ndarray) -> list[Read]:
        used = np.flatnonzero(np.bincount(self.chunk[places], minlength=len(self.chunks)))
        shared = [Read(*read) for index in used for read in self.chunks[index].reads]
        return list(dict.fromkeys(shared + [read for _, own in self._own_reads(places) for read in own]))

    def holding(self, places: np.ndarray) -> np.ndarray:
        """For each call, whether all that it read is still as it was."""
        valid = np.ones(len(places), bool)
        if any(chunk.reads for chunk in self.chunks):
            for index, members in arrays.groups(self.chunk[places]):
                valid[members] = self._all_hold([Read(*read) for read in self.chunks[index].reads])
        for index, own in self._own_reads(places):
            valid[index] &= self._all_hold(own)
        return valid

    def _all_hold(self, reads: list[Read]) -> bool:
        for read in reads:
            if read not in self._holds:
                self._holds[read] = holds(read)
        self.broken.update((read, None) for read in reads if not self._holds[read])
        return all(self._holds[read] for read in reads)

    def lost(self, used: list[Read]) -> list[Read]:
        """The broken reads that no call in use has made good, the newest of each name."""
        sound = {read[:2] for read in used}
        return list({read[:2]: read for read in self.broken if read[:2] not in sound}.values())

    def distinct(self) -> np.ndarray:
        """Each call once, by run and position. A task that ran twice, or a merge that was cut short, leaves two."""
        ranks: dict[int, int] = {}
        runs = np.array([ranks.setdefault(chunk.run, len(ranks)) for chunk in self.chunks], np.int32)[self.chunk]
        starts = self["start"]
        if ((runs[1:] > runs[:-1]) | ((runs[1:] == runs[:-1]) & (starts[1:] > starts[:-1]))).all():
            return np.arange(len(self))
        columns = np.stack([self["length"], starts, runs])
        order = np.lexsort(columns)
        return np.asarray(order[np.r_[True, np.diff(columns[:, order]).any(axis=0)]])


def plan_calls(
    calls: Calls, spans: np.ndarray, digest: Callable[[int, np.ndarray], digests.Digests], skip: bool
) -> Plan:
    """Look calls up under each stored signature. With `skip`, a batch that once failed is looked up by halves."""
    if not len(calls):
        return Plan(calls.chunks, in_order([]), spans)
    free = calls.distinct()
    failed = calls.outputs[free] == SPLIT
    free = np.concatenate([free[~failed], free[failed]]) if skip else free[~failed]
    done: list[Done] = []
    missing, used = [spans[:0]], [free[:0]]
    while len(spans):
        found = _look_up(calls, free, spans, digest)
        split = (found >= 0) & (calls.outputs[found] == SPLIT)
        whole = (found >= 0) & ~split
        done.append(calls.done(found[whole], spans[whole, 0], spans[whole, 1]))
        missing.append(spans[found < 0])
        used.append(found[whole])
        spans = halves(spans[split])
        free = free[~np.isin(free, found)] if len(spans) else free
    lacking, reads = np.concatenate(missing), calls.reads_of(np.concatenate(used))
    lacking = lacking[np.argsort(lacking[:, 0])] if len(missing) > 2 else lacking
    return Plan(calls.chunks, in_order(done), lacking, reads, calls.lost(reads))


def _look_up(
    calls: Calls, free: np.ndarray, spans: np.ndarray, digest: Callable[[int, np.ndarray], digests.Digests]
) -> np.ndarray:
    found = np.full(len(spans), -1)
    for signature, places in _by_signature(calls, free):
        if not (open_ := found < 0).any():
            break
        wanted = digest(signature, spans if open_.all() else spans[open_])
        if calls.has_reads:
            places = places[np.isin(calls["low"][places], wanted[0])]
            places = places[calls.holding(places)]
        found[open_] = digests.match(wanted, places, calls["low"], calls["high"])
    return found


def _by_signature(calls: Calls, free: np.ndarray) -> list[tuple[int, np.ndarray]]:
    groups = sorted(arrays.groups(calls["signature"][free]), key=lambda group: group[1][0])
    return [(signature, free if len(groups) == 1 else free[members]) for signature, members in groups]


def halves(spans: np.ndarray) -> np.ndarray:
    middles = spans.sum(axis=1) // 2
    return np.stack([spans[:, 0], middles, middles, spans[:, 1]], 1).reshape(-1, 2)
