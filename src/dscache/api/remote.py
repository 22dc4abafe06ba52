"""`set_remote`: chooses where a copy of the cache is kept for other machines."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from dscache.errors import BadType, BadValue
from dscache.fs import hub
from dscache.fs.address import Address
from dscache.store.remote import connection


def set_remote(
    url: str | os.PathLike[str] | None, *, storage_options: Mapping[str, Any] | None = None, read_only: bool = False
) -> None:
    """Keep a copy of the cache at an fsspec URL or a path, and look there for rows before computing them.

    `storage_options` go to the fsspec driver, which otherwise finds its usual credentials. With `read_only`, nothing
    is written there. `None` switches the remote off. This takes the place of `DSCACHE_REMOTE`, and makes no request.

    >>> dscache.set_remote("s3://team-bucket/dscache")
    >>> dscache.set_remote("/content/drive/MyDrive/dscache")
    """
    if url is None:
        return connection.choose(None)
    if not isinstance(url, str | os.PathLike):
        raise BadType(f"The remote must be a URL, a path or None, not {type(url).__name__}.")
    if not isinstance(storage_options, Mapping | None):
        raise BadType(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if not (location := os.fspath(url).strip()):
        raise BadValue("The remote's URL is empty. To switch the remote off, pass None.")
    address = Address.of(location, storage_options)
    if problem := address.missing_driver():
        raise BadValue(f"Cannot use the remote {address}: {problem}.")
    if hub.is_repository(address.url) and not read_only:
        raise BadValue(f"Cannot write to the remote {address}: {hub.REPOSITORY}. To only read it, pass read_only=True.")
    return connection.choose(address, read_only=bool(read_only))
