"""Runs the `map`, `filter` and `from_generator` calls that libraries make, such as those inside a trainer.

The user cannot edit such a call, so it never fails where stock would work. If dscache cannot serve it, `datasets`
computes it with no cache, and a note says why.
"""

from __future__ import annotations

import functools
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from datasets import Dataset, DatasetDict

from dscache import progress, scope
from dscache.api.generate import from_generator
from dscache.api.map import cached_filter, cached_map
from dscache.code import call_site
from dscache.display.report import Report
from dscache.display.secrets import error_text
from dscache.errors import CacheMiss, DryRunStop, DscacheError, UnhashableError, is_dscaches_limit
from dscache.fs.files import scratch_folder
from dscache.options import DRY_RUN, Library
from dscache.run.verdicts import with_datasets
from dscache.step.recipe import plain_function
from dscache.store.cache import Cache

# Stock's cache is told of these. A library's fingerprint misses what the function reads, so it is no key here.
_FOR_STOCK = ("new_fingerprint", "fingerprint", "cache_dir", "cache_file_name", "cache_file_names", "suffix_template")


@dataclass(frozen=True)
class LibraryCall:
    """A library's call of the `method` of `source`, which is None for `from_generator`."""

    method: str
    source: Any
    function: Any
    options: Mapping[str, Any]

    def run(self, caller: FrameType) -> Any:
        """Return the call's result, from dscache if it can serve it."""
        __tracebackhide__ = True
        owner, entry = call_site.entry(caller)
        flags = scope.cell.flags if scope.cell else {}
        library = Library(call_site.library_running(caller), flags.get("name") or owner)
        label = f"{library.owner}: {call_site.function_label(plain_function(self.function), self.method)}"
        progress.hits.show_after(entry)
        try:
            result = self._cached(label, library)
        except Exception as error:
            if not is_dscaches_limit(error):
                raise
            why = _reason(error)
        else:
            return self._with_named_files(result) if self._names_files else result
        return self._report_uncached(label, library, why, flags.get("mode"))

    @property
    def _names_files(self) -> bool:
        return bool(self.options.get("cache_file_name") or self.options.get("cache_file_names"))

    def _cached(self, label: str, library: Library) -> Any:
        __tracebackhide__ = True
        options = {name: value for name, value in self.options.items() if name not in _FOR_STOCK}
        options |= {"name": label, "library": library}
        Cache.open()  # A stream would find a folder that it cannot use only when it is read.
        if self.source is None:
            return from_generator(self.function, **options)
        if self.method == "filter" and self._names_files:
            raise DscacheError("The library names a file for the indices of the rows, which only `datasets` writes.")
        return (cached_map if self.method == "map" else cached_filter)(self.source, self.function, **options)

    def _with_named_files(self, result: Any) -> Any:
        """Copy a map's result into the files that the library has named, since it may open them itself."""

        def copy(split: Dataset, _: Any, given: dict[str, Any]) -> Dataset:
            if not given.get("cache_file_name"):
                return split
            files = {name: given[name] for name in ("cache_file_name", "suffix_template", "num_proc") if name in given}
            fresh = {"load_from_cache_file": False, "new_fingerprint": _new_fingerprint()}
            copied = split.with_format("arrow").map(batched=True, features=split.features, **files, **fresh)
            copied.set_format(**split.format)
            return copied

        return self._by_split(result, copy)

    def _report_uncached(self, label: str, library: Library, why: str, mode: str | None) -> Any:
        """Compute the call with no cache and give it a verdict, unless the cell's mode forbids computing."""
        __tracebackhide__ = True
        if scope.cell:
            scope.cell.steps += 1
        note = f"This step is computed with no cache. {why}"
        if mode == "cached-only":
            raise CacheMiss(f"The result of {label} cannot be cached. {why} Run it without --cached-only.")
        rows = sum(len(split) for split in _splits(self.source))
        with progress.Progress(label, owner=library.owner) as shown:
            if mode == DRY_RUN:
                forecast = Report(label, "miss", 0, rows, notes=(note,), action="would be computed")
                shown.finish(progress.Run(forecast), keep=False)
                raise DryRunStop
            with scope.in_step():
                result = self._uncached()
            rows = len(result) if self.source is None else rows
            report = Report(label, "miss", 0, rows, seconds=shown.seconds, notes=(note,), reason="not cached")
            shown.finish(with_datasets(progress.Run(report), [self.source], [result]))
        return result

    def _uncached(self) -> Any:
        """Make the call with `datasets`, in such a way that neither it nor a later stock step finds an old result."""
        __tracebackhide__ = True
        if self.source is None:
            return Dataset.from_generator(self.function, **{**self.options, "cache_dir": _new_folder()})
        if not isinstance(self.source, Dataset | DatasetDict):  # A stream caches nothing.
            return getattr(self.source, self.method)(self.function, **self.options)

        def compute(split: Dataset, function: Any, given: dict[str, Any]) -> Any:
            __tracebackhide__ = True
            given |= {"load_from_cache_file": False, "new_fingerprint": _new_fingerprint()}
            if split.cache_files and not given.get("cache_file_name") and not given.get("keep_in_memory"):
                try:  # Beside its input, a file that nothing finds again would stay for good.
                    given["cache_file_name"] = os.path.join(_new_folder(), "result.arrow")
                except OSError:
                    given["keep_in_memory"] = True
            return getattr(split, self.method)(function, **given)

        return self._by_split(self.source, compute)

    def _by_split(self, data: Any, act: Callable[[Dataset, Any, dict[str, Any]], Any]) -> Any:
        """Call `act` on each split of `data`, with the function and the arguments that stock would give that split."""
        __tracebackhide__ = True
        given = dict(self.options)
        if not isinstance(data, DatasetDict):
            return act(data, self.function, given)
        files, with_split = given.pop("cache_file_names", None) or {}, given.pop("with_split", False)
        results = DatasetDict()
        for name, split in data.items():
            function = _WithLastArgument(self.function, name) if with_split else self.function
            results[name] = act(split, function, {**given, "cache_file_name": files.get(name)})
        return results


class _WithLastArgument(functools.partial):  # type: ignore[type-arg]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, *self.args, **kwargs)


def _splits(source: Any) -> Iterator[Dataset]:
    splits = source.values() if isinstance(source, DatasetDict) else [source]
    return (split for split in splits if isinstance(split, Dataset))


def _reason(error: Exception) -> str:
    """An error as a sentence for the note, without the arguments that only the library could pass."""
    text = str(error) if isinstance(error, DscacheError) else error_text(error)
    first = text.strip().partition("\n")[0].rstrip(".") + "."
    if isinstance(error, UnhashableError):
        return f"{first} To cache it, leave that out with --ignore, or key it with dscache.register_hasher."
    return first


def _new_fingerprint() -> str:
    return uuid.uuid4().hex[:16]


def _new_folder() -> str:
    return tempfile.mkdtemp(dir=scratch_folder())
