"""The one bounded search through live objects, for whatever looks near a function or a variable."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

Named = tuple[str, Any]  # An object, with the name under which it was reached.


def search(
    roots: Iterable[Named], parts_of: Callable[[str, Any], Iterable[Named]], *, most: int, deepest: int = sys.maxsize
) -> list[Named]:
    """List the roots, their parts, the parts of those and so on, nearest first and each once under each name.

    It opens no more objects once it has listed `most`, and goes no more than `deepest` levels below a root.
    """
    found = {(name, id(value)): (name, value) for name, value in roots}
    pending = [(root, 0) for root in found.values()]
    for holder, depth in pending:
        if depth == deepest or len(found) >= most:
            break
        for part in parts_of(*holder):
            if (key := (part[0], id(part[1]))) not in found:
                found[key] = part
                pending.append((part, depth + 1))
    return list(found.values())
