"""Chooses the rows of a folder, by its files' kind of media, the user's patterns and the metadata."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from dscache.errors import BadValue
from dscache.folder.kinds import FEATURES, by_kind, contenders, describe, extension, kind_of
from dscache.folder.listed import Listed
from dscache.folder.metadata import Metadata
from dscache.folder.names import Names
from dscache.folder.options import FolderOptions


@dataclass(frozen=True)
class Choice:
    """The chosen rows, and whether their main files are images, audio or video."""

    kind: str
    listed: Listed
    paths: Sequence[str]  # Where each row lies: its first file, or for a row with none its folder and a `/`.
    rows: list[int]  # The numbers of the chosen rows, in the order of their paths.


def choose_files(options: FolderOptions, files: list[str]) -> Choice:
    """Choose among the files of a folder that has no metadata."""
    groups = by_kind(filter(options.matches, files), options.column)
    kind = _only_kind(groups, options) or _vouched_kind(options, files, bool(options.patterns and groups))
    chosen = groups.get(kind) or groups[None]
    return Choice(kind, Listed(list(chosen)), chosen, list(range(len(chosen))))


def choose_listed(options: FolderOptions, files: list[str], metadata: Metadata, listed: Listed, names: Names) -> Choice:
    """Choose among the rows of the metadata. A row whose file is missing is chosen too, so that it gets reported."""
    main = listed.main or [None] * metadata.table.num_rows
    firsts = [name or listed.further.get(row, [""])[0] for row, name in enumerate(main)]
    names_files = listed.main is not None or bool(listed.further)  # Then a row with none is kept, as in `datasets`.
    rows = [row for row, first in enumerate(firsts) if first or (names_files and not metadata.is_blank[row])]
    if not rows and listed.main is not None:
        raise BadValue(f"{metadata.sources[0].sheet.origin} lists no files. Add rows to it, or pass metadata=False.")
    if options.patterns:
        endings = {"", *(posixpath.splitext(name)[1] for name in files if options.matches(name))}
        rows = [row for row in rows if _may_match(firsts[row], endings, options, names)]
    wanted = [firsts[row] for row in rows if main[row]]
    kind = _only_kind(by_kind(wanted, options.column), options) or next(iter(listed.kinds.values()), None)
    if kind is None and not (options.column in FEATURES and wanted):
        kind = _only_kind(by_kind(filter(options.matches, files), options.column), options)
    kind = kind or _vouched_kind(options, files, bool(wanted))
    rows = [
        row for row in rows if not main[row] or _is_of(kind, firsts[row], options) or not names.is_found(firsts[row])
    ]
    paths = [first or f"{metadata.source_of[row].folders[0]}/" for row, first in enumerate(firsts)]
    return Choice(kind, listed, paths, sorted(rows, key=paths.__getitem__))


def _may_match(name: str, endings: Iterable[str], options: FolderOptions, names: Names) -> bool:
    """Whether a listed file fits the patterns. One that is missing may have been listed without its extension."""
    if not name or kind_of(name) or names.is_found(name):
        return bool(name and options.matches(name))
    return any(options.matches(name + ending) for ending in endings)


def _is_of(kind: str, name: str, options: FolderOptions) -> bool:
    """Whether a listed file is of a kind. One with no extension is, and `column=` vouches for an unknown extension."""
    found = kind_of(name, options.column)
    return found == kind or (found is None and (options.column == kind or not extension(name)))


def _only_kind(groups: dict[str | None, list[str]], options: FolderOptions) -> str | None:
    """The kind of media to load, or None if there is none. Raises if there are several."""
    found = contenders(groups, options.column)
    if len(found) > 1:
        most = max(found, key=lambda kind: len(found[kind]))
        raise BadValue(
            f"{options.root} holds {describe(found)}, and a column holds one kind. Choose it, as with "
            f'column="{most}" or pattern={_pattern_for(found[most])}. To load files side by side, pass sidecars=.'
        )
    return next(iter(found), None)


def _vouched_kind(options: FolderOptions, files: list[str], has_choice: bool) -> str:
    """The kind that `column=` gives to files with an unknown extension. Raises if it gives none."""
    if has_choice and options.column in FEATURES:
        return options.column
    others = list(filter(options.matches, files))
    example = f" It holds files such as {(others or files)[0]}." if files else ""
    if options.patterns and not others:
        patterns = " or ".join(map(repr, options.patterns))
        raise BadValue(f"No file in {options.root} matches {patterns}.{example} Check the pattern.")
    fix = 'For an extension that is not known, pass pattern= with column="image", "audio" or "video".'
    if options.sidecars:
        fix = "Check the path, and that no sidecar is the file itself."
    elif not files:
        fix = "Check the path."
    elif any(extension(name) in ("zip", "tar", "gz", "tgz") for name in others):
        fix = "Unpack its archives first."
    raise BadValue(f"{options.root} holds no image, audio or video files.{example} {fix}")


def _pattern_for(names: Collection[str]) -> str:
    patterns = sorted({f"*.{extension(name)}" for name in names})
    return repr(patterns[0] if len(patterns) == 1 else patterns)
