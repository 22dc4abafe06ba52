"""Draws the totals, the steps that are running, and the list of this kernel's runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import ipywidgets as widgets

from dscache.display import markup
from dscache.display.markup import Html, join, quiet, tag
from dscache.display.report import duration, one_line, size
from dscache.notebook import verdict
from dscache.notebook.panel.elements import Pager, button, div, set_class, show, span
from dscache.notebook.pipeline import step_id
from dscache.progress import Progress, Run

PAGE = 6
_COLOURS = {"reused": "hit", "computed": "miss", "failed": "failed"}
NO_STEP_YET = quiet(
    "No step has run yet. Put ",
    tag("code", "%%cached_map"),
    " on top of a cell that calls ",
    tag("code", "map"),
    " or ",
    tag("code", "filter"),
    ", and run it.",
)


def totals(runs: Sequence[Run], disk: int) -> Html:
    counts = Counter("stopped" if run.report.stopped else run.report.status for run in runs)
    saved = sum(run.report.seconds_saved for run in runs)
    figures = {
        "Hits": f"{counts['hit']:,}",
        "Partial hits": f"{counts['partial']:,}",
        "Misses": f"{counts['miss']:,}",
        **({"Stopped": f"{counts['stopped']:,}"} if counts["stopped"] else {}),
        "Time saved": duration(saved) if saved else "0 s",
        "Disk used": size(disk),
    }
    return div("totals", (tag("div", tag("b", value), " ", tag("span", label)) for label, value in figures.items()))


def running(step: Progress) -> Html:
    bar = markup.bar(step.reused, step.done, step.failed, step.total)
    cells = [span("name", step.name), span("status", markup.badge("running")), span("bar", bar)]
    return tag("div", cells, span("rows", markup.unbroken(step.summary)), class_="dsc-step dsc-running")


def _finished(name: str, run: Run) -> Html:
    report = run.report
    counts = {"reused": report.rows_reused, "computed": report.rows_computed, "failed": len(report.failures)}
    bar = markup.bar(counts["reused"], counts["computed"], counts["failed"], sum(counts.values()) + report.rows_left)
    shares = [_share(word, count) for word, count in counts.items() if count]
    return div(
        "step",
        [span("name", name), span("status", verdict.status(report)), span("bar", bar)],
        span("rows", join(shares) or "no rows"),
        [span("number", duration(report.seconds)), span("number", size(run.size) if run.size else "")],
    )


def _share(word: str, count: int) -> Html:
    """Render a count of rows with a dot in the colour that it has in the bar."""
    dot = tag("i", style=f"background:{markup.tint(_COLOURS[word], 0.9)}")
    return join(span("share", dot, f"{count:,} {word}"), " ")


class RunList:
    """Lists the finished runs, newest first and a page at a time."""

    def __init__(self, select: Callable[[Run], None], redraw: Callable[[], None]) -> None:
        self._select = select
        self._listed: Sequence[Run] = ()
        self._rows = [
            widgets.Box([widgets.HTML(), button("", partial(self._clicked, number))]).add_class("dsc-pick")
            for number in range(PAGE)
        ]
        self._pager = Pager(PAGE, "Newer", "Older", redraw)
        self.widget = widgets.VBox([*self._rows, self._pager.widget])

    def _clicked(self, number: int) -> None:
        self._select(self._listed[number])

    def draw(self, runs: Sequence[Run], names: Mapping[str, str], selected: Run | None) -> None:
        self._listed = self._pager.cut(runs[::-1])
        for row, run in zip(self._rows, self._listed):
            text, cover = row.children
            text.value = str(_finished(names[step_id(run)], run))
            cover.description = (
                f"Show {one_line(names[step_id(run)])}, {'stopped' if run.report.stopped else run.report.status}"
            )
            set_class(row, "dsc-selected", run is selected)
        for number, row in enumerate(self._rows):
            show(row, number < len(self._listed))
