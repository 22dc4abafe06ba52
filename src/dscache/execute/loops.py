"""Finds a client that an async function shares with the notebook's event loop, which stands still during a step."""

from __future__ import annotations

import asyncio
import gc
import inspect
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

from dscache.code.origin import is_user_function
from dscache.object_search import Named, search

_MOST_OBJECTS = 100_000  # A client's connections lie within a few thousand.
_MOST_ITEMS = 1000  # A larger container holds data.


def tied_to_running_loop(function: Any, arguments: Mapping[str, Any]) -> str | None:
    """The name of a value that the function reaches and that holds this thread's running loop, or None."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    found = search([("the function", function), *arguments.items()], _parts_of, most=_MOST_OBJECTS)
    return next((name for name, value in found if value is loop), None)


def _parts_of(name: str, value: Any) -> list[Named]:
    """The variables that a user's function names, or else the objects that a value refers to."""
    kind = type(value)
    if kind is FunctionType:
        with suppress(ValueError):  # A cell of its closure is empty.
            names = inspect.getclosurevars(value) if is_user_function(value) else None
            return [*names.nonlocals.items(), *names.globals.items()] if names else []
    is_shared = issubclass(kind, type | ModuleType | FrameType | FunctionType | asyncio.AbstractEventLoop)
    if is_shared or kind.__module__.split(".")[0] in ("logging", "ipykernel", "IPython"):
        return []
    if kind in (list, tuple, dict, set) and len(value) > _MOST_ITEMS:
        return []
    return [(name, part) for part in gc.get_referents(value) if gc.is_tracked(part)]


def advice(name: str) -> str:
    return (
        f"A cell has awaited {name}, which ties such a client's connections to the notebook's event loop. That loop "
        f"stands still during a step, so its calls would hang or fail. Create {name} anew and do not await it before "
        "the step. To try a few rows first, use --preview."
    )
