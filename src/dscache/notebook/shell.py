"""Holds every use of a private or undocumented part of IPython. `import dscache` loads this file, but not IPython."""

from __future__ import annotations

import ast
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any


def has_front_end(shell: Any) -> bool:
    return getattr(shell, "kernel", None) is not None


def is_running_a_cell(shell: Any) -> bool:
    """Whether a cell is already running, as when `%%time` or `%%capture` passes its body on to IPython."""
    return bool(shell.display_trap._nested_level)


def parse(shell: Any, source: str) -> tuple[ast.Module, str]:
    """Parse source into a tree, and return it with a file name under which tracebacks and `inspect` find its lines."""
    history = shell.history_manager.input_hist_raw if shell.history_manager else []
    name = shell.compile.cache(source, max(len(history) - 1, 1), raw_code=source)
    return shell.transform_ast(shell.compile.ast_parse(source, filename=name)), name


def compile_node(shell: Any, node: ast.mod, name: str, mode: str) -> CodeType:
    """Compile a tree as IPython would, with the `__future__` imports of earlier cells and with `await` allowed."""
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
        code: CodeType = shell.compile(node, name, mode)
    return code


def magics_expression(magics: Any) -> str:
    """Code that gives a registered `Magics` object, when a cell runs it."""
    return f"get_ipython().magics_manager.registry[{type(magics).__name__!r}]"


def set_completer(shell: Any, magic: str, complete: Callable[[str], list[str]] | None) -> None:
    """Set a magic's tab completion, or remove it with None. `complete` gets the text before the cursor."""
    from IPython.core.completer import IPCompleter

    if not isinstance(shell.Completer, IPCompleter):
        return
    shell.strdispatchers.get("complete_command", shell.Completer.custom_completers).strs.pop(magic, None)
    if complete:
        shell.set_hook("complete_command", lambda _, event: complete(event.text_until_cursor) or None, str_key=magic)


def remove_magics(shell: Any, magics: Any) -> None:
    for kind, names in magics.magics.items():
        for name in names:
            shell.magics_manager.magics[kind].pop(name, None)
    shell.magics_manager.registry.pop(magics.__name__, None)


def autoreloaded_module(frame: FrameType) -> Any:
    """The module whose functions `%autoreload` is patching in this frame, without running it again."""
    if str(frame.f_globals.get("__name__")).endswith(".deduperreload"):
        return frame.f_locals["ns"]
    return None
