"""The rule that a value which is loaded once, as under `if model is None`, is not state.

The slot must be empty before, and the value must not be made from a row. The key then counts the slot as empty, for as
long as the code, settings and files that the value came from are unchanged. A flag such as `is_ready` is treated the
same way, and so is each entry in one of the `tables`.
"""

from __future__ import annotations

import ast
import inspect
from itertools import filterfalse
from typing import Any

from xxhash import xxh3_128_digest

from dscache.code import origin, trees
from dscache.code.bytecode import references
from dscache.keys.hash import aliases
from dscache.keys.hash.breakdown import Kind
from dscache.keys.hash.hasher import EMPTY, Node
from dscache.keys.hash.plain_data import atom
from dscache.keys.hash.slots import Absent, Identity, Slot
from dscache.keys.state import tables
from dscache.keys.state.differences import ChangedPart
from dscache.keys.walk import members
from dscache.keys.walk.graph import Element
from dscache.keys.walk.loaded import Loaded
from dscache.keys.walk.walker import Walk

Filled = list[tuple[Slot, Any]]  # Slots, each with the empty value that it had.
OWNER = "the object that holds it"  # The name under which that object is among a loaded value's settings.
_FALSE_TO_TRUE = xxh3_128_digest(atom(False)), xxh3_128_digest(atom(True))


def filled_slots(difference: ChangedPart, walk: Walk) -> Filled:
    """The empty slots that got a value, if that is what a difference is."""
    old, new, slot = difference.old, difference.new, difference.slot
    if difference.is_internal:
        return []
    if slot and old.kind is Kind.EMPTY and new is not EMPTY[Absent]:
        return [(slot, None if old is EMPTY[None] else Absent)]
    if slot and (old.digest, new.digest) == _FALSE_TO_TRUE and _is_ready_flag(slot.key, walk):
        return [(slot, False)]
    return [(Slot(old.value, key), Absent) for key in _guarded_entries(old, new, walk)]


def explains(filled: Filled, walk: Walk) -> bool:
    """Whether these slots are loaded once: each only while it is empty, and none from a row."""
    return not any(_is_overwritten(slot, walk) for slot, _ in filled)


def record(slot: Slot, empty: Any, walk: Walk) -> Loaded[Slot]:
    """Describe the value that a step has just loaded into a slot, with the code and settings that it came from."""
    loaders, value = _loaders_of(slot, walk), slot.get()
    settings = reached_from(loaders, walk) | _owner_digest(slot, walk)
    return Loaded(slot, value, walk.node_of(value), {it.id for it in loaders}, settings, empty=empty)


def mark_outdated(walk: Walk) -> frozenset[Identity]:
    """Mark and return the slots whose loaded value has changed, or would be another if it were loaded now."""
    digests = digests_in(walk)
    for identity, loaded in walk.found.loaded.items():
        loaded.is_outdated = (
            identity in walk.assumed.outdated
            or not loaded.would_load_same(digests | _owner_digest(loaded.place, walk))
            or walk.node_of(loaded.value).digest != aliases.resolve(loaded.node.digest, walk.found.names)
        )
    return frozenset(identity for identity, loaded in walk.found.loaded.items() if loaded.is_outdated)


def _guarded_entries(old: Node, new: Node, walk: Walk) -> list[Any]:
    """The keys that a dict has gained, if code stores each of them behind a test for its absence."""
    if type(old.value) is not dict or old.value is not new.value:
        return []
    gained = (label for label in new.children or () if label not in (old.children or ()))
    keys = [slot.key for slot in map(old.slot, gained) if slot]
    sources = walk.sources().values()
    if keys and all(any((f".{key}", True) in source.effects for source in sources) for key in keys):
        return keys
    count = int(str(new.head).rpartition(":")[2] or 0) - int(str(old.head).rpartition(":")[2] or 0)
    return list(new.value)[-count:] if count > 0 and tables.is_table_of_loaded(new.value, walk) else []


def name_of(slot: Slot, walk: Walk) -> str:
    """The name under which the walk reached a slot."""
    elements = (
        element for element in walk.found.elements.values() if element.slot and element.slot.identity == slot.identity
    )
    return next((element.name + element.at for element in elements), str(slot.key))


def _is_overwritten(slot: Slot, walk: Walk) -> bool:
    """Whether code assigns to a slot without testing that it is empty, or assigns something made from a row.

    A running best is an example of the first, and a vocabulary that is built from the first batch of the second.
    """
    sources = walk.sources()
    effects = {effect for source in sources.values() for effect in source.effects}
    for element, source in sources.items():
        is_direct = (f".{slot.key}", False) in source.effects and _assigns(element, slot) and _takes_arguments(element)
        if is_direct and (f"{element.subject.__name__}()", True) not in effects:
            return True
    fed = made_from_rows(walk)
    return any(f".{slot.key}" in names and _assigns(element, slot) for element, names in fed.items())


def made_from_rows(walk: Walk) -> dict[Element, set[str]]:
    """For each reached function, its names whose values may be made from a row.

    A row is the first argument of the step, and of each function that no reached code calls by name.
    """
    sources = walk.sources()
    called = {name for source in sources.values() for name, _ in source.effects}
    names = {element.subject.__code__.co_name: element.label == "function" for element in reversed(sources)}
    entries = (name for name, is_step in names.items() if is_step or f"{name}()" not in called)
    arguments = {f"{name}(0)" for name in ("__call__", *filterfalse(members.is_dunder, entries))}
    fed: dict[Element, set[str]] = {element: set() for element in sources}
    while True:
        before = sum(map(len, fed.values()))
        for element, known in fed.items():
            known |= {made for part, made in sources[element].flows if part in known or part in arguments}
            arguments |= {name for name in known if name.endswith(")")}
        if sum(map(len, fed.values())) == before:
            return fed


def is_given_rows(functions: set[str], walk: Walk) -> bool:
    """Whether a function under one of these names gets an argument that is made from a row."""
    fed = (name for names in made_from_rows(walk).values() for name in names)
    return not functions or any(name.endswith(")") and name.partition("(")[0] in functions for name in fed)


def _loaders_of(slot: Slot, walk: Walk) -> list[Element]:
    """The elements that may have decided what was loaded into a slot.

    Those are the functions that assign to it. If one takes arguments, it is everything but the step's options.
    """
    functions = walk.sources()
    loaders = [element for element in functions if _assigns(element, slot)]
    if not loaders or any(_takes_arguments(element) or _is_foreign_method(element, slot) for element in loaders):
        loaders = [
            element
            for element in walk.found.elements.values()
            if element.kind != "option" or element.name.endswith("_kwargs")
        ]
    return loaders


def reached_from(loaders: list[Element], walk: Walk) -> dict[str, str]:
    """Map the id of each loader, and of the code and values that it uses at any depth, to its digest."""
    functions = walk.sources()
    reached, names = dict.fromkeys(loaders), set[str]()
    pending = list(loaders)
    for element in pending:
        names |= references(element.subject.__code__).names if element in functions else set()
        methods = [other for other in walk.found.elements.values() if other.kind == "class" and other.at[1:] in names]
        pending += [other for other in (*element.uses, *methods) if other not in reached and _counts(other, names)]
        reached |= dict.fromkeys(pending)
    return {element.id: element.digest + element.held for element in reached}


def digests_in(walk: Walk) -> dict[str, str]:
    """The digest of each element of a walk, by id."""
    return {element.id: element.digest + element.held for element in walk.found.elements.values()}


def _counts(element: Element, names: set[str]) -> bool:
    """Whether a loader that uses `names` depends on an element. It does not on methods that it never names."""
    return (
        element.kind != "class"
        or not element.at
        or element.at[1:] in names
        or element.at in (".__bases__", ".__init__")
    )


def _owner_digest(slot: Slot, walk: Walk) -> dict[str, str]:
    node = walk.hasher.known(slot.owner)
    return {OWNER: node.digest.hex()} if node else {}


def _assigns(element: Element, slot: Slot) -> bool:
    found = references(element.subject.__code__)
    return not members.is_constructor(element.subject) and slot.key in found.stored | found.strings


def _takes_arguments(element: Element) -> bool:
    code = element.subject.__code__
    named = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return bool(named - {"self", "cls"} or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))


def _is_foreign_method(element: Element, slot: Slot) -> bool:
    """Whether a function is a method of another object than the one that holds the slot.

    Its `self` is then like any other argument.
    """
    code, cls = element.subject.__code__, type(slot.owner)
    return code.co_varnames[:1] == ("self",) and not (origin.is_user_class(cls) and hasattr(cls, code.co_name))


def _is_ready_flag(name: str, walk: Walk) -> bool:
    """Whether a flag only guards code that runs once, and that gives nothing to the call which runs it."""
    fed, tests = made_from_rows(walk), []
    for element in walk.sources():
        if (tree := trees.definition(element.subject)) is None:
            return False
        loads = (node for node in trees.uses(tree, name) if isinstance(node.ctx, ast.Load))
        tests += [_gives_nothing(_guarded_by(node, tree), tree, fed[element]) for node in loads]
    return bool(tests) and all(tests)


def _guarded_by(flag: ast.AST, tree: trees.Definition) -> list[Any]:
    """The statements that a flag guards: the body of `if not flag:`, or a function with `if flag: return`."""
    parent = trees.parents(tree)[flag]
    is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
    branch = trees.parents(tree)[parent] if is_negated else parent
    if not isinstance(branch, ast.If) or branch.orelse or isinstance(tree, ast.Lambda):
        return []
    if is_negated:
        return branch.body
    return tree.body if branch in tree.body and isinstance(branch.body[0], ast.Return) else []


def _gives_nothing(block: list[Any], tree: trees.Definition, fed: set[str]) -> bool:
    """Whether a block uses no row, and leaves no result, error or local variable to the rest of its function."""
    inside = [node for statement in block for node in ast.walk(statement)]
    if not block or trees.names_in(*block) & fed:
        return False
    if any(isinstance(node, ast.Raise | ast.Yield) or (isinstance(node, ast.Return) and node.value) for node in inside):
        return False
    outer = {name for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    assigned = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    shared = {node.id for node in assigned if any(use not in inside for use in trees.uses(tree, node.id))} - outer
    return not shared & trees.names_in(*block)
