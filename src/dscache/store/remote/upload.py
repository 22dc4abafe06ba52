"""Copies a local version to the remote. A reader may look at any moment, so the order matters.

The recipe and the mark that a refresh has begun go first. Each chunk goes before its manifest. The mark that a refresh
has finished goes last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import xxhash

from dscache.fs import contents
from dscache.store import chunks, format, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import BEGUN, FINISHED, TRANSIT, Json
from dscache.store.remote import outline, receipts
from dscache.store.remote.connection import Remote
from dscache.store.remote.version import RECIPE, ROW_CHECK, STATE, RemoteVersion, chunk_names

THREADS = 4  # A driver may read a whole chunk into memory.


class Upload:
    """Keeps the remote's copy of one version up to date. With nothing new, `send` makes no request."""

    def __init__(self, remote: Remote, version: Version, there: RemoteVersion | None = None) -> None:
        self.remote, self.version, self.sent = remote, version, list[Chunk]()
        self._there, self._is_listed = there or RemoteVersion(remote, version.key, {}), there is not None
        self._settled: set[str] = set()  # The stems that are there, or are not worth sending.
        self._own: set[str] = set()  # Those that were sent from here.
        self._is_compared = False  # With the refreshes that the remote has.
        self._noted = ""
        self._unwanted = {chunk.stem for chunk in refreshes.replaced_in(version)}

    def look_again(self) -> None:
        """Have the next `send` list the remote anew, since someone may have cleaned it up."""
        self._is_listed = False

    def left(self) -> list[Chunk]:
        """The chunks that are still to be sent."""
        return self._unsent(chunks.stems(self.version))

    def _unsent(self, stems: list[str]) -> list[Chunk]:
        if self.version.state():
            return []  # Its chunks are never reused.
        found = (chunks.read_chunk(self.version.chunks / f"{stem}.json") for stem in stems if stem not in self._settled)
        wanted = [chunk for chunk in found if chunk and chunk.stem not in self._unwanted]
        self._settled.update(chunk.stem for chunk in wanted if self._there.has_chunk(chunk.stem, chunk.size))
        return [chunk for chunk in wanted if chunk.stem not in self._settled]

    def send(self, on_sent: Callable[[Chunk], object] = lambda _: None) -> None:
        if not self._is_listed:
            self._there = self.remote.ask(lambda: RemoteVersion.listed(self.remote, self.version.key))
            self._settled, self._is_listed, self._is_compared = set(), True, False
        if not self._is_compared:
            self._settled, self._is_compared = self._settled | self._replaced_there(), True
        summary = receipts.summary(self.version)
        # Looked at in this order, a refresh that counts as finished has all its chunks among these, and a chunk that
        # was committed after state was found is not sent.
        order, stems = refreshes.order_of(self.version), chunks.stems(self.version)
        new = self._unsent(stems)
        begun = {format.refresh_mark(chunk.run.started, BEGUN): Json() for chunk in new if chunk.run.is_refresh}
        self._write({**dict(self._facts()), **begun})
        largest, is_complete = max((chunk.size for chunk in new), default=0), True
        for chunk, is_sent in self.remote.each(self._send_chunk, new, largest=largest, threads=THREADS):
            self._settled.add(chunk.stem)
            is_complete &= is_sent
            if is_sent:
                self._own.add(chunk.stem)
                self.sent.append(chunk)
                on_sent(chunk)
        if is_complete:
            self._remove_merged(stems)
        if order > self._there.order and not self.version.state():
            renewed = (stem for stem in stems if order.is_finished_refresh(chunks.run_of(stem)))
            body = format.dump_finished(set(renewed) - {chunk.stem for chunk in refreshes.replaced_in(self.version)})
            self._write({format.refresh_mark(order.last_refresh, FINISHED): body})
        if summary != self._noted:
            receipts.note(self.remote, self.version, summary)
            self._noted = summary

    def _replaced_there(self) -> set[str]:
        """The stems that the remote lacks and must not get back, since a refresh on another machine replaced them."""
        there, stems = self._there, set(chunks.stems(self.version))
        older = [stem for stem in stems if chunks.run_of(stem).started < there.order.last_refresh]
        renewing = [stem for stem in there.stems if stem not in stems and chunks.run_of(stem).is_refresh]
        if not renewing or all(map(there.has_chunk, older)):
            return set()
        known = chunks.load_chunks(self.version)[0] + outline.fetch_chunks(there, renewing, discard=False)[0]
        return {chunk.stem for chunk in there.order.replaced(known)}

    def _facts(self) -> Iterator[tuple[str, Json]]:
        version = self.version
        if RECIPE not in self._there.sizes and (recipe := version.recipe()):
            yield RECIPE, recipe
        if names := version.state():
            yield STATE, format.dump_state(names)
        if check := version.row_check():
            yield ROW_CHECK, format.dump_row_check(check)

    def _write(self, objects: dict[str, Json]) -> None:
        def write(name: str) -> None:
            self.remote.write_marker()
            self.remote.write(self._there.at(name), objects[name], sealed=name != STATE)

        self.remote.map(write, names := [name for name in objects if name not in self._there.sizes])
        if names:
            self._there = replace(self._there, sizes={**self._there.sizes, **dict.fromkeys(names, 0)})

    def _send_chunk(self, chunk: Chunk) -> bool:
        """Upload a chunk and its manifest. Returns False if the local file is damaged, or has just been merged."""
        manifest, name, flag = chunk_names(chunk.stem)
        try:
            if contents.checksum(chunk.path) != chunk.checksum:
                return False
            legend = {**chunk.legend, TRANSIT: {"checksum": _calls_checksum(chunk)}}
            self.remote.upload(chunk.path, self._there.at(name))
        except FileNotFoundError:
            if chunk.path.exists():
                raise
            return False
        self.remote.write(self._there.at(manifest), format.dump_manifest(replace(chunk, legend=legend)))
        if flag in self._there.sizes:
            self.remote.remove(self._there.at(flag))
        return True

    def _remove_merged(self, stems: list[str]) -> None:
        """Remove the small chunks that were sent and have since been merged into a large one, which is up by now."""
        runs = set(map(chunks.run_of, self._own.intersection(stems)))
        gone = [stem for stem in self._own.difference(stems) if chunks.run_of(stem) in runs]
        if gone and stems == chunks.stems(self.version):  # Otherwise the listing may have met a merge half way.
            self.remote.map(self._there.discard, gone)
            self._own.difference_update(gone)


def _calls_checksum(chunk: Chunk) -> str:
    with open(chunk.path, "rb") as file:
        file.seek(chunk.calls_at)
        return xxhash.xxh3_128_hexdigest(file.read())
