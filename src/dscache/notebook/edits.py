"""The user's modules, and the steps that an edit to one of them would reach."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from dscache import progress
from dscache.code import modules
from dscache.code.modules import ModuleState
from dscache.notebook.pipeline import Pipeline
from dscache.progress import Run

_WORDS = {"edited": "edited, not reloaded", "missing": "file is missing"}
_ran_with: WeakKeyDictionary[Run, dict[str, str | None]] = WeakKeyDictionary()  # The text of each module it reached.


@dataclass(frozen=True)
class Reach:
    """`steps` use the module. `outdated` are those of them that last ran with other code than its file has now."""

    module: ModuleState
    steps: list[str]
    outdated: list[str]

    @property
    def state(self) -> str:
        word = _WORDS.get(self.module.state, self.module.state)
        return f"{word}: {self.module.detail}" if self.module.detail else word


def watch() -> None:
    if _note_new_runs not in progress.watchers:
        progress.watchers.insert(0, _note_new_runs)


def unwatch() -> None:
    if _note_new_runs in progress.watchers:
        progress.watchers.remove(_note_new_runs)


def _note_new_runs() -> None:
    for run in reversed(progress.runs):
        if run in _ran_with:
            return
        _texts(run)


def _texts(run: Run) -> dict[str, str | None]:
    if run not in _ran_with:
        _ran_with[run] = {name: _loaded_text(name) for name in _modules_of(run)}
    return _ran_with[run]


def _loaded_text(name: str) -> str | None:
    return modules.loaded_text(str(_namespace(name).get("__file__")))


def _namespace(name: str) -> dict[str, object]:
    return getattr(sys.modules.get(name), "__dict__", {})


def _modules_of(run: Run) -> set[str]:
    """A key names a constant by the module that uses it, so the module that it was imported from is looked up."""
    if run.recipe is None:
        return set()
    values = [part.name.rpartition(".") for part in run.recipe.ingredients if part.kind == "value"]
    homes = {home for holder, _, name in values for home in _homes(holder or "__main__", name)}
    return {*run.recipe.modules, *homes}


def _homes(holder: str, name: str) -> list[str]:
    """The user's modules that have this very value under this name."""
    own = _namespace(holder)
    if name not in own:
        return []
    return [other for other, module in modules.user_modules().items() if vars(module).get(name, own) is own[name]]


def reaches(pipeline: Pipeline) -> list[Reach]:
    """One for each of the user's modules."""
    texts = {step: _texts(node.run) for step, node in pipeline.nodes.items()}
    found = []
    for module in modules.states():
        steps = [step for step in texts if module.name in texts[step]]
        loaded = _loaded_text(module.name)
        outdated = [step for step in steps if module.state == "edited" or texts[step][module.name] != loaded]
        found.append(Reach(module, steps, outdated))
    return found
