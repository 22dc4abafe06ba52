"""Saving to an fsspec URL, or to a mounted bucket that cannot rename, through the client in `fs/client.py`.

Moving an object would copy it, so each shard is uploaded under its final name, and becomes part of the dataset when
`state.json` or the card names it. Listings can lag behind writes, so those are read by name, and the save remembers
what it wrote itself.
"""

from __future__ import annotations

import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dscache.errors import StorageError
from dscache.fs import files, hub
from dscache.fs.address import Address
from dscache.fs.client import Client, RemoteError
from dscache.save.format import INFO, PARTIAL, STATE, SavedSplit, Shard
from dscache.save.target import Target
from dscache.save.url_lock import UrlLock
from dscache.store.streams import HashedFile
from dscache.tables import hf

Result = TypeVar("Result")
_STOCK_SHARD_BYTES = 500_000_000  # What is assumed, for its time limit, of a shard whose size is not recorded.


def _local_copy() -> HashedFile:
    """A temporary file for a shard that is being uploaded or downloaded. It has no name, so a kill leaves nothing."""
    return HashedFile(tempfile.TemporaryFile(prefix="dscache-"))


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except RemoteError as error:
        if not error.is_refusal:
            raise


class UrlTarget(Target):
    def __init__(self, url: str | Path, storage_options: Mapping[str, Any]) -> None:
        self._client = Client(Address(str(url), storage_options), patient=True)
        super().__init__(str(self._client), posixpath.basename(str(self._client)))
        self.path = url if isinstance(url, Path) else None
        self._listings: dict[str, dict[str, int | None]] = {}
        self._records: dict[str, bytes | None] = {}  # The small files that this save wrote. None for one it removed.
        self._held: UrlLock | None = None
        if hub.is_repository(str(url)):
            raise StorageError(
                f'Cannot save to {self}: {hub.REPOSITORY}. Or save to a local folder with format="parquet", and '
                "send that with `hf upload`."
            )
        self._root = self._ask(self._client.path_of, "")
        if problem := self._client.address.missing_driver():
            raise StorageError(f"Cannot save to {self}: {problem}.")

    def read(self, file: str) -> bytes | None:
        if file in self._records:
            return self._records[file]
        return self._ask(self._client.read if self.is_file(file) else self._client.read_if_there, file)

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
        file.file.flush()  # Here a full disk is seen as this machine's.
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
            self._ask(self._download, file, copy, size=shard.size or _STOCK_SHARD_BYTES)
            if shard.checksum and copy.checksum != shard.checksum:
                raise StorageError(f"{self}/{file} is damaged. Remove it, and save again.")
            copy.file.seek(0)
            yield copy.file

    def writing(self) -> AbstractContextManager[None]:
        return files.writing(Path(tempfile.gettempdir()), "lower max_shard_size, or set TMPDIR to another folder")

    def has_unfinished_save(self) -> bool:
        """A store may go on listing folders that were emptied and files that were removed, so one must be read."""

        def has_file(folder: str) -> bool:
            inside = (posixpath.join(folder, name) for name in self.names(folder))
            return any(self.read(name) is not None if self.is_file(name) else has_file(name) for name in inside)

        return super().has_unfinished_save() and has_file(PARTIAL)

    @contextmanager
    def _lock(self, on_wait: Callable[[str], None], *, writes: bool) -> Iterator[None]:
        """The lock lies beside the dataset if it may, since `load_from_disk` fails if a file inside vanishes."""
        is_top = self._root == self._client.address.bucket_of(self._root)
        names = [*([] if is_top else [f"../.{posixpath.basename(self._root)}.dscache"]), ".dscache"]
        with ExitStack() as at_exit:
            at_exit.callback(self._client.close)
            for name in names if writes else ():
                at_exit.callback((lock := UrlLock(self._client, name)).release)
                with self._failing_as_a_save(), _unless_refused():  # A reader can still have a hit.
                    lock.acquire(on_wait)
                    self._held = lock
                    break
            self.look_again()
            yield
            self._ask(self._client.forget_shared_listings)

    def check_lock(self) -> None:
        with self._failing_as_a_save():
            if self._held and not self._held.is_held():
                raise StorageError(
                    f"Another save took over {self} while this one was held up. Save again to replace it."
                )

    def look_again(self) -> None:
        self._listings.clear()

    def renew_downloads(self, splits: dict[str, SavedSplit]) -> None:
        """Make `datasets.load_from_disk` in this process open the new dataset, and not an earlier download.

        `datasets` puts a second download into a subfolder of the first, and then reads the first one's JSON files
        again. So those are rewritten to point into that subfolder. The old shards stay, since a dataset may be using
        them.
        """
        for split, saved in splits.items():
            if (folder := Path(hf.download_folder(posixpath.join(self._root, split).rstrip("/")))).is_dir():
                shards = [{"filename": f"{folder.name}/{name}"} for name in saved.filenames]
                files.write_json(folder / INFO, saved.info)
                files.write_json(folder / STATE, {**saved.state, "_data_files": shards})

    def _download(self, file: str, copy: HashedFile) -> None:
        for block in self._client.blocks_of(file):
            with self.writing():
                copy.write(block)

    def _listed_size(self, file: str) -> int | None:
        return self._listing(posixpath.dirname(file)).get(posixpath.basename(file))

    def _listing(self, folder: str) -> dict[str, int | None]:
        """The size of each file in a folder, and None for each subfolder. One request serves all its shards."""
        if folder not in self._listings:
            found = self._ask(self._client.children, folder)
            self._listings[folder] = found or {}
        return self._listings[folder]

    def _ask(self, request: Callable[..., Result], *arguments: object, size: int = 0) -> Result:
        """Make a request that moves `size` bytes."""
        with self._failing_as_a_save():
            return self._client.ask(lambda: request(*arguments), size=size)

    @contextmanager
    def _failing_as_a_save(self) -> Iterator[None]:
        try:
            yield
        except RemoteError as error:
            check = (
                "the path, its permissions and the free space"
                if self.path
                else "the URL, the connection and the credentials"
            )
            fix = f"Check {check}. Finished shards are kept."
            if error.cause.startswith(("ImportError", "ModuleNotFoundError")):
                fix = "Install its fsspec driver, as with `pip install s3fs` or `pip install gcsfs`."
            raise StorageError(f"Cannot save to {self}: {error.cause}. {fix}") from None
