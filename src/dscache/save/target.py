"""Where a save goes. `local.py` and `remote.py` are the two kinds of place."""

from __future__ import annotations

import json
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import pyarrow as pa

from dscache.fs.files import digest_json
from dscache.save.format import PARTIAL, SHARD_NOTE, Json, SavedSplit, Shard


class ShardFile(Protocol):
    """A shard that is being written, on the local disk."""

    size: int

    @property
    def checksum(self) -> str: ...
    def write(self, data: bytes) -> None: ...


class Target(ABC):
    """Files are named from the dataset's folder, with `/`. A split is the name of its folder."""

    location: str  # Safe to show.
    name: str

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def read(self, file: str) -> bytes | None:
        """None only if there is no such file, whatever a listing says."""

    @abstractmethod
    def write_json(self, file: str, value: Json) -> None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """A listing can lag: it may lack a new file, and still have one that was removed."""

    @abstractmethod
    def is_file(self, file: str) -> bool: ...

    @abstractmethod
    def remove(self, file: str) -> None:
        """What cannot be removed stays."""

    @abstractmethod
    def remove_if_empty(self, folder: str) -> None: ...

    @abstractmethod
    def new_shard(self, split: str) -> AbstractContextManager[Any]:
        """Gives a `ShardFile`, which is gone after the block unless `add_shard` took it."""

    @abstractmethod
    def add_shard(self, split: str, shard: Shard, file: Any) -> None:
        """Keep a finished shard and its note, where it is not yet part of the dataset."""

    @abstractmethod
    def install(self, split: str, filename: str) -> None:
        """Put an added shard where `state.json` will name it."""

    @abstractmethod
    def has_shard(self, split: str, shard: Shard) -> bool:
        """Whether it is there, added or installed, and has its size if that is known."""

    @abstractmethod
    def is_sound(self, split: str, shard: Shard) -> bool: ...

    @abstractmethod
    def record_batches(self, split: str, shard: Shard) -> Iterator[pa.RecordBatch]: ...

    @abstractmethod
    def writing(self) -> AbstractContextManager[None]:
        """Turns an error of the local disk into a message with a fix."""

    def locked(self, on_wait: Callable[[str], None]) -> AbstractContextManager[None]:
        return nullcontext()

    def look_again(self) -> None:  # noqa: B027
        """Forget what was seen of the files, which someone else may have changed since."""

    def renew_downloads(self, splits: dict[str, SavedSplit]) -> None:  # noqa: B027
        """After a save, keep `datasets.load_from_disk` from opening an earlier copy of these splits."""

    def change_atomically(self, change: Callable[[Target], bool]) -> bool:
        """Make a change of many files so that nobody sees a part of it. False if this place or `change` cannot."""
        return False

    def read_json(self, file: str) -> Json | None:
        """None if the file is missing or holds no JSON object."""
        try:
            value = json.loads(self.read(file) or b"")
        except ValueError:
            return None
        return value if isinstance(value, dict) else None

    def read_sealed(self, file: str) -> Json | None:
        body = self.read_json(file)
        return body if body and body.pop("seal", None) == digest_json(body) else None

    def write_sealed(self, file: str, body: Json) -> None:
        self.write_json(file, {"seal": digest_json(body), **body})

    def write_note(self, split: str, shard: Shard) -> None:
        self.write_sealed(posixpath.join(PARTIAL, split, shard.filename + SHARD_NOTE), shard.note())
