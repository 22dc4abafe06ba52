"""Draws the still: the static copy of the panel that a notebook shows without a kernel, in a saved file or after a
restart.

It is an output of its own, just before the widget's, and style sheets hide whichever of the two is not wanted. Viewers
that drop style sheets, such as GitHub, show a plain table instead.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from dscache.display.markup import Html, join, quiet, tag
from dscache.display.report import duration
from dscache.notebook import verdict
from dscache.notebook.panel.diagram import Box, Diagram
from dscache.notebook.panel.elements import div, heading

STYLE = files("dscache.notebook.panel").joinpath("style.css").read_text(encoding="utf-8")
CAPTION = "The dscache panel, as it last was. Run its cell to make it live."
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class OuterBox(widgets.VBox):  # type: ignore[misc]
    """The panel's outermost widget. Displaying it displays the still too."""

    def __init__(self, children: list[Any]) -> None:
        self._own_class = f"dsc-{uuid.uuid4().hex[:8]}"
        self._still, self._handles = Html(), list[Any]()
        live = f".{self._own_class}.dsc:not(.jupyter-widgets-disconnected)"
        hide_still = f":root:has({live}) .{self._own_class}.dsc-still-output {{ display: none; }}"
        style = widgets.HTML(f"<style>{STYLE}{hide_still}</style>", layout={"display": "none"})
        super().__init__([style, *children])
        self.add_class("dsc").add_class(self._own_class)

    def __repr__(self) -> str:
        return "The dscache panel, which needs a running kernel."

    def _ipython_display_(self, **_: object) -> None:
        self._handles.append(display(self._bundle(), raw=True, display_id=True))
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({"text/plain": repr(self), _WIDGET_VIEW: view}, raw=True)

    def set_still(self, still: Html) -> None:
        if still != self._still:
            self._still = still
            for handle in filter(None, self._handles):
                handle.update(self._bundle(), raw=True)

    def retire(self) -> None:
        """Hide the live panel, so that the still shows in its place."""
        self.layout.display = "none"
        self.remove_class("dsc")

    def _bundle(self) -> dict[str, str]:
        # By its own class, or this would also unveil the stills in other notebooks whose style sheets were dropped.
        own = f".{self._own_class}"
        unveil = f"{own} .dsc-still {{ display: block !important }} {own} .dsc-unstyled {{ display: none }}"
        style = tag("style", Html(STYLE + unveil))
        whole = tag("div", style, self._still, class_=f"dsc-still-output {self._own_class}")
        return {"text/plain": "", "text/html": str(whole)}


def draw(totals: Html, graph: Diagram, detail: Html) -> Html:
    if not graph.boxes:
        return quiet(CAPTION)
    picture = tag("div", div("grid", graph.html), class_=f"dsc-graph {graph.css_class}")
    styled = tag("div", totals, heading("Pipeline"), picture, detail, class_="dsc-still", style="display:none")
    return join(styled, div("unstyled", _table(graph.boxes)), quiet(CAPTION))


def _table(boxes: Mapping[str, Box]) -> Html:
    rows = [_row("th", "Step", "Reads", "Rows", "Status", "Time")]
    for box in boxes.values():
        if box.run:
            reads, report = ", ".join(boxes[parent].name for parent in box.parents), box.run.report
            rows.append(_row("td", box.name, reads, box.rows, verdict.status(report), duration(report.seconds)))
    return tag("table", rows, style="margin-left:0")


def _row(kind: str, *cells: str) -> Html:
    return tag("tr", (tag(kind, cell, style="text-align:left") for cell in cells))
