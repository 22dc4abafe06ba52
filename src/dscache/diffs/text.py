"""Renders changed rows and samples as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from dscache.diffs.changes import MOST_ITEMS, Part, cut, parts, short
from dscache.diffs.samples import Example, Sample
from dscache.display import words
from dscache.display.report import one_line, plural


def examples(found: Sequence[Example]) -> Iterator[str]:
    for where, group in groupby(found, lambda example: example.place):
        of_row = list(group)
        yield from (where, *_named("  input ", of_row[0].inputs))
        yield from (line for example in of_row for line in _example(example))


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
