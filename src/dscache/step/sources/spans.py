"""Sets of calls, each call given by the positions of its rows in the input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dscache.tables import arrays

WINDOW = arrays.WINDOW  # Calls are listed one by one only this many at a time.


@dataclass(frozen=True)
class Spans:
    """A set of calls of any size, stored as runs so that it takes little memory.

    Each row of `runs` is a start, a stop and a size. It stands for calls of that size, of which the last may be
    shorter. Listed one by one, calls are an array with a start and a stop in each row.
    """

    runs: np.ndarray

    @classmethod
    def of_runs(cls, runs: Iterable[tuple[int, int, int]]) -> Spans:
        return cls(np.array([run for run in runs if run[0] < run[1]], np.int64).reshape(-1, 3))

    @classmethod
    def of(cls, calls: np.ndarray) -> Spans:
        """Compress calls that are listed one by one."""
        if not len(calls):
            return cls.of_runs([])
        sizes = calls[:, 1] - calls[:, 0]
        goes_on = (calls[1:, 0] == calls[:-1, 1]) & (sizes[1:] == sizes[:-1])
        firsts = np.flatnonzero(np.r_[True, ~goes_on])
        lasts = np.r_[firsts[1:], len(calls)] - 1
        return cls(np.stack([calls[firsts, 0], calls[lasts, 1], sizes[firsts]], 1))

    @classmethod
    def joined(cls, parts: Iterable[Spans]) -> Spans:
        """Join several sets of calls, in order of position."""
        runs = np.concatenate([np.zeros((0, 3), np.int64), *(part.runs for part in parts)])
        return cls(runs[np.argsort(runs[:, 0], kind="stable")])

    @cached_property
    def _calls_before(self) -> np.ndarray:
        starts, stops, sizes = self.runs.T
        return arrays.running(-((starts - stops) // sizes))

    def __len__(self) -> int:
        return int(self._calls_before[-1])

    @property
    def rows(self) -> int:
        return int((self.runs[:, 1] - self.runs[:, 0]).sum())

    def pick(self, numbers: np.ndarray) -> np.ndarray:
        """List the calls with these numbers one by one."""
        run = 0 if len(self.runs) == 1 else np.searchsorted(self._calls_before, numbers, side="right") - 1
        starts, stops, sizes = (column[run] for column in self.runs.T)
        firsts = starts + (numbers - self._calls_before[run]) * sizes
        return np.stack([firsts, np.minimum(firsts + sizes, stops)], 1)

    def listed(self, first: int = 0, stop: int | None = None) -> np.ndarray:
        return self.pick(np.arange(first, len(self) if stop is None else min(stop, len(self))))

    def spread(self, count: int) -> np.ndarray:
        """List at most `count` calls, evenly spread from the first to the last."""
        return self.pick(np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(np.int64))

    def windows(self, first: int = 0, stop: int | None = None, size: int = WINDOW) -> Iterator[np.ndarray]:
        stop = len(self) if stop is None else stop
        for start in range(first, stop, size):
            yield self.listed(start, min(start + size, stop))

    def runs_at(self, positions: np.ndarray) -> np.ndarray:
        """The last run that starts at or before each position, or else the first."""
        return np.asarray(self.runs[np.maximum(np.searchsorted(self.runs[:, 0], positions, side="right") - 1, 0)])

    def count_before(self, position: int) -> int:
        """How many calls start before a position."""
        run = int(np.searchsorted(self.runs[:, 0], position)) - 1
        if run < 0:
            return 0
        start, stop, size = self.runs[run].tolist()
        return int(self._calls_before[run] - (start - min(position, stop)) // size)

    def from_position(self, position: int) -> Spans:
        """The calls that start at a position or later."""
        runs = self.runs[self.runs[:, 1] > position].copy()
        if len(runs) and runs[0, 0] < position:
            runs[0, 0] -= (runs[0, 0] - position) // runs[0, 2] * runs[0, 2]
        return Spans(runs[runs[:, 0] < runs[:, 1]])


def halves(calls: np.ndarray) -> np.ndarray:
    """Split each of the listed calls into two."""
    middles = calls.sum(axis=1) // 2
    return np.stack([calls[:, 0], middles, middles, calls[:, 1]], 1).reshape(-1, 2)
