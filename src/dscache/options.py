"""Defines the options of a step, and checks them before any work starts."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from dscache.errors import BadType, BadValue, suggest
from dscache.failures import check_max_failures

MODES = ("auto", "refresh", "verify", "cached-only")
DRY_RUN = "dry-run"
NO_MEANING = frozenset({"cache_file_name", "cache_file_names", "disable_nullable", "suffix_template", "desc"})
CONTROLS = frozenset(
    {"name", "ignore", "depends_on", "mode", "reuse_previous", "on_error", "executor", "hash_funcs"}
    | {"retries", "max_concurrency", "cache_dir"}
    | {"per_row", "row_index", "accept", "max_failures", "distinct", "preview", "library"}
)
FILTER = NO_MEANING - {"disable_nullable"} | CONTROLS | {"with_indices", "with_rank", "input_columns", "batched"}
FILTER |= {"batch_size", "load_from_cache_file", "writer_batch_size", "fn_kwargs", "num_proc", "new_fingerprint"}
FILTER |= {"keep_in_memory"}
MAP = FILTER | NO_MEANING | {"with_split", "drop_last_batch", "remove_columns", "features"}
MAP |= {"try_original_type", "on_mixed_types"}
_TO_FRAME = {"DataFrame": "", "Series": ".to_frame()", "LazyFrame": ".collect()"}


@dataclass(frozen=True)
class Library:
    """The library that makes a step's call: its package's `name`, and the class or function that labels its steps."""

    name: str
    owner: str


@dataclass(frozen=True)
class Options:
    """A step's options: the arguments of the `datasets` methods that have an effect here, and then dscache's own."""

    with_indices: bool = False
    with_rank: bool = False
    with_split: bool = False
    input_columns: tuple[str, ...] | None = None
    batched: bool = False
    batch_size: int | None = 1000
    drop_last_batch: bool = False
    remove_columns: tuple[str, ...] = ()
    keep_in_memory: bool = False
    writer_batch_size: int = 1000
    features: Any = None
    fn_kwargs: Mapping[str, Any] = field(default_factory=dict)
    num_proc: int = 0
    new_fingerprint: str | None = None
    try_original_type: bool = True
    on_mixed_types: str | None = "use_json"

    name: str | None = None
    ignore: tuple[str, ...] = ()
    depends_on: tuple[object, ...] = ()
    mode: str = "auto"
    reuse_previous: bool = False
    on_error: str = "raise"
    executor: Any = None
    hash_funcs: Mapping[Any, Any] | None = None
    retries: int = 0
    max_concurrency: int = 16
    cache_dir: str | os.PathLike[str] | None = None
    per_row: bool = False
    row_index: str | None = None
    accept: tuple[str, ...] = ()
    max_failures: int | float | None = None
    distinct: bool = False
    preview: int = 0  # Rows. `--preview` is a dry run that tries these first.

    library: Library | None = None  # Set by dscache itself, for a call that is not the user's.
    desc: str | None = None
    notes: tuple[str, ...] = ()  # For the verdict, about arguments that do nothing here.

    @property
    def has_workers(self) -> bool:
        return bool(self.num_proc) or self.executor is not None

    @property
    def use_json(self) -> bool:
        from dscache.tables.hf import Json

        return Json is not None and self.on_mixed_types == "use_json"


def parse(given: Mapping[str, Any], allowed: Collection[str], caller: str) -> Options:
    """Check the keyword arguments that were given to `caller`, and return them as `Options`."""
    for name in given:
        if name not in allowed:
            raise BadType(f"{caller} has no argument {name!r}.{suggest(name, allowed)}")
    known = {field.name for field in fields(Options)}
    keeps_none = ("batch_size", "on_mixed_types")
    values = {name: given[name] for name in known & given.keys() if given[name] is not None or name in keeps_none}
    for name in ("input_columns", "remove_columns", "ignore", "depends_on", "accept"):
        if name in values:
            values[name] = listify(name, values[name])
    if _wants_refresh(given) and values.get("mode", "auto") == "auto":
        values["mode"] = "refresh"
    values["per_row"] = bool(values.get("per_row") or values.get("row_index"))
    if values.get("features") is not None:
        values["features"] = as_features(values["features"])
    if named := [name for name in ("cache_file_name", "cache_file_names") if given.get(name)]:
        values["notes"] = (f"{named[0]}= is ignored. cache_dir= moves the cache, and save_to_disk writes a folder.",)
    return _checked(Options(**values))


def _wants_refresh(given: Mapping[str, Any]) -> bool:
    from datasets import is_caching_enabled

    load = given.get("load_from_cache_file")
    return not (is_caching_enabled() if load is None else load)


def listify(name: str, value: Any) -> tuple[Any, ...]:
    if name == "depends_on":
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    many = isinstance(value, Iterable) and not isinstance(value, str)
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in (value if many else [value])]
    if not all(isinstance(item, str) for item in items):
        raise BadType(f'{name} takes names in quotes, as in {name}=["text"].')
    return tuple(items)


def as_features(features: Any) -> Any:
    from datasets import Features

    try:
        features = Features(features)
        features.arrow_schema  # noqa: B018
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise BadType(f"features must be a datasets.Features, with a feature for each column: {error}") from None
    return features


def builder_for(data: object) -> str | None:
    """The call that makes a `Dataset` of a DataFrame or an Arrow table. None for other data."""
    for kind in type(data).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("pandas", "polars") and kind.__name__ in _TO_FRAME:
            return f"Dataset.from_{library}(data{_TO_FRAME[kind.__name__]})"
        if (library, kind.__name__) == ("pyarrow", "Table"):
            return "Dataset(table)"
    return None


def _checked(options: Options) -> Options:
    choose("mode", options.mode, MODES, also=(DRY_RUN,))
    choose("on_error", options.on_error, ("raise", "skip"))
    choose("on_mixed_types", options.on_mixed_types, ("use_json", None))
    for name, least in (("num_proc", 0), ("retries", 0), ("max_concurrency", 1), ("writer_batch_size", 1)):
        at_least(name, getattr(options, name), least)
    if options.batch_size is not None and not hasattr(options.batch_size, "__index__"):
        raise BadType(f"batch_size must be a whole number or None, not {options.batch_size!r}.")
    if options.preview and options.mode != DRY_RUN:
        raise BadValue("A sample must not pass for the result, so there is no preview=. Call dscache.preview instead.")
    check_max_failures(options.max_failures)
    kinds = {"name": str, "new_fingerprint": str, "row_index": str, "fn_kwargs": Mapping, "hash_funcs": Mapping}
    if not isinstance(options.library, Library | None):
        raise BadType("library= is set by dscache, for the calls that libraries make. Leave it out.")
    for name, kind in kinds.items():
        if not isinstance(value := getattr(options, name), kind | None):
            raise BadType(f"{name} must be a {'str' if kind is str else 'dict'}, not {type(value).__name__}.")
    if options.executor is not None and (not hasattr(options.executor, "submit") or isinstance(options.executor, type)):
        kind_name = "its class" if isinstance(options.executor, type) else type(options.executor).__name__
        raise BadType(f"executor must be a concurrent.futures.Executor or a Dask Client, not {kind_name}.")
    return options


def at_least(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise BadValue(f"{name} must be a whole number from {least} up, not {value!r}.")


def choose(name: str, value: object, choices: tuple[object, ...], also: tuple[object, ...] = ()) -> None:
    if value not in choices + also:
        raise BadValue(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def disabled() -> bool:
    return is_switched_on("DSCACHE_DISABLE")


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")
