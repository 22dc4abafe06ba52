"""Finds the words that differ between two texts of any length."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from dscache.display.report import one_line

GAP = "…"
CONTEXT = 40  # Characters on each side of a change.
LONGEST_CHANGE = 160
MOST_SHOWN = 600  # Characters, after which further changes are left out.
COMPARED_AT_ONCE = 400  # Characters. In repetitive text, matching takes time with the cube of this.
ANCHOR = 30  # So many equal characters show where two texts agree again.
LONGEST_WORD = 40
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_LETTER = r"[^\W\u2e80-\u9fff]"
_TOKEN = re.compile(rf"{_LETTER}{{1,{LONGEST_WORD}}}|\s+|.", re.DOTALL)
_OPEN_WORD = re.compile(rf"{_LETTER}*\Z")
_MAY_BE_UNSEEN = re.compile(r"\A +\Z| {2,}|[^ -~]")
_SIGNS = {" ": "·", "\n": "↵\n", "\t": "⇥"}


class Fragment(NamedTuple):
    """A stretch of text that both texts have, or that was removed or added."""

    kind: Literal["same", "removed", "added"]
    text: str


def marked(before: str, after: str) -> list[Fragment]:
    """Both texts in one, shortened to what changed.

    >>> as_text(marked("Answer with one word.", "Answer with three words."))
    'Answer with [-one word-]{+three words+}.'
    """
    fragments: list[Fragment] = []
    shown = 0
    for fragment in _joined(_fragments(before, after)):
        if shown > MOST_SHOWN and fragment.kind == "same":
            return [*fragments, Fragment("same", f" {GAP}")]
        fragments.append(_shortened(fragment, is_first=not fragments))
        shown += len(fragments[-1].text)
    if len(fragments) > 1 and fragments[-1].kind == "same" and len(fragments[-1].text) > 2 * CONTEXT:
        fragments[-1] = Fragment("same", fragments[-1].text[:CONTEXT] + GAP)
    return fragments


def whole(before: str, after: str) -> list[Fragment]:
    """Both texts in one, as from `marked`, but with nothing left out."""
    return list(_joined(_fragments(before, after)))


def as_text(fragments: Iterable[Fragment]) -> str:
    """Write fragments with the marks of `git diff --word-diff`."""
    forms = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}
    return "".join(forms[kind].format(text) for kind, text in fragments)


def spelled_out(fragments: Iterable[Fragment]) -> list[Fragment]:
    """The fragments with a sign for each changed character that cannot be seen, and for changes of spacing."""

    def sign(found: re.Match[str]) -> str:
        return "".join(_SIGNS.get(it) or (it if it.isprintable() else ascii(it)[1:-1]) for it in found[0])

    return [it if it.kind == "same" else Fragment(it.kind, _MAY_BE_UNSEEN.sub(sign, it.text)) for it in fragments]


def as_lines(before: str, after: str) -> list[str]:
    """The old and the new line of a diff between two texts, each with the words around the changes."""
    fragments, signs = marked(before, after), {"removed": "-", "added": "+"}
    texts = {sign: "".join(text for _, text in side(fragments, kind)) for kind, sign in signs.items()}
    return [f"{sign} " + one_line(text.replace("\r", "\\r")) for sign, text in texts.items()]


def side(fragments: Iterable[Fragment], kind: str) -> list[Fragment]:
    """The fragments of one of the two texts: the old one for "removed", and the new one for "added"."""
    return [fragment for fragment in fragments if fragment.kind in ("same", kind)]


def _fragments(before: str, after: str) -> Iterator[Fragment]:
    """Yield the fragments of two texts. Only what follows a difference is matched word by word, for speed."""
    while True:
        shared = _shared_start(before, after)
        yield Fragment("same", before[:shared])
        before, after = before[shared:], after[shared:]
        is_last = max(len(before), len(after)) <= COMPARED_AT_ONCE
        found = list(_matched(before[:COMPARED_AT_ONCE], after[:COMPARED_AT_ONCE]))
        if is_last:
            yield from found
            return
        # What follows the last long match may differ only because both texts were cut there.
        while found and not (found[-1].kind == "same" and len(found[-1].text) >= ANCHOR // 3):
            found.pop()
        found = found or _long_change(before, after)
        yield from found
        before = before[sum(len(text) for _, text in side(found, "removed")) :]
        after = after[sum(len(text) for _, text in side(found, "added")) :]


def _long_change(before: str, after: str) -> list[Fragment]:
    """The fragments for a change that is too long to match by word: a passage that was put in or taken out, or else all
    up to the ending that both texts share.
    """
    if len(before) >= ANCHOR and (start := after.find(before[:ANCHOR])) > 0:
        return [Fragment("added", after[:start])]
    if len(after) >= ANCHOR and (start := before.find(after[:ANCHOR])) > 0:
        return [Fragment("removed", before[:start])]
    shared = _shared_start(before[::-1], after[::-1])
    old, new = before[: len(before) - shared], after[: len(after) - shared]
    return [Fragment("removed", old), Fragment("added", new), Fragment("same", before[len(old) :])]


def _shared_start(one: str, other: str) -> int:
    """The length of the whole words that both texts begin with."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    open_word = _OPEN_WORD.search(one, max(low - LONGEST_WORD, 0), low)
    return open_word.start() if open_word else low


def _matched(before: str, after: str) -> Iterator[Fragment]:
    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    matcher = SequenceMatcher(str.isspace, old, new, autojunk=False)
    for verb, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        if verb == "equal":
            yield Fragment("same", "".join(old[old_start:old_stop]))
        else:
            yield Fragment("removed", "".join(old[old_start:old_stop]))
            yield Fragment("added", "".join(new[new_start:new_stop]))


def _joined(fragments: Iterable[Fragment]) -> Iterator[Fragment]:
    """Join neighbouring fragments of one kind, and changes with only a space between them. Drop empty ones."""
    same = removed = added = ""
    for kind, text in fragments:
        if kind == "same" or not text:
            same += text
            continue
        if same == " " and (removed or added):
            removed, added = removed + same, added + same
        elif same:
            yield from _filled(removed, added, same)
            removed = added = ""
        same = ""
        removed, added = (removed + text, added) if kind == "removed" else (removed, added + text)
    yield from _filled(removed, added, same)


def _filled(removed: str, added: str, same: str) -> list[Fragment]:
    return [
        fragment
        for fragment in (Fragment("removed", removed), Fragment("added", added), Fragment("same", same))
        if fragment.text
    ]


def _shortened(fragment: Fragment, *, is_first: bool) -> Fragment:
    kind, text = fragment
    if kind != "same":
        half = LONGEST_CHANGE // 2
        return fragment if len(text) <= LONGEST_CHANGE else Fragment(kind, f"{text[:half]} {GAP} {text[-half:]}")
    if len(text) <= 3 * CONTEXT:
        return fragment
    return Fragment(kind, GAP + text[-CONTEXT:] if is_first else f"{text[:CONTEXT]} {GAP} {text[-CONTEXT:]}")
