"""The job that a process is given to make calls, and the receipt that it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field

from dscache.display.report import Failure
from dscache.execute.retries import Pause
from dscache.failures import FailureLimit
from dscache.keys import Recipe, ThreadSettings
from dscache.step import Step
from dscache.store.chunks import Chunk
from dscache.store.writer import Writer


@dataclass(frozen=True)
class Job:
    """All that a process needs to make a step's calls and commit them."""

    step: Step
    recipe: Recipe
    writer: Writer
    limit: FailureLimit | None = None  # A task ends early if its own failures exceed this.
    settings: ThreadSettings = field(default_factory=ThreadSettings.here)
    pause: Pause = field(default_factory=Pause)


@dataclass
class Receipt:
    """The chunks, failures and notes that some calls led to. It is small, since the outputs are in the chunks."""

    chunks: list[Chunk] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    rows: int = 0
    notes: list[str] = field(default_factory=list)

    def add(self, other: Receipt) -> None:
        self.chunks += other.chunks
        self.failures += other.failures
        self.rows += other.rows
