"""Leaves the traces of use out of a library object's hash, so that it counts by how it was set up.

A normalizer says what some attributes count as. Those here know attributes by their names and by the library's code.
Those for single classes are in `adapters/`.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from dscache.code import followed, origin
from dscache.keys.hash import adapters
from dscache.keys.hash.adapters import Normalizer, clients
from dscache.keys.hash.breakdown import Breakdown
from dscache.keys.hash.slots import Absent

_TIMING = re.compile(r"(^|_)(fit|refit|score|train|training|elapsed)_(time|seconds)_?$|^lifecycle_events$")
_COUNT = re.compile(r"^_*(calls|(call|request)_count|(num|total)_(calls|requests))$|__(hits|misses)$")
_MEMO = re.compile(r"^_(.*_)?(cached?|memo)(_|$)")
_LATEST = re.compile(r"^_*last_(call|error|request|response|used)|__first_loop$")
_DERIVED = re.compile(r"cache|compiled|index|lookup|pattern|regex|scanner|table|trie")
# Code that uses such a name may bring in what the object does not hold, or add to what was built.
_BRINGS_IN = re.compile(r"open|read|load|fetch|request|file|path|environ|rand|rng|seed|iter$|time", re.IGNORECASE)
_CHARACTERS = re.compile(r"\[(?!\^)(\\\W|[^\\\]-])+\]")  # Without ranges.
_ADDS = re.compile(r"(add|append|extend|fit|insert|remove|setdefault|update)(_|$)")


def normalizers_for(cls: type) -> list[Normalizer]:
    """The normalizers that apply to instances of a class."""
    libraries = [base for base in cls.__mro__ if not origin.is_user_class(base)]
    if all(origin.is_standard(origin.module_of(base)) for base in libraries):
        return []
    if not origin.is_user_class(cls):
        records = [] if followed.is_librarys_class(cls) else [_records]  # The step's own code may count with these.
        return [*adapters.find_normalizers(cls), *records, _built_tables, _character_classes, _client]
    is_client = any(clients.is_client(base, {}) for base in libraries)
    return [*adapters.find_normalizers(cls), _client] if is_client else adapters.find_normalizers(cls)


def apply(
    value: Any, broken: Breakdown, normalizers: Sequence[Normalizer], mentions: Callable[[str], bool]
) -> Breakdown:
    """An object's breakdown with its attributes normalized. One that the user's code names stays as it is."""
    state = {label[1:]: part for label, part in broken.children if label}
    replaced = {}
    for normalizer in normalizers:
        for name, part in normalizer(value, state).items():
            is_named = not isinstance(part, Breakdown) and mentions(name)
            is_replaced, is_added = name in state and not is_named, name not in state and is_named
            if is_replaced or is_added:
                replaced[f".{name}"] = part
    children = [(label, replaced.pop(label, part)) for label, part in broken.children]
    return broken._replace(children=[*children, *replaced.items()])


def _client(value: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Normalize an HTTP or API client, to leave out its credentials, time-outs and pools."""
    if type(fields := state.get("__dict__")) is dict:  # A pydantic model.
        is_client = clients.is_client(type(value), fields)
        return {"__dict__": fields | clients.normalized(fields), "__pydantic_fields_set__": Absent} if is_client else {}
    return clients.normalized(state) if clients.is_client(type(value), state) else {}


def _records(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Reset the timings, counters, memos and latest results that an object keeps, known by their names."""
    counts = {name: 0 for name, it in state.items() if type(it) is int and it and _COUNT.search(name)}
    memos: dict[str, Any] = {name: {} for name, it in state.items() if type(it) is dict and it and _MEMO.search(name)}
    latest = {name: None for name, it in state.items() if it is not None and _LATEST.search(name)}
    return dict.fromkeys(filter(_TIMING.search, state), Absent) | counts | memos | latest


def _character_classes(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Sort patterns of the form `[...]`. One that is built from a set has another order in each process."""
    patterns = {name: it for name, it in state.items() if type(it) is re.Pattern and type(it.pattern) is str}
    listed = {name: it for name, it in patterns.items() if _CHARACTERS.fullmatch(it.pattern)}
    return {name: (sorted(re.findall(r"(?s)\\?.", it.pattern)), it.flags) for name, it in listed.items()}


def _built_tables(value: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Count as None each private table that the object builds on first use."""
    private = (name for name, part in state.items() if name.startswith("_") and part is not None)
    cls: Any = type(value)
    return {name: None for name in private if _is_built_on_demand(cls, name)}


@lru_cache(maxsize=4096)
def _is_built_on_demand(cls: type, name: str) -> bool:
    """Whether an attribute starts as None, is tested for that, and is only ever made from the object itself."""
    methods = [code for code in _methods(cls) if name in code.co_names]
    if not any(code.co_name == "__init__" and _stores(code, name) == {"None"} for code in methods):
        return False
    builders = [code for code in methods if "value" in _stores(code, name)]
    others = (used for code in methods if not _stores(code, name) for used in code.co_names)
    if not builders or any(map(_ADDS.match, others)) or not any(_tests_for_none(code, name) for code in methods):
        return False
    is_derived = _DERIVED.search(name) or all(code.co_name.startswith("_") for code in builders)
    return bool(is_derived) and all(_builds_from_itself(code) for code in builders)


def _builds_from_itself(code: CodeType) -> bool:
    """Whether a method takes only `self`, and has no name in it that suggests files, chance or the time."""
    takes_only_self = code.co_argcount == 1 and not code.co_kwonlyargcount and code.co_name != "__init__"
    return takes_only_self and not any(map(_BRINGS_IN.search, (code.co_name, *code.co_names)))


def _methods(cls: type) -> Iterator[CodeType]:
    for member in (member for base in cls.__mro__ for member in vars(base).values()):
        functions = (member.fget, member.fset) if type(member) is property else (member,)
        yield from (function.__code__ for function in functions if type(function) is FunctionType)


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _stores(code: CodeType, name: str) -> set[str]:
    """What a method assigns to `self.name`: "None", some other "value", or both."""
    steps = _instructions(code)
    stored = (steps[at - 2] for at, step in enumerate(steps) if (step.opname, step.argval) == ("STORE_ATTR", name))
    return {"None" if _is_none(step) else "value" for step in stored}


def _tests_for_none(code: CodeType, name: str) -> bool:
    steps = _instructions(code)
    following = (after for step, after in zip(steps, steps[1:]) if (step.opname, step.argval) == ("LOAD_ATTR", name))
    return any(_is_none(step) or step.opname.endswith("_NONE") for step in following)


def _is_none(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and step.argval is None
