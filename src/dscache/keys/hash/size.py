"""Counts the objects that a value leads to, which is far quicker than hashing them, to refuse one that is too large."""

from __future__ import annotations

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache
from typing import Any

from dscache.code import origin

COUNTED_FROM = 100_000  # A value is counted once this many of its objects have been hashed.
MOST_OBJECTS = 5_000_000
_CONTAINERS = {list, tuple, dict, set, frozenset, deque, defaultdict, OrderedDict}
_BATCH = 10_000


def is_too_large(value: Any) -> bool:
    """Whether a value leads to too many objects of the user's classes. Plain data has no limit."""
    is_users: Callable[[type], bool] = cache(origin.is_user_class)
    pending, seen, count = [value], {id(value)}, 0
    while pending and count <= MOST_OBJECTS:
        batch, pending[-_BATCH:] = pending[-_BATCH:], []
        for part in filter(gc.is_tracked, gc.get_referents(*batch)):
            is_object = type(part) not in _CONTAINERS
            if (is_object and (isinstance(part, type) or not is_users(type(part)))) or id(part) in seen:
                continue
            seen.add(id(part))
            pending.append(part)
            count += is_object
    return count > MOST_OBJECTS
