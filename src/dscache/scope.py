"""Passes a notebook cell's flags to the steps that run inside it, and labels those steps by the variables that they are
assigned to.
"""

from __future__ import annotations

import linecache
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from dscache.code.bytecode import assigned_name
from dscache.errors import BadValue, did_you_mean
from dscache.options import listify


@dataclass
class Cell:
    """The flags of the running `%%cached_map` cell, and what its steps have made of them so far."""

    flags: dict[str, Any]
    single_step: bool = False  # Otherwise a name to ignore may be meant for a later step.
    unmatched: dict[str, list[str]] | None = None
    steps: int = 0
    left_alone: list[str] = field(default_factory=list)  # Phrases for the calls that were left to `datasets`.
    has_used_fingerprint: bool = False

    def use_fingerprint(self) -> None:
        """Give `--new-fingerprint` to a step. Raises for a second, which would get the rows of the first."""
        if self.has_used_fingerprint:
            raise BadValue(
                "--new-fingerprint stands for one function. Pass new_fingerprint= to each step of this cell."
            )
        self.has_used_fingerprint = True


# The flags that apply to a library's steps too. The others would change its rows, or vouch for code that is not the
# user's: packing, for one, is wrong under `--per-row`.
_FOR_LIBRARIES = frozenset({"mode", "preview", "ignore", "depends_on", "accept", "reuse_previous", "cache_dir"})


class SharedToken(str):
    """A token of `--accept` on a cell of several steps. It need only suit one of them, which the cell checks."""


def is_for_one_step(tokens: Iterable[str]) -> bool:
    """Whether a step's `accept` tokens were given to it alone, so that it is worth a note if none suits it."""
    return not all(isinstance(token, SharedToken) for token in tokens)


cell: Cell | None = None
namespace: dict[str, Any] | None = None  # While set, steps called from it are labelled by the variable assigned.
inside_step: ContextVar[bool] = ContextVar("inside_step", default=False)


@contextmanager
def in_step() -> Iterator[None]:
    """Mark the time in which a step's function runs.

    Its own calls of `Dataset` methods are not rerouted, and get no flags from the cell.
    """
    token = inside_step.set(True)
    try:
        yield
    finally:
        inside_step.reset(token)


def with_cell(options: dict[str, Any], allowed: Collection[str] | None = None) -> dict[str, Any]:
    """Complete a step's options with a label, and with those of the running cell's flags that are `allowed`."""
    merged = dict(options)
    if cell and not inside_step.get():
        cell.steps += 1
        for name, value in cell.flags.items():
            if (options.get("library") and name not in _FOR_LIBRARIES) or (allowed is not None and name not in allowed):
                continue
            if name == "accept" and not (cell.single_step and cell.steps == 1 and not options.get("library")):
                value = list(map(SharedToken, value))
            if name == "new_fingerprint" and allowed is not None:
                cell.use_fingerprint()
            own = merged.get(name)
            if own is not None and name in ("ignore", "depends_on", "accept"):
                merged[name] = [*listify(name, own), *value]
            elif own is None or name in ("mode", "on_mixed_types"):
                merged[name] = value
    if merged.get("name") is None and (caller := _caller()).f_globals is namespace:
        merged["name"] = assigned_name(caller)
    return merged


def is_named(variable: str, splits: list[Any]) -> bool:
    """Whether a variable of the notebook holds these datasets, alone or as the splits of a dict."""
    value = (namespace or {}).get(variable)
    held = value.values() if isinstance(value, dict) else [value]
    return bool(splits) and any(each is splits[0] for each in held)


def calling_lines() -> list[str]:
    """The lines of the cell or file that runs the current step."""
    return linecache.getlines(_caller().f_code.co_filename)


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("dscache."):
        frame = frame.f_back
    return frame


def check_ignored(unmatched: dict[str, list[str]], *, by_library: bool = False) -> None:
    """Raise if a name to ignore matches nothing in the key.

    A name from the cell's flags only has to match in one of its steps, so it is kept to be checked when the cell ends.
    """
    if cell and by_library:
        cell.single_step = False
    if cell and not cell.single_step:
        flagged = {name: close for name, close in unmatched.items() if name in cell.flags.get("ignore", ())}
        earlier = flagged if cell.unmatched is None else cell.unmatched
        cell.unmatched = {name: sorted({*earlier[name], *flagged[name]}) for name in flagged.keys() & earlier.keys()}
        unmatched = {name: close for name, close in unmatched.items() if name not in flagged}
    elif cell:
        cell.unmatched = {}  # A library's later step need not match what this one has matched.
    refuse_unmatched(unmatched)


def refuse_unmatched(unmatched: dict[str, list[str]] | None) -> None:
    for name, close in (unmatched or {}).items():
        hint = did_you_mean(close) or " Name it as verdicts do, or leave it out."
        raise BadValue(f"Cannot ignore {name!r}: nothing in the key has that name.{hint}")
