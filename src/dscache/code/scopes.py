"""Finds the variable that each name in a function stands for, by Python's rules for scopes."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from dscache.code.trees import Definition

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Local(NamedTuple):
    """A local variable of a function, or of a function or comprehension inside it."""

    scope: ast.AST
    name: str


@dataclass
class Scopes:
    """The names in one function. Its own defaults and decorators, and all annotations, are left out."""

    locals: dict[ast.AST, Local] = field(default_factory=dict)  # By each node that binds or uses one.
    nodes: defaultdict[Local, list[ast.AST]] = field(default_factory=lambda: defaultdict(list))  # The reverse.
    outer: list[ast.Name] = field(default_factory=list)  # Globals, built-ins and variables of its closure.

    def reads(self, local: Local, parent_of: dict[ast.AST, ast.AST]) -> list[ast.AST]:
        """The nodes that read a variable, as `x` and `x += 1` do."""
        names = (node for node in self.nodes[local] if isinstance(node, ast.Name))
        return [it for it in names if isinstance(it.ctx, ast.Load) or isinstance(parent_of[it], ast.AugAssign)]

    def bindings(self, local: Local) -> list[ast.AST]:
        """The nodes that give a variable a value, or delete it."""
        return [node for node in self.nodes[local] if not isinstance(getattr(node, "ctx", None), ast.Load)]


def arguments_of(tree: Definition) -> list[ast.arg]:
    given = tree.args
    return [it for it in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if it]


@lru_cache(maxsize=1024)
def scopes_of(tree: Definition) -> Scopes | None:
    """The names in a function. None if it defines a class or has names that Python mangles, as their rules differ."""
    occurrences = list(_inside(tree, ()))
    if any(isinstance(node, ast.ClassDef) or (name[:2] == "__" != name[-2:]) for node, name, _ in occurrences):
        return None
    declared = {Local(chain[-1], name): node for node, name, chain in occurrences if _is_declaration(node)}
    bound = {Local(chain[-1], name) for node, name, chain in occurrences if _binds(node)} - declared.keys()
    found = Scopes()
    for node, name, chain in (it for it in occurrences if not _is_declaration(it[0])):
        outwards = (Local(scope, name) for scope in reversed(chain))
        local = next((it for it in outwards if it in bound or isinstance(declared.get(it), ast.Global)), None)
        if local in bound:
            found.locals[node] = local
            found.nodes[local].append(node)
        elif isinstance(node, ast.Name):
            found.outer.append(node)
        else:  # Such as an import into a global.
            return None
    return found


def _is_declaration(node: ast.AST) -> bool:
    return isinstance(node, ast.Global | ast.Nonlocal)


def _binds(node: ast.AST) -> bool:
    return not isinstance(getattr(node, "ctx", None), ast.Load)


Chain = tuple[ast.AST, ...]  # The scopes around a node, from the outermost in.
Occurrence = tuple[ast.AST, str, Chain]


def _inside(function: Definition, chain: Chain) -> Iterator[Occurrence]:
    chain = (*chain, function)
    yield from ((argument, argument.arg, chain) for argument in arguments_of(function))
    for part in function.body if isinstance(function.body, list) else [function.body]:
        yield from _occurrences(part, chain)


def _occurrences(node: ast.AST, chain: Chain) -> Iterator[Occurrence]:
    """Yield each name in or below a node, with the scopes in which it is looked up."""
    children: list[ast.AST] = []
    if isinstance(node, ast.Name):
        yield node, node.id, chain
    elif isinstance(node, ast.Global | ast.Nonlocal):
        yield from ((node, name, chain) for name in node.names)
    elif isinstance(node, ast.alias):
        yield node, node.asname or node.name.partition(".")[0], chain
    elif isinstance(node, _COMPREHENSIONS):
        yield from _in_comprehension(node, chain)
    elif isinstance(node, ast.NamedExpr):
        yield node.target, node.target.id, tuple(it for it in chain if not isinstance(it, _COMPREHENSIONS))
        children = [node.value]
    elif isinstance(node, Definition):
        defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
        children = [*defaults, *getattr(node, "decorator_list", ())]
        yield from _inside(node, chain)
    else:
        children = [it for it in ast.iter_child_nodes(node) if it is not getattr(node, "annotation", None)]
    if not isinstance(node, ast.alias) and (name := getattr(node, "name", None) or getattr(node, "rest", None)):
        yield node, name, chain
    for child in children:
        yield from _occurrences(child, chain)


def _in_comprehension(
    node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp, chain: Chain
) -> Iterator[Occurrence]:
    first = node.generators[0].iter  # Only this is evaluated outside.
    yield from _occurrences(first, chain)
    for child in ast.iter_child_nodes(node):
        for part in ast.iter_child_nodes(child) if isinstance(child, ast.comprehension) else [child]:
            yield from () if part is first else _occurrences(part, (*chain, node))
