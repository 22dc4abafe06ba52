"""What it takes to go on using data of format 1, where dscache has since come to write or name things differently."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dscache.fs.files import digest_json

# Stored keys name dscache's own functions and classes by these modules, wherever those live now.
NAMES_IN_KEYS = {
    "dscache.api.generate": "dscache.stream.generator",
    "dscache.api.map": "dscache.engine.api",
    "dscache.api.reroute": "dscache.reroute",
    "dscache.api.save": "dscache.stream.save",
    "dscache.display.report": "dscache.report",
    "dscache.keys.hash.custom": "dscache.keys.custom",
    "dscache.progress": "dscache.engine.events",
}


def is_pattern_with_matches(name: str, path: str) -> bool:
    """Whether a file that was stored as missing is really a glob pattern or a path with `~`, and finds files."""
    pattern = os.path.expanduser(name) if name.startswith("~") else path
    return (pattern != path or "*" in name) and any(glob.iglob(pattern, recursive=True))


def digest_with_full_paths(part: Mapping[str, Any]) -> str:
    """The digest of a generator's part, in which paths do not count relative to the project."""
    return digest_json(repr(part))


def tells_large_types_apart(as_typed: list[str], plain: list[str]) -> bool:
    """Whether a call may be stored under the features as they are typed: `large_string` where it is now `string`."""
    return as_typed != plain


def facts_file(record: Path) -> Path:
    """The file beside a record of a step's history that may hold more fields of its reports."""
    return record.with_suffix(".facts")


def with_facts(body: dict[str, Any], facts: dict[str, Any] | None) -> dict[str, Any]:
    """A record of a step's history, with the fields that were stored apart from it, if they are of the same run."""
    facts = facts or {}
    for name in ("report", "last_work") if facts.get("time") == body["time"] else ():
        further = dict(facts.get(name, {}))
        for failure, path in zip(body[name]["failures"], further.pop("paths", ())):
            failure["path"] = path
        body[name].update(further)
    return body


# Saved datasets. The oldest shards have no record of their content, which the next save works out by reading them.

SHARD_NOTE = ".json"  # The suffix of the record of a finished shard, in a save that stopped early.


def shard_fits(size: int, rows: int, limit: int) -> bool:
    """Whether an old shard may have been cut for this `max_shard_size`, which it could pass by an eighth."""
    return size <= 1.125 * limit or rows == 1


def skipped_rows(batches: list[Any], number: int) -> list[int]:
    """The source rows that were left out of one record batch of an old shard, from that shard's field `batches`."""
    return [row for row, _ in batches[number][1]] if number < len(batches) else []
