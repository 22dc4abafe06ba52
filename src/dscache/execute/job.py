"""What a process is given to run calls, and what it gives back."""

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
    step: Step
    recipe: Recipe
    writer: Writer
    limit: FailureLimit | None = None  # A worker's task ends early if it passes this by itself.
    settings: ThreadSettings = field(default_factory=ThreadSettings.here)
    pause: Pause = field(default_factory=Pause)


@dataclass
class Receipt:
    """What came of some calls. It is small, since the outputs are in the chunks."""

    chunks: list[Chunk] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    rows: int = 0
    notes: list[str] = field(default_factory=list)

    def add(self, other: Receipt) -> None:
        self.chunks += other.chunks
        self.failures += other.failures
        self.rows += other.rows
