"""Turns a step's function and options into a recipe, in the same way for every kind of step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from dscache import keys
from dscache.code import origin
from dscache.options import Library, Options
from dscache.tables import hf


def describe(function: Any, settings: dict[str, Any], options: Options, libraries: Sequence[str] = ()) -> keys.Capture:
    """Hash a function and its settings. Those at their defaults are left out, so a new option changes no key."""
    if options.library:
        function, settings = _without_partial(function, settings)
    return keys.describe(
        function,
        {name: value for name, value in settings.items() if value},
        ignore=options.ignore,
        depends_on=options.depends_on,
        hash_funcs=options.hash_funcs,
        new_fingerprint=options.new_fingerprint,
        libraries=libraries,
        followed=_followed(function, options.library) if options.library else (),
    )


def _followed(function: Any, library: Library) -> list[str]:
    """The libraries whose code is followed as the user's is: the one that makes the call, and the function's own."""
    module = getattr(function, "__module__", None)
    names = {library.name, origin.library_of(module) if isinstance(module, str) else library.name}
    return [name for name in names if not origin.is_standard(name) and name not in ("datasets", "dscache")]


def _without_partial(function: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move a partial's arguments into the settings, where each counts only by what the function reads of it."""
    if type(function) is not functools.partial:
        return function, settings
    inner = function.func
    names = inner.__code__.co_varnames[: inner.__code__.co_argcount] if type(inner) is FunctionType else ()
    arguments = {"bound_kwargs": dict(zip(names, function.args)), "partial_kwargs": dict(function.keywords)}
    return inner, {**settings, **arguments, "partial_args": function.args[len(names) :]}


def feature_texts(options: Options) -> dict[str, str]:
    return {name: hf.dump_feature(feature) for name, feature in (options.features or {}).items()}


def plain_function(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def function_name(function: Any) -> str:
    if function is None:
        return "step"
    function = plain_function(function)
    return str(getattr(function, "__name__", type(function).__name__))
