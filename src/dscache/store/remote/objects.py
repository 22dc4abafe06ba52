"""The objects of a remote: listing, reading, writing and removing them, with an end to every wait."""

from __future__ import annotations

import json
import os
import posixpath
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from dscache.errors import StorageError
from dscache.fs.files import TEMPORARY, parse_json, seal, unseal
from dscache.store import format
from dscache.store.cache import MARKER, Version
from dscache.store.format import FORMAT, Json
from dscache.store.remote import waiting
from dscache.store.remote.address import Address

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 8  # The S3 driver has ten connections, and a ping needs one of them.
QUIET_SECONDS = 2.0  # After this long without a result, a ping tells a slow transfer from a dead remote.
PING_SECONDS = 4.0
RETURN_SECONDS = 1.0  # For the ping of a remote that gave no answer last time, so that not every step waits in full.
STALL_SECONDS = 20.0  # For a request that never ends although pings do, plus the time for its bytes.
SLOWEST_BYTES_A_SECOND = 50_000
NEW_FOLDERS = 2  # If more of a path is missing, it is probably on a drive that is not mounted.


class RemoteError(StorageError):
    """The remote cannot be used just now. `cause` holds no credential."""

    def __init__(self, remote: Remote, cause: str) -> None:
        super().__init__(f"Cannot use the remote {remote}: {cause}. Check its URL, the connection and the credentials.")
        self.cause = cause


class Remote:
    """Objects are named from the remote's root, with `/`. Requests are made inside the work of `each` or `ask`."""

    def __init__(self, address: Address, *, read_only: bool) -> None:
        self.address, self.read_only = address, read_only
        self.has_marker = False
        self.receipts: dict[Version, tuple[str, float]] = {}  # Those of this process. See `receipts.py`.
        self._is_checked = self._is_silent = False
        self._shared: tuple[Any, str] | None = None
        self._per_thread, self._opening = threading.local(), threading.Lock()

    def __str__(self) -> str:
        return str(self.address)

    # Waiting.

    def ask(self, request: Callable[[], Result]) -> Result:
        return self.map(lambda _: request(), [None])[0]

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        found = dict(self.each(lambda number: work(items[number]), range(len(items))))
        return [found[number] for number in range(len(items))]

    def each(
        self, work: Callable[[Item], Result], items: Sequence[Item], *, largest: int = 0, threads: int = THREADS
    ) -> Iterator[tuple[Item, Result]]:
        """Work on items in parallel, and yield them as they finish. `largest` is the most bytes that one moves."""
        limit, pinged = STALL_SECONDS + largest * min(threads, len(items)) / SLOWEST_BYTES_A_SECOND, time.monotonic()

        def on_silence(seconds: float) -> None:
            nonlocal pinged
            if seconds > limit:
                raise RemoteError(self, f"a request did not finish in {limit:.0f} s")
            if seconds > QUIET_SECONDS and time.monotonic() - pinged > QUIET_SECONDS:
                self._ping(PING_SECONDS)
                pinged = time.monotonic()

        try:
            if items:
                self._greet()
            yield from waiting.results(work, items, threads, on_silence)
        except RemoteError:
            raise
        except Exception as error:
            self._shared = None  # The credentials may have been put right by the next request.
            raise RemoteError(self, self.address.cause(error)) from None

    def _greet(self) -> None:
        if not self._is_checked and (problem := self.address.missing_driver()):
            raise RemoteError(self, problem)
        if self._is_silent:
            self._ping(RETURN_SECONDS)
        elif not self._is_checked:
            self._ping(QUIET_SECONDS + PING_SECONDS)

    def _ping(self, patience: float) -> None:
        def on_silence(seconds: float) -> None:
            if seconds > patience:
                self._is_silent = True
                raise RemoteError(self, "it timed out, with no answer")

        list(waiting.results(lambda _: self._read_marker(), [None], 1, on_silence))

    def _read_marker(self) -> None:
        try:
            if self.address.protocol == "file":
                self._refuse_missing_place()
            found = (parse_json(self.read(MARKER) or b"") or {}).get("format")
        finally:
            self._is_silent = False
        if isinstance(found, int) and found > FORMAT:
            raise RemoteError(self, f"it has format {found}, which takes a newer dscache")
        self.has_marker, self._is_checked = found == FORMAT, True

    # Requests.

    def _at(self, name: str) -> tuple[Any, str]:
        """Only asynchronous drivers can be shared by threads. The others hold one connection."""
        with self._opening:
            opened = self._shared or getattr(self._per_thread, "opened", None) or self.address.open()
            if opened[0].async_impl:
                self._shared = opened
            else:
                self._per_thread.opened = opened
        return opened[0], f"{opened[1]}/{name}".rstrip("/")

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all objects under a folder, by their names inside it."""
        files, path = self._at(folder)
        files.invalidate_cache()
        try:
            found = files.find(path, detail=True)
        except FileNotFoundError:
            return {}
        inside = (name for name in found if name.startswith(f"{path}/"))
        return {name[len(path) + 1 :]: int(found[name]["size"] or 0) for name in inside}

    def folders(self, folder: str) -> list[str]:
        files, path = self._at(folder)
        files.invalidate_cache()
        try:
            return [posixpath.basename(name.rstrip("/")) for name in files.ls(path, detail=False)]
        except FileNotFoundError:
            self._refuse_missing_place()
            return []

    def read(self, name: str, stop: int | None = None, start: int = 0) -> bytes | None:
        """None if there is no such object. A `stop` saves the driver a request for the size."""
        files, path = self._at(name)
        try:
            if stop is None:
                return bytes(files.cat_file(path))
            return bytes(files.cat_file(path, start=start, end=stop)) if start < stop else b""
        except FileNotFoundError:
            return None

    def read_sealed(self, name: str, size: int) -> Json | None:
        """None if the object is missing or damaged. It may have been written anew since its size was listed."""
        return unseal(parse_json(self.read(name, 2 * size + 4096) or b"")) if size else None

    def download(self, name: str, target: Path) -> bool:
        files, path = self._at(name)
        try:
            files.get_file(path, str(target))
        except FileNotFoundError:
            return False
        return True

    def age(self, name: str) -> float:
        """In seconds, or 0 if the driver cannot tell."""
        files, path = self._at(name)
        try:
            return float(time.time() - files.modified(path).timestamp())
        except (FileNotFoundError, NotImplementedError):
            return 0.0

    def write(self, name: str, body: Json, *, sealed: bool = True) -> None:
        data = json.dumps(seal(body) if sealed else body).encode()
        self._put(name, lambda files, path: files.pipe_file(path, data))

    def upload(self, source: Path, name: str) -> None:
        self._put(name, lambda files, path: files.put_file(str(source), path))

    def write_marker(self) -> None:
        if not self.has_marker:
            self.write(MARKER, format.dump_marker(), sealed=False)
            self.has_marker = True

    def _put(self, name: str, put: Callable[[Any, str], None]) -> None:
        """An object store shows an object only when it is whole. In a folder, that takes a rename."""
        files, path = self._at(name)
        if self.address.has_folders:
            self._refuse_missing_place()
            files.makedirs(posixpath.dirname(path), exist_ok=True)
        if self.address.protocol != "file":
            return put(files, path)
        temporary = posixpath.join(posixpath.dirname(path), f"{uuid.uuid4().hex}{TEMPORARY}")
        try:
            put(files, temporary)
            return os.replace(temporary, path)
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def _refuse_missing_place(self) -> None:
        files, root = self._at("")
        if self.address.protocol == "file":
            if not (above := Path(root).parents[:NEW_FOLDERS][-1]).is_dir():
                raise RemoteError(self, f"there is no folder {above}. If it is on a drive, mount that first")
            if Path(root).is_file():
                raise RemoteError(self, "it is a file, and not a folder")
        elif not self.address.has_folders and not self.has_marker:
            files.ls(root.partition("/")[0])  # Raises if there is no such bucket.

    def remove(self, *names: str) -> None:
        """In this order."""
        for files, path in map(self._at, names):
            with suppress(FileNotFoundError):
                files.rm_file(path)

    def remove_empty_folders(self, *names: str) -> None:
        for files, path in map(self._at, names if self.address.has_folders else ()):
            with suppress(OSError):
                files.rmdir(path)
