"""Describes a captured value by the parts that the code can observe, given the places where it is used.

A function that is only called is described by its code, and not by its name. A table that is only asked for fixed
entries is described by those, and an object by the attributes that are read. After any other use a value counts
whole, by the digest that it has in the key, and the functions in it keep their names.
"""

from __future__ import annotations

import ast
import dis
import functools
import heapq
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum
from types import FunctionType, MethodType
from typing import Any

from xxhash import xxh3_128_digest

from dscache.code import origin
from dscache.keys.hash import adapters
from dscache.keys.hash.breakdown import Kind, attributes
from dscache.keys.hash.hasher import Node
from dscache.keys.hash.plain_data import ATOMS
from dscache.keys.hash.slots import Absent, Slot
from dscache.keys.walk import members
from dscache.keys.walk.graph import Element
from dscache.keys.walk.program import Function, Program, Site, Unknown, has_stars, is_record, member_of, undecorated

Description = Any  # Nested lists of plain values, in which an `Element` stands for the user's function or class.
# Functions that only call one of their arguments, each with its keyword or its place, counted from 1.
_CALLBACKS: list[tuple[Any, str | int]] = [
    *((it, "key") for it in (sorted, min, max, itertools.groupby, heapq.nlargest, heapq.nsmallest)),
    *((it, 1) for it in (map, filter, functools.reduce, itertools.takewhile, itertools.dropwhile, itertools.starmap)),
    *((it, 2) for it in (re.sub, re.subn)),
]
_FIELD_TABLES = ("__dataclass_fields__", "__pydantic_fields__", "_field_defaults")
_FIELD_LISTS = ("__match_args__", "__signature__", "_fields")
_DEEPEST = 12
_MOST_ITEMS = 64


class Parts:
    """Describes the values of one program, and collects the names that their uses depend on."""

    def __init__(self, program: Program, *, sees_errors: bool) -> None:
        self._program, self._walk, self._sees_errors = program, program.walk, sees_errors
        elements = self._walk.found.elements.values()
        self.by_slot = {it.slot.identity: it for it in elements if it.slot and it.node}
        self._members = {it.slot.key for it in self.by_slot.values() if it.slot and isinstance(it.slot.owner, type)}
        self._by_digest = {xxh3_128_digest(ascii(it.label).encode()): it for it in self._walk.found.code_elements}
        self._code: dict[int, frozenset[Element | None]] = {}
        self._depth = 0
        self.exposed: set[Element] = set()  # Functions that are handed on, so that any of their names may be seen.
        self.keywords: defaultdict[Function, set[str]] = defaultdict(set)  # Parameters that calls may fill by name.

    def of_slot(self, slot: Slot, sites: Sequence[Site], node: Node | None = None) -> Description:
        """Describe the value in a slot. Raises `Unknown` if it counts whole, and the walk has not hashed it so."""
        if node is None and (element := self.by_slot.get(slot.identity)):
            return self.of_value(element.subject, element.node, sites, element)
        return self.of_value(self._walk.seen_as(slot, slot.get()), node, sites)

    def of_value(
        self, value: Any, node: Node | None, sites: Sequence[Site], element: Element | None = None
    ) -> Description:
        if type(value) not in ATOMS and self._depth < _DEEPEST and not self._walk.hasher.is_custom(value):
            self._depth += 1
            try:
                with suppress(Unknown):
                    return self._narrowed(value, node, self._program.ends(sites))
            finally:
                self._depth -= 1
        return self.whole(element) if element else self._whole_part(node)

    def whole(self, element: Element) -> Description:
        """Describe an element as the key does, with all that it leads to."""
        if element.kind == "method":
            return element
        return [self._whole_part(element.node), sorted(element.links.items())]

    def _whole_part(self, node: Node | None) -> Description:
        if node is None or node.in_cycle:
            raise Unknown
        return [node.digest.hex(), *self._expose(self._code_in(node))]

    def _expose(self, code: Iterable[Element]) -> list[Element]:
        found = sorted(code, key=lambda it: it.id)
        self.exposed.update(found)
        return found

    def _code_in(self, node: Node) -> frozenset[Element]:
        """The user's functions and classes that may be inside a value."""
        found = self._leaves(node)
        return frozenset(filter(None, found)) | (self._unplaced_code if None in found else frozenset())

    def _leaves(self, node: Node) -> frozenset[Element | None]:
        """The code among the nodes below one. None stands for nodes that were not kept."""
        if node.children is None:
            return frozenset([None] if node.head else filter(None, [self._by_digest.get(node.digest)]))
        if id(node) not in self._code:
            self._code[id(node)] = frozenset().union(*map(self._leaves, node.children.values()))
        return self._code[id(node)]

    @functools.cached_property
    def _unplaced_code(self) -> frozenset[Element]:
        """The code in all the values that are too large to have a node for each part."""
        large = [it for it in self._walk.found.elements.values() if it.node and None in self._leaves(it.node)]
        reused = (code for it in large for node in it.reused for code in self._leaves(node) if code)
        return frozenset([*reused, *(code for it in large for code in it.uses)])

    def _narrowed(self, value: Any, node: Node | None, uses: list[Site]) -> Description:
        if type(value) in (dict, list, tuple):
            return self._entries(value, node, uses)
        if issubclass(type(value), type):
            return self._class(value, uses)
        if is_record(value):
            return self._attributes(value, node, uses)
        if node and node.kind is Kind.LIBRARY and not inspect.isroutine(value):
            return sorted({(name, _plain_attribute(value, name)) for name in map(_attribute_read, uses)})
        return self.called(value, node, self._calls(uses))

    # Functions.

    def _calls(self, uses: list[Site]) -> list[Site]:
        """The calls that these uses are. A use as a callback of `sorted`, `re.sub` and the like has no call to show."""
        if not all(it.is_called or (not self._sees_errors and takes_callback(self._program, it)) for it in uses):
            raise Unknown
        return [it.up() for it in uses if it.is_called]

    def called(self, value: Any, node: Node | None, calls: list[Site], names: Iterable[str] = ()) -> Description:
        """Describe something that is only called: by `calls`, or by other code with the keyword arguments `names`."""
        if type(value) is functools.partial:
            return self._partial(value, node, calls, names)
        if is_record(value):
            return self._attributes(value, node, [], entry=("__call__", calls, names))
        if type(value) is MethodType and getattr(type(value.__self__), value.__name__, None) is value.__func__:
            owner = (node.children or {}).get("1") if node else None
            return self._attributes(value.__self__, owner, [], entry=(value.__name__, calls, names))
        if (function := self._program.functions.get(id(undecorated(value)))) is None or node is None:
            raise Unknown
        self._note_calls(function, calls, names, first=0)
        return function.element if value is function.value else self._around(function.element, node)

    def _note_calls(self, function: Function, calls: list[Site], names: Iterable[str], first: int) -> None:
        self.keywords[function].update(names)
        for call in calls:
            if self._program.callee(call) is None:
                self.keywords[function].update(it.arg for it in call.node.keywords if it.arg)
            if any(it.arg is None for it in call.node.keywords):
                self.keywords[function].update(function.by_keyword)
            if self._sees_errors and not _fits(function, call.node, first):
                self.exposed.add(function.element)

    def _around(self, function: Element, node: Node) -> Description:
        """Describe the decorators around a function, with the function itself in place of its name."""
        if self._by_digest.get(node.digest) is function:
            return function
        if node.in_cycle and not node.children:  # It leads to a decorator further out, which is described too.
            return [node.digest.hex(), *self._expose(self._code_in(node))]
        if not node.children or not (node.in_cycle or function in self._code_in(node)):
            return self._whole_part(node)
        return [ascii(node.head), *([label, self._around(function, it)] for label, it in node.children.items())]

    def _partial(self, value: Any, node: Node | None, calls: list[Site], names: Iterable[str]) -> Description:
        function = self._program.functions.get(id(value.func))
        if function is None or node is None or not node.children or (self._sees_errors and calls):
            raise Unknown
        if len(value.args) > len(function.positional) or not value.keywords.keys() <= set(function.by_keyword):
            raise Unknown
        given = [*zip(function.positional, value.args), *value.keywords.items()]
        labels = [(".args", f"[{at}]") for at in range(len(value.args))]
        labels += [(".keywords", f"[{name!a}]") for name in value.keywords]
        described = [len(value.args), self.called(value.func, node.children["0"], calls, names)]
        for (name, argument), (table, label) in zip(given, labels):
            part = (node.children[table].children or {}).get(label)
            described.append([function.place_of(name), self._part(argument, part, function.reads_of_parameter(name))])
        return described

    def _part(self, value: Any, node: Node | None, sites: Sequence[Site]) -> Description:
        """Describe a part of a container. Plain data is hashed in bulk, and so may have no node of its own."""
        if node is None and type(value) in ATOMS and not self._walk.ignored:
            return ["plain", ascii(value)]
        return self.of_value(value, node, sites)

    # Tables and lists.

    def _entries(self, table: Any, node: Node | None, uses: list[Site]) -> Description:
        asked: dict[Any, list[Site]] = defaultdict(list)
        each: list[Site] | None = None  # The places that may get any entry.
        for use in uses:
            if isinstance(use.node, ast.Tuple) and type(table) is not dict and len(use.node.elts) == len(table):
                for place, target in enumerate(use.node.elts):
                    asked[place] += self._program.reads_of_target(use.at(target))
                each = each or []
                continue
            key, results = self._look_up(table, use)
            try:
                keys = self._program.values(key) if key else [Absent]
            except Unknown:
                keys = [Absent]
            if all(_is_key(it) if type(table) is dict else type(it) is int for it in keys):
                for it in keys:
                    asked[it] += results
            else:
                each = [*(each or ()), *results]
        if each is not None or any(type(it) is int and it < 0 for it in asked):
            return self._all_entries(table, node, [*(each or ())], asked)
        entries = ([_spelled(key), self._entry(table, node, key, asked[key])] for key in sorted(asked, key=_spelled))
        return [type(table).__name__, *entries]

    def _all_entries(self, table: Any, node: Node | None, each: list[Site], asked: dict[Any, list[Site]]) -> Any:
        """Describe every entry by itself, which is worth it only if the user's code is among them."""
        keys = list(table) if type(table) is dict else list(range(len(table)))
        if node is None or len(table) > _MOST_ITEMS or not self._code_in(node) or not asked.keys() <= set(keys):
            raise Unknown
        if type(table) is dict and not all(type(key) is str for key in keys):
            raise Unknown
        entries = ([key, self._entry(table, node, key, [*each, *asked.get(key, ())])] for key in keys)
        return [f"all of a {type(table).__name__}", *entries]

    def _look_up(self, table: Any, use: Site) -> tuple[Site | None, list[Site]]:
        """The key that a use asks a table for, or None for any. Also the places that get the entry."""
        parent, is_dict = use.parent, type(table) is dict
        match parent:
            case ast.Subscript(ctx=ast.Load()) if parent.value is use.node:
                if is_dict or isinstance(parent.slice, ast.Name | ast.Constant | ast.Attribute | ast.Subscript):
                    return use.at(parent.slice), [use.up()]
            case ast.Compare(ops=[ast.In() | ast.NotIn()]) if is_dict and parent.left is not use.node:
                return use.at(parent.left), []
            case ast.Attribute(attr="get") if is_dict and use.up().is_called and (call := use.up().up()).node.args:
                return use.at(call.node.args[0]), [call]
            case ast.Attribute(attr="values" | "items") if is_dict and use.up().is_called:
                target = _loop_target(use.up().up())
                if parent.attr == "items":
                    if len(getattr(target.node, "elts", ())) != 2:
                        raise Unknown
                    target = use.at(target.node.elts[1])
                return None, self._program.reads_of_target(target)
            case _:
                target = _loop_target(use)
                return None, [] if is_dict else self._program.reads_of_target(target)
        raise Unknown

    def _entry(self, table: Any, node: Node | None, key: Any, sites: list[Site]) -> Description:
        if key not in (table if type(table) is dict else range(len(table))):
            return "missing"
        if node is None and type(table) is dict:
            return self.of_slot(Slot(table, key), sites) if sites else "there"
        if node is None or node.head != f"{type(table).__name__}:{len(table)}" or node.children is None:
            raise Unknown
        return self._part(table[key], node.children.get(f"[{key!a}]"), sites)

    # Objects and classes.

    def _attributes(
        self,
        owner: Any,
        node: Node | None,
        uses: list[Site],
        entry: tuple[str, list[Site], Iterable[str]] | None = None,
    ) -> Description:
        """Describe an object by the attributes that are read, by `uses` or by the methods that those call."""
        if not is_record(owner) or self._walk.hasher.is_custom(owner) or (node and node.children is None):
            raise Unknown
        read: dict[str, list[Site]] = defaultdict(list)
        methods: list[tuple[str, Element]] = []
        pending, known = list(uses), set(uses)

        def enter(name: str, member: Any, calls: list[Site], names: Iterable[str] = ()) -> None:
            function = self._program.functions.get(id(member))
            if function is None or not function.positional or "super" in member.__code__.co_names:
                raise Unknown
            self._note_calls(function, calls, names, first=1)
            methods.append((name, function.element))
            inside = self._program.ends(function.reads_of_parameter(function.positional[0]))
            pending.extend(it for it in inside if it not in known)
            known.update(inside)

        if entry:
            enter(entry[0], member_of(owner, entry[0]), *entry[1:])
        for use in pending:
            if use.is_called:
                enter("__call__", member_of(owner, "__call__"), [use.up()])
            elif type(member := member_of(owner, name := _attribute_read(use))) is FunctionType:
                enter("" if self.member_at(use.up()) else name, member, self._calls(self._program.ends([use.up()])))
            elif type(member) is property and not hasattr(type(owner), "__getattr__"):
                enter(f"{name} as a property", member.fget, [])
            elif not self.member_at(use.up()):
                read[name].append(use.up())
        fields = ([name, self._attribute(owner, node, name, read[name])] for name in sorted(read))
        return ["object", *fields, *dict.fromkeys(methods)]

    def member_at(self, attribute: Site) -> Element | None:
        """The method or the constant of a class that an attribute always is. That stands for it, and not its name."""
        name = attribute.node.attr
        if name in self._program.assigned or name not in self._members:
            return None
        try:
            owners = self._program.values(attribute.at(attribute.node.value))
        except Unknown:
            return None
        if not all(is_record(it) and member_of(it, name) is not Absent for it in owners):
            return None
        homes = {next(base for base in type(it).__mro__ if name in vars(base)) for it in owners}
        if len(homes) != 1 or (element := self.by_slot.get((id(homes.pop()), name))) is None:
            return None
        function = self._program.functions.get(id(element.subject))
        return function.element if function and attribute.is_called else element if _is_constant(element) else None

    def _attribute(self, owner: Any, node: Node | None, name: str, sites: list[Site]) -> Description:
        if (member := member_of(owner, name)) is not Absent:
            if hasattr(type(member), "__get__"):
                raise Unknown
            return self._constant(type(owner), name, sites)
        if name in getattr(type(owner), "_fields", ()) and isinstance(owner, tuple):
            return self._part(getattr(owner, name), None, sites)
        if name not in attributes(owner):
            raise Unknown
        if node and f".{name}" not in (node.children or ()):
            return self._part(attributes(owner)[name], None, sites)
        return self.of_slot(Slot(owner, name), sites, node.children[f".{name}"] if node and node.children else None)

    def _constant(self, cls: type, name: str, sites: list[Site]) -> Description:
        """Describe plain data that is an attribute of a class."""
        home = next((base for base in cls.__mro__ if name in vars(base)), None)
        if home is None or name in self._program.assigned or type(vars(home)[name]) not in members.DATA:
            raise Unknown
        return self.of_slot(Slot(home, name), sites)

    def _class(self, cls: type, uses: list[Site]) -> Description:
        """Describe a dataclass or the like of which code only makes objects, without its unread optional fields."""
        element = next((it for it in self._walk.found.code_elements if it.subject is cls), None)
        fields = {name for table in (*_FIELD_TABLES, "_fields") for name in vars(cls).get(table, ())}
        if element is None or not fields or not all(it.is_called and not it.parent.args for it in uses):
            raise Unknown
        bases = [it for it in self._walk.found.code_elements if any(it.subject is base for base in cls.__mro__)]
        methods = [getattr(it.subject, "fget", it.subject) for base in bases for it in parts_of(base) if _is_method(it)]
        inside = [self._program.functions.get(id(it)) for it in methods]
        if any(has_stars(it.parent) for it in uses) or not all(it and it.positional for it in inside):
            raise Unknown
        if any(len(it.positional) > 1 for it in inside if it and it.value.__name__ == "__post_init__"):
            raise Unknown  # It is handed some of the fields.
        objects = [it.up() for it in uses]
        objects += [read for it in inside if it for read in it.reads_of_parameter(it.positional[0])]
        read = set(map(_attribute_read, self._program.ends(objects)))
        own = {name for base in cls.__mro__ if origin.is_user_class(base) for name in members.class_members(base)}
        if not read <= fields | own or self._walk.found.names & {"super", "__class__"}:
            raise Unknown
        given = {keyword.arg for it in uses for keyword in it.parent.keywords}
        if not given <= fields:  # Such as an alias, which may fill any field.
            raise Unknown
        required = [it.name for it in inspect.signature(cls).parameters.values() if it.default is it.empty]
        declared = (self._declared(it, fields.difference(read, given, required)) for it in parts_of(element))
        return [element.label, required, *filter(None, declared)]

    def _declared(self, part: Element, unread: set[str]) -> Description:
        """Describe a member of a class without what it says about the `unread` fields. None if that is all of it."""
        if part.at[1:] in (*unread, *_FIELD_LISTS):
            return None
        if part.at[1:] not in _FIELD_TABLES or type(part.subject) is not dict or not part.node:
            return [part.at, self.whole(part)]
        if any(map(_is_made_anew, part.subject.values())) or any(it.kind == "function" for it in part.uses):
            raise Unknown  # A validator or a factory may look at the other fields.
        kept = (name for name in part.subject if name not in unread)
        return [part.at, *([it, self._whole_part((part.node.children or {}).get(f"[{it!a}]"))] for it in kept)]


def takes_callback(program: Program, use: Site) -> bool:
    """Whether a use is as the function that `sorted`, `map`, `re.sub` or the like will call with plain arguments."""
    is_key = isinstance(use.parent, ast.keyword) and use.parent.arg == "key"
    call = use.up().up() if is_key else use.up()
    if not isinstance(call.node, ast.Call) or has_stars(call.node):
        return False
    callee, place = call.at(call.node.func), "key" if is_key else [call.node.func, *call.node.args].index(use.node)
    if isinstance(callee.node, ast.Attribute):
        owner = program.value(call.at(callee.node.value))
        if (callee.node.attr, place) == ("sort", "key") and owner is Absent:
            return all(it.value.__name__ != "sort" for it in program.functions.values())
        if type(owner) is re.Pattern:
            return callee.node.attr in ("sub", "subn") and place == 1
    value = program.value(callee)
    return any(value is it and place == its for it, its in _CALLBACKS)


def parts_of(code: Element) -> list[Element]:
    """The elements for the attributes of a function or the members of a class."""
    return sorted({it for it in code.uses if it.label == code.label and it.at}, key=lambda it: it.at)


def _is_key(value: Any) -> bool:
    return type(value) in (str, int, bool) or isinstance(value, Enum)


def _spelled(key: Any) -> str:
    return f"{type(key).__name__}.{key.name}" if isinstance(key, Enum) else ascii(key)


def _is_constant(member: Element) -> bool:
    return type(member.subject) in members.DATA | {re.Pattern}


def _is_method(member: Element) -> bool:
    return hasattr(type(member.subject), "__get__") and member.at[1:] not in _FIELD_LISTS


def _is_made_anew(field: Any) -> bool:
    """Whether a field's default comes from a function that may have effects, such as a random draw."""
    factory = getattr(field, "default_factory", None)
    return callable(factory) and factory not in (list, dict, set, tuple)


def _attribute_read(use: Site) -> str:
    """The attribute that a use reads. Raises `Unknown` for any other use."""
    parent = use.parent
    if not (isinstance(parent, ast.Attribute) and isinstance(parent.ctx, ast.Load)) or parent.attr.startswith("__"):
        raise Unknown
    return parent.attr


def _loop_target(use: Site) -> Site:
    if not isinstance(use.parent, ast.For | ast.comprehension) or use.parent.iter is not use.node:
        raise Unknown
    return use.at(use.parent.target)


def _plain_attribute(owner: Any, name: str) -> str:
    """The text of a library object's attribute, if it is a number, a string or a device that is had without a call."""
    member = member_of(owner, name)
    if type(member) is property and type(member.fget) is FunctionType:
        if any("CALL" in it.opname for it in dis.get_instructions(member.fget)):
            raise Unknown
    elif member is not Absent or name not in attributes(owner):
        raise Unknown
    try:
        value = getattr(owner, name)
    except Exception:
        raise Unknown from None
    if type(value) not in ATOMS and "torch.device" not in adapters.names_of(type(value)):
        raise Unknown
    return ascii(value) if type(value) in ATOMS else "a device"


def _fits(function: Function, call: ast.Call, first: int) -> bool:
    """Whether a call has the arguments that a function needs. Otherwise Python's error names both."""
    try:
        signature = inspect.signature(function.value, follow_wrapped=False)
        signature.bind(*[None] * (first + len(call.args)), **{str(it.arg): None for it in call.keywords})
    except TypeError:
        return False
    return not has_stars(call)
