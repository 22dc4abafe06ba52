"""Laying out a result, one split at a time."""

from __future__ import annotations

from dscache.assemble.columns import Assembler
from dscache.assemble.outputs import OutputRows
from dscache.plan import Plan
from dscache.step import MapStep, Step
from dscache.store.cache import Version
from dscache.store.results import Layout, Result
from dscache.tables import arrays, spool

HALVED = "A batch that failed was halved, so some rows were computed in smaller batches."


def assemble(step: Step, plan: Plan, version: Version) -> Result:
    """Columns that have to be gathered or widened are written to `version`."""
    layout = Layout()
    if isinstance(step, MapStep):
        _lay_out_splits(step, plan, version, layout)
    else:
        layout.splits.append(Assembler(layout, version, step.options, None).mapped(OutputRows(plan.chunks, plan.done)))
    return Result(layout, plan.rows, plan.seconds)


def _lay_out_splits(step: MapStep, plan: Plan, version: Version, layout: Layout) -> None:
    source = step.source
    edges = [arrays.count_below(plan.done["start"], offset) for offset in source.offsets.tolist()]
    for view, offset, low, high in zip(source.views, source.offsets.tolist(), edges, edges[1:]):
        assembler = Assembler(layout, version, step.options, view, offset, may_share=not step.stands_alone(view))
        arrange = assembler.filtered if step.is_filter else assembler.mapped
        layout.splits.append(arrange(OutputRows(plan.chunks, plan.done[low:high])) if view.rows else None)
    if step.stores_batches and _has_halves(step, plan):
        layout.notes.append(HALVED)


def _has_halves(step: MapStep, plan: Plan) -> bool:
    for done in spool.windows(plan.done):
        starts, stops, sizes = step.calls.runs_at(done["start"]).T
        is_last_batch = (done["stop"] == stops) & ((done["stop"] - done["size"] - starts) % sizes == 0)
        is_one_call = done["stop"] - done["start"] == done["size"]
        if ((done["size"] < sizes) & ~(is_last_batch & is_one_call)).any():
            return True
    return False
