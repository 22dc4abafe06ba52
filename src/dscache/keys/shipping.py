"""Sends the user's code to a worker by value, so that the worker runs what was hashed whatever its own files say."""

from __future__ import annotations

import abc
import builtins
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import cloudpickle

from dscache.errors import DscacheError
from dscache.keys import adapters, members, modules, origin, reads, shapes, source, taps
from dscache.keys.pieces import is_importable
from dscache.keys.references import SHIPPED, Chain, absolute, loaded_module, references, user_module
from dscache.keys.slots import DRIFT, FILLS, Absent, Slot
from dscache.keys.values import REGISTERED

_SESSION = uuid.uuid4().hex
_MODULE_BASICS = ("__name__", "__package__", "__file__", "__doc__")
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__", "__doc__")
_packing = threading.RLock()
_arrival: ContextVar[_Arrival] = ContextVar("dscache arrival")


def pack(obj: object) -> bytes:
    """`obj` with all of the user's code and values that it reaches."""
    modules.refresh()
    file = io.BytesIO()
    with _packing, reads.unobserved(), _unfilled():
        packer = _Packer(file)
        try:
            packer.dump((_identity(), origin.project_root(), list(sys.path), DRIFT))
            packer.dump((obj, REGISTERED))
        except Exception as error:
            raise DscacheError(
                f"Cannot send {packer.culprit()} to a worker ({error}). Create it inside the function, on first use,"
                " or run without num_proc and executor."
            ) from None
    return file.getvalue()


def unpack(data: bytes) -> Any:
    """What `pack` was given. Its modules are copies that live beside those in `sys.modules`."""
    loader, arrival = pickle.Unpickler(io.BytesIO(data)), _Arrival()
    sender, root, path, drift = loader.load()
    if is_remote := sender != _identity():
        origin.adopt_root(root)
        sys.path += [entry for entry in path if entry not in sys.path and not origin.is_installed(entry + os.sep)]
        DRIFT.update(drift)
    token = _arrival.set(arrival)
    try:
        with reads.unobserved():
            obj, hashers = loader.load()
    finally:
        _arrival.reset(token)
    for cls, hook in arrival.hooks:
        type.__setattr__(cls, "__init_subclass__", hook)
    REGISTERED.update(hashers)
    if is_remote:
        sys.modules.update(arrival.whole)
    return obj


def _identity() -> tuple[str, int]:
    return _SESSION, os.getpid()


@contextmanager
def _unfilled() -> Iterator[None]:
    """A lazily loaded model travels as the None that it stands for, and each worker loads its own."""
    fills = [fill for fill in FILLS.values() if fill.stands and fill.slot.get() is fill.value]
    try:
        for fill in fills:
            fill.slot.set(fill.empty)
        yield
    finally:
        for fill in fills:
            fill.slot.set(fill.value)


class _Namespace:
    """Stands for a function's globals, which pickle would copy whole."""

    def __init__(self, inside: dict[str, Any]) -> None:
        self.inside = inside


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, is_trial: bool = False) -> None:
        super().__init__(file, protocol=5)
        self._namespaces: dict[int, _Namespace] = {}
        self._sent: dict[tuple[int, str], tuple[str, Any]] = {}
        self._is_trial = is_trial
        self._last: Any = None

    def culprit(self) -> str:
        kind = f"a {type(self._last).__module__}.{type(self._last).__qualname__}".replace("builtins.", "")
        for name, value in self._sent.values():
            for at, inner in [("", value), *((f".{key}", it) for key, it in shapes.attributes(value).items())]:
                if inner is self._last:
                    return f"{name}{at}, {kind},"
        return kind

    def reducer_override(self, obj: Any) -> Any:
        self._last, cls = obj, type(obj)
        if cls is _Namespace:
            basics = {name: obj.inside[name] for name in _MODULE_BASICS if name in obj.inside}
            basics |= {"__path__": list(obj.inside["__path__"])} if "__path__" in obj.inside else {}
            is_current = getattr(loaded_module(basics.get("__name__", ""), obj.inside), "__dict__", None) is obj.inside
            return _make_module, (basics, is_current)
        if cls is FunctionType and taps.original(obj) is obj and not is_importable(obj):
            return self._function(obj)
        if issubclass(cls, ModuleType) and origin.is_user_module(obj):
            return _same, (self._namespace(vars(obj)),), self._module_state(obj), None, None, _bind_for
        if issubclass(cls, type):
            return _class(obj) if origin.is_user_class(obj) else super().reducer_override(obj)
        if issubclass(cls, Enum) and origin.is_user_class(cls):
            return _make_member, (cls, obj._name_, obj._value_, _native_value(obj)), vars(obj), None, None, _set_all
        return _awkward(obj) or super().reducer_override(obj)

    def _namespace(self, inside: dict[str, Any]) -> _Namespace:
        return self._namespaces.setdefault(id(inside), _Namespace(inside))

    def _function(self, function: FunctionType) -> Any:
        if function.__globals__ is vars(functools) and "registry" in vars(function):
            registry = dict(vars(function)["registry"])
            return _make_dispatcher, (), (registry, function.__name__), None, None, _set_dispatcher
        code, is_users = function.__code__, origin.is_user_function(function)
        home = sys.modules.get(str(function.__globals__.get("__name__")))
        is_library = not is_users and getattr(home, "__dict__", None) is function.__globals__
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS} | vars(function)
        fields["__annotations__"] = members.docs_of(function)[1] or {}
        state = fields, [] if is_library else list(self._bindings(function))
        place = home if is_library else self._namespace(function.__globals__)
        arguments = marshal.dumps(code), source.source_of(code) if is_users else None, place, function.__closure__
        return _make_function, arguments, state, None, None, _set_function

    def _bindings(self, function: FunctionType) -> Iterator[tuple[Any, ...]]:
        """The module, name and value of each variable that the function's own code reaches."""
        namespace, found = function.__globals__, references(function.__code__)
        for name in sorted(found.imports):
            parts = absolute(name, namespace).split(".")
            yield from self._chain(user_module(parts[0], namespace), parts[1:], namespace, imports=True)
        for chain in found.chains:
            keys = [step.key for step in chain.steps]
            if chain.scope == "import":
                yield from self._chain(user_module(absolute(chain.root, namespace), namespace), keys, namespace)
            elif chain.scope == "global":
                yield from self._global(namespace, chain, keys)
        if found.names & {"import_module", "__import__"} or {"sys", "modules"} <= found.names:
            for name, module in modules.user_modules().items():
                if not name.endswith("main__") or (vars(module) is namespace and "modules" in found.names):
                    yield from self._whole(vars(module))
                    yield self._namespace(vars(module)), None, name

    def _global(self, namespace: dict[str, Any], chain: Chain, keys: list[str]) -> Iterator[tuple[Any, ...]]:
        if chain.root in ("globals", "eval", "exec"):
            yield from self._whole(namespace)
        if chain.root in namespace:
            yield from self._bind(namespace, chain.root)
            yield from self._chain(namespace[chain.root], keys, namespace)
        elif members.is_added_builtin(chain.root):
            yield builtins, chain.root, vars(builtins)[chain.root]

    def _chain(self, value: Any, keys: list[str], namespace: Any, imports: bool = False) -> Iterator[tuple[Any, ...]]:
        for key in [*keys, "__dict__"]:
            if not issubclass(type(value), ModuleType):
                return
            if not origin.is_user_module(value):
                found = vars(value).get(key, Absent)
                if (members.is_users(found) or type(found) in shapes.ATOMS) and not members.is_dunder(key):
                    yield value, key, found
            elif key == "__dict__":
                yield from self._bind(vars(value), "__name__") if imports else self._whole(vars(value))
            else:
                user_module(f"{value.__name__}.{key}", namespace) if imports else None
                yield from self._bind(vars(value), key if key in vars(value) else "__getattr__")
            value = vars(value).get(key)

    def _bind(self, inside: dict[str, Any], name: str) -> Iterator[tuple[Any, ...]]:
        if name in inside and (id(inside), name) not in self._sent:
            value = inside[name]
            self._sent[id(inside), name] = name, value
            # A module that is only passed through needs no more than the names that are taken from it.
            is_passed_through = issubclass(type(value), ModuleType) and origin.is_user_module(value)
            yield self._namespace(inside), name, self._namespace(vars(value)) if is_passed_through else value

    def _module_state(self, module: ModuleType) -> list[tuple[Any, ...]]:
        return list(self._whole(vars(module)))

    def _whole(self, inside: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        """What cannot be sent is left behind, as the function probably does not use it."""
        if self._is_trial or (id(inside), "") in self._sent:
            return
        self._sent[id(inside), ""] = "", None
        for name in [*members.module_members(inside, set()), "__getattr__"]:
            value = inside.get(name)
            if issubclass(type(value), ModuleType) and origin.is_user_module(value):
                yield from self._whole(vars(value))
            if _can_send(value):
                yield from self._bind(inside, name)
            else:
                yield self._namespace(inside), name, shapes.opaque(value)


def _can_send(value: Any) -> bool:
    try:
        _Packer(io.BytesIO(), is_trial=True).dump(value)
    except Exception:
        return False
    return True


def _class(cls: type) -> Any:
    own = dict(vars(cls))
    early = {name: own.pop(name) for name in ("__module__", "__slots__", "__orig_bases__") if name in own}
    derived = (GetSetDescriptorType, MemberDescriptorType)
    late = {
        name: it for name, it in own.items() if type(it) not in derived and name not in ("_abc_impl", "__slotnames__")
    }
    if isinstance(cls, abc.ABCMeta):
        late["_abc_impl"] = [reference() for reference in abc._get_dump(cls)[0]]  # type: ignore[attr-defined]
    early["__qualname__"] = cls.__qualname__
    return _make_class, (type(cls), cls.__name__, cls.__bases__, early), late, None, None, _set_class


def _native_value(member: Enum) -> Any:
    base = type(member)._member_type_  # type: ignore[attr-defined]
    return None if base is object else member._value_


def _awkward(obj: Any) -> Any:
    """What pickle sends by name or not at all."""
    cls = type(obj)
    if cls is CellType:
        return CellType, (), (Slot(obj, "").get(),), None, None, _set_cell
    if cls.__name__ == "_lru_cache_wrapper" and not is_importable(obj):
        return _make_cache, (obj.__wrapped__, obj.cache_parameters())
    if cls is functools.cached_property:
        return cls, (obj.func,), {"attrname": obj.attrname}
    if cls is type(os.environ):
        return getattr, (os, "environ")
    if cls.__module__ == "_thread":
        return {"lock": threading.Lock, "RLock": threading.RLock, "_local": threading.local}.get(
            cls.__name__, object
        ), ()
    if cls.__name__ == "ThreadPoolExecutor":
        return cls, (obj._max_workers,)
    if cls.__name__ in ("method", "builtin_function_or_method") and adapters.is_global_generator(obj.__self__):
        home = "random" if type(obj.__self__).__module__ == "random" else "numpy.random"
        return getattr, (sys.modules[home], obj.__name__)
    return None


class _Arrival:
    """What one `unpack` builds. Its functions get their own `__import__`, which prefers the modules that came along."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.whole: dict[str, ModuleType] = {}
        self.hooks: list[tuple[type, Any]] = []
        self.builtins = {**vars(builtins), "__import__": self._import, SHIPPED: self.modules}

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        full = absolute("." * level + name, globals or {})
        module = self.modules.get(full if fromlist else full.partition(".")[0])
        if full in self.modules and module:
            return module
        return importlib.__import__(name, globals, locals, fromlist, level)


def _same(value: Any) -> Any:
    return value


def _make_module(basics: dict[str, Any], is_current: bool) -> ModuleType:
    module, arrival = ModuleType(basics.get("__name__", "")), _arrival.get()
    vars(module).update(basics, __builtins__=arrival.builtins)
    if "__name__" not in basics:
        del module.__name__
    if is_current:
        arrival.modules[module.__name__] = module
    return module


def _make_function(code: bytes, found: source.Source | None, home: ModuleType, closure: Any) -> FunctionType:
    function = FunctionType(marshal.loads(code), vars(home), closure=closure)
    if found:
        source.remember_source(function.__code__, found)
    return function


def _set_function(function: FunctionType, state: tuple[dict[str, Any], list[Any]]) -> None:
    _set_all(function, state[0])
    _bind_for(function, state[1])


def _bind_for(_: Any, bindings: list[tuple[ModuleType, str | None, Any]]) -> None:
    for module, name, value in bindings:
        if name is None:
            _arrival.get().whole[value] = module
        else:
            (_arrival.get().builtins if module is builtins else vars(module))[name] = value


def _set_all(owner: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        Slot(owner, name).set(value)


def _set_cell(cell: CellType, content: tuple[Any]) -> None:
    if content[0] is not Absent:
        cell.cell_contents = content[0]


def _make_class(metaclass: Any, name: str, bases: tuple[type, ...], early: dict[str, Any]) -> Any:
    """Without running the metaclass: what it did is in the class already, and must not be done twice."""
    maker: Any = abc.ABCMeta if issubclass(metaclass, abc.ABCMeta) else type
    return maker.__new__(metaclass, name, bases, early)


def _set_class(cls: Any, late: dict[str, Any]) -> None:
    for virtual in late.pop("_abc_impl", ()):
        cls.register(virtual)
    if "__init_subclass__" in late:
        _arrival.get().hooks.append((cls, late.pop("__init_subclass__")))
    _set_all(cls, late)


def _make_member(cls: Any, name: str, value: Any, native: Any) -> Any:
    base = next(base for base in cls.__mro__ if not base.__flags__ & (1 << 9))
    member = base.__new__(cls) if base is object else base.__new__(cls, native)
    vars(member).update(_name_=name, _value_=value)
    return member


def _make_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _make_dispatcher() -> Any:
    return functools.singledispatch(_same)


def _set_dispatcher(dispatcher: Any, state: tuple[dict[type, Any], str]) -> None:
    for cls, function in state[0].items():
        dispatcher.register(cls, function)
    dispatcher.__name__ = state[1]
