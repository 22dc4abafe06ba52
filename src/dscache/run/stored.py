"""The chunks of a version that may serve a step."""

from __future__ import annotations

from dscache.report import plural
from dscache.run.context import Context
from dscache.store import chunks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ALONE


def usable_chunks(context: Context, version: Version) -> list[Chunk]:
    if version.exists():
        context.lease(version)
    sound, damaged = chunks.load_chunks(version)
    if damaged and version == context.version:
        count = plural(damaged, "damaged chunk")
        context.note(f"{count} in the cache could not be used; `dscache gc` removes such files.")
    sound = refreshes.without_undone(version, sound)
    if goes_alone(version, sound):  # Then the rows that were paired with outputs by position may be wrong.
        return [chunk for chunk in sound if ALONE in chunk.facts]
    return sound


def goes_alone(version: Version, stored: list[Chunk]) -> bool:
    """Whether the function's batches cannot be told apart by row."""
    check = version.row_check()
    return bool(check and check.alone) or any(ALONE in chunk.facts for chunk in stored)
