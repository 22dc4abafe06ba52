"""How an output row relates to its input row, and how its values are stored."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dscache.errors import BadType, BadValue

Mode = Literal["merge", "replace", "table", "none"]
KEPT = ""  # In place of a variant: the input's own value.


class Entry(NamedTuple):
    name: str
    variant: str
    returned: bool  # A returned key outlives `remove_columns`. One that was only assigned to the row does not.


@dataclass(frozen=True)
class Shape:
    """The keys that a call set and deleted. Under "merge", the other columns come from today's input."""

    mode: Mode
    entries: tuple[Entry, ...] = ()
    deleted: tuple[str, ...] = ()

    def to_json(self) -> list[Any]:
        return [self.mode, [list(entry) for entry in self.entries], list(self.deleted)]

    @classmethod
    def from_json(cls, data: list[Any]) -> Shape:
        return cls(data[0], tuple(Entry(*entry) for entry in data[1]), tuple(data[2]))

    def columns(self, inputs: Collection[str], removed: Collection[str]) -> dict[str, str]:
        """The variant of each column of the output row."""
        passed = (name for name in inputs if self.mode == "merge" and name not in removed and name not in self.deleted)
        own = {entry.name: entry.variant for entry in self.entries if entry.returned or entry.name not in removed}
        return {**dict.fromkeys(passed, KEPT), **own}


def refuse_some_none(modes: Collection[str]) -> None:
    if "none" in modes and len(modes) > 1:
        raise BadType(
            "The function returned None for some rows and a mapping for others. To drop rows, use cached_filter "
            "(or .filter). To leave a row as it is, return {}."
        )


def refuse_uneven(columns: dict[str, str], rows_in: int, rows_out: int) -> None:
    if rows_in != rows_out and (kept := [name for name, variant in columns.items() if variant == KEPT]):
        raise BadValue(
            f"A batch of {rows_in} rows came back with {rows_out}, so its columns are uneven: {kept} still have "
            f"{rows_in}. Return those too, or pass remove_columns={kept}."
        )
