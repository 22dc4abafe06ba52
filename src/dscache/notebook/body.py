"""Runs the body of a `%%cached_map` cell as IPython would run it without that first line."""

from __future__ import annotations

import ast
import asyncio
import inspect
import io
import signal
import threading
import tokenize
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

from dscache.notebook import shell

_LAYOUT = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT, tokenize.DEDENT)


@dataclass(frozen=True)
class Body:
    """The statements of a cached cell."""

    ipython: Any
    statements: list[ast.stmt]
    file_name: str
    interactivity: str  # Which values are shown, as in IPython's `ast_node_interactivity`.

    @classmethod
    def parse(cls, ipython: Any, text: str) -> Body:
        """Parse a cell's text. A comment stands in for the magic's line, so that line numbers stay right."""
        blank_lines = next((number for number, line in enumerate(text.splitlines()) if line.strip()), 0)
        source = "# %%cached_map\n" + "\n" * blank_lines + ipython.transform_cell(text)
        tree, file_name = shell.parse(ipython, source)
        interactivity = "none" if _ends_in_semicolon(source) else ipython.ast_node_interactivity
        if interactivity == "last_expr_or_assign":
            return cls(ipython, tree.body + _assigned_value(tree.body), file_name, "last_expr")
        return cls(ipython, tree.body, file_name, interactivity)

    def run(self) -> Any:
        """Run the statements, and return the value of a last expression if it is to be shown."""
        __tracebackhide__ = True
        value = None
        for code in map(self._compile, self.statements):
            value = eval(code, self.ipython.user_global_ns, self.ipython.user_ns)
            if code.co_flags & inspect.CO_COROUTINE:
                value = _await_in_a_thread(value)
        return value

    async def run_awaiting(self) -> Any:
        """Run the statements as `run` does, but await on the kernel's own event loop."""
        __tracebackhide__ = True
        value = None
        for code in map(self._compile, self.statements):
            if code.co_flags & inspect.CO_COROUTINE:
                value = await eval(code, self.ipython.user_global_ns, self.ipython.user_ns)
            else:
                with _interruptible():
                    value = eval(code, self.ipython.user_global_ns, self.ipython.user_ns)
        return value

    def _compile(self, statement: ast.stmt) -> CodeType:
        is_last = statement is self.statements[-1]
        if is_last and isinstance(statement, ast.Expr) and self.interactivity != "none":
            return shell.compile_node(self.ipython, ast.Expression(statement.value), self.file_name, "eval")
        if self.interactivity == "all" or (is_last and self.interactivity == "last"):
            return shell.compile_node(self.ipython, ast.Interactive([statement]), self.file_name, "single")
        return shell.compile_node(self.ipython, ast.Module([statement], []), self.file_name, "exec")


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return [token.string for token in tokens if token.type not in _LAYOUT][-1:] == [";"]


def _assigned_value(statements: list[ast.stmt]) -> list[ast.stmt]:
    """A list with the statement `x` if the last statement assigns to `x`, and otherwise an empty one."""
    match statements[-1:]:
        case [ast.Assign(targets=[ast.Name() as name]) | ast.AugAssign(target=ast.Name() as name)]:
            pass
        case [ast.AnnAssign(target=ast.Name() as name, value=ast.expr())]:
            pass
        case _:
            return []
    return [ast.fix_missing_locations(ast.copy_location(ast.Expr(ast.Name(name.id, ast.Load())), name))]


@contextmanager
def _interruptible() -> Iterator[None]:
    """Let interrupts through in the block. In a cell that awaits, the kernel holds them until the next `await`."""
    held_back = signal.getsignal(signal.SIGINT)
    is_kernels = getattr(held_back, "__module__", "").startswith("ipykernel")
    if not is_kernels or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, held_back)


def _await_in_a_thread(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine in a thread, for use under a magic such as `%%time` that blocks the kernel's loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run_until_complete, asyncio.wait([task]))
        try:
            return thread.submit(task.result).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.submit(loop.close)
