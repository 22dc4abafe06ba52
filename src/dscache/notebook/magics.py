"""Defines the magics `%%cached_map` and `%dscache`, and loads and unloads them as an IPython extension."""

from __future__ import annotations

import argparse
import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display

import dscache
from dscache import progress, scope
from dscache.commands.answers import table
from dscache.commands.parser import answer
from dscache.display.report import one_line
from dscache.errors import DryRunStop, DscacheError
from dscache.notebook import hook, magic_line, shell, verdict
from dscache.notebook.body import Body
from dscache.notebook.nothing_cached import nothing_cached
from dscache.notebook.pipeline import Pipeline
from dscache.notebook.snapshot import Snapshot, Uses
from dscache.options import DRY_RUN, disabled
from dscache.store import names, refreshes
from dscache.store.cache import Cache
from dscache.store.history import records
from dscache.store.remote import connection

_MAGIC_CALL = "get_ipython().run_cell_magic('cached_map', "
_STEPS = ("map", "filter", "from_generator", "cached_map", "cached_filter")
UNDONE = "The cell's variables are as they were before it. Run it without --dry-run or --preview to set them."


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
        if (arguments := magic_line.cell_parser().read(line)) is not None:
            body = Body.parse(self.shell, cell)
            with self._stopping(), self._caching(body, arguments):
                return body.run()
        return None

    async def cached_map_awaiting(self, line: str, cell: str) -> Any:
        """Run a `%%cached_map` cell that has an `await`. `pass_on_await` calls this, as a magic cannot await."""
        __tracebackhide__ = True
        if (arguments := magic_line.cell_parser().read(line)) is not None:
            body = Body.parse(self.shell, cell)
            with self._stopping(), self._caching(body, arguments):
                return await body.run_awaiting()
        return None

    def pass_on_await(self, lines: list[str]) -> list[str]:
        """Rewrite the input of a cached cell that awaits into an awaited call of `cached_map_awaiting`."""
        if len(lines) != 1 or not lines[0].startswith(_MAGIC_CALL) or shell.is_running_a_cell(self.shell):
            return lines
        with suppress(SyntaxError, ValueError):  # The magic reports these, with their place.
            line, cell = ast.literal_eval("(" + lines[0].removeprefix(_MAGIC_CALL))
            if self.shell.should_run_async(cell, transformed_cell=self.shell.transform_cell(cell)):
                return [f"await {shell.magics_expression(self)}.cached_map_awaiting({line!r}, {cell!r})\n"]
        return lines

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except DryRunStop as stop:
            for preview in stop.args:
                verdict.show(self.shell, preview)

    @contextmanager
    def _caching(self, body: Body, arguments: argparse.Namespace) -> Iterator[None]:
        from dscache.api.reroute import rerouting

        __tracebackhide__ = True
        own = scope.Cell(magic_line.cell_options(arguments, self.shell.user_ns), _has_one_step(body.statements))
        is_dry_run = own.flags.get("mode") == DRY_RUN
        first_run = len(progress.runs)
        earlier = Snapshot(self.shell.user_ns, Uses.of(body.statements)) if is_dry_run else None
        try:
            with rerouting(), _in_cell(own, self.shell.user_global_ns):
                yield
        finally:
            progress.hits.show()
            has_undone = earlier is not None and earlier.restore()
        scope.refuse_unmatched(own.unmatched)
        if not own.steps:
            nothing = nothing_cached(body.statements, self.shell.user_ns, own.left_alone)
            verdict.say(self.shell, "DSCACHE_DISABLE is set, so nothing is cached." if disabled() else nothing)
        elif arguments.preview:
            verdict.say(self.shell, "No step had rows to compute, so there was nothing to preview.")
        elif unused := _unused_tokens(own, progress.runs[first_run:]):
            verdict.say(self.shell, f"--accept {' '.join(unused)} does nothing here: it suits no step of this cell.")
        if has_undone:
            verdict.say(self.shell, UNDONE)

    @line_magic  # type: ignore[untyped-decorator]
    def dscache(self, line: str) -> None:
        """See and manage the cache.

        Example::

            %dscache why tokenized
        """
        parser = magic_line.line_parser()
        arguments = parser.read(line or "--help")
        if arguments and arguments.command in magic_line.NOTEBOOK_COMMANDS:
            getattr(self, f"_{arguments.command}")()
        elif arguments and arguments.command == "remote":
            self._remote(arguments.url, read_only=arguments.read_only)
        elif arguments and arguments.command:
            found = answer(arguments)
            progress.notify()
            if not found.ok:
                raise DscacheError(found.text)
            if found.html and shell.has_front_end(self.shell):
                display({"text/plain": found.text, "text/html": str(found.html)}, raw=True)
            else:
                print(found.text)

    def _remote(self, url: str | None, *, read_only: bool) -> None:
        if url is not None:
            dscache.set_remote(None if url.lower() in ("off", "none") else url, read_only=read_only)
        elif read_only:
            raise magic_line.BadFlag("%dscache remote: --read-only goes with a URL.")
        if remote := connection.current():
            print(one_line(f"The remote is {remote}{', read-only' if remote.read_only else ''}."))
        else:
            print("There is no remote. `%dscache remote URL` sets one.")

    def _panel(self) -> None:
        if shell.has_front_end(self.shell):
            display(dscache.panel())
        else:
            print("The panel needs a notebook. Here, use %dscache why, %dscache ls and %dscache modules.")

    def _modules(self) -> None:
        pipeline = Pipeline().catch_up()
        step_names = pipeline.names()
        rows = [
            (use.module.name, use.state, ", ".join(step_names[step] for step in use.steps))
            for use in hook.module_uses(pipeline)
        ]
        print(table([("module", "state", "steps"), *rows]) if rows else "None of your modules is imported.")

    def _reload(self) -> None:
        reloaded = hook.reload_edited(self.shell.user_ns)
        print(f"Reloaded {', '.join(reloaded)}." if reloaded else "No module has been edited.")

    def _on(self) -> None:
        dscache.enable()
        scope.namespace = self.shell.user_global_ns
        print("dscache is on: every cell is cached until %dscache off.")

    def _off(self) -> None:
        dscache.disable()
        scope.namespace = None
        print("dscache is off: only %%cached_map cells are cached.")


for _magic, _parser in (
    (DscacheMagics.cached_map, magic_line.cell_parser()),
    (DscacheMagics.dscache, magic_line.line_parser()),
):
    _magic.__doc__ = f"{inspect.cleandoc(_magic.__doc__ or '')}\n\n{_parser.format_help()}"


@contextmanager
def _in_cell(cell: scope.Cell, namespace: dict[str, Any]) -> Iterator[None]:
    outer = scope.cell, scope.namespace
    scope.cell, scope.namespace = cell, namespace
    try:
        yield
    finally:
        scope.cell, scope.namespace = outer


def _unused_tokens(cell: scope.Cell, runs: list[progress.Run]) -> list[str]:
    """The `--accept` tokens that none of a cell's several steps has used, if one had to compute."""
    steps = [run for run in runs if run.step]
    if cell.single_step or not any(run.report.rows_computed for run in steps):
        return []
    versions = (run.cache.version(run.recipe.key) for run in steps if run.cache and run.recipe)
    tokens = {token.strip().lower() for token in cell.flags.get("accept", ())}
    return sorted(tokens and tokens - {it.token for version in versions for it in refreshes.acceptances(version)})


def _has_one_step(statements: list[ast.stmt]) -> bool:
    """Whether a cell surely runs exactly one step. One inside a loop or a function may run many times."""
    holders = [statement for statement in statements for node in ast.walk(statement) if _is_step(node)]
    return len(holders) == 1 and isinstance(holders[0], ast.Assign | ast.Expr)


def _is_step(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name in _STEPS
    return False


def complete_cell(text: str) -> list[str]:
    *_, previous, current = ["", *text.split(" ")]
    if previous == "--on-error":
        return ["raise", "skip"]
    if previous == "--name":
        return sorted({record.step.label for record in records(Cache.open())})
    return magic_line.cell_parser().flags if current.startswith("-") else []


def complete_line(text: str) -> list[str]:
    parser, (_, *given) = magic_line.line_parser(), text.split(" ")
    if len(given) < 2 or given[0] not in parser.commands:
        return list(parser.commands)
    command = parser.commands[given[0]]
    if "step" in command.positionals and not given[-1].startswith("-"):
        return names.known_names(records(Cache.open()))
    return command.flags


def load_ipython_extension(ipython: Any) -> None:
    """Register the magics and hooks. IPython calls this for `%load_ext dscache`."""
    _remove_transformer(ipython)
    ipython.register_magics(own := DscacheMagics(ipython))
    ipython.input_transformers_post.append(own.pass_on_await)
    shell.set_completer(ipython, "%%cached_map", complete_cell)
    shell.set_completer(ipython, "%dscache", complete_line)
    progress.new_display = verdict.RichDisplay if shell.has_front_end(ipython) else partial(progress.TextDisplay, print)
    hook.install(ipython)
    hook.start_recording()


def unload_ipython_extension(ipython: Any) -> None:
    hook.remove(ipython)
    hook.stop_recording()
    hook.in_cell = False
    progress.new_display, scope.namespace = progress.TextDisplay, None
    for magic in ("%%cached_map", "%dscache"):
        shell.set_completer(ipython, magic, None)
    _remove_transformer(ipython)
    shell.remove_magics(ipython, DscacheMagics)
    if reroute := sys.modules.get("dscache.api.reroute"):
        reroute.disable()


def _remove_transformer(ipython: Any) -> None:
    for transformer in list(ipython.input_transformers_post):
        if getattr(transformer, "__module__", None) == __name__:
            ipython.input_transformers_post.remove(transformer)
