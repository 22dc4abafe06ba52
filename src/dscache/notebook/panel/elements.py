"""The small HTML elements and widgets that the parts of the panel share. Their looks are in style.css."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import ipywidgets as widgets

from dscache.display.markup import Html, quiet, tag
from dscache.display.report import plural
from dscache.keys import Recipe

MOST = 200  # Of any list that has no pages: parts of a key, changes, modules, steps.
Item = TypeVar("Item")


def span(kind: str, *content: str) -> Html:
    return tag("span", *content, class_=f"dsc-{kind}")


def div(kind: str, *content: str | Iterable[str]) -> Html:
    return tag("div", *content, class_=f"dsc-{kind}")


def heading(title: str, aside: str = "") -> Html:
    return div("heading", tag("span", title), span("aside", aside))


def fold(title: str, *content: str | Iterable[str], is_open: bool = False) -> Html:
    return tag("details", tag("summary", title), tag("div", *content), open="open" if is_open else "")


def row(first: str, middle: str, last: str = "") -> Html:
    return div("row", first, span("about", middle), span("number", last))


def more(count: int, most: int, noun: str) -> Html:
    return quiet(f"and {plural(count - most, f'more {noun}')}") if count > most else Html()


def lambda_code(recipe: Recipe | None) -> str:
    """The source of a step's function if that is a lambda."""
    code = next((part.text for part in recipe.ingredients if part.kind == "function"), "") if recipe else ""
    return code if code.startswith("lambda") else ""


def button(text: str, action: Callable[[], object], **options: Any) -> Any:
    widget = widgets.Button(description=text, **options)
    widget.on_click(lambda _: action())
    return widget


def controls(*children: Any) -> Any:
    return widgets.HBox(children).add_class("dsc-controls")


def show(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def set_class(widget: Any, name: str, is_set: bool) -> None:
    if is_set:
        widget.add_class(name)
    else:
        widget.remove_class(name)


class Pager:
    """Two buttons that turn the pages of a list, and hide while it has only one."""

    def __init__(self, length: int, back: str, forward: str, redraw: Callable[[], object]) -> None:
        self.page, self._length, self._redraw = 0, length, redraw
        self._back, self._forward = button(back, lambda: self._turn(-1)), button(forward, lambda: self._turn(1))
        self._place = widgets.HTML()
        self.widget = controls(self._back, self._forward, self._place)
        show(self.widget, False)

    def cut(self, items: Sequence[Item]) -> Sequence[Item]:
        """The items on the current page."""
        self.page = max(min(self.page, (len(items) - 1) // self._length), 0)
        start = self.page * self._length
        stop = min(start + self._length, len(items))
        self._back.disabled, self._forward.disabled = start == 0, stop == len(items)
        self._place.value = str(quiet(f"{start + 1:,} to {stop:,} of {len(items):,}"))
        show(self.widget, len(items) > self._length)
        return items[start:stop]

    def _turn(self, pages: int) -> None:
        self.page += pages
        self._redraw()
