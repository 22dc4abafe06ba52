"""Adds to a key what the function depends on without naming it: settings of the process, seeds, patches, registries."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import origin
from dscache.keys import adapters, lazy, members, process, registered, revisions, seeds
from dscache.keys.seeds import Seed
from dscache.keys.walk import Walk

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
    """Returns the global generators that the function draws from, with their seeds."""
    _add_patches(walk)
    registered.add_to_key(walk)
    _add_settings(walk, implied)
    walk.noted["random"] += _indirect_draws(walk)
    return _add_seeds(walk)


def _add_settings(walk: Walk, implied: Iterable[str]) -> None:
    """`implied` are libraries that run for the function, such as PIL where it is given images."""
    reached = {name for name in (*walk.libraries, *implied) if not walk.ignored.matches(name)}
    for setting in process.SETTINGS:
        is_unused = setting.only_for and walk.names.isdisjoint(setting.only_for)
        if is_unused or reached.isdisjoint(setting.counts_with):
            continue
        for option, value in sorted(setting.changed().items()):
            name = f"{setting.name}{'.' if setting.name == setting.module else ' '}{option}".strip()
            if not _sets_itself(walk, setting, option) and not walk.ignored.matches(name):
                walk.extend("value", name, f"setting {name}", value, revisions.PROCESS)


def _sets_itself(walk: Walk, setting: process.Setting, option: str) -> bool:
    word = option.rpartition(".")[2]
    if word in walk.stored:
        return True
    texts = (source.text for source in lazy.sources_in(walk).values())
    return not walk.names.isdisjoint(setting.setters) and any(re.search(rf"\b{word}", text) for text in texts)


def _add_patches(walk: Walk) -> None:
    """The user's functions in a library's module or its classes, which the library may call on its own."""
    for name in sorted(walk.library_modules):
        for owner, key, value in patches_in(name):
            place = f"{name}.{owner.__name__}.{key}" if isinstance(owner, type) else f"{name}.{key}"
            if not walk.has_hashed(value) and not walk.ignored.matches(place, name):
                counted = _users_entries(value) or value
                walk.extend("value", place, f"patch {place}", counted, revisions.PROCESS)


def patches_in(name: str) -> list[tuple[Any, str, Any]]:
    """Owner, name and value of each patch in a module, and of each table in which the user has registered code."""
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
    """The global generators that libraries draw from on the function's behalf."""
    text = "\n".join(source.text for source in lazy.sources_in(walk).values())
    if walk.libraries.keys() & {"pandas", "scipy"} and walk.names & {"sample", "rvs"} and "random_state" not in text:
        yield "numpy"
    classes = {type(value) for value in walk.hasher.hashed()} if "torch" in walk.libraries else set()
    is_augmenting = any(
        it.__name__.startswith(("Random", "ColorJitter")) and "torch" in origin.module_of(it) for it in classes
    )
    layers = (layer for layer in walk.noted["training"] if id(layer) not in walk.settled)
    has_dropout = any("Dropout" in type(layer).__name__ and getattr(layer, "p", 0) for layer in layers)
    if is_augmenting or has_dropout or re.search(r"do_sample\W+True", text):
        yield "torch"


def _add_seeds(walk: Walk) -> list[tuple[str, Seed]]:
    """A function that seeds the generators itself depends on no earlier seed."""
    called = {
        name.removesuffix("()")
        for source in lazy.sources_in(walk).values()
        for name, _ in source.effects
        if "(" in name
    }
    if called & _SEEDS_ITSELF:
        return []
    generators = sorted({_generator_of(use, walk) for use in walk.noted["random"]} - {""})
    found = [(generator, seeds.seed_of(generator)) for generator in generators]
    for generator, seed in found:
        if seed is not None and not walk.ignored.matches(f"{generator}.seed"):
            walk.extend("value", f"{generator}.seed", f"seed of {generator}", seed, revisions.SEED)
    return found


def _generator_of(use: Any, walk: Walk) -> str:
    """A use is a dotted name, or a generator that a value holds. That one counts only if code names a way to draw."""
    if type(use) is str:
        return use.partition(".")[0]
    is_drawn_from = "rvs" in walk.names or not walk.names.isdisjoint(name for name in dir(use) if name[0] != "_")
    return adapters.global_generator(use).partition(":")[0].partition(".")[0] if is_drawn_from else ""
