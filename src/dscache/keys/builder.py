"""Walks from a step's function and options, as often as it takes for the key to be complete."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dscache.keys.hash.objects import Streamed
from dscache.keys.hash.slots import Assignments
from dscache.keys.state import loaded_once, pacing, set_up
from dscache.keys.walk.graph import Assumed, KeyOptions
from dscache.keys.walk.walker import STEP, Walk

Root = tuple[str, str, str, Any]  # Kind, name, label, value.


@dataclass(frozen=True)
class KeyBuilder:
    """Makes walks from `roots`.

    `names` count as mentioned by the code. With "getattr" among them, every member of a class counts.
    """

    roots: list[Root]
    options: KeyOptions = field(default_factory=KeyOptions)
    names: Sequence[str] = ()

    def walks(self) -> Iterator[Walk]:
        """Yield a walk, and another for as long as the last one has learned something that changes how values count.

        How a value counts can depend on code that is reached after it. The caller may add to each walk.
        """
        assumed, streamed = Assumed(), Streamed()
        while True:
            yield (walk := self._walk(assumed, streamed))
            named_late = walk.found.unmentioned & walk.found.named
            outdated = assumed.outdated | loaded_once.mark_outdated(walk)
            paced = {} if self.options.counts_limiters else pacing.assignments(walk)
            assigned = _joined(set_up.assignments(walk), paced) | assumed.set_up
            if not named_late and outdated == assumed.outdated and assigned.keys() == assumed.set_up.keys():
                return
            assumed = Assumed(assumed.named | named_late, outdated, assigned, assumed.has_limiters or bool(paced))

    def plain_walk(self) -> Walk:
        """The last walk, with only the code and values that the roots reach."""
        *_, walk = self.walks()
        return walk

    def digest(self, value: Any) -> str:
        """Hash any value under the same options, as another process would. Raises `UnhashableError`."""
        return replace(self, roots=[("value", "it", STEP, value)], names=["getattr"]).plain_walk().key()

    def _walk(self, assumed: Assumed, streamed: Streamed) -> Walk:
        walk = Walk(replace(self.options, step_name=self.roots[0][1]), assumed, self.names, streamed)
        for kind, name, label, value in self.roots:
            if not (name.endswith("_kwargs") and walk.ignored.matches(name)):
                walk.start(kind, name, label, value)
        walk.finish()
        return walk


def _joined(one: Assignments, other: Assignments) -> Assignments:
    both = {key: (owner, {**assigned, **other[key][1]}) for key, (owner, assigned) in one.items() if key in other}
    return one | other | both
