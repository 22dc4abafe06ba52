"""Finds the seed that the global generator of `random`, numpy or torch was given.

Python and numpy do not record it, so it is worked out from the generator's state. The seed counts, and not how much has
been drawn since. Where one may have been set and cannot be found, the state counts in its place.
"""

from __future__ import annotations

import os
import random
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dscache.code import trees
from dscache.fs.files import digest_json
from dscache.keys.implicit import twister
from dscache.keys.implicit.twister import Block

Seed = int | str | None
_LONGEST_TEXT, _LONGEST_NUMBER = 48, 4  # In words: the seeds to look for in the last few blocks, and before them.
_FEW_BLOCKS, _MANY_BLOCKS = 8, 1024
_LONGEST_GIVEN = 1 << 64  # The entropy that numpy takes from the system is longer.
_SEEDING = re.compile(r"(?<!manual_)seed\w*\((?!\)|None\))")
_UNSEEDING = re.compile(r"\.seed\((None)?\)")
_RESTORING = re.compile(r"set_?state\(|set_bit_generator\(")
_SEEDING_PYTHON = re.compile(r"(?<!manual_)(?<!np\.random\.)(?<!numpy\.random\.)seed\w*\((?!\)|None\))|setstate\(")
_SEEDING_TORCH = re.compile(r"\b(torch\.(random\.)?|(?<!\.))manual_seed\((?!\d{1,9}\))")
_UNSEEDING_TORCH = re.compile(r"(?<!random)\.seed\(\)")
_known: dict[tuple[int, ...], Seed] = {}  # Seeds, by the start of a block that each led to.
_adopted: dict[str, Seed] = {}  # In a worker, the seeds of the process that sent the work.
_latest: dict[str, Seed] = {}  # The seeds that the last key counted.


@dataclass(frozen=True)
class _Sighting:
    """A state that a generator was seen in. With `may_be_seeded`, a seed may lie behind it that was not looked for."""

    block: Block
    may_be_seeded: bool = False


_last_seen: dict[str, _Sighting] = {}


def seed_of(generator: str) -> Seed:
    """The seed of "random", "numpy" or "torch", or None if it was never given one."""
    _latest[generator] = _adopted[generator] if generator in _adopted else _find(generator)
    return _latest[generator]


def in_use() -> dict[str, Seed]:
    """The seeds that the latest key counted, by generator."""
    return dict(_latest)


def adopt(seeds: dict[str, Seed]) -> None:
    """Make a worker's keys count the sender's seeds, though the worker draws from seeds of its own."""
    _adopted.clear()
    _adopted.update(seeds)


def keep(seeds: Iterable[tuple[str, Seed]]) -> None:
    """Record that the generators' present states follow from these seeds, however much a step has drawn."""
    for generator, seed in seeds:
        if (block := _block(generator)) and twister.seed_in(block, _LONGEST_TEXT) is None:
            _note(generator, block, seed)


def _note(generator: str, block: Block, seed: Seed) -> None:
    _known[twister.start_of(block)], _last_seen[generator] = seed, _Sighting(block)


def _find(generator: str) -> Seed:
    if generator == "torch":
        return _seed_of_torch()
    if generator == "numpy" and (given := _given_to_numpy()) is not None and given < _LONGEST_GIVEN:
        return f"{given}, of a generator that was put in its place"
    if (block := _block(generator)) is None:
        return None
    _note(generator, block, seed := _seed_behind(generator, block))
    return seed


def _seed_of_torch() -> Seed:
    """The seed of torch, unless torch chose it. Its own have 64 bits, as the user's seldom do."""
    seed: int | None = sys.modules["torch"].initial_seed() if "torch" in sys.modules else None
    is_own = seed is not None and seed >> 32 and (not _is_written(_SEEDING_TORCH) or _is_written(_UNSEEDING_TORCH))
    return None if is_own else seed


def _seed_behind(generator: str, block: Block) -> Seed:
    """Work out which seed led to a generator's state, trying the cheap ways first."""
    with suppress(LookupError):
        return _search(block, _FEW_BLOCKS + 1)
    is_restored, is_unseeded = _is_written(_RESTORING), _is_written(_UNSEEDING)
    if not is_restored and generator == "numpy" and _given_to_numpy() is not None:
        return None
    if twister.is_first(block) and (is_unseeded or not is_restored):
        return None
    if is_seeded := _is_written(_SEEDING):
        with suppress(LookupError):
            return _search(block, _MANY_BLOCKS)
    if (seen := _last_seen.get(generator)) and (seen.block == block or twister.leads_to(seen.block, block)):
        return _seed_at(seen)
    with suppress(LookupError):  # A library may have set one.
        return _search(block, 0 if is_seeded else _MANY_BLOCKS)
    return None if is_unseeded and not (is_seeded or is_restored) else _state_as_seed(block)


def _seed_at(seen: _Sighting) -> Seed:
    with suppress(LookupError):
        return _search(seen.block, _MANY_BLOCKS if seen.may_be_seeded else _FEW_BLOCKS + 1)
    return _state_as_seed(seen.block) if seen.may_be_seeded else None


def _state_as_seed(block: Block) -> str:
    return f"one that led to the state {digest_json(block[1:])[:16]}"


def _search(block: Block, blocks: int) -> Seed:
    """Rewind a generator to a known block or one that follows a seed, and return the seed.

    Raises LookupError if none.
    """
    block = list(block)
    for back in range(blocks):
        if twister.start_of(block) in _known:
            return _known[twister.start_of(block)]
        longest = _LONGEST_TEXT if back <= _FEW_BLOCKS else _LONGEST_NUMBER
        if (seed := twister.seed_in(block, twister.LONGEST_SEED if twister.is_first(block) else longest)) is not None:
            return seed
        twister.rewind(block)
    raise LookupError


def _block(generator: str) -> Block | None:
    """The 624 words of a global generator's state, or None if it is not a Mersenne Twister or not loaded."""
    if generator == "random":
        return list(random.getstate()[1][: twister.WORDS])
    if generator == "numpy" and "numpy.random" in sys.modules:
        key = sys.modules["numpy.random"].get_state(legacy=False)["state"].get("key")
        return None if key is None or len(key) != twister.WORDS else list(map(int, key))
    return None


def _given_to_numpy() -> int | None:
    """The entropy that numpy's global generator was made from, or None once `numpy.random.seed` has erased it."""
    with suppress(AttributeError, KeyError):
        entropy: Any = sys.modules["numpy.random"].get_bit_generator().seed_seq.entropy
        return entropy if isinstance(entropy, int) else int(digest_json([int(it) for it in entropy])[:15], 16)
    return None


def _is_written(pattern: re.Pattern[str]) -> bool:
    """Whether a pattern occurs in the user's source."""
    return any(_has(text, pattern) for text in trees.program_texts())


@lru_cache(maxsize=4096)
def _has(text: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(text))


def _look_at_start() -> None:
    """Record the generators' states as dscache is imported, and whether the code so far may have seeded them."""
    texts = list(trees.texts_run_so_far())
    if block := _block("random"):
        _last_seen["random"] = _Sighting(block, any(map(_SEEDING_PYTHON.search, texts)))
    if block := _block("numpy"):
        is_untouched = _given_to_numpy() is not None and not any(map(_RESTORING.search, texts))
        _last_seen["numpy"] = _Sighting(block, not is_untouched and not twister.is_first(block))


_look_at_start()
if hasattr(os, "register_at_fork"):  # `random` takes new entropy in a child.
    os.register_at_fork(after_in_child=lambda: _last_seen.update(random=_Sighting(_block("random") or [])))
