"""Pieces of HTML that the verdict and the panel share.

Styles are inline, since viewers of saved notebooks drop style sheets. Colours are tints over the theme's own
background, under the theme's own text, so they suit light and dark alike.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from dscache.report import Change, Failure, plural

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


class Html(str):
    """Text that is already markup. All other text is escaped on its way in."""


def tag(name: str, *children: str | Iterable[str], style: str = "", **attributes: str) -> Html:
    pairs = {"style": style, **{key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}}
    head = "".join(f' {key}="{html.escape(value)}"' for key, value in pairs.items() if value)
    return Html(f"<{name}{head}>{join(*children)}</{name}>")


def join(*children: str | Iterable[str]) -> Html:
    flat = (item for child in children for item in ([child] if isinstance(child, str) else child))
    return Html("".join(item if isinstance(item, Html) else _escaped(item) for item in flat))


def _escaped(text: str) -> str:
    """Notebooks typeset whatever stands between two dollar signs in one piece of text."""
    return html.escape(text).replace("$", "<span>$</span>")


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
    words = f"{reused:,} reused, {computed:,} computed, {failed:,} failed"
    track = f"display:flex;height:6px;border-radius:3px;overflow:hidden;background:{tint('plain', 0.22)}"
    return tag("span", parts, style=track, title=words, role="img", aria_label=words)


def code(text: str, *, diff: bool = False) -> Html:
    lines = text.splitlines()
    rest = [f"… {plural(len(lines) - MOST_LINES, 'more line')}"] * (len(lines) > MOST_LINES)
    frame = f"margin:4px 0;padding:4px 0;border-radius:4px;line-height:18px;background:{tint('plain', 0.09)}"
    shown = (_line(line, diff) for line in lines[:MOST_LINES] + rest)
    return tag("pre", shown, style=f"{CODE};{frame};white-space:pre-wrap;overflow-wrap:anywhere")


def _line(line: str, diff: bool) -> Html:
    colour = {"+": "hit", "-": "failed"}.get(line[:1]) if diff else None
    return tag(
        "span",
        line + "\n",
        style="display:block;padding:0 8px" + (f";background:{tint(colour, 0.18)}" if colour else ""),
    )


def quiet(*text: str) -> Html:
    return tag("div", *text, style=QUIET)


def change(found: Change, *, headline: bool, shortest_route: int) -> Html:
    route = " → ".join(found.route) if len(found.route) >= shortest_route else ""
    return join(
        [tag("div", found.headline, style="margin-top:6px;font-weight:600")] * headline,
        [tag("div", route, style=f"{CODE};{QUIET}")] * bool(route),
        [code(found.detail, diff=True)] * (found.kind != "input" and bool(found.detail)),
    )


def failures(found: Sequence[Failure], most: int) -> Html:
    rest = [f"and {plural(len(found) - most, 'more failure')}"] * (len(found) > most)
    return (
        code("\n".join([*(" ".join(str(failure).split())[:300] for failure in found[:most]), *rest]))
        if found
        else Html()
    )


def notes(texts: Iterable[str]) -> Html:
    style = f"margin:4px 0;padding-left:8px;border-left:3px solid {tint('miss', 0.7)}"
    return join(tag("div", tag("b", "Note: "), text, style=style) for text in texts)
