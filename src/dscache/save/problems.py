"""Handles rows that cannot be saved: each is an error, or under `on_error="skip"` a failure in the report."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dscache.display.report import Failure
from dscache.display.secrets import redact
from dscache.errors import DscacheError, StorageError
from dscache.failures import FailureLimit
from dscache.fs.urls import is_url
from dscache.progress import Progress

FILES_NAMED = 3  # The most files of one row that a message names.


@dataclass(frozen=True)
class RowProblem:
    """Why a row cannot be saved. `kind` is the error to raise if the row may not be skipped."""

    row: int
    text: str
    path: str | None = None
    kind: type[DscacheError] = StorageError


class SkippedRows:
    """The rows that a save has left out."""

    def __init__(self, allowed: bool, max_failures: int | float | None, progress: Progress) -> None:
        self.failures: list[Failure] = []
        self._allowed, self._progress = allowed, progress
        self._limit = FailureLimit(max_failures, progress.total)

    def add(self, split: str, problem: RowProblem) -> None:
        """Leave a row out. Raises if skipping is not allowed, or if too many rows have failed."""
        failure = Failure(problem.row, problem.text, split or None, problem.path and shown(problem.path))
        if not self._allowed:
            fix = 'Mend or remove it, or pass on_error="skip" to leave such rows out.'
            raise problem.kind(f"Cannot save {failure}. {fix}")
        self.failures.append(failure)
        self._limit.check(self.failures)
        self._progress.advance(failed=1)

    def of(self, split: str) -> list[Failure]:
        return [failure for failure in self.failures if failure.split == (split or None)]

    def check_share(self, rows_saved: int) -> None:
        """Raise if too large a share of the rows has failed. Called at the end, when a stream's length is known."""
        replace(self._limit, total=rows_saved + len(self.failures)).check(self.failures)


def shown(path: str) -> str:
    """A media file's path or URL as a message may show it, without credentials."""
    return redact(path) if is_url(path) else path
