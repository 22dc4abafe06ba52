"""Follows readings of the clock through the user's code, to see whether any of them can decide a result.

This is a taint analysis on syntax trees. A reading is harmless if it only ends in a log, in a duration, or in an entry
of its own in what the step returns. Any use that is not understood counts.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Hashable, Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import trees
from dscache.code.bytecode import references
from dscache.keys.implicit.clock import readings
from dscache.keys.implicit.clock.readings import Reading, Zone
from dscache.keys.implicit.clock.taint import (
    ANY,
    CLEAN,
    DERIVED,
    EMPTY,
    INSTANT,
    SHIFTED,
    STAMP,
    Taint,
    derived,
    holding,
    join,
)

Variables = dict[str, Taint]

_LOGS = re.compile(
    r"p?print.*|log.*|debug|info|warn(ing)?|error|exception|critical|success|trace|echo|dump|sleep|wait|record|observe"
    r"|emit|add_scalars?|set_description|set_postfix(_str)?"
)
_WRITES = re.compile(r"write(lines|rows?)?|execute(many)?")  # They log too, but their object may be read back.
_ADDS_ONE, _ADDS_MANY = {"append", "appendleft", "add", "insert", "put", "put_nowait"}, {"extend", "update"}
_COPIES = {"dict", "list", "tuple", "copy", "deepcopy", "array", "DataFrame", "assign", "from_pydict", "run", "gather"}
_COPIES |= {"asdict", "_asdict", "model_dump", "to_dict", "vars", "values"}
_KEEPS_INSTANT = {"int", "float", "round", "timestamp", "astimezone", "fromtimestamp", "utcfromtimestamp", "Timestamp"}
_FORMATS = {"str", "repr", "format", "isoformat", "strftime", "date", "time", "replace", "ctime", "asctime", "split"}
_FORMATS |= {"localtime", "gmtime", "to_pydatetime", "floor", "normalize", "tz_localize", "tz_convert", "strip"}
_LONGEST_SUFFIX = 3  # A timestamp with "Z" or "UTC" is still a timestamp. With more text it is a sentence.
_SCALES = (ast.Mult, ast.Div, ast.FloorDiv)
_BY_CALENDAR = re.compile(r"offsets|Offset|relativedelta|(Month|Quarter|Year)(End|Begin)|BDay")  # No fixed durations.
_MOST_PASSES = 5


class Analysis:
    """The analysis of all of a step's functions.

    After `run`, `counts` says whether the date can decide a result, and `stamped` has the columns that hold timestamps.
    """

    def __init__(self, functions: Sequence[FunctionType], clocks: Iterable[str], keywords: dict[str, Any]) -> None:
        """Prepare to analyse `functions`. `clocks` name the variables that hold a function such as `time.time`."""
        self.counts, self.zones, self.stamped = False, set[Zone](), set[str]()
        self.functions, self.keywords = functions, keywords
        self.shared: Variables = {mark + name: INSTANT for name in clocks for mark in ("", ".")}  # "." for attributes.
        self._called: set[FunctionType] = set()
        self._results: dict[Hashable, tuple[Taint, Variables]] = {}

    def run(self) -> None:
        for _ in range(_MOST_PASSES):  # A function may read a global before the one that sets it has been seen.
            before, self._results = dict(self.shared), {}
            ends = {function: self._result(function, {}) for function in self.functions}
            if self.shared == before:
                break
        for function, (returned, changed) in ends.items():
            for output in (returned, *changed.values()) if function not in self._called else ():
                self.counts |= not output.holds_only_stamps
                self.stamped.update(output.paths())

    def take(self, reading: Reading) -> Taint:
        """Record a reading's time zones, and return its taint."""
        self.zones.update(reading.zones)
        return Taint(reading.level)

    def call(self, function: FunctionType, arguments: Variables, *, is_recursive: bool) -> tuple[Taint, Variables]:
        """Analyse a call of a helper. Returns the taint of its result, and of what it stores into its arguments."""
        self._called.update([] if is_recursive else [function])
        return self._result(function, {name: value for name, value in arguments.items() if value})

    def _result(self, function: FunctionType, arguments: Variables) -> tuple[Taint, Variables]:
        key = function, frozenset(arguments.items())
        if key not in self._results:
            self._results[key] = derived(*arguments.values()), {}  # For a function that calls itself.
            if tree := trees.definition(function):
                self._results[key] = _CallAnalysis(self, function, tree).run(tree, arguments)
            else:
                self.counts |= bool(arguments) or self._names_a_clock(function)
        return self._results[key]

    def _names_a_clock(self, function: FunctionType) -> bool:
        """Whether a function's bytecode names a clock. This is all that is known of one without source."""
        known = trees.known_values(function)
        for chain in references(function.__code__).chains:
            root = chain.root if chain.scope == "import" else readings.dotted_name(known.get(chain.root))
            names = [root + "".join(map(str, chain.steps[:end])) for end in range(len(chain.steps) + 1)]
            if root and any(map(readings.may_read, names)):
                self.zones.add(readings.LOCAL)
                return True
        return False


class _CallAnalysis:
    """One call of one function, with the taint of each of its local variables."""

    def __init__(self, analysis: Analysis, function: FunctionType, tree: trees.Definition) -> None:
        self._analysis, self._shared, self._function = analysis, analysis.shared, function
        self._known = analysis.keywords | trees.known_values(function)
        self._imports = trees.imports_in(tree)
        self._outer = {name for it in ast.walk(tree) if isinstance(it, ast.Global | ast.Nonlocal) for name in it.names}
        self._variables: Variables = {}
        self._owners: dict[str, ast.expr] = {}  # For a variable that is part of another value: where it was taken.
        self._stored: Variables = {}
        self._returned = EMPTY

    def run(self, tree: trees.Definition, arguments: Variables) -> tuple[Taint, Variables]:
        names = trees.parameters(tree)
        for _ in range(2):  # An inner function may use a variable that is set below it.
            self._variables.update({name: arguments.get(name, CLEAN) for name in names})
            self._block([ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body)
        return self._returned, {name: value for name, value in self._stored.items() if name in names}

    def _inner(self, tree: trees.Definition) -> Taint:
        """Analyse a nested function, and return the taint of its result."""
        outside, returned, self._returned = dict(self._variables), self._returned, EMPTY
        own = trees.parameters(tree)
        self._variables.update(dict.fromkeys(own, CLEAN))
        self._block([ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body)
        result, self._returned = self._returned, returned
        self._variables = {name: join([old, self._stored.get(name, EMPTY)]) for name, old in outside.items()}
        return result

    # Statements.

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                taint = self._value(value)
                for target in targets:
                    self._assign(target, taint, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value), value)
            case ast.AugAssign(target=target, op=operator, value=value):
                self._assign(target, self._value(ast.BinOp(target, operator, value)))
            case ast.Return(value=ast.expr() as value):
                self._returned = join([self._returned, self._value(value)])
            case ast.Expr(value=ast.Call() as call) | ast.Expr(value=ast.Await(value=ast.Call() as call)):
                self._call(call, is_statement=True)
            case ast.If(test=test) | ast.While(test=test):
                for _ in range(2 if isinstance(node, ast.While) else 1):
                    self._decides(self._value(test), [*node.body, *node.orelse])
                    self._either(node.body, node.orelse)
            case ast.For(iter=source) | ast.AsyncFor(iter=source):
                for _ in range(2):
                    self._decides(Taint(self._loop(node.target, source).level), node.body)
                    self._either(node.body, node.orelse)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._variables[node.name] = self._inner(node)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    taint = self._value(item.context_expr)
                    if item.optional_vars:
                        self._assign(item.optional_vars, taint)
                self._block(node.body)
            case ast.Expr(value=value) | ast.Raise(exc=ast.expr() as value):
                self._value(value)
            case _:
                self._other(node)

    def _other(self, node: ast.AST) -> None:
        """Analyse a statement such as `try`, `match` or `assert`. Any part may run, and any reading in it counts."""
        for _, field in ast.iter_fields(node):
            parts = field if isinstance(field, list) else [field]
            if parts and isinstance(parts[0], ast.stmt):
                self._either(parts, [])
            for part in parts:
                if isinstance(part, ast.expr) and not isinstance(node, ast.Delete):
                    self._decides(self._value(part), [ast.Break()])
                elif isinstance(part, ast.AST) and not isinstance(part, ast.stmt):
                    self._other(part)

    def _decides(self, test: Taint, body: Sequence[ast.stmt]) -> None:
        """Count the date if a tainted test chooses whether `body` runs, unless that only logs."""
        self._analysis.counts |= bool(test) and not all(map(_only_logs, body))

    def _either(self, one: Sequence[ast.stmt], other: Sequence[ast.stmt]) -> None:
        """Analyse two branches, and join what they leave in the variables."""
        before = dict(self._variables)
        self._block(one)
        first, self._variables = self._variables, before
        self._block(other)
        for name, taint in first.items():
            self._variables[name] = join([taint, self._variables.get(name, EMPTY)])

    def _loop(self, target: ast.expr, source: ast.expr) -> Taint:
        items = self._value(source)
        is_dict = all(isinstance(key, str) for key, _ in items.fields) and items.level == CLEAN.level
        self._assign(target, CLEAN if is_dict else items.entry(ANY), ast.Subscript(source, ast.Constant(ANY)))
        return items

    def _assign(self, target: ast.expr, taint: Taint, source: ast.expr | None = None) -> None:
        match target:
            case ast.Name(id=name) if name not in self._outer:
                self._variables[name] = taint
                self._owners.pop(name, None)
                if source and trees.root(source) not in ("", name):
                    self._owners[name] = source
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for index, part in enumerate(parts):
                    self._assign(part, taint.entry(index), source and ast.Subscript(source, ast.Constant(index)))
            case _:
                self._store(target, taint)

    def _store(self, place: ast.expr, taint: Taint, seen: tuple[str, ...] = ()) -> None:
        """Record that a variable, attribute or entry may now hold a taint, as may each value that it is part of."""
        match place:
            case ast.Subscript(value=owner, slice=key):
                self._store(owner, DERIVED if self._value(key) else holding([(_key(key), taint)]), seen)
            case _ if not taint or self._dotted(place):  # A library's stream or class keeps nothing.
                pass
            case ast.Attribute(value=owner, attr=name):
                self._shared[f".{name}"] = join([self._shared.get(f".{name}", EMPTY), taint])
                if trees.root(owner) != "self":
                    self._store(owner, holding([(name, taint)]), seen)
            case ast.Name(id=name) if name in self._variables:
                self._variables[name] = join([self._variables[name], taint])
                self._stored[name] = join([self._stored.get(name, EMPTY), taint])
                if name in self._owners and name not in seen:
                    self._store(self._owners[name], taint, (*seen, name))
            case ast.Name(id=name) if not isinstance(self._known.get(name), ModuleType):
                self._shared[name] = join([self._shared.get(name, EMPTY), taint])
            case ast.Starred(value=inner) | ast.Call(func=ast.Attribute(value=inner)):
                self._store(inner, DERIVED, seen)

    # Expressions.

    def _value(self, node: ast.expr) -> Taint:
        match node:
            case ast.Constant(value=constant):
                return EMPTY if constant in (None, 0, "") else CLEAN
            case ast.Name() | ast.Attribute() if reading := readings.of_function(self._dotted(node)):
                return self._analysis.take(reading)
            case ast.Name(id=name):
                return self._variables.get(name, self._shared.get(name, CLEAN))
            case ast.Attribute(value=owner, attr=name):
                taint = self._value(owner)
                return STAMP if taint.is_stamp else taint.entry(name) or self._shared.get(f".{name}", CLEAN)
            case ast.Subscript(value=owner, slice=key):
                taint = self._value(owner)
                if self._value(key):
                    return DERIVED
                return STAMP if taint.is_stamp and self._is_fixed(key) else taint.entry(_key(key))
            case ast.Call():
                return self._call(node)
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.Compare(left=left, ops=operators, comparators=others):
                sides = [self._value(side) for side in (left, *others)]
                if any(map(readings.is_word_for_now, map(self._known_value, others))) and _orders(operators):
                    return self._analysis.take(readings.PARSED_WORD)
                is_identity = all(isinstance(operator, ast.Is | ast.IsNot) for operator in operators)
                return CLEAN if is_identity or all(side.is_time for side in sides) else derived(*sides)
            case ast.JoinedStr(values=parts):
                stamps = [self._value(part) for part in parts if not _is_suffix(part)]
                return STAMP if stamps and all(taint.is_stamp for taint in stamps) else derived(*stamps)
            case ast.FormattedValue(value=inner, format_spec=ast.JoinedStr(values=[spec])) if self._has_words([spec]):
                return derived(self._value(inner))
            case ast.FormattedValue(value=inner) | ast.Await(value=inner) | ast.Starred(value=inner):
                return self._value(inner)
            case ast.NamedExpr(target=target, value=inner):
                self._assign(target, taint := self._value(inner))
                return taint
            case ast.Yield(value=ast.expr() as inner) | ast.YieldFrom(value=inner):
                taint = self._value(inner)
                rows = taint if isinstance(node, ast.YieldFrom) else holding([(ANY, taint)])
                self._returned = join([self._returned, rows])
                return CLEAN
            case ast.IfExp(test=test, body=one, orelse=other):
                return derived(self._value(test)) or join(map(self._value, (one, other)))
            case ast.Lambda():
                return self._inner(node)
        return self._container(node)

    def _container(self, node: ast.expr) -> Taint:
        match node:
            case ast.Dict(keys=keys, values=values):
                if any(self._value(key) for key in keys if key):
                    return DERIVED
                taints = zip(keys, map(self._value, values))
                return join([CLEAN, *(holding([(_key(key), it)]) if key else it for key, it in taints)])
            case ast.Tuple(elts=items) if not any(isinstance(item, ast.Starred) for item in items):
                return holding(enumerate(map(self._value, items)))
            case ast.List(elts=items) | ast.Set(elts=items):
                return holding((ANY, self._value(item)) for item in items)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                tests = []
                for loop in node.generators:
                    tests += [Taint(self._loop(loop.target, loop.iter).level), *map(self._value, loop.ifs)]
                if isinstance(node, ast.DictComp):
                    return derived(*tests, self._value(node.key)) or holding([(ANY, self._value(node.value))])
                return derived(*tests) or holding([(ANY, self._value(node.elt))])
        return derived(*[self._value(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)])

    def _arithmetic(self, node: ast.BinOp) -> Taint:
        left, right, operator = self._value(node.left), self._value(node.right), type(node.op)
        if left.level == right.level == CLEAN.level and operator in (ast.Add, ast.BitOr, ast.Mult):
            return join([left, right])  # Such as `[now] * len(texts)` and `row | {"at": now}`.
        if operator is ast.Sub and left.is_time and right.is_time:
            return CLEAN
        if left.is_stamp and (_is_suffix(node.right) or (operator in _SCALES and self._is_fixed(node.right))):
            return left
        if _BY_CALENDAR.search(ast.unparse(node.right)):
            return derived(left, right)
        if operator in (ast.Add, ast.Sub) and left.is_time and not right:
            return SHIFTED
        return SHIFTED if operator is ast.Add and right.is_time and not left else derived(left, right)

    def _call(self, call: ast.Call, *, is_statement: bool = False) -> Taint:
        name, dotted = trees.last_name(call.func), self._dotted(call.func)
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        arguments = list(map(self._value, given))
        if helpers := [] if dotted else self._helpers(call.func):
            result = join([self._call_helper(helper, call, arguments) for helper in helpers])
            is_guess = owner is not None and trees.root(owner) != "self" and self._known_value(call.func) is None
            return (is_guess and derived(*arguments)) or result  # A library's method may have the same name.
        texts = references(self._function.__code__).strings
        if reading := readings.of_call(dotted or name * bool(owner), call, self._known_value, texts):
            return derived(taint) if (taint := self._analysis.take(reading)) and self._has_words(given) else taint
        if isinstance(cls := self._known_value(call.func), type) and (fields := readings.fields_of(cls)):
            return self._record(fields, call, arguments)
        if name in ("eval", "query", "locals") or (name == "vars" and not given):  # They take variables by name.
            named = re.findall(r"\w+", " ".join(texts)) if given else list(self._variables)
            arguments += (self._variables.get(variable, CLEAN) for variable in named)
            if any(arguments):
                return DERIVED
        subject = self._value(owner) if owner else CLEAN
        callee = self._shared.get(f".{name}", CLEAN) if owner else self._value(call.func)
        if callee:  # A nested function, or a variable that holds a clock.
            self._analysis.counts |= is_statement and any(arguments)
            return derived(*arguments) or callee
        if any(arguments) and not _LOGS.fullmatch(name):
            if owner:
                self._store(owner, self._added(name, call, arguments))
            is_stamped_file = name == "write_text" and arguments[0].is_stamp
            is_understood = name in _ADDS_ONE | _ADDS_MANY or _WRITES.fullmatch(name) or is_stamped_file
            self._analysis.counts |= is_statement and not is_understood
        return self._library_result(name, call, [subject, *arguments])

    def _record(self, fields: dict[str, Any], call: ast.Call, arguments: list[Taint]) -> Taint:
        """The taint of a new dataclass, named tuple or pydantic model. `fields` has each one's default factory."""
        given = holding(zip(fields, arguments[: len(call.args)]))
        made = {name: self._made_by(factory) for name, factory in fields.items() if factory}
        record = join(
            [given, holding(made.items()), _merged(call, [CLEAN] * len(call.args) + arguments[len(call.args) :])]
        )
        for name, taint in record.fields:  # The class's own methods may use them.
            self._shared[f".{name}"] = join([self._shared.get(f".{name}", EMPTY), taint])
        return record

    def _made_by(self, factory: Any) -> Taint:
        if reading := readings.of_function(readings.dotted_name(factory)):
            return self._analysis.take(reading)
        is_reached = any(factory is function for function in self._analysis.functions)
        return self._analysis.call(factory, {}, is_recursive=False)[0] if is_reached else CLEAN

    def _added(self, method: str, call: ast.Call, arguments: list[Taint]) -> Taint:
        """The taint that a library's method leaves in its object, given those of its arguments."""
        if method in _ADDS_ONE:
            return holding([(ANY, arguments[-1])])
        if method in _ADDS_MANY:
            return _merged(call, arguments)
        return DERIVED if _WRITES.fullmatch(method) else CLEAN

    def _library_result(self, name: str, call: ast.Call, inputs: list[Taint]) -> Taint:
        """The taint of what a library's function returns. `inputs` are a method's object, then the arguments."""
        tainted = list(filter(None, inputs))
        if name == "len" and all(taint.fields for taint in tainted):
            return CLEAN
        if name in _COPIES and not any(Taint(taint.level) for taint in inputs[: 1 + len(call.args)]):
            return join([inputs[0], _merged(call, inputs[1:])])
        if name in ("zip", "items", "keys") and not any(Taint(taint.level) for taint in inputs):
            return _paired(name, call, inputs)
        if name == "dumps" and tainted and call.args and isinstance(call.args[0], ast.Dict):
            return STAMP if all(taint.holds_only_stamps for taint in inputs) else DERIVED
        if name == "get" and call.args and not any(inputs[1:]):
            return inputs[0].entry(_key(call.args[0]))
        given = zip([*call.args, *(keyword.value for keyword in call.keywords)], inputs[1:])
        if len(tainted) == 1 and tainted[0].is_stamp and all(taint or self._is_fixed(it) for it, taint in given):
            is_text_template = name in ("format", "replace") and isinstance(call.func, ast.Attribute) and not inputs[0]
            if name in _KEEPS_INSTANT or (name in _FORMATS and not is_text_template and not self._has_words(call.args)):
                return tainted[0] if name in _KEEPS_INSTANT else STAMP
        return derived(*inputs)

    def _helpers(self, callee: ast.expr) -> list[FunctionType]:
        """The user's functions that a call may run."""
        value, name = self._known_value(callee), trees.last_name(callee)
        functions = self._analysis.functions
        for known in (
            value.__func__ if inspect.ismethod(value) else value,
            inspect.getattr_static(value, "__wrapped__", 0),
        ):
            if found := [function for function in functions if function is known]:
                return found
        is_method = isinstance(callee, ast.Attribute) and not self._value(callee.value).is_stamp
        named = [function for function in functions if function.__name__ == name and function is not self._function]
        if is_method and trees.root(callee) not in self._imports:
            return [function for function in named if function.__qualname__.rpartition("<locals>.")[2] != name]
        return named if name not in self._variables else []

    def _call_helper(self, helper: FunctionType, call: ast.Call, arguments: list[Taint]) -> Taint:
        code = helper.__code__
        names = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
        plain = [it for it in call.args if not isinstance(it, ast.Starred)]
        bound = dict(zip(names, plain)) if len(plain) == len(call.args) else {}
        bound |= {it.arg: it.value for it in call.keywords if it.arg and it.arg in code.co_varnames}
        given = dict(zip([*call.args, *(keyword.value for keyword in call.keywords)], arguments))
        passed = {name: given[argument] for name, argument in bound.items()}
        if any(taint for argument, taint in given.items() if argument not in bound.values()):
            passed = dict.fromkeys(code.co_varnames, DERIVED)
        returned, stored = self._analysis.call(helper, passed, is_recursive=helper is self._function)
        for name, taint in stored.items():
            for argument in [bound[name]] if name in bound else given:
                self._store(argument, taint)
        return returned

    def _dotted(self, node: ast.expr) -> str:
        """The full name of the library's module, class or function that an expression names, or ""."""
        if isinstance(node, ast.Attribute) and (owner := self._dotted(node.value)):
            return f"{owner}.{node.attr}"
        if isinstance(node, ast.Name) and node.id in self._imports:
            return self._imports[node.id]
        return readings.dotted_name(self._known_value(node))

    def _known_value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and isinstance(owner := self._known_value(node.value), ModuleType):
            return vars(owner).get(node.attr)
        if isinstance(node, ast.Name):
            return self._known.get(node.id)
        if isinstance(node, ast.Subscript) and type(owner := self._known_value(node.value)) is dict:
            return owner.get(_key(node.slice))
        return node.value if isinstance(node, ast.Constant) else None

    def _has_words(self, arguments: Sequence[ast.expr]) -> bool:
        """Whether a format among some arguments makes a sentence of a reading, as "Today is %F" does."""
        formats = (text for text in map(self._known_value, arguments) if isinstance(text, str) and "%" in text)
        return any(len(re.findall(r"[^\W\d_]", re.sub("%-?.", "", text))) > _LONGEST_SUFFIX + 1 for text in formats)

    def _is_fixed(self, node: ast.expr) -> bool:
        """Whether an expression is the same for every row."""
        return not any(isinstance(part, ast.Name) and part.id in self._variables for part in ast.walk(node))


def _merged(call: ast.Call, arguments: list[Taint]) -> Taint:
    """The taint of the container that `dict(...)` would make of a call's arguments."""
    named = zip(call.keywords, arguments[len(call.args) :])
    entries = (holding([(keyword.arg, taint)]) if keyword.arg else taint for keyword, taint in named)
    return join([CLEAN, *arguments[: len(call.args)], *entries])


def _paired(name: str, call: ast.Call, inputs: list[Taint]) -> Taint:
    """The taint of `zip(...)`, or of a dict's `items()` or `keys()`. `inputs` are the object and then the arguments."""
    if name != "zip":
        return holding([(ANY, holding([(1, inputs[0].entry(ANY))]))]) if name == "items" else CLEAN
    if len(call.args) == 1 and isinstance(call.args[0], ast.Starred):
        return holding((place, holding([(ANY, taint)])) for place, taint in inputs[1].entry(ANY).fields)
    return holding([(ANY, holding(enumerate(taint.entry(ANY) for taint in inputs[1:])))])


def _orders(operators: list[ast.cmpop]) -> bool:
    return any(isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for operator in operators)


def _key(node: ast.expr) -> Hashable:
    return node.value if isinstance(node, ast.Constant) else ANY


def _is_suffix(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value.strip()) <= _LONGEST_SUFFIX


def _only_logs(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    call = call.value if isinstance(call, ast.Await) else call
    return isinstance(call, ast.Call) and bool(_LOGS.fullmatch(trees.last_name(call.func)))
