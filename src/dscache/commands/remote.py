"""`push` and `pull`, and what `--remote` makes of `ls`, `verify`, `gc` and `rm`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dscache.commands import listing, removal
from dscache.commands.answers import Answer
from dscache.commands.verify import describe_damage
from dscache.display.report import one_line, plural, size
from dscache.errors import BadValue, StorageError
from dscache.store import chunks, cleanup, history, inventory, leases, names, refreshes
from dscache.store.cache import Cache, Version
from dscache.store.chunks import Chunk
from dscache.store.inventory import Entry
from dscache.store.remote import catalog, connection, download, outline, records
from dscache.store.remote.catalog import Catalog
from dscache.store.remote.connection import Remote
from dscache.store.remote.upload import Upload
from dscache.store.remote.version import RemoteVersion

REPAIR = "`dscache push` replaces those that this machine has, and `dscache gc --remote` removes the others"


def _remote(*, to_write: bool = False) -> Remote:
    if (remote := connection.current()) is None:
        raise BadValue(
            "No remote is set. Set DSCACHE_REMOTE to a URL or a path, or in a notebook `%dscache remote URL`."
        )
    if to_write and remote.read_only:
        raise StorageError(f"The remote {remote} is read-only here. Unset DSCACHE_REMOTE_READ_ONLY, or read_only=True.")
    return remote


def _chosen(entries: Sequence[Entry], name: str | None, place: str) -> list[Entry]:
    """The versions of a step, or the one with that key, or else all."""
    if name is None:
        return list(entries)
    known = [record for entry in entries for record in entry.records]
    keys = {record.key for record in names.named(known, name)}
    if not keys and len(name) >= removal.SHORTEST_KEY:
        keys = {entry.version.key for entry in entries if entry.version.key.startswith(name)}
    if not keys:
        raise names.unknown(name, known, place)
    return [entry for entry in entries if entry.version.key in keys]


@contextmanager
def _bar(entries: Sequence[Entry]) -> Iterator[Any]:
    from tqdm import tqdm

    total = sum(entry.size for entry in entries)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, delay=1, file=sys.stderr) as bar:
        yield bar


def push(cache: Cache, arguments: argparse.Namespace) -> Answer:
    remote, moved = _remote(to_write=True), []
    entries = _chosen(inventory.entries(cache), arguments.step, "cache")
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
    found, moved, lost = Catalog.of(_remote()), [], 0
    if not found.entries and not found.remote.has_marker:
        raise StorageError(f"There is no cache at {found.remote}. Check its URL, or push to it first.")
    entries = _chosen(found.entries, arguments.step, "remote")
    with leases.during_step(cache), cache.keeping_digests(), _bar(entries) as bar:
        for entry in entries:
            done, version = bar.n, cache.version(entry.version.key)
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
    """The chunks that arrived, and the count of damaged ones."""
    leases.lease(version)
    outline.fetch_facts(there)
    download.adopt_facts(there, version)
    if version.state():
        return [], 0
    before, lost = {chunk.stem for chunk in chunks.load_chunks(version)[0]}, set[str]()
    while True:
        stored = chunks.load_chunks(version)[0]
        offered, damaged = outline.fetch_others(there, stored, but=lost, discard=True)
        finished = max(there.last_finished, refreshes.last_finished(version))
        replaced = {chunk.stem for chunk in refreshes.replaced(stored + offered, finished)}
        wanted = [chunk for chunk in offered if chunk.stem not in replaced]
        failed = download.download(there, version, wanted, lambda chunk: bar.update(chunk.size))
        lost.update(damaged, failed)
        if not failed:
            return [chunk for chunk in stored + wanted if chunk.stem not in before], len(lost)


def _moved(entry: Entry, moved: Sequence[Chunk]) -> dict[str, Any]:
    counts = {"chunks": len(moved), "size": sum(chunk.size for chunk in moved)}
    return {"name": entry.label, "key": entry.version.key, **counts}


def _describe_moves(moved: list[dict[str, Any]], headline: str, otherwise: str) -> Answer:
    count, total = (sum(version[name] for version in moved) for name in ("chunks", "size"))
    lines = [headline.replace("{}", f"{plural(count, 'chunk')}, {size(total)},", 1) if count else otherwise]
    for version in filter(lambda version: version["chunks"], moved):
        lines.append(f"  {one_line(version['name'])}  {version['key'][: listing.SHORT_KEY]}  {size(version['size'])}")
    return Answer("\n".join(lines), {"chunks": count, "size": total, "versions": moved})


def ls(_: Cache, __: argparse.Namespace) -> Answer:
    found = Catalog.of(_remote())
    return listing.describe(found.entries, str(found.remote))


def verify(_: Cache, __: argparse.Namespace) -> Answer:
    found = Catalog.of(_remote())
    damage = [(it, *problem) for it in found.entries for problem in catalog.damage(found.versions[it.version.key])]
    return describe_damage(found.entries, damage, REPAIR)


def gc(_: Cache, arguments: argparse.Namespace) -> Answer:
    limits, found = removal.limits(arguments), Catalog.of(_remote(to_write=_is_confirmed(arguments)))
    debris = {key: catalog.debris(there) for key, there in found.versions.items()}
    sizes = {key: sum(found.versions[key].sizes[name] for name in debris[key]) for key in debris}
    sweep = cleanup.choose(found.entries, sizes, busy=(), **limits)
    for entry in sweep.removed:
        del debris[entry.version.key]
    sweep.debris = [Path(found.versions[key].at(name)) for key in debris for name in debris[key]]
    for key in debris if _is_confirmed(arguments) else ():
        catalog.remove_debris(found.versions[key], debris[key])
    return _remove(found, sweep, arguments)


def rm(_: Cache, arguments: argparse.Namespace) -> Answer:
    found = Catalog.of(_remote(to_write=_is_confirmed(arguments)))
    entries = _chosen(found.entries, arguments.step, "remote")
    return _remove(found, cleanup.Sweep(entries, freed=sum(entry.size for entry in entries)), arguments)


def _is_confirmed(arguments: argparse.Namespace) -> bool:
    """Other people's work is at stake, and nobody can tell what they are using. So a preview comes first."""
    return bool(arguments.yes and not arguments.dry_run)


def _remove(found: Catalog, sweep: cleanup.Sweep, arguments: argparse.Namespace) -> Answer:
    answer = removal.describe(sweep, found.entries, dry_run=not _is_confirmed(arguments))
    if _is_confirmed(arguments):
        for entry in sweep.removed:
            found.remove_version(entry)
    elif sweep.removed or sweep.debris:
        return replace(answer, text=f"{answer.text}\nThis is a preview. Add --yes to remove that from {found.remote}.")
    return answer
