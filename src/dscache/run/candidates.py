"""Chooses the chunks that a plan may use. Nothing here writes, downloads or prints."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from typing import NamedTuple

from dscache.display.report import plural
from dscache.keys import Recipe
from dscache.store import chunks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ALONE, IMPORTS, RowCheck
from dscache.store.run_order import RunOrder


@dataclass(frozen=True)
class Offer:
    """What the remote has of a version and this machine lacks."""

    outlines: list[Chunk]
    order: RunOrder
    row_check: RowCheck | None


@dataclass(frozen=True)
class Extra:
    """The chunks that a plan may use beside those of its own version."""

    offer: Offer | None = None  # The remote's, in a mode that does not download them.
    lent: tuple[Chunk, ...] = ()  # Of other versions. They serve this run only.
    promised: tuple[Chunk, ...] = ()  # Of other versions. They would serve after a check that this mode may not make.

    def __add__(self, other: Extra) -> Extra:
        return Extra(other.offer or self.offer, self.lent + other.lent, self.promised + other.promised)


PLAN_AGAIN = Extra()  # From a stage that has changed what the cache holds.


class Usable(NamedTuple):
    """The chunks that may serve, in the order of their use, and sentences about those that may not."""

    chunks: list[Chunk]
    damage: str
    refusals: list[str]


def usable_chunks(version: Version, recipe: Recipe, offer: Offer | None = None, *, to_resume: bool = False) -> Usable:
    """Choose among a version's chunks and those on `offer`. With `to_resume`, only an unfinished refresh counts."""
    stored, damaged = chunks.load_chunks(version)
    offer = offer or Offer([], RunOrder(), None)
    order = max(refreshes.order_of(version), offer.order)
    candidates = order.winners_first(stored + offer.outlines)
    foreign = {chunk.stem: module for chunk in candidates if (module := _foreign_import(chunk, recipe))}
    candidates = paired_safely(
        [it for it in candidates if it.stem not in foreign], version.row_check() or offer.row_check
    )
    damage = f"{plural(damaged, 'damaged chunk')} in the cache could not be used; `dscache gc` removes such files."
    refusals = [
        f"Rows from the remote depend on the module {module!r}, and dscache imports nothing because a remote says so. "
        "Import it before this step to use them."
        for module in foreign.values()
    ]
    return Usable(order.to_resume(candidates) if to_resume else candidates, damage if damaged else "", refusals)


def paired_safely(stored: list[Chunk], check: RowCheck | None) -> list[Chunk]:
    """Leave out the chunks that paired outputs with rows by position, if that is known to be wrong."""
    return [chunk for chunk in stored if ALONE in chunk.facts] if is_uneven(check, stored) else stored


def is_uneven(check: RowCheck | None, stored: list[Chunk]) -> bool:
    """Whether a `per_row` function has been seen to give a row no output, or several."""
    singles = (chunk for chunk in stored if ALONE in chunk.facts)
    return bool(check and check.alone) or any((chunk.calls("outputs").to_numpy() != 1).any() for chunk in singles)


def _foreign_import(chunk: Chunk, recipe: Recipe) -> str | None:
    """A module that checking a downloaded chunk would import, and so run, although the step's code does not name it."""
    modules = (str(name).partition(":")[0] for name in chunk.facts.get(IMPORTS, ()))
    return next((module for module in modules if not _is_own_import(module, recipe)), None)


def _is_own_import(module: str, recipe: Recipe) -> bool:
    if module in sys.modules:
        return True
    package, _, name = module.rpartition(".")
    statement = re.compile(rf"^\s*(import|from)\s.*\b{re.escape(name)}\b", re.MULTILINE)
    code = (part.text for part in recipe.ingredients if part.kind in ("function", "class"))
    return name.isidentifier() and any(map(statement.search, code)) and (not package or _is_own_import(package, recipe))
