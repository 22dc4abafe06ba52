"""Describes a library's call of a `datasets` method from the stack: which library it is, and what people call it."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

from dscache.code.origin import is_standard, is_user_code, is_user_function, library_of


def library_running(frame: FrameType) -> str:
    """The library whose code a frame runs."""
    return library_of(str(frame.f_globals.get("__name__") or "library"))


def entry(frame: FrameType) -> tuple[str, FrameType]:
    """The name and the frame of the call by which a library was entered, on the way to `frame`.

    The name is that of an object's class, such as `SFTTrainer`, or of a function. Decorators are passed over.
    """
    if is_standard(library_running(frame)):  # Such as a pool, which was given the method to call.
        return library_running(frame), frame
    outer = _outermost(frame)
    return _public_name(outer) or library_running(frame), outer


def method_entered(frame: FrameType) -> str:
    """The name of the method or function by which a library was entered, on the way to `frame`."""
    return _outermost(frame).f_code.co_name


def _outermost(frame: FrameType) -> FrameType:
    """The outermost frame with a public name that runs the same library as `frame`, below the user's code."""
    library, found = library_running(frame), frame
    while frame.f_back and not is_user_code(frame := frame.f_back):
        if library_running(frame) == library and _public_name(frame):
            found = frame
    return found


def _public_name(frame: FrameType) -> str:
    """The class of a method's object, or the name of a module's function. Empty for other code."""
    code = frame.f_code
    first = code.co_varnames[0] if code.co_argcount else ""
    if first in ("self", "cls") and (owner := frame.f_locals.get(first)) is not None:
        return owner.__name__ if isinstance(owner, type) else type(owner).__name__
    return code.co_name if code.co_name in frame.f_globals else ""


def function_label(function: Any, method: str) -> str:
    """A word for the function that a library gives to `method`, such as `tokenize_fn`.

    A lambda or a private wrapper goes by the variable in which it holds the function that it wraps, if it has one.
    """
    name = str(getattr(function, "__name__", type(function).__name__))
    if name.startswith(("_", "<")) and inspect.isfunction(function) and not is_user_function(function):
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                held = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
            if inspect.isfunction(held) or (callable(held) and variable.endswith(("func", "fn", "function"))):
                return variable
    return method if name == "<lambda>" else name.strip("_") or method
