"""Makes a cached stream, and says what the cache has for one."""

from __future__ import annotations

from functools import partial

from datasets import IterableDataset

from dscache import scope
from dscache.display.report import Report
from dscache.errors import DryRunStop
from dscache.options import DRY_RUN
from dscache.progress import Progress, Run
from dscache.run import modes
from dscache.run.context import describe, new_progress
from dscache.store.cache import Cache
from dscache.stream import verdict
from dscache.stream.reader import Reader
from dscache.stream.step import StreamStep
from dscache.stream.stored import StoredCalls
from dscache.tables import hf


def cached_stream(stream: IterableDataset, step: StreamStep) -> IterableDataset:
    """The stream that `map` or `filter` would give, with each pass served from the cache."""
    options = step.options
    if options.mode == DRY_RUN:
        _dry_run(step)
    names = ["with_indices", "input_columns", "batched", "batch_size"]
    names += [] if step.is_filter else ["drop_last_batch", "remove_columns", "features"]
    given = {name: list(it) if type(it := getattr(options, name)) is tuple else it for name in names}
    with scope.in_step():  # So that this call is not rerouted.
        result = (stream.filter if step.is_filter else stream.map)(
            step.function, **given, fn_kwargs=dict(options.fn_kwargs)
        )
    return hf.served_by(result, partial(Reader, step))


def explain_stream(step: StreamStep) -> Report:
    """Say what the cache has for a stream's step, and why its key has changed. No row is read."""
    cache, mode = Cache.open(step.options.cache_dir), modes.explaining(modes.MODES[step.options.mode])
    with cache.keeping_digests(read_only=True):
        context = describe(step, mode, cache, new_progress(step))
        return verdict.forecast(context, None if context.state() else StoredCalls(context, step))


def _dry_run(step: StreamStep) -> None:
    """Show a step's forecast, and stop the cell if the cache has nothing for it."""
    report = explain_stream(step)
    with Progress(report.name) as shown:
        shown.finish(Run(report), keep=False)
    if report.status == "miss":
        raise DryRunStop
