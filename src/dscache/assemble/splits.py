"""Laying out a result, one split at a time."""

from __future__ import annotations

import numpy as np

from dscache.assemble.columns import Assembler
from dscache.plan import Plan
from dscache.step import GeneratorStep, MapStep, Step
from dscache.store.cache import Version
from dscache.store.results import Layout, Result

HALVED = "A batch that failed was halved, so some rows were computed in smaller batches."


def assemble(step: Step, plan: Plan, version: Version) -> Result:
    """Columns that have to be gathered or widened are written to `version`."""
    layout = Layout()
    if isinstance(step, GeneratorStep):
        layout.splits.append(Assembler(layout, version, step.options, None).mapped(plan.chunks, plan.done))
    else:
        _lay_out_splits(step, plan, version, layout)
    return Result(layout, plan.rows, plan.seconds)


def _lay_out_splits(step: MapStep, plan: Plan, version: Version, layout: Layout) -> None:
    source = step.source
    edges = np.searchsorted(plan.done["start"], source.offsets)
    for view, offset, low, high in zip(source.views, source.offsets.tolist(), edges, edges[1:]):
        assembler = Assembler(layout, version, step.options, view)
        arrange = assembler.filtered if step.is_filter else assembler.mapped
        layout.splits.append(arrange(plan.chunks, plan.done[low:high], offset) if view.rows else None)
    if step.stores_batches and _has_halves(step, plan):
        layout.notes.append(HALVED)


def _has_halves(step: MapStep, plan: Plan) -> bool:
    calls, done = step.calls.listed(), plan.done
    lengths = np.diff(calls)[np.searchsorted(calls[:, 0], done["start"], side="right") - 1, 0]
    return bool((done["stop"] - done["start"] < lengths).any())
