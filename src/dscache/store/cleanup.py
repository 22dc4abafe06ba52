"""The rules of what `gc` and `rm` remove, for the local cache and a remote alike.

Two kinds of thing go: whole versions, chosen by limits on age, count and size, and leftovers, which are the files of a
version that no hit needs. An `Inventory` lists the files and does the deleting. Files in use are never removed.
"""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from dscache.errors import DscacheError
from dscache.fs.files import is_writable
from dscache.store.cache import Cache
from dscache.store.inventory import FACT_FILES, Entry, Inventory, LocalInventory, has_result, size_of_versions
from dscache.units import parse_size


@dataclass
class Sweep:
    """What a clean-up removes, or would remove."""

    removed: list[Entry] = field(default_factory=list)
    in_use: list[Entry] = field(default_factory=list)  # Chosen for removal, but a live process uses them.
    leftovers: int = 0  # A count of files, in the versions that stay.
    freed: int = 0  # In bytes.


@dataclass(frozen=True)
class _Leftovers:
    """The files of one version that no hit needs."""

    sizes: dict[str, int]  # By name inside the version's folder.
    replaced: set[str]  # The stems of the chunks that a refresh has replaced.


def configured_cap() -> int | None:
    """The bytes that DSCACHE_MAX_SIZE allows the cache, if it is set."""
    text = os.environ.get("DSCACHE_MAX_SIZE", "").strip()
    return parse_size(text, "DSCACHE_MAX_SIZE") if text else None


def apply_cap(cache: Cache, cap: int) -> None:
    """Clean up the cache if it is larger than `cap` bytes."""
    if is_writable(cache.root / "recipes") and size_of_versions(cache) > cap:
        collect(LocalInventory(cache), max_size=cap)


def collect(
    inventory: Inventory,
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    keep: int | None = None,
    among: Collection[str] | None = None,
    dry_run: bool = False,
) -> Sweep:
    """Remove leftovers, and the versions that are beyond a limit. This is `gc`.

    A version goes if it was last used over `older_than` seconds ago, or if it is not among the newest `keep` of any
    step. The least recently used also go until `max_size` bytes are left. With `among`, only those keys may go.
    """
    entries, sweep = inventory.entries, Sweep()
    leftovers = {entry.key: _find_leftovers(inventory, entry) for entry in entries}
    needed_bytes = {entry.key: entry.size - sum(leftovers[entry.key].sizes.values()) for entry in entries}
    total, surplus, successors = sum(needed_bytes.values()), _surplus(entries, keep), _unfinished_successors(entries)
    for entry in _in_order_of_removal(entries, successors):
        has_successor = not leftovers.keys().isdisjoint(successors.get(entry.key, ()))
        if has_successor or (among is not None and entry.key not in among):
            continue
        is_old = older_than is not None and time.time() - entry.used > older_than
        if is_old or entry.key in surplus or (max_size is not None and total > max_size):
            if inventory.is_in_use(entry):
                sweep.in_use.append(entry)
            else:
                sweep.removed.append(entry)
                total -= needed_bytes[entry.key]
                del leftovers[entry.key]  # So `leftovers` always has just the versions that stay.
    sweep.leftovers = sum(len(found.sizes) for found in leftovers.values())
    sweep.freed = sum(entry.size for entry in entries) - total
    if not dry_run and entries:
        _carry_out(inventory, sweep, leftovers)
    return sweep


def remove(inventory: Inventory, entries: list[Entry], *, dry_run: bool = False) -> Sweep:
    """Remove these versions, so that their steps compute again. This is `rm`. Data in use waits for a later `gc`."""
    with inventory.locked() as current:
        if running := [entry for entry in entries if current.is_running(entry)]:
            raise DscacheError(f"{running[0].label} is being computed right now. Remove it when that has ended.")
        sweep = Sweep(list(entries), [entry for entry in entries if current.is_in_use(entry)])
        sweep.freed = sum(entry.size for entry in entries if not current.is_in_use(entry))
        for entry in [] if dry_run else entries:
            current.remove_version(entry)
    return sweep


def _find_leftovers(inventory: Inventory, entry: Entry) -> _Leftovers:
    """Find a version's leftovers: the files that are no fact about it, and belong to no chunk that can still be used.

    So damaged and replaced chunks are leftovers, as are temporary files, and all chunks of a function that keeps state.
    The inventory may name further files that it needs.
    """
    if not (files := inventory.unused_files(entry)):
        return _Leftovers({}, set())
    sound, order = inventory.sound_chunks(entry)
    replaced = {chunk.stem for chunk in order.replaced(sound)}
    usable = {chunk.stem for chunk in sound} - replaced
    unneeded = {name for name in files if name not in FACT_FILES and not _is_of_chunk(name, usable)}
    unneeded -= inventory.also_needed(entry, usable)
    return _Leftovers({name: files[name] for name in unneeded}, replaced)


def _is_of_chunk(name: str, stems: Collection[str]) -> bool:
    return name.startswith("chunks/") and PurePosixPath(name).stem in stems


def _carry_out(inventory: Inventory, sweep: Sweep, leftovers: Mapping[str, _Leftovers]) -> None:
    """Delete what was chosen, except for what a process has begun to use or has finished writing since."""
    with inventory.locked() as current:
        for entry in [entry for entry in sweep.removed if current.is_in_use(entry)]:
            sweep.removed.remove(entry)
            sweep.in_use.append(entry)
        for entry in sweep.removed:
            current.remove_version(entry)
        for entry in current.entries:
            if (chosen := leftovers.get(entry.key)) and chosen.sizes:
                now = chosen if current is inventory else _find_leftovers(current, entry)
                current.remove_leftovers(entry, chosen.sizes.keys() & now.sizes.keys(), now.replaced)
        current.tidy()


def _unfinished_successors(entries: list[Entry]) -> dict[str, set[str]]:
    """Map the key of each step's last finished version to the unfinished versions that the step began later.

    A finished version stays for as long as one of those does.
    """
    runs = sorted(((record, entry) for entry in entries for record in entry.records), key=lambda run: -run[0].time)
    begun: dict[str, set[str]] = defaultdict(set)
    successors: dict[str, set[str]] = defaultdict(set)
    settled = set()
    for record, entry in runs:
        step = record.step.id
        # A version that once gave a result counts too, even if a later run of it on more rows stopped early.
        if step not in settled and begun[step] and (record.finished or has_result(entry.version)):
            successors[record.key] |= begun[step]
        if record.finished:
            settled.add(step)
        else:
            begun[step].add(record.key)
    return dict(successors)


def _in_order_of_removal(entries: list[Entry], successors: dict[str, set[str]]) -> list[Entry]:
    """Sort versions by last use, oldest first, but put a finished one after its unfinished successors."""
    used = {entry.key: entry.used for entry in entries}

    def turn(entry: Entry) -> tuple[float, int]:
        later = successors.get(entry.key, set())
        return max(used[key] for key in (entry.key, *later)), len(later)

    return sorted(entries, key=turn)


def _surplus(entries: list[Entry], keep: int | None) -> set[str]:
    """The keys of the versions that are not among the newest `keep` of any step."""
    if keep is None:
        return set()
    seen: Counter[str] = Counter()
    wanted = set()
    for record in sorted((record for entry in entries for record in entry.records), key=lambda record: -record.time):
        seen[record.step.id] += 1
        if seen[record.step.id] <= keep:
            wanted.add(record.key)
    return {entry.key for entry in entries if entry.records or not keep} - wanted
