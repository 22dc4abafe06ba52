"""The files of a version that no hit needs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from dscache.fs.files import listed, modified, read_sealed
from dscache.store import chunks, format, inventory, plans, refreshes
from dscache.store.inventory import Entry
from dscache.store.streams import is_intact

# A layout that goes can be assembled again without a call.
KEPT_LAYOUTS = 8
SMALL_COPY_BYTES = 64 << 10  # A layout with more of its own stays only while it is a step's latest result.


def debris(entry: Entry) -> list[Path]:
    """The remains of crashes, damaged and replaced chunks, old layouts, and the files of stock steps."""
    version = entry.version
    needed = {version.folder / name for name in inventory.FACT_FILES}
    if not version.state():
        sound = chunks.load_chunks(version)[0]
        replaced = {chunk.stem for chunk in refreshes.order_of(version).replaced(sound)}
        needed |= {path for chunk in sound if chunk.stem not in replaced for path in (chunk.path, chunk.manifest)}
        for files in _wanted_layouts(entry):
            if all(path in needed for path in files if path.parent == version.chunks):
                needed.update(files)
    return [path for path in inventory.own_files(version) if path not in needed]


def _wanted_layouts(entry: Entry) -> Iterator[list[Path]]:
    """The record and the files of each."""
    version, latest = entry.version, [record.fingerprints for record in entry.records if record.finished]
    latest_traces = {plans.path_for_input(version, record.traits.input) for record in entry.records}
    paths = sorted((path for path in listed(version.results) if path.suffix == ".json"), key=modified, reverse=True)
    for age, path in enumerate(paths):
        if not (body := read_sealed(path)):
            continue
        files, fingerprints = format.load_files_and_fingerprints(body)
        own_bytes = sum(size for name, size, _ in files if name.startswith("results/"))
        if format.is_plan_for_diffs(body):  # That of a shuffle lists every row.
            own_bytes += inventory.size_of(path)
        is_latest = fingerprints in latest or path in latest_traces
        is_wanted = is_latest or (age < KEPT_LAYOUTS and own_bytes < SMALL_COPY_BYTES)
        if is_wanted and all(is_intact(version.folder / name, size, checksum) for name, size, checksum in files):
            yield [path, *(version.folder / name for name, _, _ in files)]
