"""Collects the calls that a pass has made, with what they read, and commits them as chunks while the disk has room."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa

from dscache.display.report import size
from dscache.execute import chunker
from dscache.muting import unobserved
from dscache.observe.attribution import sample_texts, texts_in
from dscache.observe.created import CreatedFiles, wrote_any
from dscache.observe.reads import Read
from dscache.run.context import Context
from dscache.store import chunks, cleanup, refreshes
from dscache.store.chunks import Chunk, Content
from dscache.store.format import CALLS, FACTS, dump_reads
from dscache.store.writer import Writer
from dscache.stream import locking
from dscache.stream.calls import Call, Caller

DISK_SHARE = 0.1
CHUNK_BYTES = 8 << 20  # Smaller than a dataset's, since a look-up maps a whole chunk.
CALL_BYTES = 48  # What a call takes in a chunk, apart from its record.


class Recording:
    """Holds finished calls until a check for state has passed, and then until their chunk is large or old enough."""

    def __init__(self, context: Context) -> None:
        self._context, self._created = context, CreatedFiles()
        self.facts: dict[str, bool] = {}  # For each chunk from now on.
        self.unchecked_bytes = self._checked_bytes = 0
        self._unchecked: list[Content] = []
        self._checked: list[Content] = []
        self._shared: list[Read] = []
        self._written: list[Chunk] = []
        self._room: float | None = None
        self._lock = locking.lock  # A timer commits too, so that a consumer that stands still loses nothing.
        self._timer: threading.Timer | None = None
        self._is_full = False
        self.size = 0  # Of the version, as last measured.

    @cached_property
    def _writer(self) -> Writer:
        context, version = self._context, self._context.version
        if not context.mode.replaces:
            return Writer(version)
        there = context.sync.look(version.key)
        return Writer(version, refreshes.begin(version, there.runs if there else ()))

    def attribute_reads(self, made: Sequence[Call], caller: Caller) -> None:
        """Replace each call's reads by those that are its own. The others are shared by all later calls."""
        attribution = self._context.attribution
        outputs = [call.result.output for call in made[:: max(len(made) // 8, 1)] if call.result]
        attribution.note_place(samples := sample_texts(outputs))
        returns_files = any(map(attribution.is_new_file, samples))
        for call in made if returns_files or attribution.has_named or any(call.reads for call in made) else ():
            seen, texts = call.reads, _texts_of(call, caller, self._context.step.options.with_indices)
            own = attribution.attribute(seen, texts)
            if call.result and (returns_files or wrote_any(seen)):
                own += [file.read for file in self._created.of_call(seen, texts)]
                own += attribution.returned(texts_in(call.result.output, numbers=False), seen)
            call.reads = own
            if call.parts and own:
                for part in call.parts:  # A file that no row names counts for all of them.
                    part.reads = attribution.attribute(
                        [], _texts_of(part, caller, self._context.step.options.with_indices)
                    )
                named = {read for part in call.parts for read in part.reads}
                for part in call.parts:
                    part.reads = [*part.reads, *(read for read in own if read not in named)]

    def add(self, calls: Sequence[Call], seconds: float) -> None:
        """Take finished calls that have a digest and a record."""
        if not calls or self._is_full:
            return
        count, attribution = len(calls), self._context.attribution
        low, high = np.frombuffer(b"".join([call.digest for call in calls]), "<u8").reshape(-1, 2).T.copy()  # type: ignore[misc]
        own = [dump_reads(attribution.confirmed(call.reads)) if call.reads else None for call in calls]
        reads = pa.array(own, pa.large_string())
        starts = np.array([call.indices[0] if type(call.indices) is list else call.indices or 0 for call in calls])
        ones = np.ones(count, np.int32)
        table = pa.record_batch([low, high, starts, ones, ones, np.zeros(count, np.int64), reads], schema=CALLS)
        records = pa.array([call.record for call in calls], pa.large_binary())
        outputs = pa.record_batch({"record": records, "high": high, "reads": reads})
        self._unchecked.append(Content(table, [outputs], {FACTS: dict(self.facts)} if self.facts else {}, seconds))
        self.unchecked_bytes += _bytes_of(self._unchecked[-1])

    def drop_unchecked(self) -> None:
        self._unchecked, self.unchecked_bytes = [], 0

    def pass_check(self, shared: list[Read]) -> None:
        """Note that no state was found, so the calls so far may be committed. They depend on the `shared` reads."""
        if not self._unchecked:
            return
        with self._lock, locking.undisturbed():
            if self._checked and self._checked[0].legend != self._unchecked[0].legend:
                self.commit()
            self._checked += self._unchecked
            self._checked_bytes, self._shared = self._checked_bytes + self.unchecked_bytes, shared
            self.drop_unchecked()
            if self._checked_bytes > min(CHUNK_BYTES, self._measured_room() if self._room is None else self._room):
                self.commit()
            elif self._timer is None:
                self._timer = threading.Timer(chunker.CHUNK_SECONDS, self.commit)
                self._timer.daemon = True
                with suppress(RuntimeError):  # The interpreter is shutting down, and the pass with it.
                    self._timer.start()

    def commit(self) -> None:
        """Write the checked calls as a chunk, as far as there is room. Trouble with the disk becomes a note."""
        with self._lock, unobserved():
            if self._timer:
                self._timer.cancel()
            contents, self._checked, self._checked_bytes, self._timer = self._checked, [], 0, None
            try:
                if contents and not self._is_full and (fitting := self._fitting(contents)):
                    self._written = self._writer.tidy([*self._written, self._writer.commit(fitting, self._shared)])
                    self._measured_room()
            except OSError as error:
                self._is_full = True
                self._context.note(f"The stream went on without storing more. {error}")

    def _fitting(self, contents: list[Content]) -> list[Content]:
        room = self._measured_room()
        count = int(np.searchsorted(np.cumsum(list(map(_bytes_of, contents))), room, "right"))
        if count < len(contents):
            self._is_full = True
            self._context.note(
                f"This step may store {size(self._limit)}, a tenth of the free disk at most, so it went on uncached. "
                "To keep more, give cache_dir= a larger disk."
            )
        return contents[:count]

    def _measured_room(self) -> float:
        """The bytes that the version may still grow by. What other passes and workers have stored counts too."""
        version, stored = self._context.version, 0
        for stem in chunks.stems(version):
            with suppress(OSError):
                stored += os.path.getsize(version.chunks / f"{stem}.arrow")
        try:
            self._limit = DISK_SHARE * (shutil.disk_usage(version.cache.root).free + stored)
        except OSError:
            self._limit = 0
        self._limit = min(self._limit, cleanup.configured_cap() or self._limit)
        self.size = stored
        self._room = room = self._limit - stored
        return room

    def finish(self) -> None:
        self.commit()
        if self._context.mode.replaces and self._written:
            self._context.version.mark_refreshed()


def _bytes_of(content: Content) -> int:
    return int(content.outputs[0].nbytes + CALL_BYTES * len(content.calls))


def _texts_of(call: Call, caller: Caller, with_indices: bool) -> list[tuple[str, str]]:
    """The texts and ids that a call has seen, any of which may name a file."""
    seen = {**caller.visible(call), "": call.indices if with_indices else None}
    return [(name, text) for name, value in seen.items() for text in texts_in(value)]
