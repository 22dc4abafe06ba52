"""Follows references from the step's function through live objects, and adds an element for each thing reached."""

from __future__ import annotations

import builtins
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import WRAPPER_ASSIGNMENTS, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from dscache.code import followed, modules, origin
from dscache.code.bytecode import Access, Chain, absolute, references, user_module
from dscache.code.source import SourceCode, source_of
from dscache.keys.hash.breakdown import Breakdown
from dscache.keys.hash.objects import Streamed
from dscache.keys.hash.slots import Absent, Slot
from dscache.keys.walk import configs, members
from dscache.keys.walk.configs import Steps
from dscache.keys.walk.graph import Assumed, Element, Graph, KeyOptions
from dscache.observe import wrappers

IGNORED, STEP = "ignored", "the function"
_DEEPEST_METHOD = 4  # Objects that call each other in a ring would make paths without end.
_GLOBAL_RANDOM = re.compile(
    r"(random|numpy\.random)\.(?!default_rng|seed)[a-z]|torch\.(rand|normal$|bernoulli$|multinomial$)"
)


def qualified(module: Any, name: str) -> str:
    """The name to show for something in a module. That of a script or a notebook is left out."""
    name = name.replace("<locals>.", "")
    return name if module in (None, "__main__", "__mp_main__") else f"{module}.{name}"


@dataclass
class _Handling:
    """Which of the user's functions and classes a library may get hold of, by their ids."""

    held: set[int] = field(default_factory=set)  # Inside a library's object.
    passed: set[int] = field(default_factory=set)  # There, or inside a container.
    variables: dict[int, set[str]] = field(default_factory=dict)  # The variables that hold each.
    passed_names: set[str] = field(default_factory=set)  # Variables that code hands on, rather than calls.


class Walk(Graph):
    """Collects the elements of one key. Call `start` for each root, and then `finish`.

    Rules then read `found`, `sources()` and `receivers`, and add to the key with `add_to_key`.
    """

    def __init__(self, options: KeyOptions, assumed: Assumed, names: Iterable[str], streamed: Streamed) -> None:
        super().__init__(options, assumed, names, streamed)
        self._is_finished = False
        self._handling = _Handling()
        self._owners: list[tuple[Slot, str, Steps]] = []  # The way to each object whose method was followed.

    def sources(self) -> dict[Element, SourceCode]:
        """The source of each of the user's functions that was reached."""
        return {it: source_of(it.subject.__code__) for it in self.found.code_elements if it.kind == "function"}

    @property
    def hides_keywords(self) -> bool:
        """Whether the step may get keyword arguments that the walk has not seen."""
        return self.ignored.has_ending("_kwargs")

    def start(self, kind: str, name: str, label: str, value: Any) -> None:
        """Add a root. If the step is a method or a callable object, only what that method uses is followed."""
        if label == STEP and self.root:
            self.found.step, self.found.keywords = (
                (value.func, dict(value.keywords)) if type(value) is partial else (value, {})
            )
            if self.found.keywords and (read := self._as_read(self.found.step, value.keywords)) is not value.keywords:
                value = partial(self.found.step, *value.args, **read)
        elif name.endswith("_kwargs") and type(value) is dict:
            self.found.keywords |= value
            value = self._as_read(self.found.step, self._without_followed(value))
        is_bound = type(value) is MethodType and type(value.__func__) is FunctionType
        owner, step = (value.__self__, Access(value.__name__)) if is_bound else (value, Access("__call__"))
        method = self._method(owner, step) if label == STEP and self.root else None  # A fingerprint takes it whole.
        if method and (not is_bound or method[0].get() is value.__func__):
            self._variable(Slot({STEP: owner}, STEP), name, (step,), {})
        else:
            self._add_value(kind, name, label, "", value)

    def _without_followed(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """In a library's step, add what is used of each object or method among the keywords. Returns the others."""
        function = getattr(self.found.step, "__func__", self.found.step)
        if not followed.is_library_step():
            return keywords
        others: dict[str, Any] = {}
        for name, value in keywords.items():
            paths = [()] if type(value) is MethodType else configs.taken_from(function, name, value)
            for path in paths:
                self._variable(Slot(keywords, name), name, path, {})
            others |= {} if paths else {name: value}
        return others

    def _as_read(self, function: Any, keywords: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments with each config cut down to what the function reads.

        The same dict if there is none.
        """
        read = {
            name: found
            for name, value in keywords.items()
            if not self.hasher.is_custom(value) and (found := configs.as_read(function, name, value, self.seen_as))
        }
        return keywords | read if read else keywords

    @property
    def receivers(self) -> list[Any]:
        """The objects that were not hashed whole, because only their methods were followed."""
        return [members.value_at(slot, path) for slot, _, path in self._owners]

    def add_to_key(self, kind: str, name: str, label: str, value: Any) -> Element:
        """Add a value that counts though no code names it, with everything that it reaches."""
        self._is_finished, self._current = False, Element("", "", "", ())
        element = self._add_value(kind, name, label, "", value, lenient=True)
        self.finish()
        return element

    def finish(self) -> None:
        """Follow all that is waiting, and add the class members and docstrings that the reached code may use.

        Those may reach more code, so this repeats until nothing is new.
        """
        while self._pending:
            self._drain()
            mentioned = (
                self.found.names | members.PROTOCOLS | {text for text in self.found.strings if text.isidentifier()}
            )
            for element in self.found.code_elements:
                self._current = element
                if element.kind == "class":
                    self._members(element, mentioned)
                self._introspected(element)
            while (
                self._owners and "__self__" in self.found.names
            ):  # A method that was handed on leads back to its object.
                self._variable(*self._owners.pop(), {})
        self._is_finished = True

    def _user_code(self, value: Any, held: bool) -> str:
        if isinstance(value, ModuleType):
            kind, name, base = "value", value.__name__, "module"
        else:
            is_renamed = type(value) is FunctionType and value.__name__ != value.__code__.co_name
            base = value.__code__.co_name if is_renamed else value.__qualname__
            kind, name = "class" if isinstance(value, type) else "function", qualified(_module_of(value), base)
        if self.ignored.matches(name, _module_of(value) or ""):
            return IGNORED
        is_step = self._current.label == STEP and self._current.subject is value  # Renaming it changes nothing.
        label = self._label(id(value), kind if is_step else f"{kind} {base}", value)
        if not self._is_finished:
            self._note_use(value, held)
            self._add(kind, name, label, "", lambda element: self._follow(element, value))
        return label

    def _note_use(self, value: Any, held: bool) -> None:
        self._handling.held.update(map(id, getattr(value, "__mro__", [value])) if held else ())
        if self._current.subject is value and self._current.slot:
            self._handling.variables.setdefault(id(value), set()).add(self._current.slot.key)
        elif held or type(self._current.subject) in members.DATA:
            self._handling.passed.add(id(value))

    def _follow(self, element: Element, value: Any) -> None:
        element.subject = value
        if followed.has_module(_module_of(value)):
            self._library(_module_of(value) or "")
        else:
            self.found.modules.add(_module_of(value) or "")
        if isinstance(value, ModuleType):
            self._whole(vars(value))
            return
        self.found.code_elements.append(element)
        if isinstance(value, type):
            metaclass = {type(value)} - set(map(type, value.__bases__))  # An inherited one counts with its base.
            self._part_of(element, ".__bases__", (*value.__bases__, *metaclass))
            if registered := members.registered(value):
                self._part_of(element, ".register", set(registered))
        else:
            self._function(element, value)

    def _part_of(self, element: Element, at: str, source: Any, lenient: bool = False) -> None:
        """Add an attribute of a function or class, unless it is there already or ignored."""
        if element.label + at not in self.found.elements and not self.ignored.matches(element.name + at):
            self._add_value(element.kind, element.name, element.label, at, source, lenient)

    def _function(self, element: Element, function: FunctionType) -> None:
        source, found = source_of(function.__code__), references(function.__code__)
        element.digest = source.digest
        self.found.names |= found.names
        self.found.named.update(() if members.is_constructor(function) else found.names)
        self.found.stored |= found.stored
        self.found.strings |= found.strings
        self._handling.passed_names |= found.names if source.passed is None else source.passed
        if defaults := [
            (f".{name}", it) for name, it in self._as_read(function, members.defaults_of(function)).items()
        ]:
            self._add_value("function", element.name, element.label + " defaults", "", Breakdown("defaults", defaults))
        for name in sorted(vars(function).keys() - {*WRAPPER_ASSIGNMENTS}):
            self._part_of(element, f".{name}", Slot(function, name))
        for name in sorted(found.imports):
            self._import(absolute(name, function.__globals__), function.__globals__)
        for chain in found.chains:
            if chain.root not in source.annotating and (link := self._chain(chain, function)):
                element.links[f"{chain.scope} {chain}"] = link
        if self.root and any(self.root in text for text in found.strings):
            element.links["spells out"] = "the project's place"  # A copy of the project reads the original's files.

    def _import(self, name: str, namespace: dict[str, Any]) -> None:
        top = name.partition(".")[0]
        if top and user_module(top, namespace) is None:
            self._library(name if origin.library_of(name).count(".") == name.count(".") else top, is_loaded=False)
        user_module(name, namespace)

    def _chain(self, chain: Chain, function: FunctionType) -> str:
        """Follow one name that a function uses, with what it takes from it. Returns the id to link to, or ""."""
        namespace = function.__globals__
        if chain.scope == "closure":
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(chain.root)]
            return self._taken_by(function, chain.root, Slot(cell, chain.root), chain.root, (), chain.steps)
        if chain.scope == "import":
            name = absolute(chain.root, namespace)
            if module := user_module(name, namespace):
                return self._in_module(module, chain.steps, namespace)
            self._library_use(name, chain.steps, namespace, is_loaded=False)
            return ""
        if chain.root in namespace or chain.root not in vars(builtins):
            name = qualified(namespace.get("__name__"), chain.root)
            return self._taken_by(function, chain.root, Slot(namespace, chain.root), name, (), chain.steps)
        if chain.root in members.TAKES_GLOBALS:
            self._whole(namespace)
        is_added = members.is_added_builtin(chain.root)
        return self._variable(Slot(vars(builtins), chain.root), chain.root, (), namespace) if is_added else ""

    def _taken_by(self, function: Any, root: str, slot: Slot, name: str, path: Steps, steps: Steps) -> str:
        """Follow what a function takes from its variable `root`, whose value lies at `path` below `slot`.

        Of a config, only the settings that are read count.
        """
        whole, namespace = path + steps, function.__globals__
        config = members.value_at(slot, whole)
        uses = (
            configs.uses_beyond(function, root, steps)
            if configs.may_be_config(config, f"{slot.key}{''.join(map(str, whole))}")
            else []
        )
        is_seen = id(config) not in self.filled_owners and not self.hasher.is_custom(config)
        if not (uses and is_seen and configs.can_narrow(config, uses, by_methods=True)) or self._is_ignored(
            name, whole
        ):
            return self._variable(slot, name, whole, namespace)
        links = []
        for use in uses:
            if use.is_test or (type(config) is dict and use.key not in config):
                at = "".join(map(str, whole)) + f" has {use.key!r}"
                label = self._label(slot.identity, slot.key, slot.owner)
                links.append(self._add_value("value", name, label, at, configs.has_key(config, use.key)).id)
            else:
                links.append(self._variable(slot, name, whole + use.steps, namespace))
        return ", ".join(links)

    def _is_ignored(self, name: str, steps: Steps) -> bool:
        return any(self.ignored.matches(name + "".join(map(str, steps[:end]))) for end in range(len(steps) + 1))

    def _variable(
        self, slot: Slot, name: str, steps: tuple[Access, ...], namespace: dict[str, Any], lenient: bool = False
    ) -> str:
        """Add the smallest part of a variable that `steps` are known to take, and return its element's id."""
        if self.ignored.matches(name):
            return IGNORED
        value, at, inner = self.seen_as(slot, slot.get()), "", slot
        for index, step in enumerate((*steps, None)):
            if step is None and followed.is_library_step() and (bound := self._bound_method(value)):
                return self._variable(Slot({name + at: value.__self__}, name + at), name + at, (bound,), namespace)
            if issubclass(type(value), ModuleType):
                if origin.is_user_module(value):
                    return self._in_module(value, steps[index:], namespace, lenient)
                self._library_use(value.__name__, steps[index:], namespace, is_loaded=True)
            if type(value) is dict and step == Access("get"):
                continue
            if step is None or self.hasher.is_custom(value):
                break
            if configs.is_omega(value) and (setting := configs.omega_setting(value, steps[index:])):
                label = self._label(slot.identity, slot.key, slot.owner)
                return self._add_value("value", name, label, at + setting[0], setting[1], lenient).id
            if index < _DEEPEST_METHOD and (method := self._method(value, step)):
                label = self._label(slot.identity, slot.key, slot.owner)
                follow = partial(self._call, slot, name, steps[:index], *method)
                return self._add("method", name, label, f"{at}{step}()", follow).id
            if not (narrower := members.narrow(value, step)):
                break
            if self.ignored and self.skips(value, str(step), lambda: f"{name}{at}{step}"):  # noqa: B023
                return IGNORED
            found = self.seen_as(narrower, narrower.get())
            if found is Absent:  # It counts as not loaded yet, so its owner is hashed.
                break
            inner, at, value = narrower, f"{at}{step}", found
        label = self._label(slot.identity, slot.key, slot.owner)
        return self._add_value("value", name, label, at, inner, lenient).id

    def _method(self, value: Any, step: Access) -> tuple[Slot, list[tuple[Access, ...]]] | None:
        cls = type(value)
        found = None if self.hasher.is_custom(value) else members.method(value, step)
        return None if found and self.ignored.matches(qualified(cls.__module__, cls.__qualname__)) else found

    def _bound_method(self, value: Any) -> Access | None:
        """The name by which a bound method's object gives it, if that method only reads attributes."""
        if type(value) is not MethodType or type(value.__func__) is not FunctionType:
            return None
        found = self._method(value.__self__, step := Access(value.__name__))
        return step if found and found[0].get() is value.__func__ else None

    def _call(
        self,
        slot: Slot,
        name: str,
        path: tuple[Access, ...],
        member: Slot,
        uses: list[tuple[Access, ...]],
        element: Element,
    ) -> None:
        """Fill in the element for a method that only reads attributes: its code and those attributes count, no more."""
        place = qualified(member.owner.__module__, f"{member.owner.__qualname__}.{member.key}")
        self._owners.append((slot, name, path))
        element.links["code"] = self._variable(member, place, (), {})
        function = getattr(member.get(), "fget", member.get())
        for steps in uses:
            own = function.__code__.co_varnames[0]
            element.links["".join(map(str, steps))] = self._taken_by(function, own, slot, name, path, steps)

    def _in_module(
        self, module: ModuleType, steps: tuple[Access, ...], namespace: dict[str, Any], lenient: bool = False
    ) -> str:
        """Follow what `steps` take from one of the user's modules."""
        if self.ignored.matches(module.__name__):
            return IGNORED
        self.found.modules.add(module.__name__)
        inside, key = vars(module), steps[0].key if steps and not steps[0].is_item else "__dict__"
        if key == "__dict__" or (key not in inside and "__getattr__" in inside):
            if "__getattr__" in inside:
                self._variable(Slot(inside, "__getattr__"), qualified(module.__name__, "__getattr__"), (), inside)
            if key == "__dict__":
                return self._user_code(module, False)
            return ""
        return self._variable(Slot(inside, key), qualified(module.__name__, key), steps[1:], namespace, lenient)

    def _whole(self, namespace: dict[str, Any]) -> None:
        """Add every variable of a module, for code that may look up any of them."""
        module = namespace.get("__name__")
        for slot in (Slot(namespace, name) for name in members.module_members(namespace)):
            if self.seen_as(slot, slot.get()) is not Absent:
                link = self._variable(slot, qualified(module, slot.key), (), namespace, lenient=True)
                self._current.links[f"any {slot.key}"] = link

    def _library_use(self, name: str, steps: tuple[Access, ...], namespace: dict[str, Any], is_loaded: bool) -> None:
        """Add what code takes from a library's module, if that is plain data or code that the user has put there."""
        dotted = name + "".join(map(str, steps))
        if _GLOBAL_RANDOM.match(dotted):
            self.found.noted["random"].append(dotted)
        if dotted.startswith("sys.modules"):
            for inside in [namespace] if "__name__" in self.found.names else modules.user_namespaces():
                self._whole(inside)
            return
        value: Any = sys.modules.get(name)
        for index, step in enumerate(steps):
            if not isinstance(value, ModuleType) or members.is_dunder(step.key):
                return
            slot = Slot(vars(value), step.key)
            self.found.library_modules.update([value.__name__] if is_loaded else [])
            value = wrappers.original(slot.get())
            is_setting = is_loaded and type(value) in members.DATA and not dotted.startswith("sys.path")
            if is_setting or members.is_users(value) or members.patches(value):
                place = name + "".join(map(str, steps[: index + 1]))
                self._current.links[place] = self._variable(slot, place, (), namespace, lenient=True)

    def _members(self, element: Element, mentioned: set[str]) -> None:
        """Add the members of a class that the reached code may use."""
        cls = element.subject
        may_be_any = (
            self.found.names & members.CHOOSES_NAMES
            or self.found.libraries.keys() - members.TAME
            or id(cls) in self._handling.held
        )
        is_whole = may_be_any or members.is_driven_by_library(cls)
        mentioned = mentioned | set(getattr(cls, "__match_args__", ()))
        for name in members.class_members(cls):
            if is_whole or name in mentioned or members.is_dunder(name):
                is_real = members.stand_in(cls, name) is vars(cls)[name]
                source = Slot(cls, name) if is_real else members.stand_in(cls, name)
                self._part_of(element, f".{name}", source, lenient=name not in mentioned)
        for name in filter(
            members.is_dunder, sorted(self.found.names & vars(cls).keys() - _NAMES - members.READS_DOCS)
        ):
            if type(vars(cls)[name]) in members.DATA:
                self._part_of(element, f".{name}", Slot(cls, name), lenient=True)
        if "__subclasses__" in self.found.names:
            self._part_of(element, ".__subclasses__", type.__subclasses__(cls))

    def _introspected(self, element: Element) -> None:
        """Add the name, docstring and annotations of a function or class, if the reached code may read them."""
        value = element.subject
        for name in sorted(self.found.names & _NAMES):
            self._part_of(element, f".{name}", getattr(value, name, None))
        if "__globals__" in self.found.names and element.kind == "function":
            self._whole(value.__globals__)
        is_passed = (
            id(value) in self._handling.passed
            or self._handling.variables.get(id(value), set()) & self._handling.passed_names
        )
        readers = [
            name for name in self.found.libraries if name not in members.IGNORES_DOCS and not origin.is_standard(name)
        ]
        if self.found.names & members.READS_DOCS or (is_passed and readers):
            source = source_of(value.__code__) if element.kind == "function" else None
            text = source and (
                source.written if self.found.names & {"getsource", "getsourcelines"} else source.documented
            )
            self._part_of(element, ".__doc__", (*members.docs_of(value), text), lenient=True)


_NAMES = {"__name__", "__qualname__", "__module__"}


def _module_of(value: Any) -> str | None:
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__globals__.get("__name__") if type(value) is FunctionType else value.__module__
