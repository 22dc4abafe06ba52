"""What a comparison gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dscache.diffs import html, text
from dscache.diffs.cells import FILTER_COLUMN
from dscache.diffs.changes import brief
from dscache.display.report import plural

MOST_NAMED = 4  # Columns, in one sentence.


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
        return text.place(self.row, self.rows, self.split)

    def to_json(self) -> dict[str, Any]:
        values = {name: brief(getattr(self, name)) for name in ("before", "after", "inputs")}
        return {"row": self.row, "column": self.column, **values, "split": self.split, "rows": self.rows}


@dataclass(frozen=True, repr=False)
class Diff:
    """What differs between two versions of a step. It shows itself as HTML in a notebook, and as text elsewhere.

    >>> found = dscache.diff("cleaned")
    >>> found.rows_changed, found.rows_compared, found.columns
    (312, 120000, {'clean': 312})
    """

    rows_compared: int
    rows_changed: int
    columns: dict[str, int]
    examples: tuple[Example, ...]
    came: int = 0  # Rows that a filter now keeps, or that a generator now yields beyond the earlier ones.
    went: int = 0
    notes: tuple[str, ...] = ()
    name: str = ""

    @property
    def summary(self) -> str:
        """One sentence, without its full stop."""
        rows, moves = plural(self.rows_compared, "row"), f"{plural(self.came, 'row')} came and {self.went:,} went"
        has_moves = bool(self.came or self.went)
        if has_moves and list(self.columns) == [FILTER_COLUMN]:
            return f"That changed `{FILTER_COLUMN}` in {self.rows_changed:,} of {rows}, so {moves}"
        if self.rows_changed:
            sentence = f"That changed {self._named_columns} in {self.rows_changed:,} of {rows}"
            return f"{sentence}, and {moves}" if has_moves else sentence
        if has_moves:
            return f"{moves}, and none of the other {self.rows_compared:,} changed"
        return f"That changed none of the {rows}" if self.rows_compared else "The two versions have no row in common"

    @property
    def _named_columns(self) -> str:
        names = [f"`{name}`" for name in sorted(self.columns, key=lambda name: -self.columns[name])]
        if len(names) > MOST_NAMED:
            names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} more columns"]
        return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]

    @property
    def rows_not_shown(self) -> int:
        return self.rows_changed - sum({example.place: example.rows for example in self.examples}.values())

    def to_json(self) -> dict[str, Any]:
        """Long values are cut short, and media are described."""
        return {**vars(self), "examples": [example.to_json() for example in self.examples]}

    def __repr__(self) -> str:
        return text.diff(self)

    def _repr_html_(self) -> str:
        return str(html.diff(self))
