"""Finds the last load that a load of a folder is compared with. Loads with other arguments are other steps."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from dscache.display.report import plural
from dscache.folder.metadata import locate
from dscache.folder.options import FolderOptions
from dscache.folder.scan import paths_of
from dscache.fs.files import digest_json
from dscache.store import folders
from dscache.store.cache import Cache
from dscache.store.folders import Listing

_IN_MEMORY = "a table"


class LoadHistory:
    """The listings of one step. `before` is the last one, and `names` are the files that it now loads."""

    def __init__(self, cache: Cache, options: FolderOptions, names: list[str]) -> None:
        self._cache, self.names = cache, names
        given = options.metadata if isinstance(options.metadata, Mapping) else {"": options.metadata}
        tables = {split: _identity(options.root, table) for split, table in given.items()}
        others = [tables, options.file_column, options.splits, sorted(one.pattern for one in options.sidecars)]
        subject: list[object] = [options.root, options.patterns, options.column]
        subject += [] if others == [{"": None}, None, None, []] else others
        # A table has no name, so it is known by its files. A new one is compared with the last that was loaded.
        self._subjects = [[*subject, digest_json(names)], subject] if _IN_MEMORY in tables.values() else [subject]
        self._own = self.before = folders.read_listing(cache, self._subjects[0])
        if not self._own and subject is not self._subjects[0] and (last := folders.read_listing(cache, subject)):
            self.before = _without_others(last, set(names), options.root)

    def store(self, listing: Listing) -> None:
        if listing is self._own:
            return
        is_same = self._own and self._own.digests == listing.digests  # Only the stamp is new, so it is no new load.
        for subject in self._subjects[:1] if is_same else self._subjects:
            folders.write_listing(self._cache, subject, listing)


def step_name(options: FolderOptions) -> str:
    """The name in the verdict and the panel: the folder's, and after it the metadata's if that was given."""
    name, given = os.path.basename(options.root), options.metadata
    if isinstance(given, str | os.PathLike):
        path = locate(options.root, given)
        return (
            f"{name} ({path.relative_to(options.root).as_posix() if path.is_relative_to(options.root) else path.name})"
        )
    if isinstance(given, Mapping):
        return f"{name} ({', '.join(given)})"
    return f"{name} ({plural(len(given), 'row')})" if hasattr(given, "shape") else name


def _identity(root: str, table: Any) -> str | bool | None:
    if isinstance(table, str | os.PathLike):
        return str(locate(root, table))
    return table if table is None or table is False else _IN_MEMORY


def _without_others(listing: Listing, names: set[str], root: str) -> Listing:
    """The listing of another table, without the files that only that table names and that are still there."""
    files = zip(listing.names, listing.digests, paths_of(root, listing.names))
    kept = {name: digest for name, digest, path in files if name in names or not os.path.exists(path)}
    return Listing(list(kept), list(kept.values()), None, listing.is_checked)
