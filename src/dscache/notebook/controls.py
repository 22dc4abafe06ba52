"""The parts of the panel that act: reloading modules, and removing from the cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from dscache import markup, progress
from dscache.code import modules
from dscache.commands import names, removal
from dscache.commands.answers import Answer
from dscache.commands.listing import by_step
from dscache.errors import DscacheError
from dscache.notebook import hook, views
from dscache.store import inventory
from dscache.store.cache import Cache
from dscache.store.inventory import Entry

CLEAN_UPS: dict[str, dict[str, Any]] = {
    "Leftover files only": {},
    "All but each step's latest version": {"keep": 1},
    "Everything unused for 30 days": {"older_than": 30 * 86400},
}


def button(text: str, action: Callable[[], object], **options: Any) -> Any:
    widget = widgets.Button(description=text, **options)
    widget.on_click(lambda _: action())
    return widget


def controls(*children: Any) -> Any:
    return widgets.HBox(children).add_class("dsc-controls")


def show(widget: Any, visible: object) -> None:
    widget.layout.display = None if visible else "none"


class Modules:
    def __init__(self) -> None:
        self._list, self._outcome = widgets.HTML(), widgets.HTML()
        self._controls = controls(button("Reload edited modules", self._reload))
        self.widget = widgets.VBox([self._list, self._outcome, self._controls])

    def update(self) -> None:
        states = hook.module_states()
        if (text := str(views.modules(states))) != self._list.value:
            self._list.value, self._outcome.value = text, ""
        show(self._controls, any(found.state == "edited" for found, _ in states))

    def _reload(self) -> None:
        shell, problem = get_ipython(), ""
        try:
            modules.reload_edited(shell.user_ns if shell else {})
        except Exception as error:  # A click has no cell to fail.
            problem = str(markup.notes([str(error)]))
        self.update()
        self._outcome.value = problem


class Storage:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._store = Cache.open()
        self._list, self._preview = widgets.HTML(), widgets.HTML().add_class("dsc-preview")
        self._choice = widgets.Dropdown(options=list(CLEAN_UPS))
        self._choice.observe(lambda _: self._offer("", None), "value")
        self._targets: dict[str, Callable[..., Answer]] = {}
        self._confirmed: Callable[[], Answer] | None = None
        self._ask = controls(self._choice, button("Preview clean-up", self._look))
        cancel = button("Cancel", lambda: self._offer("", None))
        self._confirm = controls(button("Confirm removal", self._remove, button_style="danger"), cancel)
        self.widget = widgets.VBox([self._list, self._ask, self._preview, self._confirm])
        self._offer("", None)

    def update(self) -> None:
        self._store = next((run.cache for run in reversed(progress.runs) if run.cache), None) or Cache.open()
        self.entries = inventory.entries(self._store)
        self._list.value, self._targets = str(views.storage(self.entries)), {}
        self._targets = {text: partial(removal.clean_up, self._store, **limits) for text, limits in CLEAN_UPS.items()}
        steps = by_step(self.entries)
        for step, name in list(names.short_names(steps).items())[: views.MOST]:
            label = name if step.is_here or not step.project else f"{name} in {step.project}"
            self._targets[f"Step {label}"] = partial(removal.remove_steps, self._store, {step})
            for use in steps[step][:20]:
                keys = {use.entry.version.key}
                self._targets[f"Version {use.short_key} of {label}"] = partial(
                    removal.remove_versions, self._store, keys
                )
        options, chosen = tuple(self._targets), self._choice.value
        if options != tuple(self._choice.options):
            self._choice.options = options
            self._choice.value = chosen if chosen in options else options[0]
        show(self._ask, self.entries)

    def _offer(self, text: str, action: Callable[[], Answer] | None) -> None:
        self._preview.value, self._confirmed = str(markup.code(text)) if text else "", action
        show(self._confirm, action)

    def _look(self) -> None:
        """Confirming removes no version that the preview did not list."""
        action = self._targets[self._choice.value]
        try:
            found = action(dry_run=True)
            listed = {"among": {v["key"] for v in found.data["removed"]}} if self._choice.value in CLEAN_UPS else {}
            self._offer(found.text, partial(action, **listed, dry_run=False))
        except DscacheError as error:
            self._offer(str(error), None)

    def _remove(self) -> None:
        try:
            outcome = self._confirmed().text if self._confirmed else ""
        except DscacheError as error:
            outcome = str(error)
        self.update()
        progress.notify()
        self._offer(outcome, None)
