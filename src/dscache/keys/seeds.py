"""The seed that a global random generator was given, if any.

Nobody records it, but the state of a Mersenne Twister can be run backwards, and a seed leaves a pattern in the first
state that the system's entropy does not. So the seed counts, and not how much has been drawn since.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import cache

from dscache.keys import trees

Seed = int | None
_WORDS, _LAG, _MASK, _TOP = 624, 397, 0xFFFFFFFF, 0x80000000  # These and the factors below define the generator.
_LONGEST_SEED = 48  # In words. A string gives 16, and one more for every 4 bytes.
_LONGEST_NUMBER = 4
_FEW_BLOCKS, _MANY_BLOCKS = 8, 1024  # How far back to look: further if the user's code sets a seed.
_SEEDING = re.compile(r"(?<!manual_)seed\w*\([^)]")
_known: dict[tuple[int, ...], Seed] = {}  # By the start of a block that was drawn under it.
_adopted: dict[str, Seed] = {}  # In a worker, those of the process that sent the work.
_latest: dict[str, Seed] = {}  # As the last key counted them.


def seed_of(generator: str) -> Seed:
    _latest[generator] = _adopted[generator] if generator in _adopted else _find(generator)
    return _latest[generator]


def _find(generator: str) -> Seed:
    if generator == "torch":
        seed = sys.modules["torch"].initial_seed() if "torch" in sys.modules else None
        return seed if seed is not None and seed <= _MASK else None  # Its own has 64 bits.
    if (block := _block(generator)) is None:
        return None
    seed = _known[_start(block)] = _search(block)
    return seed


def in_use() -> dict[str, Seed]:
    return dict(_latest)


def adopt(seeds: dict[str, Seed]) -> None:
    """A worker draws from a seed of its own, and still has to arrive at its sender's key."""
    _adopted.clear()
    _adopted.update(seeds)


def keep(seeds: Iterable[tuple[str, Seed]]) -> None:
    """Note that the generators are still under these seeds, however much a step has drawn."""
    for generator, seed in seeds:
        if (block := _block(generator)) and _given(block) is None:
            _known[_start(block)] = seed


def _block(generator: str) -> list[int] | None:
    if generator == "random" and "random" in sys.modules:
        return list(sys.modules["random"].getstate()[1][:_WORDS])
    if generator == "numpy" and "numpy.random" in sys.modules:
        key = sys.modules["numpy.random"].get_state(legacy=False)["state"].get("key")
        return None if key is None or len(key) != _WORDS else list(map(int, key))
    return None


def _start(block: list[int]) -> tuple[int, ...]:
    return tuple(block[1:5])  # Of the first word, only one bit can be recovered.


def _search(block: list[int]) -> Seed:
    block = list(block)
    for back in range(_MANY_BLOCKS):
        if _start(block) in _known:
            return _known[_start(block)]
        if (seed := _given(block, _LONGEST_SEED if back <= _FEW_BLOCKS else _LONGEST_NUMBER)) is not None:
            return seed
        if back == _FEW_BLOCKS and not any(map(_SEEDING.search, trees.user_texts())):
            break
        _rewind(block)
    return None


def _rewind(block: list[int]) -> None:
    for at in reversed(range(_WORDS)):
        high = block[at] ^ block[(at + _LAG) % _WORDS]
        low = block[at - 1] ^ block[(at + _LAG - 1) % _WORDS]
        block[at] = (_untwisted(high) & _TOP) | (_untwisted(low) & ~_TOP)


def _untwisted(word: int) -> int:
    return ((word ^ 0x9908B0DF) << 1 | 1) & _MASK if word & _TOP else word << 1


def _mixed(word: int, factor: int) -> int:
    return ((word ^ word >> 30) * factor) & _MASK


def _given(block: list[int], longest: int = _LONGEST_SEED) -> Seed:
    """The seed, if this is the first block after one."""
    if all(block[at] == (_mixed(block[at - 1], 1812433253) + at) & _MASK for at in (2, 3)):  # A single word.
        word = ((block[1] - 1) * pow(1812433253, -1, _MASK + 1)) & _MASK
        return word ^ word >> 30
    # A list of words is mixed into a fixed block in two passes, each word with its place added, over and over.
    places = range(3, longest + 7)
    first = {at: ((block[at] + at) & _MASK) ^ _mixed(block[at - 1], 1566083941) for at in places}
    added = {at - 1: (first[at] - (_fixed(at) ^ _mixed(first[at - 1], 1664525))) & _MASK for at in places[1:]}
    for length in range(1, longest + 1):
        if added[3] == added[3 + length] and added[4] == added[4 + length]:
            words = {at % length: (added[at] - at % length) & _MASK for at in range(3, 3 + length)}
            return sum(word << 32 * place for place, word in words.items())
    return None


@cache
def _fixed(at: int) -> int:
    return (_mixed(_fixed(at - 1), 1812433253) + at) & _MASK if at else 19650218
