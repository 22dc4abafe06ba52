"""The commands `rm` and `gc`, and the wording of what they removed. The rules are in `store/cleanup.py`.

The panel's Storage section calls `clean_up`, `remove_steps` and `remove_versions` too.
"""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from dscache.commands.answers import Answer
from dscache.commands.queries import SHORT_KEY, StepVersion, inventory_for
from dscache.display.report import one_line, plural, size
from dscache.errors import BadValue
from dscache.store import cleanup, finished, names
from dscache.store.cache import Cache
from dscache.store.history import StepName
from dscache.store.inventory import Entry, Inventory, LocalInventory
from dscache.units import parse_age, parse_size

SHORTEST_KEY = 6  # Fewer characters could be a mistyped name.
Among = Collection[str] | None  # After a preview, the keys that it listed. No other version goes.


def rm(cache: Cache, arguments: argparse.Namespace) -> Answer:
    """Remove a step's versions, or the one version whose key starts with the given name."""
    if arguments.remote:
        inventory, dry_run = _target_of(cache, arguments)
        chosen = versions_named(inventory.entries, arguments.step, "remote")
        return _outcome(cleanup.remove(inventory, chosen, dry_run=dry_run), inventory, arguments, dry_run)
    name, entries = arguments.step, LocalInventory(cache).entries
    records = [record for entry in entries for record in entry.records]
    steps = {record.step for record in names.named(records, name)}
    if len(projects := sorted({step.project for step in steps})) > 1:
        raise BadValue(
            f"The projects {projects} each have a step {name!r}. Run this in one of them, or name a version."
        )
    if len({step.label for step in steps}) > 1:
        choices = sorted(map(names.full_name, steps))
        raise BadValue(f"Several steps have the function {name!r}. Name one of them: {', '.join(choices)}.")
    if steps:
        return remove_steps(cache, steps, dry_run=arguments.dry_run)
    if keys := _keys_starting_with(entries, name):
        return remove_versions(cache, keys, dry_run=arguments.dry_run)
    raise names.unknown(name, records)


def gc(cache: Cache, arguments: argparse.Namespace) -> Answer:
    """Remove leftover files, and the versions beyond the given limits."""
    limits = _limits(arguments)
    inventory, dry_run = _target_of(cache, arguments)
    return _outcome(cleanup.collect(inventory, **limits, dry_run=dry_run), inventory, arguments, dry_run)


def _target_of(cache: Cache, arguments: argparse.Namespace) -> tuple[Inventory, bool]:
    """What `rm` or `gc` works on, and whether it only previews. On a remote it previews unless `--yes` is given."""
    dry_run = arguments.dry_run or (arguments.remote and not arguments.yes)
    return inventory_for(cache, arguments, to_write=not dry_run), dry_run


def _outcome(sweep: cleanup.Sweep, inventory: Inventory, arguments: argparse.Namespace, dry_run: bool) -> Answer:
    answer = _describe(sweep, inventory.entries, dry_run)
    if arguments.remote and dry_run and (sweep.removed or sweep.leftovers):
        hint = f"This is a preview. Add --yes to remove that from {inventory.location}."
        return replace(answer, text=f"{answer.text}\n{hint}")
    return answer


def versions_named(entries: Sequence[Entry], name: str | None, where: str) -> list[Entry]:
    """The versions of the step with this name, or else those whose key starts with it. All of them for no name."""
    if name is None:
        return list(entries)
    records = [record for entry in entries for record in entry.records]
    keys = {record.key for record in names.named(records, name)} or _keys_starting_with(entries, name)
    if not keys:
        raise names.unknown(name, records, where)
    return [entry for entry in entries if entry.key in keys]


def _keys_starting_with(entries: Sequence[Entry], name: str) -> set[str]:
    return {entry.key for entry in entries if len(name) >= SHORTEST_KEY and entry.key.startswith(name)}


def _limits(arguments: argparse.Namespace) -> dict[str, Any]:
    """The limits that the flags of `gc` set, as keyword arguments of `cleanup.collect`."""
    if arguments.keep is not None and arguments.keep < 0:
        raise BadValue(f"--keep must be a whole number from 0 up, not {arguments.keep}.")
    max_size = parse_size(" ".join(arguments.max_size), "--max-size") if arguments.max_size else None
    older_than = parse_age(" ".join(arguments.older_than), "--older-than") if arguments.older_than else None
    return {"max_size": max_size, "older_than": older_than, "keep": arguments.keep}


def clean_up(cache: Cache, *, dry_run: bool, among: Among = None, **limits: Any) -> Answer:
    """Run `gc` on the local cache, with the limits that `cleanup.collect` takes."""
    inventory = LocalInventory(cache)
    return _describe(cleanup.collect(inventory, **limits, among=among, dry_run=dry_run), inventory.entries, dry_run)


def remove_versions(cache: Cache, keys: Collection[str], *, dry_run: bool, among: Among = None) -> Answer:
    entries = (inventory := LocalInventory(cache)).entries
    chosen = [entry for entry in _allowed(entries, among) if entry.key in keys]
    return _describe(cleanup.remove(inventory, chosen, dry_run=dry_run), entries, dry_run)


def remove_steps(cache: Cache, steps: Collection[StepName], *, dry_run: bool, among: Among = None) -> Answer:
    """Remove steps and their versions. A version that another step also uses stays, listed under that step only."""
    entries = (inventory := LocalInventory(cache)).entries
    used = [entry for entry in _allowed(entries, among) if any(record.step in steps for record in entry.records)]
    own = [entry for entry in used if all(record.step in steps for record in entry.records)]
    shared = [entry for entry in used if entry not in own]
    answer = _describe(cleanup.remove(inventory, own, dry_run=dry_run), entries, dry_run)
    unlisted = [record for entry in shared for record in entry.records if record.step in steps]
    for record in [] if dry_run else unlisted:
        finished.forget(cache, record)
    known = titles(entries)
    leaving = ", ".join(dict.fromkeys(known[record.step] for record in unlisted))
    unlisting = f"{'Would remove' if dry_run else 'Removed'} the step {leaving} from the list, which frees no space."
    lines = [
        unlisting if shared and not own else answer.text,
        *(_stays(entry, steps, known, dry_run) for entry in shared),
    ]
    kept = [{"name": record.step.label, "key": record.key} for record in unlisted]
    return replace(answer, text="\n".join(lines), data={**answer.data, "shared": kept})


def _allowed(entries: Sequence[Entry], among: Among) -> list[Entry]:
    return [entry for entry in entries if among is None or entry.key in among]


def _stays(entry: Entry, steps: Collection[StepName], titles: dict[StepName, str], dry_run: bool) -> str:
    """The line that explains why a version stays when some of its steps are removed."""
    key = entry.key[:SHORT_KEY]
    other = next(titles[record.step] for record in entry.records if record.step not in steps)
    leaving = ", ".join(titles[record.step] for record in entry.records if record.step in steps)
    unlisted = f"It {'would no longer be' if dry_run else 'is no longer'} listed under {leaving}."
    return f"The step {other} uses {key} too, so it stays. `rm {key}` removes it. {unlisted}"


def titles(entries: Sequence[Entry]) -> dict[StepName, str]:
    """A name for each step that tells it from all other steps in the cache, those of other projects included."""
    short = names.short_names(record.step for entry in entries for record in entry.records)
    return {step: one_line(name if step.is_here else f"{name} in {step.project}") for step, name in short.items()}


def _describe(sweep: cleanup.Sweep, entries: Sequence[Entry], dry_run: bool) -> Answer:
    """Word the result of a removal. Each removed version is listed with every step that used it."""
    known = titles([*entries, *sweep.removed, *sweep.in_use])

    def users(entry: Entry) -> list[str]:
        return [known[record.step] for record in entry.records] or [entry.label]

    def listed(found: Sequence[Entry]) -> list[dict[str, Any]]:
        return [{"name": entry.label, **StepVersion.latest(entry).to_json(), "steps": users(entry)} for entry in found]

    lines = [_headline(sweep, dry_run)]
    for entry in sweep.removed:
        lines.append(f"  {', '.join(users(entry))}  {entry.key[:SHORT_KEY]}  {size(entry.size)}")
    for entry in sweep.in_use:
        fate = "its files stay until a later gc" if entry in sweep.removed else "it stays"
        lines.append(f"A live process uses {users(entry)[0]} {entry.key[:SHORT_KEY]}, so {fate}.")
    data = {"dry_run": dry_run, "freed": sweep.freed, "leftovers": sweep.leftovers}
    return Answer("\n".join(lines), {**data, "removed": listed(sweep.removed), "in_use": listed(sweep.in_use)})


def _headline(sweep: cleanup.Sweep, dry_run: bool) -> str:
    counts = {"version": len(sweep.removed), "leftover file": sweep.leftovers}
    things = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    if not things:
        return "Nothing to remove."
    return f"{'Would remove' if dry_run else 'Removed'} {things}, which frees {size(sweep.freed)}."
