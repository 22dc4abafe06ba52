"""The one client for object storage. The cache's remote and saves to a URL make all their requests through it.

It opens the fsspec driver, puts a time limit on every request, and keeps credentials out of error messages.
"""

from __future__ import annotations

import os
import posixpath
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dscache.display.secrets import redact
from dscache.errors import StorageError
from dscache.fs import urls, waiting
from dscache.fs.files import TEMPORARY

Item = TypeVar("Item")
Result = TypeVar("Result")
Driver = tuple[Any, str]  # An fsspec file system, and the path in it that the address names.

THREADS = 8  # The S3 driver has ten connections, and a ping needs one of them.
QUIET_SECONDS = 2.0  # When no request has finished for this long, a ping tells a slow transfer from a dead server.
PING_SECONDS = 4.0  # The time limit of that ping.
RETURN_SECONDS = 1.0  # The limit instead if the last ping got no answer, so that not every step waits in full.
STALL_SECONDS = 20.0  # The limit of a request while pings are answered. The time to move its bytes is added.
SLOWEST_BYTES_A_SECOND = 50_000
PATIENCE = 15  # A patient client waits this many times as long.
IDLE_SECONDS = 10.0  # A connection that was unused for longer may have been dropped, so it is not used again.
_BLOCK_BYTES = 4 << 20
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # By protocol, the extra that installs its driver.
_BUCKET_STORES = {*_EXTRAS, "abfs", "abfss", "az"}
_S3_RETRIES = {"total_max_attempts": 2}  # With its usual five, the driver takes 8 s to say that a server is down.


class RemoteError(StorageError):
    """A request failed or timed out. `cause` says why, and holds no credential."""

    def __init__(self, client: Client, cause: str) -> None:
        super().__init__(f"Cannot use the remote {client}: {cause}. Check its URL, the connection and the credentials.")
        self.cause = cause


@dataclass(frozen=True, eq=False, repr=False)
class Address:
    """A URL or an absolute path, with the options for its driver. Both may hold credentials, which `str` leaves out."""

    url: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, location: str, options: Mapping[str, Any] | None = None, *, start: str = "") -> Address:
        """The address of a URL or a path as a user typed it. A relative path is taken from the folder `start`."""
        url = urls.as_url(location) or os.path.abspath(os.path.join(start, os.path.expanduser(location)))
        return cls(url, dict(options or {}))

    def __repr__(self) -> str:
        return urls.shown_url(self.url) if urls.has_scheme(self.url) else self.url

    @property
    def protocol(self) -> str:
        return self.url.partition("://")[0].partition("::")[0] if urls.has_scheme(self.url) else "file"

    @property
    def identity(self) -> list[object]:
        """A JSON value, free of credentials, that differs between addresses, also between servers under one URL."""
        endpoints = sorted(value for name, value in os.environ.items() if "ENDPOINT_URL" in name)
        return [str(self), self._redact(repr([self.options, endpoints]))]

    @property
    def has_folders(self) -> bool:
        """Whether folders must be made and removed there. A bucket has only objects with slashes in their names."""
        return self.protocol not in _BUCKET_STORES

    def missing_driver(self) -> str | None:
        """Why the driver cannot be imported, worded for an error message. None if it can be."""
        from fsspec import get_filesystem_class

        try:
            get_filesystem_class(self.protocol)
        except ImportError as error:
            extra = _EXTRAS.get(self.protocol)
            return f'its driver is missing, which the extra "dscache[{extra}]" installs' if extra else str(error)
        except ValueError:
            return f"fsspec knows no protocol {self.protocol!r}"
        return None

    def open(self, *, few_retries: bool) -> Driver:
        """Open a driver that no other code in this process shares."""
        from fsspec.config import conf
        from fsspec.core import url_to_fs

        url, options = self.url, {**self.options, "skip_instance_cache": True}
        if _EXTRAS.get(self.protocol) == "s3":
            if few_retries:
                chosen = {**conf.get("s3", {}).get("config_kwargs", {}), **self.options.get("config_kwargs", {})}
                options["config_kwargs"] = {"retries": dict(_S3_RETRIES), **chosen}
            if login := urls.login_of(url):  # The driver would take it for a part of the bucket's name.
                url, options = urls.shown_url(url), {"key": login[0], "secret": login[1], **options}
        files, root = url_to_fs(url, **options)
        return files, root.rstrip("/")

    def forget_shared_listings(self) -> None:
        """Clear the listings in the driver that fsspec gives to other code, such as `datasets`, after a write."""
        from fsspec.core import url_to_fs

        with suppress(Exception):
            url_to_fs(self.url, **self.options)[0].invalidate_cache()

    def cause(self, error: BaseException) -> str:
        """A driver's error as one line of text, with any credential in it hidden."""
        return " ".join(self._redact(f"{type(error).__name__}: {error}").split()).rstrip(".: ")[:400]

    def _redact(self, text: str) -> str:
        return redact(text, urls.secrets_of(self.url, self.options))


class Client:
    """Lists, reads, writes and removes the objects under an address. Their names are relative to it, with `/`.

    Call the methods that make requests from a function that is given to `ask`, `map` or `each`. Those three run it on
    another thread under a time limit, and turn any error into a `RemoteError`. A `patient` client waits longer and
    retries more often, for work that cannot go on without the server.
    """

    def __init__(self, address: Address, *, patient: bool = False) -> None:
        self.address, self._patient = address, patient
        self._is_silent = False  # Whether the last ping got no answer.
        self._shared: Driver | None = None
        self._idle: list[tuple[float, Driver]] = []  # Each with the time of its last use.
        self._thread, self._opening = threading.local(), threading.Lock()

    def __str__(self) -> str:
        return str(self.address)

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
        except RemoteError:
            raise
        except Exception as error:
            self._shared, self._idle = None, []  # The credentials may have been put right by the next request.
            raise RemoteError(self, self.address.cause(error)) from None  # The driver's error may quote a credential.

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
        self._thread.driver = None
        result = work(item)
        if self._thread.driver:
            self._idle.append((time.monotonic(), self._thread.driver))
        return result

    def _at(self, name: str) -> Driver:
        """This thread's file system, and an object's path in it. Only asynchronous drivers are shared by threads."""
        with self._opening:
            driver = self._shared or getattr(self._thread, "driver", None) or self._idle_or_new()
            if driver[0].async_impl:
                self._shared = driver
            else:
                self._thread.driver = driver
        return driver[0], f"{driver[1]}/{name}".rstrip("/")

    def _idle_or_new(self) -> Driver:
        self._idle = idle = [(used, driver) for used, driver in self._idle if time.monotonic() - used < IDLE_SECONDS]
        return idle.pop()[1] if idle else self.address.open(few_retries=not self._patient)

    # Listing.

    def path_of(self, name: str) -> str:
        """An object's full path, as the driver spells it."""
        return self._at(name)[1]

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every object under a folder, at any depth, by its name inside that folder."""
        files, path = self._at(folder)
        files.invalidate_cache()
        try:
            found = files.find(path, detail=True)
        except FileNotFoundError:
            return {}
        inside = (name for name in found if name.startswith(f"{path}/"))
        return {name[len(path) + 1 :]: int(found[name]["size"] or 0) for name in inside}

    def children(self, folder: str) -> dict[str, int | None] | None:
        """The size of each object directly in a folder, with None for a subfolder. None if there is no such folder."""
        files, path = self._at(folder)
        files.invalidate_cache()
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
        """An object's bytes, or None if there is no such object. A `stop` saves the driver a request for the size."""
        files, path = self._at(name)
        try:
            if stop is None:
                return bytes(files.cat_file(path))
            return bytes(files.cat_file(path, start=start, end=stop)) if start < stop else b""
        except FileNotFoundError:
            return None

    def download(self, name: str, target: Path) -> bool:
        """Copy an object to a local file. Returns False if there is no such object."""
        files, path = self._at(name)
        try:
            files.get_file(path, str(target))
        except FileNotFoundError:
            return False
        return True

    def download_stream(self, name: str, target: Any) -> None:
        """Copy an object into an open file, a few megabytes at a time."""
        files, path = self._at(name)
        with files.open(path, "rb") as source:
            shutil.copyfileobj(source, target, _BLOCK_BYTES)

    # Writing.

    def write_bytes(self, name: str, data: bytes) -> None:
        self._put(name, lambda files, path: files.pipe_file(path, data))

    def upload(self, source: Path, name: str) -> None:
        self._put(name, lambda files, path: files.put_file(str(source), path))

    def upload_stream(self, source: Any, name: str) -> None:
        """Copy an open file into an object, a few megabytes at a time."""

        def put(files: Any, path: str) -> None:
            with files.open(path, "wb") as target:
                shutil.copyfileobj(source, target, _BLOCK_BYTES)

        self._put(name, put)

    def _put(self, name: str, put: Callable[[Any, str], None]) -> None:
        """Write an object so that nobody sees a part of it. An object store does so itself, and a disk by a rename."""
        files, path = self._at(name)
        self._make_folder(files, posixpath.dirname(path))
        if self.address.protocol != "file":
            return put(files, path)
        temporary = posixpath.join(posixpath.dirname(path), f"{uuid.uuid4().hex}{TEMPORARY}")
        try:
            put(files, temporary)
            return os.replace(temporary, path)
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def _make_folder(self, files: Any, path: str) -> None:
        files.makedirs(path, exist_ok=True)

    def remove(self, *names: str) -> None:
        """Remove objects one after another, in the order given. One that is missing is no error."""
        for files, path in map(self._at, names):
            with suppress(FileNotFoundError):
                files.rm_file(path)

    def remove_empty_folders(self, *names: str) -> None:
        for files, path in map(self._at, names if self.address.has_folders else ()):
            with suppress(OSError):
                files.rmdir(path)
