"""Wraps the functions that read without raising an audit event, and removes every wrapper again."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
import operator
import pkgutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]  # Given the plain callable, makes what to call in its place.
_ORIGINAL = "_dscache_original"
_IMMUTABLE_TYPE = 1 << 8
_LONGEST_TUPLE = 100  # A longer one holds data.
_UNSET: Any = object()
_undo: list[Callable[[], None]] = []
_stand_ins: dict[int, StandIn] = {}  # By the id of what each stands for.


class StandIn:
    """Takes the place of a function or class, and behaves like it, since code may keep hold of it after the step."""

    __slots__ = ("__weakref__", "__wrapped__", "_dscache_call", "_dscache_place")

    def __init__(self, plain: Any, call: Function, place: str) -> None:
        self.__wrapped__, self._dscache_call, self._dscache_place = plain, call, place

    __call__ = property(operator.attrgetter("_dscache_call"))  # Unlike a method, this adds no frame to the stack.
    __class__ = property(lambda self: type(self.__wrapped__))

    def __getattribute__(self, name: str) -> Any:
        is_own = name not in ("__doc__", "__module__") and name in vars(StandIn)
        return object.__getattribute__(self, name) if is_own else getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in StandIn.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds else self

    def __eq__(self, other: object) -> bool:
        return original(other) is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        if self._dscache_place:  # Pickle would refuse the plain one, as its name now gives another object.
            return pkgutil.resolve_name, (self._dscache_place,)
        return operator.getitem, ((self.__wrapped__,), 0)

    def __mro_entries__(self, _bases: Any) -> tuple[type]:
        return (self.__wrapped__,)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, cls: Any) -> bool:
        return issubclass(original(cls), self.__wrapped__)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | original(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__


def original(value: Any) -> Any:
    """The function or class behind a wrapper, or else the value itself. Keys must not depend on the wrappers."""
    if type(value) is StandIn:
        return value.__wrapped__
    if type(value) is FunctionType:
        wrapper, plain = vars(value).get(_ORIGINAL, (None, None))
        return plain if wrapper is value else value  # `functools.wraps` copies the mark to other functions.
    return getattr(value, _ORIGINAL) if _ORIGINAL in vars(type(value)) else value


def wrap(owner: Any, path: str, make: Wrap) -> None:
    """Wrap a module's function, or a method given as `Class.method`. Does nothing if this version lacks it."""
    with suppress(AttributeError, ImportError, TypeError):
        *holders, name = path.split(".")
        owner = original(functools.reduce(getattr, holders, owner))
        if isinstance(owner, type):
            _wrap_method(owner, name, make)
            return
        plain = original(getattr(owner, name))
        if issubclass(type(plain), type) and not plain.__flags__ & _IMMUTABLE_TYPE:
            _wrap_method(plain, "__init__", make)
        elif callable(plain):
            replace(owner, name, stand_in(plain, make, f"{owner.__name__}:{name}"))


def stand_in(plain: Any, make: Wrap, place: str = "") -> StandIn:
    if id(plain) not in _stand_ins:
        _stand_ins[id(plain)] = StandIn(plain, make(plain), place)
    return _stand_ins[id(plain)]


def _wrap_method(cls: type, name: str, make: Wrap) -> None:
    member = inspect.getattr_static(cls, name)
    kind = type(member) if type(member) in (staticmethod, classmethod) else None
    plain = member.__func__ if kind else getattr(cls, name)
    if name in vars(cls) and original(plain) is not plain:
        return
    if not kind and (not hasattr(type(member), "__get__") or getattr(plain, "__self__", None) is cls):
        kind = staticmethod  # A static or class method that is written in C.
    # A class that does all in `__new__` has the `__init__` of `object`, which then refuses arguments.
    wrapper = make((lambda *_, **__: None) if plain is object.__init__ else original(plain))
    functools.update_wrapper(wrapper, plain)
    setattr(wrapper, _ORIGINAL, (wrapper, original(plain)))
    replace(cls, name, kind(wrapper) if kind else wrapper)
    if name == "__getitem__" and type(plain) is FunctionType:
        # Python 3.13 goes on calling the old one once a class has been changed 1,000 times. This makes it look again.
        plain.__code__ = plain.__code__
    if type(member) is staticmethod:  # The user may hold it apart from its class.
        stand_in(original(plain), make)


def replace(owner: ModuleType | type, name: str, value: Any) -> None:
    """Set an attribute of a module or class until `restore` is called."""
    _swap(lambda: vars(owner).get(name, _UNSET), functools.partial(_set, owner, name), value)


def _swap(get: Callable[[], Any], put: Callable[[Any], None], new: Any) -> None:
    """Put `new` in a place until `restore`. If other code replaces it meanwhile, as a mock does, its value stays."""
    if (old := get()) is not new:
        _undo.append(lambda: put(old) if get() is new else None)
        put(new)


def _set(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, type):
        _put(vars(owner), name, value)
    elif owner.__flags__ & _IMMUTABLE_TYPE:  # Such as pyarrow's file systems, whose instances may exist already.
        _put(gc.get_referents(vars(owner))[0], name, value)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    elif value is _UNSET:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _put(namespace: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _UNSET:
        del namespace[key]
    else:
        namespace[key] = value


def wrap_copies(holders: Iterable[Any]) -> None:
    """Wrap the readers that code took before the step, as with `from os import stat` or `{"csv": pl.read_csv}`."""
    for holder in holders:
        for value, get, put in _places(holder):
            if (wrapped := _wrapped(value)) is not value:
                _swap(get, put, wrapped)


def _places(holder: Any) -> Iterable[tuple[Any, Callable[[], Any], Callable[[Any], None]]]:
    """Yield each value in a holder that may be a reader, with functions that get and set it."""
    cls, partial = type(holder), functools.partial
    if issubclass(cls, dict):
        for key, value in [entry for entry in list(dict.items(holder)) if _wrapped(entry[1]) is not entry[1]]:
            yield value, partial(dict.get, holder, key), partial(dict.__setitem__, holder, key)
    elif cls is list:
        for index, value in enumerate(holder):
            yield value, partial(_item, holder, index), partial(holder.__setitem__, index)
    elif issubclass(cls, type):
        for name, value in list(vars(holder).items()):
            yield value, partial(vars(holder).get, name), partial(_set, holder, name)
    elif cls is partial:
        yield holder.func, lambda: holder.func, lambda new: holder.__setstate__((new, *holder.__reduce__()[2][1:]))
    elif name := {CellType: "cell_contents", FunctionType: "__defaults__"}.get(cls):
        with suppress(ValueError):  # An empty cell.
            yield getattr(holder, name), partial(getattr, holder, name), partial(setattr, holder, name)


def _item(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else _UNSET


def _wrapped(value: Any) -> Any:
    if not callable(value) and type(value) is not tuple:
        return value
    if type(value) is staticmethod and id(value.__func__) in _stand_ins:
        return staticmethod(_stand_ins[id(value.__func__)])
    if type(value) is tuple and any(id(item) in _stand_ins for item in value[:_LONGEST_TUPLE]):
        return tuple(map(_wrapped, value))
    return _stand_ins.get(id(value), value)


def restore(namespaces: Iterable[dict[str, Any]]) -> None:
    """Remove all wrappers, also from `namespaces`, which may have imported some while they were in place."""
    while _undo:
        with suppress(ValueError):
            _undo[-1]()
        _undo.pop()
    _stand_ins.clear()
    for namespace in namespaces:
        namespace.update({name: original(it) for name, it in list(namespace.items()) if type(it) is StandIn})
