"""Saving to an fsspec URL, through the client in `fs/client.py`.

Moving an object would copy it, so each shard is uploaded under its final name, and becomes part of the dataset when
`state.json` names it. Listings can lag behind writes, so JSON files are read by name, and the save remembers what it
wrote itself.
"""

from __future__ import annotations

import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dscache.errors import StorageError
from dscache.fs import files
from dscache.fs.client import Address, Client, RemoteError
from dscache.save.format import INFO, STATE, SavedSplit, Shard
from dscache.save.target import Target
from dscache.store.streams import HashedFile
from dscache.tables import hf

Result = TypeVar("Result")
_STOCK_SHARD_BYTES = 500_000_000  # What is assumed, for its time limit, of a shard whose size is not recorded.


def _local_copy() -> HashedFile:
    """A temporary file for a shard that is being uploaded or downloaded. It has no name, so a kill leaves nothing."""
    return HashedFile(tempfile.TemporaryFile(prefix="dscache-"))


class UrlTarget(Target):
    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._client = Client(Address(url, storage_options), patient=True)
        super().__init__(str(self._client), posixpath.basename(str(self._client)))
        self._listings: dict[str, dict[str, int | None]] = {}
        self._records: dict[str, bytes | None] = {}  # The JSON files that this save wrote. None for one it removed.
        self._root = self._ask(self._client.path_of, "")

    def read(self, file: str) -> bytes | None:
        def request() -> bytes | None:
            try:
                return self._client.read(file)
            except Exception as error:  # Not every driver raises FileNotFoundError for a missing file.
                if is_listed or isinstance(error, ConnectionError | TimeoutError):
                    raise
                return None

        if file in self._records:
            return self._records[file]
        is_listed = self.is_file(file)
        return self._ask(request)

    def write(self, file: str, content: bytes) -> None:
        self._listings.clear()
        self._ask(self._client.write_bytes, file, content, size=len(content))
        self._records[file] = content

    def names(self, folder: str) -> list[str]:
        inside = posixpath.join(folder, "")
        written = (file for file, content in self._records.items() if content and file.startswith(inside))
        names = {*self._listing(folder), *(file.removeprefix(inside).partition("/")[0] for file in written)}
        return sorted(name for name in names if self._records.get(inside + name, b"") is not None)

    def is_file(self, file: str) -> bool:
        if file in self._records:
            return self._records[file] is not None
        if not file:
            return self._ask(self._client.is_file, file)
        return self._listed_size(file) is not None

    def remove(self, file: str) -> None:
        with suppress(StorageError):
            self._ask(self._client.remove, file)
            self._records[file] = None

    def remove_if_empty(self, folder: str) -> None:
        with suppress(StorageError):
            if not self._ask(self._client.children, folder):
                self._ask(self._client.remove_empty_folders, folder)

    def new_shard(self, folder: str) -> HashedFile:
        return _local_copy()

    def add_shard(self, folder: str, shard: Shard, file: HashedFile) -> None:
        """Upload a shard. Its note is written first, so that a shard of an unfinished save is always known as such."""
        is_there = self.is_sound(folder, shard)  # Not uploaded again, since the saved dataset may be using it.
        self.write_note(folder, shard)
        file.file.seek(0)
        if not is_there:
            name = posixpath.join(folder, shard.filename)
            self._listings.clear()
            self._ask(self._client.upload_stream, file.file, name, size=shard.size)
            self.expected.add(name)
        file.file.close()

    def install(self, folder: str, filename: str) -> None:
        pass

    def has_shard(self, folder: str, shard: Shard) -> bool:
        """Whether a shard is there.

        The listing decides if it shows what is expected, and otherwise its last byte is requested.
        """
        file = posixpath.join(folder, shard.filename)
        size = self._listed_size(file)
        is_listed = size is not None and shard.size in (0, size)
        if is_listed == (file in self.expected):
            return is_listed
        with suppress(StorageError):
            return len(self._ask(self._client.read, file, shard.size + 1, max(shard.size - 1, 0)) or b"") == 1
        return False

    def is_sound(self, folder: str, shard: Shard) -> bool:
        """Whether a shard has the right size. Its name holds its checksum, but checking that would take a download."""
        return bool(shard.size) and self.has_shard(folder, shard)

    @contextmanager
    def open_shard(self, folder: str, shard: Shard) -> Iterator[Any]:
        file = posixpath.join(folder, shard.filename)
        with _local_copy() as copy:
            self._ask(self._client.download_stream, file, copy, size=shard.size or _STOCK_SHARD_BYTES)
            if shard.checksum and copy.checksum != shard.checksum:
                raise StorageError(f"{self}/{file} is damaged. Remove it, and save again.")
            copy.file.seek(0)
            yield copy.file

    def writing(self) -> AbstractContextManager[None]:
        return files.writing(Path(tempfile.gettempdir()), "lower max_shard_size, or set TMPDIR to another folder")

    def look_again(self) -> None:
        self._listings.clear()

    def renew_downloads(self, splits: dict[str, SavedSplit]) -> None:
        """Make `datasets.load_from_disk` in this process open the new dataset, and not an earlier download.

        `datasets` puts a second download into a subfolder of the first, and then reads the first one's JSON files
        again. So those are rewritten to point into that subfolder. The old shards stay, since a dataset may be using
        them.
        """
        self._client.address.forget_shared_listings()
        for split, saved in splits.items():
            if (folder := Path(hf.download_folder(posixpath.join(self._root, split).rstrip("/")))).is_dir():
                shards = [{"filename": f"{folder.name}/{name}"} for name in saved.filenames]
                files.write_json(folder / INFO, saved.info)
                files.write_json(folder / STATE, {**saved.state, "_data_files": shards})

    def _listed_size(self, file: str) -> int | None:
        return self._listing(posixpath.dirname(file)).get(posixpath.basename(file))

    def _listing(self, folder: str) -> dict[str, int | None]:
        """The size of each file in a folder, and None for each subfolder. One request serves all its shards."""
        if folder not in self._listings:
            found = self._ask(self._client.children, folder)
            self._listings[folder] = found or {}
        return self._listings[folder]

    def _ask(self, request: Callable[..., Result], *arguments: object, size: int = 0) -> Result:
        """Make a request that moves `size` bytes, and word its failure as the failure of a save."""
        try:
            return self._client.ask(lambda: request(*arguments), size=size)
        except RemoteError as error:
            fix = "Check the URL, the connection and the credentials. Finished shards are kept."
            if error.cause.startswith(("ImportError", "ModuleNotFoundError")):
                fix = "Install its fsspec driver, as with `pip install s3fs` or `pip install gcsfs`."
            raise StorageError(f"Cannot save to {self}: {error.cause}. {fix}") from None
