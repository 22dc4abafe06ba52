"""Finds in a step's history the two results that a diff compares."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from dscache.diffs import html, inputs, pairing, sides
from dscache.diffs.compare import compare
from dscache.diffs.result import Diff
from dscache.diffs.samples import samples
from dscache.diffs.sides import Side
from dscache.display.markup import Html
from dscache.step.sources.dataset import DatasetSource
from dscache.store import history, plans
from dscache.store.cache import Cache
from dscache.store.format import Record, StepName
from dscache.tables import arrays


def of_step(cache: Cache, step: StepName, key: str | None = None, limit: int = 20) -> Diff | None:
    """Compare a step's last version, or the one with `key`, with the one before. None if the cache lacks either."""
    records = _from(history.records(cache, step), key)
    if not records:
        return None
    with cache.keeping_digests(read_only=True):
        source = inputs.at_hand(records[0].traits.input)
        after = side_of(cache, records[0], source)
        before = side_before(after, records[0].traits.input, records[1:]) if after else None
        return compare(before, after, source, limit) if before and after else None


def first_rows(cache: Cache, step: StepName, key: str | None = None, count: int = 5) -> Html:
    records = _from(history.records(cache, step), key)
    source = inputs.at_hand(records[0].traits.input) if records else None
    side = side_of(cache, records[0], source) if records else None
    if side is None:
        return Html()
    side = pairing.as_rows(side) if side.kind == "generator" else side
    done = side.done[:count]
    positions = arrays.ranges(done["start"], (done["stop"] - done["start"]).clip(max=count))[:count]
    return html.samples(samples(side, source, positions.tolist()))


def _from(records: list[Record], key: str | None) -> list[Record]:
    """The records of finished runs, from the one with a key back in time."""
    finished = [record for record in records if record.finished]
    keys = [record.key for record in finished]
    if key is None:
        return finished
    return finished[keys.index(key) :] if key in keys else []


def side_of(cache: Cache, record: Record, source: DatasetSource | None = None) -> Side | None:
    """Load the result of a recorded run. `source` is its input, if at hand."""
    version, identity = cache.version(record.key), record.traits.input
    side = sides.load(version, identity, plans.load(plans.path_for_input(version, identity)), source)
    if side and side.identity is None and _is_all_of(side, record):
        return replace(side, identity=identity)
    return side


def _is_all_of(side: Side, record: Record) -> bool:
    """Whether the version holds just one run, and that was on the record's input."""
    is_one_run = len({chunk.run for chunk in side.chunks}) == 1
    return is_one_run and record.report.status == "miss" and record.report.rows_computed == side.plan.rows


def side_before(after: Side, identity: str, earlier: Iterable[Record]) -> Side | None:
    """Load the result that came before: under the last other key, or this one if a file was edited since."""
    version = after.version
    plan = plans.load(plans.path_for_input(version, identity))
    others = [record for record in earlier if record.finished and record.key != version.key]
    if plan and plan.replaced and (not others or others[0].time < plan.time):
        side = sides.load(version, identity, plan.replaced)
        if side and side.identity:
            return side
    return next(filter(None, (side_of(version.cache, record) for record in others)), None)
