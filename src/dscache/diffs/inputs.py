"""Remembers the inputs of this process's steps for later diffs, without keeping a dataset alive."""

from __future__ import annotations

import pickle
import weakref
from collections import OrderedDict
from contextlib import suppress

from datasets import Dataset

from dscache.step.sources.dataset import DatasetSource
from dscache.tables import hf
from dscache.tables.view import DatasetView

MOST_REFERENCES = 256
MOST_COPIES = 4
COPY_BYTES = 8 << 20  # Of what a copy holds in memory. The files behind it are only named.

# Both by the identity of the input.
_references: OrderedDict[str, list[tuple[str | None, weakref.ref[Dataset]]]] = OrderedDict()
_copies: OrderedDict[str, bytes] = OrderedDict()


def note(source: DatasetSource) -> None:
    """Keep a weak reference to a step's input."""
    _references[source.identity] = [(view.split, weakref.ref(view.dataset)) for view in source.views]
    _references.move_to_end(source.identity)
    while len(_references) > MOST_REFERENCES:
        _references.popitem(last=False)


def keep_copy(source: DatasetSource) -> None:
    """Keep a pickle of a small input for the next diff, since after `ds = ds.map(...)` nothing else holds it."""
    if sum(hf.bytes_in_memory(view.dataset) for view in source.views) > COPY_BYTES:
        return
    _copies[source.identity] = pickle.dumps([(view.split, hf.unformatted(view.dataset)) for view in source.views])
    _copies.move_to_end(source.identity)
    while len(_copies) > MOST_COPIES:
        _copies.popitem(last=False)


def at_hand(identity: str) -> DatasetSource | None:
    """The input with this identity, if it is still available and unchanged."""
    splits = [(split, reference()) for split, reference in _references.get(identity, ())]
    if any(dataset is None for _, dataset in splits) and identity in _copies:
        with suppress(OSError, ValueError, LookupError):  # Its files are gone, or are others now.
            splits = pickle.loads(_copies[identity])
    if not splits or any(dataset is None for _, dataset in splits):
        return None
    source = DatasetSource([DatasetView(dataset, split) for split, dataset in splits])
    return source if source.identity == identity else None
