"""Reads the user's source to see whether code outside the step may have changed an object that a getter holds."""

from __future__ import annotations

import ast
from typing import Any

from dscache.code import modules, trees
from dscache.keys.walk.loaded import Getter
from dscache.keys.walk.walker import Walk

_ONLY_LOOK = {"bool", "display", "float", "int", "isinstance", "len", "pprint", "print", "repr", "str", "type"}
_KEEP_NOTHING = (ast.Expr, ast.Compare, ast.FormattedValue, ast.Assert, ast.If)


def may_have_changed(getter: Getter, walk: Walk) -> bool:
    """Whether the user's code may have kept or changed a getter's object. True in doubt, as without source."""
    functions = [element.subject for element in walk.sources()]
    own = [function for function in functions if function is getter.function]
    if any(not trees.texts_of(function.__globals__) for function in own):
        return True
    names = _names_of(getter, walk)
    if _is_kept_by_step(names, [tree for function in functions if (tree := trees.definition(function))]):
        return True
    reached = {function.__code__.co_name for function in functions}
    texts = _texts_with_access(getter, [function.__globals__ for function in functions])
    parsed = [tree for text in texts if any(name in text for name in names) for tree in trees.parse_all(text)]
    return any(_is_taken(tree, names, reached, getter) for tree in parsed)


def _texts_with_access(getter: Getter, namespaces: list[dict[str, Any]]) -> list[str]:
    """The cells and modules that may use a getter.

    A property's name means little in a module that the step does not reach and that never names the class.
    """
    texts = list(trees.user_texts(namespaces))
    if not getter.is_property:
        return texts
    owner = getter.holder.owner
    holders = (
        it
        for it in modules.user_namespaces()
        if it.get("__name__") == "__main__" or any(value is owner for value in it.values())
    )
    near = [text for namespace in (*namespaces, *holders) for text in trees.texts_of(namespace)]
    return [text for text in texts if text in near or type(owner).__name__ in text]


def _names_of(getter: Getter, walk: Walk) -> set[str]:
    """The variable or attribute names under which code calls a getter."""
    if getter.is_property:
        return {getter.holder.key}
    slots = (element.slot for element in walk.found.elements.values() if element.subject is getter.holder)
    return {str(slot.key) for slot in slots if slot} or {getter.name.rpartition(".")[2]}


def _is_kept_by_step(names: set[str], definitions: list[trees.Definition]) -> bool:
    """Whether the step's code stores a getter's object in an attribute, or assigns to the getter.

    Adds the functions that return the object to `names`.
    """
    while True:
        before = len(names)
        for tree in definitions:
            for node in trees.uses(tree, *names):
                taker = trees.parents(tree)[_with_result(node, trees.parents(tree))]
                targets = getattr(taker, "targets", [])
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    return True
                if any(isinstance(target, ast.Attribute) for target in targets):
                    return True
                returned = {trees.last_name(it.value) for it in ast.walk(tree) if isinstance(it, ast.Return)}
                if isinstance(taker, ast.Return) or returned & set(map(trees.last_name, targets)):
                    names.add(getattr(tree, "name", "<lambda>"))
        if len(names) == before:
            return False


def _with_result(node: ast.AST, parent_of: dict[ast.AST, ast.AST]) -> ast.AST:
    """Extend a getter's node to the whole of `node(...).a["b"]`."""
    parent = parent_of[node]
    return trees.with_accesses(parent if isinstance(parent, ast.Call) and parent.func is node else node, parent_of)


def _is_taken(tree: ast.AST, names: set[str], reached: set[str], getter: Getter) -> bool:
    """Whether a tree does more with a getter's object than look at it, outside the functions in `reached`."""
    parent_of, pending = trees.parents(tree), [tree]
    for node in pending:
        is_reached = isinstance(node, trees.Definition) and getattr(node, "name", "<lambda>") in reached
        pending += () if is_reached else ast.iter_child_nodes(node)
        if isinstance(node, ast.alias) and node.name in names and node.asname:
            return True
        if getter.is_property and _is_anothers(node, parent_of, type(getter.holder.owner)):
            continue
        if getter.is_property and isinstance(node, ast.Constant) and node.value in names:  # As in `setattr`.
            return True
        is_defined = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if trees.last_name(node) in names and not is_defined and not _is_only_seen(node, parent_of):
            return True
    return False


def _is_anothers(node: ast.AST, parent_of: dict[ast.AST, ast.AST], cls: type) -> bool:
    """Whether a node is `self.name` inside a class that is not `cls` or one of its bases."""
    if not isinstance(node, ast.Attribute) or trees.last_name(node.value) != "self":
        return False
    while node in parent_of and not isinstance(node, ast.ClassDef):
        node = parent_of[node]
    return isinstance(node, ast.ClassDef) and node.name not in {base.__name__ for base in cls.__mro__}


def _is_only_seen(node: ast.AST, parent_of: dict[ast.AST, ast.AST]) -> bool:
    """Whether a use of a getter only prints, tests or discards its result, or clears its cache."""
    whole: Any = _with_result(node, parent_of)
    taker = parent_of[whole]
    if not isinstance(getattr(whole, "ctx", ast.Load()), ast.Load):
        return False
    if isinstance(taker, ast.Call):
        return trees.last_name(taker.func) in (("cache_clear", "cache_info") if taker.func is whole else _ONLY_LOOK)
    return isinstance(taker, _KEEP_NOTHING)
