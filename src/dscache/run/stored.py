"""The chunks of a version that may serve a step."""

from __future__ import annotations

import re
import sys

from dscache.display.report import plural
from dscache.run.context import Context
from dscache.store import chunks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ALONE, IMPORTS, RowCheck


def usable_chunks(context: Context, version: Version) -> list[Chunk]:
    if version.exists():
        context.lease(version)
    sound, damaged = chunks.load_chunks(version)
    if damaged and version == context.version:
        count = plural(damaged, "damaged chunk")
        context.note(f"{count} in the cache could not be used; `dscache gc` removes such files.")
    return serving(context, sound, refreshes.last_finished(version), version.row_check())


def serving(context: Context, stored: list[Chunk], refreshed: int, check: RowCheck | None) -> list[Chunk]:
    """`refreshed` is when the version's last finished refresh began."""
    stored = [chunk for chunk in refreshes.without_undone(stored, refreshed) if _may_be_checked(context, chunk)]
    if is_uneven(check, stored):  # Then the rows that were paired with outputs by position may be wrong.
        return [chunk for chunk in stored if ALONE in chunk.facts]
    return stored


def is_uneven(check: RowCheck | None, stored: list[Chunk]) -> bool:
    """Whether the function has been seen to give a row no output, or several."""
    singles = (chunk for chunk in stored if ALONE in chunk.facts)
    return bool(check and check.alone) or any((chunk.calls("outputs").to_numpy() != 1).any() for chunk in singles)


def _may_be_checked(context: Context, chunk: Chunk) -> bool:
    """Importing a module runs it. So a chunk from a remote may ask only for one that the step's own code names."""
    for name in chunk.facts.get(IMPORTS, ()):
        if not _is_own_import(context, module := str(name).partition(":")[0]):
            context.note(
                f"Rows from the remote depend on the module {module!r}, and dscache imports nothing because a remote "
                "says so. Import it before this step to use them.",
                urgent=True,
            )
            return False
    return True


def _is_own_import(context: Context, module: str) -> bool:
    if module in sys.modules:
        return True
    package, _, name = module.rpartition(".")
    statement = re.compile(rf"^\s*(import|from)\s.*\b{re.escape(name)}\b", re.MULTILINE)
    code = (part.text for part in context.capture.recipe.ingredients if part.kind in ("function", "class"))
    return (
        name.isidentifier() and any(map(statement.search, code)) and (not package or _is_own_import(context, package))
    )
