"""Writes and reads Arrow stream files, which appear whole and with a checksum, or not at all."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import pyarrow as pa
import xxhash

from dscache.fs.contents import digest_file, remember
from dscache.fs.files import flush, temporary_in

WRITE_BACK_BYTES = 4 << 20
File = TypeVar("File", bound="HashedFile")


class HashedFile:
    """An open file for Arrow to write to, which keeps the size and the checksum of what it was given."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self._hasher = file, 0, xxhash.xxh3_128()

    def __enter__(self: File) -> File:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self.file.close()

    @property
    def checksum(self) -> str:
        return self._hasher.hexdigest()

    def write(self, data: bytes) -> None:
        self._hasher.update(data)
        self.size += self.file.write(data)


class StreamFile(HashedFile):
    """A file under a temporary name until `publish`. Leaving the `with` block before that removes it."""

    def __init__(self, folder: Path) -> None:
        self._path, self._sent = temporary_in(folder), 0
        super().__init__(open(self._path, "wb", buffering=1 << 18))  # noqa: SIM115

    def __exit__(self, *_: object) -> None:
        for step in (self.file.close, self._path.unlink):
            with suppress(OSError):
                step()

    def write(self, data: bytes) -> None:
        super().write(data)
        if self.size - self._sent > WRITE_BACK_BYTES and sys.platform == "linux":
            with suppress(OSError):  # This starts the disk on pages that are still dirty, so the sync waits less.
                os.posix_fadvise(self.file.fileno(), self._sent, self.size - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = self.size

    def append(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], *, compress: bool = False) -> None:
        """Write one whole stream."""
        options = pa.ipc.IpcWriteOptions(compression="zstd" if compress else None, use_threads=False)
        writer = pa.ipc.new_stream(self, schema, options=options)
        for batch in batches:
            writer.write_batch(batch)
        writer.close()

    def publish(self, path: Path, *, sync: bool = True) -> None:
        """Give the file its final name. Without `sync`, the first later process that uses it syncs and checks it."""
        if is_intact(path, self.size, self.checksum):
            return  # Someone may have it mapped, and it is the same.
        if sync:
            flush(self.file)
        self.file.close()
        os.replace(self._path, path)
        remember(path, os.stat(path), self.checksum, is_synced=sync)


def is_intact(path: Path, size: int, checksum: str) -> bool:
    try:
        if (status := os.stat(path)).st_size != size:
            return False
        return digest_file(path, status) == checksum
    except OSError:
        return False


def read_stream(path: Path, offset: int = 0, columns: list[int] | None = None) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        file.seek(offset)
        return pa.ipc.open_stream(
            file, options=pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
        ).read_all()


def read_batches(path: Path) -> list[pa.RecordBatch]:
    with pa.memory_map(str(path)) as file:
        return list(pa.ipc.open_stream(file))
