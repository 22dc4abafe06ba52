"""Answers questions about the code that a walk has reached: which values an expression can have, and where one goes.

Each answer is safe. Where the code does not show all the values or all the uses, the answer says so.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import logging
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from dscache.code import origin, source, trees
from dscache.code.bytecode import Access
from dscache.code.scopes import Local, Scopes, arguments_of, scopes_of
from dscache.keys.hash.breakdown import attributes, cached_properties
from dscache.keys.hash.plain_data import ATOMS
from dscache.keys.hash.slots import Absent, Slot
from dscache.keys.walk import members
from dscache.keys.walk.graph import Element
from dscache.keys.walk.walker import STEP, Walk
from dscache.observe.wrappers import original

# The decorators of these libraries hand a call on as it is, and show the function's name to nobody.
_PLAIN_DECORATORS = {"backoff", "contextlib", "functools", "ratelimit", "tenacity", "torch"}
_SETS_BY_NAME = {"setattr", "delattr", "__setattr__", "__dict__", "vars", "globals", "exec"}
_MORE_ARGUMENTS = {"generator", "input_columns", "with_indices", "with_rank", "with_split"}  # Options of a step.
_LOGS = re.compile(r"debug|info|warn(ing)?|error|exception|critical")
_DEEPEST = 12


@dataclass(eq=False)
class Function:
    """One of the user's functions, with its syntax tree."""

    element: Element
    tree: trees.Definition
    scopes: Scopes

    @property
    def value(self) -> Any:
        return self.element.subject

    @cached_property
    def parent_of(self) -> dict[ast.AST, ast.AST]:
        return trees.parents(self.tree)

    @property
    def positional(self) -> list[str]:
        return [it.arg for it in (*self.tree.args.posonlyargs, *self.tree.args.args)]

    @property
    def by_keyword(self) -> list[str]:
        return [it.arg for it in (*self.tree.args.args, *self.tree.args.kwonlyargs)]

    def place_of(self, parameter: str) -> int:
        return trees.parameters(self.tree).index(parameter)

    def reads(self, local: Local) -> list[Site]:
        return [Site(self, node) for node in self.scopes.reads(local, self.parent_of)]

    def reads_of_parameter(self, name: str) -> list[Site]:
        return self.reads(Local(self.tree, name))

    def slot(self, name: str) -> Slot:
        """The place of a name that is not local."""
        cells = dict(zip(self.value.__code__.co_freevars, self.value.__closure__ or ()))
        is_builtin = name not in self.value.__globals__ and name in vars(builtins)
        return Slot(cells.get(name, vars(builtins) if is_builtin else self.value.__globals__), name)


class Site(NamedTuple):
    """A node in a function."""

    function: Function
    node: Any

    @property
    def parent(self) -> Any:
        return self.function.parent_of[self.node]

    @property
    def local(self) -> Local | None:
        return self.function.scopes.locals.get(self.node)

    @property
    def is_called(self) -> bool:
        return isinstance(self.parent, ast.Call) and self.parent.func is self.node

    @property
    def is_of_self(self) -> bool:
        """Whether this is an attribute of the function's first parameter, as `self.size` is."""
        owner = getattr(self.node, "value", None)
        return isinstance(owner, ast.Name) and [owner.id] == self.function.positional[:1]

    @property
    def is_of_new_object(self) -> bool:
        """Whether this is an attribute of the object that a constructor is making."""
        return members.is_constructor(self.function.value) and self.is_of_self

    def at(self, node: ast.AST) -> Site:
        return Site(self.function, node)

    def up(self) -> Site:
        return self.at(self.parent)

    def around(self) -> Iterator[Any]:
        """Yield the nodes that enclose this one, from the nearest out to the function."""
        node = self.node
        while node is not self.function.tree:
            yield (node := self.function.parent_of[node])


class Unknown(Exception):
    """Raised when the code does not show the answer."""


def undecorated(value: Any) -> Any:
    """The function under a library's plain decorators, such as `functools.cache`. Any other value as it is."""
    while type(value) is FunctionType or type(value).__name__ == "_lru_cache_wrapper":
        module = value.__globals__.get("__name__", "") if type(value) is FunctionType else "functools"
        is_plain = module.partition(".")[0] in _PLAIN_DECORATORS and "registry" not in vars(value)
        if not is_plain or "__wrapped__" not in vars(value):
            break
        value = value.__wrapped__
    return value


def member_of(value: Any, name: str) -> Any:
    """What a value's class has under a name, unless the value's own attribute hides that. Otherwise `Absent`.

    The value of a cached property hides nothing, as a step may clear it.
    """
    member = next((vars(base)[name] for base in type(value).__mro__ if name in vars(base)), Absent)
    is_field = type(member) is MemberDescriptorType or type(member).__name__ == "_tuplegetter"
    if member is Absent or is_field:
        return Absent
    is_hidden = name in attributes(value) and not inspect.isdatadescriptor(member)
    return Absent if is_hidden and name not in cached_properties(type(value)) else member


def is_record(value: Any) -> bool:
    """Whether a value is a namespace or an object of the user's, whose attributes are read in the ordinary way."""
    cls = type(value)
    is_ordinary = type(cls.__getattribute__) is not FunctionType and not issubclass(cls, type)
    return cls in (Namespace, SimpleNamespace) or (is_ordinary and origin.is_user_class(cls))


class Program:
    """The user's functions that a walk has reached. Raises `Unknown` if one of them cannot be read.

    Only `exact` trees have the credentials in the source. A worker does not have those trees.
    """

    def __init__(self, walk: Walk, *, exact: bool = False) -> None:
        self.walk = walk
        self.functions: dict[int, Function] = {}  # By the id of the function object.
        for element in walk.sources():
            tree = source.tree_of(element.subject.__code__) if exact else trees.definition(element.subject)
            if tree is None or (scopes := scopes_of(tree)) is None:
                raise Unknown
            self.functions[id(element.subject)] = Function(element, tree, scopes)
        self._owners: dict[Function, list[Any]] = {}
        self._callers: dict[Function, list[Site] | None] = {}

    def sites(self, kind: Any) -> list[Site]:
        """The nodes of some class, in all the functions."""
        return [site for site in self._sites if isinstance(site.node, kind)]

    @cached_property
    def _sites(self) -> list[Site]:
        return [Site(function, node) for function in self.functions.values() for node in function.parent_of]

    @cached_property
    def assigned(self) -> set[str]:
        """The globals and attributes that code assigns to, other than those that a constructor gives its object."""
        found = set()
        for site in self.sites(ast.Name | ast.Attribute):
            if not isinstance(site.node.ctx, ast.Load) and not site.local and not site.is_of_new_object:
                found.add(trees.last_name(site.node))
        return found

    def outer(self, function: Function, name: ast.Name) -> tuple[Site, Slot]:
        """Extend a name that is not local to the whole of `module.inner.name`. Returns that and its place."""
        site, slot = Site(function, name), function.slot(name.id)
        while issubclass(type(module := slot.get()), ModuleType) and isinstance(site.parent, ast.Attribute):
            if site.parent.attr not in vars(module):
                break
            site, slot = site.up(), Slot(vars(module), site.parent.attr)
        return site, slot

    # Which values an expression can have.

    def values(self, site: Site, depth: int = 0) -> list[Any]:
        """Every value that an expression can have while the step runs. Raises `Unknown`, as for a part of a row."""
        node, inner = site.node, partial(self.values, depth=depth + 1)
        if depth > _DEEPEST:
            raise Unknown
        match node:
            case ast.Constant():
                return [node.value]
            case ast.Name() if local := site.local:
                given = [it for node in site.function.scopes.bindings(local) for it in self.origins(site.at(node))]
                return [value for it in given for value in (inner(it) if type(it) is Site else [it])]
            case ast.Name() if node.id not in self.assigned and not self.walk.found.names & {"globals", "exec"}:
                return [self._content(site.function.slot(node.id))]
            case ast.Attribute() if node.attr not in self.assigned:
                return [self._attribute(owner, node.attr) for owner in inner(site.at(node.value))]
            case ast.Subscript():
                keys = inner(site.at(node.slice))
                return [self._entry(owner, key) for owner in inner(site.at(node.value)) for key in keys]
            case ast.IfExp():
                return inner(site.at(node.body)) + inner(site.at(node.orelse))
        raise Unknown

    def value(self, site: Site) -> Any:
        """The one value that an expression always has, or `Absent`."""
        try:
            first, *others = self.values(site)
        except (Unknown, ValueError):
            return Absent
        return first if all(it is first or (type(it) is MethodType and it == first) for it in others) else Absent

    def _content(self, slot: Slot) -> Any:
        if (value := slot.get()) is Absent or self.walk.seen_as(slot, value) is not value:
            raise Unknown
        return original(value)

    def _attribute(self, owner: Any, name: str) -> Any:
        if issubclass(type(owner), ModuleType):
            return self._content(Slot(vars(owner), name))
        member = member_of(owner, name)
        if type(member) is FunctionType and is_record(owner):
            return MethodType(member, owner)
        cls = owner if type(owner) is type else type(owner)
        member = inspect.getattr_static(owner, name, None) if cls is owner else member
        is_of_class = type(member) in (staticmethod, classmethod) and type(member.__func__) is FunctionType
        if is_of_class and (cls is owner or is_record(owner)):
            return member.__get__(None, cls)
        may_be_set = self.walk.found.names & _SETS_BY_NAME or (
            name in self.walk.found.strings and self.walk.found.libraries.keys() - members.TAME
        )
        if may_be_set:
            raise Unknown
        if issubclass(type(owner), type) and (slot := members.narrow(owner, Access(name))):
            return self._content(slot)
        if not is_record(owner) or hasattr(type(member), "__get__"):
            raise Unknown
        return self._content(Slot(owner, name))

    def _entry(self, owner: Any, key: Any) -> Any:
        """An entry of a dict from which code only takes single entries. Otherwise it might change the dict."""
        if type(owner) is not dict or type(key) not in ATOMS or self.walk.hasher.known(owner):
            raise Unknown
        return self._content(Slot(owner, key))

    def origins(self, binding: Site) -> list[Any]:
        """What a binding can give its variable: expressions, as sites, and live values. Raises `Unknown`."""
        parent, function = binding.parent, binding.function
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) and parent.value:
            return [binding.at(parent.value)]
        if binding.node not in arguments_of(function.tree):
            raise Unknown
        name = binding.node.arg
        if [name] == function.positional[:1]:
            if function not in self._owners:
                self._owners[function] = self._instances(function)
            if self._owners[function]:
                return self._owners[function]
        found = [self._argument(call, function, name) for call in self.callers(function)]
        return found + ([self._argument_of_step(function, name)] if self._is_step(function) else [])

    def _instances(self, method: Function) -> list[Any]:
        """The objects that a method can be called on, if the code makes no more of them."""
        walk, name = self.walk, method.value.__name__
        known = {id(it): it for it in (*walk.hasher.hashed(), *walk.receivers) if is_record(it)}
        classes = [it for it in walk.found.code_elements if it.kind == "class"]
        classes = [it for it in classes if inspect.getattr_static(it.subject, name, None) is method.value]
        may_copy = walk.found.libraries.keys() & {"copy", "pickle"} or walk.found.names & {"type", "__class__"}
        owners = [it for it in known.values() if member_of(it, name) is method.value]
        if may_copy or "super" in walk.found.named or walk.ignored or any(map(self._may_have_more, classes)):
            return []
        return [] if any(members.is_driven_by_library(type(it)) for it in owners) else owners

    def _may_have_more(self, element: Element) -> bool:
        """Whether a class may have objects that the walk has not listed."""
        cls, walk = element.subject, self.walk
        values = (it.subject for it in walk.found.elements.values() if element in it.uses and it.at != ".__bases__")
        is_handed_on = any(not is_record(it) or any(part is cls for part in attributes(it).values()) for it in values)
        makes_its_own = any(type(it) is classmethod for base in cls.__mro__[:-1] for it in vars(base).values())
        is_imported = any(it.subject is replace for it in walk.found.elements.values())  # Perhaps under another name.
        is_replaced = hasattr(cls, "__match_args__") and bool(is_imported or walk.found.names & {"replace", "_replace"})
        return is_handed_on or makes_its_own or is_replaced or cls in walk.hasher.unlisted

    def _argument(self, call: Site, function: Function, name: str) -> Any:
        node, positional = call.node, function.positional[type(self.value(call.at(call.node.func))) is MethodType :]
        if has_stars(node):
            raise Unknown
        given = dict(zip(positional, node.args)) | {it.arg: it.value for it in node.keywords}
        return call.at(given[name]) if name in given else _default(function, name)

    def _is_step(self, function: Function) -> bool:
        return undecorated(self.walk.found.step) is function.value

    def _argument_of_step(self, function: Function, name: str) -> Any:
        """What the step gives a parameter: a keyword argument, or the default if the step passes only a row."""
        found = self.walk.found
        if name in found.keywords:
            return found.keywords[name]
        options = {it.name for it in found.elements.values() if it.kind == "option"}
        if name in function.positional[:1] or options & _MORE_ARGUMENTS or self.walk.hides_keywords:
            raise Unknown
        return _default(function, name)

    # Who calls a function.

    def callers(self, function: Function) -> list[Site]:
        """Every call of a function in the reached code. Raises `Unknown` if the code also hands the function on."""
        if function not in self._callers:
            self._callers[function] = None  # For a question that leads back to itself.
            self._callers[function] = self._find_callers(function)
        if (found := self._callers[function]) is None:
            raise Unknown
        return found

    def _find_callers(self, function: Function) -> list[Site] | None:
        found, step = self.walk.found, self.walk.found.step
        holders = [it for it in found.elements.values() if function.element in it.uses]
        holders = [it for it in holders if not (it.label == STEP and self._is_step(function) and not _has_args(it))]
        slots = [it.slot for it in holders if it.slot and undecorated(_unbound(it.subject)) is function.value]
        is_bound = any(type(it.subject) is MethodType for it in holders)
        if len(slots) < len(holders) or is_bound or getattr(step, "__func__", None) is function.value:
            return None
        if classes := [it.owner for it in slots if isinstance(it.owner, type)]:
            name = function.value.__name__
            sites = [it for it in self.sites(ast.Attribute) if it.node.attr == name]
            sites = [it for it in sites if type(self.value(it.at(it.node.value))) is not dict]  # As in `TABLE.get`.
            is_known = all(_unbound(self.value(it)) is function.value for it in sites)
            has_alias = len(classes) < len(slots) or any(it.key != name for it in slots)  # As after `__call__ = run`.
            is_hidden = has_alias or members.is_dunder(name) or any(map(members.is_driven_by_library, classes))
            if is_hidden or not sites or not is_known or found.names & members.CHOOSES_NAMES - {"format"}:
                return None
        else:
            ids, places = {it.id for it in holders}, {it.identity for it in slots}
            links = (link for it in found.elements.values() for link in it.links.items() if link[1] in ids)
            named = [(site, slot) for site, slot in self._outer_sites if slot.identity in places]
            sites = [site for site, _ in named]
            is_by_name = all(name.startswith(("global ", "closure ")) for name, _ in links)
            is_spelled = "getattr" in found.names and any(it.key in found.strings for it in slots)
            if not is_by_name or is_spelled or places != {slot.identity for _, slot in named}:
                return None
        return [it.up() for it in sites] if all(it.is_called for it in sites) else None

    @cached_property
    def _outer_sites(self) -> list[tuple[Site, Slot]]:
        return [self.outer(it, name) for it in self.functions.values() for name in it.scopes.outer]

    def callee(self, call: Site) -> tuple[Function, int] | None:
        """The user's function that a call always runs, and the count of arguments that Python puts first."""
        value = self.value(call.at(call.node.func))
        if type(value) is type and all(base is object or "__new__" not in vars(base) for base in value.__mro__):
            value = MethodType(getattr(value, "__init__"), value)  # noqa: B009
        function = self.functions.get(id(value.__func__ if type(value) is MethodType else undecorated(value)))
        return (function, int(type(value) is MethodType)) if function else None

    # Where a value goes.

    def ends(self, sites: Iterable[Site]) -> list[Site]:
        """The places where the value of these expressions is used, after any variables, arguments and returns."""
        pending, found = list(dict.fromkeys(sites)), []
        known = set(pending)
        for site in pending:
            try:
                onward = [it for it in self._onward(site) if it not in known]
            except Unknown:
                found.append(site)
            else:
                pending += onward
                known.update(onward)
        return found

    def _onward(self, site: Site) -> list[Site]:
        node, parent = site.node, site.parent
        match parent:
            case ast.Assign(targets=targets) if parent.value is node:
                return [read for target in targets for read in self.reads_of_target(site.at(target))]
            case ast.AnnAssign(target=target) if parent.value is node:
                return self.reads_of_target(site.at(target))
            case ast.IfExp() if parent.test is not node:
                return [site.up()]
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                return []
            case ast.Return() if not self._is_step(site.function):
                inside = next(it for it in site.around() if isinstance(it, trees.Definition))
                if inside is site.function.tree and not suspends(site.function.value):
                    return self.callers(site.function)
            case ast.keyword(arg=str(name)) if isinstance(site.up().parent, ast.Call):
                function, _ = self._plain_callee(site.up().up())
                if name in function.by_keyword:
                    return function.reads_of_parameter(name)
            case ast.Call(args=arguments) if node in arguments and not has_stars(parent):
                function, first = self._plain_callee(site.up())
                for name in function.positional[first + arguments.index(node) :][:1]:
                    return function.reads_of_parameter(name)
        raise Unknown

    def _plain_callee(self, call: Site) -> tuple[Function, int]:
        """The callee of a call, if it has no cache that would compare the arguments."""
        value = self.value(call.at(call.node.func))
        if undecorated(value) is not value or not (found := self.callee(call)):
            raise Unknown
        return found

    def reads_of_target(self, target: Site) -> list[Site]:
        """The places that can read what is assigned to a target. A tuple of targets stands for itself."""
        if local := target.local:
            return target.function.reads(local)
        if isinstance(target.node, ast.Tuple) and not any(isinstance(it, ast.Starred) for it in target.node.elts):
            return [target]
        if isinstance(target.node, ast.Attribute) and target.is_of_self and self._is_only_named(target):
            return [it for it in self.sites(ast.Attribute) if it.node.attr == target.node.attr and _is_read(it)]
        raise Unknown

    def _is_only_named(self, attribute: Site) -> bool:
        """Whether an attribute that a constructor sets can be read only by code that names it."""
        found, function = self.walk.found, attribute.function
        classes = [it.subject for it in found.code_elements if it.kind == "class"]
        owners = [it for it in classes if any(vars(base).get("__init__") is function.value for base in it.__mro__)]
        is_plain = all(
            not members.is_driven_by_library(it) and not hasattr(it, "__match_args__") and it.__setattr__ is _SETATTR
            for it in owners
        )
        may_choose = found.names & members.CHOOSES_NAMES - {"format"} or found.libraries.keys() - members.TAME
        is_spelled = any(attribute.node.attr in text for text in found.strings)
        return bool(owners) and is_plain and not may_choose and not is_spelled


_SETATTR: Any = object.__setattr__


def _unbound(value: Any) -> Any:
    """The function of a bound, static or class method. Any other value as it is."""
    return value.__func__ if type(value) in (MethodType, staticmethod, classmethod) else value


def _has_args(step: Element) -> bool:
    return type(step.subject) is partial and bool(step.subject.args)


def _is_read(site: Site) -> bool:
    return isinstance(site.node.ctx, ast.Load) or isinstance(site.parent, ast.AugAssign)


def suspends(function: FunctionType) -> bool:
    return bool(function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def is_logging(statement: Site) -> bool:
    """Whether a statement prints, or calls a logger."""
    call = statement.node.value if isinstance(statement.node, ast.Expr) else None
    if not isinstance(call, ast.Call):
        return False
    if isinstance(call.func, ast.Name):
        is_print = not statement.at(call.func).local and statement.function.slot(call.func.id).get() is builtins.print
        return is_print and all(it.arg != "file" or "stderr" in ast.dump(it.value) for it in call.keywords)
    if not (isinstance(call.func, ast.Attribute) and isinstance(owner := call.func.value, ast.Name)):
        return False
    value = Absent if statement.at(owner).local else statement.function.slot(owner.id).get()
    return (value is logging or type(value) is logging.Logger) and bool(_LOGS.fullmatch(call.func.attr))


def has_stars(call: ast.Call) -> bool:
    return any(isinstance(it, ast.Starred) for it in call.args) or any(it.arg is None for it in call.keywords)


def _default(function: Function, name: str) -> Any:
    if name not in (defaults := members.defaults_of(function.value)):
        raise Unknown
    return defaults[name]
