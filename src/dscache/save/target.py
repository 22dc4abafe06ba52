"""The interface to where a save goes. `local_target.py` implements it for a folder, and `url_target.py` for a URL."""

from __future__ import annotations

import json
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from dscache.errors import BadValue
from dscache.fs.files import digest_json
from dscache.save.format import PARTIAL, ROOT, SHARD_NOTE, Json, SavedSplit, Shard
from dscache.store.streams import HashedFile

_saving_to: ContextVar[tuple[str, ...]] = ContextVar("saving_to", default=())


class Target(ABC):
    """The folder or URL of a saved dataset. Files are named relative to it, with `/`."""

    path: Path | None = None  # Set if it is a local folder.

    def __init__(self, location: str, name: str) -> None:
        self.location, self.name = location, name  # Both are safe to show.
        self.expected: set[str] = set()  # The shards that should be there: the saved dataset's, and this save's.

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def read(self, file: str) -> bytes | None:
        """A file's bytes, or None if there is no such file. This does not rely on a listing, which may lag."""

    @abstractmethod
    def write(self, file: str, content: bytes) -> None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names in a folder. The listing may lag: it can lack a new file, or still show a removed one."""

    @abstractmethod
    def is_file(self, file: str) -> bool: ...

    @abstractmethod
    def remove(self, file: str) -> None:
        """Remove a file if possible. Failing to is no error."""

    @abstractmethod
    def remove_if_empty(self, folder: str) -> None: ...

    @abstractmethod
    def new_shard(self, folder: str) -> HashedFile:
        """Open a local file for a `with` block. It is discarded afterwards, unless `add_shard` was given it."""

    @abstractmethod
    def add_shard(self, folder: str, shard: Shard, file: Any) -> None:
        """Store a finished shard and its note, without making it part of the dataset yet."""

    @abstractmethod
    def install(self, folder: str, filename: str) -> None:
        """Move a shard that `add_shard` stored to where the dataset will name it."""

    @abstractmethod
    def has_shard(self, folder: str, shard: Shard) -> bool:
        """Whether a shard's file is there, installed or not, with the right size if that is known."""

    @abstractmethod
    def is_sound(self, folder: str, shard: Shard) -> bool:
        """Whether a shard's file is undamaged, and so can be reused."""

    @abstractmethod
    def open_shard(self, folder: str, shard: Shard) -> AbstractContextManager[Any]:
        """Open a shard's file for a `with` block, in which Arrow can read it."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[None]:
        """Turn an error of the local disk in a `with` block into a message that names the fix."""

    @abstractmethod
    def _lock(self, on_wait: Callable[[str], None], *, writes: bool) -> AbstractContextManager[None]: ...

    @contextmanager
    def locked(self, on_wait: Callable[[str], None], *, writes: bool) -> Iterator[None]:
        """Keep other saves to this target waiting during a `with` block. `writes` is False for one that only looks."""
        if self.location in _saving_to.get():
            raise BadValue(f"The source of a save to {self} itself saves there. Give one of the two another folder.")
        token = _saving_to.set((*_saving_to.get(), self.location))
        try:
            with self._lock(on_wait, writes=writes):
                yield
        finally:
            _saving_to.reset(token)

    def check_lock(self) -> None:  # noqa: B027
        """Raise if another save has taken over the lock."""

    def remove_leftovers(self) -> None:  # noqa: B027
        """After a save, try again to remove the old shards that were in use, unless they are `expected` again."""

    def look_again(self) -> None:  # noqa: B027
        """Forget cached listings, since someone else may have changed the files."""

    def renew_downloads(self, splits: dict[str, SavedSplit]) -> None:  # noqa: B027
        """After a save, keep `datasets.load_from_disk` from opening an earlier download of these splits."""

    def change_atomically(self, change: Callable[[Target], bool]) -> bool:
        """Apply `change` so that no reader sees a part of it.

        Returns False, with nothing changed, if that cannot be done.
        """
        return False

    def has_unfinished_save(self) -> bool:
        """Whether a save has left files that it would have removed at its end."""
        return PARTIAL in self.names(ROOT)

    def write_json(self, file: str, value: Json) -> None:
        self.write(file, json.dumps(value).encode())

    def read_json(self, file: str) -> Json | None:
        """The object in a JSON file, or None if the file is missing or holds anything else."""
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

    def write_note(self, folder: str, shard: Shard) -> None:
        """Record a finished shard, so that a save which resumes can reuse it."""
        self.write_sealed(posixpath.join(PARTIAL, folder, shard.filename + SHARD_NOTE), shard.note())
