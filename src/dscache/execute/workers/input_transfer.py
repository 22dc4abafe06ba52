"""Gets a step's input to a cluster's workers: as paths if they can see its files, and otherwise inside each task."""

from __future__ import annotations

import copy
import errno
import io
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset

from dscache.execute.job import Job
from dscache.execute.workers.task import pack_job
from dscache.execute.workers.unpack import process
from dscache.fs import urls
from dscache.fs.contents import status_of
from dscache.observe.reads import Vouched, read_file
from dscache.step.sources.dataset import DatasetSource
from dscache.step.sources.media_files import SentFile
from dscache.tables import arrays, equal, hf, media
from dscache.tables.view import DatasetView

PAYLOAD_BYTES = 8 << 20  # Or the rows of one call, if they are larger. Dask warns about a task above 10 MB.
FileStats = dict[str, tuple[int, int] | None]  # By path: a file's size and time, which are the same on any machine.


def input_rows(job: Job) -> DatasetSource | None:
    """The dataset that a job's calls read. A generator has none: its arguments travel inside the job."""
    return job.step.source if isinstance(job.step.source, DatasetSource) else None


class InputTransfer:
    """Decides what tasks carry of the input. A task may land on any worker, so what one is missing goes to all."""

    def __init__(self, job: Job) -> None:
        self._source = input_rows(job)
        tables = mapped_tables(self._source) if self._source else None
        if self._source:
            job = replace(job, step=job.step.with_source(without_rows(self._source)))
        files = file_stats({path for table in tables or () for path in hf.files_of(table)})
        self.setup = StepSetup(pack_job(job), pickle.dumps(tables) if tables else None, files, process())
        self._sends_rows, self._sends_files = tables is None, False
        self._last_room = arrays.WINDOW

    def start_sending(self, missing: Missing) -> None:
        if missing.tables or missing.media_files:
            self._sends_rows, self.setup = True, replace(self.setup, tables=None)
            self._sends_files |= missing.media_files

    def room_for(self, calls: np.ndarray) -> int:
        """How many of these calls fit into one payload."""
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
        """The media files that a worker must find on its own disk for some calls."""
        return file_stats(media_paths(self._source, calls)) if self._source and not self._sends_files else {}


def file_stats(paths: set[str]) -> FileStats:
    statuses = {path: status_of(urls.local_path(path)) for path in paths}
    return {path: (status.st_size, status.st_mtime_ns) if status else None for path, status in statuses.items()}


@dataclass(frozen=True, repr=False)
class StepSetup:
    """The function and the input's location, which a worker needs once for a step."""

    job: bytes  # The packed job, without its input's rows.
    tables: bytes | None  # Those rows, as the paths of their files. If None, each request has a payload.
    table_files: FileStats
    sender: tuple[str, int]


@dataclass(frozen=True)
class Missing:
    """A worker's answer that it cannot start on a request, with what it needs first."""

    worker: str
    setup: bool = False
    tables: bool = False
    media_files: bool = False


class SplitRows(NamedTuple):
    """Some rows of one split, as an Arrow stream."""

    total: int  # The count of all the split's rows, most of which are not sent.
    numbers: np.ndarray
    stream: bytes


@dataclass(frozen=True, repr=False)
class RowPayload:
    """The input rows of one task, and if need be the media files that they name."""

    splits: list[SplitRows]
    files: dict[str, SentFile]  # By the path that a row has.

    @classmethod
    def of(cls, source: DatasetSource, calls: np.ndarray, *, with_files: bool) -> RowPayload:
        chosen = dict(_rows_by_split(source, calls))
        splits = [_rows(view, chosen.get(view, np.zeros(0, np.int64))) for view in source.views]
        return cls(splits, {path: _file(path) for path in media_paths(source, calls)} if with_files else {})

    def unpacked(self, empty: DatasetSource) -> DatasetSource:
        """Build a source in which these rows have their true positions. `empty` gives the features and formats."""
        return DatasetSource([_PayloadView(view, rows, self.files) for view, rows in zip(empty.views, self.splits)])


def without_rows(source: DatasetSource) -> DatasetSource:
    """A source with the same features and formats, and no rows."""
    tables = [pa.Table.from_batches([], view.dataset.data.schema) for view in source.views]
    return DatasetSource(
        [DatasetView(_filled(view.dataset, table), view.split) for view, table in zip(source.views, tables)]
    )


def mapped_tables(source: DatasetSource) -> list[Dataset] | None:
    """Each split as a dataset that pickles as the paths of its files. None if some rows are only in memory."""
    if any(len(view.segments) < len(view.features) for view in source.views):
        return None
    tables = [copy.copy(view.dataset) for view in source.views]
    for table in tables:
        vars(table).update(hf.NO_FORMAT)
    return tables


def with_tables(empty: DatasetSource, tables: list[Dataset]) -> DatasetSource:
    """Build a source from the rows of `tables`, and the features and formats of `empty`."""
    pairs = zip(empty.views, tables)
    return DatasetSource([DatasetView(_with_rows_of(table, view.dataset), view.split) for view, table in pairs])


def media_paths(source: DatasetSource, calls: np.ndarray) -> set[str]:
    """The local files that are decoded for some calls."""
    return {path for view, rows in _rows_by_split(source, calls) for _, path in _paths(view, rows)}


def weigh_calls(source: DatasetSource, calls: np.ndarray, *, with_files: bool) -> np.ndarray:
    """The bytes that each call would add to a payload."""
    weights = []
    for view, rows in _rows_by_split(source, calls):
        weights.append(sizes := view.sizes(view.features, rows))
        for place, path in _paths(view, rows) if with_files else ():
            if status := status_of(media.resolved(path)):
                sizes[place] += status.st_size
    return np.add.reduceat(np.concatenate(weights), arrays.running(calls[:, 1] - calls[:, 0])[:-1])


def _rows_by_split(source: DatasetSource, calls: np.ndarray) -> Iterator[tuple[DatasetView, np.ndarray]]:
    for view, _, own in source.by_split(calls):
        yield view, arrays.ranges(own[:, 0], own[:, 1] - own[:, 0])


def _paths(view: DatasetView, rows: np.ndarray) -> Iterator[tuple[int, str]]:
    """The local media paths in some rows, each with its row's place. Embedded files are not copied to find them."""
    for name, feature in view.features.items():
        if equal.is_decoded_media(feature):
            counts = view.column(name).measure(view.underlying(rows), partial(media.count_paths, feature=feature))
            places = np.flatnonzero(counts)
            for index, path in media.paths(view.take(name, rows[places]), feature) if len(places) else ():
                if media.is_local(path):
                    yield int(places[index]), path


def _file(path: str) -> SentFile:
    read = Vouched(*read_file(media.resolved(path)))
    try:
        return SentFile(read, Path(media.resolved(path)).read_bytes())
    except OSError:
        return SentFile(read, None)


def _rows(view: DatasetView, numbers: np.ndarray) -> SplitRows:
    schema, sink = view.dataset.data.schema, io.BytesIO()
    with pa.ipc.new_stream(sink, schema) as writer:
        for cut in arrays.cuts(view.sizes(view.features, numbers), arrays.JOIN_BYTES):
            columns = [_typed(view.take(field.name, numbers[cut]), field.type) for field in schema]
            writer.write_batch(pa.record_batch(columns, schema=schema))
    return SplitRows(view.rows, numbers, sink.getvalue())


def _typed(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return array if array.type == kind else array.cast(kind)


def _filled(dataset: Dataset, table: pa.Table) -> Dataset:
    return _with_rows_of(Dataset(table, info=dataset.info, fingerprint=hf.fingerprint_of(dataset)), dataset)


def _with_rows_of(rows: Dataset, dataset: Dataset) -> Dataset:
    """A copy of `dataset` that reads other rows, and shares its transform so that state in that is found."""
    filled = copy.copy(dataset)
    hf.take_rows_from(filled, rows)
    return filled


class _PayloadView(DatasetView):
    """A split of its full length, of which only the rows in a payload can be read."""

    def __init__(self, empty: DatasetView, rows: SplitRows, files: dict[str, SentFile]) -> None:
        dataset = _filled(empty.dataset, pa.ipc.open_stream(rows.stream).read_all())
        sent = {media.resolved(path): file for path, file in files.items()}
        if files:
            hf.unshare_info(dataset)
            for leaf in filter(equal.is_decoded_media, media.leaves(dataset.info.features)):
                leaf.decode_example = _decoding_from(sent, type(leaf).decode_example, copy.copy(leaf))
        super().__init__(dataset, empty.split)
        self.rows, self._numbers, self.sent_files = rows.total, rows.numbers, sent

    def underlying(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._numbers, rows)

    def weigh(self, name: str, spans: np.ndarray) -> np.ndarray:
        lengths = spans[:, 1] - spans[:, 0]
        return np.add.reduceat(self.sizes([name], arrays.ranges(spans[:, 0], lengths)), arrays.running(lengths)[:-1])


def _decoding_from(files: dict[str, SentFile], decode: Callable[..., Any], feature: hf.Feature) -> Callable[..., Any]:
    """Make a `decode_example` for a feature, which decodes a sent file as if it lay at its path.

    It is a closure because `datasets` makes deep copies of features, and those do not copy functions.
    """

    def decode_example(value: dict[str, Any], **options: Any) -> Any:
        path = value["path"]
        if value["bytes"] is not None or not path or (file := files.get(media.resolved(path))) is None:
            return decode(feature, value, **options)
        if file.content is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        decoded = decode(feature, {"bytes": file.content, "path": path}, **options)
        if media.is_image(decoded):
            media.as_if_opened_from(decoded, path, file.content)
        return decoded

    return decode_example
