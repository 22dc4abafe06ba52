"""Chooses how a class's instances come apart: by the user's hasher, by an adapter, or as pickle would take them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any, Protocol

from dscache.code import followed, origin
from dscache.code.bytecode import references
from dscache.keys.hash import adapters, breakdown, custom, normalize
from dscache.keys.hash.breakdown import Breakdown, Kind
from dscache.keys.hash.custom import HashFuncs
from dscache.keys.hash.slots import LEFT_OUT, Absent, Assignments, Slot, as_assigned

Splitter = Callable[[Any], Breakdown]
Streamed = dict[int, tuple[Any, Breakdown]]  # Large data by its id, so that a second walk need not read it again.


class HashContext(Protocol):
    """What the hasher needs from the walk that it works for. `Graph` provides it."""

    root: str | None
    hash_funcs: HashFuncs
    filled_owners: set[int]
    streamed: Streamed

    @property
    def names(self) -> set[str]: ...

    @property
    def set_up(self) -> Assignments: ...

    @property
    def is_ignoring(self) -> bool: ...
    def code(self, value: Any, held: bool) -> str | Breakdown: ...
    def skips(self, owner: Any, label: str, path: Callable[[], str]) -> bool: ...
    def seen_as(self, slot: Slot, value: Any) -> Any: ...
    def mentions(self, name: str) -> bool: ...
    def note(self, what: str, value: Any) -> None: ...


def splitter_for(cls: type, context: HashContext) -> Splitter:
    """The function that takes instances of `cls` apart."""
    if hasher := custom.hasher_for(cls, context.hash_funcs):
        return lambda value: custom.replaced(value, hasher(value))
    if cls in (list, tuple, dict, set, frozenset):
        return partial(_container, context, context.root.encode(errors="replace") if context.root else None)
    is_users, normalizers = origin.is_user_class(cls), normalize.normalizers_for(cls)
    if adapter := adapters.find(cls):
        splitter: Splitter = partial(_adapted, context, adapter, is_users, normalizers)
    elif is_users:
        splitter = partial(
            _users, context, _reducer(cls), breakdown.cached_properties(cls), breakdown.hides_state(cls), normalizers
        )
    else:
        # What a library's own function changes in its own object is no bookkeeping.
        is_own = followed.is_librarys_class(cls) and not adapters.find_normalizers(cls)
        kind = Kind.FIRM if is_own else breakdown.library_kind(cls)
        splitter = partial(_librarys, context, kind, breakdown.cached_properties(cls), normalizers)
    return partial(_once_set_up, context, splitter) if context.set_up else splitter


def _once_set_up(context: HashContext, splitter: Splitter, value: Any) -> Breakdown:
    """Take an object apart as it will be once the step's function has set it up."""
    if id(value) not in context.set_up:
        return splitter(value)
    assigned = context.set_up[id(value)][1]
    return adapters.INERT if assigned is LEFT_OUT else splitter(as_assigned(value, assigned))


def _container(context: HashContext, root: bytes | None, value: Any) -> Breakdown:
    if context.filled_owners and id(value) in context.filled_owners:
        value = {key: item for key, item in value.items() if context.seen_as(Slot(value, key), item) is not Absent}
    return breakdown.container(value, root)


def _adapted(
    context: HashContext,
    adapter: adapters.Adapter,
    is_users: bool,
    normalizers: Sequence[adapters.Normalizer],
    value: Any,
) -> Breakdown:
    """Take an object apart with its adapter, and add the attributes that a subclass of the user's has."""
    broken = context.streamed[id(value)][1] if id(value) in context.streamed else adapter(value)
    if not broken.children:
        context.streamed[id(value)] = value, broken
    if broken.head in ("cache", "random", "sink"):
        context.note(str(broken.head), value)
    if broken.head in ("method", "builtin"):
        context.note("name", getattr(value, "__name__", ""))
    if broken.head in ("inert", "sink"):  # Of the user's subclass of a thread, say, only what the user added counts.
        return (
            Breakdown("subclass", [("", type(value)), *_labelled(_assigned(value))], Kind.USER) if is_users else broken
        )
    if broken.head == "instance":
        broken = normalize.apply(value, broken, normalizers, context.mentions)
    if not is_users:
        context.note("library", type(value))
        return broken
    if broken.kind is Kind.LIBRARY:
        return broken._replace(kind=Kind.USER)
    own = {} if isinstance(value, Enum) else breakdown.attributes(value)
    return Breakdown("subclass", [("", type(value)), ("", broken), *_labelled(own)], Kind.USER)


def _reducer(cls: type) -> Callable[[Any], tuple[dict[str, Any], list[Any]]]:
    """The function that gives the attributes and the other content of an instance of the user's class."""
    if breakdown.hides_state(cls):  # What the user keeps out of pickles may still decide the result.
        return lambda value: (breakdown.attributes(value), breakdown.native_content(value))
    return (lambda value: (dict(value.__dict__), [])) if breakdown.is_only_its_dict(cls) else breakdown.reduced


def _users(
    context: HashContext,
    reduce: Callable[[Any], tuple[dict[str, Any], list[Any]]],
    cached: frozenset[str],
    hides_state: bool,
    normalizers: Sequence[adapters.Normalizer],
    value: Any,
) -> Breakdown:
    """Take apart an instance of the user's class, without the values of its cached properties."""
    state, rest = reduce(value)
    if "__dict__" in state:
        state = {**state.pop("__dict__"), **state}
    for name in sorted(cached):
        context.note("property", Slot(value, name))
        state.pop(name, None)
    return _instance(context, value, state, rest, Kind.USER, hides_state, normalizers)


def _librarys(
    context: HashContext, kind: Kind, cached: frozenset[str], normalizers: Sequence[adapters.Normalizer], value: Any
) -> Breakdown:
    """Take apart an instance of a library's class, without its caches."""
    if kind is Kind.FIRM and adapters.global_generator(value):
        context.note("random", value)
        return Breakdown("random", [("", type(value))])
    state, rest = breakdown.reduced(value)
    kept = (name for name in sorted(state) if name not in cached and not breakdown.is_library_cache(name, state[name]))
    return _instance(context, value, {name: state[name] for name in kept}, rest, kind, False, normalizers)


def _instance(
    context: HashContext,
    value: Any,
    state: dict[str, Any],
    rest: list[Any],
    kind: Kind,
    lenient: bool,
    normalizers: Sequence[adapters.Normalizer],
) -> Breakdown:
    if state.get("training") is True:
        context.note("training", value)
    children: list[tuple[str, Any]] = [("", part) for part in (type(value), *rest)]
    broken = Breakdown("instance", children + _labelled(state), kind, lenient)
    return normalize.apply(value, broken, normalizers, context.mentions) if normalizers else broken


def _labelled(state: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(sys.intern(f".{name}"), value) for name, value in state.items()]


def _assigned(value: Any) -> dict[str, Any]:
    """The attributes of an object that the user's own methods assign to."""
    methods = (it for cls in type(value).__mro__ if origin.is_user_class(cls) for it in vars(cls).values())
    names = {name for it in methods if type(it) is FunctionType for name in references(it.__code__).stored}
    return {name: item for name, item in breakdown.attributes(value).items() if name in names}
