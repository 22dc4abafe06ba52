"""Words the advice about state. Whether `ignore=` is safe depends on how the function uses the variable."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from dscache.code import trees
from dscache.keys.walk import members
from dscache.keys.walk.walker import Walk

StateKind = Literal["memo", "counter", "seen", "random", "order", "unknown"]
_ADDING = {"add", "append", "appendleft", "extend", "inc", "put", "update"}
_DRAWING = re.compile(r"rand.*|choices?|sample|shuffle|permutation|integers|uniform|normal|gauss|standard_.*")


def advice(names: Sequence[str], walk: Walk) -> str:
    """Sentences that say what to do about the state with these names."""
    kinds: dict[StateKind, list[str]] = {}
    for name in names:
        kinds.setdefault(kind_of(name, walk), []).append(name)
    return " ".join(_sentences(kind, listed) for kind, listed in kinds.items())


def _sentences(kind: StateKind, names: list[str]) -> str:
    listed, ignore = ", ".join(names), f"ignore={names!r}"
    return {
        "memo": f"If that is only a memo, {ignore} restores caching.",
        "counter": (
            f"The function only adds to {listed}, so {ignore} is safe and restores caching. It will then cover only "
            "the calls that run in this process. For a total over all rows, return the amount as a column and sum that."
        ),
        "seen": (
            f"With ignore= duplicates would get through, as reused calls add nothing to {listed}. To drop "
            "duplicates with caching, map each row to its key, then select the first row of each key."
        ),
        "random": (
            f"Do not ignore {listed}: reused calls draw nothing, so later rows would repeat earlier draws. To cache "
            "this step, make a generator inside the function, seeded from the row."
        ),
        "order": f"Do not ignore {listed}: results depend on the rows before, which reused calls leave out of it.",
        "unknown": (
            f"If that is only a memo, {ignore} restores caching. If results depend on it, ignoring it makes them wrong."
        ),
    }[kind]


def kind_of(name: str, walk: Walk) -> StateKind:
    """Tell from the code whether a variable is a memo, a counter, a set of seen items or a random generator."""
    variable = re.findall(r"\w+", name if "_kwargs[" in name else name.partition("[")[0])[-1]
    definitions = [trees.definition(it.subject) for it in walk.sources() if not members.is_constructor(it.subject)]
    roles = {role for tree in definitions if tree for role in _roles(tree, variable)}
    if not roles or not all(definitions):
        return "unknown"
    if roles <= {"adds"}:
        return "counter"
    if "draws" in roles:
        return "random"
    if roles <= {"adds", "stores", "tests"} and "tests" in roles:
        return "seen"
    if roles <= {"stores", "tests", "looks up"} and "looks up" in roles:
        return "memo"
    return "order" if roles & {"adds", "numbers"} else "unknown"


def _roles(tree: ast.AST, variable: str) -> Iterator[str]:
    """Yield what each use of a variable in a function does, such as "adds" or "looks up"."""
    parent_of = trees.parents(tree)
    for node in trees.uses(tree, variable):
        whole = trees.with_accesses(node, parent_of)
        parent, statement = parent_of[whole], whole
        while not isinstance(statement, ast.stmt) and statement in parent_of:
            statement = parent_of[statement]
        method = trees.last_name(whole) if isinstance(parent, ast.Call) and parent.func is whole else ""
        targets = [statement.target] if isinstance(statement, ast.AugAssign) else getattr(statement, "targets", [])
        is_assigned = any(trees.uses(target, variable) for target in targets)
        if isinstance(statement, ast.Expr) and trees.last_name(getattr(statement.value, "func", None)) == "print":
            continue
        if isinstance(parent, ast.Call) and trees.last_name(parent.func) == "len" and is_assigned:
            yield "numbers"
        elif (method in _ADDING and isinstance(parent_of[parent], ast.Expr)) or _is_sum(
            statement, variable, is_assigned
        ):
            yield "adds"
        elif isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.In | ast.NotIn):
            yield "tests"
        elif isinstance(whole, ast.Subscript):
            yield "stores" if isinstance(whole.ctx, ast.Store) else "looks up"
        else:
            yield "draws" if _DRAWING.fullmatch(method) else "looks up" if method == "get" else "reads"


def _is_sum(statement: ast.AST, variable: str, is_assigned: bool) -> bool:
    """Whether a statement is like `n += 1` or `n = n + 1`."""
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1 and isinstance(statement.value, ast.BinOp):
        return is_assigned and bool(trees.uses(statement.value.left, variable))
    return is_assigned and isinstance(statement, ast.AugAssign)
