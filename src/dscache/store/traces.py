"""Which calls made up a result, so that it can be compared with another when its input is no longer there."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from dscache.fs.files import digest_json, read_sealed, write_sealed
from dscache.store import format
from dscache.store.cache import Version
from dscache.store.format import Trace


def path_of(version: Version, input_identity: str) -> Path:
    return version.results / f"{digest_json(['trace', input_identity])}.json"


def remember(version: Version, input_identity: str, trace: Trace) -> None:
    with suppress(OSError):
        write_sealed(path_of(version, input_identity), format.dump_trace(trace), sync=False)


def recall(version: Version, input_identity: str) -> Trace | None:
    body = read_sealed(path_of(version, input_identity))
    return format.load_trace(body) if body else None
