"""Sends calls of `Dataset` methods through dscache, whether the user or a library makes them.

The calls that `datasets` makes inside its own methods stay as they are, and so do libraries' saves.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from dscache import scope
from dscache.api.generate import from_generator
from dscache.api.library_steps import LibraryCall
from dscache.api.map import cached_filter, cached_map
from dscache.api.save import save_to_disk
from dscache.code import call_site
from dscache.code.origin import is_user_code
from dscache.fs import hub
from dscache.options import disabled
from dscache.step.recipe import plain_function

_STOCK: Any = object()  # From a route: this call is not for us.
_reasons: set[object] = set()
_originals: dict[tuple[type, str], Any] = {}


def _step(cached: Callable[..., Any]) -> Callable[..., Any]:
    def route(self: Any, function: Any = None, **options: Any) -> Any:
        __tracebackhide__ = True
        return cached(self, function, **options)

    return route


def _save(self: Any, **options: Any) -> Any:
    path = options.pop("dataset_path", None) or options.pop("dataset_dict_path", None)
    if not isinstance(path, str | os.PathLike):
        return _STOCK
    if hub.is_repository(os.fspath(path)) and "format" not in options:  # The stock method makes only a few commits.
        return _leave("a save_to_disk to a repository of the Hub")
    save_to_disk(self, path, **{"format": "arrow", **options})
    return None


_ROUTES: dict[tuple[type, str], Callable[..., Any]] = {(Dataset, "from_generator"): from_generator}
_ROUTES |= {(Dataset, "save_to_disk"): _save, (DatasetDict, "save_to_disk"): _save}
for _owner in (Dataset, DatasetDict, IterableDataset, IterableDatasetDict):
    _ROUTES |= {(_owner, "map"): _step(cached_map), (_owner, "filter"): _step(cached_filter)}


def _from_library(method: str, given: dict[str, Any], caller: FrameType) -> Any:
    """Route a call that is not the user's."""
    __tracebackhide__ = True
    library, options = call_site.library_running(caller), dict(given)
    source, function = options.pop("self", None), options.pop("function", None) or options.pop("generator", None)
    home = str(getattr(plain_function(function), "__module__", "")).partition(".")[0]
    if library == "dscache":
        return _STOCK
    if library == "datasets":
        return _leave(f"a {method} that datasets makes inside its own {call_site.method_entered(caller)}")
    if method == "save_to_disk":  # The library may rely on the names of the files.
        return _leave(f"a save_to_disk by {call_site.entry(caller)[0]}")
    if not callable(function) or home == "datasets":
        return _leave(f"a {method} by {call_site.entry(caller)[0]} that has no function of its own")
    return LibraryCall(method, source, function, options).run(caller)


def _leave(call: str) -> Any:
    if scope.cell and call not in scope.cell.left_alone:
        scope.cell.left_alone.append(call)
    return _STOCK


def _rerouted(name: str, stock: Callable[..., Any], route: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    names = [it.name for it in signature.parameters.values() if it.kind is not it.VAR_KEYWORD]
    differing = {"on_mixed_types": signature.parameters["on_mixed_types"].default} if "on_mixed_types" in names else {}

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        ours = _reasons and not disabled() and not scope.inside_step.get()
        if ours and len(args) <= len(names) and not kwargs.keys() & names[: len(args)]:
            given, caller = {**differing, **dict(zip(names, args)), **kwargs}, sys._getframe(1)
            result = route(**given) if is_user_code(caller) else _from_library(name, given, caller)
            if result is not _STOCK:
                return result
        return stock(*args, **kwargs)

    return method


def _switch(reason: object, on: bool) -> None:
    (_reasons.add if on else _reasons.discard)(reason)
    for (owner, name), route in _ROUTES.items():
        if _reasons and (owner, name) not in _originals:
            original = _originals[owner, name] = vars(owner)[name]
            method = _rerouted(name, getattr(owner, name), route)
            setattr(owner, name, staticmethod(method) if isinstance(original, staticmethod) else method)
        elif not _reasons and (owner, name) in _originals:
            setattr(owner, name, _originals.pop((owner, name)))


def enable() -> None:
    """Send every `map`, `filter`, `from_generator` and `save_to_disk` in your own code through dscache.

    The maps, filters and generators that libraries such as TRL run for you go through it too.

    >>> dscache.enable()
    >>> tokenized = dataset.map(tokenize, batched=True)
    """
    _switch("enabled", True)


def disable() -> None:
    """Undo `enable`. A `%%cached_map` cell is still cached.

    >>> dscache.disable()
    """
    _switch("enabled", False)


@contextmanager
def rerouting() -> Iterator[None]:
    """Send the user's calls of `Dataset` methods through dscache inside the block."""
    reason = object()
    _switch(reason, True)
    try:
        yield
    finally:
        _switch(reason, False)
