"""Puts a cell's variables back after a preview or a dry run, so that the real run applies each step once.

Data goes back: datasets, plain values, and whatever the cell made from a variable's own earlier value. What the cell
imported, defined or loaded stays. Only references are copied, and the arrays and frames that the cell overwrites.
"""

from __future__ import annotations

import ast
import copy
import operator
import re
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from dscache.code.origin import is_user_class, is_user_module

MOST_SLOTS, MOST_SLOTS_OF_ONE = 100_000, 10_000  # That are searched for datasets.
DEPTH = 4  # As in `pipeline.state.splits["train"]`.
SAMPLE = 100  # Of a container's items, to tell what it holds.
_HISTORY = re.compile(r"_+|_i*\d*|_[iod]h|In|Out|exit|quit|__\w+__")
_SCALARS = (type(None), int, float, complex, str, bytes)
_MUTABLE = (dict, list, set, deque)
_CODE = (FunctionType, type, ModuleType)
_GENERATORS = ("random.Random", "numpy.RandomState")
_ABSENT: Any = object()
Slots = dict[Any, Any]
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Snapshot:
    """The variables before a cell, and the items and attributes that it may change in place."""

    def __init__(self, namespace: dict[str, Any], uses: Uses) -> None:
        self._namespace, self._uses, self._variables = namespace, uses, _variables(namespace)
        self._released: dict[str, weakref.ref[Any]] = {}  # A model that the cell loads again must be able to go.
        for name in uses.replaced & self._variables.keys():
            if not _is_data(self._variables[name]):
                with suppress(TypeError):
                    self._released[name] = weakref.ref(self._variables[name])
                    del self._variables[name]
        roots = sorted(self._variables, key=lambda name: name not in uses.names)
        self._reached = list(_reach([self._variables[name] for name in roots], but=namespace))
        changed = {id(value): value for node in uses.changed for value in _with_splits(self._find(node))}
        self._changed = [(it, _contents(it)) for it in changed.values() if _is(it, _MUTABLE) and it is not namespace]
        changed_items = (item for node in uses.looped if _is(it := self._find(node), list) for item in it)
        self._changed += [(item, _contents(item)) for item in changed_items if _is(item, _MUTABLE)]
        arrays = {node.id for node in uses.overwritten if _is_array(self._variables.get(node.id))}
        self._variables |= {name: copy.deepcopy(self._variables[name]) for name in arrays - uses.fresh}
        generators = (self._variables.get(name) for name in uses.names)
        self._draws = [(it, it.__getstate__()) for it in map(_random_state_of, generators) if it is not None]
        self._datasets = [(it, _slots(it)) for it in changed.values() if _is_dataset(it)]  # As for `set_format`.
        owners = ((self._find(node.value), node.attr) for node in uses.attributes)
        self._attributes = [(it, name, _slots(it).get(name, _ABSENT)) for it, name in owners if _is_owner(it)]

    def restore(self) -> bool:
        """Put the variables back, and return whether any had changed."""
        found = [_put(owner, _restored(owner, before)) for owner, before in self._reached if _lost(owner, before)]
        found += [_refill(container, before) for container, before in self._changed]
        found += [_put(dataset, before) for dataset, before in self._datasets]
        for owner, name, before in self._attributes:
            if not _is_loaded(before, (now := _slots(owner)).get(name)):
                found.append(_put(owner, {**now, name: before}))
        for generator, state in self._draws:
            generator.__setstate__(state)
        now = _variables(self._namespace)
        earlier = self._variables | {name: it for name, weak in self._released.items() if (it := weak()) is not None}
        for name in now.keys() | earlier.keys():
            before, after = earlier.get(name, _ABSENT), now.get(name, _ABSENT)
            if before is not after and not self._stays(name, before, after):
                _set(self._namespace, name, before)
                found.append(True)
        return any(found)

    def _stays(self, name: str, before: Any, after: Any) -> bool:
        if after is _ABSENT or (_holds_dataset(before) and _holds_dataset(after)):
            return False
        is_independent = before is _ABSENT or before is None or name in self._uses.fresh
        return is_independent and (name in self._uses.in_definitions or not _is_data(after))

    def _find(self, node: ast.expr) -> Any:
        """The value of an expression such as `state.parts["train"]`, without running any code."""
        match node:
            case ast.Name(id=name):
                return self._variables.get(name)
            case ast.Attribute(value=inner, attr=key) if _is_owner(owner := self._find(inner)):
                return _slots(owner).get(key)
            case ast.Subscript(value=inner, slice=ast.Constant() as item) if _is(owner := self._find(inner), dict):
                return dict.get(owner, item.value)
        return None


def _variables(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in list(namespace.items()) if not _HISTORY.fullmatch(name)}


def _reach(roots: list[Any], but: object) -> Iterator[tuple[Any, Slots]]:
    """Yield the containers and objects that might hold a dataset, nearest first, each with its contents."""
    waiting, seen, room = deque((root, 1) for root in roots), {id(but)}, MOST_SLOTS
    while waiting and room > 0:
        value, depth = waiting.popleft()
        is_container = _is(value, (*_MUTABLE, tuple))
        if id(value) in seen or not (len(value) <= MOST_SLOTS_OF_ONE if is_container else _is_owner(value)):
            continue
        seen.add(id(value))
        if is_container or not _is_dataset(value):
            yield value, (slots := _slots(value))
            room -= len(slots)
            if depth < DEPTH:
                waiting.extend((inner, depth + 1) for inner in slots.values() if type(inner) not in _SCALARS)


def _lost(owner: Any, before: Slots) -> bool:
    """Whether a container or object has had a dataset replaced, removed or added."""
    now = _slots(owner)
    pairs = ((before.get(key), now.get(key)) for key in before.keys() | now.keys())
    return any(old is not new and (_holds_dataset(old) or _holds_dataset(new)) for old, new in pairs)


def _restored(owner: Any, before: Slots) -> Slots:
    """The contents to put back into an owner whose dataset has changed.

    All its earlier values go back, since a flag or a count may belong with the dataset, and only what was loaded
    meanwhile stays.
    """
    now = _slots(owner)
    loaded = {key: new for key, new in now.items() if _is(new, _CODE) or _is_loaded(before.get(key), new)}
    return before if _is(owner, (list, set, deque)) else {**before, **loaded}


def _is_loaded(before: Any, after: Any) -> bool:
    return (before is None or before is _ABSENT) and not _is_data(after)


def _is(value: Any, kinds: Any) -> bool:
    """Test a value's type without waking a lazy proxy, as `isinstance` would."""
    return issubclass(type(value), kinds)


def _is_dataset(value: Any) -> bool:
    from datasets import Dataset, DatasetDict, IterableDataset

    return _is(value, (Dataset, DatasetDict, IterableDataset))


def _is_array(value: Any) -> bool:
    return type(value).__name__ in ("DataFrame", "Series", "ndarray")


def _random_state_of(value: Any) -> Any:
    """The object that holds the state of a generator of random numbers, or None for any other value."""
    kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    return value.bit_generator if kind == "numpy.Generator" else value if kind in _GENERATORS else None


def _with_splits(value: Any) -> list[Any]:
    return [value, *value.values()] if _is_dataset(value) and _is(value, dict) else [value]


def _items(value: Any) -> list[Any] | None:
    if not _is(value, (*_MUTABLE, tuple, frozenset)):
        return None
    return list(islice(dict.values(value) if _is(value, dict) else value, SAMPLE))


def _holds_dataset(value: Any, depth: int = 2) -> bool:
    return _is_dataset(value) or (depth > 0 and any(_holds_dataset(item, depth - 1) for item in _items(value) or ()))


def _is_data(value: Any, depth: int = 2) -> bool:
    if _is(value, _SCALARS) or _holds_dataset(value):
        return True
    items = _items(value)
    return items is not None and (depth == 0 or all(_is_data(item, depth - 1) for item in items))


def _is_owner(value: Any) -> bool:
    """Whether a value has attributes that are the user's to set. Those of a library's modules and classes are not."""
    if _is(value, (ModuleType, type)):
        return is_user_class(value) if _is(value, type) else is_user_module(value) and value.__name__ != "__main__"
    return not _is(value, (*_SCALARS, *_MUTABLE, tuple, FunctionType))


def _slots(owner: Any) -> Slots:
    """The items of a container, or the attributes of anything else."""
    if _is(owner, dict):
        return dict(owner.items())
    if _is(owner, (*_MUTABLE, tuple)):
        return dict(enumerate(owner))
    if _is(owner, (ModuleType, type)):
        return {name: value for name, value in list(vars(owner).items()) if not name.startswith("__")}
    found: Slots = {}
    for kind in type(owner).__mro__:
        for name, member in vars(kind).items() if vars(kind).get("__slots__") else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = member.__get__(owner)
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(owner, "__dict__"))
    return found


def _put(owner: Any, wanted: Slots) -> bool:
    """Give a container or object exactly the `wanted` contents, and return whether that changed it."""
    if _is(owner, _MUTABLE):
        return _refill(owner, wanted if _is(owner, dict) else list(wanted.values()))
    now = _slots(owner)
    keys = [key for key in {**now, **wanted} if now.get(key, _ABSENT) is not wanted.get(key, _ABSENT)]
    for key in keys:
        _set(owner, key, wanted.get(key, _ABSENT))
    return bool(keys)


def _contents(container: Any) -> Any:
    return dict(container.items()) if _is(container, dict) else list(container)


def _refill(container: Any, contents: Any) -> bool:
    """Give a container its earlier contents, in their order. Returns whether it had others."""
    is_dict = _is(container, dict)
    is_same = len(container) == len(contents) and all(map(operator.is_, container, contents))
    if is_same and (not is_dict or all(map(operator.is_, container.values(), contents.values()))):
        return False
    container.clear()
    (container.update if is_dict or _is(container, set) else container.extend)(contents)
    return True


def _set(owner: Any, name: str, value: Any) -> None:
    """Set or delete an attribute or item, bypassing `__setattr__` just as reading it bypassed `__getattr__`."""
    base: Any = type if _is(owner, type) else object
    is_member = base is type or type(getattr(type(owner), name, None)) is MemberDescriptorType
    if is_member and value is _ABSENT:
        base.__delattr__(owner, name)
    elif is_member:
        base.__setattr__(owner, name, value)
    else:
        slots = owner if _is(owner, dict) else object.__getattribute__(owner, "__dict__")
        if value is _ABSENT:
            del slots[name]
        else:
            slots[name] = value


@dataclass
class Uses:
    """How a cell uses its variables, as far as its text shows."""

    names: set[str] = field(default_factory=set)  # All that the cell reads or binds.
    fresh: set[str] = field(default_factory=set)  # Bound before they are read, so their earlier values do not matter.
    replaced: set[str] = field(default_factory=set)  # The fresh ones that are assigned under no condition.
    in_definitions: set[str] = field(default_factory=set)  # Those that the cell's functions and classes read.
    changed: list[ast.expr] = field(default_factory=list)  # The `x` of `x[0] = 1`, `x += [1]` and `x.append(1)`.
    overwritten: list[ast.Name] = field(default_factory=list)  # The `x` of `x["a"] = 1`, `x.loc[0] = 1` and `x *= 2`.
    looped: list[ast.expr] = field(default_factory=list)  # The `rows` of `for row in rows: row["a"] = 1`.
    attributes: list[ast.Attribute] = field(default_factory=list)  # Those that are assigned or deleted.

    @classmethod
    def of(cls, statements: list[ast.stmt]) -> Uses:
        uses = cls()
        for statement in statements:
            for node in _in_order(statement):
                uses._add_name(node)
                uses._add_change(node)
            if isinstance(statement, ast.Assign):
                targets = (node for target in statement.targets for node in ast.walk(target))
                uses.replaced |= uses.fresh & {
                    node.id for node in targets if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
                }
        return uses

    def _add_name(self, node: ast.AST) -> None:
        match node:
            case ast.AugAssign(target=ast.Name(id=name)) | ast.Name(id=name, ctx=ast.Load()):
                self.names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                self._bind(name)
            case ast.alias():
                self._bind(node.asname or node.name.partition(".")[0])
        if isinstance(node, _DEFINITIONS):
            self._bind(node.name)
        if isinstance(node, _DEFINITIONS) or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)):
            self.in_definitions |= (read := _free_names(node))
            self.names |= read

    def _bind(self, name: str) -> None:
        if name not in self.names:
            self.fresh.add(name)
        self.names.add(name)

    def _add_change(self, node: ast.AST) -> None:
        match node:
            case ast.Subscript(value=changed, ctx=ast.Store() | ast.Del()) | ast.AugAssign(target=changed):
                self.changed.append(changed)
                self.overwritten += [name for name in ast.walk(changed) if isinstance(name, ast.Name)][:1]
            case ast.Call(func=ast.Attribute(value=changed), keywords=keywords):
                self.changed.append(changed)
                if isinstance(changed, ast.Name) and any(keyword.arg == "inplace" for keyword in keywords):
                    self.overwritten.append(changed)
            case ast.For(iter=items) if any(
                isinstance(it, ast.Subscript) and isinstance(it.ctx, ast.Store) for it in ast.walk(node)
            ):
                self.looped.append(items)
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                self.attributes.append(node)


def _free_names(definition: ast.AST) -> set[str]:
    nodes = list(ast.walk(definition))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - own


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with the cell, each value before the target that it is assigned to."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        is_assignment = isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr)
        children = list(ast.iter_child_nodes(node))
        for child in reversed(children) if is_assignment else children:
            yield from _in_order(child)
