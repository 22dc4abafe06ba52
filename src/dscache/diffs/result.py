"""The `Diff` and the `Preview` that users get, which show themselves as text or HTML."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

from datasets import Dataset, DatasetDict

from dscache.diffs import html
from dscache.diffs.changes import MOST_ITEMS, Part, cut, parts, plain, short
from dscache.diffs.output_values import FILTER_COLUMN
from dscache.diffs.samples import Example, Sample
from dscache.display import markup, words
from dscache.display.markup import tag
from dscache.display.report import duration, one_line, plural, size
from dscache.display.words import Fragment

MOST_NAMED = 4  # Columns, in one sentence.


@dataclass(frozen=True, repr=False)
class Diff:
    """What differs between two runs of a step. It shows itself as HTML in a notebook, and as text elsewhere.

    >>> found = dscache.diff("cleaned")
    >>> found.rows_changed, found.rows_compared, found.columns
    (312, 120000, {'clean': 312})
    """

    rows_compared: int
    rows_changed: int
    columns: dict[str, int]  # Those that changed in fewest rows come first.
    examples: tuple[Example, ...]
    came: int = 0  # Rows that a filter now keeps, that no longer fail, or that a generator yields beyond the earlier.
    went: int = 0
    notes: tuple[str, ...] = ()
    name: str = ""
    moves: dict[str, dict[tuple[Any, Any], int]] = field(default_factory=dict)  # For each column of few labels.
    rows_failing: int = 0  # They fail now, and did not before.
    rows_accepted: int = 0  # Carried over by `--accept` or `--per-row`, and so not compared.
    rows_added: int = 0  # Only the later input has them.
    rows_removed: int = 0
    cause: str = "The edit"

    @property
    def summary(self) -> str:
        """What changed, without a full stop at the end."""
        rows, moves = plural(self.rows_compared, "row"), f"{plural(self.came, 'row')} came and {self.went:,} went"
        has_moves = bool(self.came) or self.went not in (0, self.rows_failing)
        if self.rows_changed:
            sentence = f"That changed {self._named_columns} in {self.rows_changed:,} of {rows}"
            sentence += f", {'so' if list(self.columns) == [FILTER_COLUMN] else 'and'} {moves}" if has_moves else ""
        elif has_moves:
            sentence = f"{moves}, and none of the other {self.rows_compared:,} changed"
        elif self.rows_compared:
            sentence = f"That changed none of the {rows}{' that could be compared' if self._left_out else ''}"
        else:
            sentence = "No row could be compared" if self.rows_accepted else "The two runs have no row in common"
        failing = f"{plural(self.rows_failing, 'row')} now fail{'s' if self.rows_failing == 1 else ''}"
        return ". ".join([sentence, *([failing] if self.rows_failing else []), *self._left_out])

    @property
    def _left_out(self) -> list[str]:
        """Sentences about the rows that were not compared."""
        counts = {"new": self.rows_added, "gone": self.rows_removed}
        said = [
            f"{plural(count, 'row')} {'is' if count == 1 else 'are'} {word}" for word, count in counts.items() if count
        ]
        accepted = (
            f"Carried over by --accept or --per-row, and so no test of the edit: {plural(self.rows_accepted, 'row')}"
        )
        return list(filter(None, [" and ".join(said), accepted if self.rows_accepted else ""]))

    @property
    def _named_columns(self) -> str:
        names = [f"`{name}`" for name in self.columns]
        if len(names) > MOST_NAMED:
            names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} more columns"]
        return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]

    @property
    def rows_not_shown(self) -> int:
        return self.rows_changed - sum({example.place: example.rows for example in self.examples}.values())

    def to_json(self) -> dict[str, Any]:
        """The diff as plain data for JSON. Long values are cut short, and media are described."""
        moves = {
            name: [{"before": before, "after": after, "rows": rows} for (before, after), rows in counts.items()]
            for name, counts in self.moves.items()
        }
        return {**vars(self), "examples": [example.to_json() for example in self.examples], "moves": moves}

    @property
    def _headline(self) -> str:
        """The summary, as it reads without a verdict above it."""
        return self.summary.replace("That changed", f"{self.cause} changed", 1)

    @property
    def _by_column(self) -> list[str]:
        """A line with each column's count of changed rows, and one for each column whose labels moved."""
        counts = [f"{cut(name, 40)}: {plural(rows, 'row')}" for name, rows in self.columns.items()]
        lines = [cut(", ".join(counts), 1000)] if len(counts) > 1 else []
        for name, moves in islice(self.moves.items(), MOST_ITEMS):
            shown = [f"{plain(old)} → {plain(new)}: {rows:,}" for (old, new), rows in islice(moves.items(), MOST_ITEMS)]
            rest = [f"and {plural(len(moves) - MOST_ITEMS, 'rarer move')}"] if len(moves) > MOST_ITEMS else []
            lines.append(f"{cut(name, 40)}:  {',  '.join(shown + rest)}")
        return lines

    @property
    def _more_rows(self) -> str:
        return f"and {plural(self.rows_not_shown, 'more row')}" if self.examples and self.rows_not_shown else ""

    def __repr__(self) -> str:
        lines = [f"{self.name}  {self._headline}".strip(), *self._by_column, *(f"note: {note}" for note in self.notes)]
        lines += [*_examples_as_lines(self.examples), self._more_rows]
        return "\n".join(map(one_line, filter(None, lines)))

    def _repr_html_(self) -> str:
        name = markup.join(tag("b", self.name, style="margin-right:6px"), " ") if self.name else markup.Html()
        head = [tag("div", name, markup.sentence(self._headline)), *map(markup.quiet, self._by_column)]
        rest = markup.quiet(self._more_rows) if self._more_rows else markup.Html()
        body = [markup.notes(self.notes), html.examples(self.examples), rest]
        return str(tag("div", head, body, style=html.FRAME, class_="dscache-diff"))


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
        lines = [one_line(f"{self.name}  {self.summary}"), _samples_as_text(self.samples)]
        if self.diff:
            lines += ["", "Against the last version:", repr(self.diff)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [tag("div", markup.badge("preview", "partial"), " ", markup.unbroken(self.summary))]
        if self.diff:
            parts += [
                _heading("Against the last version"),
                markup.Html(self.diff._repr_html_()),
                _heading("Input and output"),
            ]
        return str(tag("div", parts, html.samples(self.samples), style=html.FRAME, class_="dscache-preview"))


def _heading(words: str) -> markup.Html:
    return tag("div", words, style="margin-top:8px;font-weight:600")


def _examples_as_lines(found: Sequence[Example]) -> Iterator[str]:
    for where, group in groupby(found, lambda example: example.place):
        of_row = list(group)
        yield from (where, *_named_lines("  input ", of_row[0].inputs))
        yield from (line for example in of_row for line in _example_lines(example))


def _example_lines(example: Example) -> Iterator[str]:
    found, has_more = parts(example.before, example.after)
    yield from (f"  {cut(example.column)}{part.path}: {_part_text(part)}" for part in found)
    if has_more:
        yield f"  {cut(example.column)} differs in more places"


def _part_text(part: Part) -> str:
    fragments = [fragment for fragment in part.fragments if fragment.text]
    fragments = [Fragment(kind, text if kind == "same" else _escaped(text)) for kind, text in fragments]
    change = words.as_text(fragments) if fragments else f"{short(part.before)} -> {short(part.after)}"
    return f"{change}  ({part.remark.replace('→', '->')})" if part.remark else change


def _escaped(text: str) -> str:
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def _named_lines(lead: str, values: dict[str, Any]) -> list[str]:
    lines = [f"{lead}{cut(name)}: {short(value)}" for name, value in islice(values.items(), MOST_ITEMS)]
    if len(values) > MOST_ITEMS:
        lines.append(f"{lead}and {plural(len(values) - MOST_ITEMS, 'more column')}")
    return lines


def _samples_as_text(found: Sequence[Sample]) -> str:
    lines = []
    for sample in found:
        lines += [sample.place, *_named_lines("  input  ", sample.inputs), *_named_lines("  output ", sample.outputs)]
    return "\n".join(map(one_line, lines))
