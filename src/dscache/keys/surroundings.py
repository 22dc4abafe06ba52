"""Adds to a key what the function depends on without naming it: settings of the process, seeds, patched libraries."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

from dscache.keys import lazy, members, process, revisions, seeds
from dscache.keys.seeds import Seed
from dscache.keys.walk import Walk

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


def add_settings(walk: Walk, implied: Iterable[str]) -> None:
    """`implied` are libraries that run for the function, such as PIL where it is given images."""
    reached = {name for name in (*walk.libraries, *implied) if not walk.ignored.matches(name)}
    for setting in process.SETTINGS:
        if reached.isdisjoint(setting.counts_with):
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


def add_patches(walk: Walk) -> None:
    """The user's functions in a library's module or its classes, which the library may call on its own."""
    for name in sorted(walk.library_modules):
        for key, value in patches_in(name):
            if not walk.has_hashed(value) and not walk.ignored.matches(f"{name}.{key}", name):
                walk.extend("value", f"{name}.{key}", f"patch {name}.{key}", value, revisions.PROCESS)


def patches_in(module: str) -> list[tuple[str, Any]]:
    if module.partition(".")[0] in _PLUMBING:
        return []
    inside: dict[str, Any] = getattr(sys.modules.get(module), "__dict__", {})
    return [(key, inside[key]) for key in sorted(inside) if members.is_patch(inside[key], module, key)]


def add_seeds(walk: Walk) -> list[tuple[str, Seed]]:
    """The generators that the function draws from, with their seeds. One that seeds them itself depends on none."""
    called = {
        name.removesuffix("()")
        for source in lazy.sources_in(walk).values()
        for name, _ in source.effects
        if "(" in name
    }
    if called & _SEEDS_ITSELF:
        return []
    generators = sorted({seeds.generator_of(use) for use in walk.noted["random"] if type(use) is str})
    found = [(generator, seeds.seed_of(generator)) for generator in generators]
    for generator, seed in found:
        if seed is not None and not walk.ignored.matches(f"{generator}.seed"):
            walk.extend("value", f"{generator}.seed", f"seed of {generator}", seed, revisions.SEED)
    return found
