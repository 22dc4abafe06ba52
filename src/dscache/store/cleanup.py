"""The only code that removes results. It leaves alone what a live process uses, and what is not ours."""

from __future__ import annotations

import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dscache.errors import DscacheError, StorageError
from dscache.fs.files import is_writable, listed
from dscache.store import history, inventory, leases, locks
from dscache.store.cache import KEY, Cache
from dscache.store.debris import debris
from dscache.store.history import Record
from dscache.store.inventory import Entry
from dscache.store.leases import InUse
from dscache.units import parse_size

STALE_SECONDS = 3600  # A temporary file outside any version has no owner to ask.


@dataclass
class Sweep:
    """What a clean-up removes, or would remove."""

    removed: list[Entry] = field(default_factory=list)
    in_use: list[Entry] = field(default_factory=list)
    debris: list[Path] = field(default_factory=list)
    freed: int = 0
    left: int = 0


def configured_cap() -> int | None:
    text = os.environ.get("DSCACHE_MAX_SIZE", "").strip()
    return parse_size(text, "DSCACHE_MAX_SIZE") if text else None


def apply_cap(cache: Cache, cap: int) -> None:
    files = (path for version in cache.versions() for path in inventory.own_files(version))
    if is_writable(cache.root / "recipes") and sum(map(inventory.size_of, files)) > cap:
        collect(cache, max_size=cap)


def collect(
    cache: Cache,
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    keep: int | None = None,
    among: Collection[str] | None = None,
    dry_run: bool = False,
) -> Sweep:
    """Remove debris, and then the versions that `choose` picks."""
    entries, use = inventory.entries(cache), leases.in_use(cache)
    leftovers = {entry.version.key: _unused_debris(entry, use) for entry in entries}
    loose = {key: sum(map(inventory.size_of, paths)) for key, paths in leftovers.items()}
    sweep = choose(entries, loose, use.keys, max_size=max_size, older_than=older_than, keep=keep, among=among)
    for entry in sweep.removed:
        del leftovers[entry.version.key]
    sweep.debris = [path for paths in leftovers.values() for path in paths]
    if not dry_run and entries:
        _carry_out(cache, sweep)
    return sweep


def choose(
    entries: list[Entry],
    loose: Mapping[str, int],
    busy: Collection[str],
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    keep: int | None = None,
    among: Collection[str] | None = None,
) -> Sweep:
    """Versions by age, by count for each step, and least recently used first down to a size.

    `loose` has the bytes of each version's debris, which go in any case.
    """
    total, surplus, sweep = sum(entry.size for entry in entries) - sum(loose.values()), _surplus(entries, keep), Sweep()
    successors, gone = _unfinished_successors(entries), set[str]()
    for entry in _in_order_of_removal(entries, successors):
        is_needed = not successors.get(entry.version.key, set()) <= gone
        if is_needed or (among is not None and entry.version.key not in among):
            continue
        is_old = older_than is not None and time.time() - entry.used > older_than
        if is_old or entry.version.key in surplus or (max_size is not None and total > max_size):
            if entry.version.key in busy:
                sweep.in_use.append(entry)
                continue
            sweep.removed.append(entry)
            gone.add(entry.version.key)
            total -= entry.size - loose[entry.version.key]
    sweep.freed, sweep.left = sum(entry.size for entry in entries) - total, total
    return sweep


def _unused_debris(entry: Entry, use: InUse) -> list[Path]:
    if entry.version.key in use.whole:
        return []
    if entry.version.key not in use.keys:
        return debris(entry)
    # A process that holds a result may be running a stock step on it, which writes beside it.
    finished = (path for path in debris(entry) if not inventory.is_stock(path) and not inventory.is_temporary(path))
    return [path for path in finished if path not in use.files]


def _unfinished_successors(entries: list[Entry]) -> dict[str, set[str]]:
    """For a step's last finished version, the versions that the step has begun since. It stays while they do."""
    runs = sorted(((record, entry) for entry in entries for record in entry.records), key=lambda run: -run[0].time)
    begun: dict[str, set[str]] = defaultdict(set)
    successors: dict[str, set[str]] = defaultdict(set)
    settled = set()
    for record, entry in runs:
        step = record.step.id
        # A version that once gave a result counts too, even if a later run of it on more rows stopped early.
        if step not in settled and begun[step] and (record.finished or inventory.has_result(entry.version)):
            successors[record.key] |= begun[step]
        if record.finished:
            settled.add(step)
        else:
            begun[step].add(record.key)
    return dict(successors)


def _in_order_of_removal(entries: list[Entry], successors: dict[str, set[str]]) -> list[Entry]:
    """Least recently used first, but a finished version only after the unfinished ones that followed it."""
    used = {entry.version.key: entry.used for entry in entries}

    def turn(entry: Entry) -> tuple[float, int]:
        later = successors.get(entry.version.key, set())
        return max(used[key] for key in (entry.version.key, *later)), len(later)

    return sorted(entries, key=turn)


def _surplus(entries: list[Entry], keep: int | None) -> set[str]:
    """The versions that are not among the newest of any step."""
    if keep is None:
        return set()
    seen: Counter[str] = Counter()
    wanted = set()
    for record in sorted((record for entry in entries for record in entry.records), key=lambda record: -record.time):
        seen[record.step.id] += 1
        if seen[record.step.id] <= keep:
            wanted.add(record.key)
    return {entry.version.key for entry in entries if entry.records or not keep} - wanted


def _refuse_read_only(cache: Cache) -> None:
    if not is_writable(cache.root / "recipes"):
        raise StorageError(f"Nothing can be removed from {cache.root}, which is read-only. Check its permissions.")


def _carry_out(cache: Cache, sweep: Sweep) -> None:
    _refuse_read_only(cache)
    with locks.exclusive(locks.cache_lock(cache)):
        use = leases.in_use(cache, tidy=True)
        for entry in [entry for entry in sweep.removed if entry.version.key in use.keys]:  # Taken up since we looked.
            sweep.removed.remove(entry)
            sweep.in_use.append(entry)
        for entry in sweep.removed:
            _delete_version(entry, keep_data=False)
        chosen = set(sweep.debris)
        for entry in inventory.entries(cache):  # A process may have come and gone since, and finished a file.
            if not chosen.isdisjoint(inventory.own_files(entry.version)):
                for path in _records_first(chosen.intersection(_unused_debris(entry, use))):
                    _delete(path)
        _tidy(cache)


def _records_first(paths: Iterable[Path]) -> list[Path]:
    """In this order, a crash in between leaves only debris. `state.json` guards chunks, so it goes last."""
    return sorted(paths, key=lambda path: (path.name == "state.json", path.suffix != ".json"))


def remove(cache: Cache, entries: list[Entry], *, dry_run: bool = False) -> Sweep:
    """Forget versions, so that their steps compute again. Files that are in use wait for a later clean-up."""
    _refuse_read_only(cache)
    with locks.exclusive(locks.cache_lock(cache)):
        if running := [entry for entry in entries if entry.version.key in locks.running(cache)]:
            raise DscacheError(f"{running[0].label} is being computed right now. Remove it when that has ended.")
        busy = leases.in_use(cache).keys
        sweep = Sweep(list(entries), [entry for entry in entries if entry.version.key in busy])
        sweep.freed = sum(entry.size for entry in entries if entry.version.key not in busy)
        for entry in [] if dry_run else entries:
            _delete_version(entry, keep_data=entry.version.key in busy)
    return sweep


def _delete_version(entry: Entry, *, keep_data: bool) -> None:
    version = entry.version
    for path in _records_first(inventory.own_files(version)):
        if path.suffix == ".json" or not keep_data:
            _delete(path)
    forget(version.cache, entry.records)
    for folder in (version.chunks, version.results, version.folder):
        with suppress(OSError):
            folder.rmdir()


def forget(cache: Cache, records: list[Record]) -> None:
    for record in records:
        history.forget(cache, record)


def _tidy(cache: Cache) -> None:
    """Locks that nobody holds, and temporary files of long ago."""
    for path in listed(cache.root / "locks"):
        if all(map(KEY.fullmatch, path.stem.split("-"))) and path.suffix in (".lock", ".json"):
            locks.clear(path.with_suffix(".lock"))
    own_folders = [cache.root / name for name in ("digests", "listings", "locks", "live")]
    for folder in (cache.root, *own_folders, *listed(cache.root / "steps")):
        for path in filter(inventory.is_temporary, listed(folder)):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > STALE_SECONDS:
                    _delete(path)


def _delete(path: Path) -> None:
    if inventory.is_temporary(path) and path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
