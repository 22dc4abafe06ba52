"""Finds the settings inside libraries that the user's source assigns to or fills, such as `lib.config.WIDTH = 4`."""

from __future__ import annotations

import pkgutil
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any

from dscache.code import modules, origin, trees
from dscache.display.secrets import is_secret_name
from dscache.keys.walk import members
from dscache.observe.packages import PLUMBING

_FILLING = r"\[.*\] *=(?!=)|\.(?:add|append|clear|discard|extend|insert|pop|remove|update)\("
_CHANGE = re.compile(rf"^[ \t]*([A-Za-z_][\w.]*?)(?: *[-+|]?=(?!=)|({_FILLING}))", re.MULTILINE)
_FROM = re.compile(r"^[ \t]*from +([\w.]+) +import +(.+)", re.MULTILINE)
_RUNS_STEPS = {"datasets", "IPython", *PLUMBING}


def made() -> dict[str, Any]:
    """The present value of each such setting, under a name of the form `module:attribute`."""
    found: dict[str, Any] = {}
    for namespace in modules.user_namespaces():
        for module, root, path in (place for text in trees.texts_of(namespace) for place in _places(text)):
            owner = sys.modules.get(module) if module else namespace.get(root)
            found.update(_setting(owner, path))
    return found


def make(name: str, value: Any) -> None:
    """Set one of those settings in a worker.

    A container is filled in place, as the library may hold it elsewhere too.
    """
    module, _, path = name.partition(":")
    inner, _, attribute = path.rpartition(".")
    old = getattr(owner := pkgutil.resolve_name(f"{module}:{inner}"), attribute, None)
    if type(old) is type(value) is list:
        old[:] = value
    elif isinstance(old, dict | set) and type(old) is type(value):
        old.clear()
        old.update(value)
    else:
        setattr(owner, attribute, value)


@lru_cache(maxsize=4096)
def _places(text: str) -> list[tuple[str, str, list[str]]]:
    """What a source text assigns to or fills.

    Each is a module's name or else a variable, and the attributes below it.
    """
    imported = {name: module for module, names in _FROM.findall(text) for name in re.findall(r"\w+", names)}
    found = []
    for target, is_filled in dict.fromkeys((target, bool(filling)) for target, filling in _CHANGE.findall(text)):
        root, *path = target.split(".")
        if root in imported and (path or is_filled):
            found.append((imported[root], "", [root, *path]))
        if path:
            found.append(("", root, path))
    return found


def _setting(owner: Any, path: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of the setting at `path`, if that leads through a library's module to plain data."""
    module, inside = None, list[str]()
    for name in path:
        if issubclass(type(owner), ModuleType):
            module, inside = owner, []
        if module is None or name not in (attributes := _attributes(owner)):
            return
        owner = attributes[name]
        inside.append(name)
    if module is None or type(owner) not in members.DATA or is_secret_name(path[-1]) or origin.is_user_module(module):
        return
    if not origin.is_standard(module.__name__) and module.__name__.partition(".")[0] not in _RUNS_STEPS:
        yield f"{module.__name__}:{'.'.join(inside)}", owner


def _attributes(owner: Any) -> Any:
    try:
        return vars(owner)
    except TypeError:
        return {}
