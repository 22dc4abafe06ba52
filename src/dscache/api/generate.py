"""Provides `from_generator`, a step whose calls are the parts of a generator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from datasets import Dataset, Split

from dscache import options as opts
from dscache import run, scope
from dscache.errors import BadType
from dscache.step import GeneratorStep

_OWN = opts.CONTROLS - {"retries", "max_concurrency"}
_STOCK = {"features", "keep_in_memory", "num_proc", "writer_batch_size", "on_mixed_types"}
_BUILDER = {"config_name", "dataset_name", "hash", "base_path", "token", "repo_id", "data_dir", "storage_options"}
_BUILDER |= {"info", "version", "description", "data_files"}


def from_generator(
    generator: Callable[..., Iterable[Mapping[str, Any]]],
    *,
    gen_kwargs: Mapping[str, Any] | None = None,
    split: Any = Split.TRAIN,
    fingerprint: str | None = None,
    **options: Any,
) -> Dataset:
    """Build a dataset as `Dataset.from_generator` does, cached by the generator's code and the files that it reads.

    >>> def lines(files):
    ...     for file in files:
    ...         yield from ({"text": line} for line in open(file))
    >>> dataset = from_generator(lines, gen_kwargs={"files": ["a.txt", "b.txt"]})

    Lists in `gen_kwargs` split it into parts, and each part is cached on its own. With `fingerprint=`, nothing that
    the generator reaches or reads is hashed. It takes the options of `cached_map` too.
    """
    if opts.disabled():
        stock = {name: value for name, value in options.items() if name not in _OWN - {"cache_dir"}}
        named = {"fingerprint": fingerprint} if fingerprint else {}
        return Dataset.from_generator(generator, gen_kwargs=gen_kwargs, split=split, **stock, **named)
    if not callable(generator):
        raise BadType(
            f"from_generator needs a function that yields rows, not {type(generator).__name__}. Pass the function "
            "itself, with its arguments in gen_kwargs=, or give the rows to dscache.save_to_disk."
        )
    if not isinstance(gen_kwargs, Mapping | None):
        raise BadType(f"gen_kwargs must be a dict, not {type(gen_kwargs).__name__}.")
    parsed = opts.parse(scope.with_cell(options, _OWN | _STOCK), _OWN | _STOCK | _BUILDER, "from_generator")
    info = options.get("info")
    parsed = replace(parsed, new_fingerprint=fingerprint, features=parsed.features or getattr(info, "features", None))
    dataset = run.run_step(GeneratorStep.of(generator, parsed, dict(gen_kwargs or {}), split))[0]
    if info is not None:
        dataset.info.update(replace(info, features=None))
    return dataset
