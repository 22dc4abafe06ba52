"""Adds to a key what the process holds for the function: patched libraries, registries, settings and seeds."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import origin, trees
from dscache.keys.hash import adapters
from dscache.keys.implicit import process_settings, registries, seeds
from dscache.keys.implicit.registries import Registry
from dscache.keys.implicit.seeds import Seed
from dscache.keys.walk import members
from dscache.keys.walk.walker import Walk

_LARGEST_TABLE = 512  # A larger dict is data, and no place to register code.
_SEEDS_ITSELF = {"manual_seed", "seed", "seed_everything", "set_seed"}
# What is put into these serves logging, tests or the running of steps. It counts only where code names it.
_PLUMBING = [
    "builtins",
    "datasets",
    "dscache",
    "fcntl",
    "filelock",
    "io",
    "logging",
    "os",
    "pathlib",
    "pyarrow",
    "shutil",
    "signal",
    "socket",
    "subprocess",
    "sys",
    "tempfile",
    "threading",
    "time",
    "tqdm",
    "warnings",
]


def add_to_key(walk: Walk, implied: Iterable[str]) -> list[tuple[str, Seed]]:
    """Add all that the walk's code may depend on.

    Returns the global generators that it draws from, with their seeds.
    """
    _add_patches(walk)
    _add_registry_entries(walk)
    _add_settings(walk, implied)
    for generator in _indirect_draws(walk):
        walk.note("random", generator)
    return _add_seeds(walk)


def _add_settings(walk: Walk, implied: Iterable[str]) -> None:
    """Add the changed settings of the libraries that are reached or `implied`, as PIL is by a column of images."""
    reached = {name for name in (*walk.found.libraries, *implied) if not walk.ignored.matches(name)}
    for setting in process_settings.SETTINGS:
        is_unused = setting.only_for and walk.found.names.isdisjoint(setting.only_for)
        if is_unused or reached.isdisjoint(setting.counts_with):
            continue
        for option, value in sorted(setting.changed().items()):
            name = f"{setting.name}{'.' if setting.name == setting.module else ' '}{option}".strip()
            if not _sets_itself(walk, setting, option) and not walk.ignored.matches(name):
                walk.add_to_key("value", name, f"setting {name}", value)


def _sets_itself(walk: Walk, setting: process_settings.Setting, option: str) -> bool:
    """Whether the step's own code sets an option, so that its earlier value does not matter."""
    word = option.rpartition(".")[2]
    if word in walk.found.stored:
        return True
    texts = (source.text for source in walk.sources().values())
    return not walk.found.names.isdisjoint(setting.setters) and any(re.search(rf"\b{word}", text) for text in texts)


def _add_patches(walk: Walk) -> None:
    """Add the user's functions that lie in a library's module or classes, where the library may call them."""
    for name in sorted(walk.found.library_modules):
        for owner, key, value in patches_in(name):
            place = f"{name}.{owner.__name__}.{key}" if isinstance(owner, type) else f"{name}.{key}"
            if not walk.has_hashed(value) and not walk.ignored.matches(place, name):
                counted = _users_entries(value) or value
                walk.add_to_key("value", place, f"patch {place}", counted)


def patches_in(name: str) -> list[tuple[Any, str, Any]]:
    """The owner, name and value of each patch in a library's module, and of each table there with the user's code."""
    if name.partition(".")[0] in _PLUMBING or not isinstance(module := sys.modules.get(name), ModuleType):
        return []
    inside = dict(sorted(vars(module).items()))
    found: list[tuple[Any, str, Any]] = [
        (module, key, it) for key, it in inside.items() if members.is_patch(it, name, key)
    ]
    classes = (it for it in inside.values() if issubclass(type(it), type) and members.belongs_to(it, name))
    for owner in (module, *dict.fromkeys(classes)):
        found += [(owner, key, it) for key, it in sorted(vars(owner).items()) if key[0] != "_" and _users_entries(it)]
    return found


def _users_entries(table: Any) -> dict[Any, Any]:
    if type(table) is not dict or len(table) > _LARGEST_TABLE:
        return {}
    return {key: value for key, value in table.items() if type(value) is FunctionType and members.is_users(value)}


def _indirect_draws(walk: Walk) -> Iterator[str]:
    """Yield the global generators that libraries draw from on the function's behalf, as dropout does."""
    text = "\n".join(source.text for source in walk.sources().values())
    if (
        walk.found.libraries.keys() & {"pandas", "scipy"}
        and walk.found.names & {"sample", "rvs"}
        and "random_state" not in text
    ):
        yield "numpy"
    classes = {type(value) for value in walk.hasher.hashed()} if "torch" in walk.found.libraries else set()
    is_augmenting = any(
        it.__name__.startswith(("Random", "ColorJitter")) and "torch" in origin.module_of(it) for it in classes
    )
    layers = (layer for layer in walk.found.noted["training"] if id(layer) not in walk.assumed.set_up)
    has_dropout = any("Dropout" in type(layer).__name__ and getattr(layer, "p", 0) for layer in layers)
    if is_augmenting or has_dropout or re.search(r"do_sample\W+True", text):
        yield "torch"


def _add_seeds(walk: Walk) -> list[tuple[str, Seed]]:
    """Add the seed of each global generator that is drawn from, unless the function sets the seed itself."""
    called = {
        name.removesuffix("()") for source in walk.sources().values() for name, _ in source.effects if "(" in name
    }
    if called & _SEEDS_ITSELF:
        return []
    generators = sorted({_generator_of(use, walk) for use in walk.found.noted["random"]} - {""})
    found = [(generator, seeds.seed_of(generator)) for generator in generators]
    for generator, seed in found:
        if seed is not None and not walk.ignored.matches(f"{generator}.seed"):
            walk.add_to_key("value", f"{generator}.seed", f"seed of {generator}", seed)
    return found


def _generator_of(use: Any, walk: Walk) -> str:
    """The name of the global generator behind a dotted name or a generator object.

    For an object it is "" unless the code names a way to draw from it.
    """
    if type(use) is str:
        return use.partition(".")[0]
    is_drawn_from = "rvs" in walk.found.names or not walk.found.names.isdisjoint(
        name for name in dir(use) if name[0] != "_"
    )
    return adapters.global_generator(use).partition(":")[0].partition(".")[0] if is_drawn_from else ""


def _add_registry_entries(walk: Walk) -> None:
    for registry in registries.in_use():
        for name, value in sorted(registry.added().items(), key=lambda entry: entry[0]):
            label = f"{registry.name} {name}"
            if _may_use(walk, registry, name, value) and not walk.ignored.matches(label, name, registry.name):
                walk.add_to_key("value", label, f"entry {label}", value)


def _may_use(walk: Walk, registry: Registry, name: str, value: Any) -> bool:
    """Whether the reached code may look up this entry of a registry."""
    if registry is registries.SUBCLASSES:
        return _tests_for(walk, *value)
    if registry is registries.OVERLOADS:
        is_counted = walk.has_hashed(value[-1])  # With its dispatcher, where code holds that.
        return origin.library_of(value[0]) in walk.found.libraries and not is_counted
    if _adds_itself(walk, registry, name):
        return False
    if not {*walk.found.libraries, *walk.found.names}.isdisjoint(registry.used_by):
        return True
    if not registry.keywords:
        return False
    is_default = name in ("excel", "strict") and not walk.found.names.isdisjoint(
        {*registry.places, "DictReader", "DictWriter"}
    )
    return is_default or _spelled(name) in map(_spelled, _strings(walk)) or _chooses_while_running(walk, registry)


def _adds_itself(walk: Walk, registry: Registry, name: str) -> bool:
    """Whether the step's own code registers an entry. That code is in the key, so the entry need not be."""
    words, texts = (
        re.findall(r"\w+", name.lower())[-1:],
        (source.text for source in walk.sources().values()),
    )
    return any(re.search(registry.adding, text) and all(word in text.lower() for word in words) for text in texts)


def _tests_for(walk: Walk, base: type, cls: type) -> bool:
    """Whether code may test `cls` against an abstract base: it names that base or one above it.

    If `cls` is the user's, it must be reached too.
    """
    is_named = any(it.__name__ in walk.found.names or walk.has_hashed(it) for it in base.__mro__[:-1])
    return is_named and (walk.has_hashed(cls) or not origin.is_user_class(cls))


def _strings(walk: Walk) -> set[str]:
    values = (element.subject for element in walk.found.elements.values())
    return {
        it for it in (*walk.found.strings, *values, *walk.found.keywords.values()) if type(it) is str and len(it) < 64
    }


def _spelled(name: str) -> str:
    return name.lower().replace("-", "_")


def _chooses_while_running(walk: Walk, registry: Registry) -> bool:
    """Whether a call picks an entry of a registry by a name that is not a constant."""
    definitions = (trees.definition(element.subject) for element in walk.sources())
    for call in (node for tree in definitions if tree for node in ast.walk(tree) if isinstance(node, ast.Call)):
        first = registry.places.get(trees.last_name(call.func), len(call.args))
        if trees.last_name(call.func) in ("encode", "decode") and "codecs" in trees.names_in(call.func):
            first += 1
        given = [*call.args[first : first + 1], *(it.value for it in call.keywords if it.arg in registry.keywords)]
        if not all(isinstance(argument, ast.Constant) for argument in given):
            return True
    return False
