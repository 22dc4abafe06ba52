"""`why`: a step's last verdict, and its reasons when it last computed."""

from __future__ import annotations

import argparse
import time

from dscache.commands.answers import Answer
from dscache.display.report import printable
from dscache.store import history, names, refreshes
from dscache.store.cache import Cache
from dscache.store.format import dump_acceptance
from dscache.store.history import Record


def why(cache: Cache, arguments: argparse.Namespace) -> Answer:
    records = history.records(cache)
    found = _latest_of_each(records, arguments.step) if arguments.step else _latest(records)
    if not found:
        return Answer("No step has run yet.", None)
    latest = found[-1]
    data = {**latest.report.to_json(), "key": latest.key, "last_work": latest.last_work.to_json()}
    data["accepted"] = [dump_acceptance(it) for it in refreshes.acceptances(cache.version(latest.key))]
    return Answer("\n\n".join(_reasons(record) + _accepted(cache, record) for record in found), data)


def _latest(records: list[Record]) -> list[Record]:
    own = [record for record in records if record.step.is_here]
    return (own or records)[:1]


def _latest_of_each(records: list[Record], name: str) -> list[Record]:
    """One for each step of that name, oldest first."""
    latest = {record.step: record for record in reversed(names.named(records, name))}
    if not latest:
        raise names.unknown(name, records)
    return sorted(latest.values(), key=lambda record: record.time)


def _reasons(record: Record) -> str:
    if record.report.status == "hit" and record.last_work.status != "hit":
        return f"{record.report}\n\nWhen it last computed:\n{record.last_work}"
    return str(record.report)


def _accepted(cache: Cache, record: Record) -> str:
    lines = [""]
    for accepted in refreshes.acceptances(cache.version(record.key)):
        when = time.strftime("%Y-%m-%d at %H:%M", time.localtime(accepted.time / 1e9))
        lines.append(printable(f"Accepted on {when} with --accept {accepted.token}: {accepted.change}"))
    return "\n".join(lines)
