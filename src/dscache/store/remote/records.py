"""Reads and writes the history of steps on the remote.

There a step is identified by its label and function alone, since its project lies in another folder on each machine.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from dscache import format1
from dscache.fs.files import digest_json
from dscache.store import format
from dscache.store.format import KEY, MALFORMED, Record, StepName
from dscache.store.remote.connection import Remote


def _folder(step: StepName) -> str:
    return f"steps/{digest_json([step.label, step.function])}"


def name_of(record: Record) -> str:
    """The name of a record's object on the remote."""
    return f"{_folder(record.step)}/{record.key}.json"


def send(remote: Remote, record: Record) -> None:
    """Write a record to the remote. Call it inside `Remote.ask` or `Remote.map`."""
    remote.write(name_of(record), {"record": format.dump_record(record)})


def fetch(remote: Remote, step: StepName | None = None) -> list[Record]:
    """Download the records of one step, or of all steps, newest first."""
    folder = _folder(step) if step else "steps"
    sizes = {f"{folder}/{name}": size for name, size in remote.ask(lambda: remote.sizes(folder)).items()}
    found = remote.map(lambda name: _read(remote, name, sizes[name]), [it for it in sizes if it.endswith(".json")])
    return sorted(filter(None, found), key=lambda record: -record.time)


def _read(remote: Remote, name: str, size: int) -> Record | None:
    """Download a record, or return None if it is unsound.

    Its key and step id are checked, since they will name local files.
    """
    body = remote.read_sealed(name, size) or {}
    with suppress(*MALFORMED):
        record = format.load_record(format1.with_facts(body["record"], body.get("further")))
        if KEY.fullmatch(record.key) and name_of(record) == name and str(record.report):
            return replace(record, step=_local_name(record.step), time=float(record.time))
    return None


def _local_name(step: StepName) -> StepName:
    """A remote step's name on this machine. A project folder of the same name as ours is taken to be our project."""
    project, label, function = str(step.project), str(step.label), str(step.function)
    here = StepName.here(label, function)
    return (
        here if here.project == project else StepName(digest_json([project, label, function]), project, label, function)
    )
