"""Turns a step's function and options into a recipe, in the same way for every kind of step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from dscache import keys
from dscache.options import Options
from dscache.tables import hf


def describe(function: Any, settings: dict[str, Any], options: Options, libraries: Sequence[str] = ()) -> keys.Capture:
    """Hash a function and its settings. Those at their defaults are left out, so a new option changes no key."""
    return keys.describe(
        function,
        {name: value for name, value in settings.items() if value},
        ignore=options.ignore,
        depends_on=options.depends_on,
        hash_funcs=options.hash_funcs,
        new_fingerprint=options.new_fingerprint,
        libraries=libraries,
    )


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
