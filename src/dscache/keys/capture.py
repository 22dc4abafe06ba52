"""From a function and its options to a recipe."""

from __future__ import annotations

import functools
import gc
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

from dscache import muting
from dscache.code import modules, origin, source
from dscache.code.lineage import Lineage
from dscache.code.secrets import secrets_in
from dscache.errors import BadValue
from dscache.files import digest_json
from dscache.keys import lazy, state
from dscache.keys.graph import Element, is_importable
from dscache.keys.outline import outline
from dscache.keys.recipe import Ingredient, Recipe
from dscache.keys.slots import Absent, forget_replaced_fills
from dscache.keys.values import HashFuncs, check_hashers
from dscache.keys.walk import STEP, Walk, qualified
from dscache.observe import reads
from dscache.observe.reads import Read
from dscache.report import Change

Root = tuple[str, str, str, Any]  # Kind, name, label, value.
_outlines: dict[tuple[str, str, str], dict[str, str]] = {}


class Capture:
    """A recipe, together with the live objects that it was made from.

    `notes` are sentences for the verdict. `unmatched` has the `ignore=` names that match nothing, with the closest
    ones. `reads` were made when a lazy value was loaded, and the function relies on them without repeating them.
    """

    def __init__(self, walk: Walk, ignore: Sequence[str]) -> None:
        self._walk = walk
        self._watcher = state.Watcher(walk, ignore)
        lineage = _lineage(walk)
        reached = tuple(sorted(name for name in walk.modules | lineage.modules if name and qualified(name, "")))
        self.recipe = Recipe(walk.key(), tuple(_ingredients(walk)), reached)
        self.notes = tuple(dict.fromkeys([*_notes(walk, reached), *lineage.notes()]))
        self.unmatched = walk.ignored.unmatched(walk.strings, walk.stored, bool(walk.names & {"environ", "getenv"}))
        self.reads = tuple(dict.fromkeys(read for fill in walk.fills.values() if fill.stands for read in fill.reads))
        walk.hasher.release()

    @property
    def has_caches(self) -> bool:
        return bool(self._walk.noted["cache"])

    @property
    def writes_to_open_file(self) -> bool:
        return bool(self._walk.noted["sink"])

    def clear_caches(self) -> None:
        """Empty the user's `functools` caches: they are not in the key, and may have been filled under old settings."""
        for cache in self._walk.noted["cache"]:
            if not is_importable(cache):
                cache.cache_clear()
        for slot in self._walk.noted["property"]:
            slot.set(Absent)

    def changed(self, reads: Sequence[Read] = ()) -> list[str]:
        """The names of captured state that has changed. `reads` are those that a lazy value may have come from."""
        with _hashing():
            return self._watcher.changed(reads)

    def looks_unchanged(self) -> bool:
        """Whether nothing captured has changed since the last check. False in any doubt.

        It changes nothing, so another thread may ask while the function is in the middle of a call.
        """
        try:
            with muting.unobserved():
                return self._watcher.looks_unchanged()
        except Exception:
            return False


def describe(
    function: Any,
    options: Mapping[str, object],
    *,
    ignore: Iterable[str] = (),
    depends_on: Iterable[object] = (),
    hash_funcs: HashFuncs | None = None,
    new_fingerprint: str | None = None,
) -> Capture:
    """The recipe of calling `function` with `options`. Raises `UnhashableError`."""
    check_hashers(hash_funcs or {})
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    digest_module.cache_clear()
    with _hashing():
        if new_fingerprint is None:
            roots: list[Root] = [("value", _name_of(function), STEP, function)]
        else:
            roots = [("option", "new_fingerprint", STEP, new_fingerprint)]
            options = {name: value for name, value in options.items() if name not in ("fn_kwargs", "gen_kwargs")}
        roots += [("option", name, f"option {name}", options[name]) for name in sorted(options)]
        roots += [_dependency(index, value) for index, value in enumerate(depends_on)]
        has_dependencies = any(label.startswith("dependency") for _, _, label, _ in roots)
        names = ["getattr"] if has_dependencies else []
        capture = Capture(_walk(roots, ignore, hash_funcs, origin.project_root(), names), ignore)
    if new_fingerprint is not None:
        capture.unmatched = {}
    return capture


def fingerprint(obj: object) -> str:
    """The deep hash of any object: its content, and the code and values that it reaches. Equal across processes.

    >>> dscache.fingerprint({"b", "a"}) == dscache.fingerprint({"a", "b"})
    True
    """
    names = () if type(obj) is FunctionType else ("getattr",)
    with _hashing():
        return _walk([("value", _name_of(obj), STEP, obj)], (), None, None, names).key()


@functools.cache  # Emptied for each step, so that a module is hashed once and not for every row.
def digest_module(name: str) -> str:
    """All of a module that a function imports while it runs, or `module:name` for a class that it unpickles."""
    try:
        module = pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except Exception:
        return reads.MISSING
    return _walk([("value", name, "the module", module)], (), None, origin.project_root(), {"getattr"}).key()


def _explain_module(read: Read) -> Change:
    return Change("function", read.name, "the function imports this module while it runs")


reads.register("module", digest_module, _explain_module)


@contextmanager
def _hashing() -> Iterator[None]:
    is_collecting = gc.isenabled()
    gc.disable()  # Collecting finds nothing here, and doubles the time for a large graph of objects.
    try:
        with muting.unobserved():
            yield
    finally:
        if is_collecting:
            gc.enable()


def _walk(
    roots: list[Root], ignore: Sequence[str], hash_funcs: HashFuncs | None, root: str | None, names: Iterable[str] = ()
) -> Walk:
    """`names` count as mentioned. With "getattr" among them, any member of a class may be used."""
    forget_replaced_fills()
    refused: set[tuple[int, Any]] = set()
    while True:
        walk = Walk(ignore, hash_funcs, root)
        walk.refused, walk.step_name, walk.names = refused, roots[0][1], set(names)
        for kind, name, label, value in roots:
            if not (name.endswith("_kwargs") and walk.ignored.matches(name)):
                walk.start(kind, name, label, value)
        walk.finish()
        if (outdated := lazy.outdated_fills(walk, ignore)) <= refused:
            return walk
        refused = refused | outdated


def _name_of(value: Any) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    if type(value) is FunctionType:
        return qualified(value.__module__, value.__qualname__)
    return type(value.__self__ if type(value) is MethodType else value).__name__


def _dependency(index: int, value: object) -> Root:
    if not isinstance(value, PurePath):
        return "option", f"depends_on[{index}]", f"dependency {index}", value
    if (digest := reads.content(os.fspath(value))) == reads.MISSING:
        raise BadValue(
            f"depends_on names {value}, which does not exist. A Path stands for a file's or folder's content."
        )
    return (
        "file",
        reads.shown(reads.name_of(os.fspath(value))),
        f"dependency {index}",
        bytes.fromhex(digest_json(digest)),
    )


def _ingredients(walk: Walk) -> Iterator[Ingredient]:
    groups: dict[str, list[Element]] = {}
    for element in walk.elements.values():
        if element.kind != "method" and not _is_mere_name(element):
            groups.setdefault(element.label.removesuffix(" defaults"), []).append(element)
    secrets = secrets_in(modules.user_namespaces())
    yield from (_ingredient(label, elements, walk, secrets) for label, elements in groups.items())
    for name, element in walk.libraries.items():
        if version := element.digest:
            yield Ingredient(
                "library", name, version, element.route, version, "", 0, element.label, {"": version}, {"": version}
            )


def _is_mere_name(element: Element) -> bool:
    """A variable that only names one of the user's functions, classes or modules says nothing of its own."""
    if element.kind != "value" or not isinstance(element.subject, FunctionType | type | ModuleType):
        return False
    is_same = element.slot is None or element.slot.key == element.subject.__name__.rpartition(".")[2]
    return element.subject is Absent or (is_same and (bool(element.uses) or isinstance(element.subject, ModuleType)))


def _ingredient(label: str, elements: list[Element], walk: Walk, secrets: list[str]) -> Ingredient:
    first, entries = elements[0], dict[str, str]()
    for element in elements:
        entries |= _outline(element, walk, secrets) if element.node and element.kind != "file" else {}
    text, where = entries.get("", "").partition("\0")[0], ""
    if first.kind == "function":
        code = first.subject.__code__
        found = source.source_of(code)
        text = found.text.replace(walk.root, origin.PROJECT) if walk.root else found.text
        is_file = found.line and code.co_filename == first.subject.__globals__.get("__file__")
        where = f"{os.path.basename(code.co_filename)}:{found.line}" if is_file else ""
    digests = {element.id.removeprefix(label): element.digest for element in elements}
    seconds = sum(element.seconds for element in elements)
    digest = digest_json(sorted(digests.items()))
    return Ingredient(first.kind, first.name, digest, first.route, text, where, seconds, label, digests, entries)


def _outline(element: Element, walk: Walk, secrets: list[str]) -> dict[str, str]:
    key = element.name, element.at, element.digest
    if key not in _outlines:
        if len(_outlines) > 2000:
            _outlines.clear()
        _outlines[key] = outline(element.name, element.at, element.subject, walk.hasher, walk.root, secrets)
    return _outlines[key]


def _lineage(walk: Walk) -> Lineage:
    lineage = Lineage()
    for element in walk.code_elements:
        if element.kind == "function":
            lineage.add_function(element.subject)
    lineage.add_values(element.subject for element in walk.elements.values() if element.slot is None)
    return lineage


def _notes(walk: Walk, reached: Sequence[str]) -> Iterator[str]:
    for module in filter(None, map(sys.modules.get, reached)):
        if (found := modules.state_of(module)) and found.state == "edited":
            fix = f"Fix the {found.detail}, then run" if found.detail else "Run"
            yield (
                f"{os.path.basename(found.path)} is newer than the loaded code, so the step uses the old code."
                f" {fix} %dscache reload, or restart."
            )
    for element in walk.code_elements:
        if element.kind == "function" and modules.is_superseded(element.subject.__code__):
            yield (
                f"{element.name} is from before its module was reloaded, so the step uses its old code."
                " Import it again, or run the cell that made the object that holds it."
            )
    for fill in walk.fills.values():
        if not fill.stands:
            yield (
                f"{lazy.name_of(fill.slot, walk)} was loaded before the latest changes, and the step uses it as it is."
                " Set it to None to load it again."
            )
    if walk.noted["random"]:
        yield (
            "The function uses a global random generator, so a hit keeps the earlier draws."
            ' For new ones, use --refresh (mode="refresh").'
        )
