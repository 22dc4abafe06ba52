"""The rule that a rate limiter is not state, and is no part of a key. Like a semaphore, it only decides when calls run.

| A limiter | Is known by |
|---|---|
| Of the user's | Variables and attributes that change, and whose values end only in one another and in a `sleep` |
| Of a library | The name of its class, which reads a clock and waits. The user's code must take no value from it |
"""

from __future__ import annotations

import ast
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import origin, source, trees
from dscache.code.scopes import Local
from dscache.keys.hash.breakdown import attributes
from dscache.keys.hash.slots import LEFT_OUT, Assignments, Identity, Slot, has_no_setter
from dscache.keys.walk import members
from dscache.keys.walk.program import Function, Program, Site, Unknown, is_logging, is_record
from dscache.keys.walk.walker import Walk

_CLOCKS = {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "now", "utcnow"}
_ONLY_COMPUTE = _CLOCKS | {"abs", "ceil", "float", "floor", "int", "len", "max", "min", "round", "sum", "list"}
_ONLY_COMPUTE |= {"deque", "get", "get_event_loop", "get_running_loop", "timedelta", "total_seconds"}
_CHANGE_A_LIST = {"append", "appendleft", "clear", "pop", "popleft"}
_WAITS = {"sleep", "call_at", "call_later"}
_LIMITER = re.compile(r"Limiter|RateLimit|Throttl|(Token|Leaky)Bucket")
Variable = Identity | str | tuple[Function, Local]  # A global's place, an attribute's name, or a local.


def assignments(walk: Walk) -> Assignments:
    """What limiters count as: None for the user's variables and attributes, and nothing for a library's object."""
    called = (name[:-2] for it in walk.sources().values() for name, _ in it.effects if name.endswith("()"))
    has_own = "sleep" in walk.found.names and not _CLOCKS.isdisjoint(called)
    classes = set(filter(_is_limiter, walk.hasher.classes()))
    found: Assignments = {}
    with suppress(Unknown, RecursionError):
        program = Program(walk) if has_own or classes else None
        if program is None or walk.found.names & {"vars", "__dict__", "locals", "globals", "asdict", "astuple"}:
            return {}
        for slot in _own_slots(program) if has_own else ():
            found.setdefault(id(slot.owner), (slot.owner, {}))[1][slot.key] = None
        limiters = [it for it in walk.hasher.hashed() if type(it) in classes]
        found |= {id(it): (it, LEFT_OUT) for it in limiters if _waits(it, program) and _is_only_a_gate(it, program)}
    return found


# The user's own limiters.


def _own_slots(program: Program) -> Iterator[Slot]:
    """Yield the places of the variables and attributes that only pace calls, if any of them changes."""
    sleeps = [it for it in program.sites(ast.Expr) if _called_name(it.node) == "sleep"]
    timed = [it for it in sleeps if trees.names_in(it.function.tree) & _CLOCKS or _calls_a_timed_helper(it, program)]
    pacing = _leading_to(timed, program)
    while unfit := {it for it in pacing if not all(_only_paces(use, pacing) for use in _uses(it, program))}:
        pacing -= unfit
    shared = [it for it in pacing if not isinstance(it[0], Function)]
    changed = [it for it in shared if any(map(_is_changed, _uses(it, program)))]
    if changed and all(_is_its_own(slot, program) for it in changed for slot in _slots_of(it, program)):
        yield from (slot for it in shared for slot in _slots_of(it, program) if _is_its_own(slot, program))


def _calls_a_timed_helper(sleep: Site, program: Program) -> bool:
    called = trees.names_in(sleep.function.tree)
    return any(it.value.__name__ in called and trees.names_in(it.tree) & _CLOCKS for it in program.functions.values())


def _leading_to(sleeps: list[Site], program: Program) -> set[Variable]:
    """The variables that decide whether and how long these statements sleep, directly or through one another."""
    found: set[Variable] = set()
    pending = list(sleeps)
    for statement in pending:
        tests = [it.test for it in statement.around() if isinstance(it, ast.If | ast.While)]
        loops = [it for it in statement.around() if isinstance(it, ast.While)][:1]
        tests += [it.test for loop in loops for it in ast.walk(loop) if isinstance(it, ast.If)]
        nodes = (node for part in (statement.node, *tests) for node in ast.walk(part))
        for variable in {it for node in nodes if (it := _variable(statement.at(node)))} - found:
            found.add(variable)
            pending += [_statement(it) for it in _uses(variable, program) if _is_changed(it)]
    return found


def _variable(site: Site) -> Variable | None:
    """The variable or attribute that a node names. None for other nodes, and for modules, functions and methods."""
    node = site.node
    if not isinstance(node, ast.Name | ast.Attribute) or site.is_called:
        return None
    if isinstance(node, ast.Attribute):
        return node.attr
    if local := site.local:
        return None if [node.id] == site.function.positional[:1] else (site.function, local)
    slot = site.function.slot(node.id)
    return None if isinstance(slot.get(), ModuleType | type) or callable(slot.get()) else slot.identity


def _uses(variable: Variable, program: Program) -> list[Site]:
    """The nodes that name a variable. An object that is only being made is not the captured one."""
    named = (it for it in program.sites(ast.Name | ast.Attribute) if not it.is_of_new_object)
    name = variable if isinstance(variable, str) else getattr(variable[1], "name", variable[1])
    found = [it for it in named if trees.last_name(it.node) == name]
    is_global = not isinstance(variable, str) and not isinstance(variable[0], Function)
    return [it for it in found if _variable(it) == variable or (is_global and _may_be_in_module(it))]


def _may_be_in_module(site: Site) -> bool:
    return isinstance(site.node, ast.Attribute) and not site.is_of_self


def _statement(site: Site) -> Site:
    return site.at(next((it for it in site.around() if isinstance(it, ast.stmt | ast.Lambda)), site.node))


def _is_changed(use: Site) -> bool:
    whole: Any = trees.with_accesses(use.node, use.function.parent_of)
    return not isinstance(whole.ctx, ast.Load) or (use.at(whole).is_called and trees.last_name(whole) in _CHANGE_A_LIST)


def _only_paces(use: Site, pacing: set[Variable]) -> bool:
    statement = _statement(use)
    return _paces(statement, pacing) and not isinstance(statement.node, ast.With | ast.AsyncWith)


def _paces(statement: Site, pacing: set[Variable], *, is_inside: bool = False) -> bool:
    """Whether a statement does nothing but sleep, log, and keep the `pacing` variables up to date."""
    node = statement.node

    def all_pace(*blocks: list[ast.stmt]) -> bool:
        return all(_paces(statement.at(it), pacing, is_inside=True) for block in blocks for it in block)

    def is_kept(target: ast.expr) -> bool:
        if isinstance(target, ast.Tuple):
            return all(map(is_kept, target.elts))
        while isinstance(target, ast.Subscript):
            target = target.value
        return _variable(statement.at(target)) in pacing

    match node:
        case ast.Assign(targets=targets, value=value):
            return all(map(is_kept, targets)) and _only_computes(value)
        case ast.AugAssign(target=target, value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
            return is_kept(target) and _only_computes(value)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=name)) as call) if name in _CHANGE_A_LIST:
            return is_kept(owner) and all(map(_only_computes, call.args))
        case ast.Expr(value=value):
            return _called_name(node) == "sleep" or is_logging(statement) or isinstance(value, ast.Constant)
        case ast.If(test=test) | ast.While(test=test):
            return _only_computes(test) and all_pace(node.body, node.orelse) and _exits_harmlessly(statement, pacing)
        case ast.With() | ast.AsyncWith():  # A lock.
            return is_inside and not any(it.optional_vars for it in node.items) and all_pace(node.body)
        case ast.Return(value=value):
            return is_inside and value is None
    return is_inside and isinstance(node, ast.Pass | ast.Break | ast.Continue | ast.Global | ast.Nonlocal)


def _exits_harmlessly(branch: Site, pacing: set[Variable]) -> bool:
    """Whether each `return`, `break` and `continue` in a branch skips only statements that pace."""
    around: ast.AST | None
    exits = {type(it) for it in ast.walk(branch.node)} & {ast.Return, ast.Break, ast.Continue}
    if ast.Return in exits:
        around = next(it for it in branch.around() if isinstance(it, trees.Definition))
    elif exits and isinstance(branch.node, ast.If):
        around = next((it for it in branch.around() if isinstance(it, ast.While | ast.For | ast.AsyncFor)), None)
    else:
        return True
    statements = [it for it in ast.walk(around) if isinstance(it, ast.stmt) and it is not around] if around else []
    simple = (it for it in statements if not isinstance(it, ast.If | ast.While | ast.With | ast.AsyncWith))
    are_idle = all(_paces(branch.at(it), pacing, is_inside=True) or _calls_own_method(branch.at(it)) for it in simple)
    return are_idle and not isinstance(around, ast.For | ast.AsyncFor)


def _calls_own_method(statement: Site) -> bool:
    """Whether a statement is like `self.refill()`, in a method of the same object."""
    call = statement.node.value if isinstance(statement.node, ast.Expr) else None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)) or call.args or call.keywords:
        return False
    first: Any = next(
        it for it in statement.around() if isinstance(it, ast.While | ast.With | ast.AsyncWith | trees.Definition)
    )
    return [trees.last_name(call.func.value)] == statement.function.positional[:1] and first.body[0] is statement.node


def _only_computes(node: ast.AST) -> bool:
    inner = list(ast.walk(node))
    calls = (trees.last_name(it.func) for it in inner if isinstance(it, ast.Call))
    return _ONLY_COMPUTE.issuperset(calls) and not any(
        isinstance(it, ast.NamedExpr | ast.Yield | ast.Await) for it in inner
    )


def _called_name(statement: ast.AST) -> str:
    value = getattr(statement, "value", None)
    value = value.value if isinstance(value, ast.Await) else value
    return trees.last_name(value.func) if isinstance(value, ast.Call) else ""


def _slots_of(variable: Variable, program: Program) -> list[Slot]:
    if not isinstance(variable, str):
        return [use.function.slot(use.node.id) for use in _uses(variable, program) if isinstance(use.node, ast.Name)][
            :1
        ]
    walk = program.walk
    owners = [*walk.hasher.hashed(), *(it.slot.owner for it in walk.found.elements.values() if it.slot)]
    own = (it for it in {id(it): it for it in owners}.values() if is_record(it) and variable in attributes(it))
    return [Slot(it, variable) for it in own]


def _is_its_own(slot: Slot, program: Program) -> bool:
    """Whether a slot holds only numbers and times, and no code can get at them but by the slot's name."""
    owner, walk = slot.owner, program.walk
    if not _is_numeric(slot.get()):
        return False
    if not is_record(owner):  # `_uses` does not see an import in a function, or a look-up by name.
        ids = {it.id for it in walk.found.elements.values() if it.slot and it.slot.identity == slot.identity}
        links = (link for it in walk.found.elements.values() for link in it.links.items())
        is_spelled = "getattr" in walk.found.names and slot.key in walk.found.strings
        return not is_spelled and not any(name.startswith(("import ", "any ")) and to in ids for name, to in links)
    if any(slot.key in it.node.kwd_attrs for it in program.sites(ast.MatchClass)):
        return False
    has_repr = hasattr(owner, "__match_args__") or members.is_driven_by_library(type(owner))
    is_whole = has_repr and walk.hasher.known(owner)
    may_be_shown = is_whole and (_hands_itself_on(owner, program) or not _is_only_a_gate(owner, program))
    texts = [*walk.found.strings, *(it.subject for it in walk.found.elements.values() if type(it.subject) is str)]
    is_spelled = any(text == slot.key or f".{slot.key}" in text for text in texts)
    may_be_chosen = walk.found.names & members.CHOOSES_NAMES - {"eval"} and (
        is_spelled or "getattr" in walk.found.names
    )
    return has_no_setter(owner, slot.key) and not may_be_shown and not may_be_chosen


def _hands_itself_on(owner: Any, program: Program) -> bool:
    """Whether an object's methods do more with `self` than use its attributes, or return it to a `with`."""
    classes = {it.__name__ for it in type(owner).__mro__}
    methods = (it for it in program.functions.values() if classes & set(it.value.__qualname__.split(".")[-2:-1]))
    reads = (read for it in methods for name in it.positional[:1] for read in it.reads_of_parameter(name))
    return any(not isinstance(it.parent, ast.Attribute) and "enter__" not in it.function.value.__name__ for it in reads)


def _is_numeric(value: Any, depth: int = 2) -> bool:
    if depth and isinstance(value, list | deque | dict):
        return all(_is_numeric(it, depth - 1) for it in (value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float) or type(value).__module__ == "datetime"


# The limiters of libraries.


def _is_limiter(cls: type) -> bool:
    if not _LIMITER.search(cls.__name__) or origin.is_user_class(cls):
        return False
    return not _CLOCKS.isdisjoint({*origin.variables_of(cls.__module__), *_names_in_methods(cls)})


def _names_in_methods(cls: type) -> set[str]:
    methods = (it for base in cls.__mro__ for it in vars(base).values() if type(it) is FunctionType)
    return {name for it in methods for code in source.nested(it.__code__) for name in code.co_names}


def _waits(limiter: Any, program: Program) -> bool:
    """Whether a call that is over the limit waits. One that is refused with an error might change a result."""
    library = origin.library_of(type(limiter).__module__)
    handlers = program.sites(ast.ExceptHandler)
    kinds = (it.at(kind) for it in handlers for kind in ast.walk(it.node.type or ast.Pass()))
    caught = [program.value(it) for it in kinds if isinstance(it.node, ast.Name | ast.Attribute)]
    if any(origin.library_of(it.__module__) == library for it in caught if isinstance(it, type)):
        return False
    around = (it for it in program.walk.hasher.hashed() if type(it) is FunctionType)
    names = {
        name for it in around if it.__globals__.get("__name__", "").startswith(library) for name in it.__code__.co_names
    }
    catches_all = any(it is Exception or it is BaseException for it in caught) or not all(
        it.node.type for it in handlers
    )
    own = () if catches_all else program.walk.found.names  # The user's `sleep` may have nothing to do with the limiter.
    return not _WAITS.isdisjoint({*names, *_names_in_methods(type(limiter)), *own})


def _is_only_a_gate(limiter: Any, program: Program) -> bool:
    """Whether the code only enters an object in a `with`, or calls it to wait, and takes no value from it."""
    names = _names_for(limiter, program.walk, depth=2)
    sites = [it for it in program.sites(ast.Name | ast.Attribute) if trees.last_name(it.node) in names]
    sites = [it for it in sites if isinstance(it.node.ctx, ast.Load) and not members.is_constructor(it.function.value)]
    for place, site in enumerate(sites):
        while isinstance(site.parent, ast.Subscript) and site.parent.value is site.node:
            sites[place] = site = site.up()
    return "" not in names and all(map(_is_gate, program.ends(sites)))


def _names_for(value: Any, walk: Walk, depth: int) -> set[str]:
    """The variables, attributes and keys under which the walk has met a value. "" stands for a place with no name."""
    names = {str(it.slot.key) for it in walk.found.elements.values() if it.slot and it.subject is value}
    for element in walk.found.elements.values():
        if element.slot and element.subject is value and element.at.endswith("]"):
            names.update(re.findall(r"\w+", element.name + element.at.partition("[")[0])[-1:])
        elif element.label.endswith(" defaults") and element.node:
            names.update(label[1:] for label, it in element.subject.children if it is value)
    for holder in walk.hasher.hashed():
        if type(holder) in (list, tuple, set) and any(it is value for it in holder):
            names.add("")
        elif type(holder) is dict and (keys := {str(key) for key, it in holder.items() if it is value}):
            names |= keys | (_names_for(holder, walk, depth - 1) if depth else {""})
        elif not isinstance(holder, type):
            names.update(name for name, it in attributes(holder).items() if it is value)
    return names


def _is_gate(use: Site) -> bool:
    if isinstance(use.parent, ast.withitem):
        return use.parent.optional_vars is None
    use = use.up() if isinstance(use.parent, ast.Attribute) else use
    if not use.is_called:
        return False
    call = use.up().up() if isinstance(use.up().parent, ast.Await) else use.up()
    if isinstance(call.parent, ast.UnaryOp) and isinstance(loop := call.up().parent, ast.While):
        return _paces(call.at(ast.While(ast.Constant(True), loop.body, loop.orelse)), set())
    return isinstance(call.parent, ast.Expr) or (isinstance(call.parent, ast.withitem) and _is_gate(call))
