"""Saving to a local folder. New shards wait in a subfolder until the whole dataset is written."""

from __future__ import annotations

import ctypes
import gc
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa

from dscache.fs import contents, files
from dscache.save.existing import is_split_name
from dscache.save.format import PARTIAL, Shard
from dscache.save.target import Target
from dscache.store import locks
from dscache.store.streams import StreamFile, is_intact

_MOST_OTHER_FILES = 200  # A folder with more files than this besides shards is not copied for a swap.
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD on Linux. RENAME_EXCHANGE there, and RENAME_SWAP on macOS.


class LocalTarget(Target):
    path: Path

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), path.name)
        self.path = path
        self._sound: dict[tuple[str, str], str] = {}  # The checksums of the shards that were checked or written.
        self._in_use: set[str] = set()  # The files that could not be removed, as on Windows while they are mapped.

    def read(self, file: str) -> bytes | None:
        with self.writing(), suppress(FileNotFoundError, NotADirectoryError):
            return (self.path / file).read_bytes()
        return None

    def write(self, file: str, content: bytes) -> None:
        files.write_bytes(self.path / file, content)

    def names(self, folder: str) -> list[str]:
        with self.writing(), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.path / folder))
        return []

    def is_file(self, file: str) -> bool:
        return os.path.isfile(self.path / file)

    def remove(self, file: str) -> None:
        try:
            (self.path / file).unlink(missing_ok=True)
        except OSError:
            self._in_use.add(file)

    def remove_leftovers(self) -> None:
        """Those that are in use even now are listed in a file beside the folder, for the next save to try again."""
        listing = self._beside("-leftovers.json")
        noted = (files.read_json(listing) or {}).get("shards")
        leftovers = set(filter(_is_shard, [*self._in_use, *(noted if isinstance(noted, list) else ())])) - self.expected
        self._in_use.clear()
        if leftovers:
            gc.collect()  # A dataset that nothing refers to keeps its files mapped until it is collected.
        for file in leftovers:
            self.remove(file)
            if "/" in file:
                self.remove_if_empty(file.partition("/")[0])
        with suppress(OSError):
            if self._in_use:
                files.write_json(listing, {"shards": sorted(self._in_use)}, sync=False)
            elif noted is not None:
                listing.unlink()

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            (self.path / folder).rmdir()

    def new_shard(self, folder: str) -> StreamFile:
        return StreamFile(self.path / PARTIAL / folder)

    def add_shard(self, folder: str, shard: Shard, file: StreamFile) -> None:
        if not is_intact(self.path / folder / shard.filename, shard.size, shard.checksum):
            file.publish(self.path / PARTIAL / folder / shard.filename)
        self.write_note(folder, shard)
        self._sound[folder, shard.filename] = shard.checksum

    def install(self, folder: str, filename: str) -> None:
        (self.path / folder).mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            os.replace(self.path / PARTIAL / folder / filename, self.path / folder / filename)
            self._remember(folder, filename)

    def has_shard(self, folder: str, shard: Shard) -> bool:
        status = contents.status_of(self._find(folder, shard.filename))
        return status is not None and shard.size in (0, status.st_size)

    def is_sound(self, folder: str, shard: Shard) -> bool:
        if not is_intact(self._find(folder, shard.filename), shard.size, shard.checksum):
            return False
        self._sound[folder, shard.filename] = shard.checksum
        return True

    def open_shard(self, folder: str, shard: Shard) -> pa.NativeFile:
        return pa.memory_map(str(self._find(folder, shard.filename)))

    def writing(self) -> AbstractContextManager[None]:
        return files.writing(self.path, "choose another path")

    @contextmanager
    def _lock(self, on_wait: Callable[[str], None], *, writes: bool) -> Iterator[None]:
        with locks.exclusive(self._beside(".lock"), on_wait):  # Not in the cache: savers' caches may differ.
            shutil.rmtree(self._beside("-swap"), ignore_errors=True)  # Left by a save that was killed in a swap.
            yield

    def change_atomically(self, change: Callable[[Target], bool]) -> bool:
        """Apply `change` to a copy of the folder that is made of hard links, then swap the two folders."""
        spare = self._beside("-swap")
        try:
            if (
                sys.platform not in ("linux", "darwin")
                or Path.cwd().is_relative_to(self.path)
                or self._holds_much_else()
            ):
                return False
            temporary = shutil.ignore_patterns(f"*{files.TEMPORARY}")
            shutil.copytree(self.path, spare, symlinks=True, ignore=temporary, copy_function=os.link)
            return change(LocalTarget(spare)) and _exchange(spare, self.path)
        except OSError:
            return False
        finally:
            shutil.rmtree(spare, ignore_errors=True)
            for folder, filename in self._sound:
                self._remember(folder, filename)

    def _holds_much_else(self) -> bool:
        """Whether the folder has too many files besides shards to link them all for a swap."""
        found = (name for folder, _, names in os.walk(self.path) if PARTIAL not in folder for name in names)
        others = (name for name in found if not name.endswith((".arrow", ".parquet")))
        return len(list(islice(others, _MOST_OTHER_FILES + 1))) > _MOST_OTHER_FILES

    def _beside(self, ending: str) -> Path:
        """The path of a hidden file or folder of ours, next to the dataset's folder."""
        return self.path.parent / f".{self.path.name}.dscache{ending}"

    def _find(self, folder: str, filename: str) -> Path:
        """A shard's path: among the waiting shards if it is there, and otherwise in its split's folder."""
        waiting = self.path / PARTIAL / folder / filename
        return waiting if waiting.exists() else self.path / folder / filename

    def _remember(self, folder: str, filename: str) -> None:
        """Cache a shard's checksum again after a move or a link has changed its stamp, so that it need not be read."""
        path = self._find(folder, filename)
        if (checksum := self._sound.get((folder, filename))) and (status := contents.status_of(path)):
            contents.remember(path, status, checksum)


def _is_shard(file: object) -> bool:
    """Whether a value names a shard, or what `datasets` cached beside one, in a dataset's folder or a split's."""
    folder, _, name = str(file).rpartition("/")
    return name.endswith((".arrow", ".parquet")) and is_split_name(name) and (not folder or is_split_name(folder))


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one system call. Returns False where the system cannot."""
    first, second = os.fsencode(one), os.fsencode(other)
    with suppress(AttributeError, OSError, TypeError):  # The system has no such call.
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(first, second, _EXCHANGE)
        return not ctypes.CDLL(None).renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE)
    return False
