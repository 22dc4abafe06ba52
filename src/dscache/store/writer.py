"""The writer, through which running calls commit their chunks. It is all that they know of the cache."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from dscache.errors import DscacheError
from dscache.fs.files import removed_after, temporary_in, write_sealed, writing
from dscache.observe.reads import Read
from dscache.store import chunks
from dscache.store.cache import Cache, Version
from dscache.store.chunks import Chunk, Content
from dscache.store.format import RunId, dump_manifest
from dscache.store.merge import merge_small
from dscache.store.streams import StreamFile


@dataclass(frozen=True)
class Ticket:
    """A file that exists while a step runs. A worker that sees it can commit, and stops when it is gone."""

    _path: str

    def is_valid(self) -> bool:
        return os.access(self._path, os.W_OK)


@dataclass(frozen=True)
class Writer:
    """Commits the chunks of one run. It can be sent to a worker."""

    version: Version
    run: RunId = field(default_factory=lambda: RunId(time.time_ns()))

    def commit(self, contents: Sequence[Content], reads: Sequence[Read]) -> Chunk:
        return chunks.write_chunk(self.version, self.run, contents, reads)

    def tidy(self, written: list[Chunk]) -> list[Chunk]:
        """Merge the chunks that this run has written into fewer files, if there are many."""
        return merge_small(self.version, written)

    def written(self) -> list[Chunk]:
        """This run's chunks, also those that a worker committed on its way out."""
        return [chunk for chunk in chunks.read_chunks(self.version) if chunk.run == self.run]

    def commit_file(self, written: Chunk, content: bytes) -> Chunk:
        """Take a chunk that a worker has written on a disk of its own."""
        chunk = replace(written, run=self.run, folder=self.version.chunks)
        with writing(self.version.cache.root), StreamFile(chunk.folder) as file:
            file.write(content)
            if (file.size, file.checksum) != (chunk.size, chunk.checksum):
                raise DscacheError(
                    "What a worker sent back does not match its checksum, so its disk or the network has damaged it. "
                    "Finished calls are kept, so run the step again."
                )
            file.publish(chunk.path)
            write_sealed(chunk.manifest, dump_manifest(chunk))
        return chunk

    def aside(self, folder: Path) -> Writer:
        """A writer of the same run into another folder, for a worker that cannot see the cache."""
        return replace(self, version=Cache(folder).version(self.version.key))

    @contextmanager
    def ticket(self) -> Iterator[Ticket]:
        with writing(self.version.cache.root):
            path = temporary_in(self.version.chunks)
            path.write_bytes(b"")
        with removed_after(path):
            yield Ticket(str(path))

    def keeping_digests(self) -> AbstractContextManager[None]:
        return self.version.cache.keeping_digests()
