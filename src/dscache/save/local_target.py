"""Saving to a local folder. New shards wait in a subfolder until the whole dataset is written."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path

import pyarrow as pa

from dscache.errors import BadValue
from dscache.fs import contents, files
from dscache.save.format import PARTIAL, Json, Shard
from dscache.save.target import Target
from dscache.store import locks
from dscache.store.streams import StreamFile, is_intact, read_batches

_MOST_OTHER_FILES = 200  # A folder with more files than this besides shards is not copied for a swap.
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD on Linux. RENAME_EXCHANGE there, and RENAME_SWAP on macOS.
_saving_to: ContextVar[tuple[Path, ...]] = ContextVar("saving_to", default=())


class LocalTarget(Target):
    def __init__(self, path: Path) -> None:
        self.path, self.location, self.name = path, str(path), path.name
        self._sound: dict[tuple[str, str], str] = {}  # The checksums of the shards that were checked or written.

    def read(self, file: str) -> bytes | None:
        with self.writing(), suppress(FileNotFoundError, NotADirectoryError):
            return (self.path / file).read_bytes()
        return None

    def write_json(self, file: str, value: Json) -> None:
        files.write_json(self.path / file, value)

    def names(self, folder: str) -> list[str]:
        return [path.name for path in files.listed(self.path / folder)]

    def is_file(self, file: str) -> bool:
        return os.path.isfile(self.path / file)

    def remove(self, file: str) -> None:
        with suppress(OSError):  # Windows keeps a file that is still mapped.
            (self.path / file).unlink()

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            (self.path / folder).rmdir()

    def new_shard(self, split: str) -> StreamFile:
        return StreamFile(self.path / PARTIAL / split)

    def add_shard(self, split: str, shard: Shard, file: StreamFile) -> None:
        if not is_intact(self.path / split / shard.filename, shard.size, shard.checksum):
            file.publish(self.path / PARTIAL / split / shard.filename)
        self.write_note(split, shard)
        self._sound[split, shard.filename] = shard.checksum

    def install(self, split: str, filename: str) -> None:
        (self.path / split).mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            os.replace(self.path / PARTIAL / split / filename, self.path / split / filename)
            self._remember(split, filename)

    def has_shard(self, split: str, shard: Shard) -> bool:
        status = contents.status_of(self._find(split, shard.filename))
        return status is not None and shard.size in (0, status.st_size)

    def is_sound(self, split: str, shard: Shard) -> bool:
        if not is_intact(self._find(split, shard.filename), shard.size, shard.checksum):
            return False
        self._sound[split, shard.filename] = shard.checksum
        return True

    def record_batches(self, split: str, shard: Shard) -> Iterator[pa.RecordBatch]:
        return iter(read_batches(self._find(split, shard.filename)))

    def writing(self) -> AbstractContextManager[None]:
        return files.writing(self.path, "choose another path")

    @contextmanager
    def locked(self, on_wait: Callable[[str], None]) -> Iterator[None]:
        if self.path in _saving_to.get():
            raise BadValue(f"The source of a save to {self} itself saves there. Give one of the two another folder.")
        token = _saving_to.set((*_saving_to.get(), self.path))
        try:
            with locks.exclusive(self._beside(".lock"), on_wait):  # Not in the cache: savers' caches may differ.
                shutil.rmtree(self._beside("-swap"), ignore_errors=True)  # Left by a save that was killed in a swap.
                yield
        finally:
            _saving_to.reset(token)

    def change_atomically(self, change: Callable[[Target], bool]) -> bool:
        """Apply `change` to a copy of the folder that is made of hard links, then swap the two folders."""
        spare = self._beside("-swap")
        try:
            if Path.cwd().is_relative_to(self.path) or self._holds_much_else():
                return False
            shutil.copytree(self.path, spare, symlinks=True, copy_function=os.link)
            return change(LocalTarget(spare)) and _exchange(spare, self.path)
        except OSError:
            return False
        finally:
            shutil.rmtree(spare, ignore_errors=True)
            for split, filename in self._sound:
                self._remember(split, filename)

    def _holds_much_else(self) -> bool:
        """Whether the folder has too many files besides shards to link them all for a swap."""
        found = (name for folder, _, names in os.walk(self.path) if PARTIAL not in folder for name in names)
        others = (name for name in found if not name.endswith(".arrow"))
        return len(list(islice(others, _MOST_OTHER_FILES + 1))) > _MOST_OTHER_FILES

    def _beside(self, ending: str) -> Path:
        """The path of a hidden file or folder of ours, next to the dataset's folder."""
        return self.path.parent / f".{self.path.name}.dscache{ending}"

    def _find(self, split: str, filename: str) -> Path:
        """A shard's path: among the waiting shards if it is there, and otherwise in its split's folder."""
        waiting = self.path / PARTIAL / split / filename
        return waiting if waiting.exists() else self.path / split / filename

    def _remember(self, split: str, filename: str) -> None:
        """Cache a shard's checksum again after a move or a link has changed its stamp, so that it need not be read."""
        path = self._find(split, filename)
        if (checksum := self._sound.get((split, filename))) and (status := contents.status_of(path)):
            contents.remember(path, status, checksum)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one system call. Returns False where the system cannot."""
    first, second = os.fsencode(one), os.fsencode(other)
    with suppress(AttributeError, OSError, TypeError):  # The system has no such call.
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(first, second, _EXCHANGE)
        return not ctypes.CDLL(None).renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE)
    return False
