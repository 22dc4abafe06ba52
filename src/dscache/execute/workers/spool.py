"""Chunks that wait on a worker's own disk, and come to the parent a few at a time."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dscache.fs.files import modified
from dscache.store.chunks import Chunk
from dscache.tables import arrays

DELIVERY_BYTES = 32 << 20  # Or one chunk, if that is larger.
ABANDONED_SECONDS = 86400  # A parent that was killed fetches nothing.
_PREFIX = "dscache-spool-"


@dataclass(frozen=True)
class Outbox:
    folder: Path
    dask_worker: str | None  # Its address. Other executors cannot be told where to run a task.
    chunks: list[Chunk] = field(default_factory=list)

    @classmethod
    def new(cls) -> Outbox:
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            changes = [modified(Path(inside)) for inside, _, _ in os.walk(folder)]
            if changes and time.time() - max(changes) > ABANDONED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
        return cls(Path(tempfile.mkdtemp(prefix=_PREFIX)), _dask_worker())

    def next_delivery(self, whole: bool = False) -> Delivery:
        """Raises OSError on another machine."""
        sizes = np.array([chunk.size for chunk in self.chunks], np.int64)
        count = len(sizes) if whole else next(arrays.cuts(sizes, DELIVERY_BYTES), slice(0)).stop
        files, rest = [(chunk, chunk.path.read_bytes()) for chunk in self.chunks[:count]], self.chunks[count:]
        if not rest:
            self.discard()
        return Delivery(files, replace(self, chunks=rest) if rest else None)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True, repr=False)
class Delivery:
    files: list[tuple[Chunk, bytes]]
    rest: Outbox | None


def fetch(outbox: Outbox, nonce: str) -> Delivery | None:
    """None if this task has landed on another machine than the outbox."""
    with suppress(OSError):
        return outbox.next_delivery()
    return None


def _dask_worker() -> str | None:
    with suppress(KeyError, ValueError):
        return str(sys.modules["distributed"].get_worker().address)
    return None
