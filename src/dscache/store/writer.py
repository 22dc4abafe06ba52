"""All that running calls know of the cache: somewhere to commit."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from dscache.observe.reads import Read
from dscache.store import chunks
from dscache.store.cache import Version
from dscache.store.chunks import Chunk, Content
from dscache.store.format import RunId
from dscache.store.merge import merge_small


@dataclass(frozen=True)
class Writer:
    """Commits the chunks of one run. It can be sent to a worker."""

    version: Version
    run: RunId = field(default_factory=lambda: RunId(time.time_ns()))

    def commit(self, contents: Sequence[Content], reads: Sequence[Read]) -> Chunk:
        return chunks.write_chunk(self.version, self.run, contents, reads)

    def tidy(self, written: list[Chunk]) -> list[Chunk]:
        """The same calls in the same order, in fewer files if there are many."""
        return merge_small(self.version, written)

    def written(self) -> list[Chunk]:
        """This run's chunks, also those that a worker committed on its way out."""
        found = map(chunks.read_chunk, chunks.manifests(self.version))
        return [chunk for chunk in found if chunk and chunk.run == self.run]

    def keeping_digests(self) -> AbstractContextManager[None]:
        return self.version.cache.keeping_digests()
