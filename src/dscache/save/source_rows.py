"""Reads the source of a save as Arrow, a range of rows at a time. Media files are named here, but not yet read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from dscache.display.secrets import error_text
from dscache.errors import BadValue, DscacheError
from dscache.save.format import Features
from dscache.save.problems import FILES_NAMED, RowProblem, shown
from dscache.tables import arrays, encode, hf, media, widen
from dscache.tables.buffers import Buffer, fill
from dscache.tables.column import Column
from dscache.tables.view import DatasetView

Columns = dict[str, pa.Array]
_CANNOT_GO_ON = (
    'on_error="skip" cannot help here, since a stream ends at an error in its own code. If a function fails on some '
    'rows, apply it with dscache.cached_map(stream, function, on_error="skip").'
)


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of a split. Throughout `save/`, rows are numbered from the start of their split."""

    features: Features
    first: int
    sizes: np.ndarray  # The bytes of each row, not counting media files.
    paths: list[str]
    owners: np.ndarray  # The row of each path.
    take: Callable[[np.ndarray], Columns]


class SplitSource:
    """The rows of one split that is to be saved.

    Its features are given, or else inferred and widened as rows are read.
    """

    def __init__(self, rows: Any, split: str, features: Features | None, num_shards: int | None) -> None:
        self.rows, self.split, self.num_shards = rows, split, num_shards
        self.length = len(rows) if isinstance(rows, Sized) and not isinstance(rows, IterableDataset) else None
        declared = rows.features if isinstance(rows, Dataset | IterableDataset) else None
        self.features: Features = dict(features or declared or {})
        self.is_inferred = not self.features
        self.hints: Features = {}  # Features to use in place of inferring them, for some columns.
        if isinstance(rows, Dataset) and set(self.features) != set(rows.column_names):
            raise BadValue(
                f"features= has {list(self.features)}, but the dataset has {rows.column_names}. Name the same columns."
            )
        if num_shards and self.length is None:
            raise BadValue("num_shards needs a source with a length. Use max_shard_size for a stream of rows.")

    @property
    def own_split(self) -> str | None:
        """The split that a dataset says it is."""
        return str(self.rows.split) if isinstance(self.rows, Dataset | IterableDataset) and self.rows.split else None

    @cached_property
    def view(self) -> DatasetView | None:
        """Random access to the rows of a `Dataset`. None for a source that can only be iterated."""
        return DatasetView(self.rows) if isinstance(self.rows, Dataset) else None

    def row_ranges(self, skip: Callable[[RowProblem], None] | None = None) -> Iterator[RowRange]:
        """Yield all rows in order. `skip`, if given, is told of rows that an `IterableDataset` fails to decode."""
        if self.view:
            return _DatasetReader(self.view, self.features).row_ranges()
        return self._buffered(iter(_undecoded_rows(self.rows, skip)))

    def paths(self) -> Iterator[list[str]]:
        """Yield the paths of all media files that a `Dataset` names, one list for each range of rows."""
        assert self.view
        reader = _DatasetReader(self.view, self.features)
        return (reader.files(rows)[0] for rows in reader.windows())

    def _buffered(self, rows: Iterator[Any]) -> Iterator[RowRange]:
        first = 0
        while len((buffer := fill(rows, first)).weights):
            row_range = self._range_of(buffer, first)
            del buffer  # Or its rows would be in memory twice.
            yield row_range
            first += len(row_range.sizes)

    def _range_of(self, buffer: Buffer, first: int) -> RowRange:
        values, count = buffer.columns, len(buffer.weights)
        if buffer.weights[-1] > arrays.ROW_BYTES:  # An oversized row, always the last, would hang Arrow.
            values = {name: [*column[:-1], None] for name, column in values.items()}
        encode.refuse_other_columns(values, None if self.is_inferred else self.features)
        names = {**self.features, **values}
        columns = {name: self._encode(name, values.get(name, [None] * count), first) for name in names}
        sizes = sum(map(arrays.sizes, columns.values()), np.zeros(count, np.int64))
        sizes = np.where(buffer.weights > arrays.ROW_BYTES, buffer.weights, sizes)
        rows = np.arange(first, first + count)
        paths, owners = _files((array, self.features[name], rows) for name, array in columns.items())
        return RowRange(dict(self.features), first, sizes, paths, owners, partial(_take, columns, first))

    def _encode(self, name: str, values: list[Any], first: int) -> pa.Array:
        """Encode one column's Python values as Arrow, widening its inferred feature as far as they need."""
        declared, use_json = (self.hints if self.is_inferred else self.features).get(name), hf.Json is not None
        try:
            array, feature = encode.encode_column(values, declared, encode.Inference(strict=False, use_json=use_json))
            if declared is not None:
                self.features[name] = declared
                return array
            self.features[name] = widen.widen(self.features.get(name, widen.NULL), feature, use_json=use_json)
            return widen.convert(array, feature, self.features[name])
        except encode.ERRORS as error:
            raise BadValue(
                f"The column {name!r} cannot be stored, somewhere from row {first} to row {first + len(values) - 1}: "
                f"{error}. Give values of one type, or pass features= that fit."
            ) from error


@dataclass(frozen=True)
class _DatasetReader:
    """Reads a `Dataset` in ranges of rows, cast to the features that it is saved with."""

    source: DatasetView
    features: Features

    def windows(self) -> Iterator[np.ndarray]:
        for first in range(0, self.source.rows, arrays.BLOCK_ROWS):
            yield np.arange(first, min(first + arrays.BLOCK_ROWS, self.source.rows))

    def row_ranges(self) -> Iterator[RowRange]:
        for rows in self.windows():
            sizes = self.source.sizes(self.source.features, rows)
            yield RowRange(self.features, int(rows[0]), sizes, *self.files(rows), self._take)

    def files(self, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The paths of the media files that some rows name, and the row of each."""
        names = [name for name, feature in self.features.items() if media.holds(feature)]
        return _files(found for name in names for found in self._backed_by_files(name, rows))

    def _backed_by_files(self, name: str, rows: np.ndarray) -> Iterator[tuple[pa.Array, hf.Feature, np.ndarray]]:
        """Yield a column's values, feature and row numbers, for just the rows that name a file.

        Rows whose media are all embedded are left out, since taking them could copy their bytes.
        """
        source, feature = self.source, self.features[name]
        counts = source.column(name).measure(
            source.underlying(rows), lambda array: media.count_paths(self._cast(name, array), feature)
        )
        backed = rows[counts > 0]
        for cut in arrays.cuts(source.sizes([name], backed)):
            yield self._cast(name, source.take(name, backed[cut])), feature, backed[cut]

    def _take(self, rows: np.ndarray) -> Columns:
        return {name: self._cast(name, self.source.take(name, rows)) for name in self.features}

    def _cast(self, name: str, array: pa.Array) -> pa.Array:
        own, wanted = self.source.features[name], self.features[name]
        try:
            return array if own == wanted else widen.cast(array, own, wanted)
        except encode.ERRORS as error:
            raise BadValue(f"The column {name!r} cannot be stored as {wanted}: {error}") from error


def _files(columns: Iterable[tuple[pa.Array, hf.Feature, np.ndarray]]) -> tuple[list[str], np.ndarray]:
    """The paths of the media files that some columns name, and the row of each."""
    paths: list[str] = []
    owners = [np.zeros(0, np.int64)]
    for array, feature, rows in columns:
        for _, storage, value_rows in media.find(array, feature, rows):
            positions, names = media.backing(storage)
            paths += names
            owners.append(value_rows[positions])
    return paths, np.concatenate(owners)


def _take(columns: Columns, first: int, rows: np.ndarray) -> Columns:
    return {name: Column.of([array], array.type).take(rows - first) for name, array in columns.items()}


def _undecoded_rows(rows: Any, skip: Callable[[RowProblem], None] | None) -> Iterable[Mapping[str, Any]]:
    """The rows that iterating a source gives. Those of an `IterableDataset` keep their media undecoded if possible."""
    if not isinstance(rows, IterableDataset):
        return rows  # type: ignore[no-any-return]
    stream, features = rows.with_format(None), dict(rows.features or {})
    texts: Features = {}
    # Decoding only to encode again would cost images their quality, and numbers in JSON their last digits.
    if media.holds(features, _is_decoded) and hf.decodes_last(stream):
        stream = stream.decode(False)
        texts = {name: feature for name, feature in features.items() if media.holds(feature, _is_decoded_json)}
    hf.carry_position(rows, stream)
    found = _skipping(stream, skip) if skip else iter(stream)
    return _parsed(found, texts) if texts else found


def _is_decoded(feature: hf.Feature) -> bool:
    return bool(getattr(feature, "decode", False))


def _is_decoded_json(feature: hf.Feature) -> bool:
    return widen.is_json(feature) and feature.decode


def _parsed(rows: Iterator[Mapping[str, Any]], features: Features) -> Iterator[Mapping[str, Any]]:
    for row in rows:
        yield {**row, **{name: widen.parse_json(row[name], feature) for name, feature in features.items()}}


def _skipping(stream: IterableDataset, skip: Callable[[RowProblem], None]) -> Iterator[Mapping[str, Any]]:
    """Iterate a stream, and pass each row whose media do not decode to `skip` instead of raising."""

    def on_error(number: int, row: Any, error: Exception) -> None:
        paths = list(_paths_in(row))
        subject = " or ".join(map(shown, paths[:FILES_NAMED])) or "its media"
        skip(RowProblem(number, f"{subject} does not decode ({error_text(error)})", next(iter(paths), None), BadValue))

    try:
        yield from hf.iterate_past_decoding_errors(stream, on_error)
    except DscacheError:
        raise
    except Exception as error:
        error.__notes__ = [*getattr(error, "__notes__", ()), _CANNOT_GO_ON]  # type: ignore[attr-defined, unused-ignore]
        raise


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and "bytes" in value and isinstance(value.get("path"), str):
        yield value["path"]
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item)
