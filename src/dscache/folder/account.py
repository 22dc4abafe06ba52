"""Keeps account of the files that `from_folder` leaves out, and words the notes about them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dscache.display.report import plural
from dscache.errors import DscacheError, StorageError

ANOTHER_KIND = "of another kind"
NOT_MATCHED = "not matched by the pattern"
NOT_LISTED = "not in the metadata"
NO_SPLIT = "outside the folders of the splits"
NO_OWNER = "a sidecar of no row"
INCOMPLETE = "in a row with a file that failed"
MISSING = "listed but missing"
UNREADABLE = "unreadable"
NAMES_SHOWN = 10  # For each reason. The rest are counted.


@dataclass
class Account:
    """The files that were left out of a dataset, by reason, and further remarks for the verdict."""

    skip: bool
    left_out: dict[str, list[str]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # What is wrong, by the file's name.
    remarks: list[str] = field(default_factory=list)

    def leave_out(self, reason: str, names: Iterable[str]) -> None:
        for name in names:
            self.left_out.setdefault(reason, []).append(name)

    def fail(self, reason: str, name: str, problem: str, kind: type[DscacheError] = StorageError) -> None:
        """Raise for a file that should have been a row.

        Under `on_error="skip"`, leave it out and record the problem.
        """
        if not self.skip:
            raise kind(f'{problem} Mend or remove it, or pass on_error="skip" to leave such files out.')
        self.left_out.setdefault(reason, []).append(name)
        self.failures[name] = problem

    @property
    def count(self) -> int:
        return sum(map(len, self.left_out.values()))

    @property
    def notes(self) -> list[str]:
        lists = (f"{plural(len(names), 'file')} left out, {why}: {some(names)}" for why, names in self.left_out.items())
        return [*lists, *self.remarks]


def some(names: list[str]) -> str:
    """The first few names in order, and a count of the rest."""
    shown = ", ".join(sorted(names)[:NAMES_SHOWN])
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN:,} more"
