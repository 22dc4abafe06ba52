"""A flag such as `is_ready`, which a function raises once it has set things up, is a value loaded once."""

from __future__ import annotations

import ast
from typing import Any

from dscache.keys import lazy, trees
from dscache.keys.walk import Walk


def is_setup_flag(name: str, walk: Walk) -> bool:
    """Whether a flag only guards code that runs once and gives nothing to the call that runs it."""
    fed, tests = lazy.made_from_rows(walk), []
    for element in lazy.sources_in(walk):
        if (tree := trees.definition(element.subject)) is None:
            return False
        loads = (node for node in trees.uses(tree, name) if isinstance(node.ctx, ast.Load))
        tests += [_gives_nothing(_guarded_by(node, tree), tree, fed[element]) for node in loads]
    return bool(tests) and all(tests)


def _guarded_by(flag: ast.AST, tree: trees.Definition) -> list[Any]:
    """The body of `if not flag:`, or all of a function that starts with `if flag: return`."""
    parent = trees.parents(tree)[flag]
    is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
    branch = trees.parents(tree)[parent] if is_negated else parent
    if not isinstance(branch, ast.If) or branch.orelse or isinstance(tree, ast.Lambda):
        return []
    if is_negated:
        return branch.body
    return tree.body if branch in tree.body and isinstance(branch.body[0], ast.Return) else []


def _gives_nothing(block: list[Any], tree: trees.Definition, fed: set[str]) -> bool:
    inside = [node for statement in block for node in ast.walk(statement)]
    if not block or trees.names_in(*block) & fed:
        return False
    if any(isinstance(node, ast.Raise | ast.Yield) or (isinstance(node, ast.Return) and node.value) for node in inside):
        return False
    outer = {name for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    assigned = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    shared = {node.id for node in assigned if any(use not in inside for use in trees.uses(tree, node.id))} - outer
    return not shared & trees.names_in(*block)
