"""What every kind of step tells the stages of a run.

Only three stages differ by kind, and each chooses once: looking calls up (`plan/match.py`), making them
(`execute/`) and laying out the result (`assemble/`). What needs input rows, such as a preview, takes a `MapStep`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from dscache.display.report import Failure
from dscache.keys import Capture
from dscache.options import Options
from dscache.step.sources.media_files import MediaFiles
from dscache.step.sources.spans import Spans
from dscache.tables import hf
from dscache.tables.view import DatasetView

Self = TypeVar("Self")


class Source(Protocol):
    """Where a step's input comes from."""

    @property
    def views(self) -> Sequence[DatasetView]:
        """The splits of the input dataset. A generator has none."""

    @property
    def identity(self) -> str:
        """A digest that is equal only for equal inputs."""

    @property
    def media_files(self) -> MediaFiles:
        """The image, audio and video files that the rows name."""

    def place(self, start: int, stop: int) -> str:
        """Describe a range of positions, as in "row 3 of train"."""


class Step(Protocol):
    """One use of a function on a source."""

    @property
    def function(self) -> Any:
        """The user's function."""

    @property
    def options(self) -> Options:
        """The arguments that the step was given."""

    @property
    def source(self) -> Source:
        """The input."""

    @property
    def keywords(self) -> Mapping[str, Any]:
        """The keyword arguments that every call gets."""

    @property
    def calls(self) -> Spans:
        """All the step's calls, by their positions in the input."""

    @property
    def unit(self) -> str:
        """What a position stands for: "row" or "part"."""

    @property
    def rows(self) -> int | None:
        """The count of input rows. A generator's rows are not known in advance."""

    @property
    def is_filter(self) -> bool:
        """Whether the function chooses rows."""

    @property
    def per_row(self) -> bool:
        """Whether the function gets batches, and each of their rows is stored as a call."""

    @property
    def stores_batches(self) -> bool:
        """Whether a stored call is a whole batch."""

    @property
    def arrangement(self) -> list[object]:
        """The options that shape the result without touching a call."""

    def called_rows(self, view: DatasetView) -> int:
        """How many rows of a split reach the function. `drop_last_batch` leaves some out."""

    def describe(self) -> Capture:
        """Hash the function and the options into a recipe."""

    def failure(self, position: int, error: str, path: str | None = None) -> Failure:
        """Describe the failure of the call at a position."""

    def calls_together(self, total: int) -> int:
        """How many of `total` stored calls one call of the function makes. Only under `per_row` is it more than 1."""

    def with_source(self: Self, source: Any) -> Self:
        """The same step on another source of the same kind."""

    def with_options(self: Self, **changes: Any) -> Self:
        """The same step with some options changed."""

    def as_plain_loop(self: Self) -> Self:
        """The step as it must run if its function keeps state: in the batches and the order of `Dataset.map`."""


def fingerprints(source: Source) -> list[str]:
    """The fingerprints that `datasets` gives the splits of an input."""
    return [hf.fingerprint_of(view.dataset) for view in source.views]


def column_names(source: Source) -> list[str]:
    """The columns that any split of an input has, sorted."""
    return sorted({name for view in source.views for name in view.features})
