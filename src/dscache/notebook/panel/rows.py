"""The selected run's rows: those that changed since the version before, and the first few."""

from __future__ import annotations

import ipywidgets as widgets

from dscache.display import markup
from dscache.display.markup import Html, join, tag
from dscache.notebook.panel.parts import button, controls, fold, show
from dscache.progress import Run

EXAMPLES = 4
UNASKED_ROWS = 200_000  # Comparing more than this could hold up the next cell, so it waits for a click.
UNASKED_BYTES = 200_000_000


class RowsView:
    def __init__(self) -> None:
        self._waiting: Run | None = None
        self._name = ""
        self._content, self._ask = widgets.HTML(), controls(button("Show its rows", self._read))
        self.widget = widgets.VBox([self._content, self._ask])

    @property
    def html(self) -> Html:
        return Html(self._content.value)

    def select(self, name: str, run: Run) -> None:
        self._name = name
        self._waiting = run if run.step and not run.report.stopped else None
        self._content.value = ""
        show(self._ask, self._waiting is not None and not is_small(run))

    def read_if_quick(self) -> None:
        if self._waiting and is_small(self._waiting):
            self._read()

    def _read(self) -> None:
        run, self._waiting = self._waiting, None
        show(self._ask, False)
        try:
            if run:
                self._content.value = str(_folds(self._name, run))
        except Exception as error:  # A click has no cell to fail, and another process may have removed the files.
            self._content.value = str(markup.notes([f"Its rows cannot be shown: {error}"]))


def is_small(run: Run) -> bool:
    return max(run.rows_in or 0, run.rows_out or 0) <= UNASKED_ROWS and run.size <= UNASKED_BYTES


def _folds(name: str, run: Run) -> Html:
    from dscache import diffs  # It imports `datasets`, which an empty panel should not wait for.

    if run.cache is None or run.step is None or run.recipe is None:
        return Html()
    folds = []
    if diff := diffs.of_step(run.cache, run.step, run.recipe.key, EXAMPLES):
        is_news = run.report.status != "hit" and bool(run.report.changes or diff.rows_changed)
        changes = [Html(diff._repr_html_())]
        if diff.rows_not_shown:
            changes.append(markup.quiet(tag("code", f"%dscache diff {name}"), " shows more of the latest edit."))
        folds.append(fold("Rows changed since the version before", changes, is_open=is_news))
    if first := diffs.first_rows(run.cache, run.step, run.recipe.key):
        folds.append(fold("Its first rows", first))
    return join(folds)
