"""What a notebook cell lends to the steps that run inside it: its flags, and its variables' names as labels."""

from __future__ import annotations

import dis
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from dscache.engine.options import listify
from dscache.errors import BadValue, did_you_mean

_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
_ENDS = ("STORE_", "POP_", "RETURN_", "UNPACK_", "PRINT_EXPR", "FOR_ITER", "YIELD_")


@dataclass
class Cell:
    flags: dict[str, Any]
    single_step: bool = False  # Otherwise a name to ignore may be meant for a later step.
    unmatched: dict[str, list[str]] | None = None
    steps: int = 0


cell: Cell | None = None
namespace: dict[str, Any] | None = None  # While set, steps called from it are labelled by the variable assigned.
inside_step: ContextVar[bool] = ContextVar("inside_step", default=False)


def with_cell(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a call, completed by the cell."""
    merged = dict(options)
    if cell and not inside_step.get():
        cell.steps += 1
        for name, value in cell.flags.items():
            own = merged.get(name)
            if own is not None and name in ("ignore", "depends_on"):
                merged[name] = [*listify(name, own), *value]
            elif own is None or name == "mode":
                merged[name] = value
    if merged.get("name") is None and namespace is not None:
        merged["name"] = _assigned(_caller())
    return merged


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("dscache."):
        frame = frame.f_back
    return frame


def _assigned(frame: FrameType) -> str | None:
    if frame.f_globals is namespace:
        for instruction in dis.get_instructions(frame.f_code):
            if instruction.offset > frame.f_lasti and instruction.opname.startswith(_ENDS):
                name = instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval
                return str(name) if instruction.opname.startswith(_STORES) and name.isidentifier() else None
    return None


def check_ignored(unmatched: dict[str, list[str]]) -> None:
    """A name from the cell's first line only has to match in one of the cell's steps."""
    if cell and not cell.single_step:
        flagged = {name: close for name, close in unmatched.items() if name in cell.flags.get("ignore", ())}
        earlier = flagged if cell.unmatched is None else cell.unmatched
        cell.unmatched = {name: sorted({*earlier[name], *flagged[name]}) for name in flagged.keys() & earlier.keys()}
        unmatched = {name: close for name, close in unmatched.items() if name not in flagged}
    refuse_unmatched(unmatched)


def refuse_unmatched(unmatched: dict[str, list[str]] | None) -> None:
    for name, close in (unmatched or {}).items():
        hint = did_you_mean(close) or " Name it as verdicts do, or leave it out."
        raise BadValue(f"Cannot ignore {name!r}: nothing in the key has that name.{hint}")
