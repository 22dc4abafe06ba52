"""Remembers what the remote has of each local version, so that a hit need not ask it.

A receipt expires, since someone may have emptied the remote. Other processes trust it only if asking is slow for them.
"""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from dscache.fs.files import digest_json, listed, modified, read_json, write_json
from dscache.store import chunks
from dscache.store.cache import KEY, Version
from dscache.store.remote.connection import Remote

LIFE_SECONDS = 3600.0
_QUICK_PROTOCOLS = ("file", "memory")  # No driver has to be loaded, and no connection opened.


def summary(version: Version) -> str:
    """A digest that changes whenever a version has something new to upload."""
    facts = [version.refreshing_since(), version.state(), bool(version.row_check())]
    return digest_json([sorted(chunks.stems(version)), facts])


def is_uploaded(remote: Remote, version: Version) -> bool:
    receipt = remote.receipts.get(version)
    if receipt is None and (path := _path(remote, version)):
        receipt = (read_json(path) or {}).get("summary", ""), modified(path)
    return receipt is not None and _is_recent(receipt[1]) and receipt[0] == summary(version)


def note(remote: Remote, version: Version, uploaded: str) -> None:
    """Record that the remote has all of a version. `uploaded` is its `summary` from before the upload began."""
    remote.receipts[version] = uploaded, time.time()
    if path := _path(remote, version):
        with suppress(OSError):
            write_json(path, {"summary": uploaded}, sync=False)
            for other in listed(path.parent):
                if KEY.fullmatch(other.name) and not _is_recent(modified(other)):
                    other.unlink()


def _is_recent(moment: float) -> bool:
    return abs(time.time() - moment) < LIFE_SECONDS


def _path(remote: Remote, version: Version) -> Path | None:
    if remote.address.protocol in _QUICK_PROTOCOLS:
        return None
    return version.cache.root / "uploads" / digest_json([remote.address.identity, version.key])
