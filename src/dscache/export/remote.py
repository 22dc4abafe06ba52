"""An fsspec URL, as the place of a save.

Moving an object would copy it, so each shard goes straight to its final name, which no `state.json` has yet.
"""

from __future__ import annotations

import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from fsspec.core import url_to_fs

from dscache import files
from dscache.code.secrets import redact
from dscache.code.urls import secrets_of, shown_url
from dscache.errors import StorageError
from dscache.export.places import Place
from dscache.export.records import Json, Shard

_BLOCK_BYTES = 4 << 20


class LocalCopy:
    """A shard on its way to or from the remote. Its file has no name, so not even a kill leaves it behind."""

    closed = False

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="dscache-")  # noqa: SIM115
        self.size = 0
        self._hasher = xxhash.xxh3_128()

    def __enter__(self) -> LocalCopy:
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


class RemoteFolder(Place):
    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self.location = shown_url(url)
        self.name = posixpath.basename(self.location)
        self._secrets = secrets_of(url, storage_options)
        self._listings: dict[str, dict[str, int | None]] = {}
        with self._asking():
            self._fs, self._root = url_to_fs(url, **storage_options)
            self._fs.invalidate_cache()

    def read(self, file: str) -> bytes | None:
        if not self.is_file(file):
            return None
        with self._asking():
            return bytes(self._fs.cat_file(self._at(file)))

    def write_json(self, file: str, value: Json) -> None:
        with self._asking():
            self._fs.pipe_file(self._prepared(file), json.dumps(value).encode())

    def names(self, folder: str) -> list[str]:
        return sorted(self._listing(folder))

    def is_file(self, file: str) -> bool:
        if not file:
            with self._asking():
                return bool(self._fs.isfile(self._root))
        return self.size_of(*posixpath.split(file)) is not None

    def remove(self, file: str) -> None:
        is_file = self.is_file(file)
        with suppress(Exception):  # Also what an object store says about a folder, of which it has none.
            if is_file:
                self._fs.rm_file(self._at(file))
            elif file and not self._list(file):
                self._fs.rmdir(self._at(file))
        self._listings.get(posixpath.dirname(file), {}).pop(posixpath.basename(file), None)

    def new_shard(self, split: str) -> LocalCopy:
        return LocalCopy()

    def add_shard(self, split: str, shard: Shard, file: LocalCopy) -> None:
        """The note goes first, so that no shard is ever there without a sign of the save that it belongs to."""
        is_there = self.is_sound(split, shard)  # Then the saved dataset may be using it.
        self.write_note(split, shard)
        file.file.seek(0)
        if not is_there:
            with self._asking(), self._fs.open(self._prepared(posixpath.join(split, shard.filename)), "wb") as remote:
                shutil.copyfileobj(file.file, remote, _BLOCK_BYTES)
        file.file.close()

    def install(self, split: str, filename: str) -> None:
        pass

    def size_of(self, split: str, filename: str) -> int | None:
        return self._listing(split).get(filename)

    def is_sound(self, split: str, shard: Shard) -> bool:
        """By its size, and by its name, which holds its checksum. To know more would take a download."""
        return self.size_of(split, shard.filename) == shard.size

    def record_batches(self, split: str, shard: Shard) -> Iterator[pa.RecordBatch]:
        file = posixpath.join(split, shard.filename)
        with LocalCopy() as copy:
            with self._asking(), self._fs.open(self._at(file), "rb") as remote:
                shutil.copyfileobj(remote, copy, _BLOCK_BYTES)
            if shard.checksum and copy.checksum != shard.checksum:
                raise StorageError(f"{self}/{file} is damaged. Remove it, and save again.")
            copy.file.seek(0)
            yield from pa.ipc.open_stream(copy.file)

    def writing(self) -> AbstractContextManager[None]:
        return files.writing(Path(tempfile.gettempdir()), "lower max_shard_size, or set TMPDIR to another folder")

    def look_again(self) -> None:
        self._listings.clear()

    def _at(self, file: str) -> str:
        return posixpath.join(self._root, file).rstrip("/")

    def _prepared(self, file: str) -> str:
        """The full name of a file that is about to be written."""
        self._listings.clear()
        self._fs.makedirs(posixpath.dirname(self._at(file)), exist_ok=True)
        return self._at(file)

    def _listing(self, folder: str) -> dict[str, int | None]:
        """The size of each file in a folder, and None for each subfolder. One request serves all its shards."""
        if folder not in self._listings:
            with self._asking():
                self._listings[folder] = self._list(folder)
        return self._listings[folder]

    def _list(self, folder: str) -> dict[str, int | None]:
        self._fs.invalidate_cache(self._at(folder))
        try:
            entries = self._fs.ls(self._at(folder), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        sizes = {entry["name"].rstrip("/"): entry["size"] if entry["type"] == "file" else None for entry in entries}
        return {posixpath.basename(name): size for name, size in sizes.items() if name != self._at(folder)}

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Drivers raise all kinds of errors, which can quote a credential. So the original is not passed on."""
        try:
            yield
        except Exception as error:
            fix = "Check the URL, the connection and the credentials. Finished shards are kept."
            if isinstance(error, ImportError):
                fix = "Install its fsspec driver, as with `pip install s3fs` or `pip install gcsfs`."
            cause = redact(f"{type(error).__name__}: {error}", self._secrets).rstrip(".: ")
            raise StorageError(f"Cannot save to {self}: {cause}. {fix}") from None
