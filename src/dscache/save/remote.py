"""An fsspec URL, as the place of a save.

Moving an object would copy it, so each shard goes straight to its final name, which no `state.json` has yet.
Listings can lag behind writes, so records are read by name, and what this save did itself is remembered.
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

from dscache.code.secrets import redact
from dscache.code.urls import secrets_of, shown_url
from dscache.errors import StorageError
from dscache.fs import files
from dscache.save.places import Place
from dscache.save.records import INFO, STATE, Json, Saved, Shard, data_files
from dscache.tables import hf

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
        self._named: dict[str, set[str]] = {}  # For each split, the shards that its `state.json` names.
        self._records: dict[str, bytes | None] = {}  # The files that this save wrote, and None for those it removed.
        self._uploaded: set[str] = set()
        with self._asking():
            self._fs, self._root = url_to_fs(url, **storage_options)
            self._fs.invalidate_cache()

    def read(self, file: str) -> bytes | None:
        if file in self._records:
            return self._records[file]
        is_listed = self.is_file(file)
        with self._asking():
            try:
                return bytes(self._fs.cat_file(self._at(file)))
            except FileNotFoundError:
                return None
            except Exception as error:  # Drivers have other errors too for a file that is not there.
                if is_listed or isinstance(error, ConnectionError | TimeoutError):
                    raise
                return None

    def write_json(self, file: str, value: Json) -> None:
        content = json.dumps(value).encode()
        with self._asking():
            self._fs.pipe_file(self._prepared(file), content)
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
            with self._asking():
                return bool(self._fs.isfile(self._root))
        return self._listed_size(file) is not None

    def remove(self, file: str) -> None:
        with suppress(Exception):
            self._fs.rm_file(self._at(file))
            self._records[file] = None

    def remove_if_empty(self, folder: str) -> None:
        with suppress(Exception):  # Also what an object store says about a folder, of which it has none.
            if not self._list(folder):
                self._fs.rmdir(self._at(folder))

    def new_shard(self, split: str) -> LocalCopy:
        return LocalCopy()

    def add_shard(self, split: str, shard: Shard, file: LocalCopy) -> None:
        """The note goes first, so that no shard is ever there without a sign of the save that it belongs to."""
        is_there = self.is_sound(split, shard)  # Then the saved dataset may be using it.
        self.write_note(split, shard)
        file.file.seek(0)
        if not is_there:
            name = posixpath.join(split, shard.filename)
            with self._asking(), self._fs.open(self._prepared(name), "wb") as remote:
                shutil.copyfileobj(file.file, remote, _BLOCK_BYTES)
            self._uploaded.add(name)
        file.file.close()

    def install(self, split: str, filename: str) -> None:
        pass

    def has_shard(self, split: str, shard: Shard) -> bool:
        """The listing is believed where it agrees with the records. Otherwise the shard is asked for its last byte."""
        if split not in self._named:
            self._named[split] = set(data_files(self.read_json(posixpath.join(split, STATE))) or ())
        file = posixpath.join(split, shard.filename)
        size = self._listed_size(file)
        is_listed = size is not None and shard.size in (0, size)
        if is_listed == (shard.filename in self._named[split] or file in self._uploaded):
            return is_listed
        with suppress(Exception):
            return len(self._fs.cat_file(self._at(file), start=max(shard.size - 1, 0), end=shard.size + 1)) == 1
        return False

    def is_sound(self, split: str, shard: Shard) -> bool:
        """By its size, and by its name, which holds its checksum. To know more would take a download."""
        return bool(shard.size) and self.has_shard(split, shard)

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
        self._named.clear()

    def renew_downloads(self, splits: dict[str, Saved]) -> None:
        """A process's second download of a URL lands in a subfolder of its first, whose records are then read again.

        So those are pointed at that subfolder. The old shards stay, since a dataset may be using them.
        """
        for split, saved in splits.items():
            if (folder := Path(hf.download_folder(self._at(split)))).is_dir():
                shards = [{"filename": f"{folder.name}/{name}"} for name in saved.filenames]
                files.write_json(folder / INFO, saved.info)
                files.write_json(folder / STATE, {**saved.state, "_data_files": shards})

    def _at(self, file: str) -> str:
        return posixpath.join(self._root, file).rstrip("/")

    def _prepared(self, file: str) -> str:
        """The full name of a file that is about to be written."""
        self._listings.clear()
        self._fs.makedirs(posixpath.dirname(self._at(file)), exist_ok=True)
        return self._at(file)

    def _listed_size(self, file: str) -> int | None:
        return self._listing(posixpath.dirname(file)).get(posixpath.basename(file))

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
