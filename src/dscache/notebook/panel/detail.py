"""Draws the selected run: its reasons, its changed and first rows, its failures, its key and its other versions."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import ipywidgets as widgets

from dscache import keys
from dscache.commands.queries import SHORT_KEY
from dscache.display import markup
from dscache.display.markup import Html, join, quiet, tag
from dscache.display.report import Failure, ago, duration, plural
from dscache.keys import Ingredient, Recipe
from dscache.notebook import verdict
from dscache.notebook.panel.elements import MOST, Pager, button, controls, div, fold, lambda_code, more, row, show, span
from dscache.progress import Run
from dscache.store import history
from dscache.store.format import Record

FAILURES_PAGE = 100
LARGEST_STILL = 200_000  # Characters of rows. Sounds and images can take megabytes.
SLOW_TO_HASH = 0.005  # Seconds.
DEEPEST_INDENT = 8
EXAMPLES = 4
LAMBDA_LINES = 6
UNASKED_ROWS = 200_000  # Comparing more than this could hold up the next cell, so it waits for a click.
UNASKED_BYTES = 200_000_000


class Detail:
    def __init__(self) -> None:
        self._run: Run | None = None
        self._story, self._failures, self._rest = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._pager = Pager(FAILURES_PAGE, "Previous failures", "Next failures", self._draw_failures)
        self.rows = RowsView()
        self.widget = widgets.VBox([self._story, self.rows.widget, self._failures, self._pager.widget, self._rest])
        show(self.widget.add_class("dsc-detail"), False)

    @property
    def html(self) -> Html:
        """The run's reasons, rows and failures as HTML, for the copy of the panel that is saved with the notebook."""
        rows = self.rows.html if len(self.rows.html) <= LARGEST_STILL else Html()
        return div("detail", Html(self._story.value), rows, Html(self._failures.value))

    def draw(self, name: str, run: Run, previous: Run | None) -> None:
        """Show a run. `previous` is the same step's run before it."""
        if run is self._run:  # Drawing it again would close what the user has opened.
            return
        self._run, self._pager.page = run, 0
        records = history.records(run.cache, run.step) if run.cache and run.step else []
        own = next((record for record in records if run.recipe and record.key == run.recipe.key), None)
        story = [_title(name, run), _lambda(run), _reasons(run, previous, own), markup.notes(run.report.notes)]
        self._story.value = str(join(story))
        self.rows.select(name, run)
        self._draw_failures()
        self._rest.value = str(join(_key(run.recipe), _other_versions([r for r in records if r is not own])))
        show(self.widget, True)

    def clear(self) -> None:
        self._run, self._story.value, self._failures.value = None, "", ""
        show(self.widget, False)

    def _draw_failures(self) -> None:
        failures = self._run.report.failures if self._run else ()
        lines = div("list", map(_failure, self._pager.cut(failures)))
        self._failures.value = str(fold(plural(len(failures), "failed row"), lines, is_open=True)) if failures else ""


def _title(name: str, run: Run) -> Html:
    return div("title", tag("b", name), " ", verdict.status(run.report), " ", markup.unbroken(run.report.summary))


def _lambda(run: Run) -> Html:
    """The code of a step's function if that is a lambda, which has no name to know it by."""
    code = lambda_code(run.recipe)
    return markup.code(code, most=LAMBDA_LINES) if code else Html()


def _reasons(run: Run, previous: Run | None, own: Record | None) -> Html:
    if run.report.status != "hit":
        report = replace(run.report, effect="") if is_small(run) else run.report  # The rows below say the same.
        return verdict.reasons(report, most=MOST, shortest_route=2)
    if own is None or own.last_work.status == "hit":
        return _why_it_hit(run, previous)
    last_work = [markup.unbroken(own.last_work.summary), verdict.reasons(own.last_work, most=MOST, shortest_route=2)]
    return join(_why_it_hit(run, previous), fold("When it last computed", last_work))


def _why_it_hit(run: Run, previous: Run | None) -> Html:
    if previous is None or previous.recipe is None or run.recipe is None:
        return quiet("The cache had all its rows.")
    changes = keys.compare(previous.recipe, run.recipe)
    if not changes:
        return quiet("Nothing in its key changed.")
    shown = (markup.change(change, headline=True, shortest_route=2) for change in changes[:MOST])
    return join(quiet("Its key changed since the run before, to a version that the cache already had."), shown)


def _failure(failure: Failure) -> Html:
    place = f"row {failure.row} of {failure.split}" if failure.split else f"row {failure.row}"
    error = " ".join(failure.error.split())[: markup.LONGEST_FAILURE]
    file = tag("div", span("code", failure.path)) if failure.path else Html()
    return div("failure", span("number", place), tag("div", file, error))


def _other_versions(records: Sequence[Record]) -> Html:
    if not records:
        return Html()
    lines = (
        row(span("code", r.key[:SHORT_KEY]), markup.unbroken(r.last_work.summary), ago(time.time() - r.time))
        for r in records[:MOST]
    )
    return fold(plural(len(records), "other version"), div("list", lines, more(len(records), MOST, "version")))


def _key(recipe: Recipe | None) -> Html:
    if recipe is None:
        return Html()
    count = len(recipe.ingredients)
    return fold(f"What the key holds ({plural(count, 'part')})", div("list", _tree(recipe), more(count, MOST, "part")))


def _tree(recipe: Recipe) -> list[Html]:
    """Render a key's parts, each under the one that reaches it. Those slow to hash are never cut from the list."""
    listed = set(sorted(recipe.ingredients, key=lambda part: part.seconds < SLOW_TO_HASH)[:MOST])
    children, routes = defaultdict(list), {part.route for part in listed}
    for part in filter(listed.__contains__, recipe.ingredients):
        children[part.route[:-1] if part.route[:-1] in routes else ()].append(part)
    lines, waiting = [], [(part, 0) for part in reversed(children.pop((), []))]
    while waiting:
        part, depth = waiting.pop()
        lines.append(_part(part, depth))
        waiting += [(child, depth + 1) for child in reversed(children.pop(part.route, []))]
    return lines


def _part(part: Ingredient, depth: int) -> Html:
    name = tag("span", part.name, class_="dsc-code", style=f"padding-left:{min(depth, DEEPEST_INDENT)}em")
    has_name = part.kind in ("function", "class") and not part.text.startswith("lambda")
    about = part.where if has_name else part.text.partition("\n")[0][:120]
    cost = f"hashed in {duration(part.seconds)}" if part.seconds >= SLOW_TO_HASH else ""
    return row(name, " · ".join(filter(None, [part.kind, about])), cost)


class RowsView:
    """Shows a run's first rows, and those changed since the run before. For a large step it waits for a click."""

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
        self._waiting = run if run.last_runs else None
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

    if run.cache is None or run.last_runs is None:
        return Html()
    folds = []
    if diff := diffs.of_runs(run.cache, run.last_runs, EXAMPLES):
        is_news = run.report.status != "hit" and bool(run.report.changes or diff.rows_changed)
        changes = [Html(diff._repr_html_())]
        if diff.rows_not_shown:
            changes.append(markup.quiet(tag("code", f"%dscache diff {name}"), " shows more of its last two runs."))
        folds.append(fold("Rows changed since the run before", changes, is_open=is_news))
    if first := diffs.first_rows(run.cache, run.last_runs.step, run.last_runs.last):
        folds.append(fold("Its first rows", first))
    return join(folds)
