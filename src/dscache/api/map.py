"""Provides `cached_map`, `cached_filter`, `explain` and `preview`, and checks their arguments."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from dscache import options as opts
from dscache import run, scope, stream
from dscache.diffs import Preview
from dscache.display.report import Report
from dscache.errors import BadType, BadValue, suggest
from dscache.fs.files import scratch_folder
from dscache.step import MapStep
from dscache.step.sources.dataset import DatasetSource
from dscache.tables.view import DatasetView

Data = TypeVar("Data", Dataset, DatasetDict, IterableDataset, IterableDatasetDict)
AnyMap = TypeVar("AnyMap", bound=MapStep)


def cached_map(dataset: Data, function: Callable[..., Any] | None = None, **options: Any) -> Data:
    """Do what `dataset.map(function, ...)` does, computing only the calls that the cache does not have.

    >>> lengths = cached_map(dataset, lambda row: {"length": len(row["text"])})

    It takes a `Dataset`, a `DatasetDict` or their iterable forms, which stay lazy, every argument of their `map`, and:

    name             the step's label in verdicts
    ignore           names to leave out of the key
    depends_on       values to add to the key; a Path stands for its content
    hash_funcs       {Type: fn}, to key objects of a type by fn(obj)
    mode             "refresh", "verify" or "cached-only"
    per_row          a batched function treats each row on its own, so rows are reused singly
    row_index        with per_row, the returned column that has each output's place in the batch
    distinct         equal calls share one result
    accept           the token of a harmless change, whose earlier rows then serve
    reuse_previous   keep the rows that a crashed run of earlier code had done
    on_error         "skip" drops and reports rows whose call raises
    max_failures     with "skip", the count or share of failed rows at which to raise
    retries          further tries for a failing call
    max_concurrency  calls in flight for an `async def` (16)
    executor         a concurrent.futures.Executor or a Dask Client
    cache_dir        the cache folder
    """
    __tracebackhide__ = True
    return _run(dataset, function, options, is_filter=False)  # type: ignore[no-any-return, unused-ignore]


def cached_filter(dataset: Data, function: Callable[..., Any] | None = None, **options: Any) -> Data:
    """Do what `dataset.filter(function, ...)` does, cached call by call. It takes the options of `cached_map` too.

    >>> long = cached_filter(dataset, lambda row: len(row["text"]) > 80)
    """
    __tracebackhide__ = True
    return _run(dataset, function, options, is_filter=True)  # type: ignore[no-any-return, unused-ignore]


def explain(dataset: Data, function: Callable[..., Any] | None = None, **options: Any) -> Report:
    """Report what `cached_map` would compute, and why. It computes nothing and writes nothing.

    >>> print(explain(dataset, tokenize, batched=True))

    It compares with the step that last ran this function, or with the one that `name=` gives.
    """
    given = scope.with_cell(options, opts.MAP)
    if _is_stream(dataset):
        steps = _stream_steps(dataset, function, given, "explain", is_filter=False)
        return stream.explain_stream(_as_last_run(steps[0][1], options))
    return run.explain_step(_as_last_run(_step(dataset, function, given, "explain", is_filter=False), options))


def preview(dataset: Dataset | DatasetDict, function: Callable[..., Any], rows: int = 20, **options: Any) -> Preview:
    """Try `cached_map` on a few rows that are spread over the input. Their calls are kept for the full run.

    >>> tried = preview(dataset, clean)
    >>> tried.seconds_estimate, tried.diff.rows_changed
    (41.3, 2)

    A batched step without `per_row` computes whole batches. `name=` says which step's last version to compare with.
    """
    __tracebackhide__ = True
    opts.at_least("rows", rows, 1)
    if _is_stream(dataset):
        raise BadType("A stream has no preview. Use list(cached_map(stream, function).take(20)), whose calls are kept.")
    if options.get("mode") not in (None, "auto"):
        raise BadValue("A preview uses the calls that are stored and makes the others, so it takes no mode=.")
    given = {**scope.with_cell(options, opts.MAP), "mode": opts.DRY_RUN, "preview": int(rows)}
    if opts.disabled():
        given["cache_dir"] = tempfile.mkdtemp(dir=scratch_folder())
    return run.preview_step(_as_last_run(_step(dataset, function, given, "preview", is_filter=False), options))


def _as_last_run(step: AnyMap, options: dict[str, Any]) -> AnyMap:
    """A step under the label that it was given, or else under the one with which its function last ran."""
    label = options.get("name") or (scope.cell and scope.cell.flags.get("name")) or run.last_label(step)
    return step.with_options(name=label)


def _run(dataset: Any, function: Any, options: dict[str, Any], *, is_filter: bool) -> Any:
    __tracebackhide__ = True
    method = "filter" if is_filter else "map"
    if opts.disabled():
        return getattr(dataset, method)(function, **{k: v for k, v in options.items() if k not in opts.CONTROLS})
    given = scope.with_cell(options, opts.FILTER if is_filter else opts.MAP)
    if _is_stream(dataset):
        steps = _stream_steps(dataset, function, given, f"cached_{method}", is_filter=is_filter)
        streams = [stream.cached_stream(*step) for step in steps]
        return streams[0] if isinstance(dataset, IterableDataset) else IterableDatasetDict(zip(dataset, streams))
    results = run.run_step(_step(dataset, function, given, f"cached_{method}", is_filter=is_filter))
    return DatasetDict(zip(dataset, results)) if isinstance(dataset, DatasetDict) else results[0]


def _step(dataset: Any, function: Any, given: dict[str, Any], caller: str, *, is_filter: bool) -> MapStep:
    views = _views(dataset, caller)
    function, options = _checked(dataset, function, given, caller, is_filter=is_filter)
    for view in views:
        _check_columns(view, options)
    return MapStep(function, options, DatasetSource(views), is_filter)


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | IterableDatasetDict)


def _stream_steps(
    dataset: Any, function: Any, given: dict[str, Any], caller: str, *, is_filter: bool
) -> list[tuple[IterableDataset, stream.StreamStep]]:
    """Each split of a stream, with its step."""
    function, options = _checked(dataset, function, given, caller, is_filter=is_filter)
    if function is None:
        raise BadValue("A stream needs its function for the rows that the cache lacks. Pass it with new_fingerprint.")
    splits = [(None, dataset)] if isinstance(dataset, IterableDataset) else dataset.items()
    return [(it, stream.stream_step(it, function, options, name, is_filter=is_filter)) for name, it in splits]


def _checked(
    dataset: Any, function: Any, given: dict[str, Any], caller: str, *, is_filter: bool
) -> tuple[Any, opts.Options]:
    """A step's function and options, with their defaults filled in. Raises if they do not fit."""
    options = opts.parse(given, opts.FILTER if is_filter else opts.MAP, caller)
    if function is None and options.new_fingerprint:
        options = replace(options, mode="cached-only")
    elif function is None:
        function = keep_all if is_filter and not options.batched else keep_batch if is_filter else identity
    elif not callable(function):
        raise BadType(
            f"{caller} needs a function as its second argument, not {type(function).__name__}. "
            "Pass the function itself, without calling it."
        )
    if options.with_split and not isinstance(dataset, DatasetDict | IterableDatasetDict):
        raise BadValue("with_split=True needs a DatasetDict. Leave it out for a single Dataset.")
    return function, options


def _views(dataset: Any, caller: str) -> list[DatasetView]:
    splits = dataset.items() if isinstance(dataset, DatasetDict) else [(None, dataset)]
    for _, split in splits:
        if not isinstance(split, Dataset):
            raise BadType(
                f"{caller} takes a Dataset, a DatasetDict or a stream as its first argument, not "
                f"{type(split).__name__}. Build one with {opts.builder_for(split) or 'Dataset.from_list or from_dict'}."
            )
    return [DatasetView(split, None if name is None else str(name)) for name, split in splits]


def _check_columns(view: DatasetView, options: opts.Options) -> None:
    for argument in ("input_columns", "remove_columns"):
        for name in getattr(options, argument) or ():
            if name not in view.features:
                owner = f"the split {view.split!r}" if view.split else "the dataset"
                raise BadValue(
                    f"{argument} names {name!r}, but {owner} has the columns {list(view.features)}."
                    + suggest(name, view.features)
                )


def identity(row: Any, *_: object) -> Any:
    return row


def keep_all(*_: object) -> bool:
    return True


def keep_batch(batch: Any, *_: object) -> list[bool]:
    return [True] * len(batch[next(iter(batch))])
