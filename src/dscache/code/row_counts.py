"""Reads a batched function's code to see whether it can give a row no output, or several.

It traces each returned column back to where it is built. A library's function is taken to give one result for each
item, unless its name says that it drops or joins items.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from dscache.code import origin, trees

_RESHAPES = re.compile(
    r"chain|from_iterable|reduce|explode|melt|set|unique|drop_duplicates|dropna|drop_nulls?"
    r"|filter|filterfalse|compress|query|merge|join_asof|list_flatten|repeat_interleave|extractall|(split|create)_documents|findall"
)
_CONCATENATES = {"concatenate", "concat", "cat", "hstack"}
_CHANGES_LENGTH = {"insert", "remove", "add"}
_SUB_BATCHES = re.compile(r"(?i)batch|loader|^range\(.*,.*,")  # What a loop over parts of a batch runs through.
_FLATTENS = re.compile(r"flatten|(np|numpy)\.repeat|(pa\..*|\w+\['\w+'\](\.combine_chunks\(\))?)\.flatten")
_GROWS = {"append", "extend", "insert"}
_OVERFLOW = "return_overflowing_tokens"


def may_change_count(function: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether one row of a batch may give another count of outputs than one. True for code that has no source."""
    while isinstance(function, functools.partial):
        function, keywords = function.func, {**function.keywords, **keywords}
    return bool(keywords.get(_OVERFLOW)) or _returns_uneven(function, set())


def _returns_uneven(function: Any, visited: set[Any]) -> bool:
    """Whether a callable may return a column that has not one item for each row."""
    owner = getattr(function, "__self__", function)
    if type(function) is not FunctionType:
        function = getattr(function, "__func__", None) or inspect.getattr_static(function, "__call__", None)
    if type(function) is not FunctionType or function in visited:
        return False
    visited.add(function)
    if not origin.is_user_function(function):
        return _returns_uneven(vars(function).get("__wrapped__"), visited)
    tree = trees.definition(function)
    return tree is None or _Trace(tree, trees.known_values(function) | {"self": owner}, visited).returns_uneven()


class _Trace:
    """Finds out whether the expressions of one function may be uneven, which means not one item for each row."""

    def __init__(self, tree: trees.Definition, known: dict[str, Any], visited: set[Any]) -> None:
        self._tree, self._known, self._visited = tree, known, visited
        self._parents, self._traced = trees.parents(tree), set[str]()

    def returns_uneven(self) -> bool:
        if isinstance(self._tree, ast.Lambda):
            return self._is_uneven(self._tree.body)
        own = [node for node in ast.walk(self._tree) if self._enclosing(node, trees.Definition)[:1] == [self._tree]]
        if yields := [node for node in own if isinstance(node, ast.Yield | ast.YieldFrom)]:
            return any(isinstance(node, ast.YieldFrom) for node in yields) or not self._runs_once_a_row(yields)
        return any(self._is_uneven(node.value) for node in own if isinstance(node, ast.Return) and node.value)

    def _is_uneven(self, node: ast.AST) -> bool:
        match node:
            case ast.ListComp(generators=loops) | ast.GeneratorExp(generators=loops):
                is_flattened = len(loops) > 1 and not (len(loops) == 2 and _is_over_sub_batches(loops[0]))
                return is_flattened or any(loop.ifs for loop in loops) or self._is_uneven(loops[0].iter)
            case ast.DictComp(value=value, generators=loops):
                return self._is_uneven(value) or self._is_uneven(loops[0].iter)
            case ast.SetComp() | ast.Compare():  # The second is a mask, if it is not a column.
                return isinstance(node, ast.SetComp) or any(map(self._is_uneven, ast.iter_child_nodes(node)))
            case ast.Subscript(value=owner, slice=key):
                return self._is_mask(key) or self._is_uneven(owner)
            case ast.Call():
                return self._call_is_uneven(node)
            case ast.Name(id=name):
                return self._is_built_unevenly(name)
            case ast.Lambda():
                return False
        return any(map(self._is_uneven, ast.iter_child_nodes(node)))

    def _call_is_uneven(self, call: ast.Call) -> bool:
        name, keywords = trees.last_name(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
        if _RESHAPES.fullmatch(name) or getattr(keywords.get(_OVERFLOW), "value", _OVERFLOW in keywords):
            return True
        has_counts = len(call.args) == 1 and not isinstance(call.args[0], ast.Constant)
        if _FLATTENS.fullmatch(ast.unparse(call.func)) or (
            name == "repeat" and has_counts
        ):  # Not a tensor's own method.
            return True
        if name == "sum" and len(call.args) > 1 and self._is_list(call.args[1]):
            return True
        if name in ("split", "splitlines") and "'join'" in ast.dump(call.func):
            return True
        is_along_rows = not any(getattr(keywords.get(axis), "value", axis in keywords) for axis in ("axis", "dim"))
        is_of_any_length = bool(call.args) and not isinstance(call.args[0], ast.List | ast.Tuple)
        if (
            name in _CONCATENATES
            and is_along_rows
            and is_of_any_length
            and not any(map(_is_over_sub_batches, ast.walk(self._tree)))
        ):
            return True
        inner = [node for node in self._definitions_of(name) if isinstance(node, trees.Definition)]
        if name not in self._traced and inner and inner != [self._tree]:
            self._traced.add(name)
            if any(_Trace(node, self._known, self._visited).returns_uneven() for node in inner):
                return True
        helper = self._value_of(call.func)
        return _returns_uneven(helper, self._visited) or any(map(self._is_uneven, ast.iter_child_nodes(call)))

    def _is_built_unevenly(self, name: str) -> bool:
        if name in self._traced:
            return False
        self._traced.add(name)
        appends: dict[str, list[ast.AST]] = {}
        for node in ast.walk(self._tree):
            match node:
                case ast.Call(func=ast.Attribute(value=target, attr="append")) if self._is_column_of(name, target):
                    appends.setdefault(ast.unparse(target), []).append(node)
                case _ if self._resizes(name, node):
                    return True
        is_uneven = not all(map(self._runs_once_a_row, appends.values()))
        loops = [loop.iter for calls in appends.values() for loop in self._enclosing(calls[0], ast.For)]
        sources = [node for node in self._definitions_of(name) if isinstance(node, ast.expr)]
        return is_uneven or any(map(self._is_uneven, [*loops, *sources]))

    def _resizes(self, name: str, node: ast.AST) -> bool:
        """Whether a node may add any number of items to a column in a variable, or remove some."""
        match node:
            case ast.Call(func=ast.Attribute(value=target, attr=method), args=given) if self._is_column_of(
                name, target
            ):
                if method == "update":
                    return any(map(self._is_uneven, [*given, *node.keywords]))
                is_by_place = method == "pop" and (not given or self._is_place(given[0]))
                return (
                    is_by_place or method in _CHANGES_LENGTH or (method == "extend" and not self._is_in_sub_batch(node))
                )
            case ast.Expr(value=ast.Call(func=callee, args=given)) if name in map(trees.root, given):
                helper = self._value_of(callee)
                bodies = (
                    [trees.definition(helper)]
                    if type(helper) is FunctionType
                    else self._definitions_of(trees.last_name(callee))
                )
                return any(_GROWS & trees.names_in(body) for body in bodies if body)
            case ast.AugAssign(target=target, op=ast.Add()) if self._is_column_of(name, target):
                pass
            case ast.Assign(targets=[ast.Name(id=own)], value=ast.BinOp() | ast.List() as value) if own == name:
                if name not in trees.names_in(value):
                    return False
            case _:
                return False
        return bool(self._enclosing(node, ast.For)) and not self._is_in_sub_batch(node)

    def _is_column_of(self, name: str, target: ast.expr) -> bool:
        """Whether an expression is a variable or one of its columns, and not one row's item, as in `ids[i]`."""
        match target:
            case ast.Subscript(slice=key) if self._is_place(key):
                return False
            case ast.Subscript(value=owner) | ast.Attribute(value=owner) | ast.Call(func=ast.Attribute(value=owner)):
                return self._is_column_of(name, owner)
        return trees.root(target) == name

    def _is_place(self, key: ast.expr) -> bool:
        """Whether a key is a number, or the counter of a loop over `range` or `enumerate`."""
        if isinstance(key, ast.Constant):
            return isinstance(key.value, int)
        loops = (loop for loop in ast.walk(self._tree) if isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call))
        counted = (loop for loop in loops if re.match(r"(range|enumerate)\(", ast.unparse(loop.iter)))
        return trees.last_name(key) in {
            trees.last_name(getattr(it.target, "elts", [it.target])[0]) for it in counted
        } - {""}

    def _definitions_of(self, name: str) -> Iterator[ast.AST]:
        """Yield the inner function with this name, and each value assigned to the variable or to an entry of it."""
        for node in ast.walk(self._tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
                yield node
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                parts = (part for target in targets for part in getattr(target, "elts", [target]))
                if any(self._is_column_of(name, part) for part in parts):
                    yield node.value

    def _runs_once_a_row(self, nodes: Sequence[ast.AST]) -> bool:
        """Whether exactly one of these nodes runs on each way through the body of the one loop around them."""
        loops = [loop for node in nodes for loop in self._enclosing(node, ast.For | ast.While)]
        per_row = {loop for loop in loops if not self._takes_sub_batches(loop) and not _is_over_keys(loop, nodes[0])}
        return len(per_row) < 2 and all(_counts(loop.body, nodes, {0}) <= {1} for loop in per_row)

    def _is_in_sub_batch(self, node: ast.AST) -> bool:
        loops = [loop for loop in self._enclosing(node, ast.For) if not _is_over_keys(loop, node)]
        return bool(loops) and self._takes_sub_batches(loops[0])

    def _takes_sub_batches(self, loop: ast.AST) -> bool:
        """Whether a loop goes through the batch a few rows at a time. Inside another loop, it cuts up one row."""
        return _is_over_sub_batches(loop) and not self._enclosing(loop, ast.For)

    def _enclosing(self, node: ast.AST, kind: Any) -> list[Any]:
        """The nodes of a kind that lie around `node`, innermost first."""
        parent = self._parents.get(node) if node is not self._tree else None
        return [] if parent is None else [parent] * isinstance(parent, kind) + self._enclosing(parent, kind)

    def _is_mask(self, key: ast.expr) -> bool:
        keys = [key, *self._definitions_of(key.id)] if isinstance(key, ast.Name) else [key]
        if any(isinstance(it, ast.ListComp) and self._is_uneven(it) for it in keys):
            return True
        nodes = [node for it in keys if "astype(int" not in ast.unparse(it) for node in ast.walk(it)]
        tests = {"notna", "notnull", "isin", "contains", "nonzero", "where", "duplicated"}
        return any(isinstance(node, ast.Compare | ast.Invert) or trees.last_name(node) in tests for node in nodes)

    def _is_list(self, node: ast.expr) -> bool:
        values = self._definitions_of(node.id) if isinstance(node, ast.Name) else [node]
        return any(isinstance(value, ast.List | ast.ListComp) for value in values)

    def _value_of(self, node: ast.expr) -> Any:
        """The live function or object that an expression names, where that is known without running any code."""
        if not isinstance(node, ast.Attribute):
            return self._known.get(node.id) if isinstance(node, ast.Name) else None
        owner = self._value_of(node.value)
        found = inspect.getattr_static(owner, node.attr, None)
        is_method = type(found) is FunctionType and not isinstance(owner, ModuleType | type)
        return found.__get__(owner) if is_method and found else found


def _counts(block: Sequence[ast.stmt], nodes: Sequence[ast.AST], so_far: set[int]) -> set[int]:
    """The possible counts of how many of `nodes` have run when a loop's body ends."""
    if not block or not so_far:
        return so_far
    first, rest = block[0], block[1:]
    match first:
        case ast.Raise():
            return set()
        case ast.Continue() | ast.Break():
            return so_far
        case ast.If(body=one, orelse=other):
            ways = [one, other]
        case ast.Try(body=body, handlers=handlers, orelse=orelse):
            ways = [[*body, *orelse], *(handler.body for handler in handlers)]
        case ast.With(body=body):
            ways = [body]
        case _:
            inside = sum(node in nodes for node in ast.walk(first))
            return _counts(rest, nodes, {count + inside for count in so_far})
    if not any(node in nodes or isinstance(node, ast.Continue | ast.Break) for node in ast.walk(first)):
        return _counts(rest, nodes, so_far)
    return set().union(*(_counts([*way, *rest], nodes, so_far) for way in ways))


def _is_over_sub_batches(loop: ast.AST) -> bool:
    """Whether a loop takes several rows at a time, as in `for start in range(0, len(texts), 32)`."""
    source = getattr(loop, "iter", None)
    if not isinstance(source, ast.Call):
        return False
    name = trees.last_name(source.func)
    return bool(_SUB_BATCHES.search(ast.unparse(source) if name == "range" else name))


def _is_over_keys(loop: ast.AST, change: ast.AST) -> bool:
    """Whether a loop picks the list that is changed, as in `for key in out: out[key].append(...)`."""
    changed = getattr(change, "func", None) or getattr(change, "target", None)
    return isinstance(loop, ast.For) and bool(changed and trees.names_in(loop.target) & trees.names_in(changed))
