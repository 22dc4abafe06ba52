"""Describes the code and values that a step leads to, and numbers its functions in the order in which they are met."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from dscache.code import origin, syntax, trees
from dscache.fs.files import digest_json
from dscache.keys.canonical import names, visibility
from dscache.keys.canonical.parts import Description, Parts, parts_of
from dscache.keys.hash.slots import Absent, Identity, Slot
from dscache.keys.walk import members
from dscache.keys.walk.graph import Element
from dscache.keys.walk.loaded import is_immutable
from dscache.keys.walk.program import Function, Program, Site, Unknown
from dscache.keys.walk.walker import IGNORED, STEP, Walk
from dscache.observe.wrappers import original

_RULES = 2  # Raise it when a rule is made stricter, so that no digest from before matches.
_FUNCTIONS = ("function", "builtin_function_or_method", "ufunc", "_ArrayFunctionDispatcher")  # Names of types.
Links = dict[str, str]


def digest_of(walk: Walk, keywords: Sequence[str]) -> str | None:
    """The canonical digest of a walk, or None if every name may count. Each call gets `keywords` from its input."""
    with suppress(Exception):  # Whatever cannot be described only costs a miss, and must not fail the step.
        program = Program(walk, exact=True)
        if not (walk.hides_keywords or visibility.sees_all_names(program)):
            return digest_json([_RULES, _Form(program, keywords).written()])
    return None


@dataclass(frozen=True)
class _Shared:
    """Stands for a variable or an object that can change, since it matters which names lead to the same one."""

    identity: Any


class _Form:
    def __init__(self, program: Program, keywords: Sequence[str]) -> None:
        self._program, self._found, self._keywords = program, program.walk.found, keywords
        self._sees_errors = visibility.sees_errors(program)
        self._parts = Parts(program, sees_errors=self._sees_errors)
        self._functions = {it.element: it for it in program.functions.values()}
        self._instead: dict[Function, syntax.Instead] = {}  # What stands for each use of a variable that is not local.
        self._numbers: dict[Element | _Shared, int] = {}
        self._met: list[Element] = []
        self._met_twice = {id(node) for it in self._found.elements.values() for node in it.reused}  # Ids of nodes.

    def written(self) -> Any:
        """The whole description as plain data. Code comes last, when it is known which of its names count."""
        written = [self._numbered([self._root(element) for element in self._roots()])]
        described, exposed = 0, set[Element]()
        while True:
            if described < len(self._met):
                written.append(self._numbered(self._described(self._met[described])))
                described += 1
            elif new := next((it for it in self._met if it in self._parts.exposed and it not in exposed), None):
                exposed.add(new)
                written.append(self._numbered([new, new.label, self._members(new) if new in self._functions else []]))
            else:
                break
        code = [self._code(self._functions[it]) for it in self._met if it in self._functions]
        return [written, code, sorted([name, it.digest] for name, it in self._found.libraries.items() if it.digest)]

    def _numbered(self, described: Description) -> Any:
        if isinstance(described, list | tuple):
            return [self._numbered(it) for it in described]
        if not isinstance(described, Element | _Shared):
            return described
        if isinstance(described, Element) and described not in self._numbers:
            self._met.append(described)
        return {"number": self._numbers.setdefault(described, len(self._numbers))}

    def _code(self, function: Function) -> Any:
        is_exposed = function.element in self._parts.exposed
        named = trees.parameters(function.tree) if is_exposed else self._parts.keywords[function]
        own = names.numbered(self._program, function, named, sees_errors=self._sees_errors)
        docs = names.shows_own_name(self._program, function, sees_errors=False)  # Of the functions that it hands on.
        return syntax.form_of_function(function.tree, docs, own | self._instead[function])

    # Where the description starts.

    def _roots(self) -> list[Element]:
        """The step, its options, and what rules have added to the key."""
        elements = list(self._found.elements.values())
        used = {it for element in elements for it in element.uses}
        return [*elements[:1], *sorted((it for it in elements[1:] if it not in used), key=lambda it: it.id)]

    def _root(self, element: Element) -> Description:
        function = self._program.functions.get(id(self._found.step))
        if element.label == STEP and element.kind != "option":
            step = element.subject if element.node else self._found.step
            with suppress(Unknown):
                keywords = [*self._keywords, *(() if function else self._found.keywords)]
                return self._parts.called(step, element.node, [], keywords)
        elif function and element.kind == "option" and element.name.endswith("_kwargs"):
            with suppress(Unknown):
                if type(element.subject) is dict and element.subject.keys() <= set(function.by_keyword):
                    return [element.id, *self._arguments(function, element, "[{!a}]", element.subject.items())]
            self._parts.keywords[function].update(function.by_keyword)
        return [element.id, self._parts.whole(element)]

    def _arguments(self, function: Function, holder: Element, label: str, given: Iterable[Any]) -> Iterator[Any]:
        """Describe the values that some parameters get, by what the function does with each."""
        children = (holder.node.children if holder.node else None) or {}
        for name, value in given:
            part, reads = children.get(label.format(name)), function.reads_of_parameter(name)
            if part is None:
                raise Unknown
            yield [function.place_of(name), self._parts.of_value(value, part, reads)]

    # What a function, a method or a class uses.

    def _described(self, element: Element) -> Description:
        if element.kind == "method":
            return self._links(element.links)
        if element not in self._functions:
            return [element.label, self._members(element)]
        function, links = self._functions[element], dict(element.links)
        variables = [self._variables(function, links), self._class_members(function)]
        targets = {target for link in element.links.values() for target in link.split(", ")}
        others = {it for it in element.uses if it.id not in targets}.difference(parts_of(element))
        name = element.label if names.shows_own_name(self._program, function, sees_errors=self._sees_errors) else ""
        return [name, variables, self._links(links), [self._other(function, it) for it in sorted(others, key=_id)]]

    def _members(self, element: Element) -> Description:
        return [[it.at, self._parts.whole(it)] for it in parts_of(element)]

    def _other(self, function: Function, element: Element) -> Description:
        """Describe what a function uses without naming it, such as its defaults."""
        if element.label != f"{function.element.label} defaults":
            return [element.id, self._parts.whole(element)]
        with suppress(Unknown):
            defaults = ((label[1:], value) for label, value in element.subject.children)
            return list(self._arguments(function, element, ".{}", defaults))
        self._parts.exposed.add(function.element)
        return self._parts.whole(element)

    def _links(self, links: Links) -> Description:
        """Describe links as the key does: by name, and with the whole of what each leads to."""
        described = []
        for name in sorted(links):
            targets = [(self._found.elements.get(it), it) for it in links[name].split(", ")]
            described.append([name, *([it.id, self._parts.whole(it)] if it else text for it, text in targets)])
        return described

    def _variables(self, function: Function, links: Links) -> list[Description]:
        """Describe the variables outside a function that it uses, in order. Removes the `links` that this covers."""
        places = {node: self._program.outer(function, node) for node in function.scopes.outer}
        described: dict[Identity, Description] = {}
        for name in dict.fromkeys(node.id for node in places):
            own = [
                it for it in links if it.replace("[", ".").partition(".")[0] in (f"global {name}", f"closure {name}")
            ]
            found = None
            if own and not any(IGNORED in links[it].split(", ") for it in own):
                with suppress(Unknown):
                    found = self._through([place for node, place in places.items() if node.id == name])
            if found is None:
                places = {node: place for node, place in places.items() if node.id != name}
                continue
            described |= found
            taken = {self._parts.by_slot[it].id for it in found if it in self._parts.by_slot}
            for link in {*own, *(it for it in links if " " not in it and links[it] in taken)}:  # Or a library's data.
                del links[link]
        order = list(dict.fromkeys(slot.identity for _, slot in places.values()))
        self._instead[function] = {site.node: ["outer", order.index(slot.identity)] for site, slot in places.values()}
        return [described[identity] for identity in order]

    def _class_members(self, function: Function) -> list[Description]:
        """Describe the methods and constants of classes that a function is known to take from objects, in order."""
        described, instead = list[Description](), self._instead[function]
        for site in (Site(function, it) for it in function.parent_of if isinstance(it, ast.Attribute)):
            if site.node not in instead and (member := self._parts.member_at(site)):
                instead[site.node] = {"attr": str(len(described))}
                described.append(self._variable(member.slot, [site]) if member.slot else member)
        return described

    def _through(self, places: list[tuple[Site, Slot]]) -> dict[Identity, Description]:
        """Describe each variable that is reached through one name, as several are through that of a module."""
        slots = {slot.identity: slot for _, slot in places}
        return {
            identity: self._variable(slot, [site for site, other in places if other.identity == identity])
            for identity, slot in slots.items()
        }

    def _variable(self, slot: Slot, sites: list[Site]) -> Description:
        value, element = self._program.walk.seen_as(slot, slot.get()), self._parts.by_slot.get(slot.identity)
        if slot.key in self._program.assigned:
            if element is None or (value is Absent and self._sees_errors):
                raise Unknown
            return [_Shared(slot.identity), self._parts.whole(element)]
        if value is Absent:
            raise Unknown
        if dotted := _library_name(original(value)):
            return ["library", dotted]
        # A digest does not tell which of two equal objects lies inside another value, so the name of such a one counts.
        name = slot.key if element and id(element.node) in self._met_twice else ""
        shared = None if is_immutable(value) else [_Shared(id(value)), name]
        if not _is_in_library(slot):
            return [shared, self._parts.of_slot(slot, sites)]
        # The library may use all of what lies in its module.
        return [shared, self._parts.whole(element)] if element else ["library", slot.owner["__name__"], slot.key]


def _id(element: Element) -> str:
    return element.id


def _is_in_library(slot: Slot) -> bool:
    module = sys.modules.get(str(slot.owner.get("__name__"))) if type(slot.owner) is dict else None
    return module is not None and vars(module) is slot.owner and not origin.is_user_module(module)


def _library_name(value: Any) -> str:
    """The name under which a library's module, function or class can be imported. Empty for any other value."""
    if issubclass(type(value), ModuleType):
        return "" if origin.is_user_module(value) else str(value.__name__)
    if not issubclass(type(value), type) and type(value).__name__ not in _FUNCTIONS:
        return ""
    home = Slot(origin.variables_of(str(getattr(value, "__module__", ""))), value.__name__)
    is_changed = members.is_users(value) or members.patches(value) or "registry" in getattr(value, "__dict__", ())
    is_there = original(home.get()) is value and _is_in_library(home)
    return f"{value.__module__}.{value.__name__}" if is_there and not is_changed else ""
