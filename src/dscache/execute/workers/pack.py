"""Sends the user's code to a worker by value, so that the worker runs what was hashed whatever its own files say."""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import marshal
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import cloudpickle

from dscache import muting
from dscache.code import modules, origin, source
from dscache.code.bytecode import absolute, loaded_module, references, user_module
from dscache.errors import DscacheError
from dscache.execute.workers import reducers, unpack
from dscache.keys.hash import breakdown
from dscache.keys.hash.aliases import ALIASES
from dscache.keys.hash.custom import REGISTERED
from dscache.keys.hash.plain_data import ATOMS
from dscache.keys.hash.slots import Absent
from dscache.keys.implicit import process_inputs, process_settings, registries, seeds
from dscache.keys.walk import members
from dscache.keys.walk.graph import is_importable
from dscache.keys.walk.loaded import IN_GETTERS, IN_SLOTS
from dscache.observe import wrappers

Bindings = Iterator[tuple[Any, str | None, Any]]  # Module, name, value.
_MODULE_BASICS = ("__name__", "__package__", "__file__", "__doc__")
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__", "__doc__")
_packing = threading.RLock()


def pack(obj: object) -> bytes:
    """Serialize an object with all of the user's code and values that it reaches."""
    file = io.BytesIO()
    with _packing, muting.unobserved(), _unfilled():
        pickler = _CodePickler(file)
        try:
            pickler.dump((unpack.process(), origin.project_root(), list(sys.path), ALIASES))
            pickler.dump(origin.own_roots())
            pickler.dump((obj, REGISTERED))
            pickler.dump([entry for entry in registries.everything() if _can_send(entry)])
            pickler.dump(pickler.subclasses())
            pickler.dump(
                (process_settings.current(per_thread=False) | process_settings.current(per_thread=True), seeds.in_use())
            )
            pickler.dump_held()
        except Exception as error:
            raise DscacheError(
                f"Cannot send {pickler.culprit()} to a worker ({error}). Create it inside the function, on first use,"
                " or run without num_proc and executor."
            ) from None
    return file.getvalue()


@contextmanager
def _unfilled() -> Iterator[None]:
    """Unset lazily loaded values, such as models, inside the block, so that each worker loads its own."""
    loaded = [it for it in IN_SLOTS.values() if not it.is_outdated and it.place.get() is it.value]
    emptied = [(it.place, it.empty, it.value) for it in loaded]
    properties = (held.place.holder for held in IN_GETTERS.values() if held.place.is_property and not held.counted)
    emptied += [(slot, Absent, vars(slot.owner)[slot.key]) for slot in properties if slot.key in vars(slot.owner)]
    try:
        for slot, empty, _ in emptied:
            slot.set(empty)
        yield
    finally:
        for slot, _, value in emptied:
            slot.set(value)


class _Namespace:
    """Pickles as an empty module, which later gets only the names that the code uses and not its whole dict."""

    def __init__(self, inside: dict[str, Any]) -> None:
        self.inside = inside

    def __reduce__(self) -> Any:
        basics = {name: self.inside[name] for name in _MODULE_BASICS if name in self.inside}
        basics |= {"__path__": list(self.inside["__path__"])} if "__path__" in self.inside else {}
        is_current = getattr(loaded_module(basics.get("__name__", ""), self.inside), "__dict__", None) is self.inside
        return unpack.make_module, (basics, is_current)


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's functions, classes and modules by value. A probe only tests whether a value can be sent."""

    def __init__(self, file: Any, is_probe: bool = False) -> None:
        super().__init__(file, protocol=5)
        self._is_probe = is_probe
        self._namespaces: dict[int, _Namespace] = {}
        self._sent: dict[tuple[int, str], Any] = {}
        self._classes: list[type] = []
        self._names: set[str] = set()
        self._last: Any = None
        self._holders = {held.place.identity[0] for held in IN_GETTERS.values() if held.counted}
        self._sent_holders: set[int] = set()

    def culprit(self) -> str:
        """Describe the object at which pickling failed."""
        kind = f"a {type(self._last).__module__}.{type(self._last).__qualname__}".replace("builtins.", "")
        for (_, name), value in self._sent.items():
            for at, inner in [("", value), *((f".{key}", it) for key, it in breakdown.attributes(value).items())]:
                if inner is self._last:
                    return f"{name}{at}, {kind},"
        return kind

    def subclasses(self) -> list[type]:
        found = list(self._classes) if "__subclasses__" in self._names else []
        for cls in found:
            found += type.__subclasses__(cls)
        return found

    def dump_held(self) -> None:
        """Send the cached objects that count in the key of each getter sent so far, and then None as the end."""
        waiting = {identity: held for identity, held in IN_GETTERS.items() if held.counted}
        while identity := next((it for it in waiting if it[0] in self._sent_holders), None):
            held = waiting.pop(identity)
            self.dump((held.place.holder, [(held.place.arguments(key), held.value[key]) for key in held.counted]))
        self.dump(None)

    def reducer_override(self, obj: Any) -> Any:
        self._last = obj
        if id(obj) in self._holders:
            self._sent_holders.add(id(obj))
        cls: Any = type(obj)
        if cls is FunctionType and wrappers.original(obj) is obj and not is_importable(obj):
            return self._function(obj)
        if _is_user_module(obj):
            return unpack.same, (self._namespace(vars(obj)),), [*self._whole(vars(obj))], None, None, unpack.bind
        if issubclass(cls, ModuleType) and cls is not ModuleType and sys.modules.get(name := obj.__name__) is obj:
            return importlib.import_module, (name,)  # cloudpickle knows no subclass, such as `torch.backends`.
        if issubclass(cls, type) and origin.is_user_class(obj):
            self._classes.append(obj)
            return _class(obj)
        if issubclass(cls, type) and (patches := members.patches(obj)) and is_importable(obj):
            return _named(obj, patches)
        if issubclass(cls, Enum) and origin.is_user_class(cls):
            return unpack.make_member, (cls, obj._name_, obj._value_), vars(obj), None, None, unpack.set_all
        if _pickles_badly(cls) and (self._is_probe or _can_send(breakdown.attributes(obj))):
            return object.__new__, (cls,), breakdown.attributes(obj), None, None, unpack.set_all
        return reducers.reduce(obj) or super().reducer_override(obj)

    def _namespace(self, inside: dict[str, Any]) -> _Namespace:
        return self._namespaces.setdefault(id(inside), _Namespace(inside))

    def _function(self, function: FunctionType) -> Any:
        if function.__globals__ is vars(functools) and "registry" in vars(function):
            registry = dict(vars(function)["registry"])
            return functools.singledispatch, (unpack.same,), registry, None, None, unpack.set_dispatcher
        code, is_users = function.__code__, origin.is_user_function(function)
        home = sys.modules.get(str(function.__globals__.get("__name__")))
        is_library = not is_users and getattr(home, "__dict__", None) is function.__globals__
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS} | vars(function)
        fields["__annotations__"] = members.docs_of(function)[1] or {}
        state = fields, [] if is_library else list(self._bindings(function))
        place = home if is_library else self._namespace(function.__globals__)
        arguments = marshal.dumps(code), source.source_of(code) if is_users else None, place, function.__closure__
        return unpack.make_function, arguments, state, None, None, unpack.set_function

    def _bindings(self, function: FunctionType) -> Bindings:
        """Yield each variable that a function's own code reaches, whether or not it counts in the key."""
        namespace, found = function.__globals__, references(function.__code__)
        self._names |= found.names
        if "__globals__" in self._names:
            yield from self._whole(namespace)
        for name in sorted(found.imports):
            user_module(absolute(name, namespace), namespace)
            top, *inner = absolute(name, namespace).split(".")
            yield from self._chain(user_module(top, namespace), [*inner, "__name__"])
        for scope, root, steps in found.chains:
            keys = [step.key for step in steps]
            if scope == "import":
                yield from self._chain(user_module(absolute(root, namespace), namespace), keys)
            elif scope == "global" and root in namespace:
                yield from self._bind(namespace, root)
                yield from self._chain(namespace[root], keys)
            elif scope == "global" and members.is_added_builtin(root):
                yield builtins, root, vars(builtins)[root]
            elif root in members.TAKES_GLOBALS:
                yield from self._whole(namespace)
        if found.names & {"import_module", "__import__"} or {"sys", "modules"} <= found.names:
            for name, module in modules.user_modules().items():
                is_near = str(vars(module).get("__file__")).startswith(origin.project_root()) and "main__" not in name
                if is_near or (vars(module) is namespace and "modules" in found.names):
                    yield from self._whole(vars(module))
                    yield self._namespace(vars(module)), None, name

    def _chain(self, value: Any, keys: list[str]) -> Bindings:
        for key in [*keys, "__dict__"]:
            if not issubclass(type(value), ModuleType):
                return
            module, value = value, vars(value).get(key, Absent)
            if not origin.is_user_module(module):
                is_setting = type(value) in ATOMS and module is not sys and not members.is_dunder(key)
                is_set = is_setting or members.is_users(value) or members.patches(value)
                if is_set or type(value) is ModuleType:
                    yield module, key, value
                yield from process_inputs.patches_in(module.__name__)
            elif key == "__dict__":
                yield from self._whole(vars(module))
            else:
                yield from self._bind(vars(module), key if key in vars(module) else "__getattr__")

    def _bind(self, inside: dict[str, Any], name: str) -> Bindings:
        if name in inside and (id(inside), name) not in self._sent:
            value = self._sent[id(inside), name] = inside[name]
            yield self._namespace(inside), name, self._namespace(vars(value)) if _is_user_module(value) else value

    def _whole(self, inside: dict[str, Any]) -> Bindings:
        """Yield all of a module's variables, with a stand-in for each that cannot be sent and is likely unused."""
        if self._is_probe or (id(inside), "") in self._sent:
            return
        self._sent[id(inside), ""] = Absent
        for name in members.module_members(inside):
            if _is_user_module(value := inside[name]):
                yield from self._whole(vars(value))
            yield from (
                self._bind(inside, name)
                if _can_send(value)
                else [(self._namespace(inside), name, breakdown.opaque(value))]
            )


def _is_user_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType) and origin.is_user_module(value)


def _can_send(value: Any) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            _CodePickler(nowhere, is_probe=True).dump(value)
    except Exception:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _pickles_badly(cls: Any) -> bool:
    """Whether a Python class has pickling hooks, which may drop attributes or fail on a half-built instance."""
    bases = cls.__mro__[:-1]
    if not bases or not all(base.__flags__ & origin.HEAP_TYPE and "__new__" not in _native(base) for base in bases):
        return False
    hooks = {"__new__", "__getattr__", "__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__setstate__"}
    found = {name: base for base in bases for name in hooks & vars(base).keys()}
    return bool(found) and (
        found.keys() <= {"__new__", "__getattr__"} or all(map(origin.is_user_class, found.values()))
    )


def _native(cls: type) -> list[str]:
    return [name for name, member in vars(cls).items() if type(member) is type(len)]


def _class(cls: type) -> Any:
    own = {name: it for name, it in vars(cls).items() if type(it) not in (GetSetDescriptorType, MemberDescriptorType)}
    early: dict[str, Any] = {
        name: own.pop(name) for name in ("__module__", "__slots__", "__orig_bases__") if name in own
    }
    if lazy := own.keys() & {"__annotate__", "__annotate_func__", "__annotations_cache__"}:
        own = {name: own[name] for name in own if name not in lazy} | {"__annotations__": members.docs_of(cls)[1] or {}}
    own["_abc_impl"] = members.registered(cls)
    arguments = type(cls), cls.__name__, cls.__bases__, {**early, "__qualname__": cls.__qualname__}
    return unpack.make_class, arguments, own, None, None, unpack.set_class


def _named(cls: type, patches: list[Any]) -> Any:
    return pkgutil.resolve_name, (f"{cls.__module__}:{cls.__qualname__}",), patches, None, None, unpack.bind
