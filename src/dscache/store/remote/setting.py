"""Which remote this process uses."""

from __future__ import annotations

import os
from functools import lru_cache

from dscache.options import is_switched_on
from dscache.store.remote.address import Address
from dscache.store.remote.objects import Remote

_chosen: list[Address | None] = []  # Empty until `set_remote` is called, after which DSCACHE_REMOTE does not count.


def choose(address: Address | None) -> None:
    _chosen[:] = [address]


def current() -> Remote | None:
    """Makes no request."""
    address = _chosen[0] if _chosen else _from_environment(os.environ.get("DSCACHE_REMOTE", "").strip(), os.getcwd())
    if address is None:
        return None
    return _remote(address, is_switched_on("DSCACHE_REMOTE_READ_ONLY"), os.getpid())


@lru_cache(maxsize=1)
def _from_environment(url: str, folder: str) -> Address | None:
    return Address.of(url, start=folder) if url else None


@lru_cache(maxsize=1)
def _remote(address: Address, read_only: bool, process: int) -> Remote:
    """A connection does not survive a fork, so each process has its own."""
    return Remote(address, read_only=read_only or address.read_only)
