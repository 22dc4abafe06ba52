"""Rebuilds in a worker what `pack` sent."""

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
import uuid
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CellType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from dscache import muting
from dscache.code import modules, origin, source
from dscache.code.bytecode import SHIPPED, absolute
from dscache.errors import DscacheError
from dscache.keys.hash import aliases
from dscache.keys.hash.custom import REGISTERED
from dscache.keys.hash.slots import Absent, Slot
from dscache.keys.implicit import registries, seeds
from dscache.keys.implicit.process_settings import change_to
from dscache.keys.walk.loaded import IN_GETTERS, Arguments, Getter, Loaded

_SESSION = uuid.uuid4().hex
_alive: WeakSet[_Unpacking] = WeakSet()
_unpacking: ContextVar[_Unpacking] = ContextVar("dscache unpacking")


def process() -> tuple[str, int]:
    """An id of this process, which no other process or machine has."""
    return _SESSION, os.getpid()


def is_any_code_alive() -> bool:
    """Whether anything still refers to a function or a module that was unpacked."""
    return bool(_alive)


def unpack(data: bytes) -> Any:
    """Rebuild the object that `pack` was given. Its modules are copies, which live beside those in `sys.modules`."""
    loader = pickle.Unpickler(io.BytesIO(data))
    sender, root, path, sent_aliases = loader.load()
    origin.adopt_own_roots(loader.load())
    unpacking = _Unpacking(is_remote=sender != process())
    if unpacking.is_remote:
        origin.adopt_root(root)
        sys.path += [entry for entry in path if entry not in sys.path and not origin.is_installed(entry + os.sep)]
        aliases.replace(sent_aliases)
    token = _unpacking.set(unpacking)
    try:
        with muting.unobserved():
            obj, hashers = loader.load()
            registered = loader.load()
            unpacking.kept += loader.load()
            settings, seeded = loader.load()
            for place, entries in iter(loader.load, None):
                _hold(Getter(place), entries)
    except Exception as error:
        raise DscacheError(
            f"A worker could not rebuild the function ({error!r}). Does it have the same libraries?"
        ) from error
    finally:
        _unpacking.reset(token)
    for cls, hook in unpacking.hooks:
        Slot(cls, "__init_subclass__").set(hook)
    if unpacking.is_remote:
        REGISTERED.update(hashers)
        change_to(settings)
        seeds.adopt(seeded)
        registries.adopt(registered)
        sys.modules.update(unpacking.whole)  # Only for code that finds modules by name while it runs.
    return obj


class _Unpacking:
    """What one `unpack` is building. Its functions get an `__import__` that prefers the modules that were sent."""

    def __init__(self, is_remote: bool) -> None:
        self.is_remote = is_remote
        self.modules: dict[str, ModuleType] = {}
        self.whole: dict[str, ModuleType] = {}
        self.hooks: list[tuple[type, Any]] = []
        self.ready: dict[int, list[Any]] = {}  # By cache, the value that its next call returns.
        self.kept: list[Any] = []  # Modules and subclasses, which are held only weakly elsewhere.
        self.builtins = {**vars(builtins), "__import__": self._import, SHIPPED: self.modules}
        _alive.add(self)  # Each module that is sent refers to this object, through `_import`.

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        full = absolute("." * level + name, globals or {})
        module = self.modules.get(full if fromlist else full.partition(".")[0])
        if "__import__" in sys._getframe(1).f_code.co_names:
            importlib.import_module(full)  # So that it is observed.
        return (
            module if module and full in self.modules else builtins.__import__(name, globals, locals, fromlist, level)
        )


def same(value: Any) -> Any:
    return value


def make_module(basics: dict[str, Any], is_current: bool) -> ModuleType:
    name, file = basics.get("__name__", ""), basics.get("__file__")
    module, unpacking = ModuleType(name), _unpacking.get()
    module.__spec__ = ModuleSpec(name, SourceFileLoader(name, file) if file else None, origin=file)
    module.__spec__.submodule_search_locations = basics.get("__path__")
    del module.__name__
    vars(module).update(basics, __builtins__=unpacking.builtins)
    modules.copies.add(module)
    unpacking.kept.append(module)
    if is_current:
        unpacking.modules[name] = module
    return module


def make_function(code: bytes, found: source.SourceCode | None, home: ModuleType, closure: Any) -> FunctionType:
    function = FunctionType(marshal.loads(code), vars(home), closure=closure)
    if found:
        source.remember_source(function.__code__, found)
    return function


def set_function(function: FunctionType, state: tuple[dict[str, Any], list[Any]]) -> None:
    set_all(function, state[0])
    bind(function, state[1])


def bind(_: Any, bindings: list[tuple[ModuleType, str | None, Any]]) -> None:
    for module, name, value in bindings:
        if name is None:
            _unpacking.get().whole[value] = module
        elif module is builtins:
            vars(builtins).setdefault(name, value)
            _unpacking.get().builtins[name] = value
        elif _unpacking.get().is_remote or module in modules.copies:
            setattr(module, name, value)


def set_all(owner: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        is_shadowed = not isinstance(owner, type) and isinstance(getattr(type(owner), name, None), property)
        vars(owner).update({name: value}) if is_shadowed else Slot(owner, name).set(value)


def make_cell() -> CellType:
    return CellType()


def set_cell(cell: CellType, content: tuple[Any]) -> None:
    if content[0] is not Absent:
        cell.cell_contents = content[0]


def make_class(metaclass: Any, name: str, bases: tuple[type, ...], early: dict[str, Any]) -> Any:
    """Create an empty class without running its metaclass, whose work is already in the attributes sent."""
    maker: Any = abc.ABCMeta if issubclass(metaclass, abc.ABCMeta) else type
    return maker.__new__(metaclass, name, bases, early)


def set_class(cls: Any, own: dict[str, Any]) -> None:
    for virtual in own.pop("_abc_impl", ()):
        cls.register(virtual)
    if "__init_subclass__" in own:  # It has run for the subclasses that are still to be rebuilt.
        _unpacking.get().hooks.append((cls, own.pop("__init_subclass__")))
    set_all(cls, own)


def make_member(cls: Any, name: str, value: Any) -> Any:
    base = next(base for base in cls.__mro__ if not base.__flags__ & origin.HEAP_TYPE)
    member = base.__new__(cls) if base is object else base.__new__(cls, value)
    vars(member).update(_name_=name, _value_=value)
    return member


def make_cache(function: Any, parameters: dict[str, Any], has_entries: bool) -> Any:
    """Rebuild an `lru_cache`. Its function is wrapped to return the entries that were sent, which puts them in."""
    if not has_entries:
        return functools.lru_cache(**parameters)(function)
    ready: list[Any] = []
    cache = functools.lru_cache(**parameters)(
        lambda *args, **kwargs: ready.pop() if ready else function(*args, **kwargs)
    )
    _unpacking.get().ready[id(cache)] = ready
    return functools.update_wrapper(cache, function)


def _hold(getter: Getter, entries: list[tuple[Arguments, Any]]) -> None:
    for arguments, value in entries if not getter.is_property else ():  # A property's came with its object.
        _unpacking.get().ready[id(getter.holder)].append(value)
        getter.get(arguments)
    IN_GETTERS[getter.identity] = Loaded(getter, getter.entries(), counted=set(getter.entries()))


def set_dispatcher(dispatcher: Any, registry: dict[type, Any]) -> None:
    for cls, function in registry.items():
        dispatcher.register(cls, function)
    functools.update_wrapper(dispatcher, registry[object])
