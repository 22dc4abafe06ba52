"""Hashes numbers, strings and containers of them in bulk, with the same digests as item by item."""

from __future__ import annotations

import gc
import marshal
import operator
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
SLICE_ITEMS = 4096  # These three are part of stored keys.
_SLICE_BYTES = 1 << 22
_SLICE_LEVELS = 8
_PLAIN = ATOMS | {list, tuple, dict}
_MARSHAL_FORMAT = 2  # Later formats record which equal values are one object.


def dump(value: Any) -> bytes:
    return marshal.dumps(value, _MARSHAL_FORMAT)


def atom(value: Any) -> bytes:
    """The bytes to hash for a number or a string. A long string is digested in slices, and never copied whole."""
    if not isinstance(value, str | bytes) or len(value) <= _SLICE_BYTES:
        return dump(value)
    hasher = xxh3_128()
    for start in range(0, len(value), _SLICE_BYTES):
        hasher.update(dump(value[start : start + _SLICE_BYTES]))
    return f"long:{hasher.hexdigest()}".encode()


def in_slices(items: Iterable[Any]) -> Iterator[list[Any]]:
    remaining = iter(items)
    while part := list(islice(remaining, SLICE_ITEMS)):
        yield part


def plain_bytes(items: list[Any], root: bytes | None) -> bytes | None:
    """The items as bytes, or None if they must be hashed one by one: they hold an object or the project's folder."""
    if not _is_plain(items):
        return None
    data = dump(items)
    return None if root and root in data else data


def _is_plain(level: list[Any]) -> bool:
    """Whether a list holds only numbers and strings, in a few levels of small containers.

    It goes level by level, with no Python loop over the items.
    """
    room = _SLICE_BYTES
    for _ in range(_SLICE_LEVELS):
        types = set(map(type, level))
        if not types <= _PLAIN:
            return False
        if not types <= {int, float} and (room := room - sum(map(operator.length_hint, level))) < 0:
            return False
        if types <= ATOMS:
            return True
        level = gc.get_referents(*level)
    return False


def tuple_digests(items: list[Any], root: bytes | None) -> list[bytes] | None:
    """The digest of each item if all are short tuples of plain data, and else None."""
    if set(map(type, items)) != {tuple} or not all(0 < size <= SLICE_ITEMS for size in set(map(len, items))):
        return None
    if plain_bytes(items, root) is None:
        return None
    contents = (f"'plain:{xxh3_128_hexdigest(dump(list(item)))}'".encode() for item in items)
    pairs = zip(map(len, items), map(xxh3_128_digest, contents))
    return [xxh3_128_digest(b"'tuple:%d'\0%b\0" % pair) for pair in pairs]
