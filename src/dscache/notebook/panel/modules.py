"""The user's modules that were edited or reloaded, and a button to reload."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ipywidgets as widgets
from IPython import get_ipython

from dscache.display import markup
from dscache.display.markup import Html, join, quiet
from dscache.display.report import plural
from dscache.notebook import hook
from dscache.notebook.edits import Reach
from dscache.notebook.panel.parts import MOST, button, controls, div, heading, more, row, show, span
from dscache.notebook.pipeline import Pipeline

_COLOURS = {"reloaded": "partial", "edited": "miss", "missing": "failed"}


class Modules:
    def __init__(self, on_reload: Callable[[], None]) -> None:
        self._on_reload = on_reload
        self._list, self._problem = widgets.HTML(), widgets.HTML()
        self._controls = controls(button("Reload edited modules", self._reload))
        self.widget = widgets.VBox([self._list, self._problem, self._controls])

    def draw(self, reaches: Sequence[Reach], pipeline: Pipeline) -> None:
        if (text := str(_listing(reaches, pipeline))) != self._list.value:
            self._list.value, self._problem.value = text, ""
        show(self._controls, any(reach.module.state == "edited" for reach in reaches))

    def _reload(self) -> None:
        shell, problem = get_ipython(), ""
        try:
            hook.reload_edited(shell.user_ns if shell else {})
        except Exception as error:  # A click has no cell to fail.
            problem = str(markup.notes([str(error)]))
        self._on_reload()
        self._problem.value = problem


def _listing(reaches: Sequence[Reach], pipeline: Pipeline) -> Html:
    if not reaches:
        return join(heading("Modules"), quiet("None of your modules is imported yet."))
    changed = sorted((r for r in reaches if r.module.state != "current"), key=lambda reach: reach.module.state)
    if not changed:
        return join(heading("Modules"), quiet(f"{plural(len(reaches), 'module')} of yours, loaded as on disk."))
    rows = (_row(reach, pipeline) for reach in changed[:MOST])
    return join(heading("Modules"), div("modules", rows), more(len(changed), MOST, "module"))


def _row(reach: Reach, pipeline: Pipeline) -> Html:
    state = reach.module.state
    rest_of_state = reach.state.removeprefix(state).strip(" ,:")
    about = "; ".join(filter(None, [rest_of_state, _effect(reach, pipeline)]))
    return row(span("code", reach.module.name), join(markup.badge(state, _COLOURS[state]), " ", about))


def _effect(reach: Reach, pipeline: Pipeline) -> str:
    names = pipeline.names()

    def listed(steps: Sequence[str]) -> str:
        return ", ".join(names[step] for step in steps)

    if not reach.outdated:
        return f"used by {listed(reach.steps)}" if reach.steps else "no step uses it"
    later = pipeline.after(reach.outdated)
    return f"affects {listed(reach.outdated)}" + (f", and after that {listed(later)}" if later else "")
