"""Naming the media files that were edited in place. Calls that count them by content keep no names to compare."""

from __future__ import annotations

from collections.abc import Iterator

from dscache.fs.contents import status_of
from dscache.observe.reads import Read, name_of
from dscache.plan import Plan
from dscache.plan.signatures import columns_by_content
from dscache.step import MapStep, Step
from dscache.store.format import Record
from dscache.tables import media

CLOCK_LAG_SECONDS = 0.01  # File times come from a coarser clock than the time of a run.


def edited_since(last: Record | None, step: Step, plan: Plan) -> list[Read]:
    """The files of the missing calls that were written or removed since the last run on the same rows."""
    if not isinstance(step, MapStep) or not last or last.traits.input != step.source.identity:
        return []
    files = dict.fromkeys(_files_of_missing(step, plan))
    return [Read("file", name_of(path), "as it was") for path in files if _is_newer(path, last.time)]


def _files_of_missing(step: MapStep, plan: Plan) -> Iterator[str]:
    columns = columns_by_content(plan.chunks)
    for block in step.source.blocks(plan.missing.listed(), batched=False, names=columns) if columns else ():
        for name in sorted(columns.intersection(block.view.features).difference(block.heavy)):
            yield from media.local_files(
                [path for _, path in media.paths(block.column(name), block.view.features[name])]
            )


def _is_newer(path: str, time: float) -> bool:
    status = status_of(path)
    return status is None or max(status.st_mtime, status.st_ctime) > time - CLOCK_LAG_SECONDS
