"""Says which code a key follows line by line: the user's, and for a library's step also that library's.

Other code counts only by its library's version. That would not do for the function that a library maps: its lambdas
share a name, and it may capture a whole `args` or `self` of which it reads one attribute.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType

from dscache.code import origin

_libraries: ContextVar[frozenset[str]] = ContextVar("followed_libraries", default=frozenset())


@contextmanager
def following(libraries: Iterable[str]) -> Iterator[None]:
    """Follow the code of these libraries inside the block."""
    token = _libraries.set(frozenset(libraries))
    try:
        yield
    finally:
        _libraries.reset(token)


def is_library_step() -> bool:
    return bool(_libraries.get())


def has_module(name: object) -> bool:
    """Whether a module's name is that of a followed library, or lies below it."""
    return any(f"{name}.".startswith(f"{library}.") for library in _libraries.get())


def has_function(function: FunctionType) -> bool:
    return origin.is_user_function(function) or has_module(function.__globals__.get("__name__"))


def has_class(cls: type) -> bool:
    """Whether a class is the user's, or has a base in a followed library."""
    return origin.is_user_class(cls) or is_librarys_class(cls)


def is_librarys_class(cls: type) -> bool:
    return is_library_step() and any(has_module(origin.module_of(base)) for base in cls.__mro__)


def has_attributes_of(cls: type) -> bool:
    """Whether an instance may count by single attributes. In a library's step that holds for other libraries' too."""
    return origin.is_user_class(cls) or (is_library_step() and not origin.is_standard(origin.module_of(cls)))
