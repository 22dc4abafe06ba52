"""Tells the user's code from libraries, and finds a library's version and the project's folder."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType, ModuleType
from typing import Any

from dscache.code import distributions
from dscache.code.distributions import Distribution

OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
PROJECT = "<project>"
_STANDARD = tuple({os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep})
_SITE = re.compile(r".*[\\/](?:site|dist)-packages(?=[\\/])")
_adopted_root: list[str] = []
_own_roots: set[str] = set()  # The installed packages and modules that are known to be the user's.


def is_user_code(frame: FrameType) -> bool:
    """Whether a frame runs the user's code: a cell, a script, or a module that is no library's."""
    return _is_user(frame.f_code.co_filename, frame.f_globals)


def is_user_function(function: FunctionType) -> bool:
    return _is_user(function.__code__.co_filename, function.__globals__)


def _is_user(filename: str, namespace: dict[str, Any]) -> bool:
    if filename.startswith("<") and not filename.startswith("<frozen "):
        filename = namespace.get("__file__") or filename  # Generated code belongs to the module that it runs in.
    return is_user_file(filename)


def is_user_class(cls: type) -> bool:
    name = module_of(cls)
    if not cls.__flags__ & HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE:  # Written in C.
        return False
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    if module is not None and is_user_module(module):
        return True
    if module is not None and vars(module).get(cls.__name__) is cls:
        return False
    # `type(...)` and `make_dataclass` give a class the name of whichever module made it.
    methods = [member for member in vars(cls).values() if type(member) is FunctionType]
    if module is None:
        return not methods or any(map(is_user_function, methods))
    if name in ("types", "abc", "typing"):
        return True
    return name == "builtins" and any(map(is_user_function, methods))


def is_user_module(module: ModuleType) -> bool:
    namespace = vars(module)
    name = str(namespace.get("__name__"))
    if name in ("__main__", "__mp_main__"):
        return True
    if isinstance(file := namespace.get("__file__"), str):
        return is_user_file(file)
    if folders := list(namespace.get("__path__") or ()):
        return any(is_user_file(os.path.join(folder, "")) for folder in folders)
    top = name.partition(".")[0]
    if top != name and top in sys.modules:
        return is_user_module(sys.modules[top])
    return top not in sys.stdlib_module_names and not top.startswith(("_", "cython", "pybind"))


@lru_cache(maxsize=1 << 14)
def is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith("<frozen ")
    path = os.path.abspath(filename)
    if path.startswith(OWN) or is_in_python(path):
        return False
    site = _SITE.match(path)
    folders = [site[0]] if site else [entry for entry in sys.path if entry and path.startswith(entry + os.sep)]
    tops = [(folder, _top_name(path[len(folder) + 1 :])) for folder in folders]
    for top in tops:
        _look_for_own_roots(*top)
    inside = path + os.sep  # A namespace package is the user's if one of theirs lies in it.
    if any(inside.startswith(root + os.sep) or root.startswith(inside) for root in tuple(_own_roots)):
        return True
    return not site and not any(_owner(*top) for top in tops)


@lru_cache(maxsize=4096)
def _look_for_own_roots(folder: str, _top: str) -> None:
    """Record the packages in a folder that count as the user's code.

    It runs once for each top-level name, since a package may be installed while the process runs.
    """
    _own_roots.update(distributions.users_roots(folder))


def own_roots() -> list[str]:
    """The paths of the installed packages and modules that count as the user's code."""
    return sorted(_own_roots)


def adopt_own_roots(roots: list[str]) -> None:
    """Make a worker count the same installed packages as the user's code as the sender does."""
    if not _own_roots.issuperset(roots):
        _own_roots.update(roots)
        is_user_file.cache_clear()


def is_in_python(path: str) -> bool:
    """Whether an absolute path lies in the standard library."""
    return path.startswith(_STANDARD) and "-packages" not in path


def is_installed(path: str) -> bool:
    """Whether an absolute path lies in Python, dscache or a folder of installed packages."""
    return path.startswith((OWN, *_STANDARD)) or ("-packages" in path and bool(_SITE.match(path)))


def _top_name(relative: str) -> str:
    return re.split(r"[\\/.]", relative)[0]


def module_of(cls: type) -> str:
    name = getattr(cls, "__module__", None)
    return name if isinstance(name, str) else "builtins"  # Cython's own types have a descriptor there.


def is_standard(module_name: str) -> bool:
    return module_name.partition(".")[0] in sys.stdlib_module_names


def locate(top: str) -> str | None:
    """The file or folder of a top-level module, without importing it."""
    if module := sys.modules.get(top):
        namespace = vars(module)
        return namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    finders: list[Any] = [*sys.meta_path]
    for finder in finders:
        with suppress(Exception):
            if spec := finder.find_spec(top, None):
                return spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    return None


def library_of(module_name: str) -> str:
    """The name under which a module's version counts: its top package, or the one below a shared namespace."""
    top, *rest = module_name.split(".")
    place = locate(top) if rest else None
    return f"{top}.{rest[0]}" if place and os.path.isdir(place) else top


def installed_version(library: str) -> str:
    place = _installed_at(library)
    return place[1].partition("-")[2].removesuffix(".dist-info") if place else "not installed"


def distribution_of(library: str) -> Distribution | None:
    """The distribution that installed a library, or None if no installer has recorded its files."""
    place = _installed_at(library)
    return distributions.at(*place) if place and place[1] else None


def _installed_at(library: str) -> tuple[str, str] | None:
    """The folder that a library is imported from, and its `.dist-info` entry there or ""."""
    place = locate(library.partition(".")[0])
    if place is None:
        return None
    folder = os.path.dirname(place)
    if os.path.basename(place).startswith("__init__."):
        folder = os.path.dirname(folder)
    return folder, _owner(folder, library.replace(".", "/"))


def variables_of(module_name: str) -> dict[str, Any]:
    """The globals of a module, or an empty dict if it is not loaded."""
    return getattr(sys.modules.get(module_name), "__dict__", {})


def loaded_version(library: str) -> str:
    version = variables_of(library).get("__version__")
    return str(version) if isinstance(version, str) else ""


def _owner(folder: str, package: str) -> str:
    """The `.dist-info` entry of `folder` that installed `package`, or ""."""
    try:
        return _search(folder, package, os.stat(folder).st_mtime_ns)
    except OSError:
        return ""


@lru_cache(maxsize=4096)
def _search(folder: str, package: str, _changed: int) -> str:
    entries = sorted(entry for entry in os.listdir(folder) if entry.endswith(".dist-info"))
    wanted = package.lower().replace("/", "_")
    if named := [entry for entry in entries if entry.lower().startswith(wanted + "-") and _SITE.match(folder + os.sep)]:
        return named[-1]
    listed = re.compile(rf"^{re.escape(package)}[/.]".encode(), re.MULTILINE)
    # Reading every RECORD is slow, so the likely ones go first: pillow for PIL, scikit_learn for sklearn.
    for entry in sorted(entries, key=lambda entry: (wanted[-4:] not in entry.lower(), entry[0] != wanted[:1])):
        with suppress(OSError), open(os.path.join(folder, entry, "RECORD"), "rb") as record:
            if listed.search(record.read()):
                return entry
    return ""


def project_root() -> str:
    """The repository around the running script or the working folder, or else that folder itself."""
    if _adopted_root:
        return _adopted_root[0]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return (isinstance(script, str) and _root_around(script)) or _root_of(os.getcwd())


@lru_cache(maxsize=64)
def _root_around(script: str) -> str | None:
    is_users = script.endswith(".py") and is_user_file(script) and not is_installed(script)
    return _root_of(os.path.dirname(os.path.abspath(script))) if is_users else None


def adopt_root(root: str) -> None:
    """Make a worker use the sender's project folder, so that it names paths the same way."""
    _adopted_root[:] = [root]


@lru_cache(maxsize=64)
def _root_of(start: str) -> str:
    folder, home = start, os.path.expanduser("~")
    while folder not in (home, os.path.dirname(folder)):
        if any(os.path.lexists(os.path.join(folder, mark)) for mark in (".git", "pyproject.toml")):
            return folder
        folder = os.path.dirname(folder)
    return start if start != os.path.dirname(start) else PROJECT


def portable(path: str, root: str) -> str:
    """`path` with `<project>` in place of the project's folder, if it lies in there."""
    if path.startswith(root) and path[len(root) : len(root) + 1] in ("", os.sep):
        return PROJECT + path[len(root) :].replace(os.sep, "/")
    return path
