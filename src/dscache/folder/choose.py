"""Chooses which of a folder's files become rows, by their kind of media, the user's patterns and the metadata."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from datasets import Audio, Image, Video
from fsspec.utils import glob_translate

from dscache.display.report import plural
from dscache.errors import BadValue, suggest
from dscache.folder.account import ANOTHER_KIND, MISSING, NOT_LISTED, NOT_MATCHED, Account
from dscache.folder.metadata import Metadata

SUGGEST_AMONG = 5_000  # The most names that are searched for a similar one. More would delay the error.
FEATURES = {"image": Image, "audio": Audio, "video": Video}
_EXTENSIONS = {
    "image": "apng avif bmp dds dib fits gif heic heif icns ico j2k jfif jp2 jpe jpeg jpg jpx pbm pcx pgm png pnm ppm "
    "psd qoi sgi tga tif tiff webp xbm xpm",
    "audio": "aac ac3 aif aifc aiff amr ape au caf eac3 flac m4a m4b mka mp2 mp3 nist oga ogg opus rf64 sph voc w64 "
    "wav wave weba wma wv",
    "video": "3g2 3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv webm wmv",
}
_KINDS = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}


@dataclass(frozen=True)
class Choice:
    """The chosen files, and whether they are images, audio or video."""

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
    """Choose among the `names` of a folder's files, and record in `account` why each other one is left out."""
    listed = list(metadata.entries) if metadata else []
    if metadata:
        names = [name for name in names if name not in metadata.own_files]
    unmatched: list[str] = []
    if patterns:
        matches = _matcher(patterns).match
        unmatched = [name for name in names if not matches(name)]
        names, listed = list(filter(matches, names)), list(filter(matches, listed))
    groups = _by_kind(names, column)
    kind = _only_kind(_by_kind(listed, column), column, root) or _only_kind(groups, column, root)
    if patterns and names and kind is None and column in FEATURES:  # The user vouches for the extension.
        kind = column
        groups[kind] = groups.pop(None)
    if kind is None:
        raise BadValue(_nothing_found(root, patterns, names or unmatched, bool(names)))
    chosen = groups.pop(kind, [])
    others = _by_kind(unmatched, column)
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
        account.fail(MISSING, name, f"{metadata.entries[name].where}: {name} is listed but missing.{hint}")


def _hint(name: str, unlisted: list[str]) -> str:
    """A "Did you mean" for a listed file that is missing. Most often its subfolder or its extension was left out."""
    stem = posixpath.basename(name).lower()
    alike = [other for other in unlisted if f"/{stem}." in f"/{other.lower()}."]
    return f" Did you mean {alike[0]!r}?" if alike else suggest(name, unlisted[:SUGGEST_AMONG])


def _nothing_found(root: str, patterns: Sequence[str], others: list[str], has_matches: bool) -> str:
    example = f" It holds files such as {others[0]}." if others else ""
    if patterns and not has_matches:
        return f"No file in {root} matches {' or '.join(map(repr, patterns))}.{example} Check the pattern."
    fix = 'For an extension that is not known, pass pattern= with column="image", "audio" or "video".'
    return f"{root} holds no image, audio or video files.{example} {fix if others else 'Check the path.'}"


def _matcher(patterns: Sequence[str]) -> re.Pattern[str]:
    """One regular expression for some globs. As in `.gitignore`, a glob without a `/` matches at any depth."""
    return re.compile("|".join(map(_expression, patterns)))


def _expression(pattern: str) -> str:
    glob = pattern.replace("\\", "/")
    glob = glob.removeprefix("./") if "/" in glob else f"**/{glob}"
    glob = re.sub(r"(?<=\.)\w+$", lambda ending: "".join(f"[{c.lower()}{c.upper()}]" for c in ending[0]), glob)
    try:
        return str(glob_translate(glob))
    except ValueError as error:
        raise BadValue(f'The pattern {pattern!r} is not a glob ({error}). Write it like "cats/**/*.jpg".') from None


def _by_kind(names: Sequence[str], column: str | None) -> dict[str | None, list[str]]:
    """Group files by their kind of media, with other files under None. With `column="audio"`, videos count as audio."""
    kinds: dict[str, str] = _KINDS
    if column == "audio":
        kinds = {extension: "audio" if kind == "video" else kind for extension, kind in _KINDS.items()}
    groups: dict[str | None, list[str]] = {kind: [] for kind in (*FEATURES, None)}
    for name in names:
        _, dot, extension = name.rpartition(".")
        groups[kinds.get(extension.lower()) if dot else None].append(name)
    return {kind: members for kind, members in groups.items() if members}


def _only_kind(groups: dict[str | None, list[str]], column: str | None, root: str) -> str | None:
    """The kind of media to load: the one that `column` is named after, or else the only one there.

    Raises if several are.
    """
    found = {kind: names for kind, names in groups.items() if kind}
    if column in found:
        return column
    if len(found) > 1:
        held = " and ".join(f"{plural(len(names), f'{kind} file')} ({names[0]})" for kind, names in found.items())
        example = _pattern_for(max(found.values(), key=len))
        raise BadValue(f"{root} holds {held}, and a column holds one kind. Choose it, as with pattern={example}.")
    return next(iter(found), None)


def _pattern_for(names: Collection[str]) -> str:
    patterns = sorted({f"*.{name.rpartition('.')[2].lower()}" for name in names})
    return repr(patterns[0] if len(patterns) == 1 else patterns)
