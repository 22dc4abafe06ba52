"""Which remote this process uses, and the checks that it is there and has a format that we know."""

from __future__ import annotations

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

from dscache.errors import BadValue, StorageError
from dscache.fs import permissions
from dscache.fs.address import Address
from dscache.fs.client import Client, RemoteError
from dscache.fs.files import parse_json, seal, unseal
from dscache.options import is_switched_on
from dscache.store.cache import MARKER, Version
from dscache.store.format import Json

REMOTE_FORMAT = 1  # Raise it when a remote's layout changes, or that of the chunks and records which it holds.
NEW_FOLDERS = 2  # If more folders of a remote's path are missing, it is probably on a drive that is not mounted.
# What `set_remote` was given: the address, and whether it is read-only. Once this is set, DSCACHE_REMOTE is ignored.
_chosen: list[tuple[Address | None, bool]] = []
_made: WeakSet[Remote] = WeakSet()


class Remote(Client):
    """The client for the cache's remote. Its first request reads the marker file, which gives the remote's format."""

    def __init__(self, address: Address, *, read_only: bool) -> None:
        super().__init__(address)
        self.read_only = read_only
        self.has_marker = self._is_checked = False
        self.receipts: dict[Version, tuple[str, float]] = {}  # This process's receipts. See `receipts.py`.

    def folders(self, folder: str) -> list[str]:
        """The names directly in a folder. Raises if the remote's bucket or drive is not there at all."""
        if (found := self.children(folder)) is None:
            self._refuse_missing_root()
        return list(found or ())

    def sizes(self, folder: str) -> dict[str, int]:
        if not (found := super().sizes(folder)) and self.address.protocol == "file":
            self._refuse_missing_root()  # The drive may have gone since the first request.
        return found

    def is_there(self) -> bool:
        """Whether anything was ever stored here. A URL with a typing error would otherwise pass for an empty cache."""
        return self.read_if_there(MARKER) is not None or bool(self.folders("recipes"))

    def read_sealed(self, name: str, size: int) -> Json | None:
        """The JSON in an object that was listed with `size` bytes, or None if it is missing or damaged."""
        room = 2 * size + 4096  # The object may have been written again since it was listed.
        return unseal(parse_json(self.read(name, room) or b"")) if size else None

    def write(self, name: str, body: Json, *, sealed: bool = True) -> None:
        self.write_bytes(name, json.dumps(seal(body) if sealed else body).encode())

    def write_marker(self) -> None:
        if not self.has_marker:
            self.write(MARKER, {"format": REMOTE_FORMAT}, sealed=False)
            self.has_marker = True

    def _before_requests(self) -> None:
        if not self._is_checked and (problem := self.address.missing_driver()):
            raise RemoteError(self, problem)
        super()._before_requests()
        if not self._is_checked:
            self._first_ping()

    def _probe(self) -> None:
        """Read the marker file, and refuse a remote of a newer format, or a read-only one that is not there."""
        if self.address.protocol == "file":
            self._refuse_missing_root()
            permissions.add_root(Path(self.path_of("")))
        found = (parse_json(self.read(MARKER) or b"") or {}).get("format")
        if isinstance(found, int) and found > REMOTE_FORMAT:
            raise RemoteError(self, f"it has format {found}, which takes a newer dscache")
        if found is None and not self.is_there() and self.read_only:  # Asking also finds a missing bucket.
            raise RemoteError(self, "there is no cache at that URL")
        self.has_marker, self._is_checked = found == REMOTE_FORMAT, True

    def _make_folder(self, files: Any, path: str) -> None:
        """Make a folder in the remote, but never its bucket or the folder where a drive should be mounted."""
        if self.address.has_folders:
            self._refuse_missing_root()
            super()._make_folder(files, path)

    def _refuse_missing_root(self) -> None:
        files, root = self._at("")
        if self.address.protocol == "file":
            if not (above := Path(root).parents[:NEW_FOLDERS][-1]).is_dir():
                raise RemoteError(self, f"there is no folder {above}. If it is on a drive, mount that first")
            if Path(root).is_file():
                raise RemoteError(self, "it is a file, and not a folder")
        elif not self.address.has_folders and not self.has_marker:
            try:
                files.ls(bucket := self.address.bucket_of(root))
            except FileNotFoundError:
                raise RemoteError(self, f"there is no bucket {bucket}") from None
            except OSError:
                return  # The credentials may reach only a part of it.


def choose(address: Address | None, *, read_only: bool = False) -> None:
    """Set this process's remote, or switch it off with None."""
    for remote in _made:
        remote.close()
    _chosen[:] = [(address, read_only)]


def current() -> Remote | None:
    """The remote that `set_remote` or DSCACHE_REMOTE names, if any. Makes no request."""
    url = os.environ.get("DSCACHE_REMOTE", "").strip()
    address, read_only = _chosen[0] if _chosen else (_address_of(url, os.getcwd()), False)
    if address is None:
        return None
    return _remote(address, is_switched_on("DSCACHE_REMOTE_READ_ONLY") or read_only, os.getpid())


def required(*, to_write: bool = False) -> Remote:
    """The current remote, for a command that needs one. Raises if none is set, or if it cannot be written as asked."""
    if (remote := current()) is None:
        raise BadValue(
            "No remote is set. Set DSCACHE_REMOTE to a URL or a path, or in a notebook `%dscache remote URL`."
        )
    if to_write and remote.read_only:
        raise StorageError(f"The remote {remote} is read-only here. Unset DSCACHE_REMOTE_READ_ONLY, or read_only=True.")
    return remote


@lru_cache(maxsize=1)
def _address_of(url: str, folder: str) -> Address | None:
    return Address.of(url, start=folder) if url else None


@lru_cache(maxsize=1)
def _remote(address: Address, read_only: bool, process: int) -> Remote:
    """The one `Remote` of an address in a process. A connection does not survive a fork, so a child makes its own."""
    _made.add(remote := Remote(address, read_only=read_only))
    return remote
