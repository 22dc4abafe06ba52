"""The rows that diffs and previews show: examples of changed values, and samples of input beside output."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dscache.diffs.changes import brief
from dscache.diffs.output_values import EXAMPLE_BYTES, OutputReader, locate, read_inputs
from dscache.diffs.sides import Side
from dscache.diffs.values import Outputs
from dscache.diffs.windows import rows_between
from dscache.step.sources.dataset import DatasetSource

MOST_OUTPUTS = 50  # Of one call.


@dataclass(frozen=True)
class Sample:
    """One row or batch of a version, with what its call read and set."""

    place: str
    inputs: dict[str, Any]  # What the call read.
    outputs: dict[str, Any]  # What it set.


def samples(side: Side, source: DatasetSource | None, positions: list[int]) -> list[Sample]:
    """Read the rows at some positions, fewer if they are huge. A batch that cannot be split is one sample."""
    cells, found, total = OutputReader(side, side.input, source), dict[int, Sample](), 0
    for position in positions:
        start, length, is_even = _group_at(side, position)
        if start in found or total > EXAMPLE_BYTES:
            continue
        rows, outputs = rows_between(side, start, start + length)[:MOST_OUTPUTS], {}
        for name in cells.own_columns(rows):
            values, sizes = zip(*cells.each(name, rows))
            outputs[name], total = values[0] if is_even else Outputs(values), total + sum(sizes)
        inputs, size = read_inputs(source, side.columns_read, start)
        split, row = locate(side.input, start)
        found[start], total = Sample(place(row, length, split), inputs, outputs), total + size
    return list(found.values())


def _group_at(side: Side, position: int) -> tuple[int, int, bool]:
    """The start and length of the rows that share their outputs with a position, and whether each has one."""
    found = side.done[side.done["stop"].searchsorted(position, side="right")]
    if found["is_even"]:
        return position, 1, True
    start = position - (position - int(found["start"])) % int(found["size"])
    call = side.plan.calls_between(start, start + 1)[0]
    return (position, 1, True) if call["is_even"] else (start, int(call["size"]), False)


def place(row: int, rows: int, split: str | None) -> str:
    numbers = f"row {row}" if rows == 1 else f"rows {row} to {row + rows - 1}"
    return f"{numbers} of {split}" if split else numbers


@dataclass(frozen=True)
class Example:
    """One changed value. Where a call gave several output rows or none, `before` and `after` are lists of them.

    >>> example = dscache.diff("cleaned").examples[0]
    >>> example.row, example.column, example.before, example.after
    (17, 'clean', 'straße', 'strasse')
    """

    row: int
    column: str
    before: Any
    after: Any
    split: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict, compare=False)  # What the call read, if that is at hand.
    rows: int = 1  # More for a batch whose rows cannot be told apart.

    @property
    def place(self) -> str:
        return place(self.row, self.rows, self.split)

    def to_json(self) -> dict[str, Any]:
        values = {name: brief(getattr(self, name)) for name in ("before", "after", "inputs")}
        return {"row": self.row, "column": self.column, **values, "split": self.split, "rows": self.rows}
