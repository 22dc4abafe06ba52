"""Holds the elements that a walk has reached, each with a digest and links to others, and makes the key of them."""

from __future__ import annotations

import copy
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import followed, origin
from dscache.display.secrets import redact
from dscache.errors import UnhashableError
from dscache.format1 import NAMES_IN_KEYS
from dscache.fs.files import digest_json
from dscache.keys.hash.breakdown import Breakdown, Kind
from dscache.keys.hash.custom import REGISTERED, HashFuncs
from dscache.keys.hash.hasher import Hasher, Node, Opaque
from dscache.keys.hash.objects import Streamed
from dscache.keys.hash.slots import Absent, Assignments, Identity, Slot
from dscache.keys.walk import members
from dscache.keys.walk.ignoring import Ignored
from dscache.keys.walk.loaded import IN_SLOTS, Loaded
from dscache.observe.wrappers import original

NOT_FROM_INDEX = "not from an index"  # Part of stored keys.
# Objects that rules ask for: functools caches, cached properties, global random generators, files that are open for
# writing, and layers in training mode.
_NOTED = ("cache", "property", "random", "sink", "training")


@dataclass(eq=False)
class Element:
    """One function, class, value or library in a key.

    `name` is for people. `label` is for the key, so it is unique and names no module.
    """

    kind: str
    name: str
    label: str
    route: tuple[str, ...]
    at: str = ""  # The attribute or entry, where only that is reached.
    digest: str = ""
    links: dict[str, str] = field(default_factory=dict)
    uses: list[Element] = field(default_factory=list)
    subject: Any = None  # The function, class or value.
    slot: Slot | None = None
    node: Node | None = None
    reused: Sequence[Node] = ()  # Its parts that had been hashed before, and whose code may not be in `uses`.
    seconds: float = 0.0
    held: str = ""  # For a cached getter, a digest of the objects that it holds and that count.

    @property
    def id(self) -> str:
        return self.label + self.at


@dataclass(frozen=True)
class KeyOptions:
    """How to hash: the user's `ignore=` and `hash_funcs=`, the project's folder, and the name of the step."""

    ignore: Sequence[str] = ()
    hash_funcs: HashFuncs | None = None
    root: str | None = None
    step_name: str = ""
    counts_limiters: bool = False  # As in format 1, to find the rows that were stored under such a key.


@dataclass(frozen=True)
class Assumed:
    """What earlier walks of the same step have learned, and this walk takes as given."""

    named: frozenset[str] = frozenset()  # Attributes that code names, though it is reached after their object.
    outdated: frozenset[Identity] = frozenset()  # Slots whose loaded value no longer counts as empty.
    set_up: Assignments = field(default_factory=dict)  # Attributes that the function sets before each use.
    has_limiters: bool = False  # Whether some of those only stand for rate limiters, which do not count.


@dataclass
class Found:
    """What a walk has reached. Rules read this, and add to it only through the methods of `Walk`."""

    elements: dict[str, Element] = field(default_factory=dict)  # By id.
    code_elements: list[Element] = field(default_factory=list)  # Those that are the user's functions and classes.
    libraries: dict[str, Element] = field(default_factory=dict)  # By name.
    modules: set[str] = field(default_factory=set)  # The user's modules.
    library_modules: set[str] = field(default_factory=set)  # Modules of libraries from which code takes a name.
    step: Any = None  # The step's function.
    keywords: dict[str, Any] = field(default_factory=dict)  # What it is given beside the row.
    names: set[str] = field(default_factory=set)  # Every global and attribute name in the reached code.
    held_names: set[str] = field(default_factory=set)  # Those among them of built-ins and methods that values hold.
    named: set[str] = field(default_factory=set)  # The same without constructors, which only hand settings on.
    unmentioned: set[str] = field(default_factory=set)  # Attributes that were left out, as no code had named them yet.
    stored: set[str] = field(default_factory=set)  # The names that the code assigns to.
    strings: set[str] = field(default_factory=set)  # Its string constants.
    loaded: dict[Identity, Loaded[Slot]] = field(default_factory=dict)  # Values that a step has loaded.
    noted: dict[str, list[Any]] = field(default_factory=lambda: {what: [] for what in _NOTED})


class Graph:
    """Collects elements, and tells the hasher how to count code, ignored names and loaded values."""

    def __init__(self, options: KeyOptions, assumed: Assumed, names: Iterable[str], streamed: Streamed) -> None:
        """`names` count as mentioned by the code. `streamed` is shared by the walks of one step."""
        self._options, self.assumed, self.streamed = options, assumed, streamed
        self.found = Found(names=set(names), named=set(assumed.named))
        self.ignored, self.root = Ignored(options.ignore), options.root
        self.hash_funcs: HashFuncs = {**REGISTERED, **(options.hash_funcs or {})}
        self.filled_owners = {owner for owner, _ in list(IN_SLOTS)}
        self.hasher = Hasher(self)
        self._current = Element("", "", "", ())
        self._pending: deque[tuple[Element, Callable[[], None]]] = deque()
        self._labels: dict[Any, tuple[str, Any]] = {}
        self._taken: Counter[str] = Counter()
        self._versioned: set[tuple[str, bool]] = set()
        self._library_classes: dict[type, str | Breakdown] = {}

    def _label(self, identity: Any, base: str, keep: Any) -> str:
        """The label for an object: `base`, with a number if that is taken.

        `keep` is held so that its id stays in use.
        """
        if identity not in self._labels:
            self._taken[base] += 1
            count = self._taken[base]
            self._labels[identity] = (base if count == 1 else f"{base}#{count}"), keep
        return self._labels[identity][0]

    def _add(self, kind: str, name: str, label: str, at: str, fill_in: Callable[[Element], None]) -> Element:
        """Get or create the element with a label, and link the current element to it.

        `fill_in` completes a new one later, so that a long chain of calls does not recurse.
        """
        if (element := self.found.elements.get(label + at)) is None:
            new = element = self.found.elements[label + at] = Element(kind, name, label, self._route_to(name), at)
            self._pending.append((new, lambda: fill_in(new)))
        self._current.uses.append(element)
        return element

    def _route_to(self, name: str) -> tuple[str, ...]:
        """The names on the way from the step to a new element, without variables that only repeat a function's name."""
        route, last = self._current.route, self._current.name
        is_alias = self._current.kind == "value" and last.rpartition(".")[2] == name.rpartition(".")[2]
        route = (*(route[:-1] if is_alias or last == name else route), name)
        return route[:1] + route[1:][-12:]

    def _add_value(self, kind: str, name: str, label: str, at: str, source: Any, lenient: bool = False) -> Element:
        """Add the element for a value. `source` is the value, or the slot that holds it."""

        def fill_in(element: Element) -> None:
            element.slot = source if type(source) is Slot else None
            element.subject = self.seen_as(element.slot, element.slot.get()) if element.slot else source
            try:
                element.node = self.hasher.node(name + at, element.subject, lenient)
            except Opaque as opaque:
                raise _unhashable(element, *opaque.args) from None
            element.digest, element.reused = element.node.digest.hex(), list(self.hasher.reused.values())

        return self._add(kind, name, label, at, fill_in)

    def _drain(self) -> None:
        """Complete the waiting elements, and those that they lead to."""
        while self._pending:
            self._current, fill_in = self._pending.popleft()
            start = time.perf_counter()
            fill_in()
            self._current.seconds += time.perf_counter() - start

    def detached(self) -> Graph:
        """A copy that hashes values as this graph does, for hashing them again without changing this one."""
        twin, found = copy.copy(self), self.found
        twin.found = Found(names=set(found.names), named=found.named)
        twin.ignored, twin.streamed = copy.deepcopy(self.ignored), {}
        twin._labels, twin._taken, twin._versioned = dict(self._labels), self._taken.copy(), set(self._versioned)
        twin._library_classes = dict(self._library_classes)
        twin.filled_owners = {owner for owner, _ in list(IN_SLOTS)}
        twin.hasher = Hasher(twin)
        return twin

    def node_of(self, value: Any) -> Node:
        """Hash a value that is not in the key, to see later in this process whether it has changed."""
        options, assumed = replace(self._options, step_name=""), Assumed(set_up=self.assumed.set_up)
        graph = Graph(options, assumed, self.found.names, {})
        graph.found.named = self.found.named
        return graph.hasher.node("", value, lenient=True)

    def release(self) -> None:
        """Free the copies that were made for hashing."""
        self.hasher.release()
        self.streamed.clear()

    def has_hashed(self, value: Any) -> bool:
        """Whether an object is in the key already."""
        is_known_class = isinstance(value, type) and value in self._library_classes
        return is_known_class or id(value) in self._labels or self.hasher.known(value) is not None

    def key(self) -> str:
        """The digest of all elements and their links."""
        elements = [
            *self.found.elements.values(),
            *(element for element in self.found.libraries.values() if element.digest),
        ]
        kept = (element for element in elements if element.subject is not Absent)
        return digest_json(sorted([element.id, element.digest, sorted(element.links.items())] for element in kept))

    def _library(self, module_name: str, is_loaded: bool = True) -> None:
        """Add a library by its version. One that the function imports itself counts the same before and after that."""
        name = origin.library_of(module_name)
        element = self.found.libraries.setdefault(
            name, Element("library", name, f"library {name}", (*self._current.route, name))
        )
        if name == "dscache" or self.ignored.matches(name):
            return
        facts = element.subject = element.subject or {_settings_in_version(name)}
        if not origin.is_standard(name) and (name, is_loaded) not in self._versioned:
            self._versioned.add((name, is_loaded))
            facts |= {origin.installed_version(name), origin.loaded_version(name) if is_loaded else ""}
            if (distribution := origin.distribution_of(name)) and distribution.source in ("folder", "url"):
                facts.add(NOT_FROM_INDEX)  # Its files are checked as a read, which older rows do not have.
        element.digest = ", ".join(sorted(filter(None, facts)))

    @property
    def names(self) -> set[str]:
        return self.found.names

    @property
    def set_up(self) -> Assignments:
        return self.assumed.set_up

    @property
    def is_ignoring(self) -> bool:
        return bool(self.ignored)

    def mentions(self, name: str) -> bool:
        """Whether the reached code names an attribute. If not, the question is remembered for the next walk."""
        if name not in self.found.named:
            self.found.unmentioned.add(name)
        return name in self.found.named

    def skips(self, owner: Any, label: str, path: Callable[[], str]) -> bool:
        """Whether `ignore=` leaves out this child of `owner`."""
        return bool(self.ignored) and self.ignored.matches_child(owner, label, path, self._options.step_name)

    def seen_as(self, slot: Slot, value: Any) -> Any:
        """What a slot's value counts as in the key.

        That is the value which the function will set up there, or else the empty value from before a step loaded it. A
        loaded value that is outdated counts by its content.
        """
        if id(slot.owner) in self.assumed.set_up and slot.key in (assigned := self.assumed.set_up[id(slot.owner)][1]):
            return assigned[slot.key]
        loaded = IN_SLOTS.get(slot.identity)
        if loaded is None or loaded.value is not value:
            return value
        self.found.loaded[slot.identity] = loaded
        if slot.identity not in self.assumed.outdated:
            return loaded.empty
        history = digest_json([sorted(loaded.settings.items()), [read[:3] for read in loaded.reads]])
        return Breakdown(f"loaded under {history}", [("", value)], lenient=True)

    def note(self, what: str, value: Any) -> None:
        """Record a library's class, a name, or one of the objects in `_NOTED` that hashing has come across."""
        if what == "library":
            self._library(origin.module_of(value))
        elif what == "name":
            self.found.names.add(value)
            self.found.held_names.add(value)
        else:
            self.found.noted[what].append(value)

    def code(self, value: Any, held: bool) -> str | Breakdown:
        """What a function, class or module counts as inside a value. `held` says that a library's object holds it."""
        if isinstance(value, ModuleType):
            is_users = origin.is_user_module(value)
        else:
            is_users = origin.is_user_class(value) if isinstance(value, type) else _is_users_function(value)
        if is_users:
            return self._user_code(value, held)
        if value.__name__ in members.CHOOSES_NAMES | members.READS_DOCS:  # It may go by another name in the code.
            self.found.names.add(value.__name__)
        if isinstance(value, type):
            if value not in self._library_classes:
                self._library_classes[value] = self._library_class(value)
            return self._library_classes[value]
        if isinstance(value, FunctionType):
            return self._library_function(value)
        self._library(value.__name__)
        return str(value.__name__)

    def _user_code(self, value: Any, held: bool) -> str:
        """Count the user's code by its identity, which shows a change within a process. `Walk` follows it instead."""
        return f"code {id(value)}"

    def _library_class(self, cls: type) -> str | Breakdown:
        module = origin.module_of(cls)
        self._library(module)
        home = module.partition(".")[0] if origin.is_standard(module) else NAMES_IN_KEYS.get(module, module)
        name = f"{home}.{cls.__qualname__}"
        inside = {name: function for _, name, function in members.patches(cls)}
        if "<locals>" in name:  # A factory made it, perhaps from the user's arguments.
            inside |= {name: it for name, it in vars(cls).items() if name[0] != "_" and type(it) in members.DATA}
        return Breakdown(name, [(f".{name}", inside[name]) for name in sorted(inside)], lenient=True)

    def _library_function(self, function: FunctionType) -> str | Breakdown:
        module = str(function.__globals__.get("__name__"))
        self._library(module)
        if module == "functools" and "registry" in vars(function):
            return Breakdown("singledispatch", [("", dict(vars(function)["registry"]))])
        if is_importable(function):
            self._library(function.__module__)
            return f"{NAMES_IN_KEYS.get(function.__module__, function.__module__)}.{function.__qualname__}"
        inside = [Slot(cell, "").get() for cell in function.__closure__ or ()]
        own = vars(function)
        if own.get("statistics") and not self.mentions("statistics"):  # Those of a retrying decorator.
            own = own | {"statistics": {}}
        children = [("", part) for part in (*inside, function.__defaults__, function.__kwdefaults__, own)]
        return Breakdown(f"{module}.{function.__code__.co_name}", children, Kind.LIBRARY, lenient=True)


def _settings_in_version(library: str) -> str:
    """The two settings that count as part of a library's version, if changed: decimal's context and torch's dtype."""
    module = sys.modules.get(library)
    if library == "decimal" and module:
        found = f"precision {module.getcontext().prec} {module.getcontext().rounding}"
    else:
        found = str(module.get_default_dtype()) if library == "torch" and module else ""
    return "" if found in ("precision 28 ROUND_HALF_EVEN", "torch.float32") else found


def _is_users_function(function: Any) -> bool:
    return type(function) is FunctionType and followed.has_function(function)


def is_importable(value: Any) -> bool:
    """Whether a function or class can be imported from a library under its own name."""
    found = sys.modules.get(getattr(value, "__module__", None) or "")
    if found is None or origin.is_user_module(found):
        return False
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return original(getattr(found, "__func__", found)) is original(value)


def _unhashable(element: Element, path: str, value: Any, reason: Exception) -> UnhashableError:
    cls = type(value)
    kind = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    path = path if len(path) < 200 else f"{path[:100]}...{path[-60:]}"
    return UnhashableError(
        redact(
            f"Cannot hash {' -> '.join([*element.route[:-1], path])}, a {kind} ({reason}).\n"
            f"If it does not affect the result, pass ignore=[{path!r}] (--ignore {path}), and use depends_on= for what"
            f" it stands for. Or say how to key it, with hash_funcs={{{cls.__name__}: ...}} or register_hasher."
            " Or name the function's version yourself with new_fingerprint=."
        )
    )
