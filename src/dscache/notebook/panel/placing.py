"""Where the boxes of a graph go on a grid, and the SVG of the arrows between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import TypeVar

from dscache.display.markup import Html, tag

Parents = Mapping[str, Sequence[str]]  # For each box, those that its arrows come from.
Length = TypeVar("Length", int, float)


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
        """As column and row."""
        return (along, aside) if self is ACROSS else (aside, along)


ACROSS = Direction("across", 0.08, "M0 0L-6-4V4z")
DOWN = Direction("down", 0.14, "M0 0L-4-6H4z")


def place(parents: Parents, direction: Direction) -> dict[str, GridCell]:
    """Pipelines that share no box go one below the other, whichever way their arrows point."""
    places: dict[str, GridCell] = {}
    for boxes in _connected(parents):
        _, rows = extent(places, direction)
        depth, lane = direction.point(0, rows)
        own = _place_connected({box: parents[box] for box in parents if box in boxes})
        places |= {box: GridCell(spot.depth + depth, spot.lane + lane) for box, spot in own.items()}
    return places


def _connected(parents: Parents) -> list[set[str]]:
    """In the order of their first boxes."""
    groups = {box: {box} for box in parents}
    for box in parents:
        joined = groups[box].union(*(groups[parent] for parent in parents[box]))
        groups.update(dict.fromkeys(joined, joined))
    return list({id(group): group for group in groups.values()}.values())


def _place_connected(parents: Parents) -> dict[str, GridCell]:
    """A box goes after its deepest parent. The first child keeps that parent's lane, and each other opens a new one."""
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
    """The grid's columns and rows."""
    depths, lanes = {spot.depth for spot in places.values()}, {spot.lane for spot in places.values()}
    return direction.point(len(depths), len(lanes))


def arrows(parents: Parents, places: Mapping[str, GridCell], direction: Direction, marked: Collection[str]) -> Html:
    """The lines stretch with the grid. Each head is an SVG of its own, so that it keeps its shape."""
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
    """A line that passes other boxes runs between the lanes."""

    def at(along: float, aside: float) -> str:
        return "{:.3f} {:.3f}".format(*direction.point(along, aside))

    def bend(border: int, before: float, after: float) -> str:
        """Change lanes in the gap around a border between cells, in time for the arrow's head."""
        middle, finish = border - direction.margin / 4, border + direction.margin / 2
        return f"L{at(border - direction.margin, before)}C{at(middle, before)} {at(middle, after)} {at(finish, after)}"

    first, last = start.lane + 0.5, end.lane + 0.5
    if end.depth == start.depth + 1:
        bends = bend(end.depth, first, last)
    else:
        between = first - 0.5 if last < first else first + 0.5
        bends = bend(start.depth + 1, first, between) + bend(end.depth, between, last)
    return f"M{at(start.depth + 1 - direction.margin, first)}{bends}L{at(end.depth + direction.margin, last)}"
