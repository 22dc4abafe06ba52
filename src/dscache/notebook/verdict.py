"""Shows a step in its cell, as a progress bar that turns into the verdict."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from IPython.display import display

from dscache.display import markup
from dscache.display.markup import Html, tag
from dscache.display.report import SHOWN, Report, plural, printable
from dscache.notebook import shell
from dscache.progress import Progress, bars_enabled

_FRAME = "font-size:13px;line-height:20px;margin:2px 0;max-width:900px;overflow-wrap:anywhere;white-space:normal"


class RichDisplay:
    """Shows a step as one output that is updated in place, so that a saved notebook keeps its last state."""

    def __init__(self) -> None:
        self._handle: Any = None

    def _show(self, text: str, html: str) -> None:
        bundle = {"text/plain": printable(text), "text/html": str(html)}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def update(self, progress: Progress) -> None:
        if bars_enabled() or progress.notes:
            lines = [
                f"{progress.name}  running   {progress.summary}",
                *(f"    note: {note}" for note in progress.notes),
            ]
            self._show("\n".join(lines), running(progress))
        self._name = progress.name

    def finish(self, report: Report | None) -> None:
        if report:
            self._show(str(report), finished(report))
        elif self._handle:
            self._show(f"{self._name}  stopped", _verdict(self._name, markup.badge("stopped", "failed"), "", []))

    def clear(self) -> None:
        if self._handle:
            self._show("", markup.join([]))


def _verdict(name: str, badge: Html, summary: str, details: Iterable[Html]) -> Html:
    sentence = tag("span", markup.unbroken(summary), style="margin-left:6px")
    head = tag("div", tag("b", name, style="margin-right:6px"), " ", badge, " ", sentence)
    return tag("div", head, details, style=_FRAME, class_="dscache-verdict")


def running(progress: Progress) -> Html:
    bar = markup.bar(progress.reused, progress.done, progress.failed, progress.total)
    details = [tag("div", bar, style="margin:4px 0;max-width:480px")] if bars_enabled() and progress.total else []
    return _verdict(progress.name, markup.badge("running"), progress.summary, [*details, markup.notes(progress.notes)])


def status(report: Report) -> Html:
    return markup.badge("stopped", "failed") if report.stopped else markup.badge(report.status)


def finished(report: Report) -> Html:
    details = [reasons(report, most=SHOWN, shortest_route=3), markup.failures(report.failures, SHOWN)]
    return _verdict(report.name, status(report), report.summary, [*details, markup.notes(report.notes)])


def reasons(report: Report, *, most: int, shortest_route: int) -> Html:
    """Render the changes that made a step compute, up to `most` of them, and their effect on the rows."""
    several = len(report.changes) > 1
    parts = [markup.change(change, headline=several, shortest_route=shortest_route) for change in report.changes[:most]]
    if len(report.changes) > most:
        parts.append(markup.quiet(f"and {plural(len(report.changes) - most, 'more change')}"))
    if report.effect:
        parts.append(tag("div", markup.sentence(report.effect), style="margin:4px 0"))
    return markup.join(parts)


def show(ipython: Any, value: Any) -> None:
    if shell.has_front_end(ipython):
        display(value)
    else:
        print(value)


def say(ipython: Any, text: str) -> None:
    if shell.has_front_end(ipython):
        display({"text/plain": text, "text/html": str(tag("div", markup.quiet(text), style=_FRAME))}, raw=True)
    else:
        print(text)
