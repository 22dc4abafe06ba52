"""For each folder that was saved to, a digest of its last save. It is only a shortcut, so losing it is harmless."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from dscache.fs.files import digest_json, read_json, write_json
from dscache.store.cache import Cache


def last_save(cache: Cache, folder: str) -> str | None:
    return (read_json(_note(cache, folder)) or {}).get("digest")


def note_save(cache: Cache, folder: str, digest: str) -> None:
    with suppress(OSError):
        write_json(_note(cache, folder), {"digest": digest}, sync=False)


def _note(cache: Cache, folder: str) -> Path:
    return cache.root / "saves" / f"{digest_json(folder)}.json"
