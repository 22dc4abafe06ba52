"""Gives the syntax trees and texts of the user's code, and finds how names are used in them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

from dscache.code import modules, origin, source
from dscache.code.bytecode import references

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def definition(function: FunctionType) -> Definition | None:
    """The syntax tree of a function, with credentials hidden, or None if it has no source."""
    return _definition(source.source_of(function.__code__).text)


@lru_cache(maxsize=1024)
def _definition(text: str) -> Definition | None:
    # A method with a string that starts at the margin is still indented, and a lambda may span lines.
    for candidate in (text, f"if 1:\n{text}", f"({text})"):
        if tree := source.parse(candidate):
            return next((node for node in ast.walk(tree) if isinstance(node, Definition)), None)
    return None


@lru_cache(maxsize=1024)
def parents(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def parameters(tree: Definition) -> list[str]:
    given = tree.args
    return [it.arg for it in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if it]


def known_values(function: FunctionType) -> dict[str, Any]:
    """The values of the globals, closure variables and defaults that a function can name."""
    code = function.__code__
    names = references(code).names
    known = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # An empty cell.
            known[name] = cell.cell_contents
    known.update(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]))
    return known | (function.__kwdefaults__ or {})


def imports_in(tree: ast.AST) -> dict[str, str]:
    """The dotted name behind each name that a function imports itself."""
    found = {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                found[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            else:
                top = alias.name.partition(".")[0]
                found[alias.asname or top] = alias.name if alias.asname else top
    return found


def last_name(node: ast.AST | None) -> str:
    """The last name in an expression: `b` for both `b` and `a.b`. Empty for other nodes."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def root(node: ast.AST) -> str:
    """The variable that an expression starts from: `a` for `a.b["c"]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def names_in(*trees: ast.AST) -> set[str]:
    return {last_name(node) for tree in trees for node in ast.walk(tree)} - {""}


def uses(tree: ast.AST, *names: str) -> list[Any]:
    """The nodes that name one of `names`, as a variable or an attribute."""
    return [node for node in ast.walk(tree) if last_name(node) in names]


def with_accesses(node: ast.AST, parent_of: dict[ast.AST, ast.AST]) -> ast.AST:
    """Extend a node to the whole of `node.a["b"].c`."""
    while isinstance(parent := parent_of.get(node), ast.Attribute | ast.Subscript) and parent.value is node:
        node = parent
    return node


def user_texts(namespaces: Iterable[dict[str, Any]] = ()) -> Iterator[str]:
    """The text of each of the user's modules, and of each cell that has run."""
    for namespace in {id(it): it for it in (*modules.user_namespaces(), *namespaces)}.values():
        yield from texts_of(namespace)


def program_texts() -> list[str]:
    """The texts of the user's modules and cells, and the program that was given to `python -c`."""
    return [*user_texts(), *_command()]


def has_program_text() -> bool:
    """Whether the main program's source is known. It is not at Python's prompt, or for a piped program."""
    return bool(_command() or texts_of(origin.variables_of("__main__")))


def texts_run_so_far() -> Iterator[str]:
    """Yield the program's texts, with each file that is still running cut off at the line that it has reached."""
    frame: FrameType | None = sys._getframe()
    lines = {}
    while frame:
        if frame.f_code.co_name == "<module>":
            lines[id(frame.f_globals)] = frame.f_lineno if frame.f_code.co_filename.endswith(".py") else None
        frame = frame.f_back
    for namespace in modules.user_namespaces():
        is_file = "_ih" not in namespace
        for text in texts_of(namespace):
            yield "\n".join(text.splitlines()[: lines.get(id(namespace))]) if is_file else text
    yield from _command()


def _command() -> list[str]:
    given = sys.orig_argv
    return (
        given[given.index("-c") + 1 :][:1]
        if "-c" in given and "__file__" not in origin.variables_of("__main__")
        else []
    )


def texts_of(namespace: dict[str, Any]) -> list[str]:
    """The source of a module, or the cells that a notebook has run."""
    cells, path = namespace.get("_ih"), namespace.get("__file__")
    found = [cell for cell in cells if type(cell) is str] if type(cells) is list else []
    if isinstance(path, str) and path.endswith(".py"):
        found.append(modules.loaded_text(path) or source.read_text(path) or "")
    return [text for text in found if text]


def parse_all(text: str) -> Iterator[ast.AST]:
    """Yield the tree of a text, and those of the code under its magics, which IPython has turned into strings."""
    if tree := source.parse(text):
        yield tree
        for node in ast.walk(tree) if "_magic(" in text else ():
            if isinstance(node, ast.Call) and last_name(node.func) in ("run_cell_magic", "run_line_magic"):
                yield from parse_all(str(getattr(node.args[-1], "value", "")) if node.args else "")
