"""Diffs and samples for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from dscache.diffs.changes import MOST_ITEMS, Part, cut, parts, short
from dscache.display import words
from dscache.display.report import one_line, plural

if TYPE_CHECKING:
    from dscache.diffs.result import Diff, Example
    from dscache.diffs.samples import Sample


def place(row: int, rows: int, split: str | None) -> str:
    numbers = f"row {row}" if rows == 1 else f"rows {row} to {row + rows - 1}"
    return f"{numbers} of {split}" if split else numbers


def headline(found: Diff) -> str:
    """The summary, as it reads without a verdict above it."""
    return found.summary.replace("That changed", "The edit changed", 1)


def by_column(found: Diff) -> str:
    counts = [f"{cut(name, 40)}: {plural(rows, 'row')}" for name, rows in found.columns.items()]
    return cut(", ".join(counts), 1000) if len(counts) > 1 else ""


def diff(found: Diff) -> str:
    lines = [f"{found.name}  {headline(found)}".strip(), *filter(None, [by_column(found)])]
    lines += [f"note: {note}" for note in found.notes]
    for where, group in groupby(found.examples, lambda example: example.place):
        examples = list(group)
        lines += [where, *_named("  input ", examples[0].inputs)]
        lines += [line for example in examples for line in _example(example)]
    if found.examples and found.rows_not_shown:
        lines.append(f"and {plural(found.rows_not_shown, 'more row')}")
    return "\n".join(map(one_line, lines))


def _example(example: Example) -> Iterator[str]:
    found, has_more = parts(example.before, example.after)
    yield from (f"  {cut(example.column)}{part.path}: {_part(part)}" for part in found)
    if has_more:
        yield f"  {cut(example.column)} differs in more places"


def _part(part: Part) -> str:
    fragments = [fragment for fragment in part.fragments if fragment.text]
    change = words.as_text(fragments) if fragments else f"{short(part.before)} -> {short(part.after)}"
    return f"{change}  ({part.remark.replace('→', '->')})" if part.remark else change


def _named(lead: str, values: dict[str, Any]) -> list[str]:
    lines = [f"{lead}{cut(name)}: {short(value)}" for name, value in islice(values.items(), MOST_ITEMS)]
    if len(values) > MOST_ITEMS:
        lines.append(f"{lead}and {plural(len(values) - MOST_ITEMS, 'more column')}")
    return lines


def samples(found: Sequence[Sample]) -> str:
    lines = []
    for sample in found:
        lines += [sample.place, *_named("  input  ", sample.inputs), *_named("  output ", sample.outputs)]
    return "\n".join(map(one_line, lines))
