"""What scikit-learn and scipy note about their own work."""

from __future__ import annotations

from typing import Any

from dscache.keys.adapters.registry import adapts, made_of, tidies
from dscache.keys.breakdown import Breakdown, Kind, reduced
from dscache.keys.slots import Absent

_COUNTERS = slice(7, 11)  # Where a tree's pickled state counts the work of its queries.


@tidies("sklearn.BaseSearchCV")
def _scores(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    results = state.get("cv_results_")
    return {"cv_results_": {name: results[name] for name in results if not name.endswith("_time")}} if results else {}


@tidies("scipy._cs_matrix")
def _sparse(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {name: Absent for name in state if name.startswith("_has_")}  # What it has found out about its indices.


@adapts("sklearn.KDTree", "sklearn.BallTree")
def _tree(tree: Any) -> Breakdown:
    maker, state, *rest = reduced(tree)[1]
    unused = [*state]
    unused[_COUNTERS] = [0 if type(part) is int else part for part in state[_COUNTERS]]
    return made_of("instance", type(tree), maker, tuple(unused), *rest)._replace(kind=Kind.LIBRARY)
