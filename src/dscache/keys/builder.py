"""Walks from some roots, and applies the rules that need to know all that was reached."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dscache.keys.hash.custom import HashFuncs
from dscache.keys.hash.slots import forget_replaced_fills
from dscache.keys.implicit import process_inputs, stale_reloads
from dscache.keys.implicit.seeds import Seed
from dscache.keys.state import loaded_once, set_up
from dscache.keys.state.getters import Getters, forget_cleared
from dscache.keys.walk.walker import STEP, Walk

Root = tuple[str, str, str, Any]  # Kind, name, label, value.


@dataclass(frozen=True)
class Survey:
    walk: Walk
    getters: Getters
    notes: list[str]
    seeds: list[tuple[str, Seed]]


@dataclass(frozen=True)
class Surveyor:
    """`names` count as mentioned. With "getattr" among them, any member of a class may be used."""

    roots: list[Root]
    project: str | None = None
    names: Sequence[str] = ()
    ignore: Sequence[str] = ()
    hash_funcs: HashFuncs | None = None

    def survey(self, libraries: Sequence[str] | None = None) -> Survey:
        """Only a step has `libraries`, if just an empty list, and only there does the process around it count."""
        forget_replaced_fills()
        forget_cleared()
        for walk in self._walks():
            getters = Getters(walk, self.ignore, self.digest)
            getters.add_to_key()
            notes = [*getters.notes, *stale_reloads.add_to_key(walk, self.digest)]
            seeds = [] if libraries is None else process_inputs.add_to_key(walk, libraries)
        return Survey(walk, getters, notes, seeds)

    def plain_key(self) -> str:
        """Of code and values alone."""
        return self.plain_walk().key()

    def plain_walk(self) -> Walk:
        *_, walk = self._walks()
        return walk

    def digest(self, value: Any) -> str:
        return replace(self, roots=[("value", "it", STEP, value)], names=["getattr"]).plain_key()

    def _walks(self) -> Iterator[Walk]:
        """How a value counts can depend on code that is reached after it. Then the walk is repeated, knowing that."""
        known = Walk(self.ignore, self.hash_funcs, self.project)
        while True:
            yield (walk := self._walk(known))
            known.named |= walk.unmentioned & walk.named
            known.refused |= loaded_once.outdated_fills(walk, self.ignore)
            known.settled = set_up.assignments(walk) | known.settled
            is_same = known.refused == walk.refused and known.settled.keys() == walk.settled.keys()
            if is_same and walk.unmentioned.isdisjoint(walk.named):
                return

    def _walk(self, known: Walk) -> Walk:
        walk = Walk(self.ignore, self.hash_funcs, self.project)
        walk.step_name, walk.names, walk.named = self.roots[0][1], set(self.names), set(known.named)
        walk.refused, walk.settled, walk.streamed = set(known.refused), dict(known.settled), known.streamed
        for kind, name, label, value in self.roots:
            if not (name.endswith("_kwargs") and walk.ignored.matches(name)):
                walk.start(kind, name, label, value)
        walk.finish()
        return walk
