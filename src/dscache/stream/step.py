"""The step of a stream's map or filter: its recipe, and the options that can apply to it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any

from dscache import keys, scope
from dscache.errors import BadValue
from dscache.options import Options
from dscache.step import MapStep
from dscache.step.recipe import describe
from dscache.step.sources.dataset import DatasetSource

RANDOM = "random"
_SEEDS = ("random.seed", "numpy.seed", "torch.seed")  # No stored call has drawn, unless its draws are to be kept.
_IN_PARALLEL = "A stream runs in the process that iterates it. For several, give it to a DataLoader with num_workers."
_NO_MEANING = {
    "num_proc": _IN_PARALLEL,
    "executor": _IN_PARALLEL,
    "with_rank": "In a DataLoader, torch.utils.data.get_worker_info() has the worker's number.",
    "keep_in_memory": "A stream holds only a few rows at a time, so leave it out.",
    "preview": "To try the function on a few rows, use list(stream.take(20)). Those calls are kept.",
}


@dataclass(frozen=True)
class StreamStep(MapStep):
    """A map or a filter whose rows are not known in advance. It never changes, so it can be sent to a worker."""

    split: str | None = None
    cell_ignores: tuple[str, ...] = ()  # The cell's flags may name what only another of its steps has.
    created: int = field(default_factory=time.time_ns)  # A refresh replaces the calls from before this time.

    @property
    def keeps_draws(self) -> bool:
        return RANDOM in self.options.ignore

    def describe(self) -> keys.Capture:
        options = self.options
        switches = ("batched", "with_indices", "with_split")
        settings: dict[str, Any] = {name: bool(getattr(options, name)) for name in switches} | {
            "stream": True,
            "filter": self.is_filter,
            "batch_size": self.stores_batches and (self.batch_size or "all rows"),
            "per_row": self.per_row,
            "row_index": options.batched and options.row_index,
            "input_columns": options.input_columns and list(options.input_columns),
            "fn_kwargs": dict(options.fn_kwargs),
        }
        ignore = (*(name for name in options.ignore if name != RANDOM), *_SEEDS)
        capture = describe(self.function, settings, replace(options, ignore=ignore), ["PIL"])
        optional = (*_SEEDS, *self.cell_ignores)
        capture.unmatched = {name: close for name, close in capture.unmatched.items() if name not in optional}
        capture.notes = tuple(note for note in capture.notes if "global random generator" not in note)
        return capture


def stream_step(function: Any, options: Options, split: str | None, *, is_filter: bool, on_tables: bool) -> StreamStep:
    """Make the step for one stream. Raises if an option cannot apply to it."""
    for name, fix in _NO_MEANING.items():
        if getattr(options, name):
            raise BadValue(f"{name} cannot apply to a stream. {fix}")
    if on_tables and (options.on_error == "skip" or (options.per_row and options.batched)):
        name = "on_error" if options.on_error == "skip" else "per_row"
        raise BadValue(f"{name} cannot apply to a stream that is formatted as tables. Call with_format(None) first.")
    cell_ignores = tuple(scope.cell.flags.get("ignore", ())) if scope.cell else ()
    if scope.cell:  # The key is taken only when a pass starts, so any name may still match.
        scope.cell.unmatched = {}
    return StreamStep(function, options, DatasetSource([]), is_filter, split=split, cell_ignores=cell_ignores)
