"""Some rows of an input, with the media files that they name, for a worker that cannot read them where they lie."""

from __future__ import annotations

import copy
import errno
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset, LargeList, List

from dscache.fs.contents import digest_files, status_of
from dscache.observe.reads import Read, Vouched, read_file
from dscache.step.sources.dataset import DatasetSource
from dscache.tables import arrays, equal, hf, images, media
from dscache.tables.view import DatasetView


class SentFile(NamedTuple):
    read: Vouched
    content: bytes | None  # None if the sender could not read it either.


class SplitRows(NamedTuple):
    """Of one split."""

    total: int  # Of all its rows, most of which stay behind.
    numbers: np.ndarray
    stream: bytes


@dataclass(frozen=True, repr=False)
class RowPayload:
    splits: list[SplitRows]
    files: dict[str, SentFile]  # By the path that a row has.

    @classmethod
    def of(cls, source: DatasetSource, calls: np.ndarray, *, with_files: bool) -> RowPayload:
        chosen = dict(_rows_by_split(source, calls))
        splits = [_rows(view, chosen.get(view, np.zeros(0, np.int64))) for view in source.views]
        return cls(splits, {path: _file(path) for path in media_paths(source, calls)} if with_files else {})

    def unpacked(self, empty: DatasetSource) -> DatasetSource:
        """The source in which these rows have their true positions. `empty` gives the features and formats."""
        return DatasetSource([_PayloadView(view, rows, self.files) for view, rows in zip(empty.views, self.splits)])


def without_rows(source: DatasetSource) -> DatasetSource:
    tables = [pa.Table.from_batches([], view.dataset.data.schema) for view in source.views]
    return DatasetSource(
        [DatasetView(_filled(view.dataset, table), view.split) for view, table in zip(source.views, tables)]
    )


def mapped_tables(source: DatasetSource) -> list[Dataset] | None:
    """The rows of each split in a form that pickles as paths. None if some of them are only in memory."""
    if any(len(view.segments) < len(view.features) for view in source.views):
        return None
    tables = [copy.copy(view.dataset) for view in source.views]
    for table in tables:
        vars(table).update(hf.NO_FORMAT)
    return tables


def with_tables(empty: DatasetSource, tables: list[Dataset]) -> DatasetSource:
    """`empty` gives the features and formats."""
    pairs = zip(empty.views, tables)
    return DatasetSource([DatasetView(_with_rows_of(table, view.dataset), view.split) for view, table in pairs])


def media_paths(source: DatasetSource, calls: np.ndarray) -> set[str]:
    """The local files that are decoded for some calls."""
    return {path for view, rows in _rows_by_split(source, calls) for _, path in _paths(view, rows)}


def weigh_calls(source: DatasetSource, calls: np.ndarray, *, with_files: bool) -> np.ndarray:
    """The bytes that each call would add to a parcel."""
    weights = []
    for view, rows in _rows_by_split(source, calls):
        weights.append(sizes := view.sizes(view.features, rows))
        for place, path in _paths(view, rows) if with_files else ():
            if status := status_of(media.resolved(path)):
                sizes[place] += status.st_size
    return np.add.reduceat(np.concatenate(weights), arrays.running(calls[:, 1] - calls[:, 0])[:-1])


def read_media(view: DatasetView, path: str) -> Read:
    """The read of a media file that is about to be decoded."""
    file = view.files.get(path) if isinstance(view, _PayloadView) else None
    return file.read if file else read_file(path)


def media_digests(view: DatasetView, paths: list[str]) -> list[str | None]:
    """The digests of media files as they are decoded, with None for one that cannot be read."""
    if not (isinstance(view, _PayloadView) and view.files):
        return digest_files(paths)
    contents = (view.files[path].content for path in paths)
    return [None if content is None else xxhash.xxh3_128_hexdigest(content) for content in contents]


def _rows_by_split(source: DatasetSource, calls: np.ndarray) -> Iterator[tuple[DatasetView, np.ndarray]]:
    for view, _, own in source.by_split(calls):
        yield view, arrays.ranges(own[:, 0], own[:, 1] - own[:, 0])


def _paths(view: DatasetView, rows: np.ndarray) -> Iterator[tuple[int, str]]:
    """Each path with the place of its row. Rows with embedded files are not copied to find that out."""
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
    """A copy that shares the dataset's format, whose transform is watched for state like the function."""
    filled = copy.copy(dataset)
    hf.take_rows_from(filled, rows)
    return filled


class _PayloadView(DatasetView):
    """A split of its full length, of which only some rows can be read."""

    def __init__(self, empty: DatasetView, rows: SplitRows, files: dict[str, SentFile]) -> None:
        dataset = _filled(empty.dataset, pa.ipc.open_stream(rows.stream).read_all())
        self.files = {media.resolved(path): file for path, file in files.items()}
        if files:
            hf.unshare_info(dataset)
            for leaf in _decoded_leaves(dataset.info.features):
                leaf.decode_example = _decoding_from(self.files, type(leaf).decode_example, copy.copy(leaf))
        super().__init__(dataset, empty.split)
        self.rows, self._numbers = rows.total, rows.numbers

    def underlying(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._numbers, rows)

    def weigh(self, name: str, spans: np.ndarray) -> np.ndarray:
        lengths = spans[:, 1] - spans[:, 0]
        return np.add.reduceat(self.sizes([name], arrays.ranges(spans[:, 0], lengths)), arrays.running(lengths)[:-1])


def _decoded_leaves(feature: hf.Feature) -> Iterator[hf.Feature]:
    if isinstance(feature, dict):
        for child in feature.values():
            yield from _decoded_leaves(child)
    elif isinstance(feature, List | LargeList):
        yield from _decoded_leaves(feature.feature)
    elif equal.is_decoded_media(feature):
        yield feature


def _decoding_from(files: dict[str, SentFile], decode: Callable[..., Any], feature: hf.Feature) -> Callable[..., Any]:
    """A feature's `decode_example`, for which a sent file seems to lie at its path.

    It is a closure because `datasets` makes deep copies of features, which pass over functions.
    """

    def decode_example(value: dict[str, Any], **options: Any) -> Any:
        path = value["path"]
        if value["bytes"] is not None or not path or (file := files.get(media.resolved(path))) is None:
            return decode(feature, value, **options)
        if file.content is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        decoded = decode(feature, {"bytes": file.content, "path": path}, **options)
        if media.is_image(decoded):
            images.as_if_opened_from(decoded, path, file.content)
        return decoded

    return decode_example
