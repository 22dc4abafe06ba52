"""The one client for object storage. The cache's remote and saves to a URL make all their requests through it.

It puts a time limit on every request, and keeps credentials out of error messages. It also evens out what drivers
differ in: a listing that fails is never an empty one, and an object appears whole wherever a store allows that.
"""

from __future__ import annotations

import errno
import inspect
import os
import posixpath
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from dscache.errors import StorageError
from dscache.fs import hub, limits, permissions, waiting
from dscache.fs.address import Address, Driver
from dscache.fs.files import TEMPORARY, make_folder, writing
from dscache.fs.pool import ConnectionPool

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 8  # The S3 driver has ten connections, and a ping needs one of them.
QUIET_SECONDS = 2.0  # When no request has finished for this long, a ping tells a slow transfer from a dead server.
PING_SECONDS = 4.0  # The time limit of that ping.
RETURN_SECONDS = 1.0  # The limit instead if the last ping got no answer, so that not every step waits in full.
STALL_SECONDS = 20.0  # The limit of a request while pings are answered. The time to move its bytes is added.
SLOWEST_BYTES_A_SECOND = 50_000
PATIENCE = 15  # A patient client waits this many times as long.
IDLE_SECONDS = 60.0  # A connection that was unused for this long is closed, before a router would drop it unnoticed.
_BLOCK_BYTES = 4 << 20
_RENAMING = ("file", "sftp", "ssh")  # The protocols that show a file while it is written, and can rename it.
_TRIES = 32  # Of a change that fails when someone else makes it at the same moment.


class RemoteError(StorageError):
    """A request failed or timed out. `cause` says why, and holds no credential.

    With `is_refusal`, the server did answer, and does not allow the request.
    """

    def __init__(self, client: Client, cause: str, *, is_refusal: bool = False) -> None:
        super().__init__(f"Cannot use the remote {client}: {cause}. Check its URL, the connection and the credentials.")
        self.cause, self.is_refusal = cause, is_refusal


class Client:
    """Lists, reads, writes and removes the objects under an address. Their names are relative to it, with `/`.

    Call the methods that make requests from a function that is given to `ask`, `map` or `each`. Those three run it on
    another thread under a time limit, and turn an error into a `RemoteError`, unless it is the local disk's. A
    `patient` client waits longer and retries more often, for work that cannot go on without the server.
    """

    def __init__(self, address: Address, *, patient: bool = False) -> None:
        self.address, self._patient = address, patient
        self._is_silent = False  # Whether the last ping got no answer.
        self._renames = True  # Until a rename is refused.
        self._has_bucket = False
        self._listings, self._thread = 0, threading.local()
        self._pool = ConnectionPool(partial(address.open, few_retries=not patient), THREADS, IDLE_SECONDS)
        weakref.finalize(self, self._pool.close)

    def __str__(self) -> str:
        return str(self.address)

    def close(self) -> None:
        """Close the connections. A later request opens a new one."""
        self._pool.close()

    # Running requests under a time limit.

    def ask(self, request: Callable[[], Result], *, size: int = 0) -> Result:
        """Run one function that makes requests, and return its result. `size` is the bytes that it moves."""
        return dict(self.each(lambda _: request(), [0], largest=size))[0]

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run `work` on the items in parallel, and return the results in the order of the items."""
        found = dict(self.each(lambda number: work(items[number]), range(len(items))))
        return [found[number] for number in range(len(items))]

    def each(
        self, work: Callable[[Item], Result], items: Sequence[Item], *, largest: int = 0, threads: int = THREADS
    ) -> Iterator[tuple[Item, Result]]:
        """Run `work` on the items in parallel, and yield each item with its result as it finishes.

        `largest` is the most bytes that the work on one item moves, which lengthens the time limit.
        """
        factor, pinged = PATIENCE if self._patient else 1, time.monotonic()
        limit = factor * STALL_SECONDS + largest * min(threads, len(items)) / SLOWEST_BYTES_A_SECOND
        quiet = factor * QUIET_SECONDS

        def on_silence(seconds: float) -> None:
            nonlocal pinged
            if seconds > limit:
                raise RemoteError(self, f"a request did not finish in {limit:.0f} s")
            if seconds > quiet and time.monotonic() - pinged > quiet:
                self._ping(factor * PING_SECONDS)
                pinged = time.monotonic()

        try:
            if items:
                self._before_requests()
            yield from waiting.results(partial(self._with_driver, work), items, threads, on_silence)
        except StorageError:
            raise
        except Exception as error:
            self._pool.close()  # The credentials may have been put right by the next request.
            raise self._failure(error) from None  # The driver's error may quote a credential.

    def _failure(self, error: Exception) -> RemoteError:
        is_refusal = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS
        is_refusal |= _status_of(error) in (401, 403) or "Forbidden" in str(error)
        return RemoteError(self, self.address.cause(error), is_refusal=is_refusal)

    def _before_requests(self) -> None:
        if self._is_silent:
            self._ping(RETURN_SECONDS)

    def _first_ping(self) -> None:
        """Ping with extra time, since the driver must be loaded and connect."""
        self._ping(QUIET_SECONDS + PING_SECONDS)

    def _ping(self, limit: float) -> None:
        """Raise `RemoteError` unless the server answers a small request within `limit` seconds."""

        def probe(_: None) -> None:
            try:
                self._probe()
            finally:
                self._is_silent = False

        def on_silence(seconds: float) -> None:
            if seconds > limit:
                self._is_silent = True
                raise RemoteError(self, "it timed out, with no answer")

        list(waiting.results(partial(self._with_driver, probe), [None], 1, on_silence))

    def _probe(self) -> None:
        """Make the request of a ping. Even an error shows that the server is there."""
        with suppress(Exception):
            self.read("dscache.json", 1)

    # Connections.

    def _with_driver(self, work: Callable[[Item], Result], item: Item) -> Result:
        """Run `work` on this thread, and then leave the driver that it used for a later request."""
        self._thread.connection = None
        try:
            result = work(item)
        except BaseException:
            if self._thread.connection:
                self._thread.connection.close()  # It may be half-way through a request.
            raise
        if self._thread.connection:
            self._pool.give_back(self._thread.connection)
        return result

    def _at(self, name: str) -> Driver:
        """This thread's file system, and an object's path in it. A name that starts with `../` lies beside the rest."""
        connection = self._thread.connection = self._thread.connection or self._pool.take()
        files, root = connection.files, connection.root
        if connection.listings != self._listings:  # Or it would go by the sizes in a listing older than the client's.
            connection.listings = self._listings
            files.invalidate_cache()
        if self.address.protocol == hub.PROTOCOL and hub.is_missing(files, root):
            raise RemoteError(self, "the Hub has no such bucket or repository, or it is private and you have no access")
        if name.startswith("../"):
            return files, posixpath.join(posixpath.dirname(root), name.removeprefix("../"))
        return files, f"{root}/{name}".rstrip("/")

    def _to_list(self, folder: str) -> Driver:
        self._listings += 1
        return self._at(folder)

    def forget_shared_listings(self) -> None:
        """Clear the listings in the drivers that fsspec gives to other code, such as `datasets`, after a write."""
        for shared in list(getattr(type(self._at("")[0]), "_cache", {}).values()):
            with suppress(Exception):
                shared.invalidate_cache()

    # Listing.

    def path_of(self, name: str) -> str:
        """An object's full path, as the driver spells it."""
        return self._at(name)[1]

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every object under a folder, at any depth, by its name inside that folder."""
        if self.address.has_folders:  # There fsspec's `find` leaves out a folder that it fails to list.
            sizes = {}
            for name, size in (self.children(folder) or {}).items():
                inner = self.sizes(posixpath.join(folder, name)) if size is None else {"": size}
                sizes.update({f"{name}/{rest}".rstrip("/"): size for rest, size in inner.items()})
            return sizes
        files, path = self._to_list(folder)
        try:
            found = files.find(path, detail=True)
        except FileNotFoundError:
            return {}
        inside = (name for name in found if name.startswith(f"{path}/"))
        return {name[len(path) + 1 :]: int(found[name]["size"] or 0) for name in inside}

    def children(self, folder: str) -> dict[str, int | None] | None:
        """The size of each object directly in a folder, with None for a subfolder. None if there is no such folder."""
        files, path = self._to_list(folder)
        try:
            entries = files.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return None
        sizes = {entry["name"].rstrip("/"): entry["size"] if entry["type"] == "file" else None for entry in entries}
        return {posixpath.basename(name): size for name, size in sizes.items() if name != path}

    def is_file(self, name: str) -> bool:
        files, path = self._at(name)
        return bool(files.isfile(path))

    def age(self, name: str) -> float:
        """The seconds since an object was written, or 0 if the driver cannot tell."""
        files, path = self._at(name)
        try:
            return float(time.time() - files.modified(path).timestamp())
        except (FileNotFoundError, NotImplementedError):
            return 0.0

    # Reading.

    def read(self, name: str, stop: int | None = None, start: int = 0) -> bytes | None:
        """An object's bytes, or None if there is no such object. Without a `stop`, no cached listing is used."""
        files, path = self._at(name)
        try:
            if stop is None:
                files.invalidate_cache(path)
                in_parts = "max_concurrency" in inspect.signature(files.cat_file).parameters  # S3's, asking the size.
                return bytes(files.cat_file(path, **({"max_concurrency": 1} if in_parts else {})))
            return bytes(files.cat_file(path, start=start, end=stop)) if start < stop else b""
        except OSError as error:
            if _is_missing(error):
                return None
            raise

    def read_if_there(self, name: str) -> bytes | None:
        """Like `read`, for an object that no listing has shown. Some drivers raise no `OSError` for a missing one."""
        try:
            return self.read(name)
        except Exception as error:
            if isinstance(error, LookupError) or str(error).startswith("550"):  # That is FTP's "no such file".
                return None
            raise

    def download(self, name: str, target: Path) -> bool:
        """Copy an object to a local file. Returns False if there is no such object."""
        files, path = self._at(name)
        try:
            if self.address.protocol == "file":
                os.stat(path)  # Its driver would take any error of this call for a missing file.
            with self._quietly():
                files.get_file(path, str(target))
        except Exception as error:
            if full := limits.full_disk(error):
                with writing(target.parent, "choose another folder with DSCACHE_DIR, or TMPDIR for a temporary one"):
                    raise full from None
            if _is_missing(error):
                return False
            raise
        return True

    def blocks_of(self, name: str) -> Iterator[bytes]:
        """An object's bytes, a few megabytes at a time."""
        files, path = self._at(name)
        with files.open(path, "rb") as source:
            yield from iter(partial(source.read, _BLOCK_BYTES), b"")

    def _quietly(self) -> AbstractContextManager[None]:
        return hub.without_progress_bars() if self.address.protocol == hub.PROTOCOL else nullcontext()

    # Writing.

    def write_bytes(self, name: str, data: bytes) -> None:
        self._put(name, lambda files, path: files.pipe_file(path, data))

    def create(self, name: str, data: bytes) -> bool:
        """Write an object that should be missing. Returns False if it is there, which only a disk or a mount tells."""
        if self.address.protocol != "file":
            self.write_bytes(name, data)
            return True
        files, path = self._to_change(name)
        self._make_folder(files, posixpath.dirname(path))
        with suppress(FileExistsError), open(path, "xb") as file:
            file.write(data)
            return True
        return False

    def upload(self, source: Path, name: str) -> None:
        self._put(name, lambda files, path: files.put_file(str(source), path))

    def upload_stream(self, source: BinaryIO, name: str) -> None:
        """Copy an open file into an object, a few megabytes at a time."""

        def put(files: Any, path: str) -> None:
            source.seek(0)
            with files.open(path, "wb") as target:
                shutil.copyfileobj(source, target, _BLOCK_BYTES)

        self._put(name, put)

    def _put(self, name: str, put: Callable[[Any, str], None]) -> None:
        """Write an object so that nobody sees a part of it.

        That takes a rename on a disk. An object store does it itself, and so does a mount of one, which cannot rename.
        """
        files, path = self._to_change(name)
        self._make_folder(files, posixpath.dirname(path))
        if self.address.protocol == "file" and (shared := permissions.shared_root(path)):
            put = partial(_put_for_group, put, shared)
        if self.address.protocol not in _RENAMING:
            with self._quietly():
                put(files, path)
        elif not (self._renames and self._put_by_rename(files, path, put)):
            _put_in_place(files, path, put)
            self._renames = False

    def _put_by_rename(self, files: Any, path: str, put: Callable[[Any, str], None]) -> bool:
        """Write an object under a temporary name, and rename it. Returns False if the store cannot rename."""
        temporary, is_renamed = posixpath.join(posixpath.dirname(path), f"{uuid.uuid4().hex}{TEMPORARY}"), False
        try:
            put(files, temporary)
            try:
                (os.replace if self.address.protocol == "file" else files.mv)(temporary, path)
                is_renamed = True
            except OSError as error:
                if not limits.is_refused_rename(error):
                    raise
        finally:
            if not is_renamed:
                with suppress(Exception):
                    files.rm_file(temporary)
        return is_renamed

    def _make_folder(self, files: Any, path: str) -> None:
        if not self.address.has_folders:
            if not self._has_bucket:
                files.makedirs(path, exist_ok=True)  # This makes a missing bucket, as `datasets` does.
                self._has_bucket = True
            return
        if self.address.protocol == "file":
            make_folder(Path(path))
            return
        for tries_left in reversed(range(_TRIES)):
            try:
                if not files.isdir(path):
                    files.makedirs(path, exist_ok=True)
                return
            except OSError:  # The SFTP driver fails if someone else makes one of the folders just before it.
                if not tries_left:
                    raise

    def _to_change(self, name: str) -> Driver:
        if hub.is_repository(self.address.url):
            raise RemoteError(self, hub.REPOSITORY)
        return self._at(name)

    def remove(self, *names: str) -> None:
        """Remove objects one after another, in the order given. One that is missing is no error."""
        for files, path in map(self._to_change, names):
            with suppress(FileNotFoundError):
                files.rm_file(path)

    def remove_empty_folders(self, *names: str) -> None:
        for files, path in map(self._at, names if self.address.has_folders else ()):
            with suppress(OSError):
                files.rmdir(path)


def _put_for_group(put: Callable[[Any, str], None], shared: os.stat_result, files: Any, path: str) -> None:
    put(files, path)
    permissions.follow(Path(path), shared)


def _put_in_place(files: Any, path: str, put: Callable[[Any, str], None]) -> None:
    """Write a file under its own name. Some mounts write only new files, so an old one is removed if it must be."""
    for _ in range(_TRIES):
        with suppress(PermissionError, FileExistsError):
            return put(files, path)
        with suppress(FileNotFoundError):
            files.rm_file(path)
    return put(files, path)


def _status_of(error: Exception) -> object:
    """The HTTP status behind a driver's error, if it has one."""
    return getattr(getattr(error, "response", error), "status_code", None)


def _is_missing(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError | NotADirectoryError) or _status_of(error) == 404
