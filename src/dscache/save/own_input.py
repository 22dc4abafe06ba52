"""A source that was loaded from the folder that it is saved to. The save removes the files behind it."""

from __future__ import annotations

import os
from typing import Any

from dscache.save.feeds import Feed
from dscache.save.records import ROOT
from dscache.tables import hf

_MOVED = (
    "The source came from this folder, so it now reads the new files. "
    "Open anything else that came from there again, with load_from_disk."
)
_GONE = (
    "The source came from this folder, and its files are gone, so it cannot be pickled or given to workers. "
    "Go on with load_from_disk."
)


def mend_sources(feeds: list[Feed], loaded: Any, *, holds_just_them: bool) -> list[str]:
    """A dataset pickles as the paths of its files. So where the saved rows are its own, it takes their files.

    Returns notes for the verdict.
    """
    notes = []
    for feed in feeds:
        if feed.view and not all(map(os.path.exists, hf.files_of(feed.rows))):
            is_same = holds_just_them and feed.features == feed.view.features and not any(feed.paths())
            if is_same:
                hf.take_rows_from(feed.rows, loaded if feed.split == ROOT else loaded[feed.split])
            notes.append(_MOVED if is_same else _GONE)
    return notes
