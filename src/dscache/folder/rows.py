"""Follows a folder's rows from their choice to the dataset, and drops each one that lacks a file which it needs."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache, cached_property

from dscache.display.report import Failure
from dscache.errors import BadValue
from dscache.folder import choose, left_out, metadata, sidecars, subfolders
from dscache.folder.account import INCOMPLETE, MISSING, NO_SPLIT, UNREADABLE, Account, some
from dscache.folder.choose import Choice
from dscache.folder.kinds import FEATURES, by_kind, contenders, describe, kind_of
from dscache.folder.listed import find_files
from dscache.folder.metadata import Metadata
from dscache.folder.names import Names
from dscache.folder.options import FolderOptions
from dscache.folder.scan import files_under, paths_of
from dscache.folder.sidecars import Sidecar
from dscache.store.folders import Listing
from dscache.tables import hf


def choose_rows(options: FolderOptions, account: Account) -> Rows:
    """Choose a folder's rows, find all their files, and record in `account` why each other file is left out."""
    files = files_under(options.root, options.prefixes, account)
    claimed: set[str] = set()  # What is the sidecar of any file is no row.
    names = Names(options.root, files, options.column, lambda name: name not in claimed and options.matches(name))
    for sidecar in options.sidecars:
        claimed.update(names.as_on_disk(sidecar.beside(name, options.root)) for name in files if kind_of(name))
    if described := metadata.read(options.root, files, options.metadata, options.file_column, account):
        own_files = {source.own_file for source in described.sources}
        files = [name for name in files if name not in own_files]
    candidates = [name for name in files if name not in claimed] if claimed else files
    if described:
        listed = find_files(described, names, options.column, account)
        choice = choose.choose_listed(options, candidates, described, listed, names)
    else:
        choice = choose.choose_files(options, candidates)

    rows = Rows(options, choice, described, names, account, choice.rows)
    if described:
        rows.require(rows.files(), names.is_found)
    rows.find_splits()
    rows.find_sidecars()
    used = {*rows.files(choice.rows)}
    left_out.record(options, choice.kind, [name for name in files if name not in used], claimed, account)
    loaded = [choice.paths[row] for row in rows.kept]
    left_out.advise(options, loaded, set(choice.paths) if described else None, account)
    return rows


@dataclass
class Rows:
    """The chosen rows, by their numbers in `choice`. `kept` are those that nothing has ruled out so far."""

    options: FolderOptions
    choice: Choice
    metadata: Metadata | None
    names: Names
    account: Account
    kept: list[int]
    splits: dict[str, str] = field(default_factory=dict)  # The name of each split, by its folder.
    split_of: dict[int, str] = field(default_factory=dict)  # By row.
    beside: dict[Sidecar, dict[int, str]] = field(default_factory=dict)  # The files of each sidecar, by row.
    beside_kinds: dict[Sidecar, str | None] = field(default_factory=dict)  # None for text.
    texts: dict[str, str] = field(default_factory=dict)  # What those that are text hold.
    _failed: list[int] = field(default_factory=list)

    def files_of(self, row: int) -> list[str]:
        listed = self.choice.listed
        main = listed.main and listed.main[row]
        return [main, *listed.further.get(row, ())] if main else listed.further.get(row, [])

    def files(self, rows: list[int] | None = None) -> list[str]:
        """The sorted files of some rows, by default of those that are kept."""
        rows = self.kept if rows is None else rows
        if not self.metadata and not self.beside:
            return [self.choice.paths[row] for row in rows]
        return sorted({name for row in rows for name in self.files_of(row)})

    def feature_of(self, name: str) -> hf.Feature | None:
        """What a file is decoded as. None for text."""
        return None if name in self.texts else FEATURES[self.choice.listed.kinds.get(name, self.choice.kind)]()

    def listed_in(self, name: str) -> str | None:
        """What asks for a file: a line of the metadata, or a sidecar. None for one that was only found."""
        for sidecar, rows in self._sidecar_rows.items() if self.beside else ():
            if name in rows:
                return f"The sidecar {sidecar.column!r} of {self.choice.paths[rows[name]]}"
        return self.metadata.where(self._listing_rows[name]) if self.metadata else None

    @cached_property
    def _sidecar_rows(self) -> dict[Sidecar, dict[str, int]]:
        return {sidecar: {name: row for row, name in files.items()} for sidecar, files in self.beside.items()}

    @cached_property
    def _listing_rows(self) -> dict[str, int]:
        return {name: row for row in sorted(self.choice.rows, reverse=True) for name in self.files_of(row)}

    def require(self, files: Collection[str], exists: Callable[[str], bool]) -> None:
        """Raise if one of the files is missing. Under `on_error="skip"`, drop the rows that need it."""
        missing = [name for name in files if not exists(name)]
        for name in missing:
            hint = "" if self.account.skip else self.names.hint(name, {*self.files()})
            self.account.fail(MISSING, name, f"{self.listed_in(name)}: {name} is listed but missing.{hint}")
        self._drop(set(missing))

    def find_splits(self) -> None:
        """Take splits from the folders, unless the metadata gives them, and drop the rows that lie in none."""
        if not self.kept or (self.metadata and self.metadata.sources[0].split is not None):
            return
        places = [self._place(row) for row in self.kept]
        self.splits = subfolders.find_splits(places, self.options.splits, self.options.root, self.account)
        if not self.splits:
            return
        folder_of = cache(lambda folder: subfolders.enclosing(folder, self.splits))
        for row, place in zip(self.kept, places):
            if found := place if place in self.splits else folder_of(place.rpartition("/")[0]):
                self.split_of[row] = self.splits[found]
        if dropped := [row for row in self.kept if row not in self.split_of]:
            self.kept = list(self.split_of)
            self.account.leave_out(NO_SPLIT, set(self.files(dropped)).difference(self.files()))
            if self.metadata and (bare := [self.metadata.where(row) for row in dropped if not self.files_of(row)]):
                self.account.remarks.append(f"Rows with no file belong to no split, and are left out: {some(bare)}")

    def _place(self, row: int) -> str:
        """The path that decides a row's split. A row of `train/metadata.csv` is in `train` wherever its file lies."""
        path = self.choice.paths[row]
        folder = self.metadata.source_of[row].folders[0] if self.metadata else ""
        return path if not folder or path.startswith(f"{folder}/") else f"{folder}/"

    def find_sidecars(self) -> None:
        """Add each row's sidecars to its files, and read those that are text."""
        listed, root = self.choice.listed, self.options.root
        owners = {row: self.choice.paths[row] for row in self.kept if self.options.sidecars and self.files_of(row)}
        for sidecar in self.options.sidecars:
            files = {row: self.names.as_on_disk(sidecar.find(name, root)) for row, name in owners.items()}
            kinds = contenders(by_kind(files.values(), self.options.column), None)
            if len(kinds) > 1:
                raise BadValue(f"The sidecar {sidecar.column!r} finds {describe(kinds)}. Give it one extension.")
            self.beside[sidecar], self.beside_kinds[sidecar] = files, (kind := next(iter(kinds), None))
            for row, name in files.items():
                listed.further.setdefault(row, []).append(name)
            listed.kinds.update(dict.fromkeys(files.values(), kind) if kind else {})
        self.require(sorted({name for files in self.beside.values() for name in files.values()}), self.names.exists)
        texts = [files for sidecar, files in self.beside.items() if not self.beside_kinds[sidecar]]
        self._read_texts(sorted({files[row] for files in texts for row in self.kept if row in files}))

    def _read_texts(self, names: list[str]) -> None:
        for name, path in zip(names, paths_of(self.options.root, names)):
            try:  # What is no regular file, or may not be read, is reported when it is digested.
                self.texts[name] = sidecars.read_text(path, name) if os.path.isfile(path) else ""
            except BadValue as error:
                self.account.fail(UNREADABLE, name, str(error), BadValue)
            except OSError as error:
                self.account.fail(
                    UNREADABLE, name, f"{self.listed_in(name)}: {name} cannot be read ({error.strerror})."
                )
        self._drop(set(names).difference(self.texts))

    def keep_readable(self, listing: Listing) -> Listing:
        """Drop the rows with a file that the listing lacks. Returns the listing of the files of the others."""
        if len(listing.names) < len(wanted := self.files()):
            self._drop(set(wanted).difference(listing.names))
        if not self._failed:
            return listing
        names, digests = self.files(), dict(zip(listing.names, listing.digests))
        sound = set(self.files(self._failed)).difference(names, self.account.failures, set(wanted) - digests.keys())
        self.account.leave_out(INCOMPLETE, sound)
        return (
            listing if names == listing.names else Listing(names, [digests[n] for n in names], None, listing.is_checked)
        )

    def _drop(self, files: set[str]) -> None:
        if files:
            self._failed += [row for row in self.kept if not files.isdisjoint(self.files_of(row))]
            self.kept = [row for row in self.kept if files.isdisjoint(self.files_of(row))]

    def failures(self) -> tuple[Failure, ...]:
        """The failed files for the report. Each is numbered by the row that it would have had if no file had failed."""
        problems, root = dict(self.account.failures), self.options.root
        rows = sorted([*self.kept, *self._failed], key=lambda row: (self.choice.paths[row], row)) if problems else []
        return tuple(
            Failure(number, problems.pop(name), path=paths_of(root, [name])[0])
            for number, row in enumerate(rows)
            for name in self.files_of(row)
            if name in problems
        )
