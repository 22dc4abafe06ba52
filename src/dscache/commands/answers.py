"""What a command returns, and a helper to lay out its text as a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dscache.display.report import one_line


@dataclass(frozen=True)
class Answer:
    """A command's result. `text` is printed, or `data` under `--json`. A notebook shows `html` if there is any."""

    text: str
    data: Any
    ok: bool = True
    html: str = ""


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as text in aligned columns."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
