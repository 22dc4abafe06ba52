"""Gives numbers to the local variables of a function, and to the keyword arguments in its calls."""

from __future__ import annotations

import ast
from collections.abc import Container

from dscache.code import syntax, trees
from dscache.keys.canonical import visibility
from dscache.keys.canonical.parts import takes_callback
from dscache.keys.walk.program import Function, Program, Site, suspends

_NAME_FIELDS = {ast.Name: "id", ast.arg: "arg", ast.MatchMapping: "rest", ast.alias: "asname"}


def numbered(program: Program, function: Function, named: Container[str], *, sees_errors: bool) -> syntax.Instead:
    """What stands for the names in a function's tree. The parameters that are `named` keep theirs."""
    instead: syntax.Instead = {}
    for number, (local, nodes) in enumerate(function.scopes.nodes.items()):
        first = Site(function, nodes[0])
        is_parameter = local.scope is function.tree and isinstance(first.node, ast.arg)
        counts = (is_parameter and local.name in named) or any(
            _is_seen(program, first.at(node), sees_errors=sees_errors) for node in function.scopes.bindings(local)
        )
        counts = counts or (sees_errors and visibility.may_be_unbound(first, local))
        text = f"{number} {local.name}" if counts else str(number)
        instead |= {node: {_NAME_FIELDS.get(type(node), "name"): text} for node in nodes}
    for node in function.parent_of:
        if isinstance(node, ast.Global | ast.Nonlocal):
            instead[node] = {"names": []}
        elif isinstance(node, ast.Call) and node.keywords and (callee := program.callee(Site(function, node))):
            known = (it for it in node.keywords if it.arg in callee[0].by_keyword)
            instead |= {it: {"arg": str(callee[0].place_of(str(it.arg)))} for it in known}
    return instead


def _is_seen(program: Program, binding: Site, *, sees_errors: bool) -> bool:
    """Whether the name that a node binds is also that of an import, an inner function or its parameter, and counts."""
    node = binding.node
    if isinstance(node, ast.arg):
        inner = binding.up().up()
        return inner.node is not binding.function.tree and (sees_errors or _is_handed_on(program, inner))
    if isinstance(node, trees.Definition):
        return sees_errors or _is_handed_on(program, binding)
    return isinstance(node, ast.alias)


def _is_handed_on(program: Program, inner: Site) -> bool:
    """Whether an inner function may get keyword arguments, or come to code that looks at it."""
    if isinstance(inner.node, ast.Lambda):
        uses = [inner]
    elif inner.node.decorator_list or inner.local is None:
        return True
    else:
        uses = inner.function.reads(inner.local)
    return not all(not it.parent.keywords if it.is_called else takes_callback(program, it) for it in program.ends(uses))


def shows_own_name(program: Program, function: Function, *, sees_errors: bool) -> bool:
    """Whether a function's name may be seen as that of its generator, or as part of that of a function inside it."""
    inner = [Site(function, it) for it in function.parent_of if isinstance(it, trees.Definition | ast.GeneratorExp)]
    if program.walk.found.names & {"__name__", "__qualname__"} and (inner or suspends(function.value)):
        return True
    return any(isinstance(it.node, trees.Definition) and (sees_errors or _is_handed_on(program, it)) for it in inner)
