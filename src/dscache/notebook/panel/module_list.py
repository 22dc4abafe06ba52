"""Draws the user's modules that were edited or reloaded, and a button to reload them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ipywidgets as widgets
from IPython import get_ipython

from dscache.display import markup
from dscache.display.markup import Html, join, quiet
from dscache.display.report import plural
from dscache.notebook import hook
from dscache.notebook.hook import ModuleUse
from dscache.notebook.panel.elements import MOST, button, controls, div, heading, more, row, show, span
from dscache.notebook.pipeline import Pipeline

_COLOURS = {"reloaded": "partial", "edited": "miss", "missing": "failed"}


class Modules:
    def __init__(self, on_reload: Callable[[], None]) -> None:
        self._on_reload = on_reload
        self._list, self._problem = widgets.HTML(), widgets.HTML()
        self._controls = controls(button("Reload edited modules", self._reload))
        self.widget = widgets.VBox([self._list, self._problem, self._controls])

    def draw(self, uses: Sequence[ModuleUse], pipeline: Pipeline) -> None:
        if (text := str(_listing(uses, pipeline))) != self._list.value:
            self._list.value, self._problem.value = text, ""
        show(self._controls, any(use.module.state == "edited" for use in uses))

    def _reload(self) -> None:
        shell, problem = get_ipython(), ""
        try:
            hook.reload_edited(shell.user_ns if shell else {})
        except Exception as error:  # A click has no cell to fail.
            problem = str(markup.notes([str(error)]))
        self._on_reload()
        self._problem.value = problem


def _listing(uses: Sequence[ModuleUse], pipeline: Pipeline) -> Html:
    if not uses:
        return join(heading("Modules"), quiet("None of your modules is imported yet."))
    changed = sorted((r for r in uses if r.module.state != "current"), key=lambda use: use.module.state)
    if not changed:
        return join(heading("Modules"), quiet(f"{plural(len(uses), 'module')} of yours, loaded as on disk."))
    rows = (_row(use, pipeline) for use in changed[:MOST])
    return join(heading("Modules"), div("modules", rows), more(len(changed), MOST, "module"))


def _row(use: ModuleUse, pipeline: Pipeline) -> Html:
    state = use.module.state
    rest_of_state = use.state.removeprefix(state).strip(" ,:")
    about = "; ".join(filter(None, [rest_of_state, _effect(use, pipeline)]))
    return row(span("code", use.module.name), join(markup.badge(state, _COLOURS[state]), " ", about))


def _effect(use: ModuleUse, pipeline: Pipeline) -> str:
    names = pipeline.names()

    def listed(steps: Sequence[str]) -> str:
        return ", ".join(names[step] for step in steps)

    if not use.outdated:
        return f"used by {listed(use.steps)}" if use.steps else "no step uses it"
    later = pipeline.after(use.outdated)
    return f"affects {listed(use.outdated)}" + (f", and after that {listed(later)}" if later else "")
