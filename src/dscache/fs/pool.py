"""Keeps a client's drivers for its later requests, and closes their connections when they are no longer needed."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dscache.fs.address import Driver


@dataclass(eq=False)
class Connection:
    """One fsspec file system, with the path in it that the client's address names."""

    files: Any
    root: str
    used: float = 0.0
    listings: int = 0  # How many listings the client had made when this driver's cache of them was last cleared.

    @property
    def _socket_owner(self) -> Any:
        """The SSH client or FTP session of a driver that has one. fsspec never closes it."""
        session = getattr(self.files, "ftp", None)
        return session and getattr(self.files, "client", session)

    @property
    def needs_closing(self) -> bool:
        return bool(self._socket_owner)

    @property
    def is_dropped(self) -> bool:
        """Whether the server is known to have ended the connection."""
        if not hasattr(ssh := self._socket_owner, "get_transport"):
            return False
        return not ((transport := ssh.get_transport()) and transport.is_active())

    def close(self) -> None:
        with suppress(Exception):
            self._socket_owner.close()


class ConnectionPool:
    """Lends each driver to one thread at a time, except that all threads share an asynchronous one.

    It keeps up to `size` idle drivers, each for `idle_seconds`.
    """

    def __init__(self, open_driver: Callable[[], Driver], size: int, idle_seconds: float) -> None:
        self._open_driver, self._size, self._idle_seconds = open_driver, size, idle_seconds
        self._shared: Connection | None = None
        self._idle: list[Connection] = []
        self._timer: threading.Timer | None = None
        self._changing, self._opening, self._process = threading.RLock(), threading.Lock(), os.getpid()

    def take(self) -> Connection:
        if found := self._take_idle():
            return found
        with self._opening:  # One login at a time, since a server turns away a crowd. Another may be free by then.
            connection = self._take_idle() or Connection(*self._open_driver())
            if connection.files.async_impl:
                self._shared = connection
            return connection

    def give_back(self, connection: Connection) -> None:
        if not connection.files.async_impl:
            with self._changing:
                connection.used = time.monotonic()
                self._idle.append(connection)
                self._close_needless()

    def close(self) -> None:
        """Close the idle drivers. The pool opens new ones if it is used again."""
        if os.getpid() == self._process:  # A forked child must not end its parent's sessions.
            with self._changing:
                idle, self._idle, self._shared = self._idle, [], None
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            for connection in idle:
                connection.close()

    def _take_idle(self) -> Connection | None:
        with self._changing:
            self._close_needless()
            return self._shared or (self._idle.pop() if self._idle else None)

    def _close_needless(self) -> None:
        """Close the drivers that are too many, too old or dropped, and set a timer for those that stay open."""
        oldest = time.monotonic() - self._idle_seconds
        kept = [it for it in self._idle if it.used > oldest and not it.is_dropped][-self._size :]
        needless, self._idle = [it for it in self._idle if it not in kept], kept
        for connection in needless:
            connection.close()
        if not self._timer and kept and kept[0].needs_closing:
            self._timer = threading.Timer(kept[0].used - oldest, self._on_timer)
            self._timer.daemon = True
            self._timer.start()

    def _on_timer(self) -> None:
        with self._changing:
            self._timer = None
            self._close_needless()
