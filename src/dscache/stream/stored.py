"""The stored calls that may serve a pass: those of its version, of the remote, and of the versions that it borrows."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dscache import scope
from dscache.display.report import plural
from dscache.errors import StorageError
from dscache.observe.reads import Read, holds
from dscache.run import download
from dscache.run.borrow import equivalent
from dscache.run.borrow.accept import describe_change, given_tokens, token_of
from dscache.run.candidates import Offer
from dscache.run.context import Context
from dscache.run.naming import recipe_of
from dscache.store import chunks, marks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import ACCEPTED, DRAWS, Acceptance, RunId, dump_acceptance, load_reads
from dscache.stream.calls import WINDOW_BYTES, Call
from dscache.stream.index import CallIndex
from dscache.stream.step import StreamStep

CHECKED_CALLS = 8  # Of an accepted version, before its rows are taken over.
MOST_BROKEN = 20


class StoredCalls:
    """Opens a step's chunks once, and then finds the records of its calls."""

    def __init__(self, context: Context, step: StreamStep) -> None:
        self._context, self._step = context, step
        self.broken: dict[Read, None] = {}  # Reads for which a stored call could not serve.
        self.in_use: dict[Read, None] = {}  # The reads that the calls served so far share.
        self.seconds_each = 0.0  # What the calls found last took.
        self._holds: dict[Read, bool] = {}
        self._offers: dict[str, Offer] = {}
        self._homes: dict[str, Version] = {}  # The version of each chunk, by its stem.
        self._unchecked: dict[str, Acceptance] = {}  # By stem: accepted chunks that are still to be checked.
        self._to_check = CHECKED_CALLS
        lent = self._of_equivalents()
        found = self._chunks_of(context.version)
        if context.mode.replaces:
            found = [chunk for chunk in found if chunk.run.is_refresh and chunk.run.started >= step.created]
        elif context.mode.borrows:
            found += [chunk for chunk in lent if all(chunk.checksum != it.checksum for it in found)]
            found += self._accepted(found) + self._of_crashed_runs()
        self.chunks = found
        self._index: CallIndex | None = None
        heaviest = max((chunk.size // max(chunk.rows, 1) for chunk in found), default=1)
        self.most_calls = max(WINDOW_BYTES // max(heaviest, 1), 1)  # To look up at once.

    def _chunks_of(self, version: Version) -> list[Chunk]:
        context, sync = self._context, self._context.sync
        if there := sync.look(version.key):
            with sync.reading():
                self._offers[version.key] = download.offer_of(context, there, version)
        with_finished = replace(context, mode=replace(context.mode, replaces=False))  # A refresh has several passes.
        found = with_finished.chunks_of(version, self._offers.get(version.key))
        self._homes.update((chunk.stem, version) for chunk in found)
        return [chunk for chunk in found if self._step.keeps_draws or DRAWS not in chunk.facts]

    def _of_equivalents(self) -> list[Chunk]:
        """The chunks of equivalent versions, for a version that is new. Those on this machine are copied into it."""
        context = self._context
        if marks.of(context.version):
            return []
        context.note_canonical()
        found: dict[str, Chunk] = {}
        for version, reason in equivalent.versions(context):
            if new := {it.checksum: it for it in self._chunks_of(version) if it.checksum not in found}:
                context.note(f"{reason}, so the calls of the earlier version serve.")
                found |= new
        is_new = context.version.recipe() is None
        if found and is_new and context.mode.writes and all(chunk.has_outputs for chunk in found.values()):
            with suppress(OSError, StorageError):  # Every worker of a DataLoader gives the copies the same names.
                context.lease(context.version)
                runs = list(dict.fromkeys(chunk.run for chunk in found.values()))
                for chunk in found.values():
                    chunks.copy_chunk(chunk, context.version, RunId(runs.index(chunk.run) + 1))
                context.create_version()
        elif found:
            context.canonical.clear()  # Unmarked, the version borrows again in the next pass.
        return list(found.values())

    def _of_crashed_runs(self) -> list[Chunk]:
        context = self._context
        crashed = context.history.unfinished() if self._step.options.reuse_previous else []
        found = [chunk for it in crashed for chunk in self._chunks_of(context.version.cache.version(it.key))]
        if found:
            context.note("Rows of an unfinished run of earlier code serve while --reuse-previous is given.")
        return found

    def _accepted(self, own: list[Chunk]) -> list[Chunk]:
        """The chunks of the versions that the step's `accept` tokens stand for, unless this version has them."""
        context, today = self._context, self._context.version
        tokens, found = given_tokens(context), list[Chunk]()
        if not tokens or not context.mode.calls:
            return []
        have = {chunk.checksum for chunk in own}
        unknown = tokens - {acceptance.token for acceptance in refreshes.acceptances(today)}
        for key in dict.fromkeys([*context.history.other_keys, *(it.key for it in today.cache.versions())]):
            token = token_of(key, today.key)
            if (
                token in tokens
                and not context.sync.known(key).state()
                and (recipe := recipe_of(context.sync.known(key)))
            ):
                unknown.discard(token)
                change = describe_change(recipe, context.capture.recipe)
                theirs = [it for it in self._chunks_of(today.cache.version(key)) if it.checksum not in have]
                self._unchecked.update((it.stem, Acceptance(key, token, time.time_ns(), change)) for it in theirs)
                found += theirs
        if unknown and scope.is_for_one_step(context.step.options.accept):
            context.note(f"--accept {' '.join(sorted(unknown))} does nothing here: it stands for another change.")
        return found

    def note_checked(self, shared: Sequence[Read]) -> None:
        """Count a call that gave its stored result again. After a few, the accepted chunks join this version."""
        self._to_check -= 1
        if self._to_check > 0 or not self._unchecked:
            return
        context, now, runs = self._context, time.time_ns(), dict[RunId, RunId]()
        context.create_version()
        for chunk in self.chunks:
            if (acceptance := self._unchecked.pop(chunk.stem, None)) and (local := self._local(chunk)):
                local = replace(local, reads=list(dict.fromkeys([*local.reads, *shared])))
                local = local.with_facts({ACCEPTED: dump_acceptance(acceptance)})
                chunks.copy_chunk(local, context.version, runs.setdefault(chunk.run, RunId(now + len(runs))))
                context.note(f"Accepted: {acceptance.change}. The earlier rows will stay without the flag.")

    def look_up(self, calls: Sequence[Call]) -> None:
        """Give each call its stored record, if there is one whose reads still hold."""
        if self._index is None:
            self._index = CallIndex(self.chunks, shares_calls=self._step.options.distinct)
        self._holds = {read: self._holds[read] for read in self.in_use}
        asked = [call for call in calls if call.digest]
        while asked:
            digests = np.frombuffer(b"".join([call.digest for call in asked]), "<u8").reshape(-1, 2)  # type: ignore[misc]
            unserved: list[int] = []
            for number, members, places in self._index.take(digests[:, 0]):
                records = self._records(self.chunks[number], places, digests[members, 1])
                is_checked = self._context.mode.verifies or self.chunks[number].stem in self._unchecked
                for member, record in zip(members.tolist(), records):
                    if record is None:
                        unserved.append(member)
                    elif is_checked:
                        asked[member].expected = record
                    else:
                        asked[member].record = record
            self._index.pass_over(digests[unserved, 0])
            asked = [asked[member] for member in sorted(unserved)]

    def _records(self, chunk: Chunk, places: np.ndarray, high: np.ndarray) -> list[bytes | None]:
        """The records at some places in a chunk, with None for each that cannot serve."""
        if not self._all_hold(chunk.reads) or not (local := self._local(chunk)):
            return [None] * len(places)
        try:
            first = int(places.min())  # Arrow copies all that it takes from, so it gets only the stretch in use.
            outputs = local.outputs().slice(first, int(places.max()) + 1 - first).take(places - first)
        except (OSError, pa.ArrowException):  # Its writer has merged it into another chunk.
            return [None] * len(places)
        self.in_use.update(dict.fromkeys(chunk.reads))
        self.seconds_each = chunk.seconds / chunk.rows
        records: list[bytes | None] = outputs["record"].to_pylist()
        for place in np.flatnonzero(outputs["high"].to_numpy() != high).tolist():
            records[place] = None
        if outputs["reads"].null_count < len(outputs):
            for place, text in enumerate(outputs["reads"].to_pylist()):
                if text and not self._all_hold(load_reads(text)):
                    records[place] = None
        return records

    def _all_hold(self, reads: Sequence[Read]) -> bool:
        for read in reads:
            if read not in self._holds:
                self._holds[read] = holds(read)
            if not self._holds[read]:
                if len(self.broken) < MOST_BROKEN:
                    self.broken[read] = None
                return False
        return True

    def _local(self, chunk: Chunk) -> Chunk | None:
        """The chunk with its outputs, which are downloaded if only the remote has them."""
        if chunk.has_outputs:
            return chunk
        context, version = self._context, self._homes[chunk.stem]
        manifest, reused = version.chunks / f"{chunk.stem}.json", context.progress.reused
        if not manifest.exists() and chunk.stem not in context.sync.lost and (there := context.sync.look(version.key)):
            with context.sync.reading():
                download.download_chunks(context, there, version, self._offers[version.key], {chunk.stem}, set())
                context.note(f"Rows came from the remote {there.remote}.")
            context.progress.reused = reused
            if context.sync.lost:
                context.note(f"{plural(len(context.sync.lost), 'chunk')} in the remote could not be used.")
        return chunks.read_chunk(manifest)
