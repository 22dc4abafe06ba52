"""The commands `push` and `pull`, which copy versions between the local cache and the remote."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dscache.commands import queries, removal
from dscache.commands.answers import Answer
from dscache.display.report import one_line, plural, size
from dscache.store import chunks, history, leases, refreshes
from dscache.store.cache import Cache, Version
from dscache.store.chunks import Chunk
from dscache.store.inventory import Entry, LocalInventory
from dscache.store.remote import connection, download, outline, records
from dscache.store.remote.catalog import RemoteInventory
from dscache.store.remote.upload import Upload
from dscache.store.remote.version import RemoteVersion


@contextmanager
def _bar(entries: Sequence[Entry]) -> Iterator[Any]:
    from tqdm import tqdm

    total = sum(entry.size for entry in entries)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, delay=1, file=sys.stderr) as bar:
        yield bar


def push(cache: Cache, arguments: argparse.Namespace) -> Answer:
    remote, moved = connection.required(to_write=True), []
    entries = removal.versions_named(LocalInventory(cache).entries, arguments.step, "cache")
    remote.ask(remote.write_marker)
    known = {records.name_of(record): record.time for record in records.fetch(remote)}
    with leases.during_step(cache), cache.keeping_digests(), _bar(entries) as bar:
        for entry in entries:
            leases.lease(entry.version)
            upload, done = Upload(remote, entry.version), bar.n
            upload.send(lambda chunk: bar.update(chunk.size))
            newer = [record for record in entry.records if record.time > known.get(records.name_of(record), 0)]
            remote.map(lambda record: records.send(remote, record), newer)
            moved.append(_moved(entry, upload.sent))
            bar.update(done + entry.size - bar.n)
    return _describe_moves(moved, f"Pushed {{}} to {remote}.", f"The remote {remote} has all that is here.")


def pull(cache: Cache, arguments: argparse.Namespace) -> Answer:
    found, moved, lost = RemoteInventory(connection.required()), [], 0
    entries = removal.versions_named(found.entries, arguments.step, "remote")
    with leases.during_step(cache), cache.keeping_digests(), _bar(entries) as bar:
        for entry in entries:
            done, version = bar.n, cache.version(entry.key)
            arrived, damaged = _pull_version(found.versions[version.key], version, bar)
            for record in entry.records:
                if not history.find(cache, record.step, record.key):
                    history.save(cache, record)
            moved.append(_moved(entry, arrived))
            lost += damaged
            bar.update(done + entry.size - bar.n)
    answer = _describe_moves(moved, f"Pulled {{}} from {found.remote}.", f"All that {found.remote} has is here.")
    if lost:
        problem = f"{plural(lost, 'chunk')} in the remote could not be used: damaged, or removed just now."
        answer = replace(answer, text=f"{answer.text}\n{problem} Steps compute such calls again.")
    return replace(answer, data={**answer.data, "damaged": lost}, ok=not lost)


def _pull_version(there: RemoteVersion, version: Version, bar: Any) -> tuple[list[Chunk], int]:
    """Download all that a local version lacks. Returns the chunks that arrived, and the count of damaged ones."""
    leases.lease(version)
    outline.fetch_facts(there)
    download.adopt_facts(there, version)
    if version.state():
        return [], 0
    before, lost = {chunk.stem for chunk in chunks.load_chunks(version)[0]}, set[str]()
    while True:
        stored = chunks.load_chunks(version)[0]
        offered, damaged = outline.fetch_others(there, stored, but=lost, discard=True)
        order = max(there.order, refreshes.order_of(version))
        replaced = {chunk.stem for chunk in order.replaced(stored + offered)}
        wanted = [chunk for chunk in offered if chunk.stem not in replaced]
        failed = download.download(there, version, wanted, lambda chunk: bar.update(chunk.size))
        lost.update(damaged, failed)
        if not failed:
            return [chunk for chunk in stored + wanted if chunk.stem not in before], len(lost)


def _moved(entry: Entry, moved: Sequence[Chunk]) -> dict[str, Any]:
    """What was copied of one version, as `--json` prints it."""
    counts = {"chunks": len(moved), "size": sum(chunk.size for chunk in moved)}
    return {"name": entry.label, "key": entry.key, **counts}


def _describe_moves(moved: list[dict[str, Any]], headline: str, otherwise: str) -> Answer:
    """Word what was copied. `{}` in `headline` takes the count and size, and `otherwise` is for nothing."""
    count, total = (sum(version[name] for version in moved) for name in ("chunks", "size"))
    lines = [headline.replace("{}", f"{plural(count, 'chunk')}, {size(total)},", 1) if count else otherwise]
    for version in filter(lambda version: version["chunks"], moved):
        lines.append(f"  {one_line(version['name'])}  {version['key'][: queries.SHORT_KEY]}  {size(version['size'])}")
    return Answer("\n".join(lines), {"chunks": count, "size": total, "versions": moved})
