"""Decides what counts as state: every change to what a function captured, unless one of three rules explains it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from enum import Enum, auto
from functools import cache

from dscache.keys.state import bookkeeping, loaded_once, set_up
from dscache.keys.state.differences import ChangedPart
from dscache.keys.walk.walker import Walk


class Cause(Enum):
    """Why a captured value has changed."""

    BOOKKEEPING = auto()  # A library's object has made notes on its own work.
    LOADED_ONCE = auto()  # The function has loaded a value into an empty place.
    SET_UP = auto()  # The function has prepared an object, as it does before each use.
    STATE = auto()  # Anything else. The function's calls then depend on each other.


def classify(differences: Iterable[ChangedPart], walk: Walk, set_up_before: Container[str]) -> Iterator[Cause]:
    """Yield the cause of each difference. `set_up_before` names the objects that have been set up once already."""
    is_set_up = cache(lambda name: name not in set_up_before and set_up.explains(name, walk))
    for difference in differences:
        if bookkeeping.explains(difference.old, difference.new, difference.is_internal):
            yield Cause.BOOKKEEPING
        elif filled := loaded_once.filled_slots(difference, walk):
            yield Cause.LOADED_ONCE if loaded_once.explains(filled, walk) else Cause.STATE
        else:
            yield Cause.SET_UP if is_set_up(difference.name) else Cause.STATE


def state_in_files(walk: Walk, *, returned_nothing: bool) -> list[str]:
    """A file that the function holds open is a log, unless it returns nothing: writing is then all that it does."""
    return ["the file that it holds open"] if returned_nothing and walk.found.noted["sink"] else []
