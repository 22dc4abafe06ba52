"""Puts the panel together from a fixed number of widgets, and redraws it at a pace that never slows the steps."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import ipywidgets as widgets

from dscache import progress
from dscache.display.markup import join
from dscache.notebook import hook
from dscache.notebook.hook import ModuleUse
from dscache.notebook.panel import runs, still
from dscache.notebook.panel.detail import Detail
from dscache.notebook.panel.diagram import Diagram
from dscache.notebook.panel.elements import button, set_class
from dscache.notebook.panel.module_list import Modules
from dscache.notebook.panel.storage import Storage
from dscache.notebook.pipeline import Pipeline, step_id
from dscache.progress import Run

PATIENCE_SECONDS = 1  # Between cells a job may run this much before its time, so only a very large cache has to wait.
SHORTEST_WAIT = 0.05
REST = 10  # After a job, this many times its length pass before the next.
CREDIT_SECONDS = 3  # Rest that was not needed can be spent on a burst of jobs, up to this much.
POLL_SECONDS = 1


class Panel:
    def __init__(self) -> None:
        self.is_live = True
        self._pipeline = Pipeline()
        self._uses: list[ModuleUse] = []
        self._selected: Run | str | None = None  # A run, the id of a step for its latest, or None for the newest.
        self._removed: set[str] = set()
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._totals, self._running = widgets.HTML(), widgets.HTML()
        self._graph, self._runs = Diagram(self._select_step), runs.RunList(self._select, self._redraw)
        self._detail, self._modules, self._storage = Detail(), Modules(progress.notify), Storage()
        self._views = {"Pipeline": self._graph.widget, "Runs": self._runs.widget}
        self._tabs = {name: button(name, partial(self._open, name)) for name in self._views}
        tabs = widgets.HBox(list(self._tabs.values())).add_class("dsc-tabs")
        steps = [tabs, self._running, *self._views.values(), self._detail.widget]
        self.widget = still.OuterBox([self._totals, *steps, self._modules.widget, self._storage.widget])
        self._scanning, self._drawing = Paced(self._storage.scan), Paced(self._draw)
        self._open("Pipeline")
        with self._guarded():
            self._uses = hook.module_uses(self._pipeline.catch_up())
        self._update()
        progress.watchers.append(self._on_change)
        poll(self._look_outside, lambda: self.is_live)

    def close(self) -> None:
        if self.is_live:
            self.is_live = False
            progress.watchers.remove(self._on_change)
            self.widget.retire()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Take the lock, since several threads draw, and log any error, since a display must never fail a step."""
        with self._lock:
            try:
                yield
            except Exception:
                logging.getLogger("dscache").debug("The panel failed to draw", exc_info=True)

    def _on_change(self) -> None:
        self._storage.drop_old_message()
        self._update()

    def _update(self) -> None:
        """Scan the cache and redraw if that is due, or else set a timer, so that many quick steps stay quick."""
        jobs = [self._drawing] if _is_computing() else [self._scanning, self._drawing]
        patience = 0 if hook.in_cell else PATIENCE_SECONDS
        waits = [job.wait for job in jobs]
        for job, wait in zip(jobs, waits):
            if wait <= patience:
                with self._guarded():
                    job.run()
        with self._lock:
            if max(waits) > patience and self._timer is None:
                self._timer = threading.Timer(max(*waits, SHORTEST_WAIT), self._catch_up)
                self._timer.daemon = True
                self._timer.start()

    def _catch_up(self) -> None:
        with self._lock:
            self._timer = None
            if self.is_live:
                self._update()

    def _look_outside(self) -> None:
        """Redraw if an editor has saved a module, or another process has changed the cache."""
        with self._guarded():
            if _is_idle() and (self._storage.is_outdated() or hook.module_uses(self._pipeline) != self._uses):
                self._update()

    def _draw(self) -> None:
        pipeline = self._pipeline.catch_up()
        finished, names = pipeline.runs, pipeline.names()
        if not _is_computing():
            self._removed = pipeline.removed()
        selected = self._selected_run()
        if _is_idle():
            self._uses = hook.module_uses(pipeline)
        totals = runs.totals(finished, self._storage.size)
        self._totals.value = str(totals)
        running = join(map(runs.running, list(progress.running)))
        self._running.value = str(running if running or finished else runs.NO_STEP_YET)
        self._graph.draw(pipeline, {step for use in self._uses for step in use.outdated}, self._removed, selected)
        self._runs.draw(finished, names, selected)
        self._modules.draw(self._uses, pipeline)
        if selected:
            self._detail.draw(names[step_id(selected)], selected, pipeline.previous.get(selected))
        else:
            self._detail.clear()
        if _is_idle():
            self._detail.rows.read_if_quick()
            self.widget.set_still(still.draw(totals, self._graph, self._detail.html))

    def _redraw(self) -> None:
        with self._guarded():
            self._draw()

    def _select(self, run: Run) -> None:
        self._selected = None if run is self._pipeline.runs[-1] else run
        self._redraw()

    def _select_step(self, run: Run) -> None:
        self._selected = None if run is self._pipeline.runs[-1] else step_id(run)
        self._redraw()

    def _selected_run(self) -> Run | None:
        if isinstance(self._selected, Run):
            return self._selected
        if self._selected and self._selected not in self._removed:
            return self._pipeline.nodes[self._selected].run
        return next((run for run in reversed(self._pipeline.runs) if step_id(run) not in self._removed), None)

    def _open(self, chosen: str) -> None:
        for name, view in self._views.items():
            set_class(view, "dsc-behind-tab", name != chosen)
            set_class(self._tabs[name], "dsc-selected", name == chosen)


def _is_idle() -> bool:
    return not hook.in_cell and not _is_computing()


def _is_computing() -> bool:
    """Whether a step is at work. Between cells, a pass over a stream only waits for its consumer."""
    return any(hook.in_cell or not step.is_lazy for step in progress.running)


@dataclass
class Paced:
    """A job that is given at most a tenth of the time, averaged over a few seconds."""

    job: Callable[[], object]
    _due: float = 0.0

    def run(self) -> None:
        started = time.monotonic()
        self.job()
        self._due = max(self._due, started - CREDIT_SECONDS) + REST * (time.monotonic() - started)

    @property
    def wait(self) -> float:
        return max(self._due - time.monotonic(), 0.0)


def poll(job: Callable[[], object], goes_on: Callable[[], bool]) -> None:
    """Run a job every second or so on the kernel's event loop, which stands still while a cell computes."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:  # No kernel, so nobody sees the panel change either.
        return
    paced = Paced(job)

    def tick() -> None:
        if goes_on():
            paced.run()
            loop.call_later(max(paced.wait, POLL_SECONDS), tick)

    loop.call_later(POLL_SECONDS, tick)
