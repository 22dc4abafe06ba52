"""What decoding media for a call lets it see: the content of some files and, only if it asks, their names."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from dscache.execute import file_names
from dscache.muting import unobserved
from dscache.observe.reads import Read
from dscache.plan.signatures import hides_names
from dscache.step.sources.block import Block
from dscache.step.sources.parcel import read_media
from dscache.tables import media

TRANSFORM = "custom"  # The format of `with_transform`, under which the user's code runs while values are made.


class Decoding:
    """For the calls of one block."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.columns = {name for name in block.view.features if hides_names(block.view, name)}
        self.is_quiet = block.view.format["_format_type"] != TRANSFORM
        self.files: dict[int, dict[str, Read]] = {}  # For each call, as they were before they were decoded.
        self._accesses_before: dict[int, int] = {}
        self._is_watched: dict[str, bool] = {}
        self._files_by_row: dict[str, dict[int, list[str]]] = {}

    def of(self, names: Iterable[str], call: int) -> AbstractContextManager[None]:
        """Around the making of a call's values. The decoder's own reads of the files are not the function's."""
        decoded = self.columns.intersection(names)
        for name in decoded:
            if name not in self._is_watched:
                self._is_watched[name] = file_names._start_counting(self._block.view.features[name])
            self._accesses_before.setdefault(call, file_names.name_accesses())
            files, rows = self.files.setdefault(call, {}), self._block.bounds[call : call + 2]
            unread = (path for path in self.files_of(name, rows) if path not in files)
            files.update({path: read_media(self._block.view, path) for path in unread})
        return unobserved() if decoded and self.is_quiet else nullcontext()

    def files_of(self, name: str, rows: np.ndarray) -> list[str]:
        """The local files that a column names from one place in the block up to another, as absolute paths."""
        if name not in self._files_by_row:
            self._files_by_row[name] = _files_by_row(self._block.by_row, name)
        return [path for row in range(*rows.tolist()) for path in self._files_by_row[name].get(row, ())]

    def saw_only_content(self, call: int, accesses: int) -> bool:
        """`looks` is the count of `file_names`, taken after the call's outputs were stored."""
        return self._accesses_before.get(call) == accesses and all(self._is_watched.values())


def paths_of(block: Block, name: str, call: int) -> list[str]:
    """The local paths in a call's part of a column, as they are written there."""
    column = block.arrow(name, call)
    found = (media.paths(chunk, block.view.features[name]) for chunk in getattr(column, "chunks", [column]))
    return [path for paths in found for _, path in paths if media.is_local(path)]


def _files_by_row(rows: Block, name: str) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for cut, column in rows.pieces(name, np.arange(len(rows))):
        for row, path in media.paths(column, rows.view.features[name]):
            if media.is_local(path):
                found.setdefault((cut.start or 0) + row, []).append(media.resolved(path))
    return found
