"""`%%cached_map` and `%dscache`."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display

import dscache
from dscache import commands, progress, scope
from dscache.code import modules
from dscache.errors import DscacheError
from dscache.notebook import flags, hook, shell, verdict
from dscache.options import disabled
from dscache.store.cache import Cache
from dscache.store.history import records

_STEPS = ("map", "filter", "from_generator", "cached_map", "cached_filter")
NOTHING = (
    "Nothing in this cell went through dscache. It caches the map, filter, from_generator and save_to_disk calls that "
    "your own code makes on a Dataset or DatasetDict."
)


@magics_class
class DscacheMagics(Magics):  # type: ignore[misc]
    @cell_magic  # type: ignore[untyped-decorator]
    @no_var_expand  # type: ignore[untyped-decorator]
    def cached_map(self, line: str, cell: str) -> Any:
        """Run a cell with its map, filter, from_generator and save_to_disk calls cached, row by row.

        Example::

            %%cached_map
            tokenized = raw["train"].map(tokenize, batched=True)
        """
        __tracebackhide__ = True
        from dscache.api.reroute import rerouting
        from dscache.errors import DryRunStop

        if (arguments := flags.cell_parser().read(line)) is None:
            return None
        tree, name = shell.parse_body(self.shell, cell)
        own = scope.Cell(flags.cell_options(arguments, self.shell.user_ns), _count_steps(tree) == 1)
        try:
            with rerouting(), _lent(own, self.shell.user_global_ns):
                value = shell.run_body(self.shell, tree, name, quiet=cell.rstrip().endswith(";"))
        except DryRunStop:
            return None
        scope.refuse_unmatched(own.unmatched)
        if not own.steps:
            verdict.say(self.shell, "DSCACHE_DISABLE is set, so nothing is cached." if disabled() else NOTHING)
        return value

    @line_magic  # type: ignore[untyped-decorator]
    def dscache(self, line: str) -> None:
        """See and manage the cache.

        Example::

            %dscache why tokenized
        """
        parser = flags.line_parser()
        arguments = parser.read(line or "--help")
        if arguments and arguments.command in flags.NOTEBOOK_COMMANDS:
            getattr(self, f"_{arguments.command}")()
        elif arguments and arguments.command:
            answer = commands.answer(arguments)
            progress.notify()
            if not answer.ok:
                raise DscacheError(answer.text)
            print(answer.text)

    def _panel(self) -> None:
        if shell.has_front_end(self.shell):
            display(dscache.panel())
        else:
            print("The panel needs a notebook. Here, use %dscache why, %dscache ls and %dscache modules.")

    def _modules(self) -> None:
        rows = [(found.name, hook.state_text(found), ", ".join(steps)) for found, steps in hook.module_states()]
        print(commands.table([("module", "state", "steps"), *rows]) if rows else "None of your modules is imported.")

    def _reload(self) -> None:
        names = modules.reload_edited(self.shell.user_ns)
        print(f"Reloaded {', '.join(names)}." if names else "No module has been edited.")

    def _on(self) -> None:
        dscache.enable()
        scope.namespace = self.shell.user_global_ns
        print("dscache is on: every cell is cached until %dscache off.")

    def _off(self) -> None:
        dscache.disable()
        scope.namespace = None
        print("dscache is off: only %%cached_map cells are cached.")


for _magic, _parser in ((DscacheMagics.cached_map, flags.cell_parser()), (DscacheMagics.dscache, flags.line_parser())):
    _magic.__doc__ = f"{inspect.cleandoc(_magic.__doc__ or '')}\n\n{_parser.format_help()}"


@contextmanager
def _lent(cell: scope.Cell, namespace: dict[str, Any]) -> Iterator[None]:
    outer = scope.cell, scope.namespace
    scope.cell, scope.namespace = cell, namespace
    try:
        yield
    finally:
        scope.cell, scope.namespace = outer


def _count_steps(tree: ast.Module) -> int:
    """How many steps a cell shows. One in a loop or a function may be many."""
    count = 0
    for statement in tree.body:
        called = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
        found = sum(getattr(function, "attr", getattr(function, "id", "")) in _STEPS for function in called)
        count += found if isinstance(statement, ast.Assign | ast.Expr) else 2 * found
    return count


def complete_cell(text: str) -> list[str]:
    previous = text.split(" ")[-2:-1]
    if previous == ["--on-error"]:
        return ["raise", "skip"]
    return _labels() if previous == ["--name"] else flags.cell_parser().flags * text.split(" ")[-1].startswith("-")


def complete_line(text: str) -> list[str]:
    parser, (_, *given) = flags.line_parser(), text.split(" ")
    if len(given) < 2 or given[0] not in parser.commands:
        return list(parser.commands)
    names = given[0] in ("why", "rm") and not given[-1].startswith("-")
    return _labels() if names else parser.commands[given[0]].flags


def _labels() -> list[str]:
    return sorted({record.step.label for record in records(Cache.open())})
