"""Runs the Mersenne Twister of `random` and `numpy.random` forwards and backwards, and reads a seed off its state.

A block is the generator's 624 words. A seed leaves a pattern in the first block that the system's entropy does not.
"""

from __future__ import annotations

import random
from functools import cache

Block = list[int]
WORDS = 624
LONGEST_SEED = 300  # In words. A string gives 16, and one more for every 4 bytes.
_LAG, _MASK, _TOP = 397, 0xFFFFFFFF, 0x80000000  # These and the factors below define the generator.
_BLOCKS_AT_A_TIME, _FURTHEST = 1 << 9, 1 << 16  # Some 40 million words, in a quarter of a second.


def start_of(block: Block) -> tuple[int, ...]:
    """A few words that identify a block. The first is left out, as rewinding recovers only one bit of it."""
    return tuple(block[1:5])


def is_first(block: Block) -> bool:
    """Whether nothing has been drawn since the generator was given a list of words, or the system's entropy."""
    return block[0] == _TOP


def rewind(block: Block) -> None:
    """Turn a block into the one before it, in place."""
    for at in reversed(range(WORDS)):
        high = block[at] ^ block[(at + _LAG) % WORDS]
        low = block[at - 1] ^ block[(at + _LAG - 1) % WORDS]
        block[at] = (_untwisted(high) & _TOP) | (_untwisted(low) & ~_TOP)


def leads_to(earlier: Block, later: Block) -> bool:
    """Whether a generator in the state `earlier` reaches the state `later` by drawing numbers, within `_FURTHEST`."""
    sought, generator = _generator_at(later).randbytes(16), _generator_at(earlier)
    drawn = (generator.randbytes(4 * WORDS * _BLOCKS_AT_A_TIME) for _ in range(_FURTHEST // _BLOCKS_AT_A_TIME))
    return any(data.startswith(sought, at) for data in drawn for at in range(0, len(data), 4 * WORDS))


def seed_in(block: Block, longest: int) -> int | None:
    """The seed of up to `longest` words that a block directly follows, or None."""
    if all(block[at] == (_mixed(block[at - 1], 1812433253) + at) & _MASK for at in (2, 3)):  # A single word.
        word = ((block[1] - 1) * pow(1812433253, -1, _MASK + 1)) & _MASK
        return word ^ word >> 30
    # A list of words is mixed into a fixed block in two passes, each word with its place added, over and over.
    places, fixed = range(3, longest + 7), _fixed()
    first = {at: ((block[at] + at) & _MASK) ^ _mixed(block[at - 1], 1566083941) for at in places}
    added = {at - 1: (first[at] - (fixed[at] ^ _mixed(first[at - 1], 1664525))) & _MASK for at in places[1:]}
    for length in range(1, longest + 1):
        if added[3] == added[3 + length] and added[4] == added[4 + length]:
            words = {at % length: (added[at] - at % length) & _MASK for at in range(3, 3 + length)}
            return sum(word << 32 * place for place, word in words.items())
    return None


def _generator_at(block: Block) -> random.Random:
    generator = random.Random(0)
    generator.setstate((3, (*block, WORDS), None))
    return generator


def _untwisted(word: int) -> int:
    return ((word ^ 0x9908B0DF) << 1 | 1) & _MASK if word & _TOP else word << 1


def _mixed(word: int, factor: int) -> int:
    return ((word ^ word >> 30) * factor) & _MASK


@cache
def _fixed() -> Block:
    block = [19650218]
    for at in range(1, WORDS):
        block.append((_mixed(block[-1], 1812433253) + at) & _MASK)
    return block
