"""The live panel. It has a fixed number of widgets, however many steps have run."""

from __future__ import annotations

import logging
import threading
import time
from functools import partial
from importlib.resources import files
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from dscache import markup, progress
from dscache.notebook import hook, views
from dscache.notebook.controls import Modules, Storage, button, controls, show
from dscache.progress import Run
from dscache.store import history

PAGE = 6
_shown: list[Panel] = []


def panel() -> Any:
    """A widget that shows the steps as they run, why each key changed, your modules, and what the cache holds.

    >>> dscache.panel()
    """
    if shell := get_ipython():
        hook.install(shell)
    for old in _shown[:-3]:  # Running the cell again leaves the earlier panel behind, with nobody looking.
        old.close()
    _shown.append(Panel())
    return _shown[-1].widget


class Frame(widgets.VBox):  # type: ignore[misc]
    def __repr__(self) -> str:
        return "The dscache panel, which needs a running kernel."


class Pace:
    """Lets a job take at most a tenth of the time, over a few seconds."""

    def __init__(self) -> None:
        self.next = 0.0

    def run(self, job: Any) -> None:
        started = time.monotonic()
        job()
        self.next = max(self.next, started - 3) + 10 * (time.monotonic() - started)

    @property
    def wait(self) -> float:
        return max(self.next - time.monotonic(), 0.0)


class Panel:
    def __init__(self) -> None:
        self._selected: Run | None = None  # None follows the newest.
        self._described: Run | None = None
        self._page, self._listed = 0, list[Run]()
        self._totals, self._heading, self._running, self._detail, self._place = (widgets.HTML() for _ in range(5))
        self._rows = [
            widgets.Box([widgets.HTML(), button("", partial(self._select, n))]).add_class("dsc-pick")
            for n in range(PAGE)
        ]
        self._newer, self._older = button("Newer", partial(self._turn, -1)), button("Older", partial(self._turn, 1))
        self._pager, self._modules, self._storage = (
            controls(self._newer, self._older, self._place),
            Modules(),
            Storage(),
        )
        style = widgets.HTML(
            f"<style>{files(__package__).joinpath('panel.css').read_text()}</style>", layout={"display": "none"}
        )
        steps = [self._heading, self._running, *self._rows, self._pager, self._detail]
        self.widget = Frame([style, self._totals, *steps, self._modules.widget, self._storage.widget]).add_class("dsc")
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._drawing, self._scanning = Pace(), Pace()
        self._modules.update()
        self._update()
        progress.watchers.append(self._update)

    def close(self) -> None:
        _shown.remove(self)
        progress.watchers.remove(self._update)
        self._heading.value = str(markup.quiet("A newer panel has taken over. Run this cell again to bring it back."))

    def _update(self) -> None:
        """Inside a cell, drawing is paced so that many quick steps stay quick. A timer draws what that leaves."""
        with self._lock:
            try:
                self._draw_what_is_due()
            except Exception:  # A display must never fail a step.
                logging.getLogger("dscache").debug("The panel failed to draw", exc_info=True)

    def _draw_what_is_due(self) -> None:
        jobs = [(self._scanning, self._storage.update)] * (not progress.running) + [(self._drawing, self._draw)]
        patience = 0 if hook.in_cell else 1  # Between cells, only a very large cache has to wait.
        late = [pace.wait for pace, _ in jobs if pace.wait > patience]
        for pace, job in jobs:
            if pace.wait <= patience:
                pace.run(job)
        if not hook.in_cell and not progress.running:
            self._modules.update()
        if late and self._timer is None:
            self._timer = threading.Timer(max(*late, 0.05), self._catch_up)
            self._timer.daemon = True
            self._timer.start()

    def _catch_up(self) -> None:
        with self._lock:
            self._timer = None
            self._update()

    def _draw(self) -> None:
        runs = progress.runs[::-1]
        disk = sum(entry.size for entry in self._storage.entries)
        self._totals.value = str(views.totals([run.report for run in runs], disk))
        self._heading.value = str(views.steps_heading(not runs and not progress.running))
        self._running.value = str(markup.join(map(views.running, list(progress.running))))
        selected = self._selected or next(iter(runs), None)
        self._draw_rows(runs, selected)
        if selected and selected is not self._described:  # Drawing it again would close what the user has opened.
            records = history.records(selected.cache, selected.step) if selected.cache and selected.step else []
            self._detail.value, self._described = str(views.detail(selected, records)), selected

    def _draw_rows(self, runs: list[Run], selected: Run | None) -> None:
        first = self._page * PAGE
        self._listed = runs[first : first + PAGE]
        for row, run in zip(self._rows, self._listed):
            row.children[0].value = str(views.step(run))
            row.children[1].description = f"Show {run.report.name}, {run.report.status}"
            (row.add_class if run is selected else row.remove_class)("dsc-selected")
        for number, row in enumerate(self._rows):
            show(row, number < len(self._listed))
        self._newer.disabled, self._older.disabled = not first, first + PAGE >= len(runs)
        self._place.value = str(markup.quiet(f"{first + 1:,} to {first + len(self._listed):,} of {len(runs):,}"))
        show(self._pager, len(runs) > PAGE)

    def _select(self, number: int) -> None:
        with self._lock:
            self._selected = self._listed[number] if number or self._page else None
            self._draw()

    def _turn(self, pages: int) -> None:
        with self._lock:
            self._page = min(max(self._page + pages, 0), max(len(progress.runs) - 1, 0) // PAGE)
            self._draw()
