"""What a preview gives back."""

from __future__ import annotations

from dataclasses import dataclass, field

from datasets import Dataset, DatasetDict

from dscache.diffs import html, text
from dscache.diffs.result import Diff
from dscache.diffs.samples import Sample
from dscache.display import markup
from dscache.display.markup import tag
from dscache.display.report import duration, one_line, plural, size


@dataclass(frozen=True, repr=False)
class Preview:
    """A step's output for a few rows. It shows itself as HTML in a notebook, and as text elsewhere.

    >>> tried = dscache.preview(dataset, clean, rows=3)
    >>> tried.rows, len(tried.result), tried.seconds_estimate
    ([0, 60000, 119999], 3, 41.3)
    """

    rows: list[int]
    result: Dataset | DatasetDict
    seconds_estimate: float
    bytes_estimate: int
    diff: Diff | None
    name: str = ""
    rows_left: int = 0
    samples: list[Sample] = field(default_factory=list)

    @property
    def summary(self) -> str:
        rest = "No other row is left to compute."
        if self.rows_left:
            cost = f"about {duration(self.seconds_estimate)} and {size(self.bytes_estimate)}"
            rest = f"The other {plural(self.rows_left, 'row')} would take {cost}."
        return f"A preview of {plural(len(self.rows), 'row')}, and not the result. {rest}"

    def __repr__(self) -> str:
        lines = [one_line(f"{self.name}  {self.summary}"), text.samples(self.samples)]
        if self.diff:
            lines += ["", "Against the last version:", repr(self.diff)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [tag("div", markup.badge("preview", "partial"), " ", markup.unbroken(self.summary))]
        if self.diff:
            parts += [_heading("Against the last version"), html.diff(self.diff), _heading("Input and output")]
        return str(tag("div", parts, html.samples(self.samples), style=html.FRAME, class_="dscache-preview"))


def _heading(words: str) -> markup.Html:
    return tag("div", words, style="margin-top:8px;font-weight:600")
