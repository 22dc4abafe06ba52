"""How an input gets to an executor's workers: as paths while they can see its files, and else with each task."""

from __future__ import annotations

import pickle
from dataclasses import replace

import numpy as np

from dscache.execute.job import Job
from dscache.execute.workers.orders import FileStats, Missing, StepSetup, file_stats
from dscache.execute.workers.task import pack_job
from dscache.ship.unpack import process
from dscache.step import MapStep
from dscache.step.sources.parcel import RowPayload, mapped_tables, media_paths, weigh_calls, without_rows
from dscache.tables import arrays, hf

PAYLOAD_BYTES = 8 << 20  # Or the rows of one call, if they are larger. Dask warns about a task above 10 MB.


class InputTransfer:
    """A task may land on any worker, so what one of them lacks is sent to all."""

    def __init__(self, job: Job) -> None:
        self._source = job.step.source if isinstance(job.step, MapStep) else None
        tables = mapped_tables(self._source) if self._source else None
        if isinstance(job.step, MapStep):
            job = replace(job, step=replace(job.step, source=without_rows(job.step.source)))
        files = file_stats({path for table in tables or () for path in hf.files_of(table)})
        self.setup = StepSetup(pack_job(job), pickle.dumps(tables) if tables else None, files, process())
        self._sends_rows, self._sends_files = tables is None, False
        self._last_room = arrays.WINDOW

    def start_sending(self, missing: Missing) -> None:
        if missing.tables or missing.media_files:
            self._sends_rows, self.setup = True, replace(self.setup, tables=None)
            self._sends_files |= missing.media_files

    def room_for(self, calls: np.ndarray) -> int:
        if not (self._source and self._sends_rows):
            return len(calls)
        weighed = calls[: 2 * self._last_room]  # Weighing asks the disk about each file.
        weights = weigh_calls(self._source, weighed, with_files=self._sends_files)
        room: int = next(arrays.cuts(weights, PAYLOAD_BYTES, len(weighed))).stop
        self._last_room = room if room < len(weighed) else max(room, self._last_room)
        return room

    def payload(self, calls: np.ndarray) -> RowPayload | None:
        if not (self._source and self._sends_rows):
            return None
        return RowPayload.of(self._source, calls, with_files=self._sends_files)

    def media_files(self, calls: np.ndarray) -> FileStats:
        """Those that a worker must find on its own."""
        return file_stats(media_paths(self._source, calls)) if self._source and not self._sends_files else {}
