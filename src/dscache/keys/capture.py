"""The entry to `keys`: makes the recipe of a function and its options, and checks the function for state later."""

from __future__ import annotations

import functools
import gc
import os
import pkgutil
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

from dscache import muting
from dscache.code import modules, origin
from dscache.code.followed import following
from dscache.code.lineage import Lineage
from dscache.display.report import Change
from dscache.errors import BadValue
from dscache.fs.files import digest_json
from dscache.keys import canonical
from dscache.keys.builder import KeyBuilder, Root
from dscache.keys.hash import aliases
from dscache.keys.hash.custom import HashFuncs, check_hashers
from dscache.keys.implicit import clock, library_reads, process_inputs, seeds, stale_reloads
from dscache.keys.ingredients import recipe_of
from dscache.keys.recipe import Recipe
from dscache.keys.state import loaded_once, rules, tables
from dscache.keys.state.advice import StateKind, advice, kind_of
from dscache.keys.state.getters import Getters
from dscache.keys.state.watcher import Watcher
from dscache.keys.walk.graph import KeyOptions
from dscache.keys.walk.ignoring import Ignored
from dscache.keys.walk.loaded import forget_unloaded, keeping_records
from dscache.keys.walk.walker import STEP, Walk, qualified
from dscache.observe import plugins, reads
from dscache.observe.reads import Read

_latest = threading.local()  # The capture of the step that this thread is planning.
_module_watchers: dict[str, Watcher] = {}  # Of the modules that the step imports by name.


@dataclass(frozen=True)
class _Built:
    """A finished walk, with what the rules that added to it have found."""

    walk: Walk
    getters: Getters
    notes: list[str]
    seeds: list[tuple[str, seeds.Seed]]


def _build(builder: KeyBuilder, libraries: Sequence[str] | None = None) -> _Built:
    """Walk, and apply each rule that adds something which no code names.

    Settings, seeds and registries count only for a step, which gives `libraries` even if it has none.
    """
    forget_unloaded()
    for walk in builder.walks():
        getters = Getters(walk, builder.digest)
        getters.add_to_key()
        notes = [*getters.notes, *stale_reloads.add_to_key(walk, builder.digest)]
        seeded = [] if libraries is None else process_inputs.add_to_key(walk, libraries)
    return _Built(walk, getters, notes, seeded)


class Capture:
    """A step's recipe, together with the live objects that it was made from.

    `notes` are sentences for the verdict. `unmatched` has each `ignore=` name that matches nothing, with similar names
    that would.
    """

    def __init__(self, builder: KeyBuilder, libraries: Sequence[str], followed: Sequence[str]) -> None:
        self._builder, self._libraries, self._followed = builder, libraries, followed
        self.ignore = tuple(builder.options.ignore)
        self.keywords: Sequence[str] = ()  # The keyword arguments that each call gets from its input.
        self._built = built = _build(builder, libraries)
        self._walk = walk = built.walk
        self._watcher = Watcher(walk, built.getters)
        self._key_once_set_up = b""
        lineage, key = _lineage_of(walk), walk.key()
        self._undated = recipe_of(walk, aliases.resolve(key.encode()).decode(), lineage.modules)
        self.clock = clock.use_in(walk, key)
        self.recipe = clock.dated(self._undated, clock.today_in(self.clock.zones))
        self.notes = tuple(dict.fromkeys([*_notes_on(walk, self.recipe.modules), *built.notes, *lineage.notes()]))
        self.unmatched = walk.ignored.unmatched(
            walk.found.strings, walk.found.stored, bool(walk.found.names & {"environ", "getenv"})
        )
        walk.release()
        self.activate()

    def activate(self) -> None:
        """Make this the capture that this thread's reads are checked against. The steps of a stream take turns."""
        _latest.capture = weakref.ref(self)

    def is_outdated(self) -> bool:
        """Whether the key has a date in it that is no longer today's."""
        return bool(self.clock.zones) and clock.today_in(self.clock.zones) != clock.date_of(self.recipe)

    @property
    def reads(self) -> tuple[Read, ...]:
        """The reads that every call depends on without making them.

        They are of installed packages, their settings, and the files that a value was loaded from before the step.
        """
        inherited = (
            read for loaded in self._walk.found.loaded.values() if not loaded.is_outdated for read in loaded.reads
        )
        with _hashing():
            packages = library_reads.of_packages(self._walk, self.recipe.modules, self.ignore)
            settings = library_reads.of_settings(self._walk, self.ignore)
            return tuple(dict.fromkeys([*inherited, *self._built.getters.reads(), *packages, *settings]))

    def canonical_digests(self) -> list[str]:
        """The step's canonical digest, and if the date counts, the one that it would have under `ignore=["clock"]`.

        They describe the captured values as they are now, so ask before the function is called.
        """
        with _hashing():
            found = None if self._followed else canonical.digest_of(self._walk, self.keywords)
        undated = found or digest_json(["as it is", self._undated.key])
        return [digest_json([undated, date]), undated] if (date := clock.date_of(self.recipe)) else [undated]

    def variant(self, **options: Any) -> Capture:
        """Describe the same step as it is now, with other `KeyOptions`. Raises `UnhashableError`."""
        builder = replace(self._builder, options=replace(self._builder.options, **options))
        try:
            with _hashing(), following(self._followed), keeping_records():
                other = Capture(builder, self._libraries, self._followed)
        finally:
            self.activate()
        other.keywords = self.keywords
        return other

    def ignores(self, names: Iterable[str]) -> bool:
        """Whether `ignore=` leaves out all the state with these names."""
        ignored = Ignored(self.ignore)
        return all(ignored.covers(name) for name in names)

    def kinds_of_state(self, names: Iterable[str]) -> set[StateKind]:
        return {kind_of(name, self._walk) for name in names}

    def matches(self, recipe: Recipe) -> bool:
        """Whether a recipe from another process has this key. The date may differ, as a step can run past midnight."""
        return clock.dated(self._undated, clock.date_of(recipe)).key == recipe.key

    @property
    def has_caches(self) -> bool:
        """Whether the function may keep what it has read: in a `functools` cache, or in a table of loaded values."""
        return bool(self._walk.found.noted["cache"]) or tables.may_be_in(self._walk)

    @property
    def has_limiters(self) -> bool:
        return self._walk.assumed.has_limiters

    @property
    def may_load_once(self) -> bool:
        """Whether the code has a cache, or sets something behind a test for emptiness, as it does to load a model."""
        effects = (effect for source in self._walk.sources().values() for effect in source.effects)
        return self.has_caches or any(is_guarded and name.startswith(".") for name, is_guarded in effects)

    def state_in_files(self, *, returned_nothing: bool) -> list[str]:
        """The state that no hash shows, given whether all of the function's calls returned None."""
        return rules.state_in_files(self._walk, returned_nothing=returned_nothing)

    def clear_caches(self) -> None:
        """Empty the `functools` caches that only hold memos, which may have been made under older settings."""
        self._built.getters.drop_memos()

    def changed(self, reads: Sequence[Read] = ()) -> list[str]:
        """The names of the captured values that have changed and are state.

        `reads` are those of the calls so far, which a newly loaded value may have come from.
        """
        with _hashing(), following(self._followed):
            known = len(self._watcher.set_up)
            names = self._watcher.changed(reads) or self._changed_in_modules(reads)
            seeds.keep(self._built.seeds)
            if names:
                aliases.ALIASES.pop(self._key_once_set_up, None)
            elif len(self._watcher.set_up) > known:  # The step's key is to stay what it was before that.
                self._key_once_set_up = _build(self._builder, self._libraries).walk.key().encode()
                aliases.replace({self._key_once_set_up: aliases.Alias(self._undated.key.encode())})
        return names

    def _changed_in_modules(self, reads: Sequence[Read]) -> list[str]:
        imported = [_module_watchers.get(read.name) for read in reads if read.kind == "module"]
        with following(()):  # As when they were hashed.
            names = [name for watcher in filter(None, imported) for name in watcher.changed(reads)]
        return [name for name in names if not self._walk.ignored.matches(name, name.rpartition(".")[0])]

    def looks_unchanged(self) -> bool:
        """Whether nothing captured has changed since the last check. False in any doubt.

        This records nothing, so another thread may ask while the function is in the middle of a call.
        """
        try:
            with muting.unobserved(), following(self._followed):
                return self._watcher.looks_unchanged()
        except Exception:
            return False

    def advice(self, names: Sequence[str]) -> str:
        """Sentences that tell the user what to do about the state with these names, and whether to ignore it."""
        return advice(names, self._walk)

    def digest_of_loaded(self, call: str) -> str:
        """The digest of what a getter's call, such as `get_model('small')`, gives now."""
        with _hashing(), following(self._followed):
            return self._built.getters.digest_of(call)


def describe(
    function: Any,
    options: Mapping[str, object],
    *,
    ignore: Iterable[str] = (),
    depends_on: Iterable[object] = (),
    hash_funcs: HashFuncs | None = None,
    new_fingerprint: str | None = None,
    libraries: Sequence[str] = (),
    followed: Sequence[str] = (),
) -> Capture:
    """Make the recipe of calling `function` with `options`. Raises `UnhashableError`.

    The settings of `libraries` count even if no code names them, as those of PIL do for a column of images. The code of
    the `followed` libraries counts as the user's does.
    """
    check_hashers(hash_funcs or {})
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    digest_module.cache_clear()
    _module_watchers.clear()
    library_reads.digest.cache_clear()
    plugins.forget()
    with _hashing(), following(followed):
        if new_fingerprint is None:
            roots: list[Root] = [("value", _name_of(function), STEP, function)]
        else:
            roots = [("option", "new_fingerprint", STEP, new_fingerprint)]
            options = {name: value for name, value in options.items() if name not in ("fn_kwargs", "gen_kwargs")}
        roots += [("option", name, f"option {name}", options[name]) for name in sorted(options)]
        roots += [_dependency(index, value) for index, value in enumerate(depends_on)]
        has_dependencies = any(label.startswith("dependency") for _, _, label, _ in roots)
        names = ["getattr"] if has_dependencies else []
        implied = libraries if new_fingerprint is None else ()
        builder = KeyBuilder(roots, KeyOptions(ignore, hash_funcs, origin.project_root()), names)
        capture = Capture(builder, implied, followed)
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
        return _build(KeyBuilder([("value", _name_of(obj), STEP, obj)], names=names)).walk.key()


@functools.cache  # Emptied for each step, so that a module is hashed once and not for every row.
def digest_module(name: str) -> str:
    """Hash all of a module that a function imports by name, or the class `module:name` that it unpickles."""
    try:
        module = pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except Exception:
        return reads.MISSING
    builder = KeyBuilder([("value", name, "the module", module)], KeyOptions(root=origin.project_root()), ["getattr"])
    walk = builder.plain_walk()
    _module_watchers[name] = Watcher(walk, Getters(walk, builder.digest))
    return walk.key()


def _explain_module(read: Read) -> Change:
    return Change("function", read.name, "the function imports this module while it runs")


def _digest_loaded(call: str) -> str:
    capture = _latest.capture() if hasattr(_latest, "capture") else None
    return capture.digest_of_loaded(call) if capture else reads.MISSING


def _explain_loaded(read: Read) -> Change:
    return Change("value", read.name, "what it gives differs from what was loaded before the stored calls")


reads.register("module", digest_module, _explain_module)
reads.register("loaded", _digest_loaded, _explain_loaded)


@contextmanager
def _hashing() -> Iterator[None]:
    """A block in which reads are not recorded and the garbage collector is off."""
    is_collecting = gc.isenabled()
    gc.disable()  # Collecting finds nothing here, and doubles the time for a large graph of objects.
    try:
        with muting.unobserved():
            yield
    finally:
        if is_collecting:
            gc.enable()


def _name_of(value: Any) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    if type(value) is FunctionType:
        return qualified(value.__module__, value.__qualname__)
    return type(value.__self__ if type(value) is MethodType else value).__name__


def _dependency(index: int, value: object) -> Root:
    """The root for one item of `depends_on`. A `Path` stands for the content of its file or folder."""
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


def _lineage_of(walk: Walk) -> Lineage:
    """Trace the walk's functions and arguments back to the modules that their values came from."""
    lineage = Lineage()
    for element in walk.found.code_elements:
        if element.kind == "function":
            lineage.add_function(element.subject)
    lineage.add_values(element.subject for element in walk.found.elements.values() if element.slot is None)
    return lineage


def _notes_on(walk: Walk, reached: Sequence[str]) -> Iterator[str]:
    """Yield the verdict's warnings about edited modules, old code, outdated loaded values and random draws."""
    for module in filter(None, map(sys.modules.get, reached)):
        if (found := modules.state_of(module)) and found.state == "edited":
            fix = f"Fix the {found.detail}, then run" if found.detail else "Run"
            yield (
                f"{os.path.basename(found.path)} is newer than the loaded code, so the step uses the old code."
                f" {fix} %dscache reload, or restart."
            )
    for element in walk.found.code_elements:
        if element.kind == "function" and modules.is_superseded(element.subject.__code__):
            yield (
                f"{element.name} is from before its module was reloaded, so the step uses its old code."
                " Import it again, or run the cell that made the object that holds it."
            )
    for loaded in walk.found.loaded.values():
        if loaded.is_outdated:
            yield (
                f"{loaded_once.name_of(loaded.place, walk)} was loaded before the latest changes, and the step uses it"
                " as it is. Set it to None to load it again."
            )
    if walk.found.noted["random"]:
        yield (
            "The function uses a global random generator, so a hit keeps the earlier draws."
            ' For new ones, use --refresh (mode="refresh").'
        )
