"""Follows the user's modules from cell to cell: which code is loaded, and which steps an edit to it affects."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from dscache import progress
from dscache.code import modules, reloading
from dscache.code.modules import ModuleState
from dscache.notebook.pipeline import Pipeline
from dscache.progress import Run

in_cell = False
_WORDS = {"edited": "edited, not reloaded", "missing": "file is missing"}
_ran_with: WeakKeyDictionary[Run, dict[str, str | None]] = WeakKeyDictionary()  # The text of each module it reached.


def _around_cell(starting: bool, *_: object) -> None:
    global in_cell
    in_cell = starting
    try:
        modules.refresh()
        if not starting:
            progress.hits.show()
            progress.notify()
    except Exception:  # Keys check the running code themselves, so the worst outcome is a needless miss.
        logging.getLogger("dscache").debug("The cell hook failed", exc_info=True)


_CALLBACKS = {"pre_run_cell": partial(_around_cell, True), "post_run_cell": partial(_around_cell, False)}


def install(shell: Any) -> None:
    remove(shell)
    for event, callback in _CALLBACKS.items():
        shell.events.register(event, callback)
    _around_cell(in_cell)


def remove(shell: Any) -> None:
    for event, callback in _CALLBACKS.items():
        if callback in shell.events.callbacks[event]:
            shell.events.unregister(event, callback)


def reload_edited(namespace: dict[str, Any]) -> list[str]:
    """Reload the user's edited modules. Their top-level maps use dscache, since stock would serve old rows."""
    from dscache.api.reroute import rerouting  # This imports `datasets`, which loading the extension does not.

    with rerouting():
        return reloading.reload_edited(namespace)


@dataclass(frozen=True)
class ModuleUse:
    """A user's module, with the `steps` that use it. `outdated` ones ran with other code than its file has now."""

    module: ModuleState
    steps: list[str]
    outdated: list[str]

    @property
    def state(self) -> str:
        word = _WORDS.get(self.module.state, self.module.state)
        return f"{word}: {self.module.detail}" if self.module.detail else word


def start_recording() -> None:
    """Start noting the text of the modules that each step ran with."""
    if _note_new_runs not in progress.watchers:
        progress.watchers.insert(0, _note_new_runs)


def stop_recording() -> None:
    if _note_new_runs in progress.watchers:
        progress.watchers.remove(_note_new_runs)


def _note_new_runs() -> None:
    for run in reversed(progress.runs):
        if run in _ran_with:
            return
        _texts(run)


def _texts(run: Run) -> dict[str, str | None]:
    if run not in _ran_with:
        _ran_with[run] = {name: _loaded_text(name) for name in (run.recipe.modules if run.recipe else ())}
    return _ran_with[run]


def _loaded_text(name: str) -> str | None:
    return modules.loaded_text(getattr(sys.modules.get(name), "__file__", None) or "")


def module_uses(pipeline: Pipeline) -> list[ModuleUse]:
    """For each of the user's modules, the steps of a pipeline that use it."""
    texts = {step: _texts(node.run) for step, node in pipeline.nodes.items()}
    found = []
    for module in modules.states():
        steps = [step for step in texts if module.name in texts[step]]
        loaded = _loaded_text(module.name)
        outdated = [step for step in steps if module.state == "edited" or texts[step][module.name] != loaded]
        found.append(ModuleUse(module, steps, outdated))
    return found
