"""Finds the files that each row of the metadata names, and turns its further columns of paths into media columns.

As in the loaders of `datasets`, those are the keys `file_names`, `*_file_name` and `*_file_names`, at any depth.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np
import pyarrow as pa
from datasets import Features, LargeList, List

from dscache.errors import BadValue
from dscache.folder.account import Account
from dscache.folder.columns import Columns, media_column
from dscache.folder.kinds import FEATURES, by_kind, contenders, describe, extension, kind_of
from dscache.folder.metadata import Metadata, MetadataSource
from dscache.folder.names import Names
from dscache.folder.scan import paths_of
from dscache.folder.sheets import FILE_KEY, FILE_NAME, has_file_key
from dscache.tables import arrays, hf, media
from dscache.tables.encode import Encoded


@dataclass
class Listed:
    """The rows of the metadata, with their files as paths inside the loaded folder."""

    main: list[str | None] | None = None  # From the column `file_name`, if there is one.
    further: dict[int, list[str]] = field(default_factory=dict)  # The other files, by row.
    kinds: dict[str, str] = field(default_factory=dict)  # The kind of media in each of those.
    columns: Columns = field(default_factory=dict)  # Without `file_name`.


def find_files(metadata: Metadata, names: Names, column: str | None, account: Account) -> Listed:
    finder, table = _Finder(metadata, names, column, account), metadata.table
    features, rows = Features.from_arrow_schema(table.schema), np.arange(table.num_rows)
    columns = {name: Encoded(table[name].combine_chunks(), features[name]) for name in table.column_names}
    if main := columns.pop(FILE_NAME, None):
        finder.listed.main = finder.paths(_texts(main.array), rows, is_main=True)
    finder.listed.columns = finder.with_media(columns, rows, is_top=True)
    return finder.listed


@dataclass
class _Finder:
    """Goes through the columns and fills `listed`. With each array come `rows`, the row that each value lies in."""

    metadata: Metadata
    names: Names
    column: str | None
    account: Account
    listed: Listed = field(default_factory=Listed)

    def paths(self, typed: list[str | None], rows: np.ndarray, *, is_main: bool = False) -> list[str | None]:
        """The file that each value means."""
        found: list[str | None] = []
        for source, places in self._by_source(rows):
            present = list(filter(None, typed[places]))
            folder = self.names.start_of(present, source.folders)
            if folder is None and is_main and present:
                folder = self.names.start_of(present, self.names.media_folders(source.folders[0]))
            for place, value in enumerate(typed[places], places.start):
                try:
                    found.append(value and self.names.find(value, source.folders[0] if folder is None else folder))
                except BadValue as error:
                    raise BadValue(f"{self.metadata.where(int(rows[place]))}: {error}") from None
        return found

    def with_media(self, fields: Columns, rows: np.ndarray, *, is_top: bool) -> Columns:
        """Some columns, or the fields of a struct, with media for their paths. Only a column of paths stays too."""
        result: Columns = {}
        taken = {*fields, self._main_column()} if is_top else set(fields)
        for key, (array, feature) in fields.items():
            made = self._media(key, array, rows, taken)
            taken.update(made)
            result.update(made)
            if is_top or not made:
                result[key] = self._inner(array, feature, rows)
        return result

    def _main_column(self) -> str | None:
        first = next(filter(None, self.listed.main or ()), None)
        return first and (self.column or kind_of(first))

    def _inner(self, array: pa.Array, feature: hf.Feature, rows: np.ndarray) -> Encoded:
        if not has_file_key(array.type) or not isinstance(feature, dict | List | LargeList):
            return Encoded(array, feature)
        nulls = arrays.null_mask(array)
        if isinstance(feature, dict):
            fields = {one.name: Encoded(child, feature[one.name]) for one, child in zip(array.type, array.flatten())}
            fields = self.with_media(fields, rows, is_top=False)
            struct = arrays.struct({key: one.array for key, one in fields.items()}, nulls)
            inner = Encoded(struct, {key: one.feature for key, one in fields.items()})
        else:
            items, offsets = arrays.unnest(array)
            item = self._inner(items, feature.feature, np.repeat(rows, np.diff(offsets)))
            inner = Encoded(arrays.nest(item.array, offsets, nulls), List(item.feature))
        return inner if media.holds(inner.feature) else Encoded(array, feature)

    def _media(self, key: str, array: pa.Array, rows: np.ndarray, taken: Collection[str | None]) -> Columns:
        """The media column that a key's paths give, by its name. Empty if they are not paths of media files."""
        match = FILE_KEY.fullmatch(key)
        if not match or arrays.is_list(array.type) != bool(match["many"]):
            return {}
        items, offsets = arrays.unnest(array) if match["many"] else (array, np.arange(len(array) + 1))
        typed, rows = _texts(items) if arrays.is_text(items.type) else [], np.repeat(rows, np.diff(offsets))
        if not any(typed):
            return {}
        paths = self.paths(typed, rows) if self._names_a_file(typed, rows) else []
        kinds = contenders(by_kind(filter(None, paths), self.column), None) or self._unknown_kind(paths)
        if len(kinds) > 1:
            raise BadValue(f"{key!r} lists {describe(kinds)}, and a column holds one kind. Give each its own column.")
        if not kinds:
            return self._stays_text(key, f"{next(filter(None, typed))!r} is not a media file in the folder")
        (kind,) = kinds
        name = (
            match["name"]
            or (self.column if self.column and self.column not in FEATURES else kind) + match["many"].lower()
        )
        if name in taken:
            return self._stays_text(key, f"the name {name!r} is taken")
        for row, path in zip(rows.tolist(), paths):
            if path:
                self.listed.further.setdefault(row, []).append(path)
                self.listed.kinds[path] = kind
        made = media_column(self.names.root, pa.array(paths, pa.string()), kind)
        if match["many"]:
            made = Encoded(arrays.nest(made.array, offsets, arrays.null_mask(array)), List(made.feature))
        return {name: made}

    def _unknown_kind(self, paths: list[str | None]) -> dict[str, list[str]]:
        """Files with no known extension, under their kind: images if Pillow says so, or with none the main files'."""
        if not (found := [path for path in paths if path and self.names.is_found(path)]):
            return {}
        with suppress(ImportError, OSError):
            if os.path.isfile(first := paths_of(self.names.root, found)[0]):
                import_module("PIL.Image").open(first).close()
                return {"image": found}
        kind = self._main_column()
        return {kind: found} if kind in ("audio", "video") and not any(map(extension, found)) else {}

    def _names_a_file(self, typed: list[str | None], rows: np.ndarray) -> bool:
        """Whether some values point to files. Those of a column such as `original_file_name` only record the past."""
        starts = ((source.folders, list(filter(None, typed[places]))) for source, places in self._by_source(rows))
        return any(self.names.start_of(present, folders) is not None for folders, present in starts) or any(
            kind_of(path) and (path.startswith("..") or (os.path.isabs(path) and os.path.exists(path)))
            for path in filter(None, typed)
        )

    def _stays_text(self, key: str, why: str) -> Columns:
        self.account.remarks.append(f"The column {key!r} stays text, because {why}.")
        return {}

    def _by_source(self, rows: np.ndarray) -> Iterator[tuple[MetadataSource, slice]]:
        edges = rows.searchsorted(self.metadata.starts).tolist()
        return zip(self.metadata.sources, map(slice, edges, edges[1:]))


def _texts(array: pa.Array) -> list[str | None]:
    return [text if text and text.strip() else None for text in array.to_pylist()]
