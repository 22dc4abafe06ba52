"""Finds what a code object refers to. It reads bytecode, so it also works without source."""

from __future__ import annotations

import dis
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from dscache.code import origin
from dscache.code.source import nested

SHIPPED = "__dscache_modules__"  # In a worker, the key in a function's builtins of the modules that came with it.
Op = tuple[str, Any]
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
_ENDS = ("STORE_", "POP_", "RETURN_", "UNPACK_", "PRINT_EXPR", "FOR_ITER", "YIELD_")  # Each uses a result up.


class Access(NamedTuple):
    """One step into a value: `.key`, or `[key]` for a constant subscript. `.get(key)` is one of each."""

    key: Any
    is_item: bool = False

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


class Chain(NamedTuple):
    """A variable and the steps that code takes into it, such as `config.limits["train"]`."""

    scope: str  # "global", "closure" or "import"
    root: str  # For an import, the module, with its leading dots.
    steps: tuple[Access, ...] = ()

    def __str__(self) -> str:
        return self.root + "".join(map(str, self.steps))


@dataclass
class References:
    chains: list[Chain] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # Every global and attribute name.
    stored: set[str] = field(default_factory=set)  # The names that are assigned to.
    strings: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def references(code: CodeType) -> References:
    """The variables, imports, names and strings that a function uses, with its nested functions."""
    found, aliases = References(), dict[str, set[Chain]]()
    scopes = list(_scopes(code, frozenset(code.co_freevars)))
    for ops, _ in scopes:
        _find_imports(ops, aliases, found.imports)
        found.stored |= {name for op, name in ops if op in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")}
    chains = {chain for ops, free in scopes for chain in _chains(ops, free, aliases)}
    used = {chain.root for chain in chains if chain.scope == "closure"}
    chains |= {Chain("closure", name) for name in code.co_freevars if name not in used}
    found.names = {name for inner in nested(code) for name in inner.co_names}
    found.strings = {text for ops, _ in scopes for op, value in ops if op == "CONST" for text in _strings(value)}
    if found.names & {"eval", "query"}:  # Names in an expression. In one for pandas, they follow an @.
        pattern = r"[A-Za-z_]\w*" if Chain("global", "eval") in chains else r"@(\w+)"
        chains |= {Chain("global", name) for text in found.strings for name in re.findall(pattern, text)}
    found.chains = sorted(chains, key=lambda chain: (chain.scope, str(chain)))
    return found


@lru_cache(maxsize=4096)
def uses_of_self(code: CodeType) -> list[tuple[Access, ...]] | None:
    """The attributes that a method reads from `self`, or None if it also assigns to it or hands it on."""
    if not code.co_argcount or references(code).names & {"super", "locals", "vars", "eval", "exec", "f_locals"}:
        return None
    # A closure's cell is loaded too, but only to be handed to the nested code, which is looked at in turn.
    own, scopes = code.co_varnames[0], [ops for ops, _ in _scopes(code, frozenset())]
    kind = "_DEREF" if own in code.co_cellvars else "LOAD_FAST"
    loads = ((ops, at) for ops in scopes for at, (op, name) in enumerate(ops) if op.endswith(kind) and name == own)
    uses = {_steps(ops, at + 1) for ops, at in loads}
    return sorted(uses, key=str) if all(steps and not steps[0].is_item for steps in uses) else None


def _strings(value: Any) -> list[str]:
    if isinstance(value, tuple | frozenset):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _scopes(code: CodeType, free: frozenset[str]) -> Iterator[tuple[list[Op], frozenset[str]]]:
    """Yield the instructions of a code object and each nested one, with the outer free variables seen there."""
    yield _ops(code), free
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _scopes(constant, free & set(constant.co_freevars))


def _ops(code: CodeType, after: int = -1) -> list[Op]:
    """The simplified instructions of a code object after an offset. All of this module reads bytecode through here."""
    instructions = (instruction for instruction in dis.get_instructions(code) if instruction.offset > after)
    return [op for instruction in instructions for op in _plain(instruction)]


def _plain(instruction: dis.Instruction) -> list[Op]:
    """Translate an instruction into terms that are the same on every Python."""
    name, value = instruction.opname, instruction.argval
    if name in ("EXTENDED_ARG", "NOP"):
        return []
    if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
        return [("JUMP", name)]
    if "FAST" in name and isinstance(value, tuple):  # Two instructions in one.
        return [(name.split("_")[0] + "_FAST", value[0]), ("LOAD_FAST" if "_LOAD" in name else "STORE_FAST", value[1])]
    if name.startswith("LOAD_FAST"):
        return [("LOAD_FAST", value)]
    if name in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT"):
        return [("CONST", value)]
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        return [("BINARY_SUBSCR", None)]
    return [({"LOAD_METHOD": "LOAD_ATTR", "LOAD_CLASSDEREF": "LOAD_DEREF"}.get(name, name), value)]


def _find_imports(ops: list[Op], aliases: dict[str, set[Chain]], imports: set[str]) -> None:
    module, listed, last = "", None, Chain("import", "")
    for index, (op, value) in enumerate(ops):
        if op == "IMPORT_NAME":
            listed = ops[index - 1][1]
            module = "." * (ops[index - 2][1] or 0) + value
            imports.add(module)
            last = Chain("import", module if listed else module.partition(".")[0])
        elif op == "IMPORT_FROM":
            last = Chain("import", module, (Access(value),) if listed else ())
            if listed:  # The name may be that of a module inside.
                imports.add(f"{module}{value}" if module.endswith(".") else f"{module}.{value}")
        elif op.startswith("STORE_") and last.root:
            aliases.setdefault(value, set()).add(last)
            last = Chain("import", "")


def _chains(ops: list[Op], free: frozenset[str], aliases: dict[str, set[Chain]]) -> Iterator[Chain]:
    for index, (op, name) in enumerate(ops):
        is_load = op.startswith("LOAD_")
        if op.endswith(("_GLOBAL", "_GLOBALS")) or op == "LOAD_NAME":
            starts = [Chain("global", name)] if name not in aliases or op == "LOAD_GLOBAL" else []
        elif op.endswith("_DEREF") and name in free:
            starts = [Chain("closure", name)]
        elif op in ("LOAD_FAST", "LOAD_DEREF"):
            starts = []
        else:
            continue
        steps = _steps(ops, index + 1) or _spelled_out(ops, index) if is_load else ()
        for start in [*starts, *(aliases.get(name, ()) if is_load else ())]:
            yield start._replace(steps=start.steps + steps)


def _spelled_out(ops: list[Op], index: int) -> tuple[Access, ...]:
    """The step that `getattr(name, "key")` takes, with or without a constant default. Empty for other code."""
    key = _constant_call(ops, index + 1) if ops[index - 1] == ("LOAD_GLOBAL", "getattr") else ""
    return (Access(key),) if key else ()


def _constant_call(ops: list[Op], index: int) -> str:
    """The string constant at `index` if it is a call's last argument, or the last but one constant. Else ""."""
    is_last = re.match(r"(CONST ){1,2}(PRE)?CALL", " ".join(op for op, _ in ops[index : index + 3]))
    return ops[index][1] if is_last and isinstance(ops[index][1], str) else ""


def _steps(ops: list[Op], index: int) -> tuple[Access, ...]:
    op, value = ops[index]
    if (op, value) == ("LOAD_ATTR", "get") and (key := _constant_call(ops, index + 1)):
        return Access(value), Access(key, is_item=True)
    if op == "LOAD_ATTR":
        return Access(value), *_steps(ops, index + 1)
    if op == "CONST" and isinstance(value, str) and ops[index + 1 : index + 2] == [("BINARY_SUBSCR", None)]:
        return Access(value, is_item=True), *_steps(ops, index + 2)
    return ()


def absolute(name: str, namespace: dict[str, Any]) -> str:
    """The full name of a module that code in `namespace` imports, perhaps relatively."""
    try:
        return importlib.util.resolve_name(name, namespace.get("__package__"))
    except (ImportError, ValueError):
        return name


def loaded_module(name: str, namespace: dict[str, Any]) -> ModuleType | None:
    """The loaded module with this name. In a worker, one that was sent with the function comes first."""
    builtins = namespace.get("__builtins__")
    shipped: dict[str, ModuleType] = builtins.get(SHIPPED, {}) if isinstance(builtins, dict) else {}
    return shipped.get(name) or sys.modules.get(name)


def user_module(name: str, namespace: dict[str, Any]) -> ModuleType | None:
    """The user's module that `import name` gives in `namespace`, imported if need be. None for a library."""
    if isinstance(module := loaded_module(name, namespace), ModuleType):
        return module if origin.is_user_module(module) else None
    parent = name.rpartition(".")[0]
    if parent and not hasattr(user_module(parent, namespace), "__path__"):
        return None
    if not parent and not ((place := origin.locate(name)) and _is_users(place)):
        return None
    try:
        return importlib.import_module(name)
    except Exception:  # The function meets the same error if it gets that far, and may handle it.
        return None


def _is_users(place: str) -> bool:
    return place not in ("built-in", "frozen") and origin.is_user_file(place)


@lru_cache(maxsize=256)
def only_subscripts(code: CodeType) -> tuple[str, ...]:
    """The column names in a function's `row["name"]` expressions, if those are its only uses of the row.

    Empty also if some name is first read after a branch, and so may not be needed.
    """
    if not code.co_argcount or {"locals", "vars", "eval", "exec", "query", "breakpoint"} & set(code.co_names):
        return ()
    row, ops = code.co_varnames[0], _ops(code)
    names, branched = dict[str, None](), False
    for index, (op, value) in enumerate(ops):
        branched |= op == "JUMP"
        if op.endswith("_FAST") and value == row:
            first = _steps(ops, index + 1)[:1] if op == "LOAD_FAST" else ()
            if not first or not first[0].is_item or (branched and first[0].key not in names):
                return ()
            names[first[0].key] = None
    return () if row in code.co_cellvars else tuple(names)


def assigned_name(frame: FrameType) -> str | None:
    """The variable that will get the result of the call that a frame is making, or None."""
    for op, value in _ops(frame.f_code, after=frame.f_lasti):
        if op in _STORES:
            return str(value) if value.isidentifier() else None
        if (value if op == "JUMP" else op).startswith(_ENDS):
            return None
    return None
