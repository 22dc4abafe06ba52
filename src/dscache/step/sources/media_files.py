"""Tells whether the files that an input's media columns name have changed.

Calls that count media by content keep no list of their files. So a stored result keeps one stamp for each such column,
and a full hit costs a `stat` for each file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
import xxhash

from dscache.fs import contents
from dscache.fs.contents import digest_files
from dscache.fs.files import digest_json
from dscache.observe.reads import Read, Vouched, holds, read_file
from dscache.tables import equal, media
from dscache.tables.view import DatasetView

MEDIA = "media"  # The kind of a read whose name is a column, and whose digest is the stamp of that column's files.
NO_FILES = digest_json([])


class MediaFiles:
    """The stamps of the files in an input's media columns, taken once in a run and before any file is read."""

    def __init__(self, views: list[DatasetView]) -> None:
        self._views = views
        self._columns = {name for view in views for name, kind in view.features.items() if equal.is_decoded_media(kind)}
        self._stamps: dict[str, str | None] = {}

    def stamp_all(self) -> None:
        for name in self._columns:
            self._stamp(name)

    def holds(self, read: Read) -> bool:
        """Whether a read of a stored result, of media or of any other kind, would give the same now."""
        return self._stamp(read.name) == read.digest if read.kind == MEDIA else holds(read)

    def reads(self, columns: Iterable[str]) -> list[Read] | None:
        """The reads to store with a result that decoded these columns. None if a file may have changed since."""
        found = []
        for name in sorted(self._columns.intersection(columns)):
            stamp = self._stamps.get(name)
            if stamp is None or stamp != self._stamp_now(name):
                return None
            if stamp != NO_FILES:
                found.append(Read(MEDIA, name, stamp))
        return found

    def _stamp(self, name: str) -> str | None:
        if name not in self._stamps:
            self._stamps[name] = self._stamp_now(name)
        return self._stamps[name]

    def _stamp_now(self, name: str) -> str | None:
        views = (view for view in self._views if name in view.features)
        stamps = [contents.joint_stamp(paths) for view in views for paths in _files(view, name) if paths]
        return None if None in stamps else digest_json(stamps)


def _files(view: DatasetView, name: str) -> Iterator[list[str]]:
    """Yield lists of a column's local files, in the table's own order so that no embedded bytes are copied."""
    column = view.column(name)
    is_used = np.full(column.starts[-1], view.indices is None)
    if view.indices is not None:
        is_used[view.indices] = True
    for chunk, start in zip(column.chunks, column.starts):
        for _, storage, rows in media.find(chunk, view.features[name], np.arange(start, start + len(chunk))):
            places, paths = media.backing(storage)
            yield media.local_files(paths if view.indices is None else list(compress(paths, is_used[rows[places]])))


class SentFile(NamedTuple):
    """A media file that was sent to a worker with its task."""

    read: Vouched
    content: bytes | None  # None if the sender could not read it either.


def read_media(view: DatasetView, path: str) -> Read:
    """Record the state of a media file that is about to be decoded. For a sent file, the sender's record counts."""
    file: SentFile | None = view.sent_files.get(path)
    return file.read if file else read_file(path)


def media_digests(view: DatasetView, paths: list[str]) -> list[str | None]:
    """The digests of media files as they are decoded, with None for one that cannot be read."""
    if not view.sent_files:
        return digest_files(paths)
    contents = (view.sent_files[path].content for path in paths)
    return [None if content is None else xxhash.xxh3_128_hexdigest(content) for content in contents]
