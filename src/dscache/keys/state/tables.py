"""Recognises a table of loaded values, as in `if path not in loaded: loaded[path] = load(path)`.

Each entry is then a value that is loaded once. It must be made from its key and from captured values alone, no key may
come from a row, no call may add to an entry, and no result may show whether an entry was there already.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from dscache.code import trees
from dscache.code.scopes import Local
from dscache.keys.walk import members
from dscache.keys.walk.program import Function, Program, Site, Unknown
from dscache.keys.walk.walker import Walk

_DEEPEST = 12
_CHANGES = {"add", "append", "appendleft", "extend", "insert", "pop", "popleft", "remove", "setdefault", "update"}
_GENERATORS = ("Random", "RandomState", "Generator")  # Names of classes.


def is_table_of_loaded(table: dict[Any, Any], walk: Walk) -> bool:
    """Whether the code does nothing with a dict but load its entries once and look them up."""
    with suppress(Unknown, RecursionError):
        program = Program(walk)
        uses = _uses(table, program)
        stores = [it.up() for it in uses if isinstance(getattr(it.parent, "ctx", None), ast.Store)]
        guards = [_guard_of(store, uses, program) for store in stores]
        others = [it for it in uses if not any(it.node in ast.walk(test) for tests, _ in guards for test in tests)]
        if not stores or not all(_is_entry(it) and _is_loaded_by_now(it, stores) for it in others):
            return False
        # A change in the first call would pass for a part of the loading, so the code must show none.
        entries = [it.up() if _is_entry(it) else it.up().up() for it in uses if not isinstance(it.parent, ast.Compare)]
        entries += [
            read for store in stores for it in _holders(store) if it.local for read in it.function.reads(it.local)
        ]
        changes = filter(_is_changed, program.ends(entries))
        is_kept = all(any(it.node in loading for _, loading in guards) for it in changes)
        return is_kept and not any(map(_changes_with_use, table.values()))
    return False


def _is_changed(entry: Site) -> bool:
    """Whether a use adds to a value or takes from it, as `entry.add(word)` and `entry[word] = 1` do."""
    whole: Any = trees.with_accesses(entry.node, entry.function.parent_of)
    is_stored_in = isinstance(whole, ast.Subscript) and whole is not entry.node and not isinstance(whole.ctx, ast.Load)
    return is_stored_in or (whole is entry.parent and trees.last_name(whole) in _CHANGES)


def _changes_with_use(value: Any) -> bool:
    return hasattr(type(value), "__next__") or type(value).__name__ in _GENERATORS


def may_be_in(walk: Walk) -> bool:
    """Whether some function stores an entry of a captured dict under a key that is no constant."""
    held = {str(it.slot.key) for it in walk.found.elements.values() if it.slot and type(it.subject) is dict}
    for function in (it.subject for it in walk.sources()):
        nodes: Iterable[Any] = ast.walk(trees.definition(function) or ast.Pass())
        stores = (it.value for it in nodes if _is_stored_entry(it) and not isinstance(it.slice, ast.Constant))
        names = held | {name for name, it in members.defaults_of(function).items() if type(it) is dict}
        owners = () if members.is_constructor(function) else ("self", "cls")
        if any(trees.last_name(it) in names or trees.root(it) in owners for it in stores):
            return True
    return False


def _uses(table: dict[Any, Any], program: Program) -> list[Site]:
    """The nodes that may name a dict. Raises if it also lies in a place that has no name."""
    walk = program.walk
    names = {str(it.slot.key) for it in walk.found.elements.values() if it.slot and it.slot.get() is table}
    for holder in walk.hasher.hashed():
        inside = holder if type(holder) is dict else getattr(holder, "__dict__", {})
        names.update(str(name) for name, it in inside.items() if it is table)
    defaults = (members.defaults_of(it.value) for it in program.functions.values())
    names.update(name for its in defaults for name, it in its.items() if it is table)
    if walk.found.names & {"vars", "__dict__", "globals", "locals"} or names & walk.found.strings:
        raise Unknown
    named = [it for it in program.sites(ast.Name | ast.Attribute) if trees.last_name(it.node) in names]
    return [it for it in named if not it.is_of_new_object]


def _is_entry(use: Site) -> bool:
    return (
        isinstance(use.parent, ast.Subscript) and use.parent.value is use.node and type(use.parent.ctx) is not ast.Del
    )


def _is_loaded_by_now(use: Site, stores: list[Site]) -> bool:
    """Whether a look-up cannot tell that an entry is missing: it is in no `try`, unless that loads the entry."""
    tries = [it for it in use.around() if isinstance(it, ast.Try)]
    return not tries or any(it.function is use.function and _same(it.node, use.parent) for it in stores)


def _same(one: ast.Subscript, other: ast.Subscript) -> bool:
    return ast.unparse(one) == ast.unparse(other)


def _guard_of(store: Site, uses: list[Site], program: Program) -> tuple[list[ast.AST], set[ast.AST]]:
    """The nodes that test whether a store's entry is missing, and those that load it. Raises unless that is once."""
    if not isinstance(store.node, ast.Subscript) or not isinstance(store.parent, ast.Assign):
        raise Unknown
    entry, function = ast.unparse(store.node), store.function
    table, key = ast.unparse(store.node.value), ast.unparse(store.node.slice)
    key = f"({key})" if isinstance(store.node.slice, ast.Tuple) and not key.startswith("(") else key
    held = [it.node.id for it in _holders(store)]
    tests, block = _guarded_block(store, table, key, entry, held)
    inside = {node for statement in block for node in ast.walk(statement)}
    known = _locals_in(store.at(store.node.slice), inside=set())
    if not _is_fixed(store.at(store.node.slice), program, 0):
        raise Unknown
    for node in inside:
        site = store.at(node)
        is_result = isinstance(node, ast.Return) and ast.unparse(node.value or ast.Pass()) in (entry, *held)
        if isinstance(node, ast.Return | ast.Yield | ast.Break | ast.Continue) and not is_result:
            raise Unknown
        if any(it.node is node for it in uses) and not (_is_entry(site) and _same(site.parent, store.node)):
            raise Unknown
        if isinstance(node, ast.Name) and (local := site.local):
            nodes = function.scopes.nodes[local]
            if any(it in inside for it in function.scopes.bindings(local)):  # What the block works out stays in it.
                others = [it for it in function.scopes.bindings(local) if it not in inside]
                is_entry = local.name in held and all(function.parent_of[it] in tests for it in others)
                if not is_entry and not inside.issuperset(nodes):
                    raise Unknown
            elif local not in known and not _is_constant(site, known, program, 0):
                raise Unknown
    return tests, inside


def _holders(store: Site) -> list[Site]:
    """The variables that have what a store puts into the table, as in `loaded[path] = model`."""
    return [store.at(it) for it in (*store.parent.targets, store.parent.value) if isinstance(it, ast.Name)]


def _guarded_block(store: Site, table: str, key: str, entry: str, held: list[str]) -> tuple[list[Any], list[ast.stmt]]:
    """The test for a missing entry, and the statements that run only then."""
    missing = [f"{key} not in {table}", f"{table}.get({key}) is None"]
    for node in (store.parent, *store.up().around()):
        parent = store.function.parent_of.get(node)
        body = next((it for _, it in ast.iter_fields(parent or ast.Pass()) if isinstance(it, list) and node in it), [])
        before = body[: body.index(node)] if body else []
        if isinstance(node, ast.If) and not node.orelse:
            if ast.unparse(node.test) in missing:
                return [node.test], node.body
            lines = [ast.unparse(it) for it in (*before[-1:], node.test)]
            if any(lines == [f"{name} = {table}.get({key})", f"{name} is None"] for name in held):
                return [before[-1]], node.body
        if isinstance(node, ast.Try) and len(node.body) == len(node.handlers) == 1 and not node.orelse:
            forms = [f"return {entry}", *(f"{name} = {entry}" for name in held)]
            if ast.unparse(node.body[0]) in forms and trees.last_name(node.handlers[0].type) == "KeyError":
                return node.body, node.handlers[0].body
        for place, early in enumerate(before if parent is store.function.tree else ()):
            if ast.unparse(early).split() == f"if {key} in {table}: return {entry}".split():
                return [early], body[place + 1 :]
    raise Unknown


def _locals_in(key: Site, inside: set[Local]) -> set[Local]:
    """The local variables whose values a key has in full: itself, or the items of a tuple."""
    if isinstance(key.node, ast.Tuple):
        return {local for item in key.node.elts for local in _locals_in(key.at(item), inside)}
    if (local := key.local) is None or local in inside:
        return set()
    first, *others = key.function.scopes.bindings(local)
    assignment: Any = key.function.parent_of[first]
    if others:
        raise Unknown
    is_copy = isinstance(assignment, ast.Assign)
    return {local, *(_locals_in(key.at(assignment.value), {*inside, local}) if is_copy else ())}


def _is_constant(name: Site, known: set[Local], program: Program, depth: int) -> bool:
    """Whether a local variable has one value for each key: it always has the same, or is made from the key."""
    assert name.local
    with suppress(Unknown):
        first, *others = program.values(name)
        return all(it is first or (type(it) is type(first) is str and it == first) for it in others)
    first, *others = name.function.scopes.bindings(name.local)
    if name.local.name in ("self", "cls") and not others:
        return name.local.name == "cls" or _has_own_table(name.function, program)
    assignment = name.function.parent_of[first]
    if others or not isinstance(assignment, ast.Assign) or depth > _DEEPEST:
        return False
    parts = (name.at(it) for it in ast.walk(assignment.value))
    return all(it.local in known or _is_constant(it, known, program, depth + 1) for it in parts if it.local)


def _has_own_table(method: Function, program: Program) -> bool:
    """Whether a method stores entries only in dicts of its own object, and not of its class."""
    tables: list[Any] = [it for it in ast.walk(method.tree) if _is_stored_entry(it)]
    classes = [it.subject for it in program.walk.found.code_elements if it.kind == "class"]
    is_shared = any(hasattr(cls, trees.last_name(it.value)) for cls in classes for it in tables)
    return all(trees.root(it) == "self" for it in tables) and not is_shared


def _is_stored_entry(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)


def _is_fixed(site: Site, program: Program, depth: int) -> bool:
    """Whether an expression is made only of constants and captured values, and so of no row."""
    if depth > _DEEPEST:
        raise Unknown
    for part in map(site.at, ast.walk(site.node)):
        if trees.last_name(part.node) in program.assigned and not part.local:
            return False
        if isinstance(part.node, ast.Name) and (local := part.local) and local.name not in ("self", "cls"):
            for binding in map(part.at, part.function.scopes.bindings(local)):
                loop: Any = next((it for it in binding.around() if not isinstance(it, ast.Tuple)), None)
                is_loop = isinstance(loop, ast.For | ast.comprehension)
                given = [part.at(loop.iter)] if is_loop else program.origins(binding)
                if not all(_is_fixed(it, program, depth + 1) for it in given if type(it) is Site):
                    return False
    return True
