"""Which of a folder's files become rows."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from dscache.errors import BadValue, suggest
from dscache.folder import kinds
from dscache.folder.account import ANOTHER_KIND, MISSING, NOT_LISTED, NOT_MATCHED, Account
from dscache.folder.metadata import Metadata

SUGGEST_AMONG = 5_000  # Names. Comparing spellings with more would delay the error.


@dataclass(frozen=True)
class Choice:
    kind: str
    names: list[str]


def choose(
    root: str,
    names: list[str],
    patterns: Sequence[str],
    column: str | None,
    metadata: Metadata | None,
    account: Account,
) -> Choice:
    listed = list(metadata.entries) if metadata else []
    if metadata:
        names = [name for name in names if name not in metadata.own_files]
    unmatched: list[str] = []
    if patterns:
        matches = kinds.matcher(patterns).match
        unmatched = [name for name in names if not matches(name)]
        names, listed = list(filter(matches, names)), list(filter(matches, listed))
    groups = kinds.by_kind(names, column)
    kind = kinds.only_kind(kinds.by_kind(listed, column), column, root) or kinds.only_kind(groups, column, root)
    if patterns and names and kind is None and column in kinds.FEATURES:  # The user vouches for the extension.
        kind = column
        groups[kind] = groups.pop(None)
    if kind is None:
        raise BadValue(_nothing_found(root, patterns, names or unmatched, bool(names)))
    chosen = groups.pop(kind, [])
    others = kinds.by_kind(unmatched, column)
    account.leave_out(NOT_MATCHED, others.pop(kind, []))
    account.leave_out(ANOTHER_KIND, (name for group in (*groups.values(), *others.values()) for name in group))
    if metadata:
        _report_missing(listed, names, metadata, account)
        account.leave_out(NOT_LISTED, (name for name in chosen if name not in metadata.entries))
        chosen = [name for name in chosen if name in metadata.entries]
    return Choice(kind, chosen)


def _report_missing(listed: list[str], names: list[str], metadata: Metadata, account: Account) -> None:
    present = set(names)
    for name in (name for name in listed if name not in present):
        hint = "" if account.skip else _hint(name, [other for other in names if other not in metadata.entries])
        account.fail(MISSING, name, f"{metadata.entries[name].place}: {name} is listed but missing.{hint}")


def _hint(name: str, unlisted: list[str]) -> str:
    """People leave out the subfolder or the extension."""
    stem = posixpath.basename(name).lower()
    alike = [other for other in unlisted if f"/{stem}." in f"/{other.lower()}."]
    return f" Did you mean {alike[0]!r}?" if alike else suggest(name, unlisted[:SUGGEST_AMONG])


def _nothing_found(root: str, patterns: Sequence[str], others: list[str], has_matches: bool) -> str:
    example = f" It holds files such as {others[0]}." if others else ""
    if patterns and not has_matches:
        return f"No file in {root} matches {' or '.join(map(repr, patterns))}.{example} Check the pattern."
    fix = 'For an extension that is not known, pass pattern= with column="image", "audio" or "video".'
    return f"{root} holds no image, audio or video files.{example} {fix if others else 'Check the path.'}"
