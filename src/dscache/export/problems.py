"""Rows that cannot be saved: an error, or under `on_error="skip"` a failure in the report."""

from __future__ import annotations

from dataclasses import dataclass

from dscache.code.secrets import redact
from dscache.errors import DscacheError, StorageError
from dscache.progress import Progress
from dscache.report import Failure


@dataclass(frozen=True)
class Problem:
    row: int
    text: str
    path: str | None = None
    kind: type[DscacheError] = StorageError


class Skipped:
    """The rows of one split that were left out."""

    def __init__(self, split: str, allowed: bool, progress: Progress) -> None:
        self.failures: list[Failure] = []
        self._split, self._allowed, self._progress = split, allowed, progress

    def add(self, problem: Problem) -> None:
        failure = Failure(problem.row, problem.text, self._split or None)
        if not self._allowed:
            fix = 'Mend or remove it, or pass on_error="skip" to leave such rows out.'
            raise problem.kind(f"Cannot save {failure}. {fix}")
        self.failures.append(failure)
        self._progress.advance(failed=1)


def is_url(path: str) -> bool:
    """A colon alone, as in `run-12:30`, does not make one."""
    return "://" in path and not path.startswith("file://")


def shown(path: str) -> str:
    return redact(path) if is_url(path) else path
