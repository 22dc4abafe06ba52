"""`ls`, `why`, `rm`, `verify` and `gc`, as the command line and `%dscache` share them."""

from __future__ import annotations

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dscache.errors import BadValue, suggest
from dscache.report import ago, plural, size
from dscache.store import cleanup, inventory
from dscache.store.cache import Cache
from dscache.store.history import Record, StepName, records
from dscache.store.inventory import Entry
from dscache.units import parse_age, parse_size


@dataclass(frozen=True)
class Answer:
    text: str
    data: Any
    ok: bool = True


def add_commands(commands: Any) -> None:
    """Add the commands to argparse's subparsers."""

    def add(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.add_argument("--cache-dir", metavar="DIR", help="the cache folder (default: DSCACHE_DIR)")
        parser.set_defaults(run=run)
        return parser

    add("ls", ls, "list the steps in the cache")
    add("why", why, "show why a step last computed").add_argument("step", nargs="?", help="default: the latest")
    add("verify", verify, "check every file against its checksum")
    remove = add("rm", rm, "remove a step's results")
    remove.add_argument("step", help="a step's name, or a version as ls shows it")
    collect = add("gc", gc, "remove debris, and old results if asked")
    collect.add_argument("--max-size", metavar="SIZE", nargs="+", help="as in 20GB; least recently used go first")
    collect.add_argument("--older-than", metavar="AGE", nargs="+", help="as in 30d, since last use")
    collect.add_argument("--keep", metavar="N", type=int, help="versions to keep of each step")
    for parser in (remove, collect):
        parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def answer(arguments: argparse.Namespace) -> Answer:
    found: Answer = arguments.run(Cache.open(arguments.cache_dir), arguments)
    return Answer(json.dumps(found.data, indent=2), found.data, found.ok) if arguments.json else found


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def by_step(entries: list[Entry]) -> dict[StepName, list[tuple[Entry, Record | None]]]:
    """Each step's versions, newest first. Steps with the same recipe share a version."""
    uses: list[tuple[Entry, Record | None]] = [(entry, record) for entry in entries for record in entry.records]
    uses += [(entry, None) for entry in entries if not entry.records]
    steps = defaultdict(list)
    for entry, record in sorted(uses, key=lambda use: -(use[1].time if use[1] else use[0].used)):
        steps[record.step if record else StepName("", "", entry.label, "")].append((entry, record))
    return steps


def ls(store: Cache, _: argparse.Namespace) -> Answer:
    entries = inventory.entries(store)
    rows, data = [("step", "function", "project", "version", "rows", "size", "last used")], []
    for step, uses in by_step(entries).items():
        versions = [_version(entry, record) for entry, record in uses]
        data.append(
            {
                "name": step.label,
                "function": step.function,
                "project": step.project,
                "size": sum(v["size"] for v in versions),
                "versions": versions,
            }
        )
        for place, version in enumerate(versions):
            count = f"{version['rows']:,}" + " (unfinished)" * (not version["finished"])
            names = ("", "", "") if place else (step.label, step.function, step.project)
            rows.append((*names, version["key"][:8], count, size(version["size"]), ago(time.time() - version["used"])))
    total = f"{size(sum(entry.size for entry in entries))} in {store.root}"
    return Answer(f"{table(rows)}\n{total}" if entries else f"The cache in {store.root} is empty.", data)


def _version(entry: Entry, record: Record | None = None) -> dict[str, Any]:
    record = record or next(iter(entry.records), None)
    return {
        "key": entry.version.key,
        "size": entry.size,
        "rows": record.report.rows_reused + record.report.rows_computed if record else 0,
        "used": record.time if record else entry.used,
        "finished": bool(record and record.finished),
    }


def _named(found: list[Record], label: str) -> list[Record]:
    """A name means this project's step, or the only project's that has one."""
    named = [record for record in found if record.step.label == label]
    own = [record for record in named if record.step.is_here]
    return own or named


def _unknown(label: str, found: list[Record]) -> BadValue:
    hint = suggest(label, {record.step.label for record in found}) or " `dscache ls` lists the steps."
    return BadValue(f"The cache has no step {label!r}.{hint}")


def why(store: Cache, arguments: argparse.Namespace) -> Answer:
    everything = records(store)
    found = (
        _named(everything, arguments.step)
        if arguments.step
        else [r for r in everything if r.step.is_here] or everything
    )
    if not found and arguments.step:
        raise _unknown(arguments.step, everything)
    if not found:
        return Answer("No step has run yet.", None)
    latest = found[0]
    steps = {record.step: record for record in reversed(found)} if arguments.step else {latest.step: latest}
    text = "\n\n".join(map(_reasons, sorted(steps.values(), key=lambda record: record.time)))
    return Answer(text, {**latest.report.to_json(), "key": latest.key, "last_work": latest.last_work.to_json()})


def _reasons(record: Record) -> str:
    earlier = record.report.status == "hit" and record.last_work.status != "hit"
    return str(record.report) + f"\n\nWhen it last computed:\n{record.last_work}" * earlier


def rm(store: Cache, arguments: argparse.Namespace) -> Answer:
    entries, label = inventory.entries(store), arguments.step
    everything = [record for entry in entries for record in entry.records]
    named = _named(everything, label)
    if len(projects := sorted({record.step.project for record in named})) > 1:
        raise BadValue(
            f"The projects {projects} each have a step {label!r}. Run this in one of them, or name a version."
        )
    keys = {record.key for record in named} or {
        e.version.key for e in entries if len(label) >= 6 and e.version.key.startswith(label)
    }
    if not keys:
        raise _unknown(label, everything)
    chosen = [entry for entry in entries if entry.version.key in keys]
    return _remove(store, chosen, {record.step for record in named}, arguments.dry_run)


def _remove(store: Cache, entries: list[Entry], steps: set[StepName], dry_run: bool) -> Answer:
    """If `steps` are given, a version that other steps use too only loses these."""
    shared = [entry for entry in entries if steps and any(record.step not in steps for record in entry.records)]
    found = describe_sweep(cleanup.remove(store, [e for e in entries if e not in shared], dry_run=dry_run), dry_run)
    lines = [found.text]
    for entry in shared:
        key, other = entry.version.key[:8], next(r.step.label for r in entry.records if r.step not in steps)
        lines.append(f"The step {other} uses {key} too, so it stays. `rm {key}` removes it.")
        cleanup.forget(store, [record for record in entry.records if record.step in steps and not dry_run])
    return replace(found, text="\n".join(lines))


def gc(store: Cache, arguments: argparse.Namespace) -> Answer:
    if arguments.keep is not None and arguments.keep < 0:
        raise BadValue(f"--keep must be a whole number from 0 up, not {arguments.keep}.")
    max_size = parse_size(" ".join(arguments.max_size), "--max-size") if arguments.max_size else None
    older_than = parse_age(" ".join(arguments.older_than), "--older-than") if arguments.older_than else None
    sweep = cleanup.collect(
        store, max_size=max_size, older_than=older_than, keep=arguments.keep, dry_run=arguments.dry_run
    )
    return describe_sweep(sweep, arguments.dry_run)


def describe_sweep(sweep: cleanup.Sweep, dry_run: bool) -> Answer:
    things = [plural(len(sweep.removed), "version")] * bool(sweep.removed)
    things += [plural(len(sweep.debris), "leftover file")] * bool(sweep.debris)
    done = f"{'Would remove' if dry_run else 'Removed'} {' and '.join(things)}, which frees {size(sweep.freed)}."
    lines = [done if things else "Nothing to remove."]
    lines += [f"  {entry.label}  {entry.version.key[:8]}  {size(entry.size)}" for entry in sweep.removed]
    for entry in sweep.in_use:
        fate = "its files stay until a later gc" if entry in sweep.removed else "it stays"
        lines.append(f"A live process uses {entry.label} {entry.version.key[:8]}, so {fate}.")
    listed = {name: [{"name": e.label, **_version(e)} for e in getattr(sweep, name)] for name in ("removed", "in_use")}
    return Answer(
        "\n".join(lines), {"dry_run": dry_run, "freed": sweep.freed, "leftovers": len(sweep.debris), **listed}
    )


def verify(store: Cache, _: argparse.Namespace) -> Answer:
    entries = inventory.entries(store)
    damage = [
        {"name": entry.label, "file": path.relative_to(store.root).as_posix(), "problem": problem}
        for entry in entries
        for path, problem in inventory.damage(entry.version)
    ]
    lines = [f"{found['name']}: {found['file']} {found['problem']}" for found in damage]
    checked = f"Checked {plural(len(entries), 'version')}, {size(sum(entry.size for entry in entries))}"
    verdict = (
        f"{plural(len(damage), 'damaged file')}. Steps compute such calls again, and `dscache gc` removes the files"
    )
    lines.append(f"{checked}: {verdict if damage else 'all is sound'}.")
    return Answer("\n".join(lines), {"ok": not damage, "versions": len(entries), "damaged": damage}, not damage)
