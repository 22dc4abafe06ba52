"""The rule that a library's bookkeeping, such as a client's count of calls, is not state.

Plain data inside a library's object may change, unless the user's code names that attribute or the object has learned
it. An array, an iterator or a random generator in there is state all the same. Bookkeeping that is known by its name
is already left out of the hash, by `hash/normalize.py`.
"""

from __future__ import annotations

from collections.abc import Set

from dscache.keys.hash.breakdown import Kind
from dscache.keys.hash.hasher import Node


def explains(old: Node, new: Node, is_internal: bool) -> bool:
    """Whether the change from `old` to `new` is bookkeeping: it is to plain data, which is internal to a library."""
    return is_internal and (old.kind in (Kind.EMPTY, Kind.PLAIN) or new.kind is Kind.EMPTY)


def is_internal(label: str, now: Node, names: Set[str]) -> bool:
    """Whether a part of a library's object concerns only the library.

    It does not if it is among the `names` in the user's code, or is a fitted attribute, a public array or the training
    mode.
    """
    name = label[1:] if label.startswith(".") else "_"
    if name == "backend_tokenizer":  # Its truncation and padding, which each call of the tokenizer sets.
        return True
    is_learned = name.endswith("_") or name == "training" or (now.kind is Kind.FIRM and now.children is None)
    return name not in names and (name.startswith("_") or not is_learned)
