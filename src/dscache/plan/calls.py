"""Stored calls, and the one way in which they are looked up."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dscache.observe.reads import Read, holds
from dscache.plan.plan import DONE, Done, joined
from dscache.store.chunks import Chunk
from dscache.store.format import CALLS, RunId, load_reads
from dscache.tables import arrays, digests


class Calls:
    """The calls of some chunks, as columns. Most are read only while needed, since each costs bytes for every row."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.broken: dict[Read, None] = {}
        self._holds: dict[Read, bool] = {}
        outputs = [chunk.calls("outputs").to_numpy() for chunk in chunks]
        self._edges, self.outputs = arrays.running(list(map(len, outputs))), joined(outputs, np.int32)
        self.chunk = np.repeat(np.arange(len(chunks), dtype=np.int32), np.diff(self._edges))
        self._first = joined(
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
        shared = [read for index in used for read in self.chunks[index].reads]
        return list(dict.fromkeys(shared + [read for _, own in self._own_reads(places) for read in own]))

    def holding(self, places: np.ndarray) -> np.ndarray:
        """For each call, whether all that it read is still as it was."""
        valid = np.ones(len(places), bool)
        if any(chunk.reads for chunk in self.chunks):
            for index, members in arrays.groups(self.chunk[places]):
                valid[members] = self._all_hold(self.chunks[index].reads)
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

    def each_once(self) -> np.ndarray:
        """Each call once, by run and position. A task that ran twice, or a merge that was cut short, leaves two."""
        ranks: dict[RunId, int] = {}
        runs = np.array([ranks.setdefault(chunk.run, len(ranks)) for chunk in self.chunks], np.int32)[self.chunk]
        starts = self["start"]
        if ((runs[1:] > runs[:-1]) | ((runs[1:] == runs[:-1]) & (starts[1:] > starts[:-1]))).all():
            return np.arange(len(self))
        columns = np.stack([self["length"], starts, runs])
        order = np.lexsort(columns)
        return np.asarray(order[np.r_[True, np.diff(columns[:, order]).any(axis=0)]])

    def look_up(self, wanted: digests.Digests, places: np.ndarray, *, share: bool = False) -> np.ndarray:
        """For each digest, which of the calls at `places` has it and still holds, or -1.

        Equal digests take equal calls in turn. With `share`, they all take the first.
        """
        low = self["low"]
        if self.has_reads:
            places = places[np.isin(low[places], wanted[0])]
            places = places[self.holding(places)]
        if not share:
            return digests.match(wanted, places, low, self["high"])
        unique, inverse = np.unique(wanted, axis=1, return_inverse=True)
        return np.asarray(digests.match(unique, places, low, self["high"])[inverse.reshape(-1)])
