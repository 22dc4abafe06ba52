"""Decodes the images and audio of this call and the next ones on threads, so that a function does not wait for data.

Reading ahead is only a guess, and changes nothing but the time. The features' own `decode_example` still runs when and
where it would have. It just finds its result ready, unless making that failed, warned or may be out of date.
"""

from __future__ import annotations

import copy
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from datasets import Audio, Image

from dscache.execute import audio_ahead
from dscache.muting import unobserved
from dscache.observe import wrappers
from dscache.observe.reads import Read, holds
from dscache.step import MapStep
from dscache.step.sources.block import Block
from dscache.step.sources.media_files import read_media
from dscache.tables import hf, media
from dscache.tables.view import DatasetView

AHEAD_BYTES = 256 << 20  # Of decoded media that no call has asked for yet.
LEAST_ROW_BYTES = 128 << 10  # A row that decodes to less is quicker without a thread.
MOST_THREADS = 8
_PIXEL_BYTES = 4
_OPEN_FILE_BYTES = AHEAD_BYTES // 64  # What an audio decoder counts as at least, since it keeps its file open.

Stored = dict[str, Any]  # A value's `bytes` and `path`.
Key = tuple[int, str | None, bytes | None]  # The id of a leaf feature, and a stored value.
_thread = threading.local()  # On a decoding thread, `warned` says whether the decoder has tried to warn.


@dataclass
class _Decoded:
    """A value that was decoded ahead, and what that depended on."""

    key: Key
    value: Any
    file: tuple[str, Read] | None
    settings: object

    def is_current(self) -> bool:
        """Whether decoding it now would give the same."""
        is_same_file = self.file is None or (media.resolved(self.key[1] or "") == self.file[0] and holds(self.file[1]))
        return is_same_file and self.settings == _pillow_settings()


@dataclass(eq=False)
class _Row:
    """One row of a column, on its way through a thread."""

    is_asked_for: bool = False
    bytes: int = 0
    work: Future[list[_Decoded]] = field(default_factory=Future)


class ReadAhead:
    """The threads that decode for one run of calls, and the bound on what they hold."""

    def __init__(self, step: MapStep) -> None:
        options, self.is_for_filter = step.options, step.is_filter
        cores = 1 if options.executor else (os.cpu_count() or 1) // max(options.num_proc, 1)
        self.threads = min(max(cores, 1), MOST_THREADS)
        self._pool = ThreadPoolExecutor(self.threads, "dscache-decoder")
        self._columns: dict[str, ColumnReader] = {}
        self.is_open = True  # A function may keep a row, and read it after the step.

    def __enter__(self) -> ReadAhead:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        while self._columns:
            self._columns.popitem()[1].rows.clear()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def column(self, view: DatasetView, name: str) -> ColumnReader:
        """The reader of a column of media. It replaces that of an earlier split."""
        if name not in self._columns or self._columns[name].view is not view:
            self._columns[name] = ColumnReader(self, view, name)
        return self._columns[name]

    def submit(self, decode: Callable[[], list[_Decoded]]) -> Future[list[_Decoded]]:
        wrappers.wrap(warnings, "warn", _noting_warnings)
        return self._pool.submit(_decode_quietly, decode)

    def is_within_bound(self) -> bool:
        return sum(row.bytes for it in list(self._columns.values()) for row in list(it.rows.values())) <= AHEAD_BYTES


class ColumnReader:
    """Reads one column ahead, as far as calls in a row have read it, so a column that few read wastes little.

    Decoding with `feature` takes what is ready.
    """

    def __init__(self, ahead: ReadAhead, view: DatasetView, name: str) -> None:
        self.view, self._ahead, self._name = view, ahead, name
        self.feature = copy.deepcopy(view.features[name])
        self.rows: dict[int, _Row] = {}  # By their place in the block.
        self._block: Block | None = None
        self._call, self._streak = -1, 1
        self._digests = not (
            ahead.is_for_filter or view.format["_format_type"]
        )  # Only then can an edit in place count.
        self._row_bytes: float | None = None  # What a row of the last call decoded to.
        self._rows_of_call = self._bytes_of_call = 0
        self._ready: dict[Key, list[_Decoded]] = {}
        self._plain: dict[int, Callable[..., Any]] = {}  # By leaf: its own way to decode.
        for leaf in media.leaves(self.feature):
            if isinstance(leaf, Image | Audio):
                self._plain[id(leaf)] = leaf.decode_example
                leaf.decode_example = self._decoder_for(leaf)

    @contextmanager
    def serving(self, block: Block, call: int) -> Iterator[None]:
        """Have a call's values ready for `feature` inside the block, and start on those of the next calls."""
        self._note(block, call)
        first, stop = block.bounds[call : call + 2].tolist()
        with unobserved():
            if self._row_bytes is None:
                self._row_bytes = sum(_image_bytes(stored) for _, stored in self._stored(block, first))
            self._drop(lambda place: place < first)
            if self._row_bytes >= LEAST_ROW_BYTES and self._ahead.is_open:
                self._start(block, first, stop)
            for place in range(first, stop) if self.rows else ():
                self._take(place)
        try:
            yield
        finally:
            self._ready.clear()

    def _note(self, block: Block, call: int) -> None:
        """Keep track of how many calls in a row have read the column, and of what the last one decoded."""
        if block is not self._block:
            self._drop(lambda _: True)
            self._block, self._call = block, -1
        if self._rows_of_call:
            self._row_bytes = self._bytes_of_call / self._rows_of_call
        self._streak = self._streak + 1 if call == self._call + 1 else 1
        self._call, self._rows_of_call, self._bytes_of_call = call, int(block.lengths[call]), 0

    def _drop(self, is_passed: Callable[[int], bool]) -> None:
        for place in list(filter(is_passed, self.rows)):
            self.rows.pop(place).work.cancel()

    def _start(self, block: Block, first: int, stop: int) -> None:
        assert self._row_bytes
        enough = max(2 * (stop - first), 4 * self._ahead.threads)
        rows = min(enough, (stop - first) * (self._streak - 1), int(AHEAD_BYTES / self._row_bytes))
        if rows or stop - first > 1:
            for place in range(first, min(stop + rows, len(block.rows))):
                row = self.rows.get(place)
                if row is None or (place < stop and row.work.done() and not row.work.result()):
                    row = self.rows[place] = _Row(is_asked_for=place < stop)
                    row.work = self._ahead.submit(partial(self._decode_row, block, place, row))
                row.is_asked_for = place < stop

    def _take(self, place: int) -> None:
        if row := self.rows.get(place):
            for decoded in row.work.result():
                self._ready.setdefault(decoded.key, []).append(decoded)
            self.rows.pop(place, None)

    def _stored(self, block: Block, place: int) -> list[tuple[hf.Feature, Stored]]:
        """A row's images and audio that lie on this machine, each with its feature."""
        found = media.find(block.by_row.arrow(self._name, place), self.feature, np.zeros(1, np.int64))
        values = ((leaf, it) for leaf, storage, _ in found if id(leaf) in self._plain for it in storage.to_pylist())
        return [(leaf, it) for leaf, it in values if it and (it["bytes"] or media.is_local(it["path"] or ""))]

    def _decode_row(self, block: Block, place: int, row: _Row) -> list[_Decoded]:
        """Decode a row on a thread. Gives nothing if that would go past the bound."""
        found = []
        for leaf, stored in self._stored(block, place):
            path = media.resolved(stored["path"]) if stored["bytes"] is None else None
            file, settings = (path, read_media(self.view, path)) if path else None, _pillow_settings()
            decode = partial(self._plain[id(leaf)], stored)
            if isinstance(leaf, Image):
                row.bytes += 0 if row.is_asked_for else _image_bytes(stored)
                value = decode() if row.is_asked_for or self._ahead.is_within_bound() else None
            else:  # A function may use the clips of its batch one by one, so even those count.
                row.bytes += max(audio_ahead.estimate_bytes(decoder := decode(), leaf), _OPEN_FILE_BYTES)
                value = audio_ahead.with_all_decoded(decoder, decode) if self._ahead.is_within_bound() else None
            if value is None or settings != _pillow_settings():
                row.bytes = 0
                return []
            if self._digests and isinstance(leaf, Image):
                media.digest_ahead(value)
            found.append(_Decoded(_key(leaf, stored), value, file, settings))
        return found

    def _decoder_for(self, leaf: hf.Feature) -> Callable[..., Any]:
        """Make a `decode_example`. It is a closure, since `datasets` makes deep copies of features."""

        def decode_example(stored: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            ready = self._ready.get(_key(leaf, stored)) if self._ready and isinstance(stored, dict) else None
            decoded = ready.pop() if ready else None
            value = decoded.value if decoded and decoded.is_current() else self._plain[id(leaf)](stored, **options)
            if isinstance(leaf, Image):
                self._count(_PIXEL_BYTES * value.width * value.height)
            else:
                audio_ahead.watch(value, self._count)
            return value

        return decode_example

    def _count(self, decoded_bytes: int) -> None:
        self._bytes_of_call += decoded_bytes


def _key(leaf: hf.Feature, stored: Stored) -> Key:
    return id(leaf), stored["path"], stored["bytes"]


def _image_bytes(stored: Stored) -> int:
    """The memory that an image will take, from its header alone. 0 for what is no image."""
    with suppress(Exception):
        import PIL.Image

        with PIL.Image.open(io.BytesIO(stored["bytes"]) if stored["bytes"] else stored["path"]) as image:
            return int(_PIXEL_BYTES * image.width * image.height)
    return 0


def _pillow_settings() -> object:
    """The settings that decide whether Pillow refuses a file. A function may change them around its own reads."""
    image, file = sys.modules.get("PIL.Image"), sys.modules.get("PIL.ImageFile")
    return getattr(image, "MAX_IMAGE_PIXELS", None), getattr(file, "LOAD_TRUNCATED_IMAGES", None)


def _decode_quietly(decode: Callable[[], list[_Decoded]]) -> list[_Decoded]:
    """Give nothing if decoding raises or warns. The call then decodes by itself, and gets that error or warning."""
    _thread.warned = False
    with suppress(Exception), unobserved():
        found = decode()
        return [] if _thread.warned else found
    return []


def _noting_warnings(warn: wrappers.Function) -> wrappers.Function:
    def wrapper(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if hasattr(_thread, "warned"):
            _thread.warned = True
        else:
            warn(message, category, max(stacklevel, 1) + 1, *args, **kwargs)

    return wrapper
