"""Draws the pipeline as boxes on a grid with SVG arrows between them, and an invisible button over each step."""

from __future__ import annotations

import re
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from typing import TypeVar

import ipywidgets as widgets
from IPython import get_ipython

from dscache.display.markup import Html, join, quiet, tag
from dscache.display.report import duration, one_line, plural
from dscache.notebook import verdict
from dscache.notebook.panel.elements import button, div, show, span
from dscache.notebook.pipeline import Pipeline, step_id
from dscache.progress import Run

MOST_STEPS = 24
SHORTEST_SHARED = 6  # Characters. Cutting fewer than these from a name gains nothing.
NARROWEST_BOX, CHARACTER_WIDTH, BOX_PADDING = 140, 7, 16  # Pixels.
FLAT_BOX_EXTRA = 270  # Pixels, for the name and the status beside the rows.
SIDE_MARGIN = 0.04  # Of a cell, beside a box when arrows point down.
RAILS = 6  # Beside a single column, for the arrows that pass other boxes.
MEASURES = ("height", "widest", "x-gap", "y-gap", "part")
WARNINGS = {"edited": "code edited", "follows": "affected", "behind": "input changed"}
Parents = Mapping[str, Sequence[str]]  # For each box, those that its arrows come from.
Length = TypeVar("Length", int, float)


@dataclass(frozen=True)
class Box:
    """One box of the diagram: a step, or a dataset that no step made."""

    name: str
    rows: str
    parents: Sequence[str] = ()
    run: Run | None = None
    warning: str = ""  # A key of WARNINGS.


def row_counts(run: Run) -> str:
    if run.rows_in is None or run.rows_out is None or run.rows_in == run.rows_out:
        count = run.rows_out if run.rows_in is None else run.rows_in
        return "" if count is None else plural(count, "row")
    return f"{run.rows_in:,} → {plural(run.rows_out, 'row')}"


class Diagram:
    def __init__(self, select: Callable[[Run], None]) -> None:
        self.boxes: dict[str, Box] = {}
        self.html = Html()
        self.css_class = f"dsc-graph-{uuid.uuid4().hex[:8]}"  # Several panels may share a page.
        self._select, self._steps = select, list[Run]()
        self._variables: dict[tuple[str, ...], str] = {}
        self._picture, self._rest = widgets.HTML(), widgets.HTML()
        self._buttons = [button("", partial(self._clicked, n)).add_class(f"dsc-slot-{n}") for n in range(MOST_STEPS)]
        grid = widgets.Box([self._picture, *self._buttons]).add_class("dsc-grid")
        scroller = widgets.Box([grid]).add_class("dsc-graph").add_class(self.css_class)
        self.widget = widgets.VBox([scroller, self._rest])

    def _clicked(self, number: int) -> None:
        self._select(self._steps[number])

    def draw(
        self, pipeline: Pipeline, outdated: Collection[str], removed: Collection[str], selected: Run | None
    ) -> None:
        self.boxes = self._boxes(pipeline, outdated, removed)
        steps = [(box.name, box.run) for box in self.boxes.values() if box.run]
        self._steps = [run for _, run in steps]
        self.html = _picture(self.boxes, self.css_class, step_id(selected) if selected else None)
        self._picture.value = str(self.html)
        for number, widget in enumerate(self._buttons):
            show(widget, number < len(steps))
        for widget, (name, _) in zip(self._buttons, steps):
            widget.description, widget.tooltip = f"Select {one_line(name)}", one_line(name)
        left_out = len(pipeline.nodes) - len(removed) - len(steps)
        self._rest.value = str(quiet(f"Runs has {plural(left_out, 'earlier step')} too.")) if left_out > 0 else ""
        show(self.widget, bool(steps))

    def _boxes(self, pipeline: Pipeline, outdated: Collection[str], removed: Collection[str]) -> dict[str, Box]:
        """The boxes to draw: the steps that ran last, and then the inputs that no step made."""
        names, shown = pipeline.names(), _latest_steps(pipeline, removed)
        warnings = dict.fromkeys(pipeline.behind(), "behind") | dict.fromkeys(pipeline.after(outdated), "follows")
        warnings |= dict.fromkeys(outdated, "edited")
        steps, inputs = {}, {}
        for step, node in pipeline.nodes.items():
            if step in shown:
                run, parents = node.run, [parent for parent in node.parents if parent in shown]
                if run.inputs and not parents:
                    parents = [f"input {run.inputs}"]
                    inputs[parents[0]] = Box(self._variable(run.inputs), plural(run.rows_in or 0, "row"))
                steps[step] = Box(names[step], row_counts(run), parents, run, warnings.get(step, ""))
        return steps | inputs

    def _variable(self, fingerprints: tuple[str, ...]) -> str:
        """The name of the variable that held an input when it was first drawn."""
        if fingerprints not in self._variables:
            self._variables[fingerprints] = next((name for name, own in _datasets() if own == fingerprints), "input")
        return self._variables[fingerprints]


def _latest_steps(pipeline: Pipeline, removed: Collection[str]) -> set[str]:
    steps = (
        pipeline.nodes if len(pipeline.nodes) <= MOST_STEPS else dict.fromkeys(map(step_id, reversed(pipeline.runs)))
    )
    return set([step for step in steps if step not in removed][:MOST_STEPS])


def _datasets() -> Iterator[tuple[str, tuple[str, ...]]]:
    """The notebook's datasets, each with the fingerprints of its splits."""
    from dscache.tables.hf import fingerprint_of  # A step has run, so `datasets` is loaded by now.

    shell, datasets = get_ipython(), sys.modules["datasets"]
    for name, value in list(shell.user_ns.items()) if shell else ():
        if type(value) is datasets.Dataset and not name.startswith("_"):
            yield name, (fingerprint_of(value),)
        elif type(value) is datasets.DatasetDict and not name.startswith("_"):
            splits = {split: fingerprint_of(data) for split, data in value.items() if type(data) is datasets.Dataset}
            yield name, tuple(splits.values())
            yield from ((f'{name}["{split}"]', (fingerprint,)) for split, fingerprint in splits.items())


def _picture(boxes: Mapping[str, Box], css_class: str, selected: str | None) -> Html:
    """Render the boxes and arrows. There are arrows for each layout, and a style sheet shows those that fit."""
    if not boxes:
        return Html()
    parents, warned = {key: box.parents for key, box in boxes.items()}, [key for key in boxes if boxes[key].warning]
    places = {direction: place(parents, direction) for direction in (ACROSS, DOWN)}
    places[STACKED] = _stacked(parents, places[DOWN])
    lines = [arrows(parents, places[direction], direction, warned) for direction in places]
    names = [box.name for box in boxes.values()]
    drawn = {key: _box(box, slot, key == selected, names) for slot, (key, box) in enumerate(boxes.items())}
    return join(_style(f".{css_class}", boxes, places), lines, (drawn[key] for key in places[ACROSS]))


def _style(graph: str, boxes: Mapping[str, Box], places: Mapping[Direction, Mapping[str, GridCell]]) -> Html:
    """The style sheet that runs the diagram across the panel if it fits, else down, and else in one column."""
    width = max(NARROWEST_BOX, *(CHARACTER_WIDTH * len(box.rows) + BOX_PADDING for box in boxes.values()))
    across, down, stacked = (_grid(graph, list(boxes), places[it], it) for it in (ACROSS, DOWN, STACKED))
    width_down = extent(places[DOWN], DOWN)[0] * width / (1 - 2 * SIDE_MARGIN)
    width_across = extent(places[ACROSS], ACROSS)[0] * width / (1 - 2 * ACROSS.margin)
    width_flat = extent(places[DOWN], DOWN)[0] * (width + FLAT_BOX_EXTRA)
    rules = [
        f"{graph} {{ --box-width: {width}px }} {stacked} {_look(graph, 'stacked')}",
        f"@container (min-width: {width + FLAT_BOX_EXTRA + 2 * width // 3}px) {{ {_look(graph, 'stacked-flat')} }}",
        f"@container (min-width: {width_down:.0f}px) {{ {down} {_look(graph, 'down')} }}",
        f"@container (min-width: {width_flat}px) {{ {_look(graph, 'flat')} }}",
        f"@container (min-width: {width_across:.0f}px) {{ {across} {_look(graph, 'across')} }}",
    ]
    return tag("style", Html(" ".join(rules)))


def _look(graph: str, name: str) -> str:
    """The CSS rule that picks one of the sets of measures in style.css."""
    variables = "".join(f"--{measure}: var(--{measure}-{name});" for measure in MEASURES)
    return f"{graph} {{ {variables} }}"


def _grid(graph: str, slots: Sequence[str], places: Mapping[str, GridCell], direction: Direction) -> str:
    """The CSS rules that put each slot on the grid. A box and the button over it share a slot."""
    columns, rows = extent(places, direction)
    rules = [
        f"{graph} {{ --columns: {columns}; --rows: {rows} }}",
        f"{graph} .dsc-arrows {{ display: none }} {graph} .dsc-{direction.name} {{ display: block }}",
    ]
    for slot, key in enumerate(slots):
        column, row = direction.point(places[key].depth, places[key].lane)
        rules.append(f"{graph} .dsc-slot-{slot} {{ --column: {column}; --row: {row} }}")
    return " ".join(rules)


def _name(name: str, names: Sequence[str]) -> Html:
    """Render a step's name so that a narrow box first cuts the words that it shares with another name."""
    others = [other for other in names if other != name]
    word_ends = (found.end() for found in re.finditer(r"[\W_]", name))
    split = max((end for end in word_ends if any(other.startswith(name[:end]) for other in others)), default=0)
    if split < SHORTEST_SHARED:
        return div("box-name", tag("span", name))
    return div("box-name", span("shared", name[:split]), tag("span", name[split:]))


def _box(box: Box, slot: int, is_selected: bool, names: Sequence[str]) -> Html:
    content = [_name(box.name, names), div("box-rows", box.rows)]
    classes = ["dsc-box", f"dsc-slot-{slot}"]
    if box.run:
        report = box.run.report
        content.append(div("box-status", verdict.status(report), span("number", duration(report.seconds))))
    else:
        classes.append("dsc-input")
    if box.warning:
        content.append(span("warning", WARNINGS[box.warning]))
        classes.append(f"dsc-{box.warning}")
    if is_selected:
        classes.append("dsc-selected")
    return tag("div", content, class_=" ".join(classes), title=box.name)


@dataclass(frozen=True)
class GridCell:
    depth: int  # How many boxes lie before it.
    lane: int


@dataclass(frozen=True)
class Direction:
    """The way that arrows point. Lengths are in cells of the grid, and a box lies in the middle of its cell."""

    name: str
    margin: float  # Between a box and the border of its cell, along the arrows.
    arrow_head: str

    def point(self, along: Length, aside: Length) -> tuple[Length, Length]:
        """Turn a distance along the arrows and one across them into a column and a row."""
        return (along, aside) if self is ACROSS else (aside, along)


ACROSS = Direction("across", 0.08, "M0 0L-6-4V4z")
DOWN = Direction("down", 0.14, "M0 0L-4-6H4z")
STACKED = Direction("stacked", DOWN.margin, DOWN.arrow_head)  # Down too, for a graph with more lanes than fit.


def place(parents: Parents, direction: Direction) -> dict[str, GridCell]:
    """Give each box a cell of the grid. Pipelines that share no box go one below the other."""
    places: dict[str, GridCell] = {}
    for boxes in _connected(parents):
        _, rows = extent(places, direction)
        depth, lane = direction.point(0, rows)
        own = _place_connected({box: parents[box] for box in parents if box in boxes})
        places |= {box: GridCell(spot.depth + depth, spot.lane + lane) for box, spot in own.items()}
    return places


def _stacked(parents: Parents, spread: Mapping[str, GridCell]) -> dict[str, GridCell]:
    """Put all boxes into one column, lane after lane, and each below those that it reads from."""
    order: dict[str, None] = {}

    def add(box: str) -> None:
        for parent in parents[box]:
            if parent not in order:
                add(parent)
        order[box] = None

    for box in spread:
        add(box)
    return {box: GridCell(depth, 0) for depth, box in enumerate(order)}


def _connected(parents: Parents) -> list[set[str]]:
    """The sets of boxes that arrows connect, in the order of their first boxes."""
    groups = {box: {box} for box in parents}
    for box in parents:
        joined = groups[box].union(*(groups[parent] for parent in parents[box]))
        groups.update(dict.fromkeys(joined, joined))
    return list({id(group): group for group in groups.values()}.values())


def _place_connected(parents: Parents) -> dict[str, GridCell]:
    """Put each box after its deepest parent. The first child keeps that lane, and each other opens a new one."""
    depths: dict[str, int] = {}
    for box in TopologicalSorter(parents).static_order():
        depths[box] = 1 + max((depths[parent] for parent in parents[box]), default=-1)
    children = defaultdict(list)
    for box in parents:
        children[max(parents[box], key=depths.__getitem__, default=None)].append(box)
    places, lane, waiting = dict[str, GridCell](), 0, children[None][::-1]
    while waiting:
        box = waiting.pop()
        places[box] = GridCell(depths[box], lane)
        waiting += children[box][::-1]
        if not children[box]:
            lane += 1
    return places


def extent(places: Mapping[str, GridCell], direction: Direction) -> tuple[int, int]:
    """The grid's count of columns and of rows."""
    depths, lanes = {spot.depth for spot in places.values()}, {spot.lane for spot in places.values()}
    return direction.point(len(depths), len(lanes))


def arrows(parents: Parents, places: Mapping[str, GridCell], direction: Direction, marked: Collection[str]) -> Html:
    """Render the arrows as SVG lines that stretch with the grid, and separate heads that keep their shape."""
    columns, rows = extent(places, direction)
    lines, heads = [], []
    for box, its_parents in parents.items():
        for parent in its_parents:
            kind = "dsc-line dsc-marked" if parent in marked else "dsc-line"
            lines.append(tag("path", d=_path(places[parent], places[box], direction), class_=kind))
        if its_parents:
            x, y = direction.point(places[box].depth + direction.margin, places[box].lane + 0.5)
            kind = "dsc-head dsc-marked" if any(parent in marked for parent in its_parents) else "dsc-head"
            head = tag("path", d=direction.arrow_head, class_=kind)
            heads.append(tag("svg", head, x=f"{x / columns:.3%}", y=f"{y / rows:.3%}", overflow="visible"))
    stretched = tag("svg", lines, viewBox=f"0 0 {columns} {rows}", preserveAspectRatio="none")
    return tag("svg", stretched, heads, class_=f"dsc-arrows dsc-{direction.name}", aria_hidden="true")


def _path(start: GridCell, end: GridCell, direction: Direction) -> str:
    """The SVG path of one arrow. If it passes other boxes, it runs between the lanes."""

    def at(along: float, aside: float) -> str:
        return "{:.3f} {:.3f}".format(*direction.point(along, aside))

    def bend(border: int, before: float, after: float) -> str:
        """The path segment that changes lanes in the gap between two cells, ending before the arrow's head."""
        middle, finish = border - direction.margin / 4, border + direction.margin / 2
        return f"L{at(border - direction.margin, before)}C{at(middle, before)} {at(middle, after)} {at(finish, after)}"

    first, last = start.lane + 0.5, end.lane + 0.5
    if end.depth == start.depth + 1:
        bends = bend(end.depth, first, last)
    else:
        between = first - 0.5 if last < first else first + 0.5
        if direction is STACKED:  # Each box's arrows have a rail of their own.
            between -= 0.015 * (1 + start.depth % RAILS)
        bends = bend(start.depth + 1, first, between) + bend(end.depth, between, last)
    return f"M{at(start.depth + 1 - direction.margin, first)}{bends}L{at(end.depth + direction.margin, last)}"
