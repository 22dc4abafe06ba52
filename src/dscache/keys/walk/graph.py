"""The graph that a key is made of: named elements, each with a digest and links to others."""

from __future__ import annotations

import copy
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import origin
from dscache.code.secrets import redact
from dscache.errors import UnhashableError
from dscache.format1 import NAMES_IN_KEYS
from dscache.fs.files import digest_json
from dscache.keys import revisions
from dscache.keys.hash.breakdown import Breakdown, Kind
from dscache.keys.hash.custom import REGISTERED, HashFuncs
from dscache.keys.hash.hasher import Hasher, Node, Opaque
from dscache.keys.hash.slots import FILLS, Absent, Assignments, Fill, Slot
from dscache.keys.implicit import process_settings
from dscache.keys.walk import members
from dscache.keys.walk.ignoring import Ignored
from dscache.observe.wrappers import original

_NOTED = ("cache", "property", "random", "sink", "training")


@dataclass(eq=False)
class Element:
    """Code or a value. `name` is for people; `label` is for the key, so it is unique and names no module."""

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
    seconds: float = 0.0
    revision: str = ""  # A newer rule that decided its digest or links.
    held: str = ""  # For a cached getter, a digest of the objects that it holds and that count.

    @property
    def id(self) -> str:
        return self.label + self.at


class Graph:
    """Collects elements, and tells the hasher what to do with code, ignored names and filled slots."""

    def __init__(self, ignore: Any = (), hash_funcs: HashFuncs | None = None, root: str | None = None) -> None:
        self.ignored, self.root = Ignored(ignore), root
        self.hash_funcs: HashFuncs = {**REGISTERED, **(hash_funcs or {})}
        self.filled_owners = {owner for owner, _ in list(FILLS)}
        self.elements: dict[str, Element] = {}
        self.libraries: dict[str, Element] = {}
        self.names: set[str] = set()  # Every name that the reached code mentions.
        self.named: set[str] = set()  # The same without constructors, which only hand settings on.
        self.fills: dict[tuple[int, Any], Fill] = {}
        self.refused: set[tuple[int, Any]] = set()
        self.noted: dict[str, list[Any]] = {what: [] for what in _NOTED}
        self.settled: Assignments = {}
        self.streamed: dict[int, tuple[Any, Breakdown]] = {}  # Large data, so that a second walk need not read it.
        self.unmentioned: set[str] = set()  # Attributes that were left out because no code had named them yet.
        self.hasher = Hasher(self)
        self.current = Element("", "", "", ())
        self.step_name = ""
        self.pending: deque[tuple[Element, Callable[[], None]]] = deque()
        self._labels: dict[Any, tuple[str, Any]] = {}
        self._versioned: set[tuple[str, bool]] = set()
        self._taken: Counter[str] = Counter()
        self._library_classes: dict[type, str | Breakdown] = {}

    def label(self, identity: Any, base: str, keep: Any) -> str:
        if identity not in self._labels:
            self._taken[base] += 1
            count = self._taken[base]
            self._labels[identity] = (base if count == 1 else f"{base}#{count}"), keep
        return self._labels[identity][0]

    def add(self, kind: str, name: str, label: str, at: str, fill_in: Callable[[Element], None]) -> Element:
        """The element with this label. A new one is filled in later, so that a long chain of calls does not recurse."""
        if (element := self.elements.get(label + at)) is None:
            new = element = self.elements[label + at] = Element(kind, name, label, self._route_to(name), at)
            self.pending.append((new, lambda: fill_in(new)))
        self.current.uses.append(element)
        return element

    def _route_to(self, name: str) -> tuple[str, ...]:
        """A variable that only names a function is no step on the way to it."""
        route, last = self.current.route, self.current.name
        is_alias = self.current.kind == "value" and last.rpartition(".")[2] == name.rpartition(".")[2]
        route = (*(route[:-1] if is_alias or last == name else route), name)
        return route[:1] + route[1:][-12:]

    def add_value(self, kind: str, name: str, label: str, at: str, source: Any, lenient: bool = False) -> Element:
        """`source` is the value, or the slot that holds it."""

        def fill_in(element: Element) -> None:
            element.slot = source if type(source) is Slot else None
            element.subject = self.seen_as(element.slot, element.slot.get()) if element.slot else source
            try:
                element.node = self.hasher.node(name + at, element.subject, lenient)
            except Opaque as opaque:
                raise _unhashable(element, *opaque.args) from None
            element.digest = element.node.digest.hex()
            element.revision = element.revision or element.node.revision

        return self.add(kind, name, label, at, fill_in)

    def drain(self) -> None:
        while self.pending:
            self.current, fill_in = self.pending.popleft()
            start = time.perf_counter()
            fill_in()
            self.current.seconds += time.perf_counter() - start

    def detached(self) -> Graph:
        """A copy under which values hash the same, and which takes whatever hashing notes along the way."""
        twin = copy.copy(self)
        twin.ignored, twin.libraries = copy.deepcopy(self.ignored), {}
        twin.names, twin.fills, twin.noted = set(self.names), dict(self.fills), {what: [] for what in self.noted}
        twin._labels, twin._taken, twin._versioned = dict(self._labels), self._taken.copy(), set(self._versioned)
        twin.streamed, twin.unmentioned = {}, set()
        twin._library_classes = dict(self._library_classes)
        twin.filled_owners = {owner for owner, _ in list(FILLS)}
        return twin

    def has_hashed(self, value: Any) -> bool:
        is_known_class = isinstance(value, type) and value in self._library_classes
        return is_known_class or id(value) in self._labels or self.hasher.known(value) is not None

    def key(self) -> str:
        elements = [*self.elements.values(), *(element for element in self.libraries.values() if element.digest)]
        kept = (element for element in elements if element.subject is not Absent)
        return digest_json(sorted([element.id, element.digest, sorted(element.links.items())] for element in kept))

    def library(self, module_name: str, is_loaded: bool = True) -> None:
        """A library that the function imports itself counts the same before and after that import."""
        name = origin.library_of(module_name)
        element = self.libraries.setdefault(
            name, Element("library", name, f"library {name}", (*self.current.route, name))
        )
        if name == "dscache" or self.ignored.matches(name):
            return
        facts = element.subject = element.subject or {process_settings.with_version(name)}
        if not origin.is_standard(name) and (name, is_loaded) not in self._versioned:
            self._versioned.add((name, is_loaded))
            facts |= {origin.installed_version(name), origin.loaded_version(name) if is_loaded else ""}
            if (distribution := origin.distribution_of(name)) and distribution.source in ("folder", "url"):
                facts.add("not from an index")  # Its files are checked as a read, which older rows do not have.
                element.revision = revisions.INSTALLED
        element.digest = ", ".join(sorted(filter(None, facts)))

    @property
    def is_ignoring(self) -> bool:
        return bool(self.ignored)

    def mentions(self, name: str) -> bool:
        if name not in self.named:
            self.unmentioned.add(name)
        return name in self.named

    def skips(self, owner: Any, label: str, path: Callable[[], str]) -> bool:
        return bool(self.ignored) and self.ignored.matches_child(owner, label, path, self.step_name)

    def seen_as(self, slot: Slot, value: Any) -> Any:
        """What a slot's value stands for: emptiness, if a step filled it under the settings that hold now."""
        if id(slot.owner) in self.settled and slot.key in (assigned := self.settled[id(slot.owner)][1]):
            return assigned[slot.key]
        fill = FILLS.get(slot.identity)
        if fill is None or fill.value is not value:
            return value
        self.fills[slot.identity] = fill
        if slot.identity not in self.refused:
            return fill.empty
        history = digest_json([sorted(fill.settings.items()), [read[:3] for read in fill.reads]])
        return Breakdown(f"loaded under {history}", [("", value)], lenient=True)

    def note(self, what: str, value: Any) -> None:
        if what == "library":
            self.library(origin.module_of(value))
        elif what == "name":
            self.names.add(value)
        else:
            self.noted[what].append(value)

    def code(self, value: Any, held: bool) -> str | Breakdown:
        if isinstance(value, ModuleType):
            is_users = origin.is_user_module(value)
        else:
            is_users = origin.is_user_class(value) if isinstance(value, type) else _is_users_function(value)
        if is_users:
            return self.user_code(value, held)
        if value.__name__ in members.CHOOSES_NAMES | members.READS_DOCS:  # It may go by another name in the code.
            self.names.add(value.__name__)
        if isinstance(value, type):
            if value not in self._library_classes:
                self._library_classes[value] = self._library_class(value)
            return self._library_classes[value]
        if isinstance(value, FunctionType):
            return self._library_function(value)
        self.library(value.__name__)
        return str(value.__name__)

    def user_code(self, value: Any, held: bool) -> str:
        """By identity. This is enough to see a change within a process; `Walk` follows the code instead."""
        return f"code {id(value)}"

    def _library_class(self, cls: type) -> str | Breakdown:
        module = origin.module_of(cls)
        self.library(module)
        home = module.partition(".")[0] if origin.is_standard(module) else NAMES_IN_KEYS.get(module, module)
        name = f"{home}.{cls.__qualname__}"
        inside = {name: function for _, name, function in members.patches(cls)}
        if "<locals>" in name:  # A factory made it, perhaps from the user's arguments.
            inside |= {name: it for name, it in vars(cls).items() if name[0] != "_" and type(it) in members.DATA}
        return Breakdown(name, [(f".{name}", inside[name]) for name in sorted(inside)], lenient=True)

    def _library_function(self, function: FunctionType) -> str | Breakdown:
        module = str(function.__globals__.get("__name__"))
        self.library(module)
        if module == "functools" and "registry" in vars(function):
            return Breakdown("singledispatch", [("", dict(vars(function)["registry"]))])
        if is_importable(function):
            self.library(function.__module__)
            return f"{NAMES_IN_KEYS.get(function.__module__, function.__module__)}.{function.__qualname__}"
        inside = [Slot(cell, "").get() for cell in function.__closure__ or ()]
        own, revision = vars(function), ""
        if own.get("statistics") and not self.mentions("statistics"):  # Those of a retrying decorator.
            own, revision = own | {"statistics": {}}, revisions.SETUP
        children = [("", part) for part in (*inside, function.__defaults__, function.__kwdefaults__, own)]
        return Breakdown(f"{module}.{function.__code__.co_name}", children, Kind.LIBRARY, True, revision=revision)


def _is_users_function(function: Any) -> bool:
    return type(function) is FunctionType and origin.is_user_function(function)


def is_importable(value: Any) -> bool:
    """Whether a library's module has this very object under its name."""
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
