"""Renders changed rows and samples as HTML for a notebook, in columns that wrap where the page is narrow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, islice
from typing import Any

from dscache.diffs import thumbnails
from dscache.diffs.changes import MOST_ITEMS, Part, cut, parts, plain, short
from dscache.diffs.samples import Example, Sample
from dscache.diffs.values import LongList, Medium
from dscache.display import markup, words
from dscache.display.markup import CODE, QUIET, Html, join, quiet, tag, tint
from dscache.display.report import plural

FRAME = "font-size:13px;line-height:20px;max-width:900px;overflow-wrap:anywhere;white-space:normal;text-align:left"
MEDIA_BYTES = 4 << 20  # In one output. Further images and sounds are only described.
MEDIA_IN_A_LIST = 4
_VALUE = f"{CODE};line-height:18px;white-space:pre-wrap"
_LABEL = f"font-size:11px;line-height:16px;{QUIET}"


def examples(found: Sequence[Example]) -> Html:
    page = _Page()
    return _scrolling([page.changed_row(where, list(group)) for where, group in groupby(found, lambda it: it.place)])


def samples(found: Sequence[Sample]) -> Html:
    page = _Page()
    return tag("div", _scrolling(list(map(page.sample, found))), style=FRAME, class_="dscache-rows")


def _scrolling(rows: list[Html]) -> Html:
    return tag("div", rows, style="max-height:520px;overflow-y:auto;margin:4px 0") if rows else Html()


def _row(place: str, *content: str | Iterable[str]) -> Html:
    number = tag("div", place, style=f"flex:0 0 72px;font-size:12px;{QUIET}")
    style = f"display:flex;flex-wrap:wrap;gap:0 8px;padding:6px 0;border-top:1px solid {tint('plain', 0.25)}"
    return tag("div", number, tag("div", *content, style="flex:1 1 400px;min-width:0"), style=style)


def _columns(*cells: Html) -> Html:
    return tag("div", cells, style="display:flex;flex-wrap:wrap;gap:4px 6px;margin-bottom:2px")


def _cell(content: Iterable[Html], colour: str = "plain") -> Html:
    shape = "flex:1 1 170px;min-width:0;box-sizing:border-box;padding:2px 8px 4px;border-radius:4px"
    return tag("div", content, style=f"{shape};background:{tint(colour, 0.08)}")


def _labelled(label: str, content: Html) -> Html:
    return join(tag("div", cut(label), style=_LABEL), tag("div", content, style=_VALUE))


class _Page:
    """Renders the rows of one output, and stops embedding media once they reach `MEDIA_BYTES`."""

    def __init__(self) -> None:
        self._media_bytes = 0

    def sample(self, sample: Sample) -> Html:
        inputs = [_cell(self._named("input", sample.inputs))] if sample.inputs else []
        outputs = self._named("output", sample.outputs) or [quiet("no output of its own")]
        return _row(sample.place, _columns(*inputs, _cell(outputs, "partial")))

    def changed_row(self, place: str, examples: list[Example]) -> Html:
        inputs = [_cell(self._named("input", examples[0].inputs))] if examples[0].inputs else []
        changes = tag("div", map(self._example, examples), style="flex:2 1 346px;min-width:0")
        return _row(place, _columns(*inputs, changes))

    def _example(self, example: Example) -> Html:
        found, has_more = parts(example.before, example.after)
        more = quiet(f"{cut(example.column)} differs in more places") if has_more else Html()
        return join((self._part(example.column + part.path, part) for part in found), more)

    def _part(self, name: str, part: Part) -> Html:
        if part.fragments:
            fragments = words.spelled_out(part.fragments) if isinstance(part.after, str) else part.fragments
            sides = (words.side(fragments, kind) for kind in ("removed", "added"))
            before, after = (markup.marked(side) or join("''") for side in sides)
        else:
            before, after = self._value(part.before, short), self._value(part.after, short)
        remark = [tag("div", part.remark, style=_LABEL)] if part.remark else []
        old, new = [_labelled(f"{name} before", before)], [_labelled(f"{name} after", after), *remark]
        return _columns(_cell(old, "failed"), _cell(new, "hit"))

    def _named(self, side: str, values: dict[str, Any]) -> list[Html]:
        shown = [_labelled(f"{side} {name}", self._value(value)) for name, value in islice(values.items(), MOST_ITEMS)]
        if len(values) > MOST_ITEMS:
            shown.append(quiet(f"and {plural(len(values) - MOST_ITEMS, 'more column')}"))
        return shown

    def _value(self, value: Any, write: Callable[[Any], str] = plain) -> Html:
        if isinstance(value, Medium):
            return self._medium(value)
        if isinstance(value, list | LongList) and value and isinstance(value[0], Medium):
            rest = quiet(f"and {len(value) - MEDIA_IN_A_LIST:,} more") if len(value) > MEDIA_IN_A_LIST else Html()
            return join(map(self._value, value[:MEDIA_IN_A_LIST]), rest)
        return join(write(value))

    def _medium(self, medium: Medium) -> Html:
        about = thumbnails.describe(medium)
        caption = tag("div", about, style=_LABEL)
        uri = thumbnails.data_uri(medium) if self._media_bytes < MEDIA_BYTES else None
        if uri is None:
            return caption
        self._media_bytes += len(uri)
        if medium.kind == "audio":
            title = f"The first {thumbnails.CLIP_SECONDS} seconds"
            player = tag("audio", src=uri, controls="controls", title=title, style="width:100%;height:32px")
            return join(player, caption)
        size = "min-width:48px;max-width:100%;margin:2px 0;display:block;image-rendering:pixelated"
        return join(Html(tag("img", src=uri, alt=about, style=size).removesuffix("</img>")), caption)
