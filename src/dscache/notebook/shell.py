"""Every use of a private or undocumented part of IPython."""

from __future__ import annotations

import ast
import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from IPython.core.completer import IPCompleter


def has_front_end(shell: Any) -> bool:
    return getattr(shell, "kernel", None) is not None


def parse_body(shell: Any, body: str) -> tuple[ast.Module, str]:
    """A magic's body as a tree, and its file name. A comment stands in for the first line, so line numbers hold."""
    lines = body.splitlines(keepends=True)
    blank = next((number for number, line in enumerate(lines) if line.strip()), 0)
    source = "# %%cached_map\n" + "\n" * blank + shell.transform_cell(body)
    history = shell.history_manager.input_hist_raw if shell.history_manager else []
    name = shell.compile.cache(source, max(len(history) - 1, 1), raw_code=source)
    return shell.transform_ast(shell.compile.ast_parse(source, filename=name)), name


def run_body(shell: Any, tree: ast.Module, name: str, *, quiet: bool) -> Any:
    """Run statement by statement, as IPython does, and return the value of a last expression."""
    __tracebackhide__ = True
    value = None
    for statement in tree.body:
        shown = statement is tree.body[-1] and isinstance(statement, ast.Expr) and not quiet
        node = ast.Expression(statement.value) if shown else ast.Module([statement], [])  # type: ignore[attr-defined]
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            code = shell.compile(node, name, "eval" if shown else "exec")
        value = eval(code, shell.user_global_ns, shell.user_ns)
        if code.co_flags & inspect.CO_COROUTINE:
            value = _wait(value)
    return value


def _wait(coroutine: Any) -> Any:
    """A magic cannot hand control back to the kernel's loop, so a top-level `await` runs on a loop in a thread."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run_until_complete, asyncio.wait([task]))
        try:
            return thread.submit(task.result).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.submit(loop.close)


def set_completer(shell: Any, magic: str, complete: Any | None) -> None:
    """`complete` gets the text before the cursor."""
    if not isinstance(shell.Completer, IPCompleter):
        return
    shell.strdispatchers.get("complete_command", shell.Completer.custom_completers).strs.pop(magic, None)
    if complete:
        shell.set_hook("complete_command", lambda _, event: complete(event.text_until_cursor) or None, str_key=magic)


def remove_magics(shell: Any, magics: Any) -> None:
    for kind, names in magics.magics.items():
        for name in names:
            shell.magics_manager.magics[kind].pop(name, None)
    shell.magics_manager.registry.pop(type(magics).__name__, None)
