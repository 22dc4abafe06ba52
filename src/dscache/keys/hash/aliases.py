"""The table of digests that stand for earlier ones, so that using an object does not change a key.

When a step changes something in a way that is not state, the digest after the change becomes an alias of the digest
before it. The table lasts as long as the process, and is sent to workers.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import NamedTuple


class Alias(NamedTuple):
    """The earlier digest that a digest stands for. It does not for code that names one of the `changed` attributes."""

    before: bytes
    changed: frozenset[str] = frozenset()


ALIASES: dict[bytes, Alias] = {}  # By the digest of a library's object, or the key of a step, after the change.


def resolve(digest: bytes, names: Set[str] = frozenset()) -> bytes:
    """The earliest digest that `digest` stands for, to code that mentions `names`."""
    while digest in ALIASES and ALIASES[digest].changed.isdisjoint(names):
        digest = ALIASES[digest].before
    return digest


def add(after: bytes, alias: Alias) -> None:
    """Let `after` stand for an earlier digest, unless it has an alias already or this would make a circle."""
    if after not in ALIASES and after != resolve(alias.before):
        ALIASES[after] = alias


def replace(aliases: Mapping[bytes, Alias]) -> None:
    """Add aliases in place of those that the same digests have now."""
    for after in aliases:
        ALIASES.pop(after, None)
    for after, alias in aliases.items():
        add(after, alias)
