"""Decides which members of a class or module code can reach, and which names let it reach more."""

from __future__ import annotations

import abc
import argparse
import builtins
import functools
import inspect
import re
from collections.abc import Container
from contextlib import suppress
from enum import Enum
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from dscache.code import followed, origin
from dscache.code.bytecode import Access, uses_of_self
from dscache.keys.hash.plain_data import ATOMS
from dscache.keys.hash.slots import Absent, Slot


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


DATA = ATOMS | {list, tuple, dict, set, frozenset}
# Code that uses one of these may take any attribute of an object.
CHOOSES_NAMES = _words(
    "getattr getmembers vars dir eval exec __dict__ __getattribute__ attrgetter methodcaller format format_map vformat"
)
TAKES_GLOBALS = _words("globals eval exec")
READS_DOCS = _words(
    """__doc__ __annotations__ __code__ getdoc getsource getsourcelines signature get_type_hints get_annotations fields
    getfullargspec __dataclass_fields__ schema schema_json model_json_schema"""
)
# These libraries call no method of an object that is passed to them, except those in PROTOCOLS.
TAME = _words(
    """__future__ _collections _functools _hashlib _operator _random _thread abc argparse base64 bisect builtins
    collections contextlib copy copyreg csv dataclasses datasets datetime decimal dscache enum fractions functools
    hashlib heapq html io itertools json logging math numpy operator os pathlib posixpath pyarrow random re regex
    statistics string sys textwrap threading time tokenizers transformers types typing unicodedata"""
)
PROTOCOLS = _words(
    """_field_defaults _fields _member_map_ _missing_ acquire close decode decode_chain dtype end flush items
    keys mean normalize pad pre_tokenize put read readline release seek send shape sum tell throw values write"""
)
IGNORES_DOCS = _words("PIL dask datasets dscache numpy pandas pyarrow regex scipy sklearn tokenizers torch xarray")
_DECLARATIONS = _words(
    """__attrs_attrs__ __dataclass_fields__ __match_args__ __private_attributes__ __pydantic_decorators__
    __pydantic_fields__"""
)
_GENERATED = _words("_abc_impl _asdict _is_protocol _is_runtime_protocol _make _replace")
_SHELL = re.compile(r"_+|_i+|_i?\d+|_[iod]h|_exit_code|In|Out|exit|quit|get_ipython|__\w+__|@.*")


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_users(value: Any) -> bool:
    """Whether a value is the user's function or class, or an instance of their class."""
    if type(value) is FunctionType:
        return origin.is_user_function(value) or is_users(vars(value).get("__wrapped__"))
    return origin.is_user_class(value if issubclass(type(value), type) else type(value))


def patches(cls: Any) -> list[tuple[type, str, FunctionType]]:
    """The user's functions that have been put into a library's class or its bases, as (class, name, function)."""
    bases = cls.__mro__[:-1] if issubclass(type(cls), type) else ()
    functions = [(base, name, it) for base in bases for name, it in vars(base).items() if type(it) is FunctionType]
    return [found for found in functions if origin.is_user_function(found[2]) and not _is_attrs_hash(found[2])]


def _is_attrs_hash(function: FunctionType) -> bool:
    """Whether a function is the `__hash__` that attrs generates, which holds a number that is local to a process."""
    return function.__name__ == "__hash__" and function.__code__.co_filename.startswith("<attrs")


def is_patch(value: Any, module: str, name: str) -> bool:
    """Whether `value`, named `name` in a library's module, is the user's code or a class that they have patched."""
    if type(value) is functools.partial:
        return getattr(value.func, "__name__", "") == name or is_users(value.func)
    if type(value) is FunctionType:
        return is_users(value)
    return issubclass(type(value), type) and belongs_to(value, module) and bool(patches(value))


def belongs_to(cls: type, module: str) -> bool:
    """Whether a class comes from the same library as a module."""
    return origin.module_of(cls).partition(".")[0] == module.partition(".")[0]


def registered(cls: type) -> list[type]:
    """The classes that were declared subclasses of an abstract base with its `register`."""
    dump: Any = vars(abc)["_get_dump"]
    return [reference() for reference in dump(cls)[0]] if isinstance(cls, abc.ABCMeta) else []


def is_added_builtin(name: str) -> bool:
    """Whether the user has put code or plain data into `builtins` under this name."""
    value = vars(builtins).get(name)
    return not is_dunder(name) and value is not None and (is_users(value) or type(value) in DATA)


def class_members(cls: type) -> list[str]:
    """The names in a class, without those that Python and class decorators derive from the others."""
    return sorted(name for name, member in vars(cls).items() if not _is_derived(cls, name, member))


def _is_derived(cls: type, name: str, member: Any) -> bool:
    function = member.__func__ if type(member) in (staticmethod, classmethod) else member
    if type(member) in (GetSetDescriptorType, MemberDescriptorType) or type(member).__name__ == "_tuplegetter":
        return True
    if type(function) is FunctionType and origin.is_user_function(function) and not _is_generated(cls, function):
        return False
    if issubclass(cls, Enum):
        return name != "_member_map_" and (name[0] == name[-1] == "_" or name in cls._member_map_)
    if not is_dunder(name):
        return name in _GENERATED
    if type(member) in ATOMS:
        return name in ("__doc__", "__module__", "__firstlineno__", "__slots__") or name.startswith(
            ("__pydantic", "__annot")
        )
    if type(function) is FunctionType:
        is_compared = name in ("__eq__", "__lt__")
        return name.startswith("__annotate") or (_has_generated_methods(cls) and not is_compared)
    return name not in _DECLARATIONS and not hasattr(type(member), "__get__")


def _has_generated_methods(cls: type) -> bool:
    return any(name in vars(cls) for name in ("__dataclass_fields__", "__attrs_attrs__", "_fields"))


def _is_generated(cls: type, function: FunctionType) -> bool:
    is_made = function.__code__.co_filename.startswith(("<string>", "<attrs")) and is_dunder(function.__name__)
    return function.__name__ == "__annotate__" or (
        is_made and function.__name__ != "__call__" and _has_generated_methods(cls)
    )


def stand_in(cls: type, name: str) -> Any:
    """What a member of a class counts as: itself, or "generated" for a method whose code differs between Pythons."""
    member = vars(cls).get(name, Absent)
    return "generated" if type(member) is FunctionType and _is_generated(cls, member) else member


def is_driven_by_library(cls: type) -> bool:
    """Whether a library's base class or metaclass may use any member, as `nn.Module` calls `forward`."""
    plain = ("builtins", "abc", "typing", "enum")
    return any(not origin.is_user_class(base) and base.__module__ not in plain for base in (*cls.__mro__, type(cls)))


def module_members(namespace: dict[str, Any]) -> list[str]:
    """The variables of a module that a look-up by name could mean.

    A notebook's history and its datasets are left out, as they would make every key new.
    """
    names = sorted(name for name in namespace if name == "__getattr__" or not _SHELL.fullmatch(name))
    return [name for name in names if type(namespace[name]).__name__ not in ("Dataset", "DatasetDict", "Report")]


def docs_of(value: Any) -> tuple[Any, Any]:
    """The docstring and the annotations of a function or class."""
    with suppress(Exception):
        return inspect.cleandoc(value.__doc__ or ""), inspect.get_annotations(value)
    return value.__doc__, None


def narrow(value: Any, step: Access) -> Slot | None:
    """The one slot that `value.name` or `value["key"]` reads, or None if reading it may run code."""
    cls = type(value)
    if step.is_item:
        return Slot(value, step.key) if cls is dict and step.key in value else None
    if issubclass(cls, type):
        owner = next((base for base in value.__mro__ if step.key in vars(base)), None)
        is_data = owner and followed.has_class(owner) and type(vars(owner)[step.key]) in DATA | {re.Pattern}
        return Slot(owner, step.key) if is_data and cls is type and not is_dunder(step.key) else None
    if cls not in (SimpleNamespace, argparse.Namespace) and not followed.has_attributes_of(cls):
        return None
    members = [vars(base) for base in cls.__mro__[:-1]]
    if any(type(inside.get("__getattribute__")) is FunctionType for inside in members):
        return None
    if any(hasattr(type(inside.get(step.key)), "__get__") for inside in members) or issubclass(cls, Enum):
        return None
    if step.key in _own(value):
        return Slot(value, step.key)
    is_constant = step.key.isupper() or followed.is_librarys_class(cls)  # Others may be defaults that get replaced.
    return narrow(cls, step) if is_constant else None


def method(value: Any, step: Access) -> tuple[Slot, list[tuple[Access, ...]]] | None:
    """The slot of the user's method or property `value.name`, and the attributes that it reads from `value`.

    None if it does more with `value`, such as assigning to it or handing it on.
    """
    cls = type(value)
    if step.is_item or issubclass(cls, type) or not followed.has_class(cls) or step.key in _own(value):
        return None
    slot = Slot(next((base for base in cls.__mro__ if step.key in vars(base)), object), step.key)
    member = slot.get()
    function: Any = member.fget if type(member) is property else member
    if type(cls.__getattribute__) is FunctionType or (type(member) is property and hasattr(cls, "__getattr__")):
        return None
    if type(member) is staticmethod:
        return slot, []
    is_plain = type(function) is FunctionType and followed.has_function(function)
    return (slot, uses) if is_plain and (uses := uses_of_self(function.__code__)) is not None else None


def _own(value: Any) -> Container[str]:
    with suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    return ()


def is_constructor(function: FunctionType) -> bool:
    return function.__name__ in ("__init__", "__post_init__")


def value_at(slot: Slot, steps: tuple[Access, ...]) -> Any:
    """The value that `steps` lead to from a slot, or `Absent` if taking them may run code."""
    value = slot.get()
    for step in steps:
        is_module = type(value) is ModuleType and origin.is_user_module(value)
        inner = Slot(vars(value), step.key) if is_module else narrow(value, step)
        if inner is None:
            return Absent
        value = inner.get()
    return value


def defaults_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    named = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]))
    return named | (function.__kwdefaults__ or {})
