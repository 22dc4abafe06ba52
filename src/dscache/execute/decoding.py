"""Tracks what a call sees of the media that are decoded for it: the content of their files and, only if it asks, their
names.

While calls run, the few attributes that hold such a name, like `image.filename`, count their accesses. A call that made
none is keyed by the content alone.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np
from datasets import Audio, Image, Video

from dscache.execute.read_ahead import ReadAhead
from dscache.muting import is_muted, unobserved
from dscache.observe.reads import Read
from dscache.plan.signatures import hides_names
from dscache.step.sources.block import Block
from dscache.step.sources.media_files import read_media
from dscache.tables import hf, media

TRANSFORM = "custom"  # The format of `with_transform`, under which the user's code runs while values are made.
# For each feature: the module of its decoder, and the classes there with the attribute that holds a file's name.
_HOLDERS = {
    Image: ("PIL.ImageFile", {"ImageFile": "filename"}),
    Audio: ("torchcodec.decoders", {"AudioStreamMetadata": "path", "AudioDecoder": hf.DECODER_SOURCE}),
    Video: ("torchcodec.decoders", {"VideoStreamMetadata": "path", "VideoDecoder": hf.DECODER_SOURCE}),
}
_lock = threading.Lock()
_watched: set[tuple[type, str]] = set()
_executions = 0
_name_accesses = 0


class Decoding:
    """Notes which media files are decoded for each call of one block."""

    def __init__(self, block: Block, ahead: ReadAhead) -> None:
        self._block = block
        names = (name for name in block.view.features if hides_names(block.view, name))
        self._readers = {name: ahead.column(block.view, name) for name in names}
        self.columns = set(self._readers)
        self.features = {name: reader.feature for name, reader in self._readers.items()}  # Those to decode with.
        self.is_quiet = block.view.format["_format_type"] != TRANSFORM
        self.files: dict[int, dict[str, Read]] = {}  # For each call, as they were before they were decoded.
        self._accesses_before: dict[int, int] = {}
        self._is_watched: dict[str, bool] = {}
        self._files_by_row: dict[str, dict[int, list[str]]] = {}

    @contextmanager
    def of(self, names: Iterable[str], call: int) -> Iterator[None]:
        """Note the files that a call decodes inside the block, and hide the decoder's own reads."""
        decoded = self.columns.intersection(names)
        with ExitStack() as stack:
            for name in decoded:
                if name not in self._is_watched:
                    self._is_watched[name] = _start_counting(self._block.view.features[name])
                stack.enter_context(self._readers[name].serving(self._block, call))
                self._accesses_before.setdefault(call, name_accesses())
                files, rows = self.files.setdefault(call, {}), self._block.bounds[call : call + 2]
                unread = (path for path in self.files_of(name, rows) if path not in files)
                files.update({path: read_media(self._block.view, path) for path in unread})
            if decoded and self.is_quiet:
                stack.enter_context(unobserved())
            yield

    def files_of(self, name: str, rows: np.ndarray) -> list[str]:
        """The absolute paths of the local files that a column names, from the block's row `rows[0]` up to `rows[1]`."""
        if name not in self._files_by_row:
            self._files_by_row[name] = _files_by_row(self._block.by_row, name)
        return [path for row in range(*rows.tolist()) for path in self._files_by_row[name].get(row, ())]

    def saw_only_content(self, call: int, accesses: int) -> bool:
        """Whether a call surely saw no file name. `accesses` is the count after its outputs were stored."""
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


class _CountedAttribute:
    """A descriptor that counts the accesses to an attribute, whose value stays in each instance's `__dict__`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        global _name_accesses
        if instance is None or self._name not in vars(instance):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        if not is_muted() and not _is_pillow_loading(sys._getframe(1)):
            _name_accesses += 1
        return vars(instance)[self._name]

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: object) -> None:
        del vars(instance)[self._name]


def _is_pillow_loading(frame: FrameType) -> bool:
    """Whether a frame is Pillow using a file's name just to load pixels, and not to pass it on in a pickle."""
    return str(frame.f_globals.get("__name__")).startswith("PIL.") and frame.f_code.co_name != "__getstate__"


def name_accesses() -> int:
    """How often any thread has asked for the name of a decoded file."""
    return _name_accesses


@contextmanager
def counting_name_accesses() -> Iterator[None]:
    """Allow accesses to file names to be counted. The last such block to end restores the decoders' classes."""
    global _executions
    with _lock:
        _executions += 1
    try:
        yield
    finally:
        with _lock:
            _executions -= 1
            while _watched and not _executions:
                delattr(*_watched.pop())


def _start_counting(feature: hf.Feature) -> bool:
    """Start counting accesses to the file names of a feature's decoders, and return whether that is possible."""
    kinds = [kind for kind in _HOLDERS if media.holds(feature, kind.__instancecheck__)]
    try:
        with unobserved():
            holders = [_HOLDERS[kind] for kind in kinds]
            wanted = {
                (getattr(import_module(home), cls), name) for home, names in holders for cls, name in names.items()
            }
    except Exception:  # Decoding will fail too, with the advice of `datasets`.
        return False
    with _lock:
        if not _executions or any(hasattr(cls, name) for cls, name in wanted - _watched):
            return False
        for cls, name in wanted - _watched:
            setattr(cls, name, _CountedAttribute(name))
            _watched.add((cls, name))
    return True
