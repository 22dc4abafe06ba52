"""What the cache remembers about users' folders: what `from_folder` last found in one, and what was last saved to one.

Losing either is harmless. The next load then counts every file as added, and the next save compares its rows.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from dscache.fs.files import digest_json, read_json, write_bytes, write_json
from dscache.store.cache import Cache

_SEPARATOR = "\0"  # The one character that no file's name holds.
_SEAL_BYTES = 32


@dataclass(frozen=True)
class Listing:
    """The files that `from_folder` loaded from a folder."""

    names: list[str]  # Relative to the folder, and sorted.
    digests: list[str]  # The digest of each file's content.
    stamp: str | None  # The files' joint stamp. While it is the same, so are the digests.
    is_checked: bool  # Whether every file was seen to decode.


def read_listing(cache: Cache, subject: object) -> Listing | None:
    """The stored listing, or None if it is missing or damaged. `subject` is any JSON value that identifies it."""
    try:
        content = _listing_path(cache, subject).read_bytes()
    except OSError:
        return None
    seal, body = content[:_SEAL_BYTES], memoryview(content)[_SEAL_BYTES:]
    if seal != xxhash.xxh3_128_hexdigest(body).encode():
        return None
    stamp, checked, *pairs = str(body, "utf-8").split(_SEPARATOR)
    return Listing(pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :], stamp or None, bool(checked))


def write_listing(cache: Cache, subject: object, listing: Listing) -> None:
    head = [listing.stamp or "", "checked" if listing.is_checked else ""]
    body, path = _SEPARATOR.join([*head, *listing.names, *listing.digests]).encode(), _listing_path(cache, subject)
    with suppress(OSError):  # The cache may be read-only.
        cache.create()
        write_bytes(path, xxhash.xxh3_128_hexdigest(body).encode() + body, sync=False)


def _listing_path(cache: Cache, subject: object) -> Path:
    return cache.root / "listings" / digest_json(subject)


def last_save(cache: Cache, folder: str) -> str | None:
    """The digest that `note_save` stored for a folder or URL, if any."""
    return (read_json(_save_path(cache, folder)) or {}).get("digest")


def note_save(cache: Cache, folder: str, digest: str) -> None:
    """Store a digest of a finished save's source and shards, so that an unchanged source need not be read again."""
    with suppress(OSError):
        write_json(_save_path(cache, folder), {"digest": digest}, sync=False)


def _save_path(cache: Cache, folder: str) -> Path:
    return cache.root / "saves" / f"{digest_json(folder)}.json"
