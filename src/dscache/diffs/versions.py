"""Loads a step's finished runs from the cache, to compare the last two or to show the first rows of one."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from dscache.diffs import html, inputs, pairing, sides
from dscache.diffs.compare import compare
from dscache.diffs.result import Diff
from dscache.diffs.samples import samples
from dscache.diffs.sides import Side
from dscache.display.markup import Html
from dscache.store import history
from dscache.store.cache import Cache
from dscache.store.finished import FinishedRun, LastRuns
from dscache.store.format import StepName
from dscache.tables import arrays


def of_runs(cache: Cache, runs: LastRuns, limit: int = 20, columns: Collection[str] | None = None) -> Diff | None:
    """Compare a step's last finished run with the one before. None if the cache lacks either."""
    with cache.keeping_digests(read_only=True):
        before, after = (run and side_of(cache, runs.step, run) for run in (runs.before, runs.last))
        if not (before and after and runs.before):
            return None
        source = inputs.at_hand(runs.last.input)
        found = compare(before, after, source, runs.agreement, limit=limit, columns=columns)
    return found if is_edit(runs) or _read_other_content(before, after) else replace(found, cause="The new input")


def _read_other_content(before: Side, after: Side) -> bool:
    """Whether a file or variable that the calls of both results depend on differed between them."""
    old, new = (
        {it[:2]: it.digest for chunk in side.plan.used_chunks() for it in chunk.reads} for side in (before, after)
    )
    return any(old[name] != new[name] for name in old.keys() & new.keys())


def is_edit(runs: LastRuns) -> bool:
    """Whether the last run differs from the one before it in something other than its input."""
    return runs.before is not None and (runs.before.key != runs.last.key or runs.before.input == runs.last.input)


def side_of(cache: Cache, step: StepName, run: FinishedRun) -> Side | None:
    side = sides.load(cache.version(run.key), run, inputs.at_hand(run.input))
    if side and side.identity is None and _is_all_of(side, history.find(cache, step, run.key), run):
        return replace(side, identity=run.input)
    return side


def _is_all_of(side: Side, record: history.Record | None, run: FinishedRun) -> bool:
    """Whether a version that has no plan holds just one run, and that was on this run's input."""
    if record is None or record.traits.input != run.input or len({chunk.run for chunk in side.chunks}) > 1:
        return False
    return record.report.status == "miss" and record.report.rows_computed == side.plan.rows


def first_rows(cache: Cache, step: StepName, run: FinishedRun, count: int = 5) -> Html:
    if (side := side_of(cache, step, run)) is None:
        return Html()
    side = pairing.as_rows(side) if side.kind == "generator" else side
    done = side.done[:count]
    positions = arrays.ranges(done["start"], (done["stop"] - done["start"]).clip(max=count))[:count]
    return html.samples(samples(side, inputs.at_hand(run.input), positions.tolist()))
