"""Finds the source of the code that runs, and hashes it in a form that is the same on every Python.

A text is accepted only if it compiles to the live code object. After an edit, neither the file nor `inspect` can be
trusted.
"""

from __future__ import annotations
import __future__

import ast
import linecache
import textwrap
import threading
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from dscache.code import syntax
from dscache.display.secrets import redact_source
from dscache.fs.files import digest_json

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_CALLING_FLAGS = 0x3AC  # *args, **kwargs, and the kinds of generator and coroutine.
_UNUSED_LINE = 1_000_000
_VERSIONS_KEPT = 20  # Of each file, for functions that outlive a reload.
_searching = threading.RLock()
_texts: dict[str, list[str]] = {}
_sources: dict[int, tuple[CodeType, SourceCode]] = {}
_trees: dict[tuple[str, str], Definition] = {}  # By the digests of a source. They stay in this process.


@dataclass(frozen=True)
class SourceCode:
    """A function's source, its digests, and facts about how it uses names. `syntax` explains those."""

    digest: str  # Of the code, without docstrings and annotations.
    documented: str  # The same with the docstrings and annotations of nested functions.
    written: str = ""  # The digest of the text as it stands.
    text: str = ""  # Empty if no text compiles to the code.
    line: int = 0
    passed: frozenset[str] | None = None  # None if there is no source: then any name may be handed on.
    effects: frozenset[tuple[str, bool]] = frozenset()
    flows: frozenset[tuple[str, str]] = frozenset()
    annotating: frozenset[str] = frozenset()  # Names that appear only in annotations.


def remember_text(filename: str, text: str) -> None:
    known = _texts.setdefault(filename, [])
    known[:] = [text, *(other for other in known if other != text)][:_VERSIONS_KEPT]


def read_text(filename: str) -> str | None:
    try:
        with tokenize.open(filename) as file:
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return None


def source_of(code: CodeType) -> SourceCode:
    """The source of a code object. If no text compiles to it, the digests are of its bytecode."""
    if id(code) not in _sources:
        digest = digest_json(_signature(code))
        found = SourceCode(digest, digest, digest)
        with _searching, suppress(RecursionError):
            found = next((source for text in _candidates(code.co_filename) if (source := find_in(text, code))), found)
        remember_source(code, found)
    return _sources[id(code)][1]


def tree_of(code: CodeType) -> Definition | None:
    """The syntax tree that a code object was compiled from. Unlike the source's `text`, it has its credentials."""
    found = source_of(code)
    return _trees.get((found.documented, found.written))


def remember_source(code: CodeType, source: SourceCode) -> None:
    _sources[id(code)] = code, source  # Holding the code keeps its id from being used again.


def _candidates(filename: str) -> Iterator[str]:
    yield from _texts.get(filename, ())
    if cell := cached_text(filename):
        yield cell
    if text := read_text(filename):
        remember_text(filename, text)
        yield text
    if filename.startswith(("<timed", "<magic")):
        yield from _magic_bodies()


def cached_text(filename: str) -> str:
    entry: Any = linecache.cache.get(filename, ())
    return "".join(entry[2]) if len(entry) == 4 else ""


def _magic_bodies() -> Iterator[str]:
    """Yield the code under magics such as `%%time`. It has no file, and is a string in the cell that IPython ran."""
    for filename in reversed(list(linecache.cache)):
        if (cell := cached_text(filename)).startswith("get_ipython().run_") and (tree := parse(cell)):
            strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
            yield from (string for string in strings if isinstance(string, str))


def find_in(text: str, code: CodeType) -> SourceCode | None:
    """The source of the function in `text` that compiles to this code object, or None."""
    wanted = _signature(code)
    definitions = _definitions(text).get(code.co_name, [])
    for node, top, in_class in sorted(definitions, key=lambda found: abs(_first_line(found[0]) - code.co_firstlineno)):
        for compiled in _compilations(text, node, top, in_class, code.co_flags & _LAZY_ANNOTATIONS):
            if compiled.co_name == code.co_name and _signature(compiled) == wanted:
                return _source(text, node)
    return None


def digests_in(text: str, name: str) -> set[str]:
    """The digests of the functions with this name in a text. Empty if one is nested too deeply to walk."""
    with suppress(RecursionError):
        return {_source(text, node).digest for node, _, _ in _definitions(text).get(name, [])}
    return set()


@lru_cache(maxsize=64)
def parse(text: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return None


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[str, list[tuple[Definition, ast.AST, ast.AST | None]]]:
    """The functions in a text by name, each with its top-level statement and the method that it is or lies in."""
    found: dict[str, list[tuple[Definition, ast.AST, ast.AST | None]]] = {}
    tree = parse(text)
    pending: list[tuple[ast.AST, ast.AST, ast.AST | None]] = [(top, top, None) for top in (tree.body if tree else ())]
    for node, top, method in pending:
        if isinstance(node, Definition):
            found.setdefault(getattr(node, "name", "<lambda>"), []).append((node, top, method))
        for child in ast.iter_child_nodes(node):
            is_method = isinstance(node, ast.ClassDef) and isinstance(child, Definition)
            pending.append((child, top, method or (child if is_method else None)))
    return found


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _compilations(text: str, node: Definition, top: Any, method: Any, flags: int) -> Iterator[CodeType]:
    """Yield what a function compiles to: in its module, alone as in a cell, and unparsed as autoreload does it."""
    for tree in (parse(text), _alone(top)):
        yield from _compiled_at(tree, node, flags)
    outer = method or next((inner for inner in ast.walk(top) if isinstance(inner, Definition)), top)
    unparsed = ast.unparse(outer)
    patch = parse(f"class __autoreload_class__:\n{textwrap.indent(unparsed, '    ')}" if method else unparsed)
    for twin in ast.walk(patch) if patch else ():
        if isinstance(twin, Definition) and ast.dump(twin) == ast.dump(node):
            yield from _compiled_at(patch, twin, flags)


@lru_cache(maxsize=64)
def _alone(statement: ast.stmt) -> ast.Module:
    return ast.Module([statement], [])


def _compiled_at(tree: ast.Module | None, node: Definition, flags: int) -> list[CodeType]:
    name = getattr(node, "name", "<lambda>")
    found = _compile(tree, flags).get((name, _first_line(node)), [])
    if len(found) < 2 or not isinstance(node, ast.Lambda):
        return found
    # Lambdas that share a line are told apart by moving this one to a line of its own.
    lines = node.lineno, node.end_lineno
    node.lineno, node.end_lineno = _UNUSED_LINE, _UNUSED_LINE + 1
    try:
        return _compile.__wrapped__(tree, flags).get((name, node.lineno), [])
    finally:
        node.lineno, node.end_lineno = lines


@lru_cache(maxsize=64)
def _compile(tree: Any, flags: int) -> dict[tuple[str, int], list[CodeType]]:
    found: dict[tuple[str, int], list[CodeType]] = {}
    with suppress(SyntaxError, ValueError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for code in nested(compile(tree, "<source>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)):
            found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all those inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _signature(value: Any) -> Any:
    """A code object as plain data, without its line numbers and file name."""
    if isinstance(value, CodeType):
        counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags & _CALLING_FLAGS
        names = value.co_name, value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        handlers = getattr(value, "co_exceptiontable", b"")
        return [value.co_code.hex(), handlers.hex(), counts, names, _signature(value.co_consts)]
    if isinstance(value, frozenset):
        return {"set": sorted(map(ascii, value))}
    return [_signature(item) for item in value] if isinstance(value, tuple) else ascii(value)


@lru_cache(maxsize=4096)
def _source(text: str, node: Definition) -> SourceCode:
    if isinstance(node, ast.Lambda):
        shown = ast.get_source_segment(text, node) or ""
    else:
        shown = textwrap.dedent("\n".join(text.split("\n")[node.lineno - 1 : node.end_lineno]))
    body = syntax.body_of(node)
    bare, documented = (digest_json(syntax.form_of_function(node, docs)) for docs in (False, True))
    uses = syntax.passed(body), syntax.effects(body), syntax.flows(node, body), syntax.annotating(body)
    safe = redact_source(shown, node, lambda name: _parameters(text).get(name, []))
    _trees[documented, digest_json(shown)] = node
    return SourceCode(bare, documented, digest_json(shown), safe, node.lineno, *uses)


@lru_cache(maxsize=64)
def _parameters(text: str) -> dict[str, list[str]]:
    """Map each function or class in a text to the parameters that a call fills by position."""
    found = {}
    for name, definitions in _definitions(text).items():
        for node, top, _ in definitions:
            called = getattr(top, "name", name) if name == "__init__" else name
            found[called] = syntax.positional(node.args)
    return found
