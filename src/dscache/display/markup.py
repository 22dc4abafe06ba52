"""Builds the HTML that verdicts, diffs and the panel share.

Styles are inline, since viewers of saved notebooks drop style sheets. Colours are tints over the theme's own
background, under the theme's own text, so they suit light and dark alike.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from dscache.display import words
from dscache.display.report import Change, Failure, plural, printable

COLOURS = {
    "hit": "46,160,97",
    "partial": "56,132,232",
    "miss": "222,140,20",
    "failed": "226,72,72",
    "plain": "128,128,128",
}
CODE = "font-family:var(--jp-code-font-family,monospace);font-size:12px"
QUIET = "opacity:.72"
MOST_LINES = 60
LONGEST_MARKED = 2000  # Characters, in a line of a diff.
LONGEST_FAILURE = 300  # Characters. An error may quote a whole document.
_QUANTITY = re.compile(r"(\b\d[\d.,]{0,20} (?:ms|s|min|h|[kMGT]?B(?:/s)?|rows/s)\b)")


class Html(str):
    """Text that is already markup. `tag` and `join` escape all other text."""


def tag(name: str, *children: str | Iterable[str], style: str = "", **attributes: str) -> Html:
    pairs = {"style": style, **{key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}}
    head = "".join(f' {key}="{html.escape(printable(value))}"' for key, value in pairs.items() if value)
    return Html(f"<{name}{head}>{join(*children)}</{name}>")


def join(*children: str | Iterable[str]) -> Html:
    flat = (item for child in children for item in ([child] if isinstance(child, str) else child))
    return Html("".join(item if isinstance(item, Html) else _escaped(item) for item in flat))


def _escaped(text: str) -> str:
    """Escape text for HTML. Each dollar sign gets a span, or notebooks would typeset math between two of them."""
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def tint(colour: str, strength: float) -> str:
    return f"rgba({COLOURS[colour]},{strength})"


def badge(word: str, colour: str | None = None) -> Html:
    fill = tint(colour or (word if word in COLOURS else "plain"), 0.24)
    shape = "display:inline-block;box-sizing:border-box;min-width:62px;padding:0 8px;border-radius:10px"
    return tag(
        "span",
        word,
        style=f"{shape};text-align:center;font-size:12px;font-weight:600;line-height:20px;background:{fill}",
    )


def bar(reused: int, computed: int, failed: int, total: int | None) -> Html:
    shares = {"hit": reused, "miss": computed, "failed": failed}
    whole = max(total or 0, sum(shares.values()), 1)
    parts = (
        tag("span", style=f"width:{100 * n / whole:.2f}%;min-width:3px;background:{tint(colour, 0.9)}")
        for colour, n in shares.items()
        if n
    )
    label = f"{reused:,} reused, {computed:,} computed, {failed:,} failed"
    track = f"display:flex;height:6px;border-radius:3px;overflow:hidden;background:{tint('plain', 0.22)}"
    return tag("span", parts, style=track, title=label, role="img", aria_label=label)


def code(text: str, *, diff: bool = False, most: int | None = MOST_LINES) -> Html:
    lines = printable(text).splitlines()
    if most is not None and len(lines) > most:
        lines[most:] = [f"… {plural(len(lines) - most, 'more line')}"]
    frame = f"margin:4px 0;padding:4px 0;border-radius:4px;line-height:18px;background:{tint('plain', 0.09)}"
    shown = map(_line, lines, _with_marks(lines)) if diff else (_line("", unbroken(line)) for line in lines)
    return tag("pre", shown, style=f"{CODE};{frame};white-space:pre-wrap;overflow-wrap:anywhere")


def _line(line: str, content: str) -> Html:
    colour = {"+": "hit", "-": "failed"}.get(line[:1])
    background = f";background:{tint(colour, 0.18)}" if colour else ""
    return tag("span", content, "\n", style=f"display:block;padding:0 8px{background}")


def _with_marks(lines: list[str]) -> list[str]:
    """The lines of a diff, with the differing words marked wherever one line was replaced by one other."""
    shown, signs = list(lines), "".join(line[:1] or " " for line in lines)
    for found in re.finditer(r"(?<!-)-\+(?!\+)", signs):
        old, new = found.start(), found.start() + 1
        if max(len(lines[old]), len(lines[new])) <= LONGEST_MARKED:
            fragments = words.spelled_out(words.whole(lines[old][1:], lines[new][1:]))
            shown[old] = join("-", marked(words.side(fragments, "removed")))
            shown[new] = join("+", marked(words.side(fragments, "added")))
    return shown


def marked(fragments: Iterable[words.Fragment]) -> Html:
    return join(text if kind == "same" else _mark(kind, text) for kind, text in fragments if text)


def _mark(kind: str, text: str) -> Html:
    name, colour = ("del", "failed") if kind == "removed" else ("ins", "hit")
    return tag(name, text, style=f"text-decoration:none;border-radius:2px;background:{tint(colour, 0.36)}")


def sentence(text: str) -> Html:
    """Render a sentence, with the words in backticks as code."""
    fragments = re.split(r"`([^`]+)`", text)  # Every second fragment is code.
    return join(tag("span", fragment, style=CODE) if n % 2 else fragment for n, fragment in enumerate(fragments))


def unbroken(text: str) -> Html:
    """Render a sentence so that no line ends between a number and its unit."""
    fragments = _QUANTITY.split(text)  # Every second fragment is a quantity.
    return join(
        tag("span", fragment, style="white-space:nowrap") if n % 2 else fragment for n, fragment in enumerate(fragments)
    )


def quiet(*text: str) -> Html:
    return tag("div", *text, style=QUIET)


def change(found: Change, *, headline: bool, shortest_route: int) -> Html:
    parts = [tag("div", found.with_value, style="margin-top:6px;font-weight:600")] if headline else []
    if len(found.route) >= shortest_route:
        parts.append(tag("div", " → ".join(found.route), style=f"{CODE};{QUIET}"))
    if found.detail and found.kind != "input" and not (headline and found.is_one_line):
        parts.append(code(found.detail, diff=True))
    return join(parts)


def failures(found: Sequence[Failure], most: int) -> Html:
    lines = [" ".join(str(failure).split())[:LONGEST_FAILURE] for failure in found[:most]]
    if len(found) > most:
        lines.append(f"and {plural(len(found) - most, 'more failure')}")
    return code("\n".join(lines)) if lines else Html()


def notes(texts: Iterable[str]) -> Html:
    style = f"margin:4px 0;padding-left:8px;border-left:3px solid {tint('miss', 0.7)}"
    return join(tag("div", tag("b", "Note: "), text, style=style) for text in texts)
